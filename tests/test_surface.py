"""The public surface is what surface.txt lists, and the recordings in stored/ still open.

Each `read_*` function finds one section of that list in the code or in a real output.
"""

import argparse
import ast
import collections
import contextlib
import dataclasses
import functools
import importlib
import inspect
import io
import json
import re
import runpy
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import ep_layers as ep
from ep_layers import routing_trace
from ep_layers.integrations import deep_ep, megatron, slurm
from ep_layers.integrations.deep_ep import __main__ as deep_ep_command
from ep_layers.tools import cli
from ep_layers.tools.bench.report.results import add_ratios
from tests.backends import on, on_ranks
from tests.tools.bench.benches import QUICK, bench, bench_on_rank, our_buffer_as_deep_ep
from tests.tools.nodes import Node

HERE = Path(__file__).parent
PACKAGE, EXAMPLES, STORED = HERE.parent / "ep_layers", HERE.parent / "examples", HERE / "stored"
ADVICE = "what surface.txt lists must stay as it is; list and document anything new"


@functools.cache
def listed(section):
    """The words of each name in a section."""
    text = re.sub(r"(?m)^#.*\n", "", (HERE / "surface.txt").read_text())
    body = text.split(f"[{section}]\n")[1].split("\n[")[0]
    entries = (line.partition(":") for line in re.sub(r"\n +", " ", body).splitlines() if line)
    return {name: words.split() for names, _, words in entries for name in names.split(", ")}


def arguments_of(function):
    """As in a `def`, so order, kinds and defaults all count."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in inspect.signature(function).parameters.items()
        if name != "self" and not name.startswith("_")
    ]
    return str(inspect.Signature(parameters))[1:-1].replace(",", "").split()


def describe_class(name, kind, instance):
    fields = getattr(kind, "_fields", None) or getattr(kind, "__dataclass_fields__", ())
    inherited = dir(torch.nn.Module()) + dir(Exception())
    members = {*vars(kind), *fields, *set(dir(instance)).difference(inherited)}
    members = sorted(member for member in members - {"extra_repr"} if not member.startswith("_"))
    protocols = sorted(vars(kind).keys() & {"__enter__", "__exit__"})
    found = {name: members + protocols} if members else {}
    if issubclass(kind, tuple):
        found[name] = list(fields)  # callers unpack it
    if issubclass(kind, Exception):
        found[f"{name} derives from"] = [base.__name__ for base in kind.__bases__]
    if instance is not None:
        found[f"{name}()"] = arguments_of(kind)
    for member in members:
        if inspect.isroutine(method := getattr(kind, member, None)):
            found[f"{name}.{member}()"] = arguments_of(method)
    return found


def describe_module(module, *instances):
    """`instances` has one of each class that users build themselves."""
    found = {"__all__": sorted(module.__all__)}
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isclass(value):
            instance = next((each for each in instances if type(each) is value), None)
            found |= describe_class(name, value, instance)
        else:
            found |= {f"{name}()": arguments_of(value)} if callable(value) else {name: [str(value)]}
    return found


def flags_of(command, parser):
    found = {}
    for action in parser._actions:
        if action.help != argparse.SUPPRESS and action.dest != "help":
            words = [{0: "switch", None: "value"}.get(action.nargs, "values")]
            words += ["|".join(map(str, action.choices))] if action.choices else []
            words += ["required"] if action.required and action.option_strings else []
            if action.nargs != 0 and action.default is not None:
                words.append(f"default={action.default}")
            for flag in action.option_strings or [action.dest.upper()]:
                found[f"{command} {flag}".strip()] = words
    return found


def keys_of(*documents):
    """The keys of every object in any of these (name, JSON) pairs, by its path."""
    found = collections.defaultdict(set)

    def visit(path, value):
        if isinstance(value, list):
            for item in value:
                visit(f"{path}[]", item)
        elif isinstance(value, dict) and value and not value.keys() <= {"error", "skipped"}:
            for key, item in value.items():
                found[path].add(f"version={item}" if (key, type(item)) == ("version", int) else key)
                visit(f"{path}.{key}", item)

    for name, document in documents:
        visit(name, document)
    return {path: sorted(keys) for path, keys in found.items()}


def in_sources(pattern, folder):
    texts = (path.read_text() for path in folder.rglob("*.py"))
    return sorted({word for text in texts for word in re.findall(pattern, text)})


def read_ep_layers():
    layer = ep.EPMoELayer(8, 8, 2, 1, renormalize=True)
    found = describe_module(ep, layer, layer.dispatcher, ep.PeerTimeout(""))
    return found | {"EPMoELayer.router()": arguments_of(layer.router.forward)}


def read_state_dict():
    options = {"linear_bias": True, "shared_ffn_hidden_size": 7, "shared_gate": True}
    layers = {
        "default": {},
        "every option": options | {"expert_bias_rate": 0.1},
        "squared_relu": options | {"activation": "squared_relu"},
        "experts=Linear": {"experts": torch.nn.Linear(3, 2)},
        "fp8_weights": {"expert_precision": "fp8_block128", "fp8_weights": True}
        | {"hidden_size": 128, "moe_ffn_hidden_size": 128},
    }
    common = {"hidden_size": 3, "moe_ffn_hidden_size": 5, "num_experts": 2, "top_k": 1}
    return {
        name: sorted(
            f"{key}={'x'.join(map(str, value.shape))}"
            for key, value in ep.EPMoELayer(renormalize=True, **common | settings)
            .state_dict()
            .items()
        )
        for name, settings in layers.items()
    }


def read_monitoring():
    losses = dict.fromkeys(["aux_loss_coeff", "seq_aux_loss_coeff", "z_loss_coeff"], 0.1)
    layer = ep.EPMoELayer(8, 8, 2, 1, renormalize=True, capacity_factor=1.0, **losses)
    staged = ep.EPMoELayer(8, 8, 2, 1, renormalize=True, recompute_dispatch=True)
    x = torch.ones(4, 8, requires_grad=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        (layer(x) + staged.start(x)()()).sum().backward()
    ranges = {event.name for event in profiler.events() if event.name.startswith("ep_layers.")}
    (router_stats,) = ep.router_stats(layer).values()
    found = keys_of(("stats()", layer.dispatcher.stats()), ("router_stats()[name]", router_stats))
    return found | {"profiler ranges": sorted(ranges)}


def read_operators():
    importlib.import_module("ep_layers.modules.layer")
    names = [n for n in torch._C._dispatch_get_all_op_names() if n.startswith("ep_layers::")]
    private = {"layer", "layer_backward"}  # what torch.compile calls
    private |= {"dispatch_tokens_backward", "combine_rows_backward"}
    return {"torch.ops.ep_layers": sorted({name.partition("::")[2] for name in names} - private)}


def read_environment():
    return {"variables": in_sources(r"\bEP_LAYERS_(?!EXPERIMENTAL)\w+", PACKAGE)}


def read_megatron():
    fields = dataclasses.fields(megatron.EPLayersConfig)
    assert all(field.kw_only for field in fields)
    found = describe_module(megatron)
    found["EPLayersConfig"] = sorted(f"{field.name}={field.default}" for field in fields)
    return found | flags_of("", megatron.add_arguments(argparse.ArgumentParser()))


def read_torchtitan():
    """From its source, because only another lane has torchtitan."""
    body = ast.parse((PACKAGE / "integrations/torchtitan.py").read_text()).body
    (names,) = [ast.literal_eval(n.value) for n in body if ast.unparse(n).startswith("__all__")]
    found = {"__all__": names}
    for function in (node for node in body if getattr(node, "name", None) in names):
        arguments = re.sub(r": [^=,]+", "", ast.unparse(function.args))
        found[f"{function.name}()"] = arguments.replace(",", "").split()
    return found


def read_transformers():
    transformers = pytest.importorskip("transformers")
    from ep_layers.integrations import transformers as ours
    from ep_layers.integrations.transformers import experts, loading

    config = transformers.OlmoeConfig(hidden_size=32, intermediate_size=8, num_hidden_layers=1)
    with torch.device("meta"):
        model = ours.enable(transformers.AutoModelForCausalLM.from_config(config), None)
    assert isinstance(model.model.layers[0].mlp.experts.dispatcher, ep.Dispatcher)
    return describe_module(ours) | {
        "options of both": sorted(experts.OPTIONS),
        "options for the Hub": sorted(loading._HUB_OPTIONS),
        "model.save_pretrained()": arguments_of(model.save_pretrained),
    }


def read_commands():
    found = {}
    for name, module in cli.SUBCOMMANDS.items():
        module.add_arguments(parser := argparse.ArgumentParser())
        found |= flags_of(name, parser)
    return found


def read_examples():
    pytest.importorskip("transformers")

    def stop(parser, *_):
        sys.exit(parser)

    found = {}
    for name in "pretrain.py", "decode.py", "finetune.py":
        with (
            mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]),
            mock.patch.object(argparse.ArgumentParser, "parse_args", stop),
            pytest.raises(SystemExit) as stopped,
        ):
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        found |= flags_of(name, stopped.value.code)
    return found


def json_of(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        cli.main([*map(str, arguments), "--json"])
    return arguments[0], json.loads(out.getvalue())


def read_expect():
    flags = "--nodes", 2, "--nic-gbps", 400, "--measured-us", 5000
    return keys_of(json_of("expect", *flags, "--routing", STORED / "routing-1.npz"))


def read_doctor():
    node = Node(states={1: "DOWN"})
    with tempfile.NamedTemporaryFile("w") as paste:
        print(node.topo(), node.devinfo(), sep="", file=paste, flush=True)
        found = keys_of(json_of("doctor", "--from", paste.name), json_of("doctor"))
    code = r'(?:Finding\(\s*[\w"]+,|_Warning\()\s*"(\w+)"'
    warned = r'(?:Diagnostic\(|_on\(\s*[^\n]+?,)\s*"([a-z_]+)",'
    codes = in_sources(code, PACKAGE / "tools/doctor") + in_sources(warned, PACKAGE / "transport")
    return found | {"codes of findings": sorted(set(codes))}


READERS = {
    "ep_layers": read_ep_layers,
    "state_dict": read_state_dict,
    "monitoring": read_monitoring,
    "operators": read_operators,
    "environment": read_environment,
    "integrations.megatron": read_megatron,
    "integrations.transformers": read_transformers,
    "integrations.torchtitan": read_torchtitan,
    "integrations.slurm": lambda: describe_module(slurm),
    "commands": read_commands,
}
OPEN_READERS = {
    "examples": read_examples,
    "expect --json": read_expect,
    "doctor --json": read_doctor,
}


@pytest.mark.parametrize("section", READERS)
def test_a_section_is_as_listed(section):
    assert READERS[section]() == listed(section), ADVICE


@on_ranks(1, "cpu")
def test_deep_ep_is_as_listed(env):
    built = deep_ep.Buffer(env.group), deep_ep.Config(), deep_ep.EventHandle()
    built += deep_ep.ElasticBuffer(env.group), deep_ep.EPBuffer(env.group), deep_ep.EventOverlap()
    ids = torch.zeros(1, 1, dtype=torch.int64)
    handle = built[3].dispatch(ids.float(), ids, num_experts=1, num_max_tokens_per_rank=1)[3]
    found = describe_module(deep_ep, *built, handle)
    found |= flags_of("python -m", deep_ep_command.add_arguments(argparse.ArgumentParser()))
    del found["EPHandle()"]  # only a dispatch makes one
    assert found == listed("integrations.deep_ep"), ADVICE


def assert_has(section, found):
    for name, words in listed(section).items():
        assert {*words} <= {*found[name]}, f"{name}: {ADVICE}"


@pytest.mark.parametrize("section", OPEN_READERS)
def test_a_program_has_all_that_is_listed(section):
    assert_has(section, OPEN_READERS[section]())


def bench_keys(*reports):
    return keys_of(*((got["benchmark"], got) for got in reports))


@on("cpu")
def test_bench_json_is_as_listed(ranks):
    small = "--hidden", 16, *QUICK
    nodes = "--ranks-per-node=1", "--transport=forwarding", "--quantization=fp8_block128"
    skew = "--routing=skewed", "--top-k=1", "--tokens", 64, 128
    normal = bench(ranks, 2, *nodes, *skew, "--redundant-experts=1", *small)
    for result in normal["results"]:  # as if our kernels had given the figures
        result["ep_layers"] |= {"transport": "peer", "sms": 2, "peak_bytes": 1}
    add_ratios(normal)
    found = bench_keys(
        normal,
        bench(ranks, 2, "--mode=low_latency", "--suite", *skew[:-1], *small),
        bench(ranks, 1, "--layer", "--suite", "--profile", "--tokens=8", *small),
        bench(ranks, 2, "--overlap", "--tokens=8", *small),
    )
    found["kinds of causes"] = in_sources(r'Cause\(\s*"(\w+)"', PACKAGE / "tools/bench")
    assert_has("bench --json", found)


@on("peer")
def test_the_keys_beside_deep_ep_are_as_listed(ranks):
    flags = "--against=deep_ep", "--no-collective", "--tokens=16", "--hidden=2048", "--sms=8"
    both = flags, ("--mode=low_latency", flags[0], *flags[2:])
    patient = ranks.within(180)  # Triton compiles the permute
    reports = [bench(patient, 2, *each, *QUICK, plant=our_buffer_as_deep_ep) for each in both]
    assert_has("bench --json --against deep_ep", bench_keys(*reports))


@on("nccl")
def test_the_keys_of_forwarding_are_as_listed(ranks):
    flags = "--ranks-per-node=2", "--no-collective", "--tokens=256", "--hidden=256", "--sms=8"
    assert_has("bench --json across nodes", bench_keys(bench(ranks, 4, *flags, *QUICK)))


@on("peer")
def test_the_keys_beside_megatron_are_as_listed(ranks, tmp_path):
    for name in "megatron", "transformer_engine":
        if not importlib.util.find_spec(name):
            pytest.skip(f"no {name}")
    file = tmp_path / "report.json"  # libraries may print to stdout
    sizes = "--shape=small", "--tokens=1024", "--hidden=512", "--width=256"
    flags = "--layer", "--against=megatron", "--profile", "--output", file, *sizes, *QUICK
    with ranks.within(300).throwaway(1) as fresh:  # Megatron's state is the process's
        [(status, out)] = fresh.run(bench_on_rank, 1, flags)
    assert status == 0, out
    assert_has("bench --json --against megatron", bench_keys(json.loads(file.read_text())))


def test_stored_recordings_open(tmp_path):
    old = routing_trace.read_recording(STORED / "routing-1.npz")
    assert (old.num_experts, old.hidden) == (4, 8)
    assert [[ids.tolist() for ids in call] for call in old.topk_idx] == [
        [[[0, 3], [2, -1]], [[1, 1]]],
        [[], [[3, 0]]],
    ]
    routing_trace.write_recording(tmp_path / "new.npz", old)
    with np.load(tmp_path / "new.npz") as new:
        found = keys_of(("arrays", {name: new[name].tolist() for name in new}))
    assert found == listed("recorded routing"), ADVICE
