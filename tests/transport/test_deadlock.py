"""Ranks that wait for each other in different modes or transports, or in a first call."""

import time

import torch

import ep_layers as ep
from ep_layers import kernels
from ep_layers.transport.group.deadlock import Stall
from tests.backends import on_ranks, on_rows, row
from tests.dispatcher.judging import judge, judge_error
from tests.reference import Case
from tests.trip import HOOKED, LOW_LATENCY, STATIC, Captured, Trip, caught, make_dispatcher

ODD = 1

# A Case, the Dispatcher's options, and the words by which the error knows its calls.
_KERNELS = "the kernels in {} mode".format
CALLS = {
    "dynamic": (Case(), {}, _KERNELS("normal")),
    "static": (STATIC, {}, _KERNELS("normal")),
    "low_latency": (LOW_LATENCY, {}, _KERNELS("low-latency")),
    "hooks": (HOOKED, {}, _KERNELS("low-latency")),
    "collective": (Case(), {"transport": "collective"}, "the collective transport"),
    "static_collective": (STATIC, {"transport": "collective"}, "the collective transport"),
    "forwarding": (Case(), {"transport": "forwarding", "ranks_per_node": 3}, "the forwarding"),
    "first": (Case(), {}, "first call"),
}


def _trips(env, names):
    """On a group of their own. All but a "first" one have run."""
    group, trips = env.fresh_group(), []
    for name in names:
        case, options, _ = CALLS[name]
        dispatcher = make_dispatcher(env, case, ep_group=group, timeout=20, **options)
        trips.append(Trip(env, case, dispatcher))
        if name != "first":
            trips[-1].run().result()
    return trips


@on_ranks(3)
@on_rows(
    "usual odd late",
    row("cpu", "collective", "forwarding", False),
    row("cpu", "static_collective", "first", False),
    row("cpu", "collective", "first", True),
    row("cpu", "forwarding", "static_collective", True),
    row("peer", "dynamic", "low_latency", False),
    row("peer", "hooks", "static", True),
    row("peer", "low_latency", "first", False),
    row("peer", "static", "collective", False),
)
def test_each_rank_gets_one_mismatch_and_the_dispatchers_go_on(env, usual, odd, late):
    trips = _trips(env, (usual, odd))
    own, launches = trips[env.rank == ODD], kernels.launch_count()
    if late and env.rank == 2:
        env.barrier()  # until the others have raised
    # A host that waits for its GPU cannot look for the others itself.
    error = caught(own.run, env.synchronize, own.dispatcher.check)
    if late and env.rank != 2:
        env.barrier()
    later = [caught(trip.dispatcher.check) for trip in trips]
    judge(env, *[trip.run() for trip in trips])
    assert not env.uses_kernels or kernels.launch_count() > launches
    words = f"rank {ODD} is in", CALLS[usual][2], CALLS[odd][2]
    judge_error(env, error, ep.RankMismatch, *words)
    assert later == [None, None]


@on_ranks(3)
@on_rows(
    "names",
    row("cpu", ("static_collective", "forwarding"), id="static_collective-forwarding"),
    row("cpu", ("static_collective", "first"), id="static_collective-first"),
    row("peer", ("static", "hooks"), id="static-hooks"),
    row("peer", ("hooks", "static"), id="hooks-static"),
)
def test_ranks_that_wait_for_a_late_one_in_different_calls_have_not_crossed(env, names):
    trips = _trips(env, names)
    time.sleep(1.5 * (env.rank == 2))
    hooks = []
    for trip in trips:
        hooks.append(trip.dispatcher.start_dispatch(*trip.dispatch_args()))
        if env.rank == ODD:  # so it waits for the first call, and rank 0 for both
            trip.dispatcher.check()
    for trip, hook in reversed(list(zip(trips, hooks, strict=True))):
        trip.got = hook()
    judge(env, *[trip.combine().backward() for trip in trips])


@on_ranks(2, "peer")
def test_a_replay_that_crosses_a_call_ends_the_dispatchers_that_the_graph_needs(env):
    group = env.fresh_group()
    prefill, decode = (
        make_dispatcher(env, case, ep_group=group, timeout=8) for case in (Case(), LOW_LATENCY)
    )
    eager, captured = Trip(env, Case(), prefill).run(), Captured(env, LOW_LATENCY, decode)
    step = captured.graph.replay if env.rank == ODD else eager.run
    env.barrier()
    errors = [caught(step, torch.cuda.synchronize, decode.check), caught(decode.check)]
    for error in errors:
        judge_error(env, error, ep.RankMismatch, "CUDA graphs")
    assert errors[0] == errors[1]
    judge(env, Trip(env, Case(), make_dispatcher(env, Case(), ep_group=group)).run())


def test_where_graphs_hide_the_count_only_a_long_and_live_stall_of_both_is_a_crossing():
    own = Stall(0, "a", "", 7, [1], 6.0, {"b": None}, 5.0)
    other = Stall(1, "b", "", 3, [0], 6.0, {"a": None}, 5.0)
    assert own.lacks(other, both_go_on=True)
    assert not own.lacks(other, both_go_on=False)
    assert not own.lacks(other._replace(seconds=4.0), both_go_on=True)
    assert not own.lacks(other._replace(before={}), both_go_on=True)  # it waits there too
    assert not own._replace(missing=[2]).lacks(other, both_go_on=True)
