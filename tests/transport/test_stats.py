"""stats(), profiler ranges and recorded routing."""

import json
import os
import time
import zipfile
from unittest import mock

import numpy as np
import pytest
import torch

import ep_layers as ep
from ep_layers.routing_trace import Recording, read_recording, write_recording
from ep_layers.transport.group import routing_recorder
from tests.backends import NO_GROUP, ON_GPU, TWO_NODES, on, on_ranks
from tests.reference import Case, World
from tests.trip import (
    EVERY_MODE,
    STATIC,
    STATIC_MODES,
    Captured,
    Trip,
    caught,
    make_dispatcher,
    modes,
)

WAYS = ("dispatch", "combine")


def _loads(case, num_ranks, rank):
    ids = torch.cat([ids.flatten() for ids in World(case, num_ranks).ids])
    counts = torch.bincount(ids[ids >= 0], minlength=num_ranks * case.local_experts)
    return counts.view(num_ranks, -1)[rank].tolist()


def _crossings(case, num_ranks, rank, node_size=1):
    """How many other ranks, or nodes, this rank's tokens visit."""
    nodes = World(case, num_ranks).ids[rank] // (case.local_experts * node_size)
    return sum(len(set(token) - {-1, rank // node_size}) for token in nodes.tolist())


@on_ranks(4)
@modes(EVERY_MODE, on=TWO_NODES)
def test_calls_loads_and_bytes_since_the_last_read(env, case):
    case = case.but(routing="holes")
    trip, other = Trip(env, case), Trip(env, case)
    unused = trip.dispatcher.stats()
    trip.run()  # this connects, and may grow the window
    other.run()
    start = time.perf_counter()
    first = trip.dispatcher.stats()
    trip.forward().forward().combine()
    second = trip.dispatcher.stats()
    again, seconds = trip.dispatcher.stats(), time.perf_counter() - start
    assert json.loads(json.dumps(second)) == second
    assert unused == again
    assert not any([*again["tokens_per_expert"], *(n for w in WAYS for n in again[w].values())])
    assert [stats[way]["calls"] for stats in (first, second) for way in WAYS] == [2, 2, 2, 3]
    assert first["tokens_per_expert"] == _loads(case, 4, env.rank)
    assert second["tokens_per_expert"] == [2 * n for n in _loads(case, 4, env.rank)]
    for totals in (second[way] for way in WAYS):
        assert 0 < totals["transfer_us"] + totals["wait_us"] < seconds * 1e6
        assert 0 < totals["host_us"] < seconds * 1e6
        assert totals["transfer_us"] > totals["inner_us"]
        assert (totals["inner_us"] > 0) == (env.transport == "forwarding" and env.uses_kernels)
        assert (totals["network_bytes"] > 0) == (env.ranks_per_node is not None)
        assert totals["nvlink_bytes"] > 0
    row_bytes = _crossings(case, 4, env.rank) * case.hidden * 2
    if env.backend == "peer":
        assert [second[way]["nvlink_bytes"] for way in WAYS] == [2 * row_bytes, 3 * row_bytes]
    elif not (case.static or env.ranks_per_node):  # headers, counts and routes add a little
        assert row_bytes < second["dispatch"]["nvlink_bytes"] / 2 < row_bytes + 4096


def _network_bytes(env, case):
    found = {}
    for transport in ("forwarding", "collective"):
        trip = Trip(env, case, make_dispatcher(env, case, transport=transport), backward=False)
        stats = trip.forward().dispatcher.stats()
        found[transport] = [stats[way]["network_bytes"] for way in WAYS]
    return found


@on("cpu-2x2 nccl-2x2 cpu-4x2 nccl-4x2")
def test_a_token_crosses_the_network_once_for_each_node(ranks):
    case, size = Case(hidden=7168, top_k=8, local_experts=4), ranks.size
    found = ranks.run(_network_bytes, size, case)
    least = 7168 * 2 * sum(_crossings(case, size, r, ranks.ranks_per_node) for r in range(size))
    for way in range(2):
        assert least < sum(each["forwarding"][way] for each in found) <= 1.02 * least
        assert sum(each["collective"][way] for each in found) > 1.3 * least


@on_ranks(4)
@modes(EVERY_MODE, on=TWO_NODES)
def test_a_late_rank_shows_as_the_wait_of_the_others(env, case):
    trip = Trip(env, case).run()
    trip.forward().dispatcher.stats()
    trip.dispatch().dispatcher.check()
    env.barrier()
    time.sleep(0.5 * (env.rank == 1))
    trip.combine()
    totals = env.gather(trip.dispatcher.stats()["combine"])
    late = totals.pop(1)
    for other in totals:
        assert other["wait_us"] > max(late["wait_us"], other["host_us"], 100_000)


@on_ranks(4)
@modes(STATIC_MODES, on=ON_GPU, low_latency_on=ON_GPU)
def test_graph_replays_count_and_the_capture_does_not(env, case):
    dispatcher = make_dispatcher(env, case)
    step = Captured(env, case, dispatcher)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.zeros(1, device=env.device)
        refused = caught(dispatcher.stats)
    warm_up = dispatcher.stats()
    dispatcher.close()
    for seed in (1, 2, 3):
        step.replay(case.but(seed=seed))
    stats, loads = dispatcher.stats(), [_loads(case.but(seed=s), 4, env.rank) for s in (1, 2, 3)]
    assert "capture" in refused.message
    assert stats["tokens_per_expert"] == np.sum(loads, 0).tolist()
    for way in WAYS:
        assert (warm_up[way]["calls"], stats[way]["calls"], stats[way]["host_us"]) == (2, 6, 0)
        assert 0 < stats[way]["transfer_us"] < 60e6
        assert stats[way]["nvlink_bytes"] > 0


@on_ranks(NO_GROUP, "cpu peer")
def test_operations_carry_profiler_ranges(env):
    trips = [Trip(env, STATIC.but(hooks=hooks)).run() for hooks in (False, True)]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for trip in trips:
            trip.run()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    names = ["dispatch", "combine", "combine_backward", "dispatch_backward"]
    names += [f"{name}.{part}" for name in names for part in ("start", "wait")]
    ours = [event.name for event in events if event.name.startswith("ep_layers.")]
    assert ours == [f"ep_layers.{name}" for name in names]


def _record(env, cases, settings):
    settings = settings if env.rank == 0 else {}
    with mock.patch.dict(os.environ, settings), mock.patch.object(routing_recorder, "NUM_CALLS", 2):
        dispatcher = make_dispatcher(env, cases[0])
        return caught(*(Trip(env, case, dispatcher).run for case in cases), dispatcher.check)


@on("cpu peer")
def test_routing_is_recorded_from_a_run(ranks, tmp_path):
    case = Case(tokens=(5, 0, 9), top_k=(2, 3), routing="holes", id_dtype=torch.int32)
    cases, path = [case.but(seed=seed) for seed in range(4)], tmp_path / "routing"
    settings = {"EP_LAYERS_RECORD_ROUTING": str(path), "EP_LAYERS_RECORD_SKIP": "1"}
    for wrong in ({"EP_LAYERS_RECORD_ROUTING": f"{path}/x"}, {"EP_LAYERS_RECORD_SKIP": "-1"}):
        for error in ranks.run(_record, 3, cases, settings | wrong):
            assert error.kind is ep.InvalidInput
            assert next(iter(wrong)) in error.message
    assert ranks.run(_record, 3, cases, settings) == [None] * 3
    recording = read_recording(path)
    assert (recording.num_experts, recording.hidden, recording.num_ranks) == (6, 256, 3)
    for call, case in zip(recording.topk_idx, cases[1:3], strict=True):
        for ids, expected in zip(call, World(case, 3).ids, strict=True):
            assert np.array_equal(ids, expected)
    assert list(tmp_path.iterdir()) == [path]


def test_a_damaged_recording_gives_one_clear_error(tmp_path):
    path, ids = tmp_path / "routing.npz", np.array([[0, 3], [-1, 2]])

    def assert_refused(words):
        with pytest.raises(ep.InvalidInput, match=rf"^cannot read routing .*{words}.*FILE$"):
            read_recording(path)

    assert_refused("No such file")
    write_recording(path, Recording(4, 64, [[ids, ids]]))
    whole, arrays = path.read_bytes(), dict(np.load(path))
    for data in (b"", b"text", whole[:-40], whole.replace(b"\xff" * 4, b"\0" * 4)):
        path.write_bytes(data)
        assert_refused("damaged")
    for words, change in {
        "version 2": {"version": 2},
        "damaged": {"topk_idx": np.array([{}])},  # a pickle
        "integer": {"topk_idx": arrays["topk_idx"] / 2},
        "ids from -1 to 3": {"num_experts": 2},
        "5 experts": {"num_experts": 5},
        "do not fit": {"shapes": arrays["shapes"] * 2**31},
        "0 calls": {"shapes": arrays["shapes"][:0]},
    }.items():
        np.savez(path, **arrays | change)
        assert_refused(words)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("version.npy", b"")
        archive.getinfo("version.npy").file_size = 2**30
    assert_refused("limit")


def _saved_as(path, ids, num_experts, dtype):
    """As another program might save it: compressed, in one type, and in Fortran's order."""
    shapes = np.asfortranarray([[[len(ids) // 2, 2], [0, 3]]], dtype)
    scalars = {"version": np.array(1, dtype), "hidden": np.array(64, dtype)}
    ids = np.array(ids).astype(dtype)
    np.savez_compressed(path, **scalars, num_experts=num_experts, shapes=shapes, topk_idx=ids)
    return path


@pytest.mark.parametrize("dtype", ["u1", "i1", "<u2", ">u2", ">i2", "<u4", ">i4", "<i8", ">u8"])
def test_a_recording_of_any_integer_type_reads_as_a_clean_one(tmp_path, dtype):
    got = read_recording(_saved_as(tmp_path / "a.npz", [0, 127, -1, 2, 5, -1], 128, dtype))
    [[ids, idle]] = got.topk_idx
    assert (got.num_experts, got.hidden, ids.dtype, idle.shape) == (128, 64, np.int32, (0, 3))
    assert ids.tolist() == [[0, 127], [-1, 2], [5, -1]]


def test_a_recording_whose_type_may_have_changed_its_ids_is_refused(tmp_path):
    path = tmp_path / "a.npz"
    assert read_recording(_saved_as(path, [0, 254], 256, "u1")).topk_idx[0][0].max() == 254
    for ids, num_experts, dtype, words in [
        ([0, 255], 256, "u1", "255 may be an expert or -1"),
        ([0, 300], 384, "u1", "uint8, too narrow for 384 experts"),
        ([0, 255], 256, "i1", "int8, too narrow for 256 experts"),
        ([0, 2**32], 8, "u8", "ids from 0 to 4294967296"),
    ]:
        with pytest.raises(ep.InvalidInput, match=words):
            read_recording(_saved_as(path, ids, num_experts, dtype))
