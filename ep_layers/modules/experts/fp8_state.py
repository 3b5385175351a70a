"""Converts a state dict's experts to or from blockwise FP8, as the module that loads them needs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ep_layers.errors import InvalidInput
from ep_layers.modules.sharding import ExpertSharding, is_dtensor
from ep_layers.transport.fp8 import FP8_DTYPE, dequantize_blocks, num_scales, quantize_blocks

SCALES = "_scale_inv"  # follows a weight's name, as in the published checkpoints


def convert(state_dict: dict[str, Any], key: str, own: Tensor, sharding: ExpertSharding) -> None:
    """In place, for the weight `key`. PyTorch would cast its values with no regard for scales."""
    weight, scales = state_dict.get(key), state_dict.get(key + SCALES)
    if not isinstance(weight, Tensor) or weight.dim() != 3:
        return
    if weight.dtype != FP8_DTYPE:
        if scales is not None:
            raise InvalidInput(f"{key} has scales, but is {weight.dtype}; pass it in {FP8_DTYPE}")
        if own.dtype == FP8_DTYPE:
            pair = _by_expert(quantize_blocks, key, sharding, weight)
            state_dict[key], state_dict[key + SCALES] = pair
        return
    shape = [len(weight), *map(num_scales, weight.shape[1:])]
    if not isinstance(scales, Tensor) or list(scales.shape) != shape:
        raise InvalidInput(f"{key} is {FP8_DTYPE}, and so needs {key}{SCALES} of shape {shape}")
    if own.dtype == FP8_DTYPE:
        state_dict[key + SCALES] = scales.float()
        return

    def widen(values: Tensor, factors: Tensor) -> tuple[Tensor]:
        return (dequantize_blocks(values, factors, own.dtype),)

    (state_dict[key],) = _by_expert(widen, key, sharding, weight, state_dict.pop(key + SCALES))


def _by_expert(
    function: Callable[..., tuple[Tensor, ...]], key: str, sharding: ExpertSharding, *wholes: Tensor
) -> list[Tensor]:
    """One expert at a time, since each passes through float32."""
    is_split = any(map(is_dtensor, wholes))
    parts = [(sharding.to_local(t, key) if is_split else t).detach() for t in wholes]
    results = [torch.stack(each) for each in zip(*map(function, *parts), strict=True)]
    return [*map(sharding.to_global, results)] if is_split else results
