"""What low-latency mode adds to the contract, and what its slots and deferred receives could break.

The other files put this mode through the shared tests too: select them with `-k low_latency`.
"""

import pytest
import torch

import ep_layers as ep
from ep_layers import kernels
from tests.backends import ONE_NODE, on, on_ranks, on_rows, row
from tests.dispatcher.judging import judge, judge_error, judge_results
from tests.dispatcher.mistakes import CULPRIT, run_and_judge
from tests.reference import NAN, Case, World
from tests.transport.scenarios import (
    held_while_others_pass,
    interleaved,
    many_in_flight,
    one_rank_needs_more,
    replay_past_a_hook,
    seeds,
    start,
    warm_trips,
)
from tests.trip import (
    HOOKED,
    LOW_LATENCY,
    STATIC,
    Captured,
    Trip,
    caught,
    compare_each,
    delay,
    make_dispatcher,
    modes,
    own_windows,
    poison,
    round_trip,
    stall,
)


@pytest.mark.parametrize(
    "case",
    [
        LOW_LATENCY.but(routing="first_two", top_k=3, alignment=5),
        LOW_LATENCY.but(routing="first_two", top_k=8, local_experts=2),
        HOOKED.but(tokens=(3, 0, 1), max_tokens=37, alignment=4),
    ],
    ids=["worst_case_padded", "worst_case", "mostly_empty"],
)
def test_the_default_rows_hold_any_routing(ranks, case):
    World(case, 4).compare(ranks.run(round_trip, 4, case))


# Ranks 0 and 3 have rows enough to be pulled, and rank 1 pushes. A warp has several visits at once.
PULLED = LOW_LATENCY.but(
    tokens=(18, 3, 0, 16), max_tokens=19, hidden=4096, top_k=3, routing="holes", num_sms=3
)


@on_ranks(4, "peer")
def test_ranks_with_many_tokens_have_them_pulled_while_the_others_push(env):
    for case in (
        PULLED,
        PULLED.but(hooks=True, alignment=4, quantization="fp8_block128"),
        PULLED.but(quantization="fp8_block128_pow2", dequantize=False, hidden=4112),
        PULLED.but(top_k=5, hidden=2051, num_sms=1, routing="repeats"),
    ):
        judge(env, Trip(env, case).run())

    trip = Trip(env, PULLED, make_dispatcher(env, PULLED, ep_group=env.fresh_group())).run()
    with poison(env, trip.dispatcher):
        trip = Trip(env, PULLED, trip.dispatcher).dispatch()
    trip.dispatcher.check()
    row_bytes, num_rows = 2 * PULLED.hidden, 4 * PULLED.max_tokens
    slots = next(own_windows(trip.dispatcher)).view(kernels.extension().NUM_SLOTS, -1)
    by_sender = slots[:, : num_rows * row_bytes].unflatten(1, (4, -1))
    writers = (by_sender != 255).any(2).any(0).nonzero().flatten().tolist()
    env.barrier()
    judge(env, trip.combine().backward())
    assert set(writers) - {1} == {env.rank} & {0, 3}
    assert any(env.gather(1 in writers and env.rank != 1))
    trip.dispatcher.close()


@on_ranks(4, "peer")
def test_no_kernel_runs_between_a_start_and_its_hook(env):
    (trip,) = warm_trips(env, [LOW_LATENCY])
    launches = []
    for step in "dispatch", "combine":
        env.synchronize()
        if env.rank == CULPRIT:
            env.barrier()
        counts = [kernels.launch_count()]
        hook = start(trip, step)
        env.synchronize()  # a kernel that waited for the last rank would time out here
        counts.append(kernels.launch_count())
        if env.rank != CULPRIT:
            env.barrier()
        hook()
        launches.append((counts[1] - counts[0], kernels.launch_count() - counts[1]))
    judge(env, trip.backward())
    assert launches == [(1, 1), (1, 1)]


@on_rows("slow_rank", row(ONE_NODE, None, id="even"), row("peer", 1, id="lapped"))
def test_more_calls_in_flight_than_slots_with_hooks_in_each_ranks_own_order(ranks, slow_rank):
    sizes = [(256, 16), (64, 3), (100, 16), (256, 0), (8, 9), (256, 16), (136, 1)]
    cases = [
        LOW_LATENCY.but(hidden=hidden, tokens=(tokens, 7), seed=seed)
        for seed, (hidden, tokens) in enumerate(sizes)
    ]
    compare_each(cases, ranks.run(many_in_flight, 4, cases, slow_rank))


@on("peer")
@pytest.mark.parametrize("step", ["dispatch", "combine"])
def test_a_hook_may_wait_while_blocking_calls_pass(ranks, step):
    cases = seeds(LOW_LATENCY, 3)
    compare_each(cases, ranks.run(held_while_others_pass, 4, cases, step))


@on_ranks(4, "peer")
def test_ranks_that_drop_every_hook_do_not_lap_one_that_reads(env):
    trips = warm_trips(env, seeds(LOW_LATENCY, 5))
    for _ in range(4):
        for trip in trips:
            if env.rank == 1:
                delay(env, 2)
            hook = start(trip, "dispatch")
            if env.rank == 1:  # the slow rank alone reads, and nothing holds the others back
                delay(env, 2)
                hook()
    seen = [trip.got.tokens for trip in trips] if env.rank == 1 else None
    judge(env, *[trip.run() for trip in trips])
    if env.rank == 1:
        assert all(map(torch.equal, seen, [trip.got.tokens for trip in trips]))


@on_ranks(4)
def test_check_reports_a_call_whose_hook_was_dropped(env):
    (trip,) = warm_trips(env, [LOW_LATENCY])
    x, ids, weights = trip.dispatch_args()
    trip.dispatcher.start_dispatch(x, ids + 99 * (env.rank == CULPRIT), weights)
    judge_error(env, caught(trip.dispatcher.check), ep.InvalidInput, "rank 2")
    judge(env, trip.run())


@on_ranks(4, "peer")
@pytest.mark.parametrize("in_flight", [1, 5])
def test_starts_and_hooks_on_streams_of_their_own(env, in_flight):
    """Each start has a stream, and each hook another. Nothing else orders them."""
    cases = seeds(LOW_LATENCY, in_flight)
    trips = warm_trips(env, cases, backward=False)
    streams = [torch.cuda.Stream() for _ in range(2 * len(trips))]
    copies = [{} for _ in trips]
    for step, name in ("dispatch", "x"), ("combine", "rows"):
        values = [trip.inputs[name].clone() for trip in trips]
        for trip in trips:
            trip.inputs[name].fill_(NAN)
        torch.cuda.synchronize()
        hooks = []
        for i, trip in enumerate(trips):
            with torch.cuda.stream(streams[i]):
                stall(3 * ((i + env.rank) % 3))
                trip.inputs[name].copy_(values[i])
                hooks.append(start(trip, step))
        for i, trip in enumerate(trips):
            with torch.cuda.stream(streams[-1 - i]):
                stall(3 * ((i + env.rank) % 2))
                hooks[i]()
                key, result = ("y", trip.y) if step == "combine" else ("tokens", trip.got.tokens)
                copies[i][key] = result.clone()
        torch.cuda.synchronize()
    results = [trip.result() | copy for trip, copy in zip(trips, copies, strict=True)]
    judge_results(env, cases, results, backward=False)


@on_ranks(4, "peer")
def test_blocking_calls_on_two_streams_keep_their_order(env):
    cases = seeds(LOW_LATENCY, 4)
    trips, streams = warm_trips(env, cases, backward=False), [torch.cuda.Stream() for _ in "ab"]
    torch.cuda.synchronize()
    for i, trip in enumerate(trips):
        with torch.cuda.stream(streams[i % 2]):
            stall(5 * ((i + env.rank) % 2))
            trip.forward()
    torch.cuda.synchronize()
    judge(env, *trips)


def test_normal_and_low_latency_dispatchers_interleave_on_one_group(ranks):
    cases = [LOW_LATENCY, Case(), LOW_LATENCY.but(quantization="fp8_block128"), STATIC, HOOKED]
    # Both modes' kernels may wait at once, and those of all four ranks must fit on one GPU.
    cases = [case.but(seed=seed, num_sms=12) for seed, case in enumerate(cases)]
    compare_each(cases, [results for results, _ in ranks.run(interleaved, 4, cases, False)])


@on("peer")
@pytest.mark.parametrize(
    "changes",
    [{"max_tokens": 2048}, {"hidden": 32768, "tokens": 2}, {"combine_hidden": 32768, "tokens": 2}],
    ids=["tokens", "hidden", "in_combine"],
)
def test_the_window_grows_while_another_dispatchers_calls_are_in_flight(ranks, changes):
    cases = [LOW_LATENCY, LOW_LATENCY.but(spare_rows=0, **changes), LOW_LATENCY.but(seed=1)]
    results, sizes = zip(*ranks.run(interleaved, 4, cases, True), strict=True)
    compare_each(cases, results)
    assert min(sizes) > 4 << 20


@modes("low_latency low_latency_hooks", on="peer")
@pytest.mark.parametrize("step", ["dispatch", "combine"])
def test_one_rank_alone_has_rows_that_would_grow_the_window(ranks, case, step):
    words = ["rank 2", "65536", "256"]
    run_and_judge(ranks, one_rank_needs_more, case, step, kind=ep.RankMismatch, words=words)


@on_ranks(4)
def test_ranks_must_agree_on_top_k(env):
    (trip,) = warm_trips(env, [LOW_LATENCY])
    x, *routes = trip.dispatch_args()
    routes = [each[:, :1] if env.rank == CULPRIT else each for each in routes]
    error = caught(lambda: trip.call_dispatch(x, *routes), trip.dispatcher.check)
    judge_error(env, error, ep.RankMismatch, "rank 2")
    judge(env, trip.run())


@on_ranks(4)
def test_ranks_may_state_different_token_limits(env):
    case = LOW_LATENCY.but(tokens=(2, 16, 0, 5))
    limit = max(1, case.shape(env.rank)[0])
    judge(env, Trip(env, case, make_dispatcher(env, case, max_tokens_per_rank=limit)).run())


@on("peer")
@pytest.mark.parametrize("step", ["dispatch", "combine"])
def test_a_graph_replays_while_an_eager_hook_is_dropped(ranks, step):
    cases = seeds(LOW_LATENCY, 5)
    compare_each(cases, ranks.run(replay_past_a_hook, 4, cases, step))


@on_ranks(4, "peer")
def test_a_replay_that_overwrites_a_call_before_its_hook_is_reported(env):
    case = LOW_LATENCY
    captured = Captured(env, case, make_dispatcher(env, case))
    eager = Trip(env, case, captured.trip.dispatcher)
    hook = start(eager, "dispatch")
    replayed = captured.replay(case.but(seed=1))
    hook()
    y = eager.dispatcher.combine(eager.got.tokens, eager.got.plan).detach().cpu()
    judge_error(env, caught(eager.dispatcher.check), ep.EPError, "graph", "hook")
    judge_results(env, [case.but(seed=1), case], [replayed, eager.run().result()])
    assert y.isnan().all()


@on_ranks(4, "peer")
def test_hooks_dropped_around_a_capture(env):
    """A hook is dropped just before the capture, and another inside it."""
    dropped, trip = warm_trips(env, seeds(LOW_LATENCY, 2), backward=False)
    graph = torch.cuda.CUDAGraph()
    start(dropped, "dispatch")
    with torch.cuda.graph(graph):
        start(dropped, "dispatch")
        trip.forward()
    for _ in range(5):
        delay(env, 2 * (env.rank == 1))
        graph.replay()
    judge(env, dropped.forward(), trip)
