"""What a dispatch on the collective or forwarding transport is given, works out and leaves."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_layers.plan import Plan
from ep_layers.transport.all_to_all.pending import Pending
from ep_layers.transport.base import Request, TransportPlan
from ep_layers.transport.header import MAX_ROWS, NONE

TablesT = TypeVar("TablesT")


@dataclass(frozen=True, eq=False, repr=False)
class MessagePlan(TransportPlan, Generic[TablesT]):
    number: int
    tables: TablesT | None  # None: the dispatch failed before any row moved
    failed: Tensor | None  # with static shapes, a flag that only the device knows


class NewDispatch(NamedTuple):
    x: Tensor
    ids: Tensor  # [T, K] int64, with K above 0
    weights: Tensor
    max_tokens: int  # with static shapes, the most that any rank may have
    zeroes_tail: bool
    plan: Callable[[int, object, Tensor | None], Plan]  # of N, the tables and the failure flag

    def widened(self, top_k: int) -> "NewDispatch":
        """With at least `top_k` routes for each token."""
        if (more := top_k - self.ids.shape[1]) <= 0:
            return self
        ids, weights = F.pad(self.ids, (0, more), value=NONE), F.pad(self.weights, (0, more))
        return self._replace(ids=ids, weights=weights)

    def padded(self, num_slots: int) -> tuple[Tensor, Tensor]:
        """The ids and weights of `num_slots` tokens."""
        if num_slots == len(self.x):
            return self.ids, self.weights
        padding = (0, 0, 0, num_slots - len(self.x))
        return F.pad(self.ids, padding, value=NONE), F.pad(self.weights, padding)


class CombineInputs(NamedTuple):
    """As in Transport.combine."""

    rows: Tensor | None
    weights: Tensor | None
    values: Tensor | None


class RowLayout(NamedTuple):
    """Where every rank's rows go."""

    counts: Tensor  # [R, E/R]; zeros if static shapes have failed
    offsets: Tensor  # [R, E/R]; likewise
    failed: Tensor | None  # None where the host waits, and raises


def lay_out(request: Request, reports: Tensor, rank: int, pending: Pending) -> RowLayout:
    """From every rank's report [R, E + 3], as `count_routes` makes it."""
    options = request.options
    counts, rest = reports.split([options.num_experts, 3], dim=1)
    counts = counts.sum(0).view(len(reports), -1)
    offsets = (counts + -counts % options.expert_alignment).cumsum(1)
    (bad_token, bad_id, limit), num_rows = rest.unbind(1), offsets[:, -1]
    failed = ((bad_token != NONE) | (num_rows > torch.where(limit == NONE, MAX_ROWS, limit))).any()
    zero = torch.zeros_like(limit)
    sizes = zero + options.num_experts, zero + request.header.num_slots
    fields = [zero, bad_token, bad_id, *sizes, num_rows, limit]
    pending.record(failed, torch.stack(fields, dim=1))
    request.stats.loads.add_(counts[rank].masked_fill(failed, 0))
    if not options.static:
        return RowLayout(counts, offsets, None)
    return RowLayout(counts.masked_fill(failed, 0), offsets.masked_fill(failed, 0), failed)


def summarize(layout: RowLayout, rank: int, pending: Pending, *sizes: Tensor) -> Tensor:
    """All that the host reads: whether an error is pending, N, this rank's counts and `sizes`."""
    parts = [pending.on_device[None], layout.offsets[rank, -1:], layout.counts[rank], *sizes]
    return torch.cat([part.flatten() for part in parts])
