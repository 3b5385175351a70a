import contextlib
import copy
import json
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from ep_layers.tools.bench.baselines import megatron
from ep_layers.tools.bench.cases import LayerCase
from ep_layers.tools.bench.harness.ranks import WrongResult
from ep_layers.tools.bench.harness.timing import Timer
from ep_layers.tools.bench.suites.layer import LayerInputs, check_close
from tests.backends import on
from tests.tools.bench.benches import ONE_RANK, bench, text_of
from tests.tools.commands import EP_LAYERS, python

FLAGS = ("--layer", "--suite", "--profile", "--iterations", 1)
CASE = LayerCase("small", tokens=64, hidden=16, width=8, experts=8, top_k=4, dtype="fp32")
SESSION = SimpleNamespace(ranks=ONE_RANK, args=SimpleNamespace(transport="auto"))


@contextlib.contextmanager
def our_layer_as_megatrons(env):
    def build_layer(case, ours, dispatcher):
        layer = copy.deepcopy(ours)
        layer.register_forward_hook(lambda _, __, y: (y, None))
        return layer

    with (
        mock.patch.multiple(megatron, start=list, build_layer=build_layer),
        mock.patch("importlib.metadata.version", return_value="1"),
    ):
        yield ["--against=megatron"]


@on("cpu")
def test_the_suite_runs_on_cpu(ranks):
    got = bench(ranks, 1, *FLAGS, "--tokens", 32, "--repeats", 3, plant=our_layer_as_megatrons)
    [result] = got["results"]
    assert (got["benchmark"], got["num_ranks"], got["ok"]) == ("layer", 1, True)
    assert tuple(result["case"].values()) == ("small", 32, 64, 32, 8, 2, "bf16")
    training = result["training"]
    assert (
        " ".join(training) == "bmm ep_layers unfused dispatched recompute even_routes skewed_routes"
    )
    for figures in training.values():
        assert figures["step_us"] == sorted(figures["rounds_us"])[1]
        assert figures["over_bmm"] == figures["step_us"] / training["bmm"]["step_us"]
        assert figures["host_us"] > 0
    for mode in "low_latency", "normal":
        one, _, many = result[f"decoding_{mode}"]["steps"]
        assert [(step["tokens"], step["experts_hit"]) for step in (one, many)] == [(1, 2), (128, 8)]
        assert many["read_us"] == pytest.approx(4 * one["read_us"])
    assert [k["calls"] for k in result["profile"]["bmm"] if k["name"] == "aten::bmm"] == [6]

    theirs = result["megatron"]
    assert theirs["over_ours"] == theirs["step_us"] / theirs["our_step_us"]
    theirs |= {"kept_bytes": 3 << 29, "host_us": 2500, "over_ours": 7.77}
    lines = [line.split() for line in text_of(got).splitlines() if line]
    assert [line[-3:] for line in lines if line[0] == "megatron"] == [["1.500", "2.50", "7.77"]]
    assert {"decoding_1", "decoding_128", "aten::bmm", "T=128"} <= {line[0] for line in lines}


def test_bmm_does_the_arithmetic_of_a_step():
    from torch.utils.flop_counter import FlopCounterMode

    gemms = LayerInputs(SESSION, CASE).gemms()
    with FlopCounterMode(display=False) as counter:
        gemms()
    assert counter.get_total_flops() == 18 * CASE.tokens * CASE.top_k * CASE.hidden * CASE.width


def test_skewed_routes_give_one_expert_half_the_rows():
    topk_idx, _ = LayerInputs(SESSION, CASE).routes(skewed=True)
    assert (topk_idx == 0).float().mean() == 0.5


def test_the_check_covers_the_output_and_every_gradient():
    inputs = LayerInputs(SESSION, CASE)
    results, references = inputs.step(inputs.layer())(), inputs.step(inputs.unfused)()
    assert len(results) == 5
    check_close("layer", results, references)
    for number, result in enumerate(results):
        for wrong in (result * 1.05, result * torch.nan, result[1:]):
            with pytest.raises(WrongResult):
                check_close("layer", [*results[:number], wrong, *results[number + 1 :]], references)


def test_a_micro_batch_in_flight_holds_what_was_saved_and_not_its_output():
    inputs = LayerInputs(SESSION, CASE)
    layer, outputs, saved = inputs.layer(), [], []
    layer.register_forward_hook(lambda _, __, y: outputs.append(weakref.ref(y.untyped_storage())))

    def pack(tensor):
        saved.append(weakref.ref(kept := tensor.detach()))
        return kept

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        held = inputs.step(layer).in_flight()
    rows = (CASE.tokens * CASE.top_k, CASE.hidden)
    assert rows in [ref().shape for ref in saved if ref() is not None]
    assert outputs[0]() is None
    del held
    assert all(ref() is None for ref in saved)


def test_implementations_take_turns_in_a_rotating_order():
    calls = []
    operations = {name: lambda name=name: calls.append(name) for name in "abc"}
    Timer(ONE_RANK, iterations=1, repeats=3).rounds_us(operations)
    assert "".join(calls[::2]) == "abc" + "cab" + "bca"


@pytest.mark.gpu
def test_memory_and_kernels_are_measured_on_a_gpu():
    sizes = ("--shape", "small", "--tokens", 1024, "--hidden", 512, "--width", 256)
    out, _ = python(*EP_LAYERS, "bench", *FLAGS, "--json", *sizes, "--repeats", 1)
    [result] = json.loads(out)["results"]
    names = "ep_layers", "dispatched", "recompute"
    ours, dispatched, recompute = (result["training"][name]["kept_bytes"] for name in names)
    x_bytes = 1024 * 512 * 2
    assert dispatched >= 4 * x_bytes, out  # two copies of x, and as much in pre-activations
    assert max(ours, recompute) <= dispatched - x_bytes, out
    assert all(result["profile"].values()), out
