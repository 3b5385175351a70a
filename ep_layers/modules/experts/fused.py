"""The built-in experts as one autograd node, on the fused kernels or on eager PyTorch.

The activation and the route weight belong to the GEMMs. Only the rows, or the tokens that they are
gathered from, and the pre-activations are kept for backward, which computes the hidden rows again.

An adapter's first factor is a thin GEMM of its own, whose result is kept too. The second factor is
a few more steps in the sum of the projection's GEMM.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_layers import plan_transfers
from ep_layers.backward import Gradients, applier, first_derivative_only
from ep_layers.errors import InvalidInput
from ep_layers.kernels.experts.problem import Schedule, Thin
from ep_layers.kernels.experts.segments import Rows, Segments
from ep_layers.kernels.join import Join
from ep_layers.modules.experts.eager import EagerSegments, Redispatch
from ep_layers.modules.experts.fp8_gemms import Fp8Gemms, Fp8Source
from ep_layers.modules.experts.gather import Gathered
from ep_layers.modules.experts.gemms import Gemms, Saved
from ep_layers.modules.experts.grouped_gemm import ALIGNMENT
from ep_layers.modules.experts.kernel_choice import kernels_for
from ep_layers.modules.experts.loan import Loan
from ep_layers.modules.experts.matrices import Matrices, Outline, tensors_of
from ep_layers.modules.experts.operands import Choices, Operands, Source
from ep_layers.modules.experts.routed import Incoming, Routed, deliver, placeholder
from ep_layers.modules.experts.weight_grads import WeightGrads
from ep_layers.plan import Dispatched
from ep_layers.transport.base import transport_plan
from ep_layers.transport.peer.inflight import packed


def run_experts(
    got: Dispatched | Routed,
    matrices: Matrices,
    choices: Choices,
    redispatch: Redispatch | None,
    passes_on: tuple[str, ...],
    loan: Loan | None,
) -> tuple[Tensor, ...]:
    """The output, and the matrices to pass on."""
    if isinstance(got, Routed):
        return (_run_between_transfers(got, matrices, choices, loan),)
    inputs = got.tokens, got.weights, *matrices.flat()
    tracked = _is_tracked(inputs)
    # The GPU is idle after a dispatch that waited, so all that can comes after the launches.
    new_source, new_gemms = _WIDE if choices.casts is None else _FP8
    source = new_source(got.offsets.shape[0], choices, loan)
    gemms = new_gemms(got, matrices, choices, source)
    with torch.no_grad():
        use = source.operands(matrices, got.tokens)
        hidden, saved = gemms.up(got, use, tracked)
        out = gemms.down(hidden, saved, use)
    del hidden, use
    if isinstance(got, Gathered):
        if got.may_fail or choices.casts is None:  # the FP8 GEMMs have no use for the counts
            gemms.counts = transport_plan(got.plan).transport.confirm(got)
        out = got.dispatcher.combine(out, got.plan)
    if not tracked:
        return (out,)
    if redispatch is not None or not _needs_rows(matrices):
        saved = saved.with_rows(None)
    return _record((gemms, redispatch, out, saved, matrices, passes_on), *inputs)


def _run_between_transfers(
    routed: Routed, matrices: Matrices, choices: Choices, loan: Loan | None
) -> Tensor:
    """The sums [T, H]. The node is recorded as soon as all that it saves exists, since that is
    where a checkpoint's recompute stops."""
    connection, x = routed.connection, routed.tokens
    new_source, new_gemms = _WIDE if choices.casts is None else _FP8
    transport, source = connection.connected(), new_source(routed.num_segments, choices, loan)
    with torch.no_grad():
        use = source.operands(matrices, x)
    join = transport.new_join(connection.options)
    with transport.joining(join):
        got = routed.dispatch(x, routed.weights)
        inputs = got.tokens, got.weights, *matrices.flat()
        tracked = _is_tracked(inputs)
        gemms = new_gemms(got, matrices, choices, source, join)
        with torch.no_grad():
            hidden, saved = gemms.up(got, use, tracked, join)
    gemms.combines_on, gemms.resends = connection, routed.recomputes
    if tracked:
        if routed.recomputes or not _needs_rows(matrices):
            saved = saved.with_rows(x.detach() if routed.recomputes else None)
        (stand_in,) = _record((gemms, None, placeholder(x), saved, matrices, ()), *inputs)
    with torch.no_grad():
        out = gemms.down(hidden, saved, use, join)
    with transport.joining(join):
        y = routed.combine(out, got.plan, tracked)
    return deliver(stand_in, y) if tracked else y


def _is_tracked(inputs: tuple[Tensor | None, ...]) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)


def _needs_rows(matrices: Matrices) -> bool:
    return any(t is not None and t.requires_grad for t in (*tensors_of(matrices.up), matrices.up_a))


class _WideGemms(Gemms[Segments | EagerSegments]):
    """In the rows' own dtype."""

    def _unfused(self, got: Dispatched, width: int, choices: Choices) -> EagerSegments:
        return EagerSegments(got, width, choices.activation, choices.is_scattered)

    def _fused(self, got: Dispatched, schedule: Schedule, activation: str) -> Segments:
        kernels = kernels_for(schedule.offsets.device, schedule.rows_per_expert)
        return Segments(kernels, schedule, activation)

    def up(
        self, got: Dispatched, use: Operands, keep_pre: bool, join: Join | None = None
    ) -> tuple[Tensor, Saved]:
        weights, row_index = got.weights, None
        if isinstance(got, Gathered):
            weights, row_index = got.row_weights, got.row_index
        segments, scales, thin = self.segments, self.source.pack(weights), None
        rows = Rows(self.source.pack(got.tokens), row_index)
        if use.up_a is not None and use.up_b is not None:
            thin = Thin(segments.down(rows, use.up_a, None, scales), use.up_b)
        hidden, pre = segments.up(rows, use.up, use.up_bias, scales, keep_pre, thin, join)
        thin_down = (
            None if use.down_a is None else segments.down(Rows(hidden), use.down_a, None, scales)
        )
        return hidden, Saved(pre, weights, row_index, thin and thin.rows, thin_down, got.tokens)

    def down(self, hidden: Tensor, saved: Saved, use: Operands, join: Join | None = None) -> Tensor:
        scales, thin = self.source.pack(saved.weights), None
        if saved.thin_down is not None and use.down_b is not None:
            thin = Thin(saved.thin_down, use.down_b)
        return self.segments.down(Rows(hidden), use.down, use.down_bias, scales, thin, join)

    def backward(
        self,
        incoming: Incoming,
        saved: Saved,
        matrices: Matrices,
        needs: dict[str, bool],
        grads: WeightGrads,
    ) -> Gradients:
        segments, pack, grad_thin = self.segments, self.source.pack, None
        use = self.source.operands(matrices, incoming.grad)
        with incoming.rows_gradient() as (grad_out, join):
            grad_pre, grad_weights = self._down_backward(grad_out, saved, use, needs, grads, join)
        hook = incoming.start_rows()
        if use.up_a is not None and use.up_b is not None:
            grad_thin = Thin(segments.up_backward(grad_pre, use.up_b), use.up_a)
        by_row: Gradients = (
            segments.up_backward(grad_pre, use.up, grad_thin) if needs["rows"] else None,
            grad_weights,
        )
        del use
        by_row = self._for_inputs(by_row)
        rows = saved.rows if hook is None else hook()
        for name, left in ("up", grad_pre), ("up_a", grad_thin and Rows(grad_thin.rows)):
            if needs[name]:
                assert rows is not None and left is not None
                grads.multiply(name, left, Rows(pack(rows), saved.row_index))
        if needs["up_b"]:
            assert saved.thin_up is not None
            grads.multiply("up_b", grad_pre, Rows(pack(saved.thin_up)))
        return by_row

    def _down_backward(
        self,
        grad_out: Tensor,
        saved: Saved,
        use: Operands,
        needs: dict[str, bool],
        grads: WeightGrads,
        join: Join | None,
    ) -> tuple[Rows, Tensor | None]:
        """The gradients of the pre-activations and the route weights."""
        assert saved.pre is not None
        segments, pack, thin = self.segments, self.source.pack, None
        weights, needs_hidden = pack(saved.weights), needs["down"] or needs["down_a"]
        grad = Rows(packed(grad_out), saved.row_index)
        if use.down_a is not None and use.down_b is not None:
            thin = Thin(segments.up_backward(grad, use.down_b), use.down_a)
        grad_pre, grad_weights, hidden = segments.down_backward(
            grad, use.down, pack(saved.pre), weights, needs_hidden, thin, join
        )
        for name, left in ("down", grad), ("down_a", thin and Rows(thin.rows)):
            if needs[name]:
                assert hidden is not None and left is not None
                grads.multiply(name, left, Rows(hidden))
        del hidden
        if needs["down_b"]:
            assert saved.thin_down is not None
            grads.multiply("down_b", grad, Rows(pack(saved.thin_down)))
        if needs["down_bias"]:
            grads.put("down_bias", self._bias_grad(grad, weights))
        if needs["up_bias"]:
            grads.put("up_bias", self._bias_grad(Rows(grad_pre), torch.ones_like(weights)))
        if needs["weights"] and use.down_bias is not None:
            # Each row's dot product with its expert's bias.
            columns = F.pad(use.down_bias[..., None], (0, ALIGNMENT - 1))
            grad_weights += segments.up_backward(grad, packed(columns))[:, 0]
        return Rows(grad_pre), grad_weights if needs["weights"] else None

    def _bias_grad(self, grad: Rows, scales: Tensor) -> Tensor:
        """Each segment's sum of grad * scales, [segments, columns]."""
        column = Rows(packed(F.pad(scales.to(grad.values.dtype)[:, None], (0, ALIGNMENT - 1))))
        out: Any = self.segments.new_weight_grad(grad, column, len(self.segments.offsets))
        out = self.segments.weight_grad(grad, column, out, accumulates=False)
        return out[..., 0].contiguous()


_WIDE: tuple[type[Source], type[Gemms[Any]]] = Source, _WideGemms
_FP8: tuple[type[Source], type[Gemms[Any]]] = Fp8Source, Fp8Gemms


def _layouts(tensors: tuple[Tensor | None, ...]) -> list[object]:
    return [(t.dtype, t.device, t.shape) for t in tensors if t is not None]


class _Fused(torch.autograd.Function):
    """Records a forward pass that has already been launched."""

    @staticmethod
    def forward(
        ctx: Any,
        call: tuple[Gemms[Any], Redispatch | None, Tensor, Saved, Matrices, tuple[str, ...]],
        *inputs: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.gemms, ctx.redispatch, out, saved, matrices, ctx.passes_on = call
        tensors = *saved, *inputs[2:]
        ctx.save_for_backward(*tensors)
        ctx.layouts, ctx.outline = _layouts(tensors), Outline(matrices)
        return out, *[getattr(matrices, name).detach() for name in ctx.passes_on]

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, grad: Tensor, *totals: Tensor) -> tuple[Tensor | None, ...]:
        gemms: Gemms[Any] = ctx.gemms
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
        saved = Saved(*tensors[: len(Saved._fields)])
        matrices = outline.fill(tensors[len(saved) :])
        grads = WeightGrads(
            gemms.segments,
            matrices,
            dict(zip(ctx.passes_on, totals, strict=True)),
            gemms.source.loan,
            counts=gemms.counts if gemms.has_all_sms else None,
            is_gathered=gemms.connection is not None,
            defers=gemms.overlap is not None,
        )
        redispatch = ctx.redispatch
        if gemms.resends:
            assert saved.rows is not None
            redispatch = functools.partial(plan_transfers.redispatch, saved.rows, gemms.plan)
        incoming = Incoming(grad, gemms.plan, gemms.combines_on, redispatch)
        by_row: Gradients = None, None
        try:
            by_row = gemms.backward(incoming, saved, matrices, needs, grads)
        except RuntimeError as error:
            gemms.fail(error)
            grads.drop()
            incoming.catch_up()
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


_record = applier(_Fused)
