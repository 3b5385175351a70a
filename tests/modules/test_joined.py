"""By default the experts make the transfers themselves, and on Hopper run beside them.

On the CPU the layer is made to take the same way, where each step then follows the last.
"""

import contextlib
import gc
import time
from unittest import mock

import pytest
import torch

import ep_layers as ep
from ep_layers.dispatcher import connection_of
from ep_layers.kernels.experts import hopper
from ep_layers.kernels.experts.problem import Gemm
from ep_layers.modules.experts import fused
from ep_layers.modules.experts.eager import EagerSegments
from ep_layers.modules.experts.operands import Source
from ep_layers.transport.peer import base as peer_base
from tests.backends import on, on_ranks
from tests.modules.cases import Case, Trial, poison
from tests.modules.joining import joined
from tests.profiling import profiled_kernels

SMALL = Case(tokens=(16, 0, 5), local_experts=3)


def apart(x):
    """As a callback, it keeps the transfers apart from the experts."""


def step(layer, x, grad, *routes, **callbacks):
    y = layer(x, *routes, **callbacks)
    inputs = x, *routes[1:], *layer.parameters()
    leaves = [each for each in inputs if each.requires_grad]
    grads = torch.autograd.grad(y, leaves, grad, allow_unused=True)
    return [y.detach(), *(each for each in grads if each is not None)]


@on_ranks(3, "cpu peer")
def test_outputs_and_gradients_match_the_definition(env):
    for changes, options in [
        ({}, {}),
        ({"static": True, "routing": "given"}, {}),
        ({"autocast": True, "padding": True}, {"recompute_dispatch": True}),
        ({"routing": "first_two", "dtype": torch.float16}, {}),
        ({"reentrant": False, "local_experts": 19, "top_k": 4}, {}),
        ({"reentrant": True, "static": True}, {"recompute_dispatch": True}),
    ]:
        trial = Trial(env, Case(**vars(SMALL) | changes), **options)
        with joined(env) as calls:
            for number in range(2):  # the first call grows the window
                poison(env.device)
                trial.run(number)
        assert calls.call_count == (4 if "reentrant" in changes else 2)


@on_ranks(2, "cpu peer")
def test_the_bits_are_those_of_separate_transfers(env):
    for options, frozen in [
        ({"shared_ffn_hidden_size": 16, "shared_gate": True, "linear_bias": True}, ()),
        ({"quantization": "fp8_block128", "recompute_dispatch": True}, ()),
        ({}, ("experts",)),
        ({}, ("x", "router")),
    ]:
        torch.manual_seed(0)
        where = {"ep_group": env.group, "device": env.device, "dtype": torch.bfloat16}
        layer = ep.EPMoELayer(128, 32, 8, 3, **where, **options)
        x, grad = torch.randn(2, 40 + env.rank, 128).to(env.device, torch.bfloat16)
        x.requires_grad_("x" not in frozen)
        for name in set(frozen) - {"x"}:
            getattr(layer, name).requires_grad_(False)
        with joined(env) as calls:
            expected = step(layer, x, grad, on_dispatch=apart)
            assert not calls.called
            torch.testing.assert_close(step(layer, x, grad), expected, rtol=0, atol=0)
            with torch.no_grad():
                assert torch.equal(layer(x), expected[0])
            layer(x).add_(1).backward(grad)  # the output is no view
            assert calls.call_count == 3
        ep.check(layer)


@on_ranks([2, 1], "cpu peer")
def test_hooks_on_the_experts_see_the_rows(env):
    torch.manual_seed(0)
    where = {"ep_group": env.group, "device": env.device, "dtype": torch.bfloat16}
    layer, seen = ep.EPMoELayer(128, 32, 4, 4, **where), []
    x = torch.randn(10, 128).to(env.device, torch.bfloat16)
    with joined(env):
        with layer.experts.register_forward_pre_hook(lambda _, args: seen.append(args[0].tokens)):
            layer(x)
        with layer.experts.register_forward_hook(lambda _, __, rows: seen.append(rows)):
            layer(x)
    assert [rows.shape for rows in seen] == [(40, 128)] * 2


@on_ranks(2, "cpu peer")
def test_a_failed_call_fails_on_every_rank_and_leaves_the_layer_usable(env):
    trial = Trial(env, Case(static=True, routing="given"), timeout=10)
    segments = EagerSegments if env.device.type == "cpu" else fused.Segments
    error = torch.OutOfMemoryError("a test has taken it")

    def fail(inputs, kind, match, in_backward=contextlib.nullcontext()):  # noqa: B008
        with pytest.raises(kind, match=match):
            y = trial.forward(inputs)
            with in_backward:
                y.sum().backward()
            ep.check(trial.layer)
        ep.router_stats(trial.layer)
        trial.run()

    def without_memory(owner, name):
        on_this_rank = mock.patch.object(owner, name, side_effect=error)
        return on_this_rank if env.rank == 1 else contextlib.nullcontext()

    with joined(env) as calls:
        trial.run()
        for name, value in ("ids", 10**6), ("x", torch.ones(3, 5, device=env.device)):
            inputs = trial.device_inputs()
            if env.rank == 1:
                inputs[name] = value if name == "x" else inputs[name].fill_(value)
            fail(inputs, ep.InvalidInput, "rank 1")
        forward = trial.forward
        for place in (Source, "operands"), (segments, "up"), (segments, "down"):

            def short_forward(inputs, place=place):
                trial.forward = forward
                with without_memory(*place):
                    return forward(inputs)

            trial.forward = short_forward
            fail(trial.device_inputs(), ep.CapacityExceeded, "rank 1 ran out of memory")
        for place in (Source, "operands"), (segments, "down_backward"):
            inputs, short = trial.device_inputs(), without_memory(*place)
            fail(inputs, ep.CapacityExceeded, "rank 1 ran out of memory", short)
    assert calls.call_count == 15


def _large(env, local_experts=6, **options):
    """Enough rows for many tiles in each group, and for the transfers to publish their slices."""
    torch.manual_seed(0)
    where = {"ep_group": env.group, "device": env.device, "dtype": torch.bfloat16}
    options = {"num_sms": 2, "timeout": 10} | options
    sizes = (1152, 384) if options.get("expert_precision") else (1032, 264)
    return ep.EPMoELayer(*sizes, local_experts * env.num_ranks, 4, **where, **options)


def _large_inputs(env, layer, seed, num_tokens=2100):
    generator = torch.Generator(env.device).manual_seed(100 * seed + env.rank)
    made = {"generator": generator, "device": env.device}
    x, grad = torch.randn(2, num_tokens, layer.hidden_size, dtype=torch.bfloat16, **made)
    bias = (seed % 3) * torch.linspace(0, 0.2, layer.num_experts, device=env.device)
    weights, ids = (torch.rand(num_tokens, layer.num_experts, **made) + bias).topk(4)
    return x.requires_grad_(), grad, ids, weights.requires_grad_()


def _soak(env, static, local_experts, rounds, precision=None):
    sizes = {"max_tokens_per_rank": 2100, "max_recv_rows": 8400 * env.num_ranks}
    options = {"num_sms": [2, None][env.rank % 2], "expert_precision": precision}
    layer = _large(env, local_experts, **options, **sizes if static else {})
    counts = [2100, 2100, 0, 77, 1500, 2100, 2100]
    problems = [_large_inputs(env, layer, n, counts[(n + env.rank) % 7]) for n in range(4)]
    expected = [step(layer, *inputs, on_dispatch=apart) for inputs in problems]
    transport = connection_of(layer.dispatcher).connected()
    wrong = torch.zeros((), dtype=torch.int64, device=env.device)
    num_joined = 0
    try:
        with joined(env):
            for number in range(rounds):
                transport.set_probe(None, [0, 3_000, 100_000][(number + env.rank) % 3])
                with mock.patch.object(hopper, "launch", wraps=hopper.launch) as launch:
                    results = step(layer, *problems[number % 4])
                for have, want in zip(results, expected[number % 4], strict=True):
                    wrong += (have != want).sum()
                joins = {}
                for (problem, _), _ in launch.call_args_list:  # FP8 runs DOWN again in backward
                    joins.setdefault(problem.gemm, problem.join)
                if joins:  # unless this rank has next to no rows
                    assert joins[Gemm.UP].landed and joins[Gemm.DOWN].finished
                    assert joins[Gemm.DOWN_BACKWARD].landed
                    num_joined += 1
    finally:
        transport.set_probe(None)
    ep.check(layer)
    assert num_joined >= rounds / 4
    return int(wrong)


@on("peer")
@pytest.mark.parametrize(
    ("num_ranks", "static", "local_experts", "precision"),
    [(8, False, 6, None), (4, True, 6, None), (2, False, 37, None), (2, False, 6, "fp8_block128")],
)
def test_random_delays_in_the_transfers_and_the_gemms_change_no_bit(
    ranks, num_ranks, static, local_experts, precision
):
    """Each step has other routes than the one before, whose rows its buffers may still hold."""
    wrong = ranks.within(90).run(_soak, num_ranks, static, local_experts, 120, precision)
    assert wrong == [0] * num_ranks


@on_ranks(2, "peer")
def test_spare_blocks_plan_and_stage_unless_the_other_rank_is_late(env):
    all_sms = torch.cuda.get_device_properties(env.device).multi_processor_count
    for sizes in {}, {"max_tokens_per_rank": 2100, "max_recv_rows": 16800}:
        layer = _large(env, num_sms=None, **sizes)
        for seed, delay in enumerate([0, 0.003, 0.005, 0.05]):
            inputs = _large_inputs(env, layer, seed)
            expected = step(layer, *inputs, on_dispatch=apart)
            with joined(env), profiled_kernels() as seen:
                env.barrier()
                time.sleep(delay * env.rank)
                results = step(layer, *inputs)
            torch.testing.assert_close(results, expected, rtol=0, atol=0)
            grids = {kernel.num_blocks for kernel in seen if "::dispatch<" in kernel.name}
            assert grids == {all_sms // (2 if torch.cuda.device_count() == 1 else 1) // 2 * 2}
        ep.check(layer)


def _replay(env, **options):
    layer = _large(env, max_tokens_per_rank=2100, max_recv_rows=8400 * env.num_ranks, **options)
    inputs, stream = _large_inputs(env, layer, 0), torch.cuda.Stream()
    torch.cuda.synchronize()
    with joined(env) as calls, torch.cuda.stream(stream):
        step(layer, *inputs)
        gc.collect()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            step(layer, *inputs, on_combine=apart)  # whose last transfer is on another stream
            results = step(layer, *inputs)
        for seed in range(1, 8):
            with torch.no_grad():
                for tensor, values in zip(inputs, _large_inputs(env, layer, seed), strict=True):
                    tensor.copy_(values)
            graph.replay()
            expected = step(layer, *inputs, on_dispatch=apart)
            torch.testing.assert_close(results, expected, rtol=0, atol=0)
        ep.check(layer)
    assert calls.call_count == 2


def _replay_and_soak(env):
    _replay(env)
    assert _soak(env, False, 6, 12) == 0


@on("peer")
def test_graphs_replay_also_with_one_connection(ranks):
    ranks.run(_replay, 4)
    with ranks.throwaway(2, environ={"CUDA_DEVICE_MAX_CONNECTIONS": "1"}) as own:
        own.run(_replay_and_soak, 2)


@on_ranks(4, "peer")
def test_the_bits_stay_where_ranks_meet_before_each_transfer(env):
    with mock.patch.object(peer_base, "_LEAST_BYTES_TO_MEET", 0), profiled_kernels() as seen:
        _replay(env, num_sms=16)
    assert any("meet" in kernel.name for kernel in seen) == (torch.cuda.device_count() == 1)


def _without_rank_one(env):
    layer = _large(env, max_tokens_per_rank=2100, max_recv_rows=16800, timeout=1)
    inputs = _large_inputs(env, layer, 0)
    with joined(env):
        step(layer, *inputs)
        ep.check(layer)
        if env.rank == 1:
            return time.sleep(3)
        with pytest.raises(ep.PeerTimeout):
            y = layer(inputs[0], *inputs[2:])
            assert y.isnan().all()  # so every GEMM has ended
            ep.check(layer)


@on("peer")
def test_a_transfer_that_times_out_releases_the_gemms(ranks):
    with ranks.throwaway(2) as own:
        own.run(_without_rank_one, 2)
