"""The `ep-layers` command. Each subcommand's module adds its own arguments and runs them."""

import argparse
import sys
from collections.abc import Sequence

from ep_layers.errors import EPError, InvalidInput
from ep_layers.tools import launch
from ep_layers.tools.bench import command as bench

_SUBCOMMANDS = {"launch": launch, "bench": bench}

_EXAMPLES = """\
examples:
  ep-layers launch --ranks 4 examples/pretrain.py --steps 200
  ep-layers bench --json
"""


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="ep-layers",
        description="Run and measure expert-parallel programs.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    subparsers = parser.add_subparsers(dest="subcommand", required=True, metavar="COMMAND")
    for name, module in _SUBCOMMANDS.items():
        module.add_arguments(
            subparsers.add_parser(
                name,
                help=module.SUMMARY,
                description=module.SUMMARY,
                epilog=module.EXAMPLES,
                formatter_class=argparse.RawDescriptionHelpFormatter,
                allow_abbrev=False,
            )
        )
    args = parser.parse_args(argv, argparse.Namespace(argv=argv))
    try:
        return _SUBCOMMANDS[args.subcommand].run(args)
    except EPError as error:
        print(f"ep-layers {args.subcommand}: {error}", file=sys.stderr)
        return 2 if isinstance(error, InvalidInput) else 1
    except KeyboardInterrupt:
        return 130
