"""The parameters' gradients of one backward pass: where each goes, and when its GEMM runs."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep_layers.errors import InvalidInput
from ep_layers.kernels.experts.fp8 import Fp8Factor, Fp8Rows, Fp8Segments
from ep_layers.kernels.experts.segments import Rows, Segments
from ep_layers.kernels.experts.stack import Stack
from ep_layers.modules.experts.eager import EagerSegments
from ep_layers.modules.experts.emulated import EmulatedSegments
from ep_layers.modules.experts.grouped_gemm import write_product
from ep_layers.modules.experts.loan import GradPair, Loan
from ep_layers.modules.experts.matrices import SMALL_FIELDS, Matrices, Parts, shape_of, tensors_of
from ep_layers.transport.peer.inflight import packed

AnySegments = Segments | EagerSegments | Fp8Segments | EmulatedSegments
Factor = Rows | Fp8Rows | Fp8Factor

_LONG_SEGMENT = 4096
_RESULTS_AT_A_TIME = 2**22  # about as many as a whole GPU's accumulators hold


class _Job(NamedTuple):
    name: str
    left: Any  # factors of the kind that the segments take
    right: Any
    out: Tensor | Stack | None  # None: the GEMM makes its own
    adds: bool
    first_segment: int = 0


class WeightGrads:
    """Collects the gradients of `matrices`, which are this rank's own.

    Args:
        totals: The later chunks' gradients, to which this chunk's are added in place.
        counts: The segments' lengths on the host, if cuBLAS may take the longest.
        defers: The GEMMs wait for `finish`, with their memory allocated.
    """

    def __init__(
        self,
        segments: AnySegments,
        matrices: Matrices,
        totals: dict[str, Tensor],
        loan: Loan | None,
        counts: Tensor | None,
        is_gathered: bool,
        defers: bool,
    ) -> None:
        self._segments, self._matrices, self._totals, self._loan = segments, matrices, totals, loan
        self._counts, self._is_gathered = counts, is_gathered
        self._defers = defers or loan is not None
        self._num_own = shape_of(matrices.down)[0]
        self._jobs: list[_Job] = []
        self._slots: dict[str, Tensor] = {}
        self._results: dict[str, Tensor | Stack] = {}
        self._unpaid = [("up", *SMALL_FIELDS), ("down",)]

    @property
    def is_pending(self) -> bool:
        return bool(self._jobs) or self._loan is not None

    def multiply(self, name: str, left: Factor, right: Factor) -> None:
        """A field's gradient is leftᵀ × right over each segment."""
        field = getattr(self._matrices, name)
        out: Tensor | Stack | None
        adds = True
        if isinstance(field, Parts) and field.grads is not None:
            out = _checked(name, field.grads.buffers(), field.tensors)
        elif name in self._totals:
            out = packed(self._totals[name])
        elif isinstance(self._segments, Segments | EagerSegments):
            assert isinstance(left, Rows) and isinstance(right, Rows)
            out, adds = self._segments.new_weight_grad(left, right, self._num_own), False
        else:
            out, adds = self._new_grad(shape_of(field), tensors_of(field)[0].dtype), False
        job = _Job(name, left, right, out, adds)
        if not self._defers:
            self._results[name] = self._run(job)
            return
        self._jobs.append(job)
        if self._loan is not None:
            assert out is not None
            shape = len(self._segments.offsets) - self._num_own, *out.shape[1:]
            slots = self._slots[name] = self._new_grad(shape, out.dtype)
            self._jobs.append(_Job(name, left, right, slots, False, self._num_own))

    def put(self, name: str, grad: Tensor) -> None:
        """A small field's gradient, for all segments."""
        if self._loan is not None:
            grad, self._slots[name] = grad[: self._num_own], grad[self._num_own :]
        self._results[name] = grad

    def drop(self) -> None:
        """After a failure. `finish` must still be called, or again, for a loan's sake."""
        self._jobs, self._slots, self._results = [], {}, {}

    def finish(self) -> None:
        """Run what was deferred. With a loan, the last GEMM hides the other gradients' trip."""
        if (loan := self._loan) is None:
            self._run_jobs(Matrices._fields)
            return
        hooks: list[Callable[[], None]] = []
        try:
            while self._unpaid:
                hooks.append(loan.repay(self._run_jobs(self._unpaid[0])))
                del self._unpaid[0]
        finally:
            for hook in hooks:
                hook()

    def flat(self, needs: dict[str, bool]) -> list[Tensor | None]:
        """What autograd gets, in the order of `Matrices.flat`."""
        grads: list[Tensor | None] = []
        for name in *SMALL_FIELDS, "up", "down":
            field, result = getattr(self._matrices, name), self._results.get(name)
            if isinstance(field, Parts) and field.grads is not None and needs[name]:
                grads += field.grads.stand_ins()
            elif isinstance(result, Tensor):
                grads += Stack(field.tensors).split(result) if type(field) is Parts else [result]
            else:
                grads += [None] * len(tensors_of(field))
        return grads

    def _new_grad(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """With no rows, no kernel writes it."""
        like = self._segments.offsets
        return (like.new_empty if self._segments.num_rows else like.new_zeros)(shape, dtype=dtype)

    def _run_jobs(self, names: Sequence[str]) -> list[GradPair]:
        """Complete these fields' gradients, and return those that a loan must repay."""
        for job in self._jobs:
            if job.name in names:
                self._results.setdefault(job.name, self._run(job))  # the slots' job is the second
        self._jobs = [job for job in self._jobs if job.name not in names]
        lent = [(self._results[name], self._slots[name]) for name in names if name in self._slots]
        return [(own.tensors if isinstance(own, Stack) else [own], slots) for own, slots in lent]

    def _run(self, job: _Job) -> Tensor | Stack:
        segments, (_, left, right, out, adds, first) = self._segments, job
        if isinstance(segments, EagerSegments):
            return segments.weight_grad(left, right, out, adds, first)
        assert out is not None
        if not isinstance(segments, Segments):
            return segments.weight_grad(left, right, out, adds, first)
        # One block sums a whole tile. A segment so long that one of its tiles outlasts a block's
        # even share of all the work goes to cuBLAS, which splits the sum.
        size = left.values.shape[1] * right.values.shape[1]
        longest = max(segments.num_rows * size // _RESULTS_AT_A_TIME, _LONG_SEGMENT)
        lengths = []
        if self._counts is not None and longest < segments.num_rows and job.name in ("up", "down"):
            lengths = self._counts.tolist()
        is_padded = not self._is_gathered and sum(lengths) != segments.num_rows
        if not lengths or max(lengths) <= longest or is_padded:
            return segments.weight_grad(left, right, out, adds, first)
        segments.weight_grad(left, right, out, adds, first, longest)
        ends = list(itertools.accumulate(lengths, initial=0))[first:]
        for matrix, (start, end) in zip(out.unbind(), itertools.pairwise(ends), strict=False):
            if end - start > longest:
                write_product(matrix, left.between(start, end).mT, right.between(start, end), adds)
        return out


def _checked(name: str, buffers: Sequence[Tensor], tensors: Sequence[Tensor]) -> Stack:
    """The kernels take bare addresses, so they would write out of bounds rather than fail."""
    like = tensors[0]
    dtypes = [like.dtype, torch.promote_types(like.dtype, torch.float32)]
    have = [(part.shape, part.dtype, part.device) for part in buffers]
    dtype = have[0][1] if have and have[0][1] in dtypes else dtypes[1]
    for one, wanted in itertools.zip_longest(
        have, [(t.shape, dtype, like.device) for t in tensors]
    ):
        if one != wanted:
            raise InvalidInput(
                f"a buffer for the gradient of the experts' {name} projection is {one}, but must "
                f"be {wanted}; give one for each tensor, all in {dtypes[0]} or all in {dtypes[1]}"
            )
    return Stack(buffers)
