"""Training with expert_precision, on Hopper's kernels or emulated."""

import contextlib
import dataclasses
import functools
import gc
import logging
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import ep_layers as ep
from ep_layers.choices import ACTIVATIONS
from ep_layers.modules.experts import fp8_gemms, gather, kernel_choice
from ep_layers.modules.router.router import Router, is_stock
from ep_layers.transport.peer.channel import Channel
from tests.backends import NO_GROUP, on, on_ranks, skip_unless_gpu_has
from tests.modules.cases import Scaling, poison, saving
from tests.modules.fp8.runs import FP8, Run, assert_same, no_fallback
from tests.modules.joining import joined
from tests.modules.lending.skewed import eager_to_lend, never_waiting
from tests.modules.traces import kernels_of

STATIC = {"max_tokens_per_rank": 150, "max_recv_rows": 700}


@on_ranks(NO_GROUP, "cpu peer")
def test_errors_are_those_of_the_blockwise_recipe(env):
    for activation in ACTIVATIONS:
        Run(env, {"activation": activation}, tokens=(300,)).check()
    Run(env, tokens=(400,), hidden=384, width=256, dtype=torch.float32).check()


@on_ranks(4, "cpu peer nccl cpu-2x2 nccl-2x2")
def test_every_transport_carries_tokens_and_gradients_in_fp8(env):
    for options in {}, STATIC | {"expert_alignment": 16, "recompute_dispatch": True}:
        run = Run(env, options)
        poison(env.device)
        run.check()


def staged(layer, x, ids):
    return layer.start(x, ids)()()


def checkpointed(layer, x, ids, **options):
    return checkpoint(layer, x, ids, **options)


def apart(layer, x, ids):
    """As Megatron's schedule, whose steps have graphs of their own."""
    weights = layer.router(x, ids).topk_weights
    with layer._new_call(x) as call:
        got = call.dispatch_apart(x, ids, weights)
        rows, row_weights = (t.detach().requires_grad_() for t in (got.tokens, got.weights))
        out = call.compute_apart(dataclasses.replace(got, tokens=rows, weights=row_weights))
        returned = out.detach().requires_grad_()
        y = call.combine_apart(returned, got.plan)

    def backward(grad):
        y.backward(grad)
        out.backward(returned.grad)
        torch.autograd.backward([got.tokens, got.weights], [rows.grad, row_weights.grad])

    return mock.Mock(backward=backward, detach=y.detach)


@on_ranks(3, "cpu peer")
def test_every_way_through_a_call_gives_the_same_bits(env):
    run = Run(env, {"quantization": "fp8_block128"})
    layer, expected = run.layer, run.check()
    selective = saving(["ep_layers.dispatch.default", "aten.stack.default"])
    for layer.recompute_dispatch in False, True:
        for way in (
            staged,
            apart,
            functools.partial(checkpointed, use_reentrant=True),
            functools.partial(checkpointed, use_reentrant=False),
            functools.partial(checkpointed, use_reentrant=False, context_fn=selective),
        ):
            for block in contextlib.nullcontext(), ep.reuse_weight_casts(layer):
                with no_fallback(env.device), block:
                    assert_same(run.step(functools.partial(way, layer)), expected)
        with joined(env) as calls, no_fallback(env.device), torch.autograd.set_detect_anomaly(True):
            assert_same(run.step(), expected)
        assert calls.called
    with no_fallback(env.device):
        assert_same(run.step(torch.compile(layer, fullgraph=True, backend="aot_eager")), expected)


@on("peer")
@on_ranks(NO_GROUP)
def test_alone_the_gemms_gather_cast_tokens_and_give_the_same_bits(env):
    skip_unless_gpu_has("block-scaled FP8 GEMM")

    def keeping_tokens(x, ids):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
            y = layer(x, ids)
        assert sum(len(t) for t in kept if t.dtype == torch.float8_e4m3fn) == len(x)
        return y

    for options in {}, STATIC, {"num_chunks": 2, "recompute_dispatch": True}:
        run = Run(env, options)
        layer = run.layer
        with mock.patch.object(gather, "only_copies", return_value=False):
            expected = run.step()
        for call in (
            keeping_tokens,
            functools.partial(staged, layer),
            functools.partial(checkpointed, layer, use_reentrant=False),
        ):
            poison(env.device)
            with no_fallback(env.device):
                assert_same(run.step(call), expected)
        x, ids, _ = run.device_inputs()
        layer.zero_grad()
        layer(x[:0], ids[:0]).sum().backward()  # with static shapes, the GEMMs still run
        assert not any(weight.grad.any() for weight in layer.experts.parameters())


@on("peer")
@on_ranks(NO_GROUP)
def test_alone_only_routes_that_may_be_bad_are_waited_for(env):
    skip_unless_gpu_has("block-scaled FP8 GEMM")
    run = Run(env, tokens=(20,))
    layer, x = run.layer, run.device_inputs()[0]
    expected = layer(x, layer.router(x).topk_idx)
    with mock.patch.object(Channel, "wait_for_report", side_effect=AssertionError("it waits")):
        y = layer(x)
        y.sum().backward()
    assert torch.equal(y, expected)
    assert layer(x * torch.nan).isnan().all() and torch.equal(layer(x), expected)
    ep.check(layer)
    layer.router.register_forward_hook(lambda _, __, r: r._replace(topk_idx=r.topk_idx + 99))
    with pytest.raises(ep.InvalidInput, match="to expert"):
        layer(x)


def test_a_router_that_anyone_has_changed_may_give_bad_routes():
    router = ep.EPMoELayer(128, 128, 4, 2, **FP8).router
    assert is_stock(router, 4) and not is_stock(router, 2)
    forward = Router.forward
    for change in (
        lambda: router.register_forward_hook(print),
        lambda: torch.nn.modules.module.register_module_forward_hook(print),
        lambda: torch.nn.modules.module.register_module_forward_pre_hook(print),
        lambda: mock.patch.object(router, "forward", functools.partial(forward, router)),
        lambda: mock.patch.object(Router, "forward", lambda *args: forward(*args)),
    ):
        with change():
            assert not is_stock(router, 4)
    assert is_stock(router, 4)


@on_ranks(2, "cpu peer")
def test_one_ranks_hooks_see_values(env):
    run = Run(env, tokens=(90, 70))
    experts, expected, seen = run.layer.experts, run.check(), []
    with contextlib.ExitStack() as hooks:
        if env.rank == 0:
            hooks.enter_context(experts.register_forward_pre_hook(lambda _, a: seen.append(a[0])))
        assert_same(run.step(), expected)
    for got in seen:
        assert got.tokens.is_contiguous() and 0.3 < got.tokens.std() < 1
    with experts.register_forward_hook(lambda _, __, rows: 2 * rows):
        assert_same(run.step(), {name: 2 * value for name, value in expected.items()})

    def double(module, _, rows):
        return 2 * rows if module is experts else None

    with torch.nn.modules.module.register_module_forward_hook(double):
        y = staged(run.layer, *run.device_inputs()[:2])
    with pytest.raises(ep.InvalidInput, match="a hook has replaced"):
        y.sum().backward()


@on_ranks(4, "cpu peer")
def test_chunks_redundant_experts_and_low_latency_mode(env):
    Run(env, {"num_chunks": 3, "recompute_dispatch": True}).check()
    Run(env, {"mode": "low_latency", "max_tokens_per_rank": 150}).check()
    for options, dtype in ({}, torch.float32), ({"num_chunks": 2}, torch.bfloat16):
        run = Run(env, options | {"redundant_experts": 2}, dtype=dtype)
        with eager_to_lend(), joined(env), ep.reuse_weight_casts(run.layer):
            run.check()
        stats = env.gather(ep.router_stats(run.layer)[""])
        routed = sum(each["tokens_per_expert"] for each in stats)
        assert stats[0]["rows_computed"] < 0.8 * routed[:2].sum()


@on_ranks(2, "cpu peer")
def test_frozen_parts_and_ranks_with_no_rows(env):
    run = Run(env, tokens=(90, 70))
    expected = run.check()
    for name in "gate_up_proj", "down_proj":
        getattr(run.layer.experts, name).requires_grad_(False)
        del expected[f"experts.{name}"]
        assert_same(run.step(), expected)
    run.layer.requires_grad_()
    poison(env.device)
    results = run.step(lambda x, ids: run.layer(x, ids.clamp(max=1)))
    assert bool(results["experts.down_proj"].any()) == (env.rank == 0)
    assert all(value.isfinite().all() for value in results.values())


@on_ranks([2, NO_GROUP], "cpu peer")
def test_a_nan_or_a_huge_value_changes_no_other_token(env):
    run = Run(env, tokens=(90, 70))
    expected = run.step()
    for value in torch.nan, torch.inf, 3e38, 1e20:

        def spoilt(x, ids, value=value):
            addend = torch.zeros_like(x)
            addend[5, 130] = value
            return run.layer(x + addend, ids)

        results = run.step(spoilt)
        for name in "y", "x":
            changed = (results[name] != expected[name]).any(1)
            assert changed.nonzero().flatten().tolist() == [5], (name, value)
        assert value < torch.inf or results["y"][5].isnan().all()


@on_ranks(2, "cpu peer")
def test_the_rows_kept_for_backward_are_fp8(env):
    run, kept = Run(env, tokens=(90, 70), hidden=384, dtype=torch.float32), []
    x, ids, _ = run.device_inputs()
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t),
        torch.autocast(env.device.type, torch.bfloat16),
    ):
        run.layer(x.bfloat16(), ids, torch.ones_like(ids, dtype=torch.float32))
    count = int(ep.router_stats(run.layer)[""]["rows_computed"])
    rows = {(t.shape[1], t.dtype) for t in kept if t.dim() == 2 and len(t) == count}
    assert rows == {(384, torch.float8_e4m3fn), (3, torch.float32), (256, torch.bfloat16)}
    assert {t.data_ptr() for t in kept if t.dim() == 3} == {
        weight.data_ptr() for weight in run.layer.experts.parameters()
    }


@on_ranks(2, "cpu peer")
def test_failures_reach_every_rank(env):
    for differs in {"expert_precision": None}, {"fp8_weights": True}:
        run = Run(env, differs if env.rank else {})
        with pytest.raises(ep.RankMismatch, match=next(iter(differs))):
            run.step()
    run = Run(env, STATIC | {"recompute_dispatch": True}, tokens=(90, 70))
    expected, error = run.step(), torch.OutOfMemoryError("a test has taken it")
    for way in contextlib.nullcontext, functools.partial(joined, env):
        for owner, name in (fp8_gemms.Fp8Source, "_cast"), (fp8_gemms.Fp8Gemms, "backward"):
            short = mock.patch.object(owner, name, side_effect=error)
            with (
                way(),
                short if env.rank else contextlib.nullcontext(),
                pytest.raises(ep.CapacityExceeded, match="rank 1 ran out of memory"),
            ):
                run.step()
        with way(), pytest.raises(ep.InvalidInput, match="rank 1"):
            run.step(lambda x, ids: run.layer(x, ids.float() if env.rank else ids))
    assert_same(run.step(), expected)


@on_ranks(NO_GROUP, "cpu peer")
def test_alone_a_bad_route_raises_in_its_call(env):
    run = Run(env, tokens=(20,))
    expected = run.step()
    x, ids, _ = run.device_inputs()
    with pytest.raises(ep.InvalidInput, match="to expert 99"):
        run.layer(x, ids.clamp(min=99))
    assert run.layer(x[:0], ids[:0]).shape == (0, 256)
    assert_same(run.step(), expected)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"expert_precision": "fp8"}, "expert_precision is 'fp8'"),
        ({"hidden_size": 192}, "expert_precision .* hidden size is 192"),
        ({"moe_ffn_hidden_size": 64}, "expert_precision .* width 64"),
        ({"linear_bias": True}, "expert_precision .*linear_bias"),
        ({"experts": Scaling()}, "expert_precision .* experts="),
        ({"experts": "transformer_engine"}, "expert_precision .* experts="),
        ({"fp8_weights": 1}, "fp8_weights is 1"),
        ({"fp8_weights": True, "expert_precision": None}, "fp8_weights needs expert_precision"),
    ],
)
def test_what_cannot_work_is_refused_by_name(changes, named):
    sizes = {"hidden_size": 128, "moe_ffn_hidden_size": 128, "num_experts": 2, "top_k": 2}
    with pytest.raises(ep.InvalidInput, match=named):
        ep.EPMoELayer(**sizes | FP8 | changes)


def test_one_line_says_that_it_is_emulated(caplog):
    kernel_choice.note_emulation.cache_clear()
    with caplog.at_level(logging.INFO, "ep_layers"):
        for dtype in torch.float32, torch.float16, torch.float64:
            layer = ep.EPMoELayer(128, 128, 2, 2, dtype=dtype, **FP8)
            layer(torch.randn(3, 128, dtype=dtype)).sum().backward()
            assert {p.grad.dtype for p in layer.parameters()} == {dtype}
    (line,) = [message for message in caplog.messages if "FP8" in message]
    assert "emulated" in line and "cpu" in line
    layer.experts.fused = True
    with pytest.raises(ep.InvalidInput, match=r"fused is True .* compute capability 9"):
        layer(torch.randn(3, 128, dtype=dtype))


@on("peer")
@on_ranks(2)
def test_the_kernels_run_and_agree_with_the_emulation(env):
    skip_unless_gpu_has("block-scaled FP8 GEMM")
    run, emulating = Run(env, tokens=(300, 200)), Run(env, {"fused": False}, tokens=(300, 200))
    results, expected = run.check(), emulating.step()
    emulating.judge(expected)
    for name, want in expected.items():
        assert (results[name] - want).float().norm() < 0.02 * want.float().norm(), name
    names = [name for name, *_ in kernels_of(run.step)]
    assert [sum(part in name for name in names) for part in ("fp8_gemm", "cast_blocks")] == [6, 4]


@on("peer")
@on_ranks([2, NO_GROUP])
@pytest.mark.parametrize("around", ["nothing", "the capture", "the passes"])
def test_a_graph_replays_with_new_weights_and_routes(env, around):
    run = Run(env, STATIC, tokens=(150, 70))
    layer, (x, ids, grad) = run.layer, run.device_inputs()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def reusing(what):
        return ep.reuse_weight_casts(layer) if what == around else contextlib.nullcontext()

    torch.cuda.synchronize()
    with reusing("the capture"):
        with torch.cuda.stream(stream):
            run.step()
            layer.zero_grad()
            with never_waiting(env):
                layer(x.detach(), ids).backward(grad)
        layer.zero_grad()
        gc.collect()  # what earlier tests left behind must not be freed during the capture
        with torch.cuda.graph(graph, stream=stream), reusing("the passes"), no_fallback(env.device):
            y = layer(x, ids)
            y.backward(grad)
    for step in 1, 2:
        for own, new in zip((x, ids, grad), run.device_inputs(step), strict=True):
            own.data.copy_(new.detach())
        layer.experts.down_proj.data.neg_()
        run.state["experts.down_proj"].neg_()
        graph.replay()
        run.judge(run.results(x, y), step)
