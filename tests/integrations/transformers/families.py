"""A tiny model of every family that the installed transformers has on its experts interface."""

import dataclasses
from pathlib import Path

import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

from tests.integrations.transformers.models import EXPERTS, VOCABULARY

NAMES = sorted(
    file.parent.name
    for file in (Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")
    if b"\n@use_experts_implementation" in file.read_bytes()
)
# Each of these replaces a family's own setting, if it has that one.
SMALL = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    EXPERTS: "num_experts n_routed_experts num_local_experts moe_num_experts",
    32: "hidden_size out_hidden_size embed_dim d_model output_dim projection_dim",
    16: """intermediate_size moe_intermediate_size shared_intermediate_size ffn_hidden_size
        shared_expert_intermediate_size expert_ffn_hidden_size moe_hidden_size q_lora_rank
        kv_lora_rank o_lora_rank dense_intermediate_size share_expert_dim mlp_dim
        moe_shared_expert_intermediate_size first_dense_intermediate_size ple_embed_dim
        shared_experts_intermediate_size mlp_only_intermediate_size hidden_size_per_layer_input
        projector_hidden_size merged_hidden_size encoder_ffn_dim downsample_hidden_size
        linear_key_head_dim linear_value_head_dim linear_head_dim""",
    2: """num_attention_heads num_key_value_heads num_heads num_experts_per_tok moe_topk moe_k
        num_hidden_layers top_k_experts zero_expert_num index_n_heads index_num_heads o_groups
        linear_num_heads linear_num_key_heads linear_num_value_heads swa_num_attention_heads
        swa_num_key_value_heads num_sliding_attention_heads encoder_attention_heads""",
    1: "depth num_layers encoder_layers n_group topk_group bos_token_id eos_token_id",
    0: "pad_token_id first_k_dense_replace num_dense_layers",
}
SPARSE = {"mlp_layer_types": ["sparse"] * 2}
SAM = {"output_channels": 32, "downsample_channels": [32, 32]}
# By the name of a configuration's class.
SPECIAL = {
    "Beam": SPARSE,
    "DeepseekOcr2SamVision": SAM,
    "DeepseekOcr2Text": SPARSE,
    "Dots1": {"n_shared_experts": 1},
    "Ernie4_5_VLMoeText": {"moe_intermediate_size": [16, 8], "hidden_size": 256},
    "Flint": {"mlp_only_layers": []},
    "Gemma4Text": {"enable_moe_block": True},
    "Glm4vMoeText": {"head_dim": 128},
    "Glm5NextText": SPARSE,
    "GraniteMoeHybrid": {"mamba_n_heads": 2, "mamba_d_state": 8, "mamba_chunk_size": 8},
    "HunYuanMoEV1": {"head_dim": 16},
    "Kolibri1_1": {"index_num_heads": 1, "mlp_only_layers": []},
    "Lfm2Moe": {"layer_types": ["conv", "full_attention"]},
    "MiMoV2Flash": {"num_key_value_heads": 1},
    "MuseSparkAudio": {"num_hidden_layers": 4, "hidden_sizes": [32] * 4, "depths": [1] * 4},
    "Step3p7Text": SPARSE | {"sliding_window": 4},
    "UnlimitedOcrSamVision": SAM,
    "Zaya": {"num_experts_per_tok": 1},
}


def model_class(family):
    """The one that `from_pretrained` loads: a causal language model, or else the largest."""
    mappings = ["CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM", "TOKEN_CLASSIFICATION"]
    tables = [getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES") for kind in mappings]
    for table in *tables, modeling_auto.MODEL_MAPPING_NAMES:
        for kind, name in table.items():
            if configuration_auto.model_type_to_module_name(kind) == family:
                return getattr(transformers, name)
    raise LookupError(family)


def settings_for(kind):
    """For a class of configuration, and for those within it."""
    fields = {field.name for field in dataclasses.fields(kind)}
    settings = {n: size for size, names in SMALL.items() for n in names.split() if n in fields}
    for name, inner in kind.sub_configs.items():
        if inner is transformers.AutoConfig:
            inner = type(getattr(kind(), name))
        if inner is not type(None):
            settings[name] = settings_for(inner) | {"model_type": inner.model_type}
    return settings | SPECIAL.get(kind.__name__.removesuffix("Config"), {})


def build(family):
    """The same in every process. No expert is like another, and their gates reach any clamp."""
    kind = model_class(family)
    config = kind.config_class(**settings_for(kind.config_class))
    with torch.device("meta"):
        size = kind(config).num_parameters()
    assert size < 3e6, f"{family} has {size} parameters; shrink it in SPECIAL"
    torch.manual_seed(0)
    model = kind._from_config(config, experts_implementation="eager", dtype=torch.float32)
    for name, weight in model.named_parameters():
        if "experts" in name or "gate" in name or "router" in name:
            weight.data.normal_(0, 1 if name.endswith("experts.gate_up_proj") else 0.1)
    return model.eval()
