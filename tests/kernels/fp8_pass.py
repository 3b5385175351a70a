"""The FP8 GEMMs on made-up operands, and their error against float64."""

import itertools

import torch

from ep_layers.kernels.experts.fp8 import (
    BLOCK,
    Fp8Matrices,
    Fp8Rows,
    Fp8Segments,
    cast_matrices,
)
from ep_layers.kernels.experts.problem import Schedule
from ep_layers.kernels.experts.stack import Stack
from ep_layers.transport.fp8 import FP8_DTYPE, quantize
from ep_layers.transport.header import POWER_OF_TWO
from tests.modules.experts.problems import exact_activation

DEVICE = "cuda"
SPARE = 40  # rows of NaN past the last segment
ROUNDED = 2**-8  # the most that a rounding to bfloat16 is off by
CAST = 2**-4  # and one to e4m3


def varied(*shape, rows_apart=1):
    """Values whose magnitude changes with each block of columns, and every `rows_apart` rows."""
    *leading, rows, columns = shape
    sizes = 2 ** (4 * torch.rand(*leading, rows // rows_apart, columns // BLOCK) - 2)
    sizes = sizes.to(DEVICE).repeat_interleave(rows_apart, -2).repeat_interleave(BLOCK, -1)
    return torch.randn(shape, device=DEVICE) * sizes


def cast_rows(rows, encoding=POWER_OF_TWO):
    values, scales = quantize(rows, encoding)
    return Fp8Rows(values.view(FP8_DTYPE).contiguous(), scales)


def widened(operand):
    values, scales = operand
    if isinstance(operand, Fp8Matrices):
        scales = scales.repeat_interleave(BLOCK, 1)
    return values.double() * scales.double().repeat_interleave(BLOCK, -1)


def scattered(matrices):
    """The same matrices, each in a tensor of its own, and not in the order of their addresses."""
    return Stack([matrix.clone() for matrix in matrices.unbind()[::-1]][::-1])


def assert_close(name, have, want, tolerance):
    """In every row, relative to its norm and a little of the others'."""
    have, want = have.flatten(0, -2), want.flatten(0, -2)
    norms = want.norm(dim=1)
    errors = (have - want).norm(dim=1) / (norms + norms.mean() / 8 + 1e-300)
    wrong = (~(errors <= tolerance)).nonzero().flatten().tolist()
    assert not wrong, f"{name}: {len(wrong)} rows are off by up to {errors.max()}: {wrong[:40]}"


def assert_cast(name, have, want):
    """No further from `want` than the dispatch's cast of it."""
    assert_close(name, have, want, CAST)
    errors = [(rows - want).norm() for rows in (have, widened(cast_rows(want)))]
    assert errors[0] <= 1.05 * errors[1], f"{name}: {errors}"


def as_tokens(rows, row_index):
    """Tokens from which `row_index` gathers the first rows. Token 0 is NaN, and none of them."""
    count, (values, scales) = len(row_index), rows
    tokens = torch.full((count + 1, rows.columns), 0x7F, dtype=torch.uint8, device=DEVICE)
    their_scales = scales.new_full((count + 1, scales.shape[1]), torch.nan)
    tokens[row_index], their_scales[row_index] = values.view(torch.uint8)[:count], scales[:count]
    return Fp8Rows(tokens.view(values.dtype), their_scales)


class Pass:
    """The forward and backward GEMMs on made-up operands."""

    def __init__(
        self, counts, hidden, width, activation="swiglu", encoding=POWER_OF_TWO, spare=SPARE
    ):
        self.activation, self.width, self.ends = activation, width, [*itertools.accumulate(counts)]
        self.segments = [slice(*pair) for pair in itertools.pairwise([0, *self.ends])]
        self.used, size = slice(self.ends[-1]), self.ends[-1] + spare
        units = width if activation == "squared_relu" else 2 * width
        self.rows, self.grad = (cast_rows(varied(size, hidden), encoding) for _ in range(2))
        self.weights = torch.rand(size, device=DEVICE)
        for tensor in self.rows.scales, self.grad.scales, self.weights:
            tensor[self.used.stop :] = torch.nan
        for rows in self.rows, self.grad:
            rows.values.view(torch.uint8)[self.used.stop :] = 0x7F
        (self.up, self.up_t), (self.down, self.down_t) = (
            cast_matrices((varied(len(counts), *shape, rows_apart=BLOCK) / 16).bfloat16(), True)
            for shape in ((units, hidden), (hidden, width))
        )

    def run(self, clusters=True, max_sms=None, place=lambda values: values, gathers=False):
        """Every result, by name. Memory that a kernel should have written holds NaNs."""
        sizes = [2**26] + [2**power for power in range(9, 21) for _ in range(4)]
        [torch.full([size], 0xFF, dtype=torch.uint8, device=DEVICE) for size in sizes]
        offsets = torch.tensor(self.ends, dtype=torch.int32, device=DEVICE)
        counter, per_expert = offsets.new_zeros(1), 1000 if clusters else 1
        schedule = Schedule(offsets, counter, len(self.weights), per_expert, max_sms)
        self.given, row_index = (self.rows, self.grad), None
        if gathers:
            row_index = 1 + torch.randperm(self.used.stop, dtype=torch.int32, device=DEVICE)
            self.given = [as_tokens(rows, row_index) for rows in self.given]
            spare = row_index.new_full([len(self.weights) - len(row_index)], 2**30)
            row_index = torch.cat([row_index, spare])
        self.gemms = gemms = Fp8Segments(schedule, self.activation, row_index)
        up, up_t, down, down_t = (
            Fp8Matrices(place(values), scales)
            for values, scales in (self.up, self.up_t, self.down, self.down_t)
        )
        hidden, pre = gemms.up(self.given[0], up, self.weights, keep_pre=True)
        out = gemms.down(hidden, down)
        grad_pre, grad_weights, *self.factors = gemms.down_backward(
            self.given[1], down_t, pre, self.weights, for_down=True, for_up=True
        )
        by_row = {
            "pre": pre,
            "hidden": widened(hidden),
            "out": out,
            "grad_pre": widened(grad_pre),
            "grad_weights": grad_weights,
            "grad_rows": gemms.up_backward(grad_pre, up_t),
        }
        return {name: result[self.used] for name, result in by_row.items()} | {
            name: gemms.weight_grad(
                left, right, out.new_empty(len(self.ends), left.columns, right.columns), False
            )
            for name, (left, right) in self.pairs().items()
        }

    def pairs(self):
        rows, grad = self.given
        return {"grad_down": (grad, self.factors[0]), "grad_up": (self.factors[1], rows)}

    def product(self, rows, matrices):
        """rows × matricesᵀ in each segment."""
        pairs = zip(self.segments, widened(matrices), strict=True)
        return torch.cat([rows[segment] @ matrix.T for segment, matrix in pairs])

    def rows_of(self, factor):
        """A factor's rows, read as csrc/experts/gemm.h describes them."""
        pieces = []
        for number, segment in enumerate(self.segments):
            first, length = segment.start // 16 + number, segment.stop - segment.start
            pieces.append(factor.values[first:][: -(-length // 16)].double().mT.flatten(0, 1))
            assert not pieces[-1][length:].any()
            pieces[-1] = pieces[-1][:length]
        rows = torch.cat(pieces) * factor.scales.T[self.used].repeat_interleave(256, 1)
        return rows.unflatten(1, (factor.num_parts, -1))[..., : self.width].flatten(1)

    def exact_weight_grads(self):
        operands = {
            "grad_down": (widened(self.grad), self.rows_of(self.factors[0])),
            "grad_up": (self.rows_of(self.factors[1]), widened(self.rows)),
        }
        return {
            name: torch.stack([left[segment].T @ right[segment] for segment in self.segments])
            for name, (left, right) in operands.items()
        }

    def check_forward(self, have):
        """Returns the hidden rows, and the leaves that they come from."""
        assert_close("pre", have["pre"], self.product(widened(self.rows), self.up), ROUNDED)
        leaves = [leaf.double().requires_grad_() for leaf in (have["pre"], self.weights[self.used])]
        pre, weights = leaves
        hidden = exact_activation(self.activation, pre[:, : self.width], pre[:, -self.width :])
        hidden = hidden * weights[:, None]
        assert_cast("hidden", have["hidden"], hidden.detach())
        assert_close("out", have["out"], self.product(have["hidden"], self.down), ROUNDED)
        return hidden, leaves

    def check(self, have):
        hidden, leaves = self.check_forward(have)
        grad_hidden = self.product(widened(self.grad), self.down_t)
        grad_pre, grad_weights = torch.autograd.grad(hidden, leaves, grad_hidden)
        assert_cast("grad_pre", have["grad_pre"], grad_pre)
        assert_close("grad_weights", have["grad_weights"][None], grad_weights[None], 2 * ROUNDED)
        assert_cast("the hidden factor", self.rows_of(self.factors[0]), hidden.detach())
        assert_cast("grad_pre's factor", self.rows_of(self.factors[1]), grad_pre)
        grad_rows = self.product(have["grad_pre"], self.up_t)
        assert_close("grad_rows", have["grad_rows"], grad_rows, ROUNDED)
        for name, want in self.exact_weight_grads().items():
            assert_close(name, have[name], want, ROUNDED)


def differing(first, second):
    return [name for name in first if not torch.equal(first[name], second[name])]
