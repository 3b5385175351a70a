"""Count an MoE block's bytes between ranks and its waits for the GPU, beside `all_to_all`'s.

    ep-layers launch --ranks 2 benchmarks/transformers_ranks.py

The block has Qwen3-30B-A3B's hidden size and routes, in bfloat16, and each rank has 4096 random
tokens. The bytes are those of rank 0, in one forward and backward pass. To find the waits, the GPU
is given a long kernel before each pass: a pass that returns only after it has ended has waited.
Nothing is timed, so the ranks may share a GPU.
"""

import os

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import Qwen3MoeConfig
from transformers.distributed.expert_parallel import apply_expert_parallelism
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from ep_layers.integrations.transformers import implementation

WIDTHS = {"hidden_size": 2048, "num_experts": 128, "num_experts_per_tok": 8}
PLAN = {
    "experts.gate_up_proj": "grouped_gemm",
    "experts.down_proj": "grouped_gemm",
    "experts": "ep_dispatch_experts",
}
LINKS = "nvlink_bytes", "network_bytes"
TOKENS, LONG_KERNEL_CYCLES = 4096, 5 * 10**8


class AllToAllBytes(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops._c10d_functional.all_to_all_single.default:
            rows, _, sent = args[:3]
            self.total += (sum(sent) - sent[dist.get_rank()]) * rows.shape[1] * rows.itemsize
        return function(*args, **kwargs or {})


def waits_in(run):
    """What `run` returns, and whether it waited."""
    torch.cuda.synchronize()
    dist.barrier()
    torch.cuda._sleep(LONG_KERNEL_CYCLES)
    (ended := torch.cuda.Event()).record()
    return run(), ended.query()


def measure(block, x):
    """The bytes, and whether the forward and the backward pass wait."""
    dispatcher = getattr(getattr(block.experts, "ep_layers", None), "dispatcher", None)
    for _ in range(2):
        block(x).sum().backward()
    if dispatcher is None:
        with AllToAllBytes() as counter:
            block(x).sum().backward()
        total = counter.total
    else:
        dispatcher.stats()
        block(x).sum().backward()
        stats = dispatcher.stats()
        total = sum(
            n for way in ("dispatch", "combine") for k, n in stats[way].items() if k in LINKS
        )
    if not x.is_cuda:
        return total, None, None
    loss, forward = waits_in(lambda: block(x).sum())
    return total, forward, waits_in(loss.backward)[1]


def compare(widths, num_tokens, device):
    mesh = dist.init_device_mesh(
        device.type, (dist.get_world_size(), 1), mesh_dim_names=("ep", "tp")
    )
    config = Qwen3MoeConfig(moe_intermediate_size=64, experts_implementation="grouped_mm", **widths)
    most = dist.get_world_size() * num_tokens * config.num_experts_per_tok
    static = implementation(max_tokens_per_rank=num_tokens, max_recv_rows=most)
    names = {"all_to_all": "all_to_all", "ep_layers": "ep_layers", "static shapes": static}
    found = {}
    for title, name in names.items():
        torch.manual_seed(0)
        block = Qwen3MoeSparseMoeBlock(config).to(device, torch.bfloat16)
        for parameter in block.parameters():
            torch.nn.init.normal_(parameter, std=0.02)
        apply_expert_parallelism(block, mesh["ep"], mesh["tp"], PLAN, name)
        torch.manual_seed(1 + dist.get_rank())
        x = torch.randn(1, num_tokens, config.hidden_size, device=device, dtype=torch.bfloat16)
        found[title] = measure(block, x.requires_grad_())
    return found


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    torch.cuda.set_device(gpu := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl")
    for title, (total, forward, backward) in compare(WIDTHS, TOKENS, gpu).items():
        if dist.get_rank() == 0:
            print(
                f"{title:14} {total / 1e6:6.1f} MB, waits: forward {forward}, backward {backward}"
            )
    dist.destroy_process_group()
