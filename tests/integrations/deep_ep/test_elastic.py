"""ElasticBuffer, against loops over every rank's tokens."""

import dataclasses
import itertools
from functools import partial

import pytest
import torch

import ep_layers as ep
from ep_layers.integrations import deep_ep
from tests.backends import AT_2X2, ONE_NODE, TWO_NODES, on_ranks, on_rows, row
from tests.integrations.deep_ep.world import Shape, launches, new_elastic_buffer, pick, same_bits

SHAPES = {
    1: Shape((5,), 32, 2, 4, torch.float32),
    3: Shape((4, 0, 9), 100, 5, 2, torch.float16, torch.int32),
    4: Shape((16, 1, 0, 7), 256, 3, 2),
    8: Shape((200, 157, 0, 1, 64, 200, 128, 33), 1024, 8, 40),
}
# With no synchronization, the first limit takes the low-latency kernels, and the second does not.
LIMITS = 200, 257


def aligned(count, alignment):
    return count + -count % alignment


def fp8_pairs(shape):
    """Any bytes must survive, those that look like NaN too."""
    random = torch.Generator().manual_seed(0)
    values = [torch.randint(256, (t, 512), generator=random).byte() for t in shape.tokens]
    return values, [torch.randint(2**32, (t, 3), generator=random).int() for t in shape.tokens]


class Wanted:
    """What one rank receives."""

    def __init__(self, shape, rank, expands, alignment, limit):
        experts, top_k = shape.experts_of(rank), shape.top_k
        self.tokens = shape.senders(experts)
        ids, weights = (
            pick([getattr(t, n) for t in shape.ranks], self.tokens) for n in ("ids", "weights")
        )
        here = (ids >= experts.start) & (ids < experts.stop)
        self.ids, self.weights = torch.where(here, ids - experts.start, -1), weights.where(here, 0)
        self.counts = [int((self.ids == local).sum()) for local in range(shape.num_local)]
        self.padded = [aligned(count, alignment) for count in self.counts]
        self.ends = list(itertools.accumulate(self.padded))
        self.rank_ends = [
            sum(r <= last for r, _ in self.tokens) for last in range(len(shape.tokens))
        ]
        self.metadata = torch.full((len(self.tokens), 2 + top_k), -1, dtype=torch.int32)
        for entry, (source, token), mask in zip(self.metadata, self.tokens, here, strict=True):
            entry[0], entry[1] = source * limit + token, source * top_k + int(mask.nonzero()[-1])
        self.num_rows, self.rows = len(self.tokens), list(range(len(self.tokens)))
        self.senders = self.tokens
        if expands:
            self.num_rows, self.rows, self.senders, routes = self.ends[-1], [], [], []
            for local, (end, padded) in enumerate(zip(self.ends, self.padded, strict=True)):
                for number, (entry, k) in enumerate((self.ids == local).nonzero().tolist()):
                    self.metadata[entry, 2 + k] = end - padded + number
                    self.rows.append(end - padded + number)
                    self.senders.append(self.tokens[entry])
                    routes.append(entry * top_k + k)
                self.ends[local] = end - padded + self.counts[local]
            self.weights = self.weights.flatten()[routes]

    def assert_rows(self, got, per_rank):
        """The real rows are their senders', and the padding between them is zero."""
        got = got.cpu()[: self.num_rows].view(per_rank[0].dtype)
        wanted = got.new_zeros(got.shape)
        wanted[self.rows] = pick(per_rank, self.senders)
        assert same_bits(got, wanted)


def wanted_sums(shape, rank, expands):
    """Rank r has multiplied its rows by r + 1."""
    mine, num_ranks = shape.ranks[rank], len(shape.tokens)
    routes = (mine.ids[:, :, None] // shape.num_local == torch.arange(num_ranks)).sum(1)
    factors = (routes if expands else routes.clamp(max=1)) * torch.arange(1, num_ranks + 1)
    return mine.x.float() * factors.sum(1, keepdim=True)


def assert_sums(shape, y, wanted):
    tolerance = 4 * torch.finfo(shape.dtype).eps
    assert y.dtype == shape.dtype
    torch.testing.assert_close(y.cpu().float(), wanted, rtol=tolerance, atol=8 * tolerance)


def finished(call, style, *arguments, **options):
    """The results of a call that blocks, is asynchronous, or defers its results."""
    if style == "blocking":
        *results, event = call(*arguments, **options)
        assert event.event is None
        return results
    options |= {"async_with_compute_stream": True, "previous_event": call.__self__.capture()}
    if style == "deferred":
        return call(*arguments, **options, defer_epilogue=True).current_stream_wait()
    *results, event = call(*arguments, **options, allocate_on_comm_stream=True)
    with event(release_handle=True):
        assert event.event is not None
    assert event.event is None
    return results


def round_trip(env, buffer, shape, expands, limit, alignment, style):
    """With `limit`, nothing synchronizes."""
    rank, mine, most = env.rank, shape.ranks[env.rank].to(env.device), limit or LIMITS[0]
    wanted = Wanted(shape, rank, expands, alignment, most)
    totals = torch.ones(shape.num_local, dtype=torch.int32, device=env.device)
    options = {
        "num_experts": shape.num_experts,
        "expert_alignment": alignment,
        "do_expand": expands,
    }
    options |= {"num_max_tokens_per_rank": most, "do_cpu_sync": limit is None}

    def assert_routes(ids, weights):
        assert weights.shape == (len(x), *wanted.weights.shape[1:])
        assert same_bits(weights[wanted.rows], wanted.weights)
        if expands:
            assert ids is None and weights[: wanted.num_rows].count_nonzero() <= len(wanted.rows)
        else:
            assert same_bits(ids[: wanted.num_rows], wanted.ids) and len(ids) == len(x)
            assert (ids[wanted.num_rows :] == -1).all()

    x, ids, weights, handle = finished(
        buffer.dispatch, style, mine.x, mine.ids, mine.weights, totals, **options
    )
    worst_tokens, num_local = env.num_ranks * most, shape.num_local
    worst = aligned(
        worst_tokens * min(shape.top_k, num_local) + (alignment - 1) * num_local, alignment
    )
    assert len(x) == (wanted.num_rows if limit is None else worst if expands else worst_tokens)
    wanted.assert_rows(x, [each.x for each in shape.ranks])
    assert_routes(ids, weights)
    for got, listed in (
        (totals - 1, wanted.counts),
        (handle.num_unaligned_recv_tokens_per_expert, wanted.counts),
        (handle.psum_num_recv_tokens_per_expert, wanted.ends),
        (handle.psum_num_recv_tokens_per_scaleup_rank, wanted.rank_ends),
    ):
        assert (got.dtype, got.tolist()) == (torch.int32, listed)
    assert handle.num_recv_tokens_per_expert_list == ([] if limit else wanted.padded)
    assert handle.num_expanded_tokens == (worst if limit else sum(wanted.padded))
    metadata, num_tokens = handle.recv_src_metadata, len(wanted.tokens)
    assert len(metadata) == handle.num_recv_tokens == (worst_tokens if limit else num_tokens)
    assert same_bits(metadata[:num_tokens], wanted.metadata) and (metadata[num_tokens:] == -1).all()
    assert handle.topk_idx is not mine.ids and same_bits(handle.topk_idx, mine.ids)

    outputs = x * (rank + 1)
    outputs[wanted.num_rows :] = torch.nan
    sums, bias = wanted_sums(shape, rank, expands), (mine.x.abs(), torch.ones_like(mine.x))
    y, returned = finished(buffer.combine, style, outputs, handle, weights)
    assert_sums(shape, y, sums)
    assert same_bits(returned, mine.weights.nan_to_num(0))
    y, returned = finished(buffer.combine, style, outputs, handle, bias=bias, num_sms=2)
    assert_sums(shape, y, sums + bias[0].cpu().float() + 1)
    assert returned is None

    cached = {"handle": handle, "do_expand": expands, "do_zero_padding": expands}
    x, ids, nothing, same = finished(buffer.dispatch, style, -mine.x, **cached)
    wanted.assert_rows(x, [-each.x for each in shape.ranks])
    assert same is handle and nothing is None
    assert_routes(ids, weights)

    values, scales = fp8_pairs(shape)
    dtype, by_column = (torch.int32, True) if alignment > 1 else (torch.float32, False)
    column_major = scales[rank].to(env.device).view(dtype).T.contiguous().T
    pair = values[rank].to(env.device).view(torch.float8_e4m3fn), column_major
    for given in cached | {"topk_weights": mine.weights}, options | {"topk_idx": mine.ids}:
        got, ids, again, _ = finished(
            buffer.dispatch, style, pair, **given, use_tma_aligned_col_major_sf=by_column
        )
        assert (got[0].dtype, got[1].dtype, len(got[1])) == (pair[0].dtype, dtype, len(x))
        assert got[1].stride() == ((1, aligned(len(x), 4)) if by_column else (3, 1))
        wanted.assert_rows(got[0], values)
        wanted.assert_rows(got[1], scales)
        assert (again is None) == ("topk_weights" not in given)
        assert_routes(ids, weights if again is None else again)


def round_trips(env, shape):
    buffer, before = new_elastic_buffer(env), launches(env)
    styles = itertools.cycle(["blocking", "asynchronous", "deferred", "blocking"])
    for expands, (limit, alignment) in itertools.product(
        (False, True), [(None, 1), (None, 4), (LIMITS[0], 8), (LIMITS[1], 1), (LIMITS[0], 1)]
    ):
        round_trip(env, buffer, shape, expands, limit, alignment, next(styles))
    buffer.barrier(with_cpu_sync=True)
    assert env.transport != "peer" or launches(env) > before
    buffer.destroy()


@on_rows("num_ranks", row("cpu peer", 1), row(ONE_NODE, 3), row(AT_2X2, 4), row("peer", 8))
def test_results_match_the_reference(ranks, num_ranks):
    ranks.run(round_trips, num_ranks, SHAPES[num_ranks])


@on_ranks(4, TWO_NODES)
def test_a_bad_call_fails_on_every_rank_and_the_next_works(env):
    shape, is_bad = SHAPES[4], env.rank == 1
    buffer = new_elastic_buffer(env, kind=deep_ep.EPBuffer, num_max_tokens_per_rank=16)
    mine = shape.ranks[env.rank].to(env.device)
    good = {"x": mine.x, "topk_idx": mine.ids, "topk_weights": mine.weights, "num_experts": 8}
    mistakes = (
        ({"x": None}, "on rank 1, x is of type NoneType"),
        ({"topk_weights": mine.weights.half()}, "on rank 1, topk_weights is torch.float16"),
        ({"cumulative_local_expert_recv_stats": mine.ids}, "on rank 1, cumulative_local_expert"),
        (
            {"x": mine.x.repeat(17, 1), "topk_idx": mine.ids.repeat(17, 1), "topk_weights": None},
            "17 tokens",
        ),
    )
    bad_id = {"topk_idx": torch.full_like(mine.ids, 9)}, "rank 1 routes token 0 to expert 9, .* 8 "

    def fails_later(call, bad, message, raises_at_once=True):
        if is_bad and raises_at_once:
            with pytest.raises(ep.EPError, match=message):
                call(**bad)
        else:
            call(**bad if is_bad else {})
        with pytest.raises(ep.EPError, match=message):
            buffer.check()

    for expands in False, True:
        for bad, message in (*mistakes, bad_id):
            with pytest.raises(ep.InvalidInput, match=message):
                buffer.dispatch(**good | (bad if is_bad else {}), do_expand=expands)
        static = partial(buffer.dispatch, **good, do_expand=expands, do_cpu_sync=False)
        for bad, message in (*mistakes, ({"num_experts": 6}, "gives 6 experts")):
            fails_later(static, bad, message)
        fails_later(static, *bad_id, raises_at_once=False)

        x, _, weights, handle, _ = buffer.dispatch(**good, do_expand=expands)
        assert handle.topk_idx is mine.ids
        combine = partial(buffer.combine, x=x, handle=handle, topk_weights=weights)
        fails_later(combine, {"topk_weights": weights[1:]}, "on rank 1, topk_weights has shape")
        fails_later(combine, {"handle": ()}, "on rank 1, handle does not come from")
        again = partial(buffer.dispatch, x=mine.x, handle=handle, do_expand=expands)
        fails_later(again, {"do_expand": not expands}, "on rank 1, do_expand is")
        fails_later(again, {"do_cpu_sync": True}, "on rank 1, topk_idx and do_cpu_sync")
        assert_sums(shape, combine(x=x * (env.rank + 1))[0], wanted_sums(shape, env.rank, expands))
    buffer.check()
    buffer.destroy()
    with pytest.raises(ep.EPError, match="destroyed"):
        buffer.dispatch(**good)


@on_ranks(4, "peer")
@pytest.mark.parametrize("limit", LIMITS)
def test_a_graph_follows_new_routes(env, limit):
    buffer = new_elastic_buffer(env, for_graphs=True, num_max_tokens_per_rank=limit)
    shapes = [dataclasses.replace(SHAPES[4], seed=seed) for seed in range(2)]
    for expands, style in (False, "blocking"), (True, "asynchronous"):
        x, ids = (getattr(shapes[0].ranks[env.rank], name).to(env.device) for name in ("x", "ids"))
        options = {"num_experts": 8, "do_cpu_sync": False, "do_expand": expands}

        def trip(x=x, ids=ids, style=style, options=options):
            rows, _, _, handle = finished(buffer.dispatch, style, x, ids, **options)
            return finished(buffer.combine, style, rows * (env.rank + 1), handle)[0], handle

        trip()
        before = launches(env)
        trip()
        assert launches(env) - before == (2 if expands else 3)
        env.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y, handle = trip()
        for shape in shapes[::-1]:
            x.copy_(shape.ranks[env.rank].x), ids.copy_(shape.ranks[env.rank].ids)
            graph.replay()
            assert_sums(shape, y, wanted_sums(shape, env.rank, expands))
            rank_ends = Wanted(shape, env.rank, expands, 1, limit).rank_ends
            assert handle.psum_num_recv_tokens_per_scaleup_rank.tolist() == rank_ends
    buffer.check()


@on_ranks(1, "cpu")
def test_the_compiler_leaves_the_calls_alone(env):
    shape, buffer = SHAPES[1], new_elastic_buffer(env, num_max_tokens_per_rank=5)

    def trip(x, ids):
        rows, _, _, handle, _ = buffer.dispatch(x, ids, num_experts=shape.num_experts)
        return buffer.combine(rows, handle)[0]

    y = torch.compile(trip, backend="eager")(shape.ranks[0].x, shape.ranks[0].ids)
    assert_sums(shape, y, wanted_sums(shape, 0, expands=False))
