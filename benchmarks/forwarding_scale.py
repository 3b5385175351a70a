"""What a forwarded dispatch costs one rank as the group grows, found in a single process.

    python benchmarks/forwarding_scale.py

The rank's own planning runs for real, on uniform routes and on reports copied from its own. Bytes
and memory follow from its tables. Nothing is sent, so no message's latency is included.
"""

import csv
import statistics
import sys
import time

import torch

from ep_layers.transport.all_to_all import indices
from ep_layers.transport.all_to_all.pending import Pending
from ep_layers.transport.base import Options, Request
from ep_layers.transport.forwarding import chunks
from ep_layers.transport.forwarding.cuda_calls import SIZES_AT_A_TIME
from ep_layers.transport.forwarding.kernel_planning import KernelPlanner
from ep_layers.transport.forwarding.planning import Planner, State
from ep_layers.transport.forwarding.rails import RailMap
from ep_layers.transport.forwarding.watch import OPENING_WORDS
from ep_layers.transport.header import Header, Operation
from ep_layers.transport.stats import TransferStats

TOKENS, ROW_BYTES, TOP_K, RANKS_PER_NODE = 4096, 7168 * 2, 8, 8


def microseconds(work):
    times = []
    for _ in range(21):
        start = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(1e6 * (time.perf_counter() - start))
    return statistics.median(times)


def new_request(num_experts, rails, device):
    options = Options(num_experts, "normal", "forwarding", None, None, 1, None, True, None, None, 1)
    stats = TransferStats(num_experts // rails.num_ranks)
    stats.connect(device, rails.node)
    return Request(options, Header(Operation.DISPATCH, num_experts=num_experts), stats)


def row_of(num_ranks, device):
    num_experts, num_nodes = max(256, num_ranks), num_ranks // RANKS_PER_NODE
    rails = RailMap(torch.arange(num_ranks).view(num_nodes, -1).tolist(), 0, device)
    planner = (KernelPlanner if device.type == "cuda" else Planner)(
        rails, Pending(num_ranks, device)
    )
    request = new_request(num_experts, rails, device)
    num_chunks, chunk_tokens = cut = chunks.cut(TOKENS, ROW_BYTES, TOP_K, num_nodes, RANKS_PER_NODE)
    weights, ids = torch.rand(TOKENS, num_experts, device=device).topk(TOP_K)
    num_sizes = num_chunks + -num_chunks % SIZES_AT_A_TIME
    message = planner.count(request, ids, cut, num_sizes).message
    reports = message[:1].repeat(num_ranks, 1)
    sizes = message[:, num_experts + 3 :][:, :num_sizes].sum(1).tolist()
    state = State(ids.new_zeros(1 + 2 * num_experts // num_ranks, dtype=torch.int32), 1, 0)

    def plan():
        counted = planner.count(request, ids, cut, num_sizes)
        return planner.place(request, counted, weights, reports, state)

    placed, num_rows = plan(), sum(sizes[1:])
    if device.type == "cuda":
        torch.cuda.synchronize()
    route_bytes = placed.summary.record_bytes if device.type == "cuda" else placed.routes[0].nbytes
    opening_bytes = 8 * OPENING_WORDS + message[0].nbytes
    network = num_rows * (ROW_BYTES + route_bytes) + (num_nodes - 1) * opening_bytes
    slots = RANKS_PER_NODE - 1 + min(num_chunks, chunks.LANDING_SLOTS)
    remote = indices.find_visits(ids // (num_experts // num_ranks), num_ranks)[:, RANKS_PER_NODE:]
    return {
        "Ranks": num_ranks,
        "Index tables (µs)": int(round(microseconds(plan), -1)),
        "Network rows per token": round(num_rows / TOKENS, 2),
        "The same, collective transport": round(int(remote.sum()) / TOKENS, 2),
        "Network bytes (MB)": round(network / 1e6, 1),
        "÷ bytes of the rows alone": round(network / (num_rows * ROW_BYTES), 3) if num_rows else "",
        "Chunks": num_chunks,
        "Window (MiB)": num_nodes * chunk_tokens * slots * ROW_BYTES >> 20,
    }


if __name__ == "__main__":
    torch.manual_seed(0)
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    table = [row_of(num_ranks, device) for num_ranks in (8, 16, 32, 64, 128, 256, 512)]
    csv.writer(sys.stdout, lineterminator="\n").writerows([table[0], *map(dict.values, table)])
