"""What users of transformers commonly do gives the whole model's result, or a clear error."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import ep_layers as ep
from ep_layers.integrations.transformers import enable
from tests.backends import on, on_ranks
from tests.integrations.transformers import models


def drawn(env, folder):
    for kind in "mixtral", "gpt_oss":
        states = []
        for group in env.group, None:
            with torch.device("meta"):
                model = AutoModelForCausalLM.from_config(models.build(kind).config)
            enable(model, group).to_empty(device="cpu")
            for parameter in model.parameters():
                parameter.data.fill_(torch.nan)
            torch.manual_seed(1)
            model.init_weights()
            states.append(ep.full_state_dict(model.state_dict()))
        torch.testing.assert_close(*states, rtol=0, atol=0)
        down = states[0]["model.layers.1.mlp.experts.down_proj"]
        assert down.std().item() == pytest.approx(model.config.initializer_range, rel=0.1)
        assert len(down.unique(dim=0)) == models.EXPERTS

    # As in plain transformers, weights that are there already are not drawn again.
    for model in enable(models.build("mixtral"), env.group), models.load(env, folder):
        model.init_weights()
        want = models.build("mixtral").state_dict()
        torch.testing.assert_close(ep.full_state_dict(model.state_dict()), want, rtol=0, atol=0)


@on("cpu")
def test_init_weights_draws_the_experts(ranks, tmp_path):
    models.build("mixtral").save_pretrained(tmp_path)
    ranks.run(drawn, 2, tmp_path)


@on_ranks(2, "cpu")
def test_an_optimizer_made_before_enable_trains_the_experts(env):
    model = models.build("olmoe")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    experts = enable(model, env.group).model.layers[0].mlp.experts
    before = experts.down_proj.clone()
    models.forward(model, env.rank).loss.backward()
    optimizer.step()
    torch.testing.assert_close(experts.down_proj, before - 0.1 * experts.down_proj.grad)
