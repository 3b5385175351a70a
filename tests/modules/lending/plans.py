"""Routes for the planners, and the comparison of the kernels with PyTorch's operations."""

import torch

from ep_layers.modules.lending.planning import KernelPlanner, Planner
from ep_layers.modules.lending.rule import Terms


def skewed_routes(num_ranks, num_tokens, num_experts, top_k, spread, seed=0):
    """Each rank's ids: the top K of Gumbel noise plus a bias for each expert."""
    generator = torch.Generator().manual_seed(seed)
    bias = spread * torch.randn(num_experts, generator=generator)
    noise = torch.empty(num_ranks, num_tokens, num_experts).exponential_(generator=generator)
    return list((bias - noise.log()).topk(top_k).indices)


def plan_on(kind, device, nodes, rank, routes, num_experts, terms):
    """One rank's table, segments and loads."""
    members = torch.tensor(nodes, dtype=torch.int32, device=device).flatten()
    planner = kind(nodes, rank, num_experts, terms, members)
    counted = [planner.count(ids.to(device)) for ids in routes]
    counts = torch.stack([each.histogram.sum(0, dtype=torch.int32) for each in counted])
    loads = torch.ones(planner.num_local, dtype=torch.int64, device=device)
    table = planner.plan(counted[rank], counts, loads)
    return table.cpu(), counted[rank].segments.cpu(), loads.cpu()


def check_kernels(device, nodes, routes, num_experts, terms, lends=True):
    for rank in sorted({0, len(routes) - 2}):
        problem = nodes, rank, routes, num_experts, terms
        got, want = plan_on(KernelPlanner, device, *problem), plan_on(Planner, "cpu", *problem)
        assert bool((want[0] >= 0).any()) == lends
        torch.testing.assert_close(got, want, rtol=0, atol=0)


def check_small_cases(device):
    """One size, so that a GPU compiles little."""
    nodes = [[0, 2, 5], [1, 3, 4]]
    for seed, terms in enumerate([Terms(3, 10), Terms(3, 40), Terms(3, 10, 0), Terms(3, 9, 999)]):
        routes = skewed_routes(6, 150, 18, 2, 1.5, seed)
        routes[1], routes[4] = routes[1][:0], routes[4].clone()
        routes[4][:4, 0] = torch.tensor([-1, -7, 18, 2**40])
        check_kernels(device, nodes, routes, 18, terms)
    check_kernels(device, nodes, skewed_routes(6, 150, 18, 2, 0), 18, Terms(3, 50), lends=False)
    # Two copies to one rank would save 30 rows, and cost 60.
    counts = torch.tensor([90, 0, 0, 0, 0, 0, 30, 30, 30])
    routes = [torch.repeat_interleave(counts)[:, None], *[torch.zeros(0, 1).long()] * 5]
    check_kernels(device, [[0, 1, 2], [3, 4, 5]], routes, 18, Terms(3, 30), lends=False)
