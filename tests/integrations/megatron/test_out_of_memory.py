"""One rank's experts run out of memory."""

import pytest
import torch

import ep_layers as ep
from tests.backends import on
from tests.integrations.megatron.compare import new_layer
from tests.integrations.megatron.world import ENVIRON, WORLD_SIZE, models
from tests.transport.scenarios import fails_on_second_call

pytestmark = on("cpu peer")


@pytest.fixture
def world(world):
    """On a GPU other tests have captured graphs, after which no Dispatcher goes on from this."""
    if world.pool.device_type == "cpu":
        yield world
        return
    with world.throwaway(WORLD_SIZE, environ=ENVIRON) as own:
        yield own


def test_every_rank_raises_and_goes_on(env):
    layer = new_layer(env, ours=True)
    config = layer.config
    x = models.random(8, 1, config.hidden_size, seed=env.rank).to(env.device, config.params_dtype)
    with fails_on_second_call(env, layer.experts, "forward"):
        expected = layer(x)[0]
        with pytest.raises(ep.CapacityExceeded, match="rank 2 ran out of memory"):
            layer(x)
            layer.token_dispatcher.dispatcher.check()
    assert torch.equal(layer(x)[0], expected)
