import pytest

from ep_layers.tools.bench.report.results import add_ratios
from tests.backends import on
from tests.tools.bench.benches import QUICK, bench, fake_gpu, text_of
from tests.tools.refusals import refusal


@on("cpu")
@pytest.mark.parametrize(("flags", "plant"), [([], None), (["--sms=4", "--shape=small"], fake_gpu)])
def test_it_runs_on_cpu_and_on_a_fake_gpu(ranks, flags, plant):
    got = bench(ranks, 2, "--overlap", "--tokens", 24, "--chunks", 3, *flags, *QUICK, plant=plant)
    [result] = got["results"]
    assert (got["benchmark"], got["num_ranks"], got["ok"]) == ("overlap", 2, True)
    rows = result["overlap"]["rows"]
    assert [(row["pass"], row["transfer"]) for row in rows] == [
        (way, name) for way in ("forward", "backward") for name in ("dispatch", "combine")
    ]
    assert list(result["late_peer"]) == ["normal", "low_latency"]
    assert len(result["host"]) == 5
    assert [row["chunk_rows_bytes"] for row in result["chunks"]["rows"]] == [6144, 2048]

    rows[0] |= {"compute_us": 1000, "communication_us": 400, "both_us": 1100, "all_sms_us": 880}
    rows[0]["unlimited_us"] = 1320
    for row, forward, step in zip(result["chunks"]["rows"], (5, 8), (20, 19), strict=True):
        row |= {"forward_peak_bytes": forward << 20, "step_peak_bytes": step << 20}
    add_ratios(got)
    assert [row["added_peak_bytes"] for row in result["chunks"]["rows"]] == [0, 3 << 20]
    [line] = [line for line in text_of(got).splitlines() if "dispatch, forward" in line]
    assert line.split()[-4:] == ["75%", "1.25", "1.50", str(plant is None)]


@pytest.mark.parametrize("flags", ["--overlap --layer", "--overlap --suite", "--chunks 2"])
def test_flags_that_would_be_ignored_are_refused(capsys, flags):
    assert "does not go with" in refusal(capsys, "bench", *flags.split())
