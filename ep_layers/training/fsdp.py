"""FSDP2 around layers whose experts differ from rank to rank.

A module of experts is an FSDP unit of its own, sharded only over the ranks that hold the same
experts. Its parameters become DTensors [E, ...], so checkpoints and optimizers need no help, and
FSDP never gathers more than the rank's E/R.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from ep_layers import _torch_internals as internals
from ep_layers.errors import InvalidInput
from ep_layers.modules import partial_saves
from ep_layers.modules.experts.routed import Routed
from ep_layers.modules.experts.stored import StoredExperts
from ep_layers.modules.layer import EPMoELayer
from ep_layers.modules.registry import Gathered, live_layers
from ep_layers.modules.sharding import ExpertModule, ExpertSharding, experts_of, ranks_of
from ep_layers.plan import Dispatched
from ep_layers.training.model import layers_of
from ep_layers.training.reducer import hooks_of

Block = TypeVar("Block", bound=nn.Module)

_REPLICA_DIMS = ("expert_replicate", "expert_shard")


def fully_shard(
    block: Block, *, mesh: DeviceMesh, expert_mesh: DeviceMesh, **fsdp_options: Any
) -> Block:
    """Apply FSDP2 to a block, in place. Every rank of `mesh` calls.

    Call it in place of PyTorch's: on each block, and last on the model.

    Args:
        block: Any module, which may be the layer itself. Its experts become units of their own.
        mesh: All data-parallel ranks, for the dense parameters. Two dimensions mean HSDP.
        expert_mesh: The ranks of `mesh` that hold the same experts as this one: one dimension, or
            two for HSDP. Without replicas it has size 1. It may also have the expert-parallel
            group as a further dimension.
        **fsdp_options: Those of `torch.distributed.fsdp.fully_shard`.

    Returns:
        The same block.

    Raises:
        InvalidInput: If the meshes do not fit the layers' groups, the block is already sharded or
            prepared for DDP, or an option cannot be used with split experts.
    """
    layers = layers_of(block).values()
    for name, given in ("mesh", mesh), ("expert_mesh", expert_mesh):
        if not isinstance(given, DeviceMesh) or given.get_coordinate() is None:
            raise InvalidInput(
                f"{name} is {given!r}, but must be a DeviceMesh that holds this rank"
            )
    if isinstance(block, fsdp.FSDPModule):
        raise InvalidInput(f"this {type(block).__name__} is sharded already; shard a block once")
    inspect.signature(fsdp.fully_shard).bind(block, **fsdp_options)  # before anything is changed
    waiting = [part for part in experts_of(block) if not isinstance(part, fsdp.FSDPModule)]
    grids = {}
    for experts in waiting:
        if (group := experts.sharding.group) not in grids:
            grids[group] = mesh if group is None else _grid(experts.sharding, mesh, expert_mesh)
        _require_shardable(experts, fsdp_options)

    policy = fsdp_options.get("mp_policy", fsdp.MixedPrecisionPolicy())
    # Route weights and logits stay float32.
    uncast = dataclasses.replace(policy, cast_forward_inputs=False, output_dtype=None)
    inner = fsdp_options | {"mp_policy": uncast}
    for layer in layers:
        if layer.experts in waiting:
            live_layers[layer].gathered = Gathered(mesh.device_type, policy.param_dtype)
    units = [_shard_experts(each, grids[each.sharding.group], inner) for each in waiting]
    if isinstance(block, EPMoELayer):
        # The stages of `start` outlive the call, so the layer cannot be the unit of its weights.
        for part in block.router, block.shared_expert:
            if part is not None and not isinstance(part, fsdp.FSDPModule):
                units.append(fsdp.fully_shard(part, mesh=mesh, **inner))
    factors = [_DivideFactor(each, mesh.size()) for each in units]
    if block not in waiting:
        unit = fsdp.fully_shard(block, mesh=mesh, **fsdp_options)
        # Otherwise their all-gather would start only after the dispatch, which the host waits for.
        unit.set_modules_to_forward_prefetch(units[:1] if waiting else [])
        setters = [unit.set_gradient_divide_factor, *(factor.set for factor in factors)]
        vars(unit)["set_gradient_divide_factor"] = functools.partial(_call_all, setters)
    if isinstance(block, EPMoELayer):
        fsdp.register_fsdp_forward_method(block, "start")
        block.register_forward_hook(_not_a_view, prepend=True)
    return block


class _DivideFactor:
    """`set_gradient_divide_factor` for a unit inside a block, whose gradients are a mean.

    FSDP's own would come on top of the experts' division by R. It also needs NCCL, or else is
    applied twice to a mesh of one rank.
    """

    def __init__(self, unit: fsdp.FSDPModule, num_ranks: int) -> None:
        self._num_ranks, self._multiplier = num_ranks, 1.0
        self._users_hook: Callable[[Tensor], None] | None = None
        self._set_hook = unit.set_all_reduce_hook
        vars(unit).update(set_gradient_divide_factor=self.set, set_all_reduce_hook=self._chain)

    def set(self, factor: float) -> None:
        self._multiplier = self._num_ranks / factor
        self._set_hook(self._rescale)

    def _chain(self, hook: Callable[[Tensor], None], **options: Any) -> None:
        self._users_hook = hook
        self._set_hook(self._rescale, **options)

    def _rescale(self, reduced: Tensor) -> None:
        reduced.mul_(self._multiplier)
        if self._users_hook is not None:
            self._users_hook(reduced)


def _call_all(setters: Sequence[Callable[[float], None]], factor: float) -> None:
    for setter in setters:
        setter(factor)


def _not_a_view(layer: nn.Module, args: object, y: Tensor) -> Tensor:
    """FSDP warns of an output that is a view. Nothing else holds this one's base."""
    return internals.unsafe_view(y, y.shape)


def _grid(sharding: ExpertSharding, mesh: DeviceMesh, expert_mesh: DeviceMesh) -> DeviceMesh:
    """The replicas' one or two dimensions and then "ep", whichever meshes they were cut from."""
    ours = ranks_of(sharding.group)
    groups = [group for group in expert_mesh.get_all_groups() if ranks_of(group) != ours]
    if len(groups) not in (1, 2):
        raise InvalidInput(
            f"expert_mesh has {len(groups)} dimensions besides the expert-parallel ranks {ours}, "
            "but must have 1 or 2, of the ranks that hold the same experts; a size of 1 will do"
        )
    rows: Any = ours
    for group in reversed(groups):
        gathered = [None] * group.size()
        dist.all_gather_object(gathered, rows, group=group)
        rows = gathered
    ranks = torch.tensor(rows, device="cpu")
    everyone = sorted(mesh.mesh.flatten().tolist())
    replicas = ranks[..., sharding.rank].flatten().tolist()
    if sorted(ranks.flatten().tolist()) != everyone or not _holds(expert_mesh, replicas):
        raise InvalidInput(
            f"mesh has ranks {everyone} and ep_group {ours}, but expert_mesh has "
            f"{expert_mesh.mesh.tolist()}; it must join all that hold the same experts"
        )
    names = (*_REPLICA_DIMS[-len(groups) :], "ep")
    all_groups: Any = [*groups, sharding.group]
    return DeviceMesh.from_group(all_groups, mesh.device_type, ranks, mesh_dim_names=names)


def _holds(mesh: DeviceMesh, ranks: list[int]) -> bool:
    return {*ranks} <= {*mesh.mesh.flatten().tolist()}


def _require_shardable(experts: ExpertModule, options: dict[str, Any]) -> None:
    if isinstance(experts, StoredExperts):
        raise InvalidInput("experts with fp8_weights cannot be sharded; build the layer without it")
    if experts.sharding.group is None:
        return
    if type(count := options.get("reshard_after_forward")) is int:
        raise InvalidInput(
            f"reshard_after_forward is {count}, but with experts must be True, False or None"
        )
    if options.get("dp_mesh_dims") is not None:
        raise InvalidInput(
            "dp_mesh_dims cannot be used with experts; pass those dimensions as mesh"
        )
    if {*experts.parameters()} & {*(options.get("ignored_params") or ())}:
        raise InvalidInput("ignored_params holds experts, whose gradients would not be reduced")
    if hooks_of(experts) is not None:
        raise InvalidInput("the block has been through prepare_ddp; use that or fully_shard")


def _shard_experts(
    experts: ExpertModule, grid: DeviceMesh, options: dict[str, Any]
) -> fsdp.FSDPModule:
    mesh, sharding = grid, experts.sharding
    experts.fully_sharded = True
    if sharding.group is not None:
        mesh = grid[_REPLICA_DIMS[1 - grid.ndim :]]
        partial_saves.watch_dtensors()
        _spread(experts, grid["ep"])
        chosen = options.get("shard_placement_fn")
        place = functools.partial(_placement, chosen, mesh.size(mesh.ndim - 1))
        options = options | {"shard_placement_fn": place}
    unit = fsdp.fully_shard(experts, mesh=mesh, **options)
    experts.usage.replicas = [group for group in mesh.get_all_groups() if group.size() > 1]
    view = _LocalView(sharding.num_ranks)
    experts.register_forward_pre_hook(_expose_rows, prepend=True)
    experts.register_forward_pre_hook(view.enter)
    experts.register_forward_hook(view.leave, prepend=True, always_call=True)
    return unit


def _spread(experts: nn.Module, ep_mesh: DeviceMesh) -> None:
    """Make each parameter the DTensor [E, ...] of which it is a part."""
    replaced: dict[Tensor, nn.Parameter] = {}
    for module in experts.modules():
        for name, local in [*module.named_parameters(recurse=False, remove_duplicate=False)]:
            if local not in replaced:
                whole = DTensor.from_local(local.detach(), ep_mesh, [Shard(0)], run_check=False)
                replaced[local] = nn.Parameter(whole, local.requires_grad)
            setattr(module, name, replaced[local])


def _placement(chosen: Any, num_shards: int, parameter: DTensor) -> Any:
    """The first dimension that needs no padding: a rank may have fewer experts than replicas."""
    if chosen is not None and (placement := chosen(parameter)) is not None:
        return placement
    sizes = enumerate(parameter.to_local().shape)
    return Shard(next((dim for dim, size in sizes if size % num_shards == 0), 0))


@dataclasses.dataclass(eq=False)
class _Packed:
    rebuild: Callable[..., Dispatched | Routed]


@torch.compiler.disable
def _expose_rows(experts: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """FSDP frees and reduces a unit once its inputs have their gradients.

    In PyTorch 2.11 it finds none in a dataclass, and would keep all layers' until backward ends.
    """
    if not args or not isinstance(got := args[0], Dispatched | Routed):
        return args
    return _Packed(functools.partial(dataclasses.replace, got)), got.tokens, got.weights, *args[1:]


class _LocalView:
    """Hooks that give the experts' forward plain tensors [E/R, ...] for its gathered DTensors."""

    def __init__(self, num_ep_ranks: int) -> None:
        self._num_ep_ranks = num_ep_ranks
        self._hidden: list[tuple[MutableMapping[str, Tensor | None], str, DTensor]] = []

    @torch.compiler.disable
    def enter(self, experts: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        for module in experts.modules():
            parameters = internals.own_parameters(module)
            for name, whole in parameters.items():
                if isinstance(whole, DTensor):
                    self._hidden.append((parameters, name, whole))
                    parameters[name] = local = whole.to_local()
                    if local.requires_grad and torch.is_grad_enabled():
                        local.register_hook(self._scale)
        if args and isinstance(args[0], _Packed):
            return args[0].rebuild(tokens=args[1], weights=args[2]), *args[3:]
        return args

    @torch.compiler.disable
    def leave(self, experts: ExpertModule, args: object, output: object) -> None:
        if isinstance(output, Tensor) and output.requires_grad:
            output.register_hook(experts.usage.note_reduced)
        while self._hidden:
            parameters, name, whole = self._hidden.pop()
            parameters[name] = whole

    def _scale(self, grad: Tensor) -> Tensor:
        # The sum over R ranks' tokens becomes their mean.
        return grad / self._num_ep_ranks
