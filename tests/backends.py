"""Decorators with which a test says where its `ranks` run. Without one, they run on ONE_NODE.

Backends are named in a string, with spaces between them. `cpu` is the collective transport over
gloo, `nccl` the same over NCCL, and `peer` the CUDA kernels. With a layout such as `-2x4` (nodes,
and ranks in each), `cpu` and `nccl` are the forwarding transport.
"""

import pytest
import torch

ONE_NODE = "cpu peer nccl"
AT_2X2 = "cpu-2x2 nccl-2x2"
ON_GPU = "peer nccl nccl-2x2"
TWO_NODES = f"{ONE_NODE} {AT_2X2}"
FURTHER_CPU_LAYOUTS = "cpu-2x4 cpu-4x2 cpu-3x2 cpu-4x1"
FURTHER_GPU_LAYOUTS = "nccl-2x4 nccl-4x2"
FORWARDING = f"{AT_2X2} {FURTHER_CPU_LAYOUTS} {FURTHER_GPU_LAYOUTS}"
EVERYWHERE = f"{ONE_NODE} {FORWARDING}"
MOST = f"{TWO_NODES} {FURTHER_GPU_LAYOUTS}"  # to which a test may add one further CPU layout
NO_GROUP = 0  # as a count for `on_ranks`: one rank whose `env.group` is None


def row(backends, *values, id=None):
    """One set of a test's arguments, on each of `backends`."""
    params = []
    for name in backends.split():
        assert name in EVERYWHERE.split(), f"there is no backend {name}"
        kind = "forwarding" if "-" in name else name
        marks = [] if name.startswith("cpu") else [pytest.mark.gpu, getattr(pytest.mark, kind)]
        params.append(pytest.param(name, *values, id=id and f"{name}-{id}", marks=marks))
    return params


def on(backends):
    """Runs the test on each of `backends`."""
    return pytest.mark.parametrize("ranks", row(backends), indirect=True)


def on_ranks(counts, backends=None):
    """Makes the test's own body run on that many ranks, or on each count of a list in turn.

    The test takes `env` in place of `ranks`. Its other arguments are sent to the ranks.
    """
    mark = pytest.mark.num_ranks(*counts if isinstance(counts, list) else [counts])
    return lambda test: mark(on(backends)(test) if backends else test)


def on_rows(names, *rows):
    """Like `parametrize`, for arguments that do not all run on the same backends."""
    params = [param for each in rows for param in each]
    return pytest.mark.parametrize(["ranks", *names.split()], params, indirect=["ranks"])


def skip_unless_gpu_has(feature):
    majors = {"grouped GEMM": (9, 10), "fused experts": (8, 9), "block-scaled FP8 GEMM": (9,)}
    if torch.cuda.get_device_capability()[0] not in majors[feature]:
        pytest.skip(f"this GPU has no {feature}")
