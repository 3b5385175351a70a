import json
from dataclasses import asdict, replace
from unittest import mock

import pytest
import torch

from ep_layers.tools.bench.baselines import deep_ep
from ep_layers.tools.bench.harness.ranks import WrongResult, short_gpu_name
from ep_layers.tools.bench.harness.workload import draw_routes
from ep_layers.tools.bench.report.results import add_ratios
from tests.backends import on
from tests.tools.bench.benches import CASE, QUICK, bench, fake_gpu, text_of, workload
from tests.tools.commands import EP_LAYERS, python, python_process
from tests.tools.refusals import refusal


def failing_baseline(env):
    """On rank 1 alone, it gives a wrong result for the first shape and fails on the second."""

    def measure(name, session, case):
        if env.rank == 1:
            raise WrongResult("wrong rows") if case.tokens == 4 else OSError("broken")
        session.timer.time_us(lambda: None)

    return mock.patch.object(deep_ep, "measure_normal", measure)


def test_the_suite_runs_on_cpu(tmp_path):
    output = tmp_path / "report.json"
    options = ("--device", "cpu", "--suite", "--tokens", 16, "--json", "--output", output)
    out, err = python(*EP_LAYERS, "bench", *options, *QUICK)
    got = json.loads(out)
    assert got == json.loads(output.read_text())
    assert (got["version"], got["ok"], got["hardware"]) == (1, True, "2 ranks on CPU with gloo")
    assert [tuple(result["case"].values()) for result in got["results"]] == [
        (16, 256, 2, 8, "bf16", "uniform", None),
        (4, 256, 2, 8, "bf16", "uniform", None),
        (40, 256, 2, 8, "bf16", "uniform", None),
        (16, 4096, 2, 2, "bf16", "uniform", None),
        (16, 2048, 8, 32, "bf16", "uniform", None),
        (16, 256, 2, 8, "bf16", "skewed", None),
    ]
    for result in got["results"]:
        ours = result["ep_layers"]
        assert ours["transport"] == "collective"
        assert min(ours["dispatch_us"], ours["combine_us"], ours["planned_dispatch_us"]) > 0
    assert err.count(", ep_layers: dispatch") == 6 and "T=16 H=256 K=2 E=8 bf16 skewed, " in err
    assert got["results"][3]["ranks_per_token"] == 2
    assert got["results"][5]["busiest_rank_load"] == 2
    assert [(entry["case"]["tokens"], entry["to_tokens"]) for entry in got["growth"]] == [(4, 40)]


def test_it_runs_under_plain_srun(slurm_step):
    options = ("--device", "cpu", "--tokens", 8, "--dtype", "fp16", "fp32", "--repeats", 1)
    options += ("--quantization", "fp8_block128_pow2", "--hidden", 200, "--ranks-per-node", 1)
    slurm_step(1, 2)
    with python_process(*EP_LAYERS, "bench", *options, OMP_NUM_THREADS="1") as second:
        slurm_step(0, 2)
        out, _ = python(*EP_LAYERS, "bench", *options, OMP_NUM_THREADS="1")
        other, err = second.communicate(timeout=60)
    assert second.returncode == 0, err
    assert out.count("2 ranks on CPU") == 1 and "ranks on CPU" not in other
    assert out.count("ep_layers  collective") == out.count("as FP8") == 2
    assert "node 1 on" in out


@on("cpu")
def test_a_failing_baseline_leaves_our_figures(ranks):
    options = "--tokens", 4, 5, 6, "--hidden=8", "--against=deep_ep", *QUICK
    got = bench(ranks, 2, *options, plant=failing_baseline, status=1)
    assert not got["ok"]
    assert all(result["ep_layers"]["combine_us"] > 0 for result in got["results"])
    assert [result.get("deep_ep") for result in got["results"]] == [
        {"error": "rank 1: WrongResult: wrong rows"},
        {"error": "rank 1: OSError: broken"},
        None,
    ]


@on("cpu")
def test_the_gpu_paths_and_both_buffers_run_on_a_fake_gpu(ranks):
    flags = "--tokens=16", "--hidden=256", "--experts=8", "--top-k=2", "--against=deep_ep"
    got = bench(ranks, 2, *flags, "--sweep", "--sms", 4, 8, *QUICK, plant=fake_gpu)
    [result] = got["results"]
    assert result["ep_layers"]["peak_bytes"] == 2 << 20 and result["sweep"]["best_sms"] == 4
    assert {result[name]["combine_us"] for name in ("ep_layers", "buffer", "deep_ep")} == {4000}
    assert result["deep_ep"].keys() - result["buffer"].keys() == {
        f"{operation}_chunk_tokens" for operation in ("dispatch", "combine")
    }
    assert "deep_ep without permute" in text_of(got) and "Verdict on combine" in text_of(got)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--ranks 3 --experts 8", "multiple of 3"),
        ("--top-k 9 --experts 8", "--top-k is 9, but --experts is 8"),
        ("--sms 4", "needs a GPU"),
        ("--against deep_ep", "needs a GPU"),
        ("--transport peer", "needs a GPU"),
        ("--layer --ranks 2", "--layer runs on one rank"),
        ("--layer --mode low_latency", "--mode does not go with --layer"),
        ("--layer --against deep_ep", "--against deep_ep does not go with --layer"),
        ("--layer --against megatron", "needs a GPU"),
        ("--layer --top-k 9", "--top-k is 9, but --experts is 8"),
        ("--mode low_latency --profile", "--profile does not go with --mode low_latency"),
        ("--max-tokens 4", "--max-tokens does not go with --mode normal"),
        ("--ranks 4 --ranks-per-node 3", "must divide the 4 ranks"),
        ("--ranks-per-node 1 --against deep_ep", "within one node"),
        ("--layer --sweep", "--sweep does not go with --layer"),
        ("--output .", "cannot write"),
        ("--output missing/report.json", "cannot write"),
    ],
)
def test_bad_arguments_are_refused_before_any_rank_starts(capsys, arguments, message):
    assert message in refusal(capsys, "bench", "--device", "cpu", *arguments.split())


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_the_checks_tell_right_results_from_wrong(dtype):
    work = workload(replace(CASE, dtype=dtype))
    routes = sorted((int(e), t) for t, experts in enumerate(work.topk_idx) for e in experts)
    tokens = torch.tensor([token for _, token in routes])

    stale, rows = work.new_tokens()[tokens], work.new_tokens()[tokens]
    work.check_dispatched("dispatch", rows)
    with_nan = rows.clone()
    with_nan[-1, -1] = torch.nan
    for wrong in (stale, with_nan, rows.roll(1, 0), rows[:-1], rows.double()):
        with pytest.raises(WrongResult):
            work.check_dispatched("dispatch", wrong)

    def combine(rows):
        y = torch.zeros(CASE.tokens, CASE.hidden).index_add(0, tokens, rows.float())
        return y.to(rows.dtype)

    rows = work.new_expert_outputs()
    work.check_combined("combine", combine(rows))
    rows[5] = 0
    with pytest.raises(WrongResult, match=rf"at \[{tokens[5]}, "):
        work.check_combined("combine", combine(rows))


@pytest.mark.parametrize(("routing", "load"), [("uniform", 1), ("skewed", 4)])
def test_rank_0_gets_its_share(routing, load):
    case = replace(CASE, tokens=4096, top_k=8, experts=256, routing=routing)
    routes = draw_routes(case, 8, torch.Generator().manual_seed(0))
    assert (routes < 32).float().mean() * 8 == pytest.approx(load, rel=0.05)
    assert (routes.sort().values.diff() > 0).all()


def test_ratios_follow_from_the_times():
    def result(tokens):
        ours = {"dispatch_us": 2 * tokens, "combine_us": 4 * tokens, "transport": "peer", "sms": 4}
        ours |= {"planned_dispatch_us": 2.2 * tokens, "window_bytes": 100, "peak_bytes": tokens}
        baseline = {"dispatch_us": 6 * tokens, "combine_us": 6 * tokens}
        baseline |= {
            "dispatch_alone_us": 777,
            "combine_alone_us": 888,
            "planned_dispatch_alone_us": 9,
        }
        sizes = {"copy_us": tokens, "moved_bytes": 200_000 * tokens}
        case = asdict(replace(CASE, tokens=tokens))
        return {"case": case, **sizes, "ep_layers": ours, "deep_ep": baseline}

    got = {"benchmark": "normal", "hardware": "8 ranks sharing one H100", "torch": "2", "ok": True}
    got["results"] = [result(1000), result(100)]
    add_ratios(got)
    ours, baseline = got["results"][0]["ep_layers"], got["results"][0]["deep_ep"]
    assert (ours["dispatch_over_copy"], ours["combine_over_copy"]) == (2, 4)
    assert (ours["dispatch_gb_per_s_per_sm"], ours["combine_gb_per_s_per_sm"]) == (25, 12.5)
    assert ours["planning_overhead"] == pytest.approx(0.1)
    assert (baseline["dispatch_over_ours"], baseline["combine_over_ours"]) == (3, 1.5)
    assert (got["growth"][0]["combine"], got["growth"][0]["memory"]) == (10, 5.5)

    text = text_of(got)
    for cell in ("sharing one H100", "25.0, 12.5", "2200 (+10%)", "3.00, 1.50", "777, 888"):
        assert cell in text


@pytest.mark.parametrize(
    ("name", "short"),
    [("NVIDIA H100 80GB HBM3", "H100"), ("NVIDIA A100-SXM4-80GB", "A100-SXM4"), ("B300", "B300")],
)
def test_gpu_names_are_short(name, short):
    assert short_gpu_name(name) == short


@pytest.mark.gpu
def test_the_peer_kernels_are_measured_beside_the_collective_transport():
    options = ("--ranks", 2, "--transport", "peer", "--tokens", 128, "--hidden", 512, "--sms", 4)
    out, err = python(*EP_LAYERS, "bench", *options, "--timeout", 20, "--json", *QUICK)
    [result] = json.loads(out)["results"]
    ours = result["ep_layers"]
    assert (ours["transport"], ours["sms"]) == ("peer", 4), out + err
    assert ours["window_bytes"] >= 128 * 512 * 2, out
    assert ours["peak_bytes"] >= 128 * 8 * 512 * 2, out
    assert result["collective"]["transport"] == "collective", out


@pytest.mark.gpu
@pytest.mark.parametrize("hidden", [100, 7168, 9000])
def test_the_baselines_permutation_groups_by_expert_and_sums_back(hidden):
    pytest.importorskip("triton")
    from ep_layers.tools.bench.baselines.permute import Permutation

    experts = torch.tensor([[1, -1, 0], [-1, -1, -1], [-1, 0, 2]], device="cuda")
    tokens = torch.randn(3, hidden, device="cuda").bfloat16()
    permutation = Permutation(experts)
    assert torch.equal(permutation.permute(tokens), tokens[[0, 2, 0, 2]])
    rows = torch.randn(4, hidden, device="cuda").bfloat16()
    sums = torch.stack([rows[0] + rows[2], torch.zeros_like(rows[0]), rows[1] + rows[3]])
    assert torch.equal(permutation.unpermute(rows), sums)
