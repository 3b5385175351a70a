"""Splits a model on the meta device, and has transformers read this rank's weights into it."""

import os
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedModel

from ep_layers.errors import InvalidInput
from ep_layers.integrations.transformers.checkpoint import Checkpoint
from ep_layers.integrations.transformers.collectives import together
from ep_layers.integrations.transformers.experts import OPTIONS
from ep_layers.integrations.transformers.layout import DTYPES, stays_fp8
from ep_layers.integrations.transformers.quantization import take_format, wants_widening
from ep_layers.integrations.transformers.swap import enable
from ep_layers.modules.sharding import experts_of
from ep_layers.validation import check_group

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


def from_pretrained(
    path: str | os.PathLike[str],
    *,
    ep_group: dist.ProcessGroup | dist.DeviceMesh | None,
    dtype: torch.dtype | str | None = "auto",
    device: torch.device | str | int | None = None,
    **options: Any,
) -> Any:
    """Load a model with only this rank's experts. All ranks of `ep_group` call.

    A checkpoint's blockwise FP8 experts stay as they are, for decoding. To train them, pass
    `quantization_config=transformers.FineGrainedFP8Config(dequantize=True)`. Its other FP8 weights,
    and MXFP4 experts, are always widened to `dtype`.

    Args:
        path: A folder, or a model's name on the Hub, with safetensors weights.
        ep_group: A process group or 1-D `DeviceMesh`. `None` keeps every expert here.
        dtype: The weights' dtype. `"auto"` is the checkpoint's.
        device: Where the weights go. `None` is PyTorch's default device.
        **options: Those of `enable`; where to find the files, such as `revision`;
            `attn_implementation`; and settings that replace the configuration's.

    Returns:
        The family's causal language model, or else the class that was saved, in evaluation mode.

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
        asked = options.pop("quantization_config") if options.get("quantization_config") else None
        config = _config(path, hub, options)
        form = take_format(config)
        keeps_fp8 = not wants_widening(asked) and form is not None and form.method == "fp8"
        with Checkpoint(path, hub) as checkpoint:
            dtype = _dtype(dtype, config, checkpoint)
            model = enable(_blank_model(config, dtype), ep_group, **ours)
            plan = model._get_dtype_plan(dtype)
            loaded = checkpoint.read_into(
                model, place, form, keeps_fp8, dtype=dtype, dtype_plan=plan
            )
        for experts in experts_of(model):
            experts._is_hf_initialized = experts.may_repeat = True  # type: ignore[assignment]
            if stays_fp8(experts):
                experts.requires_grad_(False)
        model._finalize_model_loading(model, *loaded)  # it ties weights, and computes buffers
        with suppress(OSError):  # there is none
            model.generation_config = GenerationConfig.from_pretrained(path, **hub)
    return model.eval()


def _config(path: str, hub: dict[str, Any], options: dict[str, Any]) -> Any:
    if os.path.isfile(path):
        raise InvalidInput(f"{path!r} is a file; name the model's folder")
    # The code that comes with DeepSeek-V3's checkpoints builds other modules.
    if options.pop("trust_remote_code", False):
        raise InvalidInput("trust_remote_code is set, but only transformers' own models work here")
    try:
        config, unknown = AutoConfig.from_pretrained(
            path, return_unused_kwargs=True, trust_remote_code=False, **hub, **options
        )
    except (OSError, ValueError) as error:
        raise InvalidInput(f"{path!r} has no config.json that can be used: {error}") from error
    if unknown := [name for name in unknown if name in options]:
        raise InvalidInput(
            f"{unknown} are not settings of {type(config).__name__}, nor among from_pretrained's "
            f"options: {['dtype', 'device', 'attn_implementation', *_HUB_OPTIONS, *OPTIONS]}"
        )
    return config


def _dtype(asked: Any, config: Any, checkpoint: Checkpoint) -> torch.dtype:
    if asked in ("auto", None):
        weights = (each for name, each in checkpoint.tensors.items() if "scale" not in name)
        matrices = (each for each in weights if len(each.get_shape()) > 1)
        asked = config.dtype or next(filter(None, (DTYPES.get(m.get_dtype()) for m in matrices)))
    dtype = getattr(torch, asked, None) if isinstance(asked, str) else asked
    if not isinstance(dtype, torch.dtype) or dtype not in DTYPES.values():
        raise InvalidInput(f"dtype is {asked!r}, but must be 'auto' or in {list(DTYPES.values())}")
    return dtype


def _blank_model(config: Any, dtype: torch.dtype) -> PreTrainedModel:
    with torch.device("meta"):
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return AutoModelForCausalLM.from_config(config, dtype=dtype)
        for name in config.architectures or ():
            kind: Any = getattr(transformers, name, None)
            if hasattr(kind, "_from_config"):
                return kind._from_config(config, dtype=dtype)
    raise InvalidInput(
        f"{config.model_type!r} has no causal language model, and transformers has none of its "
        f"architectures, {config.architectures}; build the model yourself, and call enable"
    )
