"""The Buffer's low-latency mode, against loops over every rank's tokens."""

import dataclasses

import pytest
import torch

import ep_layers as ep
from ep_layers.integrations.deep_ep.packers import KernelPacker
from tests.backends import AT_2X2, ONE_NODE, on_ranks, on_rows, row
from tests.integrations.deep_ep.world import Shape, launches, new_buffer, pick, same_bits

PLAIN, FP8 = {"use_fp8": False}, {}
ROUNDED, UE8M0 = {"round_scale": True}, {"round_scale": True, "use_ue8m0": True}

CASES = {  # a shape, its limit on tokens, and the formats of its rows
    1: [(Shape((3,), 512, 2, 3), 4, [PLAIN, UE8M0])],
    3: [
        (Shape((5, 0, 2), 144, 7, 3, torch.float32, torch.int32), 5, [PLAIN, FP8]),
        (Shape((0, 0, 0), 16, 1, 3), 5, [PLAIN]),
    ],
    4: [(Shape((4, 1, 3, 4), 1024, 2, 1), 4, [PLAIN, FP8, ROUNDED, UE8M0])],
    8: [
        (Shape((128, 1, 0, 77, 128, 16, 128, 100), 7168, 8, 16), 128, [PLAIN, FP8, UE8M0]),
        (Shape((9,) * 8, 2560, 32, 36, torch.float16), 9, [ROUNDED]),
    ],
}


def wanted_scales(x, rounded):
    blocks = x.float().split(128, dim=1)
    scales = torch.stack([block.abs().amax(1) for block in blocks], dim=1) / 448
    return scales.log2().ceil().exp2() if rounded else scales


def assert_received(env, shape, limit, form, got, counts, handle):
    rows, scales = (got, None) if form == PLAIN else got
    room = env.num_ranks * limit
    assert rows.shape == (shape.num_local, room, shape.hidden)
    assert handle[2:5] == (limit, shape.hidden, shape.num_experts)
    assert counts.dtype == torch.int32
    if scales is not None:
        assert scales.mT.is_contiguous()
        assert scales.dtype == (torch.int32 if form == UE8M0 else torch.float32)
    for local, expert in enumerate(shape.experts_of(env.rank)):
        senders = shape.senders([expert])
        count, x = len(senders), pick([each.x for each in shape.ranks], senders)
        assert counts[local] == count
        assert handle[0][local, :count].tolist() == [token for _, token in senders]
        sources = [rank for rank, _ in senders]
        assert handle[1][local].tolist() == [
            sum(source < rank for source in sources) << 32 | sources.count(rank)
            for rank in range(env.num_ranks)
        ]
        if scales is None:
            assert same_bits(rows[local, :count], x)
            continue
        wanted = wanted_scales(x, "round_scale" in form)
        factors = scales[local].cpu().clone(memory_format=torch.contiguous_format)
        if form == UE8M0:
            factors = (factors.view(torch.uint8).float() - 127).exp2()
        assert same_bits(factors[:count], wanted)
        quotients = x.float() / wanted.repeat_interleave(128, dim=1)[:, : shape.hidden]
        assert same_bits(rows[local, :count], quotients.to(torch.float8_e4m3fn))


def expert_outputs(env, shape, limit):
    """Expert e multiplies its tokens by 1 + e % 4. All other rows are NaN."""
    size = shape.num_local, env.num_ranks * limit, shape.hidden
    rows = torch.full(size, torch.nan, dtype=shape.dtype, device=env.device)
    for local, expert in enumerate(shape.experts_of(env.rank)):
        x = pick([each.x for each in shape.ranks], shape.senders([expert]))
        rows[local, : len(x)] = x * (1 + expert % 4)
    return rows


def assert_sums(env, shape, y):
    mine = shape.ranks[env.rank]
    rows = (mine.x[:, None] * (1 + mine.ids % 4)[:, :, None].to(shape.dtype)).float()
    wanted = (rows * mine.weights.nan_to_num(0)[:, :, None]).sum(1)
    tolerance = 4 * torch.finfo(shape.dtype).eps
    assert y.dtype == shape.dtype
    torch.testing.assert_close(y.cpu().float(), wanted, rtol=tolerance, atol=1e-4)


def finish(event, hook, ending):
    assert (hook is not None) == ("return_recv_hook" in ending)
    hook() if hook else event.current_stream_wait()


def round_trips(env, cases):
    buffer = new_buffer(env, low_latency_mode=True)
    for shape, limit, forms in cases:
        mine, rows = shape.ranks[env.rank].to(env.device), expert_outputs(env, shape, limit)
        for form in forms:
            totals = torch.full((shape.num_local,), 7, dtype=torch.int32, device=env.device)
            for ending in ({"async_finish": True}, {"return_recv_hook": True}):
                before = launches(env)
                got, counts, handle, event, hook = buffer.low_latency_dispatch(
                    mine.x, mine.ids, limit, shape.num_experts, totals, **form, **ending
                )
                finish(event, hook, ending)
                assert_received(env, shape, limit, form, got, counts, handle)

                zero_copy = hook is not None and shape.dtype == torch.bfloat16
                x, out = rows.clone(), None if hook else torch.empty_like(mine.x)
                if zero_copy:
                    x = buffer.get_next_low_latency_combine_buffer(handle).copy_(rows)
                y, event, hook = buffer.low_latency_combine(
                    None if zero_copy else x,
                    mine.ids,
                    mine.weights,
                    handle,
                    zero_copy=zero_copy,
                    out=out,
                    **ending,
                )
                x.fill_(torch.nan)  # the start has read all of it
                finish(event, hook, ending)
                assert out is None or y is out
                assert_sums(env, shape, y)
            if env.transport == "peer":  # each start and each hook is one launch
                assert isinstance(handle.packer, KernelPacker)
                assert launches(env) - before == 4
            assert torch.equal(totals, 7 + 2 * counts)
    buffer.check()
    buffer.destroy()


@on_rows(
    "num_ranks",
    *(row("peer" if count == 8 else ONE_NODE, count) for count in CASES),
    row(AT_2X2, 4),
)
def test_results_match_the_reference(ranks, num_ranks):
    ranks.run(round_trips, num_ranks, CASES[num_ranks])


@on_ranks(4)
def test_two_batches_in_flight(env):
    """Two batches in flight, as a server overlaps them, with new routes after the first round."""
    (first, limit, _), captured = CASES[4][0], env.backend == "peer"
    buffer = new_buffer(env, for_graphs=captured)
    shapes = [dataclasses.replace(first, seed=n) for n in range(4)]

    def inputs(shape):
        mine, rows = shape.ranks[env.rank].to(env.device), expert_outputs(env, shape, limit)
        return mine.x.clone(), mine.ids.clone(), mine.weights.clone(), rows

    def step():
        started = [
            buffer.low_latency_dispatch(x, ids, limit, first.num_experts, return_recv_hook=True)
            for x, ids, *_ in batches
        ]
        combined = []
        for (_, ids, weights, rows), (*_, handle, _, hook) in zip(batches, started, strict=True):
            hook()
            combined.append(
                buffer.low_latency_combine(rows, ids, weights, handle, return_recv_hook=True)
            )
        for *_, hook in combined:
            hook()
        return [(*got[:3], y) for got, (y, *_) in zip(started, combined, strict=True)]

    batches = [inputs(shape) for shape in shapes[:2]]
    results = step()
    if captured:
        env.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = step()
    for batch, shape in zip(batches, shapes[2:], strict=True):
        for old, new in zip(batch, inputs(shape), strict=True):
            old.copy_(new)
    if captured:
        graph.replay()
    else:
        results = step()
    for shape, (*got, y) in zip(shapes[2:], results, strict=True):
        assert_received(env, shape, limit, FP8, *got)
        assert_sums(env, shape, y)
    buffer.check()


@on_ranks(4)
def test_a_bad_call_fails_on_every_rank_and_the_next_works(env):
    shape, limit, _ = CASES[4][0]
    buffer, is_bad = new_buffer(env), env.rank == 0
    mine, sizes = shape.ranks[env.rank].to(env.device), (limit, shape.num_experts)
    rows = expert_outputs(env, shape, limit)
    handle = buffer.low_latency_dispatch(mine.x, mine.ids, *sizes)[2]

    def dispatch(x=mine.x, ids=mine.ids):
        assert not buffer.low_latency_dispatch(x, ids, *sizes)[1].any()

    def combine(weights=mine.weights, out=None):
        y = buffer.low_latency_combine(rows, mine.ids, weights, handle, out=out)[0]
        assert y.isnan().all()

    for call, bad, message in (
        (dispatch, {"x": mine.x.repeat(2, 1), "ids": mine.ids.repeat(2, 1)}, "x has 8 tokens"),
        (dispatch, {"x": mine.x[:, :100]}, "hidden size 100"),
        (dispatch, {"ids": torch.zeros_like(mine.ids)}, "names one expert more than"),
        (dispatch, {"ids": torch.full_like(mine.ids, -2)}, "token 0 to expert -2"),
        (combine, {"weights": mine.weights[:, :1]}, r"topk_weights has shape \[4, 1\]"),
        (combine, {"out": mine.x.T.contiguous().T}, "out is written in place"),
    ):
        try:
            call(**bad if is_bad else {})
        except ep.EPError:
            assert is_bad
        with pytest.raises(ep.EPError, match=f"rank 0.*{message}"):
            buffer.check()
    with pytest.raises(ep.RankMismatch, match="num_max_dispatch_tokens_per_rank is 5 on one rank"):
        buffer.low_latency_dispatch(mine.x, mine.ids, 5 + is_bad, shape.num_experts)
    assert_sums(env, shape, buffer.low_latency_combine(rows, mine.ids, mine.weights, handle)[0])
    buffer.check()
    buffer.destroy()
