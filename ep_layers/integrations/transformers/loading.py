"""Builds a model on the meta device, then reads the dense weights and this rank's experts."""

import logging
import os
import re
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)

from ep_layers.errors import InvalidInput
from ep_layers.integrations.transformers.architectures import Architecture, architecture_of
from ep_layers.integrations.transformers.checkpoint import DTYPES, Checkpoint
from ep_layers.integrations.transformers.collectives import together
from ep_layers.integrations.transformers.experts import ParallelExperts
from ep_layers.integrations.transformers.swap import OPTIONS, enable
from ep_layers.modules.sharding import experts_of
from ep_layers.validation import check_group

_log = logging.getLogger("ep_layers")
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


def from_pretrained(
    path: str | os.PathLike[str],
    *,
    ep_group: dist.ProcessGroup | dist.DeviceMesh | None,
    dtype: torch.dtype | str | None = "auto",
    device: torch.device | str | int | None = None,
    **options: Any,
) -> Any:
    """Load a causal language model with only this rank's experts. All ranks of `ep_group` call.

    Args:
        path: A folder, or a model's name on the Hub, with safetensors weights.
        ep_group: A process group or 1-D `DeviceMesh`. `None` keeps every expert here.
        dtype: The weights' dtype. `"auto"` is the checkpoint's.
        device: Where the weights go. `None` is PyTorch's default device.
        **options: Those of `enable`; where to find the files, such as `revision`;
            `attn_implementation`; and settings that replace the configuration's.

    Returns:
        The transformers model, in evaluation mode.

    Raises:
        InvalidInput: On every rank, if an option, a file or a tensor cannot be used on any.
    """
    group = check_group("ep_group", ep_group)
    with together([group] if group is not None and group.size() > 1 else []):
        if not isinstance(path, str | os.PathLike):
            raise InvalidInput(f"path is {path!r}, but must be a folder or a name on the Hub")
        path = os.fspath(path)
        try:
            place = torch.empty(0, device=device).device
        except (AssertionError, RuntimeError, TypeError) as error:
            raise InvalidInput(f"device={device!r} cannot be used: {error}") from None
        hub = {name: options.pop(name) for name in _HUB_OPTIONS if name in options}
        ours = {name: options.pop(name) for name in OPTIONS if name in options}
        architecture = architecture_of(_settings(path, hub) | options)
        config = _config(path, hub, options)
        with Checkpoint(path, hub) as checkpoint:
            dtype = _dtype(dtype, config, checkpoint)
            with torch.device("meta"):
                model = AutoModelForCausalLM.from_config(config, dtype=dtype)
            enable(model, ep_group, **ours)
            _fill(model, architecture, checkpoint, dtype, place)
        # Its frequencies are computed, not stored.
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(place)
        for module in model.modules():  # or init_weights() would draw over what was read
            module._is_hf_initialized = True
        for experts in experts_of(model):
            experts.may_repeat = True
        with suppress(OSError):  # there is none
            model.generation_config = GenerationConfig.from_pretrained(path, **hub)
    return model.eval()


def _settings(path: str, hub: dict[str, Any]) -> dict[str, Any]:
    """Read without the architecture's class, which an unknown one lacks."""
    if os.path.isfile(path):
        raise InvalidInput(f"{path!r} is a file; name the model's folder")
    try:
        settings, _ = PreTrainedConfig.get_config_dict(path, **hub)
    except OSError as error:
        raise InvalidInput(
            f"{path!r} is not a model's folder, nor within reach on the Hub: {error}"
        ) from error
    if not settings:
        raise InvalidInput(f"{path!r} has no config.json; name the model's folder")
    return settings


def _config(path: str, hub: dict[str, Any], options: dict[str, Any]) -> Any:
    # The code that comes with DeepSeek-V3's checkpoints builds other modules.
    if options.pop("trust_remote_code", False):
        raise InvalidInput("trust_remote_code is set, but only transformers' own models work here")
    config, unknown = AutoConfig.from_pretrained(
        path, return_unused_kwargs=True, trust_remote_code=False, **hub, **options
    )
    if unknown := [name for name in unknown if name in options]:
        raise InvalidInput(
            f"{unknown} are not settings of {type(config).__name__}, nor among from_pretrained's "
            f"options: {['dtype', 'device', 'attn_implementation', *_HUB_OPTIONS, *OPTIONS]}"
        )
    return config


def _dtype(asked: Any, config: Any, checkpoint: Checkpoint) -> torch.dtype:
    if asked in ("auto", None):
        asked = config.dtype or checkpoint.dtype("model.layers.0.self_attn.o_proj.weight")
    dtype = getattr(torch, asked, None) if isinstance(asked, str) else asked
    if not isinstance(dtype, torch.dtype) or dtype not in DTYPES.values():
        raise InvalidInput(f"dtype is {asked!r}, but must be 'auto' or in {list(DTYPES.values())}")
    return dtype


@torch.no_grad()
def _fill(
    model: PreTrainedModel,
    architecture: Architecture,
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    device: torch.device,
) -> None:
    kept_wide = model._get_dtype_plan(dtype)
    blanks = model.state_dict(keep_vars=True)
    tied = {name for pair in model.all_tied_weights_keys.items() for name in pair}
    absent = tied - checkpoint.files.keys() if tied & checkpoint.files.keys() else set()
    known = set()
    for name, blank in blanks.items():
        if name in absent:
            continue
        module_name, _, attribute = name.rpartition(".")
        module = model.get_submodule(module_name)
        own_dtype = next((d for key, d in kept_wide.items() if re.search(key, name)), blank.dtype)
        values = torch.empty(blank.shape, dtype=own_dtype, device=device)
        stored = name if name in checkpoint.files else architecture.published_name(name)
        known.add(stored)
        if isinstance(module, ParallelExperts):
            known.update(_read_experts(architecture, checkpoint, stored, module, values))
        else:
            checkpoint.read(stored, values)
        if isinstance(blank, nn.Parameter):
            values = nn.Parameter(values, blank.requires_grad)
        setattr(module, attribute, values)
    model.tie_weights(missing_keys=absent, recompute_mapping=False)

    ignored = model._keys_to_ignore_on_load_unexpected or ()
    unused = [
        n for n in checkpoint.files.keys() - known if not any(re.search(p, n) for p in ignored)
    ]
    if unused:
        _log.warning(
            "%d of the checkpoint's tensors are unused, as %r is", len(unused), min(unused)
        )


def _read_experts(
    architecture: Architecture,
    checkpoint: Checkpoint,
    name: str,
    experts: ParallelExperts,
    into: Tensor,
) -> list[str]:
    """Returns the names of the parameter's tensors, on all ranks, if each expert has its own."""
    own, num_experts = experts.sharding.local_experts, experts.sharding.num_experts
    if name in checkpoint.files or not architecture.projections:
        checkpoint.read(name, into, own.start, num_experts)
        return []
    names = [architecture.expert_names(name, expert) for expert in range(num_experts)]
    for expert, matrix in zip(own, into, strict=True):
        for part, rows in zip(names[expert], matrix.chunk(len(names[expert])), strict=True):
            checkpoint.read(part, rows)
    return [part for parts in names for part in parts]
