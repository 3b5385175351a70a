"""What only fused experts do. The layer's and the model's tests compare their results."""

import copy
import dataclasses
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F

import ep_layers as ep
from ep_layers.integrations.megatron import enable, support, swap
from tests.backends import on
from tests.integrations.megatron import compare
from tests.integrations.megatron.compare import (
    FP32,
    FUSED,
    OVERLAP,
    SIGMOID,
    Case,
    forward_backward,
    new_layer,
)
from tests.integrations.megatron.world import Layout, megatron_version, models

pytestmark = on("cpu peer")


def expert_weights(chunks):
    return {name: each for name, each in chunks[0].named_parameters() if ".experts." in name}


def test_the_parameters_and_their_gradients_stay_in_megatrons_buffers(env):
    config = models.make_config(env, Layout())
    chunks = models.make_model(env, config, distributed_optimizer=True)

    def places():
        addresses = [(p.data_ptr(), p.main_grad.data_ptr()) for p in chunks[0].parameters()]
        return list(chunks[0].state_dict()), addresses

    before, handed = places(), []
    enable(chunks, fused_experts=True, **models.our_options(env))
    weights = expert_weights(chunks).values()
    for weight in weights:
        weight.register_post_accumulate_grad_hook(lambda p: handed.append(p.grad))
    models.train(env, config, chunks)
    assert places() == before
    assert all(weight.grad is None for weight in weights)
    assert any(env.gather(any(weight.main_grad.any() for weight in weights)))
    # Autograd got nothing but aliases of one matrix of zeros for each projection.
    assert len(handed) == len(weights) * models.NUM_MICRO_BATCHES
    assert len({grad.data_ptr() for grad in handed}) == 2
    assert not any(grad.any() for grad in handed)


class GroupedLinear(torch.nn.Module):
    """What TEGroupedMLP needs of Transformer Engine's, which cannot run without a GPU."""

    def __init__(self, count, inputs, outputs, **unused):
        super().__init__()
        for number in range(count):
            weight = torch.nn.Parameter(torch.empty(outputs, inputs))
            self.register_parameter(f"weight{number}", weight)

    def forward(self, rows, counts):
        return torch.cat(list(map(F.linear, rows.split(counts), self.parameters()))), None


def test_grouped_experts_match_without_the_engine(env):
    from megatron.core.transformer.mlp import MLPSubmodules
    from megatron.core.transformer.moe.experts import TEGroupedMLP
    from megatron.core.transformer.moe.moe_utils import get_default_pg_collection

    layer = new_layer(env, **FP32, num_moe_experts=48)  # so weight10 follows weight9
    linears = MLPSubmodules(linear_fc1=GroupedLinear, linear_fc2=GroupedLinear)
    layer.experts = TEGroupedMLP(12, layer.config, linears, get_default_pg_collection())
    models.randomise(layer.to(env.device))
    stock = forward_backward(env, layer)
    enable(layer, fused_experts=True, **models.our_options(env))
    with compare.fused_experts_run(env, [layer]):
        compare.assert_close(forward_backward(env, layer), stock, 1e-4)


def test_frozen_experts_get_no_gradient_beside_others_that_do(env):
    layer = new_layer(env)
    next(layer.experts.parameters()).requires_grad_(False)
    frozen = next(layer.experts.parameters())
    enable(layer, fused_experts=True, **models.our_options(env))
    partly = forward_backward(env, layer)
    frozen.requires_grad_()
    whole = forward_backward(env, layer)
    assert len(partly) == len(whole) - 1
    compare.assert_close(partly, {name: whole[name] for name in partly}, 1e-6)


def static_lending(env, config):
    """With a slot for each of a rank's experts, no rank needs room for more than its share."""
    num_tokens = (
        models.sequence_length(env) * models.MICRO_BATCH // config.tensor_model_parallel_size
    )
    return {
        "redundant_experts": config.num_moe_experts // config.expert_model_parallel_size,
        "max_tokens_per_rank": num_tokens,
        "max_recv_rows": num_tokens * config.moe_router_topk * config.expert_tensor_parallel_size,
    }


LENDING = [
    Case("plain"),
    Case("expert_bias_and_shared_overlap", FP32 | SIGMOID | OVERLAP),
    Case("shared_overlap", OVERLAP),
    Case("recompute", {"recompute_granularity": "selective", "recompute_modules": ["moe"]}),
    Case("1f1b_overlap", {"overlap_moe_expert_parallel_comm": True, "bf16": True}),
    Case("expert_tp2", layout=Layout(tp=2, etp=2, ep=2)),
    Case("graphs", ours={"cuda_graph_impl": "local"}, steps=3, engine=True, since=(0, 21)),
]


@compare.each(LENDING)
def test_redundant_experts_keep_every_rank_to_its_share(env, case):
    """The routes are uneven, so without lending a rank would overflow."""
    config = models.make_config(env, case.layout, **case.both)
    chunks = models.make_model(env, config)
    stock = models.train(env, config, chunks, steps=case.steps)
    biases = [getattr(layer.router, "expert_bias", None) for layer in models.moe_layers(*chunks)]

    options = {f"moe_ep_layers_{k}": v for k, v in static_lending(env, config).items()}
    fields = case.both | case.ours | options | {"cuda_graph_warmup_steps": 1}
    config = models.make_config(env, case.layout, ours=True, **fields)
    chunks, before = models.make_model(env, config), compare.launches(env)
    layers = models.moe_layers(*chunks)
    with compare.fused_experts_run(env, layers):
        ours = models.train(env, config, chunks, steps=case.steps)
    compare.assert_ours_ran(env, layers, before)
    compare.assert_close(ours, stock, 5e-2 if config.bf16 else 1e-4)
    for layer, bias in zip(layers, biases, strict=True):
        assert bias is None or torch.equal(layer.router.expert_bias, bias)
    lent = sum(
        each.token_dispatcher.dispatcher.stats()["lending"]["nvlink_bytes"] for each in layers
    )
    assert sum(env.gather(lent)) > next(layers[0].experts.parameters()).nbytes


def test_an_overflow_is_raised_in_place_of_megatrons_complaint_about_nan(env):
    from megatron.core.rerun_state_machine import RerunStateMachine

    layer = new_layer(env)
    options = models.our_options(env) | {"max_tokens_per_rank": 256, "max_recv_rows": 8}
    enable(layer, fused_experts=True, **options)
    loss = forward_backward(env, layer)["y"].sum()
    machine = RerunStateMachine()
    with pytest.raises(ep.CapacityExceeded, match="max_recv_rows"):
        machine.validate_result(result=loss, rejection_func=torch.isnan, message="found NaN")
    with pytest.raises(RuntimeError, match="found NaN"):
        machine.validate_result(result=loss, rejection_func=torch.isnan, message="found NaN")


@compare.each([Case("plain", engine=True), Case("shared_overlap", OVERLAP, engine=True)])
def test_static_shapes_never_wait_for_the_gpu(env, case):
    layer = new_layer(env, **case.both)
    options = models.our_options(env) | {"max_tokens_per_rank": 256, "max_recv_rows": 2048}
    enable(layer, fused_experts=True, **options)
    shape = models.sequence_length(env), models.MICRO_BATCH, layer.config.hidden_size
    x = torch.randn(shape, device=env.device, dtype=torch.bfloat16, requires_grad=True)
    for _ in range(2):  # a kernel's first use waits for all that run
        layer(x)[0].backward(x.detach())
    env.synchronize()
    torch.cuda._sleep(2 * 10**9)
    slept = torch.cuda.current_stream().record_event()
    layer(x)[0].backward(x.detach())
    waited = slept.query()
    layer.token_dispatcher.dispatcher.check()
    assert not waited


def test_a_layer_keeps_nothing_of_a_call_and_is_in_no_cycle(env):
    layer = new_layer(env, ours=True, **FUSED, **OVERLAP)
    forward_backward(env, layer)
    state = vars(layer.token_dispatcher)
    names = [name for name, value in state.items() if isinstance(value, torch.Tensor | tuple)]
    assert names == ["hidden_shape"]
    ours = weakref.ref(layer.token_dispatcher)
    gc.disable()
    try:
        del state
        layer.token_dispatcher = None
        assert ours() is None
    finally:
        gc.enable()


def test_experts_that_are_replaced_later_are_the_ones_that_run(env):
    layer, other = new_layer(env, ours=True, **FUSED), new_layer(env)
    forward_backward(env, layer)
    models.randomise(other, seed=1)
    layer.router, layer.experts = other.router, other.experts
    expected = forward_backward(env, other)
    compare.assert_close(forward_backward(env, layer), expected, compare.tolerance(layer.config))


def test_settings_are_refused_by_name(env):
    config = models.make_config(env, Layout(), ours=True, **FUSED)
    offload = {"fine_grained_activation_offloading": True, "offload_modules": ["expert_fc1"]}
    for fields, flag in [
        ({"fp8": "hybrid"}, "--fp8-format"),
        ({"delay_wgrad_compute": True}, "--delay-wgrad-compute"),
        ({"moe_apply_probs_on_input": True}, "--moe-apply-probs-on-input"),
        ({"moe_mlp_glu_interleave_size": 32}, "--moe-mlp-glu-interleave-size"),
        ({"use_te_activation_func": True, "activation_func": F.gelu}, "--use-te-activation-func"),
        (offload, "--offload-modules expert_fc1"),
    ]:
        changed = copy.copy(config)
        vars(changed).update(fields)
        with pytest.raises(ep.InvalidInput, match=f"-fused-experts cannot be used with {flag}:"):
            models.make_layer(env, changed)
    if megatron_version() >= (0, 21):
        defaults = {field.name: field.default for field in dataclasses.fields(config)}
        assert all(defaults[name] == off for name, (off, _) in support._REFUSED_IF_FUSED.items())

    config.fp8 = False
    models.make_layer(env, config)

    config.cuda_graph_impl = "local"
    with pytest.raises(ep.InvalidInput, match=r"whole MoE layers.*--moe-ep-layers-max-recv-rows"):
        support.check_settings(config, {"fused_experts": True})
    support.check_settings(config, {"fused_experts": True, "max_recv_rows": 64})


def test_bad_options_are_refused_by_name(env):
    layer = new_layer(env)
    for options, words in [
        ({"fused_experts": "yes"}, "--moe-ep-layers-fused-experts is 'yes'"),
        ({"redundant_experts": -1}, "--moe-ep-layers-redundant-experts is -1"),
        ({"redundant_experts": 10**6}, "--moe-ep-layers-redundant-experts 1000000: "),
        ({"redundant_experts": 1, "fused_experts": False}, "with fused_experts=False"),
        ({"expert_sms": 8}, "--moe-ep-layers-expert-sms needs --moe-ep-layers-fused-experts"),
        ({"expert_sms": 0, "fused_experts": True}, "--moe-ep-layers-expert-sms 0: "),
    ]:
        with pytest.raises(ep.InvalidInput, match=words):
            enable(layer, **options)


def test_experts_that_do_more_than_two_projections_are_refused(env):
    layer = new_layer(env, moe_grouped_gemm=False)
    expert = layer.experts.local_experts[0]
    stock = type(layer.experts)
    layer.experts.__class__ = type("Own", (stock,), {"forward": lambda *args: None})
    with pytest.raises(ep.InvalidInput, match="experts of type Own"):
        enable(layer, fused_experts=True)
    layer.experts.__class__ = stock

    enable(layer, fused_experts=True, **models.our_options(env))
    expert.linear_fc2.adapter = torch.nn.Linear(2, 2)
    with pytest.raises(ep.InvalidInput, match=r"parameter local_experts\.0\.linear_fc2\.adapter"):
        swap.verify(layer)
    expert.linear_fc2 = torch.nn.Sequential(expert.linear_fc2)
    with pytest.raises(ep.InvalidInput, match="Sequential: its weight is not a plain parameter"):
        forward_backward(env, layer)


def test_an_activation_without_a_kernel_gets_a_warning(env):
    with pytest.warns(UserWarning, match="no fused kernel for this model's activation"):
        new_layer(env, ours=True, **FUSED, activation_func=F.gelu)
