"""A recorded routing goes from a layer that lends to `bench` and `expect`."""

import json
import os
from unittest import mock

import numpy as np
import pytest

from ep_layers.routing_trace import Recording, read_recording, write_recording
from ep_layers.tools import cli
from ep_layers.transport.group import routing_recorder
from tests.backends import on, on_ranks
from tests.modules.lending.skewed import Skewed
from tests.tools.bench.benches import QUICK, bench, text_of
from tests.tools.refusals import refusal


def record(path, tokens, share):
    """Two calls of two ranks. In the second, that share of the tokens name expert 0 twice."""
    even = (np.arange(2 * tokens, dtype=np.int32) % 4).reshape(tokens, 2)
    skewed = even.copy()
    skewed[: int(share * tokens)] = 0
    write_recording(path, Recording(4, 16, [[even, even], [skewed, skewed]]))


@on_ranks(2, "cpu")
def test_a_layer_that_lends_records_its_routers_routes(env, tmp_path):
    path = tmp_path / "routing.npz"
    with (
        mock.patch.dict(os.environ, EP_LAYERS_RECORD_ROUTING=str(path)),
        mock.patch.object(routing_recorder, "NUM_CALLS", 2),
    ):
        trial = Skewed(env, tokens=(40, 9))
        for step in 0, 1:
            trial.run(step)
            trial.assert_relieved()
    recording = read_recording(path)
    assert (recording.num_experts, recording.hidden) == (6, trial.hidden)
    for step, call in enumerate(recording.topk_idx):
        assert call[env.rank].tolist() == trial.inputs(env.rank, step)["ids"].tolist()


@on("cpu peer")
def test_bench_replays_with_and_without_lending(ranks, tmp_path):
    record(path := tmp_path / "routing.npz", 2000, 1)
    flags = "--routing", path, "--redundant-experts", 1, "--width", 8, "--no-collective"
    got = bench(ranks, 2, *flags, *QUICK)
    without, lending = got["results"][0]["lending"]["rows"]
    assert (without["busiest_rank_load"], lending["busiest_rank_load"]) == (1.5, 1)
    assert (without["slot_bytes"], lending["slot_bytes"]) == (0, 3 * 16 * 8 * 2)
    assert without["lent_bytes"] == 0 and lending["lent_bytes"] > 1.5 * lending["slot_bytes"]
    assert lending["over_without"] == lending["step_us"] / without["step_us"]
    assert "I=8, redundant_experts=1" in text_of(got)


def expect(capsys, path, *flags):
    assert cli.main(["expect", "--routing", str(path), "--hidden=2048", *flags]) == 0
    return capsys.readouterr().out


def test_expect_says_whether_lending_would_pay(capsys, tmp_path):
    record(path := tmp_path / "routing.npz", 40_000, 1)
    got = json.loads(expect(capsys, path, "--width=768", "--redundant-experts=2", "--json"))
    lending, size = got["lending"], 3 * 2048 * 768
    assert (got["hardware"]["gpus_per_node"], got["shape"]["experts"]) == (2, 4)
    assert [lending[key] for key in ("load_before", "load_after", "copies")] == [1.5, 1, 0.5]
    assert (lending["slot_bytes"], lending["lent_bytes"]) == (4 * size, 3 * size)
    saved = 40_000 * 6 * size / 600e6 - 0.5 * 6 * size / 351e3 - 150
    assert lending["pays"] and lending["saved_us"] == pytest.approx(saved)
    assert "it would pay" in expect(capsys, path)
    assert "cost about as much" in expect(capsys, path, "--tflops=1e6")
    assert "no expert would be lent" in expect(capsys, path, "--nodes=2", "--nic-gbps=400")
    record(path, 40_000, 0.01)
    assert "no expert would be lent" in expect(capsys, path)


def test_flags_that_cannot_be_met_are_refused(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    record("r.npz", 4, 1)
    for arguments, message in [
        ("expect --redundant-experts 2", "needs --routing FILE"),
        ("expect --routing r.npz --experts 256", "--experts is 256, but 'r.npz' gives 4"),
        ("expect --routing r.npz --nodes 3", "must divide the 2 ranks"),
        ("expect --routing r.npz --mode low_latency", "low-latency calls do not lend"),
        ("expect --routing none.npz", "cannot read routing"),
        ("bench --device=cpu --width 8", "without --redundant-experts"),
        ("bench --device=cpu --layer --redundant-experts 2", "does not go with --layer"),
        ("bench --device=cpu --redundant-experts 4000", "lower it to 2048"),
    ]:
        assert message in refusal(capsys, *arguments.split())
