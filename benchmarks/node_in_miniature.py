"""The layer's step beside its experts' alone, on a node in miniature.

    ep-layers launch --ranks 8 benchmarks/node_in_miniature.py

Each rank has 16 of a Hopper's SMs to itself, of which a transfer takes 2. A step lasts about
8 times as long as on 8 GPUs, with transfers and GEMMs near their real proportion. It is a forward
and backward pass with E=128 and given routes. The ways take turns, and a figure is the median, over
the rounds, of the slowest rank's time. Without `num_sms`, the planning, the staging and the
forward combine's last sums, which cross no link, take all 16 SMs.
"""

import argparse
import dataclasses
import functools
import sys
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
from sm_partition import confine, sms_at_work

import ep_layers as ep
from ep_layers.tools.bench.cases import LAYER_SHAPES

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import job as jobs

NUM_EXPERTS, RANK_SMS, TRANSFER_SMS, ROUND_SECONDS = 128, 16, 2, 0.25


def main(measure, args):
    def confined(job, args):
        confine(job.rank, job.size, RANK_SMS, TRANSFER_SMS)
        sms = from_all(sms_at_work(lambda: from_all(None)))
        job.say(f"# The ranks have {min(sms):.1f} to {max(sms):.1f} SMs at work.")
        if any(round(count) != RANK_SMS for count in sms):
            raise RuntimeError(f"the ranks do not have {RANK_SMS} SMs each to themselves: {sms}")
        measure(job, args)

    jobs.main(confined, args)


def new_layer(job, shape, **options):
    _, hidden, width, _, top_k = LAYER_SHAPES[shape]
    torch.manual_seed(0)
    options |= {"device": job.device, "dtype": torch.bfloat16, "timeout": 20}
    options.setdefault("num_sms", TRANSFER_SMS)
    return ep.EPMoELayer(hidden, width, NUM_EXPERTS, top_k, ep_group=job.group, **options)


def new_inputs(job, shape, bias=0):
    """Tokens, and their routes: the top K of Gumbel noise plus each expert's `bias`."""
    num_tokens, hidden, _, _, top_k = LAYER_SHAPES[shape]
    torch.manual_seed(1 + job.rank)
    x = torch.randn(num_tokens, hidden, device=job.device, dtype=torch.bfloat16)
    noise = -torch.empty(num_tokens, NUM_EXPERTS, device=job.device).exponential_().log()
    scores, ids = (noise + bias).topk(top_k)
    return x.requires_grad_(), ids, scores.softmax(1).requires_grad_()


def layer_step(layer, x, ids, weights, **callbacks):
    grad, leaves = torch.randn_like(x), [x, weights, *layer.experts.parameters()]
    return lambda: torch.autograd.grad(layer(x, ids, weights, **callbacks), leaves, grad)


def experts_step(layer, *inputs):
    with torch.no_grad():
        got = layer.dispatcher.dispatch(*inputs)
    rows, weights = got.tokens.requires_grad_(), got.weights.requires_grad_()
    got = dataclasses.replace(got, tokens=rows, weights=weights)
    grad, leaves = torch.randn_like(rows), [rows, weights, *layer.experts.parameters()]
    return lambda: torch.autograd.grad(layer.experts(got), leaves, grad)


@functools.cache
def hosts():
    return dist.new_group(backend="gloo")  # NCCL's kernels would need SMs


def from_all(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group=hosts())
    return values


def time_ms(step, count):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    from_all(None)
    step()  # in which the clock settles
    start.record()
    for _ in range(count):
        step()
    end.record()
    end.synchronize()
    return max(from_all(start.elapsed_time(end) / count))


def medians(steps, rounds):
    """Each step's time in ms, by its name."""
    slowest = max(time_ms(step, 1) for step in steps.values())
    count = max(round(ROUND_SECONDS * 1e3 / slowest), 2)
    times = [[time_ms(step, count) for step in steps.values()] for _ in range(rounds)]
    return dict(zip(steps, map(median, zip(*times, strict=True)), strict=True))


def show_kernels(job, step):
    """Rank 0's kernels in one step: when each starts and ends, in ms."""
    time_ms(step, 1)
    if job.rank:
        for _ in range(3):
            step()
        return
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(3):
            step()
        torch.cuda.synchronize()
    events = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    events = sorted(events, key=lambda event: event.time_range.start)[len(events) * 2 // 3 :]
    for event in events:
        times = event.time_range.start, event.time_range.end
        start, end = ((time - events[0].time_range.start) / 1e3 for time in times)
        job.say(f"{start:8.3f} {end:8.3f}  {event.name.replace('(anonymous namespace)', '')[:90]}")


def measure(job, args):
    job.say("Shape,Way,Step (ms),÷ the experts alone")
    for shape in args.shapes:
        layer, inputs = new_layer(job, shape), new_inputs(job, shape)
        chunked = new_layer(job, shape, num_chunks=2)
        num_tokens, top_k = inputs[1].shape
        sizes = {"max_tokens_per_rank": num_tokens, "max_recv_rows": num_tokens * (top_k + 1)}
        static = new_layer(job, shape, **sizes)
        free = new_layer(job, shape, num_sms=None)
        chunked.experts = static.experts = free.experts = layer.experts
        steps = {
            "The experts alone": experts_step(layer, *inputs),
            "The layer": layer_step(layer, *inputs),
            "Without num_sms": layer_step(free, *inputs),
            "Static shapes": layer_step(static, *inputs),
            "Transfers apart": layer_step(layer, *inputs, on_combine=lambda x: None),
            "Two chunks": layer_step(chunked, *inputs),
        }
        if args.ways:
            steps = {name: steps[name] for name in ("The experts alone", *args.ways)}
        times = medians(steps, args.rounds)
        ep.check(layer)
        assert free.dispatcher.num_sms in (TRANSFER_SMS, None)  # None if it has not run
        for name, time in times.items():
            job.say(f"{shape},{name},{time:.2f},{time / times['The experts alone']:.3f}")
        for name in args.profile:
            show_kernels(job, steps[name])
        del layer, free, chunked, static, steps, inputs
        torch.cuda.empty_cache()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=LAYER_SHAPES, default=["qwen", "deepseek"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--ways", nargs="+", help="to time beside the experts alone; by default all"
    )
    parser.add_argument("--profile", nargs="+", default=[], help="ways whose kernels to list")
    main(measure, parser.parse_args())
