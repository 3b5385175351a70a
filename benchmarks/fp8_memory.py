"""What a layer keeps for backward with FP8 experts, beside bf16 ones.

    ep-layers launch --ranks 8 benchmarks/fp8_memory.py

A figure is the memory that one more forward pass in flight holds, summed over the ranks. So that
they fit on one GPU, each has an eighth of the shape's tokens, and at most 512 MiB of experts.
"""

import os

import torch
import torch.distributed as dist

import ep_layers as ep
from ep_layers.tools.bench.cases import LAYER_SHAPES

MAX_WEIGHTS = 2**28


def kept_bytes(shape, precision):
    num_tokens, hidden, width, local_experts, top_k = LAYER_SHAPES[shape]
    num_experts = min(local_experts, MAX_WEIGHTS // (3 * hidden * width)) * dist.get_world_size()
    torch.manual_seed(0)
    where = {"device": "cuda", "dtype": torch.bfloat16}
    options = {"ep_group": dist.group.WORLD, "expert_precision": precision}
    layer = ep.EPMoELayer(hidden, width, num_experts, top_k, **options, **where)
    torch.manual_seed(1 + dist.get_rank())
    x = torch.randn(num_tokens // 8, hidden, **where, requires_grad=True)
    graphs, levels = [], []
    for _ in range(2):
        graphs.append(layer(x).sum())  # a custom Function's grad_fn does not keep its graph
        ep.check(layer)
        levels.append(torch.cuda.memory_stats()["requested_bytes.all.current"])
    dist.all_reduce(total := torch.tensor(levels[1] - levels[0]))
    return int(total)


if __name__ == "__main__":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("gloo")
    lines = ["Shape,bf16 (MiB),FP8 (MiB),FP8 ÷ bf16"]
    for name in "deepseek", "mixtral", "qwen", "fine":
        wide, narrow = (kept_bytes(name, precision) for precision in (None, "fp8_block128"))
        lines.append(f"{name},{wide / 2**20:.0f},{narrow / 2**20:.0f},{narrow / wide:.3f}")
        torch.cuda.empty_cache()
    if dist.get_rank() == 0:
        print(*lines, sep="\n")
    dist.destroy_process_group()
