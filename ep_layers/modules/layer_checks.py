"""Checks what a layer is called with."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ep_layers.errors import InvalidInput
from ep_layers.modules.registry import Gathered
from ep_layers.validation import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    tensor_error,
)

Callback = Callable[[Tensor], Tensor | None]

_AUTOCAST_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class LayerInputs(NamedTuple):
    """The arguments of `EPMoELayer.forward`. Until they are checked, they may be anything."""

    x: Tensor
    topk_idx: Tensor | None
    topk_weights: Tensor | None
    padding_mask: Tensor | None
    on_dispatch: Callback | None = None
    on_combine: Callback | None = None


class BadResult(Exception):
    """A user's callback or router has returned what the layer cannot use."""


def sample_weight(router: nn.Module, experts: nn.Module, gathered: Gathered | None) -> Tensor:
    """A tensor on the device and of the dtype that x must have. Built-in parts decide first."""
    weight: Tensor | None = getattr(experts, "down_proj", None)
    if weight is not None and weight.dtype not in FLOAT_DTYPES:  # it is stored in FP8
        weight = None
    if weight is None and (weight := getattr(router, "weight", None)) is None:
        parameters = itertools.chain(experts.parameters(), router.parameters())
        if (weight := next((p for p in parameters if p.dtype in FLOAT_DTYPES), None)) is None:
            raise InvalidInput(
                "neither router= nor experts= has a floating-point parameter, which would give "
                "the layer its dtype and device; add one"
            )
    if gathered is None:
        return weight
    return torch.empty(0, dtype=gathered.dtype or weight.dtype, device=gathered.device_type)


def compute_dtype(weight: Tensor) -> torch.dtype:
    """The dtype of the rows that travel and of the experts' GEMMs."""
    kind = weight.device.type
    if weight.dtype != torch.float64 and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return weight.dtype


def routes_error(
    x: Tensor,
    topk_idx: Tensor | None,
    hidden_size: int,
    dtypes: tuple[torch.dtype, ...],
    device: torch.device | None,
) -> str | None:
    """What is wrong with the arguments that a layer and its router have in common, if anything."""
    if error := tensor_error("x", x, None, dtypes, device):
        return error
    if x.shape[-1:] != (hidden_size,):
        return f"x has shape {list(x.shape)}, but must end in hidden_size, {hidden_size}"
    if topk_idx is None:
        return None
    return tensor_error("topk_idx", topk_idx, (*x.shape[:-1], "K"), INDEX_DTYPES, x.device)


def call_error(inputs: LayerInputs, hidden_size: int, weight: Tensor) -> str | None:
    """What is wrong with a call to a layer, if anything. `weight` has its dtype and device."""
    x, topk_idx, topk_weights, padding_mask, on_dispatch, on_combine = inputs
    dtype, device = weight.dtype, weight.device
    casts = dtype != torch.float64 and torch.is_autocast_enabled(device.type)
    dtypes = _AUTOCAST_DTYPES if casts else (dtype,)
    if error := routes_error(x, topk_idx, hidden_size, dtypes, device):
        return error
    if topk_weights is not None:
        if topk_idx is None:
            return "topk_weights was given without topk_idx; pass both"
        if error := tensor_error(
            "topk_weights", topk_weights, topk_idx.shape, FLOAT_DTYPES, device
        ):
            return error
    if padding_mask is not None:
        if isinstance(padding_mask, Tensor) and padding_mask.dtype != torch.bool:
            return (
                f"padding_mask is {padding_mask.dtype}, but must be torch.bool, where True is "
                "padding; for an attention_mask, pass attention_mask == 0"
            )
        if error := tensor_error("padding_mask", padding_mask, x.shape[:-1], (torch.bool,), device):
            return error
    for name, callback in ("on_dispatch", on_dispatch), ("on_combine", on_combine):
        if callback is not None and not callable(callback):
            return f"{name} is of type {type(callback).__name__}, but must be a function of x"
    return None


def addends_from(name: str, result: object, x: Tensor) -> list[Tensor]:
    """What the callback `name` adds to the output with its `result`: one tensor or none."""
    if result is None:
        return []
    if not isinstance(result, Tensor):
        raise BadResult(
            f"{name} returned a {type(result).__name__}, but must return a tensor or None"
        )
    if result.shape != x.shape or result.device != x.device:
        raise BadResult(
            f"{name} returned shape {list(result.shape)} on {result.device}, but the output that "
            f"it is added to has {list(x.shape)} on {x.device}; return that, or None"
        )
    return [result]
