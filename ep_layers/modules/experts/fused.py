"""The built-in experts as one autograd node, on the fused kernels or on eager PyTorch.

The activation and the route weight belong to the GEMMs. Only the rows, or the tokens that they are
gathered from, and the pre-activations are kept for backward, which computes the hidden rows again.

An adapter's first factor is a thin GEMM of its own, whose result is kept too. The second factor is
a few more steps in the sum of the projection's GEMM.
"""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_layers import autograd
from ep_layers.dispatcher import connection_of
from ep_layers.errors import InvalidInput
from ep_layers.kernels.experts.problem import MAX_ROWS, Thin
from ep_layers.kernels.experts.segments import Rows, Segments
from ep_layers.kernels.join import Join
from ep_layers.modules.experts.eager import EagerSegments, Redispatch, transport_of
from ep_layers.modules.experts.gather import Gathered
from ep_layers.modules.experts.grouped_gemm import ALIGNMENT, clear_spare_rows
from ep_layers.modules.experts.kernel_choice import kernels_for
from ep_layers.modules.experts.loan import Loan
from ep_layers.modules.experts.matrices import Matrices, Outline, shape_of, tensors_of
from ep_layers.modules.experts.operands import Choices, Operands, Source
from ep_layers.modules.experts.routed import Incoming, Routed, deliver, placeholder
from ep_layers.modules.experts.weight_grads import WeightGrads
from ep_layers.plan import Dispatched
from ep_layers.transport.base import transport_plan
from ep_layers.transport.connection import Connection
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
    gathers = got if isinstance(got, Gathered) else None
    inputs = got.tokens, got.weights, *matrices.flat()
    tracked = _is_tracked(inputs)
    # The GPU is idle after a dispatch that waited, so all that can comes after the launches.
    source = Source(got.offsets.shape[0], choices, loan)
    gemms = _FusedGemms(got, matrices, choices, source)
    weights = got.weights if gathers is None else gathers.row_weights
    with torch.no_grad():
        use = source.operands(matrices, got.tokens)
        row_index = None if gathers is None else gathers.row_index
        hidden, saved = gemms.up(Rows(source.pack(got.tokens), row_index), weights, use, tracked)
        out = gemms.down(hidden, saved, use)
    del hidden, use
    if gathers is not None:
        gemms.counts = transport_plan(got.plan).transport.confirm(got)
        out = gathers.dispatcher.combine(out, got.plan)
    if not tracked:
        return (out,)
    if redispatch is None and _needs_rows(matrices):
        saved = saved._replace(rows=got.tokens)
    return _Fused.apply((gemms, redispatch, out, saved, matrices, passes_on), *inputs)


def _run_between_transfers(
    routed: Routed, matrices: Matrices, choices: Choices, loan: Loan | None
) -> Tensor:
    """The sums [T, H]. The node is recorded as soon as all that it saves exists, since that is
    where a checkpoint's recompute stops."""
    connection, x = routed.connection, routed.tokens
    transport, source = connection.connected(), Source(routed.num_segments, choices, loan)
    with torch.no_grad():
        use = source.operands(matrices, x)
    join = transport.new_join(connection.options)
    with transport.joining(join):
        got = routed.dispatch(x, routed.weights)
        inputs = got.tokens, got.weights, *matrices.flat()
        tracked = _is_tracked(inputs)
        gemms = _FusedGemms(got, matrices, choices, source, join)
        with torch.no_grad():
            hidden, saved = gemms.up(Rows(source.pack(got.tokens)), got.weights, use, tracked, join)
    gemms.combines_on, gemms.resends = connection, routed.recomputes
    if tracked:
        rows = x.detach() if routed.recomputes else got.tokens if _needs_rows(matrices) else None
        call = gemms, None, placeholder(x), saved._replace(rows=rows), matrices, ()
        (stand_in,) = _Fused.apply(call, *inputs)
    with torch.no_grad():
        out = gemms.down(hidden, saved, use, join)
    with transport.joining(join):
        y = routed.combine(out, got.plan, tracked)
    return deliver(stand_in, y) if tracked else y


def _is_tracked(inputs: tuple[Tensor | None, ...]) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)


def _needs_rows(matrices: Matrices) -> bool:
    return any(t is not None and t.requires_grad for t in (*tensors_of(matrices.up), matrices.up_a))


class _Saved(NamedTuple):
    rows: Tensor | None
    row_index: Tensor | None
    pre: Tensor | None
    thin_up: Tensor | None  # rows × up_aᵀ
    thin_down: Tensor | None  # hidden × down_aᵀ
    weights: Tensor


class _FusedGemms:
    """The GEMMs of one call. It holds no rows."""

    combines_on: Connection | None = None  # the node's output is then the sums
    resends: bool = False  # it has then saved the tokens, in place of the rows

    def __init__(
        self,
        got: Dispatched,
        matrices: Matrices,
        choices: Choices,
        source: Source,
        join: Join | None = None,
    ) -> None:
        activation, fuses, is_scattered, num_sms = choices
        self.counts, self.plan, self.source = got.tokens_per_expert_cpu, got.plan, source
        self.transport, self.has_all_sms = transport_of(got), num_sms is None
        self.connection = connection_of(got.dispatcher) if isinstance(got, Gathered) else None
        num_rows = expected = got.plan.num_rows if self.connection else got.tokens.shape[0]
        fuses = fuses and num_rows <= MAX_ROWS  # for `Routed` tokens, N is known only now
        self.overlap = None
        # An eager GEMM may fail for lack of memory, which is best found before the transfer. But a
        # loan's transfers follow that one, on all ranks alike.
        if isinstance(got, autograd.Returnable) and (fuses or source.loan is not None):
            self.overlap = got.overlap_backward
        self.segments: Segments | EagerSegments
        if not fuses:
            width = tensors_of(matrices.down)[0].shape[-1]
            self.segments = EagerSegments(got, width, activation, is_scattered)
            return
        assert isinstance(activation, str)
        if self.counts is None and got.plan.num_tokens:
            # N is then only a bound. A rank receives about as many rows as it sends.
            expected = min(num_rows, got.plan.num_tokens * got.plan.top_k)
        offsets, per_expert = got.offsets.contiguous(), expected / shape_of(matrices.down)[0]
        kernels = kernels_for(got.tokens.device, per_expert)
        counter = None if join is None else join.counter()
        self.segments = Segments(
            kernels, offsets, num_rows, per_expert, num_sms, activation, counter
        )

    def up(
        self, rows: Rows, weights: Tensor, use: Operands, keep_pre: bool, join: Join | None = None
    ) -> tuple[Tensor, _Saved]:
        """The weighted hidden rows, and all that backward needs but the rows."""
        segments, scales, thin = self.segments, self.source.pack(weights), None
        if use.up_a is not None and use.up_b is not None:
            thin = Thin(segments.down(rows, use.up_a, None, scales), use.up_b)
        hidden, pre = segments.up(rows, use.up, use.up_bias, scales, keep_pre, thin, join)
        thin_down = (
            None if use.down_a is None else segments.down(Rows(hidden), use.down_a, None, scales)
        )
        return hidden, _Saved(None, rows.row_index, pre, thin and thin.rows, thin_down, weights)

    def down(
        self, hidden: Tensor, saved: _Saved, use: Operands, join: Join | None = None
    ) -> Tensor:
        """The weighted output rows."""
        scales, thin = self.source.pack(saved.weights), None
        if saved.thin_down is not None and use.down_b is not None:
            thin = Thin(saved.thin_down, use.down_b)
        return self.segments.down(Rows(hidden), use.down, use.down_bias, scales, thin, join)

    def backward(
        self,
        incoming: Incoming,
        saved: _Saved,
        matrices: Matrices,
        needs: dict[str, bool],
        grads: WeightGrads,
    ) -> autograd.Gradients:
        """The gradients of the rows and the route weights. The others go to `grads`."""
        segments, pack, grad_thin = self.segments, self.source.pack, None
        use = self.source.operands(matrices, incoming.grad)
        with incoming.rows_gradient() as (grad_out, join):
            grad_pre, grad_weights = self._down_backward(grad_out, saved, use, needs, grads, join)
        hook = incoming.start_rows()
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
                grads.multiply(name, left, Rows(pack(rows), saved.row_index))
        if needs["up_b"]:
            assert saved.thin_up is not None
            grads.multiply("up_b", grad_pre, Rows(pack(saved.thin_up)))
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
            gemms.source.loan,
            counts=gemms.counts if gemms.has_all_sms else None,
            is_gathered=gemms.connection is not None,
            defers=gemms.overlap is not None,
        )
        redispatch = ctx.redispatch
        if gemms.resends:
            redispatch = functools.partial(autograd.redispatch, tensors[0], gemms.plan)
        incoming = Incoming(grad, gemms.plan, gemms.combines_on, redispatch)
        by_row: autograd.Gradients = None, None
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
