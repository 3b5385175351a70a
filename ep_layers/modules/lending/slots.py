"""A Dispatcher as it is with slots: to its dispatch, each rank has E/R + n experts."""

import dataclasses
import weakref
from typing import NamedTuple

import torch

from ep_layers.dispatcher import Dispatcher, connection_of
from ep_layers.errors import InvalidInput
from ep_layers.modules.lending.planning import KernelPlanner, Planner
from ep_layers.modules.lending.rule import MIN_ROWS, Terms
from ep_layers.transport.base import Options, Request, Transport
from ep_layers.transport.caller import CallSite
from ep_layers.transport.connection import Connection
from ep_layers.transport.header import Header
from ep_layers.transport.lending import Lender
from ep_layers.transport.stats import TransferStats


class _SlotsConnection(Connection):
    """It has its own number of experts and requests, and shares all else with a connected one."""

    def __init__(self, base: Connection, num_slots: int, stats: TransferStats) -> None:
        vars(self).update(vars(base))
        self._base, self._num_slots = base, num_slots
        num_segments = base.options.num_experts + base.group.size * num_slots
        self.options = dataclasses.replace(base.options, num_experts=num_segments)
        self.requests, self.stats = {}, stats

    def live(self) -> Transport | None:
        return self._base.live()

    def request(self, header: Header) -> Request:
        header.num_slots = self._num_slots
        return super().request(header)


class _SlotsDispatcher(Dispatcher):
    def __init__(self, base: Dispatcher, num_slots: int, stats: TransferStats) -> None:
        self._process_group = base.group
        self._connection = _SlotsConnection(connection_of(base), num_slots, stats)


class Slots(NamedTuple):
    """What the calls of all layers with one Dispatcher and number of slots share."""

    dispatcher: Dispatcher  # which takes the planner's segments for expert ids
    planner: Planner
    options: Options  # the two parts of the Dispatcher's connection that these were made from
    stats: TransferStats


_known: "weakref.WeakKeyDictionary[Dispatcher, dict[int, Slots]]" = weakref.WeakKeyDictionary()


def slots_of(dispatcher: Dispatcher, site: CallSite, x: object, num_slots: int) -> Slots:
    """The first call connects the ranks, on the device of `x`."""
    connection = connection_of(dispatcher)
    transport, known = connection.transport_for(x, site), _known.setdefault(dispatcher, {})
    slots = known.get(num_slots)
    if slots is not None and slots.options is connection.options:
        return slots
    if slots is not None and slots.stats is connection.stats:  # only the SM count has changed
        planner, stats = slots.planner, connection_of(slots.dispatcher).stats
    else:
        planner = _new_planner(connection, transport, num_slots)
        stats = connection.stats.with_segments(planner.num_local + num_slots)
        if transport.device.type == "cuda":
            transport.kept += planner.members, stats.loads
    widened = _SlotsDispatcher(dispatcher, num_slots, stats)
    known[num_slots] = Slots(widened, planner, connection.options, connection.stats)
    return known[num_slots]


def _new_planner(connection: Connection, transport: Transport, num_slots: int) -> Planner:
    options, group, device = connection.options, connection.group, transport.device
    if not isinstance(transport, Lender) or (transport.name, device.type) == ("collective", "cuda"):
        raise InvalidInput(
            f"redundant_experts is {num_slots}, but GPUs lend only through each other's memory, "
            f"and the transport is {transport.name!r} ({connection.reason}); leave "
            "redundant_experts out"
        )
    num_local, capacity = options.num_experts // group.size, None
    if options.static and num_slots >= num_local:
        padding = (num_local + num_slots) * (options.expert_alignment - 1)
        capacity = options.group_min_rows - padding
    terms = Terms(num_slots, MIN_ROWS[device.type], capacity)
    ranks = [rank for node in transport.nodes for rank in node]
    with torch.inference_mode(False):
        members = torch.tensor(ranks, dtype=torch.int32, device=device)
    kind = KernelPlanner if device.type == "cuda" else Planner
    return kind(transport.nodes, group.rank, options.num_experts, terms, members)
