"""The experts with the activation and the route weight in the GEMMs' epilogues.

Only the rows, or the tokens that they are gathered from, and the pre-activations are kept for
backward, which computes the hidden rows again.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_layers import autograd
from ep_layers.dispatcher import connection_of
from ep_layers.errors import InvalidInput
from ep_layers.kernels.experts.segments import Rows, Segments
from ep_layers.modules.experts.activations import is_gated
from ep_layers.modules.experts.chunk_weights import Matrices
from ep_layers.modules.experts.eager import Redispatch, transport_of
from ep_layers.modules.experts.gather import Gathered
from ep_layers.modules.experts.grouped_gemm import ALIGNMENT, clear_spare_rows
from ep_layers.modules.experts.kernel_choice import kernels_for
from ep_layers.plan import Dispatched
from ep_layers.transport.base import transport_plan
from ep_layers.transport.peer.inflight import packed

_INPUTS = ("rows", "weights", *Matrices._fields)
_LONG_SEGMENT = 4096
_RESULTS_AT_A_TIME = 2**22  # about as many as a whole GPU's accumulators hold


def fused_experts(
    got: Dispatched,
    matrices: Matrices,
    activation: str,
    redispatch: Redispatch | None,
    passes_on: tuple[str, ...],
    num_sms: int | None,
) -> tuple[Tensor, ...]:
    """The output, and the matrices to pass on. There must be no `unsupported_reason`."""
    gathers = got if isinstance(got, Gathered) else None
    inputs = got.tokens, got.weights, *matrices
    tracked = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)
    # The GPU is idle after a dispatch that waited, so all that can comes after the launches.
    gemms = _FusedGemms(got, matrices, activation, num_sms)
    rows = Rows(packed(got.tokens), None if gathers is None else gathers.row_index)
    weights = got.weights if gathers is None else gathers.row_weights
    out, pre = gemms.forward(rows, weights, matrices, tracked)
    if gathers is not None:
        gemms.counts = transport_plan(got.plan).transport.confirm(got)
        out = gathers.dispatcher.combine(out, got.plan)
    if not tracked:
        return (out,)
    keeps_rows = redispatch is None and matrices.up.requires_grad
    saved = _Saved(
        rows=got.tokens if keeps_rows else None,
        row_index=rows.row_index,
        pre=pre,
        weights=weights,
        up=matrices.up,
        down=matrices.down,
        down_bias=matrices.down_bias,
    )
    return _Fused.apply((gemms, redispatch, out, saved, passes_on), *inputs)


class _Saved(NamedTuple):
    rows: Tensor | None
    row_index: Tensor | None
    pre: Tensor | None
    weights: Tensor
    up: Tensor
    down: Tensor
    down_bias: Tensor | None

    def layouts(self) -> list[object]:
        return [(t.dtype, t.device, t.shape) for t in self if t is not None]


class _WeightGrad(NamedTuple):
    left: Rows
    right: Rows
    out: Tensor
    adds: bool


class _FusedGemms:
    """The six GEMMs of one call. It holds no rows."""

    def __init__(
        self, got: Dispatched, matrices: Matrices, activation: str, num_sms: int | None
    ) -> None:
        _require_fit(got, matrices, activation)
        self.activation, self.counts, self.plan = activation, got.tokens_per_expert_cpu, got.plan
        self.transport, self.has_all_sms = transport_of(got), num_sms is None
        self.overlap = got.overlap_backward if isinstance(got, autograd.Returnable) else None
        self.connection = connection_of(got.dispatcher) if isinstance(got, Gathered) else None
        num_rows = expected = got.plan.num_rows if self.connection else got.tokens.shape[0]
        if self.counts is None and got.plan.num_tokens:
            # N is then only a bound. A rank receives about as many rows as it sends.
            expected = min(num_rows, got.plan.num_tokens * got.plan.top_k)
        offsets, per_expert = got.offsets.contiguous(), expected / got.offsets.shape[0]
        kernels = kernels_for(got.tokens.device, per_expert)
        self.segments = Segments(kernels, offsets, num_rows, per_expert, num_sms)

    def forward(
        self, rows: Rows, weights: Tensor, matrices: Matrices, keep_pre: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The weighted output rows, and the pre-activations."""
        up, down, up_bias, down_bias = (None if t is None else packed(t) for t in matrices)
        assert up is not None and down is not None
        weights = packed(weights)
        hidden, pre = self.segments.up(rows, up, up_bias, weights, self.activation, keep_pre)
        return self.segments.down(hidden, down, down_bias, weights), pre

    def backward(
        self,
        grad_out: Tensor,
        saved: _Saved,
        needs: dict[str, bool],
        totals: dict[str, Tensor],
        hook: Callable[[], Tensor] | None,
    ) -> tuple[dict[str, Tensor | None], list[_WeightGrad]]:
        """The gradients that are needed, and the GEMMs that must still fill some of them.

        Those are left to run beside the dispatch's backward pass, with their memory allocated.
        `hook` gives the rows, if they were dispatched again.
        """
        assert saved.pre is not None
        segments, weights = self.segments, packed(saved.weights)
        grad = Rows(packed(grad_out), saved.row_index)
        grad_pre, grad_weights, hidden = segments.down_backward(
            grad, packed(saved.down), packed(saved.pre), weights, self.activation, needs["down"]
        )
        grads: dict[str, Tensor | None] = {}
        later: list[_WeightGrad] = []

        def weight_grad(name: str, left: Rows, right: Rows) -> None:
            """It is added in place to the later chunks' total, if there is one."""
            adds = name in totals
            out = packed(totals[name]) if adds else segments.new_weight_grad(left, right)
            grads[name] = out
            if self.overlap is None:
                self._weight_grad(left, right, out, adds)
            else:
                later.append(_WeightGrad(left, right, out, adds))

        if hidden is not None:
            weight_grad("down", grad, Rows(hidden))
        del hidden
        if needs["down_bias"]:
            grads["down_bias"] = self._bias_grad(grad, weights)
        if needs["up_bias"]:
            grads["up_bias"] = self._bias_grad(Rows(grad_pre), torch.ones_like(weights))
        if needs["weights"]:
            if saved.down_bias is not None:  # each row's dot product with its expert's bias
                columns = F.pad(saved.down_bias[..., None], (0, ALIGNMENT - 1))
                grad_weights += segments.up_backward(grad, packed(columns))[:, 0]
            grads["weights"] = grad_weights
        if needs["rows"]:
            grads["rows"] = segments.up_backward(Rows(grad_pre), packed(saved.up))
        if self.connection is not None and (needs["rows"] or needs["weights"]):
            grads["rows"], grads["weights"] = autograd.dispatch_backward(
                self.connection, self.plan, grads.get("rows"), grads.get("weights")
            )
        elif torch.is_anomaly_enabled():
            for by_row in grads.get("rows"), grads.get("weights"):
                if by_row is not None:
                    clear_spare_rows(by_row, segments.offsets)
        rows = saved.rows if hook is None else hook()
        if needs["up"]:
            assert rows is not None
            weight_grad("up", Rows(grad_pre), Rows(packed(rows), saved.row_index))
        return grads, later

    def weight_grads(self, gemms: list[_WeightGrad]) -> None:
        for gemm in gemms:
            self._weight_grad(*gemm)

    def _weight_grad(self, left: Rows, right: Rows, out: Tensor, adds: bool) -> None:
        segments = self.segments
        # One block sums a whole tile. A segment so long that one of its tiles outlasts a block's
        # even share of all the work goes to cuBLAS, which splits the sum.
        size = left.values.shape[1] * right.values.shape[1]
        longest = max(segments.num_rows * size // _RESULTS_AT_A_TIME, _LONG_SEGMENT)
        lengths = []
        if self.counts is not None and self.has_all_sms and longest < segments.num_rows:
            lengths = self.counts.tolist()
        is_padded = self.connection is None and sum(lengths) != segments.num_rows
        if not lengths or max(lengths) <= longest or is_padded:
            return segments.weight_grad(left, right, out, adds)
        segments.weight_grad(left, right, out, adds, longest)
        ends = itertools.accumulate(lengths, initial=0)
        for expert, (start, end) in enumerate(itertools.pairwise(ends)):
            if end - start > longest:
                factors = left.between(start, end).mT, right.between(start, end)
                out[expert].addmm_(*factors, beta=int(adds))

    def _bias_grad(self, grad: Rows, scales: Tensor) -> Tensor:
        """Each segment's sum of grad * scales, [E/R, columns]."""
        column = Rows(packed(F.pad(scales.to(grad.values.dtype)[:, None], (0, ALIGNMENT - 1))))
        out = self.segments.new_weight_grad(grad, column)
        self.segments.weight_grad(grad, column, out, accumulates=False)
        return out[..., 0].contiguous()


def _require_fit(got: Dispatched, matrices: Matrices, activation: str) -> None:
    """The kernels take bare addresses, so they would read out of bounds rather than fail."""
    rows, width = got.tokens, matrices.down.shape[-1]
    hidden_size, units = rows.shape[1], 2 * width if is_gated(activation) else width
    shapes = (units, hidden_size), (hidden_size, width), (units,), (hidden_size,)
    for name, matrix, shape in zip(Matrices._fields, matrices, shapes, strict=True):
        wanted = got.offsets.shape[0], *shape
        if matrix is not None and (matrix.shape != wanted or matrix.device != rows.device):
            raise InvalidInput(
                f"the experts' {name} projection is {list(matrix.shape)} on {matrix.device}, but "
                f"their rows need {list(wanted)} on {rows.device}"
            )


class _Fused(torch.autograd.Function):
    """Records a forward pass that has already been launched."""

    @staticmethod
    def forward(
        ctx: Any,
        call: tuple[_FusedGemms, Redispatch | None, Tensor, _Saved, tuple[str, ...]],
        *inputs: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.gemms, ctx.redispatch, out, saved, ctx.passes_on = call
        ctx.save_for_backward(*saved)
        ctx.layouts = saved.layouts()
        return out, *[getattr(saved, name).detach() for name in ctx.passes_on]

    @staticmethod
    @autograd.first_derivative_only
    def backward(ctx: Any, grad: Tensor, *totals: Tensor) -> tuple[Tensor | None, ...]:
        gemms: _FusedGemms = ctx.gemms
        needs = dict(zip(_INPUTS, ctx.needs_input_grad[1:], strict=True))
        passed = dict(zip(ctx.passes_on, totals, strict=True))
        saved = _Saved(*ctx.saved_tensors)  # a checkpoint may run the layer again here
        if saved.layouts() != ctx.layouts:  # which autograd does not notice behind `.data`
            raise InvalidInput(
                "the experts' parameters or their input have changed dtype, device or shape since "
                "the forward pass; run backward first"
            )
        hook = None if ctx.redispatch is None else ctx.redispatch()
        grads: dict[str, Tensor | None] = {}
        later: list[_WeightGrad] = []
        try:
            grads, later = gemms.backward(grad, saved, needs, passed, hook)
        except RuntimeError as error:
            if gemms.transport is None:
                raise
            gemms.transport.fail_next(error)
        if later and gemms.overlap is not None:
            by_row = grads.get("rows"), grads.get("weights")
            gemms.overlap(by_row, lambda: gemms.weight_grads(later))
        return None, *map(grads.get, _INPUTS)
