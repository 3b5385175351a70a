"""The GEMMs on blockwise FP8 operands: what each allocates, and what it is launched with.

Values are e4m3, and stand for their product with a float32 scale. H and I are multiples of 128.
The rules of segments.py hold too.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ep_layers import _torch_internals as internals
from ep_layers import kernels
from ep_layers.kernels import launch_args
from ep_layers.kernels.experts import hopper
from ep_layers.kernels.experts.problem import Fp8Operands, Gemm, Problem, Schedule
from ep_layers.kernels.experts.stack import Stack, located, write_packed
from ep_layers.kernels.join import Join

BLOCK = 128
SAMPLE_WORDS = 2 * 1024  # twice kSampleWords in csrc/experts/cast.h
_BUNDLE_ROWS = 16  # kBundleRows in csrc/experts/gemm.h


class Fp8Rows(NamedTuple):
    values: Tensor  # [N, C]
    scales: Tensor  # [N, C / 128]

    @property
    def columns(self) -> int:
        return self.values.shape[1]


class Fp8Matrices(NamedTuple):
    values: Tensor | Stack  # [E, R, C]
    scales: Tensor  # [E, R / 128, C / 128]


class Fp8Factor(NamedTuple):
    """N rows as a weight gradient reads them. `Factor` in csrc/experts/gemm.h has the layout."""

    values: Tensor
    scales: Tensor
    columns: int
    num_parts: int  # 2 for gates and ups


def cast_matrices(
    matrices: Tensor | Stack, transposed_too: bool
) -> tuple[Fp8Matrices, Fp8Matrices | None]:
    """bfloat16 [E, R, C] -> the same in FP8, and its transpose [E, C, R]."""
    count, rows, columns = matrices.shape
    plain = _new_matrices(matrices, count, rows, columns)
    transposed = _new_matrices(matrices, count, columns, rows) if transposed_too else None
    _cast(matrices, plain, transposed)
    return Fp8Matrices(*plain), None if transposed is None else Fp8Matrices(*transposed)


def cast_transposed(matrices: Tensor | Stack) -> Fp8Matrices:
    """The second result of `cast_matrices` alone."""
    count, rows, columns = matrices.shape
    transposed = _new_matrices(matrices, count, columns, rows)
    _cast(matrices, None, transposed)
    return Fp8Matrices(*transposed)


def cast_tokens(tokens: Tensor) -> Fp8Rows:
    """bfloat16 [T, H] -> the rows that a dispatch makes of them, with powers of two as scales."""
    count, columns = tokens.shape
    values, scales = _new_blocks(tokens, (count, columns), (count, columns // BLOCK))
    if count:
        args = launch_args.token_cast_args(
            source=tokens.data_ptr(),
            values=values.data_ptr(),
            scales=scales.data_ptr(),
            num_blocks=count * columns // BLOCK,
        )
        device = tokens.get_device()
        kernels.extension().cast_tokens(args, device, internals.raw_stream(device))
    return Fp8Rows(values, scales)


def sample_weights(up: Tensor, down: Tensor, sample: Tensor, has_changed: Tensor | None) -> None:
    """Write `sample`, of SAMPLE_WORDS int32. With the flag, set that if the sample differs."""
    args = launch_args.sample_args(
        up=up.data_ptr(),
        up_words=up.nbytes // 4,
        down=down.data_ptr(),
        down_words=down.nbytes // 4,
        sample=sample.data_ptr(),
        has_changed=hopper.address(has_changed),
    )
    device = up.get_device()
    kernels.extension().sample_weights(args, device, internals.raw_stream(device))


class Fp8Segments:
    """With `row_index` [N], the rows of H values are tokens [T, H], which the GEMMs gather."""

    def __init__(
        self, schedule: Schedule, activation: str, row_index: Tensor | None = None
    ) -> None:
        self._schedule, self.offsets, self.num_rows = schedule, schedule.offsets, schedule.num_rows
        self._activation, self._row_index = activation, row_index
        self._num_parts = 1 if activation == "squared_relu" else 2

    def up(
        self,
        rows: Fp8Rows,
        matrices: Fp8Matrices,
        weights: Tensor,
        keep_pre: bool,
        join: Join | None = None,
    ) -> tuple[Fp8Rows, Tensor | None]:
        """rows [N, H], matrices [E, P, H] -> weighted hidden rows [N, I], and pre [N, P]."""
        (b, table), units = located(matrices.values), matrices.values.shape[1]
        hidden = self._new_rows(units // self._num_parts)
        pre = hopper.new_empty(b, (self.num_rows, units), torch.bfloat16) if keep_pre else None
        self._launch(
            Problem(
                *(Gemm.UP, rows.values, self._row_index, b, hidden.values, hidden.columns),
                activation=self._activation,
                pre=pre,
                weights=weights,
                table=table,
                join=join,
                fp8=Fp8Operands(rows.scales, matrices.scales, hidden.scales),
            )
        )
        return hidden, pre

    def down(self, rows: Fp8Rows, matrices: Fp8Matrices, join: Join | None = None) -> Tensor:
        """rows [N, I] × matrices [E, H, I]ᵀ -> [N, H]."""
        (b, table), width = located(matrices.values), matrices.values.shape[1]
        out = hopper.new_empty(b, (self.num_rows, width), torch.bfloat16)
        self._launch(
            Problem(
                *(Gemm.DOWN, rows.values, None, b, out, width),
                table=table,
                join=join,
                fp8=Fp8Operands(rows.scales, matrices.scales),
            )
        )
        return out

    def down_backward(
        self,
        grad: Fp8Rows,
        transposed: Fp8Matrices,
        pre: Tensor,
        weights: Tensor,
        for_down: bool,
        for_up: bool,
        join: Join | None = None,
    ) -> tuple[Fp8Rows, Tensor, Fp8Factor | None, Fp8Factor | None]:
        """grad [N, H], transposed [E, I, H] -> the gradients of pre and weights, and two factors.

        Those are the hidden rows and again the gradient of pre, for the weight gradients that are
        wanted.
        """
        (b, table), width = located(transposed.values), transposed.values.shape[1]
        grad_pre, count = self._new_rows(pre.shape[1]), -(-width // hopper.TILE_COLUMNS)
        shares = hopper.new_empty(b, (count, self.num_rows), torch.float32)
        hidden = self._new_factor(width, 1) if for_down else None
        again = self._new_factor(width, self._num_parts) if for_up else None
        first, second = (None if one is None else one[:2] for one in (hidden, again))
        self._launch(
            Problem(
                *(Gemm.DOWN_BACKWARD, grad.values, self._row_index, b, None, width),
                activation=self._activation,
                pre=pre,
                grad_pre=grad_pre.values,
                weights=weights,
                shares=shares,
                table=table,
                join=join,
                fp8=Fp8Operands(grad.scales, transposed.scales, grad_pre.scales, first, second),
            )
        )
        return grad_pre, shares.sum(0) if count > 1 else shares[0], hidden, again

    def up_backward(self, grad: Fp8Rows, transposed: Fp8Matrices) -> Tensor:
        """grad [N, P] × transposed [E, H, P]ᵀ -> [N, H]."""
        return self.down(grad, transposed)

    def weight_grad(
        self,
        left: Fp8Rows | Fp8Factor,
        right: Fp8Rows | Fp8Factor,
        out: Tensor | Stack,
        accumulates: bool,
        first_segment: int = 0,
    ) -> Tensor | Stack:
        """As `Segments.weight_grad`, from a factor and from rows with powers of two as scales."""
        gemm, rows, factor = Gemm.WEIGHT_GRAD, left, right
        if isinstance(left, Fp8Factor):
            gemm, rows, factor = Gemm.TRANSPOSED_WEIGHT_GRAD, right, left
        assert isinstance(rows, Fp8Rows) and isinstance(factor, Fp8Factor)
        part_width = factor.columns // factor.num_parts
        with write_packed(out) as (lowest, table):
            self._launch(
                Problem(
                    *(gemm, rows.values, self._row_index, factor.values, lowest),
                    width=factor.values.shape[1],
                    accumulates=accumulates,
                    segments=range(first_segment, first_segment + out.shape[0]),
                    table=table,
                    fp8=Fp8Operands(rows.scales, factor.scales, part_width=part_width),
                )
            )
        return out

    def _new_rows(self, columns: int) -> Fp8Rows:
        shapes = (self.num_rows, columns), (self.num_rows, columns // BLOCK)
        return Fp8Rows(*_new_blocks(self.offsets, *shapes))

    def _new_factor(self, width: int, num_parts: int) -> Fp8Factor:
        tiles = num_parts * -(-width // hopper.TILE_COLUMNS)
        bundles = self.num_rows // _BUNDLE_ROWS + self.offsets.shape[0]
        shapes = (bundles, tiles * hopper.TILE_COLUMNS, _BUNDLE_ROWS), (tiles, self.num_rows)
        return Fp8Factor(*_new_blocks(self.offsets, *shapes), num_parts * width, num_parts)

    def _launch(self, problem: Problem) -> None:
        if self.num_rows:  # no rows have no address
            hopper.launch(problem, self._schedule)


def _cast(
    matrices: Tensor | Stack,
    plain: tuple[Tensor, Tensor] | None,
    transposed: tuple[Tensor, Tensor] | None,
) -> None:
    (source, table), (count, rows, columns) = located(matrices), matrices.shape
    args = launch_args.CastArgs(
        source=source.data_ptr(),
        table=hopper.address(table),
        values=plain[0].data_ptr() if plain else 0,
        scales=plain[1].data_ptr() if plain else 0,
        transposed_values=transposed[0].data_ptr() if transposed else 0,
        transposed_scales=transposed[1].data_ptr() if transposed else 0,
        num_experts=count,
        rows=rows,
        columns=columns,
    )
    if count:
        device = source.get_device()
        kernels.extension().cast_matrices(args, device, internals.raw_stream(device))


def _new_matrices(
    like: Tensor | Stack, count: int, rows: int, columns: int
) -> tuple[Tensor, Tensor]:
    tensor = like.tensors[0] if isinstance(like, Stack) else like
    return _new_blocks(tensor, (count, rows, columns), (count, rows // BLOCK, columns // BLOCK))


def _new_blocks(
    like: Tensor, shape: tuple[int, ...], shape_of_scales: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    values = hopper.new_empty(like, shape, torch.float8_e4m3fn)
    return values, hopper.new_empty(like, shape_of_scales, torch.float32)
