"""Each fault is planted on one rank, and the report must name it."""

import contextlib
import json
import os
import signal
import time
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch

from ep_layers import Dispatcher
from ep_layers.routing_trace import Recording, write_recording
from ep_layers.tools.bench import run
from ep_layers.tools.bench.harness import liveness
from ep_layers.tools.bench.harness.ranks import BenchRanks
from ep_layers.transport.group.store import Store
from tests.backends import on
from tests.tools.bench.benches import QUICK, bench, bench_on_rank, text_of
from tests.tools.commands import EP_LAYERS, python


def before(rank, owner, name, action, env):
    """On that rank, `action(keywords)` precedes each call of the method."""
    if env.rank != rank:
        return contextlib.nullcontext()
    original = getattr(owner, name)

    def method(*args, **keywords):
        action(keywords)
        return original(*args, **keywords)

    return mock.patch.object(owner, name, method)


def other_version(env):
    software = run.read_software() | {"ep_layers": "0.0.1" if env.rank == 2 else "0.1.0"}
    return mock.patch.object(run, "read_software", lambda: software)


def other_shape(env):
    return contextlib.nullcontext(["--hidden", 64] if env.rank == 0 else [])


@on("cpu")
@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (other_version, "rank 2 has ep_layers version 0.0.1, but rank 0 has ep_layers version 0.1"),
        (other_shape, "rank 0 has --hidden 64, but rank 1 has --hidden 32"),
    ],
)
def test_a_rank_that_differs_is_named(ranks, plant, message):
    for status, _ in ranks.run(bench_on_rank, 3, ["--hidden", 32], plant):
        assert status.startswith(f"RankMismatch: {message}")


def _halt(number, path, _):
    path.write_text(str(os.getpid()))
    os.kill(os.getpid(), number)


def _lose_rank_1(env, number, owner, name, path):
    """Rank 0 ends the stopped process afterwards, as a launcher would."""
    plant = partial(before, 1, owner, name, partial(_halt, number, path))
    arguments = ["--tokens", 8, "--hidden", 32, "--timeout", 3, "--json", *QUICK]
    with mock.patch.multiple(liveness, _POLL_SECONDS=0.1, _ROLL_CALL_SECONDS=1.5):
        outcome = bench_on_rank(env, arguments, plant)
    if env.rank == 0 and number == signal.SIGSTOP:
        os.kill(int(path.read_text()), signal.SIGKILL)
    return outcome


@on("cpu")
@pytest.mark.parametrize(
    ("number", "owner", "name"),
    [(signal.SIGSTOP, Dispatcher, "combine"), (signal.SIGKILL, BenchRanks, "synchronize")],
)
def test_a_stopped_or_killed_rank_is_named(ranks, tmp_path, number, owner, name):
    with ranks.throwaway(3) as doomed:
        outcomes = doomed.run_to_exit(_lose_rank_1, 3, number, owner, name, tmp_path / "pid")
    message = "rank 1 of 3 stopped, died"
    assert all(outcomes[rank].value[0].startswith(f"RanksLost: {message}") for rank in (0, 2))
    got = json.loads(outcomes[0].value[1])
    assert not got["ok"] and f"FAILED: {message}" in text_of(got)


def _sleep_2_ms(_):
    time.sleep(0.002)


def _quarter_of_the_sms(keywords):
    keywords["num_sms"] //= 4


def causes_on_8_ranks(ranks, *arguments, plant=None):
    got = bench(ranks, 8, "--no-collective", "--repeats", 1, *arguments, plant=plant)
    print(text_of(got))
    assert {result["ep_layers"]["transport"] for result in got["results"]} == {"peer"}
    causes = [cause for result in got["results"] for cause in result["diagnosis"]["causes"]]
    return [(cause["kind"], cause["ranks"]) for cause in causes], text_of(got)


@on("peer")
@pytest.mark.alone
@pytest.mark.parametrize(
    ("plant", "cause"),
    [
        (partial(before, 5, Dispatcher, "dispatch", _sleep_2_ms), ("late_rank", [5])),
        (partial(before, 2, Dispatcher, "__init__", _quarter_of_the_sms), ("slow_rank", [2])),
    ],
    ids=["late", "few SMs"],
)
def test_a_slow_rank_is_named(ranks, plant, cause):
    assert causes_on_8_ranks(ranks, "--sms", 16, plant=plant)[0] == [cause]


@on("peer")
def test_a_hot_expert_is_named_and_its_rank_is_not_blamed(ranks, tmp_path):
    calls = np.random.default_rng(0).integers(-1, 256, (2, 8, 4096, 8), dtype=np.int32)
    calls[..., 0] = 100
    write_recording(tmp_path / "hot.npz", Recording(256, 7168, list(map(list, calls))))
    causes, text = causes_on_8_ranks(ranks, "--routing", tmp_path / "hot.npz")
    assert causes == [("skewed_routing", [3])] and "expert 100 is hot" in text


@on("peer")
@pytest.mark.parametrize("flags", ["--tokens 4096 16", "--mode low_latency --tokens 128"])
def test_with_no_fault_no_one_is_blamed(ranks, flags):
    causes, text = causes_on_8_ranks(ranks, *flags.split())
    assert causes == [] and "No slow rank" in text


@pytest.mark.gpu
def test_forwarding_is_swept_and_traced():
    layout = "--ranks", 4, "--ranks-per-node", 2, "--tokens", 2048, "--sweep", "--sms", 2, 4
    out, _ = python(*EP_LAYERS, "bench", *layout, "--no-collective", "--json", *QUICK)
    [result] = json.loads(out)["results"]
    assert result["ep_layers"]["transport"] == "forwarding", out
    assert [row["sms"] for row in result["sweep"]["rows"]] == [2, 4], out
    for part in result["pipeline"]["dispatch"], result["pipeline"]["combine"]:
        assert part["chunks"] > 1 and 0 <= part["hidden_fraction"] < 1, out


def test_a_rank_that_is_behind_is_told_from_one_that_is_gone():
    store = torch.distributed.HashStore()
    checks = [liveness.LivenessCheck(Store(store, rank, 3)) for rank in range(3)]
    checks[0].num_gathers = checks[2].num_gathers = 1
    assert checks[0].who_is_lost(or_behind=False) is None
    assert checks[0].who_is_lost(or_behind=True).startswith("rank 1 of 3 did not arrive in time")
    checks[1].stop()
    assert checks[0].who_is_lost(or_behind=True).startswith("rank 1 of 3 stopped")
    checks[0].stop()  # the first finding stands
    assert checks[2].who_is_lost(or_behind=True).startswith("rank 1 of 3 stopped")
    checks[2].stop()
