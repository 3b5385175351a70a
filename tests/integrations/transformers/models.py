"""Small random models of every architecture, and what plain transformers computes with them."""

import torch
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.utils import logging

from ep_layers.integrations.transformers import from_pretrained
from tests.modules import dense

logging.disable_progress_bar()

VOCABULARY, EXPERTS = 50, 8
WORDS = "one two three four five six seven"
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
BALANCED = {"router_aux_loss_coef": 0.5}
SETTINGS = {
    "mixtral": {"num_local_experts": EXPERTS, **BALANCED},
    "qwen3_moe": {
        "num_experts": EXPERTS,
        "moe_intermediate_size": 16,
        "norm_topk_prob": True,
        "tie_word_embeddings": True,
        **BALANCED,
    },
    "deepseek_v3": {
        "n_routed_experts": EXPERTS,
        "moe_intermediate_size": 16,
        "num_hidden_layers": 3,
        "first_k_dense_replace": 1,
        "n_group": 2,
        "topk_group": 1,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 16,
    },
    "olmoe": {"num_experts": EXPERTS, **BALANCED},
    "gpt_oss": {"num_local_experts": EXPERTS, "head_dim": 16, "sliding_window": 4, **BALANCED},
}


def build(kind, dtype=torch.float32, **settings):
    """The same model in every process. No weight is zero or like another."""
    config = AutoConfig.for_model(kind, **COMMON | SETTINGS.get(kind, {}) | settings)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype, experts_implementation="eager")
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.state_dict().items():
        # gpt-oss must reach its clamp.
        spread = 1 if kind == "gpt_oss" and name.endswith("gate_up_proj") else 0.2
        weight.copy_(torch.randn(weight.shape, generator=generator) * spread + ("norm" in name))
    return model


def tokenizer():
    words = Tokenizer(WordLevel({w: n for n, w in enumerate(["?", *WORDS.split(), "."])}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?", eos_token=".")


def load(env, folder, **options):
    where = {"ep_group": env.group, "device": env.device, "transport": env.transport}
    return from_pretrained(folder, **where | options)


def groups(env, ep_size):
    """The ranks that share the experts out with this one, and those that hold the same."""
    grid = torch.arange(env.num_ranks).view(-1, ep_size)
    return env.subgroups(grid.tolist()), env.subgroups(grid.T.tolist())


def batch(rank, device="cpu"):
    """Ranks have different tokens, different numbers of them, and padding."""
    generator = torch.Generator().manual_seed(rank)
    ids = torch.randint(2, VOCABULARY, (2, 5 + rank), generator=generator).to(device)
    mask = torch.ones_like(ids)
    mask[0, -2:] = 0
    labels = ids.masked_fill(mask == 0, -100)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def forward(model, rank, device="cpu"):
    return model(**batch(rank, device), output_router_logits=True, use_cache=False)


def gradients(model, ranks):
    """Of the sum of these ranks' losses."""
    model.zero_grad()
    for rank in ranks:
        forward(model, rank).loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def is_expert(name):
    return ".experts." in name


def own_part(name, whole, group):
    return whole.chunk(group.size())[group.rank()] if group and is_expert(name) else whole


def assert_near(have, want, what):
    """In float32, through a few layers."""
    __tracebackhide__ = True
    dense.assert_near(have, want, torch.float32, what)


def assert_same_weights(have, want):
    __tracebackhide__ = True
    torch.testing.assert_close(have.state_dict(), want.state_dict(), rtol=0, atol=0)
