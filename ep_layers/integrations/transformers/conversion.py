"""Keeps transformers' conversions between published and own names right on a sharded model.

It shards a tensor as it reads it, and converts it afterwards. That is right for stacking experts,
but not for joining, cutting or transposing dense weights along the dimension that is sharded.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import WeightConverter

from ep_layers.integrations.transformers.layout import is_experts
from ep_layers.modules.sharding import is_dtensor, laid_out_like


@contextmanager
def shapes_from(model: nn.Module, find: Callable[[str], Tensor]) -> Iterator[None]:
    """One conversion transposes whatever does not have the shape of the model's parameter."""
    vars(model)["get_parameter"] = find
    try:
        yield
    finally:
        del vars(model)["get_parameter"]


@contextmanager
def converting_first(model: nn.Module, conversions: list[Any]) -> Iterator[None]:
    """Dense weights that need converting are read whole within the block, and sharded after it."""
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    targets = [target.replace("\\", "") for each in converters for target in each.target_patterns]
    dense: list[tuple[nn.Module, str, Any]] = [
        (module, name, parameter)
        for prefix, module in model.named_modules()
        for name, parameter in module.named_parameters(recurse=False)
        if is_dtensor(parameter) and not is_experts(module)
        if any(target in f"{prefix}.{name}" for target in targets)
    ]
    for module, name, sharded in dense:
        blank = torch.empty(sharded.shape, dtype=sharded.dtype, device="meta")
        setattr(module, name, nn.Parameter(blank))

    def own_part(name: str) -> Tensor:
        parameter = nn.Module.get_parameter(model, name)
        return parameter.to_local() if is_dtensor(parameter) else parameter

    try:
        with shapes_from(model, own_part):
            yield
    finally:
        for module, name, sharded in dense:
            if not (whole := getattr(module, name)).is_meta:
                part = laid_out_like(sharded, whole).to(whole.device)
                sharded = nn.Parameter(part, sharded.requires_grad)
                sharded._is_hf_initialized = True  # type: ignore[attr-defined]
            setattr(module, name, sharded)
