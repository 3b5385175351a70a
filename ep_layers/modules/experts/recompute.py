"""Keeps a layer's tokens for backward in place of the K copies that its experts received."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ep_layers import plan_transfers
from ep_layers.modules.experts.chunk_weights import ChunkWeights
from ep_layers.plan import Dispatched


def run_without_keeping_rows(
    experts: Callable[..., Tensor],
    got: Dispatched,
    tokens: Tensor,
    chunk_weights: ChunkWeights | None,
) -> Tensor:
    """`experts(got)`, whose backward dispatches `tokens` [T, H] again."""
    plan = got.plan
    unpacked: list[Tensor] = []

    def redispatch() -> Callable[[], Tensor]:
        return plan_transfers.redispatch(unpacked.pop(), plan)

    return _Keep.apply(experts(got, redispatch, chunk_weights), tokens.detach(), unpacked)


class _Keep(torch.autograd.Function):
    """Passes the experts' output through, and so runs just before them in backward.

    Saved here, unlike in a closure, the tokens are checked for changes in place, seen by
    checkpointing and offloading, and freed by backward.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, tokens: Tensor, unpacked: list[Tensor]) -> Tensor:
        ctx.save_for_backward(tokens)
        ctx.unpacked = unpacked
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        ctx.unpacked[:] = ctx.saved_tensors
        return grad, None, None
