"""DistributedDataParallel around layers whose experts differ from rank to rank.

DDP averages the dense gradients over all of its ranks. An expert's gradient is the sum over the
R ranks that send it tokens, so dividing by R and averaging over its replicas gives the same mean.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ep_layers import _torch_internals as internals
from ep_layers.errors import InvalidInput
from ep_layers.modules.sharding import ExpertModule, experts_of, is_dtensor
from ep_layers.training import reducer
from ep_layers.training.model import check_module, senders_of, split_experts
from ep_layers.training.reducer import GradientHooks, hooks_of
from ep_layers.validation import check_group

Model = TypeVar("Model", bound=nn.Module)

live_ddps: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()  # those with experts


def prepare_ddp(
    model: Model, *, expert_dp_group: dist.ProcessGroup | dist.DeviceMesh | None = None
) -> Model:
    """Keep DDP away from the experts, and reduce their gradients separately. Every rank calls.

    Call it before you wrap the model in `DistributedDataParallel`.

    Args:
        model: Any module that holds layers. Its weights must not be on the meta device.
        expert_dp_group: A process group or 1-D `DeviceMesh` of the ranks with the same experts as
            this one, which all get the first one's expert weights. Leave it out where DDP's group
            is the expert-parallel group itself.

    Returns:
        The same model.

    Raises:
        InvalidInput: If the group's ranks hold different experts, or the model is already wrapped.
    """
    if any(isinstance(part, DistributedDataParallel) for part in check_module(model).modules()):
        raise InvalidInput(
            "the model is already in DistributedDataParallel; call prepare_ddp before wrapping it"
        )
    replicas = check_group("expert_dp_group", expert_dp_group)
    if replicas is not None and replicas.size() == 1:
        replicas = None

    # A layer that holds all of its experts is an ordinary module to DDP.
    split = [experts for experts in experts_of(model) if experts.sharding.group]
    if any(is_dtensor(parameter) for experts in split for parameter in experts.parameters()):
        raise InvalidInput("the model has been through fully_shard; use that or prepare_ddp")
    for experts in split:
        if replicas is not None:
            _match_replicas(experts, replicas)
        if (hooks := hooks_of(experts)) is None:
            experts.register_forward_pre_hook(hooks := GradientHooks(experts.sharding.num_ranks))
        hooks.replicas = replicas
    if split and replicas is not None:
        reducer.attach(model)  # which may never be wrapped, if only its experts train
    return model


def adopt(ddp: DistributedDataParallel, model: nn.Module) -> None:
    """Called as DDP takes its module, which is before it broadcasts any weight."""
    # By identity, because `replicate` hands DDP a bare list of the parameters.
    owners, inside = split_experts(), experts_of(model)
    for name, parameter in model.named_parameters():
        if (experts := owners.get(id(parameter))) is not None:
            _require_prepared(ddp, name, experts, experts in inside)
    if not inside:
        return
    ours = _split_tensors(model)
    dense = internals.ddp_parameters(ddp)
    dense[:] = [parameter for parameter in dense if id(parameter) not in ours]
    if not any(parameter.requires_grad for parameter in dense):
        raise InvalidInput(
            "only the experts train, so DistributedDataParallel has nothing to do; leave it out, "
            "since prepare_ddp reduces their gradients by itself"
        )
    if ours and any(hasattr(parameter, "_in_backward_optimizers") for parameter in dense):
        raise InvalidInput(
            "DistributedDataParallel would step its optimizers inside the backward pass, before "
            "the ranks know that the experts' transfers succeeded; step after backward"
        )
    ddp.parameters_to_ignore |= _names_of(model, ours)
    for tensor in ours.values():
        internals.mark_ddp_ignored(tensor)

    for sender in senders_of(model):
        # Alone, a rank can only fail unnoticed with static shapes.
        dispatcher = sender.dispatcher
        static = dispatcher.max_recv_rows is not None or dispatcher.mode != "normal"
        if static and dispatcher.num_ranks == 1 and ddp.process_group.size() > 1:
            sender.experts.usage.replicas = [ddp.process_group]
    live_ddps.add(ddp)
    reducer.attach(ddp)


def broadcast_all_but_experts(
    stock: Callable[..., None],
    module: nn.Module,
    process_group: dist.ProcessGroup,
    broadcast_bucket_size: int,
    src: int,
    params_and_buffers_to_ignore: Iterable[str],
    *args: Any,
    **kwargs: Any,
) -> None:
    """Lightning broadcasts a model without DDP, before it validates, tests or predicts."""
    ignored = {*params_and_buffers_to_ignore, *_names_of(module, _split_tensors(module))}
    stock(module, process_group, broadcast_bucket_size, src, ignored, *args, **kwargs)


def _split_tensors(model: nn.Module) -> dict[int, Tensor]:
    split = [experts for experts in experts_of(model) if experts.sharding.group]
    return {id(tensor): tensor for experts in split for tensor in _tensors(experts).values()}


def _names_of(model: nn.Module, tensors: dict[int, Tensor]) -> set[str]:
    """DDP finds names in two ways, which differ where a wrapper renames its parameters."""
    names = {name for name, tensor in _tensors(model).items() if id(tensor) in tensors}
    for prefix, module in model.named_modules(remove_duplicate=False):
        own = module.named_parameters(recurse=False, remove_duplicate=False)
        names |= {f"{prefix}.{name}" for name, parameter in own if id(parameter) in tensors}
    return names


def _require_prepared(
    ddp: DistributedDataParallel, name: str, experts: ExpertModule, inside: bool
) -> None:
    num_ranks, hooks = experts.sharding.num_ranks, hooks_of(experts)
    if hooks is None or not inside:
        raise InvalidInput(
            f"{name} is split over {num_ranks} expert-parallel ranks, and would be taken for a "
            "copy of the first rank's part; call ep_layers.prepare_ddp(model), and then wrap the "
            "model in DistributedDataParallel"
        )
    copies = 1 if hooks.replicas is None else hooks.replicas.size()
    if ddp.process_group.size() != num_ranks * copies:
        raise InvalidInput(
            f"DDP runs on {ddp.process_group.size()} ranks, but ep_group has {num_ranks} and "
            f"expert_dp_group {copies}; give prepare_ddp the expert_dp_group of all ranks that "
            "hold the same experts"
        )


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    buffers = dict(module.named_buffers(remove_duplicate=False))
    return {**dict(module.named_parameters(remove_duplicate=False)), **buffers}


def _match_replicas(experts: ExpertModule, replicas: dist.ProcessGroup) -> None:
    if not (tensors := [*_tensors(experts).values()]):
        return
    device = tensors[0].device
    if device.type == "meta":
        raise InvalidInput("the model is on the meta device; give it weights before prepare_ddp")
    ours = experts.sharding.local_experts
    mine = torch.tensor([ours.start, ours.stop - 1], device=device)
    held = [torch.empty_like(mine) for _ in range(replicas.size())]
    dist.all_gather(held, mine, group=replicas)
    if not all(torch.equal(other, mine) for other in held):
        raise InvalidInput(
            f"expert_dp_group joins ranks {dist.get_process_group_ranks(replicas)}, whose first "
            f"and last experts are {[other.tolist() for other in held]}; "
            "it must join ranks that hold the same experts"
        )
    for tensor in tensors:
        dist.broadcast(tensor.detach(), group=replicas, group_src=0)
