"""The sender's tables on a GPU: those of planning.py, from four Triton kernels."""

import functools
import importlib

import torch
from torch import Tensor

from ep_layers.kernels.context import context_of
from ep_layers.transport.all_to_all.pending import Pending
from ep_layers.transport.base import Options, Request
from ep_layers.transport.forwarding.chunks import Cut
from ep_layers.transport.forwarding.planning import Counted, Placed, Planner, State, most_rows
from ep_layers.transport.forwarding.rails import RailMap
from ep_layers.transport.group.rendezvous import Rendezvous
from ep_layers.transport.hardware.topology import Unsupported
from ep_layers.transport.header import Header, Operation
from ep_layers.transport.peer.inflight import new_on_current_gpu, packed
from ep_layers.transport.stats import TransferStats

_COMPILE_SECONDS = 120.0  # the least wait for a rank whose cache is cold


class KernelPlanner(Planner):
    """Weights are float32. Where a route's place is -1, its row may differ from Planner's.

    The device must be current. A summary lasts until the next `place`, and is complete once the
    stream has run that far.
    """

    def __init__(self, rails: RailMap, pending: Pending) -> None:
        super().__init__(rails, pending)
        self._kernels = importlib.import_module("ep_layers.kernels.forwarding")  # needs Triton
        self._launch = self._kernels.Launches(rails.hops.device)
        self._new = new_on_current_gpu if rails.hops.is_cuda else _new_for_interpreter
        self._summary = self._new_summary(1)
        self._unused = self._summary  # with static shapes; graphs have its address

    def count(self, request: Request, ids: Tensor, cut: Cut, num_sizes: int) -> Counted:
        kernels, rails, ids, options = self._kernels, self.rails, packed(ids), request.options
        num_experts, num_nodes, shape = options.num_experts, len(rails.relays), tuple(ids.shape)
        num_pieces, width, new = self._num_pieces(cut), num_experts + num_nodes + 1, self._new
        histogram, earlier = new((num_pieces, width), torch.int64), new(shape, torch.int32)
        self._launch(
            kernels.count,
            num_pieces,
            (ids, rails.hops, histogram, earlier),
            (*shape, *self._sizes(options, cut)),
        )
        before = new((num_pieces + 1, width), torch.int64)
        message = new((num_nodes, num_experts + 3 + num_sizes), torch.int64)
        self._launch(
            kernels.report,
            num_sizes + 1 - (num_experts + num_nodes) // -kernels.COLUMNS_AT_A_TIME,
            (ids, histogram, before, message),
            (*shape, num_experts, num_nodes, *cut, num_sizes, request.header.max_recv_rows),
        )
        return Counted(cut, message, (ids, before, earlier))

    def place(
        self, request: Request, counted: Counted, weights: Tensor, reports: Tensor, state: State
    ) -> Placed:
        kernels, rails, options, cut = self._kernels, self.rails, request.options, counted.cut
        (ids, before, earlier), weights, message = counted.kept, packed(weights), counted.message
        num_experts, (num_nodes, width), shape = options.num_experts, message.shape, ids.shape
        num_local, num_sizes, new = (
            num_experts // rails.num_ranks,
            width - num_experts - 3,
            self._new,
        )
        summary, pending, is_static = self._unused, self.pending, options.static
        if not is_static:
            if self._summary.shape[0] != (length := 2 + num_local + 2 * num_nodes * num_sizes):
                self._summary = self._new_summary(length)
            summary = self._summary
        layout = new((3, num_experts + 1), torch.int64)
        counts, offsets = new((num_local,), torch.int64), new((num_local,), torch.int32)
        heard = reports, message, rails.relays_on_device
        results = layout, counts, offsets, state.words, summary
        totals = request.stats.loads, pending.on_device, pending.fields
        sizes = num_experts, rails.num_ranks, num_nodes, num_sizes, reports.stride(0), rails.rank
        rules = options.expert_alignment, int(is_static), int(pending.begin_record())
        self._launch(
            kernels.lay_out,
            1,
            (*heard, *results, *totals),
            (*sizes, *rules, request.header.num_slots, state.num_leading, state.failed_word),
        )
        size, (num_tokens, top_k) = most_rows(request, cut, num_nodes, shape), shape
        tokens, routes = new((size,), torch.int32), new((size, 3 * top_k), torch.int32)
        slots, terms = new((num_tokens, top_k), torch.int64), new((num_tokens, top_k), torch.int32)
        known = ids, weights, rails.hops, rails.places, before, earlier, layout, state.words
        self._launch(
            kernels.list_sends,
            self._num_pieces(cut) * num_nodes,
            (*known, tokens, routes, slots, terms),
            (*shape, *self._sizes(options, cut), rails.own_hop, state.failed_word),
        )
        routes = routes.view(size, 3, top_k)
        return Placed(tokens, routes, slots, terms, counts, offsets, None if is_static else summary)

    def _new_summary(self, length: int) -> Tensor:
        pins = self.rails.hops.is_cuda
        return torch.empty(length, dtype=torch.int64, device="cpu", pin_memory=pins)

    def _num_pieces(self, cut: Cut) -> int:
        return cut.num_chunks * -(-cut.chunk_tokens // self._kernels.PIECE_TOKENS)

    def _sizes(self, options: Options, cut: Cut) -> tuple[int, ...]:
        group = options.num_experts, self.rails.num_ranks, len(self.rails.relays)
        return *group, cut.chunk_tokens, int(options.static)


def _new_for_interpreter(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def load_kernels(rendezvous: Rendezvous, device: torch.device, timeout: float) -> None:
    """Compile and load them now, or a call would wait for that. Raises on all ranks or on none."""
    reason = None
    try:
        _plan_one_token(device)
    except Exception as error:  # Triton and its compilers have no common class
        reason = f"{type(error).__name__}: {' '.join(str(error).split())}"
    for rank, found in enumerate(rendezvous.exchange(reason, max(timeout, _COMPILE_SECONDS))):
        if found:
            raise Unsupported(
                f"rank {rank} cannot load forwarding's Triton kernels ({found}); they need the "
                "Triton that comes with PyTorch, and a C compiler"
            )


@functools.cache
def _plan_one_token(device: torch.device) -> None:
    """Only success is remembered."""
    options = Options(
        num_experts=1,
        mode="normal",
        transport="forwarding",
        max_tokens_per_rank=None,
        max_recv_rows=None,
        expert_alignment=1,
        quantization=None,
        dequantize=True,
        num_sms=None,
        ranks_per_node=None,
        timeout=_COMPILE_SECONDS,
    )
    request, cut = Request(options, Header(Operation.DISPATCH), TransferStats(1)), Cut(1, 1)
    request.stats.connect(device, [0])
    planner = KernelPlanner(RailMap([[0]], 0, device), Pending(1, device))
    ids = torch.zeros(1, 1, dtype=torch.int64, device=device)
    state = State(ids.new_zeros(3, dtype=torch.int32), 1, 0)
    with context_of(ids):
        counted = planner.count(request, ids, cut, 1)
        planner.place(request, counted, ids.float(), counted.message, state)
    ids.cpu()  # the kernels write to pinned memory that is about to be freed
