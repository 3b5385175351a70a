"""The sender's tables, defined in PyTorch's operations. A CPU runs these.

A rank's n relays are the ranks on its rail, one in each node and itself among them. A token's hop
is the index of one. Tokens are cut into C chunks of U, and S counts the rows sent in all chunks.
Rows travel chunk by chunk, beside their routes. A report has room for the sizes of W chunks.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_layers.transport.all_to_all.indices import count_routes, find_visits
from ep_layers.transport.all_to_all.message_plan import RowLayout, lay_out, summarize
from ep_layers.transport.all_to_all.pending import Pending
from ep_layers.transport.base import Request
from ep_layers.transport.forwarding.chunks import Cut
from ep_layers.transport.forwarding.rails import RailMap
from ep_layers.transport.header import NONE

FIRST_OWN_TERM = -3  # as kFirstSlot in csrc/common/layout.cuh


class State(NamedTuple):
    """A dispatch's state is int32: some leading words, and then each local expert's two ends.

    Those are where its rows end, and where its padding does. One of the leading words is 1 if the
    dispatch has failed. The caller sets those, and the planner may add a failure.
    """

    words: Tensor
    num_leading: int
    failed_word: int


class Counted(NamedTuple):
    """What a rank knows before it has heard from the others."""

    cut: Cut
    # [n, E + 3 + W] int64, for each relay: the report of `count_routes`, and its rows in each chunk
    message: Tensor
    kept: tuple[Tensor, ...]  # for the same planner's `place`


class Placed(NamedTuple):
    """`tokens` and `routes` are long enough for any S, and hold anything past it."""

    tokens: Tensor  # int32, the token in each row sent; -1 in padding
    routes: Tensor  # [?, 3, K]: each route's place in that node or -1, its row, its weight's bits
    slots: Tensor  # [T, K], the row of its chunk in which each route travels, or -1
    # [T, K] int32: each token's distinct slots in rising order, with -1 between. A slot s that
    # stays in this node is given as FIRST_OWN_TERM - s.
    terms: Tensor
    counts: Tensor  # [E/R]
    offsets: Tensor  # [E/R] int32
    # Without static shapes, on the CPU: `summarize`, of the rows [n, W] sent and received.
    summary: Tensor | None


def bits_of(weights: Tensor) -> Tensor:
    """Routes and weights share a message, as integers of the weights' width."""
    return weights.contiguous().view(torch.int64 if weights.element_size() == 8 else torch.int32)


def most_rows(is_static: bool, cut: Cut, num_nodes: int, shape: tuple[int, ...]) -> int:
    """A bound on S, for routes of this shape. Static shapes send every slot to every node."""
    if is_static:
        return num_nodes * cut.num_chunks * cut.chunk_tokens
    return shape[0] * min(shape[1], num_nodes)


class Planner:
    def __init__(self, rails: RailMap, pending: Pending) -> None:
        self.rails, self.pending = rails, pending

    def count(self, request: Request, ids: Tensor, cut: Cut, num_sizes: int) -> Counted:
        """`ids` is [T, K] int64, with K above 0. `num_sizes` is W: 0, or at least C."""
        rails, num_experts = self.rails, request.options.num_experts
        ids = F.pad(ids, (0, 0, 0, cut.num_chunks * cut.chunk_tokens - len(ids)), value=NONE)
        ids, report = count_routes(ids, num_experts, request.header.max_recv_rows)
        ranks = ids // (num_experts // rails.num_ranks)
        hops, num_nodes = rails.hops[ranks], len(rails.relays)
        visits = find_visits(hops, num_nodes).t().contiguous().view(num_nodes, *cut)
        sent = torch.ones_like(visits) if request.options.static else visits  # [n, C, U]
        sizes = F.pad(sent.sum(2), (0, num_sizes))[:, :num_sizes]
        message = torch.cat([report.expand(num_nodes, -1), sizes], dim=1)
        return Counted(cut, message, (ids, ranks, hops, visits, sent))

    def place(
        self, request: Request, counted: Counted, weights: Tensor, reports: Tensor, state: State
    ) -> Placed:
        """`reports` [R, E + 3 + W] has every rank's message to this node.

        It also adds to the statistics' loads, and keeps a bad id or an overflow as pending.
        """
        rank, (ids, ranks, hops, visits, sent) = self.rails.rank, counted.kept
        num_nodes, num_chunks, chunk_tokens = sent.shape
        num_counts = request.options.num_experts + 3
        layout = lay_out(request, reports[:, :num_counts], rank, self.pending)
        summary = None
        if layout.failed is None:
            sizes = counted.message[:, num_counts:], reports[self.rails.relays, num_counts:]
            summary = summarize(layout, rank, self.pending, *sizes)
        else:
            hops = hops.masked_fill(layout.failed, NONE)

        size = most_rows(request.options.static, counted.cut, num_nodes, weights.shape)
        bits = F.pad(bits_of(weights), (0, 0, 0, len(ids) - len(weights)))
        places, rows = self.rails.places[ranks], _final_rows(ids, reports, layout.offsets, rank)
        by_chunk = sent.transpose(0, 1).contiguous()
        listed = _first_true(by_chunk, size)
        owners = listed // (num_nodes * chunk_tokens) * chunk_tokens + listed % chunk_tokens
        routes = torch.stack([places.to(bits.dtype), rows.to(bits.dtype), bits], dim=1)[owners]
        listed_hops = listed // chunk_tokens % num_nodes
        routes[:, 0].masked_fill_(hops[owners] != listed_hops[:, None], NONE)

        tokens = torch.where(visits.flatten(1)[listed_hops, owners], owners, NONE).int()
        numbers = (by_chunk.flatten(1).cumsum(1) - 1).view_as(by_chunk)
        numbers = numbers.transpose(1, 2).reshape(num_chunks * chunk_tokens, num_nodes)
        slots = torch.where(hops == NONE, NONE, numbers.gather(1, hops.clamp(min=0)))
        slots = slots[: len(weights)]
        terms, order = slots.int().sort(dim=1)
        repeats = F.pad(terms[:, 1:] == terms[:, :-1], (1, 0))
        is_own = hops[: len(weights)].gather(1, order) == self.rails.own_hop
        terms = torch.where(is_own, FIRST_OWN_TERM - terms, terms).masked_fill_(repeats, NONE)
        _fill_state(state, layout, rank)
        counts, offsets = layout.counts[rank].clone(), layout.offsets[rank].int()
        return Placed(tokens, routes, slots, terms.contiguous(), counts, offsets, summary)


def _first_true(mask: Tensor, size: int) -> Tensor:
    return torch.nonzero_static(mask.flatten(), size=size, fill_value=0)[:, 0]


def _final_rows(ids: Tensor, reports: Tensor, offsets: Tensor, rank: int) -> Tensor:
    """Each route's row on its expert's rank, from all ranks' reports and offsets [R, E/R]."""
    counts = reports[:, : offsets.numel()]
    starts = F.pad(offsets[:, :-1], (1, 0)).flatten() + counts[:rank].sum(0)
    experts, order = ids.flatten().int().sort(stable=True)
    earlier = counts[rank].cumsum(0) - counts[rank] + (ids == NONE).sum()
    rows = torch.arange(len(order), device=ids.device) + (starts - earlier)[experts]
    return torch.empty_like(order).scatter_(0, order, rows).view_as(ids)


def _fill_state(state: State, layout: RowLayout, rank: int) -> None:
    offsets = layout.offsets[rank]
    ends = F.pad(offsets[:-1], (1, 0)) + layout.counts[rank]
    state.words[state.num_leading :] = torch.stack([ends, offsets], dim=1).flatten()
    if layout.failed is not None:
        state.words[state.failed_word] = layout.failed
