"""The experts' GEMMs in eager PyTorch, for any device, dtype, size and activation."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_layers.kernels.experts.problem import Thin
from ep_layers.kernels.experts.segments import Rows
from ep_layers.kernels.experts.stack import Stack
from ep_layers.kernels.join import Join
from ep_layers.modules.experts.activations import Activation, activate
from ep_layers.modules.experts.grouped_gemm import (
    ALIGNMENT,
    LoopedGemm,
    MaskedGemm,
    library_gemm,
    write_product,
)
from ep_layers.plan import Dispatched
from ep_layers.transport.base import Transport, TransportPlan

# Starts the dispatch again, and returns a hook that gives its rows.
Redispatch = Callable[[], Callable[[], Tensor]]


class EagerSegments:
    """As `Segments`, on rows that are not gathered. Matrices may have any strides.

    Only a loop reads a `Stack` where it lies. Where the host does not know the counts, the other
    GEMMs join it in a copy.
    """

    def __init__(
        self, got: Dispatched, width: int, activation: Activation, is_scattered: bool
    ) -> None:
        counts = got.tokens_per_expert_cpu
        may_group = not is_scattered or counts is None
        self._gemm = library_gemm(got.tokens, width, got.offsets, counts, may_group)
        self.offsets, self.num_rows, self._activation = got.offsets, len(got.tokens), activation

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
        ones = weights if bias is None else torch.ones_like(weights)
        pre = self.down(rows, matrices, bias, ones, thin)
        with self._own_dtypes():
            # Weighting here, not in combine, spares keeping the output rows for backward.
            hidden = (activate(self._activation, pre) * weights[:, None]).to(pre.dtype)
        return hidden, pre if keep_pre else None

    def down(
        self,
        rows: Rows,
        matrices: Tensor | Stack,
        bias: Tensor | None,
        weights: Tensor,
        thin: Thin | None = None,
        join: Join | None = None,
    ) -> Tensor:
        out = self._product(rows.values, matrices, thin, transposes=True)
        if bias is None:
            return out
        padding = (0, ALIGNMENT - 1)
        columns = F.pad(weights.to(out.dtype)[:, None], padding)
        return out + self._product(columns, F.pad(bias[..., None], padding), None, transposes=True)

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
        grad_hidden, column = self.up_backward(grad, matrices, thin), weights[:, None]
        with self._own_dtypes(), torch.enable_grad():
            pre = pre.detach().requires_grad_()
            value = activate(self._activation, pre)
        grad_weights = (grad_hidden.to(weights.dtype) * value).sum(1, dtype=weights.dtype)
        grad_hidden = (grad_hidden * column).to(value.dtype)
        hidden = (value * column).to(pre.dtype) if needs_hidden else None
        return torch.autograd.grad(value, pre, grad_hidden)[0], grad_weights, hidden

    def up_backward(self, grad: Rows, matrices: Tensor | Stack, thin: Thin | None = None) -> Tensor:
        return self._product(grad.values, matrices, thin, transposes=False)

    def new_weight_grad(self, left: Rows, right: Rows, count: int) -> Tensor | None:
        """None for all segments, since grouped_mm takes no tensor to write to."""
        if count == len(self.offsets):
            return None
        return left.values.new_empty(count, left.values.shape[1], right.values.shape[1])

    def weight_grad(
        self,
        left: Rows,
        right: Rows,
        out: Tensor | Stack | None,
        accumulates: bool,
        first_segment: int = 0,
    ) -> Tensor | Stack:
        gemm, factors = self._gemm, (left.values, right.values)
        with self._own_dtypes():
            if out is None or (isinstance(out, Tensor) and len(out) == len(self.offsets)):
                return gemm.wgrad(*factors, out)
            if isinstance(gemm, LoopedGemm):
                for matrix, rows in zip(out.unbind(), gemm.segments[first_segment:], strict=False):
                    write_product(matrix, factors[0][rows].mT, factors[1][rows], accumulates)
                return out
            if isinstance(gemm, MaskedGemm):  # grouped_mm has no wider result
                factors = factors[0].to(out.dtype), factors[1].to(out.dtype)
            product = gemm.wgrad(*factors)[first_segment : first_segment + out.shape[0]]
        stack = out if isinstance(out, Stack) else Stack([out])
        for part, values in zip(stack.tensors, stack.split(product), strict=True):
            part.add_(values) if accumulates else part.copy_(values)
        return out

    def _product(
        self, rows: Tensor, matrices: Tensor | Stack, thin: Thin | None, transposes: bool
    ) -> Tensor:
        gemm = self._gemm
        with self._own_dtypes():
            if isinstance(matrices, Stack) and isinstance(gemm, LoopedGemm):
                out = gemm.rows(rows, [one.mT if transposes else one for one in matrices.unbind()])
            else:
                whole = matrices.joined() if isinstance(matrices, Stack) else matrices
                out = gemm.rows(rows, whole.mT if transposes else whole)
        return out if thin is None else out + self._product(*thin, None, transposes)

    def _own_dtypes(self) -> AbstractContextManager[object]:
        kind = self.offsets.device.type
        return (
            torch.autocast(kind, enabled=False)
            if torch.is_autocast_enabled(kind)
            else nullcontext()
        )


def transport_of(got: Dispatched) -> Transport[Any] | None:
    """The transport that tells the other ranks if backward fails. Rows made by hand have none."""
    return got.plan.transport if isinstance(got.plan, TransportPlan) else None
