"""Ranks in different layers of a model never exchange rows."""

import copy

import pytest
import torch

import ep_layers as ep
from ep_layers.integrations.transformers import enable
from tests.backends import on_ranks
from tests.integrations.transformers import models


@on_ranks(2, "cpu peer")
def test_different_layers_and_activations(env):
    def split(**settings):
        model = models.build("mixtral", **settings).to(env.device)
        return enable(model, env.group, transport=env.transport)

    def call_experts(model, number):
        ids = torch.tensor([[0, 7]], device=env.device)
        return model.model.layers[number].mlp.experts(ids.new_ones(1, 32).float(), ids, ids.float())

    private = split() if env.rank == 1 else None
    model = split()
    private = private and copy.deepcopy(model)
    want = models.forward(models.build("mixtral"), env.rank).logits.double()
    with ep.use_dispatcher(model, ep.Dispatcher(8, env.group, transport=env.transport)):
        for _ in "first call", "later call":
            with pytest.raises(ep.RankMismatch, match="rank 1"):
                call_experts(model, env.rank)
            models.assert_near(models.forward(model, env.rank, env.device).logits, want, "logits")
    with pytest.raises(ep.RankMismatch, match="rank 1 has activation geglu"):
        call_experts(split(hidden_act=["silu", "gelu_new"][env.rank]), 0)
