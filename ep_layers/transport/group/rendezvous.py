"""How the ranks of a group exchange small values before they have a transport."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch.distributed as dist

from ep_layers.transport.group.state import GroupState
from ep_layers.transport.group.store import Roll, StoreLost

T = TypeVar("T")


class Rendezvous:
    """A series of exchanges through the group's store, each with a deadline.

    `ordinal` counts the Dispatchers that this rank has made.
    """

    def __init__(self, group: GroupState, ordinal: int, purpose: str = "") -> None:
        self.group = group
        self.purpose = purpose  # of the next exchanges, for errors; by default, connecting
        self.number = ordinal  # from the first exchange on, the same on every rank
        self.topic = ""  # likewise, and unlike any other Rendezvous's
        self._ordinal = ordinal
        self._step = 0

    def exchange(self, value: Any, timeout: float) -> list[Any]:
        """Every rank's `value`, as JSON carries it. All ranks succeed, or all time out."""
        group = self.group
        if group.size == 1:
            return [value]
        self._step += 1
        purpose = self.purpose or f"the first dispatch of Dispatcher {self._ordinal}"
        with self.needing_store(purpose):
            if self._step == 1:
                roll = self._open(value, timeout)
            else:
                roll = self.call_roll(str(self._step), value, timeout)
        if not roll.missing:
            return list(roll.values.values())
        state = "stopped answering" if self.purpose or self._step > 1 else "never connected"
        group.end(roll.missing, f"{state}, and went missing from {purpose} for {timeout:g} s")

    def ask(self, request: Callable[[dist.Store], T], timeout: float) -> T:
        """Run `request(store)`, for data that only one rank reads. Keys start with `topic`."""
        with self.needing_store(self.purpose):
            return self.group.store.ask(request, time.monotonic() + timeout)

    def call_roll(self, name: str, value: Any, seconds: float, spare: int = 0) -> Roll:
        topic = f"{self.topic}/{name}"
        return self.group.store.call_roll(topic, value, seconds, self._ordinal, spare)

    @contextlib.contextmanager
    def needing_store(self, where: str) -> Iterator[None]:
        """Ends the group if the store is lost, without which no rank knows who else is left."""
        try:
            yield
            return
        except StoreLost:
            pass
        self.group.end(
            self.group.everyone_else(),
            f"may have stopped or been cut off in {where}: the group's store is gone or silent",
        )

    def _open(self, value: Any, timeout: float) -> Roll:
        group, calls = self.group, self.group.detector.first_calls
        # A rank that has yet to hear of a verdict must not meet those that have.
        door = f"{group.num_verdicts}/{self.purpose}"
        calls.num_calls = group.num_rendezvous
        with contextlib.nullcontext() if self.purpose else calls.waiting(calls.count_call(timeout)):
            roll = group.store.open(door, [group.num_rendezvous, value], timeout, self._ordinal)
        if not roll.missing:
            self.topic = roll.topic
            self.number = group.num_rendezvous = 1 + max(count for count, _ in roll.values.values())
            calls.num_calls = self.number
            group.detector.start(group.store, roll.topic)
        return roll._replace(values={rank: pair[1] for rank, pair in roll.values.items()})
