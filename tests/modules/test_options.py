"""The layer's routers and experts over several ranks, against their definition."""

import copy
import gc
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import ep_layers as ep
from ep_layers import autograd
from tests.backends import on, on_ranks
from tests.modules.options import (
    EXPERTS,
    HIDDEN,
    SIZES,
    WIDTH,
    build,
    compare,
    device_inputs,
    inputs,
    whole_state,
)

STATIC = {"max_tokens_per_rank": 24, "max_recv_rows": 100}
SHARED = {"shared_ffn_hidden_size": 24}
EVERYTHING = SHARED | {
    "score": "sigmoid",
    "route_scale": 2.5,
    "num_groups": 4,
    "top_groups": 2,
    "aux_loss_coeff": 0.7,
    "seq_aux_loss_coeff": 0.5,
    "z_loss_coeff": 0.3,
    "expert_bias_rate": 0.01,
    "capacity_factor": 1.0,
    "shared_gate": True,
    "recompute_dispatch": True,
}
OPTIONS = {
    "everything": EVERYTHING,
    "everything_static": EVERYTHING | STATIC,
    "geglu": SHARED | {"activation": "geglu", "renormalize": False},
    "clamped": SHARED | {"activation": "clamped_swiglu", "linear_bias": True},
    "squared_relu": SHARED | {"activation": "squared_relu", "recompute_dispatch": True},
    "dropping": {"capacity_factor": 0.5},
}


def one_step(env, name, reentrant=None):
    options, padded = OPTIONS[name], name.startswith("everything")
    layer = build(env, options)
    x, grad, padding = device_inputs(env, torch.float32, padded)

    def call(x):
        return layer(x, padding_mask=padding)

    y = call(x) if reentrant is None else checkpoint(call, x, use_reentrant=reentrant)
    y.backward(grad)
    return int(compare(env, layer, options, x, y, padded).get("dropped_routes", 0))


@on("cpu peer")
@pytest.mark.parametrize("name", OPTIONS)
def test_four_ranks(ranks, name):
    assert any(ranks.run(one_step, 4, name)) == ("capacity_factor" in OPTIONS[name])


@pytest.mark.parametrize("reentrant", [True, False])
def test_under_activation_checkpointing(ranks, reentrant):
    ranks.run(one_step, 2, "everything", reentrant)


@pytest.mark.usefixtures("grouped_gemm")
@on_ranks(2, "peer")
def test_every_option_replays_in_a_cuda_graph(env):
    options = OPTIONS["everything_static"]
    layer = build(env, options, torch.bfloat16)
    x, grad, padding = device_inputs(env, torch.bfloat16, True)
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        layer(x.detach().requires_grad_(), padding_mask=padding).backward(grad)
        ep.router_stats(layer)
    layer.zero_grad()
    gc.collect()  # what earlier tests left behind must not be freed during the capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        y = layer(x, padding_mask=padding)
        y.backward(grad)
    for step in 1, 2:
        fresh = inputs(env.rank, torch.bfloat16, True, step)
        for tensor, value in zip((x, grad, padding), fresh, strict=True):
            tensor.detach().copy_(value)
        graph.replay()
        compare(env, layer, options, x, y, True, step)


@on_ranks(2, "cpu peer")
def test_recompute_dispatch_frees_the_rows_and_changes_no_bit(env):
    results = []
    for again in False, True:
        layer, rows = build(env, {"recompute_dispatch": again}, torch.bfloat16), []
        layer.experts.register_forward_pre_hook(
            lambda _, args, rows=rows: rows.append(weakref.ref(args[0].tokens.untyped_storage()))
        )
        x, grad, _ = device_inputs(env, torch.bfloat16)
        y = layer(x)
        ep.check(layer)
        assert (rows[0]() is None) == again
        y.backward(grad, retain_graph=True)
        y.backward(grad)
        results.append([y, x.grad, *(parameter.grad for parameter in layer.parameters())])
    torch.testing.assert_close(*results, rtol=0, atol=0)

    layer.router.requires_grad_(False)
    x = x.detach()
    y = layer(x)
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(grad)


@on_ranks(2, "cpu peer")
def test_mistakes_still_reach_every_rank(env):
    layer = build(env, OPTIONS["everything_static"])
    x, _, padding = device_inputs(env, torch.float32, True)
    y = layer(x[..., 1:] if env.rank else x, padding_mask=padding)
    y.sum().backward()
    assert all(parameter.grad is not None for parameter in layer.parameters())
    with pytest.raises(ep.InvalidInput, match=r"rank 1.*hidden_size"):
        ep.check(layer)
    layer = build(env, OPTIONS["dropping"])
    with pytest.raises(ep.InvalidInput, match="expert 8"):
        layer(x, torch.full((*x.shape[:2], 2), 8, device=env.device))


def test_dropping_keeps_the_heaviest_routes_and_then_the_earliest():
    layer, x = ep.EPMoELayer(8, 8, 2, 1, renormalize=True, capacity_factor=1.1), torch.randn(20, 8)
    weights = torch.ones(20, 1)
    weights[0], weights[1], weights[19] = torch.nan, 0.5, 2
    y = layer(x, torch.zeros(20, 1, dtype=torch.int64), weights)
    assert y.any(1).nonzero().flatten().tolist() == [*range(2, 12), 19]


def test_the_shared_expert_runs_while_the_tokens_travel(monkeypatch):
    layer, events = ep.EPMoELayer(*SIZES, **SHARED), []
    start = autograd.start_dispatch

    def watched(*args):
        hook = start(*args)
        events.append("start")
        return lambda: events.append("wait") or hook()

    monkeypatch.setattr(autograd, "start_dispatch", watched)
    layer.shared_expert.register_forward_hook(lambda *_: events.append("shared"))
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(torch.randn(3, HIDDEN)).dtype == torch.bfloat16
    assert events == ["start", "shared", "wait"]


class Mine(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.up_proj = nn.Parameter(torch.zeros(count, WIDTH, HIDDEN))
        self.down_proj = nn.Parameter(torch.zeros(count, HIDDEN, WIDTH))
        self.register_buffer("calls", torch.zeros(count))

    def forward(self, got):
        self.calls += got.tokens_per_expert
        parts = got.tokens.split(got.tokens_per_expert_cpu.tolist())
        triples = zip(parts, self.up_proj, self.down_proj, strict=True)
        return torch.cat([F.relu(rows @ up.T).square() @ down.T for rows, up, down in triples])


@on_ranks(4, "cpu nccl")
def test_a_users_own_experts(env, tmp_path):
    def mine(group):
        experts = Mine(EXPERTS // (1 if group is None else group.size()))
        layer = ep.EPMoELayer(*SIZES, ep_group=group, transport=env.transport, experts=experts)
        return layer.to(env.device)

    options = {"activation": "squared_relu"}
    state = whole_state(options, torch.float32)
    state = {name.replace("experts.", "experts.module."): w for name, w in state.items()}
    state["experts.module.calls"] = torch.arange(8.0)
    layer = mine(env.group)
    layer.load_state_dict(state)
    assert state["experts.module.calls"].shape == (8,)
    DistributedDataParallel(ep.prepare_ddp(copied := copy.deepcopy(layer)), process_group=env.group)
    dcp.save(nn.Sequential(copied).state_dict(), checkpoint_id=tmp_path, process_group=env.group)
    alone = nn.Sequential(mine(None))
    dcp.load(alone.state_dict(), checkpoint_id=tmp_path, process_group=env.group)
    torch.testing.assert_close(alone[0].state_dict(), state, check_device=False)

    x, grad, _ = device_inputs(env, torch.float32)
    y = layer(x)
    y.backward(grad)
    compare(env, layer, options, x, y)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"hidden_size": 0}, "hidden_size is 0"),
        ({"moe_ffn_hidden_size": 2.5}, "moe_ffn_hidden_size is 2.5"),
        ({"top_k": 9}, "top_k is 9, but num_experts is 8"),
        ({"aux_loss_coeff": -1}, "aux_loss_coeff is -1"),
        ({"z_loss_coeff": float("nan")}, "z_loss_coeff is nan"),
        ({"dtype": torch.int32}, "dtype is torch.int32"),
        ({"transport": "post"}, "transport"),
        ({"dispatcher": "mine"}, "must be a Dispatcher"),
        ({"dispatcher": "mine", "num_sms": 4}, "num_sms cannot be given with dispatcher="),
        *(({"num_chunks": count}, "num_chunks") for count in (0, 1.5, True, None)),
        ({"score": "tanh"}, "score is 'tanh'"),
        ({"renormalize": "no"}, "renormalize is 'no'"),
        ({"route_scale": 0}, "route_scale is 0"),
        ({"num_groups": 3}, "must divide num_experts, 8"),
        ({"num_groups": 8, "top_groups": 1}, "top_groups is 1, but must be from 2"),
        ({"top_groups": 2}, "to num_groups, 1"),
        ({"seq_aux_loss_coeff": -1}, "seq_aux_loss_coeff is -1"),
        ({"expert_bias_rate": float("inf")}, "expert_bias_rate is inf"),
        ({"capacity_factor": 0}, "capacity_factor is 0"),
        ({"activation": "relu"}, "activation is 'relu'"),
        ({"linear_bias": 1}, "linear_bias is 1"),
        ({"shared_ffn_hidden_size": 0}, "shared_ffn_hidden_size is 0"),
        ({"shared_gate": True}, "needs a shared expert"),
        ({"fused": "on"}, "fused is 'on'"),
        ({"expert_sms": 0}, "expert_sms is 0"),
        ({"experts": Mine}, "must be None, 'transformer_engine' or"),
        ({"experts": Mine(4)}, r"up_proj is \[4, 40, 64\], but must be \[8, ...\]"),
        ({"experts": Mine(8), "recompute_dispatch": True}, "for the layer's own experts"),
    ],
)
def test_bad_options_are_refused(options, words):
    sizes = {"hidden_size": HIDDEN, "moe_ffn_hidden_size": WIDTH, "num_experts": 8, "top_k": 2}
    with pytest.raises(ep.InvalidInput, match=words):
        ep.EPMoELayer(**sizes | options)
