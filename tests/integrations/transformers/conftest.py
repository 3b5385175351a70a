import importlib.util

import pytest

from tests.ranks import Pool, Ranks

collect_ignore_glob = [] if importlib.util.find_spec("transformers") else ["*"]


@pytest.fixture(scope="package")
def world():
    """Two CPU ranks that are the whole world, as a `DistributedConfig` and `Trainer` need."""
    pool = Pool("cpu", 2, {"CUDA_VISIBLE_DEVICES": ""})
    yield Ranks(pool, "cpu", 180)
    pool.close()


@pytest.fixture(scope="package")
def published(tmp_path_factory):
    """By family, the folder of a quantised checkpoint. Copy one to change it."""
    from tests.integrations.transformers import quantized

    return quantized.publish_all(tmp_path_factory.mktemp("published"))
