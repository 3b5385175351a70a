"""What only the peer transport promises: its order of peers, its SMs and its window."""

import contextlib
import itertools
import time
from unittest import mock

import pytest
import torch

import ep_layers as ep
from ep_layers import kernels, plan_transfers
from tests.backends import on, on_ranks
from tests.dispatcher.mistakes import assert_same_error
from tests.profiling import profiled_kernels
from tests.reference import Case, World
from tests.transport.scenarios import fresh_trip
from tests.trip import Trip, caught, make_dispatcher, modes, recorded_log


@on_ranks([3, 8], "peer")
def test_movers_take_each_token_once_and_their_peers_in_turn(env):
    case = Case(tokens=(40, 70, 0, 9), top_k=4, routing="holes")
    trip = Trip(env, case).dispatch()
    trip.dispatcher.check()
    plan = trip.got.plan  # PlanState::num_visits and Visit are in csrc/common/layout.cuh
    visits = plan.lists[: 4 * int(plan.state[3])].view(-1, 4).tolist()
    world, queues = World(case, env.num_ranks), []
    for source in [(env.rank + 1 + turn) % env.num_ranks for turn in range(env.num_ranks)]:
        comes_here = (world.ids[source] // case.local_experts == env.rank).any(dim=1)
        queues.append([(source, token) for token in comes_here.nonzero().flatten().tolist()])
    rounds = itertools.zip_longest(*queues)
    expected = [visit for visit in itertools.chain(*rounds) if visit is not None]
    assert [(source & 0x7F, token) for token, _, _, source in visits] == expected


@on_ranks(4)
@modes("dynamic low_latency", on="peer")
def test_a_saved_plan_sends_rows_to_the_same_places(env, case):
    trip = Trip(env, case.but(routing="holes", alignment=8), backward=False).dispatch()
    assert torch.equal(
        trip.got.tokens, plan_transfers.redispatch(trip.inputs["x"], trip.got.plan)()
    )


@on_ranks(8, "peer")
def test_layers_share_one_window_of_at_most_600_mib_and_the_last_frees_it(env):
    case = Case(tokens=2, hidden=7168, top_k=8, local_experts=32)
    group, sizes = env.fresh_group(), []
    with contextlib.ExitStack() as stack:
        for routing in ("distinct", "first_two", "distinct"):
            layer = make_dispatcher(env, case, ep_group=group, max_tokens_per_rank=4096)
            Trip(env, case.but(routing=routing), stack.enter_context(layer)).run().result()
            sizes.append(layer.window_bytes)
    assert len(set(sizes)) == 1
    assert 4096 * 7168 * 2 <= sizes[0] <= 600 << 20
    assert layer.window_bytes == 0


OBSTACLES = {
    "mapping": (
        "ep_layers.transport.peer.window._Mailslot.receive",
        {"side_effect": OSError("no way")},
    ),
    "extension": ("ep_layers.kernels.load", {"return_value": "no way"}),
}


def _obstructed(env, case, obstacle, transport):
    target, behaviour = OBSTACLES[obstacle]
    trip = fresh_trip(env, case, transport=transport)
    patch = mock.patch(target, **behaviour) if env.rank == 1 else contextlib.nullcontext()
    with patch, recorded_log() as messages:
        error = caught(trip.run)
    return error or (trip.result(), trip.dispatcher.transport, messages)


@on("peer")
def test_where_one_rank_cannot_map_its_peers_all_take_the_collective_transport(ranks):
    results, names, logs = zip(*ranks.run(_obstructed, 2, Case(), "mapping", "auto"), strict=True)
    assert names == ("collective", "collective")
    for messages in logs:
        assert any("rank 1" in message and "no way" in message for message in messages), messages
    World(Case(), 2).compare(results)


@on("peer")
@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_asked_for_by_name_it_raises_on_every_rank_instead(ranks, obstacle):
    errors = ranks.run(_obstructed, 3, Case(), obstacle, "peer")
    assert_same_error(errors, ep.InvalidInput, ["rank 1", "no way"])


def _profile(env, cases):
    """For each Case, the (blocks, bytes of shared memory) of each of our kernels in one step."""
    trips, launches = [Trip(env, case).run() for case in cases], []
    with profiled_kernels() as seen:
        env.barrier()
        for trip in trips:
            before = kernels.launch_count()
            trip.run().dispatcher.check()
            launches.append(kernels.launch_count() - before)
    assert len(seen) == sum(launches), seen
    shapes = ((kernel.num_blocks, kernel.shared_bytes) for kernel in seen)
    return [list(itertools.islice(shapes, count)) for count in launches]


@on_ranks(4, "peer")
def test_ranks_that_share_a_gpu_wait_for_a_long_transfer_in_one_warp(env):
    """The last rank has too few SMs to do so, and at last comes after the others have given up."""
    if torch.cuda.device_count() > 1:
        pytest.skip("the ranks do not share one GPU")
    is_last = env.rank == 3
    dispatcher = ep.Dispatcher(4, env.group, num_sms=2 if is_last else 16, timeout=10)
    x = torch.randn(2048, 4096, device=env.device).bfloat16()
    ids, weights = torch.arange(4).repeat(2048, 1).to(env.device), x.new_ones(2048, 4).float()
    got = dispatcher.dispatch(x, ids, weights)
    for delay in 0, 0.05, 0.3:
        with profiled_kernels() as seen:
            dispatcher.stats()
            env.barrier()
            time.sleep(delay * is_last)
            y = dispatcher.combine(got.tokens, got.plan)
        assert [kernel.num_blocks for kernel in seen] == ([2] if is_last else [1, 16])
        torch.testing.assert_close(y, 4 * x)
        assert is_last or dispatcher.stats()["combine"]["wait_us"] >= (delay - 0.1) * 1e6


@on("peer")
def test_the_profiler_sees_num_sms_kept_and_both_paths_taken_normal_and_low_latency(ranks):
    case = Case(tokens=500, weighted=False, num_sms=3)
    has_tma = torch.cuda.get_device_capability() >= (9, 0)
    decoding = case.but(mode="low_latency", tokens=100)
    cases = [case, case.but(tma=False), decoding, decoding.but(hooks=True)]
    for usual, vector, blocking, hooked in ranks.run(_profile, 2, cases):
        assert max(blocks for blocks, _ in blocking + hooked) == 3
        assert max(blocks for blocks, _ in usual + vector) == 3
        # Only the TMA path passes rows through shared memory.
        least_usual, most_vector = min(s for _, s in usual), max(s for _, s in vector)
        assert (least_usual > most_vector) == has_tma
