"""Forwarding whose network hop is NVSHMEM. The bodies are those of the other files.

On one machine NVSHMEM carries a put by plain stores, so these tests cover the outbox, the signals
and the start-up, and nothing of a network card.
"""

import importlib.util
import os
import random
import sys
from unittest import mock

import pytest
import torch

import ep_layers as ep
from ep_layers.transport.nvshmem import symmetric_heap
from ep_layers.transport.nvshmem.symmetric_heap import (
    SIZE,
    SWITCH,
    first_gap,
    heap_bytes,
    numbers_in_world,
)
from tests.backends import on
from tests.dispatcher import mistakes
from tests.dispatcher.mistakes import assert_same_error
from tests.reference import World
from tests.transport import scenarios
from tests.trip import (
    HOOKED,
    LOW_LATENCY,
    Trip,
    caught,
    compare_each,
    make_dispatcher,
    round_trip,
)

R = 8
FP8 = LOW_LATENCY.but(quantization="fp8_block128")
needs_extension = pytest.mark.skipif(
    importlib.util.find_spec("ep_layers._nvshmem") is None, reason=f"built without {SWITCH}=1"
)


def on_gpu(test):
    return on("peer")(needs_extension(test))


def _across(env, ranks_per_node, body, *args):
    """`body`, with Dispatchers that span nodes. The transport has a name, but is not an option."""
    real = ep.Dispatcher

    def build(*args, transport, **options):
        return real(*args, transport="auto" if transport == "nvshmem" else transport, **options)

    env.transport, env.ranks_per_node = "nvshmem", ranks_per_node
    with mock.patch.object(ep, "Dispatcher", build):
        return body(env, *args)


@pytest.fixture(scope="module")
def own_ranks(ranks):
    """A process has one NVSHMEM world for life, so these ranks serve nothing else."""
    with ranks.throwaway(R, environ={SWITCH: "1", SIZE: "512"}) as own:
        yield own


@pytest.fixture
def run(own_ranks, monkeypatch):
    monkeypatch.setattr(World, "num_hops", 3)
    return lambda ranks_per_node, body, *args: own_ranks.run(
        _across, R, ranks_per_node, body, *args
    )


every_split = pytest.mark.parametrize("ranks_per_node", [4, 2, 1])


def _round_trips(env, cases):
    return [round_trip(env, case) for case in cases]


@on_gpu
@every_split
def test_rows_and_gradients_match_the_reference(run, ranks_per_node):
    cases = [
        LOW_LATENCY,
        HOOKED.but(routing="holes", tokens=(3, 0, 16), alignment=4),
        HOOKED.but(routing="first_two", tokens=70, max_tokens=70),
        LOW_LATENCY.but(routing="repeats", tokens=(70, 33), max_tokens=70, top_k=3, hidden=528),
        LOW_LATENCY.but(routing="nowhere", weighted=False),
        LOW_LATENCY.but(tokens=4, max_tokens=4, hidden=101, top_k=40, dtype=torch.float16),
        LOW_LATENCY.but(dtype=torch.float32, tma=False, num_sms=1, combine_hidden=72),
        FP8.but(hidden=200, hooks=True),
        FP8.but(dequantize=False),
    ]
    compare_each(cases, run(ranks_per_node, _round_trips, cases))


def _in_one_chunk(env, case):
    with mock.patch("ep_layers.transport.forwarding.chunks.wanted_chunks", return_value=1):
        return round_trip(env, case)


@on_gpu
def test_a_message_takes_several_rounds_of_every_lane(run):
    case = LOW_LATENCY.but(tokens=(300, 7), max_tokens=300, hidden=4100, dtype=torch.float32)
    case = case.but(top_k=1, spare_rows=0)
    World(case, R).compare(run(4, _in_one_chunk, case))


def _bytes_moved(env, case):
    (trip,) = scenarios.warm_trips(env, [case], backward=False)
    trip.dispatcher.stats()
    trip.forward().result()
    stats = trip.dispatcher.stats()
    return [stats[way]["network_bytes"] for way in ("dispatch", "combine")]


@on_gpu
@every_split
def test_a_token_is_put_once_for_each_other_node(run, ranks_per_node):
    case = LOW_LATENCY.but(tokens=48, max_tokens=48, top_k=8, local_experts=4, hidden=2048)
    least = (R // ranks_per_node - 1) * case.tokens * 2 * case.hidden
    for both_ways in run(ranks_per_node, _bytes_moved, case):
        assert all(least < num_bytes < 1.05 * least for num_bytes in both_ways)


@on_gpu
@pytest.mark.parametrize(
    ("ranks_per_node", "body", "args"),
    [
        (4, scenarios.many_in_flight, [1]),
        (1, scenarios.many_in_flight, [1]),
        (2, scenarios.held_while_others_pass, ["combine"]),
        (2, scenarios.replay_past_a_hook, ["dispatch"]),
        (4, scenarios.poisoned_steps, []),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_slots_and_outboxes_are_reused_safely(run, ranks_per_node, body, args):
    cases = scenarios.seeds(LOW_LATENCY, 6 if body is scenarios.many_in_flight else 3)
    compare_each(cases, run(ranks_per_node, body, cases, *args))


@on_gpu
def test_graphs_replay_with_new_routes(run):
    cases = [
        HOOKED.but(tokens=size, seed=i, routing="holes") for i, size in enumerate([8, 5, 1, 2])
    ]
    compare_each(cases, run(2, scenarios.replay_in_any_order, cases))


@on_gpu
def test_the_window_grows_under_calls_in_flight(run):
    cases = [LOW_LATENCY, LOW_LATENCY.but(spare_rows=0, max_tokens=512), LOW_LATENCY.but(seed=1)]
    results, sizes = zip(*run(2, scenarios.interleaved, cases, True), strict=True)
    compare_each(cases, results)
    assert min(sizes) > 2 << 20


@on_gpu
@pytest.mark.parametrize(
    ("body", "args", "kind"),
    [
        (mistakes.bad_static_dispatch, ["id_minus_2"], ep.InvalidInput),
        (mistakes.bad_static_dispatch, ["too_many_tokens"], ep.CapacityExceeded),
        (mistakes.bad_combine, ["hidden", "check"], ep.RankMismatch),
        (mistakes.not_a_plan, [], ep.InvalidInput),
        (mistakes.another_operation, [], ep.RankMismatch),
        (scenarios.one_rank_needs_more, ["dispatch"], ep.RankMismatch),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_errors_reach_every_node(run, body, args, kind):
    errors, afterwards = zip(*run(2, body, LOW_LATENCY, *args), strict=True)
    assert_same_error(errors, kind, ["rank 2"])
    World(LOW_LATENCY, R).compare(afterwards)


@on_gpu
def test_a_late_rank_is_named_and_new_dispatchers_connect_afresh(run):
    errors, _, afresh = zip(*run(2, scenarios.too_late, HOOKED, "combine"), strict=True)
    assert {error.kind for error in errors} == {ep.PeerTimeout}
    assert all(error.ranks == [scenarios.ABSENT] for error in errors)
    World(HOOKED, R).compare(afresh)


def _refused(env, name):
    round_trip(env, LOW_LATENCY)
    group = env.subgroups([range(4), range(4, R)]) if name == "other_members" else env.fresh_group()
    trip = Trip(env, LOW_LATENCY, make_dispatcher(env, LOW_LATENCY, ep_group=group))
    with (
        mock.patch.dict(os.environ, {SWITCH: "0" if name == "unset" and env.rank == 2 else "1"}),
        mock.patch.object(symmetric_heap._heap, "num_bytes", 1 << 20),
    ):
        error = caught(trip.dispatch)
    return error, round_trip(env, LOW_LATENCY)


@on_gpu
@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("too_large", ep.CapacityExceeded, [str(1 << 20), SIZE]),
        ("other_members", ep.InvalidInput, ["an earlier group", "8 members", "4 ranks"]),
        ("unset", ep.RankMismatch, ["rank 2", SWITCH]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_served_is_refused_on_every_rank(run, name, kind, words):
    errors, afterwards = zip(*run(2, _refused, name), strict=True)
    assert_same_error(errors, kind, words)
    World(LOW_LATENCY, R).compare(afterwards)


def _after_pytorch(env):
    import torch.distributed._symmetric_memory as symmetric

    symmetric.set_backend("NVSHMEM")
    theirs = symmetric.empty(1024, device=env.device).fill_(7)
    result = round_trip(env, LOW_LATENCY.but(num_sms=16))
    return result, theirs.cpu()


def _exit(env):
    sys.exit(0)


@on_gpu
def test_pytorchs_instance_is_joined_and_the_processes_end_well(ranks):
    with ranks.throwaway(2, environ={SWITCH: "1", SIZE: "64"}, spawn=True) as own:
        results, theirs = zip(*own.run(_across, 2, 1, _after_pytorch), strict=True)
        outcomes = own.run_to_exit(_exit, 2)
    with mock.patch.object(World, "num_hops", 3):
        World(LOW_LATENCY, 2).compare(results)
    assert all((tensor == 7).all() for tensor in theirs)
    assert [outcome.exit_code for outcome in outcomes] == [0, 0]


def test_a_region_takes_the_first_gap_that_all_ranks_have_free():
    generator = random.Random(0)
    for _ in range(300):
        begins = [generator.randrange(40) for _ in range(generator.randrange(6))]
        spans = [(begin, begin + generator.randint(1, 8)) for begin in begins]
        size, used = generator.randint(1, 12), {i for span in spans for i in range(*span)}
        gaps = (at for at in range(48 - size + 1) if used.isdisjoint(range(at, at + size)))
        assert first_gap(spans, size, 48) == next(gaps, None)


def _offers(*worlds, heaps=(None, None)):
    return [
        {"unsupported_reason": None, "world": world, "heap": heap}
        for world, heap in zip(worlds, heaps, strict=True)
    ]


def test_a_group_must_be_the_whole_world_in_any_order():
    assert numbers_in_world(_offers(None, None)) == [0, 1]
    assert numbers_in_world(_offers([1, 2], [0, 2])) == [1, 0]
    assert numbers_in_world(_offers([0, 2], [1, 2], heaps="aa")) == [0, 1]
    for offers, user in [
        (_offers([0, 4], [1, 4]), "rank 0 PyTorch"),
        (_offers(None, [0, 2]), "rank 1 PyTorch"),
        (_offers([0, 2], [1, 2], heaps="ab"), "rank 0 an earlier group"),
    ]:
        with pytest.raises(ep.InvalidInput, match=user):
            numbers_in_world(offers)


def test_the_size_is_a_number_of_mib_that_all_ranks_share():
    assert heap_bytes(["3", "3"]) == 3 << 20
    with pytest.raises(ep.RankMismatch, match=f"rank 2 has {SIZE}='4'"):
        heap_bytes(["3", "3", "4"])
    for bad in "0", "-1", "1G", "9" * 30:
        with pytest.raises(ep.InvalidInput, match=SIZE):
            heap_bytes([bad])
