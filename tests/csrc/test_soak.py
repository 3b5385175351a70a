"""Long runs whose every result is checked on the device: eager calls of all kinds, and graphs."""

import collections
import gc
import itertools
import mmap
import random
import time
from pathlib import Path

import torch

from ep_layers import kernels
from ep_layers.dispatcher import connection_of
from tests.backends import on
from tests.reference import Case, World, quantize
from tests.trip import make_dispatcher, stall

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


class GraphSoak:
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
def _graph_soak(env, num_steps):
    soak = GraphSoak(env, num_steps + 1)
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


@on("cpu peer")
def test_low_latency_replays_with_changing_routes_and_random_delays(ranks):
    num_ranks, num_steps = (8, 100_000) if ranks.backend == "peer" else (3, 10)
    # Nothing was wrong, every step was checked, and the check does notice one wrong bit.
    assert ranks.run(_graph_soak, num_ranks, num_steps) == [(None, num_steps, 1)] * num_ranks


MAX_TOKENS, MAX_DYNAMIC_TOKENS, MAX_TOP_K = 16, 128, 8
ENCODINGS = [(None, True), ("fp8_block128", True), ("fp8_block128_pow2", False), (None, True)]
ROUTINGS = ["distinct", "holes", "repeats", "one_expert_each", "first_two"]
TRIPS_IN_FLIGHT = 3
TABLE_ROWS = 61
MIB = 2**20


def _dispatcher_cases(env, rng):
    """The options of each Dispatcher: every mode with every encoding."""
    # Both modes' kernels may be waiting at once on every rank, and others must still find an SM.
    most_sms = 1
    if env.device.type == "cuda":
        num_sms = torch.cuda.get_device_properties(env.device).multi_processor_count
        most_sms = max(1, num_sms // (2 * env.num_ranks) - 1)
    worst_rows = env.num_ranks * MAX_TOKENS * MAX_TOP_K + 64
    modes = [
        Case(),
        Case(max_tokens=MAX_TOKENS, max_recv_rows=worst_rows),
        Case(max_tokens=MAX_TOKENS, mode="low_latency"),
    ]
    for mode, (quantization, dequantize) in itertools.product(modes, ENCODINGS):
        yield mode.but(
            quantization=quantization,
            dequantize=dequantize,
            local_experts=rng.randint(1, 4),
            alignment=rng.choice([1, 2, 16]),
            num_sms=rng.randint((most_sms + 1) // 2, most_sms),
        )


def _with_random_shape(case, num_ranks, rng):
    most = case.max_tokens or MAX_DYNAMIC_TOKENS
    return case.but(
        tokens=tuple(rng.choice([0, most, *rng.sample(range(most), 4)]) for _ in range(num_ranks)),
        top_k=rng.randint(1, MAX_TOP_K),
        hidden=rng.choice([rng.randint(1, 300), 8 * rng.randint(1, 128), 128 * rng.randint(1, 16)]),
        dtype=rng.choice([torch.bfloat16, torch.bfloat16, torch.float16, torch.float32]),
        id_dtype=rng.choice([torch.int32, torch.int64]),
        routing=rng.choice(ROUTINGS),
        weighted=rng.random() < 0.7,
        seed=rng.randrange(10**6),
    )


class Problem:
    """A Case on one rank, with its results, on the device.

    Every row of every input is drawn from one table of small integers. So sums are exact, and a
    rank can work out its results without building the other ranks' tensors.
    """

    def __init__(self, env, case, dispatcher):
        self.case, self.dispatcher = case, dispatcher
        world, rank, device = World(case, env.num_ranks), env.rank, env.device
        generator = torch.Generator().manual_seed(case.seed)
        table = torch.randint(-3, 4, (TABLE_ROWS, case.hidden), generator=generator).to(case.dtype)
        codes, scales, sent = (
            quantize(table, case.quantization) if case.quantization else [table] * 3
        )
        on_link = [sent] if case.dequantize else [codes.view(torch.uint8), scales]
        for each in (table, *on_link):
            each[0] = 0  # for padding, and for no route
        table = table.to(device)

        def by_token():
            """Which row of the table each of this rank's tokens has, and each that arrives."""
            picks = [
                torch.randint(1, TABLE_ROWS, (len(i),), generator=generator) for i in world.ids
            ]
            return picks[rank].to(device), world.deliver(picks)[rank].to(device)

        def by_row(limit):
            """A number for each of this rank's rows [N], and those of its own routes [T, K]."""
            picks = torch.randint(1, limit, (world.first_row[-1] + 1,), generator=generator)
            picks[-1] = 0
            here = picks[:-1].split(world.num_rows)[rank] * world.real[rank]
            return here.to(device), picks[world.row_of[rank]].to(device)

        (x, x_here), (grad_y, grad_y_here) = by_token(), by_token()
        (rows, rows_home), (grads, grads_home) = by_row(TABLE_ROWS), by_row(TABLE_ROWS)
        weights_here, weights = (each.float() for each in by_row(4))
        self.x = table[x].requires_grad_(case.dequantize)
        self.ids = world.ids[rank].to(device, case.id_dtype)
        self.weights = weights.clone().requires_grad_()
        self.rows = table[rows].requires_grad_()
        self.grad_tokens, self.grad_y, self.grad_weights = table[grads], table[grad_y], weights_here

        table, self.end = table.float(), int(world.offsets[rank, -1])
        terms, rows_grad, weights_grad = table[rows_home], table[grad_y_here], weights
        if case.weighted:
            weights_grad = (terms * table[grad_y][:, None]).sum(dim=2)
            terms, rows_grad = terms * weights[:, :, None], rows_grad * weights_here[:, None]
        arrived = [weights_here, *(each.to(device)[x_here] for each in on_link)]
        others = [world.counts[rank].to(device), world.offsets[rank].to(device), terms.sum(dim=1)]
        gradients = [weights_grad, rows_grad, *[table[grads_home].sum(dim=1)] * case.dequantize]
        self.expected = {
            False: self._joined(arrived, others, []),
            True: self._joined(arrived, others, gradients),
        }
        self.num_wrong = torch.zeros((), dtype=torch.int64, device=device)

    def _joined(self, arrived, others, gradients):
        if not gradients:  # later rows are unspecified
            arrived = [each[: self.end] for each in arrived]
        return torch.cat([each.flatten() for each in (*arrived, *others, *gradients)])

    def gradients(self, got, y):
        pairs = [(y, self.grad_y), *[(got.tokens, self.grad_tokens)] * self.case.dequantize]
        if not self.case.weighted:
            pairs.append((got.weights, self.grad_weights))
        outputs, grads = zip(*pairs, strict=True)
        leaves = [self.weights, self.rows, *[self.x] * self.case.dequantize]
        return torch.autograd.grad(outputs, leaves, grads)

    @torch.no_grad()
    def check(self, got, y, gradients):
        rows = [got.tokens] if self.case.dequantize else [got.tokens.view(torch.uint8), got.scales]
        have = self._joined(
            [got.weights, *rows], [got.tokens_per_expert, got.offsets, y], gradients
        )
        self.num_wrong += (have != self.expected[bool(gradients)]).sum()


class MixedSoak:
    """All ranks start the same calls in the same order. Each picks its own hooks and delays."""

    def __init__(self, env, shapes_per_dispatcher):
        self.env, self.shared, self.own = env, random.Random(0), random.Random(1 + env.rank)
        self.problems, self.hooks, self.counts = [], [], collections.Counter()
        for case in _dispatcher_cases(env, self.shared):
            dispatcher = make_dispatcher(env, case)
            for _ in range(shapes_per_dispatcher):
                shaped = _with_random_shape(case, env.num_ranks, self.shared)
                self.problems.append(Problem(env, shaped, dispatcher))

    def _call(self, dispatcher, name, backward, *args):
        start = getattr(dispatcher, f"start_{name}")
        with torch.set_grad_enabled(backward):
            if self.shared.random() < 0.05:
                start(*args)
                self.counts["dropped hooks"] += 1
            blocking = self.own.random() < 0.3
            outcome = getattr(dispatcher, name)(*args) if blocking else start(*args)
        if blocking:
            yield
            return outcome
        self.hooks.append(hook := outcome)
        yield
        if hook in self.hooks:
            self.hooks.remove(hook)
        return hook()

    def trip(self, problem, backward):
        """Yields between its steps, where other trips take theirs."""
        case, dispatcher = problem.case, problem.dispatcher
        inputs = problem.x, problem.ids, problem.weights
        got = yield from self._call(dispatcher, "dispatch", backward, *inputs)
        inputs = problem.rows, got.plan, *[got.weights] * case.weighted
        y = yield from self._call(dispatcher, "combine", backward, *inputs)
        problem.check(got, y, problem.gradients(got, y) if backward else [])
        mode = "low-latency" if case.low_latency else "static" if case.static else "dynamic"
        for name in ["checked", mode, *["FP8"] * bool(case.quantization)]:
            self.counts[name] += 4 if backward else 2
        self.counts["backward"] += 2 * backward

    def _disturb(self):
        own = self.own
        if self.hooks and own.random() < 0.3:
            self.hooks.pop(own.randrange(len(self.hooks)))()
        if own.random() < 0.03:
            milliseconds = 20 if own.random() < 0.01 else own.uniform(0, 0.5)
            if self.env.device.type == "cuda" and own.random() < 0.5:
                stall(milliseconds)
            else:
                time.sleep(milliseconds / 1000)

    def run(self, num_operations):
        """Every problem at least once, until this many operations have been checked in all."""
        while True:
            waiting, trips = self.shared.sample(self.problems, len(self.problems)), []
            while waiting or trips:
                if waiting and len(trips) < TRIPS_IN_FLIGHT:
                    trips.append(self.trip(waiting.pop(), self.shared.random() < 0.5))
                self._disturb()
                trip = self.shared.choice(trips)
                if next(trip, "over") == "over":
                    trips.remove(trip)
            if self.counts["checked"] >= num_operations:
                break
        for problem in self.problems:
            problem.dispatcher.check()

    def wrong(self):
        counts = torch.stack([problem.num_wrong for problem in self.problems]).tolist()
        return {p.case: count for p, count in zip(self.problems, counts, strict=True) if count}

    def memory(self):
        found = {"windows": sum(problem.dispatcher.window_bytes for problem in self.problems)}
        if self.env.device.type == "cuda":
            gc.collect()
            found["allocated"] = torch.cuda.memory_allocated()
            found["reserved"] = torch.cuda.memory_reserved()
            found["host"] = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
        return found


def _mixed_soak(env, num_operations, shapes_per_dispatcher):
    soak = MixedSoak(env, shapes_per_dispatcher)
    launches = kernels.launch_count() if env.backend == "peer" else None
    env.barrier()
    began = time.perf_counter()
    soak.run(num_operations // 4)
    before = soak.memory()
    soak.run(num_operations)
    growth = {name: size - before[name] for name, size in soak.memory().items()}
    counts, wrong = dict(soak.counts), soak.wrong()
    if env.rank == 0:
        print(f"operations on each of {env.num_ranks} ranks: {counts}")
        print(
            f"{time.perf_counter() - began:.1f} s; bytes gained after the first quarter: {growth}"
        )
    assert launches is None or kernels.launch_count() - launches >= counts["checked"]

    planted = soak.problems[-1]
    soak.problems = [planted]
    planted.num_wrong.zero_()
    for expected in planted.expected.values():
        expected[-1] += 1
    soak.run(0)
    return counts, wrong, growth, int(planted.num_wrong)


@on("cpu peer")
def test_random_shapes_modes_hooks_and_delays(ranks):
    num_ranks, num_operations, shapes = (8, 24_000, 20) if ranks.backend == "peer" else (3, 100, 2)
    allowed = {"windows": 0, "allocated": MIB, "reserved": 128 * MIB, "host": 32 * MIB}
    results = ranks.within(180).run(_mixed_soak, num_ranks, num_operations, shapes)
    for counts, wrong, growth, num_planted_found in results:
        assert wrong == {}
        assert num_planted_found == 1
        assert counts["checked"] >= num_operations
        for kind in ("dynamic", "static", "low-latency", "FP8", "backward", "dropped hooks"):
            assert counts[kind] > 0
        assert {name: size for name, size in growth.items() if size > allowed[name]} == {}


def _sliced_soak(env, rounds):
    """Transfers so long for their one SM that rows are read before their phase has ended."""
    problems, most = [], 2300
    modes = Case(), Case(max_tokens=most, max_recv_rows=4 * most * env.num_ranks)
    for seed, (mode, encoding) in enumerate(itertools.product(modes, ENCODINGS[:3])):
        case = mode.but(quantization=encoding[0], dequantize=encoding[1], num_sms=1, seed=seed)
        tokens = (most, 2100, [most, 0, 40][seed % 3], 1700)
        case = case.but(tokens=tokens, hidden=512, top_k=3, routing="holes", weighted=seed % 2 == 1)
        case = case.but(dtype=torch.bfloat16, local_experts=3)
        problems.append(Problem(env, case, make_dispatcher(env, case)))
    for number, problem in enumerate(problems * rounds):
        dispatcher, weighted = problem.dispatcher, problem.case.weighted
        got = dispatcher.dispatch(problem.x, problem.ids, problem.weights)
        transport = connection_of(dispatcher).connected()
        y = dispatcher.combine(problem.rows, got.plan, *[got.weights] * weighted)
        problem.check(got, y, problem.gradients(got, y))
        transport.set_probe(None, [0, 2_000, 40_000, 0, 0][(number + env.rank) % 5])
    transport.set_probe(None)
    dispatcher.check()
    return [int(problem.num_wrong) for problem in problems]


@on("peer")
def test_slices_with_random_delays_inside_the_kernels(ranks):
    assert ranks.within(90).run(_sliced_soak, 4, 30) == [[0] * 6] * 4
