"""Ranks with one seed draw different experts."""

import pytest
import torch
from torch import nn

import ep_layers as ep
from tests.backends import on_ranks
from tests.training import pairs


@on_ranks(4)
def test_an_initialiser_draws_the_same_experts_at_every_size(env):
    def init(name, weight):
        assert not torch.is_grad_enabled() and weight.dim() == 2
        if name == "down_proj":
            nn.init.orthogonal_(weight)

    found = []
    for net in pairs.in_ddp(env, 1), pairs.in_ddp(env, 4), pairs.in_fsdp(env, 2):
        torch.manual_seed(5)
        ep.init_experts(net, init)
        found.append([*pairs.whole(net), torch.rand(3), torch.rand(3, device=env.device)])
    for other in found[1:]:
        assert all(map(torch.equal, other, found[0]))
    down = found[0][-3]
    torch.testing.assert_close(down @ down.mT, torch.eye(16).expand(8, -1, -1))
    assert len(down.unique(dim=0)) == 8
    with pytest.raises(ep.InvalidInput, match="init is None"):
        ep.init_experts(net, None)


class Own(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(count, pairs.HIDDEN, pairs.HIDDEN))
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.normal_(self.weight)

    def forward(self, got):
        segments = got.tokens.split(got.tokens_per_expert_cpu.tolist())
        return torch.cat([rows @ each for rows, each in zip(segments, self.weight, strict=True)])


@on_ranks(2, "cpu")
def test_ranks_that_drew_the_same_experts_do_not_step(env):
    def step(change, count=4):
        torch.manual_seed(0)
        layer = ep.EPMoELayer(pairs.HIDDEN, 1, 2 * count, 2, ep_group=env.group, experts=Own(count))
        with torch.no_grad():
            change(layer, layer.experts.module.weight)
        pairs.backward(env, layer)
        torch.optim.SGD(layer.parameters(), lr=0).step()
        return len(pairs.whole(layer)[-1].unique(dim=0))

    with pytest.raises(ep.InvalidInput, match=r"all hold the same 4 experts.*init_experts"):
        step(lambda layer, weight: None)
    with pytest.raises(ep.InvalidInput, match="all hold the same 1 experts"):
        step(lambda layer, weight: None, 1)
    assert step(lambda layer, weight: layer.reset_parameters(), 1) == 2
    assert step(lambda layer, weight: layer.reset_parameters()) == 8
    assert step(lambda layer, weight: ep.init_experts(layer, lambda _, w: w.normal_())) == 8
    # Upcycling copies one expert on purpose, and a checkpoint may repeat any.
    assert step(lambda layer, weight: weight.copy_(weight[0].clone())) == 1
    assert step(lambda layer, weight: layer.load_state_dict(layer.state_dict())) == 4
