"""Reads a module on transformers' common experts interface: its flags, its gate and its weights."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ep_layers.errors import InvalidInput
from ep_layers.modules.experts.activations import activate
from ep_layers.modules.experts.matrices import Matrices

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
SCALES = "_scale_inv"  # ends the name of an FP8 weight's scales, which multiply its values
WIDEN = "quantization_config=transformers.FineGrainedFP8Config(dequantize=True)"
_FLAGS = {"has_gate", "has_bias", "is_transposed", "is_concatenated", "has_post_expert_norm"}
_GATED, _UNGATED = ("swiglu", "geglu", "clamped_swiglu"), ("squared_relu",)

# By the name of a weight: LoRA's [E/R, r, in] and [E/R, out, r], with the scaling applied.
Adapters = Mapping[str, tuple[Tensor, Tensor]]


def is_experts(module: nn.Module) -> bool:
    return vars(module).keys() >= _FLAGS


def stays_fp8(module: nn.Module) -> bool:
    return hasattr(module, f"down_proj{SCALES}")


def only_decodes(what: str) -> InvalidInput:
    return InvalidInput(
        f"the experts hold a checkpoint's FP8 weights, which cannot be {what}; load the model "
        f"with {WIDEN}"
    )


def quantised(evidence: str) -> InvalidInput:
    return InvalidInput(
        f"the model is quantised ({evidence}), which is not supported; load a checkpoint in "
        "bfloat16, float16, float32, blockwise FP8 or MXFP4 with "
        "ep_layers.integrations.transformers.from_pretrained"
    )


def weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def require_supported(module: Any) -> None:
    """Raises if the module has a tensor of which its flags say nothing."""
    kind, names = type(module).__name__, weight_names(module)
    known = {*names, *(f"{name}_bias" for name in names if module.has_bias)}
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if name in known and tensor.dtype not in DTYPES.values():
            raise quantised(f"{kind}.{name} is {tensor.dtype}")
        if name not in known and not (module.has_post_expert_norm and "norm." in name):
            raise InvalidInput(
                f"{kind} has the tensor {name!r} besides {sorted(known)}, as quantised experts and "
                "learned activations do; use transformers' own implementations for this model"
            )


def width_of(module: Any) -> int:
    return int(module.down_proj.shape[1 if module.is_transposed else 2])


def hidden_size_of(module: Any) -> int:
    return int(module.down_proj.shape[2 if module.is_transposed else 1])


def gate_of(module: Any) -> Callable[[Tensor], Tensor]:
    """The module's own function from pre-activations, in its own order, to hidden units."""
    return module._apply_gate if module.has_gate else module.act_fn


def is_interleaved(module: Any) -> bool:
    return bool(module.has_gate and not module.is_concatenated)


def builtin_activation(module: Any) -> str | None:
    """The activation of the fused kernels that computes what the module's gate does, if any.

    No name or setting says that for every family, so the two are compared, on all pairs of gate
    and unit from a thousandth to a million in either sign. That also finds any clamp.
    """
    sizes = torch.logspace(-3, 6, 46, dtype=torch.float64, device="cpu")
    values, width = torch.cat([-sizes, sizes]), width_of(module)
    pairs = torch.cartesian_prod(values, values)
    pairs = torch.cat([pairs, pairs.new_zeros(-len(pairs) % width, 2)]).view(-1, width, 2)
    ours = pairs.mT.flatten(1) if module.has_gate else pairs[..., 0]
    theirs = gate_of(module)((pairs.flatten(1) if is_interleaved(module) else ours).clone())
    for name in _GATED if module.has_gate else _UNGATED:
        if torch.allclose(activate(name, ours), theirs.double(), rtol=1e-5, atol=1e-6):
            return name
    return None


def matrices_of(module: Any, adapters: Adapters, gates_first: bool) -> Matrices:
    """Views of the module's weights, unless `gates_first` has to reorder them."""

    def ordered(tensor: Tensor) -> Tensor:
        if not (gates_first and is_interleaved(module)):
            return tensor
        return tensor.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)

    fields = {}
    for field, name in zip(("up", "down"), weight_names(module), strict=True):
        weight = getattr(module, name)
        outputs = {field: weight.mT if module.is_transposed else weight}
        if module.has_bias:
            outputs[f"{field}_bias"] = getattr(module, f"{name}_bias")
        if stays_fp8(module):
            fields[f"{field}_scales"] = getattr(module, name + SCALES)
        if name in adapters:
            fields[f"{field}_a"], outputs[f"{field}_b"] = adapters[name]
        fields |= {key: ordered(part) if field == "up" else part for key, part in outputs.items()}
    return Matrices(**fields)
