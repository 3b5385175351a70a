"""The mixture-of-experts layer: route, dispatch, experts, combine."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ep_layers.dispatcher import Dispatcher
from ep_layers.errors import InvalidInput
from ep_layers.modules import arguments, refusal
from ep_layers.modules.balance import Balance
from ep_layers.modules.experts import Experts
from ep_layers.modules.router import Router
from ep_layers.modules.sharding import ExpertSharding, ranks_of

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Callback = Callable[[Tensor], Tensor | None]

# Lets helpers that are given only parameters find their layers. A mark on the parameter itself
# would be lost by deepcopy, to_empty and load_state_dict(assign=True).
live_layers: "weakref.WeakSet[EPMoELayer]" = weakref.WeakSet()


class EPMoELayer(nn.Module):
    """A mixture of SwiGLU experts, split over the ranks of `ep_group`.

    Args:
        hidden_size: H, the size of a token.
        moe_ffn_hidden_size: I, the width of an expert.
        num_experts: E, over all ranks. The number of ranks must divide it.
        top_k: K, the experts that the router picks for a token.
        ep_group: a ProcessGroup or 1-D DeviceMesh. None keeps every expert here.
        aux_loss_coeff: the weight of the load-balancing loss.
        z_loss_coeff: the weight of the router's z loss.
        dispatcher: a Dispatcher to use, whose group is then the layer's.
        dispatcher_options: otherwise, the options of the layer's own Dispatcher.
    """

    def __init__(
        self,
        hidden_size: int,
        moe_ffn_hidden_size: int,
        num_experts: int,
        top_k: int,
        *,
        ep_group: "dist.ProcessGroup | DeviceMesh | None" = None,
        aux_loss_coeff: float = 0.0,
        z_loss_coeff: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        dispatcher: Dispatcher | None = None,
        **dispatcher_options: Any,
    ) -> None:
        super().__init__()
        arguments.require_size("hidden_size", hidden_size)
        arguments.require_size("moe_ffn_hidden_size", moe_ffn_hidden_size)
        arguments.require_size("num_experts", num_experts)
        arguments.require_size("top_k", top_k)
        arguments.require_coefficient("aux_loss_coeff", aux_loss_coeff)
        arguments.require_coefficient("z_loss_coeff", z_loss_coeff)
        arguments.require_dtype(dtype)
        if top_k > num_experts:
            raise InvalidInput(f"top_k is {top_k}, but num_experts is {num_experts}; lower top_k")
        if dispatcher is not None and dispatcher_options:
            raise InvalidInput(
                f"{', '.join(dispatcher_options)} cannot be given with dispatcher=; "
                "set such options on that Dispatcher"
            )
        if dispatcher_options.get("dequantize") is False:
            raise InvalidInput("the layer's experts take no scales; leave dequantize=True")

        self.hidden_size = hidden_size
        self.moe_ffn_hidden_size = moe_ffn_hidden_size
        self.num_experts = num_experts
        self.top_k = top_k
        if isinstance(dispatcher, Dispatcher) and ep_group is None:
            ep_group = dispatcher.group
        own = Dispatcher(num_experts, ep_group, **dispatcher_options)
        mesh: Any = ep_group if hasattr(ep_group, "device_type") else None
        self.router = Router(hidden_size, num_experts, top_k, device=device, dtype=dtype)
        self.experts = Experts(
            hidden_size,
            moe_ffn_hidden_size,
            ExpertSharding(num_experts, own.group, mesh),
            device=device,
            dtype=dtype,
        )
        self.dispatcher = own if dispatcher is None else dispatcher
        self._balance = Balance(num_experts, aux_loss_coeff, z_loss_coeff)
        live_layers.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        live_layers.add(self)

    @property
    def dispatcher(self) -> Dispatcher:
        """Moves the tokens. It may be replaced by another for the same experts and ranks."""
        return self._dispatcher

    @dispatcher.setter
    def dispatcher(self, other: Dispatcher) -> None:
        if not isinstance(other, Dispatcher):
            raise InvalidInput(f"dispatcher is a {type(other).__name__}, but must be a Dispatcher")
        ours = self.num_experts, ranks_of(self.experts.sharding.group)
        theirs = other.num_experts, ranks_of(other.group)
        if theirs != ours:
            raise InvalidInput(
                f"the Dispatcher has {theirs[0]} experts on ranks {theirs[1] or 'of one process'}, "
                f"but the layer has {ours[0]} on ranks {ours[1] or 'of one process'}; "
                "build both with the same num_experts and ep_group"
            )
        self._dispatcher = other

    def reset_parameters(self) -> None:
        """Draw all weights again, as after `to_empty`."""
        self.router.reset_parameters()
        self.experts.reset_parameters()

    def extra_repr(self) -> str:
        return (
            f"hidden_size={self.hidden_size}, moe_ffn_hidden_size={self.moe_ffn_hidden_size}, "
            f"num_experts={self.num_experts}, top_k={self.top_k}, "
            f"local_experts={self.experts.sharding.local_experts}"
        )

    def forward(
        self,
        x: Tensor,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        *,
        padding_mask: Tensor | None = None,
        on_dispatch: Callback | None = None,
        on_combine: Callback | None = None,
    ) -> Tensor:
        """[..., H] -> [..., H]. Every rank of the group calls, also one with no tokens.

        Args:
            topk_idx: [..., K] routes to take in place of the router's; -1 is no route.
            topk_weights: [..., K] their weights, in place of the router's.
            padding_mask: [...] True for a token that is not sent or counted, and comes out zero.
            on_dispatch: called with x while tokens travel; a result is added to the output.
            on_combine: likewise, while the experts' results travel back.
        """
        weight = self.experts.gate_up_proj
        if weight.is_meta:
            raise InvalidInput(
                "the layer is on the meta device; call to_empty(device=...), "
                "then reset_parameters() or load a checkpoint"
            )
        problem = arguments.call_problem(
            weight,
            x,
            topk_idx,
            topk_weights,
            padding_mask,
            on_dispatch=on_dispatch,
            on_combine=on_combine,
        )
        if problem is not None:
            return self._refuse(problem, x, topk_weights)

        tokens = x.reshape(-1, self.hidden_size)
        topk_idx, topk_weights = self._route(tokens, topk_idx, topk_weights, padding_mask)
        rows = tokens.to(arguments.compute_dtype(weight))
        dispatched = self.dispatcher.start_dispatch(rows, topk_idx, topk_weights)
        extras = [on_dispatch(x)] if on_dispatch is not None else []
        got = dispatched()
        combined = self.dispatcher.start_combine(self.experts(got), got.plan)
        extras += [on_combine(x)] if on_combine is not None else []
        y = combined().view(x.shape)
        for extra in extras:
            y = y if extra is None else y + extra
        return y if padding_mask is None else y.masked_fill(padding_mask[..., None], 0)

    def _route(
        self,
        tokens: Tensor,
        topk_idx: Tensor | None,
        topk_weights: Tensor | None,
        padding_mask: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Routes and weights [T, K], counted and with the auxiliary losses attached."""
        padding = None if padding_mask is None else padding_mask.reshape(-1)
        if topk_idx is not None:
            topk_idx = topk_idx.reshape(-1, topk_idx.shape[-1])
        if topk_idx is not None and topk_weights is not None:
            weights, logits = topk_weights.reshape(topk_idx.shape), None
        else:
            if padding is not None:
                # Padding may hold NaN, which would reach the router's gradient as 0 * NaN.
                tokens = tokens.masked_fill(padding[:, None], 0)
            topk_idx, weights, logits = self.router(tokens, topk_idx)
        if padding is not None:
            topk_idx = topk_idx.masked_fill(padding[:, None], -1)
        return topk_idx, self._balance.observe(topk_idx, weights, logits, padding)

    def _refuse(self, problem: str, x: Any, topk_weights: Any) -> Tensor:
        """Raise on every rank. Where the host does not wait, give NaN and leave that to check().

        The other ranks then carry on, so this one takes part in all their transfers, backward too.
        """
        weight = self.experts.gate_up_proj
        dtype = arguments.compute_dtype(weight)
        token = refusal.stand_in(x, (1, self.hidden_size), weight, dtype)
        if topk_weights is None:
            weights = self.router(token).topk_weights
        else:
            weights = refusal.stand_in(topk_weights, (1, self.top_k), weight, dtype)
        got = refusal.start_refused(self.dispatcher, problem, token, weights)()
        nan = self.dispatcher.combine(self.experts(got), got.plan).sum()
        return nan.expand(x.shape if isinstance(x, Tensor) and not x.is_nested else ()).clone()
