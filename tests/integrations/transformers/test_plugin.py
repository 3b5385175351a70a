"""`DistributedConfig` and `experts_implementation`, against one process with all the batches."""

from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

import ep_layers as ep
from ep_layers.integrations.transformers import implementation, trainer
from ep_layers.integrations.transformers.experts import split_runners
from tests.backends import on
from tests.integrations.transformers import adapters, models, plugged
from tests.modules.lending.skewed import eager_to_lend


def loss_of(model, number):
    return model(**models.batch(number), use_cache=False).loss


def compare(env, folder, lora, name="ep_layers", **sizes):
    """One step of SGD."""
    tp_size = sizes.get("tp_size", 1)
    count, model = env.num_ranks // tp_size, plugged.load(folder, name, **sizes)
    whole = AutoModelForCausalLM.from_pretrained(folder)
    if lora:
        model, whole = (adapters.adapt(each, "parameters") for each in (model, whole))
    loss = loss_of(model, env.rank // tp_size)
    losses = [loss_of(whole, number) for number in range(count)]
    models.assert_near(loss, losses[env.rank // tp_size], "loss")
    loss.backward()
    (sum(losses) / count).backward()
    for each in model, whole:
        torch.optim.SGD(each.parameters(), lr=1.0).step()
    if lora:
        torch.testing.assert_close(adapters.state(model), adapters.state(whole), rtol=0, atol=1e-5)
        model, whole = model.merge_and_unload(), whole.merge_and_unload()
    for key, want in whole.named_parameters():
        have = plugged.whole(model.get_parameter(key))
        torch.testing.assert_close(have, want, rtol=0, atol=1e-5, msg=lambda m, k=key: f"{k}: {m}")
    return model


def layouts(env, folder):
    with mock.patch.object(trainer, "install"):  # which takes seconds
        compare(env, folder, False, tp_size=2, ep_size=4)
        compare(env, folder, True, tp_size=2, ep_size=2)
        compare(env, folder, True, fsdp_size=2, dp_replicate_size=2, ep_size=2)
        compare(env, folder, False, ep_size=2)


@on("cpu")
def test_fsdp_tensor_parallelism_and_replicas_with_and_without_lora(ranks, tmp_path):
    models.build("mixtral", num_hidden_layers=1).save_pretrained(tmp_path)
    with ranks.throwaway(4) as four:
        four.run(layouts, 4, tmp_path)


def lending(env, folder):
    for lora in False, True:
        with eager_to_lend():
            model = compare(env, folder, lora, implementation(redundant_experts=2))
        for runner in split_runners(model):  # the counts alone are about 100 bytes
            assert sum(env.gather(runner.dispatcher.stats()["lending"]["nvlink_bytes"])) > 9000


def test_redundant_experts_change_no_result(world, tmp_path):
    model = models.build("gpt_oss")
    for layer in model.model.layers:
        layer.mlp.router.bias.data[:2] += 100  # so every route leads to rank 0
    model.save_pretrained(tmp_path)
    world.run(lending, 2, tmp_path)


def options(env, folder):
    compare(env, folder, True, tp_size=2)
    model = adapters.adapt(plugged.load(folder, dtype=torch.bfloat16), "parameters")
    loss_of(model, env.rank).backward()
    assert {p.grad.to_local().dtype for p in model.parameters() if p.requires_grad} == {
        torch.float32
    }
    model = plugged.load(folder, ep_size=1)  # only FSDP2
    model.set_experts_implementation("ep_layers")
    model, plain = (adapters.adapt(each, "parameters") for each in (model, models.build("mixtral")))
    models.assert_near(loss_of(model, env.rank), loss_of(plain, env.rank), "loss")
    model = plugged.load(folder, tp_size=2)
    token = torch.tensor([[3]])  # which leaves one rank none
    models.assert_near(model(token).logits, models.build("mixtral")(token).logits, "logits")

    model = plugged.load(folder, implementation(max_tokens_per_rank=16, max_recv_rows=2))
    assert [runner.dispatcher.max_recv_rows for runner in split_runners(model)] == [2, 2]
    loss_of(model, env.rank).backward()
    before = model.model.layers[0].mlp.experts.down_proj.to_local().clone()
    with pytest.raises(ep.CapacityExceeded, match="max_recv_rows"):
        torch.optim.SGD(model.parameters(), lr=1.0).step()
    assert torch.equal(model.model.layers[0].mlp.experts.down_proj.to_local(), before)
    with pytest.raises(ep.InvalidInput, match="transport is 'pigeon'"):
        plugged.load(folder, implementation(transport="pigeon"))

    # transformers' own transfers, around our experts
    for name in "all_reduce", "all_to_all":
        model = plugged.load(folder, name, tp_size=2)
        model.set_experts_implementation("ep_layers")
        models.assert_near(loss_of(model, 0), loss_of(models.build("mixtral"), 0), name)


def test_options_reach_the_layers_and_no_step_follows_a_failed_transfer(world, tmp_path):
    models.build("mixtral").save_pretrained(tmp_path)
    world.run(options, 2, tmp_path)
    with pytest.raises(ep.InvalidInput, match="misspelt"):
        implementation(misspelt=1)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_experts_implementation_runs_our_experts(kind):
    model, whole = models.build(kind), models.build(kind)
    model.set_experts_implementation("ep_layers")
    have, want = (models.gradients(each, [0]) for each in (model, whole))
    for name in want:
        models.assert_near(have[name], want[name], name)
    runner = model.model.layers[0].mlp.experts.local_runner
    assert sum(runner.dispatcher.stats()["tokens_per_expert"]) == 2 * 10
    assert model.state_dict().keys() == whole.state_dict().keys()
