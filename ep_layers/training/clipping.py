"""Gradient clipping, where each rank holds only some of the experts."""

import math
import numbers
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from ep_layers import _torch_internals as internals
from ep_layers.errors import InvalidInput
from ep_layers.modules.sharding import ExpertSharding, is_dtensor
from ep_layers.training import step
from ep_layers.training.exchange import Purpose, exchange
from ep_layers.training.model import split_experts
from ep_layers.training.reducer import changing_alike
from ep_layers.validation import check_group

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    pp_mesh: dist.DeviceMesh | dist.ProcessGroup | None = None,
) -> Tensor:
    """Clip by the norm of the whole model's gradient. Every rank calls.

    Each expert counts once, and so does each other parameter, whose gradient DDP or FSDP2 must
    already have averaged.

    Args:
        parameters: One tensor or an iterable of them. They may be DTensors, on any meshes.
        max_norm: The largest norm that the gradients keep, at least 0.
        norm_type: The norm's order, above 0. It may be infinite.
        error_if_nonfinite: Whether to raise, and change nothing, if the norm is NaN or infinite.
        foreach: Accepted as in PyTorch. Tensors are always batched where PyTorch can.
        pp_mesh: A process group or 1-D `DeviceMesh` that joins the stages of a pipeline. They then
            also raise each other's failed transfers.

    Returns:
        The norm before clipping, a float32 scalar, or float64 if a parameter is.

    Raises:
        InvalidInput: If an argument cannot be used, or the norm is not finite and that is an error.
        RankMismatch: If another rank of the expert-parallel group does not clip.
    """
    if not (isinstance(max_norm, numbers.Real | Tensor) and max_norm >= 0):
        raise InvalidInput(f"max_norm is {max_norm!r}, but must be a number, at least 0")
    order = math.inf if norm_type == "inf" else norm_type  # type: ignore[comparison-overlap]
    if not (isinstance(order, numbers.Real) and float(order) > 0):
        raise InvalidInput(f"norm_type is {norm_type!r}, but must be a number above 0, or inf")
    order, stages = float(order), check_group("pp_mesh", pp_mesh)
    is_many = isinstance(parameters, Iterable) and not torch.is_tensor(parameters)
    given: list[Any] = [*parameters] if is_many else [parameters]
    if wrong := [type(each).__name__ for each in given if not torch.is_tensor(each)]:
        raise InvalidInput(f"parameters has a {wrong[0]}, not a tensor; pass model.parameters()")
    unique = [*{id(parameter): parameter for parameter in given}.values()]
    capturing = step.is_capturing()
    if stages is not None and not capturing:
        step.agree_across_stages(unique, stages)

    owners = split_experts()
    shardings: dict[tuple[dist.ProcessGroup, ...], ExpertSharding] = {}
    by_groups: dict[tuple[dist.ProcessGroup, ...], list[Tensor]] = {}
    for parameter in unique:
        groups: tuple[dist.ProcessGroup, ...] = ()
        if is_dtensor(parameter):
            groups = _sharded_over(parameter)
        elif (experts := owners.get(id(parameter))) is not None and experts.sharding.group:
            groups = (experts.sharding.group,)
            shardings[groups] = experts.sharding
        # Groups are listed even if this rank has no gradient for them: the others may have.
        grads = by_groups.setdefault(groups, [])
        if is_dtensor(grad := parameter.grad) and is_dtensor(parameter):
            if grad.placements != parameter.placements:  # as under sequence parallelism
                parameter.grad = grad = grad.redistribute(placements=parameter.placements)
            grads.append(grad.to_local())
        elif grad is not None:
            grads.append(grad)

    wide = any(parameter.dtype == torch.float64 for parameter in unique)
    dtype, device = torch.float64 if wide else torch.float32, _device(unique, pp_mesh)
    parts = [] if by_groups else [_norms([], order, dtype, device)]
    for groups, grads in by_groups.items():
        norms = _norms(grads, order, dtype, device)
        if groups in shardings and not capturing:
            own = torch.linalg.vector_norm(norms, order)
            norms = exchange(shardings[groups], Purpose.CLIPPING, own).values().to(device, dtype)
        elif groups:
            norms = _across(groups, torch.linalg.vector_norm(norms, order), order)[None]
        parts.append(norms)
    norm = torch.linalg.vector_norm(torch.cat(parts), order)
    if stages is not None:
        norm = _across((stages,), norm, order)
    if error_if_nonfinite and not norm.isfinite():
        raise InvalidInput(
            f"the gradients' norm of order {order} is non-finite, so they cannot be clipped; "
            "error_if_nonfinite=False would scale them by it all the same"
        )

    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for grads in by_groups.values():
        for grad in grads:
            alike.setdefault((grad.device, grad.dtype), []).append(grad)
    with changing_alike():
        for (place, _), grads in alike.items():
            internals.foreach_mul_(grads, factor.to(place))
    return norm


def _sharded_over(parameter: "DTensor") -> tuple[dist.ProcessGroup, ...]:
    """The groups whose ranks hold different parts of a DTensor."""
    dims = zip(parameter.device_mesh.get_all_groups(), parameter.placements, strict=True)
    return tuple(group for group, place in dims if not place.is_replicate() and group.size() > 1)


def _device(parameters: list[Tensor], pp_mesh: object) -> torch.device | str:
    """Where the groups communicate. FSDP2 may have offloaded the parameters from there."""
    if not parameters:
        return getattr(pp_mesh, "device_type", "cpu")
    first = parameters[0]
    return first.device_mesh.device_type if is_dtensor(first) else first.device


def _norms(
    grads: list[Tensor], order: float, dtype: torch.dtype, device: torch.device | str
) -> Tensor:
    if not (grads := [grad for grad in grads if grad.numel()]):
        return torch.zeros(1, dtype=dtype, device=device)
    # get_total_norm would round every norm to its gradient's dtype.
    norms = [norm.to(device) for norm in internals.foreach_norm(grads, order, dtype=dtype)]
    return torch.stack(norms)


def _across(groups: tuple[dist.ProcessGroup, ...], norm: Tensor, order: float) -> Tensor:
    """The norm of the ranks' norms."""
    finite = order != math.inf  # a maximum over ranks may drop a NaN
    total = norm.double().pow(order) if finite else norm.nan_to_num(math.inf, math.inf)
    for group in groups:
        dist.all_reduce(total, dist.ReduceOp.SUM if finite else dist.ReduceOp.MAX, group)
    return total.pow(1 / order).to(norm.dtype) if finite else total
