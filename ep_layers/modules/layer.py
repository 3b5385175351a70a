"""The mixture-of-experts layer: it checks a call, routes it, and takes a LayerCall through it."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ep_layers.choices import ACTIVATIONS
from ep_layers.dispatcher import Dispatcher
from ep_layers.errors import InvalidInput
from ep_layers.modules import layer_checks, layer_parts, refusal
from ep_layers.modules.experts.custom import CustomExperts
from ep_layers.modules.experts.precision import check_precision
from ep_layers.modules.experts.shared import SharedExpert
from ep_layers.modules.layer_call import LayerCall
from ep_layers.modules.layer_checks import Callback, LayerInputs
from ep_layers.modules.lending.limits import check_redundant_experts
from ep_layers.modules.registry import CompileHandle, LayerState, live_layers
from ep_layers.modules.router.aux_losses import AuxLosses
from ep_layers.modules.router.config import RouterConfig
from ep_layers.modules.router.custom import CustomRouter
from ep_layers.modules.router.load_stats import LoadStats
from ep_layers.modules.router.router import Router, is_stock, route_call, router_matrix
from ep_layers.modules.sharding import require_same_shapes
from ep_layers.training import hooks
from ep_layers.transport.caller import Caller, CallSite
from ep_layers.validation import FLOAT_DTYPES, check_choice, check_flag, check_size

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class EPMoELayer(nn.Module):
    """A mixture of experts, split over the ranks of `ep_group`. Building one does not communicate.

    Args:
        hidden_size: H, the size of a token.
        moe_ffn_hidden_size: I, the width of an expert. It is not used with your own experts.
        num_experts: E, over all ranks. The number of ranks must divide it.
        top_k: K, the number of experts that the router picks for a token.
        ep_group: A ProcessGroup or 1-D DeviceMesh. None keeps every expert in this process.
        score: How logits become scores: `"softmax"` or `"sigmoid"`.
        renormalize: Whether to divide a token's K scores by their sum. None means True, but with
            `top_k=1` you must choose, since True then gives the router no gradient from the output.
        route_scale: A factor on the route weights.
        num_groups: Splits the experts into this many equal, contiguous groups.
        top_groups: How many of its best groups a token may use. None means all.
        aux_loss_coeff: The weight of the balance loss over a call's tokens.
        seq_aux_loss_coeff: The weight of the balance loss within each sequence of an input
            `[..., length, H]`.
        z_loss_coeff: The weight of the router's z loss.
        expert_bias_rate: Adds the buffer `router.expert_bias`, which sways the choice of experts
            but not their weights. `update_expert_bias` moves it by this much.
        capacity_factor: In each call, drops an expert's lightest routes beyond this multiple of an
            even share. None drops nothing.
        activation: `"swiglu"`, `"geglu"`, `"clamped_swiglu"` or `"squared_relu"`.
        linear_bias: Whether the built-in router's and experts' projections have biases.
        shared_ffn_hidden_size: Adds a shared expert of this width, which processes every token.
        shared_gate: Whether the shared expert's output is multiplied by a learned sigmoid.
        router: Your own module, which maps tokens `[T, H]` to a `Routing`. It is also passed
            `expert_bias` if there is one, and `topk_idx` to replay routes. It rules out
            `renormalize`, `route_scale`, `num_groups` and `top_groups`.
        experts: `"transformer_engine"`, or your own module, which maps a `Dispatched` to rows
            `[N, H]` and whose tensors are all `[E/R, ...]`.
        fused: True uses the fused kernels or raises, False uses eager PyTorch, and None uses the
            kernels wherever they can run.
        expert_sms: The most SMs that the fused experts occupy. None means all that are free.
        expert_precision: `"fp8_block128"` runs the experts' GEMMs on e4m3 values, with a scale for
            each 128 channels of a row and each 128×128 block of a weight. Tokens and gradients are
            then dispatched in FP8, whatever `quantization` is. H and I must be multiples of 128.
            It cannot be used with `experts` or `linear_bias`. None computes in the tokens' dtype.
        fp8_weights: Whether the experts' weights are stored in that format, for inference. They
            then get no gradient. It needs `expert_precision`.
        recompute_dispatch: Whether backward dispatches `x` again, so that the rows `[N, H]` need
            not be kept. It cannot be used with `experts`.
        num_chunks: Sends a call's tokens in this many parts, each while another's experts run.
        redundant_experts: Gives each rank this many slots, in which it runs rows of busier ranks'
            experts. It cannot be used with `experts`.
        device: The device of the parameters that the layer creates.
        dtype: Their dtype: bfloat16, float16, float32 or float64.
        dispatcher: A Dispatcher to use, whose group is then the layer's.
        **dispatcher_options: Otherwise, the options of the layer's own Dispatcher.

    Attributes:
        router: The module that routes. Your own is `router.module`.
        experts: The module with this rank's experts. Your own is `experts.module`.
        shared_expert: The shared expert, or None.
        hidden_size: H.
        moe_ffn_hidden_size: I.
        num_experts: E.
        top_k: K.
        num_chunks: As given. It may be changed between calls, alike on all ranks.
        recompute_dispatch: As given. It may be changed between calls, alike on all ranks.

    Raises:
        InvalidInput: If an option is unknown, has a bad value or conflicts with another.
    """

    def __init__(
        self,
        hidden_size: int,
        moe_ffn_hidden_size: int,
        num_experts: int,
        top_k: int,
        *,
        ep_group: "dist.ProcessGroup | DeviceMesh | None" = None,
        score: str = "softmax",
        renormalize: bool | None = None,
        route_scale: float = 1.0,
        num_groups: int = 1,
        top_groups: int | None = None,
        aux_loss_coeff: float = 0.0,
        seq_aux_loss_coeff: float = 0.0,
        z_loss_coeff: float = 0.0,
        expert_bias_rate: float | None = None,
        capacity_factor: float | None = None,
        activation: str = "swiglu",
        linear_bias: bool = False,
        shared_ffn_hidden_size: int | None = None,
        shared_gate: bool = False,
        router: nn.Module | None = None,
        experts: nn.Module | str | None = None,
        fused: bool | None = None,
        expert_sms: int | None = None,
        expert_precision: str | None = None,
        fp8_weights: bool = False,
        recompute_dispatch: bool = False,
        num_chunks: int = 1,
        redundant_experts: int = 0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        dispatcher: Dispatcher | None = None,
        **dispatcher_options: Any,
    ) -> None:
        super().__init__()
        layer_parts.require_known(EPMoELayer, dispatcher_options)
        self.hidden_size = check_size("hidden_size", hidden_size)
        self.moe_ffn_hidden_size = check_size("moe_ffn_hidden_size", moe_ffn_hidden_size)
        self.num_chunks = check_size("num_chunks", num_chunks)
        self.num_experts, self.top_k = num_experts, top_k
        self.recompute_dispatch = recompute_dispatch
        check_choice("dtype", dtype, (None, *FLOAT_DTYPES))
        check_choice("activation", activation, ACTIVATIONS)
        check_flag("linear_bias", linear_bias)
        if check_flag("shared_gate", shared_gate) and shared_ffn_hidden_size is None:
            raise InvalidInput("shared_gate needs a shared expert; set shared_ffn_hidden_size")
        layer_parts.require_experts(
            experts, fused, expert_sms, recompute_dispatch, redundant_experts, expert_precision
        )
        sizes = hidden_size, moe_ffn_hidden_size
        precision = check_precision(expert_precision, *sizes, activation, linear_bias)
        if check_flag("fp8_weights", fp8_weights) and precision is None:
            raise InvalidInput("fp8_weights needs expert_precision; set it to 'fp8_block128'")
        layer_parts.require_dispatcher(dispatcher, dispatcher_options)
        layer_parts.require_router(router, top_k, renormalize, route_scale, num_groups, top_groups)
        config = RouterConfig(
            num_experts=num_experts,
            top_k=top_k,
            score=score,
            renormalize=True if renormalize is None else renormalize,
            route_scale=route_scale,
            num_groups=num_groups,
            top_groups=num_groups if top_groups is None else top_groups,
            aux_loss_coeff=aux_loss_coeff,
            seq_aux_loss_coeff=seq_aux_loss_coeff,
            z_loss_coeff=z_loss_coeff,
            capacity_factor=capacity_factor,
        )

        own, sharding = layer_parts.new_dispatcher(
            num_experts, ep_group, dispatcher, experts, dispatcher_options
        )
        self._num_slots = check_redundant_experts(redundant_experts, num_experts, own.num_ranks)
        self._state = LayerState(AuxLosses(config), LoadStats(config, self._num_slots))

        common: dict[str, Any] = {"bias": linear_bias, "device": device, "dtype": dtype}
        self.router: Router | CustomRouter
        if router is None:
            self.router = Router(hidden_size, config, expert_bias_rate, fused=fused, **common)
        else:
            self.router = CustomRouter(router, hidden_size, config, expert_bias_rate, device)
        common["activation"] = activation
        computing = {"fused": fused, "num_sms": expert_sms, "precision": precision}
        self.experts = layer_parts.new_experts(
            experts, sizes, sharding, fp8_weights, **computing, **common
        )
        self.shared_expert = None
        if shared_ffn_hidden_size is not None:
            width = check_size("shared_ffn_hidden_size", shared_ffn_hidden_size)
            self.shared_expert = SharedExpert(hidden_size, width, gate=shared_gate, **common)
        layer_checks.sample_weight(self.router, self.experts, None)  # raises if there is none
        self.dispatcher = own if dispatcher is None else dispatcher
        self.register_load_state_dict_pre_hook(require_same_shapes)
        self._options = {
            "hidden_size": hidden_size,
            "moe_ffn_hidden_size": moe_ffn_hidden_size,
            **dataclasses.asdict(config),
            "expert_bias_rate": self.router.expert_bias_rate,
            "activation": activation,
            "linear_bias": linear_bias,
            "shared_ffn_hidden_size": shared_ffn_hidden_size,
            "shared_gate": shared_gate,
            "expert_precision": precision,
            "fp8_weights": fp8_weights,
            "redundant_experts": self._num_slots,
            "router": "built in" if router is None else "of your own",
            "experts": "of your own" if isinstance(experts, nn.Module) else "built in",
        }
        self._register()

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
        """Route the tokens, run their experts and sum the results. Every rank of the group calls.

        Args:
            x: This rank's tokens, `[..., H]`, of which there may be none. They must have the
                parameters' dtype, except under autocast.
            topk_idx: Routes to take in place of the router's, `[..., K]` int32 or int64, where -1
                is no route. The router still supplies their weights.
            topk_weights: The weights of those routes, `[..., K]`. The router then does not run.
            padding_mask: `[...]` bool. A token marked True is not sent or counted, and gives zeros.
            on_dispatch: Called with `x` while the tokens travel. It returns None, or a tensor of
                the same shape that is added to the output.
            on_combine: The same, called while the experts' results travel back.

        Returns:
            The output, `[..., H]`, in the parameters' dtype, or under autocast in that one.

        Raises:
            InvalidInput: On every rank, if one passes a bad argument. With static shapes, the
                output is NaN instead, and `check` raises the error. That holds for the two below.
            CapacityExceeded: If a rank has too many tokens or rows, or runs out of memory.
            RankMismatch: If the ranks call different layers, or layers with different options.
            PeerTimeout: If another rank does not arrive in time.
        """
        inputs = LayerInputs(x, topk_idx, topk_weights, padding_mask, on_dispatch, on_combine)
        if torch.compiler.is_compiling():
            from ep_layers.modules.torch_compile import operators

            return operators.forward(self, self._compile_handle.tensor, inputs)
        return self._run(inputs)

    def start(
        self,
        x: Tensor,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        *,
        padding_mask: Tensor | None = None,
    ) -> Callable[[], Callable[[], Tensor]]:
        """Make the call in three stages. Work between them overlaps a transfer in both passes.

        Leave the arguments unchanged until the last stage. The layer's own module hooks do not run.

        ```
        run_experts = layer.start(x)  # routes, and starts the dispatch
        finish = run_experts()  # waits for it, runs the experts, and starts the combine
        y = finish()
        ```

        Args:
            x: This rank's tokens, `[..., H]`, as in `forward`.
            topk_idx: Routes to take, `[..., K]`, as in `forward`.
            topk_weights: Their weights, `[..., K]`, as in `forward`.
            padding_mask: `[...]` bool, as in `forward`.

        Returns:
            The second stage, which returns the third. Each runs once, and then repeats its result.

        Raises:
            EPError: In any stage, the errors of `forward`.
        """
        return self._start(LayerInputs(x, topk_idx, topk_weights, padding_mask), True).stages()

    def _run(self, inputs: LayerInputs) -> Tensor:
        x, on_combine = inputs.x, inputs.on_combine
        with self._start(inputs, staged=False) as call:
            call.run_experts(overlap=on_combine is not None)
            if on_combine is not None and call.error is None:
                call.addends += layer_checks.addends_from("on_combine", on_combine(x), x)
            return call.finish()

    def _start(self, inputs: LayerInputs, staged: bool) -> LayerCall:
        """Check and route a call, start its dispatch, and do the work that goes beside that."""
        router, shared_expert, state = self.router, self.shared_expert, self._state
        weight = layer_checks.sample_weight(router, self.experts, state.gathered)
        if weight.is_meta:
            raise InvalidInput(
                "the layer is on the meta device; call to_empty(device=...), "
                "then reset_parameters() or load a checkpoint"
            )
        apart = staged or inputs.on_dispatch is not None or inputs.on_combine is not None
        if error := layer_checks.call_error(inputs, self.hidden_size, weight):
            return self._start_refused(inputs, error, weight, apart)
        x, mask, on_dispatch = inputs.x, inputs.padding_mask, inputs.on_dispatch
        with self._new_call(x) as call:
            tokens, call.padding_mask, call.load_stats = x, mask, state.load_stats
            if x.dim() != 2:
                tokens, call.output_shape = x.reshape(-1, self.hidden_size), x.shape
            if mask is not None:
                # Padding may hold NaN, which would reach the weights' gradients as 0 * NaN.
                tokens = tokens.masked_fill(mask.reshape(-1, 1), 0)
            if inputs.topk_idx is None:
                call.may_misroute = not is_stock(router, self.num_experts)
            ids, weights = route_call(router, state, tokens, inputs, self.training)
            if tokens.dtype != (dtype := layer_checks.compute_dtype(weight)):
                tokens = tokens.to(dtype)
            overlap = staged or shared_expert is not None or on_dispatch is not None
            call.start_dispatch(tokens, ids, weights, overlap=overlap, apart=apart)
            if shared_expert is not None:
                call.addends.append(shared_expert(tokens).view(x.shape))
            if on_dispatch is not None:
                call.addends += layer_checks.addends_from("on_dispatch", on_dispatch(x), x)
        return call

    def _start_refused(
        self, inputs: LayerInputs, error: str, weight: Tensor, apart: bool
    ) -> LayerCall:
        """Join the other ranks' transfers with a stand-in, which reaches every dense parameter."""
        token = refusal.stand_in(inputs.x, self.hidden_size, weight)
        with self._new_call(token) as call:
            if isinstance(inputs.x, Tensor) and not inputs.x.is_nested:
                call.output_shape = inputs.x.shape
            if inputs.topk_weights is None:
                _, weights = route_call(self.router, self._state, token, None, self.training)
            else:
                weights = refusal.stand_in(inputs.topk_weights, self.top_k, weight)
            call.start_refused(error, token, weights, apart=apart)
            if self.shared_expert is not None:
                call.addends.append(self.shared_expert(token).sum())
        return call

    def _new_call(self, x: Tensor) -> LayerCall:
        custom = isinstance(experts := self.experts, CustomExperts)
        return LayerCall(
            self._dispatcher,
            self._site(),
            x,
            experts,
            weighted_combine=custom,
            num_chunks=self.num_chunks,
            recompute_dispatch=self.recompute_dispatch and not custom,
            redundant_experts=0 if custom else self._num_slots,
        )

    @property
    def dispatcher(self) -> Dispatcher:
        """Moves the tokens. It may be replaced by another for the same experts and ranks."""
        return self._dispatcher

    @dispatcher.setter
    def dispatcher(self, other: Dispatcher) -> None:
        layer_parts.require_fit(other, self.experts)
        self._dispatcher = other

    def reset_parameters(self) -> None:
        """Draw all weights again, as is needed after `to_empty`.

        Raises:
            InvalidInput: If your own router or experts have no `reset_parameters`.
        """
        self.router.reset_parameters()
        self.experts.reset_parameters()
        if self.shared_expert is not None:
            self.shared_expert.reset_parameters()

    def extra_repr(self) -> str:
        sizes = "hidden_size", "moe_ffn_hidden_size", "num_experts", "top_k"
        shown = ", ".join(f"{name}={getattr(self, name)}" for name in sizes)
        return f"{shown}, local_experts={self.experts.sharding.local_experts}"

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        self._register()

    def _register(self) -> None:
        self._caller = Caller(self.dispatcher.group, self._agreed_options, self._replicated_weight)
        self._compile_handle = CompileHandle(self, EPMoELayer._run, EPMoELayer._site)
        live_layers[self] = self._state
        hooks.install()

    def _agreed_options(self) -> dict[str, object]:
        return self._options

    def _replicated_weight(self) -> Tensor | None:
        return router_matrix(self.router)

    def _site(self) -> CallSite:
        return self._caller.site(
            num_chunks=self.num_chunks, recompute_dispatch=self.recompute_dispatch
        )
