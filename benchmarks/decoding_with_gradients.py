"""What gradient mode costs a low-latency call of the layer, under a CUDA graph.

    ep-layers launch --ranks 8 benchmarks/decoding_with_gradients.py

N is the worst case, so nearly all rows are spare. The two graphs take turns, and a figure is rank
0's median.
"""

import argparse
import sys
from pathlib import Path
from statistics import median

import torch

import ep_layers as ep
from ep_layers.tools.bench.cases import LAYER_SHAPES

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from job import main

CALLS, REPLAYS, ROUNDS, MOST_TOKENS = 8, 5, 15, 128


def captured(layer, tokens, grad_enabled):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.set_grad_enabled(grad_enabled):
        with torch.cuda.stream(stream):
            assert layer(tokens[0]).requires_grad == grad_enabled
        with torch.cuda.graph(graph, stream=stream):
            for x in tokens:
                layer(x)
    return graph


def time_us(graph):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # in which the ranks meet
    start.record()
    for _ in range(REPLAYS):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / REPLAYS / CALLS


def measure(job, args):
    _, hidden, width, local_experts, top_k = LAYER_SHAPES[args.shape]
    like = {"device": job.device, "dtype": torch.bfloat16}
    torch.manual_seed(0)
    layer = ep.EPMoELayer(
        *(hidden, width, local_experts * job.size, top_k),
        ep_group=job.group,
        mode="low_latency",
        max_tokens_per_rank=MOST_TOKENS,
        num_sms=args.sms,
        timeout=30,
        **like,
    )
    torch.manual_seed(1 + job.rank)
    job.say("Tokens per rank,Gradient mode off (µs),On (µs),On ÷ off")
    for num_tokens in 1, 16, MOST_TOKENS:
        tokens = torch.randn(CALLS, num_tokens, hidden, **like)
        graphs = [captured(layer, tokens, enabled) for enabled in (False, True)]
        rounds = [list(map(time_us, graphs)) for _ in range(ROUNDS)]
        off, on = map(median, zip(*rounds, strict=True))
        layer.dispatcher.check()
        job.say(f"{num_tokens},{off:.1f},{on:.1f},{on / off:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=LAYER_SHAPES, default="qwen")
    parser.add_argument("--sms", type=int, default=8, help="of a transfer, on each rank")
    main(measure, parser.parse_args())
