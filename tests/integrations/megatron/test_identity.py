"""Ranks in different MoE layers never exchange rows."""

import pytest
import torch

import ep_layers as ep
from tests.backends import on
from tests.integrations.megatron.compare import new_layer
from tests.integrations.megatron.world import models

pytestmark = on("cpu peer")


def test_different_layers_and_options(env):
    private = new_layer(env, ours=True) if env.rank == 0 else None
    layers = [new_layer(env, ours=True) for _ in range(2)]
    config = layers[0].config
    x = models.random(8, 1, config.hidden_size, seed=env.rank).to(env.device, config.params_dtype)
    for _ in "first call", "later call":
        with pytest.raises(ep.RankMismatch, match="rank 1"):
            layers[env.rank == 1](x)
        for layer in layers:
            assert torch.isfinite(layer(x)[0]).all()
    with pytest.raises(ep.RankMismatch, match="rank 1 has moe_router_topk 3"):
        new_layer(env, ours=True, moe_router_topk=3 if env.rank == 1 else 2)(x)
    del private
