"""Streams, graphs and memory, on both GPU transports."""

import pytest
import torch

import ep_layers as ep
from tests.backends import ON_GPU, on_ranks, on_rows, row
from tests.dispatcher.judging import judge, judge_error, judge_results
from tests.reference import NAN, Case
from tests.transport.scenarios import replay_in_any_order
from tests.trip import (
    EVERY_MODE,
    LOW_LATENCY,
    START_MODES,
    STATIC,
    STATIC_MODES,
    Captured,
    Trip,
    caught,
    compare_each,
    make_dispatcher,
    modes,
    stall,
)


@on_ranks(4)
@modes(EVERY_MODE, on=ON_GPU)
def test_transfers_are_ordered_with_the_callers_stream(env, case):
    trip = Trip(env, case).run()
    late = {name: trip.inputs[name].detach() for name in ("x", "rows", "grad_y")}
    values = {name: tensor.clone() for name, tensor in late.items()}
    for tensor in late.values():
        tensor.fill_(NAN)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for name, step in zip(late, (trip.dispatch, trip.combine, trip.backward), strict=True):
            stall(10)
            late[name].copy_(values[name])
            step()
        copies = {name: tensor.clone() for name, tensor in trip.tensors().items()}
    torch.cuda.synchronize()
    trip.dispatcher.check()
    judge_results(env, [case], [copies])


@on_ranks(4)
@modes(EVERY_MODE, on=ON_GPU)
def test_the_host_waits_for_the_device_only_in_a_dynamic_dispatch(env, case):
    trip = Trip(env, case).run().run()
    if not case.static:
        trip.dispatch()
    torch.cuda.synchronize()
    env.barrier()
    stall(200 if env.backend == "peer" else 700)
    stall_ended = torch.cuda.current_stream().record_event()
    if case.static:
        trip.dispatch()
    trip.combine().backward()
    has_waited = stall_ended.query()
    judge(env, trip)
    assert not has_waited


@modes(STATIC_MODES, on=ON_GPU)
def test_graphs_replay_in_any_order_with_eager_calls_between(ranks, case):
    sizes = [8, 1, 1, 16, 2, 8, 5, 2, 1, 8]
    cases = [case.but(tokens=size, seed=i + 1, routing="holes") for i, size in enumerate(sizes)]
    compare_each(cases, ranks.run(replay_in_any_order, 4, cases))


@on_ranks(4)
@modes(STATIC_MODES, on=ON_GPU)
def test_an_error_in_a_replay_reaches_check(env, case):
    captured = Captured(env, case, make_dispatcher(env, case))
    if env.rank == 2:
        captured.trip.inputs["ids"][0, 0] = 99
    captured.graph.replay()
    y = captured.trip.y.detach().cpu()
    judge_error(env, caught(captured.trip.dispatcher.check), ep.InvalidInput, "99")
    judge_results(env, [case], [captured.replay(case)])
    assert y.isnan().all()


LARGE = Case(tokens=(4096, 1, 1, 1))
LARGE_LOW_LATENCY = Case(tokens=5, hidden=2048, mode="low_latency", max_tokens=512, spare_rows=0)


@on_ranks(4)
@on_rows(
    "case large",
    row(ON_GPU, STATIC, LARGE, id="static-by_normal"),
    row("peer", STATIC, LARGE_LOW_LATENCY, id="static-by_low_latency"),
    row("peer", LOW_LATENCY, LARGE, id="low_latency-by_normal"),
    row("peer", LOW_LATENCY, LARGE_LOW_LATENCY, id="low_latency-by_low_latency"),
)
def test_growing_and_closing_leave_a_graph_whole(env, case, large):
    small = case.but(tokens=8)
    group = env.fresh_group() if env.uses_kernels else env.group
    dispatcher = make_dispatcher(env, small, ep_group=group)
    captured, before = Captured(env, small, dispatcher), dispatcher.window_bytes
    with make_dispatcher(env, large, ep_group=group) as other:
        grown = Trip(env, large, other).run().result()
        growth = dispatcher.window_bytes - before
    results = [captured.replay(small), grown]
    dispatcher.check()
    dispatcher.close()
    judge_results(env, [small, large, small], [*results, captured.replay(small)])
    # Each mode has a window of its own.
    assert (growth > 0) == (env.uses_kernels and small.mode == large.mode)


@on_ranks(4)
@modes(START_MODES, on=ON_GPU)
def test_a_call_that_cannot_be_captured_says_what_to_do(env, case):
    trip = Trip(env, case)
    if not case.static:  # never capturable, however warm
        Trip(env, case, trip.dispatcher).run()
    filler, graph = torch.zeros(1, device=env.device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        filler += 1
        error = caught(trip.dispatch)
    judge(env, trip.run())
    assert ("warm up" if case.static else "max_recv_rows") in error.message


@on_ranks(4)
@modes("static low_latency", on=ON_GPU)
def test_a_host_that_runs_ahead_reserves_little_more_memory(env, case):
    # Each layer frees at least 10 MiB.
    case = Case(tokens=512, hidden=2048, spare_rows=0, mode=case.mode)
    trip = Trip(env, case, backward=False).run()
    dispatcher, (first, ids, weights) = trip.dispatcher, trip.dispatch_args()
    growth = []
    for overlapped in (False, True):
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        start, x = torch.cuda.memory_reserved(), first
        stall(200 * overlapped)  # lets the host run far ahead
        for _ in range(32):
            hook = dispatcher.start_dispatch(x, ids, weights)
            shared = x * 0.5
            got = hook()
            hook = dispatcher.start_combine(got.tokens * 0.25, got.plan)
            x = hook() + shared
            if not overlapped:
                torch.cuda.synchronize()
        growth.append(torch.cuda.memory_reserved() - start)
    dispatcher.check()
    assert growth[1] <= 1.5 * growth[0] + (40 << 20)


def _beyond_32_bits(env, most_tokens, top_k, options):
    """The last rank fills more than 2^31 elements on rank 0, and its tokens come back doubled."""
    num_tokens, hidden = most_tokens * (env.rank == env.num_ranks - 1), 8192
    with torch.device(env.device):
        # Small integers, exact in bf16, that differ between rows 2^31 or 2^32 bytes apart.
        stamps, ripple = (
            (torch.arange(most_tokens) % 251).bfloat16(),
            (torch.arange(hidden) % 5).bfloat16(),
        )
        x = (stamps[:num_tokens, None] + ripple).requires_grad_()
        ids = torch.zeros(num_tokens, top_k, dtype=torch.int32)
        weights = torch.full((num_tokens, top_k), 2 / top_k, requires_grad=True)

    def wrong_rows(rows, factor, repeats=1):
        expected = stamps.repeat_interleave(repeats)[: len(rows)]
        wrong = [
            (part != factor * (stamp[:, None] + ripple)).any(dim=1)
            for part, stamp in zip(rows.detach().split(16384), expected.split(16384), strict=True)
        ]
        return torch.cat(wrong).nonzero().flatten()[:5].tolist()

    with make_dispatcher(
        env, Case(), ep_group=env.fresh_group(), timeout=30, **options
    ) as dispatcher:
        got = dispatcher.dispatch(x, ids, weights)
        y = dispatcher.combine(got.tokens, got.plan, got.weights)
        num_rows = int(got.offsets[-1])
        wrong = {"tokens": wrong_rows(got.tokens[:num_rows], 1, top_k), "y": wrong_rows(y, 2)}
        y.backward(x.detach())
        dispatcher.check()
    wrong["x.grad"] = wrong_rows(x.grad, 2)
    squares = x.detach()[-2:].float().square().sum(dim=1)
    torch.testing.assert_close(weights.grad[-2:, -1], squares, rtol=1e-4, atol=0)
    return num_rows, wrong


def _release_memory(env):
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[1]


HUGE = {"mode": "low_latency", "max_tokens_per_rank": 8193, "max_recv_rows": 8193 * 32}


@on_rows(
    "num_tokens top_k options",
    row(ON_GPU, 262_145, 1, {}, id="normal"),
    row("peer", 8193, 32, HUGE, id="low_latency"),
)
def test_offsets_beyond_32_bits(ranks, num_tokens, top_k, options):
    num_ranks = 2 if ranks.backend == "peer" else 1  # loopback NCCL would take many seconds
    if min(ranks.run(_release_memory, num_ranks)) < 70e9:
        pytest.skip("needs a GPU with 80 GB")
    try:
        results = ranks.run(_beyond_32_bits, num_ranks, num_tokens, top_k, options)
    finally:
        ranks.run(_release_memory, num_ranks)
    assert [num_rows for num_rows, _ in results] == [num_tokens * top_k, 0][:num_ranks]
    for _, wrong in results:
        assert wrong == {"tokens": [], "y": [], "x.grad": []}
