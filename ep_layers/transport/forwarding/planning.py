"""The sender's tables, defined in PyTorch's operations. A CPU runs these.

A rank's n relays are the ranks on its rail, one in each node and itself among them. A token's hop
is the index of one. Tokens are cut into C chunks of U, and S counts the rows sent in all chunks.
Rows travel chunk by chunk. Their routes travel ahead in one message, and so are listed hop by hop.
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
from ep_layers.transport.forwarding.intranode import StateFormat
from ep_layers.transport.forwarding.rails import RailMap
from ep_layers.transport.header import NONE


class Counted(NamedTuple):
    """What a rank knows before it has heard from the others."""

    cut: Cut
    # [n, E + 3 + C] int64, for each relay: the report of `count_routes`, and its rows in each chunk
    message: Tensor
    reports: Tensor  # [R, E + 3 + C] zeros, for every rank's message to this node
    kept: tuple[Tensor, ...]  # for the same planner's `place`


class Placed(NamedTuple):
    """`tokens` and `routes` are long enough for any S, and hold anything past it."""

    tokens: Tensor  # int32, the token in each row sent; -1 in padding
    routes: Tensor  # [?, 3, K]: each route's place in that node or -1, its row, its weight's bits
    slots: Tensor  # [T, K], the row of its chunk in which each route travels, or -1
    terms: Tensor  # [T, K] int32: each token's distinct slots in rising order, with -1 between
    counts: Tensor  # [E/R]
    offsets: Tensor  # [E/R] int32
    state: Tensor  # as StateFormat says
    failed: Tensor | None  # with static shapes
    summary: Tensor | None  # without them: `summarize`, of the rows [n, C] sent and received


def bits_of(weights: Tensor) -> Tensor:
    """Routes and weights share a message, as integers of the weights' width."""
    return weights.contiguous().view(torch.int64 if weights.element_size() == 8 else torch.int32)


def most_rows(request: Request, cut: Cut, num_nodes: int, shape: torch.Size) -> int:
    """A bound on S, for routes of this shape. Static shapes send every slot to every node."""
    if request.options.static:
        return num_nodes * cut.num_chunks * cut.chunk_tokens
    return shape[0] * min(shape[1], num_nodes)


class Planner:
    def __init__(self, rails: RailMap, pending: Pending) -> None:
        self.rails, self.pending = rails, pending

    def count(self, request: Request, ids: Tensor, cut: Cut) -> Counted:
        """`ids` is [T, K] int64, with K above 0."""
        rails, num_experts = self.rails, request.options.num_experts
        ids = F.pad(ids, (0, 0, 0, cut.num_chunks * cut.chunk_tokens - len(ids)), value=NONE)
        ids, report = count_routes(ids, num_experts, request.header.max_recv_rows)
        ranks = ids // (num_experts // rails.num_ranks)
        hops, num_nodes = rails.hops[ranks], len(rails.relays)
        visits = find_visits(hops, num_nodes).t().contiguous().view(num_nodes, *cut)
        sent = torch.ones_like(visits) if request.options.static else visits  # [n, C, U]
        message = torch.cat([report.expand(num_nodes, -1), sent.sum(2)], dim=1)
        reports = message.new_zeros(rails.num_ranks, message.shape[1])
        return Counted(cut, message, reports, (ids, ranks, hops, visits, sent))

    def place(
        self, request: Request, counted: Counted, weights: Tensor, relayed: Tensor, fmt: StateFormat
    ) -> Placed:
        """Once `counted.reports` is filled. `relayed` has the relays' messages to this rank.

        It also adds to the statistics' loads, and keeps a bad id or an overflow as pending.
        """
        rank, (ids, ranks, hops, visits, sent) = self.rails.rank, counted.kept
        num_nodes, num_chunks, chunk_tokens = sent.shape
        reports = counted.reports[:, :-num_chunks]
        layout = lay_out(request, reports, rank, self.pending)
        summary = None
        if layout.failed is None:
            sizes = counted.message[:, -num_chunks:], relayed[:, -num_chunks:]
            summary = summarize(layout, rank, self.pending, *sizes)
        else:
            hops = hops.masked_fill(layout.failed, NONE)

        size = most_rows(request, counted.cut, num_nodes, weights.shape)
        bits = F.pad(bits_of(weights), (0, 0, 0, len(ids) - len(weights)))
        places, rows = self.rails.places[ranks], _final_rows(ids, reports, layout.offsets, rank)
        listed = _first_true(sent, size)
        owners = listed % len(ids)
        routes = torch.stack([places.to(bits.dtype), rows.to(bits.dtype), bits], dim=1)[owners]
        routes[:, 0].masked_fill_(hops[owners] != (listed // len(ids))[:, None], NONE)

        by_chunk = sent.transpose(0, 1).contiguous()
        tokens = torch.arange(len(ids), dtype=torch.int32, device=ids.device).view(*counted.cut)
        tokens = torch.where(visits, tokens, NONE).transpose(0, 1).flatten()
        numbers = (by_chunk.flatten(1).cumsum(1) - 1).view_as(by_chunk)
        numbers = numbers.transpose(1, 2).reshape(num_chunks * chunk_tokens, num_nodes)
        slots = torch.where(hops == NONE, NONE, numbers.gather(1, hops.clamp(min=0)))
        slots = slots[: len(weights)]
        terms = slots.int().sort(dim=1).values
        terms[:, 1:].masked_fill_(terms[:, 1:] == terms[:, :-1], NONE)
        return Placed(
            tokens=tokens[_first_true(by_chunk, size)],
            routes=routes,
            slots=slots,
            terms=terms.contiguous(),
            counts=layout.counts[rank].clone(),
            offsets=layout.offsets[rank].int(),
            state=_state(layout, rank, fmt),
            failed=layout.failed,
            summary=summary,
        )

    def arrange(self, arrived: Tensor, relayed: Tensor, cut: Cut) -> Tensor:
        """The relays' routes [M, 3, K] as [3, M, K], in the order in which their rows arrive."""
        fields = arrived.transpose(0, 1)
        if cut.num_chunks > 1:
            sizes = relayed[:, -cut.num_chunks :]
            source_ends = sizes.flatten().cumsum(0).view(sizes.shape).t().flatten()
            ends, rows = (
                sizes.t().flatten().cumsum(0),
                torch.arange(len(arrived), device=sizes.device),
            )
            shifts = (source_ends - ends)[torch.searchsorted(ends[:-1], rows, right=True)]
            fields = fields.index_select(1, rows + shifts)
        return fields.contiguous()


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


def _state(layout: RowLayout, rank: int, fmt: StateFormat) -> Tensor:
    offsets = layout.offsets[rank]
    ends = F.pad(offsets[:-1], (1, 0)) + layout.counts[rank]
    state = F.pad(torch.stack([ends, offsets], dim=1).flatten().int(), (fmt.num_words, 0))
    if layout.failed is not None:
        state[fmt.failed_word] = layout.failed
    return state
