"""What results are, who owns them, and the ways in which backward may be run."""

import dataclasses

import pytest
import torch

import ep_layers as ep
from tests.backends import on_ranks
from tests.dispatcher.judging import judge, judge_results
from tests.reference import NAN
from tests.trip import (
    EVERY_MODE,
    START_MODES,
    Trip,
    differing,
    make_dispatcher,
    modes,
)


@on_ranks(4)
@modes(EVERY_MODE)
def test_the_plan_does_not_depend_on_the_callers_tensors(env, case):
    trip = Trip(env, case).dispatch()
    got = trip.got
    seen = {name: getattr(got, name).clone() for name in ("tokens", "tokens_per_expert", "offsets")}
    got.tokens.add_(1)  # recorded by autograd, and leaves the gradient as it is
    for tensor in (got.tokens_per_expert, got.offsets, *trip.dispatch_args()):
        tensor.detach().zero_()
    trip.combine().y.add_(0)
    result = trip.backward().result() | {name: tensor.detach() for name, tensor in seen.items()}
    judge_results(env, [case], [result])


def test_a_plan_is_immutable():
    got = ep.Dispatcher(2).dispatch(torch.ones(1, 4), torch.tensor([[1]]), torch.ones(1, 1))
    with pytest.raises(dataclasses.FrozenInstanceError):
        got.plan.num_rows = 2


@on_ranks(4)
@modes(EVERY_MODE)
def test_a_plan_serves_several_combines_and_backward_passes(env, case):
    trip = Trip(env, case).forward()
    (trip.y.float().sum() + trip.got.tokens.float().sum()).backward(retain_graph=True)
    judge(env, trip.combine().backward())


@on_ranks(4)
@modes("dynamic low_latency")
@pytest.mark.parametrize("leaf", ["x", "topk_weights", "rows"])
def test_one_input_alone_needs_a_gradient(env, case, leaf):
    case = case.but(routing="holes")
    whole = Trip(env, case).run().result()
    trip = Trip(env, case, backward=False)
    trip.inputs[leaf].requires_grad_()
    trip.forward()
    output, grad = (trip.got.tokens, "grad_tokens") if leaf == "x" else (trip.y, "grad_y")
    output.backward(trip.inputs[grad])
    trip.dispatcher.check()
    assert torch.equal(trip.inputs[leaf].grad.cpu(), whole[f"{leaf}.grad"])


@on_ranks(4)
@modes("dynamic low_latency")
def test_ranks_may_use_different_outputs_of_a_dispatch(env, case):
    trip = Trip(env, case).dispatch()
    (trip.got.weights if env.rank % 2 else trip.got.tokens).sum().backward()
    trip.dispatcher.check()
    on_odd_rank = trip.inputs["ids"] // case.local_experts % 2
    assert torch.equal(trip.inputs["topk_weights"].grad, on_odd_rank.float())
    assert (trip.inputs["x"].grad == (1 - on_odd_rank).sum(dim=1, keepdim=True)).all()


@on_ranks(4)
@modes(START_MODES)
def test_inference_mode_and_autocast_change_nothing(env, case):
    group = env.group if env.backend == "nccl" else env.fresh_group()
    dispatcher = make_dispatcher(env, case, ep_group=group)
    with torch.inference_mode():  # the first call, so the transport is made in this mode
        inference = Trip(env, case, dispatcher, backward=False).run().result()
    with torch.autocast(env.device.type, torch.float16):
        autocast = Trip(env, case, dispatcher).run().result()
    plain = Trip(env, case, dispatcher).run()
    judge_results(env, [case], [inference], backward=False)
    judge(env, plain)
    assert not differing(autocast, plain.result())


@on_ranks(4)
@modes(START_MODES)
def test_transfers_nest_in_both_passes(env, case):
    first, second = Trip(env, case), Trip(env, case.but(seed=1, hidden=72))
    hook = first.dispatcher.start_dispatch(*first.dispatch_args())
    second.dispatch()
    first.got = hook()
    hook = first.dispatcher.start_combine(*first.combine_args())
    second.combine()
    first.y = hook()

    # One backward pass for both, so that the reverse transfers nest as the forward ones did.
    trips = (first, second)
    for trip in trips:
        trip.got.weights.retain_grad()
    torch.autograd.backward(
        [output for trip in trips for output in (trip.y, trip.got.tokens)],
        [trip.inputs[name] for trip in trips for name in ("grad_y", "grad_tokens")],
    )
    for trip in trips:
        leaves = {name: trip.inputs[name] for name in trip.leaves} | {"weights": trip.got.weights}
        trip.grads = {f"{name}.grad": leaf.grad for name, leaf in leaves.items()}
    judge(env, *trips)


@on_ranks(4)
@modes("dynamic low_latency")
def test_a_nan_stays_in_its_token(env, case):
    clean, trip = Trip(env, case, backward=False), Trip(env, case, backward=False)
    if env.rank == 1:
        trip.inputs["x"][3] = NAN
    expected, y = (
        each.dispatcher.combine(each.dispatch().got.tokens, each.got.plan, each.got.weights)
        for each in (clean, trip)
    )
    if env.rank == 1:
        expected[3] = NAN
    torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)
