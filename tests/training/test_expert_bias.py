"""Balancing by expert bias."""

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import ep_layers as ep
from tests.backends import on_ranks

RATE = 2**-6


@on_ranks(4)
def test_the_bias_moves_against_all_ranks_training_loads(env):
    torch.manual_seed(0)
    options = {"ep_group": env.subgroups([[0, 1], [2, 3]]), "transport": env.transport}
    layers = [
        ep.EPMoELayer(16, 8, count, 2, expert_bias_rate=rate, **options)
        for count, rate in [(4, RATE), (4, None), (6, 2 * RATE)]
    ]
    model = nn.ModuleList(layers).to(env.device)
    x = torch.randn(4, 16, device=env.device, requires_grad=True)

    def routes(*ids):
        return torch.tensor(ids, device=env.device).view(4, 2)

    # Over the four ranks, the first four experts get 16, 8, 4 and 4 routes.
    own = routes(0, 0, 0, 0, 1, 1, 2, 2) if env.rank % 2 else routes(0, 0, 0, 0, 1, 1, 3, 3)
    for layer in layers:
        checkpoint(layer.train(), x, own, use_reentrant=False).sum().backward()
        layer.eval()(x, routes(*[3] * 8))
    ep.router_stats(model)  # reading takes nothing from the update
    with pytest.raises(ep.InvalidInput, match="group lacks ranks"):
        ep.update_expert_bias(model, group=None)
    for _ in range(2):  # the second finds no routes
        ep.update_expert_bias(model, group=env.group)
        assert (layers[0].router.expert_bias / RATE).tolist() == [-1, 0, 1, 1]
        assert (layers[2].router.expert_bias / RATE).tolist() == [-2, -2, 2, 2, 2, 2]
    assert layers[1].router.expert_bias is None


@on_ranks(2, "cpu")
def test_skewed_loads_even_out(env):
    torch.manual_seed(0)
    layer = ep.EPMoELayer(16, 8, 8, 2, ep_group=env.group, score="sigmoid", expert_bias_rate=RATE)
    model = DistributedDataParallel(ep.prepare_ddp(layer), process_group=env.group)
    x = torch.randn(256, 16, generator=torch.Generator().manual_seed(env.rank)) + 1.5
    worst = []
    for _ in range(40):
        with torch.no_grad():
            model(x)
        ep.update_expert_bias(model, group=env.group)
        worst.append(ep.router_stats(layer)[""]["tokens_per_expert"].max().item() / 64)
    assert worst[0] > 2 and worst[-1] < 1.5, worst
    first, second = env.gather(layer.router.expert_bias.tolist())
    assert first == second


def test_the_bias_stays_float32_and_is_saved():
    layer = ep.EPMoELayer(16, 8, 4, 2, expert_bias_rate=RATE, dtype=torch.float16)
    layer.router.expert_bias.fill_(1 + 2**-20)
    state = layer.bfloat16().state_dict()
    assert state["router.expert_bias"].tolist() == [1 + 2**-20] * 4
    other = ep.EPMoELayer(16, 8, 4, 2, expert_bias_rate=RATE, device="meta")
    other.load_state_dict({name: w.bfloat16() for name, w in state.items()}, assign=True)
    assert other.router.expert_bias.dtype == torch.float32
    other.reset_parameters()
    assert not other.router.expert_bias.any()
    with pytest.raises(ep.InvalidInput, match="group is 'world'"):
        ep.update_expert_bias(layer, group="world")
