"""What the kernels share on the device: activations, and cutting an accumulator into chunks."""

# mypy: ignore-errors
import triton
import triton.language as tl


@triton.jit
def aligned(size):
    """A multiple of 8, in a form from which the compiler can tell that it is one."""
    return size // 8 * 8


@triton.jit
def chunks(tile, CHUNK: tl.constexpr):
    """A tuple of the tile's columns, CHUNK at a time. No value leaves its register."""
    parts = (tile,)
    for _ in tl.static_range(4):
        if parts[0].shape[1] > CHUNK:
            halves = ()
            for index in tl.static_range(len(parts)):
                halves += _halves(parts[index])
            parts = halves
    return parts


@triton.jit
def _halves(tile):
    left, right = tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()
    return left, right


@triton.jit
def activate(gate, up, ACTIVATION: tl.constexpr):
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
