"""What users of transformers commonly do gives the whole model's result, or a clear error."""

import copy

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM

import ep_layers as ep
from ep_layers.integrations.transformers import enable
from tests.backends import on, on_ranks
from tests.integrations.transformers import models


@on_ranks(2)
def test_generate_raises_on_every_rank_after_a_failed_call(env):
    limits = {"mode": "low_latency", "max_tokens_per_rank": 4}
    whole = models.build("olmoe").eval().to(env.device)
    model = enable(copy.deepcopy(whole), env.group, transport=env.transport, **limits)
    prompt = torch.arange(2, 7, device=env.device)[None]
    with pytest.raises(ep.CapacityExceeded, match="rank 1 has 5 tokens"):
        model.generate(prompt[:, : 4 + env.rank], max_new_tokens=3)
    tokens = model.generate(prompt[:, :4], max_new_tokens=1 + env.rank)
    assert torch.equal(tokens, whole.generate(prompt[:, :4], max_new_tokens=1 + env.rank))

    alone = enable(whole, None, max_tokens_per_rank=8, max_recv_rows=2)
    with pytest.raises(ep.CapacityExceeded, match="max_recv_rows is 2"):
        alone.generate(prompt, max_new_tokens=1)


def drawn(env, folder):
    for kind in "mixtral", "gpt_oss":
        states = []
        for group in env.group, None:
            with torch.device("meta"):
                model = AutoModelForCausalLM.from_config(models.build(kind).config)
            enable(model, group).to_empty(device="cpu")
            for parameter in model.parameters():
                parameter.data.fill_(torch.nan)
            torch.manual_seed(1)
            model.init_weights()
            states.append(ep.full_state_dict(model.state_dict()))
        torch.testing.assert_close(*states, rtol=0, atol=0)
        down = states[0]["model.layers.1.mlp.experts.down_proj"]
        assert down.std().item() == pytest.approx(model.config.initializer_range, rel=0.1)
        assert len(down.unique(dim=0)) == models.EXPERTS

    # As in plain transformers, weights that are there already are not drawn again.
    for model in enable(models.build("mixtral"), env.group), models.load(env, folder):
        model.init_weights()
        want = models.build("mixtral").state_dict()
        torch.testing.assert_close(ep.full_state_dict(model.state_dict()), want, rtol=0, atol=0)


@on("cpu")
def test_init_weights_draws_the_experts(ranks, tmp_path):
    models.build("mixtral").save_pretrained(tmp_path)
    ranks.run(drawn, 2, tmp_path)


@on_ranks(2, "cpu")
def test_an_optimizer_made_before_enable_trains_the_experts(env):
    model = models.build("olmoe")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    experts = enable(model, env.group).model.layers[0].mlp.experts
    before = experts.down_proj.clone()
    models.forward(model, env.rank).loss.backward()
    optimizer.step()
    torch.testing.assert_close(experts.down_proj, before - 0.1 * experts.down_proj.grad)


def adapters_and_trainer(env, folder):
    import os

    import peft
    from transformers import Trainer, TrainingArguments

    os.environ.update(RANK=str(env.rank), LOCAL_RANK=str(env.rank), WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", CUDA_VISIBLE_DEVICES="")
    world = torch.distributed.group.WORLD

    def adapted(group, **targets):
        model = enable(models.build("qwen3_moe"), group)
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, **targets))

    for targets in [
        {"target_modules": ["gate_proj", "up_proj", "down_proj"]},
        {"target_modules": [], "target_parameters": ["mlp.experts.down_proj"]},
    ]:
        with pytest.raises(ep.InvalidInput, match="PEFT would put an adapter on experts"):
            adapted(world, **targets)

    def train(model, name):
        rows = torch.randint(2, 50, (8, 6), generator=torch.Generator().manual_seed(0))
        options = {"per_device_train_batch_size": 2, "learning_rate": 0.5, "optim": "sgd"}
        options |= {"use_cpu": True, "max_steps": 2, "max_grad_norm": 0.01, "disable_tqdm": True}
        data = [{"input_ids": row, "labels": row} for row in rows]
        arguments = TrainingArguments(folder / name, **options)
        Trainer(ep.prepare_ddp(model), arguments, train_dataset=data).train()

    full = enable(models.build("qwen3_moe"), world)
    with pytest.raises(ep.InvalidInput, match="Trainer saves on one rank"):
        train(full, "full")
    models.forward(DistributedDataParallel(full), env.rank).loss.backward()
    for group, name in (world, "split"), (None, "whole"):
        train(adapted(group, target_modules=["q_proj", "v_proj"]), name)


@on("cpu")
def test_lora_on_attention_is_right_and_the_rest_is_refused(ranks, tmp_path):
    from safetensors.torch import load_file

    with ranks.throwaway(2) as two:
        two.run(adapters_and_trainer, 2, tmp_path)
    split, whole = (
        load_file(tmp_path / name / "checkpoint-2" / "adapter_model.safetensors")
        for name in ("split", "whole")
    )
    assert all(weight.any() for weight in whole.values())
    torch.testing.assert_close(split, whole, rtol=1e-3, atol=1e-7)
