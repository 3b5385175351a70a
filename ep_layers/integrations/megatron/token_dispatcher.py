"""Megatron's token dispatcher interface over an ep_layers Dispatcher.

Megatron calls six stages in order, and may capture the first and the last in CUDA graphs or run
each on a stream of its own. Both transfers deliver rows in their final order, so the stages next
to the experts have nothing to do.

T: tokens on this rank, N: rows for this rank's experts, H: hidden size, K: routes per token.
"""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.moe_utils import get_align_size_for_quantization, get_capacity
from megatron.core.transformer.moe.token_dispatcher import MoETokenDispatcher

from ep_layers.dispatcher import Dispatcher, connection_of, dispatch_from, start_dispatch_from
from ep_layers.errors import InvalidInput
from ep_layers.integrations.megatron import monitor, routes
from ep_layers.integrations.megatron.options import EXPERT_OPTIONS, field_name, flag_name
from ep_layers.transport.caller import Caller

# The fields of Megatron's config that change a layer's result.
_AGREED = (
    "moe_ffn_hidden_size",
    "gated_linear_unit",
    "add_bias_linear",
    "activation_func",
    "moe_router_topk",
    "moe_router_score_function",
    "moe_router_pre_softmax",
    "moe_router_topk_scaling_factor",
    "moe_router_num_groups",
    "moe_router_group_topk",
    "moe_expert_capacity_factor",
    "moe_pad_expert_input_to_capacity",
    "moe_shared_expert_intermediate_size",
)


def _flex_num_sms(config: Any) -> int | None:
    """The SM count that the user gave to the flex dispatcher, if that is the one replaced."""
    if config.moe_token_dispatcher_type != "flex":
        return None
    if hasattr(config, "moe_flex_dispatcher_num_sms"):
        return config.moe_flex_dispatcher_num_sms
    return getattr(config, f"moe_{config.moe_flex_dispatcher_backend}_num_sms", None)


@contextmanager
def named_by_flags(options: dict[str, Any]) -> Iterator[None]:
    """Puts the flags that were given before the error that a bad option raises."""
    try:
        yield
    except InvalidInput as error:
        given = [f"{flag_name(field_name(name))} {value}" for name, value in options.items()]
        raise InvalidInput(f"{' '.join(['--moe-ep-layers', *given])}: {error}") from None


def _frees_input_early(config: Any) -> bool:
    """Whether Megatron frees the layer's input though our first stage's CUDA graph returns it.

    It counts on the all-to-all dispatcher to return a permuted copy.
    """
    return (
        config.cuda_graph_impl == "transformer_engine"
        and config.moe_token_dispatcher_type == "alltoall"
        and config.recompute_granularity == "selective"
        and "layernorm" in config.recompute_modules
    )


@functools.cache
def _watch_experts() -> None:
    """Every schedule runs the experts through this method, between dispatch and combine."""
    compute = MoELayer.routed_experts_compute

    @functools.wraps(compute)
    def compute_with_ours(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(ours := layer.token_dispatcher, TokenDispatcher):
            return compute(layer, *args, **kwargs)
        return ours.run_experts(functools.partial(compute, layer), layer.experts, *args, **kwargs)

    MoELayer.routed_experts_compute = compute_with_ours


class TokenDispatcher(MoETokenDispatcher):
    """Takes the stock dispatchers' arguments, and the options of `enable`."""

    def __init__(
        self,
        num_local_experts: int,
        local_expert_indices: list[int],
        config: Any,
        pg_collection: Any,
        *,
        options: dict[str, Any],
    ) -> None:
        super().__init__(config=config, pg_collection=pg_collection)
        _watch_experts()
        self.num_local_experts = num_local_experts
        self.local_expert_indices = local_expert_indices
        # None where the router may give a token any number of routes.
        self.max_routes: int | None = config.moe_router_topk
        self.cudagraph_attrs = ["token_indices"]
        self._copies_input = _frees_input_early(config)

        self._options: dict[str, Any] = {"num_sms": _flex_num_sms(config)}
        self._options |= {name: options[name] for name in options.keys() - EXPERT_OPTIONS.keys()}
        with named_by_flags(options):
            # The user's alignment is checked before it is merged with the experts'.
            wanted = self._new_dispatcher().expert_alignment
            self._options["expert_alignment"] = math.lcm(wanted, self._expert_alignment())
            self.dispatcher = self._new_dispatcher()
        self._static: dict[int, tuple[Dispatcher, torch.Tensor]] = {}
        self._started = False
        self._caller = Caller(self.dispatcher.group, self._agreed_options)

        # One micro-batch's state. Each tensor is dropped after its last use, so that this object
        # never keeps an autograd graph alive.
        self.hidden_shape = torch.Size()
        self.token_indices: torch.Tensor | None = None
        self.tokens_per_expert: torch.Tensor | None = None
        self._in_flight: tuple[Dispatcher, Any] | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._caller = Caller(self.dispatcher.group, self._agreed_options)

    def use_experts(self, experts: Any) -> None:
        """Raises InvalidInput if it cannot serve these experts. Any kind takes rows and counts."""

    def _expert_alignment(self) -> int:
        """Experts copy their rows into padded segments unless the rows arrive that way."""
        config, grouped = self.config, ("moe_use_grouped_tensor", "use_transformer_engine_op_fuser")
        if config.fp8 or config.fp4 or any(getattr(config, name, False) for name in grouped):
            return get_align_size_for_quantization(config)
        return 1

    def _agreed_options(self) -> dict[str, object]:
        values = {name: getattr(self.config, name, None) for name in _AGREED}
        return {
            name: getattr(v, "__name__", type(v).__name__) if callable(v) else v
            for name, v in values.items()
        }

    def _new_dispatcher(self, **overrides: Any) -> Dispatcher:
        num_shards = self.config.num_moe_experts * self.tp_size
        return Dispatcher(num_shards, self.tp_ep_group, **self._options | overrides)

    def _dispatcher_for(self, num_tokens: int) -> tuple[Dispatcher, torch.Tensor | None]:
        """For drop-and-pad in a CUDA graph it is one that never waits, and its counts are known."""
        config = self.config
        if not config.moe_pad_expert_input_to_capacity or config.cuda_graph_impl == "none":
            return self.dispatcher, None
        if num_tokens not in self._static:
            alignment = self.dispatcher.expert_alignment
            capacity = get_capacity(
                num_tokens * config.moe_router_topk,
                config.num_moe_experts,
                config.moe_expert_capacity_factor,
            )
            rows = min(capacity, num_tokens) * self.dispatcher.num_ranks
            rows += -rows % alignment
            self._static[num_tokens] = (
                self._new_dispatcher(
                    max_tokens_per_rank=num_tokens, max_recv_rows=rows * self.num_local_experts
                ),
                torch.full((self.num_local_experts,), rows, device="cpu"),
            )
        return self._static[num_tokens]

    def _take_ids(self) -> torch.Tensor:
        ids, self.token_indices = self.token_indices, None
        assert ids is not None, "token_dispatch must follow dispatch_preprocess"
        return ids

    def _note_dispatch(self, num_tokens: int) -> None:
        if not self._started:
            self._started = True
            monitor.watch(self._dispatcher_for(num_tokens)[0], self._summary())

    def _summary(self) -> str:
        """What the line in the log says beside the transport."""
        return ""

    def dispatch_preprocess(
        self, tokens: torch.Tensor, routing_map: torch.Tensor, probs: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns tokens [T, H] and route weights [T, K], and keeps the routes' ids."""
        self.hidden_shape = tokens.shape
        # With drop-and-pad, the map also holds the tokens that fill each expert's capacity.
        max_routes = None if self.config.moe_pad_expert_input_to_capacity else self.max_routes
        ids, weights = routes.from_router(routing_map, probs, max_routes)
        if self.tp_size > 1:
            ids, weights = routes.to_every_shard(ids, weights, self.num_local_experts, self.tp_size)
        self.token_indices = ids
        tokens = tokens.flatten(0, -2)
        return (tokens.clone() if self._copies_input else tokens), weights

    def token_dispatch(
        self, hidden_states: torch.Tensor, probs: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns rows [N, H] grouped by local expert, and their weights [N]."""
        ids = self._take_ids()
        dispatcher, counts = self._dispatcher_for(len(hidden_states))
        shared, call = self.shared_experts, self._caller.site()
        if shared is None:
            got = dispatch_from(call, dispatcher, hidden_states, ids, probs)
        else:
            hook = start_dispatch_from(call, dispatcher, hidden_states, ids, probs)
            shared.pre_forward_comm(hidden_states)
            shared.linear_fc1_forward_and_act()
            got = hook()
        self._note_dispatch(len(hidden_states))

        rows, weights = got.tokens, got.weights
        if counts is None:
            counts = got.tokens_per_expert_cpu
            if counts is None:
                # The user fixed N, but the experts need counts on the host and no spare rows.
                dispatcher.check()
                ends = got.offsets.cpu().long()
                counts = ends.diff(prepend=ends.new_zeros(1))
                rows, weights = rows[: int(ends[-1])], weights[: int(ends[-1])]
            elif dispatcher.expert_alignment > 1:
                counts = counts + -counts % dispatcher.expert_alignment
        self.tokens_per_expert = counts
        self._in_flight = dispatcher, got.plan
        return rows, weights.to(probs.dtype)

    def dispatch_postprocess(
        self, hidden_states: torch.Tensor, probs: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor]:
        """Adds each expert's row count, on the host. Padding counts: its rows and weights are 0."""
        return hidden_states, self.tokens_per_expert, probs

    def run_experts(
        self,
        megatrons: Callable[..., Any],
        experts: Any,
        hidden_states: torch.Tensor,
        probs: torch.Tensor,
    ) -> Any:
        """In place of the layer's `routed_experts_compute`, which is `megatrons`."""
        try:
            return megatrons(hidden_states, probs)
        except (RuntimeError, MemoryError) as error:
            connection_of(self.dispatcher).group.raise_on_all(error)

    def combine_preprocess(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return hidden_states

    def token_combine(self, hidden_states: torch.Tensor) -> torch.Tensor:
        """Returns each token's sum [T, H]. The experts have applied the weights."""
        assert self._in_flight is not None, "token_combine must follow token_dispatch"
        (dispatcher, plan), self._in_flight = self._in_flight, None
        if spare := plan.num_rows - hidden_states.shape[0]:
            hidden_states = F.pad(hidden_states, (0, 0, 0, spare))

        shared = self.shared_experts
        if shared is None:
            return dispatcher.combine(hidden_states, plan)
        # The shared experts finish here because the last stage may be replayed from a graph.
        shared.stream.wait_stream(torch.cuda.current_stream())
        hook = dispatcher.start_combine(hidden_states, plan)
        shared.linear_fc2_forward()
        shared.post_forward_comm()
        return hook() + shared.get_output()

    def combine_postprocess(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return hidden_states.view(self.hidden_shape)

    @property
    def _comm_manager(self) -> SimpleNamespace:
        """What the 1F1B overlap schedule reaches for when the config says `flex`.

        The schedule stores detached weights here. It also passes them as arguments, so each manager
        is thrown away with them.
        """
        counts = self.tokens_per_expert
        return SimpleNamespace(get_number_of_tokens_per_expert=lambda: counts)
