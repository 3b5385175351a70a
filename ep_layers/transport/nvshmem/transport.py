"""Experimental: forwarding in low-latency mode, where the GPU starts each network transfer itself.

Only the network hop differs: csrc/nvshmem/hop.cu takes the place of NCCL's kernels.
"""

import os

import torch

from ep_layers import kernels
from ep_layers.errors import InvalidInput
from ep_layers.transport.forwarding.cuda import CudaForwarding
from ep_layers.transport.forwarding.network import Network, Span
from ep_layers.transport.forwarding.rails import RailMap
from ep_layers.transport.forwarding.watch import RELEASED
from ep_layers.transport.group.rendezvous import Rendezvous
from ep_layers.transport.header import find_mismatch
from ep_layers.transport.nvshmem import symmetric_heap
from ep_layers.transport.nvshmem.symmetric_heap import SWITCH


def is_asked_for(rendezvous: Rendezvous, timeout: float) -> bool:
    """Whether the ranks have opted in. They must agree."""
    values = rendezvous.exchange(os.environ.get(SWITCH) or "0", timeout)
    if error := find_mismatch(values, lambda v: f"has {SWITCH}={v!r}", "set it alike on all"):
        raise error
    if values[0] not in ("0", "1"):
        raise InvalidInput(f"{SWITCH} is {values[0]!r}; set it to 1 or 0")
    return values[0] == "1"


class NvshmemNetwork(Network):
    """For static shapes, where every hop has the same sizes."""

    def __init__(
        self,
        rendezvous: Rendezvous,
        device: torch.device,
        rails: RailMap,
        aborted: torch.Tensor,
        timeout: float,
    ) -> None:
        """The kernels end once the pinned word `aborted` is set."""
        super().__init__(device, rails)
        heap, pes = symmetric_heap.join(rendezvous, device, timeout)
        self._native, num_nodes = kernels.nvshmem_extension(), len(rails.relays)
        self._region = heap.allocate(rendezvous, self._native.region_bytes(num_nodes), timeout)
        relays = torch.tensor([pes[rank] for rank in rails.relays], dtype=torch.int32).to(device)
        self._region.kept += relays, aborted
        self._links = self._region.address, relays.data_ptr(), num_nodes, rails.own_hop
        self._aborted = aborted.data_ptr()
        self._native.clear_region(device.index, self._region.address, num_nodes)
        rendezvous.exchange(None, timeout)  # so no signal arrives before that

    def close(self, failing: bool) -> None:
        if not self._captured:
            self._region.release()

    def _launch(
        self, spans: list[Span], sends: list[int], receives: list[int], stream: int
    ) -> None:
        whole = [(source, target, sends[0] * size, own) for source, target, size, own in spans]
        self._native.hop(self._device.index, whole, *self._links, self._aborted, stream)


class NvshmemForwarding(CudaForwarding):
    name = "nvshmem"

    def _connect(self, rendezvous: Rendezvous, board: torch.Tensor, timeout: float) -> Network:
        return NvshmemNetwork(rendezvous, self.device, self._map, board[RELEASED], timeout)
