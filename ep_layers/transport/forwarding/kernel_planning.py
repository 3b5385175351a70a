"""The sender's tables on a GPU: those of planning.py, from the kernels of csrc/forwarding."""

import functools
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

_Shape = tuple[int, int, int, int, int, int, bool]  # as in csrc/forwarding/planning.h


class Summary:
    """Placed.summary in pinned memory, as csrc/forwarding/planning.h extends it.

    The rows wait while the host reads it, so that is done without NumPy or PyTorch.
    """

    def __init__(self, num_local: int, num_nodes: int, num_sizes: int) -> None:
        self.shape, self.ticket = (num_local, num_nodes, num_sizes), 0
        length = 4 + num_local + 2 * num_nodes * num_sizes
        memory = torch.zeros(length, dtype=torch.int64, device="cpu", pin_memory=True)
        self.address, self.words = memory.data_ptr(), memory.numpy().data
        self._counts, self._ticket_at = memory[2 : 2 + num_local], self.address + 8 * (length - 1)

    def wait(self, seconds: float) -> bool:
        """Whether the last `place` has filled it, and so all earlier kernels have ended."""
        return kernels.extension().wait_for_ticket(self._ticket_at, self.ticket, seconds)

    @property
    def has_error(self) -> bool:
        return bool(self.words[0])

    @property
    def num_rows(self) -> int:
        return self.words[1]

    @property
    def record_bytes(self) -> int:
        return 4 * self.words[-2]

    def counts(self) -> Tensor:
        return torch.from_numpy(self._counts.numpy().copy())

    def sizes(self, num_chunks: int) -> tuple[list[list[int]], list[list[int]]]:
        """The rows [C, n] that are sent, and those that are received."""
        num_local, num_nodes, num_sizes = self.shape
        first = 2 + num_local
        both = [self.words[first + c : -2 : num_sizes].tolist() for c in range(num_chunks)]
        return [each[:num_nodes] for each in both], [each[num_nodes:] for each in both]


class _Layout(NamedTuple):
    """What follows from a call's sizes."""

    shape: _Shape
    most_rows: int
    report_words: int
    message_at: int  # bytes: the records come first
    scratch_at: int
    num_bytes: int


@functools.lru_cache(maxsize=64)
def _layout_of(shape: _Shape, num_nodes: int) -> _Layout:
    num_tokens, top_k, num_experts, num_chunks, chunk_tokens, num_sizes, is_static = shape
    size = most_rows(is_static, Cut(num_chunks, chunk_tokens), num_nodes, (num_tokens, top_k))
    report_words = num_experts + 3 + num_sizes + 1
    message_at = -(-size * route_bytes(top_k) // 8) * 8
    scratch_at = message_at + 8 * num_nodes * report_words
    num_bytes = scratch_at + kernels.extension().planning_bytes(shape, num_nodes)
    return _Layout(shape, size, report_words, message_at, scratch_at, num_bytes)


class CountedOnGpu(NamedTuple):
    cut: Cut
    ids: Tensor
    memory: Tensor
    layout: _Layout
    call: tuple[_Shape, int, int, int]  # and the addresses of the ids, the scratch and the message

    @property
    def message(self) -> Tensor:
        """Counted.message, and one more column."""
        words = self.memory[self.layout.message_at : self.layout.scratch_at].view(torch.int64)
        return words.view(-1, self.layout.report_words)

    @property
    def message_address(self) -> int:
        return self.call[3]


class Lists(NamedTuple):
    """Placed's tables of these names, all int32, by their addresses in `memory`."""

    memory: Tensor
    tokens: int
    slots: int
    terms: int
    top_k: int


class PlacedOnGpu(NamedTuple):
    lists: Lists
    records: Tensor  # bytes, which begin with those of csrc/forwarding/record.cuh for each row
    counts: Tensor
    offsets: Tensor
    summary: Summary | None  # it lasts until the next `place`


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
        options, ids = request.options, packed(ids)
        num_tokens, top_k = ids.shape
        shape = num_tokens, top_k, options.num_experts, *cut, num_sizes, options.static
        layout = _layout_of(shape, self._num_nodes)
        memory = new_on_current_gpu((layout.num_bytes,), torch.uint8)
        first = memory.data_ptr()
        call = shape, ids.data_ptr(), first + layout.scratch_at, first + layout.message_at
        self._native.count(call, request.header.max_recv_rows, internals.raw_stream(self._device))
        return CountedOnGpu(cut, ids, memory, layout, call)

    def place(
        self,
        request: Request,
        counted: CountedOnGpu,
        weights: Tensor,
        reports: Tensor,
        state: State,
    ) -> PlacedOnGpu:
        options, weights = request.options, packed(weights)
        num_tokens, top_k, num_experts, _, _, num_sizes, is_static = counted.layout.shape
        num_local, num_routes = num_experts // self._rails.num_ranks, num_tokens * top_k
        summary = None if is_static else self._next_summary((num_local, self._num_nodes, num_sizes))
        memory = new_on_current_gpu((2 * num_routes + counted.layout.most_rows,), torch.int32)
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
            *((0, 0) if summary is None else (summary.address, summary.ticket)),
            tokens,
            slots,
            terms,
            counted.memory.data_ptr(),
            internals.raw_stream(self._device),
        )
        lists = Lists(memory, tokens, slots, terms, top_k)
        return PlacedOnGpu(lists, counted.memory, counts, offsets, summary)

    def _next_summary(self, shape: tuple[int, int, int]) -> Summary:
        if self._summary is None or self._summary.shape != shape:
            self._summary = Summary(*shape)
        self._summary.ticket += 1
        return self._summary
