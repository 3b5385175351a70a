"""Optimizer state and gradient clipping, where each rank holds only some of the experts."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from ep_layers.errors import InvalidInput
from ep_layers.modules.sharding import ExpertSharding
from ep_layers.training.model import check_layers, expert_owners

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)


def prepare_optimizer(optimizer: AnyOptimizer) -> AnyOptimizer:
    """Make the optimizer save its expert state as DTensors, and check the layers before a step.

    Without this a distributed checkpoint keeps one rank's moments for every rank's experts.
    """
    if not isinstance(optimizer, Optimizer):
        raise InvalidInput(f"optimizer is a {type(optimizer).__name__}, but must be an Optimizer")
    if _check_before_step not in optimizer._optimizer_step_pre_hooks.values():
        optimizer.register_step_pre_hook(_check_before_step)
        optimizer.register_state_dict_post_hook(_save_whole)
        optimizer.register_load_state_dict_pre_hook(_load_own_part)
    return optimizer


def _parameters(groups: list[dict[str, Any]]) -> list[Any]:
    return [parameter for group in groups for parameter in group["params"]]


def _check_before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return
    owners = expert_owners()
    check_layers(owners[id(p)] for p in _parameters(optimizer.param_groups) if id(p) in owners)


def _expert_entries(
    optimizer: Optimizer, state_dict: dict[str, Any]
) -> Iterator[tuple[dict[str, Any], str, ExpertSharding]]:
    """Where the state dict holds a tensor with a row for each expert: (its dict, its key, ...)."""
    # The inner dicts are the optimizer's or the caller's own, so replace them by copies.
    states = state_dict["state"] = dict(state_dict["state"])
    owners = expert_owners()
    keys = _parameters(state_dict["param_groups"])
    for key, parameter in zip(keys, _parameters(optimizer.param_groups), strict=False):
        if id(parameter) in owners and key in states:
            state = states[key] = dict(states[key])
            for name, value in state.items():
                if isinstance(value, Tensor) and value.dim() == parameter.dim():
                    yield state, name, owners[id(parameter)].experts.sharding


def _save_whole(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    for state, name, sharding in _expert_entries(optimizer, state_dict):
        state[name] = sharding.to_global(state[name])


def _load_own_part(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    for state, name, sharding in _expert_entries(optimizer, state_dict):
        state[name] = sharding.to_local(state[name], f"the experts' optimizer state {name!r}")


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    *,
    pp_mesh: "DeviceMesh | dist.ProcessGroup | None" = None,
) -> Tensor:
    """Clip by the 2-norm of the whole model's gradient, and return that norm. All ranks call.

    Experts count once each, and so do the other parameters, whose gradients must already be
    averaged over the ranks. `pp_mesh` joins the stages of a pipeline.
    """
    if not max_norm >= 0:
        raise InvalidInput(f"max_norm is {max_norm!r}, but must be at least 0")
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    owners = expert_owners()
    by_group: dict[dist.ProcessGroup | None, list[Tensor]] = {}
    for parameter in dict.fromkeys(parameters):
        owner = owners.get(id(parameter))
        # A group is listed even if this rank has no gradient for it: the others may have.
        grads = by_group.setdefault(None if owner is None else owner.experts.sharding.group, [])
        if parameter.grad is not None:
            grads.append(parameter.grad)

    stages: Any = pp_mesh
    wide = any(parameter.dtype == torch.float64 for parameter in parameters)
    device = parameters[0].device if parameters else getattr(stages, "device_type", "cpu")
    total = torch.zeros((), dtype=torch.float64 if wide else torch.float32, device=device)
    for group, grads in by_group.items():
        squares = _sum_of_squares(grads, total)
        if group is not None:
            dist.all_reduce(squares, group=group)
        total += squares
    if stages is not None:
        dist.all_reduce(total, group=stages.get_group() if hasattr(stages, "get_group") else stages)
    norm = total.sqrt()
    torch.nn.utils.clip_grads_with_norm_(list(dict.fromkeys(parameters)), max_norm, norm)
    return norm


def _sum_of_squares(grads: list[Tensor], like: Tensor) -> Tensor:
    if any(hasattr(grad, "device_mesh") for grad in grads):
        raise InvalidInput("clip_grad_norm_ takes no DTensor parameters; use it with prepare_ddp")
    if not grads:
        return torch.zeros_like(like)
    # get_total_norm would round every norm to its gradient's dtype.
    norms = torch._foreach_norm(grads, 2, dtype=like.dtype)
    return torch.stack([norm.to(like.device) for norm in norms]).square().sum()
