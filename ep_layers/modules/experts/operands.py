"""The matrices that one pass's GEMMs read: this rank's own, and after them a loan's slots."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep_layers.kernels.experts.stack import Stack
from ep_layers.modules.experts.activations import Activation, is_gated
from ep_layers.modules.experts.loan import Loan
from ep_layers.modules.experts.matrices import Matrices, Parts, require_fit, shape_of, tensors_of
from ep_layers.modules.experts.weight_casts import CallCasts
from ep_layers.transport.peer.inflight import packed


class Choices(NamedTuple):
    activation: Activation
    fuses: bool  # there must then be no `unsupported_reason`
    is_scattered: bool  # a projection is in `Parts`, or has a loan's slots after it
    num_sms: int | None
    casts: CallCasts | None  # None unless the GEMMs are in FP8


class Operands(NamedTuple):
    """`Matrices` for all segments, as the GEMMs take them."""

    up: Tensor | Stack
    down: Tensor | Stack
    up_bias: Tensor | None
    down_bias: Tensor | None
    up_a: Tensor | None
    up_b: Tensor | None
    down_a: Tensor | None
    down_b: Tensor | None


class Source:
    """Gives each pass of one call its operands."""

    _has_checked = False  # backward is given tensors of the same layouts, or raises

    def __init__(self, num_segments: int, choices: Choices, loan: Loan | None) -> None:
        activation = choices.activation
        self._units_per_width = 1 + is_gated(activation) if isinstance(activation, str) else None
        self._num_segments, self._fuses, self.loan = num_segments, choices.fuses, loan
        self.pack: Callable[[Tensor], Tensor] = packed if choices.fuses else Tensor.detach

    def operands(self, own: Matrices, rows: Tensor) -> Operands:
        """With a loan, this borrows its slots. Only the small fields are copied to join them."""
        pack, fields = self.pack, list(own[: len(Operands._fields)])
        num_own = self._num_segments if self.loan is None else shape_of(own.down)[0]
        if not self._has_checked:
            require_fit(own, rows, num_own, self._units_per_width)
            self._has_checked = True
        if self.loan is not None:
            slots = self.loan.borrow(own)
            require_fit(slots, rows, self._num_segments - num_own, self._units_per_width)
            for i, (field, more) in enumerate(zip(fields, slots, strict=False)):
                if field is not None:
                    parts = [*tensors_of(field), *tensors_of(more)]  # type: ignore[arg-type]
                    fields[i] = Parts(parts) if i < 2 else torch.cat(parts)
        operands: list[Any] = [
            Stack([*map(pack, field.tensors)])
            if isinstance(field, Parts)
            else (None if field is None else pack(field))
            for field in fields
        ]
        for stack in operands[:2]:
            if self._fuses and isinstance(stack, Stack):
                stack.table()  # now, or its launches would part a dispatch from its GEMM
        return Operands(*operands)
