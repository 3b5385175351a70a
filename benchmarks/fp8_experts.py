"""The experts in blockwise FP8 beside bf16 on one GPU: each GEMM, a training step, and decoding.

    python benchmarks/fp8_experts.py [--parts gemms training decoding] [SHAPE ...]

A step is a forward and backward pass of the layer, router included. Under CUDA graphs, both
precisions replay four steps with static shapes. Decoding is 16 tokens from a CUDA graph, with new
tokens in each call. The two precisions take turns in each round, and a figure is the median over
the rounds.
"""

import argparse
from statistics import median

import torch
from fused_experts import random, time_us

import ep_layers as ep
from ep_layers.kernels.experts import hopper
from ep_layers.kernels.experts.fp8 import BLOCK, Fp8Rows, Fp8Segments, cast_matrices
from ep_layers.kernels.experts.problem import Schedule
from ep_layers.kernels.experts.segments import Rows, Segments
from ep_layers.tools.bench.cases import LAYER_SHAPES
from ep_layers.transport.fp8 import FP8_DTYPE, quantize
from ep_layers.transport.header import POWER_OF_TWO

PRECISION = "fp8_block128"
ROUNDS, ROUND_SECONDS = 3, 0.03
MICRO_BATCHES, DECODING_TOKENS, DECODING_CALLS = 4, 16, 16


def in_turns(steps):
    """Each step's time in µs."""
    for step in steps:
        step()
    counts = [max(1, int(ROUND_SECONDS * 1e6 / time_us(step, 1))) for step in steps]
    rounds = [[*map(time_us, steps, counts)] for _ in range(ROUNDS)]
    return [*map(median, zip(*rounds, strict=True))]


def cast_rows(rows):
    values, scales = quantize(rows, POWER_OF_TWO)
    return Fp8Rows(values.view(FP8_DTYPE), scales)


def gemm_pairs(tokens, hidden, width, experts, top_k):
    """Each GEMM in bf16 and in FP8, on dispatched rows. And the cast of the weights."""
    ids = torch.rand(tokens, experts, device="cuda").topk(top_k).indices
    offsets, count = ids.flatten().bincount(minlength=experts).cumsum(0).int(), tokens * top_k
    schedule = Schedule(offsets, offsets.new_zeros(1), count, count / experts, None)
    wide, narrow = Segments(hopper, schedule, "swiglu"), Fp8Segments(schedule, "swiglu")
    up, down = random(experts, 2 * width, hidden) / 32, random(experts, hidden, width) / 32
    rows, grad = Rows(random(count, hidden)), Rows(random(count, hidden))
    weights = torch.rand(count, device="cuda")

    def cast():
        return *cast_matrices(up, True), *cast_matrices(down, True)

    up8, up8_t, down8, down8_t = cast()
    rows8, grad8 = cast_rows(rows.values), cast_rows(grad.values)
    units, pre = wide.up(rows, up, None, weights, True)
    units8, _ = narrow.up(rows8, up8, weights, True)
    grad_pre = Rows(wide.down_backward(grad, down, pre, weights, True)[0])
    grad_pre8, _, *factors = narrow.down_backward(grad8, down8_t, pre, weights, True, True)
    grad_up, grad_down = torch.empty_like(up), torch.empty_like(down)
    return cast, {
        "Up": (
            lambda: wide.up(rows, up, None, weights, True),
            lambda: narrow.up(rows8, up8, weights, True),
        ),
        "Down": (
            lambda: wide.down(Rows(units), down, None, weights),
            lambda: narrow.down(units8, down8),
        ),
        "Down's backward": (
            lambda: wide.down_backward(grad, down, pre, weights, True),
            lambda: narrow.down_backward(grad8, down8_t, pre, weights, True, True),
        ),
        "Down's wgrad": (
            lambda: wide.weight_grad(grad, Rows(units), grad_down, False),
            lambda: narrow.weight_grad(grad8, factors[0], grad_down, False),
        ),
        "Up's backward": (
            lambda: wide.up_backward(grad_pre, up),
            lambda: narrow.up_backward(grad_pre8, up8_t),
        ),
        "Up's wgrad": (
            lambda: wide.weight_grad(grad_pre, rows, grad_up, False),
            lambda: narrow.weight_grad(factors[1], rows8, grad_up, False),
        ),
    }


def gemms(shape):
    cast, pairs = gemm_pairs(*shape)
    figures = {"Cast of the weights (µs)": in_turns([cast])[0]}
    for name, pair in pairs.items():
        wide, narrow = in_turns(pair)
        figures |= {f"{name}: bf16 (µs)": wide, f"{name}: FP8 (µs)": narrow}
    return figures


def new_layer(shape, **options):
    return ep.EPMoELayer(*shape[1:], device="cuda", dtype=torch.bfloat16, **options)


def captured(work):
    """The replay of a CUDA graph of `work`, which returns what that returned."""
    work()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = work()

    def replay(kept=work):  # the graph needs its tensors alive
        graph.replay()
        return result

    return replay


def training_steps(shape, static=False):
    """Four micro-batches in bf16, in FP8 with one cast of the weights, and with a cast in each."""
    wide, narrow = new_layer(shape), new_layer(shape, expert_precision=PRECISION)
    narrow.load_state_dict(wide.state_dict(), assign=True)
    for layer in (wide, narrow) * static:
        sizes = {"max_tokens_per_rank": shape[0], "max_recv_rows": shape[0] * shape[4]}
        layer.dispatcher = ep.Dispatcher(shape[3], **sizes)
    x, grad = random(*shape[:2]).requires_grad_(), random(*shape[:2])

    def steps(layer):
        leaves = [x, *layer.parameters()]
        for _ in range(MICRO_BATCHES):
            torch.autograd.grad(layer(x), leaves, grad)

    def with_one_cast():
        with ep.reuse_weight_casts(narrow):
            steps(narrow)

    return lambda: steps(wide), with_one_cast, lambda: steps(narrow)


def training(shape):
    wide, one_cast, every_cast = in_turns(training_steps(shape))
    replayed = in_turns([*map(captured, training_steps(shape, static=True)[:2])])
    _, hidden, width, experts, _ = shape
    copies = 2 * 3 * experts * hidden * width * (1 + 4 / BLOCK**2)
    return {
        "A step in bf16 (ms)": wide / MICRO_BATCHES / 1e3,
        "Speedup with one cast for four steps": wide / one_cast,
        "Speedup with casts in every step": wide / every_cast,
        "Speedup with one cast under CUDA graphs": replayed[0] / replayed[1],
        "The cast weights in both orientations (GiB)": copies / 2**30,
    }


@torch.no_grad()
def decoding_graphs(shape):
    """The replays of both precisions."""
    wide = new_layer(shape)
    narrow = new_layer(shape, expert_precision=PRECISION, fp8_weights=True)
    narrow.load_state_dict(wide.state_dict())
    tokens = random(DECODING_CALLS, DECODING_TOKENS, shape[1])

    def replay_of(layer):
        layer.dispatcher = ep.Dispatcher(
            shape[3],
            mode="low_latency",
            max_tokens_per_rank=DECODING_TOKENS,
            max_recv_rows=DECODING_TOKENS * shape[4],
        )
        return captured(lambda: torch.stack([layer(x) for x in tokens]))

    replays = replay_of(wide), replay_of(narrow)
    want, have = (replay()[0].float() for replay in replays)
    assert (have - want).norm() < 0.1 * want.norm()
    return replays


def decoding(shape):
    wide, narrow = in_turns(decoding_graphs(shape))
    return {"Decoding in bf16 (µs)": wide / DECODING_CALLS, "Speedup in decoding": wide / narrow}


PARTS = {"gemms": gemms, "training": training, "decoding": decoding}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=["deepseek", "mixtral", "qwen", "fine"])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=[*PARTS])
    args = parser.parse_args()
    torch.manual_seed(0)
    print("Shape", *args.shapes, sep=",")
    for part in args.parts:
        columns = [PARTS[part](LAYER_SHAPES[shape]) for shape in args.shapes]
        for name in columns[0]:
            digits = 0 if "µs" in name else 2
            print(name, *(f"{each[name]:.{digits}f}" for each in columns), sep=",", flush=True)
