"""Makes `import deep_ep` give ep_layers' Buffers in every process of this Python environment."""

import argparse
import sys
import sysconfig
from pathlib import Path

from ep_layers.errors import EPError
from ep_layers.integrations.deep_ep import alias


def add_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument("action", choices=["link", "unlink"], help="write or remove deep_ep.py")
    parser.add_argument(
        "--target", type=Path, help="the folder for that file; by default, site-packages"
    )
    return parser


def main(arguments: list[str] | None = None) -> None:
    name = "python -m ep_layers.integrations.deep_ep"
    given = add_arguments(argparse.ArgumentParser(name, description=__doc__)).parse_args(arguments)
    folder = given.target or Path(sysconfig.get_path("purelib"))
    try:
        if given.action == "link":
            print(f"Wrote {alias.link(folder)}")
        else:
            print(f"Removed {alias.unlink(folder)}")
    except (EPError, OSError) as error:
        sys.exit(f"{name}: {error}")


if __name__ == "__main__":
    main()
