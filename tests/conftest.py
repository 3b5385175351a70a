import ctypes
import inspect

import pytest
import torch

from tests.backends import NO_GROUP, ONE_NODE, row
from tests.ranks import Pool, Ranks
from tests.reference import World
from tests.worker import finish_importing


def _reuse_freed_memory():
    """Or each large temporary of a reference is mapped afresh, which costs more than its sums."""
    libc, trim_threshold, mmap_max = ctypes.CDLL(None), -1, -4
    libc.mallopt(trim_threshold, 1 << 30)
    libc.mallopt(mmap_max, 0)


def pytest_configure(config):
    if not torch.cuda.is_available():
        _reuse_freed_memory()
    # References are small, and a pool of threads that competes with the ranks only waits for cores.
    torch.set_num_threads(1)
    if not (torch.cuda.is_available() or config.option.collectonly):
        asked = config.option.markexpr
        config.option.markexpr = f"not gpu and ({asked})" if asked else "not gpu"


def pytest_collection_finish():
    finish_importing()


@pytest.fixture(scope="session")
def pools():
    by_device = {"cpu": Pool("cpu"), "cuda": Pool("cuda")}
    yield by_device
    for pool in by_device.values():
        pool.close()


@pytest.fixture(scope="session", params=row(ONE_NODE))
def ranks(request, pools):
    """Up to 8 ranks, on each backend that the test names with a decorator of tests/backends.py."""
    backend, _, layout = request.param.partition("-")
    pool, seconds = (pools["cpu"], 180) if backend == "cpu" else (pools["cuda"], 60)
    if not layout:
        return Ranks(pool, backend, seconds)
    num_nodes, ranks_per_node = map(int, layout.split("x"))
    return Ranks(pool, backend, seconds, num_nodes * ranks_per_node, ranks_per_node)


@pytest.fixture
def env(request, ranks):
    """What sends a test that takes `env` to its ranks, where that argument is a `worker.Env`."""

    def run(test, **arguments):
        for count in request.node.get_closest_marker("num_ranks").args:
            if count == NO_GROUP:
                ranks.run_alone(test, **arguments)
            else:
                ranks.run(test, count, **arguments)

    return run


def pytest_pyfunc_call(pyfuncitem):
    names = inspect.signature(pyfuncitem.obj).parameters
    if "env" not in names:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in names}
    arguments.pop("env")(pyfuncitem.obj, **arguments)
    return True


@pytest.fixture(autouse=True)
def _prepare_ranks(request, monkeypatch):
    if "ranks" in request.fixturenames:
        ranks = request.getfixturevalue("ranks")
        ranks.pool.close_if_worn()
        if ranks.ranks_per_node:
            monkeypatch.setattr(World, "num_hops", 3)  # each rounds a forwarded sum
