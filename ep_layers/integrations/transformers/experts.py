"""What takes the place of a model's experts module: dispatch, this rank's experts, and combine."""

from typing import Any

import torch
from torch import Tensor

from ep_layers.dispatcher import Dispatcher
from ep_layers.errors import InvalidInput
from ep_layers.modules.experts.activations import CLAMP_ALPHA, CLAMP_LIMIT, activate
from ep_layers.modules.experts.eager import Redispatch, grouped_linear, scaled_bias
from ep_layers.modules.experts.experts import Experts
from ep_layers.modules.experts.gather import Gathered
from ep_layers.modules.experts.grouped_gemm import library_gemm
from ep_layers.modules.experts.matrices import Matrices
from ep_layers.modules.layer_call import LayerCall
from ep_layers.modules.layer_checks import compute_dtype
from ep_layers.modules.sharding import ExpertSharding
from ep_layers.plan import Dispatched
from ep_layers.transport.caller import Caller

_ACTIVATIONS = {
    "silu": "swiglu",
    "swish": "swiglu",
    "gelu_new": "geglu",
    "gelu_pytorch_tanh": "geglu",
}


class ParallelExperts(Experts):
    """This rank's part of `whole`, with the same call, parameter names and layout."""

    def __init__(
        self, whole: Any, dispatcher: Dispatcher, sharding: ExpertSharding, fused: bool | None
    ) -> None:
        activation = self._activation_of(whole)
        # The sizes are those of the parameters that are put in below.
        super().__init__(
            1, 1, sharding, activation=activation, bias=whole.has_bias, fused=fused, device="meta"
        )
        self.dispatcher = dispatcher
        self._shape = list(whole.down_proj.shape[1:])
        self._caller = Caller(dispatcher.group, self._agreed_options, None)
        self.train(whole.training)
        self._is_hf_initialized = getattr(whole, "_is_hf_initialized", False)
        self.may_repeat = not whole.down_proj.is_meta
        for name, parameter in whole.named_parameters():
            if sharding.group is not None:  # in place, for an optimizer that holds it already
                own, parameter.grad = sharding.to_local(parameter.data, name), None
                # Only a change of dtype drops the gradient node of an earlier forward pass.
                parameter.data = own.new_empty(0, dtype=torch.complex64)
                parameter.data = own
            delattr(self, name)  # optimizers go by the parameters' order
            self.register_parameter(name, parameter)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._caller = Caller(self.dispatcher.group, self._agreed_options, None)

    def _agreed_options(self) -> dict[str, object]:
        bias = len(self._names) > 2
        return {"activation": self.activation, "bias": bias, "down_proj of shape": self._shape}

    def extra_repr(self) -> str:
        return f"local_experts={self.sharding.local_experts}, {super().extra_repr()}"

    def forward(  # type: ignore[override]
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        """[T, H], [T, K], [T, K] -> [T, H]."""
        # transformers compiles decoding by itself, and the compiler must not trace a transfer.
        run = torch.compiler.disable(self._run) if torch.compiler.is_compiling() else self._run
        return run(hidden_states, top_k_index, top_k_weights)

    def _run(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        site, forward = self._caller.site(), super().forward
        with LayerCall(self.dispatcher, site, x, self, experts_forward=forward) as call:
            call.start_dispatch(x.to(compute_dtype(self.down_proj)), ids, weights, overlap=False)
            call.run_experts(overlap=False)
            return call.finish().to(x.dtype)

    @staticmethod
    def _activation_of(whole: Any) -> str:
        if (name := whole.config.hidden_act) not in _ACTIVATIONS:
            raise InvalidInput(f"hidden_act is {name!r}, but must be one of {list(_ACTIVATIONS)}")
        return _ACTIVATIONS[name]


class InterleavedExperts(ParallelExperts):
    """gpt-oss's: matrices are [E/R, in, out], and gates and ups take turns among the outputs.

    The fused kernels need a copy in their own layout. That is made only for so many rows that the
    eager path's activations would take more memory, and so never for decoding.
    """

    def can_gather(self, x: Tensor, num_rows: int) -> bool:
        count, _, hidden_size = self.down_proj.shape
        worth_copying = self.fused or 4 * num_rows > count * hidden_size
        return worth_copying and super().can_gather(x, num_rows)

    @property
    def _width(self) -> int:
        return self.down_proj.shape[1]

    def _compute(
        self,
        got: Dispatched,
        matrices: Matrices,
        redispatch: Redispatch | None,
        passes_on: tuple[str, ...],
        *rest: Any,
    ) -> tuple[Tensor, ...]:
        rows, weights = got.tokens, got.weights
        up, down, up_bias, down_bias = matrices[:4]
        assert isinstance(up, Tensor) and isinstance(down, Tensor)
        assert up_bias is not None and down_bias is not None
        if self.fused or isinstance(got, Gathered) or self.can_gather(rows, len(rows)):
            ours = _gates_first(up.mT), down.mT.contiguous(), _gates_first(up_bias), down_bias
            return super()._compute(got, Matrices(*ours), redispatch, passes_on, *rest)

        gemm = library_gemm(rows, self._width, got.offsets, got.tokens_per_expert_cpu)

        def linear(inputs: Tensor, matrix: Tensor, bias: Tensor, scales: Tensor) -> Tensor:
            product = grouped_linear(inputs, matrix.mT, gemm)
            return product + scaled_bias(scales.to(rows.dtype), bias, gemm)

        with torch.autocast(rows.device.type, enabled=False):
            pre = linear(rows, up, up_bias, torch.ones_like(weights))
            hidden = activate(self.activation, _gates_first(pre)) * weights[:, None]
            return (linear(hidden.to(rows.dtype), down, down_bias, weights),)

    @staticmethod
    def _activation_of(whole: Any) -> str:
        if (whole.alpha, whole.limit) != (CLAMP_ALPHA, CLAMP_LIMIT):
            raise InvalidInput(
                f"the experts' alpha and limit are {whole.alpha} and {whole.limit}, but must be "
                f"gpt-oss's own {CLAMP_ALPHA} and {CLAMP_LIMIT}"
            )
        return "clamped_swiglu"


def _gates_first(interleaved: Tensor) -> Tensor:
    """Along dimension 1."""
    return interleaved.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)
