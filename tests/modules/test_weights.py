"""How a layer gets its weights: drawn from a seed, or loaded."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist

import ep_layers as ep
from tests.backends import on_ranks
from tests.modules import dense

SIZES = (16, 8, 8, 2)


@on_ranks(4, "cpu peer")
def test_a_seed_gives_one_model_at_every_size(env):
    def build(group, device):
        torch.manual_seed(5)
        layer = ep.EPMoELayer(*SIZES, ep_group=group, device=device)
        if device == "meta":
            assert layer.state_dict()["experts.down_proj"].shape == (8, 16, 8)
            with pytest.raises(ep.InvalidInput, match="to_empty"):
                layer(torch.zeros(1, 16))
            layer.to_empty(device=env.device).reset_parameters()
        later = torch.cat([torch.rand(2), torch.rand(2, device=env.device).cpu()])
        return dict(layer.named_parameters()), later

    whole, later = build(None, env.device)
    for name in dense.NAMES[1:]:
        assert len(whole[name].flatten(1).unique(dim=0)) == 8
        bound = whole[name].shape[-1] ** -0.5
        assert 0.9 * bound < whole[name].abs().max() <= bound
    for group in env.group, env.subgroups([[0, 1], [2, 3]]):
        for device in env.device, "meta":
            parts, after = build(group, device)
            assert torch.equal(after, later)
            for name, part in parts.items():
                assert torch.equal(
                    part, dense.own_part(name, whole[name], group.rank(), group.size())
                )


def test_layers_differ_from_each_other():
    first, second = (ep.EPMoELayer(*SIZES).experts.down_proj for _ in range(2))
    assert len(torch.cat([first, second]).flatten(1).unique(dim=0)) == 16


@on_ranks(4, "cpu")
def test_a_state_dict_loads_at_any_size(env):
    from torch.distributed.tensor import DTensor

    whole = dense.random_weights(*SIZES[:3])
    source = ep.EPMoELayer(*SIZES, ep_group=env.group)
    source.load_state_dict(whole)
    state = source.state_dict()
    assert [isinstance(state[name], DTensor) for name in dense.NAMES] == [False, True, True]
    assert torch.equal(state["experts.down_proj"].full_tensor(), whole["experts.down_proj"])

    pairs = env.subgroups([[0, 2], [1, 3]])
    for group in None, pairs, dist.DeviceMesh.from_group(pairs, "cpu"), env.group:
        for given in state, whole:
            for device in "cpu", "meta":
                layer = ep.EPMoELayer(*SIZES, ep_group=group, device=device)
                layer.load_state_dict(given, assign=device == "meta")
                place = layer.dispatcher.rank, layer.dispatcher.num_ranks
                for name, parameter in layer.named_parameters():
                    assert type(parameter) is torch.nn.Parameter
                    assert torch.equal(parameter, dense.own_part(name, whole[name], *place))

    with pytest.raises(ep.InvalidInput, match="must cover all 8 experts"):
        source.load_state_dict(dict(source.named_parameters()))
    with pytest.raises(ep.InvalidInput, match=r"this layer's is \[8, 16, 16\]"):
        source.load_state_dict(dense.random_weights(16, 4, 8))

    file = io.BytesIO()
    torch.save(state, file)
    of_rank_0 = torch.load(io.BytesIO(env.gather(file.getvalue())[0]), weights_only=False)
    if env.rank:
        with pytest.raises(ep.InvalidInput, match="only the experts of the rank that saved it"):
            source.load_state_dict(of_rank_0)


def test_copies_work_alone():
    layer, x = ep.EPMoELayer(*SIZES), torch.randn(5, 16)
    y = layer(x)
    assert torch.equal(copy.deepcopy(layer)(x), y)
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x), y)
    torch.testing.assert_close(layer.double()(x.double()).float(), y)
