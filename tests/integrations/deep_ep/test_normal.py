"""The Buffer's normal mode, against loops over every rank's tokens."""

import dataclasses

import pytest
import torch

import ep_layers as ep
from ep_layers.integrations import deep_ep
from tests.backends import ONE_NODE, TWO_NODES, on_ranks, on_rows, row
from tests.integrations.deep_ep.world import Shape, launches, new_buffer, pick, same_bits

SHAPES = {
    1: [Shape((5,), 32, 2, 4)],
    3: [Shape((0, 0, 0), 16, 2, 2), Shape((4, 0, 9), 100, 5, 2, torch.float32, torch.int32)],
    4: [Shape((16, 1, 0, 7), 256, 2, 2), Shape((3, 5, 2, 6), 136, 1, 1, torch.float16)],
    8: [Shape((300, 257, 0, 1, 64, 300, 128, 33), 7168, 8, 32)],
}


def routes(buffer, shape, mine, **options):
    per_rank, per_node, per_expert, in_rank, event = buffer.get_dispatch_layout(
        mine.ids, shape.num_experts, **options
    )
    return {
        "num_tokens_per_rank": per_rank,
        "num_tokens_per_rdma_rank": per_node,
        "num_tokens_per_expert": per_expert,
        "is_token_in_rank": in_rank,
        "topk_idx": mine.ids,
        "topk_weights": mine.weights,
        "previous_event": event,
    }


def visits(shape, rank):
    """[T, R]: whether each token of `rank` goes to each rank."""
    ids = shape.ranks[rank].ids
    return (ids[:, :, None] // shape.num_local == torch.arange(len(shape.tokens))).any(1)


def wanted_rows(shape, rank):
    """The rows, local ids and weights that `rank` receives."""
    experts = shape.experts_of(rank)
    senders = shape.senders(experts)
    x, ids, weights = (
        pick([getattr(each, name) for each in shape.ranks], senders)
        for name in ("x", "ids", "weights")
    )
    here = (ids >= experts.start) & (ids < experts.stop)
    return x, torch.where(here, ids - experts.start, -1), torch.where(here, weights, 0)


def assert_sums(shape, rank, y, bias=0):
    """Rank r has multiplied its rows by r + 1."""
    x = shape.ranks[rank].x
    wanted = sum(
        (x * (other + 1)).float() * goes[:, None]
        for other, goes in enumerate(visits(shape, rank).T)
    )
    tolerance = 4 * torch.finfo(shape.dtype).eps
    assert y.dtype == shape.dtype
    torch.testing.assert_close(y.cpu().float(), wanted + bias, rtol=tolerance, atol=4 * tolerance)


def round_trip(env, buffer, shape, **options):
    rank, mine = env.rank, shape.ranks[env.rank].to(env.device)
    x = mine.x.clone().requires_grad_()
    given = routes(buffer, shape, mine, **options)
    rows, ids, weights, counts, handle, event = buffer.dispatch(
        x, **given, expert_alignment=3, **options
    )
    event.current_stream_wait()

    all_ids, goes = torch.cat([each.ids for each in shape.ranks]), visits(shape, rank)
    per_expert = [int((mine.ids == expert).sum()) for expert in range(shape.num_experts)]
    assert same_bits(given["is_token_in_rank"], goes)
    assert same_bits(given["num_tokens_per_rank"], goes.sum(0).int())
    assert same_bits(given["num_tokens_per_expert"], torch.tensor(per_expert).int())
    assert given["num_tokens_per_rdma_rank"] is None
    assert all(map(same_bits, (rows, ids, weights), wanted_rows(shape, rank)))
    assert not rows.requires_grad
    assert counts == [-(-int((all_ids == e).sum()) // 3) * 3 for e in shape.experts_of(rank)]
    sent = torch.stack([visits(shape, source).sum(0) for source in range(env.num_ranks)])
    assert same_bits(handle[0], sent.cumsum(0).int())

    again, *nothing, event = buffer.dispatch(-mine.x, handle, config=deep_ep.Config(2), **options)
    with event:
        assert nothing == [None] * 4
    assert same_bits(again, -rows)

    bias = mine.x.abs(), torch.ones_like(mine.x)
    y, returned, event = buffer.combine(rows * (rank + 1), handle, weights, **options)
    event.current_stream_wait()
    assert_sums(shape, rank, y)
    assert same_bits(returned, mine.weights.nan_to_num(0))
    for given_bias, total in ((bias[1], 1), (bias, bias[0].cpu().float() + 1)):
        y, returned, _ = buffer.combine(rows * (rank + 1), handle, bias=given_bias)
        assert returned is None
        assert_sums(shape, rank, y, total)


def round_trips(env, shapes):
    buffer, before = new_buffer(env), launches(env)
    for shape, async_finish in zip(shapes * 2, [False] * len(shapes) + [True] * 2, strict=False):
        round_trip(env, buffer, shape, async_finish=async_finish)
    buffer.check()
    assert env.transport != "peer" or launches(env) > before
    buffer.destroy()


@on_rows("num_ranks", *(row("peer" if count == 8 else ONE_NODE, count) for count in SHAPES))
def test_results_match_the_reference(ranks, num_ranks):
    ranks.run(round_trips, num_ranks, SHAPES[num_ranks])


@on_ranks(4, TWO_NODES)
def test_fp8_pairs_and_num_worst_tokens(env):
    shape, buffer = SHAPES[4][0], new_buffer(env)
    mine, senders = shape.ranks[env.rank].to(env.device), shape.senders(shape.experts_of(env.rank))
    random = torch.Generator().manual_seed(0)
    # Any bytes must survive, those that look like NaN too.
    values = [torch.randint(256, (t, 512), generator=random).byte() for t in shape.tokens]
    scales = [torch.randint(2**32, (t, 4), generator=random).int() for t in shape.tokens]
    given, count = routes(buffer, shape, mine), len(senders)
    for dtype, worst, with_ids in (
        (torch.float32, 0, True),
        (torch.int32, 0, False),
        (torch.float32, 64, True),
        (torch.int32, 64, False),
    ):
        column_major = scales[env.rank].to(env.device).view(dtype).T.contiguous().T
        x = values[env.rank].to(env.device).view(torch.float8_e4m3fn), column_major
        given["num_tokens_per_expert"] = given["num_tokens_per_expert"].clone()
        left_out = {} if with_ids else {"topk_idx": None, "topk_weights": None}
        got, ids, weights, counts, handle, _ = buffer.dispatch(
            x, **given | left_out, num_worst_tokens=worst
        )
        for rows, row_scales in (got, buffer.dispatch(x, handle)[0]):
            assert len(rows) == len(row_scales) == (worst or count)
            assert same_bits(rows[:count], pick(values, senders).view(torch.float8_e4m3fn))
            assert same_bits(row_scales[:count], pick(scales, senders).view(dtype))
        all_ids = torch.cat([each.ids for each in shape.ranks])
        wanted = [int((all_ids == expert).sum()) for expert in shape.experts_of(env.rank)]
        assert counts == ([] if worst else wanted)
        if with_ids:
            assert all(
                map(same_bits, (ids[:count], weights[:count]), wanted_rows(shape, env.rank)[1:])
            )
            assert (ids[count:] == -1).all()
        else:
            assert ids is None and weights is None
        rows = buffer.dispatch(mine.x, handle)[0] * (env.rank + 1)
        rows[count:] = torch.nan
        assert_sums(shape, env.rank, buffer.combine(rows, handle)[0])
    buffer.check()
    buffer.destroy()


@on_ranks(4, TWO_NODES)
def test_a_bad_call_fails_on_every_rank_and_the_next_works(env):
    shape, buffer = SHAPES[4][0], new_buffer(env)
    mine, is_bad = shape.ranks[env.rank].to(env.device), env.rank == 1
    good = {"x": mine.x, **routes(buffer, shape, mine)}
    for bad, message in (
        ({"x": None}, "on rank 1, x is of type NoneType"),
        ({"topk_weights": mine.weights.half()}, "on rank 1, topk_weights is torch.float16"),
        ({"is_token_in_rank": None}, "on rank 1, is_token_in_rank is of type NoneType"),
        ({"expert_alignment": 0}, "on rank 1, expert_alignment is 0"),
        ({"topk_idx": torch.full_like(mine.ids, 9)}, "rank 1 routes token 0 to expert 9, .* 8 "),
    ) * 2:
        with pytest.raises(ep.InvalidInput, match=message):
            buffer.dispatch(**good | (bad if is_bad else {}))
        if "topk_idx" in bad:  # from here on, the counts travel on a saved plan
            round_trip(env, buffer, shape)

    # Where the host does not wait, the rank at fault raises, and the others learn it from check().
    rows, _, weights, _, handle, _ = buffer.dispatch(**good)
    buffer.dispatch(**good, num_worst_tokens=64)
    more = dataclasses.replace(shape, tokens=(17,) * 4).ranks[0].to(env.device)
    too_many = {"x": more.x, **routes(buffer, shape, more)}
    for call, bad, message in (
        (lambda x=rows: buffer.combine(x, handle, weights), (rows[1:],), "x has shape"),
        (lambda each=handle: buffer.dispatch(mine.x, each), ((),), "handle does not come from"),
        (lambda each=good: buffer.dispatch(**each, num_worst_tokens=64), (too_many,), "x has 17"),
    ):
        if is_bad:
            with pytest.raises(ep.EPError, match=f"on rank 1, {message}"):
                call(*bad)
        else:
            call()
        with pytest.raises(ep.EPError, match=f"on rank 1, {message}"):
            buffer.check()
    round_trip(env, buffer, shape)
    buffer.destroy()
    with pytest.raises(ep.EPError, match="destroyed"):
        buffer.dispatch(**good)


@on_ranks(4, "peer")
def test_async_calls_follow_their_events_and_can_be_captured(env):
    shape, buffer = SHAPES[4][0], new_buffer(env, for_graphs=True)
    mine = shape.ranks[env.rank].to(env.device)
    options = {"async_finish": True, "allocate_on_comm_stream": True}

    def trip(x):
        given = routes(buffer, shape, mine, previous_event=buffer.capture(), **options)
        rows, _, _, _, handle, event = buffer.dispatch(x, **given, num_worst_tokens=64, **options)
        event.current_stream_wait()
        y, _, event = buffer.combine(rows * (env.rank + 1), handle, **options)
        event.current_stream_wait()
        return y

    x = torch.zeros_like(mine.x)
    trip(x)
    torch.cuda._sleep(100_000_000)  # a transfer that did not wait for its event would send zeros
    assert_sums(shape, env.rank, trip(x.copy_(mine.x)))
    x.zero_()
    env.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = trip(x)
    x.copy_(mine.x)
    graph.replay()
    assert_sums(shape, env.rank, y)
    buffer.check()
