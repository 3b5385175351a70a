"""Private communicators for messages: gloo for the host, NCCL for a GPU.

Every operation first exchanges headers over gloo. So NCCL only ever starts a transfer that all
ranks have reached and agree on, and a missing rank is found without NCCL's watchdog.

A rank that has no buffer cannot take its part in an exchange. So the ranks allocate first, and then
agree to go on: the first time by the headers, and after that by a vote of one byte. A rank whose
allocation fails goes straight to the next agreement, whichever that is.
"""

import collections
import contextlib
import copy
import itertools
import math
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from ep_layers.errors import EPError
from ep_layers.transport.all_to_all.backends import Backends
from ep_layers.transport.base import Request
from ep_layers.transport.group import shutdown, timeout_messages
from ep_layers.transport.group.deadlock import CallSequence
from ep_layers.transport.group.rendezvous import Rendezvous
from ep_layers.transport.group.timeout_messages import Step
from ep_layers.transport.header import Header, diagnose, unpack_headers
from ep_layers.transport.stats import direction_of

_POLL = timedelta(seconds=0.2)
_ROLL_CALL_SECONDS = 10.0
_FIRST_LOOK_SECONDS = 2.0  # of waiting for the GPU, until the store is asked for a verdict
_CLOCK_SLACK = 0.002  # gloo's timeouts are whole milliseconds

Receive = Callable[[], Tensor]  # waits for the rows of an exchange


class OperationFailed(Exception):
    """The operation fails on every rank, with `error`."""

    def __init__(self, error: EPError) -> None:
        self.error = error


class RowMessage(NamedTuple):
    """Rows for all ranks."""

    rows: Tensor
    sends: list[int]
    receives: list[int]


class Communicator(CallSequence):
    def __init__(
        self, rendezvous: Rendezvous, device: torch.device, timeout: float, name: str
    ) -> None:
        self._group = group = rendezvous.group
        activity = f"a call on the {name} transport"
        super().__init__(group.detector, f"{rendezvous.number} messages", activity)
        self._everyone = list(range(group.size))
        self._rendezvous, self._device = rendezvous, device
        self._backends: Backends | None = None
        # Gloo's operations hold its sockets, so only this refers to them, and no traceback.
        self._works: dict[int, Any] = {}
        self._work_ids = itertools.count()
        # Whether NCCL's last transfer has ended, and how long it may take.
        self._last_transfer: tuple[Callable[[], bool], float] = (lambda: True), 0.0
        self.stopped = False
        self.captured = False
        # Bytes by (rank, whether from the GPU), since the transport last cleared this.
        self.sent: collections.Counter[tuple[int, bool]] = collections.Counter()
        # The last operation that this rank has begun, and the last whose headers have all come.
        self.step = self._met = Step()
        self.headers: list[Header] = []  # of this operation, once the ranks have met
        with torch.inference_mode(False):
            self._votes = torch.zeros(group.size, 1, dtype=torch.uint8, device="cpu")
            self._yes, self._no = torch.zeros_like(self._votes), torch.ones_like(self._votes)
        self._open: set[Receive] = set()
        if group.size == 1:
            return
        self._backends = backends = Backends(rendezvous, timeout)
        try:
            backends.connect_gloo()
            if device.type == "cuda":
                backends.connect_nccl(device)
        except BaseException:
            self.stop(failing=True)
            raise
        self.detector.add(self)

    def has_graphs(self) -> bool:
        return self.captured

    def begin(self, request: Request) -> None:
        """Begin an operation, which lasts until `end` or OperationFailed."""
        self._request, self.headers = request, []

    def agree(self, error: EPError | None = None) -> list[Header]:
        """Every rank's header. Raises OperationFailed on all if any refuses, or if they differ."""
        request = self._request
        header = request.header if error is None else request.header.refused(error)
        if not self.headers:
            with request.stats.meeting(direction_of(header)):
                self.headers = verdicts = self._meet(header)
        elif self._vote(error is None):
            return self.headers
        else:
            verdicts = self._gather(header)
        if failure := diagnose(verdicts):
            while self._open:  # all ranks have started these
                self._open.pop()()
            raise OperationFailed(failure)
        return self.headers

    def end(self) -> None:
        """The operation's last agreement, after which nothing of it can fail."""
        self.agree()
        self._open.clear()

    def send(self, *messages: RowMessage) -> list[Receive]:
        """Start exchanges with all ranks. Each result has one more row, of zeros, at the end."""
        ready = []
        for rows, _, receives in messages:
            received = rows.new_empty(sum(receives) + 1, rows.shape[1])
            received[-1].zero_()
            ready.append((rows.contiguous(), received))
        self.agree()
        return [
            self._track(self._start(rows, self._everyone, sends, receives, out[:-1]), out)
            for (rows, out), (_, sends, receives) in zip(ready, messages, strict=True)
        ]

    def exchange(
        self, rows: Tensor, ranks: list[int], sends: list[int], receives: list[int]
    ) -> Receive:
        """Start an exchange of rows with `ranks`, in rising order, as all others do with theirs."""
        rows, out = rows.contiguous(), rows.new_empty(sum(receives), *rows.shape[1:])
        self.agree()
        return self._track(self._start(rows, ranks, sends, receives, out), out)

    def _meet(self, header: Header) -> list[Header]:
        self.step = Step(self.step.number + 1, header.operation)
        headers = self._gather(header)
        self._met = self.step
        return headers

    def _gather(self, header: Header) -> list[Header]:
        ones = [1] * self._group.size
        own = torch.frombuffer(bytearray(header.pack()), dtype=torch.uint8).expand(len(ones), -1)
        gathered = self._start(own, self._everyone, ones, ones, own.new_empty(own.shape))()
        return unpack_headers(gathered.numpy().tobytes())

    def _vote(self, yes: bool) -> bool:
        if self._group.size == 1:
            return yes
        own, ones = self._yes if yes else self._no, [1] * self._group.size
        return not self._start(own, self._everyone, ones, ones, self._votes)().numpy().any()

    def _track(self, wait: Receive, result: Tensor) -> Receive:
        self._open.add(wait)

        def once() -> Tensor:
            self._open.discard(wait)
            wait()
            return result

        return once

    def _start(
        self,
        rows: Tensor,
        ranks: list[int],
        sends: list[int],
        receives: list[int],
        received: Tensor,
    ) -> Receive:
        if len(ranks) == 1:
            received.copy_(rows)
            return lambda: received
        options, timeout = dist.AllToAllOptions(), self._request.options.timeout
        options.timeout = timedelta(seconds=timeout)
        # As bytes: a backend need not know the dtype.
        sent = rows.contiguous().view(-1).view(torch.uint8)
        target = received.view(-1).view(torch.uint8)
        width = math.prod(rows.shape[1:]) * rows.element_size()
        splits = [[n * width for n in counts] for counts in (receives, sends)]
        for rank, num_bytes in zip(ranks, splits[1], strict=True):
            if rank != self._group.rank:
                self.sent[rank, rows.is_cuda] += num_bytes
        if not rows.is_cuda and len(ranks) < self._group.size:
            # One gloo group serves all, so that a failure anywhere ends every rank's wait.
            by_rank = [dict(zip(ranks, split, strict=True)) for split in splits]
            splits = [[split.get(rank, 0) for rank in self._everyone] for split in by_rank]
        start, work_id = time.monotonic(), next(self._work_ids)
        if not rows.is_cuda:
            self._works[work_id] = self._live().gloo.alltoall_base(target, sent, *splits, options)
            return lambda: (self._wait_on_host(work_id, start, timeout), received)[1]

        work = self._live().nccl.alltoall_base(target, sent, *splits, options)
        self.captured |= torch.cuda.is_current_stream_capturing()
        own = self._last_transfer = work.is_completed, timeout

        def wait() -> Tensor:
            work.wait()  # the stream waits, not the host
            stream = torch.cuda.current_stream(received.device)
            received.record_stream(stream)
            if self._last_transfer is own and not self.captured:  # `work` keeps its tensors alive
                self._last_transfer = stream.record_event().query, timeout
            return received

        return wait

    def synchronize(self, timeout: float) -> None:
        """Wait for the current stream, which may be stuck behind a rank that died mid-transfer."""
        if self._device.type == "cpu":
            return
        done, start = torch.cuda.current_stream(self._device).record_event(), time.monotonic()
        next_look = _FIRST_LOOK_SECONDS
        while not done.query():
            waited = time.monotonic() - start
            if waited > next_look:
                next_look *= 2
                self._group.look_for_verdict()
            # Our kernels have their own deadlines.
            if waited > timeout and self._backends is not None and self._live().nccl is not None:
                self._call_roll(start, timeout)
            time.sleep(min(waited / 100, 0.01))

    def stop(self, failing: bool) -> None:
        backends, self._backends = self._backends, None
        self.stopped = True
        self.detector.remove(self)
        if backends is None:
            return
        is_done, seconds = self._last_transfer
        self._last_transfer = (lambda: True), 0.0
        if self.captured and not failing:  # a graph replays its transfers on the caller's stream
            is_done = torch.cuda.current_stream(self._device).record_event().query
        failing = failing or not shutdown.wait(is_done, seconds)
        self._works.clear()
        backends.close(failing, self.captured)

    def _live(self) -> Backends:
        if (backends := self._backends) is None or self.stopped:
            raise copy.copy(self.detector.verdict) or EPError("the transport has stopped")
        return backends

    def _wait_on_host(self, work_id: int, start: float, timeout: float) -> object:
        work = self._works.pop(work_id, None)
        try:
            while self._live() and not work.is_completed():
                self._group.raise_verdict()
                with contextlib.suppress(RuntimeError):
                    work.wait(_POLL)  # in between, Python handles signals
            with contextlib.suppress(RuntimeError):
                return work.wait()
        finally:
            del work
        self._call_roll(start, timeout)

    def _call_roll(self, start: float, timeout: float) -> NoReturn:
        """Find who is missing. A failure in gloo closes its sockets, so all who wait come here."""
        waited = time.monotonic() - start
        with self._rendezvous.needing_store(str(self.step)):
            try:
                self._live()
                self.detector.read_verdict()
                self._group.raise_verdict()
                absence = find_missing(self._rendezvous, waited, timeout, self.step, self._met)
            finally:
                self._live()  # or the failure is this rank's own doing, and must end nothing newer
        self._group.end(*absence)


def find_missing(
    rendezvous: Rendezvous, waited: float, timeout: float, step: Step, met: Step
) -> tuple[list[int], str]:
    """The arguments of GroupState.end, for ranks that wait in `step` and have all reached `met`."""
    own = waited, waited >= timeout - _CLOCK_SLACK
    _, missing, waits = rendezvous.call_roll("roll", own, _ROLL_CALL_SECONDS, 1)
    # With none missing, the late rank has arrived since, and has waited least.
    missing = missing or [min(waits, key=lambda rank: waits[rank][0])]
    state = timeout_messages.since(met)
    if waits and not any(timed_out for _, timed_out in waits.values()):  # so a socket closed
        state += f" and has {timeout_messages.LEFT}"
    elif met == step:
        state = timeout_messages.NO_ROWS
    return missing, timeout_messages.explain(step, timeout, dict.fromkeys(missing, state))
