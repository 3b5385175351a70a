"""Calls that overlap, ranks that drift apart, and memory that is reused or never written."""

import contextlib
import gc
import random

import pytest
import torch
import torch.distributed as dist

from tests.backends import MOST, ON_GPU, TWO_NODES, on, on_ranks, on_rows, row
from tests.reference import NAN, Case, World
from tests.transport.scenarios import poisoned_steps
from tests.trip import (
    EVERY_MODE,
    HOOKED,
    LOW_LATENCY,
    START_MODES,
    STATIC,
    Trip,
    compare_each,
    delay,
    deterministic_mode,
    differing,
    make_dispatcher,
    modes,
    stall,
)


def _micro_batches(env, cases):
    layers = [make_dispatcher(env, cases[0]), make_dispatcher(env, cases[0])]
    trips = [Trip(env, case, layers[i % 2]).forward() for i, case in enumerate(cases)]
    for trip in trips:
        trip.backward()
    return [trip.result() for trip in trips]


@modes(EVERY_MODE, on=f"{MOST} cpu-2x4 cpu-4x1")
def test_all_forward_passes_before_any_backward(ranks, case):
    cases = [case.but(seed=seed) for seed in range(6)]
    compare_each(cases, ranks.run(_micro_batches, ranks.size, cases))


def _two_groups(env, cases):
    groups = [env.group, env.subgroups([[0, 2], [1, 3]])]
    trips = []
    for i, case in enumerate(cases):
        nodes = {"ranks_per_node": 1} if env.ranks_per_node and i % 2 else {}
        dispatcher = make_dispatcher(env, case, ep_group=groups[i % 2], **nodes)
        trips.append(Trip(env, case, dispatcher).dispatch())
    for step in (Trip.combine, Trip.backward):
        for trip in trips:
            step(trip)
    return [trip.result() for trip in trips]


@modes("dynamic low_latency", on=TWO_NODES)
def test_two_groups_in_turn(ranks, case):
    # A pair does not know that the other pair shares its GPU, and would take half of the SMs each.
    cases = [case.but(seed=seed, num_sms=16) for seed in range(4)]
    results = ranks.run(_two_groups, 4, cases)
    compare_each(cases[::2], [each[::2] for each in results])
    for pair in (results[::2], results[1::2]):
        compare_each(cases[1::2], [each[1::2] for each in pair])


def _grow(env, small, large):
    group = env.fresh_group() if env.uses_kernels else env.group
    dispatcher = make_dispatcher(env, small, ep_group=group)
    first = Trip(env, small, dispatcher).forward()
    before = dispatcher.window_bytes
    second = Trip(env, large, dispatcher).forward()
    results = [trip.backward().result() for trip in (first, second)]
    return results, dispatcher.window_bytes - before


@on(MOST)  # only the kernels have windows that grow
@pytest.mark.parametrize(
    "large",
    [Case(tokens=(16, 16, 4096, 1)), Case(tokens=(1, 1, 64, 1), combine_hidden=16384)],
    ids=["in_dispatch", "in_combine"],
)
def test_growth_on_one_rank_between_a_forward_and_its_backward(ranks, large):
    results, growth = zip(*ranks.run(_grow, ranks.size, Case(), large), strict=True)
    compare_each([Case(), large], results)
    assert (growth[2] > 0) == (ranks.backend == "peer" or ranks.forwards_on_gpu)


def _two_at_a_time(env, cases, rounds):
    dispatcher = make_dispatcher(env, cases[0])
    trips = [Trip(env, case, dispatcher, backward=False).run() for case in cases]
    alone = [trip.result() for trip in trips]
    expected = [(trip.y, trip.got.tokens[: trip.got.offsets[-1]]) for trip in trips]
    wrong = torch.zeros((), dtype=torch.int64, device=env.device)
    for _ in range(rounds):
        hooks = [dispatcher.start_dispatch(*trip.dispatch_args()) for trip in trips]
        trips[1].got, trips[0].got = hooks[1](), hooks[0]()
        hooks = [dispatcher.start_combine(*trip.combine_args()) for trip in trips]
        trips[1].y, trips[0].y = hooks[1](), hooks[0]()
        for trip, (y, tokens) in zip(trips, expected, strict=True):
            wrong += (trip.y != y).sum() + (trip.got.tokens[: len(tokens)] != tokens).sum()
    dispatcher.check()
    return alone, int(wrong)


@modes(START_MODES, on=f"{MOST} cpu-4x2")
def test_calls_in_flight_give_the_same_bits_as_one_at_a_time(ranks, case):
    cases = [case, case.but(seed=1)]
    # Only the kernels have slots and counters.
    rounds = 1000 if ranks.backend == "peer" else 5 if ranks.ranks_per_node else 50
    alone, wrong = zip(*ranks.run(_two_at_a_time, ranks.size, cases, rounds), strict=True)
    compare_each(cases, alone, backward=False)
    assert wrong == (0,) * ranks.size


def _forget_hooks(env, case):
    trip = Trip(env, case).run()
    dispatcher, canaries = trip.dispatcher, []
    for _ in range(5):
        if env.rank == 3:
            delay(env, 5)
        hooks = [
            dispatcher.start_dispatch(*trip.dispatch_args()),
            dispatcher.start_combine(*trip.combine_args()),
        ]
        if env.rank == 1:  # ranks need not forget alike
            for hook in hooks:
                hook()
        del hooks
        # These may get the memory of the dropped results, which must not be written any more.
        canaries += [torch.full_like(like, 7) for like in (trip.got.tokens, trip.y)]
    hook = dispatcher.start_dispatch(*trip.dispatch_args())
    trip.got, got_again = hook(), hook()
    hook = dispatcher.start_combine(*trip.combine_args())
    trip.y, y_again = hook(), hook()
    result = trip.backward().result()
    assert got_again is trip.got
    assert y_again is trip.y
    assert all((canary == 7).all() for canary in canaries)
    return result


@modes(START_MODES, on=f"{MOST} cpu-3x2")
def test_a_hook_may_be_dropped_or_called_twice(ranks, case):
    World(case, ranks.size).compare(ranks.run(_forget_hooks, ranks.size, case))


def _start_before_a_peer(env, case):
    trip = Trip(env, case).run()
    hooks = []
    for start, args in [
        (trip.dispatcher.start_dispatch, trip.dispatch_args()),
        (trip.dispatcher.start_combine, trip.combine_args()),
    ]:
        env.synchronize()
        if env.rank == 2:
            env.barrier()
        hooks.append(start(*args))
        if env.rank != 2:
            env.barrier()
    trip.y, _ = hooks[1](), hooks[0]()
    return trip.result()


@modes("static low_latency", on=TWO_NODES)
def test_with_static_shapes_a_start_does_not_wait_for_other_ranks(ranks, case):
    if ranks.backend == "nccl" and not ranks.ranks_per_node:
        pytest.xfail("before NCCL moves rows, the hosts compare headers")
    World(case, 4).compare(ranks.run(_start_before_a_peer, 4, case))


def _lap(env, cases):
    dispatcher = make_dispatcher(env, cases[0])
    Trip(env, cases[0], dispatcher).run()
    trips = [Trip(env, case, dispatcher) for case in cases]
    for step in (Trip.dispatch, Trip.combine, Trip.backward):
        for trip in trips:
            if env.rank == 1:
                delay(env, 25)
            step(trip)
    return [trip.result() for trip in trips]


@modes(EVERY_MODE, on=f"{MOST} cpu-4x2")
def test_fast_ranks_do_not_lap_a_slow_one(ranks, case):
    cases = [case.but(seed=seed) for seed in range(3)]
    compare_each(cases, ranks.run(_lap, ranks.size, cases))


def _drift(env, case):
    trip, delays, results = Trip(env, case), random.Random(env.rank), []
    for _ in range(20):
        for step in (trip.dispatch, trip.combine, trip.backward):
            delay(env, delays.uniform(0, 2))
            step()
        results.append(trip.result())
    return results[0], [differing(results[0], result) for result in results[1:]]


@modes("dynamic low_latency low_latency_hooks", on=f"{MOST} cpu-3x2")
def test_twenty_runs_with_random_delays_give_the_same_bits(ranks, case):
    case = case.but(tokens=100, max_tokens=100, top_k=8, local_experts=4, hidden=64)
    case = case.but(dtype=torch.float32)
    results, differences = zip(*ranks.run(_drift, ranks.size, case), strict=True)
    World(case, ranks.size).compare(results)
    assert differences == ([[]] * 19,) * ranks.size


def _free_inputs_early(env, case):
    trip = Trip(env, case, backward=False).run()
    junk = []

    def call(start, args):
        if env.rank == 3:
            delay(env, 20)
        hook = start(*(arg.clone() if torch.is_tensor(arg) else arg for arg in args))
        for arg in filter(torch.is_tensor, args * 3):
            junk.append(torch.full_like(arg, NAN if arg.is_floating_point() else 10**9))
        return hook()

    for _ in range(2):  # the first use of a kernel, here the fill, waits for the transfer
        trip.got = call(trip.dispatcher.start_dispatch, trip.dispatch_args())
        trip.y = call(trip.dispatcher.start_combine, trip.combine_args())
    return trip.result()


@modes(START_MODES, on=f"{MOST} cpu-4x1")
def test_inputs_may_be_freed_right_after_the_start(ranks, case):
    World(case, ranks.size).compare(ranks.run(_free_inputs_early, ranks.size, case), backward=False)


PADDED = {"local_experts": 4, "routing": "five_and_eleven", "alignment": 128}
HOLES = {"routing": "holes", "alignment": 8}
FP8 = {**HOLES, "quantization": "fp8_block128"}


@on_rows(
    "case",
    row(f"{MOST} cpu-2x4", Case(**PADDED, spare_rows=200), id="static"),
    row(f"{MOST} cpu-4x2", Case(**PADDED, hidden=100), id="dynamic_odd_rows"),
    row(f"{MOST} cpu-3x2", Case(**HOLES, weighted=False, max_recv_rows=150), id="holes"),
    row(f"{MOST} cpu-4x1", Case(**FP8, hidden=200), id="fp8"),
    row(MOST, LOW_LATENCY.but(**PADDED), id="low_latency"),
    row(MOST, LOW_LATENCY.but(**FP8, dequantize=False), id="low_latency_fp8"),
    row("peer", HOOKED.but(**HOLES, hidden=100), id="low_latency_hooks"),
)
def test_unwritten_memory_is_never_read(ranks, case):
    cases = [case.but(seed=seed) for seed in range(3)]
    compare_each(cases, ranks.run(poisoned_steps, ranks.size, cases))


def _deterministic(env, case):
    trip = Trip(env, case)
    with deterministic_mode():
        for step in (trip.dispatch, trip.combine, trip.backward) * 2:
            if env.device.type == "cuda":  # so that this mode's NaN fills run late
                stall(10)
            step()
    return trip.result()


@modes(EVERY_MODE, on=f"{MOST} cpu-2x4")
def test_deterministic_mode_with_a_busy_compute_stream(ranks, case):
    World(case, ranks.size).compare(ranks.run(_deterministic, ranks.size, case))


def _live_bytes(env):
    if env.device.type == "cuda":
        torch.cuda.synchronize()
        return torch.cuda.memory_allocated()
    return sum(each.nbytes for each in gc.get_objects() if type(each) is torch.Tensor)


@on_ranks(4)
@modes("dynamic static low_latency_hooks", on=TWO_NODES)
def test_forward_passes_without_a_backward_leak_nothing(env, case):
    rounds = 1000 if env.backend == "peer" else 30 if env.ranks_per_node else 100
    trip, sizes = Trip(env, case), []
    gc.collect()
    gc.disable()  # memory must not have to wait for the collector
    try:
        for count in (10, rounds):
            for i in range(count):
                with torch.set_grad_enabled(i % 2 == 1):
                    trip.forward()
            trip.dispatcher.check()
            sizes.append(_live_bytes(env))
    finally:
        gc.enable()
    assert sizes[1] - sizes[0] <= 4 * trip.got.tokens.nbytes


def _beside_an_all_gather(env, case):
    on_gpu = env.device.type == "cuda"
    group = env.nccl_group() if env.backend == "peer" else env.group
    side = torch.cuda.stream(torch.cuda.Stream()) if on_gpu else contextlib.nullcontext()
    trip, gathered = Trip(env, case, make_dispatcher(env, case, timeout=60)), []

    def all_gather():
        with side:
            mine = torch.full((1024,), env.rank, device=env.device)
            gathered.append([torch.empty_like(mine) for _ in range(env.num_ranks)])
            dist.all_gather(gathered[-1], mine, group)

    for late_rank in range(env.num_ranks):
        delay(env, 5 * (env.rank == late_rank))
        hook = trip.dispatcher.start_dispatch(*trip.dispatch_args())
        all_gather()
        trip.got = hook()
        hook = trip.dispatcher.start_combine(*trip.combine_args())
        all_gather()
        trip.y = hook()
    result = trip.backward().result()
    env.synchronize()
    assert all((part == rank).all() for parts in gathered for rank, part in enumerate(parts))
    return result


@modes("static low_latency", on=TWO_NODES)
def test_the_callers_collectives_run_between_a_start_and_its_hook(ranks, case):
    num_ranks = 2 if ranks.backend == "peer" else 4
    World(case, num_ranks).compare(ranks.run(_beside_an_all_gather, num_ranks, case))


@on(ON_GPU)
def test_the_callers_collectives_with_one_device_connection_normal_and_low_latency(ranks):
    size = ranks.size if ranks.ranks_per_node else 2
    with ranks.throwaway(size, environ={"CUDA_DEVICE_MAX_CONNECTIONS": "1"}) as own:
        for case in STATIC, LOW_LATENCY:
            World(case, size).compare(own.run(_beside_an_all_gather, size, case))
