"""Every architecture against the same model in plain transformers."""

import copy
import json
import pickle
from unittest import mock

import pytest
import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM

import ep_layers as ep
from ep_layers.integrations.transformers import enable, from_pretrained, layout
from ep_layers.modules.experts import gather
from ep_layers.modules.experts.base import ForeignExperts
from tests.backends import on, on_ranks
from tests.integrations.transformers import models


def prompt(rank):
    return models.batch(rank)["input_ids"][:, : 3 + rank]


def assert_same_passes(env, model, whole):
    have, want = models.forward(model, env.rank), models.forward(whole, env.rank)
    assert have.keys() == want.keys()
    assert ("aux_loss" in have) == (whole.config.model_type != "deepseek_v3")
    for key in have.keys() - {"router_logits"}:
        models.assert_near(have[key], want[key], key)
    for ours, theirs in zip(*(o.get("router_logits", ()) for o in (have, want)), strict=True):
        models.assert_near(ours, theirs, "router_logits")
    have.loss.backward()
    ep.check(model)
    mine = models.gradients(whole, [env.rank])
    summed = models.gradients(whole, range(env.num_ranks))
    assert [name for name, _ in model.named_parameters()] == list(mine)
    for name, parameter in model.named_parameters():
        right = summed[name] if models.is_expert(name) else mine[name]
        models.assert_near(parameter.grad, models.own_part(name, right, env.group), name)


def whole_life(env, kind, folder):
    whole = models.build(kind).eval()
    model = models.load(env, folder / "published")
    assert type(model) is type(whole) and not model.training
    assert model.generation_config.top_k == 7
    assert_same_passes(env, model, whole)
    options = {"max_new_tokens": 2 + 3 * env.rank, "do_sample": False}
    tokens = model.generate(prompt(env.rank), **options)
    assert torch.equal(tokens, whole.generate(prompt(env.rank), **options))
    model.save_pretrained(folder / "saved", max_shard_size="20KB")

    for reentrant in False, True:
        built = enable(copy.deepcopy(whole), env.group).train()
        built.gradient_checkpointing_enable({"use_reentrant": reentrant})
        # Reentrant checkpointing gives transformers' own balance loss no gradient either.
        reference = copy.deepcopy(whole).train()
        reference.gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert_same_passes(env, built, reference)
    built.save_pretrained(folder / "stacked", save_original_format=False)
    again = models.load(env, folder / "stacked")
    for (name, have), want in zip(again.named_parameters(), model.parameters(), strict=True):
        assert torch.equal(have, want), name


def tensor_names(folder):
    return {name for file in folder.glob("*.safetensors") for name in safe_open(file, "pt").keys()}  # noqa: SIM118


@on("cpu")
@pytest.mark.parametrize("kind", models.SETTINGS)
def test_loading_training_generating_and_saving(ranks, kind, tmp_path):
    whole = models.build(kind)
    whole.generation_config.update(do_sample=True, top_k=7)
    whole.save_pretrained(tmp_path / "published", max_shard_size="30KB")
    ranks.run(whole_life, 2, kind, tmp_path)

    for name in "saved", "stacked":
        plain, report = AutoModelForCausalLM.from_pretrained(
            tmp_path / name, output_loading_info=True
        )
        assert not any(report.values())
        models.assert_same_weights(plain, whole)
    assert tensor_names(tmp_path / "saved") == tensor_names(tmp_path / "published")
    for file in "config.json", "generation_config.json":
        ours, theirs = (
            json.loads((tmp_path / name / file).read_text()) for name in ("saved", "published")
        )
        assert ours == theirs


@pytest.mark.parametrize("dtype", ["auto", torch.float16], ids=str)
@pytest.mark.parametrize("kind", ["deepseek_v3", "gpt_oss", "qwen3_moe"])
def test_dtypes_ties_and_buffers_are_those_of_transformers(kind, dtype, tmp_path):
    models.build(kind, torch.bfloat16).save_pretrained(tmp_path)
    options = {"dtype": dtype, "attn_implementation": "eager", "rms_norm_eps": 0.5}
    ours = from_pretrained(tmp_path, ep_group=None, **options)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    models.assert_same_weights(ours, theirs)
    torch.testing.assert_close(dict(ours.named_buffers()), dict(theirs.named_buffers()))
    assert (ours.lm_head.weight is ours.model.embed_tokens.weight) == (kind == "qwen3_moe")
    assert ours.config.to_dict() == theirs.config.to_dict()
    assert ours.config._attn_implementation == "eager"


@on_ranks(2, "cpu")
@pytest.mark.parametrize("kind", ["olmoe", "gpt_oss"])
def test_dispatcher_options_autocast_and_a_rank_with_no_rows(env, kind):
    whole = models.build(kind)
    limits = {"max_tokens_per_rank": 16, "max_recv_rows": 96, "expert_alignment": 4}
    assert_same_passes(env, enable(copy.deepcopy(whole), env.group, **limits), whole)

    module = whole.model.layers[0].mlp.experts
    x, ids = torch.randn(6, 32) / 4, torch.arange(12).view(6, 2) % 3  # rank 1 receives nothing
    want = module(x, ids, ids + 1.0)
    module = enable(whole, env.group).model.layers[0].mlp.experts
    with torch.autocast("cpu", torch.bfloat16):
        have = module(x, ids, ids + 1.0)
    have.sum().backward()
    assert have.dtype == torch.float32 and torch.equal(have, have.bfloat16().float())
    models.dense.assert_near(have, want, torch.bfloat16, "y")
    assert module.down_proj.grad.any() == (env.rank == 0)


@pytest.mark.parametrize(("num_tokens", "copies"), [(32, False), (33, True)])
def test_gpt_oss_is_rearranged_for_the_fused_kernels_only_on_many_rows(num_tokens, copies):
    whole = models.build("gpt_oss")
    model = enable(copy.deepcopy(whole), None)
    ids = torch.arange(num_tokens)[None]
    spy = mock.patch.object(layout, "matrices_of", side_effect=layout.matrices_of)
    with (
        mock.patch.object(ForeignExperts, "can_gather", return_value=True),
        mock.patch.object(gather, "only_copies", return_value=False),
        spy as read,
    ):
        for each in model, whole:
            each(ids, labels=ids).loss.backward()
    assert {call.args[-1] for call in read.call_args_list} == {copies}
    for (name, have), want in zip(model.named_parameters(), whole.parameters(), strict=True):
        models.assert_near(have.grad, want.grad, name)


@pytest.mark.parametrize(
    ("name", "builtin"),
    [
        ("silu", "swiglu"),
        ("gelu_new", "geglu"),
        ("gelu", None),
        ("quick_gelu", None),
        ("mish", None),
    ],
)
def test_only_an_equal_activation_is_taken_for_a_built_in_one(name, builtin):
    whole = models.build("olmoe", hidden_act=name)
    model = enable(copy.deepcopy(whole), None)
    assert model.model.layers[0].mlp.experts.builtin == builtin
    models.assert_near(*(models.forward(each, 0).logits for each in (model, whole)), "logits")


@pytest.mark.parametrize("change", [{"limit": 7.5}, {"limit": 6e4}, {"alpha": 1.7}], ids=str)
def test_another_clamp_is_not_taken_for_gpt_osss(change):
    module = models.build("gpt_oss").model.layers[0].mlp.experts
    assert layout.builtin_activation(module) == "clamped_swiglu"
    vars(module).update(change)
    assert layout.builtin_activation(module) is None


def test_a_model_with_all_its_experts_is_copied_and_pickled():
    model = enable(models.build("gpt_oss"), None)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert torch.equal(models.forward(twin, 0).logits, models.forward(model, 0).logits)
        assert isinstance(twin.model.layers[0].mlp.experts.dispatcher, ep.Dispatcher)
