"""Recorded routing, the bytes across nodes, and the plot."""

import sys

import numpy as np
import pytest

from ep_layers.routing_trace import Recording, write_recording
from ep_layers.tools.bench.report.plot import draw
from tests.backends import on
from tests.tools.bench.benches import QUICK, bench, text_of
from tests.tools.refusals import refusal

NUM_EXPERTS, HIDDEN = 8, 2048


def record(path):
    """Four ranks of unlike shapes, with holes and repeats. Expert 5 is hot in the second call."""
    rng = np.random.default_rng(0)
    shapes = [(40, 3), (0, 3), (33, 2), (40, 3)]
    calls = [[rng.integers(-1, NUM_EXPERTS, s, dtype=np.int32) for s in shapes] for _ in range(2)]
    for ids in calls[1]:
        ids[:, :2] = 5
    write_recording(path, Recording(NUM_EXPERTS, HIDDEN, calls))
    return calls


@on("cpu")
def test_a_recording_is_replayed_across_nodes_and_drawn(ranks, tmp_path):
    path, picture = tmp_path / "$a_$b [red]\x1b.npz", tmp_path / "bench.png"
    calls = record(path)
    options = "--transport", "forwarding", "--ranks-per-node", 2, "--sweep", "--plot", picture
    got = bench(ranks, 4, "--routing", path, "--quantization=fp8_block128", *options, *QUICK)
    [result] = got["results"]
    assert list(result["case"].values())[:4] == [40, HIDDEN, 3, NUM_EXPERTS]

    traffic, crossings = np.zeros((4, 4)), {"ep_layers": 0, "collective": 0}
    for source, ids in (pair for call in calls for pair in enumerate(call)):
        for token in ids:
            targets = {expert // 2 for expert in token if expert >= 0}
            traffic[source, list(targets)] += 1 / len(calls)
            remote = [rank for rank in targets if rank // 2 != source // 2]
            crossings["ep_layers"] += bool(remote)
            crossings["collective"] += len(remote)
    diagnosis, num_tokens = result["diagnosis"], len(calls) * 113
    assert diagnosis["traffic"] == traffic.tolist()
    assert diagnosis["remote_nodes_per_token"] == pytest.approx(crossings["ep_layers"] / num_tokens)
    for name, count in crossings.items():
        assert min(result[name]["planning_us"], result[name]["combine_fixed_us"]) > 0
        for operation in "dispatch", "combine":
            rows = result[name][f"{operation}_network_rows_per_token"]
            assert count <= rows * num_tokens < 1.1 * count
    assert [node["ranks"] for node in diagnosis["nodes"]] == [[0, 1], [2, 3]]
    assert len(diagnosis["links"]) == 8
    for rank in diagnosis["per_rank"]:
        assert min(*rank["dispatch"].values(), *rank["combine"].values()) > 0
    assert [(c["kind"], c["ranks"]) for c in diagnosis["causes"]] == [("skewed_routing", [2])]

    text = text_of(got)
    for words in "expert 5 is hot", "node 1 on", "network rows per token", "sweep skipped", "[red]":
        assert words in text
    assert "fixed cost" in text
    assert "\x1b" not in text
    assert picture.read_bytes().startswith(b"\x89PNG")

    rows = [{"sms": sms, "dispatch_us": 80 / sms, "combine_us": 90 / sms} for sms in (4, 8)]
    result["sweep"] = {"rows": rows, "best_sms": 8}
    assert "Set num_sms=8" in text_of(got)
    dispatch, _, matrix, sweep, _ = draw(got).subfigs[0].axes
    waits = [rank["dispatch"]["wait_us"] for rank in diagnosis["per_rank"]]
    assert [bar.get_height() for bar in dispatch.containers[1]] == pytest.approx(waits)
    assert matrix.images[0].get_array().tolist() == diagnosis["traffic"]
    assert list(sweep.lines[0].get_ydata()) == [20, 10]


def test_bad_recordings_and_plots_are_refused_before_any_rank_starts(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    record(tmp_path / "good.npz")
    (tmp_path / "cut.npz").write_bytes((tmp_path / "good.npz").read_bytes()[:-40])
    nothing = np.full((3, 2), -1, np.int32)
    write_recording(tmp_path / "idle.npz", Recording(8, 8, [[nothing]]))
    write_recording(tmp_path / "wide.npz", Recording(16, 8, [[nothing] * 16]))
    for arguments, message in [
        ("--routing skewd", "is no file, and no pattern"),
        ("--routing cut.npz", "cut.npz"),
        ("--routing idle.npz", "holds no route"),
        ("--routing wide.npz", "pass --ranks 16"),
        ("--routing good.npz --ranks 2", "recorded on 4 ranks, but this run has 2"),
        ("--routing good.npz --experts 16", "--experts is 16, but 'good.npz' was recorded with 8"),
        ("--routing good.npz --suite", "does not go with --routing FILE"),
        ("--routing good.npz --output good.npz", "different files"),
        ("--plot missing/bench.png", "cannot write"),
        ("--plot bench.txt", "must end in"),
    ]:
        assert message in refusal(capsys, "bench", "--device=cpu", *arguments.split())
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "needs matplotlib" in refusal(capsys, "bench", "--plot", "bench.png")
