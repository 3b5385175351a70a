"""Groups whose own stores differ between ranks, or have served an earlier group."""

import importlib
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import ep_layers as ep
from ep_layers.transport.group.store import Store
from tests.backends import on, on_ranks
from tests.dispatcher.judging import judge_results
from tests.reference import Case
from tests.trip import Trip, caught, compare_each, make_dispatcher

CASES = [Case(seed=1), Case(seed=2)]


def _run(env, case, group, **options):
    return Trip(env, case, make_dispatcher(env, case, ep_group=group, **options)).run().result()


def _start_anew(env, store, backend="fake", **options):
    """PyTorch's fake backend stands in for NCCL: it too needs neither gloo nor agreeing names."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
    dist.destroy_process_group()
    dist.init_process_group(
        backend, store=store, rank=env.rank, world_size=env.num_ranks, **options
    )


def _own_store():
    return dist.PrefixStore("anew", dist.distributed_c10d._get_default_store())


def _hashed_names(env):
    _start_anew(env, _own_store())

    def group():  # with a name that differs between ranks, as split_group's may
        name = secrets.token_hex(20)
        with mock.patch.object(dist.distributed_c10d, "_process_group_name", return_value=name):
            return dist.new_group()

    groups = [group(), group()]
    dispatchers = [make_dispatcher(env, Case(), ep_group=each, timeout=30) for each in groups]

    def run(i):
        time.sleep(0.5 * (i != env.rank))  # each rank comes to the other group first
        return Trip(env, CASES[i], dispatchers[i]).run().result()

    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(run, range(2)))
    dist.destroy_process_group(groups[0])
    return [*results, _run(env, Case(), group(), timeout=30), run(1)]


@on("cpu")
def test_groups_of_the_same_ranks_connect_and_stay_apart_though_their_names_differ(ranks):
    with ranks.throwaway(2) as own:
        compare_each([*CASES, Case(), CASES[1]], own.run(_hashed_names, 2))


def _split(env, transport):
    env.transport = transport
    _start_anew(env, _own_store(), "nccl", device_id=env.device)
    dist.new_group([0])
    groups = [dist.split_group(split_ranks=[[0, 1], [2, 3]])]
    groups.append(init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "ep")).get_group("ep"))
    results = [_run(env, *pair, timeout=30) for pair in zip(CASES, groups, strict=True)]
    return results, groups[0].group_name


# PyTorch's split_group crashes unless the default group is the first NCCL group of the process
# (pytorch/pytorch#192109), and on the `nccl` backend `env.group` would be an earlier one.
@on("peer")
@pytest.mark.parametrize("transport", ["peer", "collective"])
def test_groups_from_split_group_and_a_mesh_connect(ranks, transport):
    with ranks.throwaway(4) as own:
        results, names = zip(*own.within(120).run(_split, 4, transport), strict=True)
    print("PyTorch named the split group", names)
    compare_each(CASES, results[:2])
    compare_each(CASES, results[2:])


def _same_store(env, path):
    store, errors, results = dist.FileStore(path, env.num_ranks), [], []
    # As after a crash, nothing is cleared away.
    with mock.patch.object(Store, "close"):
        for life, connects_first in enumerate([False, True, False]):
            _start_anew(env, store)
            if connects_first:
                results.append(_run(env, CASES[0], dist.group.WORLD))
            trip = Trip(
                env, Case(), make_dispatcher(env, Case(), ep_group=dist.group.WORLD, timeout=0.5)
            )
            if env.rank == 0:
                errors.append(caught(trip.dispatch))
                store.set(f"gave up {life}", "")
            store.wait([f"gave up {life}"])
        _start_anew(env, store)
        results.append(_run(env, CASES[1], dist.group.WORLD))
    return errors, results


@on("cpu")
def test_a_default_group_made_again_on_its_store_ignores_what_the_last_one_left(ranks, tmp_path):
    with ranks.throwaway(2) as own:
        errors, results = zip(*own.run(_same_store, 2, str(tmp_path / "store")), strict=True)
    assert [(error.kind, error.ranks) for error in errors[0]] == [(ep.PeerTimeout, [1])] * 3
    compare_each(CASES, results)


@on_ranks(2, "cpu")
def test_a_late_rank_learns_of_the_timeout_and_does_not_join_the_retry(env):
    group = env.fresh_group()
    trip = Trip(env, Case(), make_dispatcher(env, Case(), ep_group=group, timeout=0.5))
    error = caught(trip.dispatch) if env.rank == 0 else None
    env.barrier()
    if env.rank == 1:
        time.sleep(0.3)  # rank 0 is by now waiting with a new Dispatcher
        error = caught(trip.dispatch)
    judge_results(env, [Case()], [_run(env, Case(), group)])
    assert (error.kind, error.ranks) == (ep.PeerTimeout, [1])
