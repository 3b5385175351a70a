"""The built-in experts as one autograd node, on the fused kernels or on eager PyTorch.

The activation and the route weight belong to the GEMMs. Only the rows, or the tokens that they are
gathered from, and the pre-activations are kept for backward, which computes the hidden rows again.

An adapter's first factor is a thin GEMM of its own, whose result is kept too. The second factor is
a few more steps in the sum of the projection's GEMM.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_layers import autograd
from ep_layers.dispatcher import connection_of
from ep_layers.errors import InvalidInput
from ep_layers.kernels.experts.problem import Thin
from ep_layers.kernels.experts.segments import Rows, Segments
from ep_layers.kernels.experts.stack import Stack
from ep_layers.modules.experts.activations import Activation, is_gated
from ep_layers.modules.experts.eager import EagerSegments, Redispatch, transport_of
from ep_layers.modules.experts.gather import Gathered
from ep_layers.modules.experts.grouped_gemm import ALIGNMENT, clear_spare_rows
from ep_layers.modules.experts.kernel_choice import kernels_for
from ep_layers.modules.experts.loan import Loan
from ep_layers.modules.experts.matrices import (
    Matrices,
    Outline,
    Parts,
    require_fit,
    shape_of,
    tensors_of,
)
from ep_layers.modules.experts.weight_grads import WeightGrads
from ep_layers.plan import Dispatched
from ep_layers.transport.base import transport_plan
from ep_layers.transport.peer.inflight import packed


class Choices(NamedTuple):
    activation: Activation
    fuses: bool  # there must then be no `unsupported_reason`
    is_scattered: bool  # a projection is in `Parts`, or has a loan's slots after it
    num_sms: int | None


def run_experts(
    got: Dispatched,
    matrices: Matrices,
    choices: Choices,
    redispatch: Redispatch | None,
    passes_on: tuple[str, ...],
    loan: Loan | None,
) -> tuple[Tensor, ...]:
    """The output, and the matrices to pass on."""
    gathers = got if isinstance(got, Gathered) else None
    inputs = got.tokens, got.weights, *matrices.flat()
    tracked = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)
    # The GPU is idle after a dispatch that waited, so all that can comes after the launches.
    gemms = _FusedGemms(got, matrices, choices, loan)
    weights = got.weights if gathers is None else gathers.row_weights
    with torch.no_grad():
        rows = Rows(gemms.pack(got.tokens), None if gathers is None else gathers.row_index)
        out, pre, thin_up, thin_down = gemms.forward(rows, weights, matrices, tracked)
    if gathers is not None:
        gemms.counts = transport_plan(got.plan).transport.confirm(got)
        out = gathers.dispatcher.combine(out, got.plan)
    if not tracked:
        return (out,)
    readers = *tensors_of(matrices.up), matrices.up_a
    keeps_rows = redispatch is None and any(t is not None and t.requires_grad for t in readers)
    kept = got.tokens if keeps_rows else None
    saved = _Saved(kept, rows.row_index, pre, thin_up, thin_down, weights)
    return _Fused.apply((gemms, redispatch, out, saved, matrices, passes_on), *inputs)


class _Saved(NamedTuple):
    rows: Tensor | None
    row_index: Tensor | None
    pre: Tensor | None
    thin_up: Tensor | None  # rows × up_aᵀ
    thin_down: Tensor | None  # hidden × down_aᵀ
    weights: Tensor


class _Operands(NamedTuple):
    """`Matrices` for all segments, as the GEMMs take them."""

    up: Tensor | Stack
    down: Tensor | Stack
    up_bias: Tensor | None
    down_bias: Tensor | None
    up_a: Tensor | None
    up_b: Tensor | None
    down_a: Tensor | None
    down_b: Tensor | None


class _FusedGemms:
    """The GEMMs of one call. It holds no rows."""

    def __init__(
        self, got: Dispatched, matrices: Matrices, choices: Choices, loan: Loan | None
    ) -> None:
        activation, fuses, is_scattered, num_sms = choices
        self.units_per_width = 1 + is_gated(activation) if isinstance(activation, str) else None
        count = got.offsets.shape[0] if loan is None else shape_of(matrices.down)[0]
        require_fit(matrices, got.tokens, count, self.units_per_width)
        self.counts, self.plan, self.loan = got.tokens_per_expert_cpu, got.plan, loan
        self.transport, self.has_all_sms = transport_of(got), num_sms is None
        self.connection = connection_of(got.dispatcher) if isinstance(got, Gathered) else None
        self.pack: Callable[[Tensor], Tensor] = packed if fuses else Tensor.detach
        self.overlap = None
        # An eager GEMM may fail for lack of memory, which is best found before the transfer. But a
        # loan's transfers follow that one, on all ranks alike.
        if isinstance(got, autograd.Returnable) and (fuses or loan is not None):
            self.overlap = got.overlap_backward
        self.segments: Segments | EagerSegments
        if not fuses:
            width = tensors_of(matrices.down)[0].shape[-1]
            self.segments = EagerSegments(got, width, activation, is_scattered)
            return
        assert isinstance(activation, str)
        num_rows = expected = got.plan.num_rows if self.connection else got.tokens.shape[0]
        if self.counts is None and got.plan.num_tokens:
            # N is then only a bound. A rank receives about as many rows as it sends.
            expected = min(num_rows, got.plan.num_tokens * got.plan.top_k)
        offsets, per_expert = got.offsets.contiguous(), expected / count
        kernels = kernels_for(got.tokens.device, per_expert)
        self.segments = Segments(kernels, offsets, num_rows, per_expert, num_sms, activation)

    def forward(
        self, rows: Rows, weights: Tensor, matrices: Matrices, keep_pre: bool
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        """The weighted output rows, the pre-activations, and the adapters' thin rows."""
        segments, weights = self.segments, self.pack(weights)
        use = self._operands(matrices, rows.values)
        thin_up = thin_down = None
        if use.up_a is not None and use.up_b is not None:
            thin_up = Thin(segments.down(rows, use.up_a, None, weights), use.up_b)
        hidden, pre = segments.up(rows, use.up, use.up_bias, weights, keep_pre, thin_up)
        if use.down_a is not None and use.down_b is not None:
            thin_down = Thin(segments.down(Rows(hidden), use.down_a, None, weights), use.down_b)
        out = segments.down(Rows(hidden), use.down, use.down_bias, weights, thin_down)
        return out, pre, thin_up and thin_up.rows, thin_down and thin_down.rows

    def backward(
        self,
        grad_out: Tensor,
        saved: _Saved,
        matrices: Matrices,
        needs: dict[str, bool],
        grads: WeightGrads,
        hook: Callable[[], Tensor] | None,
    ) -> autograd.Gradients:
        """The gradients of the rows and the route weights. The others go to `grads`.

        `hook` gives the rows, if they were dispatched again.
        """
        segments, use, grad_thin = self.segments, self._operands(matrices, grad_out), None
        grad_pre, grad_weights = self._down_backward(grad_out, saved, use, needs, grads)
        if use.up_a is not None and use.up_b is not None:
            grad_thin = Thin(segments.up_backward(grad_pre, use.up_b), use.up_a)
        by_row: autograd.Gradients = (
            segments.up_backward(grad_pre, use.up, grad_thin) if needs["rows"] else None,
            grad_weights,
        )
        del use
        if self.connection is not None and (needs["rows"] or needs["weights"]):
            by_row = autograd.dispatch_backward(self.connection, self.plan, *by_row)
        elif torch.is_anomaly_enabled():
            for grad in by_row:
                if grad is not None:
                    clear_spare_rows(grad, segments.offsets)
        rows = saved.rows if hook is None else hook()
        for name, left in ("up", grad_pre), ("up_a", grad_thin and Rows(grad_thin.rows)):
            if needs[name]:
                assert rows is not None and left is not None
                grads.multiply(name, left, Rows(self.pack(rows), saved.row_index))
        if needs["up_b"]:
            assert saved.thin_up is not None
            grads.multiply("up_b", grad_pre, Rows(self.pack(saved.thin_up)))
        return by_row

    def fail(self, error: RuntimeError) -> None:
        """Let the next transfer tell all ranks, if there was no memory. Any other is raised."""
        if self.transport is None:
            raise error
        self.transport.fail_next(error)

    def _down_backward(
        self,
        grad_out: Tensor,
        saved: _Saved,
        use: _Operands,
        needs: dict[str, bool],
        grads: WeightGrads,
    ) -> tuple[Rows, Tensor | None]:
        """The gradients of the pre-activations and the route weights."""
        assert saved.pre is not None
        segments, weights, thin = self.segments, self.pack(saved.weights), None
        grad = Rows(packed(grad_out), saved.row_index)
        if use.down_a is not None and use.down_b is not None:
            thin = Thin(segments.up_backward(grad, use.down_b), use.down_a)
        grad_pre, grad_weights, hidden = segments.down_backward(
            grad, use.down, self.pack(saved.pre), weights, needs["down"] or needs["down_a"], thin
        )
        for name, left in ("down", grad), ("down_a", thin and Rows(thin.rows)):
            if needs[name]:
                assert hidden is not None and left is not None
                grads.multiply(name, left, Rows(hidden))
        del hidden
        if needs["down_b"]:
            assert saved.thin_down is not None
            grads.multiply("down_b", grad, Rows(self.pack(saved.thin_down)))
        if needs["down_bias"]:
            grads.put("down_bias", self._bias_grad(grad, weights))
        if needs["up_bias"]:
            grads.put("up_bias", self._bias_grad(Rows(grad_pre), torch.ones_like(weights)))
        if needs["weights"] and use.down_bias is not None:
            # Each row's dot product with its expert's bias.
            columns = F.pad(use.down_bias[..., None], (0, ALIGNMENT - 1))
            grad_weights += segments.up_backward(grad, packed(columns))[:, 0]
        return Rows(grad_pre), grad_weights if needs["weights"] else None

    def _operands(self, own: Matrices, rows: Tensor) -> _Operands:
        """With a loan, this borrows its slots. Only the small fields are copied to join them."""
        pack, fields = self.pack, list(own)
        if self.loan is not None:
            slots = self.loan.borrow(own)
            count = len(self.segments.offsets) - shape_of(own.down)[0]
            require_fit(slots, rows, count, self.units_per_width)
            for i, (field, more) in enumerate(zip(own, slots, strict=True)):
                if field is not None:
                    parts = [*tensors_of(field), *tensors_of(more)]  # type: ignore[arg-type]
                    fields[i] = Parts(parts) if i < 2 else torch.cat(parts)
        operands: list[Any] = [
            Stack([*map(pack, field.tensors)])
            if isinstance(field, Parts)
            else (None if field is None else pack(field))
            for field in fields
        ]
        return _Operands(*operands)

    def _bias_grad(self, grad: Rows, scales: Tensor) -> Tensor:
        """Each segment's sum of grad * scales, [segments, columns]."""
        column = Rows(packed(F.pad(scales.to(grad.values.dtype)[:, None], (0, ALIGNMENT - 1))))
        out: Any = self.segments.new_weight_grad(grad, column, len(self.segments.offsets))
        out = self.segments.weight_grad(grad, column, out, accumulates=False)
        return out[..., 0].contiguous()


def _layouts(tensors: tuple[Tensor | None, ...]) -> list[object]:
    return [(t.dtype, t.device, t.shape) for t in tensors if t is not None]


class _Fused(torch.autograd.Function):
    """Records a forward pass that has already been launched."""

    @staticmethod
    def forward(
        ctx: Any,
        call: tuple[_FusedGemms, Redispatch | None, Tensor, _Saved, Matrices, tuple[str, ...]],
        *inputs: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.gemms, ctx.redispatch, out, saved, matrices, ctx.passes_on = call
        tensors = *saved, *inputs[2:]
        ctx.save_for_backward(*tensors)
        ctx.layouts, ctx.outline = _layouts(tensors), Outline(matrices)
        return out, *[getattr(matrices, name).detach() for name in ctx.passes_on]

    @staticmethod
    @autograd.first_derivative_only
    def backward(ctx: Any, grad: Tensor, *totals: Tensor) -> tuple[Tensor | None, ...]:
        gemms: _FusedGemms = ctx.gemms
        outline: Outline = ctx.outline
        _, needs_rows, needs_weights, *others = ctx.needs_input_grad
        needs = {name: any(others[place]) for name, place in outline.places.items()}
        needs.update(rows=needs_rows, weights=needs_weights)
        tensors = ctx.saved_tensors  # a checkpoint may run the layer again here
        if _layouts(tensors) != ctx.layouts:  # which autograd does not notice behind `.data`
            raise InvalidInput(
                "the experts' parameters or their input have changed dtype, device or shape since "
                "the forward pass; run backward first"
            )
        saved = _Saved(*tensors[: len(_Saved._fields)])
        matrices = outline.fill(tensors[len(saved) :])
        grads = WeightGrads(
            gemms.segments,
            matrices,
            dict(zip(ctx.passes_on, totals, strict=True)),
            gemms.loan,
            counts=gemms.counts if gemms.has_all_sms else None,
            is_gathered=gemms.connection is not None,
            defers=gemms.overlap is not None,
        )
        hook = None if ctx.redispatch is None else ctx.redispatch()
        by_row: autograd.Gradients = None, None
        try:
            by_row = gemms.backward(grad, saved, matrices, needs, grads, hook)
        except RuntimeError as error:
            gemms.fail(error)
            grads.drop()
        if gemms.overlap is not None and grads.is_pending:
            gemms.overlap(by_row, grads.finish)
        else:
            try:
                grads.finish()
            except RuntimeError as error:
                gemms.fail(error)
                grads.drop()
                grads.finish()
        return None, *by_row, *grads.flat(needs)
