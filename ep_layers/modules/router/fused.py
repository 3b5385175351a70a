"""The router as one autograd node: a GEMM and one kernel in each direction.

It keeps x as it came and two tensors [T, K]. The logits are kept only if all have a gradient.
"""

import functools
import importlib.util
from typing import Any

import torch
from torch import Tensor

from ep_layers.backward import first_derivative_only
from ep_layers.kernels.context import context_of
from ep_layers.modules.router.aux_losses import Batch
from ep_layers.modules.router.config import RouterConfig

MAX_EXPERTS = 4096
MAX_ROUTES = 256


def unsupported_reason(x: Tensor, num_experts: int, num_routes: int) -> str | None:
    """Why the kernels cannot route x, if they cannot."""
    if x.dtype == torch.float64:
        return "the router's kernels take no float64"
    if num_experts > MAX_EXPERTS or num_routes > MAX_ROUTES:
        return (
            f"the router's kernels take at most {MAX_EXPERTS} experts and {MAX_ROUTES} routes a "
            f"token, not {num_experts} and {num_routes}"
        )
    return _unsupported_device(x.device)


def route(*inputs: Tensor | RouterConfig | Batch | None) -> tuple[Tensor, Tensor, Tensor]:
    """`_FusedRouter`'s inputs, with T > 0 -> routes [T, K], weights [T, K] and logits [T, E]."""
    if not torch.is_autocast_enabled("cuda"):  # asking costs less than turning it off
        return _FusedRouter.apply(*inputs)
    with torch.autocast("cuda", enabled=False):
        return _FusedRouter.apply(*inputs)


@functools.cache
def _unsupported_device(device: torch.device) -> str | None:
    if (
        device.type != "cuda"
        or torch.version.hip
        or torch.cuda.get_device_capability(device)[0] < 8
    ):
        return (
            f"the router's kernels need an NVIDIA GPU of compute capability 8 or more, not {device}"
        )
    return None if importlib.util.find_spec("triton") else "the router's kernels need Triton"


def _float32_gemm(left: Tensor, right: Tensor) -> Tensor:
    """Products of 16-bit floats are exact in float32, so tensor cores may form and sum them."""
    if left.is_cuda and left.dtype == right.dtype != torch.float32:
        return torch.mm(left, right, out_dtype=torch.float32)
    return torch.mm(left.float(), right.float())


class _FusedRouter(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        expert_bias: Tensor | None,
        given: Tensor | None,
        config: RouterConfig,
        batch: Batch | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        logits = _float32_gemm(x, weight.t())
        if bias is not None:
            logits = logits + bias  # a selective checkpoint may have saved the GEMM's result
        with context_of(x):
            ids, weights, chosen, slopes = _choose(logits, expert_bias, given, config, batch)
        dense = slopes is not None or not (config.renormalize or config.sigmoid)
        padding = None if batch is None else batch.padding
        ctx.save_for_backward(x, weight, ids, chosen, logits if dense else None, slopes, padding)
        ctx.config, ctx.batch = config, batch
        ctx.set_materialize_grads(False)
        return ids, weights, logits

    @staticmethod
    @first_derivative_only
    def backward(
        ctx: Any, _: None, grad_weights: Tensor | None, grad_logits: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        import ep_layers.kernels.router as kernels

        x, weight, ids, chosen, logits, slopes, padding = ctx.saved_tensors
        config: RouterConfig = ctx.config
        (num_tokens, num_routes), num_experts = ids.shape, config.num_experts
        num_sequences = 1 if ctx.batch is None else ctx.batch.num_sequences
        loss_scale = 1.0 if slopes is None else ctx.batch.aux_losses.scale_in_backward()
        if isinstance(loss_scale, Tensor):
            slopes, loss_scale = slopes * loss_scale, 1.0
        if x.dtype != weight.dtype:
            weight = weight.float()
        grad = weight.new_empty(num_tokens, num_experts)
        length, tile = num_tokens // num_sequences, kernels.tile(num_experts, num_routes)
        by_weight = torch.zeros_like(chosen) if grad_weights is None else grad_weights.contiguous()
        scales = config.route_scale, float(loss_scale)
        with context_of(x):
            kernels.launch(
                kernels.choose_backward,
                x.get_device(),
                num_sequences * -(-length // tile[0]),
                num_experts,
                (logits, padding, ids, chosen, by_weight, slopes, grad),
                (length, num_sequences, num_experts, num_routes, *scales),
                (config.sigmoid, config.renormalize, *tile),
            )
        if grad_logits is not None:
            grad += grad_logits
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        # The engine rounds each to its input's dtype.
        grad_x = torch.mm(grad, weight) if needs_x else None
        grad_weight = _float32_gemm(grad.t(), x) if needs_weight else None
        grad_bias = grad.sum(0, dtype=torch.float32) if needs_bias else None
        return grad_x, grad_weight, grad_bias, None, None, None, None


def _choose(
    logits: Tensor,
    expert_bias: Tensor | None,
    given: Tensor | None,
    config: RouterConfig,
    batch: Batch | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The routes, their weights, their logits, and the slopes of the losses if there are any."""
    import ep_layers.kernels.router as kernels  # which imports Triton

    num_tokens, num_experts = logits.shape
    shape = (num_tokens, config.top_k if given is None else given.shape[1])
    ids = logits.new_empty(shape, dtype=torch.int64)
    weights, chosen = logits.new_empty(*shape), logits.new_empty(*shape)
    padding = sums = None
    loads, num_counters, num_sequences = ids, 0, 1
    if batch is not None:
        counters = batch.load_stats.counters(logits.device)
        loads, num_counters = counters.loads, batch.num_counters
        padding, num_sequences = batch.padding, batch.num_sequences
    length, tile = num_tokens // num_sequences, kernels.tile(num_experts, shape[1])
    tiles = -(-length // tile[0])
    if batch is not None and batch.aux_losses.enabled:
        sums = logits.new_empty((num_sequences, tiles, 2 * num_experts + 2))
    groups = (config.num_groups, config.top_groups) if config.limits_groups else (1, 1)
    given = None if given is None else given.contiguous()
    device = logits.get_device()
    kernels.launch(
        kernels.choose,
        device,
        num_sequences * tiles,
        num_experts,
        (logits, expert_bias, padding, given, ids, weights, chosen, loads, sums),
        (length, num_experts, shape[1], num_counters, config.route_scale),
        (config.sigmoid, config.renormalize, *groups, config.ranks_groups_by_pairs, *tile),
    )
    if batch is None or sums is None:
        return ids, weights, chosen, None
    slopes = logits.new_empty(num_sequences * num_experts + 1)
    kernels.launch(
        kernels.finish_losses,
        device,
        1,
        num_experts,
        (sums.sum(1), slopes, counters.losses),
        (num_sequences, num_experts, num_counters, *config.loss_coeffs),
        kernels.loss_tile(num_experts),
    )
    return ids, weights, chosen, slopes if batch.joins_losses else None
