"""Plans a forwarded dispatch on a GPU, in Triton. forwarding/planning.py defines every result.

Each chunk's U slots are cut into P pieces of PIECE_TOKENS. `histogram` [C·P, E + n + 1] has a
piece's routes to each expert, its rows for each hop, and its first bad route. `before` has one more
row, and the sums of the first E + n columns over all earlier pieces. `layout` [3, E + 1] lays all
ranks' rows end to end, and has each expert's count, its first row, and this rank's first among its
rows. All three are int64. Only integers are added atomically.

No size is a constant, so each kernel is compiled once, and never while another rank waits for it.
"""

# mypy: disable-error-code="no-untyped-def"

import inspect
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_layers import _torch_internals as internals
from ep_layers.validation import MAX_SIZE

PIECE_TOKENS = 32
COLUMNS_AT_A_TIME = 128

_NO_HOOKS = None, None, None
_PIECE = tl.constexpr(PIECE_TOKENS)
_WIDE = tl.constexpr(COLUMNS_AT_A_TIME)
_TILE = tl.constexpr(32)
_ROUTES = tl.constexpr(8)  # of one token, at a time
_FIRST_OWN_TERM = tl.constexpr(-3)
_NO_BAD_ROUTE = tl.constexpr(2**62)
_MAX_ROWS = tl.constexpr(MAX_SIZE)


class Launches:
    """Launches the kernels for one device, which must be current, on its current stream.

    Each kernel takes tensors, always of the same dtypes, and then 32-bit numbers.
    """

    def __init__(self, device: torch.device) -> None:
        self._index = device.index
        self._compiled: dict[int, Any] = {}

    def __call__(
        self,
        kernel: triton.JITFunction,
        blocks: int,
        tensors: tuple[Tensor, ...],
        numbers: tuple[int, ...],
    ) -> None:
        if (compiled := self._compiled.get(id(kernel))) is None:  # always so in the interpreter
            options = {"num_warps": 4 if kernel is list_sends else 8, "num_stages": 1}
            self._compiled[id(kernel)] = kernel[blocks,](*tensors, *numbers, **options)
        else:  # Triton would ask the driver about a tensor, but takes an address as it is
            stream = internals.raw_stream(self._index)
            handles = stream, compiled.function, compiled.packed_metadata, *_NO_HOOKS
            compiled.run(blocks, 1, 1, *handles, *map(Tensor.data_ptr, tensors), *numbers)


def _unspecialized(function):
    return triton.jit(function, do_not_specialize=list(inspect.signature(function).parameters))


@triton.jit
def _slots_of(piece, T, U):
    """A piece's first token, its number of slots, and how many of those hold a token."""
    P = tl.cdiv(U, _PIECE)
    first = piece // P * U + piece % P * _PIECE
    num_slots = tl.minimum(U - piece % P * _PIECE, _PIECE)
    return first, num_slots, tl.minimum(tl.maximum(T - first, 0), num_slots)


@triton.jit
def _routes_at(ids, mask, hops, E, R):
    """The routes' experts, ranks and hops. The hop is -1 where there is no good route."""
    given = tl.load(ids, mask, other=-1)
    good = (given >= 0) & (given < E)
    expert = tl.where(good, given, 0).to(tl.int32)
    owner = expert // (E // R)
    return expert, owner, tl.load(hops + owner, good, other=-1).to(tl.int32)


@triton.jit
def _sum_of_rows(matrix, width, first_row, end_row, columns, mask):
    total = tl.zeros([_TILE, _WIDE], tl.int64)
    for first in range(first_row, end_row, _TILE):
        rows = first + tl.arange(0, _TILE).to(tl.int64)[:, None]
        addresses = matrix + rows * width + columns[None, :]
        total += tl.load(addresses, (rows < end_row) & mask[None, :], other=0)
    return tl.sum(total, 0)


@_unspecialized
def count(ids, hops, histogram, earlier, T, K, E, R, n, U, is_static):
    """Fills a piece's row of `histogram`.

    `earlier` [T, K] gets the number of routes to the same expert before each in its piece.
    """
    piece, steps = tl.program_id(0), tl.arange(0, _WIDE)
    first_token, num_slots, num_tokens = _slots_of(piece, T, U)
    bins = histogram + piece.to(tl.int64) * (E + n + 1)
    for first in range(0, E, _WIDE):
        tl.store(bins + first + steps, 0, first + steps < E)
    tl.debug_barrier()

    first_route, num_routes = first_token.to(tl.int64) * K, num_tokens * K
    ids += first_route
    bad = tl.full([_WIDE], _NO_BAD_ROUTE, tl.int64)
    for first in range(0, num_routes, _WIDE):
        routes = first + steps
        given = tl.load(ids + routes, routes < num_routes, other=-1)
        good = (given >= 0) & (given < E)
        tl.atomic_add(bins + tl.where(good, given, 0), 1, good, sem="relaxed")
        bad = tl.where((given < -1) | (given >= E), tl.minimum(bad, first_route + routes), bad)
        matches = tl.zeros([_WIDE, _TILE], tl.int32)
        for first_other in range(0, tl.minimum(first + _WIDE, num_routes), _TILE):
            others = first_other + tl.arange(0, _TILE)
            theirs = tl.load(ids + others, others < num_routes, other=-1)
            precedes = others[None, :] < routes[:, None]
            matches += (precedes & (theirs[None, :] == given[:, None])).to(tl.int32)
        tl.store(earlier + first_route + routes, tl.sum(matches, 1), routes < num_routes)
    tl.store(bins + E + n, tl.min(bad))

    tokens = tl.arange(0, _PIECE)
    for first in range(0, n, _TILE):
        hop = first + tl.arange(0, _TILE)
        visits = tl.zeros([_PIECE, _TILE], tl.int32)
        for k in range(K):
            taken = _routes_at(ids + tokens * K + k, tokens < num_tokens, hops, E, R)[2]
            visits |= (taken[:, None] == hop[None, :]).to(tl.int32)
        tl.store(bins + E + hop, tl.where(is_static != 0, num_slots, tl.sum(visits, 0)), hop < n)


@_unspecialized
def report(ids, histogram, before, message, T, K, E, n, C, U, W, max_recv_rows):
    """Fills `before` and `message`.

    The first W programs each sum a chunk's rows, the next finds the bad id, and each of the rest
    sums some columns.
    """
    program, steps = tl.program_id(0), tl.arange(0, _WIDE)
    P, width, message_width = tl.cdiv(U, _PIECE), E + n + 1, E + 3 + W
    if program < W:
        end = tl.minimum(program + 1, C) * P
        for first in range(0, n, _WIDE):
            hop = first + steps.to(tl.int64)
            sizes = _sum_of_rows(histogram, width, program * P, end, E + hop, hop < n)
            tl.store(message + hop * message_width + E + 3 + program, sizes, hop < n)
    elif program == W:
        bad = tl.full([_WIDE], _NO_BAD_ROUTE, tl.int64)
        for first in range(0, C * P, _WIDE):
            piece = first + steps.to(tl.int64)
            firsts = tl.load(histogram + piece * width + E + n, piece < C * P, other=_NO_BAD_ROUTE)
            bad = tl.minimum(bad, firsts)
        route = tl.min(bad)
        bad_token = tl.where(route < _NO_BAD_ROUTE, route // K, -1)
        bad_id = tl.load(ids + tl.where(route < _NO_BAD_ROUTE, route, 0), T > 0, other=-1)
        for first in range(0, n, _WIDE):
            relay = first + steps.to(tl.int64)
            tl.store(message + relay * message_width + E, bad_token, relay < n)
            tl.store(message + relay * message_width + E + 1, bad_id, relay < n)
            tl.store(message + relay * message_width + E + 2, max_recv_rows, relay < n)
    else:
        columns = (program - W - 1) * _WIDE + steps[None, :]
        total = tl.zeros([_WIDE], tl.int64)
        for first in range(0, C * P + 1, _TILE):
            pieces = first + tl.arange(0, _TILE).to(tl.int64)[:, None]
            cells = pieces * width + columns
            counts = tl.load(histogram + cells, (pieces < C * P) & (columns < E + n), other=0)
            sums = total[None, :] + tl.cumsum(counts, 0) - counts
            tl.store(before + cells, sums, (pieces <= C * P) & (columns < E + n))
            total += tl.sum(counts, 0)
        for first in range(0, n, _TILE):
            relays = first + tl.arange(0, _TILE).to(tl.int64)[:, None]
            copies = message + relays * message_width + columns
            tl.store(copies, total[None, :], (relays < n) & (columns < E))


@_unspecialized
def lay_out(
    reports,
    message,
    relays,
    layout,
    counts,
    offsets,
    state,
    summary,
    loads,
    pending,
    pending_fields,
    E,
    R,
    n,
    W,
    width,
    rank,
    alignment,
    is_static,
    records,
    num_slots,
    state_words,
    failed_word,
):
    """One program. It fills `layout` and this rank's results, and does what Pending.record does.

    `width` is the stride of `reports`. If `state` says that the call has failed, they may hold
    anything, and nothing is recorded.
    """
    steps, num_local, had_failed = tl.arange(0, _WIDE), E // R, tl.load(state + failed_word)
    records *= 1 - had_failed
    opens, was_pending = layout + E + 1, tl.load(pending).to(tl.int32)
    end = tl.zeros([_WIDE], tl.int64)  # the same in every element
    for first in range(0, E + 1, _WIDE):
        expert = first + steps
        lower = _sum_of_rows(reports, width, 0, rank, expert, expert < E)
        total = lower + _sum_of_rows(reports, width, rank, R, expert, expert < E)
        padded = (total + alignment - 1) // alignment * alignment
        start = end + tl.cumsum(padded, 0) - padded
        tl.store(layout + expert, total, expert <= E)
        tl.store(opens + expert, start, expert <= E)
        tl.store(opens + E + 1 + expert, start + lower, expert <= E)
        end += tl.sum(padded)
    tl.debug_barrier()

    wrong = tl.zeros([_WIDE], tl.int32)
    for first in range(0, R, _WIDE):
        source = first + steps.to(tl.int64)
        real, rest = source < R, reports + source * width + E
        bad_token, limit = tl.load(rest, real, other=-1), tl.load(rest + 2, real, other=-1)
        num_rows = tl.load(opens + (source + 1) * num_local, real, other=0)
        num_rows -= tl.load(opens + source * num_local, real, other=0)
        overflows = num_rows > tl.where(limit == -1, _MAX_ROWS, limit)
        wrong |= ((bad_token != -1) | overflows).to(tl.int32)
        fields = pending_fields + source * 7
        writes = source < R * records * (1 - was_pending)
        tl.store(fields, 0, writes)
        tl.store(fields + 1, bad_token, writes)
        tl.store(fields + 2, tl.load(rest + 1, real, other=0), writes)
        tl.store(fields + 3, E, writes)
        tl.store(fields + 4, num_slots, writes)
        tl.store(fields + 5, num_rows, writes)
        tl.store(fields + 6, limit, writes)
    is_wrong = tl.max(wrong)
    is_pending, has_failed = was_pending | (is_wrong * records), had_failed | (is_wrong * is_static)
    tl.store(pending, is_pending != 0)
    tl.store(state + failed_word, has_failed)

    own = rank * num_local
    base = tl.load(opens + own)
    for first in range(0, num_local, _WIDE):
        local = first + steps
        held, kept = local < num_local, 1 - has_failed
        received = tl.load(layout + own + local, held, other=0) * kept
        begins = (tl.load(opens + own + local, held, other=0) - base) * kept
        ends = ((tl.load(opens + own + local + 1, held, other=0) - base) * kept).to(tl.int32)
        tl.store(counts + local, received, held)
        tl.store(offsets + local, ends, held)
        tl.store(state + state_words + 2 * local, (begins + received).to(tl.int32), held)
        tl.store(state + state_words + 2 * local + 1, ends, held)
        tl.store(summary + 2 + local, received, local < num_local * (1 - is_static))
        tl.atomic_add(loads + local, received * (1 - is_wrong), held, sem="relaxed")

    if is_static == 0:
        tl.store(summary, is_pending)
        tl.store(summary + 1, tl.load(opens + own + num_local) - base)
        for first in range(0, n * W, _WIDE):
            size, sizes = first + steps, summary + 2 + num_local
            hop, column, inside = (size // W).to(tl.int64), E + 3 + size % W, size < n * W
            relayed = reports + tl.load(relays + hop, inside, other=0) * width
            tl.store(sizes + size, tl.load(message + hop * (E + 3 + W) + column, inside), inside)
            tl.store(sizes + n * W + size, tl.load(relayed + column, inside), inside)


@triton.jit
def _first_rows(before, piece, hop, E, n, U):
    """A piece's first row for a hop: in its chunk, and among all chunks."""
    P, width, sent = tl.cdiv(U, _PIECE), (E + n + 1).to(tl.int64), before + E
    chunk = sent + piece // P * P * width
    chunk_start, lower = tl.zeros([_TILE], tl.int64), tl.zeros([_TILE], tl.int64)
    for first in range(0, n, _TILE):
        other = first + tl.arange(0, _TILE)
        chunk_start += tl.load(chunk + other, other < n, other=0)
        lower += tl.load(chunk + P * width + other, other < hop, other=0)
        lower -= tl.load(chunk + other, other <= hop, other=0)
    slot = tl.sum(lower) + tl.load(sent + piece * width + hop)
    return slot, tl.sum(chunk_start) + slot


@_unspecialized
def list_sends(
    ids,
    weights,
    hops,
    places,
    before,
    earlier,
    layout,
    state,
    tokens,
    routes,
    slots,
    terms,
    T,
    K,
    E,
    R,
    n,
    U,
    is_static,
    own_hop,
    failed_word,
):
    """Lists what one piece sends on one hop. Hop 0 also fills in for the routes that take none."""
    piece, hop = tl.program_id(0) // n, tl.program_id(0) % n
    first_token, num_slots, num_tokens = _slots_of(piece, T, U)
    steps, kept = tl.arange(0, _PIECE), 1 - tl.load(state + failed_word)
    first_routes = (first_token + steps).to(tl.int64)[:, None] * K
    is_token = (steps < num_tokens)[:, None]

    # Sorted by hop, a token's routes are those that take none, those of lower hops, and ours.
    routed, higher = tl.zeros([_PIECE], tl.int32), tl.zeros([_PIECE], tl.int32)
    ours = tl.zeros([_PIECE], tl.int32)
    for first in range(0, K, _ROUTES):
        k = first + tl.arange(0, _ROUTES)[None, :]
        taken = _routes_at(ids + first_routes + k, is_token & (k < K), hops, E, R)[2]
        routed += tl.sum((taken >= 0).to(tl.int32), 1)
        higher += tl.sum((taken > hop).to(tl.int32), 1)
        ours += tl.sum((taken == hop).to(tl.int32), 1)
    end_term = (K - higher)[:, None]
    first_term = end_term - (ours * kept)[:, None]
    unrouted = tl.where(hop == 0, K - routed * kept, 0)[:, None]

    sent = (ours > 0) | (steps < num_slots * is_static)
    number = tl.cumsum(sent.to(tl.int32), 0) - 1
    first_slot, first_row = _first_rows(before, piece, hop, E, n, U)
    tl.store(tokens + first_row + number, tl.where(ours > 0, first_token + steps, -1), sent)

    slot, listed = (first_slot + number)[:, None], routes + (first_row + number)[:, None] * 3 * K
    term = tl.where(hop == own_hop, _FIRST_OWN_TERM - slot, slot).to(tl.int32)
    opens, own_before = layout + E + 1, before + piece.to(tl.int64) * (E + n + 1)
    for first in range(0, K, _ROUTES):
        k = first + tl.arange(0, _ROUTES)[None, :]
        route, real = first_routes + k, is_token & (k < K)
        expert, owner, taken = _routes_at(ids + route, real, hops, E, R)
        taken = (taken + 1) * kept - 1
        here, travels = taken == hop, sent[:, None] & (k < K)
        row = tl.load(opens + E + 1 + expert, here, other=0)
        row -= tl.load(opens + owner * (E // R), here, other=0)
        row += tl.load(own_before + expert, here, other=0) + tl.load(earlier + route, here, other=0)
        bits = tl.load(weights + route, real, other=0.0).to(tl.int32, bitcast=True)
        tl.store(listed + k, tl.load(places + owner, here, other=-1).to(tl.int32), travels)
        tl.store(listed + K + k, row.to(tl.int32), travels)
        tl.store(listed + 2 * K + k, bits, travels)
        tl.store(slots + route, tl.where(here, slot, -1), real & (tl.maximum(taken, 0) == hop))
        is_ours = (k >= first_term) & (k < end_term)
        listed_term = tl.where(is_ours & (k == first_term), term, -1)
        tl.store(terms + route, listed_term, real & (is_ours | (k < unrouted)))
