"""Finds ranks that wait for each other on different call sequences, where no header can tell them.

Each mode of the kernels is a sequence, as is each other transport, and so are the rendezvous of
first calls. A thread looks at their waits, since the caller may be blocked anywhere. Once a wait
has stalled, it posts that in the store, with how many calls its rank had made on each other
sequence before. Two calls have crossed if neither rank had made the other's before its own.

A host cannot count what CUDA graphs replay. There a rank counts as not having made a call if the
waiting kernel has lacked it for some seconds, during which it was itself stalled elsewhere.

The verdict on a deadlock ends all calls in flight. A rank that cannot make its remaining calls
posts a verdict too.
"""

import collections
import contextlib
import json
import threading
import time
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from ep_layers import errors
from ep_layers.transport.group.store import Store, StoreLost

LOST = "this call or its dispatch began before an error that reset the connection; dispatch again"

_TICK_SECONDS = 0.25
_MAX_POLL_SECONDS = 4.0  # a long wait of many ranks must not load the store
_GRAPH_SECONDS = 5.0
_MAX_TURNS = 1024


class Wait(NamedTuple):
    number: int  # of the call on its sequence
    missing: list[int] | None = None  # only a kernel knows


class Stall(NamedTuple):
    """What a rank posts."""

    rank: int
    key: str
    activity: str
    number: int
    missing: list[int] | None
    seconds: float
    before: dict[str, int | None]  # at most this many calls on each; None where graphs hide them
    patience: float  # after which this rank's graphs are taken to have queued nothing else

    def lacks(self, other: "Stall", both_go_on: bool) -> bool:
        """Whether `other`'s rank has stalled without making this call first."""
        count = other.before.get(self.key, self.number)
        if count is not None:
            return count < self.number
        is_long = min(self.seconds, other.seconds) >= other.patience
        return both_go_on and is_long and other.rank in (self.missing or ())


class CallSequence:
    """A series of calls that every rank numbers alike. In this base class it is hosts that wait."""

    waits_on_gpu = False

    def __init__(self, detector: "DeadlockDetector", key: str, activity: str) -> None:
        self.detector, self.key, self.activity = detector, key, activity
        self.num_calls = 0
        self.timeout = 0.0  # of the last call
        # Where a stretch of calls began: the count here, and those of the other sequences.
        self.turns: collections.deque[tuple[int, dict[str, int]]] = collections.deque(
            maxlen=_MAX_TURNS
        )
        self._wait: Wait | None = None

    def count_call(self, timeout: float) -> int:
        """In the caller's order, before the call can wait. Returns its number."""
        if self.detector.latest != self.key:
            self.detector.latest = self.key
            self.turns.append((self.num_calls, self.detector.counts()))
        self.timeout = timeout
        self.num_calls += 1
        return self.num_calls

    @contextlib.contextmanager
    def waiting(self, number: int) -> Iterator[None]:
        """The wait inside must end once the detector has a verdict."""
        self._wait = Wait(number)
        try:
            yield
        finally:
            self._wait = None

    # The watching thread calls these three, so they must not block.

    def has_graphs(self) -> bool:
        """Whether a CUDA graph may make calls that are not counted."""
        return False

    def current_wait(self) -> Wait | None:
        return self._wait

    def abort(self) -> None:
        """End the waits that cannot look at the verdict themselves."""


class DeadlockDetector:
    """One group's sequences, until there is a verdict."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._store: Store | None = None  # once the ranks have met
        self._topic = ""
        self.verdict: errors.EPError | None = None
        self.latest = ""  # the key of the sequence that was called last
        self._sequences: dict[str, CallSequence] = {}
        self._since: dict[tuple[str, int], float] = {}  # when each wait was first seen
        self._posts: dict[str, str | None] = {}  # as last read during these waits
        self._next_poll = 0.0
        self.first_calls = CallSequence(
            self, "first calls", "a Dispatcher's or a layer's first call"
        )
        self.add(self.first_calls)

    def start(self, store: Store, topic: str) -> None:
        """After a rendezvous. The first one's topic tells this detector's keys from older ones."""
        if self._store is None:
            store.retract("")  # every rank has heard of the last verdict
            self._topic, self._store = topic, store
            _start_watching(self)

    def add(self, sequence: CallSequence) -> None:
        # Replaced, not changed, since the thread may be reading it.
        self._sequences = self._sequences | {sequence.key: sequence}

    def remove(self, sequence: CallSequence) -> None:
        self._sequences = {k: c for k, c in self._sequences.items() if c is not sequence}

    def __contains__(self, sequence: CallSequence) -> bool:
        return self._sequences.get(sequence.key) is sequence

    def counts(self) -> dict[str, int]:
        return {key: sequence.num_calls for key, sequence in self._sequences.items()}

    def has_graphs(self) -> bool:
        return any(sequence.has_graphs() for sequence in self._sequences.values())

    def read_verdict(self) -> None:
        """For a rank that misses another, which may have left because of one."""
        if self._store is not None and self.verdict is None:
            self._accept(self._store.peek(f"verdict/{self._topic}"))

    def decide(self, error: errors.EPError) -> None:
        """Make `error` the verdict, unless some rank has posted one already."""
        if self._store is not None:
            text = json.dumps([type(error).__name__, str(error)])
            self._accept(self._store.decide(f"verdict/{self._topic}", text))

    def _accept(self, posted: str | None) -> None:
        if posted is not None:
            kind, message = json.loads(posted)
            self.verdict = getattr(errors, kind)(message)

    def look(self) -> None:
        """One tick of the thread."""
        assert self._store is not None
        sequences, now = self._sequences.values(), time.monotonic()
        waits = {each: wait for each in sequences if (wait := each.current_wait())}
        seen = [(each.key, wait.number) for each, wait in waits.items()]
        if self._since.keys() != set(seen):
            self._store.retract(f"stall/{self._topic}")
            self._posts, self._next_poll = {}, now + _TICK_SECONDS / 2
        self._since = {name: self._since.get(name, now) for name in seen}
        if waits and self.verdict is None and now >= self._next_poll:
            stalls = [self._describe(each, waits, now) for each in waits]
            self._next_poll = now + min(stalls[0].seconds / 4, _MAX_POLL_SECONDS)
            with contextlib.suppress(StoreLost):  # the wait's own deadline reports a lost store
                self._compare(self._store, stalls)
        if self.verdict is not None:
            self.abort()

    def abort(self) -> None:
        for sequence in self._sequences.values():
            sequence.abort()

    def _describe(self, own: CallSequence, waits: dict[CallSequence, Wait], now: float) -> Stall:
        number, missing = waits[own]
        counts, turns = self.counts(), list(own.turns)
        if turns and not own.has_graphs():  # if the call's turn is forgotten, a later one bounds it
            counts = next((c for first, c in reversed(turns) if first < number), turns[0][1])
        before: dict[str, int | None] = {}
        for key, other in self._sequences.items():
            if not (other.waits_on_gpu and (own.has_graphs() or other.has_graphs())):
                before[key] = counts.get(key, 0)
            elif other not in waits:
                before[key] = None
        # A host can be far ahead of its replays, but a kernel only of those on other streams.
        patience = min(own.timeout / 2, _GRAPH_SECONDS if own.waits_on_gpu else own.timeout)
        seconds = now - self._since[own.key, number]
        return Stall(self._rank, own.key, own.activity, number, missing, seconds, before, patience)

    def _compare(self, store: Store, stalls: list[Stall]) -> None:
        """A sequence has one key, with the last stall that any rank has posted."""
        self.read_verdict()
        if self.verdict is not None:
            return
        others = [key for key in self._sequences if any(key != own.key for own in stalls)]
        prefix, earlier = f"stall/{self._topic}/", self._posts
        self._posts = {key: store.peek(prefix + key) for key in others}
        for own in stalls if others else ():
            store.post(prefix + own.key, json.dumps(own))
            for key, text in self._posts.items():
                if text is None or key == own.key:
                    continue
                other, is_new = Stall(*json.loads(text)), earlier.get(key, text) != text
                if own.lacks(other, is_new) and other.lacks(own, is_new):
                    return self.decide(errors.RankMismatch(_explain(own, other)))


def _explain(*stalls: Stall) -> str:
    first, second = sorted(stalls, key=lambda stall: stall.rank)
    return (
        f"rank {first.rank} is in {first.activity}, but rank {second.rank} is in "
        f"{second.activity}; every rank must make the same calls in the same order"
    )


_detectors: weakref.WeakSet[DeadlockDetector] = weakref.WeakSet()
_lock = threading.Lock()
_thread: threading.Thread | None = None


def _start_watching(detector: DeadlockDetector) -> None:
    global _thread
    with _lock:
        _detectors.add(detector)
        if _thread is None or not _thread.is_alive():  # as after a fork
            _thread = threading.Thread(target=_keep_watch, name="ep_layers-watch", daemon=True)
            _thread.start()


def _keep_watch() -> None:
    while True:
        time.sleep(_TICK_SECONDS)
        _look_at_all()


def _look_at_all() -> None:
    with _lock:
        detectors = list(_detectors)
    for detector in detectors:
        detector.look()
