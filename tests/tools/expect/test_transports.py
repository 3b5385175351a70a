"""What `expect` says of a transport, against what a Dispatcher does."""

import contextlib
import io
import json
from pathlib import Path

import pytest
import torch

import ep_layers as ep
from ep_layers.tools.cli import main
from tests.backends import on

GUIDE = Path(__file__).parents[3] / "docs/guides/nodes.md"
TOKENS, HIDDEN, TOP_K, EXPERTS = 96, 1024, 2, 8
SHAPE = f"--tokens {TOKENS} --hidden {HIDDEN} --top-k {TOP_K} --experts {EXPERTS}"
STATIC = {"max_tokens_per_rank": 128, "max_recv_rows": 1024}
CALLS = {  # flags, and the same as a Dispatcher's options
    "": {},
    "--max-tokens 128": STATIC,
    "--mode low_latency --dtype fp8": {
        "mode": "low_latency",
        "max_tokens_per_rank": TOKENS,
        "quantization": "fp8_block128",
    },
    "--transport collective": {"transport": "collective"},
    "--transport collective --max-tokens 128": {"transport": "collective", **STATIC},
}


def expect(flags):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(["expect", "--nic-gbps=400", *flags.split(), "--json"]) == 0
    return json.loads(out.getvalue())


def _sent(env):
    torch.manual_seed(env.rank)
    weights, ids = torch.rand(TOKENS, EXPERTS).topk(TOP_K)
    found = []
    for options in CALLS.values():
        dispatcher = ep.Dispatcher(EXPERTS, env.group, ranks_per_node=2, **options)
        got = dispatcher.dispatch(torch.ones(TOKENS, HIDDEN).bfloat16(), ids, weights)
        dispatcher.combine(got.tokens, got.plan)
        found.append((dispatcher.transport, dispatcher.stats()))
    return found


@on("cpu")
def test_the_transport_and_its_bytes_are_a_dispatchers(ranks):
    for flags, by_rank in zip(CALLS, zip(*ranks.run(_sent, 4), strict=True), strict=True):
        report = expect(f"--nodes 2 --gpus-per-node 2 {SHAPE} {flags}")
        assert report["transport"] == by_rank[0][0], flags
        for name in "dispatch", "combine":
            sent = sum(stats[name]["network_bytes"] for _, stats in by_rank) / 4
            modelled = report[f"{name}_links"]["network"]["wire_bytes"]
            assert sent == pytest.approx(modelled, rel=0.08), flags  # headers, routes and chance
            assert bool(report[f"{name}_padding_bytes"]) == ("max" in flags or "low" in flags)


def test_padding_is_all_that_static_shapes_add():
    for transport in "forwarding", "collective":
        flags = f"--nodes 4 --tokens 100 --transport {transport}"
        dynamic, static = expect(flags), expect(f"{flags} --max-tokens 128")
        sizes = [each["combine_links"]["network"]["wire_bytes"] for each in (dynamic, static)]
        assert sizes[1] == (3 if transport == "forwarding" else 24) * 128 * 14336
        assert static["combine_padding_bytes"] == pytest.approx(sizes[1] - sizes[0], abs=1)


def test_the_nvshmem_path_is_forwarding():
    usual, nvshmem = (
        expect(f"--nodes 4 --mode low_latency {f}") for f in ("", "--transport nvshmem")
    )
    for key in "dispatch_links", "combine_links", "dispatch_estimate_us":
        assert nvshmem[key] == usual[key]


def test_measured_fixed_costs_enter_the_estimate_and_the_verdict():
    flags = "--nodes 2 --measured-us 4000"
    low, high = expect(f"{flags} --fixed-us 100 50"), expect(f"{flags} --fixed-us 3100 60")
    assert high["dispatch_estimate_us"] - low["dispatch_estimate_us"] == pytest.approx(3000)
    assert high["combine_estimate_us"] - low["combine_estimate_us"] == pytest.approx(10)
    links = {link: each["floor_us"] for link, each in low["dispatch_links"].items()}
    exposed = links["nvlink"] / low["chunks"]
    assert low["dispatch_estimate_us"] == pytest.approx(100 + links["network"] + exposed)
    assert low["verdict"].startswith("slow") and high["verdict"].startswith("expected")


def derived_rows():
    """The start of each row of the guide's tables."""
    for nodes in 2, 4, 8:
        flags, names = f"--nodes {nodes} --gpu h800 --dtype fp8", ("dispatch", "combine")
        normal = expect(f"{flags} --groups {nodes} --top-groups {min(nodes, 4)}")
        for report in normal, expect(f"{flags} --mode low_latency"):
            times = [report[f"{name}_estimate_us"] for name in names]
            cells = [times, [report[f"{name}_fixed_us"] for name in names]]
            if report is normal:
                sizes = [report[f"{name}_links"]["network"]["logical_bytes"] for name in names]
                cells.append([size / us / 1e3 for size, us in zip(sizes, times, strict=True)])
            yield f"| {nodes} | " + " | ".join(f"{a:.0f}, {b:.0f}" for a, b in cells) + " |"


def test_the_guides_derived_tables_are_current():
    text = GUIDE.read_text()
    assert [row for row in derived_rows() if row not in text] == []
