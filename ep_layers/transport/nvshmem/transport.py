"""Experimental: low-latency mode across nodes, where the GPU starts each transfer itself.

The host's part is that of one node. What differs is where the memory comes from, and which build
of the kernels runs: see csrc/common/reach.cuh and csrc/nvshmem/puts.cuh.
"""

import os

import torch

from ep_layers import kernels
from ep_layers.errors import InvalidInput
from ep_layers.transport.group.rendezvous import Rendezvous
from ep_layers.transport.hardware.topology import Gpu, Nodes
from ep_layers.transport.header import find_mismatch
from ep_layers.transport.nvshmem import symmetric_heap
from ep_layers.transport.nvshmem.symmetric_heap import SWITCH, Region
from ep_layers.transport.peer.channel import LowLatencyChannel
from ep_layers.transport.peer.low_latency import LowLatencyTransport
from ep_layers.transport.peer.window import Peers


def is_asked_for(rendezvous: Rendezvous, timeout: float) -> bool:
    """Whether the ranks have opted in. They must agree."""
    values = rendezvous.exchange(os.environ.get(SWITCH) or "0", timeout)
    if error := find_mismatch(values, lambda v: f"has {SWITCH}={v!r}", "set it alike on all"):
        raise error
    if values[0] not in ("0", "1"):
        raise InvalidInput(f"{SWITCH} is {values[0]!r}; set it to 1 or 0")
    return values[0] == "1"


def require_fit(num_ranks: int, num_experts: int) -> None:
    limits = kernels.extension()
    if num_ranks > limits.MAX_RANKS or num_experts > limits.MAX_PUSHED_EXPERTS:
        raise InvalidInput(
            f"the group has {num_ranks} ranks and {num_experts} experts, but the NVSHMEM path "
            f"takes {limits.MAX_RANKS} and {limits.MAX_PUSHED_EXPERTS}; unset {SWITCH}"
        )


def kind_of(nodes: Nodes) -> str:
    return f"nvshmem {nodes}"


class _HeapChannel(LowLatencyChannel):
    window: Region | None
    _controls: Region
    growth = 1.0  # the heap is fixed, so take no more than is needed

    def __init__(self, peers: Peers, device: torch.device, node: list[int], timeout: float) -> None:
        self._heap, self._pes = symmetric_heap.join(peers.rendezvous, device, timeout)
        self._node = node
        super().__init__(peers, device, timeout)

    def _set_up(self) -> None:
        super()._set_up()
        native = kernels.nvshmem_extension()
        self.launcher.use_kernels(native.KERNELS)
        index, control = self._device.index, self._controls.own_address
        for rank, pe in enumerate(self._pes):
            native.set_peer(index, control, rank, pe, rank in self._node)

    def _map(self, num_bytes: int, timeout: float) -> Region:
        return self._heap.allocate(
            self._peers.rendezvous, num_bytes, timeout, replacing=self.window
        )


class NvshmemTransport(LowLatencyTransport):
    name = "nvshmem"

    def __init__(
        self,
        rendezvous: Rendezvous,
        device: torch.device,
        gpus: list[Gpu],
        nodes: Nodes,
        timeout: float,
    ) -> None:
        self.kind = kind_of(nodes)
        self._node = next(node for node in nodes if rendezvous.group.rank in node)
        super().__init__(rendezvous, device, gpus, timeout)

    def _connect(self, peers: Peers, timeout: float) -> LowLatencyChannel:
        return _HeapChannel(peers, self.device, self._node, timeout)
