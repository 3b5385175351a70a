"""Expert-parallel mixture-of-experts layers for PyTorch and Megatron-Core."""

import importlib
from typing import TYPE_CHECKING, Any

from ep_layers.errors import CapacityExceeded, EPError, InvalidInput, PeerTimeout, RankMismatch

if TYPE_CHECKING:
    from ep_layers.dispatcher import Dispatcher
    from ep_layers.modules.layer import EPMoELayer
    from ep_layers.modules.router.router import Routing
    from ep_layers.plan import Dispatched, Plan
    from ep_layers.training.clipping import clip_grad_norm_
    from ep_layers.training.ddp import prepare_ddp
    from ep_layers.training.expert_bias import update_expert_bias
    from ep_layers.training.fsdp import fully_shard
    from ep_layers.training.model import (
        init_experts,
        router_stats,
        set_aux_loss_scale,
        use_dispatcher,
    )
    from ep_layers.training.optimizer import full_state_dict, prepare_optimizer
    from ep_layers.training.step import check
    from ep_layers.training.weight_reuse import reuse_weight_casts

__all__ = [
    "CapacityExceeded",
    "Dispatched",
    "Dispatcher",
    "EPError",
    "EPMoELayer",
    "InvalidInput",
    "PeerTimeout",
    "Plan",
    "RankMismatch",
    "Routing",
    "check",
    "clip_grad_norm_",
    "full_state_dict",
    "fully_shard",
    "init_experts",
    "prepare_ddp",
    "prepare_optimizer",
    "reuse_weight_casts",
    "router_stats",
    "set_aux_loss_scale",
    "update_expert_bias",
    "use_dispatcher",
]

# Imported on first use, so that the command line starts without PyTorch.
_MODULES = {
    "dispatcher": ["Dispatcher"],
    "modules.layer": ["EPMoELayer"],
    "modules.router.router": ["Routing"],
    "plan": ["Dispatched", "Plan"],
    "training.clipping": ["clip_grad_norm_"],
    "training.ddp": ["prepare_ddp"],
    "training.expert_bias": ["update_expert_bias"],
    "training.fsdp": ["fully_shard"],
    "training.model": ["init_experts", "router_stats", "set_aux_loss_scale", "use_dispatcher"],
    "training.optimizer": ["full_state_dict", "prepare_optimizer"],
    "training.step": ["check"],
    "training.weight_reuse": ["reuse_weight_casts"],
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
