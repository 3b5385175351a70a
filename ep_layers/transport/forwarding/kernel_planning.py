"""The sender's tables on a GPU: those of planning.py, from the kernels of csrc/forwarding."""

from typing import NamedTuple

import torch
from torch import Tensor

from ep_layers import _torch_internals as internals
from ep_layers import kernels
from ep_layers.transport.all_to_all.pending import Pending
from ep_layers.transport.base import Request
from ep_layers.transport.forwarding.chunks import Cut, route_bytes
from ep_layers.transport.forwarding.planning import State, most_rows
from ep_layers.transport.forwarding.rails import RailMap
from ep_layers.transport.peer.inflight import new_on_current_gpu, packed


class Summary:
    """Placed.summary, in pinned memory."""

    def __init__(self, num_local: int, num_nodes: int, num_sizes: int) -> None:
        self.shape, length = (num_local, num_nodes, num_sizes), 2 * num_nodes * num_sizes
        memory = torch.empty(
            2 + num_local + length, dtype=torch.int64, device="cpu", pin_memory=True
        )
        self.address, self.words = memory.data_ptr(), memory.numpy()
        self.counts = self.words[2 : 2 + num_local]
        # [2, W, n]: the rows sent and received.
        self.sizes = self.words[2 + num_local :].reshape(2, num_nodes, num_sizes).swapaxes(1, 2)

    @property
    def has_error(self) -> bool:
        return bool(self.words[0])

    @property
    def num_rows(self) -> int:
        return int(self.words[1])


class CountedOnGpu(NamedTuple):
    cut: Cut  # these two as in Counted
    message: Tensor
    ids: Tensor
    memory: Tensor  # room for the routes, and then the kernels' scratch
    most_rows: int
    call: tuple[tuple[int, ...], int, int, int]  # as in csrc/forwarding/planning.h


class Lists(NamedTuple):
    """Placed's tables of these names, all int32, by their addresses in `memory`."""

    memory: Tensor
    tokens: int
    slots: int
    terms: int
    top_k: int


class PlacedOnGpu(NamedTuple):
    lists: Lists
    routes: Tensor  # bytes, which begin with a record of csrc/forwarding/record.cuh for each row
    counts: Tensor
    offsets: Tensor
    summary: Summary | None  # it lasts until the next `place`, once the stream has run that far


class KernelPlanner:
    """As Planner. Weights are float32, and the device must be current."""

    def __init__(self, rails: RailMap, pending: Pending) -> None:
        self._rails, self._pending, self._num_nodes = rails, pending, len(rails.relays)
        self._device = rails.hops.device.index
        self._summary: Summary | None = None
        self._native = kernels.extension().ForwardingPlanner(
            rails.hops.data_ptr(),
            rails.places.data_ptr(),
            rails.relays_on_device.data_ptr(),
            rails.num_ranks,
            self._num_nodes,
            rails.rank,
            rails.own_hop,
            pending.on_device.data_ptr(),
            pending.fields.data_ptr(),
            self._device,
        )

    def count(self, request: Request, ids: Tensor, cut: Cut, num_sizes: int) -> CountedOnGpu:
        native, num_nodes, options, ids = (
            self._native,
            self._num_nodes,
            request.options,
            packed(ids),
        )
        num_tokens, top_k = ids.shape
        shape = num_tokens, top_k, options.num_experts, *cut, num_sizes, options.static
        size = most_rows(request, cut, num_nodes, (num_tokens, top_k))
        scratch_at = -(-size * route_bytes(top_k) // 16) * 16
        memory = new_on_current_gpu((scratch_at + native.scratch_bytes(shape),), torch.uint8)
        message = new_on_current_gpu((num_nodes, options.num_experts + 3 + num_sizes), torch.int64)
        call = shape, ids.data_ptr(), memory.data_ptr() + scratch_at, message.data_ptr()
        native.count(call, request.header.max_recv_rows, internals.raw_stream(self._device))
        return CountedOnGpu(cut, message, ids, memory, size, call)

    def place(
        self,
        request: Request,
        counted: CountedOnGpu,
        weights: Tensor,
        reports: Tensor,
        state: State,
    ) -> PlacedOnGpu:
        options, weights = request.options, packed(weights)
        num_tokens, top_k, num_experts, _, _, num_sizes, is_static = counted.call[0]
        num_local, num_routes = num_experts // self._rails.num_ranks, num_tokens * top_k
        summary = None if is_static else self._summary_of((num_local, self._num_nodes, num_sizes))
        memory = new_on_current_gpu((2 * num_routes + counted.most_rows,), torch.int32)
        counts = new_on_current_gpu((num_local,), torch.int64)
        offsets = new_on_current_gpu((num_local,), torch.int32)
        slots, words = memory.data_ptr(), state.words.data_ptr()
        terms, tokens = slots + 4 * num_routes, slots + 8 * num_routes
        self._native.place(
            counted.call,
            weights.data_ptr(),
            reports.data_ptr(),
            reports.stride(0),
            options.expert_alignment,
            request.header.num_slots,
            self._pending.begin_record(),
            words + 4 * state.failed_word,
            words + 4 * state.num_leading,
            counts.data_ptr(),
            offsets.data_ptr(),
            request.stats.loads_address,
            0 if summary is None else summary.address,
            tokens,
            slots,
            terms,
            counted.memory.data_ptr(),
            internals.raw_stream(self._device),
        )
        lists = Lists(memory, tokens, slots, terms, top_k)
        return PlacedOnGpu(lists, counted.memory, counts, offsets, summary)

    def _summary_of(self, shape: tuple[int, int, int]) -> Summary:
        if self._summary is None or self._summary.shape != shape:
            self._summary = Summary(*shape)
        return self._summary
