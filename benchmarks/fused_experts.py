"""The layer's training step on one GPU: against bmm, GEMM by GEMM, and beside another kernel.

    python benchmarks/fused_experts.py [--baseline MODULE --baseline-gemms TEXT] [SHAPE ...]

A step is a forward and backward pass in bf16, router included. All steps take turns in each round,
and a figure is the median over the rounds. Kernel times come from further rounds under the
profiler. A baseline is a module with `build(H, I, E, K)`, which returns another project's layer.
Its six GEMMs must have TEXT in their names, and run in the same order as ours.
"""

import argparse
import importlib
import time
from statistics import median

import torch
import triton
import triton.language as tl

import ep_layers as ep
from ep_layers.tools.bench.cases import LAYER_SHAPES

GEMMS = ["Up", "Down", "Down's backward", "Down's wgrad", "Up's backward", "Up's wgrad"]
ROUNDS, ROUND_SECONDS, HELD_SMS = 7, 0.05, 16


@triton.jit
def hold(sms, released):
    """A block of 32 warps leaves no room on its SM for one of the GEMM's. It gives up after 5 s."""
    tl.store(sms + tl.program_id(0), tl.extra.cuda.smid())
    end = tl.extra.cuda.globaltimer() + 5_000_000_000
    while (tl.load(released, volatile=True) == 0) & (tl.extra.cuda.globaltimer() < end):
        tl.inline_asm_elementwise(
            "nanosleep.u32 20000; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1
        )


def random(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def time_us(step, count):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    step()
    start.record()
    for _ in range(count):
        step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / count


def settled_us(step, count):
    """The clock follows the power drawn in the last fraction of a second."""
    time_us(step, 3 * count)
    return time_us(step, 2 * count)


def beside_us(step, count):
    sms, released = torch.zeros(2, HELD_SMS, device="cuda", dtype=torch.int32)
    other = torch.cuda.Stream()
    other.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(other):
        hold[(HELD_SMS,)](sms, released, num_warps=32)
    torch.cuda.current_stream().synchronize()
    result = settled_us(step, count)
    assert not other.query(), "the other kernel ended too early"
    released.fill_(1)
    other.synchronize()
    assert len(set(sms.tolist())) == HELD_SMS
    return result


def kernels_of(step, count):
    """The name and time of each kernel of `count` steps, in order."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        time_us(step, count - 1)
    events = [e for e in profiler.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.start)
    return [(event.name, event.device_time) for event in events]


def kernel_times(step, count, text):
    """The time in a step of each kernel that has `text` in its name, and of all kernels."""
    kernels = kernels_of(step, count)
    gemms = [us for name, us in kernels if text in name]
    assert len(gemms) == len(GEMMS) * count
    each = [median(gemms[first :: len(GEMMS)]) for first in range(len(GEMMS))]
    return *each, sum(us for _, us in kernels) / count


def measure(shape, args):
    tokens, hidden, width, experts, top_k = LAYER_SHAPES[shape]
    torch.manual_seed(0)
    x, grad = random(tokens, hidden).requires_grad_(), random(tokens, hidden)
    ours = ep.EPMoELayer(hidden, width, experts, top_k, device="cuda", dtype=torch.bfloat16)
    layers = {"ep_layers": (ours, "grouped_gemm")}
    if args.baseline:
        theirs = importlib.import_module(args.baseline).build(hidden, width, experts, top_k)
        layers["baseline"] = theirs, args.baseline_gemms
    up, down = (weight.detach() for weight in ours.experts.parameters())
    rows, grad_out, units, grad_pre = (
        random(experts, tokens * top_k // experts, size)
        for size in (hidden, hidden, width, 2 * width)
    )
    pairs = [(rows, up.mT), (units, down.mT), (grad_out, down), (grad_out.mT, units)]
    pairs += [(grad_pre, up), (grad_pre.mT, rows)]

    def bmm():
        for pair in pairs:
            torch.bmm(*pair)

    def step_of(layer):
        return lambda: torch.autograd.grad(layer(x), [x, *layer.parameters()], grad)

    steps = {"bmm": bmm} | {name: step_of(layer) for name, (layer, _) in layers.items()}
    began = time.perf_counter()
    time_us(steps["ep_layers"], 1)
    figures = {"First step (s)": time.perf_counter() - began}
    count = max(3, int(ROUND_SECONDS * 1e6 / time_us(bmm, 1)))
    rounds = [[time_us(step, count) for step in steps.values()] for _ in range(1 + ROUNDS)][1:]
    wall = dict(zip(steps, map(median, zip(*rounds, strict=True)), strict=True))
    figures["bmm (ms)"] = wall["bmm"] / 1e3
    figures |= {f"{name}: wall time ÷ bmm": wall[name] / wall["bmm"] for name in layers}
    step = steps["ep_layers"]
    ratios = [beside_us(step, count) / settled_us(step, count) for _ in range(3)]
    figures[f"ep_layers: beside {HELD_SMS} held SMs ÷ alone"] = median(ratios)
    yield figures  # a profiler leaves its hooks on every launch, so all wall times come first

    profiles, bmm_us = {name: [] for name in layers}, []
    for _ in range(3):
        bmm_us.append(sum(us for _, us in kernels_of(bmm, count)) / count)
        for name, (_, text) in layers.items():
            profiles[name].append(kernel_times(steps[name], count, text))
    for name, rounds in profiles.items():
        *gemms, total = map(median, zip(*rounds, strict=True))
        figures[f"{name}: all kernels ÷ bmm's"] = total / median(bmm_us)
        figures |= {f"{name}: {gemm} (µs)": us for gemm, us in zip(GEMMS, gemms, strict=True)}
    yield figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=["deepseek", "mixtral", "qwen", "fine"])
    parser.add_argument("--baseline")
    parser.add_argument("--baseline-gemms")
    args = parser.parse_args()
    runs = [measure(shape, args) for shape in args.shapes]
    for _ in range(2):
        columns = [next(run) for run in runs]
    print("Shape", *args.shapes, sep=",")
    for name in columns[0]:
        print(name, *(f"{each[name]:.{0 if 'µs' in name else 2}f}" for each in columns), sep=",")
