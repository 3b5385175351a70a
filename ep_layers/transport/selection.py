"""The ranks pick a transport together, from facts that all of them have."""

import logging
from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

import torch

from ep_layers.errors import InvalidInput
from ep_layers.transport.all_to_all.collective import CollectiveTransport
from ep_layers.transport.base import Options, Transport
from ep_layers.transport.forwarding.base import Forwarding, kind_of
from ep_layers.transport.forwarding.cpu import CpuForwarding
from ep_layers.transport.forwarding.cuda import CudaForwarding
from ep_layers.transport.group.rendezvous import Rendezvous
from ep_layers.transport.hardware import diagnostics, topology
from ep_layers.transport.hardware.diagnostics import Diagnostic
from ep_layers.transport.hardware.topology import Nodes, Unsupported
from ep_layers.transport.nvshmem import transport as nvshmem
from ep_layers.transport.peer.lending import LendingTransport
from ep_layers.transport.peer.low_latency import LowLatencyTransport
from ep_layers.transport.peer.window import CannotMap

T = TypeVar("T", bound=Transport)

_log = logging.getLogger("ep_layers")


class Selection(NamedTuple):
    transport: Transport
    reason: str
    nodes: Nodes | None  # None: not asked, or not found


def choose(
    rendezvous: Rendezvous, options: Options, device: torch.device, float64: bool
) -> Selection:
    group, asked = rendezvous.group, options.transport
    selector, has_tried = _Selector(rendezvous, options, device), False
    try:
        if asked == "collective":
            raise Unsupported("it was asked for")
        if device.type == "cpu" and asked != "forwarding":
            if asked == "peer" or (options.ranks_per_node or group.size) >= group.size:
                raise Unsupported("the tensors are on the CPU")
        elif device.type == "cuda" and float64:
            raise Unsupported("x is float64")
        has_tried = True
        selection = selector.best()
        selector.announce(selection.transport.name, selection.reason)
    except Unsupported as error:
        if asked not in ("auto", "collective"):
            reason = _with_fixes(selector.with_failures(str(error)), selector.diagnostics)
            raise InvalidInput(f"transport={asked!r} cannot be used: {reason}") from None
        selection = selector.collective(str(error), is_fallback=has_tried)
    return selection._replace(reason=selector.with_failures(selection.reason))


def _with_fixes(message: str, found: list[Diagnostic]) -> str:
    return message + "".join(f"\n  {p.message}; {p.fix}" for p in dict.fromkeys(found))


def transport_for(nodes: Nodes, asked: str = "auto") -> str:
    """Whether "peer" or "forwarding" suits these nodes. Raises Unsupported if neither does."""
    sizes = [len(node) for node in nodes]
    if len(nodes) == 1 and asked != "forwarding":
        return "peer"
    if len(set(sizes)) > 1:
        raise Unsupported(
            f"the nodes are uneven, with {', '.join(map(str, sizes))} ranks; forwarding needs "
            "the same number on each"
        )
    if asked == "auto" and sizes[0] == 1:
        raise Unsupported(
            "no two ranks are in one node, joined by NVLink; where nvidia-smi topo -m shows any, "
            "give the group several GPUs of each host"
        )
    return "forwarding"


class _Selector:
    def __init__(self, rendezvous: Rendezvous, options: Options, device: torch.device) -> None:
        self._rendezvous, self._options, self._device = rendezvous, options, device
        self._group = rendezvous.group
        held = {kind: t.number for (kind, on), t in self._group.transports.items() if on == device}
        self._held = rendezvous.exchange(held, options.timeout)
        self._nodes: Nodes | None = None  # by which the collective transport counts its bytes
        self.failures: list[str] = []  # of larger nodes than those tried last
        self.diagnostics: list[Diagnostic] = []

    def best(self) -> Selection:
        """Every failure is common to the ranks, so all of them try the same nodes in turn."""
        options, unmappable = self._options, self._group.unmappable
        found = topology.survey(self._rendezvous, self._device, options.timeout)
        needs_nvml = None in (options.num_sms, options.ranks_per_node)
        self.diagnostics += diagnostics.in_survey(found.gpus, needs_nvml)
        topology.require_kernels(found.gpus)
        ranks_per_node = options.ranks_per_node
        if options.transport == "peer":
            if ranks_per_node is not None and ranks_per_node < self._group.size:
                raise Unsupported(f"it serves one node, and ranks_per_node is {ranks_per_node}")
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
            except Unsupported as error:
                self.failures.append(str(error))
                if ranks_per_node is None:
                    self.diagnostics += diagnostics.in_sizes(nodes)
                continue
            self.failures.append(unmappable[key])
            self.diagnostics += diagnostics.in_mapping(nodes, found.gpus)
        raise Unsupported(self.failures.pop())

    def with_failures(self, reason: str) -> str:
        return reason + "".join(f" (with larger nodes, {each})" for each in self.failures)

    def announce(self, name: str, reason: str, is_fallback: bool = False) -> None:
        """A group logs each selection once, and each diagnostic once. Only its rank 0 warns."""
        group, message = self._group, f"ep_layers uses the {name} transport: "
        message += self.with_failures(reason)
        new = [each for each in self.diagnostics if each not in group.diagnostics]
        if new or message not in group.logged:
            group.logged.add(message)
            group.diagnostics.update(new)
            warns = group.rank == 0 and (is_fallback or self.failures or new)
            _log.log(logging.WARNING if warns else logging.INFO, "%s", _with_fixes(message, new))

    def collective(self, reason: str, is_fallback: bool = False) -> Selection:
        self.announce("collective", reason, is_fallback)  # first: the same cause may stop NCCL
        transport = self._shared(
            CollectiveTransport.kind,
            lambda: CollectiveTransport(self._rendezvous, self._device, self._options.timeout),
        )
        return Selection(transport, reason, self._nodes)

    def _on(self, nodes: Nodes, gpus: list[topology.Gpu]) -> Selection:
        rendezvous, options, device = self._rendezvous, self._options, self._device
        low_latency, size = options.mode == "low_latency", len(nodes[0])
        may_use_nvshmem = low_latency and options.transport == "auto" and len(nodes) > 1 and gpus
        uses_nvshmem = may_use_nvshmem and nvshmem.is_asked_for(rendezvous, options.timeout)
        if transport_for(nodes, "forwarding" if uses_nvshmem else options.transport) == "peer":
            topology.require_fit(size, options.num_experts, low_latency)
            peer = LowLatencyTransport if low_latency else LendingTransport
            mapped = self._shared(
                peer.kind, lambda: peer(rendezvous, device, gpus, options.timeout)
            )
            return Selection(mapped, "every rank can map every other rank's memory", nodes)

        if gpus:
            topology.require_fit(size, size, low_latency=False)
        rails = topology.in_pci_order(nodes, gpus)
        forwarding = CudaForwarding if device.type == "cuda" else CpuForwarding
        if uses_nvshmem:
            forwarding = nvshmem.NvshmemForwarding
        kind = kind_of("nvshmem" if uses_nvshmem else "forwarding", rails)
        transport: Forwarding = self._shared(
            kind, lambda: forwarding(rendezvous, device, rails, options.timeout)
        )
        if gpus:
            try:
                transport.map_node(rendezvous, gpus, options)
            except CannotMap:
                if not transport.users:
                    self._group.transports.pop((kind, device)).leave(failing=True)
                raise
        how = "found" if options.ranks_per_node is None else "ranks_per_node makes"
        paired = "" if rails == nodes else ", with relays paired by PCI order, not by rank"
        reason = f"{how} {len(nodes)} nodes of {size} ranks{paired}"
        if uses_nvshmem:
            reason += f", and {nvshmem.SWITCH} is set"
        return Selection(transport, reason, rails)

    def _shared(self, kind: str, connect: Callable[[], T]) -> T:
        """The group's transport of this kind, connected anew unless every rank still holds it."""
        transports, key = self._group.transports, (kind, self._device)
        if key in transports:
            if all(held.get(kind) == transports[key].number for held in self._held):
                return cast(T, transports[key])
            stale = transports.pop(key)  # another rank has closed its end
            if not stale.release():
                stale.leave(failing=True)
        transports[key] = transport = connect()
        return transport
