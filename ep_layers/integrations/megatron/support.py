"""Which Megatron versions and settings ep_layers can work with."""

import functools
import importlib
import warnings
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from ep_layers.errors import EPError, InvalidInput
from ep_layers.integrations.megatron.options import field_name, flag_name, fused_flag
from ep_layers.validation import check_flag, check_size

TESTED_VERSIONS = ("0.16.1", "0.21.0")

STAGES = (
    "dispatch_preprocess",
    "token_dispatch",
    "dispatch_postprocess",
    "combine_preprocess",
    "token_combine",
    "combine_postprocess",
)
STOCK_DISPATCHERS = (
    "MoEAllGatherTokenDispatcher",
    "MoEAlltoAllTokenDispatcher",
    "MoEFlexTokenDispatcher",
)
SCHEDULES = (
    "forward_backward_no_pipelining",
    "forward_backward_pipelining_with_interleaving",
    "forward_backward_pipelining_without_interleaving",
)
# What this package subclasses, calls or wraps, by module of megatron.core.
_SEAMS = {
    "transformer.moe.moe_layer": ["BaseMoELayer", "MoELayer", *STOCK_DISPATCHERS],
    "transformer.moe.token_dispatcher": [f"MoETokenDispatcher.{stage}" for stage in STAGES],
    "transformer.moe.moe_utils": ["get_align_size_for_quantization", "get_capacity"],
    "transformer.moe.experts": ["SequentialMLP", "TEGroupedMLP"],
    "transformer.moe.router": ["TopKRouter"],
    "transformer.moe.shared_experts": [
        "SharedExpertMLP.pre_forward_comm",
        "SharedExpertMLP.linear_fc1_forward_and_act",
        "SharedExpertMLP.linear_fc2_forward",
        "SharedExpertMLP.post_forward_comm",
        "SharedExpertMLP.get_output",
    ],
    "pipeline_parallel.schedules": list(SCHEDULES),
    "optimizer.optimizer": ["MegatronOptimizer.step"],
    "rerun_state_machine": ["RerunStateMachine.validate_result"],
}

_OTHER_BACKEND = "it belongs to the HybridEP and NCCL EP back ends"
_OTHER_ORDER = "it fixes an order of summation that ep_layers does not follow"
# Config field: (the value that leaves it off, why it cannot be on).
_REFUSED = {
    "moe_megakernel_backend": (None, "a megakernel does its own dispatch"),
    "moe_virtual_expert_load_balance": (False, _OTHER_BACKEND),
    "moe_paged_stash": (False, _OTHER_BACKEND),
    "moe_expert_rank_capacity_factor": (None, _OTHER_BACKEND),
    "moe_ncclep_zero_copy": (False, _OTHER_BACKEND),
    "moe_dispatch_fwd_dtype": ("bf16", _OTHER_BACKEND),
    "moe_combine_bwd_dtype": ("bf16", _OTHER_BACKEND),
    "moe_training_matches_inference": (False, _OTHER_ORDER),
    "moe_ep_invariant_combine": (False, _OTHER_ORDER),
    "batch_invariant_mode": (False, _OTHER_ORDER),
}

_NOT_QUANTIZED = "its experts quantize only as --fp8-recipe blockwise does"
_NOT_DELAYED = "its experts compute their weight gradients in their own backward pass"
_OTHER_LAYOUT = "it reads a plain matrix for each expert, with the gate's rows first"
_NOT_OFFLOADED = "its experts keep their activations on the GPU"
# The same, for fused experts.
_REFUSED_IF_FUSED = {
    "fp4": (None, _NOT_QUANTIZED),
    "quant_recipe": (None, _NOT_QUANTIZED),
    "use_kitchen": (False, _NOT_QUANTIZED),
    "delay_wgrad_compute": (False, _NOT_DELAYED),
    "overlap_dispatch_backward_with_experts_wgrad": (False, _NOT_DELAYED),
    "moe_single_grouped_weight": (False, _OTHER_LAYOUT),
    "moe_single_grouped_bias": (False, _OTHER_LAYOUT),
    "moe_mlp_glu_interleave_size": (None, _OTHER_LAYOUT),
    "expert_gtp_weight_remat_size": (1, _OTHER_LAYOUT),
    "moe_apply_probs_on_input": (False, "it applies a route's weight after the activation"),
    "activation_func_tanh_clamp_scale": (None, "it has no soft clamp"),
    "cpu_offloading": (False, _NOT_OFFLOADED),
}
# The same, for fused experts under Megatron's blockwise FP8.
_REFUSED_IF_FP8 = {
    "fp8_param": (False, "its experts cast 16-bit parameters themselves"),
    "first_last_layers_bf16": (False, "its experts have one precision in all layers"),
    "fp8_recipe_attrs": (None, "its experts follow the recipe as it is by default"),
}
# Where a field's flag has another name.
_FLAGS = {
    "fp8_param": "--fp8-param-gather",
    "fp4": "--fp4-format",
    "quant_recipe": "--te-precision-config-file",
    "use_kitchen": "--kitchen-config-file",
    "expert_gtp_weight_remat_size": "--expert-tensor-parallel-num-weight-shards",
    "cpu_offloading": "--cpu-offloading-num-layers",
}
_EXPERT_OFFLOADS = {"expert_fc1", "moe_act", "fused_group_mlp"}


@functools.cache
def check_megatron() -> None:
    """Raises if the installed Megatron lacks something we need, and warns if it is untested."""
    tested = " and ".join(TESTED_VERSIONS)
    try:
        version = importlib.import_module("megatron.core.package_info").__version__
    except ModuleNotFoundError as error:
        raise ImportError(
            f"Megatron-Core cannot be imported ({error}); install ep_layers with its `megatron` "
            f"extra. It is tested with megatron-core {tested}"
        ) from error
    for module, names in _SEAMS.items():
        for name in names:
            try:
                found = importlib.import_module(f"megatron.core.{module}")
                functools.reduce(getattr, name.split("."), found)
            except (ImportError, AttributeError) as error:
                raise EPError(
                    f"ep_layers needs megatron.core.{module}.{name}, which megatron-core {version} "
                    f"does not provide ({error}); it is tested with {tested}"
                ) from error
    if version.partition("+")[0] not in TESTED_VERSIONS:
        warnings.warn(
            f"ep_layers is tested with megatron-core {tested}, and this is {version}: compare a "
            "few steps with --moe-ep-layers on and off",
            stacklevel=2,
        )


def refusal(
    ours: str, setting: str, reason: str, fix: str = "leave one of them out"
) -> InvalidInput:
    return InvalidInput(f"{ours} cannot be used with {setting}: {reason}; {fix}")


_refuse = functools.partial(refusal, "--moe-ep-layers")


def _require_off(ours: str, config: Any, fields: Mapping[str, tuple[object, str]]) -> None:
    """For Megatron, False leaves off a setting whose default is None."""
    for field, (off, reason) in fields.items():
        if (getattr(config, field, off) or off) != off:
            raise refusal(ours, _FLAGS.get(field, flag_name(field)), reason)


def _graphs_whole_layer(config: Any) -> bool:
    """Whether a CUDA graph would hold the transfers themselves."""
    if config.cuda_graph_impl == "none":
        return False
    scopes = getattr(config, "cuda_graph_modules", None)
    if scopes is None:
        scopes = config.cuda_graph_scope
    return not scopes or any(scope.name in ("moe", "full_iteration") for scope in scopes)


def check_settings(config: Any, options: dict[str, Any]) -> None:
    """Raises InvalidInput, naming the flag, for a setting that cannot work."""
    _require_off("--moe-ep-layers", config, _REFUSED)
    if config.transformer_impl == "inference_optimized":
        raise _refuse("--transformer-impl inference_optimized", "it brings its own dispatchers")
    if dist.is_initialized() and dist.get_backend() == "fake":
        raise _refuse("--fake-process-group", "its ranks do not exist")
    if options.get("dequantize") is False:
        setting = f"{flag_name(field_name('dequantize'))} false"
        raise _refuse(setting, "Megatron's experts take no quantized rows")
    _check_expert_options(options)
    if fused := fused_flag(options):
        _check_fused(fused, config)
    is_static = options.get("max_recv_rows") is not None or options.get("mode") == "low_latency"
    if fused and is_static:
        return
    padding = ("moe_pad_expert_input_to_capacity", "moe_pad_experts_for_cuda_graph_inference")
    if _graphs_whole_layer(config) and not any(getattr(config, name, False) for name in padding):
        raise _refuse(
            f"--cuda-graph-impl {config.cuda_graph_impl} over whole MoE layers",
            "the token counts are read on the host",
            "capture only attn, moe_router and moe_preprocess, or give both "
            "--moe-ep-layers-fused-experts and --moe-ep-layers-max-recv-rows, or add "
            "--moe-pad-expert-input-to-capacity",
        )


def _check_expert_options(options: dict[str, Any]) -> None:
    fused, slots = (flag_name(field_name(name)) for name in ("fused_experts", "redundant_experts"))
    check_flag(fused, options.get("fused_experts", False))
    num_slots = check_size(slots, options.get("redundant_experts", 0), 0)
    if num_slots and options.get("fused_experts") is False:
        raise refusal(slots, "fused_experts=False", "Megatron's experts cannot run lent ones")
    if options.get("expert_precision") and options.get("fused_experts") is False:
        precision = flag_name(field_name("expert_precision"))
        raise refusal(precision, "fused_experts=False", "Megatron's experts follow --fp8-format")
    if "expert_sms" in options and not fused_flag(options):
        raise InvalidInput(f"{flag_name(field_name('expert_sms'))} needs {fused}; add that too")


def _check_fused(ours: str, config: Any) -> None:
    _require_off(ours, config, _REFUSED_IF_FUSED)
    if config.fp8:
        if config.fp8_recipe != "blockwise":
            raise refusal(ours, "--fp8-format", _NOT_QUANTIZED, "use that, or leave one flag out")
        _require_off(ours, config, _REFUSED_IF_FP8)
    offloads = sorted(_EXPERT_OFFLOADS.intersection(config.offload_modules or ()))
    if config.fine_grained_activation_offloading and offloads:
        raise refusal(ours, f"--offload-modules {' '.join(offloads)}", _NOT_OFFLOADED)
