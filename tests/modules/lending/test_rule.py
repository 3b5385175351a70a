"""What a plan promises, and that the kernels make the same plans."""

import random

import pytest
import torch

from ep_layers.modules.lending.planning import Planner
from ep_layers.modules.lending.rule import MIN_ROWS, Terms, busiest_link, plan_node
from tests.modules.lending.plans import check_kernels, check_small_cases, plan_on, skewed_routes


def random_counts(rng):
    ranks, local, power = rng.randint(1, 9), rng.randint(1, 6), rng.choice([0.2, 1, 8])
    return [[int(300 * rng.random() ** power) for _ in range(local)] for _ in range(ranks)]


def rows_after(counts, copies, num_slots):
    """Checks that the copies are disjoint parts of other ranks' experts, and fit the slots."""
    rows, local, taken = [*map(sum, counts)], len(counts[0]), set()
    for borrower, expert, start, end in copies:
        owner, part = expert // local, {(expert, row) for row in range(start, end)}
        assert owner != borrower and 0 <= start < end <= counts[owner][expert % local]
        assert not taken & part
        assert sum(copy.borrower == borrower for copy in copies) <= num_slots
        taken |= part
        rows[owner] -= len(part)
        rows[borrower] += len(part)
    return rows


def test_a_plan_saves_more_than_it_costs():
    rng, num_lending = random.Random(0), 0
    for _ in range(500):
        counts, terms = random_counts(rng), Terms(rng.randint(1, 4), rng.choice([1, 20, 100]))
        copies, after = plan_node(counts, terms)
        assert after == rows_after(counts, copies, terms.num_slots)
        assert all(end - start >= terms.min_rows for *_, start, end in copies)
        cost = busiest_link(copies, len(counts[0])) * terms.min_rows
        assert max(after) + cost <= max(map(sum, counts))
        num_lending += bool(copies)
    assert num_lending > 200


def test_a_slot_for_each_local_expert_bounds_every_rank():
    rng = random.Random(1)
    for _ in range(500):
        counts = random_counts(rng)
        mean, room = -(-sum(map(sum, counts)) // len(counts)), rng.choice([-5, 0, 10, 10**6])
        copies, after = plan_node(counts, Terms(len(counts[0]), 30, mean + room))
        assert after == rows_after(counts, copies, len(counts[0]))
        limit = mean + min(max(room, 0), 30)
        assert max(after) <= limit
        assert bool(copies) == (max(map(sum, counts)) > limit)


@pytest.mark.parametrize(
    ("spread", "on_first", "least_before", "most_after"),
    [(0, 0, 1, 1.02), (0.7, 0, 1.3, 1.08), (1.5, 0, 1.7, 1.08), (0, 2.2, 4.2, 1.15)],
)
def test_four_slots_level_eight_ranks(spread, on_first, least_before, most_after):
    generator = torch.Generator().manual_seed(1)
    bias = spread * torch.randn(128, generator=generator) + on_first * (torch.arange(128) < 16)
    noise = torch.empty(8 * 8192, 128).exponential_(generator=generator)
    counts = (bias - noise.log()).topk(8).indices.flatten().bincount(minlength=128).view(8, 16)
    copies, after = plan_node(counts.tolist(), Terms(4, MIN_ROWS["cuda"]))
    assert counts.sum(1).max() >= least_before * 65536 and max(after) <= most_after * 65536
    assert bool(copies) == (least_before > 1)


def test_every_route_goes_to_its_own_expert_within_that_experts_node():
    nodes, terms, routes = [[0, 3], [1, 2]], Terms(2, 3), skewed_routes(4, 50, 12, 2, 1.5)
    plans = [plan_on(Planner, "cpu", nodes, rank, routes, 12, terms) for rank in range(4)]
    table, holds = plans[0][0], torch.full((4, 5), -1)
    holds[:, :3] = torch.arange(12).view(4, 3)
    for node, held in zip(map(torch.tensor, nodes), table.long(), strict=True):
        holds[node, 3:] = (node[held // 3] * 3 + held % 3).where(held >= 0, -1)
    assert all(torch.equal(table, other) for other, _, _ in plans)
    segments, ids = torch.cat([each for _, each, _ in plans]), torch.cat(routes)
    assert torch.equal(holds.flatten()[segments], ids)
    counts, rows = ids.flatten().bincount(minlength=12), (segments // 5).flatten().bincount()
    for node in nodes:
        copies, after = plan_node(counts.view(4, 3)[node].tolist(), terms)
        assert copies and rows[node].tolist() == after


@pytest.mark.gpu
def test_the_kernels_make_the_same_plans():
    check_small_cases("cuda")
    routes = [ids.int() for ids in skewed_routes(8, 8192, 256, 8, 1.5)]
    check_kernels("cuda", [list(range(8))], routes, 256, Terms(4, MIN_ROWS["cuda"]))
    check_kernels("cuda", [list(range(8))], routes, 256, Terms(32, 1, 0))
    routes = skewed_routes(64, 128, 1024, 8, 1.5)
    check_kernels("cuda", [list(range(64))], routes, 1024, Terms(4, 20))
