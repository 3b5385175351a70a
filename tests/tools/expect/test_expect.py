import itertools
import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch

from ep_layers.modules.router.config import RouterConfig
from ep_layers.tools.cli import main
from ep_layers.tools.expect import command
from ep_layers.tools.expect.hardware import GPUS, Hardware, identify_gpu
from ep_layers.tools.expect.traffic import Shape, Traffic, judge, predict
from tests.tools.refusals import refusal

FOUR_NODES = (
    "--nodes 4 --gpus-per-node 8 --gpu h100 --nic-gbps 200 --tokens 4096 --hidden 7168 "
    "--top-k 8 --experts 256 --dtype bf16 --measured-us 6881"
)


@pytest.fixture
def expect(capsys):
    def run(flags):
        assert main(["expect", *shlex.split(flags), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_a_reported_run_on_four_nodes(expect):
    report = expect(FOUR_NODES)
    links = report["dispatch_links"]
    assert (report["version"], report["bottleneck"]) == (1, "network")
    assert report["efficiency"] == pytest.approx(0.92, abs=0.01)
    assert report["efficiency"] == report["dispatch_floor_us"] / 6881
    assert report["verdict"].startswith("expected")
    assert links["network"]["wire_bytes"] == pytest.approx(159e6, rel=0.005)
    # What DeepEP printed for that run.
    assert links["network"]["logical_gb_per_s"] == pytest.approx(30.80, rel=0.01)
    assert links["nvlink"]["logical_gb_per_s"] == pytest.approx(61.85, rel=0.01)

    report = expect(f"{FOUR_NODES} --nic-gbps 400")
    assert report["efficiency"] == pytest.approx(0.46, abs=0.01)
    assert report["verdict"].startswith("slow") and "185 Gb/s per GPU" in report["verdict"]


def test_the_text_shows_wire_beside_logical(capsys):
    assert main(["expect", *FOUR_NODES.split()]) == 0
    out = capsys.readouterr().out
    row = next(line for line in out.splitlines() if line.startswith("network"))
    assert row.split() == ["network", "159", "25", "6367", "23.1", "212", "30.8"]
    assert "dispatch: expected: the network sets a floor of 6367 µs, which is 0.93" in out


def count_copies(routes, nodes, per_node, experts, transport):
    """Follow each token hop by hop, from every node. Returns its mean copies on each link."""
    num_ranks = nodes * per_node
    network = nvlink = 0
    for node, (token, chosen) in itertools.product(range(nodes), enumerate(routes.tolist())):
        home = node * per_node + token % per_node
        ranks = {expert // (experts // num_ranks) for expert in chosen}
        if transport == "collective":
            hops = {(home, rank) for rank in ranks}
        else:
            relays = {rank: rank - rank % per_node + home % per_node for rank in ranks}
            hops = {hop for rank, via in relays.items() for hop in [(home, via), (via, rank)]}
        network += sum(a // per_node != b // per_node for a, b in hops)
        nvlink += sum(a // per_node == b // per_node and a != b for a, b in hops)
    return network / len(routes) / nodes, nvlink / len(routes) / nodes


@pytest.mark.parametrize(
    ("nodes", "per_node", "experts", "top_k", "groups", "top_groups", "score"),
    [
        (1, 8, 64, 8, 1, 1, "softmax"),
        (4, 8, 256, 8, 1, 1, "softmax"),
        (3, 2, 6, 6, 1, 1, "softmax"),
        (8, 1, 8, 2, 1, 1, "softmax"),
        (8, 8, 256, 8, 8, 4, "softmax"),
        (8, 8, 256, 8, 8, 4, "sigmoid"),
        (2, 2, 160, 6, 8, 3, "softmax"),
        (4, 4, 64, 4, 4, 1, "softmax"),
        (3, 2, 120, 6, 5, 2, "softmax"),  # groups that straddle ranks and nodes
    ],
)
def test_the_model_matches_the_layers_router(
    nodes, per_node, experts, top_k, groups, top_groups, score
):
    config = RouterConfig(experts, top_k, score, num_groups=groups, top_groups=top_groups)
    logits = torch.randn(4096, experts, generator=torch.Generator().manual_seed(0))
    routes = config.choose(logits, None)
    for transport in "forwarding", "collective":
        shape = Shape(10, 50, top_k, experts, "bf16", "normal", groups, top_groups, transport)
        got = predict(Hardware("h100", nodes, per_node, 400), shape)
        network, nvlink = count_copies(routes, nodes, per_node, experts, transport)
        assert got.dispatch.network / 1000 == pytest.approx(network, rel=0.015, abs=0.02)
        assert got.dispatch.nvlink / 1000 == pytest.approx(nvlink, rel=0.015, abs=0.02)
        assert got.combine == got.dispatch


def test_fp8_shrinks_dispatch_alone(expect):
    plain, fp8 = (expect(f"{FOUR_NODES} --hidden 200 --dtype {dtype}") for dtype in ("bf16", "fp8"))
    assert fp8["dispatch_floor_us"] / plain["dispatch_floor_us"] == pytest.approx(208 / 400)
    assert fp8["combine_floor_us"] == plain["combine_floor_us"]


def test_deep_ep_counts_every_route_in_low_latency_mode(expect):
    # DeepEP publishes 39 GB/s for both of these times.
    report = expect(
        "--nodes 16 --gpu h800 --nic-gbps 400 --mode low-latency --dtype fp8 "
        "--measured-us 192 --measured-combine-us 369"
    )
    for name in "dispatch_links", "combine_links":
        assert report[name]["network"]["logical_gb_per_s"] == pytest.approx(39.5, abs=0.5)
    assert report["combine_efficiency"] == report["combine_floor_us"] / 369


@pytest.mark.parametrize(
    ("flags", "bottleneck", "floor_us"),
    [
        ("--gpus-per-node 1", "memory", 9 * 4096 * 14336 / 3350e3),
        ("--gpus-per-node 8 --experts 8 --gpu H800", "nvlink", 7 * 4096 * 14336 / 200e3),
        (
            "--nodes 2 --gpus-per-node 4 --experts 8 --nic-gbps 100",
            "network",
            4096 * 14336 / 12.5e3,
        ),
    ],
)
def test_each_link_can_set_the_floor(expect, flags, bottleneck, floor_us):
    report = expect(flags)
    assert (report["bottleneck"], report["efficiency"]) == (bottleneck, None)
    assert report["dispatch_floor_us"] == pytest.approx(floor_us)


@pytest.mark.parametrize(
    ("floor_us", "measured_us", "word"),
    [
        (1000, 500, "impossible"),
        (1000, 1100, "expected"),
        (1000, 1600, "fair"),
        (1000, 4000, "slow"),
        (1, 15, "expected"),
        (1, 150, "slow"),
    ],
)
def test_verdicts(floor_us, measured_us, word):
    verdict = judge(Hardware("h100"), Traffic(nvlink=floor_us * 450e3), measured_us)
    assert verdict.text.startswith(f"{word}: NVLink")


def test_gpus_are_known_by_their_device_names():
    names = {
        "NVIDIA A100-SXM4-80GB": "a100",
        "NVIDIA A100-SXM4-40GB": "a100-40gb",
        "NVIDIA H100 80GB HBM3": "h100",
        "NVIDIA H20": "h20",
        "NVIDIA H20-3e": "h20-3e",
        "NVIDIA H200": "h200",
        "NVIDIA GB200": "gb200",
        "NVIDIA B300 SXM6 AC": "b300",
        "NVIDIA A100 80GB PCIe": None,
        "NVIDIA H200 NVL": None,
        "NVIDIA GH200 480GB": None,
        "NVIDIA RTX A1000": None,
    }
    assert {name: identify_gpu(name) for name in names} == names
    assert [identify_gpu(key) for key in GPUS] == list(GPUS)


def test_the_examples_run(expect, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(Path(__file__).parents[2] / "stored/routing-1.npz", "routing.npz")
    for line in command.EXAMPLES.splitlines()[1:]:
        assert expect(line.removeprefix("  ep-layers expect"))["dispatch_floor_us"] > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--nodes 0", "--nodes: expected a whole number above 0"),
        ("--tokens -5", "--tokens: expected a whole number above 0"),
        (f"--hidden {10**400}", "--hidden: expected at most 1048576"),
        ("--nodes 2", "give --nic-gbps"),
        ("--nodes 2 --nic-gbps 0", "--nic-gbps: expected a number"),
        ("--measured-us nan", "--measured-us: expected a number"),
        ("--measured-us 6.9ms", "got '6.9ms'"),
        ("--gpu '\x1b[2Jv100\n'", "must be one of a100,"),
        ("--dtype int4", "invalid choice: 'int4'"),
        ("--experts 100", "multiple of the 8 ranks"),
        ("--experts 8 --top-k 9", "--top-k is 9"),
        ("--max-tokens 100", "cannot be below --tokens, 4096"),
        ("--nodes 2 --nic-gbps 400 --transport peer", "serves one node"),
        ("--nodes 2 --nic-gbps 400 --transport nvshmem", "needs --mode low_latency"),
        ("--groups 8", "give both or neither"),
        ("--groups 7 --top-groups 2", "must divide --experts"),
        ("--groups 8 --top-groups 9", "from 1, to hold 8 routes, to --groups, 8"),
        ("--groups 64 --top-groups 1", "must be from 2"),
        ("'--what\n'", "unrecognized arguments"),
    ],
)
def test_impossible_arguments_get_one_line(capsys, flags, message):
    assert message in refusal(capsys, "expect", *shlex.split(flags))
