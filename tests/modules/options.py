"""A layer with any of its options on one rank, paired with its definition."""

import torch

import ep_layers as ep
from tests.modules import definition, dense

SIZES = HIDDEN, WIDTH, EXPERTS, TOP_K = 64, 40, 8, 2
LENGTHS = (7, 12, 0, 3)


def whole_state(options, dtype, sizes=SIZES):
    generator = torch.Generator().manual_seed(0)
    shapes = ep.EPMoELayer(*sizes, device="meta", **options).state_dict()
    return {
        name: (torch.randn(like.shape, generator=generator) / 8).to(dtype)
        for name, like in shapes.items()
    }


def build(env, options, dtype=torch.float32, sizes=SIZES, **more):
    more |= {"ep_group": env.group, "transport": env.transport}
    layer = ep.EPMoELayer(*sizes, device=env.device, dtype=dtype, **options, **more)
    layer.load_state_dict(whole_state(options, dtype, sizes))
    return layer


def inputs(rank, dtype, padded=False, step=0):
    generator = torch.Generator().manual_seed(1 + rank + 10 * step)
    x, grad = torch.randn(2, 2, LENGTHS[rank], HIDDEN, generator=generator).to(dtype)
    if not padded:
        return x, grad, None
    padding = torch.rand(x.shape[:2], generator=generator) < 0.3
    return x.masked_fill(padding[..., None], torch.nan), grad, padding


def device_inputs(env, *args, **kwargs):
    made = inputs(env.rank, *args, **kwargs)
    x, grad, padding = (None if part is None else part.to(env.device) for part in made)
    return x.requires_grad_(), grad, padding


def pairs(env, layer, options, x, y, padded=False, step=0, sizes=SIZES):
    """(ours, the definition's) for the output and every gradient; and the statistics."""
    state = definition.leaves(whole_state(options, x.dtype, sizes))
    # Without DDP, only the experts get gradients from other ranks' tokens.
    others = {name: w if name.startswith("experts.") else w.detach() for name, w in state.items()}
    for rank in range(env.num_ranks):
        theirs, grad, padding = inputs(rank, x.dtype, padded, step)
        theirs, weights = theirs.double().requires_grad_(), state if rank == env.rank else others
        want, stats = definition.layer(weights, theirs, TOP_K, options, padding=padding)
        ((want * grad).sum() + definition.auxiliary_loss(stats, options)).backward()
        if rank == env.rank:
            found, own_stats = {"y": (y, want.detach()), "x.grad": (x.grad, theirs.grad)}, stats
    for name, parameter in layer.named_parameters():
        name = name.replace("module.", "")
        want = dense.own_part(name, state[name].grad, env.rank, env.num_ranks)
        found[f"{name}.grad"] = parameter.grad, want
    return found, own_stats


def compare(env, layer, options, x, y, *args):
    ep.check(layer)
    found, stats = pairs(env, layer, options, x, y, *args)
    for name, (have, want) in found.items():
        dense.assert_near(have, want, x.dtype, name)
    have = ep.router_stats(layer)[""]
    assert set(have) == {*stats, "rows_computed"}
    for name, want in stats.items():
        dense.assert_near(have[name], want, torch.float32, name)
    return stats
