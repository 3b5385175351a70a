"""A user's module as `router=`, against the layer's definition."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import ep_layers as ep
from tests.backends import on_ranks
from tests.modules import definition, dense
from tests.modules.cases import Scaling, saving
from tests.modules.options import (
    EXPERTS,
    HIDDEN,
    SIZES,
    TOP_K,
    compare,
    device_inputs,
    inputs,
    whole_state,
)
from tests.training.setups import group, mesh

OPTIONS = {
    "score": "sigmoid",
    "aux_loss_coeff": 0.7,
    "seq_aux_loss_coeff": 0.5,
    "z_loss_coeff": 0.3,
    "expert_bias_rate": 0.01,
    "capacity_factor": 1.0,
    "shared_ffn_hidden_size": 24,
}
DEFINED = OPTIONS | {"renormalize": False, "route_scale": 2.5}  # which only the module knows
STATIC = {"max_tokens_per_rank": 24, "max_recv_rows": 100}


class Sigmoids(nn.Linear):
    def __init__(self, device=None):
        super().__init__(HIDDEN, EXPERTS, bias=False, device=device)

    def forward(self, tokens, topk_idx=None, expert_bias=0):
        logits = super().forward(tokens)
        scores = logits.sigmoid()
        if topk_idx is None:
            topk_idx = (scores + expert_bias).topk(TOP_K).indices.int()
        return ep.Routing(topk_idx, 2.5 * scores.gather(1, topk_idx.long().clamp(min=0)), logits)


class ByPosition(nn.Module):
    """It has no parameter, no logits and no keyword."""

    def forward(self, tokens):
        ids = torch.arange(len(tokens), device=tokens.device)[:, None] % 2
        return ep.Routing(ids, torch.full_like(tokens[:, :1], 0.5), None)


def build(env, **more):
    more |= {"ep_group": env.group, "transport": env.transport, "device": env.device}
    layer = ep.EPMoELayer(*SIZES, router=Sigmoids(env.device), **OPTIONS, **more)
    state = whole_state(DEFINED, torch.float32)
    state["router.module.weight"] = state.pop("router.weight")
    layer.load_state_dict(state)
    return layer


def matches(env, layer, run=None):
    layer.zero_grad()
    x, grad, padding = device_inputs(env, torch.float32, padded=True)
    y = (layer if run is None else run)(x, padding_mask=padding)
    y.backward(grad)
    assert layer.router.module.weight.grad is not None
    compare(env, layer, DEFINED, x, y, True)


@on_ranks(4, "cpu peer")
def test_outputs_gradients_losses_and_statistics(env):
    # rank 2 has no tokens
    layer = build(env)

    def checkpointed(**options):
        return lambda x, padding_mask: checkpoint(
            lambda x: layer(x, padding_mask=padding_mask), x, **options
        )

    selective = saving(["ep_layers.dispatch.default", "aten.mm.default"])
    torch.compiler.reset()
    for run in (
        layer,
        lambda x, padding_mask: layer.start(x, padding_mask=padding_mask)()(),
        checkpointed(use_reentrant=True),
        checkpointed(use_reentrant=False),
        checkpointed(use_reentrant=False, context_fn=selective),
        torch.compile(layer, backend="aot_eager"),
    ):
        matches(env, layer, run)
    matches(env, copy.deepcopy(layer))
    matches(env, build(env, num_chunks=2, **STATIC))


@on_ranks(2, "cpu nccl")
@pytest.mark.parametrize("wrapper", ["ddp", "layer", "block"])
def test_ddp_fsdp2_the_expert_bias_and_drawing_again(env, wrapper):
    layer, everyone = build(env), [[0, 1]]
    if wrapper == "ddp":
        model = DistributedDataParallel(ep.prepare_ddp(layer), process_group=group(env, everyone))
    else:
        meshes = {"mesh": mesh(env, everyone), "expert_mesh": mesh(env, [[0], [1]])}
        model = ep.fully_shard(layer if wrapper == "layer" else nn.Sequential(layer), **meshes)
    state, loads = definition.leaves(whole_state(DEFINED, torch.float32)), 0
    for rank in range(2):
        x, grad, _ = inputs(rank, torch.float64)
        y, stats = definition.layer(state, x, TOP_K, DEFINED)
        (((y * grad).sum() + definition.auxiliary_loss(stats, DEFINED)) / 2).backward()
        loads = loads + stats["tokens_per_expert"].double()

    x, grad, _ = device_inputs(env, torch.float32)
    model(x).backward(grad)
    for name, parameter in layer.named_parameters():
        have, want = parameter.grad, state[name.replace("module.", "")].grad
        if isinstance(have, DTensor):
            have = have.full_tensor()
        else:
            want = dense.own_part(name, want, env.rank, 2)
        dense.assert_near(have, want, torch.float32, name)
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    ep.update_expert_bias(model, group=group(env, everyone))
    moved = state["router.expert_bias"] + 0.01 * (loads.mean() - loads).sign()
    dense.assert_near(layer.router.expert_bias, moved, torch.float32, "expert_bias")

    torch.manual_seed(0)
    layer.router.reset_parameters()
    drawn = layer.router.module.weight
    torch.manual_seed(0)
    want = Sigmoids(env.device).weight
    assert torch.equal(drawn.full_tensor() if isinstance(drawn, DTensor) else drawn, want)
    assert not layer.router.expert_bias.any()


BAD_RESULTS = {
    "returned a tuple, but must return a Routing": tuple,
    "topk_idx has shape [24, 1]": lambda r: r._replace(topk_idx=r.topk_idx[:, :1]),
    "topk_idx is torch.float32": lambda r: r._replace(topk_idx=r.topk_weights),
    "topk_weights has shape [3, 2]": lambda r: r._replace(topk_weights=r.topk_weights[:3]),
    "logits is on meta": lambda r: r._replace(logits=r.logits.to("meta")),
    "returned no logits": lambda r: r._replace(logits=None),
    "expert 8": lambda r: r._replace(topk_idx=torch.full_like(r.topk_idx, 8)),
}


@on_ranks(2, "cpu peer")
@pytest.mark.parametrize("options", [{}, STATIC], ids=["dynamic", "static"])
def test_one_ranks_bad_result_is_every_ranks_error(env, options):
    layer, x = build(env, **options), device_inputs(env, torch.float32)[0]
    for words, spoil in BAD_RESULTS.items():
        hook = layer.router.module.register_forward_hook(
            lambda _, __, routing, spoil=spoil: spoil(routing) if env.rank else routing
        )
        with pytest.raises(ep.InvalidInput, match="rank 1") as raised:
            layer(x)
            ep.check(layer)
        assert words in str(raised.value)
        hook.remove()
        with contextlib.suppress(ep.InvalidInput):  # the kernels keep it for this rank too
            ep.check(layer)
    with pytest.raises(ep.InvalidInput, match=r"rank 1.*hidden_size"):
        layer(x[..., env.rank :]).sum().backward()
        assert layer.router.module.weight.grad is not None  # or DDP would wait for it
        ep.check(layer)
    ep.router_stats(layer)
    matches(env, layer)


@on_ranks(2, "cpu")
def test_ranks_with_different_routers_are_told_so(env):
    def made(router):
        return ep.EPMoELayer(*SIZES, ep_group=env.group, transport=env.transport, router=router)

    x, layers = torch.ones(3, HIDDEN), []
    with pytest.raises(ep.RankMismatch, match="rank 1 has router of your own"):
        made(Sigmoids() if env.rank else None)(x)
    for seed in (0, 1)[:: -1 if env.rank else 1]:
        torch.manual_seed(seed)
        layers.append(made(Sigmoids()))
    with pytest.raises(ep.RankMismatch, match="their weights"):
        layers[0](x)


def test_routes_are_replayed():
    layer = ep.EPMoELayer(*SIZES, router=Sigmoids(), **OPTIONS)
    state = {name.replace("module.", ""): value for name, value in layer.state_dict().items()}
    x = inputs(0, torch.float32)[0]
    ids = torch.arange(14 * 3).view(2, 7, 3) % 9 - 1
    want, _ = definition.layer(definition.leaves(state), x.double(), 3, DEFINED, ids)
    dense.assert_near(layer(x, ids.int()), want, torch.float32, "y")
    routing = layer.router(x, ids)
    assert torch.equal(routing.topk_idx, ids) and routing.logits.shape == (2, 7, EXPERTS)
    with pytest.raises(ep.InvalidInput, match="expert 8"):
        layer(x, ids + 1)


def test_the_least_router_beside_a_users_experts():
    layer = ep.EPMoELayer(32, 1, 2, 1, router=ByPosition(), experts=Scaling()).double()
    x = torch.randn(4, 32, dtype=torch.float64)
    torch.testing.assert_close(layer(x), 0.5 * x * layer.experts.module.weight[[0, 1, 0, 1]])
    assert ep.router_stats(layer)[""]["tokens_per_expert"].tolist() == [2, 2]
    with pytest.raises(ep.InvalidInput, match=r"must be torch\.float64"):
        layer(x.float())
    with pytest.raises(ep.InvalidInput, match=r"ByPosition\.forward has no such parameter"):
        layer(x, torch.zeros(4, 1, dtype=torch.int64))


def test_autocast_casts_and_the_meta_device():
    layer = ep.EPMoELayer(*SIZES, router=Sigmoids("meta"), device="meta", **OPTIONS)
    layer.to_empty(device="cpu").reset_parameters()
    with torch.autocast("cpu", torch.bfloat16):
        x = torch.randn(5, HIDDEN, dtype=torch.bfloat16)
        assert layer(x).isfinite().all() and layer.router(x).logits.dtype == torch.float32
    assert layer.bfloat16().router.expert_bias.dtype == torch.float32


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"router": Sigmoids}, "must be None or a torch.nn.Module"),
        ({"renormalize": True}, "renormalize is for the layer's own router"),
        ({"route_scale": 2.0}, "route_scale is for"),
        ({"num_groups": 2}, "num_groups is for"),
        ({"top_groups": 1}, "top_groups is for"),
        ({"expert_bias_rate": 0.1}, "has no parameter expert_bias"),
        ({"experts": nn.Identity()}, "has a floating-point parameter"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(ep.InvalidInput, match=words):
        ep.EPMoELayer(*SIZES, **{"router": ByPosition()} | options)
