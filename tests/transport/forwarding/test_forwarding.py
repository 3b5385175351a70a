"""The shared test body across nodes, and the bounds on chunks."""

from unittest import mock

import pytest
import torch

import ep_layers as ep
from ep_layers.transport.forwarding import chunks
from tests.backends import AT_2X2, FORWARDING, FURTHER_CPU_LAYOUTS, on
from tests.dispatcher.cases import CASES
from tests.dispatcher.mistakes import run_and_judge
from tests.reference import Case, World
from tests.trip import STATIC, Trip, caught, compare_each, make_dispatcher, round_trip

FP8 = Case(quantization="fp8_block128", routing="holes")
MORE = {
    "fp8": FP8.but(values="edges", alignment=4),
    "fp8_odd": FP8.but(hidden=201, dtype=torch.float16),
    "fp8_kept": FP8.but(dequantize=False, quantization="fp8_block128_pow2", alignment=4),
    "fp8_kept_odd": FP8.but(dequantize=False, hidden=137, dtype=torch.float32),
    "fp8_static": FP8.but(spare_rows=9, tokens=(5, 0, 16)),
    "low_latency": Case(mode="low_latency", tokens=(3, 1), hooks=True, hidden=64),
    "one_token": Case(tokens=(0, 0, 1)),
}
GPU_ONLY = {
    "vector": Case(tma=False, alignment=4),
    "one_sm": Case(num_sms=1, tokens=300, top_k=4, hidden=128, routing="holes", alignment=16),
    "deepseek": Case(tokens=6, hidden=7168, top_k=8, local_experts=32),
}


def _round_trips(env, cases):
    return [round_trip(env, case) for case in cases]


@on(FORWARDING)
@pytest.mark.parametrize("names", [CASES, MORE], ids=["shared", "fp8_and_modes"])
def test_matches_the_reference(ranks, names, request):
    cases = list(names.values())
    further, backend = FURTHER_CPU_LAYOUTS.split(), request.node.callspec.params["ranks"]
    if names is CASES and backend in further:  # they share the cases out, and all take the edges
        edges = [CASES[name] for name in ("holes", "idle_ranks", "static_spare")]
        cases = list(dict.fromkeys(cases[further.index(backend) :: len(further)] + edges))
    if ranks.forwards_on_gpu:
        cases = [case for case in cases if case.dtype != torch.float64]
        cases += GPU_ONLY.values() if names is MORE else []
    compare_each(cases, ranks.run(_round_trips, ranks.size, cases))


def _in_many_chunks(env, cases):
    with mock.patch.object(chunks, "wanted_chunks", return_value=5):
        trips = [Trip(env, case).run() for case in cases]
    assert all(len(trip.got.plan.tables.chunks) == 5 for trip in trips)
    return [trip.result() for trip in trips]


@on(FORWARDING)
def test_more_chunks_than_are_in_flight(ranks):
    case = Case(tokens=(23, 4, 0), top_k=3, routing="holes", hidden=64)
    cases = [case, case.but(spare_rows=2, weighted=False)]
    compare_each(cases, ranks.run(_in_many_chunks, ranks.size, cases))


@on(AT_2X2)
def test_with_no_gradients(ranks):
    case = CASES["static_spare"]
    World(case, 4).compare(ranks.run(round_trip, 4, case, backward=False), backward=False)


def _bad_routes(env, case):
    trip = Trip(env, case)
    x, ids, weights = trip.dispatch_args()
    ids = ids.clone()
    ids[3, 0] = 10**6 if env.rank == env.num_ranks - 1 else ids[3, 0]
    error = caught(lambda: trip.dispatcher.dispatch(x, ids, weights), trip.dispatcher.check)
    return error, trip.run().result()


@on(FORWARDING)
@pytest.mark.parametrize("case", [Case(), STATIC], ids=["dynamic", "static"])
def test_a_bad_id_on_the_last_node_reaches_every_rank(ranks, case):
    words = [f"rank {ranks.size - 1}", "1000000"]
    run_and_judge(ranks, _bad_routes, case, kind=ep.InvalidInput, words=words)


def _subgroups_at_once(env, case):
    group = env.subgroups([[0, 2, 4, 6], [1, 3, 5, 7]])
    dispatcher = make_dispatcher(env, case, ep_group=group, ranks_per_node=2)
    return Trip(env, case, dispatcher).run().result()


@on("cpu-2x4 nccl-2x4")
def test_subgroups_that_take_two_ranks_of_each_node_connect_at_once(ranks):
    case = Case(num_sms=4)
    results = ranks.run(_subgroups_at_once, 8, case)
    for first in (0, 1):
        World(case, 4).compare(results[first::2])


@pytest.mark.parametrize("num_nodes", [2, 4, 16, 64, 512])
@pytest.mark.parametrize("num_tokens", [0, 1, 4096, 100_000])
def test_chunks_cover_the_tokens_and_keep_the_window_under_a_gib(num_nodes, num_tokens):
    row_bytes, slots = 7168 * 2, 7
    num_chunks, chunk_tokens = chunks.cut(num_tokens, row_bytes, 8, num_nodes, 8)
    assert num_tokens <= num_chunks * chunk_tokens <= num_tokens + num_chunks
    assert 1.25 * num_nodes * chunk_tokens * (slots * row_bytes + 8 * 20) < 1 << 30


@pytest.mark.parametrize(
    ("num_tokens", "hidden", "num_nodes", "num_chunks"),
    [
        (4096, 8, 2, 1),
        (128, 7168, 8, 1),
        (1024, 7168, 2, 1),  # a second message would be too short
        (1024, 7168, 4, 3),
        (4096, 7168, 2, 7),
        (4096, 7168, 1, 1),  # there is no network to hide behind
        (16384, 1792, 2, 7),
        (16384, 7168, 2, 14),
        (2, 2**23, 2, 2),
    ],
)
def test_the_number_of_chunks_follows_the_bytes(num_tokens, hidden, num_nodes, num_chunks):
    assert chunks.cut(num_tokens, 2 * hidden, 8, num_nodes, 8).num_chunks == num_chunks
