"""What loading reads and refuses, and what saving leaves behind."""

import json
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM
from transformers.utils import logging

import ep_layers as ep
from ep_layers.integrations.transformers import enable, from_pretrained, saving
from tests.backends import on, on_ranks
from tests.integrations.transformers import models

INDEX = "model.safetensors.index.json"
LAST_EXPERT = "model.layers.1.mlp.experts.7.up_proj.weight"


@pytest.fixture
def folder(tmp_path):
    models.build("olmoe").save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, changes):
    weights = load_file(folder / "model.safetensors") | changes
    kept = {name: weight.clone() for name, weight in weights.items() if weight is not None}
    (folder / "model.safetensors").unlink()
    save_file(kept, folder / "model.safetensors")


def without_the_last_expert(env, folder):
    with pytest.raises(ep.InvalidInput, match=r"experts\.gate_up_proj") as error:
        models.load(env, folder)
    assert ("on rank 1" in str(error.value)) == (env.rank == 0)


@on("cpu")
def test_a_tensor_that_one_rank_lacks_raises_on_all(ranks, folder):
    edit_weights(folder, {LAST_EXPERT: None})
    ranks.run(without_the_last_expert, 2, folder)


def test_a_name_on_the_hub_is_found_in_its_cache(folder, tmp_path):
    repository, commit = tmp_path / "models--someone--small", "0" * 40
    shutil.copytree(folder, repository / "snapshots" / commit / "inner")
    options = {"cache_dir": tmp_path, "revision": commit, "subfolder": "inner"}
    model = from_pretrained("someone/small", ep_group=None, local_files_only=True, **options)
    models.assert_same_weights(model, models.build("olmoe"))


def test_unused_tensors_get_a_warning(folder):
    with mock.patch.object(logging.get_logger("transformers.modeling_utils"), "warning") as warn:
        from_pretrained(folder, ep_group=None)
        assert not warn.called
        from_pretrained(folder, ep_group=None, num_hidden_layers=1)
    assert "model.layers.1.input_layernorm.weight" in warn.call_args.args[0]


def test_a_dequantised_copy_may_have_kept_its_configuration(folder):
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8"})
    from_pretrained(folder, ep_group=None, quantization_config=None).save_pretrained(folder)
    models.assert_same_weights(AutoModelForCausalLM.from_pretrained(folder), models.build("olmoe"))


def write_index(folder, files):
    (folder / "model.safetensors").rename(folder.parent / "other")
    (folder / INDEX).write_text(json.dumps(files))


FLOAT8 = torch.zeros(24, 32, dtype=torch.float8_e4m3fn)
DAMAGE = {
    "Llama.* has no module on": lambda f: edit_json(f / "config.json", model_type="llama"),
    "unheard_of": lambda f: edit_json(f / "config.json", model_type="unheard_of"),
    "quantised .*'gptq'": lambda f: edit_json(
        f / "config.json", quantization_config={"quant_method": "gptq"}
    ),
    "quantised .*F8_E4M3": lambda f: edit_weights(f, {LAST_EXPERT: FLOAT8}),
    "'act_fn.weight' besides": lambda f: edit_json(f / "config.json", hidden_act="prelu"),
    r"shape \[8, 32, 24\].*\[8, 32, 8\]": lambda f: edit_json(
        f / "config.json", intermediate_size=8
    ),
    "lacks 'model.layers.1.mlp.experts.gate_up_proj', or a part": lambda f: edit_weights(
        f, {LAST_EXPERT: None}
    ),
    "lacks 'lm_head.weight'": lambda f: edit_weights(f, {"lm_head.weight": None}),
    "safetensors' is damaged": lambda f: (f / "model.safetensors").write_text("cut short"),
    "has neither": lambda f: (f / "model.safetensors").unlink(),
    "config.json": lambda f: (f / "config.json").unlink(),
    "json' is damaged": lambda f: write_index(f, []),
    "outside its folder": lambda f: write_index(f, {"weight_map": {"a": "../other"}}),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_checkpoint_that_cannot_be_used_is_refused(folder, message):
    DAMAGE[message](folder)
    with pytest.raises(ep.InvalidInput, match=message):
        from_pretrained(folder, ep_group=None)


@pytest.mark.parametrize(
    "option", [{"device_map": "auto"}, {"dtype": "int8"}, {"trust_remote_code": True}], ids=str
)
def test_an_option_that_cannot_be_followed_is_refused(folder, option):
    with pytest.raises(ep.InvalidInput, match=next(iter(option))):
        from_pretrained(folder, ep_group=None, **option)


@on_ranks(2, "cpu")
def test_enable_refuses_what_it_cannot_serve_and_leaves_it_whole(env):
    model = models.build("mixtral")
    for message, given, options in [
        ("Llama.* has no module on", models.build("llama"), {}),
        ("common experts interface", models.build("qwen3_moe", mlp_only_layers=[0, 1]), {}),
        ("model is a Sequential", torch.nn.Sequential(model), {}),
        ("kernels lack", models.build("mixtral", hidden_act="relu"), {"fused": True}),
        ("redundant_experts", model, {"redundant_experts": -1}),
        ("dequantize", model, {"dequantize": False}),
        ("transport is 'pigeon'", model, {"transport": "pigeon"}),
        ("multiple of the group's 2", models.build("mixtral", num_local_experts=3), {}),
    ]:
        with pytest.raises(ep.InvalidInput, match=message):
            enable(given, env.group, **options)
    models.assert_same_weights(model, models.build("mixtral"))
    model.requires_grad_(False)
    assert not any(parameter.requires_grad for parameter in enable(model, env.group).parameters())
    with pytest.raises(ep.InvalidInput, match="call enable once"):
        enable(model, env.group)


def failed_saves(env, folder):
    model = enable(models.build("olmoe", vocab_size=60), env.group)
    with pytest.raises(ep.InvalidInput, match="is a file"):
        model.save_pretrained(folder / "config.json")
    with pytest.raises(ep.InvalidInput, match="push_to_hub"):
        model.save_pretrained(folder, push_to_hub=True)
    with (
        mock.patch.object(saving, "save_file", side_effect=OSError("the disk is full")),
        pytest.raises(ep.EPError if env.rank else OSError, match="the disk is full"),
    ):
        model.save_pretrained(folder, max_shard_size="10KB")
    model.save_pretrained(folder.parent / str(env.rank), is_main_process=env.rank == 1)


@on("cpu")
def test_a_failed_save_raises_on_every_rank_and_keeps_the_last_model(ranks, folder):
    before = {file: file.read_bytes() for file in folder.iterdir()}
    ranks.run(failed_saves, 2, folder)
    assert {file: file.read_bytes() for file in folder.iterdir()} == before
    assert not (folder.parent / "0").exists()
    saved = AutoModelForCausalLM.from_pretrained(folder.parent / "1")
    models.assert_same_weights(saved, models.build("olmoe", vocab_size=60))


def test_saving_again_leaves_no_older_weights(folder):
    model = enable(models.build("mixtral").model, None)
    (folder / "notes.txt").touch()
    for size in "20KB", "50KB", "1GB":
        with torch.no_grad():
            model.norm.weight += 1
        model.save_pretrained(folder, max_shard_size=size)
        models.assert_same_weights(AutoModel.from_pretrained(folder), model)
    names = {"config.json", "generation_config.json", "model.safetensors", "notes.txt"}
    assert {file.name for file in folder.iterdir()} == names
