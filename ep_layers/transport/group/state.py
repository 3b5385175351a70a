"""What the Dispatchers of one process group share."""

import atexit
import contextlib
import copy
import hashlib
import itertools
import os
import sys
import weakref
from typing import TYPE_CHECKING, NoReturn

import torch
import torch.distributed as dist

from ep_layers import _torch_internals as internals
from ep_layers.errors import EPError, PeerTimeout
from ep_layers.transport.base import Transport
from ep_layers.transport.group import shutdown, worker
from ep_layers.transport.group.deadlock import DeadlockDetector
from ep_layers.transport.group.store import Store, StoreLost
from ep_layers.transport.group.timeout_messages import name_ranks
from ep_layers.transport.header import is_out_of_memory, out_of_memory

if TYPE_CHECKING:  # both import this module
    from ep_layers.transport.group.routing_recorder import RoutingRecorder
    from ep_layers.transport.hardware.diagnostics import Diagnostic

_DEFAULT_TIMEOUT = 600.0
_LAST_SECONDS = 0.5  # at exit, for the threads that a hurry has left no time to end


class GroupState:
    """One process group's transports. With no process group, those of this process alone."""

    def __init__(self, process_group: dist.ProcessGroup | None) -> None:
        self.rank = 0 if process_group is None else process_group.rank()
        self.size = 1 if process_group is None else process_group.size()
        self.timeout = _DEFAULT_TIMEOUT
        self.name = ""  # the same on every member
        if process_group is not None:
            self.name, store = _locate(process_group)
            self.store = Store(dist.PrefixStore(self.name, store), self.rank, self.size, _era())
            self.store.interrupt = self.raise_verdict
            self.timeout = internals.timeout_of(process_group) or _DEFAULT_TIMEOUT
        self.transports: dict[tuple[str, torch.device], Transport] = {}
        self.unmappable: dict[str, str] = {}  # why mapping windows failed, for each set of nodes
        self.logged: set[str] = set()  # the selections of a transport
        self.diagnostics: set[Diagnostic] = set()  # those that the Dispatchers have met
        self.recorder: RoutingRecorder | None = None
        self.num_dispatchers = 0
        self.num_rendezvous = 0
        self.num_verdicts = 0
        self.detector = DeadlockDetector(self.rank)
        self.destroyed = False
        self._num_ended = 0
        self._final_error = EPError()

    def end(self, missing: list[int], reason: str) -> NoReturn:
        """Raise PeerTimeout and end every Dispatcher made so far. New ones connect afresh."""
        self.look_for_verdict()
        self._final_error = PeerTimeout(
            f"{name_ranks(missing)} of {self.size} {reason}. Look at the logs there, or raise "
            "`timeout`. This group's Dispatchers cannot be used again",
            missing,
        )
        self._num_ended = self.num_dispatchers
        self._leave(failing=True)
        raise PeerTimeout(str(self._final_error), missing)

    def raise_if_ended(self, ordinal: int) -> None:
        if ordinal <= self._num_ended:
            raise copy.copy(self._final_error)
        if self.detector.verdict is not None and not self.destroyed:
            self.raise_verdict()
        if self.destroyed:
            raise EPError("this Dispatcher's process group is destroyed; build it on a new group")

    def raise_on_all(self, error: Exception) -> NoReturn:
        """For a rank that `error` keeps from the transfers that the others have ahead of them.

        If memory has run out, every rank gets CapacityExceeded as the verdict. Otherwise, and where
        no other rank waits for this one, `error` is raised as it is.
        """
        captures = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if is_out_of_memory(error) and self.size > 1 and not captures:
            with contextlib.suppress(StoreLost):
                self.detector.decide(out_of_memory(self.rank, error))
            self.raise_verdict()
        raise error

    def look_for_verdict(self) -> None:
        """As `raise_verdict`, after asking the store."""
        if self.name and not self.store.is_silent:
            with contextlib.suppress(StoreLost):
                self.detector.read_verdict()
        self.raise_verdict()

    def raise_verdict(self) -> None:
        """Raise it, if there is one. Once the caller's thread has, the group connects afresh."""
        if (verdict := self.detector.verdict) is None:
            return
        kind, message = type(verdict), str(verdict)
        if not worker.is_current():
            if self.detector.has_graphs():  # which would go on with the old connections, giving NaN
                message += ". Because of their CUDA graphs, make this group's Dispatchers anew"
                self._final_error, self._num_ended = kind(message), self.num_dispatchers
            users = [user for transport in self.transports.values() for user in transport.users]
            self._leave(failing=True)
            for user in users:
                user.disconnect()
            self.detector = DeadlockDetector(self.rank)
            self.num_verdicts += 1
        raise kind(message)

    def everyone_else(self) -> list[int]:
        return [rank for rank in range(self.size) if rank != self.rank]

    def destroy(self, failing: bool = False) -> None:
        """Free everything, when the process group is destroyed or the process exits."""
        if self in _live:
            _live.remove(self)
            self._leave(failing)
            if self.name:
                self.destroyed = True
                self.store.close()

    def _leave(self, failing: bool) -> None:
        self.recorder = None
        if failing:  # all at once, since one kernel may be queued behind another
            self.detector.abort()
        for key in reversed(list(self.transports)):
            if transport := self.transports.pop(key, None):  # its thread may be here as well
                transport.leave(failing)


def _locate(process_group: dist.ProcessGroup) -> tuple[str, dist.Store]:
    """A prefix and a store on which the members agree, though the group's own may differ."""
    registry, names = internals.group_ranks(), internals.group_names()
    if process_group not in registry:  # made by hand, on a store of its own
        return "ep_layers", process_group.get_group_store()
    members = list(registry[process_group])
    prefix = f"ep_layers/{hashlib.sha256(repr(members).encode()).hexdigest()[:16]}"
    name: str = names[process_group]
    if not name.isdecimal():
        # Not new_group's count, but a hash of how many groups this process belongs to. What the
        # members do share is the order in which they made the groups of just these ranks.
        alike = [group for group, ranks in registry.items() if list(ranks) == members]
        alike = [group for group in alike if not names[group].isdecimal()]
        taken = {group.name for group in _live}
        candidates = (f"split{place}" for place in itertools.count(alike.index(process_group)))
        name = next(each for each in candidates if f"{prefix}/{each}" not in taken)
    return f"{prefix}/{name}", internals.default_store()


def _era() -> str:
    """Counts the job's restarts, and the default groups that this process has made anew."""
    if (world := dist.group.WORLD or _alone) not in _worlds:
        _worlds[world] = next(_numbers)
    return f"{os.environ.get('TORCHELASTIC_RESTART_COUNT')}.{_worlds[world]}"


class _Members(dict[int, int]):
    """A group's entry in PyTorch's table of ranks. Unlike a dict, it can have a finalizer."""


_alone = GroupState(None)
_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, GroupState] = weakref.WeakKeyDictionary()
_live = [_alone]
_worlds: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
_numbers = itertools.count(1)
os.register_at_fork(after_in_child=_live.clear)  # the sockets and threads are the parent's


def group_of(process_group: dist.ProcessGroup | None) -> GroupState:
    if process_group is None:
        return _alone
    if process_group not in _groups:
        group = _groups[process_group] = GroupState(process_group)
        _live.append(group)
        if group.size > 1:
            shutdown.watch_signals()
        # destroy_process_group has no hook, and meshes and Dispatchers keep the object alive.
        # But it drops this entry.
        anchor: object = process_group
        if process_group in (registry := internals.group_ranks()):
            anchor = registry[process_group] = _Members(registry[process_group])
        weakref.finalize(anchor, group.destroy).atexit = False
    return _groups[process_group]


@atexit.register
def _leave_all() -> None:
    failing = hasattr(sys, "last_value")  # set by an uncaught exception
    for group in list(_live):
        group.destroy(failing)
    if shutdown.is_hurried():
        worker.join_stopping(_LAST_SECONDS)
