"""The GPU's time to plan one call's loans, on one rank that is given the others' counts.

    python benchmarks/loan_planning.py

There are 256 experts, 4 slots and 8,192 tokens with 8 routes each. The calls are replayed from a
CUDA graph, so the host does not count. The exchange of the counts is left out.
"""

from functools import partial

import torch

from ep_layers.modules.lending.planning import KernelPlanner
from ep_layers.modules.lending.rule import MIN_ROWS, Terms

EXPERTS, SLOTS, TOKENS, TOP_K, CALLS, REPLAYS = 256, 4, 8192, 8, 20, 20


def time_us(call):
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS):
            call()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()
    start.record()
    for _ in range(REPLAYS):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / CALLS / REPLAYS


def count(planner, ids):
    counted = planner.count(ids)
    return counted, counted.histogram.sum(0, dtype=torch.int32)


def measure(num_ranks, node_size, bias):
    members = torch.arange(num_ranks, dtype=torch.int32, device="cuda")
    terms = Terms(SLOTS, MIN_ROWS["cuda"])
    planner = KernelPlanner(members.view(-1, node_size).tolist(), 1, EXPERTS, terms, members)
    noise = torch.empty(num_ranks, TOKENS, EXPERTS, device="cuda").exponential_().log()
    routes = (bias - noise).topk(TOP_K).indices
    counts = torch.stack([count(planner, ids)[1] for ids in routes])
    loads = torch.zeros(planner.num_local, dtype=torch.int64, device="cuda")
    plan = partial(planner.plan, count(planner, routes[1])[0], counts, loads)
    before = counts.sum(0).view(num_ranks, -1).sum(1).max().item() / (TOKENS * TOP_K)
    times = time_us(partial(count, planner, routes[1])), time_us(plan)
    copies = (plan() >= 0).sum().item()
    shown = ",".join(f"{time:.1f}" for time in (*times, sum(times)))
    print(f"{num_ranks},{node_size},{before:.2f},{copies},{shown}")


if __name__ == "__main__":
    torch.manual_seed(0)
    normal = torch.randn(EXPERTS, device="cuda")
    print("Ranks,In a node,Busiest rank ÷ mean,Copies,Counting (µs),Choosing (µs),Both (µs)")
    for ranks, size in (8, 8), (64, 8), (64, 64):
        first = torch.arange(EXPERTS, device="cuda") < EXPERTS // ranks
        for each in 0 * normal, 1.5 * normal, 2.2 * first:
            measure(ranks, size, each)
