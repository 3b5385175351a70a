"""The ranks pick a transport together, from facts that all of them have."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ep_layers.errors import InvalidInput
from ep_layers.transport import nvshmem, topology
from ep_layers.transport.base import Options, Transport
from ep_layers.transport.collective import CollectiveTransport
from ep_layers.transport.forwarding.transport import ForwardingTransport, kind_of
from ep_layers.transport.group import Meeting
from ep_layers.transport.low_latency import LowLatencyTransport
from ep_layers.transport.peer import PeerTransport
from ep_layers.transport.topology import Nodes, Unusable
from ep_layers.transport.window import CannotMap

_log = logging.getLogger("ep_layers")


class Choice(NamedTuple):
    transport: Transport
    reason: str
    nodes: Nodes | None  # None: not asked, or not found


def choose(meeting: Meeting, options: Options, device: torch.device, float64: bool) -> Choice:
    group, asked = meeting.group, options.transport
    chooser, level = _Chooser(meeting, options, device), logging.INFO
    try:
        if asked == "collective":
            raise Unusable("it was asked for")
        if device.type == "cpu" and asked != "forwarding":
            if asked == "peer" or (options.ranks_per_node or group.size) >= group.size:
                raise Unusable("the tensors are on the CPU")
        elif device.type == "cuda" and float64:
            raise Unusable("x is float64")
        level = logging.WARNING
        choice = chooser.best()
        if not (chooser.failures and choice.transport.name == "collective"):
            level = logging.INFO
    except Unusable as obstacle:
        if asked not in ("auto", "collective"):
            reason = chooser.with_failures(str(obstacle))
            raise InvalidInput(f"transport={asked!r} cannot be used: {reason}") from None
        choice = chooser.collective(str(obstacle))
    choice = choice._replace(reason=chooser.with_failures(choice.reason))
    message = f"ep_layers uses the {choice.transport.name} transport: {choice.reason}"
    if message not in group.announced:
        group.announced.add(message)
        _log.log(level if group.rank == 0 else logging.INFO, "%s", message)
    return choice


def transport_for(nodes: Nodes, asked: str = "auto") -> str:
    """Whether "peer" or "forwarding" suits these nodes. Raises Unusable if neither does."""
    sizes = [len(node) for node in nodes]
    if len(nodes) == 1 and asked != "forwarding":
        return "peer"
    if len(set(sizes)) > 1:
        raise Unusable(
            f"the nodes are uneven, with {', '.join(map(str, sizes))} ranks; forwarding needs "
            "the same number on each"
        )
    if asked == "auto" and sizes[0] == 1:
        raise Unusable("no two ranks are in one node, joined by NVLink")
    return "forwarding"


class _Chooser:
    def __init__(self, meeting: Meeting, options: Options, device: torch.device) -> None:
        self._meeting, self._options, self._device = meeting, options, device
        self._group = meeting.group
        held = {kind: t.number for (kind, on), t in self._group.transports.items() if on == device}
        self._held = meeting.exchange(held, options.timeout)
        self._nodes: Nodes | None = None  # by which the collective transport counts its bytes
        self.failures: list[str] = []  # of larger nodes than those tried last

    def best(self) -> Choice:
        """Every failure is common to the ranks, so all of them try the same nodes in turn."""
        options, unmappable = self._options, self._group.unmappable
        found = topology.survey(self._meeting, self._device, options.timeout)
        topology.require_kernels(found.gpus)
        ranks_per_node = options.ranks_per_node
        if options.transport == "peer":
            if ranks_per_node is not None and ranks_per_node < self._group.size:
                raise Unusable(f"it serves one node, and ranks_per_node is {ranks_per_node}")
            ranks_per_node = self._group.size
        for nodes in topology.possible_nodes(found, ranks_per_node):
            # A domain that is only uneven or too large still has NVLink.
            if self._nodes is None or repr(self._nodes) in unmappable:
                self._nodes = nodes
            key = repr(nodes)
            try:
                if options.transport != "auto" or key not in unmappable:
                    return self._on(nodes, found.gpus)
            except CannotMap as error:
                unmappable[key] = str(error)
            except Unusable as error:
                self.failures.append(str(error))
                continue
            self.failures.append(unmappable[key])
        raise Unusable(self.failures.pop())

    def with_failures(self, reason: str) -> str:
        return reason + "".join(f" (with larger nodes, {each})" for each in self.failures)

    def collective(self, reason: str) -> Choice:
        transport = self._shared(
            CollectiveTransport.kind,
            lambda: CollectiveTransport(self._meeting, self._device, self._options.timeout),
        )
        return Choice(transport, reason, self._nodes)

    def _on(self, nodes: Nodes, gpus: list[topology.Gpu]) -> Choice:
        meeting, options, device = self._meeting, self._options, self._device
        low_latency, size = options.mode == "low_latency", len(nodes[0])
        if low_latency and options.transport == "auto" and len(nodes) > 1:
            return self._low_latency_across(nodes, gpus)
        if transport_for(nodes, options.transport) == "peer":
            topology.require_fit(size, options.num_experts, low_latency)
            peer = LowLatencyTransport if low_latency else PeerTransport
            transport = self._shared(
                peer.kind, lambda: peer(meeting, device, gpus, options.timeout)
            )
            return Choice(transport, "every rank can map every other rank's memory", nodes)

        if gpus:
            topology.require_fit(size, size, low_latency=False)
        transport = self._shared(
            kind_of(nodes), lambda: ForwardingTransport(meeting, device, nodes, options.timeout)
        )
        if gpus:
            transport.map_node(meeting, gpus, options.timeout)
        how = "found" if options.ranks_per_node is None else "ranks_per_node makes"
        return Choice(transport, f"{how} {len(nodes)} nodes of {size} ranks", nodes)

    def _low_latency_across(self, nodes: Nodes, gpus: list[topology.Gpu]) -> Choice:
        meeting, options, device = self._meeting, self._options, self._device
        reason = f"low-latency mode spans {len(nodes)} nodes"
        if not (gpus and nvshmem.is_asked_for(meeting, options.timeout)):
            return self.collective(reason)
        nvshmem.require_fit(len(gpus), options.num_experts)
        transport = self._shared(
            nvshmem.kind_of(nodes),
            lambda: nvshmem.NvshmemTransport(meeting, device, gpus, nodes, options.timeout),
        )
        return Choice(transport, f"{reason}, and {nvshmem.SWITCH} is set", nodes)

    def _shared(self, kind: str, connect: Callable[[], Transport]) -> Any:
        """The group's transport of this kind, connected anew unless every rank still holds it."""
        transports, key = self._group.transports, (kind, self._device)
        if key in transports:
            if all(held.get(kind) == transports[key].number for held in self._held):
                return transports[key]
            transports.pop(key).release()  # another rank has closed its end
        transports[key] = connect()
        return transports[key]
