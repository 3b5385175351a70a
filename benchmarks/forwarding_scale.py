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
from ep_layers.transport.forwarding import chunks, routes
from ep_layers.transport.header import NONE, Header, Operation, diagnose, unpack_headers

TOKENS, ROW_BYTES, TOP_K, RANKS_PER_NODE = 4096, 7168 * 2, 8, 8
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def microseconds(work):
    times = []
    for _ in range(21):
        start = time.perf_counter()
        work()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        times.append(1e6 * (time.perf_counter() - start))
    return statistics.median(times)


def row_of(num_ranks):
    num_experts, num_nodes = max(256, num_ranks), num_ranks // RANKS_PER_NODE
    where = routes.RailMap(torch.arange(num_ranks).view(num_nodes, -1).tolist(), 0, DEVICE)
    num_chunks, chunk_tokens = chunks.cut(TOKENS, ROW_BYTES, TOP_K, num_nodes, RANKS_PER_NODE)
    weights, ids = torch.rand(num_chunks * chunk_tokens, num_experts, device=DEVICE).topk(TOP_K)
    ids[TOKENS:] = NONE

    def plan():
        clean, report = indices.count_routes(ids, num_experts, NONE)
        ranks = clean // (num_experts // num_ranks)
        hops = where.hops[ranks]
        visits = routes.chunk_visits(hops, num_chunks, num_nodes)
        reports = report.repeat(num_ranks, 1)
        offsets = reports[:, :num_experts].sum(0).view(num_ranks, -1).cumsum(1)
        rows = routes.final_rows(clean, reports, offsets, 0)
        sizes = visits.sum((0, 2)).tolist()
        sent = routes.list_sends(visits, hops, (where.places[ranks], rows, weights), sum(sizes))
        return sum(sizes[1:]), sent.routes[0].nbytes, report.nbytes + 8 * num_chunks

    headers = Header(Operation.DISPATCH).pack() * num_ranks
    num_rows, route_bytes, report_bytes = plan()
    network = num_rows * (ROW_BYTES + route_bytes) + (num_nodes - 1) * report_bytes
    network += (num_ranks - RANKS_PER_NODE) * len(headers) // num_ranks
    remote = indices.find_visits(ids // (num_experts // num_ranks), num_ranks)[:, RANKS_PER_NODE:]
    return {
        "Ranks": num_ranks,
        "Index tables (µs)": int(round(microseconds(plan), -1)),
        "Headers (µs)": int(round(microseconds(lambda: diagnose(unpack_headers(headers))), -1)),
        "Network rows per token": round(num_rows / TOKENS, 2),
        "The same, collective transport": round(int(remote.sum()) / TOKENS, 2),
        "Network bytes (MB)": round(network / 1e6, 1),
        "÷ bytes of the rows alone": round(network / (num_rows * ROW_BYTES), 3) if num_rows else "",
        "Chunks": num_chunks,
        "Window (MiB)": num_nodes * chunk_tokens * (RANKS_PER_NODE - 1) * ROW_BYTES >> 20,
    }


if __name__ == "__main__":
    torch.manual_seed(0)
    table = [row_of(num_ranks) for num_ranks in (8, 16, 32, 64, 128, 256, 512)]
    csv.writer(sys.stdout, lineterminator="\n").writerows([table[0], *map(dict.values, table)])
