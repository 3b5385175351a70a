"""Plans a call's loans on a GPU, in Triton. modules/lending/rule.py states the rule.

R ranks form nodes of SIZE, and each has LOCAL experts and SLOTS slots. `members` [R] lists the
ranks node by node. `table` [3, R, SLOTS] follows that order, and has each slot's expert, numbered
within the node or -1, and the start and the end of its rows. Routes are cut into chunks, one for
each program of `count` and `redirect`. Only integers are added atomically.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl
from torch import Tensor

from ep_layers.kernels import triton_launch

MAX_CHUNKS = 128
ROUTES_AT_A_TIME = 256

_ROUTES = tl.constexpr(ROUTES_AT_A_TIME)
_TILE = tl.constexpr(32)
_MOST_SLOTS = tl.constexpr(2**13)
_MOST = tl.constexpr(2**31 - 1)


def launch(
    kernel: triton.JITFunction,
    blocks: int,
    warps: int,
    tensors: tuple[Tensor, ...],
    numbers: tuple[int, ...],
    constants: tuple[int, ...],
) -> None:
    """Each kernel takes tensors, 32-bit numbers that it is not specialized on, and constants."""
    key = constants, *[(t.dtype, t.data_ptr() % 16 == 0) for t in tensors]
    arguments = *tensors, *numbers, *constants
    triton_launch.launch(kernel, tensors[0].get_device(), key, blocks, arguments, warps, stages=1)


@triton.jit(do_not_specialize=["num_routes", "chunk"])
def count(
    ids,
    segments,
    histogram,
    num_routes,
    chunk,
    R: tl.constexpr,
    LOCAL: tl.constexpr,
    SLOTS: tl.constexpr,
):
    """Counts each chunk's routes in `histogram` [chunks, E], and sends each to its owner."""
    E: tl.constexpr = R * LOCAL
    bins, steps = histogram + tl.program_id(0) * E, tl.arange(0, _ROUTES)
    for first in range(0, E, _ROUTES):
        tl.store(bins + first + steps, 0, first + steps < E)
    tl.debug_barrier()
    for first in range(0, chunk, _ROUTES):
        routes = tl.program_id(0).to(tl.int64) * chunk + first + steps
        expert = tl.load(ids + routes, routes < num_routes, other=-1).to(tl.int64)
        tl.atomic_add(bins + expert, 1, (expert >= 0) & (expert < E), sem="relaxed")
        owner = tl.minimum(tl.maximum(expert, 0), E).to(tl.int32) // LOCAL
        tl.store(segments + routes, expert + owner * SLOTS, routes < num_routes)


@triton.jit(do_not_specialize=["rank", "least", "tolerance", "capacity"])
def choose(
    counts,
    members,
    table,
    loads,
    rank,
    least,
    tolerance,
    capacity,
    R: tl.constexpr,
    LOCAL: tl.constexpr,
    SLOTS: tl.constexpr,
    SIZE: tl.constexpr,
    BOUNDED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Fills one node's part of `table` from `counts` [R, E], and adds this rank's to `loads`.

    There is an element for each of the node's experts, which also holds its owner's totals.
    """
    index = tl.arange(0, BLOCK)
    place, local, real = index // LOCAL, index % LOCAL, index < SIZE * LOCAL
    home = tl.load(members + tl.program_id(0) * SIZE + place, real, other=-1)
    table += tl.program_id(0) * SIZE * SLOTS
    kept = tl.zeros([BLOCK], tl.int64)
    for source in tl.range(0, R, loop_unroll_factor=8):
        sent = tl.load(counts + (source * R + home) * LOCAL + local, real, other=0)
        kept += tl.maximum(sent, 0)  # a failed exchange gives -1
    tl.atomic_add(loads + local, kept, home == rank, sem="relaxed")
    total = tl.sum(kept)
    mean = (total + SIZE - 1) // SIZE
    limit = tl.maximum(mean, tl.minimum(mean + least, capacity)).to(tl.int32)
    # From here on, 32 bits: a warp reduces those in one instruction.
    mean, kept, rows = mean.to(tl.int32), kept.to(tl.int32), tl.zeros([BLOCK], tl.int32)
    for each in range(SIZE):
        rows = tl.where(place == each, tl.sum(tl.where(place == each, kept, 0)), rows)
    peak = tl.max(rows)

    borrowed, lent = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
    may_lend, may_borrow = real, real  # while a borrower is being filled, only it and its lender
    goes_on = peak > limit if BOUNDED else (peak - mean).to(tl.int64) * tolerance > mean
    goes_on &= total < _MOST
    while goes_on:
        high = tl.max(tl.where(may_lend, rows, -1))
        owner = tl.min(tl.where(may_lend & (rows == high), place, _MOST))
        is_free = may_borrow & (borrowed < SLOTS)
        low = tl.min(tl.where(is_free, rows, _MOST))
        idlest = tl.min(tl.where(is_free & (rows == low), place * _MOST_SLOTS + borrowed, _MOST))
        borrower, lends = idlest // _MOST_SLOTS, idlest < _MOST
        end = tl.max(tl.where(place == owner, kept, -1))
        expert = tl.min(tl.where((place == owner) & (kept == end), index, _MOST))
        if BOUNDED:
            amount = tl.minimum(end, mean - low)
        else:
            amount = tl.minimum(end, tl.maximum(tl.minimum(high - mean, mean - low), least))
            lends &= (high - mean >= least) & (high - low >= 2 * least) & (end >= least)
        entry = table + borrower * SLOTS + idlest % _MOST_SLOTS
        tl.store(entry, expert, lends)
        tl.store(entry + R * SLOTS, end - amount, lends)
        tl.store(entry + 2 * R * SLOTS, end, lends)
        made = lends.to(tl.int32)
        gives, takes = tl.where(place == owner, made, 0), tl.where(place == borrower, made, 0)
        kept -= tl.where(index == expert, made * amount, 0)
        rows += (takes - gives) * amount
        lent += gives
        borrowed += takes
        goes_on = lends
        if BOUNDED:
            lacks = tl.maximum(mean - low - amount, 0)
            may_lend = real & (tl.where(place == owner, 0, lacks) == 0)
            may_borrow = real & (tl.where(place == borrower, 0, lacks) == 0)
            goes_on = lends & ((lacks > 0) | (tl.max(rows) > limit))
    if not BOUNDED:
        pays = peak - tl.max(rows) >= tl.max(tl.maximum(lent, borrowed)) * least
        borrowed *= pays.to(tl.int32)
    tl.debug_barrier()
    for slot in range(SLOTS):
        tl.store(table + place * SLOTS + slot, -1, real & (local == 0) & (borrowed <= slot))


@triton.jit
def _sum_of_rows(matrix, num_rows, columns, mask, WIDTH: tl.constexpr):
    """The sum of the first rows of a matrix [?, WIDTH], in some of its columns."""
    total = tl.zeros([_TILE], tl.int32)
    for first in range(0, num_rows, _TILE):
        rows = first + tl.arange(0, _TILE)[None, :]
        addresses = matrix + rows * WIDTH + columns[:, None]
        total += tl.sum(tl.load(addresses, mask[:, None] & (rows < num_rows), other=0), 1)
    return total


@triton.jit(do_not_specialize=["num_routes", "chunk", "rank"])
def redirect(
    ids,
    segments,
    histogram,
    counts,
    members,
    table,
    num_routes,
    chunk,
    rank,
    R: tl.constexpr,
    LOCAL: tl.constexpr,
    SLOTS: tl.constexpr,
    SIZE: tl.constexpr,
):
    """Sends the routes that `table` gives to a slot there, in place of their owner."""
    for first_entry in range(0, R * SLOTS, _TILE):
        entry = first_entry + tl.arange(0, _TILE)
        held = tl.load(table + entry, entry < R * SLOTS, other=-1)
        if tl.max(held) >= 0:
            used, borrower = held >= 0, entry // SLOTS
            owner = tl.load(members + borrower // SIZE * SIZE + held // LOCAL, used, other=0)
            expert = owner * LOCAL + held % LOCAL
            segment = tl.load(members + borrower, used, other=0) * (LOCAL + SLOTS)
            segment += LOCAL + entry % SLOTS
            start = tl.load(table + R * SLOTS + entry, used, other=0)[:, None]
            end = tl.load(table + 2 * R * SLOTS + entry, used, other=0)[:, None]
            before = _sum_of_rows(counts, rank, expert, used, R * LOCAL)
            before += _sum_of_rows(histogram, tl.program_id(0), expert, used, R * LOCAL)
            for first in range(0, chunk, _ROUTES):
                routes = tl.program_id(0).to(tl.int64) * chunk + first + tl.arange(0, _ROUTES)
                given = tl.load(ids + routes, routes < num_routes, other=-1)
                matches = (given[None, :] == expert[:, None]) & used[:, None]
                row = before[:, None] + tl.cumsum(matches.to(tl.int32), 1) - 1
                moves = matches & (row >= start) & (row < end)
                target = tl.max(tl.where(moves, segment[:, None], -1), 0)
                tl.store(segments + routes, target.to(tl.int64), target >= 0)
                before += tl.sum(matches.to(tl.int32), 1)
