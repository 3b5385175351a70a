"""The six GEMMs on one set of segments: what each allocates, and what it is launched with.

Tensors are row-major and start at multiples of 16 bytes. Results are unspecified past the last
segment, and nothing is read there.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ep_layers.kernels.experts.problem import MAX_ROWS, Gemm, Kernels, Problem, Schedule


class Rows(NamedTuple):
    """N rows: `values` itself, or `values[row_index]`, which the GEMM gathers as it goes."""

    values: Tensor
    row_index: Tensor | None = None

    def between(self, start: int, end: int) -> Tensor:
        index = self.row_index
        return self.values[start:end] if index is None else self.values[index[start:end]]


class Segments:
    def __init__(
        self,
        kernels: Kernels,
        offsets: Tensor,
        num_rows: int,
        rows_per_expert: float,
        max_sms: int | None,
    ) -> None:
        self.offsets, self.num_rows, self._kernels = offsets, num_rows, kernels
        self._schedule = Schedule(offsets, offsets.new_zeros(1), num_rows, rows_per_expert, max_sms)

    def up(
        self,
        rows: Rows,
        matrices: Tensor,
        bias: Tensor | None,
        weights: Tensor,
        activation: str,
        keep_pre: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """rows [N, H], matrices [E, P, H] -> weighted hidden rows [N, I], and pre [N, P]."""
        units = matrices.shape[1]
        width = units if activation == "squared_relu" else units // 2
        hidden = matrices.new_empty(self.num_rows, width)
        pre = matrices.new_empty(self.num_rows, units) if keep_pre else None
        self._launch(
            Problem(
                Gemm.UP, *rows, matrices, hidden, width, activation, pre, bias=bias, weights=weights
            )
        )
        return hidden, pre

    def down(
        self, hidden: Tensor, matrices: Tensor, bias: Tensor | None, weights: Tensor
    ) -> Tensor:
        """hidden [N, I] × matrices [E, H, I]ᵀ + weights * bias -> [N, H]."""
        width = matrices.shape[1]
        out = hidden.new_empty(self.num_rows, width)
        self._launch(
            Problem(Gemm.DOWN, hidden, None, matrices, out, width, bias=bias, weights=weights)
        )
        return out

    def down_backward(
        self,
        grad: Rows,
        matrices: Tensor,
        pre: Tensor,
        weights: Tensor,
        activation: str,
        needs_hidden: bool,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """grad [N, H], matrices [E, H, I] -> the gradients of pre and weights, and hidden rows."""
        width, grad_pre = matrices.shape[2], torch.empty_like(pre)
        hidden = pre.new_empty(self.num_rows, width) if needs_hidden else None
        count = -(-width // self._kernels.tile_columns(self._schedule))
        shares = weights.new_empty(count, self.num_rows)
        self._launch(
            Problem(
                *(Gemm.DOWN_BACKWARD, *grad, matrices, hidden, width, activation, pre, grad_pre),
                weights=weights,
                shares=shares,
            )
        )
        return grad_pre, shares.sum(0) if count > 1 else shares[0], hidden

    def up_backward(self, grad: Rows, matrices: Tensor) -> Tensor:
        """grad [N, P] × matrices [E, P, H] -> [N, H]."""
        width = matrices.shape[2]
        out = matrices.new_empty(self.num_rows, width)
        self._launch(Problem(Gemm.UP_BACKWARD, *grad, matrices, out, width))
        return out

    def new_weight_grad(self, left: Rows, right: Rows) -> Tensor:
        new = left.values.new_empty if self.num_rows else left.values.new_zeros
        return new(len(self.offsets), left.values.shape[1], right.values.shape[1])

    def weight_grad(
        self, left: Rows, right: Rows, out: Tensor, accumulates: bool, longest: int = MAX_ROWS
    ) -> None:
        """left [N, out], right [N, in] -> [E, out, in]. Only one of the two may be gathered.

        The matrices of segments with more than `longest` rows are not written.
        """
        gemm, a, b = Gemm.WEIGHT_GRAD, left, right.values
        if right.row_index is not None:
            gemm, a, b = Gemm.TRANSPOSED_WEIGHT_GRAD, right, left.values
        self._launch(
            Problem(gemm, *a, b, out, b.shape[1], accumulates=accumulates, longest=longest)
        )

    def _launch(self, problem: Problem) -> None:
        if self.num_rows:  # no rows have no address
            self._kernels.launch(problem, self._schedule)
