"""A group's part of the job's store: requests with a deadline, and the roll call built on them.

In a roll call each rank sets `{topic}/{rank}`. The first to see all of those, or to run out of
time, sets `{topic}/verdict` for everyone, and the last to read it deletes the keys. After a failure
only `ended` stays, which tells a rank that comes too late.

The store may hold keys of an earlier group of the same name, or of a process that has died. So the
ranks open a series of roll calls with a random topic: each writes one to a key called the door
when it arrives, and all follow the latest.
"""

import contextlib
import json
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from ep_layers.transport.group.worker import Worker, is_stopping

T = TypeVar("T")

_SILENCE_SECONDS = 5.0  # a store that is frozen or cut off does not fail, it stays silent
_POLL_SECONDS = 0.2
_FOLLOW_SECONDS = 0.5  # for the ranks that wait to follow the topic of one that has just arrived
_MAX_FOLLOW_SECONDS = 2.0
_CLOSE_SECONDS = 0.3


class StoreLost(Exception):
    """The store is gone, or does not answer."""


class Roll(NamedTuple):
    topic: str
    missing: list[int]
    values: dict[int, Any]  # by rank. Empty on a missing rank, and where an opening has failed


class Store:
    def __init__(self, store: dist.Store, rank: int, size: int, era: str = "") -> None:
        """`era` tells this group from an earlier one of its name, until the ranks have met."""
        self._store: dist.Store | None = store
        self.rank, self.size = rank, size
        self._worker: Worker | None = None
        self._lock = threading.Lock()
        self._era = era  # later, the topic of the last opening that succeeded. It dates `ended`
        self._failed_topic = ""  # of the last failure that this rank knows of
        self.is_silent = False
        self._posted: set[str] = set()
        self.interrupt: Callable[[], None] = lambda: None  # may raise, to end a roll call

    @property
    def host(self) -> str | None:
        """The name by which this rank reaches the store, if it does so over TCP."""
        store = self._store
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        return store.host if isinstance(store, dist.TCPStore) else None

    def ask(self, request: Callable[[dist.Store], T], deadline: float = 0.0) -> T:
        """Run `request(store)`. It has until `deadline`, and at least _SILENCE_SECONDS."""
        answer, waited = self._start(request), 0.0
        try:
            while waited < _SILENCE_SECONDS or time.monotonic() < deadline:
                if is_stopping():  # the process may be about to exit
                    raise StoreLost
                try:
                    result, self.is_silent = answer.result(_POLL_SECONDS), False
                    return result
                except TimeoutError:
                    waited += _POLL_SECONDS  # not the clock's, as this process may be suspended
        except dist.DistError:
            pass
        finally:
            answer.cancel()
        self.is_silent = True
        raise StoreLost

    def open(self, door: str, value: Any, seconds: float, ordinal: int) -> Roll:
        """The first roll call of a series, whose later topics start with the one returned."""
        roll = self._call_roll("", f"door/{door}", value, seconds, ordinal, 0)
        if not roll.missing:
            self._era = roll.topic
        return roll

    def call_roll(
        self, topic: str, value: Any, seconds: float, ordinal: int = 0, spare: int = 0
    ) -> Roll:
        """Wait until at most `spare` ranks are missing. All who came get the same answer.

        With `spare`, a timeout has already passed, so a silent store is not given `seconds` more.
        `ordinal` counts the Dispatchers that this rank had made. It tells a rank that is late for
        a failed roll call from one that skipped it and comes back with a newer Dispatcher.
        """
        return self._call_roll(topic, "", value, seconds, ordinal, spare)

    def peek(self, key: str) -> str | None:
        return self.ask(lambda store: _peek(store, key))

    def post(self, key: str, text: str) -> None:
        """Set a key that lasts until `retract` or `close`."""
        self._posted.add(key)
        self.ask(lambda store: store.set(key, text))

    def decide(self, key: str, text: str) -> str:
        """As `post`, unless some rank has set the key already. Returns what it holds."""
        self._posted.add(key)
        return self.ask(lambda store: store.compare_set(key, "", text)).decode()

    def retract(self, prefix: str) -> None:
        """Start to delete what this rank has posted under `prefix`."""
        keys = [key for key in list(self._posted) if key.startswith(prefix)]
        self._posted.difference_update(keys)
        if keys and not self.is_silent:
            with contextlib.suppress(StoreLost):  # closed
                self._start(lambda store: [store.delete_key(key) for key in keys])

    def close(self) -> None:
        self.retract("")
        if self._failed_topic and not self.is_silent:
            self._start(lambda store: store.delete_key("ended"))
        with self._lock:
            self._store = None
        if self._worker is not None:
            self._worker.stop(0 if self.is_silent else _CLOSE_SECONDS)

    def _start(self, request: Callable[[dist.Store], T]) -> Future[T]:
        with self._lock:
            if (store := self._store) is None:
                raise StoreLost
            self._worker = self._worker or Worker()
            return self._worker.start(lambda: request(store))

    def _call_roll(
        self, topic: str, door: str, value: Any, seconds: float, ordinal: int, spare: int
    ) -> Roll:
        text, own_topic, joined = json.dumps(value), secrets.token_hex(8), ""
        start = time.monotonic()
        deadline = start + seconds

        def poll(store: dist.Store) -> Roll | None:
            nonlocal joined, deadline
            if missing := self._left_behind(store, ordinal):
                store.delete_key(f"{joined}/{self.rank}")
                return Roll(joined, missing, {})
            if door and not joined:
                store.set(door, own_topic)
            # Read first: a rank that has seen the verdict may already be opening the next series.
            latest = store.compare_set(door, "", own_topic).decode() if door else topic
            decided = joined and store.check([f"{joined}/verdict"])
            if latest != joined and not decided:
                if joined:
                    store.delete_key(f"{joined}/{self.rank}")
                store.set(f"{latest}/{self.rank}", text)
                joined = latest
                if door:
                    limit = start + seconds + _MAX_FOLLOW_SECONDS
                    deadline = max(deadline, min(time.monotonic() + _FOLLOW_SECONDS, limit))
            missing = []
            keys = [f"{joined}/{rank}" for rank in range(self.size)]
            if not (decided or store.check(keys)):
                waiting = time.monotonic() < deadline
                if waiting and not spare:
                    return None
                missing = [rank for rank, key in enumerate(keys) if not store.check([key])]
                if waiting and len(missing) > spare:
                    return None
            return self._conclude(store, joined, door, missing, ordinal)

        def withdraw(store: dist.Store) -> None:
            if not store.check([f"{joined}/verdict"]):
                store.delete_key(f"{joined}/{self.rank}")

        try:
            while (roll := self.ask(poll, 0.0 if spare else deadline)) is None:
                self.interrupt()
                time.sleep(min(0.0005 + (time.monotonic() - start) / 10, _POLL_SECONDS))
        except StoreLost:
            raise
        except BaseException:  # interrupted, so the others must not count on this rank
            self._start(withdraw)
            raise
        return roll

    def _conclude(
        self, store: dist.Store, topic: str, door: str, proposal: list[int], ordinal: int
    ) -> Roll:
        verdict, readers = f"{topic}/verdict", f"{topic}/readers"
        missing = json.loads(store.compare_set(verdict, "", json.dumps(proposal)))
        if self.rank not in missing and (record := _peek(store, "ended")):
            failed_topic, *_, left_behind = json.loads(record)
            if failed_topic == topic and self.rank in left_behind:
                # The others have deleted their verdict and their keys, which a read would wait for.
                store.delete_key(verdict)
                missing = left_behind
        if missing:
            self._failed_topic = topic
        if self.rank in missing:
            store.delete_key(f"{topic}/{self.rank}")
            return Roll(topic, missing, {})
        keys = {rank: f"{topic}/{rank}" for rank in range(self.size) if rank not in missing}
        values = {}
        if not (door and missing):  # or a rank may have followed another topic since
            texts = store.multi_get(list(keys.values()))
            values = dict(zip(keys, map(json.loads, texts), strict=True))
        if missing:
            store.set("ended", json.dumps([topic, self._era, ordinal, missing]))
        if store.add(readers, 1) == len(keys):
            for key in filter(None, [*keys.values(), verdict, readers, door]):
                store.delete_key(key)
        return Roll(topic, missing, values)

    def _left_behind(self, store: dist.Store, ordinal: int) -> list[int]:
        """The missing ranks of a failure that names this one, and that it has not yet heard of."""
        if record := _peek(store, "ended"):
            topic, era, last_ordinal, missing = json.loads(record)
            is_news = topic != self._failed_topic and era == self._era
            if is_news and self.rank in missing and ordinal <= last_ordinal:
                self._failed_topic = topic
                return missing
        return []


def _peek(store: dist.Store, key: str) -> str | None:
    """Unlike `get`, this does not wait for the key to exist."""
    text = store.compare_set(key, "null", "null").decode()
    return None if text in ("", "null") else text
