"""The six GEMMs on one set of segments: what each allocates, and what it is launched with.

Tensors are row-major and start at multiples of 16 bytes. Results are unspecified past the last
segment, and nothing is read there.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ep_layers.kernels.experts.problem import MAX_ROWS, Gemm, Kernels, Problem, Schedule, Thin
from ep_layers.kernels.experts.stack import Stack, located, write_packed
from ep_layers.kernels.join import Join


class Rows(NamedTuple):
    """N rows: `values` itself, or `values[row_index]`, which the GEMM gathers as it goes."""

    values: Tensor
    row_index: Tensor | None = None

    def between(self, start: int, end: int) -> Tensor:
        index = self.row_index
        return self.values[start:end] if index is None else self.values[index[start:end]]


class Segments:
    def __init__(self, kernels: Kernels, schedule: Schedule, activation: str) -> None:
        self._schedule, self.offsets, self.num_rows = schedule, schedule.offsets, schedule.num_rows
        self._kernels, self._activation = kernels, activation

    def up(
        self,
        rows: Rows,
        matrices: Tensor | Stack,
        bias: Tensor | None,
        weights: Tensor,
        keep_pre: bool,
        thin: Thin | None = None,
        join: Join | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """rows [N, H], matrices [E, P, H] -> weighted hidden rows [N, I], and pre [N, P]."""
        (b, table), units = located(matrices), matrices.shape[1]
        width = units if self._activation == "squared_relu" else units // 2
        hidden = b.new_empty(self.num_rows, width)
        pre = b.new_empty(self.num_rows, units) if keep_pre else None
        self._launch(
            Problem(
                *(Gemm.UP, *rows, b, hidden, width, self._activation, pre),
                bias=bias,
                weights=weights,
                table=table,
                thin=thin,
                join=join,
            )
        )
        return hidden, pre

    def down(
        self,
        rows: Rows,
        matrices: Tensor | Stack,
        bias: Tensor | None,
        weights: Tensor,
        thin: Thin | None = None,
        join: Join | None = None,
    ) -> Tensor:
        """rows [N, I] × matrices [E, H, I]ᵀ + weights * bias -> [N, H]."""
        (b, table), width = located(matrices), matrices.shape[1]
        out = b.new_empty(self.num_rows, width)
        self._launch(
            Problem(
                *(Gemm.DOWN, *rows, b, out, width),
                bias=bias,
                weights=weights,
                table=table,
                thin=thin,
                join=join,
            )
        )
        return out

    def down_backward(
        self,
        grad: Rows,
        matrices: Tensor | Stack,
        pre: Tensor,
        weights: Tensor,
        needs_hidden: bool,
        thin: Thin | None = None,
        join: Join | None = None,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """grad [N, H], matrices [E, H, I] -> the gradients of pre and weights, and hidden rows."""
        (b, table), width, grad_pre = located(matrices), matrices.shape[2], torch.empty_like(pre)
        hidden = pre.new_empty(self.num_rows, width) if needs_hidden else None
        count = -(-width // self._kernels.tile_columns(self._schedule))
        shares = weights.new_empty(count, self.num_rows)
        self._launch(
            Problem(
                *(Gemm.DOWN_BACKWARD, *grad, b, hidden, width, self._activation, pre, grad_pre),
                weights=weights,
                shares=shares,
                table=table,
                thin=thin,
                join=join,
            )
        )
        return grad_pre, shares.sum(0) if count > 1 else shares[0], hidden

    def up_backward(self, grad: Rows, matrices: Tensor | Stack, thin: Thin | None = None) -> Tensor:
        """grad [N, P] × matrices [E, P, H] -> [N, H]."""
        (b, table), width = located(matrices), matrices.shape[2]
        out = b.new_empty(self.num_rows, width)
        self._launch(Problem(Gemm.UP_BACKWARD, *grad, b, out, width, table=table, thin=thin))
        return out

    def new_weight_grad(self, left: Rows, right: Rows, count: int) -> Tensor:
        new = left.values.new_empty if self.num_rows else left.values.new_zeros
        return new(count, left.values.shape[1], right.values.shape[1])

    def weight_grad(
        self,
        left: Rows,
        right: Rows,
        out: Tensor | Stack,
        accumulates: bool,
        first_segment: int = 0,
        longest: int = MAX_ROWS,
    ) -> Tensor | Stack:
        """left [N, out], right [N, in] -> `out` [n, out, in], which may be float32.

        Only one of the two may be gathered. The n segments begin with `first_segment`. Those with
        more than `longest` rows are not written. Unless the first is 0, neither are empty ones,
        as long as some segment has rows.
        """
        gemm, a, b = Gemm.WEIGHT_GRAD, left, right.values
        if right.row_index is not None:
            gemm, a, b = Gemm.TRANSPOSED_WEIGHT_GRAD, right, left.values
        with write_packed(out) as (lowest, table):
            self._launch(
                Problem(
                    *(gemm, *a, b, lowest, b.shape[1]),
                    accumulates=accumulates,
                    longest=longest,
                    segments=range(first_segment, first_segment + out.shape[0]),
                    table=table,
                )
            )
        return out

    def _launch(self, problem: Problem) -> None:
        if self.num_rows:  # no rows have no address
            self._kernels.launch(problem, self._schedule)
