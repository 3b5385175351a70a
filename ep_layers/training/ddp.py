"""DistributedDataParallel around layers whose experts differ from rank to rank.

DDP averages the dense gradients over all of its ranks. An expert's gradient is the sum over the
R ranks that send it tokens, so dividing by R and averaging over its replicas gives the same mean.
"""

import copy
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from ep_layers.errors import InvalidInput
from ep_layers.modules.balance import in_recompute
from ep_layers.modules.custom_experts import CustomExperts
from ep_layers.modules.experts import Experts
from ep_layers.training.model import layers_of

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Model = TypeVar("Model", bound=nn.Module)


def prepare_ddp(
    model: Model, *, expert_dp_group: "dist.ProcessGroup | DeviceMesh | None" = None
) -> Model:
    """Keep DDP away from the experts, and reduce their gradients here. Then wrap `model` in DDP.

    `expert_dp_group` holds the ranks with the same experts as this one; they all call, and get
    the first one's expert weights. Leave it out where DDP's group is the expert-parallel one.
    """
    if any(isinstance(part, DistributedDataParallel) for part in model.modules()):
        raise InvalidInput(
            "the model is already in DistributedDataParallel, which has copied rank 0's experts "
            "over the others; build it again and call prepare_ddp before wrapping it"
        )
    given: Any = expert_dp_group
    replicas = given.get_group() if hasattr(given, "get_group") else given
    if replicas is not None and not isinstance(replicas, dist.ProcessGroup):
        raise InvalidInput(
            f"expert_dp_group is {replicas!r}, but must be a ProcessGroup or 1-D DeviceMesh "
            "that holds this rank"
        )
    if replicas is not None and replicas.size() == 1:
        replicas = None

    # A layer that holds all of its experts is an ordinary module to DDP.
    split = [layer for layer in layers_of(model).values() if layer.experts.sharding.group]
    for layer in split:
        if replicas is not None:
            _match_replicas(layer.experts, layer.router.weight.device, replicas)
        _reducer_of(layer.experts).replicas = replicas
    ours = {id(tensor) for layer in split for tensor in _tensors(layer.experts).values()}
    names = [name for name, tensor in _tensors(model).items() if id(tensor) in ours]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
        model, sorted({*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *names})
    )
    return model


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    buffers = dict(module.named_buffers(remove_duplicate=False))
    return {**dict(module.named_parameters(remove_duplicate=False)), **buffers}


def _match_replicas(
    experts: Experts | CustomExperts, device: torch.device, replicas: dist.ProcessGroup
) -> None:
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
    for tensor in _tensors(experts).values():
        dist.broadcast(tensor.detach(), group=replicas, group_src=0)


class _ExpertReducer:
    """A forward pre-hook of one Experts module, which hooks its parameters' gradients."""

    def __init__(self, num_ep_ranks: int) -> None:
        self.replicas: dist.ProcessGroup | None = None
        self._num_ep_ranks = num_ep_ranks
        self._sync = True
        self._hooked = WeakIdKeyDictionary()

    def __deepcopy__(self, memo: dict[int, Any]) -> "_ExpertReducer":
        twin = copy.copy(self)
        twin._hooked = WeakIdKeyDictionary()
        return twin

    def __call__(self, experts: nn.Module, args: Any) -> None:
        # Here, not in prepare_ddp, so as to catch parameters that were replaced or thawed since.
        for parameter in experts.parameters():
            if parameter.requires_grad and parameter not in self._hooked:
                self._hooked[parameter] = True
                parameter.register_hook(self._scale)
                parameter.register_post_accumulate_grad_hook(self._average)
        if in_recompute():
            return
        ddp = DistributedDataParallel._get_active_ddp_module()
        self._sync = ddp is None or ddp.require_backward_grad_sync
        copies = 1 if self.replicas is None else self.replicas.size()
        if ddp is not None and ddp.process_group.size() != self._num_ep_ranks * copies:
            raise InvalidInput(
                f"DDP runs on {ddp.process_group.size()} ranks, but ep_group has "
                f"{self._num_ep_ranks} and expert_dp_group {copies}; give prepare_ddp the "
                "expert_dp_group of all ranks that hold the same experts"
            )

    def _scale(self, grad: Tensor) -> Tensor:
        return grad / self._num_ep_ranks

    def _average(self, parameter: Tensor) -> None:
        # Averaging what was averaged before changes nothing, so accumulation needs no record.
        if self.replicas is None or not self._sync or parameter.grad is None:
            return
        parameter.grad.div_(self.replicas.size())
        work = dist.all_reduce(parameter.grad, group=self.replicas, async_op=True)
        torch.autograd.Variable._execution_engine.queue_callback(work.wait)


def _reducer_of(experts: Experts | CustomExperts) -> _ExpertReducer:
    for hook in experts._forward_pre_hooks.values():
        if isinstance(hook, _ExpertReducer):
            return hook
    reducer = _ExpertReducer(experts.sharding.num_ranks)
    experts.register_forward_pre_hook(reducer)
    return reducer
