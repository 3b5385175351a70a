"""A rank's experts: their parameters, and the choice between the fused and the eager path."""

import torch
from torch import Tensor, nn

from ep_layers.errors import InvalidInput
from ep_layers.modules.experts.activations import is_gated
from ep_layers.modules.experts.chunk_weights import ChunkWeights, Matrices
from ep_layers.modules.experts.eager import Redispatch, eager_experts
from ep_layers.modules.experts.fused import fused_experts
from ep_layers.modules.experts.gather import Gathered
from ep_layers.modules.experts.kernel_choice import unsupported_reason
from ep_layers.modules.sharding import ExpertModule, ExpertSharding
from ep_layers.plan import Dispatched
from ep_layers.validation import check_flag


class Experts(ExpertModule):
    """`gate_up_proj` is [E/R, 2I, H], gate rows first, and `down_proj` is [E/R, H, I].

    Every parameter of this module is split over the ranks along its first dimension.

    Args:
        activation: "swiglu", "geglu", "clamped_swiglu" or "squared_relu". The last has no gate,
            and `up_proj` [E/R, I, H] in place of `gate_up_proj`.
        bias: adds `gate_up_proj_bias` or `up_proj_bias`, and `down_proj_bias`.
        fused: True for the fused kernels or an error, False for eager PyTorch, None to choose.
        num_sms: the most SMs that a fused kernel occupies. None is all of them.
    """

    down_proj: nn.Parameter

    def __init__(
        self,
        hidden_size: int,
        width: int,
        sharding: ExpertSharding,
        *,
        activation: str = "swiglu",
        bias: bool = False,
        fused: bool | None = None,
        num_sms: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(sharding)
        gated = is_gated(activation)
        if fused is not None:
            check_flag("fused", fused)
        self.activation, self.fused, self.num_sms = activation, fused, num_sms
        up = "gate_up_proj" if gated else "up_proj"
        self._names = (up, "down_proj", f"{up}_bias", "down_proj_bias")[: 4 if bias else 2]
        count, units = len(sharding.local_experts), 2 * width if gated else width
        shapes = (units, hidden_size), (hidden_size, width), (units,), (hidden_size,)
        for name, shape in zip(self._names, shapes, strict=False):
            values = torch.empty(count, *shape, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(values))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw weights as nn.Linear does, the same ones however the experts are split."""
        if not self.down_proj.is_meta:
            self.init_each(_init_as_linear)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}, bias={len(self._names) > 2}, fused={self.fused}"

    def forward(
        self,
        got: Dispatched,
        redispatch: Redispatch | None = None,
        chunk_weights: ChunkWeights | None = None,
    ) -> Tensor:
        """The rows [N, H] for combine, in the tokens' dtype and already weighted.

        For `Gathered` rows it returns the tokens' sums [T, H] instead.

        Args:
            redispatch: starts the dispatch again and returns a hook that gives `got.tokens`.
                The rows are then not kept: each backward calls it once, on every rank.
            chunk_weights: one object for all chunks of a call, so that they share one gradient.
        """
        self.usage.note_forward(got.tokens)
        matrices = self._matrices(got.tokens.dtype, chunk_weights)
        passes_on = () if chunk_weights is None else chunk_weights.begin_chunk()
        out, *passed = self._compute(got, matrices, redispatch, passes_on)
        if chunk_weights is not None:
            chunk_weights.matrices = matrices._replace(**dict(zip(passes_on, passed, strict=True)))
        return out

    def can_gather(self, x: Tensor, num_rows: int) -> bool:
        """Whether `forward` takes up to `num_rows` rows that are `Gathered` from x [T, H]."""
        return self.fused is not False and self._unsupported_reason(x, num_rows) is None

    def _unsupported_reason(self, rows: Tensor, num_rows: int) -> str | None:
        return unsupported_reason(rows, self._width, num_rows, required=bool(self.fused))

    @property
    def _width(self) -> int:
        return self.down_proj.shape[-1]

    def _matrices(self, dtype: torch.dtype, chunk_weights: ChunkWeights | None) -> Matrices:
        if chunk_weights is not None and chunk_weights.matrices is not None:
            return chunk_weights.matrices
        own = [getattr(self, name) for name in self._names]
        matrices = Matrices(*[part if part.dtype == dtype else part.to(dtype) for part in own])
        if chunk_weights is not None:
            chunk_weights.matrices = matrices
        return matrices

    def _compute(
        self,
        got: Dispatched,
        matrices: Matrices,
        redispatch: Redispatch | None,
        passes_on: tuple[str, ...],
    ) -> tuple[Tensor, ...]:
        """The output rows, and then the matrices that `passes_on` names."""
        rows, gathers = got.tokens, isinstance(got, Gathered)
        if self.fused is not False or gathers:
            reason = None if gathers else self._unsupported_reason(rows, len(rows))
            if reason is not None and self.fused:
                raise InvalidInput(
                    f"fused is True on rank {self.sharding.rank}, but {reason}; leave fused unset"
                )
            # Both paths build the same gradients and make the same transfers, so ranks need not
            # agree on the choice.
            if reason is None:
                run = fused_experts
                if torch.compiler.is_compiling():
                    run = torch.compiler.disable(run)
                return run(got, matrices, self.activation, redispatch, passes_on, self.num_sms)
        with torch.autocast(rows.device.type, enabled=False):
            return eager_experts(got, matrices, self.activation, redispatch, passes_on)


def _init_as_linear(name: str, weight: Tensor) -> None:
    if name.endswith("_bias"):
        weight.zero_()
    else:
        bound = weight.shape[-1] ** -0.5
        weight.uniform_(-bound, bound)
