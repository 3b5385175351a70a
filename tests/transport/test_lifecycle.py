"""Connecting, closing, and ranks that are late, die or leave."""

import copy
import os
import signal
import sys
import time

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import ep_layers as ep
from tests.backends import MOST, TWO_NODES, on, on_ranks, on_rows, row
from tests.dispatcher.judging import judge, judge_results
from tests.reference import Case, World
from tests.tools.commands import is_running, wait_until
from tests.transport.scenarios import ABSENT, too_late
from tests.trip import (
    HOOKED,
    LOW_LATENCY,
    STATIC,
    Trip,
    caught,
    make_dispatcher,
    modes,
)


def _size(ranks):
    """Three ranks show that the right one is named. NCCL starts sooner with two."""
    if ranks.ranks_per_node:
        return ranks.size
    return 2 if ranks.backend == "nccl" else 3


@on_ranks(4, TWO_NODES)
def test_a_mesh_serves_as_the_group_and_a_deep_copy_shares_it(env):
    case = STATIC.but(alignment=2)
    mesh = DeviceMesh.from_group(env.group, env.device.type)
    original = make_dispatcher(env, case, ep_group=mesh)
    Trip(env, case, original).run()
    clone = copy.deepcopy(original)
    judge(env, Trip(env, case, clone).run())
    assert clone is not original
    for each in (original, clone):
        assert each.group is env.group
        assert (each.rank, each.num_ranks) == (env.rank, 4)
        assert (each.num_experts, each.num_local_experts, each.expert_alignment) == (8, 2, 2)
        assert (each.max_tokens_per_rank, each.max_recv_rows) == (16, 128)
        assert each.transport == env.transport


@on_ranks(4)
@modes("dynamic low_latency", on=TWO_NODES)
def test_closing_needs_no_peer_and_harms_no_other_dispatcher(env, case):
    group = env.group if env.backend == "nccl" else env.fresh_group()
    staying = Trip(env, case, make_dispatcher(env, case, ep_group=group)).forward()
    with make_dispatcher(env, case, ep_group=group) as leaving:
        early = Trip(env, case, leaving).run()
    leaving.close()
    results = [early.tensors(), staying.backward().result()]
    error = caught(early.dispatch)

    if env.rank == 0:  # alone, while the others keep their ends
        staying.dispatcher.close()
    env.barrier()
    results.append(Trip(env, case, make_dispatcher(env, case, ep_group=group)).run().result())
    judge_results(env, [case] * 3, results)
    assert "closed" in error.message


def _late(env, case):
    trip = Trip(env, case, make_dispatcher(env, case, timeout=10))
    Trip(env, case).run()
    for step in (trip.dispatch, trip.dispatch, trip.combine):  # the first also connects
        time.sleep(0.3 * (env.rank == ABSENT))
        step()
    return trip.backward().result()


@modes("dynamic low_latency", on=f"{MOST} cpu-4x2")
def test_a_late_rank_is_waited_for(ranks, case):
    World(case, ranks.size).compare(ranks.run(_late, ranks.size, case))


@on_rows(
    "case step",
    row(f"{MOST} cpu-3x2", Case(), "dispatch", id="dispatch"),
    row("cpu peer cpu-2x2", Case(), "connect", id="connect"),
    row("cpu peer cpu-2x2", STATIC, "combine", id="queued"),
    row("cpu peer cpu-2x2", Case(), "backward", id="backward"),
    row("peer", LOW_LATENCY, "dispatch", id="low_latency-dispatch"),
    row("peer", HOOKED, "combine", id="low_latency_hooks-combine"),
)
def test_a_rank_that_is_too_late_is_named_and_that_is_final(ranks, case, step):
    size = _size(ranks)
    errors, later, afresh = zip(*ranks.run(too_late, size, case, step), strict=True)
    for rank in range(size):
        for error in (errors[rank], *later[rank]):
            assert error is not None, (rank, errors, later)
            assert error.kind is ep.PeerTimeout, (rank, error)
            assert rank == ABSENT or error.ranks == [ABSENT], (rank, error)
    if step == "connect":
        assert f"rank {ABSENT} of {size} never connected" in errors[0].message
        assert "first dispatch of Dispatcher 2" in errors[0].message
    World(case, size).compare(afresh)


def _killed_with_the_store(env, case):
    hosting = env.rank == ABSENT
    store = (
        dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False) if hosting else None
    )
    port = env.gather(store and store.port)[ABSENT]
    dist.destroy_process_group()
    store = store or dist.TCPStore("127.0.0.1", port)
    dist.init_process_group("gloo", store=store, rank=env.rank, world_size=env.num_ranks)
    trip = Trip(env, case, make_dispatcher(env, case, ep_group=dist.group.WORLD)).run()
    dist.barrier()
    if hosting:
        os.kill(os.getpid(), signal.SIGKILL)
    return caught(trip.run, trip.dispatcher.check)


@on("cpu")
def test_a_killed_rank_that_held_the_store_is_among_those_named(ranks):
    with ranks.throwaway(3) as own:
        outcomes = own.run_to_exit(_killed_with_the_store, 3, Case())
    assert outcomes.pop(ABSENT).exit_code == -signal.SIGKILL
    for outcome in outcomes:
        assert outcome.value.kind is ep.PeerTimeout
        assert ABSENT in outcome.value.ranks


def _leave(env, case):
    trip = Trip(env, case, make_dispatcher(env, case, timeout=600)).run()
    decoding = Trip(env, LOW_LATENCY, make_dispatcher(env, LOW_LATENCY, timeout=600)).run()
    trip.dispatcher.check()
    pids = env.gather(os.getpid())
    if env.rank == 0:
        if env.backend != "nccl":  # where a start waits for the other hosts
            for each in decoding, trip:
                each.dispatcher.start_dispatch(*each.dispatch_args())
        # What the interpreter does with an exception that nothing catches.
        sys.last_value = RuntimeError("a fault in the user's code")
        sys.exit(1)
    wait_until(lambda: not is_running(pids[env.rank - 1]))
    if env.rank == 2:
        trip.dispatcher.close()
        decoding.dispatcher.close()
    sys.exit(0)


@on(TWO_NODES)
def test_ranks_that_raise_or_exit_one_by_one_all_end_normal_and_low_latency(ranks):
    with ranks.throwaway(_size(ranks), spawn=True) as own:
        outcomes = own.run_to_exit(_leave, _size(ranks), STATIC)
    assert [outcome.exit_code for outcome in outcomes] == [1, 0, 0, 0][: _size(ranks)]
