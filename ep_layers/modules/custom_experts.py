"""A user's own module in the experts' place."""

from typing import Any

from torch import Tensor, nn

from ep_layers.errors import InvalidInput
from ep_layers.modules.sharding import ExpertSharding
from ep_layers.plan import Dispatched


class CustomExperts(nn.Module):
    """Runs `module`, and saves and loads its tensors [E/R, ...] as parts of tensors [E, ...]."""

    def __init__(self, module: nn.Module, sharding: ExpertSharding) -> None:
        super().__init__()
        count = len(sharding.local_experts)
        for name, value in module.state_dict().items():
            if not isinstance(value, Tensor) or value.shape[:1] != (count,):
                what = list(value.shape) if isinstance(value, Tensor) else "no tensor"
                raise InvalidInput(
                    f"the experts' {name} is {what}, but must be [{count}, ...]: stack this "
                    "rank's experts along the first dimension, so that checkpoints tell them apart"
                )
        self.module, self.sharding = module, sharding

    def reset_parameters(self) -> None:
        reset = getattr(self.module, "reset_parameters", None)
        if reset is None:
            raise InvalidInput(f"{type(self.module).__name__} has no reset_parameters; add one")
        reset()

    def forward(self, got: Dispatched) -> Tensor:
        """The rows [N, H] for combine, not yet weighted."""
        return self.module(got)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = super().state_dict(*args, **kwargs)
        if not kwargs.get("keep_vars"):
            for key in self._keys(kwargs.get("prefix", "")):
                state[key] = self.sharding.to_global(state[key])
        return state

    def _load_from_state_dict(  # type: ignore[override]
        self, state_dict: dict[str, Any], prefix: str, *args: Any
    ) -> None:
        # The module is loaded next, from this dict, which is a copy of the caller's.
        for key in self._keys(prefix):
            if isinstance(value := state_dict.get(key), Tensor):
                state_dict[key] = self.sharding.to_local(value, key)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _keys(self, prefix: str) -> list[str]:
        return list(self.module.state_dict(prefix=f"{prefix}module."))
