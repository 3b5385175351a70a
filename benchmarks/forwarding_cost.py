"""What two nodes of 4 add to a dispatch plus combine, beside one node of the same 8 ranks.

    ep-layers launch --ranks 8 benchmarks/forwarding_cost.py

Routes are uniform, with K=8 and E=256, and shapes are not static. A time is the slowest rank's
median over rounds of several calls. "The messages alone" are a call's NCCL calls, made again with
nothing between them. The bound on bytes is one row each way for each token that has an expert on
the other node. Planning is that of forwarding_scale.py, on rank 0 while the others are idle.
Launches and copies are rank 0's, from a profiler. They and the messages are left out on a CPU.
"""

import argparse
import functools
import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from unittest import mock

import forwarding_scale
import torch
import torch.distributed as dist

import ep_layers as ep

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import job as jobs

NUM_EXPERTS, TOP_K, NARROW, CALLS = 256, 8, 8, 10


class Ranks:
    def __init__(self, job):
        self.job, self.on_gpu = job, job.device.type == "cuda"
        self._hosts = dist.new_group(backend="gloo")

    def gather(self, value=None):
        """Every rank's value, once all GPU work has ended."""
        self.synchronize()
        values = [None] * self.job.size
        dist.all_gather_object(values, value, group=self._hosts)
        return values

    def synchronize(self):
        if self.on_gpu:
            torch.cuda.synchronize()

    def time_us(self, call, rounds):
        times = []
        for _ in range(rounds):
            self.gather()
            start = time.perf_counter()
            for _ in range(CALLS):
                call()
            self.synchronize()
            times.append(1e6 * (time.perf_counter() - start) / CALLS)
        return max(self.gather(median(times)))

    def launches(self, call):
        if not self.on_gpu:
            return ""
        self.gather()
        if self.job.rank:
            call()
            return ""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            call()
            self.synchronize()
        with tempfile.TemporaryDirectory() as folder:
            profile.export_chrome_trace(f"{folder}/trace.json")
            events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
        return sum(event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset") for event in events)


def round_trip(dispatcher, x, ids, weights):
    got = dispatcher.dispatch(x, ids, weights)
    dispatcher.combine(got.tokens, got.plan)
    return got.plan


def messages_alone(dispatcher, call, device):
    network = dispatcher._connection.transport._network
    with mock.patch.object(network, "send", wraps=network.send) as send:
        call()
    messages, targets = [], []
    for parts, sends, receives, *_ in (each.args for each in send.call_args_list):
        sizes = [sum(receives) * part.row_bytes for part in parts]
        targets.append([torch.empty(size, dtype=torch.uint8, device=device) for size in sizes])
        pairs = zip(parts, targets[-1], strict=True)
        messages.append(([p._replace(target=t.data_ptr()) for p, t in pairs], sends, receives))

    def repeat(kept=targets):
        for message in messages:
            network.send(*message)
        network.num_bytes = 0

    return repeat


@torch.no_grad()
def measure(job, args):
    if job.size < 4 or job.size % 2:
        raise jobs.RunError("this takes two nodes of several ranks; launch it with --ranks 8")
    ranks, node_size = Ranks(job), job.size // 2
    torch.manual_seed(job.rank)
    weights, ids = torch.rand(args.tokens, NUM_EXPERTS, device=job.device).topk(TOP_K)
    one, two = (
        ep.Dispatcher(NUM_EXPERTS, job.group, ranks_per_node=size, timeout=30)
        for size in (job.size, node_size)
    )
    calls = {}
    for hidden in args.hidden, NARROW:
        x = torch.randn(args.tokens, hidden, device=job.device, dtype=torch.bfloat16)
        calls[hidden] = [functools.partial(round_trip, d, x, ids, weights) for d in (one, two)]
        for call in calls[hidden]:
            call()
            ranks.gather()

    job.say(f"Dispatch plus combine,One node ({one.transport}),Two nodes ({two.transport})")
    alone, across = (ranks.time_us(call, args.rounds) for call in calls[NARROW])
    job.say(f"Fixed cost at H={NARROW} (µs),{alone:.0f},{across:.0f}")
    job.say(f"Fixed cost ÷ one node's,1,{across / alone:.1f}")
    if ranks.on_gpu:
        messages = messages_alone(two, calls[NARROW][1], job.device)
        alone = ranks.time_us(messages, args.rounds)
        job.say(f"The messages alone at H={NARROW} (µs),,{alone:.0f}")

    two.stats()
    num_chunks = len(calls[args.hidden][1]().tables.chunks)
    stats = two.stats()
    sent = sum(ranks.gather(sum(stats[way]["network_bytes"] for way in ("dispatch", "combine"))))
    crossings = (ids // (NUM_EXPERTS // 2) != job.rank // node_size).any(1).sum().item()
    bound = 2 * sum(ranks.gather(crossings)) * args.hidden * torch.bfloat16.itemsize
    job.say(f"Network bytes ÷ the bound at H={args.hidden},,{sent / bound:.3f}")
    job.say(f"Chunks at H={args.hidden},,{num_chunks}")

    if job.rank == 0:
        for size in 16, 512:
            planning = forwarding_scale.row_of(size, job.device)["Index tables (µs)"]
            job.say(f"Planning for one of {size} ranks (µs),,{planning}")
    for hidden in NARROW, args.hidden:  # last, since a profiler leaves its hooks on later launches
        alone, across = map(ranks.launches, calls[hidden])
        job.say(f"Launches and copies at H={hidden},{alone},{across}")
    for dispatcher in one, two:
        dispatcher.check()
    ranks.gather()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--hidden", type=int, default=7168)
    parser.add_argument("--rounds", type=int, default=7)
    jobs.main(measure, parser.parse_args())
