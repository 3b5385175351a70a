"""A rank's built-in experts, with parameters of their own."""

from typing import Any

import torch
from torch import Tensor, nn

from ep_layers.modules.experts import fp8_state
from ep_layers.modules.experts.activations import is_gated
from ep_layers.modules.experts.base import GroupedExperts
from ep_layers.modules.experts.matrices import Matrices
from ep_layers.modules.experts.weight_casts import WeightCasts, casts_of
from ep_layers.modules.sharding import ExpertModule, ExpertSharding


class Experts(ExpertModule, GroupedExperts):
    """`gate_up_proj` is [E/R, 2I, H], gate rows first, and `down_proj` is [E/R, H, I].

    Every parameter of this module is split over the ranks along its first dimension.

    Args:
        activation: "swiglu", "geglu", "clamped_swiglu" or "squared_relu". The last has no gate,
            and `up_proj` [E/R, I, H] in place of `gate_up_proj`.
        bias: adds `gate_up_proj_bias` or `up_proj_bias`, and `down_proj_bias`.
        fused: True for the fused kernels or an error, False for eager PyTorch, None to choose.
        num_sms: the most SMs that a fused kernel occupies. None is all of them.
        precision: what `check_precision` has returned.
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
        precision: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(sharding)
        gated = is_gated(activation)
        self._configure(sharding.rank, activation, fused, num_sms)
        self.precision = precision
        up = "gate_up_proj" if gated else "up_proj"
        self._names = (up, "down_proj", f"{up}_bias", "down_proj_bias")[: 4 if bias else 2]
        count, units = len(sharding.local_experts), 2 * width if gated else width
        shapes = (units, hidden_size), (hidden_size, width), (units,), (hidden_size,)
        for name, shape in zip(self._names, shapes, strict=False):
            self._add_weight(name, (count, *shape), device, dtype)
        self.reset_parameters()

    def _add_weight(
        self,
        name: str,
        shape: tuple[int, ...],
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        self.register_parameter(name, nn.Parameter(torch.empty(shape, device=device, dtype=dtype)))

    def reset_parameters(self) -> None:
        """Draw weights as nn.Linear does, the same ones however the experts are split."""
        if not self.down_proj.is_meta:
            self.init_each(_init_as_linear)

    def extra_repr(self) -> str:
        shown = f"activation={self.activation!r}, bias={len(self._names) > 2}, fused={self.fused}"
        return shown if self.precision is None else f"{shown}, precision={self.precision!r}"

    def matrices(self) -> Matrices:
        return Matrices(*[getattr(self, name) for name in self._names])

    @property
    def _width(self) -> int:
        return self.down_proj.shape[-1]

    def _weight_casts(self) -> WeightCasts:
        return casts_of(self)

    def _note_forward(self, rows: Tensor) -> None:
        self.usage.note_forward(rows)

    def _load_from_state_dict(  # type: ignore[override]
        self, state_dict: dict[str, Any], prefix: str, *args: object
    ) -> None:
        for name in self._names[:2]:
            own = getattr(self, name)
            fp8_state.convert(state_dict, prefix + name, own, self.sharding)
        super()._load_from_state_dict(state_dict, prefix, *args)


def _init_as_linear(name: str, weight: Tensor) -> None:
    if name.endswith("_bias"):
        weight.zero_()
    else:
        bound = weight.shape[-1] ** -0.5
        weight.uniform_(-bound, bound)
