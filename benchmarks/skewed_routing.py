"""The layer's step under skewed routing, with and without redundant experts.

    ep-layers launch --ranks 8 benchmarks/skewed_routing.py

node_in_miniature.py describes the method. The shape is qwen's. Each expert's bias is normal with a
spread of 0.7 or 1.5, or 2.2 for those of rank 0. `--routing FILE` adds the first two calls of a
recording of 8 ranks, 128 experts and at most 8,192 tokens. Times and memory are divided by those of
even routing without lending. The memory is what the busiest rank keeps for the backward pass.
"""

import argparse

import torch
from node_in_miniature import (
    NUM_EXPERTS,
    from_all,
    layer_step,
    main,
    medians,
    new_inputs,
    new_layer,
    show_kernels,
)

import ep_layers as ep
from ep_layers.routing_trace import read_recording
from ep_layers.tools.bench.suites.layer import check_close


def routings(job, args):
    normal = torch.randn(NUM_EXPERTS, generator=torch.Generator().manual_seed(1))
    first = torch.arange(NUM_EXPERTS) < NUM_EXPERTS // job.size
    biases = {"Even": 0 * normal, "Spread 0.7": 0.7 * normal, "Spread 1.5": 1.5 * normal}
    for name, bias in (biases | {"Rank 0 hot": 2.2 * first}).items():
        yield name, new_inputs(job, args.shape, bias.to(job.device))
    for number, call in enumerate(
        read_recording(args.routing).topk_idx[:2] if args.routing else ()
    ):
        ids = torch.from_numpy(call[job.rank]).to(job.device)
        x, _, weights = (part[: len(ids)].detach() for part in new_inputs(job, args.shape))
        yield f"Recorded call {number}", (x.requires_grad_(), ids, weights.requires_grad_())


def observe(job, layer, inputs):
    """A step's results, the busiest rank's rows ÷ the mean, the bytes kept, and the bytes lent."""
    ep.router_stats(layer)
    layer.dispatcher.stats()
    before = torch.cuda.memory_allocated()
    y = layer(*inputs)
    kept = torch.cuda.memory_allocated() - before - y.nbytes
    leaves = [inputs[0], inputs[2], *layer.experts.parameters()]
    results = y.detach(), *torch.autograd.grad(y, leaves, inputs[0].detach())
    rows = from_all(int(ep.router_stats(layer)[""]["rows_computed"]))
    lent = layer.dispatcher.stats().get("lending", {}).get("nvlink_bytes", 0)
    return results, max(rows) * job.size / sum(rows), max(from_all(kept)), sum(from_all(lent))


def measure(job, args):
    layers = {n: new_layer(job, args.shape, redundant_experts=n) for n in (0, args.slots)}
    layers[args.slots].experts = layers[0].experts
    steps, seen = {}, {}
    for name, inputs in routings(job, args):
        results = []
        for slots, layer in layers.items():
            steps[name, slots] = layer_step(layer, *inputs)
            found, *seen[name, slots] = observe(job, layer, inputs)
            results.append(found)
        check_close(name, *reversed(results), "redundant_experts=0")
    times = medians(steps, args.rounds)
    ep.check(layers[0])
    job.say("Routing,Slots,Busiest rank ÷ mean,Step (ms),Time,Memory,Lent by all ranks (MB)")
    for (name, slots), (load, kept, lent) in seen.items():
        time = times[name, slots]
        ratios = f"{time / times['Even', 0]:.3f},{kept / seen['Even', 0][1]:.2f}"
        job.say(f"{name},{slots},{load:.2f},{time:.2f},{ratios},{lent / 1e6:.0f}")
    for name in args.profile:
        show_kernels(job, steps[name, args.slots])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="qwen")
    parser.add_argument("--slots", type=int, default=4)
    parser.add_argument("--routing", metavar="FILE")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--profile", nargs="+", default=[], help="routings whose kernels to list")
    main(measure, parser.parse_args())
