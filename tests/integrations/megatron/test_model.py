"""A small GPTModel, run by Megatron's own schedules, gets the stock dispatcher's gradients.

Each case runs with our dispatcher, and again with our experts too, unless they refuse it.
"""

import contextlib

import pytest

import ep_layers as ep
from ep_layers.integrations.megatron import enable
from tests.backends import on
from tests.integrations.megatron import compare
from tests.integrations.megatron.compare import (
    CAPACITY,
    FLEX,
    FP32,
    FUSED,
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
# Which of two nearly equal routes is the lighter depends on rounding.
BY_POSITION = PADDED | {"moe_token_drop_policy": "position"}
STATIC = {"moe_ep_layers_max_tokens_per_rank": 256, "moe_ep_layers_max_recv_rows": 2048}


def selective(*modules):
    return {"recompute_granularity": "selective", "recompute_modules": list(modules)}


def fp8(recipe):
    return {"fp8": "hybrid", "fp8_recipe": recipe}


def graphed(name, kind, modules, both=None, **ours):
    """The stock run is eager. The last of the steps replays graphs made from other tokens."""
    ours |= {"cuda_graph_impl": kind, "cuda_graph_modules": modules, "cuda_graph_warmup_steps": 1}
    fused_only = "moe_ep_layers_max_recv_rows" in ours
    return Case(name, both or {}, ours, steps=3, engine=True, since=(0, 21), fused_only=fused_only)


def quantized(name, both, ours=None, steps=1):
    """test_fp8_experts.py has fused experts under the one recipe that they follow."""
    refused = "" if both["fp8_recipe"] == "blockwise" else "--fp8-format"
    return Case(name, both, ours or {}, steps=steps, engine=True, refused=refused)


# In bf16, `settle_routes` keeps rounding from changing the next layer's routes. The cases whose
# routes it cannot settle run in fp32.
CASES = [
    Case("ep4"),
    Case("ep2_dp2", layout=Layout(ep=2)),
    Case("tp2_sequence_parallel", layout=Layout(tp=2)),
    Case("expert_tp2", layout=Layout(tp=2, etp=2, ep=2)),
    Case("context_parallel", {"attention_backend": "fused"}, layout=Layout(cp=2), engine=True),
    Case("pipeline", layout=PIPELINE),
    Case("virtual_pipeline", layout=VIRTUAL),
    Case("sequential_experts", {"moe_grouped_gemm": False}),
    Case("capacity", FP32 | CAPACITY),
    Case("drop_and_pad", BY_POSITION),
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
    Case(
        "1f1b_overlap_delayed_wgrad",
        DELAYED,
        FLEX,
        layout=VIRTUAL,
        engine=True,
        refused="--delay-wgrad-compute",
    ),
    Case(
        "wgrad_beside_dispatch_backward",
        {"overlap_dispatch_backward_with_experts_wgrad": True},
        engine=True,
        since=(0, 21),
        refused="--overlap-dispatch-backward-with-experts-wgrad",
    ),
    quantized("fp8_tensorwise", fp8("tensorwise")),
    quantized("fp8_delayed", fp8("delayed"), steps=2),
    quantized("fp8_sequential", fp8("tensorwise") | {"moe_grouped_gemm": False}),
    quantized(
        "fp8_blockwise_router_padding",
        fp8("blockwise"),
        FLEX | {"moe_router_padding_for_quantization": True},
    ),
    Case("dropless_static", ours=STATIC),
]
ROUTER = ["moe_router", "moe_preprocess"]
GRAPHS = [
    graphed("engine_router", "transformer_engine", ROUTER, OVERLAP, **FLEX),
    graphed("engine_router_recompute", "transformer_engine", ROUTER, selective("layernorm")),
    graphed("engine_router_1f1b", "transformer_engine", ROUTER, ONE_F_ONE_B, **FLEX),
    graphed("local_router", "local", ROUTER, SHARED),
    graphed("engine_whole_moe", "transformer_engine", ["moe"], BY_POSITION),
    graphed("local_whole_layer", "local", [], BY_POSITION),
    graphed("full_iteration", "full_iteration", [], BY_POSITION),
    graphed("dropless_engine_whole_layer", "transformer_engine", [], **STATIC),
    graphed("dropless_local_whole_layer", "local", [], SHARED, **STATIC),
    graphed("dropless_full_iteration", "full_iteration", [], OVERLAP, **STATIC),
]


def against_stock(env, case):
    run = {"steps": case.steps, "inputs": case.inputs}
    config = models.make_config(env, case.layout, **case.both)
    stock = models.train(env, config, models.make_model(env, config), **run)
    assert any(want.any() for name, want in stock.items() if ".experts." in name)

    def build(fused):
        if case.ours:
            fields = case.both | case.ours | (FUSED if fused else {})
            config = models.make_config(env, case.layout, ours=True, **fields)
            return config, models.make_model(env, config)
        config = models.make_config(env, case.layout, **case.both)
        chunks = models.make_model(env, config)
        enable(chunks, fused_experts=fused, **models.our_options(env))
        return config, chunks

    for fused in [True] if case.fused_only else [False, True]:
        if fused and config.fp8 and not case.refused:
            continue
        if fused and case.refused:
            with pytest.raises(ep.InvalidInput, match=f"-fused-experts cannot .* {case.refused}:"):
                build(fused)
            continue
        before = compare.launches(env)
        config, chunks = build(fused)
        layers = models.moe_layers(*chunks)
        assert len(layers) == 2 + (config.mtp_num_layers or 0)
        with compare.fused_experts_run(env, layers) if fused else contextlib.nullcontext():
            ours = models.train(env, config, chunks, **run)
        compare.assert_ours_ran(env, layers, before)
        # Fused experts round at other points, and every layer after them inherits that.
        limit = 5e-2 if fused and config.bf16 else compare.tolerance(config)
        compare.assert_close(ours, stock, limit)


@compare.each(CASES)
def test_model_matches_stock(env, case):
    against_stock(env, case)


@pytest.mark.parametrize("layout", [Layout(ep=2)], ids=["replicas"])
@pytest.mark.parametrize("overlap", [False, True], ids=["plain", "overlapped"])
def test_distributed_optimizer(env, layout, overlap):
    results = []
    for fields in {}, {"ours": True}, {"ours": True, **FUSED}:
        config = models.make_config(env, layout, **FP32, **fields)
        chunks = models.make_model(env, config, distributed_optimizer=True, overlap=overlap)
        optimizer = models.make_optimizer(config, chunks)
        results.append(models.train(env, config, chunks, steps=2, optimizer=optimizer))
    # Adam's first step magnifies the rounding of gradients that are nearly zero.
    for ours in results[1:]:
        compare.assert_close(ours, results[0], 2e-3)


@pytest.mark.parametrize("fields", [{}, FUSED], ids=["dispatcher", "fused"])
@pytest.mark.parametrize("saved_by_ours", [True, False], ids=["on_to_off", "off_to_on"])
def test_distributed_checkpoint(env, tmp_path, saved_by_ours, fields):
    from megatron.core import dist_checkpointing, parallel_state

    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    results = []
    for seed, ours in enumerate([saved_by_ours, not saved_by_ours]):
        config = models.make_config(env, Layout(), ours=ours, **FP32 | (fields if ours else {}))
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
