"""The experts in float64: exactly, and with the roundings of Transformer Engine's blockwise recipe.

That recipe casts both operands of all three GEMMs of a projection to e4m3, each time from the
16-bit tensor. A block is 128 values along the sum, or 128×128 of a weight. Its multiplier is 448
over its largest magnitude, rounded down to a power of two. Results are bfloat16.
"""

import torch
import torch.nn.functional as F


def rounded(matrix, height, width):
    rows, columns = matrix.shape
    blocks = F.pad(matrix, (0, -columns % width, 0, -rows % height))
    blocks = blocks.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    largest = blocks.abs().amax((1, 3), keepdim=True)
    multiplier = torch.where(largest > 0, (448 / largest).log2().floor().exp2(), 1)
    blocks = (blocks * multiplier).to(torch.float8_e4m3fn).double() / multiplier
    return blocks.flatten(2).flatten(0, 1)[:rows, :columns]


def stored(tensor):
    return tensor.bfloat16().double()


class Blockwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        x, weight = stored(x), rounded(weight, 128, 128)
        ctx.save_for_backward(x, weight)
        return stored(rounded(x, 1, 128) @ weight.T)

    @staticmethod
    def backward(ctx, grad):
        (x, weight), grad = ctx.saved_tensors, stored(grad)
        grad_weight = rounded(grad, 128, 1).T @ rounded(x, 128, 1)
        return stored(rounded(grad, 1, 128) @ weight), stored(grad_weight)


def activate(name, pre):
    if name == "squared_relu":
        return pre.clamp(min=0) ** 2
    gate, unit = pre.chunk(2, dim=1)
    if name == "clamped_swiglu":
        gate = gate.clamp(max=7)
        return gate * (1.702 * gate).sigmoid() * (unit.clamp(-7, 7) + 1)
    return unit * (F.silu(gate) if name == "swiglu" else F.gelu(gate, approximate="tanh"))


def experts(linear, x, ids, weights, up, down, activation):
    """x [T, H] with routes [T, K]. As in Megatron, the route weights come before `down`."""
    y = torch.zeros_like(x)
    for expert in ids[ids >= 0].unique():
        tokens, ks = (ids == expert).nonzero(as_tuple=True)
        hidden = activate(activation, linear(x[tokens], up[expert])) * weights[tokens, ks, None]
        y = y.index_add(0, tokens, linear(hidden, down[expert]))
    return y
