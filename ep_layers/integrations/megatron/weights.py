"""The parameters and the activation of Megatron's experts, as our experts take them."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from megatron.core import activations
from megatron.core.fusions import fused_bias_geglu
from megatron.core.transformer.moe.experts import SequentialMLP, TEGroupedMLP
from torch import Tensor, nn

from ep_layers import _torch_internals as internals
from ep_layers.integrations.megatron.support import refusal
from ep_layers.modules.experts.activations import CLAMP_LIMIT
from ep_layers.modules.experts.matrices import Matrices, Parts


class ExpertWeights:
    """Finds the parameters anew in each call, since wrappers replace them and move their data."""

    def __init__(self, module: Any, flag: str) -> None:
        self.module, self._flag = module, flag

    def matrices(self) -> Matrices:
        linears = self._linears()
        # The modules are not called, but in these hooks Megatron waits for their parameters.
        for linear in dict.fromkeys(linear for side in linears for linear, _ in side):
            for hook in internals.forward_pre_hooks(linear):
                hook(linear, ())
        up, down = (self._parameters(side, "weight") for side in linears)
        biases = []
        if self.module.config.add_bias_linear:
            biases = [torch.stack(self._parameters(side, "bias")) for side in linears]
        return Matrices(_parts(up), _parts(down), *biases)

    def check(self) -> None:
        """Raises InvalidInput unless the experts are two plain projections and nothing else."""
        sides = self._linears()
        names = ("weight", "bias") if self.module.config.add_bias_linear else ("weight",)
        used = {id(p) for side in sides for name in names for p in self._parameters(side, name)}
        for name, parameter in self.module.named_parameters():
            if id(parameter) not in used:
                raise refusal(self._flag, f"the experts' parameter {name}", "it would go unused")

    def _linears(self) -> list[list[tuple[nn.Module, str]]]:
        """For each projection and expert, its module and the suffix of its parameters' names."""
        experts, sides = self.module, ("linear_fc1", "linear_fc2")
        if type(experts).forward is SequentialMLP.forward:
            return [[(getattr(mlp, side), "") for mlp in experts.local_experts] for side in sides]
        if type(experts).forward is TEGroupedMLP.forward:
            suffixes = list(map(str, range(experts.num_local_experts)))
            linears = [getattr(experts, side) for side in sides]
            return [[(linear, suffix) for suffix in suffixes] for linear in linears]
        raise refusal(
            self._flag,
            f"experts of type {type(experts).__name__}",
            "it computes only what TEGroupedMLP and SequentialMLP do",
        )

    def _parameters(self, side: list[tuple[nn.Module, str]], name: str) -> list[Tensor]:
        found: list[Tensor] = []
        for linear, suffix in side:
            parameter = getattr(linear, name + suffix, None)
            if type(parameter) is not nn.Parameter or hasattr(parameter, "__fsdp_param__"):
                raise refusal(
                    self._flag,
                    f"the experts' {type(linear).__name__}",
                    f"its {name}{suffix} is not a plain parameter, as happens with adapters, "
                    "--use-megatron-fsdp and --use-torch-fsdp2",
                )
            found.append(parameter)
        return found


def _parts(weights: list[Tensor]) -> Parts:
    """Megatron's DDP marks the parameters for which it keeps a `main_grad`."""
    in_ddp = all(w.requires_grad and hasattr(w, "grad_added_to_main_grad") for w in weights)
    return Parts(weights, _MainGrads(weights) if in_ddp else None)


class _MainGrads(NamedTuple):
    weights: Sequence[Any]

    def buffers(self) -> list[Tensor]:
        return [weight.main_grad for weight in self.weights]

    def stand_ins(self) -> list[Tensor]:
        """DDP's hooks need a gradient, which they drop. Autograd takes an alias without a copy."""
        for weight in self.weights:
            weight.grad_added_to_main_grad = True
        first = self.weights[0]
        zeros = _zeros(first.shape, first.dtype, first.device)
        return [zeros.detach() for _ in self.weights]


@functools.cache
def _zeros(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device=device)


def activation_of(config: Any, flag: str) -> str | Callable[[Tensor], Tensor]:
    """The name of a built-in activation, or else a function, which no fused kernel runs."""
    function, limit = config.activation_func, config.activation_func_clamp_value
    gate = (limit, config.glu_linear_offset) if config.gated_linear_unit else None
    if function is F.silu and gate == (None, 0):
        return "swiglu"
    if config.use_te_activation_func:
        raise refusal(flag, "--use-te-activation-func", "it follows only that option's SwiGLU")
    is_quick_gelu = function in (activations.quick_gelu, fused_bias_geglu.quick_gelu)
    if is_quick_gelu and gate == (CLAMP_LIMIT, 1):
        return "clamped_swiglu"
    if function is activations.squared_relu and gate is None:
        return "squared_relu"
    warnings.warn(
        f"{flag} has no fused kernel for this model's activation, so its experts run in eager "
        f"PyTorch. It has SwiGLU, squared ReLU, and quick GeGLU with a clamp of {CLAMP_LIMIT} and "
        "an offset of 1",
        stacklevel=2,
    )
    return function if gate is None else functools.partial(_gated, function, *gate)


def _gated(
    function: Callable[[Tensor], Tensor], limit: float | None, offset: float, pre: Tensor
) -> Tensor:
    gate, up = pre.chunk(2, dim=-1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return function(gate) * (up + offset)
