"""These tests need megatron-core; scripts/test-megatron sets up both supported versions."""

import importlib.util

import pytest

from tests.integrations.megatron.world import (
    ENVIRON,
    START_SECONDS,
    WORLD_SIZE,
    Layout,
    enter,
    megatron_version,
)

_INSTALLED = importlib.util.find_spec("megatron") and importlib.util.find_spec("megatron.core")


@pytest.fixture(scope="package", autouse=True)
def _needs_megatron():
    if not _INSTALLED:
        pytest.skip("megatron-core is not installed")


@pytest.fixture(scope="package")
def training_loop():
    if megatron_version() < (0, 21):
        pytest.skip("this wheel has no megatron.training")


@pytest.fixture(scope="package")
def world(ranks):
    """Ranks of their own, because Megatron takes over the default process group."""
    with ranks.throwaway(WORLD_SIZE, environ=ENVIRON) as own:
        yield own


@pytest.fixture
def env(world):
    """Every rank runs the test, under its `layout`, its `case`'s or the default one."""

    def run(test, **arguments):
        layout = arguments.get("layout", Layout())
        if case := arguments.get("case"):
            case.skip_unless_possible(world)
            layout = case.layout
        world.within(START_SECONDS).run(enter, WORLD_SIZE, layout)
        world.run(test, WORLD_SIZE, **arguments)

    return run
