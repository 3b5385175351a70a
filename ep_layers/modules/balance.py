"""The router's auxiliary losses, and the statistics that a layer keeps of them and its loads."""

from typing import Any

import torch
from torch import Tensor


def in_recompute() -> bool:
    """Whether this forward pass runs inside a backward pass, as checkpointing makes it."""
    return torch._C._current_graph_task_id() != -1


class Balance:
    """One layer's balance loss, z loss and running totals.

    The totals are not buffers, since DDP would overwrite those with rank 0's and `.to(dtype)`
    would round them. They only change in place, so a replayed CUDA graph adds to them too.
    """

    def __init__(self, num_experts: int, aux_loss_coeff: float, z_loss_coeff: float) -> None:
        self.num_experts = num_experts
        self.aux_loss_coeff = aux_loss_coeff
        self.z_loss_coeff = z_loss_coeff
        self.scale: float | Tensor = 1.0
        self._totals: dict[str, Tensor] = {}

    def observe(
        self, topk_idx: Tensor, topk_weights: Tensor, logits: Tensor | None, padding: Tensor | None
    ) -> Tensor:
        """Count the routes [T, K], and return the weights with the losses tied to their backward.

        `logits` [T, E] is None for the caller's routing. `padding` [T] has no routes by now.
        """
        loads = _count_routes(topk_idx, self.num_experts)
        self._add("tokens_per_expert", loads)
        if logits is None or not (self.aux_loss_coeff or self.z_loss_coeff):
            return topk_weights
        with torch.autocast(logits.device.type, enabled=False):
            total = logits.new_zeros(())
            for name, coeff, loss in self._losses(logits, loads, padding):
                self._add(name, loss.detach())
                total = total + coeff * loss
        self._add("calls", loads.new_ones(()))
        return _JoinBackward.apply(topk_weights, total, self)

    def read(self, device: torch.device) -> dict[str, Tensor]:
        """The loads' sum and each loss's mean over the calls since the last read."""
        totals = {name: total.to(device, copy=True) for name, total in self._totals.items()}
        for total in self._totals.values():
            total.zero_()
        zeros = torch.zeros(self.num_experts, dtype=torch.int64, device=device)
        stats = {"tokens_per_expert": totals.get("tokens_per_expert", zeros)}
        zero = torch.zeros((), device=device)
        for name, coeff in ("aux_loss", self.aux_loss_coeff), ("z_loss", self.z_loss_coeff):
            if coeff:
                stats[name] = totals.get(name, zero) / totals.get("calls", zero).clamp(min=1)
        return stats

    def _losses(
        self, logits: Tensor, loads: Tensor, padding: Tensor | None
    ) -> list[tuple[str, float, Tensor]]:
        losses = []
        if self.aux_loss_coeff:
            shares = loads.to(logits.dtype) / loads.sum().clamp(min=1)
            mean_probs = _mean_over_tokens(logits.softmax(-1), padding)
            loss = self.num_experts * (shares * mean_probs).sum()
            losses.append(("aux_loss", self.aux_loss_coeff, loss))
        if self.z_loss_coeff:
            squares = logits.logsumexp(-1, keepdim=True).square()
            losses.append(("z_loss", self.z_loss_coeff, _mean_over_tokens(squares, padding)[0]))
        return losses

    def _add(self, name: str, value: Tensor) -> None:
        if in_recompute():
            return
        total = self._totals.get(name)
        if total is None or total.device != value.device:
            # A tensor made in inference mode could not be updated outside it.
            with torch.inference_mode(False):
                total = torch.zeros_like(value) if total is None else total.to(value.device)
            self._totals[name] = total
        total.add_(value)


def _count_routes(topk_idx: Tensor, num_experts: int) -> Tensor:
    """[E] routes to each expert. bincount would wait for the host."""
    bins = topk_idx.flatten().long().clamp(-1, num_experts) + 1
    return bins.new_zeros(num_experts + 2).scatter_add_(0, bins, torch.ones_like(bins))[1:-1]


def _mean_over_tokens(values: Tensor, padding: Tensor | None) -> Tensor:
    """The mean of the real tokens' rows of `values` [T, n]; zeros if there are none."""
    if padding is None:
        return values.sum(0) / max(values.shape[0], 1)
    return values.masked_fill(padding[:, None], 0).sum(0) / (~padding).sum().clamp(min=1)


class _JoinBackward(torch.autograd.Function):
    """Passes `carrier` through. Its backward also starts that of `loss`."""

    @staticmethod
    def forward(ctx: Any, carrier: Tensor, loss: Tensor, balance: Balance) -> Tensor:
        ctx.balance = balance
        return carrier.view_as(carrier)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, grad.new_ones(()) * ctx.balance.scale, None
