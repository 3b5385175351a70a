"""One call's GEMMs in blockwise FP8, on Hopper's kernels or emulated.

Rows and gradients normally arrive in FP8, behind stand-ins. Any others are cast here, to the same
bits. Forward reads the weights' plain copy and backward the transposed one.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ep_layers import plan_transfers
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
from ep_layers.modules.experts.weight_grads import WeightGrads
from ep_layers.plan import Dispatched
from ep_layers.transport.fp8 import FP8_DTYPE, carried_by


class Projections(NamedTuple):
    up: Fp8Matrices
    down: Fp8Matrices


class Fp8Source(Source):
    def __init__(self, num_segments: int, choices: Choices, loan: Loan | None) -> None:
        super().__init__(num_segments, choices, loan)
        assert choices.casts is not None
        self._casts, self._activation = choices.casts, choices.activation

    def operands(self, own: Matrices, rows: Tensor, transposed: bool = False) -> Projections:  # type: ignore[override]
        """With a loan, this borrows its slots, and casts them too unless they are stored so."""
        num_own = self._num_segments if self.loan is None else shape_of(own.down)[0]
        self._require_fit(own, rows, num_own)
        # Whether a cast runs may differ between a pass and its recompute.
        with selective_checkpoint.unseen():
            lent = None
            if self.loan is not None:
                lent = self.loan.borrow(own)
                self._require_fit(lent, rows, self._num_segments - num_own)
            projections = []
            for name in Projections._fields:
                cast = functools.partial(self._cast, own, name, rows.dtype)
                copy = self._casts.get(name, tensors_of(getattr(own, name)), cast, transposed)
                if lent is not None:
                    slots = self._cast(lent, name, rows.dtype, not transposed, transposed)
                    copy = _joined(copy, slots[transposed])
                if self._fuses and isinstance(copy.values, Stack):
                    copy.values.table()  # now, or its launches would part a dispatch from its GEMM
                projections.append(copy)
        return Projections(*projections)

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


def _joined(own: Fp8Matrices, slots: Fp8Matrices | None) -> Fp8Matrices:
    assert slots is not None and isinstance(slots.values, Tensor)
    parts = own.values.tensors if isinstance(own.values, Stack) else [own.values]
    return Fp8Matrices(Stack([*parts, slots.values]), torch.cat([own.scales, slots.scales]))


def _rows_of(got: Dispatched) -> Dispatched:
    return got.rows if isinstance(got, Gathered) else got


class Fp8Gemms(Gemms[Fp8Segments | EmulatedSegments]):
    source: Fp8Source
    _arrives_cast = False  # the rows did, and so will their gradient

    def _unfused(self, got: Dispatched, width: int, choices: Choices) -> EmulatedSegments:
        assert isinstance(choices.activation, str)
        return EmulatedSegments(_rows_of(got), width, choices.activation)

    def _fused(self, schedule: Schedule, activation: str) -> Fp8Segments:
        return Fp8Segments(schedule, activation)

    def up(
        self, got: Dispatched, use: Projections, keep_pre: bool, join: Join | None = None
    ) -> tuple[Fp8Rows, Saved]:
        got = _rows_of(got)
        self._arrives_cast = got.scales is not None
        rows, weights = self._in_fp8(got.tokens, self._arrives_cast), self.source.pack(got.weights)
        hidden, pre = self.segments.up(rows, use.up, weights, keep_pre, join)
        return hidden, Saved(pre, got.weights, rows=rows.values, scales=rows.scales)

    def down(
        self, hidden: Fp8Rows, saved: Saved, use: Projections, join: Join | None = None
    ) -> Tensor:
        return self.segments.down(hidden, use.down, join)

    def from_output(self, grad: Tensor) -> Tensor:
        if self.connection is None:
            return grad
        return plan_transfers.combine_backward(self.connection, self.plan, grad)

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
        if (carried := carried_by(rows)) is None and is_stand_in:
            raise InvalidInput(
                "a hook has replaced the FP8 experts' rows or their gradient, which have no values "
                "of their own; register it on the experts' module itself, or leave it out"
            )
        values, scales = emulated.cast_rows(rows) if carried is None else carried
        return Fp8Rows(self.source.pack(values), self.source.pack(scales))
