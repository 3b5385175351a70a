"""From the output of Megatron's router to the Dispatcher's routes."""

from typing import Any

import torch


class _Pick(torch.autograd.Function):
    """probs.gather(1, ids) for distinct ids in a row, without keeping probs for backward."""

    @staticmethod
    def forward(ctx: Any, probs: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        ctx.shape = probs.shape
        ctx.save_for_backward(ids.short() if probs.shape[1] <= 2**15 else ids)
        return probs.gather(1, ids)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        (ids,) = ctx.saved_tensors
        return grad.new_zeros(ctx.shape).scatter_(1, ids.long(), grad), None


def from_router(
    routing_map: torch.Tensor, probs: torch.Tensor, max_routes: int | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns expert ids and weights, both [T, K], with -1 for no route.

    `probs` is [T, E]. `routing_map` is a [T, E] mask, or [T, K] ids. A token has at most
    `max_routes` routes; None means any number, and then K is E. Only the map says what is routed:
    a routed weight may be zero. Shapes are static and the host never waits.
    """
    if routing_map.dtype != torch.bool:
        ids = routing_map.long()
        return ids, probs.gather(1, ids.clamp_min(0))
    if max_routes is None:
        ids = torch.arange(probs.shape[1], device=probs.device)
        return torch.where(routing_map, ids, -1), probs
    routed, ids = routing_map.view(torch.uint8).topk(max_routes, dim=1, sorted=False)
    return torch.where(routed.view(torch.bool), ids, -1), _Pick.apply(probs, ids)


def to_every_shard(
    ids: torch.Tensor, weights: torch.Tensor, num_local_experts: int, num_shards: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Repeats each route for every tensor-parallel shard of its expert: [T, K] to [T, K * S].

    Shards are numbered as experts of their own. Shard s of expert-parallel rank r is rank
    r * S + s of the group, so combine's sum is also the tensor-parallel reduction.
    """
    first = ids + ids // num_local_experts * (num_local_experts * (num_shards - 1))
    steps = torch.arange(0, num_shards * num_local_experts, num_local_experts, device=ids.device)
    shards = torch.where(ids[..., None] >= 0, first[..., None] + steps, -1)
    return shards.flatten(1), weights[..., None].expand_as(shards).flatten(1)
