"""Leaves a checkpoint's FP8 experts as they are, with their scales under transformers' names."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from ep_layers.errors import InvalidInput
from ep_layers.integrations.transformers import layout
from ep_layers.integrations.transformers.experts import Runner
from ep_layers.integrations.transformers.layout import SCALES, WIDEN
from ep_layers.integrations.transformers.quantization import BlockFP8, Source
from ep_layers.transport.fp8 import BLOCK, FP8_DTYPE

# These move whole blocks, so they do to the scales what they do to the values.
_BLOCKWISE = (MergeModulelist, Concatenate, Transpose)


def keep_experts(model: PreTrainedModel, tensors: dict[str, Source], mapping: list[Any]) -> None:
    """Changes the blank model, the tensors and their mapping, for experts that are all in FP8."""
    renamings = [each for each in mapping if isinstance(each, WeightRenaming)]
    converters = [each for each in mapping if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    sources, state = defaultdict(dict), model.state_dict(keep_vars=True)  # type: ignore[var-annotated]
    for name in tensors:
        target, pattern = rename_source_key(
            name, renamings, converters, model.base_model_prefix, state
        )
        sources[target][name] = by_pattern.get(pattern)
    used: dict[int, WeightConverter] = {}
    for prefix, module in model.named_modules():
        if not isinstance(module, Runner):
            continue
        targets = [f"{prefix}.{name}" for name in layout.weight_names(module)]
        own = {name: each for target in targets for name, each in sources[target].items()}
        stored = {name: each for name in own if isinstance(each := tensors[name], BlockFP8)}
        if not stored:
            continue
        used |= {id(each): each for each in own.values() if each is not None}
        try:
            if len(stored) < len(own) or {each.block for each in stored.values()} != {(BLOCK,) * 2}:
                raise InvalidInput(f"not all of its weights are in blocks of {BLOCK} by {BLOCK}")
            if not _fits(module, list(used.values())) or {*targets} & _tied(model):
                raise InvalidInput("this family rearranges or shares their weights")
            module.use_precision(module, "fp8_block128")
        except InvalidInput as error:
            # The user has not set expert_precision, so its name and its fix would mislead.
            reason = str(error).rpartition(", but ")[2].partition(";")[0]
            raise InvalidInput(
                f"{prefix} cannot stay in FP8 ({reason}); pass {WIDEN} to widen the experts"
            ) from None
        _make_room(module)
        for name, each in stored.items():
            tensors[name], tensors[name + SCALES] = each.values, each.scales
    mapping += map(_for_scales, used.values())


def _fits(module: Any, converters: list[WeightConverter]) -> bool:
    is_blockwise = all(type(op) in _BLOCKWISE for each in converters for op in each.operations)
    return is_blockwise and not (module.is_transposed or layout.is_interleaved(module))


def _tied(model: PreTrainedModel) -> set[str]:
    return {name for pair in model.all_tied_weights_keys.items() for name in pair}


def _make_room(module: Any) -> None:
    for name in layout.weight_names(module):
        count, rows, columns = getattr(module, name).shape
        for key, shape, dtype in [
            (name, (count, rows, columns), FP8_DTYPE),
            (name + SCALES, (count, rows // BLOCK, columns // BLOCK), torch.float32),
        ]:
            blank = torch.empty(shape, dtype=dtype, device="meta")
            setattr(module, key, nn.Parameter(blank, requires_grad=False))


def _for_scales(converter: Any) -> WeightConverter:
    sources, targets = (
        [pattern.removesuffix("$") + SCALES for pattern in patterns]
        for patterns in (converter.source_patterns, converter.target_patterns)
    )
    return converter.copy(sources, targets, operations=converter.operations)
