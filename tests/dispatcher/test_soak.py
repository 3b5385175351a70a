"""Low-latency mode through many graph replays, each with other routes and checked on the device."""

import itertools
import random
import time

import pytest
import torch

from tests.dispatcher.trip import make_dispatcher, stall
from tests.reference import Case, World

CASE = Case(mode="low_latency", tokens=(8, 3, 1, 8, 5), top_k=4, routing="holes", alignment=2)
NUM_ROUNDS = 29
# Milliseconds before the dispatch, between a start and its hook, and before the combine.
DELAYS = {(0, 0, 0): 0.85, (0.02, 0, 0): 0.05, (0, 0.03, 0): 0.05, (0, 0, 0.02): 0.05}
LONG_DELAY, LONG_DELAY_CHANCE = 0.5, 0.001


def _words(tensors):
    return torch.cat([tensor.flatten().view(torch.int32) for tensor in tensors])


def _round(seed, rank, num_ranks):
    """Inputs, results, and a mask of the specified bits.

    The values are small integers, which FP8 with power-of-two scales and every sum keep exactly.
    """
    world, generator = World(CASE.but(seed=seed), num_ranks), torch.Generator().manual_seed(seed)
    xs = [torch.randint(1, 16, (len(ids), CASE.hidden), generator=generator) for ids in world.ids]
    weights = [torch.randint(1, 4, ids.shape, generator=generator).float() for ids in world.ids]
    row_weights = torch.zeros(world.first_row[-1] + 1)
    for row_of, values in zip(world.row_of, weights, strict=True):
        row_weights[row_of] = values
    x, ids = xs[rank].bfloat16(), world.ids[rank]
    results = [
        world.deliver(xs)[rank].bfloat16(),
        row_weights[:-1].split(world.num_rows)[rank],
        world.counts[rank],
        world.offsets[rank].int(),
        (x * (weights[rank] * (ids != -1)).sum(dim=1, keepdim=True)).bfloat16(),
    ]
    masks = [torch.full_like(result.view(torch.int32), -1) for result in results]
    for mask in masks[:2]:
        mask[world.offsets[rank, -1] :] = 0
    return [x, ids.int(), weights[rank], _words(results), _words(masks)]


class Soak:
    def __init__(self, env, num_steps):
        rounds = [_round(seed, env.rank, env.num_ranks) for seed in range(NUM_ROUNDS)]
        self.table = torch.stack([_words(parts) for parts in rounds]).to(env.device)
        self.current = self.table[:1].clone()
        parts = self.current[0].split([_words([part]).numel() for part in rounds[0]])
        *self.inputs, self.expected, self.mask = (
            part.view(like.dtype).view(like.shape)
            for part, like in zip(parts, rounds[0], strict=True)
        )
        order = torch.randint(NUM_ROUNDS, (num_steps,), generator=torch.Generator().manual_seed(0))
        self.order = order.to(env.device)
        self.done = torch.zeros(1, dtype=torch.int64, device=env.device)
        self.wrong = torch.zeros_like(self.expected)

    def step(self, dispatcher, hooks, delays):
        def pause(moment):
            if delays[moment] and self.done.is_cuda:
                stall(delays[moment])

        def call(name, *args):
            if not hooks:
                return getattr(dispatcher, name)(*args)
            hook = getattr(dispatcher, f"start_{name}")(*args)
            pause(1)
            return hook()

        torch.index_select(self.table, 0, self.order.index_select(0, self.done), out=self.current)
        pause(0)
        got = call("dispatch", *self.inputs)
        pause(2)
        y = call("combine", got.tokens, got.plan, got.weights)
        results = _words([got.tokens, got.weights, got.tokens_per_expert, got.offsets, y])
        self.wrong |= results.bitwise_xor_(self.expected).bitwise_and_(self.mask)
        self.done += 1


def _replayable(env, step, *args):
    if env.device.type == "cpu":
        return lambda: step(*args)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(*args)
    return graph.replay


@torch.no_grad()
def _soak(env, num_steps):
    soak = Soak(env, num_steps + 1)
    dispatchers = [
        make_dispatcher(env, CASE.but(quantization=q)) for q in (None, "fp8_block128_pow2")
    ]
    for dispatcher, hooks in itertools.product(dispatchers, (False, True)):
        soak.step(dispatcher, hooks, (0.01,) * 3)
    kinds = list(itertools.product((False, True), DELAYS))
    replays = [[_replayable(env, soak.step, d, *kind) for kind in kinds] for d in dispatchers]
    soak.done.zero_()

    # All ranks take the same Dispatcher. Each picks its own delays, and whether to use hooks.
    shared, own = random.Random(-1), random.Random(100 + env.rank)
    choices = own.choices(range(len(kinds)), [DELAYS[delays] for _, delays in kinds], k=num_steps)
    env.barrier()
    began, first_wrong = time.perf_counter(), None
    for done, choice in enumerate(choices, 1):
        if own.random() < LONG_DELAY_CHANCE and env.device.type == "cuda":
            stall(LONG_DELAY)
        shared.choice(replays)[choice]()
        if done % 10_000 == 0 or done == num_steps:
            dispatchers[0].check()
            if env.rank == 0:
                print(f"{done} steps in {time.perf_counter() - began:.1f} s", flush=True)
            if first_wrong is None and soak.wrong.any():
                words = soak.wrong.nonzero().flatten().tolist()
                first_wrong = f"by step {done}, {len(words)} of {len(soak.wrong)}: {words[:20]}"

    soak.table[:, -len(soak.mask) - 1] ^= 1  # the last word of the expected y
    replays[0][0]()
    dispatchers[0].check()
    return first_wrong, int(soak.done) - 1, int(soak.wrong.count_nonzero())


@pytest.mark.backends("cpu", "peer")
def test_low_latency_replays_with_changing_routes_and_random_delays(ranks):
    num_ranks, num_steps = (8, 100_000) if ranks.backend == "peer" else (3, 10)
    # Nothing was wrong, every step was checked, and the check does notice one wrong bit.
    assert ranks.run(_soak, num_ranks, num_steps) == [(None, num_steps, 1)] * num_ranks
