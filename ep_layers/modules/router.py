"""Chooses each token's experts and weights."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Routing(NamedTuple):
    """What a router decided. The floats are float32, or float64 for float64 tokens."""

    topk_idx: Tensor  # [..., K], best first
    topk_weights: Tensor  # [..., K]
    logits: Tensor  # [..., E]


class Router(nn.Module):
    """Softmax, top-k, renormalise. It keeps no state: the layer adds losses and counts loads."""

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        top_k: int,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.top_k = top_k
        self.weight = nn.Parameter(
            torch.empty(num_experts, hidden_size, device=device, dtype=dtype)
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[1] ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)

    def forward(self, x: Tensor, topk_idx: Tensor | None = None) -> Routing:
        """Route x [..., H]. Given `topk_idx` [..., K], only supply the weights of those routes."""
        dtype = torch.promote_types(x.dtype, torch.float32)
        with torch.autocast(x.device.type, enabled=False):
            logits = F.linear(x.to(dtype), self.weight.to(dtype))
            if topk_idx is not None:
                return Routing(topk_idx, _replayed_weights(logits, topk_idx), logits)
            # topk promises nothing about ties; a stable sort gives them to the lowest id.
            order = logits.detach().argsort(dim=-1, descending=True, stable=True)
            topk_idx = order[..., : self.top_k].contiguous()
            # A softmax over the chosen logits is the renormalised one, and cannot underflow.
            return Routing(topk_idx, logits.gather(-1, topk_idx).softmax(-1), logits)


def _replayed_weights(logits: Tensor, topk_idx: Tensor) -> Tensor:
    # Unlike gather, a mask survives ids out of range, which are the Dispatcher's to report, and
    # its backward needs no atomics where a token names an expert several times.
    named = topk_idx.unsqueeze(-1) == torch.arange(logits.shape[-1], device=logits.device)
    chosen = torch.where(named, logits.unsqueeze(-2), 0).sum(-1)
    unused = topk_idx < 0
    # Not -inf, which would give NaN for a token with no route.
    weights = chosen.masked_fill(unused, torch.finfo(chosen.dtype).min).softmax(-1)
    return weights.masked_fill(unused, 0)
