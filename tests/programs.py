"""Where the checkout is, and how a test runs one of its programs in the test's own process."""

import contextlib
import importlib
import io
import sys
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[1]


def import_example(name, folder="examples"):
    with mock.patch.object(sys, "path", [str(ROOT / folder), *sys.path]):
        return importlib.import_module(name)


def run_example(env, name, *arguments):
    """Runs examples/NAME.py on the ranks of `env`. Returns its exit status, stdout and stderr."""
    program = import_example(name)
    job = import_example("job").Job(env.device, env.group)
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        status = job.exit_status(program.run, program.parse_arguments(list(map(str, arguments))))
    return status, out.getvalue(), err.getvalue()
