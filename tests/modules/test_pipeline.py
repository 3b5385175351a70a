"""num_chunks and layer.start give what the plain call gives."""

import copy

import pytest
import torch

import ep_layers as ep
from tests.backends import NO_GROUP, on_ranks
from tests.modules.cases import MISTAKES, Case, Scaling, Trial, spoil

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
    torch.manual_seed(0)
    plain = ep.EPMoELayer(
        *(32, 16, 2 * env.num_ranks, 2),
        ep_group=env.group,
        transport=env.transport,
        capacity_factor=0.8,
        seq_aux_loss_coeff=0.5,
        shared_ffn_hidden_size=8,
        experts=Scaling() if custom else None,
    ).to(env.device)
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


@on_ranks(2)
@pytest.mark.parametrize("static", [False, True])
def test_one_ranks_mistake_is_every_ranks_error(env, static):
    trial = Trial(env, Case(static=static), num_chunks=3)
    for how in "width", "no tensor", "weights' shape", "callback", "id too high":
        x = trial.device_inputs()["x"]
        ids, weights, _ = trial.layer.router(x.detach())
        arguments = {"x": x} | (spoil(how, x, ids, weights) if env.rank == 1 else {})
        if how == "id too high" and env.rank == 1:  # only once other chunks are under way
            arguments["topk_idx"][:-1] = 0
        if static:
            y = trial.layer(**arguments)
            y.sum().backward()
            assert y.isnan().any(), how
        with pytest.raises(ep.InvalidInput) as caught:
            ep.check(trial.layer) if static else trial.layer(**arguments)
        assert MISTAKES[how] in str(caught.value)
    ep.router_stats(trial.layer)
    trial.run()


@pytest.mark.parametrize("count", [0, 1.5, True, None])
def test_a_bad_number_of_chunks_is_refused(count):
    with pytest.raises(ep.InvalidInput, match="num_chunks"):
        ep.EPMoELayer(8, 8, 2, 1, renormalize=True, num_chunks=count)


def test_a_failed_stage_is_not_run_again():
    layer = ep.EPMoELayer(8, 8, 2, 1, renormalize=True)
    layer.experts.register_forward_hook(lambda *_: 1 / 0)
    run_experts = layer.start(torch.randn(4, 8))
    with pytest.raises(ZeroDivisionError):
        run_experts()
    with pytest.raises(ep.EPError, match="start a new call"):
        run_experts()
