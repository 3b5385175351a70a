"""The arguments and the report of `ep-layers expect`."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ep_layers.choices import MODES, TRANSPORTS
from ep_layers.errors import InvalidInput
from ep_layers.modules.lending.limits import require_slots_fit
from ep_layers.tools.arguments import int_up_to, positive_float
from ep_layers.tools.expect.estimate import fixed_costs_us, moving_us
from ep_layers.tools.expect.hardware import GPUS, Hardware, identify_gpu
from ep_layers.tools.expect.lending import foresee, rows_by_expert
from ep_layers.tools.expect.traffic import DTYPES, KERNEL_US, Shape, judge, predict, show_number
from ep_layers.tools.terminal import table

SUMMARY = "estimate dispatch and combine on some hardware, and judge a measurement"
EXAMPLES = """\
examples:
  ep-layers expect --gpu h200 --tokens 8192 --hidden 4096 --top-k 2 --experts 8
  ep-layers expect --nodes 4 --gpu h100 --nic-gbps 200 --measured-us 6881 --json
  ep-layers expect --nodes 8 --gpu h800 --nic-gbps 400 --dtype fp8 --groups 8 --top-groups 4
  ep-layers expect --nodes 2 --gpu b200 --nic-gbps 400 --mode low_latency --dtype fp8
  ep-layers expect --routing routing.npz --redundant-experts 4 --width 768
"""
VERSION = 1
_PREFIXES = ("dispatch", ""), ("combine", "combine_")  # of each operation's keys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")

    add = parser.add_argument_group("hardware").add_argument
    add("--gpu", default="h100", metavar="NAME", help=f"{', '.join(GPUS)} (default: h100)")
    count: dict[str, Any] = {"type": int_up_to(1024), "metavar": "N"}
    add("--nodes", default=1, help="NVLink domains (default: 1)", **count)
    add("--gpus-per-node", default=8, help="GPUs in each NVLink domain (default: 8)", **count)
    text = "the network's Gb/s per GPU, needed beyond one node; 200 if two GPUs share 400"
    add("--nic-gbps", type=positive_float, metavar="RATE", help=text)

    add = parser.add_argument_group("shape").add_argument
    for flag, metavar, limit, default, text in [
        ("--tokens", "T", 1 << 30, None, "tokens per rank (default: 4096; low-latency mode: 128)"),
        ("--hidden", "H", 1 << 20, 7168, "hidden size (default: 7168)"),
        ("--top-k", "K", 128, 8, "experts per token (default: 8)"),
        ("--experts", "E", 1 << 16, 256, "experts on all ranks together (default: 256)"),
        ("--groups", "N", 256, None, "group-limited routing: the layer's num_groups"),
        ("--top-groups", "N", 32, None, "group-limited routing: the layer's top_groups"),
    ]:
        add(flag, type=int_up_to(limit), default=default, metavar=metavar, help=text)
    text = "the tokens' dtype; fp8 dispatches e4m3 with scales and combines bf16 (default: bf16)"
    add("--dtype", type=str.lower, choices=list(DTYPES), default="bf16", help=text)
    text = "the Dispatcher's mode (default: normal)"
    add("--mode", type=lambda s: s.replace("-", "_"), choices=MODES, default="normal", help=text)
    text = "the Dispatcher's, or the experimental nvshmem (default: auto)"
    add("--transport", choices=[*TRANSPORTS, "nvshmem"], default="auto", help=text)
    text = "static shapes' max_tokens_per_rank (default: unset; low-latency mode: T)"
    add("--max-tokens", type=int_up_to(1 << 30), metavar="N", help=text)

    text = "A recording gives the ranks and the shape, of which only --hidden can then be changed."
    add = parser.add_argument_group("whether redundant experts would pay", text).add_argument
    add("--routing", metavar="FILE", help="a recording of a job's routes")
    add("--redundant-experts", help="slots on each rank (default: 4)", **count)
    add("--width", type=int_up_to(1 << 20), metavar="I", help="of an expert (default: 2048)")
    text = "what the experts' GEMMs reach on one GPU (default: 600)"
    add("--tflops", type=positive_float, metavar="RATE", help=text)

    add = parser.add_argument_group("measurements to judge").add_argument
    add("--measured-us", type=positive_float, metavar="TIME", help="a dispatch's time, in µs")
    add(
        "--measured-combine-us", type=positive_float, metavar="TIME", help="a combine's time, in µs"
    )
    text = "the fixed costs of a dispatch and a combine from bench, in place of the model's"
    add("--fixed-us", type=positive_float, nargs=2, metavar="TIME", help=text)


def run(args: argparse.Namespace) -> int:
    if (args.groups is None) != (args.top_groups is None):
        raise InvalidInput("--groups and --top-groups go together; give both or neither")
    gpu = identify_gpu(args.gpu) or args.gpu
    calls = _take_recording(args)
    hardware = Hardware(gpu, args.nodes, args.gpus_per_node, args.nic_gbps)
    tokens = args.tokens or (128 if args.mode == "low_latency" else 4096)
    shape = Shape(
        *(tokens, args.hidden, args.top_k, args.experts, args.dtype, args.mode),
        groups=args.groups or 1,
        top_groups=args.top_groups or 1,
        transport=args.transport,
        max_tokens=args.max_tokens or (tokens if args.mode == "low_latency" else None),
    )
    measured = args.measured_us, args.measured_combine_us
    report = _report(hardware, shape, measured, args.fixed_us)
    if calls:
        terms = args.redundant_experts or 4, args.width or 2048, args.tflops or 600
        report["lending"] = asdict(foresee(hardware, shape, calls, *terms))
    print(json.dumps(report, indent=2) if args.json else _text(report))
    return 0


def _take_recording(args: argparse.Namespace) -> list[list[int]]:
    """Each recorded call's rows by expert, if any. It fills in the flags that they settle."""
    if args.routing is None:
        for name in "redundant_experts", "width", "tflops":
            if getattr(args, name):
                raise InvalidInput(
                    f"--{name.replace('_', '-')} needs --routing FILE, since even routing lends "
                    "nothing; record one with EP_LAYERS_RECORD_ROUTING=FILE"
                )
        return []
    if args.mode == "low_latency":
        raise InvalidInput("low-latency calls do not lend; leave out --routing or --mode")
    from ep_layers.routing_trace import read_recording

    recording, name = read_recording(args.routing), args.routing
    if recording.num_ranks % args.nodes:
        raise InvalidInput(
            f"--nodes is {args.nodes}, but must divide the {recording.num_ranks} ranks of {name!r}"
        )
    shapes = [ids.shape for call in recording.topk_idx for ids in call]
    recorded = {
        "gpus_per_node": recording.num_ranks // args.nodes,
        "tokens": max(tokens for tokens, _ in shapes),
        "top_k": min(max(top_k for _, top_k in shapes), recording.num_experts),
        "experts": recording.num_experts,
    }
    given = {word.partition("=")[0] for word in args.argv}
    for key, value in recorded.items():
        if (flag := f"--{key.replace('_', '-')}") in given and getattr(args, key) != value:
            raise InvalidInput(
                f"{flag} is {getattr(args, key)}, but {name!r} gives {value}; leave the flag out"
            )
        setattr(args, key, value)
    if "--hidden" not in given:
        args.hidden = recording.hidden
    require_slots_fit(args.redundant_experts or 4, args.experts, recording.num_ranks)
    if not any(map(any, calls := rows_by_expert(recording))):
        raise InvalidInput(f"{name!r} holds no route; record a run that has tokens")
    return calls


def _report(
    hardware: Hardware,
    shape: Shape,
    measured: Sequence[float | None],
    fixed: Sequence[float] | None,
) -> dict[str, Any]:
    """`measured` and `fixed` have the µs of dispatch, and then of combine."""
    prediction = predict(hardware, shape)
    fixed = fixed or fixed_costs_us(prediction.transport, shape)
    report = {
        "version": VERSION,
        "hardware": asdict(hardware),
        "shape": asdict(shape),
        "transport": prediction.transport,
        "chunks": prediction.num_chunks,
        "nodes_per_token": prediction.nodes_per_token,
        "ranks_per_token": prediction.ranks_per_token,
    }
    for (name, prefix), measured_us, fixed_us in zip(_PREFIXES, measured, fixed, strict=True):
        traffic, logical, padding = (
            getattr(prediction, field) for field in (name, f"logical_{name}", f"{name}_padding")
        )
        verdict = judge(hardware, traffic, measured_us, max(fixed_us, KERNEL_US))
        time_ns = 1e3 * (measured_us or verdict.floor_us)
        links = {}
        for link, size in asdict(traffic).items():
            logical_size = getattr(logical, link)
            links[link] = {
                "wire_bytes": round(size),
                "peak_gb_per_s": hardware.gb_per_s[link] or None,
                "floor_us": verdict.link_floors_us[link],
                "wire_gb_per_s": size / time_ns,
                "logical_bytes": round(logical_size) or None,
                "logical_gb_per_s": logical_size / time_ns or None,
            }
        report |= {
            f"{name}_floor_us": verdict.floor_us,
            f"{name}_fixed_us": fixed_us,
            f"{name}_estimate_us": fixed_us + moving_us(hardware, prediction, name),
            f"{name}_padding_bytes": round(padding.network),
            f"{prefix}bottleneck": verdict.bottleneck,
            f"{prefix}efficiency": verdict.efficiency,
            f"{prefix}verdict": verdict.text,
            f"{name}_links": links,
        }
    return report


def _text(report: dict[str, Any]) -> str:
    hardware, shape = report["hardware"], report["shape"]
    machine = f"{hardware['gpus_per_node']} × {hardware['gpu'].upper()}"
    visits = f"{report['ranks_per_token']:.2f} ranks"
    if hardware["nodes"] > 1:
        machine = f"{hardware['nodes']} nodes of {machine}, {hardware['nic_gbps']:g} Gb/s per GPU"
        visits += f" on {report['nodes_per_token']:.2f} nodes"
    routing = "uniform routing"
    if shape["top_groups"] < shape["groups"]:
        routing += f" within the best {shape['top_groups']} of {shape['groups']} groups"
    lines = [
        f"{machine}; {shape['mode']} mode, {shape['dtype']}, T={shape['tokens']} "
        f"H={shape['hidden']} K={shape['top_k']} E={shape['experts']}",
        f"With {routing}, a token visits {visits}.",
        f"The transport is {report['transport']}"
        + (f", in {report['chunks']} chunks." if report["chunks"] > 1 else "."),
    ]
    for name, prefix in _PREFIXES:
        when = "at the floor" if report[f"{prefix}efficiency"] is None else "as measured"
        rows = [[f"{name}, per GPU", "wire MB", "peak GB/s", "floor µs", f"wire GB/s {when}"]]
        rows[0] += ["logical MB", "logical GB/s"]
        for link, figures in report[f"{name}_links"].items():
            if figures["wire_bytes"]:
                values = [
                    value and value / (1e6 if key.endswith("bytes") else 1)
                    for key, value in figures.items()
                ]
                rows.append([link, *(show_number(value) if value else "-" for value in values)])
        lines += ["", *table(rows), f"{name}: {report[f'{prefix}verdict']}"]
        time, fixed = (show_number(report[f"{name}_{key}_us"]) for key in ("estimate", "fixed"))
        lines.append(f"The estimate is {time} µs, of which {fixed} µs are a fixed cost.")
        if padding := report[f"{name}_padding_bytes"]:
            lines.append(f"Padding is {show_number(padding / 1e6)} MB of the network's bytes.")
    lines += ["", "Logical figures are what DeepEP prints: they count rows that stay local too."]
    if lending := report.get("lending"):
        lines += [
            "",
            f"On the recorded routing, redundant_experts={lending['redundant_experts']} takes the "
            f"busiest rank from {lending['load_before']:.2f} to {lending['load_after']:.2f} times "
            "the mean.",
            f"A step makes {lending['copies']:.1f} copies, which move "
            f"{show_number(lending['lent_bytes'] / 1e6)} MB in all. A rank's slots take "
            f"{show_number(lending['slot_bytes'] / 1e6)} MB.",
            f"lending: {lending['verdict']}",
        ]
    return "\n".join(lines)
