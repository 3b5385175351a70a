"""Turns a call's routes into routes to segments, of which a rank has E/R and then its slots.

Between `count` and `plan`, the ranks exchange their counts. Nothing here waits for a GPU.
"""

import importlib
from typing import NamedTuple

import torch
from torch import Tensor

from ep_layers.kernels.context import context_of
from ep_layers.modules.lending.rule import TOLERANCE, Terms, plan_node


class Counted(NamedTuple):
    """This rank's routes before any loan."""

    ids: Tensor  # [T, K], contiguous
    segments: Tensor  # [T, K] int64: each route's segment on its owner. A bad id stays bad.
    histogram: Tensor  # [chunks, E] int32


class Planner:
    """Plans with PyTorch's operations, for a CPU."""

    def __init__(
        self, nodes: list[list[int]], rank: int, num_experts: int, terms: Terms, members: Tensor
    ) -> None:
        """`members` has the `nodes`, one after another, as int32 on the routes' device."""
        self.nodes, self.rank, self.terms, self.members = nodes, rank, terms, members
        self.num_experts, self.num_local = num_experts, num_experts // len(members)
        self.own_node = next(index for index, node in enumerate(nodes) if rank in node)

    def count(self, ids: Tensor) -> Counted:
        num_experts, ids = self.num_experts, ids.long().contiguous()
        owners = ids.clamp(0, num_experts) // self.num_local
        histogram = torch.bincount(ids[(ids >= 0) & (ids < num_experts)], minlength=num_experts)
        return Counted(ids, ids + owners * self.terms.num_slots, histogram.int()[None])

    def plan(self, counted: Counted, counts: Tensor, loads: Tensor) -> Tensor:
        """The expert in each slot, [nodes, ranks, n] int32: numbered within its node, or -1.

        It redirects `counted.segments` in place, and adds this rank's experts' rows to `loads`.
        `counts` [R, E] has every rank's routes to each expert.
        """
        num_local, num_slots = self.num_local, self.terms.num_slots
        counts = counts.clamp(min=0)  # a failed exchange gives -1
        totals, before = counts.sum(0).view(-1, num_local), counts[: self.rank].sum(0).tolist()
        loads += totals[self.rank]
        table = counts.new_full((len(self.nodes), len(self.nodes[0]), num_slots), -1)
        for node, held in zip(self.nodes, table, strict=True):
            slots_used = [0] * len(node)
            for borrower, lent, start, end in plan_node(totals[node].tolist(), self.terms)[0]:
                slot, slots_used[borrower] = slots_used[borrower], slots_used[borrower] + 1
                held[borrower, slot] = lent
                expert = node[lent // num_local] * num_local + lent % num_local
                (routes,) = (counted.ids.view(-1) == expert).nonzero(as_tuple=True)
                moved = routes[max(start - before[expert], 0) : max(end - before[expert], 0)]
                segment = node[borrower] * (num_local + num_slots) + num_local + slot
                counted.segments.view(-1)[moved] = segment
        return table


class KernelPlanner(Planner):
    """The same plans from three Triton kernels."""

    def count(self, ids: Tensor) -> Counted:
        kernels, ids = importlib.import_module("ep_layers.kernels.lending"), ids.contiguous()
        num_chunks, chunk = _cut(ids.numel(), kernels.MAX_CHUNKS, kernels.ROUTES_AT_A_TIME)
        histogram = ids.new_empty((num_chunks, self.num_experts), dtype=torch.int32)
        counted = Counted(ids, ids.new_empty(ids.shape, dtype=torch.int64), histogram)
        with context_of(ids):
            kernels.launch(kernels.count, num_chunks, 8, counted, (ids.numel(), chunk), self._sizes)
        return counted

    def plan(self, counted: Counted, counts: Tensor, loads: Tensor) -> Tensor:
        kernels, terms = importlib.import_module("ep_layers.kernels.lending"), self.terms
        num_nodes, size, num_routes = len(self.nodes), len(self.nodes[0]), counted.ids.numel()
        num_chunks, chunk = _cut(num_routes, kernels.MAX_CHUNKS, kernels.ROUTES_AT_A_TIME)
        table = counts.new_empty(3, num_nodes, size, terms.num_slots)
        block = max(1 << (size * self.num_local - 1).bit_length(), 32)
        shared = counts, self.members, table
        with context_of(counts):
            kernels.launch(
                kernels.choose,
                num_nodes,
                min(max(block // 256, 1), 16),
                (*shared, loads),
                (self.rank, terms.min_rows, TOLERANCE, max(terms.capacity or 0, 0)),
                (*self._sizes, size, terms.capacity is not None, block),
            )
            kernels.launch(
                kernels.redirect,
                num_chunks,
                8,
                (*counted, *shared),
                (num_routes, chunk, self.rank),
                (*self._sizes, size),
            )
        return table[0]

    @property
    def _sizes(self) -> tuple[int, int, int]:
        return len(self.members), self.num_local, self.terms.num_slots


def _cut(num_routes: int, most_chunks: int, unit: int) -> tuple[int, int]:
    """The number of chunks, at least 1, and their size, a multiple of `unit`."""
    chunk = max(-(-num_routes // (most_chunks * unit)), 1) * unit
    return max(-(-num_routes // chunk), 1), chunk
