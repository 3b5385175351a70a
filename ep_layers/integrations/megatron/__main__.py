"""Runs an unmodified Megatron script with the --moe-ep-layers flags."""

import argparse
import importlib
import importlib.util
import runpy
import sys
from pathlib import Path

from ep_layers.integrations.megatron import flags, options, swap


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m ep_layers.integrations.megatron",
        usage="%(prog)s SCRIPT [the script's arguments] [--moe-ep-layers ...]",
        description=__doc__,
        add_help=False,
        allow_abbrev=False,
    )
    flags.define(parser)
    # Our flags are taken out, so it does not matter how the script parses the rest.
    ours, theirs = parser.parse_known_args()
    if {"-h", "--help"} & set(theirs):
        parser.print_help()
        if theirs[0] in ("-h", "--help"):
            return
    if not theirs:
        parser.error("name the script to run")
    script = Path(theirs[0])
    if not script.is_file():
        parser.error(f"the first argument must be the script, but {theirs[0]!r} is not a file")

    sys.argv = theirs
    sys.path.insert(0, str(script.resolve().parent))
    if options.is_on(ours):
        if importlib.util.find_spec("megatron") and importlib.util.find_spec("megatron.training"):
            importlib.import_module("megatron.training")
        swap.follow_flags("runner", ours)
    runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    main()
