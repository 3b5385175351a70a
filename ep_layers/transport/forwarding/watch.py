"""Ends forwarded calls that are stuck on the GPU, whatever the caller's thread is doing.

No host waits for another, and NCCL's kernels have no deadline. So the kernels of
csrc/normal/opening.cu note each call's progress in pinned memory, and the group's deadlock detector
has this sequence read it. A call that is held, or has stalled for its timeout, halts the transport.
The caller gets the error from its next call. Where that thread cannot have the GIL, the Watchdog of
csrc/network/watchdog.h halts the transport first, and the error is found afterwards.
"""

import contextlib
import copy
import functools
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NoReturn

import numpy as np
import torch

from ep_layers.errors import EPError
from ep_layers.transport.all_to_all.communicator import find_missing
from ep_layers.transport.all_to_all.pending import explain_failure
from ep_layers.transport.forwarding.network import Network
from ep_layers.transport.group.deadlock import CallSequence, Wait
from ep_layers.transport.group.rendezvous import Rendezvous
from ep_layers.transport.group.store import StoreLost
from ep_layers.transport.group.timeout_messages import Step
from ep_layers.transport.group.worker import Worker
from ep_layers.transport.header import Header, unpack_headers

if TYPE_CHECKING:
    from ep_layers._C import Watchdog

# The words of a Board and of an Opening, as in csrc/normal/opening.h.
BEGAN, OPENED, ENDED, FAILED, HELD, RELEASED, OPERATIONS = range(7)
_BOARD_WORDS, HEADER_WORDS, OPENING_WORDS = 8, 64, 76
_GRACE_SECONDS = 30.0  # after a halt, for a replayed call to move on
_boards_for_good: list[np.ndarray] = []  # a halted Watchdog goes on watching for replays


class Watch(CallSequence):
    waits_on_gpu = True

    def __init__(
        self, rendezvous: Rendezvous, memory: torch.Tensor, network: Network, watchdog: "Watchdog"
    ) -> None:
        """`memory` is from `new_board`, and is the Watchdog's too."""
        self._rendezvous, self._group, self._watchdog = rendezvous, rendezvous.group, watchdog
        self._network = network
        if network.rail is not None:
            watchdog.guard_rail(network.rail)
        key, activity = f"{rendezvous.number} messages", "a call on the forwarding transport"
        super().__init__(self._group.detector, key, activity)
        self.board = memory.numpy()[:_BOARD_WORDS]
        self.openings = memory.numpy()[_BOARD_WORDS:].reshape(-1, OPENING_WORDS)
        self.captured = self._is_halted = False
        self._worker = Worker()
        self._absence: tuple[list[int], str] | None = None
        self._seen = 0, 0.0  # the unfinished call of the last look, and since when
        self._is_paused = self._has_acted = False
        self._acting = threading.Lock()
        self.detector.add(self)

    def guard_kernels(self, mailbox: torch.Tensor) -> None:
        """From now on a halt ends the waits of this mailbox's kernels."""
        self._watchdog.guard_kernels(mailbox.data_ptr())
        self._network.guard(mailbox)
        self._mailbox = mailbox

    def count_call(self, timeout: float) -> int:
        if timeout != self.timeout:
            self._watchdog.set_timeout(timeout)
        return super().count_call(timeout)

    def headers(self) -> list[Header]:
        return unpack_headers(np.ascontiguousarray(self.openings[:, :HEADER_WORDS]).tobytes())

    def is_ending(self) -> bool:
        """Whether the transport has halted, or is about to."""
        if self._is_halted:
            return True
        if look := self._watchdog.last_look():
            self._act(functools.partial(self._explain, *look))
        elif relays := self._network.aborted_relays():
            self._act(functools.partial(self._blame, relays))
        return self._has_acted

    def raise_if_halted(self) -> None:
        if self.is_ending():
            while not self._is_halted:  # the worker is finding the error
                time.sleep(0.01)
            if self in self.detector:  # or the group has raised it, and may have moved on
                self._group.raise_verdict()
                if self._absence is not None:
                    self._group.end(*self._absence)
            raise copy.copy(self.detector.verdict) or EPError("the transport has stopped")

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For a wait of the host in the middle of a call, which has a deadline of its own."""
        self._is_paused = True
        self._watchdog.set_timeout(math.inf)
        try:
            yield
        finally:
            self._seen, self._is_paused = (0, 0.0), False
            self._watchdog.set_timeout(self.timeout)

    def fail(self, error: EPError) -> NoReturn:
        """Make `error` the group's verdict, for a call whose messages this rank cannot answer."""
        self._then_abort(lambda: self.detector.decide(error))
        self.raise_if_halted()
        raise error

    def give_up(self, cause: BaseException) -> None:
        """This rank has left a call half queued, so its next message would meet the wrong one."""
        reason = f"left a call on the forwarding transport unfinished, for {type(cause).__name__}"
        self._absence = self._absence or ([self._group.rank], reason)
        self.abort()

    def stop(self, failing: bool) -> None:
        if failing:  # not by the worker, which may be busy while the caller goes on to abort NCCL
            self._feed()
            self._watchdog.halt()
        if self.captured:
            _boards_for_good.append(self.board)
        self._is_halted = True
        self.detector.remove(self)
        self._worker.start(lambda: self._watchdog.stop())  # after any halt, which needs our memory
        self._worker.stop()

    # The detector's thread calls these.

    def has_graphs(self) -> bool:
        return self.captured

    def current_wait(self) -> Wait | None:
        self._feed()
        self.is_ending()
        words, now = self.board.tolist(), time.monotonic()
        began, opened, ended, _, held, *_ = words
        if began == ended or self._is_paused or self._is_halted:
            return None
        seen, since = self._seen
        if began != seen:
            self._seen = began, now
            return None
        if held or now - since >= self.timeout:
            self._act(functools.partial(self._explain, words, now - since))
        # An opening needs every rank, so it lacks any that is stuck in another call.
        return Wait(began, self._group.everyone_else() if opened < began else None)

    def abort(self) -> None:
        if not self._is_halted:
            self._feed()
            self._worker.start(self._watchdog.halt)
            self._is_halted = True  # last, or `stop` could queue its own job first

    def _feed(self) -> None:
        self._watchdog.feed(_GRACE_SECONDS if self.captured else math.inf)

    def _act(self, find_error: Callable[[], None]) -> None:
        with self._acting:
            if not self._has_acted:
                self._has_acted = True
                self._worker.start(lambda: self._then_abort(find_error))

    # The worker runs these.

    def _then_abort(self, job: Callable[[], None]) -> None:
        try:
            job()
        except StoreLost:
            reason = "may have stopped or been cut off: the group's store is gone or silent"
            self._absence = self._group.everyone_else(), reason
        finally:
            self.abort()

    def _blame(self, relays: list[int]) -> None:
        self.detector.read_verdict()
        self._absence = relays, "gave up a call on the forwarding transport in the middle of it"

    def _explain(self, words: list[int], waited: float) -> None:
        """`words` are the board's, when the call was stuck."""
        if words[HELD]:
            return self.detector.decide(explain_failure(self.headers()))
        self.detector.read_verdict()
        if self.detector.verdict is None:
            step, met = (Step(n, words[OPERATIONS + n % 2]) for n in (words[BEGAN], words[OPENED]))
            self._absence = find_missing(self._rendezvous, waited, self.timeout, step, met)


def new_board(num_ranks: int) -> torch.Tensor:
    words = _BOARD_WORDS + num_ranks * OPENING_WORDS
    return torch.zeros(words, dtype=torch.int64, device="cpu", pin_memory=True)
