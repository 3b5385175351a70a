"""Every process-wide change to PyTorch. They are made when the first layer is built.

PyTorch's tools take each rank's parameters for copies of the other ranks'. The hooks are global,
because a program never tells us which of those tools it uses. They change nothing for a model or
an optimizer that has nothing to do with a layer.
"""

import copyreg
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.amp import GradScaler
from torch.distributed import utils as distributed_utils
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ep_layers import _torch_internals as internals
from ep_layers.errors import InvalidInput
from ep_layers.modules.registry import live_experts
from ep_layers.modules.sharding import ExpertModule
from ep_layers.training import ddp, optimizer, step, stock_clipping
from ep_layers.training.exchange import Purpose, exchange, shardings_by_group
from ep_layers.training.model import split_experts
from ep_layers.training.reducer import changing_alike, eagerly
from ep_layers.training.scope import require_no_global_statistic, scope_of


def install() -> None:
    _install_for_any_layer()
    if any(experts.sharding.group for experts in live_experts):
        _install_for_split_experts()


@functools.cache
def _install_for_any_layer() -> None:
    register_module_module_registration_hook(_on_wrapping)
    register_optimizer_step_pre_hook(_before_step)
    _wrap(Optimizer, "state_dict", _state_dict)
    _wrap(Optimizer, "load_state_dict", _load_state_dict)
    _wrap(Optimizer, "zero_grad", _zero_grad)
    _wrap(nn.Module, "zero_grad", _zero_grad)
    _wrap(GradScaler, "step", _scaler_step)


@functools.cache
def _install_for_split_experts() -> None:
    _wrap(distributed_utils, internals.BROADCAST_MODULE, ddp.broadcast_all_but_experts)
    _wrap(Optimizer, "add_param_group", _add_param_group)
    _wrap(GradScaler, "unscale_", _find_overflow)
    _wrap(GradScaler, internals.CHECK_OVERFLOW, _find_overflow)
    _wrap_body(nn.utils.clip_grad_norm_, stock_clipping.clip_grad_norm_)
    _wrap_body(nn.utils.get_total_norm, stock_clipping.get_total_norm)
    _wrap_body(nn.utils.clip_grads_with_norm_, stock_clipping.clip_grads_with_norm_)
    copyreg.pickle(nn.Parameter, _reduce_parameter)


def _wrap_body(function: Any, wrapper: Callable[..., Any]) -> None:
    """As `_wrap`, for a decorated function that programs may have imported by name already."""
    stock = function.__wrapped__
    (cell,) = (cell for cell in function.__closure__ if cell.cell_contents is stock)
    cell.cell_contents = functools.partial(eagerly(wrapper), stock)


def _wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """The method becomes `wrapper`, which gets the stock method before its own arguments."""
    stock, eager = getattr(owner, name), eagerly(wrapper)

    @functools.wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        return eager(stock, *args, **kwargs)

    setattr(owner, name, method)


def _on_wrapping(parent: nn.Module, attribute: str, child: nn.Module | None) -> None:
    if child is None:
        return
    if isinstance(parent, DistributedDataParallel) and attribute == "module":
        ddp.adopt(parent, child)
    elif attribute == "base_layer" and isinstance(child, ExpertModule) and child.sharding.group:
        if getattr(child, "takes_adapters", False):  # the transformers integration splits them
            return
        raise InvalidInput(
            f"PEFT would put an adapter on experts that are split over {child.sharding.num_ranks} "
            "ranks, and treat the ranks' different adapters as one; leave the experts out of "
            "target_modules and target_parameters, or load the model with ep_group=None"
        )


@eagerly
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        return step.before_step(optimizer)

    def checked() -> Any:
        """The passes run inside the step, as Lightning's do."""
        loss = closure()
        step.before_step(optimizer)
        return loss

    if len(args) > 1:
        return (args[0], checked, *args[2:]), kwargs
    return args, kwargs | {"closure": checked}


def _reduce_parameter(parameter: nn.Parameter) -> Any:
    """A pickle of `named_parameters()` has only this rank's experts, as a state dict's has."""
    if (experts := split_experts().get(id(parameter))) and (saves := experts.sharding.saves):
        saves.add()
    return parameter.__reduce_ex__(2)


def _add_param_group(stock: Callable[..., Any], self: Optimizer, *args: Any, **kwargs: Any) -> None:
    """The step's own check would come too late for SAM, which moves the weights outside step()."""
    stock(self, *args, **kwargs)
    require_no_global_statistic(self)


def _state_dict(stock: Callable[..., Any], self: Optimizer) -> dict[str, Any]:
    return optimizer.as_saved(self, stock(self))


def _load_state_dict(
    stock: Callable[..., Any], self: Optimizer, state_dict: dict[str, Any]
) -> None:
    stock(self, optimizer.as_loaded(self, state_dict))


def _zero_grad(
    stock: Callable[..., Any], self: Optimizer | nn.Module, *args: Any, **kwargs: Any
) -> None:
    stock(self, *args, **kwargs)
    step.after_zero_grad(self)


def _scaler_step(
    stock: Callable[..., Any], scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any
) -> Any:
    if scaler.is_enabled():  # it would take a failed transfer for an overflow, and never step
        step.before_step(optimizer, grad_scaler=True)
    return stock(scaler, optimizer, *args, **kwargs)


def _find_overflow(stock: Callable[..., Any], scaler: GradScaler, optimizer: Optimizer) -> Any:
    """An overflow in one rank's experts is every rank's. Replicas have the same gradients."""
    with changing_alike():
        result = stock(scaler, optimizer)
    if not scaler.is_enabled():
        return result
    found = internals.overflow_flags(scaler, optimizer)
    experts = (sender.experts for sender in scope_of(optimizer).senders())
    for group, sharding in shardings_by_group(experts).items():
        overflow = torch.as_tensor(sum(flag.sum().to(found[0].device) for flag in found))
        if step.is_capturing():
            torch.distributed.all_reduce(overflow, group=group)
        else:
            overflow = exchange(sharding, Purpose.UNSCALING, overflow).values()
        for flag in found:
            flag.copy_(overflow.any())
    return result
