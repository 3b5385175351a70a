"""How much memory low-latency mode takes, and how it refuses sizes that cannot fit."""

import re

import torch

import ep_layers as ep
from tests.backends import ONE_NODE, on, on_ranks, on_rows, row
from tests.dispatcher.judging import judge, judge_error
from tests.trip import LOW_LATENCY, Trip, caught, make_dispatcher


@on_ranks(4)
@on_rows(
    "sizes least_bytes",
    row(ONE_NODE, (2**20, 2, 2**27, None), 2**48, id="everything"),
    row("peer", (2**20, 2, 2**20, 16), 2**41, id="window"),
    row("peer", (16, 2, 2**14, 2**26), 2**41, id="rows"),
)
def test_a_size_that_cannot_fit_is_refused_at_once_with_its_bytes(env, sizes, least_bytes):
    max_tokens, top_k, hidden, max_recv_rows = sizes
    options = {"max_tokens_per_rank": max_tokens, "max_recv_rows": max_recv_rows}
    with torch.device(env.device):
        x, weights = torch.zeros(0, hidden, dtype=torch.bfloat16), torch.zeros(0, top_k)
    dispatcher = make_dispatcher(env, LOW_LATENCY, **options)
    error = caught(lambda: dispatcher.dispatch(x, weights.long(), weights))
    judge_error(env, error, ep.CapacityExceeded, "max_tokens_per_rank")
    judge(env, Trip(env, LOW_LATENCY).run())
    numbers = re.findall(r"([\d,]+) bytes", error.message)
    assert max(int(number.replace(",", "")) for number in numbers) >= least_bytes, error


@torch.no_grad()
def _window_sizes(env):
    group, sizes = env.fresh_group(), {}
    x = torch.randint(16, (128, 7168), device=env.device).bfloat16()
    weights = torch.full((128, 8), 1 / 8, device=env.device)
    dispatchers = [
        make_dispatcher(env, LOW_LATENCY.but(local_experts=local, max_tokens=128), ep_group=group)
        for local in (1, 16, 512)
    ]
    for dispatcher in dispatchers:
        ids = torch.randint(dispatcher.num_experts, (128, 8), device=env.device)
        got = dispatcher.dispatch(x, ids, weights)
        y = dispatcher.combine(got.tokens, got.plan, got.weights)
        dispatcher.check()
        sizes[dispatcher.num_experts] = dispatcher.window_bytes, torch.equal(y, x)
    for dispatcher in dispatchers:
        dispatcher.close()
    return sizes, dispatcher.window_bytes


@on("peer")
def test_the_window_is_at_most_160_mib_whatever_the_number_of_experts(ranks):
    for sizes, after_closing in ranks.run(_window_sizes, 8):
        size = sizes[8][0]
        assert sizes == {8: (size, True), 128: (size, True), 4096: (size, True)}
        assert 8 * 128 * 7168 * 2 <= size <= 160 << 20
        assert after_closing == 0
