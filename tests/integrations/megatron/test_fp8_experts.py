"""Fused experts in FP8, against Megatron's own in 16 bits or under its blockwise recipe."""

import contextlib
import copy
from unittest import mock

import pytest
import torch.nn.functional as F

import ep_layers as ep
from ep_layers.integrations.megatron import enable
from ep_layers.kernels.experts import fp8 as kernels
from ep_layers.modules.experts import emulated
from tests.backends import on
from tests.integrations.megatron import compare
from tests.integrations.megatron.compare import (
    FP32,
    FUSED,
    OVERLAP,
    Case,
    forward_backward,
    new_layer,
)
from tests.integrations.megatron.world import Layout, models, parse

pytestmark = on("cpu peer")

SIZES = {"hidden_size": 128, "moe_ffn_hidden_size": 128, "bf16": True}
FP8 = {"moe_ep_layers_expert_precision": "fp8_block128"}
BLOCKWISE = {"fp8": "e4m3", "fp8_recipe": "blockwise"}
STATIC = {"moe_ep_layers_max_tokens_per_rank": 256, "moe_ep_layers_max_recv_rows": 2048}
GRAPHED = {"steps": 3, "engine": True, "since": (0, 21)}


@contextlib.contextmanager
def counting_casts(env):
    """On a GPU it is the kernel that must cast."""
    home = kernels if env.device.type == "cuda" else emulated
    with mock.patch.object(home, "cast_matrices", wraps=home.cast_matrices) as cast:
        yield cast


def graphed(kind):
    return STATIC | {"cuda_graph_impl": kind, "cuda_graph_warmup_steps": 1}


CASES = [
    Case("lending_and_shared_overlap", OVERLAP, {"moe_ep_layers_redundant_experts": 2}),
    Case("1f1b_overlap", {"overlap_moe_expert_parallel_comm": True}),
    Case("expert_tp2", {"moe_ffn_hidden_size": 256}, layout=Layout(tp=2, etp=2, ep=2)),
    Case("blockwise_recipe", BLOCKWISE, FUSED | dict.fromkeys(FP8), engine=True),
    Case("graphs_of_layers", ours=graphed("local"), **GRAPHED),
    Case("graph_of_an_iteration", ours=graphed("full_iteration"), **GRAPHED),
]


def settled(env, config):
    """`make_model` settles no routes under Megatron's own FP8."""
    chunks = models.make_model(env, config)
    if config.fp8:
        models.settle_routes(chunks[0], config)
    return chunks


@compare.each(CASES)
def test_a_model_is_near_stock(env, case):
    config = models.make_config(env, case.layout, **SIZES | case.both)
    stock = models.train(env, config, settled(env, config), steps=case.steps)
    config = models.make_config(env, case.layout, ours=True, **SIZES | case.both | FP8 | case.ours)
    chunks, before = settled(env, config), compare.launches(env)
    with counting_casts(env) as cast:
        ours = models.train(env, config, chunks, steps=case.steps)
    compare.assert_ours_ran(env, models.moe_layers(*chunks), before)
    errors = compare.assert_close(ours, stock, 0.2)
    assert cast.called and max(errors[name] for name in errors if ".experts." in name) > 0.03


@pytest.mark.parametrize("layout", [Layout(ep=2)], ids=["replicas"])
def test_weights_are_cast_once_in_a_step_and_anew_after_it(env, layout):
    """The distributed optimizer writes and gathers them where PyTorch cannot see it."""
    results, counts = [], []
    for every_pass in False, True:
        fields = SIZES | FP8 | {"disable_parameter_transpose_cache": every_pass}
        config = models.make_config(env, layout, ours=True, **fields)
        chunks = models.make_model(env, config, distributed_optimizer=True, overlap=True)
        optimizer = models.make_optimizer(config, chunks)
        with counting_casts(env) as cast:
            results.append(models.train(env, config, chunks, steps=2, optimizer=optimizer))
        counts.append(cast.call_count)
    assert counts[0] == 2 * 2 * 2 and counts[1] >= counts[0] * models.NUM_MICRO_BATCHES
    compare.assert_close(*results, 1e-6 if env.device.type == "cpu" else 1e-2)


def test_the_flag_enable_and_the_blockwise_recipe_all_ask_for_it(env):
    by_enable, by_recipe = (new_layer(env, **SIZES | FP32) for _ in range(2))
    stock = forward_backward(env, by_enable)
    enable(by_enable, expert_precision="fp8_block128", **models.our_options(env))
    vars(by_recipe.config).update(BLOCKWISE)
    enable(by_recipe, fused_experts=True, **models.our_options(env))
    try:
        parse("--moe-ep-layers-expert-precision", "fp8_block128")
        by_flag = new_layer(env, **SIZES | FP32)
    finally:
        parse()
    assert by_flag.token_dispatcher.expert_precision == "fp8_block128"
    for layer in by_enable, by_recipe:
        assert compare.assert_close(forward_backward(env, layer), stock, 0.12)["y"] > 0.03


def test_what_cannot_run_in_fp8_is_refused_by_name(env):
    config = models.make_config(env, Layout(), ours=True, **SIZES, **FP8)
    for fields, words in [
        ({"moe_ep_layers_expert_precision": "fp4"}, "--moe-ep-layers-expert-precision fp4 "),
        ({"moe_ffn_hidden_size": 192}, "-expert-precision fp8_block128 .* multiples of 128"),
        ({"add_bias_linear": True}, "-expert-precision fp8_block128 .* biases"),
        ({"moe_ep_layers_fused_experts": False}, "-precision cannot be used with fused_experts="),
        (BLOCKWISE | {"fp8_recipe": "tensorwise"}, "--fp8-format: .* --fp8-recipe blockwise"),
        (BLOCKWISE | {"fp8_param": True}, "with --fp8-param-gather:"),
        (BLOCKWISE | {"first_last_layers_bf16": True}, "with --first-last-layers-bf16:"),
    ]:
        changed = copy.copy(config)
        vars(changed).update(fields)
        with pytest.raises(ep.InvalidInput, match=words):
            models.make_layer(env, changed)
    with pytest.raises(ep.InvalidInput, match=r"-expert-precision fp8_block128 .* activation"):
        new_layer(env, ours=True, **SIZES, **FP8, activation_func=F.gelu)
