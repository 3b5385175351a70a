"""A rank's SwiGLU experts."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ep_layers.errors import InvalidInput
from ep_layers.modules.grouped import segment_linear
from ep_layers.modules.sharding import ExpertSharding
from ep_layers.plan import Dispatched


class Experts(nn.Module):
    """`gate_up_proj` is [E/R, 2I, H], gate rows first, and `down_proj` is [E/R, H, I].

    Every parameter of this module is split over the ranks along its first dimension.
    """

    def __init__(
        self,
        hidden_size: int,
        width: int,
        sharding: ExpertSharding,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.sharding = sharding
        count = len(sharding.local_experts)
        self.gate_up_proj = nn.Parameter(
            torch.empty(count, 2 * width, hidden_size, device=device, dtype=dtype)
        )
        self.down_proj = nn.Parameter(
            torch.empty(count, hidden_size, width, device=device, dtype=dtype)
        )
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw weights as nn.Linear does, the same ones however the experts are split.

        The global generator gives one number, from which each expert's own is seeded.
        """
        if self.gate_up_proj.is_meta:
            return
        seed = int(torch.randint(2**62, (), device="cpu"))
        generator = torch.Generator(self.gate_up_proj.device)
        for slot, expert in enumerate(self.sharding.local_experts):
            generator.manual_seed(seed + expert)
            for weight in self.gate_up_proj, self.down_proj:
                bound = weight.shape[-1] ** -0.5
                weight[slot].uniform_(-bound, bound, generator=generator)

    def forward(self, got: Dispatched) -> Tensor:
        """The rows [N, H] for combine, in the tokens' dtype and already weighted."""
        rows, dtype = got.tokens, got.tokens.dtype
        width = self.down_proj.shape[-1]
        linear = segment_linear(rows, width, got.offsets, got.tokens_per_expert_cpu)
        with torch.autocast(rows.device.type, enabled=False):
            gate, up = linear(rows, self.gate_up_proj.to(dtype)).chunk(2, dim=-1)
            # Weighting here, not in combine, spares keeping the output rows for backward.
            hidden = (F.silu(gate) * up * got.weights[:, None]).to(dtype)
            return linear(hidden, self.down_proj.to(dtype))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            for name in self._parameters:
                destination[prefix + name] = self.sharding.to_global(destination[prefix + name])

    def _load_from_state_dict(  # type: ignore[override]
        self, state_dict: dict[str, Any], prefix: str, *args: Any
    ) -> None:
        parts = {}
        for name, parameter in self.named_parameters(recurse=False):
            key = prefix + name
            if isinstance(value := state_dict.get(key), Tensor):
                if value.shape[1:] != parameter.shape[1:]:
                    shape = [self.sharding.num_experts, *parameter.shape[1:]]
                    raise InvalidInput(
                        f"{key} has shape {list(value.shape)}, but this layer's is {shape}; "
                        "build the layer with the sizes that were saved"
                    )
                parts[key] = self.sharding.to_local(value, key)
        super()._load_from_state_dict(state_dict | parts, prefix, *args)
