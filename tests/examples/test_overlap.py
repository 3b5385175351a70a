"""examples/overlap.py."""

import contextlib
import io
import re
import sys
from pathlib import Path
from unittest import mock

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(env, chunks):
    with mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]):
        import job
        import overlap
    args = overlap.parse_arguments([f"--chunks={chunks}", f"--transport={env.transport}"])
    with contextlib.redirect_stdout(io.StringIO()) as out:
        return overlap.run(job.Job(env.device, env.group), args), out.getvalue()


def test_interleaving_and_chunks_change_neither_loss_nor_gradients(ranks):
    losses = []
    for chunks in 1, 3:
        (status, out), other = ranks.run(example, 2, chunks)
        assert (status, other) == (0, (0, "")), out
        losses += map(float, re.match(r"loss (\S+) interleaved, (\S+) in turn", out).groups())
    assert losses == pytest.approx([losses[0]] * 4, rel=1e-5)
