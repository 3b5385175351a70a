"""For how much of a transfer the link is idle, and the SMs that would fill an NVLink.

    ep-layers launch --ranks 2 benchmarks/link_use.py idle
    ep-layers launch --ranks 8 benchmarks/link_use.py rates

Both use T=4096, H=7168, K=8, E=256 and a saved plan. For `idle`, the kernels mark the time from the
issue of each remote load to its arrival, and from that of each remote store until it has left
shared memory. A transfer runs from its first block's start to its last block's end, less the time
by which the other rank started later. For `rates`, a rank has 2 SMs, so that the ranks together
stay well below the bandwidth of the memory that they share.
"""

import argparse
import math
import sys
from pathlib import Path
from statistics import median

import torch
from node_in_miniature import from_all

import ep_layers as ep
from ep_layers import plan_transfers
from ep_layers.dispatcher import connection_of

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from job import main

NUM_TOKENS, HIDDEN, TOP_K, NUM_EXPERTS = 4096, 7168, 8, 256
BIN_NS, NUM_BINS = 128, 2**18  # as in csrc/common/probe.h
LINK_GB_PER_S, REPEATS = 365, 15


def transfers(job, num_sms):
    """Each kind of transfer by name, with its Dispatcher and its direction."""
    torch.manual_seed(1 + job.rank)
    x = torch.randn(NUM_TOKENS, HIDDEN, device=job.device, dtype=torch.bfloat16)
    weights, ids = torch.rand(NUM_TOKENS, NUM_EXPERTS, device=job.device).topk(TOP_K)
    encodings = {
        "Dispatch": {},
        "FP8 dispatch to bf16 rows": {"quantization": "fp8_block128"},
        "FP8 dispatch to FP8 rows": {"quantization": "fp8_block128", "dequantize": False},
    }
    for name, options in encodings.items():
        dispatcher = ep.Dispatcher(NUM_EXPERTS, job.group, num_sms=num_sms, timeout=20, **options)
        got = dispatcher.dispatch(x, ids, weights)
        yield name, dispatcher, "dispatch", lambda got=got: plan_transfers.redispatch(x, got.plan)()
        for name, factors in (
            [] if options else [("Combine", None), ("Weighted combine", got.weights)]
        ):
            inputs = got.tokens, got.plan, factors
            yield name, dispatcher, "combine", lambda d=dispatcher, i=inputs: d.combine(*i)


def idle_share(job, dispatcher, transfer):
    timeline = torch.zeros(16 + NUM_BINS, dtype=torch.uint8, device=job.device)
    transport = connection_of(dispatcher).connected()
    transfer()
    transport.set_probe(timeline)
    transfer()
    transport.set_probe(None)
    began, ended = timeline[:16].view(torch.int64).tolist()
    first, last = max(from_all(began)) // BIN_NS, ended // BIN_NS
    bins = torch.arange(first, last + 1, device=job.device) % NUM_BINS
    busy = timeline[16:][bins].nonzero().flatten().tolist()
    idle = busy[0], busy[-1] + 1 - busy[0] - len(busy), len(bins) - 1 - busy[-1]
    return sum(idle) / len(bins), *(count * BIN_NS / 1e3 for count in (len(bins), *idle))


def measure_idle(job, args):
    job.say("Transfer,SMs,Time (µs),Idle at first (µs),In between (µs),At last (µs),Idle share")
    for num_sms in args.sms or [16, 8]:
        for name, dispatcher, _, transfer in transfers(job, num_sms):
            runs = [idle_share(job, dispatcher, transfer) for _ in range(REPEATS)]
            share, *times = map(median, zip(*runs, strict=True))
            dispatcher.check()
            job.say(f"{name},{num_sms},{','.join(f'{time:.0f}' for time in times)},{share:.1%}")


def measure_rates(job, args):
    job.say(f"Transfer,Link bytes per SM (GB/s),SMs for {LINK_GB_PER_S} GB/s")
    for num_sms in args.sms or [2]:
        for name, dispatcher, direction, transfer in transfers(job, num_sms):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            dispatcher.stats()
            transfer()  # in which the ranks meet
            start.record()
            for _ in range(REPEATS):
                transfer()
            end.record()
            link_bytes = dispatcher.stats()[direction]["nvlink_bytes"] / (REPEATS + 1)
            rate = link_bytes * REPEATS / start.elapsed_time(end) / 1e6 / num_sms
            job.say(f"{name},{rate:.1f},{math.ceil(LINK_GB_PER_S / rate)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["idle", "rates"])
    parser.add_argument("--sms", type=int, nargs="+", help="of a transfer, on each rank")
    args = parser.parse_args()
    main(measure_idle if args.what == "idle" else measure_rates, args)
