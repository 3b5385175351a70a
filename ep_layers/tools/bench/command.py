"""The arguments of `ep-layers bench`, and the start of its ranks."""

import argparse
import json
import os
import tempfile
from functools import partial
from pathlib import Path

from ep_layers.choices import MODES, QUANTIZATIONS, TRANSPORTS
from ep_layers.errors import InvalidInput
from ep_layers.modules.lending.limits import require_slots_fit
from ep_layers.tools.arguments import add_device_argument, add_timeout_argument, positive_int
from ep_layers.tools.bench import cases
from ep_layers.tools.bench.report.plot import require_plotting
from ep_layers.tools.bench.report.text import present
from ep_layers.tools.launch.command import Placement, count_gpus, launch
from ep_layers.tools.launch.join import find_rank_info

SUMMARY = "check, time and explain dispatch and combine; time their overlap, or a whole layer"
EXAMPLES = """\
examples:
  ep-layers bench
  ep-layers bench --sweep --plot bench.png
  ep-layers bench --routing routing.npz
  ep-layers bench --routing routing.npz --redundant-experts 2 4 --width 768
  ep-layers bench --ranks 8 --tokens 1024 4096 --sms 8 16 --json
  ep-layers bench --ranks 8 --suite --against deep_ep --output results.json
  ep-layers bench --mode low_latency --suite
  ep-layers bench --layer --suite --against megatron
  ep-layers bench --overlap --ranks 2
  torchrun --nproc-per-node 8 -m ep_layers.tools bench
  srun --nodes 4 --ntasks-per-node 8 --gpus-per-node 8 ep-layers bench --transport forwarding
"""

_MAX_UNASKED_RANKS = 8
_TRANSFER_FLAGS = {"mode", "sms", "routing", "quantization", "sweep", "plot", "ranks_per_node"}
# For each suite: what --against may name, and those of its flags that some other suite lacks.
_SUITE_FLAGS = {
    "normal": (
        "deep_ep",
        {*_TRANSFER_FLAGS, "suite", "no_collective", "redundant_experts", "width"},
    ),
    "low_latency": ("deep_ep", {*_TRANSFER_FLAGS, "suite", "max_tokens"}),
    "layer": ("megatron", {"layer", "shape", "width", "suite", "profile"}),
    "overlap": (None, {"overlap", "shape", "width", "sms", "chunks"}),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_count = partial(add, type=positive_int, metavar="R")
    add_count("--ranks", help="default: one per GPU; 8 on a single GPU; 2 on CPU")
    add_device_argument(parser)
    add("--json", action="store_true", help="print JSON in place of the table")
    add("--output", type=Path, metavar="FILE", help="keep the JSON here, updated as results come")
    add("--plot", type=Path, metavar="FILE", help="draw ranks' times, traffic and the sweep here")
    # Given to ranks that this command started itself, since it prints their report.
    add("--no-report", action="store_true", help=argparse.SUPPRESS)

    add = parser.add_argument_group(
        "shapes", "Several values give every combination. The defaults shown are normal mode's."
    ).add_argument
    for flag, metavar, text in [
        ("--tokens", "T", "tokens on each rank (default: 4096; 256 on CPU)"),
        ("--hidden", "H", "hidden size (default: 7168; 256 on CPU)"),
        ("--top-k", "K", "routes per token (default: 8; 2 on CPU)"),
        ("--experts", "E", "experts in all (default: 32 per rank; 4 on CPU)"),
        ("--sms", "N", "SMs for each rank (default: the Dispatcher's choice; up to 16 if sharing)"),
    ]:
        add(flag, type=positive_int, nargs="+", metavar=metavar, help=text)
    add("--dtype", choices=list(cases.DTYPES), nargs="+", help="of the tokens (default: bf16)")
    add(
        "--routing",
        nargs="+",
        metavar="PATTERN|FILE",
        help="uniform (default); skewed: rank 0 gets four times its share; or a recording",
    )
    add("--suite", action="store_true", help="add the standard variations on the shape")

    add = parser.add_argument_group("what is measured").add_argument
    add("--mode", choices=MODES, help="the Dispatcher's (default: normal)")
    add("--layer", action="store_true", help="a whole layer on one rank, forward and backward")
    add("--overlap", action="store_true", help="how much of a transfer hides behind the experts")
    add("--sweep", action="store_true", help="find the best SM count, among --sms if given")
    add("--transport", choices=TRANSPORTS, default="auto", help="the Dispatcher's (default: auto)")
    add_count = partial(add, type=positive_int, metavar="N")
    add_count("--ranks-per-node", help="default: found from the hardware")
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
    add_count(
        "--redundant-experts",
        nargs="+",
        help="also time a layer's training step on these routes, with N slots and with none",
    )
    add("--no-collective", action="store_true", help="leave out the collective transport")
    add_count("--iterations", help="calls per repeat (default: about 50 ms of them)")
    add_count("--repeats", default=5, help="timed repeats of each measurement (default: 5)")
    add_timeout_argument(add)

    parser.add_argument_group("with --mode low_latency").add_argument(
        "--max-tokens",
        type=positive_int,
        metavar="N",
        help="max_tokens_per_rank, or T if that is more (default: 128; 16 on CPU)",
    )

    add = parser.add_argument_group("with --layer or --overlap").add_argument
    add("--shape", choices=cases.LAYER_SHAPES, nargs="+", help="default: deepseek; small on CPU")
    text = "the width of an expert; also for --redundant-experts, where the default is H / 4"
    add("--width", type=positive_int, nargs="+", metavar="I", help=text)
    add("--profile", action="store_true", help="--layer: add kernels' and the host's times")
    add("--chunks", type=positive_int, nargs="+", metavar="N", help="--overlap: num_chunks (2)")


def run(args: argparse.Namespace) -> int:
    _check_flags(args)
    num_gpus = count_gpus(args.device)
    if not num_gpus and (args.against or args.transport == "peer"):
        flag = f"--against {args.against}" if args.against else "--transport peer"
        raise InvalidInput(f"{flag} needs a GPU")
    info = find_rank_info(os.environ)
    if info is None or info.rank == 0:  # the others write nothing
        _check_outputs(args)
    num_ranks = info.size if info else args.ranks or _default_num_ranks(args, num_gpus)
    _check_num_ranks(args, num_ranks)
    shapes = cases.list_cases(args, num_ranks, num_gpus > 0)  # raises before any rank starts
    for case in shapes if args.redundant_experts else ():
        require_slots_fit(max(args.redundant_experts), case.experts, num_ranks)
    if info is None:
        return _start_ranks(args, Placement(num_ranks, num_gpus))

    from ep_layers.tools.bench.run import run_rank  # only a rank imports PyTorch

    return run_rank(args, shapes, info, num_gpus > 0)


def _default_num_ranks(args: argparse.Namespace, num_gpus: int) -> int:
    if not (files := cases.routing_files(args)):
        return 1 if args.layer else {0: 2, 1: 1 if args.overlap else 8}.get(num_gpus, num_gpus)
    recorded = cases.recording(files[0]).num_ranks
    if recorded > max(num_gpus, _MAX_UNASKED_RANKS):
        raise InvalidInput(
            f"{files[0]!r} was recorded on {recorded} ranks; start as many with a launcher, or "
            f"pass --ranks {recorded} to run them all on this machine"
        )
    return recorded


def _check_flags(args: argparse.Namespace) -> None:
    """A flag that the chosen suite would ignore is a mistake."""
    suite = cases.suite_name(args)
    baseline, own = _SUITE_FLAGS[suite]
    others = {name for _, names in _SUITE_FLAGS.values() for name in names} - own
    stray = [f"--{name.replace('_', '-')}" for name in sorted(others) if getattr(args, name)]
    if args.against not in (None, baseline):
        stray.append(f"--against {args.against}")
    if stray:
        chosen = f"--mode {suite}" if "mode" in own else f"--{suite}"
        raise InvalidInput(f"{stray[0]} does not go with {chosen}; see ep-layers bench --help")
    if suite == "normal" and args.width and not args.redundant_experts:
        raise InvalidInput("--width does not go with --mode normal, without --redundant-experts")
    for name in cases.routing_files(args):
        cases.recording(name)  # a mistyped pattern gets its own error
        if args.suite or args.against or suite != "normal":
            flag = "--suite" if args.suite else "--against" if args.against else f"--mode {suite}"
            raise InvalidInput(f"{flag} does not go with --routing FILE; leave one out")
    if args.against and (args.ranks_per_node or args.transport == "forwarding"):
        raise InvalidInput(f"--against {args.against} compares within one node; leave it out")


def _check_outputs(args: argparse.Namespace) -> None:
    if args.plot:
        require_plotting(args.plot)
    taken = set(map(os.path.realpath, cases.routing_files(args)))
    for path in filter(None, (args.output, args.plot)):
        if not _can_write(path):
            raise InvalidInput(
                f"cannot write {str(path)!r}; name a regular file in a writable folder"
            )
        if os.path.realpath(path) in taken:
            raise InvalidInput("--output, --plot and --routing must name different files")
        taken.add(os.path.realpath(path))


def _check_num_ranks(args: argparse.Namespace, num_ranks: int) -> None:
    if args.ranks not in (None, num_ranks):
        raise InvalidInput(f"--ranks is {args.ranks}, but the launcher started {num_ranks}")
    if args.layer and num_ranks > 1:
        raise InvalidInput(f"--layer runs on one rank, but this run has {num_ranks}")
    if args.ranks_per_node and num_ranks % args.ranks_per_node:
        raise InvalidInput(
            f"--ranks-per-node is {args.ranks_per_node}, but must divide the {num_ranks} ranks"
        )
    if args.transport == "peer" and args.ranks_per_node not in (None, num_ranks):
        raise InvalidInput("--transport peer serves one node; leave out --ranks-per-node")


def _start_ranks(args: argparse.Namespace, placement: Placement) -> int:
    """The report comes back in a file, so what was measured survives a crash of the ranks."""
    with tempfile.TemporaryDirectory(prefix="ep-bench-") as directory:
        output = args.output or Path(directory, "report.json")
        earlier = _last_change(output)
        arguments = ["-m", "ep_layers.tools", *args.argv, "--no-report", f"--output={output}"]
        status = launch(arguments, placement)
        if _last_change(output) != earlier:
            present(json.loads(output.read_text()), args)
    return status


def _can_write(name: Path) -> bool:
    try:
        path = name.resolve()
        tempfile.TemporaryFile(dir=path.parent).close()
        return not path.exists() or (path.is_file() and os.access(path, os.W_OK))
    except (OSError, RuntimeError):
        return False


def _last_change(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None
