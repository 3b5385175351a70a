"""Groups, Dispatchers and timeouts leave no threads, descriptors or store keys behind."""

import gc
import os
import time

import pytest
import torch.distributed as dist

import ep_layers as ep
from tests.backends import ONE_NODE, TWO_NODES, on, on_ranks, on_rows, row
from tests.dispatcher.judging import judge_results
from tests.reference import Case
from tests.transport.scenarios import impatient_trip
from tests.trip import Trip, caught, make_dispatcher


def _holdings(env):
    gc.collect()
    env.synchronize()
    env.barrier()
    time.sleep(0.2)  # a thread that has been joined may still be listed
    held = {
        "threads": len(os.listdir("/proc/self/task")),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "keys": dist.distributed_c10d._get_default_store().num_keys(),
    }
    env.barrier()
    return held


def _growth(env, cycle, count):
    cycle()  # whatever is made once
    before = _holdings(env)
    for _ in range(count):
        cycle()
    return {name: number - before[name] for name, number in _holdings(env).items()}


def _assert_flat(growths, count):
    print(growths)
    for growth in growths:
        assert max(growth.values()) < count / 2, growths  # a leak is one or more each time


def _groups(env, count, closes):
    kept = []  # as a mesh or a model keeps its group, after it is destroyed

    def cycle(uses):
        group = env.fresh_group("gloo")
        kept.append(group)
        if uses:
            trip = Trip(env, Case(), make_dispatcher(env, Case(), ep_group=group)).run()
            kept.append(trip)
            assert trip.dispatcher.transport == env.transport
            if closes:
                trip.dispatcher.close()
        dist.destroy_process_group(group)

    pytorch = _growth(env, lambda: cycle(uses=False), count)
    ours = _growth(env, lambda: cycle(uses=True), count)
    return {name: ours[name] - pytorch[name] for name in ours}, caught(kept[-1].dispatch)


def _size(ranks):
    return ranks.size if ranks.ranks_per_node else 2


@on_rows("closes", row("cpu cpu-2x2", True), row(TWO_NODES, False))
def test_destroying_a_group_frees_all_that_it_used(ranks, closes, count=3):
    growths, errors = zip(*ranks.run(_groups, _size(ranks), count, closes), strict=True)
    _assert_flat(growths, count)
    for error in errors:
        assert ("closed" if closes else "process group is destroyed") in error.message


def _dispatchers(env, count):
    return _growth(env, lambda: Trip(env, Case()).run(), count)


@on(TWO_NODES)
def test_dispatchers_on_one_group_leave_nothing(ranks, count=6):
    _assert_flat(ranks.run(_dispatchers, _size(ranks), count), count)


@on_ranks(2)
@on_rows("step", row("cpu", "dispatch"), row(ONE_NODE, "combine"))
def test_recovering_from_timeouts_leaves_nothing(env, step):
    count = 3
    group, errors = env.fresh_group("gloo"), []

    def cycle():
        trip = impatient_trip(env, Case(), group, 0.5)
        if step == "dispatch":  # a first call
            trip = Trip(env, Case(), make_dispatcher(env, Case(), ep_group=group, timeout=0.1))
        if env.rank == 1:
            env.barrier()  # until the others have given up
        with pytest.raises(ep.PeerTimeout) as error:
            getattr(trip, step)().dispatcher.check()
        errors.append(error.value)  # with its traceback
        if env.rank != 1:
            env.barrier()

    growth = _growth(env, cycle, count)
    result = impatient_trip(env, Case(), group, 60).run().result()
    dist.destroy_process_group(group)
    judge_results(env, [Case()], [result])
    _assert_flat([growth], count)
