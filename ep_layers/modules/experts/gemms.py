"""The GEMMs of one call, as the experts' autograd node sees them in any precision."""

import abc
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from ep_layers import plan_transfers
from ep_layers.backward import Gradients, Returnable
from ep_layers.dispatcher import connection_of
from ep_layers.kernels.experts.problem import MAX_ROWS, Schedule
from ep_layers.kernels.join import Join
from ep_layers.modules.experts.eager import transport_of
from ep_layers.modules.experts.gather import Gathered
from ep_layers.modules.experts.grouped_gemm import clear_spare_rows
from ep_layers.modules.experts.matrices import Matrices, shape_of, tensors_of
from ep_layers.modules.experts.operands import Choices, Source
from ep_layers.modules.experts.routed import Incoming
from ep_layers.modules.experts.weight_grads import AnySegments, WeightGrads
from ep_layers.plan import Dispatched
from ep_layers.transport.connection import Connection

SegmentsT = TypeVar("SegmentsT", bound=AnySegments)


class Saved(NamedTuple):
    pre: Tensor | None
    weights: Tensor
    row_index: Tensor | None = None
    thin_up: Tensor | None = None  # rows × up_aᵀ
    thin_down: Tensor | None = None  # hidden × down_aᵀ
    rows: Tensor | None = None
    scales: Tensor | None = None  # of the rows, if they are FP8

    def with_rows(self, rows: Tensor | None) -> "Saved":
        """With the tokens, or nothing, in place of the rows."""
        return self._replace(rows=rows, scales=None)


class Gemms(abc.ABC, Generic[SegmentsT]):
    """It holds no rows. The operands and the hidden rows are of the subclass's own types."""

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
        self.counts, self.plan, self.source = got.tokens_per_expert_cpu, got.plan, source
        self.transport, self.has_all_sms = transport_of(got), choices.num_sms is None
        self.connection = connection_of(got.dispatcher) if isinstance(got, Gathered) else None
        num_rows = expected = got.plan.num_rows if self.connection else got.tokens.shape[0]
        fuses = choices.fuses and num_rows <= MAX_ROWS  # for `Routed` tokens, N is known only now
        self.overlap = None
        # An eager GEMM may fail for lack of memory, which is best found before the transfer. But a
        # loan's transfers follow that one, on all ranks alike.
        if isinstance(got, Returnable) and (fuses or source.loan is not None):
            self.overlap = got.overlap_backward
        if not fuses:
            self.segments = self._unfused(got, tensors_of(matrices.down)[0].shape[-1], choices)
            return
        if self.counts is None and got.plan.num_tokens:
            # N is then only a bound. A rank receives about as many rows as it sends.
            expected = min(num_rows, got.plan.num_tokens * got.plan.top_k)
        per_expert = expected / shape_of(matrices.down)[0]
        offsets = got.offsets.contiguous()
        if join is not None:
            counter = join.counter()
        elif self.connection is not None:
            counter = self.connection.constants.zero(offsets)
        else:
            counter = offsets.new_zeros(1)
        schedule = Schedule(offsets, counter, num_rows, per_expert, choices.num_sms)
        assert isinstance(choices.activation, str)
        self.segments = self._fused(got, schedule, choices.activation)

    @abc.abstractmethod
    def _unfused(self, got: Dispatched, width: int, choices: Choices) -> SegmentsT: ...

    @abc.abstractmethod
    def _fused(self, got: Dispatched, schedule: Schedule, activation: str) -> SegmentsT: ...

    @abc.abstractmethod
    def up(
        self, got: Dispatched, use: Any, keep_pre: bool, join: Join | None = None
    ) -> tuple[Any, Saved]:
        """The weighted hidden rows, and all that backward needs."""

    @abc.abstractmethod
    def down(self, hidden: Any, saved: Saved, use: Any, join: Join | None = None) -> Tensor:
        """The weighted output rows."""

    @abc.abstractmethod
    def backward(
        self,
        incoming: Incoming,
        saved: Saved,
        matrices: Matrices,
        needs: dict[str, bool],
        grads: WeightGrads,
    ) -> Gradients:
        """The gradients of the rows and the route weights. The others go to `grads`."""

    def fail(self, error: RuntimeError) -> None:
        """Let the next transfer tell all ranks, if there was no memory. Any other is raised."""
        if self.transport is None:
            raise error
        self.transport.fail_next(error)

    def _for_inputs(self, by_row: Gradients) -> Gradients:
        """The gradients of the rows and their weights, as those of the node's first two inputs."""
        if self.connection is not None and any(grad is not None for grad in by_row):
            return plan_transfers.dispatch_backward(self.connection, self.plan, *by_row)
        if torch.is_anomaly_enabled():
            for grad in by_row:
                if grad is not None:
                    clear_spare_rows(grad, self.segments.offsets)
        return by_row
