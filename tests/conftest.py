import pytest
import torch

from tests.ranks import Pool, Ranks

BACKENDS = [
    "cpu",
    pytest.param("peer", marks=[pytest.mark.gpu, pytest.mark.peer]),
    pytest.param("nccl", marks=[pytest.mark.gpu, pytest.mark.nccl]),
]


def pytest_configure(config):
    # References are small, and a pool of threads that competes with the ranks only waits for cores.
    torch.set_num_threads(1)
    for marker in [
        "gpu: needs a CUDA device, and is skipped without one",
        "peer: runs on the peer transport",
        "nccl: runs on the collective transport with CUDA tensors",
        "backends(*names): runs on these backends of the `ranks` fixture only",
    ]:
        config.addinivalue_line("markers", marker)


def _applies(item):
    marker = item.get_closest_marker("backends")
    return marker is None or item.callspec.params["ranks"] in marker.args


def pytest_collection_modifyitems(items):
    items[:] = filter(_applies, items)
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no GPU"))


@pytest.fixture(scope="session")
def pools():
    by_device = {"cpu": Pool("cpu"), "cuda": Pool("cuda")}
    yield by_device
    for pool in by_device.values():
        pool.close()


@pytest.fixture(scope="session", params=BACKENDS)
def ranks(request, pools):
    """Up to 8 ranks on each backend. `@pytest.mark.backends("cpu", "peer")` picks some."""
    if request.param == "cpu":
        return Ranks(pools["cpu"], "cpu", seconds=180)
    return Ranks(pools["cuda"], request.param, seconds=60)
