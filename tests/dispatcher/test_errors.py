"""Bad calls give the same error on every rank, and leave the Dispatcher usable."""

import pytest
import torch

import ep_layers as ep
from tests.backends import EVERYWHERE, MOST, NO_GROUP, TWO_NODES, on, on_ranks
from tests.dispatcher.judging import judge, judge_error
from tests.dispatcher.mistakes import (
    BAD_COMBINES,
    BAD_DISPATCHES,
    CULPRIT,
    another_operation,
    arguments,
    bad_combine,
    bad_static_dispatch,
    fail_quietly,
    not_a_plan,
    run_and_judge,
    trips_that_may_reset,
)
from tests.reference import Case
from tests.trip import EVERY_MODE, STATIC_MODES, Trip, caught, make_dispatcher, modes

POW2 = "fp8_block128_pow2"


def _nested(x):
    return torch.nested.nested_tensor(list(x.detach()))


NO_ROWS = {
    "x_3d": (lambda x, i, w: (x[None], i, w), ep.InvalidInput, ["x", "256"]),
    "x_integer": (lambda x, i, w: (x.int(), i, w), ep.InvalidInput, ["x", "int32"]),
    "x_list": (lambda x, i, w: ([1.0], i, w), ep.InvalidInput, ["x", "list"]),
    "x_nested": (lambda x, i, w: (_nested(x), i, w), ep.InvalidInput, ["x", "nested"]),
    "x_meta": (lambda x, i, w: (x.to("meta"), i, w), ep.InvalidInput, ["x", "meta"]),
}


def _bad_dispatch(env, case, name):
    trip = Trip(env, case, make_dispatcher(env, case, max_tokens_per_rank=16))
    args = arguments(env, (BAD_DISPATCHES | NO_ROWS)[name][0], trip.dispatch_args())
    return caught(lambda: trip.dispatcher.dispatch(*args)), trip.run().result()


@on(TWO_NODES)
@pytest.mark.parametrize("name", BAD_DISPATCHES | NO_ROWS)
def test_a_dispatch_that_waits_raises_on_every_rank(ranks, name):
    _, kind, words = (BAD_DISPATCHES | NO_ROWS)[name]
    run_and_judge(ranks, _bad_dispatch, Case(), name, kind=kind, words=["rank 2", *words])


@modes(STATIC_MODES, on=TWO_NODES)
@pytest.mark.parametrize("name", BAD_DISPATCHES)
def test_a_dispatch_that_does_not_wait_gives_nan_and_check_raises(ranks, case, name):
    _, kind, words = BAD_DISPATCHES[name]
    run_and_judge(ranks, bad_static_dispatch, case, name, kind=kind, words=["rank 2", *words])


@on_ranks(4)
@modes(STATIC_MODES, on=TWO_NODES)
@pytest.mark.parametrize("alignment", [1, 8])
def test_max_recv_rows_one_too_small(env, case, alignment):
    case = case.but(alignment=alignment, spare_rows=0, routing="five_and_eleven", local_experts=4)
    tight = Trip(env, case)
    dispatcher = make_dispatcher(env, tight.case, max_recv_rows=tight.dispatcher.max_recv_rows - 1)
    trip = Trip(env, case, dispatcher)
    error, needed = fail_quietly(trip, trip.dispatch_args()), {1: 20 + 44, 8: 24 + 48}[alignment]
    words = "rank 0", str(needed), str(needed - 1), "max_recv_rows"
    judge_error(env, error, ep.CapacityExceeded, *words)
    judge(env, tight.run())


@on_ranks(4)
@pytest.mark.parametrize(
    "names", [("id_minus_2", "hidden"), ("hidden", "id_minus_2")], ids="-".join
)
@modes(STATIC_MODES, on=TWO_NODES)
def test_check_raises_the_first_error_once(env, case, names):
    trip = Trip(env, case)
    for name in names:
        trip.call_dispatch(*arguments(env, BAD_DISPATCHES[name][0], trip.dispatch_args()))
    between = Trip(env, case, trip.dispatcher).run()
    _, kind, words = BAD_DISPATCHES[names[0]]
    judge_error(env, caught(trip.dispatcher.check), kind, *words)
    judge(env, between)


@modes(EVERY_MODE, on=TWO_NODES)
@pytest.mark.parametrize("name", BAD_COMBINES)
def test_a_bad_combine_gives_nan_and_check_raises(ranks, case, name):
    _, kind, words = BAD_COMBINES[name]
    run_and_judge(ranks, bad_combine, case, name, "check", kind=kind, words=["rank 2", *words])


@on(TWO_NODES)
def test_a_dispatch_that_waits_raises_an_earlier_error(ranks):
    _, kind, words = BAD_COMBINES["hidden"]
    run_and_judge(ranks, bad_combine, Case(), "hidden", "dispatch", kind=kind, words=words)


@modes("dynamic low_latency", on=TWO_NODES)
def test_one_rank_passes_something_else_as_the_plan(ranks, case):
    run_and_judge(ranks, not_a_plan, case, kind=ep.InvalidInput, words=["rank 2", "plan"])


def _crossed(env, case, step):
    # Two layers with the same routes and shapes: only the order tells their calls apart.
    trips = [trip.run() for trip in trips_that_may_reset(env, case, 2)]
    if step == "backward":
        for trip in trips:
            trip.forward()
    order = trips[::-1] if env.rank == CULPRIT else trips
    done = []
    steps = (lambda trip=trip: done.append(getattr(trip, step)()) for trip in order)
    error = caught(*steps, trips[0].dispatcher.check)
    caught(trips[0].dispatcher.check)
    # Where the mistake resets the connection, a call may raise the error by itself.
    assert len(done) == 2 or step == "dispatch" or trips[0].dispatcher.group is not env.group
    for trip in done if step != "dispatch" else []:
        assert (trip.y if step == "combine" else trip.grads["x.grad"]).isnan().all()
    return error, trips[0].run().result()


@modes(EVERY_MODE, on=f"{MOST} cpu-3x2")
@pytest.mark.parametrize("step", ["dispatch", "combine", "backward"])
def test_one_rank_runs_two_layers_in_the_other_order(ranks, case, step):
    run_and_judge(ranks, _crossed, case, step, kind=ep.RankMismatch, words=["rank 2", "order"])


@modes(EVERY_MODE, on=EVERYWHERE)
def test_one_rank_combines_while_the_others_dispatch(ranks, case):
    words = ["rank 2", "combine", "dispatch"]
    run_and_judge(ranks, another_operation, case, kind=ep.RankMismatch, words=words)


@on_ranks(4, TWO_NODES)
@pytest.mark.parametrize(
    ("case", "changes", "words"),
    [
        (Case(), {"local_experts": 3}, ["num_experts", "12", "8"]),
        (Case(), {"alignment": 4}, ["expert_alignment"]),
        (Case(), {"mode": "low_latency"}, ["mode", "low_latency"]),
        (Case(), {"quantization": "fp8_block128"}, ["quantization", "fp8_block128"]),
        (Case(quantization="fp8_block128"), {"quantization": POW2}, [POW2]),
    ],
    ids=["num_experts", "expert_alignment", "low_latency", "fp8", "scales"],
)
def test_one_rank_builds_another_dispatcher(env, case, changes, words):
    own = case.but(**changes) if env.rank == CULPRIT else case
    odd = Trip(env, case, make_dispatcher(env, own))
    judge_error(env, caught(odd.dispatch), ep.RankMismatch, "rank 2", *words)
    judge(env, Trip(env, case).run())


@on_ranks(NO_GROUP)
@pytest.mark.parametrize("name", ["float_ids", "short_ids", "no_weights", *NO_ROWS])
def test_with_one_rank_malformed_arguments_raise_at_once(env, name):
    trip = Trip(env, Case(local_experts=8, spare_rows=0))
    spoil, kind, words = (BAD_DISPATCHES | NO_ROWS)[name]
    args = spoil(*trip.dispatch_args())
    judge_error(env, caught(lambda: trip.dispatcher.dispatch(*args)), kind, *words)
    judge(env, trip.run())


@pytest.mark.parametrize(
    "options",
    [
        {"num_experts": 0},
        {"num_experts": 2.0},
        {"ep_group": "world"},
        {"mode": "fast"},
        {"mode": "low_latency"},
        {"dequantize": False},
        {"transport": "pigeon"},
        {"quantization": "fp3"},
        {"max_tokens_per_rank": -1},
        {"max_recv_rows": 8},
        {"expert_alignment": 0},
        {"num_sms": 0},
        {"ranks_per_node": 0},
        {"timeout": 0},
        {"timeout": True},
        {"num_sms": True},
        {"dequantize": 1},
        {"timeout": float("nan")},
    ],
    ids=str,
)
def test_the_constructor_refuses(options):
    with pytest.raises(ep.InvalidInput, match=next(iter(options))):
        ep.Dispatcher(**{"num_experts": 4} | options)


@on_ranks(4, "cpu cpu-2x2")
def test_the_ranks_must_divide_the_experts(env):
    judge_error(env, caught(lambda: ep.Dispatcher(10, env.group)), ep.InvalidInput, "10", "4")


def test_errors_share_a_base():
    for kind in (ep.InvalidInput, ep.CapacityExceeded, ep.RankMismatch, ep.PeerTimeout):
        assert issubclass(kind, ep.EPError)
    assert issubclass(ep.InvalidInput, ValueError)
