"""Chooses each token's experts and weights."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ep_layers import _torch_internals as internals
from ep_layers.errors import InvalidInput
from ep_layers.modules import layer_checks
from ep_layers.modules.layer_checks import LayerInputs
from ep_layers.modules.registry import LayerState
from ep_layers.modules.router import fused as fused_router
from ep_layers.modules.router.aux_losses import Batch
from ep_layers.modules.router.config import RouterConfig
from ep_layers.modules.router.load_stats import in_recompute
from ep_layers.modules.sharding import unsharded_blank
from ep_layers.validation import FLOAT_DTYPES, check_number


class Routing(NamedTuple):
    """What a router decided.

    The floats that `layer.router` returns are float32, or float64 for float64 tokens.

    Attributes:
        topk_idx: Each token's experts, `[..., K]` integers, where -1 is no route. The built-in
            router puts the best first.
        topk_weights: The weights of those routes, `[..., K]`.
        logits: Each token's logits, `[..., E]`, from which the auxiliary losses are computed. Your
            own router may give None if the layer has no such loss.
    """

    topk_idx: Tensor
    topk_weights: Tensor
    logits: Tensor | None


class BaseRouter(nn.Module):
    """What `layer.router` always has: its call, and the buffer `expert_bias` [E] or None."""

    expert_bias: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        config: RouterConfig,
        expert_bias_rate: float | None,
        device: torch.device | str | None,
    ) -> None:
        super().__init__()
        expert_bias = None
        if expert_bias_rate is not None:
            expert_bias_rate = check_number("expert_bias_rate", expert_bias_rate)
            expert_bias = torch.zeros(config.num_experts, device=device, dtype=torch.float32)
        self.hidden_size, self.config, self.expert_bias_rate = hidden_size, config, expert_bias_rate
        self.register_buffer("expert_bias", expert_bias)

    def reset_parameters(self) -> None:
        """Draw the weights again, and zero the biases."""
        if self.expert_bias is not None:
            nn.init.zeros_(self.expert_bias)

    def forward(
        self, x: Tensor, topk_idx: Tensor | None = None, *, _batch: Batch | None = None
    ) -> Routing:
        """Route tokens without sending them. Such a call counts no load and adds no loss.

        Args:
            x: The tokens, `[..., H]`, in any floating-point dtype.
            topk_idx: Routes to replay, `[..., K]` int32 or int64, where -1 is no route. The router
                then only supplies their weights.

        Returns:
            The routes, their weights and the logits, with the leading dimensions of `x`.

        Raises:
            InvalidInput: If an argument has the wrong type, shape, dtype or device.
        """
        if _batch is None:  # otherwise the layer calls, and has checked
            device = None if (weight := getattr(self, "weight", None)) is None else weight.device
            if error := layer_checks.routes_error(
                x, topk_idx, self.hidden_size, FLOAT_DTYPES, device
            ):
                raise InvalidInput(error)
        if x.dim() == 2:
            return self._route(x, topk_idx, _batch)
        given = None if topk_idx is None else topk_idx.reshape(-1, topk_idx.shape[-1])
        ids, weights, logits = self._route(x.reshape(-1, x.shape[-1]), given, None)

        def shaped(part: Tensor) -> Tensor:
            return part.view(*x.shape[:-1], part.shape[1])

        return Routing(shaped(ids), shaped(weights), None if logits is None else shaped(logits))

    def _route(self, tokens: Tensor, given: Tensor | None, batch: Batch | None) -> Routing:
        """Route tokens [T, H]. With a `batch`, also count the loads and attach the losses."""
        raise NotImplementedError

    # In bfloat16 the expert bias's small steps would be rounded away, so it stays float32.

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = self.expert_bias
        super()._apply(fn, recurse)
        after = self.expert_bias
        if before is not None and after is not None and after.dtype != torch.float32:
            self.expert_bias = before.to(after.device)
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        if self.expert_bias is not None:
            self.expert_bias = self.expert_bias.float().contiguous()


class Router(BaseRouter):
    """The built-in router. `weight` [E, H] and `bias` give the logits."""

    def __init__(
        self,
        hidden_size: int,
        config: RouterConfig,
        expert_bias_rate: float | None,
        *,
        bias: bool,
        fused: bool | None,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__(hidden_size, config, expert_bias_rate, device)
        self.fused, count = fused, config.num_experts
        self.weight = nn.Parameter(torch.empty(count, hidden_size, device=device, dtype=dtype))
        self.bias = nn.Parameter(self.weight.new_empty(count)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        bound = self.hidden_size**-0.5
        with unsharded_blank(self.weight) as weight:
            nn.init.uniform_(weight, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return f"{self.config}, bias={self.bias is not None}, fused={self.fused}"

    def _route(self, tokens: Tensor, given: Tensor | None, batch: Batch | None) -> Routing:
        config = self.config
        if self.fused is not False:
            num_routes = config.top_k if given is None else given.shape[1]
            reason = fused_router.unsupported_reason(tokens, config.num_experts, num_routes)
            if reason is None and tokens.shape[0]:
                run = fused_router.route
                if torch.compiler.is_compiling():
                    run = torch.compiler.disable(run)
                return Routing(
                    *run(tokens, self.weight, self.bias, self.expert_bias, given, config, batch)
                )
            if reason is not None and self.fused:
                raise InvalidInput(f"fused is True, but {reason}; leave it unset")
        with torch.autocast(tokens.device.type, enabled=False):
            return self._unfused(tokens, given, batch)

    def _unfused(self, tokens: Tensor, given: Tensor | None, batch: Batch | None) -> Routing:
        dtype, config = torch.promote_types(tokens.dtype, torch.float32), self.config
        bias = None if self.bias is None else self.bias.to(dtype)
        logits = F.linear(tokens.to(dtype), self.weight.to(dtype), bias)
        ids = config.choose(logits, self.expert_bias) if given is None else given.long()
        weights = config.weigh(logits, ids, distinct=given is None)
        if batch is not None:
            ids, weights = batch.account(ids, weights, logits)
        return Routing(ids, weights, logits)


def route_call(
    router: BaseRouter,
    state: LayerState,
    tokens: Tensor,
    inputs: LayerInputs | None,
    training: bool,
) -> tuple[Tensor, Tensor]:
    """The routes and weights [T, K] of a layer's call: counted, capped and with the losses.

    `tokens` [T, H] are the call's x. A refused call has no `inputs`, and is not counted.
    """
    losses, config = state.aux_losses, state.aux_losses.config
    batch = Batch(losses, state.load_stats, losses.joins(training))
    ids = weights = None
    if inputs is not None:
        ids, weights = inputs.topk_idx, inputs.topk_weights
        if inputs.padding_mask is not None:
            batch.padding = inputs.padding_mask.reshape(-1).contiguous()
        if config.seq_aux_loss_coeff:
            batch.num_sequences = max(inputs.x.shape[:-2].numel(), 1)
        if not in_recompute():
            batch.num_counters = 1 + (training and router.expert_bias_rate is not None)
    if ids is not None:
        ids = ids.reshape(-1, ids.shape[-1])
    if ids is None or weights is None:
        ids, weights, _ = router(tokens, ids, _batch=batch)
    else:
        ids = ids if batch.padding is None else ids.masked_fill(batch.padding[:, None], -1)
        weights = weights.reshape(ids.shape)
        batch.count(ids)
    return ids if config.capacity_factor is None else batch.drop(ids, weights), weights


_STOCK_FORWARD = Router.forward


def is_stock(router: nn.Module, num_experts: int) -> bool:
    """Whether its next routes will be the built-in router's own, and so all in range."""
    return (
        type(router) is Router
        and getattr(router.forward, "__func__", None) is _STOCK_FORWARD
        and router.weight.shape[0] == num_experts
        and not (internals.all_forward_hooks(router) or internals.has_global_forward_hooks())
    )


def router_matrix(router: nn.Module) -> Tensor | None:
    """The router's first matrix, which stands for it when ranks compare their copies."""
    return next((weight for weight in router.parameters() if weight.dim() == 2), None)
