"""Optimizer state, where each rank holds only some of the experts.

State with a row for each expert is saved as a DTensor [E, ...]. Any other state of a split
parameter is that rank's own. It is saved as {"per_rank": a DTensor [R, ...]}, or under
"per_rank_float" if it was a Python float, and loads only on as many ranks.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from ep_layers import _torch_internals as internals
from ep_layers.errors import InvalidInput
from ep_layers.modules.registry import live_experts
from ep_layers.modules.sharding import ExpertSharding, is_dtensor, laid_out_like
from ep_layers.training.scope import parameters_of, require_separable

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)
State = TypeVar("State")

# Scalars that follow from the number of steps, and Adafactor's, which it recomputes before use.
_COMMON_SCALARS = ("step", "mu_product", "eta", "mu", "RMS")
_PER_RANK = ("per_rank", "per_rank_float")


def prepare_optimizer(optimizer: AnyOptimizer) -> AnyOptimizer:
    """Raise now, and not at its first step, if the optimizer cannot train split experts.

    Args:
        optimizer: Any `torch.optim.Optimizer`.

    Returns:
        The same optimizer.

    Raises:
        InvalidInput: If it takes a statistic over all parameters, as `LBFGS` does, or is a
            `ZeroRedundancyOptimizer` whose ranks hold different experts.
    """
    if not isinstance(optimizer, Optimizer):
        raise InvalidInput(f"optimizer is a {type(optimizer).__name__}, but must be an Optimizer")
    require_separable(optimizer)
    return optimizer


def full_state_dict(state: State) -> State:
    """Gather a state dict whole, so that one rank can save it. Every rank calls.

    Args:
        state: A model's or an optimizer's state dict, or any dicts, lists and tuples of them.

    Returns:
        The same structure, in which every DTensor is a whole tensor on the CPU. It loads at any
        expert-parallel size.
    """
    return internals.tree_map(_whole_on_host, state)


def _whole_on_host(part: object) -> object:
    if not is_dtensor(part):
        return part
    if part.dtype.itemsize > 1:
        return part.full_tensor().cpu()
    as_bytes = part.to_local().view(torch.uint8)  # gloo carries no FP8
    split = part.from_local(
        as_bytes, part.device_mesh, part.placements, shape=part.shape, stride=part.stride()
    )
    return split.full_tensor().cpu().view(part.dtype)


def as_saved(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    return _convert(optimizer, state_dict, _to_global)


def as_loaded(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    # Another optimizer's state may have any shape, as a preconditioner or a projection has.
    known = type(optimizer).__module__.startswith("torch.optim.")
    return _convert(optimizer, state_dict, functools.partial(_to_local, known))


def _convert(
    optimizer: Optimizer, state_dict: dict[str, Any], convert: Callable[..., Any]
) -> dict[str, Any]:
    """A copy, in which `convert(parameter, sharding, name, value)` gives the experts' state."""
    shardings = {id(p): each.sharding for each in live_experts for p in each.parameters()}
    parameters = parameters_of(optimizer.param_groups)
    if not any(id(parameter) in shardings for parameter in parameters):
        return state_dict
    states = dict(state_dict["state"])
    for key, parameter in zip(parameters_of(state_dict["param_groups"]), parameters, strict=False):
        if id(parameter) in shardings and key in states:
            each = functools.partial(convert, parameter, shardings[id(parameter)])
            states[key] = {
                name: internals.tree_map(functools.partial(each, name), value, is_leaf=_is_per_rank)
                for name, value in states[key].items()
            }
    return {**state_dict, "state": states}


def _is_per_rank(value: Any) -> bool:
    return isinstance(value, dict) and len(value) == 1 and next(iter(value)) in _PER_RANK


def _to_global(parameter: Tensor, sharding: ExpertSharding, name: str, value: Any) -> Any:
    if sharding.group is None or is_dtensor(parameter) or not isinstance(value, Tensor | float):
        return value
    is_float = isinstance(value, float)
    tensor = parameter.new_tensor(value, dtype=torch.float64) if isinstance(value, float) else value
    if name in _COMMON_SCALARS and tensor.numel() == 1 and tensor.dim() < parameter.dim():
        return value
    if tensor.shape[:1] == parameter.shape[:1]:
        return sharding.to_global(tensor)
    return {_PER_RANK[is_float]: sharding.to_global(tensor.to(parameter.device)[None])}


def _to_local(
    known: bool, parameter: Tensor, sharding: ExpertSharding, name: str, value: Any
) -> Any:
    what = f"the experts' optimizer state {name!r}"
    if _is_per_rank(value):
        ((kind, stacked),) = value.items()
        if len(stacked) != sharding.num_ranks:
            raise InvalidInput(
                f"{what} belongs to each of {len(stacked)} ranks, not to each expert, but there "
                f"are now {sharding.num_ranks}; resume at the expert-parallel size that saved it"
            )
        own = ExpertSharding(len(stacked), sharding.group).to_local(stacked, what)[0]
        return own.item() if kind == "per_rank_float" else own
    if not isinstance(value, Tensor) or not value.dim():
        return value
    shape = [sharding.num_experts, *parameter.shape[1:]]
    is_whole = len(value) == sharding.num_experts
    if known and value.dim() == parameter.dim() > 2:
        # A factored moment, such as Adafactor's, has dimensions of size 1.
        sizes = zip(value.shape[1:], shape[1:], strict=True)
        fits = is_whole or len(value) in (1, len(parameter))
        if not fits or any(have not in (1, want) for have, want in sizes):
            raise InvalidInput(
                f"{what} has shape {list(value.shape)}, but its parameter's is {shape}; "
                "build the model with the sizes that were saved"
            )
    if not (is_whole or is_dtensor(value)):
        return value  # from a file of this rank's own, in plain tensors
    sharding.require_whole(value, what)
    if not is_dtensor(parameter):
        return sharding.to_local(value, what)
    return laid_out_like(parameter, value) if value.shape == parameter.shape else value
