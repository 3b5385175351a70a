"""One group's connection for the kernels: its stream, control blocks, window and mailbox.

Every dispatch and combine, in either mode, reaches the extension through `Channel.launch`. The
mode's `start` decides when and on which stream.
"""

import atexit
import collections
import contextlib
import math
import sys
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ep_layers import kernels
from ep_layers.errors import EPError
from ep_layers.kernels.launch_args import CombineArgs, DispatchArgs, LaunchSettings, LendingArgs
from ep_layers.transport.group import shutdown, timeout_messages
from ep_layers.transport.group.deadlock import CallSequence, Wait
from ep_layers.transport.hardware import topology
from ep_layers.transport.header import diagnose, unpack_headers
from ep_layers.transport.peer.inflight import Blanks, InFlightTensors, current_stream
from ep_layers.transport.peer.receive import Receive, ReceiveHook
from ep_layers.transport.peer.window import Blocks, CannotMap, Peers, map_blocks, on_every_rank
from ep_layers.transport.stats import CALLS, TransferStats

T = TypeVar("T")
OperationArgs = DispatchArgs | CombineArgs | LendingArgs

_POLL_SECONDS = 0.05  # how often a waiting host lets Python handle signals
_CLOSE_SECONDS = 1.0
_HURRIED_SECONDS = 0.2
_GLANCE_SECONDS = 0.005  # for an idle stream to pass an event
_TRACE_SECONDS = 1.0

# PyTorch's allocator may name a stream long after its last use, so streams are reused, not freed.
_spare_streams: dict[torch.device, list[torch.cuda.Stream]] = collections.defaultdict(list)
# Closed, but a kernel or a captured graph may still use their memory.
_retired: list["Channel"] = []
_is_exiting = False


class WindowSize(NamedTuple):
    """The most of any rank, so that each can tell alone whether all windows are large enough."""

    tokens: int
    slots: int  # rows that return to their source rank in a combine
    routes: int


class LaunchArgs(NamedTuple):
    """What all launches of one request and window size share."""

    settings: LaunchSettings
    window_size: WindowSize
    window_bytes: int
    may_overflow: bool  # N is less than the worst case
    stats: TransferStats
    counter: int  # which of its counters the kernels add to


class Channel(CallSequence):
    waits_on_gpu = True
    low_latency = False
    may_cross = True  # False where the hosts meet before each of its operations
    unit = "operation"  # what errors call one
    growth = 1.25  # so that a slowly rising T does not grow the window in every step

    def __init__(self, peers: Peers, device: torch.device, timeout: float) -> None:
        rendezvous, mode = peers.rendezvous, "low-latency" if self.low_latency else "normal"
        activity = f"a call on the kernels in {mode} mode"
        super().__init__(rendezvous.group.detector, f"{rendezvous.number} kernels", activity)
        _free_retired()
        self._peers, self._device = peers, device
        self.window: Blocks | None = None
        self.window_bytes = 0
        self.kept: list[Tensor] = []
        self.both_steps = kernels.extension().SEND | kernels.extension().RECEIVE
        self._spare_events: list[torch.cuda.Event] = []
        self._closed = False
        self._num_reports = self._num_finished = 0
        self._controls = self._map(kernels.extension().CONTROL_BYTES, timeout)
        try:
            # So every control block is zero before any is written.
            on_every_rank(peers, "a connection", timeout, "set up its connection", self._set_up)
        except BaseException:
            self._release_resources()
            raise
        self.detector.add(self)

    def _set_up(self) -> None:
        native, device, spare = kernels.extension(), self._device, _spare_streams[self._device]
        # Not from PyTorch's pool, where it could be some communicator's stream as well.
        self.stream = (
            spare.pop()
            if spare
            else torch.cuda.ExternalStream(native.create_urgent_stream(device.index), device)
        )
        self._mailbox = torch.zeros(
            native.MAILBOX_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True
        )
        self.blanks = Blanks(device)
        self.launcher = native.Launcher(
            self.low_latency,
            device.index,
            self.stream.cuda_stream,
            self._peers.place,
            len(self._peers.ranks),
            self._controls.address,
            self._controls.block_bytes,
            self._mailbox.data_ptr(),
        )
        self.report = self.launcher.report()  # a view of the mailbox

    def has_graphs(self) -> bool:
        return self.launcher.was_captured()

    def current_wait(self) -> Wait | None:
        stall = self.launcher.take_stall()
        return Wait(*stall) if stall and self.may_cross else None

    def abort(self) -> None:
        self.launcher.abort()

    def launch(
        self,
        args: OperationArgs,
        launch: LaunchArgs,
        stream: int,
        blocking: bool,
        steps: int,
        saved_sequence: int = 0,
        report_id: int = 0,
    ) -> None:
        """Launch a kernel, behind the work on the caller's `stream`.

        Args:
            args: the kernel's tensors and sizes, whose type picks the kernel.
            launch: the header and settings.
            stream: the caller's stream.
            blocking: whether that stream waits for the kernel.
            steps: SEND, RECEIVE or both. A launch that sends must come from `open`.
            saved_sequence: in low-latency mode, the address of the word that ties two halves.
            report_id: not 0 if the host will wait for the kernel's report.
        """
        launcher, settings = self.launcher, launch.settings
        if isinstance(args, DispatchArgs):
            launcher.dispatch(args, settings, stream, blocking, steps, saved_sequence, report_id)
        elif isinstance(args, CombineArgs):
            launcher.combine(args, settings, stream, blocking, steps, saved_sequence, report_id)
        else:
            launcher.lend(args, settings, stream, blocking, steps, report_id)

    def open(
        self,
        args: OperationArgs,
        launch: LaunchArgs,
        stream: int,
        blocking: bool,
        steps: int,
        saved_sequence: int = 0,
        wait: bool = False,
        reports: bool = False,
    ) -> None:
        """Make an operation's first launch, growing the window as needed.

        The host waits for `self.report` if `wait` is set, or if the window is too small. Ranks that
        agree on a call also agree on the latter. With `reports`, it may `wait_for_report` later.
        """
        timeout, stats = launch.settings.timeout, launch.stats
        self.raise_if_missing(timeout)
        if self._closed:
            raise EPError("the Dispatchers that used this window are closed")
        if not wait and launch.window_bytes <= self.window_bytes:
            self.count_call(timeout)
            self._num_reports += reports
            report_id = self._num_reports if reports else 0
            return self.launch(args, launch, stream, blocking, steps, saved_sequence, report_id)
        topology.refuse_capture(
            "a dispatch without max_recv_rows" if wait else "growing the window"
        )
        while True:
            self._num_reports += 1
            self.count_call(timeout)
            self.launch(args, launch, stream, blocking, steps, saved_sequence, self._num_reports)
            self.wait_for_report(stats, timeout)
            if not self.report.must_grow:
                return self.raise_if_missing(timeout)
            stats.add(launch.counter, CALLS, -1)  # the kernel counts every try
            with stats.blocked:
                self._grow(self.report.max_window_bytes, timeout)

    def wait_for_report(self, stats: TransferStats, timeout: float) -> None:
        try:
            with stats.blocked:
                while not self.launcher.wait_for_report(self._num_reports, _POLL_SECONDS):
                    pass  # the kernel has the deadline
        except RuntimeError:  # as in `check`
            self.raise_if_missing(timeout)
            raise

    def start(
        self,
        args: OperationArgs,
        launch: LaunchArgs,
        tensors: InFlightTensors,
        result: T,
        blocking: bool,
    ) -> Callable[[], T]:
        """Start an operation whose result is already allocated, and return its hook."""
        self.open(args, launch, tensors.origin.cuda_stream, blocking, self.both_steps)
        return self.hook(tensors, result, blocking)

    def hook(self, tensors: InFlightTensors, result: T, blocking: bool) -> Callable[[], T]:
        if blocking:
            tensors.release(tensors.origin)
            return lambda: result
        spare = self._spare_events
        done = spare.pop() if spare else torch.cuda.Event()
        done.record(self.stream)

        def wait() -> T:
            stream = current_stream(self._device)
            done.wait(stream)
            spare.append(done)
            tensors.release(stream)
            return result

        return wait

    def _map(self, num_bytes: int, timeout: float) -> Blocks:
        return map_blocks(self._peers, self._device, num_bytes, timeout)

    def _grow(self, needed: int, timeout: float) -> None:
        """All ranks have just exchanged headers, so none uses a window."""
        self._peers.rendezvous.purpose = "the growing of the window"
        num_bytes = max(needed, int(self.window_bytes * self.growth))
        try:
            window = self._map(num_bytes, timeout)
        except CannotMap as error:
            raise EPError(f"the window cannot grow to {num_bytes} bytes: {error}") from None
        self.launcher.set_window(window.address, window.block_bytes)
        if self.window is not None:
            self.window.release()
        self.window, self.window_bytes = window, window.block_bytes

    def raise_if_missing(self, timeout: float) -> None:
        if not self._closed and (missing := self.launcher.missing_ranks()):
            self._peers.rendezvous.group.raise_verdict()
            ranks = [self._peers.ranks[place] for place in missing]
            number, operation, traces = self.launcher.read_traces(_TRACE_SECONDS)
            step = timeout_messages.Step(number, operation, self.unit)
            states = {
                rank: timeout_messages.state_of(timeout_messages.Trace(*traces[place]), step)
                for rank, place in zip(ranks, missing, strict=True)
                if traces  # none if the GPU did not answer
            }
            self._peers.rendezvous.group.end(ranks, timeout_messages.explain(step, timeout, states))

    def take_error(self) -> EPError | None:
        """The first error that a kernel has reported since the last one was taken."""
        if not (headers := self.launcher.take_error()):
            return None
        return diagnose(unpack_headers(headers)) or EPError(
            "a CUDA graph was replayed between a low-latency call's start and its hook, and "
            "may have overwritten its rows; call the hook first"
        )

    def check(self, timeout: float) -> None:
        """Wait for every kernel, each of which has its deadline, and raise what they report."""
        num_launches = self.launcher.num_launches()
        if self.has_graphs() or num_launches != self._num_finished:
            try:
                if self.has_graphs():  # a graph replays our kernels on the caller's stream
                    self.stream.wait_stream(current_stream(self._device))
                self._wait_until_idle(math.inf)
            except RuntimeError:  # the GPU can fail when a kernel that gives up tells a lost host
                self.raise_if_missing(timeout)
                raise
            self._num_finished = num_launches
        self.raise_if_missing(timeout)
        if error := self.take_error():
            raise error

    def is_idle(self) -> bool:
        """Whether `check` would not have to wait."""
        if self.has_graphs():
            return current_stream(self._device).query() and self._wait_until_idle(_GLANCE_SECONDS)
        num_launches = self.launcher.num_launches()
        return num_launches == self._num_finished or self._wait_until_idle(_GLANCE_SECONDS)

    def _wait_until_idle(self, seconds: float) -> bool:
        self.launcher.join()
        start = time.monotonic()
        while not self.launcher.is_idle():
            waited = time.monotonic() - start
            if waited > seconds:
                return False
            time.sleep(min(waited / 100, 0.01))
        return True

    def close(self) -> None:
        """Tell the other ranks, and free the memory unless kernels are still running."""
        self._retire(_CLOSE_SECONDS)
        _free_retired()

    def leave(self, failing: bool) -> None:
        """As `close`, but end the kernels' waits unless they may finish. It never raises."""
        with contextlib.suppress(RuntimeError):  # the GPU has failed, which is reported elsewhere
            if failing or not shutdown.wait(self._is_finished()):
                self.abort()
            # Unmapping may wait for another group's kernel. The next connection frees what is left.
            if shutdown.is_hurried():
                self._retire(_HURRIED_SECONDS)
            elif _is_exiting:
                self._retire(_CLOSE_SECONDS)
            else:
                self.close()

    def _is_finished(self) -> Callable[[], bool]:
        if self.has_graphs():  # on any stream
            return kernels.extension().drain(self._device.index)
        self.launcher.join()
        return self.launcher.is_idle

    def _retire(self, seconds: float) -> None:
        if not self._closed:
            self._closed = True
            self.detector.remove(self)
            _retired.append(self)
            self.launcher.leave()
        self._wait_until_idle(seconds)

    def _free(self) -> bool:
        if self.has_graphs() or not self.launcher.is_idle():
            return False
        self._release_resources()
        self._num_finished = self.launcher.num_launches()  # the stream may soon be another's
        return True

    def _release_resources(self) -> None:
        for mapping in (self.window, self._controls):
            if mapping is not None:
                mapping.release()
        self.window, self.window_bytes = None, 0
        self.kept.clear()
        if hasattr(self, "stream"):
            _spare_streams[self._device].append(self.stream)


class LowLatencyChannel(Channel):
    """csrc/low_latency/exchange.cuh says why a start must first complete the call before last."""

    low_latency = True

    def __init__(self, peers: Peers, device: torch.device, timeout: float) -> None:
        self._native = kernels.extension()
        self._max_pending = self._native.NUM_SLOTS // 2 - 1
        # None stands for a call that ran both halves at once.
        self._recent: collections.deque[Receive | None] = collections.deque()
        super().__init__(peers, device, timeout)

    def start(
        self,
        args: OperationArgs,
        launch: LaunchArgs,
        tensors: InFlightTensors,
        result: T,
        blocking: bool,
    ) -> Callable[[], T]:
        native = self._native
        grows = launch.window_bytes > self.window_bytes
        self.complete(keep=0 if grows else self._max_pending)
        whole = blocking or grows
        steps = self.both_steps if whole else native.SEND
        saved = 0 if whole else tensors.new((1,), torch.int64).data_ptr()
        self.open(args, launch, tensors.origin.cuda_stream, True, steps, saved)
        if blocking:
            self._recent.append(None)
            tensors.release(tensors.origin)
            return lambda: result
        results = tensors.results
        receive = Receive(
            lambda stream: self.launch(args, launch, stream, True, native.RECEIVE, saved),
            tensors,
        )
        self._recent.append(receive)
        if whole:
            receive.cancel()
        return ReceiveHook(receive, result, results)

    def complete(self, keep: int) -> None:
        """Launch the second half of all but the last `keep` calls."""
        while len(self._recent) > keep:
            receive = self._recent[0]
            if receive and receive.is_pending and not receive.may_run_unasked():
                raise EPError(
                    "a low-latency call was started on one side of a CUDA graph capture and its "
                    "hook was not called there; call the hook first"
                )
            self._recent.popleft()
            if receive:
                receive.run()

    def drop_pending(self) -> None:
        for receive in filter(None, self._recent):  # no other rank needs these
            receive.is_lost = receive.is_pending
            receive.cancel()


def _free_retired() -> None:
    _retired[:] = [channel for channel in _retired if not channel._free()]


@atexit.register
def _leave_retired() -> None:
    """No group knows these any more, but their last kernels may still be waiting.

    It was registered after the groups' handler, so it runs first.
    """
    global _is_exiting
    _is_exiting = True
    for channel in list(_retired):
        if not channel.has_graphs():
            channel.leave(failing=hasattr(sys, "last_value"))
