"""torchtitan trains to the losses of its stock dispatcher. scripts/test-torchtitan installs it."""

import importlib.util

import pytest
import torch

import ep_layers as ep
from tests.backends import on
from tests.integrations.torchtitan.training import train

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torchtitan"), reason="no torchtitan")

DISPATCHER = "ep_layers.integrations.torchtitan.token_dispatcher"
SAVING = "ep_layers.integrations.torchtitan.save_transfers"
STEPS = 4


def dispatchers_of(trainer):
    parts = trainer.model_parts[0].modules()
    return [
        part.token_dispatcher._dispatcher for part in parts if hasattr(part, "token_dispatcher")
    ]


def assert_trains_alike(env, stock, overrides, dispatches_per_step, **options):
    logged, trainer = train(env.device, overrides, steps=STEPS, **options)
    # The stock dispatcher rounds each weighted row to bfloat16, and ours only their sums.
    torch.testing.assert_close(logged, stock, rtol=2e-3, atol=0)
    dispatchers = dispatchers_of(trainer)
    assert len(dispatchers) == 2
    for dispatcher in dispatchers:
        assert dispatcher.stats()["dispatch"]["calls"] == STEPS * dispatches_per_step
        dispatcher.check()
    return dispatchers[0]


def train_in_every_way(env):
    stock, _ = train(env.device, [], steps=STEPS)
    assert stock[-1, 0] < stock[0, 0] - 1
    assert assert_trains_alike(env, stock, [DISPATCHER, SAVING], 2).transport == env.transport
    options = '={"transport": "forwarding", "ranks_per_node": 1}'
    assert assert_trains_alike(env, stock, [DISPATCHER + options], 3).transport == "forwarding"

    def pad(config):
        from torchtitan.components.quantization.utils import swap_token_dispatcher

        for layer in config.model_spec.model.layers:
            swap_token_dispatcher(layer.moe.routed_experts, 16)

    assert assert_trains_alike(env, stock, [DISPATCHER], 3, change=pad).expert_alignment == 16

    def compile_blocks(config):
        config.compile.enable, config.compile.backend = True, "aot_eager"
        config.compile.components = ["model"]
        if torch.__version__ < "2.14":  # it cannot compile torchtitan's checkpoints at all
            config.activation_checkpoint = None

    assert_trains_alike(env, stock, [DISPATCHER, SAVING], 2, change=compile_blocks)

    with pytest.raises(ep.InvalidInput, match="expert_parallel_degree is 1"):
        train(env.device, [DISPATCHER], ep_degree=1)
    with pytest.raises(ep.InvalidInput, match="num_sms is 0"):
        train(env.device, [DISPATCHER + '={"num_sms": 0}'])


@on("cpu peer")
def test_the_trainer_matches_its_stock_dispatcher(ranks):
    with ranks.throwaway(2) as world:  # the trainer uses the default group, and patches PyTorch
        world.within(240).run(train_in_every_way, 2)
