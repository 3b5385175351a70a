"""A compiled layer does what the eager one does, which test_reference.py checks."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import ep_layers as ep
from ep_layers import autograd
from ep_layers.dispatcher import connection_of
from ep_layers.transport.header import Operation
from tests.backends import on_ranks

H, E, K = 32, 4, 2
RICH = {
    "aux_loss_coeff": 0.5,
    "seq_aux_loss_coeff": 0.25,
    "z_loss_coeff": 0.1,
    "expert_bias_rate": 0.01,
    "linear_bias": True,
    "shared_ffn_hidden_size": 16,
}
STATIC = {"max_tokens_per_rank": 32, "max_recv_rows": 128, "recompute_dispatch": True}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def twins(**options):
    torch.compiler.reset()
    torch.manual_seed(0)
    layer = ep.EPMoELayer(H, 16, E, K, **options)
    return layer, copy.deepcopy(layer)


def step(run, layer, x, *args, **kwargs):
    layer.zero_grad()
    x = x.clone().requires_grad_()
    y = run(x, *args, **kwargs)
    y.float().square().sum().backward()
    grads = {name: parameter.grad for name, parameter in layer.named_parameters()}
    return {"y": y.detach(), "x": x.grad, **grads, **ep.router_stats(layer)[""]}


def whole(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


@on_ranks(2)
@pytest.mark.parametrize(
    "options", [RICH, STATIC, RICH | {"num_chunks": 3}], ids=["dynamic", "static", "chunks"]
)
def test_ranks_match_eager_in_one_graph(env, options):
    layer, eager = twins(ep_group=env.group, device=env.device, transport=env.transport, **options)
    counter = CompileCounterWithBackend("aot_eager")
    run = whole(layer, counter, dynamic=True)
    torch.manual_seed(1 + env.rank)
    for length in 5, 7 + env.rank, 4:
        x = torch.randn(2, length, H, device=env.device)
        torch.testing.assert_close(step(run, layer, x), step(eager, eager, x))
    assert counter.frame_count == 1
    x = x[:, : 3 * env.rank]  # rank 0 is idle, and only some ranks compile again
    torch.testing.assert_close(step(run, layer, x), step(eager, eager, x))
    layer.dispatcher.check()


@on_ranks(4, "cpu")
@pytest.mark.parametrize("ep_size", [4, 2])
def test_prepare_ddp_leaves_one_graph(env, ep_size):
    ep_group, replicas = env.group, None
    if ep_size == 2:
        ep_group, replicas = env.subgroups([[0, 1], [2, 3]]), env.subgroups([[0, 2], [1, 3]])
    models, x = [], torch.randn(5, H, generator=torch.Generator().manual_seed(env.rank))
    for layer, wrap in zip(twins(ep_group=ep_group), (whole, lambda each: each), strict=True):
        ep.prepare_ddp(layer, expert_dp_group=replicas)
        models.append((DistributedDataParallel(wrap(layer), process_group=env.group), layer))
    for _ in range(2):
        torch.testing.assert_close(*(step(ddp, layer, x) for ddp, layer in models))


@on_ranks(2)
def test_bad_input_raises_on_every_rank(env):
    layer, _ = twins(ep_group=env.group, device=env.device, transport=env.transport)
    with pytest.raises(ep.InvalidInput, match="rank 1"):
        whole(layer)(torch.randn(3, H + env.rank, device=env.device))


@pytest.mark.parametrize("device", DEVICES)
def test_inductor_keeps_every_transfer_in_order(device):
    layer, eager = twins(device=device, aux_loss_coeff=0.5)

    def block(moe):
        def run(x):
            moe(x[:3])  # unused
            first, second = moe(x[:5] + 1), moe(x[:7] * 2)
            same = moe(x) + moe(x)
            # The inputs above are cheap to compute again, so their memory is reused.
            return second.sum(0) * (x[:7] - 1).sum(0) + same + (first + 3).cumsum(0).sum(0)

        return run

    def traced(run, moe, x):
        calls = []

        def noting(method):
            def note(transport, request, given, *args):
                num_tokens = getattr(given, "num_tokens", request.header.num_tokens)
                if request.header.operation != Operation.COMBINE:
                    calls.append((request.header.operation.name, num_tokens))
                return method(transport, request, given, *args)

            return note

        kind = type(connection_of(moe.dispatcher).transport_for(x))
        names = "dispatch", "redispatch", "combine"
        with mock.patch.multiple(kind, **{name: noting(getattr(kind, name)) for name in names}):
            return step(run, moe, x), calls

    x = torch.randn(9, H, device=device)
    # A cached graph would not be scheduled again. The other two save time in the C++ compiler.
    options = {
        "fx_graph_cache": False,
        "cpp.vec_isa_ok": False,
        "cpp_cache_precompile_headers": False,
    }
    got, got_calls = traced(whole(block(layer), "inductor", options=options), layer, x)
    want, want_calls = traced(block(eager), eager, x)
    assert [count for name, count in got_calls if name == "DISPATCH"] == [3, 5, 7, 9, 9]
    assert got_calls == want_calls
    assert got.keys() == want.keys()
    for name, value in want.items():
        # Gradients reach 1e5 here, so a small element carries the rounding of far larger terms.
        torch.testing.assert_close(got[name], value, rtol=0, atol=1e-5 * float(value.abs().max()))


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_routes_padding_and_callbacks(device):
    layer, eager = twins(device=device, capacity_factor=1.0)
    x, ids = torch.randn(6, H, device=device), torch.randint(E, (6, K), device=device)
    weights = torch.rand(6, K, device=device)
    options = {"padding_mask": torch.arange(6, device=device) > 3, "on_combine": torch.sin}
    results = []
    for run, moe in (whole(layer), layer), (eager, eager):
        leaf = weights.clone().requires_grad_()
        cast = torch.autocast(device, torch.bfloat16)(run)
        results.append(step(cast, moe, x, ids, leaf, **options) | {"weights": leaf.grad})
    assert results[0]["router.weight"] is None
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_outside_counts_loads_once(device, reentrant):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    layer, eager = twins(device=device, dtype=dtype, **RICH)
    run, x = whole(layer), torch.randn(6, H, device=device, dtype=dtype)
    got = step(lambda x: checkpoint(run, x, use_reentrant=reentrant), layer, x)
    assert got["tokens_per_expert"].sum() == 6 * K
    torch.testing.assert_close(got, step(eager, eager, x))


def test_plan_lives_as_long_as_its_graph():
    layer, _ = twins()
    run, x, plans = whole(layer), torch.randn(6, H), []
    start = autograd.combine

    def note(link, header, rows, plan, *args):
        plans.append(weakref.ref(plan))
        return start(link, header, rows, plan, *args)

    run(x).sum().backward(retain_graph=True)
    once = layer.router.weight.grad.clone()
    gc.disable()
    try:
        with mock.patch.object(autograd, "combine", note):
            y = run(x)
            y.sum().backward(retain_graph=True)
            assert plans[-1]() is not None
            y.sum().backward()
            assert plans[-1]() is None
            y = run(x)
            del y
            assert plans[-1]() is None
            y = checkpoint(run, x, use_reentrant=False)
            assert y.requires_grad and plans[-1]() is None
    finally:
        gc.enable()
    torch.testing.assert_close(layer.router.weight.grad, 3 * once)


def test_layers_share_a_graph_but_not_their_loads():
    first, second = twins()
    second.reset_parameters()
    counter = CompileCounterWithBackend("aot_eager")
    run, x = whole(lambda moe, x: moe(x), counter), torch.randn(6, H)
    with torch.inference_mode():
        for moe in first, second:
            torch.testing.assert_close(run(moe, x), moe(x))
            assert ep.router_stats(moe)[""]["tokens_per_expert"].sum() == 2 * 6 * K
    assert counter.frame_count == 1


def test_hook_on_a_part_is_a_graph_break():
    layer, eager = twins()
    for moe in layer, eager:
        moe.experts.register_forward_hook(lambda module, args, rows: 2 * rows)
    x = torch.randn(6, H)
    with pytest.raises(torch._dynamo.exc.Unsupported):
        whole(layer)(x)
    torch.compiler.reset()
    run = torch.compile(layer, backend="aot_eager")
    torch.testing.assert_close(step(run, layer, x), step(eager, eager, x))


def test_copied_tape_is_an_error():
    layer, _ = twins()
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        y = whole(layer)(torch.randn(6, H))
    with pytest.raises(ep.EPError, match="offloading"):
        y.sum().backward()
