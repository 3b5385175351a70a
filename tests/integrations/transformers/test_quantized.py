"""Checkpoints in blockwise FP8 and MXFP4, loaded into plain weights."""

import json
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config

import ep_layers as ep
from ep_layers.integrations.transformers import enable, from_pretrained, trainer
from tests.backends import on
from tests.integrations.transformers import models, plugged, quantized

WIDEN = {"quantization_config": FineGrainedFP8Config(dequantize=True)}
EXPERT = "model.layers.0.mlp.experts.7.up_proj.weight"
SCALES = f"{EXPERT}_scale_inv"


def widen_and_save(env, published, saved):
    for kind, folder in published.items():
        with quantized.experts_read() as read:
            model = models.load(env, folder, **({} if kind == "gpt_oss" else WIDEN))
        assert read == set(range(4 * env.rank, 4 * env.rank + 4))
        whole = dict(quantized.dense(folder, torch.bfloat16).named_parameters())
        for name, have in model.named_parameters():
            want = models.own_part(name, whole.pop(name), env.group)
            assert have.dtype == want.dtype and have.requires_grad and torch.equal(have, want), name
        assert not whole
        model.save_pretrained(saved / kind)


@on("cpu")
def test_each_rank_widens_its_own_experts_and_the_model_saves_as_a_plain_one(
    ranks, published, tmp_path
):
    ranks.run(widen_and_save, 2, published, tmp_path)
    for kind, folder in published.items():
        assert "quantization_config" not in json.loads(
            (tmp_path / kind / "config.json").read_text()
        )
        saved = AutoModelForCausalLM.from_pretrained(tmp_path / kind)
        models.assert_same_weights(saved, quantized.dense(folder, torch.bfloat16))


def sharded(env, published):
    """FSDP2 and tensor parallelism cut through blocks, in rows and in columns."""
    with mock.patch.object(trainer, "install"):  # which takes seconds
        for kind, sizes in [
            ("deepseek_v3", {}),
            ("qwen3_moe", {"tp_size": 2}),
            ("gpt_oss", {}),
            ("gpt_oss", {"ep_size": 1}),
        ]:
            model = plugged.load(published[kind], dtype=torch.float32, **sizes)
            assert not hasattr(model.config, "quantization_config")
            whole = quantized.dense(published[kind])
            for name, want in whole.named_parameters():
                assert torch.equal(plugged.whole(model.get_parameter(name)), want), name
            have, want = (each(**models.batch(0), use_cache=False).loss for each in (model, whole))
            models.assert_near(have, want, "loss")
            have.backward()


def test_a_distributed_config_widens_them_for_training(world, published):
    world.run(sharded, 2, published)


def test_experts_implementation_widens_them_and_says_so(published, tmp_path):
    folder = published["deepseek_v3"]
    with pytest.warns(UserWarning, match="FP8 weights are widened"):
        model = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="ep_layers")
    models.assert_same_weights(model, quantized.dense(folder, torch.bfloat16))
    assert "_ep_layers" not in model.config.to_json_string()

    folder = shutil.copytree(folder, tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "shard-00001-model-00001-of-00001.safetensors")
    with pytest.raises(ep.InvalidInput, match="distributed format"):
        AutoModelForCausalLM.from_pretrained(folder, experts_implementation="ep_layers", **WIDEN)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_transformers_own_dequantisation_agrees(published, kind):
    """It cannot read DeepSeek-V3's short blocks."""
    asked = (Mxfp4Config if kind == "gpt_oss" else FineGrainedFP8Config)(dequantize=True)
    ours = from_pretrained(published[kind], ep_group=None, quantization_config=asked)
    theirs = AutoModelForCausalLM.from_pretrained(published[kind], quantization_config=asked)
    models.assert_same_weights(ours, theirs)


def test_other_blocks_scales_and_names(tmp_path):
    """Stacked experts, short blocks in them, and scales that are exponents."""
    model, exponents = models.build("mixtral", num_hidden_layers=1), torch.float8_e8m0fnu
    folder = quantized.publish(model, tmp_path / "a", exponents, (5, 7), save_original_format=False)
    stored = {
        name.replace("weight_scale_inv", "scale"): (
            tensor.view(torch.uint8) if name.endswith("proj_scale_inv") else tensor
        )
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    quantized.write(folder, stored)
    models.assert_same_weights(
        from_pretrained(folder, ep_group=None, **WIDEN), quantized.dense(folder)
    )


def edit(changes):
    def apply(folder):
        tensors = load_file(folder / "model.safetensors") | changes
        quantized.write(folder, {name: each for name, each in tensors.items() if each is not None})

    return apply


def configure(**changes):
    return lambda folder: quantized.configure(folder, quantized.FP8 | changes)


DAMAGE = {
    "quant_method is 'compressed-tensors'": configure(quant_method="compressed-tensors"),
    "activation_scheme 'static'": configure(activation_scheme="static"),
    "expert_dtype 'fp4'": configure(expert_dtype="fp4"),
    "weight_block_size None": configure(weight_block_size=None),
    r"is \[2, 1\] in BF16, but .* need \[4, 2\]": configure(weight_block_size=[64, 64]),
    "F8_E4M3, and the configuration has no": lambda folder: quantized.configure(folder, None),
    f"without the scales '{SCALES}'": edit({SCALES: None}),
    r"is \[1, 2\] in I32": edit({SCALES: torch.ones(1, 2, dtype=torch.int32)}),
    "has scales, but is stored as BF16": edit({EXPERT: torch.ones(128, 256).bfloat16()}),
    "F8_E5M2": edit({EXPERT: torch.ones(128, 256).to(torch.float8_e5m2)}),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_other_quantisations_and_damaged_ones_are_refused(published, tmp_path, message):
    DAMAGE[message](folder := shutil.copytree(published["qwen3_moe"], tmp_path / "model"))
    with pytest.raises(ep.InvalidInput, match=message):
        from_pretrained(folder, ep_group=None)


def test_a_model_is_not_quantised_here_nor_taken_once_transformers_has(published):
    asked = FineGrainedFP8Config()
    with pytest.raises(ep.InvalidInput, match="without dequantize=True"):
        from_pretrained(published["qwen3_moe"], ep_group=None, quantization_config=asked)
    with pytest.raises(
        ep.InvalidInput, match=r"built with the quant_method 'fp8'.*from_pretrained"
    ):
        enable(models.build("olmoe", quantization_config=asked), None)
