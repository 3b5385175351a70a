"""Which experts are lent to whom. kernels/lending.py follows the same rule on a GPU.

It works in integers and breaks ties by the lowest number, so every rank finds the same loans.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

# The rows that a copy must take off its owner to pay. A copy of P parameters in 16 bits moves 2P
# bytes for each 2P FLOPs that a row needs, so P cancels. This is 600 TFLOPS over 350 GB/s on a GPU,
# and about 50 GFLOPS over 1 GB/s, for float32, on a CPU.
MIN_ROWS = {"cuda": 1700, "cpu": 128}
TOLERANCE = 32  # a node is left alone if its busiest rank is within one part in this of the mean


class Terms(NamedTuple):
    """What a plan depends on besides the counts."""

    num_slots: int  # on each rank
    min_rows: int
    # With static shapes and a slot for every local expert, the rows that a rank has room for.
    # The bound then comes before the cost.
    capacity: int | None = None


class Copy(NamedTuple):
    """A borrower runs rows `start` to `end` of an expert's, in their usual order."""

    borrower: int  # its place in the node
    expert: int  # numbered within the node
    start: int
    end: int


def plan_node(counts: Sequence[Sequence[int]], terms: Terms) -> tuple[list[Copy], list[int]]:
    """The copies, and each rank's rows after them, from a node's rows by rank and local expert."""
    before = [sum(own) for own in counts]
    mean = -(-sum(before) // len(before))
    if sum(before) >= 2**31 - 1:  # the kernel counts in 32 bits
        return [], before
    if terms.capacity is not None:
        return _level(counts, mean, max(mean, min(mean + terms.min_rows, terms.capacity)))
    if (max(before) - mean) * TOLERANCE > mean:
        copies, after = _relieve(counts, mean, terms)
        if max(before) - max(after) >= busiest_link(copies, len(counts[0])) * terms.min_rows:
            return copies, after
    return [], before


def busiest_link(copies: Sequence[Copy], num_local: int) -> int:
    """The most copies that one rank sends or receives. All others travel beside those."""
    sent = Counter(copy.expert // num_local for copy in copies)
    received = Counter(copy.borrower for copy in copies)
    return max([0, *sent.values(), *received.values()])


class _Node:
    def __init__(self, counts: Sequence[Sequence[int]]) -> None:
        self.kept = [list(own) for own in counts]
        self.rows = [sum(own) for own in counts]
        self.slots_used = [0] * len(counts)
        self.copies: list[Copy] = []

    def busiest(self) -> int:
        return self.rows.index(max(self.rows))

    def lend(self, owner: int, borrower: int, most: int) -> None:
        """Up to `most` rows, from the end of the owner's largest expert."""
        kept = self.kept[owner]
        local = kept.index(end := max(kept))
        amount = min(end, most)
        self.copies.append(Copy(borrower, owner * len(kept) + local, end - amount, end))
        kept[local] -= amount
        self.rows[owner] -= amount
        self.rows[borrower] += amount
        self.slots_used[borrower] += 1


def _relieve(
    counts: Sequence[Sequence[int]], mean: int, terms: Terms
) -> tuple[list[Copy], list[int]]:
    """Lend from the busiest rank to the idlest with a free slot, for as long as a copy pays."""
    node, least = _Node(counts), terms.min_rows
    rows = node.rows
    while free := [rank for rank, used in enumerate(node.slots_used) if used < terms.num_slots]:
        owner, borrower = node.busiest(), min(free, key=rows.__getitem__)
        excess, gap = rows[owner] - mean, rows[owner] - rows[borrower]
        if excess < least or gap < 2 * least or max(node.kept[owner]) < least:
            break
        node.lend(owner, borrower, max(min(excess, mean - rows[borrower]), least))
    return node.copies, rows


def _level(counts: Sequence[Sequence[int]], mean: int, limit: int) -> tuple[list[Copy], list[int]]:
    """Bring every rank within `limit`, which is at least the mean.

    A borrower is filled to the mean from one owner, even if that takes the owner below it. So it
    borrows only once, and needs at most a slot for each of that owner's experts.
    """
    node = _Node(counts)
    rows = node.rows
    while max(rows) > limit:
        owner, borrower = node.busiest(), rows.index(min(rows))
        while rows[borrower] < mean:
            node.lend(owner, borrower, mean - rows[borrower])
    return node.copies, rows
