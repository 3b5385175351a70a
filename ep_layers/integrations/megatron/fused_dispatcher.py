"""Megatron's dispatch, experts and combine as one `LayerCall`, on Megatron's own parameters.

The whole call is normally made in the experts' stage, so that it can hide its own transfers, and
the stages on either side pass their tensors on. Where Megatron's schedule hides the transfers
behind other work, each stage does its own part.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ep_layers.errors import EPError
from ep_layers.integrations.megatron.options import fused_flag
from ep_layers.integrations.megatron.token_dispatcher import TokenDispatcher, named_by_flags
from ep_layers.integrations.megatron.weights import ExpertWeights, activation_of
from ep_layers.modules.experts.base import ForeignExperts
from ep_layers.modules.experts.precision import check_precision
from ep_layers.modules.experts.weight_casts import casts_of
from ep_layers.modules.layer_call import LayerCall
from ep_layers.modules.layer_checks import compute_dtype
from ep_layers.modules.lending.limits import check_redundant_experts
from ep_layers.plan import Dispatched, Plan
from ep_layers.validation import check_size

_SCHEDULES_APART = ("overlap_moe_expert_parallel_comm", "moe_shortcut_parallel")


class FusedDispatcher(TokenDispatcher):
    """It needs `use_experts` before its first call."""

    def __init__(self, *args: Any, options: dict[str, Any], **kwargs: Any) -> None:
        super().__init__(*args, options=options, **kwargs)
        config, dispatcher = self.config, self.dispatcher
        flag = fused_flag(options)
        assert flag is not None
        width, activation = config.moe_ffn_hidden_size // self.tp_size, activation_of(config, flag)
        asked = dict(options)
        if config.fp8:  # the recipe is the blockwise one, which is ours too
            asked.setdefault("expert_precision", "fp8_block128")
        with named_by_flags(asked):
            self.expert_precision = check_precision(
                asked.get("expert_precision"),
                getattr(config, "moe_latent_size", None) or config.hidden_size,
                width,
                activation,
                config.add_bias_linear,
            )
            self._num_slots = check_redundant_experts(
                options.get("redundant_experts", 0), dispatcher.num_experts, dispatcher.num_ranks
            )
            if (num_sms := options.get("expert_sms")) is not None:
                check_size("expert_sms", num_sms)
        self.weights = ExpertWeights(None, flag)
        self._new_experts = functools.partial(
            ForeignExperts,
            self.weights.matrices,
            width,
            dispatcher.rank,
            activation=activation,
            num_sms=num_sms,
            precision=self.expert_precision,
        )
        self._experts = self._new_experts()
        self._apart = any(getattr(config, name, False) for name in _SCHEDULES_APART)
        # Between the stages, if they run apart.
        self._dispatched: tuple[LayerCall, Dispatched] | None = None
        self._computed: tuple[LayerCall, Plan] | None = None

    def use_experts(self, experts: Any) -> None:
        self.weights.module = experts
        self.weights.check()

    def _expert_alignment(self) -> int:
        return 1

    def _agreed_options(self) -> dict[str, object]:
        return {
            "fused_experts": True,
            "expert_precision": self.expert_precision,
        } | super()._agreed_options()

    def _summary(self) -> str:
        slots = f", with {self._num_slots} redundant experts on each rank" * bool(self._num_slots)
        precision = f", in {self.expert_precision}" * bool(self.expert_precision)
        return f"; ep_layers runs the experts too{precision}{slots}"

    def _new_call(self, tokens: Tensor) -> LayerCall:
        dispatcher, _ = self._dispatcher_for(len(tokens))
        site, experts = self._caller.site(), self._experts
        if (
            self.expert_precision
        ):  # the casts belong to the module, and not to a copy of this object
            experts = self._new_experts(casts=casts_of(self.weights.module))
        return LayerCall(dispatcher, site, tokens, experts, redundant_experts=self._num_slots)

    def _chunk(self, tokens: Tensor, probs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return tokens.to(compute_dtype(tokens)), self._take_ids(), probs

    def token_dispatch(self, hidden_states: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        if not self._apart:
            return hidden_states, probs
        with self._new_call(hidden_states) as call:
            got = call.dispatch_apart(*self._chunk(hidden_states, probs))
        self._note_dispatch(len(hidden_states))
        self._dispatched = call, got
        return got.tokens, got.weights

    def run_experts(
        self, megatrons: Callable[..., Any], experts: Any, hidden_states: Tensor, probs: Tensor
    ) -> tuple[Tensor, None]:
        if experts is not self.weights.module or not self._started:
            self.use_experts(experts)
        run = self._experts_alone if self._apart else self._whole_call
        return run(hidden_states, probs), None

    def _whole_call(self, tokens: Tensor, probs: Tensor) -> Tensor:
        shared = self.shared_experts
        with self._new_call(tokens) as call:
            call.start_dispatch(*self._chunk(tokens, probs), overlap=shared is not None)
            if shared is not None:
                shared.pre_forward_comm(tokens)
                shared.linear_fc1_forward_and_act()
            call.run_experts(overlap=shared is not None)
            if shared is not None:
                shared.stream.wait_stream(torch.cuda.current_stream())
                shared.linear_fc2_forward()
                shared.post_forward_comm()
            y = call.finish()
        self._note_dispatch(len(tokens))
        return y if shared is None else y + shared.get_output()

    def _experts_alone(self, rows: Tensor, weights: Tensor) -> Tensor:
        assert self._dispatched is not None, "the experts must follow token_dispatch"
        (call, got), self._dispatched = self._dispatched, None
        if rows.is_cuda:  # the dispatch's stream must not reuse these while this one reads them
            for tensor in rows, weights, got.offsets:
                tensor.record_stream(torch.cuda.current_stream())
        self._computed = call, got.plan
        with call:
            return call.compute_apart(dataclasses.replace(got, tokens=rows, weights=weights))

    def dispatch_postprocess(self, hidden_states: Tensor, probs: Tensor) -> Any:
        raise EPError(
            "with --moe-ep-layers-fused-experts the experts must run through Megatron's "
            "MoELayer.routed_experts_compute, but this layer calls dispatch_postprocess itself; "
            "use --moe-ep-layers alone"
        )

    def token_combine(self, hidden_states: Tensor) -> Tensor:
        if not self._apart:
            return hidden_states
        assert self._computed is not None, "token_combine must follow the experts"
        (call, plan), self._computed = self._computed, None
        with call:
            return call.combine_apart(hidden_states, plan)
