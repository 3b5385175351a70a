"""The sender's tables on a GPU: those of planning.py, from five Triton kernels."""

import functools
import importlib

import torch
from torch import Tensor

from ep_layers.kernels.context import context_of
from ep_layers.transport.all_to_all.pending import Pending
from ep_layers.transport.base import Options, Request
from ep_layers.transport.forwarding.chunks import Cut
from ep_layers.transport.forwarding.intranode import StateFormat
from ep_layers.transport.forwarding.planning import Counted, Placed, Planner, most_rows
from ep_layers.transport.forwarding.rails import RailMap
from ep_layers.transport.group.rendezvous import Rendezvous
from ep_layers.transport.hardware.topology import Unsupported
from ep_layers.transport.header import Header, Operation
from ep_layers.transport.peer.inflight import packed
from ep_layers.transport.stats import TransferStats

_COMPILE_SECONDS = 120.0  # the least wait for a rank whose cache is cold


class KernelPlanner(Planner):
    """Weights are float32. Where a route's place is -1, its row may differ from Planner's."""

    def __init__(self, rails: RailMap, pending: Pending) -> None:
        super().__init__(rails, pending)
        self._kernels = importlib.import_module("ep_layers.kernels.forwarding")  # needs Triton

    def count(self, request: Request, ids: Tensor, cut: Cut) -> Counted:
        kernels, rails, ids = self._kernels, self.rails, packed(ids)
        num_experts, num_nodes = request.options.num_experts, len(rails.relays)
        num_pieces = self._num_pieces(cut)
        histogram = ids.new_empty(num_pieces, num_experts + num_nodes + 1)
        before = ids.new_empty(num_pieces + 1, num_experts + num_nodes + 1)
        earlier = ids.new_empty(ids.shape, dtype=torch.int32)
        message = ids.new_empty(num_nodes, num_experts + 3 + cut.num_chunks)
        reports = ids.new_empty(rails.num_ranks, num_experts + 3 + cut.num_chunks)
        column_blocks = -(-(num_experts + num_nodes) // kernels.COLUMNS_AT_A_TIME)
        with context_of(ids):
            kernels.launch(
                kernels.count,
                num_pieces,
                (ids, rails.hops, histogram, earlier, reports),
                self._sizes(request, ids, cut),
            )
            kernels.launch(
                kernels.report,
                cut.num_chunks + 1 + column_blocks,
                (ids, histogram, before, message),
                (*ids.shape, num_experts, num_nodes, *cut, request.header.max_recv_rows),
            )
        return Counted(cut, message, reports, (ids, before, earlier))

    def place(
        self, request: Request, counted: Counted, weights: Tensor, relayed: Tensor, fmt: StateFormat
    ) -> Placed:
        kernels, rails, options, cut = self._kernels, self.rails, request.options, counted.cut
        (ids, before, earlier), weights = counted.kept, packed(weights)
        num_nodes, num_local = len(rails.relays), options.num_experts // rails.num_ranks
        size = most_rows(request, cut, num_nodes, ids.shape)
        layout = ids.new_empty(3, options.num_experts + 1)
        failed = ids.new_empty((), dtype=torch.bool)
        summary = ids.new_empty(2 + num_local + 2 * num_nodes * cut.num_chunks)
        placed = Placed(
            tokens=earlier.new_empty(size),
            routes=earlier.new_empty(size, 3, ids.shape[1]),
            slots=ids.new_empty(ids.shape),
            terms=earlier.new_empty(ids.shape),
            counts=ids.new_empty(num_local),
            offsets=earlier.new_empty(num_local),
            state=earlier.new_empty(fmt.num_words + 2 * num_local),
            failed=failed if options.static else None,
            summary=None if options.static else summary,
        )
        heard = counted.reports, counted.message, relayed
        results = layout, placed.counts, placed.offsets, placed.state, failed, summary
        totals = request.stats.loads, self.pending.on_device, self.pending.fields
        sizes = options.num_experts, rails.num_ranks, num_nodes, cut.num_chunks
        rules = options.expert_alignment, int(options.static), int(self.pending.begin_record())
        known = ids, weights, rails.hops, rails.places, before, earlier, layout, failed
        with context_of(ids):
            kernels.launch(
                kernels.lay_out,
                1,
                (*heard, *results, *totals),
                (*sizes, rails.rank, *rules, request.header.num_slots, *fmt),
            )
            kernels.launch(
                kernels.list_sends,
                self._num_pieces(cut) * num_nodes,
                (*known, placed.tokens, placed.routes, placed.slots, placed.terms),
                self._sizes(request, ids, cut),
            )
        return placed

    def arrange(self, arrived: Tensor, relayed: Tensor, cut: Cut) -> Tensor:
        (num_rows, _, top_k), (num_nodes, width) = arrived.shape, relayed.shape
        kernels, arranged = self._kernels, arrived.new_empty(3, num_rows, top_k)
        with context_of(arrived):
            kernels.launch(
                kernels.arrange,
                num_nodes * cut.num_chunks * -(-cut.chunk_tokens // kernels.ROWS_TO_ARRANGE),
                (arrived, relayed, arranged),
                (num_rows, top_k, width, num_nodes, *cut),
            )
        return arranged

    def _num_pieces(self, cut: Cut) -> int:
        return cut.num_chunks * -(-cut.chunk_tokens // self._kernels.PIECE_TOKENS)

    def _sizes(self, request: Request, ids: Tensor, cut: Cut) -> tuple[int, ...]:
        options, rails = request.options, self.rails
        group = options.num_experts, rails.num_ranks, len(rails.relays)
        return *ids.shape, *group, *cut, int(options.static)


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
    counted = planner.count(request, ids, cut)
    placed = planner.place(request, counted, ids.float(), counted.message, StateFormat(1, 0))
    planner.arrange(placed.routes, counted.message, cut)
