"""Times one whole MoELayer of Megatron's, forward and backward, with each way to run it.

    ep-layers launch --ranks 8 benchmarks/megatron_layer.py

All ways run the same layer, whose weight gradients are added to float32 `main_grad` buffers.
Needs a GPU, megatron-core 0.21 and Transformer Engine. It takes DeepEP V1 too, if that is there.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron_dispatchers import baselines, largest, say, settle, start

from ep_layers.integrations.megatron import enable
from ep_layers.tools.bench.cases import LAYER_SHAPES

LOCAL_EXPERTS = 16
FUSED = "fused experts"
# The shape, and rank 0's rows as a multiple of the mean.
CASES = {"qwen": ("qwen", 1), "qwen-skewed": ("qwen", 2), "deepseek": ("deepseek", 1)}


def build(shape, fields, local_experts=LOCAL_EXPERTS):
    from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
    from megatron.core.transformer import TransformerConfig

    _, hidden, width, _, top_k = LAYER_SHAPES[shape]
    num_experts = local_experts * dist.get_world_size()
    config = TransformerConfig(
        num_layers=1,
        num_attention_heads=16,
        hidden_size=hidden,
        moe_ffn_hidden_size=width,
        num_moe_experts=num_experts,
        moe_router_topk=top_k,
        moe_router_dtype="fp32",
        moe_router_fusion=True,
        moe_router_load_balancing_type="none",
        moe_grouped_gemm=True,
        expert_model_parallel_size=dist.get_world_size(),
        gated_linear_unit=True,
        activation_func=F.silu,
        bias_activation_fusion=True,
        add_bias_linear=False,
        gradient_accumulation_fusion=True,
        bf16=True,
        params_dtype=torch.bfloat16,
        **{"moe_token_dispatcher_type": "alltoall"} | fields,
    )
    layer = get_moe_module_spec(True, num_experts, True)(config).cuda()
    layer.set_layer_number(1)
    for weight in layer.experts.parameters():  # as Megatron's DDP leaves them
        weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
        weight.grad_added_to_main_grad = False
    return layer


@torch.no_grad()
def tokens_for(layer, shape, share):
    """Random tokens. Their first channel is 1, through which the router favours rank 0."""
    num_tokens, hidden, _, _, top_k = LAYER_SHAPES[shape]
    weight, common = layer.router.weight, torch.Generator("cuda").manual_seed(0)
    weight.normal_(std=hidden**-0.5, generator=common)
    weight /= weight.float().norm(dim=1, keepdim=True)
    weight[:, 0] = 0
    logits = torch.randn(num_tokens, len(weight), device="cuda", generator=common)
    is_first = torch.arange(len(weight), device="cuda") < LOCAL_EXPERTS
    low, high = 0.0, 4.0
    for _ in range(12 * (share > 1)):
        bias = (low + high) / 2
        found = is_first[(logits + bias * is_first).topk(top_k).indices].float().mean()
        low, high = (bias, high) if found * dist.get_world_size() < share else (low, bias)
    weight[:LOCAL_EXPERTS, 0] = low
    torch.manual_seed(1 + dist.get_rank())
    x = torch.randn(num_tokens, 1, hidden, device="cuda", dtype=torch.bfloat16)
    x[..., 0] = 1
    ranks = F.linear(x, weight).topk(top_k).indices.flatten() // LOCAL_EXPERTS
    rows = ranks.bincount(minlength=dist.get_world_size()).cpu()
    dist.all_reduce(rows)
    return x.requires_grad_(), float(rows.max() / rows.float().mean())


def step(layer, x):
    """Returns the output and the input's gradient."""
    y = layer(x)[0]
    y.backward(x.detach())
    grad, x.grad = x.grad, None
    layer.zero_grad()
    return y.detach(), grad


def results(layer, x):
    weight = layer.experts.linear_fc1.weight0
    weight.main_grad.zero_()
    return *step(layer, x), weight.main_grad.clone()


def step_seconds(layer, x, iterations):
    step(layer, x)
    settle()
    began = time.perf_counter()
    for _ in range(iterations):
        step(layer, x)
    torch.cuda.synchronize()
    return largest(time.perf_counter() - began) / iterations


def kept_bytes(layer, x):
    """What one more micro-batch in flight holds for its backward pass."""
    graphs, levels = [], []
    for _ in range(2):
        graphs.append(layer(x)[0].grad_fn)
        settle()
        levels.append(torch.cuda.memory_allocated())
    return largest(levels[1] - levels[0])


def report(case, args, num_sms, stock):
    shape, share = CASES[case]
    name, fields = stock
    layer = build(shape, fields)
    x, imbalance = tokens_for(layer, shape, share)
    ways = {name: layer.token_dispatcher} if name else {}
    options = {"--moe-ep-layers alone": {}, FUSED: {"fused_experts": True}}
    if args.expert_sms:
        options[f"{FUSED} on {args.expert_sms} SMs"] = options[FUSED] | {
            "expert_sms": args.expert_sms
        }
    if share > 1:
        options["4 redundant experts"] = {"redundant_experts": 4}
    for name, more in options.items():
        enable(layer, num_sms=num_sms, **more)
        ways[name] = layer.token_dispatcher

    def each(measure, *more):
        found = {}
        for name, layer.token_dispatcher in ways.items():
            found[name] = measure(layer, x, *more)
            settle()
            torch.cuda.empty_cache()  # the ranks may share the GPU's memory
            settle()
        return found

    found = each(results)
    for name, tensors in found.items():
        for got, want in zip(tensors, found[FUSED], strict=True):
            if not (error := float((got - want).float().norm() / want.float().norm())) < 2e-2:
                raise SystemExit(f"{name} differs from {FUSED} by {error:.1e}")
    del found, tensors, got, want
    rounds = [each(step_seconds, args.iterations) for _ in range(args.rounds)]
    times = {name: statistics.median(taken[name] for taken in rounds) for name in ways}
    for name, kept in each(kept_bytes).items():
        figures = times[name] * 1e3, times[name] / times[FUSED]
        say(shape, f"{imbalance:.2f}", name, *(f"{f:.2f}" for f in figures), round(kept / 2**20))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--iterations", type=int, default=4, help="in each round")
    parser.add_argument("--expert-sms", type=int, help="also time fused experts on so many SMs")
    args = parser.parse_args()
    num_sms, shares_gpu = start()
    from megatron.core import tensor_parallel

    tensor_parallel.model_parallel_cuda_manual_seed(0)
    # Flex on DeepEP where it is installed, or else all-to-all where that is no socket.
    found = baselines(num_sms, shares_gpu).items()
    stock = max(found, key=lambda each: "DeepEP" in each[0], default=(None, {}))
    say("Shape", "Busiest rank ÷ mean", "Layer", "Time (ms)", f"÷ {FUSED}", "Kept (MiB)")
    for number, case in enumerate(args.cases):
        if number and CASES[case][0] != CASES[args.cases[number - 1]][0]:
            torch.compiler.reset()  # or Megatron's activation would be compiled for any width
        report(case, args, num_sms, stock)
    settle()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
