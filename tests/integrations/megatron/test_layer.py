"""A bare MoELayer gives all-to-all's output and gradients, with Megatron's experts and ours."""

import pytest
import torch
import torch.nn.functional as F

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
    forward_backward,
)
from tests.integrations.megatron.world import Layout, models

pytestmark = on("cpu peer")

STATIC = {"moe_ep_layers_max_tokens_per_rank": 256, "moe_ep_layers_max_recv_rows": 2200}
LOW_LATENCY = {"moe_ep_layers_mode": "low_latency", "moe_ep_layers_max_tokens_per_rank": 256}
BIASES = {"add_bias_linear": True, "bias_dropout_fusion": False}
CLAMPED = {"activation_func_clamp_value": 7.0, "glu_linear_offset": 1.0}

CASES = [
    Case("ep4", FP32),
    Case("ep2", FP32, layout=Layout(ep=2)),
    Case("ep1", FP32, layout=Layout(ep=1)),
    Case("tp2", FP32, layout=Layout(tp=2)),
    Case("expert_tp2", FP32, layout=Layout(tp=2, etp=2, ep=2)),
    Case("expert_tp2_capacity", FP32 | CAPACITY, layout=Layout(tp=2, etp=2, ep=2)),
    Case("expert_tp2_drop_and_pad", FP32 | PADDED, layout=Layout(tp=2, etp=2, ep=2)),
    Case("context_parallel", layout=Layout(cp=2)),
    Case("sequential_experts", {"moe_grouped_gemm": False}),
    Case("one_expert_per_rank", {"num_moe_experts": 4}),
    Case("top1", {"moe_router_topk": 1, "moe_router_pre_softmax": True}),
    Case("every_expert", FP32 | {"moe_router_topk": 8}),
    Case("bf16_router", {"bf16": True, "moe_router_dtype": None}),
    Case("fp64_router", {"moe_router_dtype": "fp64"}),
    Case("capacity", CAPACITY),
    Case("capacity_by_position", CAPACITY | {"moe_token_drop_policy": "position"}),
    Case("drop_and_pad", PADDED),
    Case("group_limited_sigmoid", FP32 | SIGMOID),
    Case("padding_mask", inputs="padded"),
    Case("uneven_tokens", inputs="uneven"),
    Case("idle_experts", {"moe_router_pre_softmax": True}, inputs="skewed"),
    Case("shared_experts", SHARED),
    Case("shared_overlap", OVERLAP),
    Case("shared_overlap_tp2", OVERLAP, layout=Layout(tp=2)),
    Case("recompute", {"recompute_granularity": "selective", "recompute_modules": ["moe"]}),
    Case("flex_flags", ours=FLEX),
    Case("flex_shared_overlap", OVERLAP, FLEX, since=(0, 21)),
    Case("allgather_flags", ours={"moe_token_dispatcher_type": "allgather"}),
    Case("alignment", ours={"moe_ep_layers_expert_alignment": 8}),
    Case("max_recv_rows", ours=STATIC | {"moe_ep_layers_expert_alignment": 4}),
    Case("low_latency", ours=LOW_LATENCY),
    Case("biases", BIASES),
    Case("sequential_biases", BIASES | {"moe_grouped_gemm": False}),
    Case("squared_relu", {"activation_func": "squared_relu", "gated_linear_unit": False}),
    Case("clamped_quick_geglu", CLAMPED | {"activation_func": "quick_gelu"}, inputs="large"),
    Case("gelu", {"activation_func": F.gelu, "gated_linear_unit": False}),
    Case("clamped_geglu", FP32 | CLAMPED | {"activation_func": F.gelu}, inputs="large"),
    Case("latent", {"moe_latent_size": 128}, engine=True),
    Case("fused_router", {"moe_router_fusion": True}, FLEX, engine=True),
]


@compare.each(CASES)
def test_layer_matches_stock(env, case):
    layer = models.make_layer(env, models.make_config(env, case.layout, **case.both))
    stock = forward_backward(env, layer, case.inputs)
    before = compare.launches(env)
    if case.ours:
        config = models.make_config(env, case.layout, ours=True, **case.both | case.ours)
        layer = models.make_layer(env, config)
    else:
        enable(layer, **models.our_options(env))
    ours = forward_backward(env, layer, case.inputs)
    compare.assert_ours_ran(env, [layer], before)
    compare.assert_close(ours, stock, compare.tolerance(layer.config))

    before = compare.launches(env)
    if case.ours:
        config = models.make_config(env, case.layout, ours=True, **case.both | case.ours | FUSED)
        layer = models.make_layer(env, config)
    else:
        enable(layer, fused_experts=True, **models.our_options(env))
    with compare.fused_experts_run(env, [layer]):
        fused = forward_backward(env, layer, case.inputs)
    compare.assert_ours_ran(env, [layer], before)
    compare.assert_close(fused, stock, compare.tolerance(layer.config))


@pytest.mark.parametrize("fused", [False, True], ids=["dispatcher", "fused"])
def test_fp8_on_the_link_is_close(env, fused):
    layer = compare.new_layer(env)
    stock = forward_backward(env, layer)
    enable(layer, fused_experts=fused, quantization="fp8_block128", **models.our_options(env))
    errors = compare.assert_close(forward_backward(env, layer), stock, 0.15)
    assert errors["y"] > 1e-2


@pytest.mark.parametrize("fused", [False, True], ids=["dispatcher", "fused"])
def test_drop_and_pad_has_static_shapes_for_cuda_graphs(env, fused):
    layer = compare.new_layer(env, **PADDED)
    stock = forward_backward(env, layer)
    enable(layer, fused_experts=fused, expert_alignment=16, **models.our_options(env))
    layer.config.cuda_graph_impl = "local"
    ours = forward_backward(env, layer)
    ((dispatcher, _),) = layer.token_dispatcher._static.values()
    assert dispatcher.max_recv_rows is not None
    dispatcher.check()
    compare.assert_close(ours, stock, compare.tolerance(layer.config))


@pytest.mark.parametrize("kind", ["mask", "ids"])
def test_no_route_of_another_router_is_lost(env, kind):
    """The same routes as ids, or a router that gives some tokens more than top-k routes."""

    class Router(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner, self.as_ids = inner, False

        def forward(self, x, *args, **kwargs):
            # Not Megatron's gating: the stock dispatcher's gradient would reach it transposed,
            # and Transformer Engine's product ignores strides.
            scores = (x.flatten(0, 1) @ self.inner.weight.T).sigmoid()
            routed = scores > 0.5
            if not self.as_ids:
                return scores * routed, routed
            return scores, torch.where(routed, torch.arange(8, device=x.device), -1).short()

    # The stock dispatcher counts the routes only when it expects some to be dropped.
    layer = compare.new_layer(env, **FP32, **CAPACITY)
    layer.router = Router(layer.router)
    stock = forward_backward(env, layer)
    enable(layer, **models.our_options(env))
    layer.router.as_ids = kind == "ids"
    compare.assert_close(forward_backward(env, layer), stock, 1e-4)


def test_only_counts_outlive_a_call(env):
    layer = compare.new_layer(env, ours=True, **OVERLAP)
    forward_backward(env, layer)
    state = vars(layer.token_dispatcher)
    names = [name for name, value in state.items() if isinstance(value, torch.Tensor | tuple)]
    assert sorted(names) == ["hidden_shape", "tokens_per_expert"]
