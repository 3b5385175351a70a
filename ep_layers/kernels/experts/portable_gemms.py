"""The GEMMs of csrc/experts/gemm.h in Triton, with plain masked loads in place of TMA.

Blocks draw tile numbers from a counter until none is left. One block sums each result, in a fixed
order, so the bits do not depend on which block that is.

The loops over tiles use masks and no `if`: Triton 3.6 compiles a branch there wrongly for sm_90.
"""

# mypy: ignore-errors
import triton
import triton.language as tl

_WINDOW = tl.constexpr(128)  # experts that are searched at a time
_THIN_DEPTH = tl.constexpr(16)  # the least that an MMA takes
_BAND = tl.constexpr(8)  # row tiles that sweep the columns together, sharing them in L2


@triton.jit
def _aligned(size):
    """A multiple of 8, in a form from which the compiler can tell that it is one."""
    return size // 8 * 8


@triton.jit
def _draw(counter, num_tiles):
    """The next tile's number. Each block draws one too many, and the last resets the counter."""
    number = tl.atomic_add(counter, 1, sem="relaxed")
    tl.store(counter, 0, number == num_tiles + tl.num_programs(0) - 1)
    return number


@triton.jit
def _segment(offsets, expert, num_experts):
    """An expert's first row and its number of rows."""
    start = tl.load(offsets + expert - 1, (expert > 0) & (expert < num_experts), 0)
    return start, tl.load(offsets + expert, expert < num_experts, 0) - start


@triton.jit
def _count_row_tiles(offsets, num_experts, most, ROWS: tl.constexpr):
    """How many experts' row tiles add up to `most` or fewer, and what they add up to."""
    count, below, total = 0, 0, 0
    for first in range(0, num_experts, _WINDOW):
        experts = first + tl.arange(0, _WINDOW)
        tiles = tl.cdiv(_segment(offsets, experts, num_experts)[1], ROWS)
        fits = total + tl.cumsum(tiles, 0) <= most
        count += tl.sum(fits.to(tl.int32))
        below += tl.sum(tl.where(fits, tiles, 0))
        total += tl.sum(tiles)
    return count, below


@triton.jit
def _place(number, row_tiles, column_tiles):
    """The row tile and column tile with this number within an expert."""
    top = number // (_BAND * column_tiles) * _BAND
    height, in_band = tl.minimum(row_tiles - top, _BAND), number - top * column_tiles
    return top + in_band % height, in_band // height


@triton.jit
def _row_starts(values, row_index, rows, inside, columns):
    """Where the rows begin, as a column, and which of them exist."""
    if row_index is not None:
        rows = tl.load(row_index + rows, inside, -1)
        inside &= rows >= 0  # an asynchronous load gives zeros, not the -1
    return values + rows.to(tl.int64)[:, None] * columns, inside[:, None]


@triton.jit
def _activate(gate, up, ACTIVATION: tl.constexpr):
    """The activation, and its slopes by gate and by up. Unused results cost nothing."""
    if ACTIVATION == "squared_relu":
        positive = tl.where(up < 0, 0.0, up)  # unlike maximum, this keeps NaN
        value = positive * positive
        by_gate = positive
        by_up = 2 * positive
    else:
        # Each of these is gate * sigmoid(inner) * factor.
        factor = up
        if ACTIVATION == "swiglu":
            inner = gate
            inner_slope = 1.0
        elif ACTIVATION == "geglu":
            inner = gate * (1.5957691216057308 + 0.07135481627260025 * gate * gate)
            inner_slope = 1.5957691216057308 + 0.21406444881780073 * gate * gate
        else:
            gate_clamped = gate > 7.0
            gate = tl.where(gate_clamped, 7.0, gate)
            factor = tl.where(up > 7.0, 7.0, tl.where(up < -7.0, -7.0, up)) + 1
            inner = 1.702 * gate
            inner_slope = 1.702
        # Two instructions, where a division takes six.
        root = tl.rsqrt(1 + tl.exp2(-1.4426950408889634 * inner))
        sigmoid = root * root
        by_up = gate * sigmoid
        value = by_up * factor
        by_gate = (sigmoid + by_up * (1 - sigmoid) * inner_slope) * factor
        if ACTIVATION == "clamped_swiglu":
            by_gate = tl.where(gate_clamped, 0.0, by_gate)
            by_up = tl.where(tl.abs(up) > 7.0, 0.0, by_up)
    return value, by_gate, by_up


@triton.jit
def _matrix(first, table, expert, size):
    """Where an expert's matrix of `size` elements begins."""
    if table is not None:
        distance = tl.load(table + expert) * (128 // first.dtype.element_ty.primitive_bitwidth)
    else:
        distance = expert.to(tl.int64) * size
    return first + distance


@triton.jit
def _multiply(
    gate,
    up,
    lefts,
    has_left,
    matrix,
    columns,
    depth,
    width,
    GEMM: tl.constexpr,
    SUMS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """The sums, with the product of the rows at `lefts` and some columns of a matrix added."""
    steps = tl.arange(0, DEPTH)
    lefts += steps[None, :]
    if GEMM == "UP" or GEMM == "DOWN":
        rights, stride = matrix + columns.to(tl.int64) * depth + steps[:, None], DEPTH
    else:
        rights, stride = matrix + steps[:, None] * width + columns, DEPTH * width
    for done in range(0, depth, DEPTH):
        left = tl.load(lefts, has_left & (done + steps[None, :] < depth), 0.0)
        has_right = (done + steps[:, None] < depth) & (columns < width)
        if SUMS == 2:
            gate = tl.dot(left, tl.load(rights, has_right, 0.0), gate)
        ups = rights + (SUMS - 1) * width.to(tl.int64) * depth
        up = tl.dot(left, tl.load(ups, has_right, 0.0), up)
        lefts += DEPTH
        rights += stride
    return gate, up


@triton.jit(
    do_not_specialize=["num_experts", "num_rows", "a_columns", "width", "rank"],
    do_not_specialize_on_alignment=["offsets"],
)
def rows_kernel(
    a,
    row_index,
    b,
    out,
    offsets,
    counter,
    num_experts,
    num_rows,
    a_columns,
    width,
    pre,
    grad_pre,
    bias,
    weights,
    shares,
    table,
    thin_a,
    thin_b,
    rank,
    GEMM: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """The four GEMMs that give a result for each row."""
    PARTS: tl.constexpr = 1 if ACTIVATION == "squared_relu" else 2  # of a row of `pre`
    SUMS: tl.constexpr = PARTS if GEMM == "UP" else 1  # accumulators: ups, and with two, gates
    UNITS: tl.constexpr = COLUMNS // SUMS
    depth, width = _aligned(a_columns), _aligned(width)
    column_tiles = tl.cdiv(width, UNITS)
    num_tiles = _count_row_tiles(offsets, num_experts, num_rows, ROWS)[1] * column_tiles
    number = _draw(counter, num_tiles)
    while number < num_tiles:
        expert, earlier = _count_row_tiles(offsets, num_experts, number // column_tiles, ROWS)
        start, length = _segment(offsets, expert, num_experts)
        own = number - earlier * column_tiles
        row_tile, column_tile = _place(own, tl.cdiv(length, ROWS), column_tiles)
        rows = start + row_tile * ROWS + tl.arange(0, ROWS)
        has_row = rows < start + length
        columns = (column_tile * UNITS + tl.arange(0, UNITS))[None, :]

        first = expert.to(tl.int64) * SUMS * width  # of this expert's units, among all experts'
        gate, up = tl.zeros([ROWS, UNITS], tl.float32), tl.zeros([ROWS, UNITS], tl.float32)
        lefts, has_left = _row_starts(a, row_index, rows, has_row, depth)
        matrix = _matrix(b, table, expert, SUMS * width.to(tl.int64) * depth)
        gate, up = _multiply(
            gate, up, lefts, has_left, matrix, columns, depth, width, GEMM, SUMS, DEPTH
        )
        if thin_a is not None:
            thin = _aligned(rank)
            lefts, has_left = _row_starts(thin_a, None, rows, has_row, thin)
            gate, up = _multiply(
                gate,
                up,
                lefts,
                has_left,
                thin_b + first * thin,
                columns,
                thin,
                width,
                GEMM,
                SUMS,
                _THIN_DEPTH,
            )

        inside = has_row[:, None] & (columns < width)
        places = rows.to(tl.int64)[:, None] * width + columns
        gate_places = rows.to(tl.int64)[:, None] * (PARTS * width) + columns
        up_places = gate_places + (PARTS - 1) * width
        if weights is not None:
            weight = tl.load(weights + rows, has_row, 0.0)[:, None]
        if bias is not None:
            biases = bias + first + columns
            gate += tl.load(biases, columns < width, 0.0).to(tl.float32)
            term = tl.load(biases + (SUMS - 1) * width, columns < width, 0.0).to(tl.float32)
            up += term if GEMM == "UP" else term * weight
        if GEMM == "UP":
            if pre is not None:
                if PARTS == 2:
                    tl.store(pre + gate_places, gate, inside)
                tl.store(pre + up_places, up, inside)
            tl.store(out + places, _activate(gate, up, ACTIVATION)[0] * weight, inside)
        elif GEMM == "DOWN_BACKWARD":
            value, by_gate, by_up = _activate(
                tl.load(pre + gate_places, inside, 0.0).to(tl.float32),
                tl.load(pre + up_places, inside, 0.0).to(tl.float32),
                ACTIVATION,
            )
            share = tl.sum(tl.where(inside, up * value, 0.0), 1)
            tl.store(shares + column_tile.to(tl.int64) * num_rows + rows, share, has_row)
            if out is not None:
                tl.store(out + places, value * weight, inside)
            if PARTS == 2:
                tl.store(grad_pre + gate_places, up * weight * by_gate, inside)
            tl.store(grad_pre + up_places, up * weight * by_up, inside)
        else:
            tl.store(out + places, up, inside)
        number = _draw(counter, num_tiles)


@triton.jit(
    do_not_specialize=["num_experts", "a_columns", "width", "first_segment", "longest"],
    do_not_specialize_on_alignment=["offsets"],
)
def weight_grad_kernel(
    a,
    row_index,
    b,
    out,
    offsets,
    counter,
    num_experts,
    a_columns,
    width,
    table,
    first_segment,
    longest,
    GEMM: tl.constexpr,
    ACCUMULATES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """The two GEMMs that sum over a segment's rows."""
    height, width = _aligned(a_columns), _aligned(width)
    row_tiles, column_tiles = tl.cdiv(height, ROWS), tl.cdiv(width, COLUMNS)
    per_expert = row_tiles * column_tiles
    has_rows = tl.load(offsets + first_segment + num_experts - 1) > 0
    shortest = ((first_segment > 0) & has_rows).to(tl.int32) | (1 if ACCUMULATES else 0)
    number = _draw(counter, num_experts * per_expert)
    while number < num_experts * per_expert:
        expert = number // per_expert
        start, length = _segment(offsets, first_segment + expert, first_segment + num_experts)
        writes = (length <= longest) & (length >= shortest)
        length = tl.where(writes, length, 0)
        row_tile, column_tile = _place(number % per_expert, row_tiles, column_tiles)
        down = row_tile * ROWS + tl.arange(0, ROWS)
        across = (column_tile * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for done in range(0, length, DEPTH):
            rows = start + done + tl.arange(0, DEPTH)
            lefts, has_left = _row_starts(a, row_index, rows, rows < start + length, height)
            rights, has_right = _row_starts(b, None, rows, rows < start + length, width)
            left = tl.load(lefts + down[None, :], has_left & (down[None, :] < height), 0.0)
            right = tl.load(rights + across, has_right & (across < width), 0.0)
            total = tl.dot(left.T, right, total)
        matrix = _matrix(out, table, expert, height.to(tl.int64) * width)
        if GEMM == "WEIGHT_GRAD":
            places = matrix + down[:, None].to(tl.int64) * width + across
        else:
            places = matrix + across.to(tl.int64) * height + down[:, None]
        inside = (down[:, None] < _aligned(tl.where(writes, height, 0))) & (across < width)
        if ACCUMULATES:
            total += tl.load(places, inside, 0.0).to(tl.float32)
        tl.store(places, total, inside)
        number = _draw(counter, num_experts * per_expert)
