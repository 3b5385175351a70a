"""A file named `deep_ep.py` that leads to this package, for processes that call no `install()`."""

import importlib.machinery
import importlib.util
import logging
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path

from ep_layers.errors import EPError

_NAME = "deep_ep"
_MARK = "# Written by `python -m ep_layers.integrations.deep_ep link`."
_TEXT = f"""{_MARK} Its `unlink` removes this file.
from ep_layers.integrations.deep_ep.alias import load

load()
"""

_log = logging.getLogger("ep_layers")


def link(folder: Path) -> Path:
    """Write the file, unless it would compete with another `deep_ep`."""
    path = folder / f"{_NAME}.py"
    if (other := _other_deep_ep([str(folder), *sys.path])) is not None:
        raise EPError(f"DeepEP is installed, at {other.origin}; uninstall it first")
    path.write_text(_TEXT)
    return path


def unlink(folder: Path) -> Path:
    path = folder / f"{_NAME}.py"
    if not _is_alias(path):
        raise EPError(f"{path} is missing, or was not written by `link`; nothing was removed")
    path.unlink()
    return path


def load() -> None:
    """What the file runs. A DeepEP that has been installed since is imported in its place."""
    del sys.modules[_NAME]
    if (other := _other_deep_ep(sys.path)) is None:
        return importlib.import_module("ep_layers.integrations.deep_ep").install()
    _log.warning("`import deep_ep` gives %s, and not ep_layers' Buffers", other.origin)
    assert other.loader is not None
    module = sys.modules[_NAME] = importlib.util.module_from_spec(other)
    other.loader.exec_module(module)


def _is_alias(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(_MARK.encode())


def _other_deep_ep(folders: list[str]) -> ModuleSpec | None:
    """Editable installs have finders of their own. A folder without code is not a DeepEP."""
    by_path = importlib.machinery.PathFinder
    specs = [by_path.find_spec(_NAME, [folder]) for folder in folders]
    specs += [finder.find_spec(_NAME, None) for finder in sys.meta_path if finder is not by_path]
    found = (spec for spec in specs if spec and spec.origin and not _is_alias(Path(spec.origin)))
    return next(found, None)
