"""The built-in experts apart from their parameters, and the choice of the fused or eager path."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from ep_layers import _torch_internals as internals
from ep_layers.choices import ACTIVATIONS, PRECISIONS
from ep_layers.errors import InvalidInput
from ep_layers.modules.experts.activations import Activation
from ep_layers.modules.experts.chunk_weights import ChunkWeights
from ep_layers.modules.experts.eager import Redispatch
from ep_layers.modules.experts.fused import run_experts
from ep_layers.modules.experts.gather import Gathered
from ep_layers.modules.experts.kernel_choice import (
    note_emulation,
    runs_hopper_kernels,
    unsupported_in_fp8,
    unsupported_reason,
)
from ep_layers.modules.experts.loan import Loan
from ep_layers.modules.experts.matrices import Matrices, Parts, tensors_of
from ep_layers.modules.experts.operands import Choices
from ep_layers.modules.experts.routed import Routed
from ep_layers.modules.experts.weight_casts import CallCasts, WeightCasts
from ep_layers.plan import Dispatched
from ep_layers.validation import check_choice, check_flag


class GroupedExperts(nn.Module):
    """Experts that run as grouped GEMMs on whatever tensors a subclass's `matrices` gives."""

    precision: str | None = None  # of the GEMMs' operands, unless that is the rows' dtype

    def _configure(
        self, rank: int, activation: Activation, fused: bool | None, num_sms: int | None
    ) -> None:
        if fused is not None:
            check_flag("fused", fused)
        self._rank, self.activation, self.fused, self.num_sms = rank, activation, fused, num_sms

    def matrices(self) -> Matrices:
        """This rank's tensors as they are now. Each call reads them once, inside `forward`."""
        raise NotImplementedError

    @property
    def _width(self) -> int:
        raise NotImplementedError

    def _weight_casts(self) -> WeightCasts | None:
        raise NotImplementedError

    def forward(
        self,
        got: Dispatched | Routed,
        redispatch: Redispatch | None = None,
        chunk_weights: ChunkWeights | None = None,
        loan: Loan | None = None,
    ) -> Tensor:
        """The rows [N, H] for combine, in the tokens' dtype and already weighted.

        For `Gathered` rows and `Routed` tokens it returns the tokens' sums [T, H] instead.

        Args:
            redispatch: starts the dispatch again and returns a hook that gives `got.tokens`.
                The rows are then not kept: each backward calls it once, on every rank.
            chunk_weights: one object for all chunks of a call, so that they share one gradient.
            loan: has the experts of the segments that follow this rank's own.
        """
        self._note_forward(got.tokens)
        matrices = self._matrices(got.tokens.dtype, chunk_weights)
        passes_on = () if chunk_weights is None else chunk_weights.begin_chunk()
        casts = None if self.precision is None else self._call_casts(chunk_weights)
        out, *passed = self._compute(got, matrices, redispatch, passes_on, loan, casts)
        if chunk_weights is not None:
            chunk_weights.matrices = matrices._replace(**dict(zip(passes_on, passed, strict=True)))
        return out

    def can_gather(self, x: Tensor, num_rows: int) -> bool:
        """Whether `forward` takes up to `num_rows` rows that are `Gathered` from x [T, H]."""
        return self._can_fuse(x, num_rows)

    def can_join(self, x: Tensor) -> bool:
        """Whether the GEMMs for tokens like x [T, H] can run beside their transfers."""
        return self.can_gather(x, 0) and runs_hopper_kernels(x.device)

    def has_user_hooks(self) -> bool:
        """Such a hook expects rows, where ours and FSDP2's attend only to the parameters."""
        homes = (getattr(hook, "__module__", "") for hook in internals.all_forward_hooks(self))
        return not all(str(home).startswith(("ep_layers.", "torch.distributed.")) for home in homes)

    def _note_forward(self, rows: Tensor) -> None:
        pass

    def _can_fuse(self, rows: Tensor, num_rows: int) -> bool:
        return self.fused is not False and self._unsupported_reason(rows, num_rows) is None

    def _unsupported_reason(
        self, rows: Tensor, num_rows: int, is_scattered: bool = False
    ) -> str | None:
        """PyTorch's grouped GEMM takes one tensor, so for several any fused kernels are better."""
        if not isinstance(self.activation, str):
            return f"the activation is none of {list(ACTIVATIONS)}"
        if self.precision is not None:
            return unsupported_in_fp8(rows, self._width, num_rows)
        return unsupported_reason(rows, self._width, num_rows, bool(self.fused) or is_scattered)

    def _matrices(self, dtype: torch.dtype, chunk_weights: ChunkWeights | None) -> Matrices:
        if chunk_weights is not None and chunk_weights.matrices is not None:
            return chunk_weights.matrices
        matrices = self.matrices()
        # Under autocast, FP8 copies are made from the parameters, so no 16-bit one is kept.
        if self.precision is None or tensors_of(matrices.down)[0].dtype != torch.float32:
            matrices = matrices.for_rows(dtype)
        if chunk_weights is not None:
            chunk_weights.matrices = matrices
        return matrices

    def _call_casts(self, chunk_weights: ChunkWeights | None) -> CallCasts:
        if chunk_weights is None:
            return CallCasts(self._weight_casts(), 1)
        if chunk_weights.casts is None:
            chunk_weights.casts = CallCasts(self._weight_casts(), chunk_weights.num_chunks)
        return chunk_weights.casts

    def _compute(
        self,
        got: Dispatched | Routed,
        matrices: Matrices,
        redispatch: Redispatch | None,
        passes_on: tuple[str, ...],
        loan: Loan | None,
        casts: CallCasts | None,
    ) -> tuple[Tensor, ...]:
        """The output rows, and then the matrices that `passes_on` names."""
        is_scattered = loan is not None or Parts in (type(matrices.up), type(matrices.down))
        # Both paths build the same gradients and make the same transfers, so ranks need not agree.
        fuses, reason = isinstance(got, Gathered), None
        if not fuses and self.fused is not False:
            reason = self._unsupported_reason(got.tokens, len(got.tokens), is_scattered)
            if reason is not None and self.fused:
                raise InvalidInput(
                    f"fused is True on rank {self._rank}, but {reason}; leave fused unset"
                )
            fuses = reason is None
        if casts is not None and not fuses:
            note_emulation(reason or "fused is False")
        run = torch.compiler.disable(run_experts) if torch.compiler.is_compiling() else run_experts
        choices = Choices(self.activation, fuses, is_scattered, self.num_sms, casts)
        return run(got, matrices, choices, redispatch, passes_on, loan)


class ForeignExperts(GroupedExperts):
    """Experts whose parameters belong to another module. This one has no state.

    Args:
        read: gives the tensors, for each call anew.
        width: I.
        rank: this one's, for errors.
        activation: one of those that `Experts` takes, or a function with no parameters from
            pre-activations [N, P] to [N, I], which rules out the fused kernels.
        fused: True for the fused kernels or an error, False for eager PyTorch, None to choose.
        num_sms: the most SMs that a fused kernel occupies. None is all of them.
        precision: what `check_precision` has returned. Stored FP8 weights need one.
        casts: where FP8 copies of the weights may be kept between calls.
    """

    def __init__(
        self,
        read: Callable[[], Matrices],
        width: int,
        rank: int,
        *,
        activation: Activation = "swiglu",
        fused: bool | None = None,
        num_sms: int | None = None,
        precision: str | None = None,
        casts: WeightCasts | None = None,
    ) -> None:
        super().__init__()
        if isinstance(activation, str) and activation not in ACTIVATIONS:
            raise InvalidInput(
                f"activation is {activation!r}, but must be a function or one of "
                f"{list(ACTIVATIONS)}"
            )
        self._configure(rank, activation, fused, num_sms)
        self._read, self._given_width, self._casts = read, width, casts
        if precision is not None:
            self.precision = check_choice("precision", precision, PRECISIONS)

    def matrices(self) -> Matrices:
        return self._read()

    @property
    def _width(self) -> int:
        return self._given_width

    def _weight_casts(self) -> WeightCasts | None:
        return self._casts

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """The tensors that a call's gradients go to. A parent's `parameters` does not see them."""
        return (part for part in self.matrices().flat() if part is not None)  # type: ignore[misc]
