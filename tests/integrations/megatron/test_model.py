"""A small GPTModel, run by Megatron's own schedules, gets the stock dispatcher's gradients."""

import pytest

from ep_layers.integrations.megatron import enable
from tests.backends import on
from tests.integrations.megatron import compare
from tests.integrations.megatron.compare import (
    CAPACITY,
    FLEX,
    FP32,
    OVERLAP,
    PADDED,
    SHARED,
    SIGMOID,
    Case,
)
from tests.integrations.megatron.world import Layout, models

pytestmark = on("cpu peer")

PIPELINE = Layout(pp=2, ep=2)
VIRTUAL = Layout(pp=2, vpp=2, ep=2)
ONE_F_ONE_B = {"overlap_moe_expert_parallel_comm": True, "bf16": True}
DELAYED = ONE_F_ONE_B | SHARED | {"delay_wgrad_compute": True}
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


def selective(*modules):
    return {"recompute_granularity": "selective", "recompute_modules": list(modules)}


def fp8(recipe):
    return {"fp8": "hybrid", "fp8_recipe": recipe}


def graphed(name, kind, modules, both=None, **ours):
    """The stock run is eager. The last of the steps replays graphs made from other tokens."""
    ours |= {"cuda_graph_impl": kind, "cuda_graph_modules": modules, "cuda_graph_warmup_steps": 1}
    return Case(name, both or {}, ours, steps=3, engine=True, since=(0, 21))


# Where a token has more than two rows, sums round differently. In bf16 that would change the next
# layer's routes, so those cases run in fp32.
CASES = [
    Case("ep4"),
    Case("ep2_dp2", layout=Layout(ep=2)),
    Case("tp2_sequence_parallel", layout=Layout(tp=2)),
    Case("expert_tp2", FP32, layout=Layout(tp=2, etp=2, ep=2)),
    Case("context_parallel", {"attention_backend": "fused"}, layout=Layout(cp=2), engine=True),
    Case("pipeline", layout=PIPELINE),
    Case("virtual_pipeline", layout=VIRTUAL),
    Case("sequential_experts", {"moe_grouped_gemm": False}),
    Case("capacity", CAPACITY),
    Case("drop_and_pad", PADDED),
    Case("group_limited_sigmoid", FP32 | SIGMOID),
    Case("padding_mask", inputs="padded"),
    Case("packing", {"attention_backend": "auto"}, inputs="packed", engine=True),
    Case("shared_overlap", OVERLAP),
    Case("multi_token_prediction", {"mtp_num_layers": 1}, FLEX),
    Case("recompute_full", FULL),
    Case("recompute_moe", selective("moe") | OVERLAP),
    Case("recompute_activations", selective("moe_act", "layernorm"), engine=True),
    Case("1f1b_overlap", ONE_F_ONE_B),
    Case("1f1b_overlap_flex_flags", ONE_F_ONE_B, FLEX),
    Case("1f1b_overlap_virtual_pipeline", ONE_F_ONE_B | SHARED, layout=VIRTUAL),
    Case("1f1b_overlap_recompute", ONE_F_ONE_B | FULL, since=(0, 21)),
    Case("1f1b_overlap_delayed_wgrad", DELAYED, FLEX, layout=VIRTUAL, engine=True),
    Case(
        "wgrad_beside_dispatch_backward",
        {"overlap_dispatch_backward_with_experts_wgrad": True},
        engine=True,
        since=(0, 21),
    ),
    Case("fp8_tensorwise", fp8("tensorwise"), engine=True),
    Case("fp8_delayed", fp8("delayed"), steps=2, engine=True),
    Case("fp8_sequential", fp8("tensorwise") | {"moe_grouped_gemm": False}, engine=True),
    Case(
        "fp8_blockwise_router_padding",
        fp8("blockwise"),
        FLEX | {"moe_router_padding_for_quantization": True},
        engine=True,
    ),
]
ROUTER = ["moe_router", "moe_preprocess"]
GRAPHS = [
    graphed("engine_router", "transformer_engine", ROUTER, OVERLAP, **FLEX),
    graphed("engine_router_recompute", "transformer_engine", ROUTER, selective("layernorm")),
    graphed("engine_router_1f1b", "transformer_engine", ROUTER, ONE_F_ONE_B, **FLEX),
    graphed("local_router", "local", ROUTER, SHARED),
    graphed("engine_whole_moe", "transformer_engine", ["moe"], PADDED),
    graphed("local_whole_layer", "local", [], PADDED),
    graphed("full_iteration", "full_iteration", [], PADDED),
]


def against_stock(env, case):
    run = {"steps": case.steps, "inputs": case.inputs}
    config = models.make_config(env, case.layout, **case.both)
    stock = models.train(env, config, models.make_model(env, config), **run)
    assert any(want.any() for name, want in stock.items() if ".experts." in name)

    before = compare.launches(env)
    config = models.make_config(env, case.layout, ours=bool(case.ours), **case.both | case.ours)
    chunks = models.make_model(env, config)
    if not case.ours:
        enable(chunks, **models.our_options(env))
    ours = models.train(env, config, chunks, **run)
    layers = models.moe_layers(*chunks)
    assert len(layers) == 2 + (config.mtp_num_layers or 0)
    compare.assert_ours_ran(env, layers, before)
    compare.assert_close(ours, stock, compare.tolerance(config))


@compare.each(CASES)
def test_model_matches_stock(env, case):
    against_stock(env, case)


@pytest.mark.parametrize("layout", [Layout(ep=2)], ids=["replicas"])
def test_distributed_optimizer(env, layout):
    results = []
    for ours in (True, False):
        config = models.make_config(env, layout, ours=ours, **FP32)
        chunks = models.make_model(env, config, distributed_optimizer=True)
        optimizer = models.make_optimizer(config, chunks)
        results.append(models.train(env, config, chunks, steps=2, optimizer=optimizer))
    # Adam's first step magnifies the rounding of gradients that are nearly zero.
    compare.assert_close(*results, 2e-3)


@pytest.mark.parametrize("saved_by_ours", [True, False], ids=["on_to_off", "off_to_on"])
def test_distributed_checkpoint(env, tmp_path, saved_by_ours):
    from megatron.core import dist_checkpointing, parallel_state

    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    results = []
    for seed, ours in enumerate([saved_by_ours, not saved_by_ours]):
        config = models.make_config(env, Layout(), ours=ours, **FP32)
        chunks = models.make_model(env, config, seed=seed)
        model = chunks[0].module
        state = model.sharded_state_dict(metadata={"dp_cp_group": group})
        if seed == 0:
            dist_checkpointing.save(state, str(tmp_path))
        else:
            model.load_state_dict(dist_checkpointing.load(state, str(tmp_path)))
        results.append(models.train(env, config, chunks))
    compare.assert_close(*results, 1e-4)


# Last, because a capture that fails can leave CUDA unusable in its process.
@compare.each(GRAPHS)
def test_cuda_graphs_match_stock(env, case):
    against_stock(env, case)
