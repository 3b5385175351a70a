"""The arguments of `ep-layers bench`, and the start of its ranks."""

import argparse
import json
import os
import tempfile
from pathlib import Path

from ep_layers.errors import InvalidInput
from ep_layers.tools.arguments import add_device_argument, positive_int
from ep_layers.tools.bench.cases import DTYPES, LAYER_SHAPES, QUANTIZATIONS, ROUTINGS, list_cases
from ep_layers.tools.bench.report import print_report
from ep_layers.tools.launch import Placement, count_gpus, launch

SUMMARY = "check and time dispatch and combine, their overlap, or a whole layer"
EXAMPLES = """\
examples:
  ep-layers bench
  ep-layers bench --ranks 8 --tokens 1024 4096 --sms 8 16 --json
  ep-layers bench --ranks 8 --suite --against deep_ep --output results.json
  ep-layers bench --mode low_latency --suite
  ep-layers bench --layer --suite --against megatron
  ep-layers bench --overlap --ranks 2
  torchrun --nproc-per-node 8 -m ep_layers.tools bench
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--ranks",
        type=positive_int,
        metavar="R",
        help="default: one per GPU; 8 on a single GPU; 2 on CPU",
    )
    add_device_argument(parser)
    add("--json", action="store_true", help="print JSON in place of the table")
    add("--output", type=Path, metavar="FILE", help="keep the JSON here, updated as results come")
    # Given to ranks that this command started itself, since it prints their report.
    add("--no-report", action="store_true", help=argparse.SUPPRESS)

    add = parser.add_argument_group(
        "shapes", "Several values give every combination. The defaults shown are normal mode's."
    ).add_argument
    for flag, metavar, text in [
        ("--tokens", "T", "tokens on each rank (default: 4096; 256 on CPU)"),
        ("--hidden", "H", "hidden size (default: 7168; 256 on CPU)"),
        ("--top-k", "K", "routes per token (default: 8; 2 on CPU)"),
        ("--experts", "E", "experts in all (default: 32 a rank; 4 a rank on CPU)"),
        ("--sms", "N", "SMs for each rank (default: the Dispatcher's choice; up to 16 if sharing)"),
    ]:
        add(flag, type=positive_int, nargs="+", metavar=metavar, help=text)
    add("--dtype", choices=list(DTYPES), nargs="+", help="default: bf16")
    add(
        "--routing",
        choices=ROUTINGS,
        nargs="+",
        help="skewed: rank 0 gets four times its share (default: uniform)",
    )
    add("--suite", action="store_true", help="add the standard variations on the shape")

    add = parser.add_argument_group("what is measured").add_argument
    add("--mode", choices=["normal", "low_latency"], help="the Dispatcher's (default: normal)")
    add("--layer", action="store_true", help="a whole layer on one rank, forward and backward")
    add("--overlap", action="store_true", help="how much of a transfer hides behind the experts")
    add("--transport", choices=["auto", "peer", "collective"], default="auto", help="default: auto")
    add(
        "--quantization",
        choices=["none", *QUANTIZATIONS],
        help="dispatch rows as FP8 (default: none; fp8_block128 in low-latency mode)",
    )
    add(
        "--against",
        choices=["deep_ep", "megatron"],
        help="also measure an installed DeepEP, or with --layer Megatron-Core",
    )
    add("--no-collective", action="store_true", help="leave out the collective transport")
    add(
        "--iterations",
        type=positive_int,
        metavar="N",
        help="calls per repeat (default: about 50 ms of them)",
    )
    add("--repeats", type=positive_int, default=5, metavar="N", help="default: 5")
    add(
        "--timeout",
        type=positive_int,
        default=60,
        metavar="SECONDS",
        help="how long a Dispatcher waits for a rank (default: 60)",
    )

    parser.add_argument_group("with --mode low_latency").add_argument(
        "--max-tokens",
        type=positive_int,
        metavar="N",
        help="max_tokens_per_rank, or T if that is more (default: 128; 16 on CPU)",
    )

    add = parser.add_argument_group("with --layer or --overlap").add_argument
    add("--shape", choices=list(LAYER_SHAPES), nargs="+", help="default: deepseek; small on CPU")
    add("--width", type=positive_int, nargs="+", metavar="I", help="the width of an expert")
    add("--profile", action="store_true", help="--layer: add kernels' and the host's times")
    add("--chunks", type=positive_int, nargs="+", metavar="N", help="--overlap: num_chunks (2)")


def run(args: argparse.Namespace) -> int:
    _refuse_stray_flags(args)
    num_gpus = count_gpus(args.device)
    if args.against and not num_gpus:
        raise InvalidInput(f"--against {args.against} needs a GPU")
    if args.transport == "peer" and not num_gpus:
        raise InvalidInput("--transport peer needs a GPU")
    if args.output and not _can_replace(args.output.resolve()):
        raise InvalidInput(f"cannot write {args.output}; name a plain file in a writable folder")

    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        from ep_layers.tools.bench.run import run_rank

        num_ranks = int(os.environ["WORLD_SIZE"])
        if args.ranks not in (None, num_ranks):
            raise InvalidInput(f"--ranks is {args.ranks}, but the launcher started {num_ranks}")
        if args.layer and num_ranks > 1:
            raise InvalidInput(f"--layer runs on one rank, but the launcher started {num_ranks}")
        return run_rank(args, list_cases(args, num_ranks, num_gpus > 0), num_gpus > 0)

    default = {0: 2, 1: 1 if args.overlap else 8}.get(num_gpus, num_gpus)
    num_ranks = 1 if args.layer else args.ranks or default
    list_cases(args, num_ranks, num_gpus > 0)  # refuses a bad shape before any rank starts
    return _start_ranks(args, Placement(num_ranks, num_gpus))


def _refuse_stray_flags(args: argparse.Namespace) -> None:
    """A flag that the chosen benchmark would ignore is a mistake."""
    if args.layer:
        chosen, rival = "--layer", "megatron"
        stray = ["mode", "sms", "routing", "quantization", "max_tokens", "no_collective"]
        stray += ["overlap", "chunks"]
        if args.ranks not in (None, 1):
            raise InvalidInput(f"--layer runs on one rank, but --ranks is {args.ranks}")
    elif args.overlap:
        chosen, rival = "--overlap", ""
        stray = ["mode", "routing", "quantization", "max_tokens", "no_collective"]
        stray += ["suite", "profile"]
    else:
        chosen, rival = f"--mode {args.mode or 'normal'}", "deep_ep"
        stray = ["shape", "width", "profile", "chunks"]
        stray.append("no_collective" if args.mode == "low_latency" else "max_tokens")
    flags = [f"--{name.replace('_', '-')}" for name in stray if getattr(args, name)]
    if args.against not in (None, rival):
        flags.append(f"--against {args.against}")
    if flags:
        raise InvalidInput(f"{flags[0]} does not go with {chosen}; see ep-layers bench --help")


def _start_ranks(args: argparse.Namespace, placement: Placement) -> int:
    """The report comes back in a file, so what was measured survives a crash of the ranks."""
    with tempfile.TemporaryDirectory(prefix="ep-bench-") as directory:
        output = args.output or Path(directory, "report.json")
        earlier = _last_change(output)
        arguments = ["-m", "ep_layers.tools", *args.argv, "--no-report", f"--output={output}"]
        status = launch(arguments, placement)
        if _last_change(output) != earlier:
            print_report(json.loads(output.read_text()), as_json=args.json)
    return status


def _can_replace(path: Path) -> bool:
    is_plain = path.is_file() or not path.exists()
    return is_plain and path.parent.is_dir() and os.access(path.parent, os.W_OK)


def _last_change(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None
