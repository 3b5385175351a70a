"""num_chunks and layer.start give what the plain call gives."""

import copy

import pytest
import torch

import ep_layers as ep
from tests.backends import NO_GROUP, on_ranks
from tests.modules.cases import Case, Trial, with_many_options

UNEVEN = (16, 0, 2)  # fewer tokens than chunks, too
CASES = [
    (Case(tokens=UNEVEN), {}),
    (Case(tokens=UNEVEN, static=True, alignment=4, padding=True), {}),
    (Case(routing="given", dtype=torch.float32), {"recompute_dispatch": True}),
    (Case(routing="replayed", autocast=True, reentrant=False), {}),
    (Case(tokens=UNEVEN, reentrant=True), {"mode": "low_latency", "max_tokens_per_rank": 6}),
]


@on_ranks([3, NO_GROUP])
def test_chunks_match_the_dense_layer_with_the_whole_batchs_losses(env):
    for case, options in CASES:
        print(case, options)
        Trial(env, case, num_chunks=3, **options).run()


@on_ranks(3)
@pytest.mark.parametrize(("static", "num_chunks"), [(False, 1), (True, 2)])
def test_two_started_calls_match_the_dense_layer(env, static, num_chunks):
    trial = Trial(env, Case(tokens=UNEVEN, static=static, padding=True), num_chunks=num_chunks)
    inputs = [trial.device_inputs(step) for step in range(2)]
    started = [trial.layer.start(each["x"], padding_mask=each["padding"]) for each in inputs]
    with torch.no_grad():  # the start decides
        finishes = [run_experts() for run_experts in started]
        outputs = [finish() for finish in reversed(finishes)][::-1]
    assert started[0]()() is outputs[0]
    torch.autograd.backward(outputs, [each["grad"] for each in inputs])
    trial.compare(dict(enumerate(zip(inputs, outputs, strict=True))))

    trial.layer.start(inputs[0]["x"])  # hooks may be dropped
    trial.layer.start(inputs[0]["x"])()
    ep.router_stats(trial.layer)
    trial.run()


@on_ranks(2)
@pytest.mark.parametrize("custom", [False, True])
def test_capacity_and_sequence_losses_are_the_whole_batchs(env, custom):
    plain = with_many_options(env, custom, capacity_factor=0.8, seq_aux_loss_coeff=0.5)
    chunked = copy.deepcopy(plain)
    chunked.num_chunks = 4  # which cuts through sequences
    torch.manual_seed(1 + env.rank)
    x = torch.randn(3, 7, 32, device=env.device, requires_grad=True)
    results = []
    for layer in plain, chunked:
        y = layer(x, on_dispatch=torch.sin, on_combine=torch.cos)
        gradients = torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])
        results.append((y, gradients, ep.router_stats(layer)[""]))
        ep.check(layer)
    assert results[0][2]["dropped_routes"] > 0
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_a_failed_stage_is_not_run_again():
    layer = ep.EPMoELayer(8, 8, 2, 1, renormalize=True)
    layer.experts.register_forward_hook(lambda *_: 1 / 0)
    run_experts = layer.start(torch.randn(4, 8))
    with pytest.raises(ZeroDivisionError):
        run_experts()
    with pytest.raises(ep.EPError, match="start a new call"):
        run_experts()
