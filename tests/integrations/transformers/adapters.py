"""LoRA's targets, and adapters that are the same however the model is split."""

import peft
import torch

SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
TARGETS = {
    "parameters": {
        "target_modules": [],
        "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
    },
    "down": {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]},
    "seven": {"target_modules": SEVEN},
    "all-linear": {"target_modules": "all-linear"},
}


def config(targets, **options):
    """B is not zero, so that both factors have an effect and a gradient."""
    settings = {"r": 3, "lora_alpha": 2, "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    return peft.LoraConfig(**settings | TARGETS[targets] | options)


def adapt(model, targets, **options):
    torch.manual_seed(0)
    return peft.get_peft_model(model, config(targets, **options))


def state(model):
    return {name: each.cpu() for name, each in peft.get_peft_model_state_dict(model).items()}
