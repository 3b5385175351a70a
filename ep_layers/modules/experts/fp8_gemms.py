"""One call's GEMMs in blockwise FP8, on Hopper's kernels or emulated.

Rows and gradients arrive in FP8, behind stand-ins. Tokens that are gathered, and rows that a hook
has seen, are cast here to the same bits. Forward reads the weights' plain copy and backward the
transposed one.
"""

import functools

import torch
from torch import Tensor

from ep_layers.backward import Gradients
from ep_layers.choices import PRECISIONS
from ep_layers.errors import InvalidInput
from ep_layers.kernels.experts import fp8 as kernels
from ep_layers.kernels.experts.fp8 import Fp8Matrices, Fp8Rows, Fp8Segments
from ep_layers.kernels.experts.problem import Schedule
from ep_layers.kernels.experts.stack import Stack
from ep_layers.kernels.join import Join
from ep_layers.modules import selective_checkpoint
from ep_layers.modules.experts import emulated
from ep_layers.modules.experts.emulated import EmulatedSegments
from ep_layers.modules.experts.gather import Gathered
from ep_layers.modules.experts.gemms import Gemms, Saved
from ep_layers.modules.experts.loan import Loan
from ep_layers.modules.experts.matrices import Matrices, Parts, require_fit, shape_of, tensors_of
from ep_layers.modules.experts.operands import Choices, Source
from ep_layers.modules.experts.precision import check_precision, refusal
from ep_layers.modules.experts.routed import Incoming
from ep_layers.modules.experts.weight_casts import Projections
from ep_layers.modules.experts.weight_grads import WeightGrads
from ep_layers.plan import Dispatched
from ep_layers.transport.fp8 import FP8_DTYPE, carried_by


class Fp8Source(Source):
    def __init__(self, num_segments: int, choices: Choices, loan: Loan | None) -> None:
        super().__init__(num_segments, choices, loan)
        assert choices.casts is not None
        self._casts, self._activation = choices.casts, choices.activation

    def operands(self, own: Matrices, rows: Tensor, transposed: bool = False) -> Projections:  # type: ignore[override]
        """With a loan, this borrows its slots, and casts them too unless they are stored so."""
        num_own = self._num_segments if self.loan is None else shape_of(own.down)[0]
        if not self._has_checked:
            self._require_fit(own, rows, num_own)
            self._has_checked = True
        # Whether a cast runs may differ between a pass and its recompute.
        with selective_checkpoint.unseen():
            lent = None
            if self.loan is not None:
                lent = self.loan.borrow(own)
                self._require_fit(lent, rows, self._num_segments - num_own)
            cast = functools.partial(self._cast_both, own, rows.dtype)
            copies = self._casts.get(tensors_of(own.up), tensors_of(own.down), cast, transposed)
            if lent is not None:
                slots = self._cast_both(lent, rows.dtype, not transposed, transposed)[transposed]
                assert slots is not None
                copies = Projections(*map(_joined, copies, slots))
            for copy in copies:
                if self._fuses and isinstance(copy.values, Stack):
                    copy.values.table()  # now, or its launches would part a dispatch from its GEMM
        return copies

    def _require_fit(self, matrices: Matrices, rows: Tensor, count: int) -> None:
        bias = matrices.up_bias is not None or matrices.down_bias is not None
        width = tensors_of(matrices.down)[0].shape[-1]
        check_precision(PRECISIONS[0], rows.shape[1], width, self._activation, bias)
        if matrices.up_a is not None or matrices.down_a is not None:
            raise refusal("the experts have adapters (LoRA), which its GEMMs do not add")
        dtypes = {"up_scales": torch.float32, "down_scales": torch.float32}
        for name in Projections._fields:
            if getattr(matrices, f"{name}_scales") is not None:
                dtypes[name] = FP8_DTYPE
            elif tensors_of(getattr(matrices, name))[0].dtype == torch.float32:
                dtypes[name] = torch.float32
        require_fit(matrices, rows, count, self._units_per_width, dtypes)

    def _cast_both(
        self, matrices: Matrices, dtype: torch.dtype, plain: bool, transposed: bool
    ) -> list[Projections | None]:
        pairs = [
            self._cast(matrices, name, dtype, plain, transposed) for name in Projections._fields
        ]
        return [up and down and Projections(up, down) for up, down in zip(*pairs, strict=True)]

    def _cast(
        self, matrices: Matrices, name: str, dtype: torch.dtype, plain: bool, transposed: bool
    ) -> tuple[Fp8Matrices | None, Fp8Matrices | None]:
        field, scales = getattr(matrices, name), getattr(matrices, f"{name}_scales")
        parts = [
            self.pack(part if scales is not None or part.dtype == dtype else part.to(dtype))
            for part in tensors_of(field)
        ]
        values = Stack(parts) if isinstance(field, Parts) else parts[0]
        if scales is not None:
            stored = Fp8Matrices(values, self.pack(scales))
            return stored if plain else None, emulated.transpose(stored) if transposed else None
        casts = kernels if self._fuses else emulated
        if plain:
            return casts.cast_matrices(values, transposed)
        return None, casts.cast_transposed(values)


def _joined(own: Fp8Matrices, slots: Fp8Matrices) -> Fp8Matrices:
    assert isinstance(slots.values, Tensor)
    parts = own.values.tensors if isinstance(own.values, Stack) else [own.values]
    return Fp8Matrices(Stack([*parts, slots.values]), torch.cat([own.scales, slots.scales]))


class Fp8Gemms(Gemms[Fp8Segments | EmulatedSegments]):
    source: Fp8Source
    _arrives_cast = False  # the rows did, and so will their gradient

    def _unfused(self, got: Dispatched, width: int, choices: Choices) -> EmulatedSegments:
        assert isinstance(choices.activation, str)
        return EmulatedSegments(got, width, choices.activation)

    def _fused(self, got: Dispatched, schedule: Schedule, activation: str) -> Fp8Segments:
        row_index = got.row_index if isinstance(got, Gathered) else None
        return Fp8Segments(schedule, activation, row_index)

    def up(
        self, got: Dispatched, use: Projections, keep_pre: bool, join: Join | None = None
    ) -> tuple[Fp8Rows, Saved]:
        self._arrives_cast = got.scales is not None
        weights = got.row_weights if isinstance(got, Gathered) else got.weights
        rows = self._in_fp8(got.tokens, self._arrives_cast)
        hidden, pre = self.segments.up(rows, use.up, self.source.pack(weights), keep_pre, join)
        return hidden, Saved(pre, weights, rows=rows.values, scales=rows.scales)

    def down(
        self, hidden: Fp8Rows, saved: Saved, use: Projections, join: Join | None = None
    ) -> Tensor:
        return self.segments.down(hidden, use.down, join)

    def backward(
        self,
        incoming: Incoming,
        saved: Saved,
        matrices: Matrices,
        needs: dict[str, bool],
        grads: WeightGrads,
    ) -> Gradients:
        assert saved.pre is not None
        segments, pack = self.segments, self.source.pack
        use = self.source.operands(matrices, incoming.grad, transposed=True)
        pre, weights = pack(saved.pre), pack(saved.weights)
        with incoming.rows_gradient() as (arrived, join):
            grad = self._in_fp8(arrived, self._arrives_cast)
            grad_pre, grad_weights, hidden, pre_factor = segments.down_backward(
                grad, use.down, pre, weights, needs["down"], needs["up"], join
            )
            if hidden is not None:
                grads.multiply("down", grad, hidden)
        del grad, hidden
        hook = incoming.start_rows()
        grad_rows = segments.up_backward(grad_pre, use.up) if needs["rows"] else None
        del use, grad_pre
        by_row = self._for_inputs((grad_rows, grad_weights if needs["weights"] else None))
        resent = None if hook is None else hook()
        if pre_factor is not None:
            if resent is not None:
                rows = self._in_fp8(resent, is_stand_in=False)
            else:
                assert saved.rows is not None and saved.scales is not None
                rows = Fp8Rows(pack(saved.rows), pack(saved.scales))
            grads.multiply("up", pre_factor, rows)
        return by_row

    def _in_fp8(self, rows: Tensor, is_stand_in: bool) -> Fp8Rows:
        """`is_stand_in` says that the tensor has no values of its own to fall back on."""
        if self.connection is not None:
            if not rows.shape[0]:  # with static shapes the GEMMs still run, and read row 0's scales
                rows = rows.new_zeros(1, rows.shape[1])
            return kernels.cast_tokens(self.source.pack(rows))
        if (carried := carried_by(rows)) is None and is_stand_in:
            raise InvalidInput(
                "a hook has replaced the FP8 experts' rows or their gradient, which have no values "
                "of their own; register it on the experts' module itself, or leave it out"
            )
        values, scales = emulated.cast_rows(rows) if carried is None else carried
        return Fp8Rows(self.source.pack(values), self.source.pack(scales))
