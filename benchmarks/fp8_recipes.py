"""Our FP8 experts beside Megatron's on Transformer Engine's blockwise recipe: errors and time.

    ep-layers launch --ranks 1 benchmarks/fp8_recipes.py [--parts errors time] [SHAPE ...]

Both run the same MoELayer of Megatron's, and add its weight gradients to float32 `main_grad`
buffers. An error is the norm of the difference from float64, over the norm of that. A time is a
forward and backward pass, with one cast of the weights for four, and the median of the rounds.
Needs a Hopper GPU, megatron-core 0.21 and Transformer Engine.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron_dispatchers import say, start
from megatron_layer import build

import ep_layers as ep
from ep_layers.integrations.megatron import enable
from ep_layers.tools.bench.cases import LAYER_SHAPES

THEIRS, OURS = "Transformer Engine", "ep_layers"
BLOCKWISE = {"fp8": "e4m3", "fp8_recipe": "blockwise", "moe_permute_fusion": True}
MICRO_BATCHES = 4


def projections(layer):
    """The experts' up weights, and their down weights."""
    linears, count = (layer.experts.linear_fc1, layer.experts.linear_fc2), layer.num_local_experts
    return [[getattr(linear, f"weight{e}") for e in range(count)] for linear in linears]


def steps(layer, x, grad, count):
    """Micro-batches that share one cast of the weights. Returns the last one's results."""
    from megatron.core.fp8_utils import get_fp8_context

    layer.experts.linear_fc1.is_first_microbatch = True
    layer.experts.linear_fc2.is_first_microbatch = True
    with ep.reuse_weight_casts(layer):
        for _ in range(count):
            layer.zero_grad()
            x.grad = None
            with get_fp8_context(layer.config):
                y = layer(x)[0]
            y.backward(grad)
    return {"Output": y.detach(), "Gradient of x": x.grad, "Router's": layer.router.weight.grad}


def results(layer, x, grad):
    up, down = projections(layer)
    for weight in *up, *down:
        weight.main_grad.zero_()
    found = steps(layer, x, grad, 1)
    for name, weights in ("Up projection's", up), ("Down projection's", down):
        found[name] = torch.stack([weight.main_grad for weight in weights])
    return found


def exact(layer, x, grad):
    """The same in float64 on the router's own routes, an expert at a time."""
    with torch.no_grad():
        routes = layer.router(x)[0] > 0
    x, router = (t.detach().double().requires_grad_() for t in (x[:, 0], layer.router.weight))
    probs = F.linear(x, router).masked_fill(~routes, -torch.inf).softmax(1)
    shares, y, ups, downs = probs.detach().requires_grad_(), torch.zeros_like(x), [], []
    for expert, weights in enumerate(zip(*projections(layer), strict=True)):
        up, down = (weight.detach().double().requires_grad_() for weight in weights)
        tokens = routes[:, expert].nonzero()[:, 0]
        gate, unit = F.linear(x[tokens], up).chunk(2, dim=1)
        out = F.linear(F.silu(gate) * unit, down) * shares[tokens, expert, None]
        out.backward(grad[tokens, 0].double())
        y.index_add_(0, tokens, out.detach())
        ups.append(up.grad.float())
        downs.append(down.grad.float())
    probs.backward(shares.grad)
    return y[:, None], x.grad[:, None], router.grad, torch.stack(ups), torch.stack(downs)


def errors(layer, ways, x, grad, args):
    wanted, found = exact(layer, x, grad), {}
    for name, layer.token_dispatcher in ways.items():
        pairs = zip(results(layer, x, grad).items(), wanted, strict=True)
        found[name] = {
            what: float((have - want).norm() / want.norm()) for (what, have), want in pairs
        }
    return [(what, found[THEIRS][what], found[OURS][what]) for what in found[OURS]]


def times(layer, ways, x, grad, args):
    taken = {name: [] for name in ways}
    for _ in range(1 + args.rounds):  # the first warms up
        for name, layer.token_dispatcher in ways.items():
            torch.cuda.synchronize()
            began = time.perf_counter()
            steps(layer, x, grad, MICRO_BATCHES)
            torch.cuda.synchronize()
            taken[name].append((time.perf_counter() - began) / MICRO_BATCHES * 1e3)
    return [("Time (ms)", *(statistics.median(taken[name][1:]) for name in (THEIRS, OURS)))]


PARTS = {"errors": errors, "time": times}


def report(shape, args):
    num_tokens, hidden, _, num_experts, _ = LAYER_SHAPES[shape]
    layer = build(shape, BLOCKWISE, num_experts)
    ways = {THEIRS: layer.token_dispatcher}
    enable(layer, expert_precision="fp8_block128")
    ways[OURS] = layer.token_dispatcher
    x, grad = torch.randn(2, num_tokens, 1, hidden, device="cuda", dtype=torch.bfloat16)
    for part in args.parts:
        for what, theirs, ours in PARTS[part](layer, ways, x.requires_grad_(), grad, args):
            say(shape, what, f"{theirs:.4g}", f"{ours:.4g}", f"{ours / theirs:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=["deepseek", "mixtral", "qwen", "fine"])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=[*PARTS])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    start()
    if dist.get_world_size() > 1:
        raise SystemExit("this compares the experts on one rank; pass --ranks 1")
    from megatron.core import tensor_parallel

    tensor_parallel.model_parallel_cuda_manual_seed(0)
    torch.manual_seed(0)
    say("Shape", "Error or time", THEIRS, OURS, f"{OURS} ÷ {THEIRS}")
    for shape in args.shapes:
        torch.compiler.reset()  # or Megatron's activation would be compiled for any width
        report(shape, args)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
