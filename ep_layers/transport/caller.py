"""Tells whether the ranks' first calls come from the same layer.

No name of a layer is sure to be common to the ranks: one may build further models or copies, or
draw other weights. So descriptions may differ, and that is an error only where the ranks hold other
layers that fit each other's better. Later calls carry a number that is settled in the first.
"""

import collections
import os
import sys
import traceback
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ep_layers.errors import RankMismatch
from ep_layers.transport.base import Reader
from ep_layers.transport.group.rendezvous import Rendezvous
from ep_layers.transport.group.state import GroupState, group_of
from ep_layers.transport.header import SAME_ORDER, find_mismatch

_SAMPLE = 64  # weights in a fingerprint

_callers: "weakref.WeakSet[Caller]" = weakref.WeakSet()
_num_built: weakref.WeakKeyDictionary[GroupState, collections.Counter[int]] = (
    weakref.WeakKeyDictionary()
)


class CallSite(NamedTuple):
    """The layer that makes a dispatch, with those of its options that may change between calls."""

    caller: "Caller"
    options: tuple[tuple[str, object], ...]
    reader: Reader = Reader.ANY
    encoding: int = 0  # in place of the Dispatcher's, unless it is 0


class Place(NamedTuple):
    """Where a layer was built or copied."""

    stack: int  # a checksum of the call stack
    number: int  # among the group's layers with that stack
    total: int  # of those

    def may_be(self, other: "Place") -> bool:
        """A rank that has built more layers at one place may have built them before or after."""
        more = self.total - other.total
        shift = self.number - other.number
        return self.stack == other.stack and min(more, 0) <= shift <= max(more, 0)


class Description(NamedTuple):
    options: dict[str, str]
    fingerprint: int | None
    place: Place
    name: str


class Caller:
    """A layer, as its Dispatchers know it. A copy of the layer makes its own in `__setstate__`."""

    def __init__(
        self,
        process_group: dist.ProcessGroup | None,
        agreed_options: Callable[[], Mapping[str, object]],
        replicated_weight: Callable[[], torch.Tensor | None] | None = None,
    ) -> None:
        """The last two are methods of the layer, and are held weakly.

        They give the options that change a result, and so must be equal on all ranks, and a matrix
        that is normally equal on all ranks.
        """
        self._options = weakref.WeakMethod(agreed_options)
        self._weight = None if replicated_weight is None else weakref.WeakMethod(replicated_weight)
        self._built = _num_built.setdefault(group_of(process_group), collections.Counter())
        # Without folders, which may differ between hosts.
        stack = [
            (os.path.basename(frame.f_code.co_filename), line)
            for frame, line in traceback.walk_stack(sys._getframe())
        ]
        self._stack = zlib.crc32(repr(stack).encode())
        self._number = self._built[self._stack]
        self._built[self._stack] += 1
        self.name = f"layer {self._built.total() - 1} (as it built them, from 0)"
        _callers.add(self)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()

    def site(self, **options: object) -> CallSite:
        return CallSite(self, tuple(options.items()))

    def describe(self, site: CallSite) -> Description:
        agreed_options = self._options()
        assert agreed_options is not None
        options = {**agreed_options(), **dict(site.options)}
        shown = {name: str(value) for name, value in options.items()}
        return Description(shown, self._fingerprint(), self._place(), self.name)

    def _place(self) -> Place:
        return Place(self._stack, self._number, self._built[self._stack])

    def _fingerprint(self) -> int | None:
        """None where the weight cannot be read now: FSDP has split it, or a graph records."""
        read = None if self._weight is None else self._weight()
        weight = None if read is None else read()
        if weight is None or type(weight) not in (torch.Tensor, torch.nn.Parameter):
            return None
        if weight.is_meta or weight.dim() != 2 or not weight.untyped_storage().nbytes():
            return None
        if weight.is_cuda and torch.cuda.is_current_stream_capturing():
            return None
        return zlib.crc32(repr(weight.detach()[0, :_SAMPLE].tolist()).encode())

    def find_better_fits(
        self, described: list[Description], own: Description
    ) -> tuple[list[list[bool]], list[int | None]]:
        """For each rank, whether another layer here fits its layer better: by weights, by place.

        Also returns the fingerprints of all layers built with this one's call stack.
        """
        others = [
            (other._fingerprint(), other._place())
            for other in list(_callers)
            if other is not self and other._built is self._built and other._options() is not None
        ]
        fingerprints = {fingerprint for fingerprint, _ in others} - {None, own.fingerprint}

        def by_place(theirs: Description) -> bool:
            alike = own.fingerprint is not None and own.fingerprint == theirs.fingerprint
            return not own.place.may_be(theirs.place) and any(
                place.may_be(theirs.place) and (not alike or fingerprint == own.fingerprint)
                for fingerprint, place in others
            )

        known = own.fingerprint is not None
        fits = [[known and each.fingerprint in fingerprints, by_place(each)] for each in described]
        siblings = {fingerprint for fingerprint, place in others if place.stack == self._stack}
        return fits, list({own.fingerprint, *siblings} - {None})


def require_same_layer(
    rendezvous: Rendezvous, site: CallSite | None, offered: Sequence[Any], timeout: float
) -> None:
    """`offered` has each rank's Description as JSON carries it, or None for a bare Dispatcher."""
    kinds = ["calls a layer" if each else "calls a Dispatcher directly" for each in offered]
    if error := find_mismatch(kinds, str, SAME_ORDER):
        raise error
    if site is None:
        return
    described = [Description(a, b, Place(*place), name) for a, b, place, name in offered]
    for name in dict.fromkeys(name for each in described for name in each.options):
        values = [f"has {name} {each.options.get(name)}" for each in described]
        if error := find_mismatch(
            values, str, "build each layer alike on every rank, and call them in the same order"
        ):
            raise error
    if len({(each.fingerprint, each.place) for each in described}) == 1:
        return
    own = described[rendezvous.group.rank]
    answers = rendezvous.exchange(site.caller.find_better_fits(described, own), timeout)
    fits, siblings = [each[0] for each in answers], [set(each[1]) for each in answers]
    for rank, ours in enumerate(described):
        for other, theirs in enumerate(described[:rank]):
            weights, place = map(sum, zip(fits[rank][other], fits[other][rank], strict=True))
            # Seeds that follow the rank give layers each other's weights, but not the same set.
            if weights and ours.place.may_be(theirs.place):
                weights = siblings[rank] <= siblings[other] or siblings[other] <= siblings[rank]
            # Places count only if both ranks find so: one may run a copy in the original's stead.
            if weights or place == 2:
                raise RankMismatch(
                    f"rank {rank} calls its {ours.name}, but rank {other} calls another, its "
                    f"{theirs.name}, to judge by {'their weights' if weights else 'their places'}; "
                    f"{SAME_ORDER}"
                )
