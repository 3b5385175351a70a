"""Compares ep_layers with Megatron's dispatchers: the six calls of a layer, forward and backward.

    ep-layers launch --ranks 1 benchmarks/megatron_dispatchers.py    against all-to-all
    ep-layers launch --ranks 8 benchmarks/megatron_dispatchers.py    against flex on DeepEP

The experts are left out: the rows that a dispatcher delivers are handed straight back to it.
Needs a GPU, megatron-core 0.21 and Transformer Engine.
"""

import csv
import dataclasses
import importlib.util
import os
import statistics
import sys
import time
import warnings

import torch
import torch.distributed as dist

from ep_layers.integrations.megatron import enable
from ep_layers.tools.bench.cases import LAYER_SHAPES

SHAPES = ("deepseek", "qwen")
PASSES = ("forward", "backward")
OURS = "ep_layers"
ITERATIONS = 10  # in each of 5 rounds
BUSY_CYCLES = 100_000_000


@dataclasses.dataclass
class SixCalls:
    shape: str
    name: str
    dispatcher: object
    x: torch.Tensor
    probs: torch.Tensor
    routing_map: torch.Tensor

    def forward(self, each=lambda call, *args: call(*args), fresh=False):
        """`each` makes the six calls. Returns the output and the rows' weights."""
        stages, probs, routing_map = self.dispatcher, self.probs, self.routing_map
        if fresh:
            probs, routing_map = probs.clone(), routing_map.clone()
        rows, probs = each(stages.dispatch_preprocess, self.x, routing_map, probs)
        rows, probs = each(stages.token_dispatch, rows, probs)
        rows, _, probs = each(stages.dispatch_postprocess, rows, probs)
        rows = each(stages.combine_preprocess, rows)
        rows = each(stages.token_combine, rows)
        return each(stages.combine_postprocess, rows), probs

    def backward(self, outputs):
        gradients = [self.x.detach(), outputs[1].detach()]
        return torch.autograd.grad(outputs, [self.x, self.probs], gradients)


def settle():
    torch.cuda.synchronize()
    dist.all_reduce(torch.zeros(1))  # a barrier that leaves the GPU alone


def largest(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return max(values)


def baselines(num_sms, shares_gpu):
    """Config fields by name. Between ranks on one GPU, all-to-all would only measure a socket."""
    found = {}
    if not shares_gpu:
        found["alltoall, fused permute"] = {"moe_permute_fusion": True}
        found["alltoall"] = {}
    if dist.get_world_size() > 1 and importlib.util.find_spec("deep_ep"):
        import deep_ep

        if dist.get_world_size() <= 8:
            # It is 0 within a node, but a DeepEP built without NVSHMEM refuses to say so.
            deep_ep.Config.get_rdma_buffer_size_hint = lambda *args: 0
        found["flex on DeepEP, fused permute"] = {
            "moe_permute_fusion": True,
            "moe_token_dispatcher_type": "flex",
            "moe_flex_dispatcher_num_sms": num_sms,
        }
    return found


def build_all(shape, settings, num_sms):
    from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
    from megatron.core.transformer import TransformerConfig

    num_tokens, hidden, _, num_local_experts, top_k = LAYER_SHAPES[shape]
    num_experts = num_local_experts * dist.get_world_size()
    torch.manual_seed(dist.get_rank())
    x = torch.randn(num_tokens, 1, hidden, device="cuda", dtype=torch.bfloat16)
    scores, ids = torch.randn(num_tokens, num_experts, device="cuda").topk(top_k)
    probs = torch.zeros(num_tokens, num_experts, device="cuda").scatter(1, ids, scores.softmax(1))
    inputs = x.requires_grad_(), probs.requires_grad_(), probs > 0

    for name, fields in {OURS: {}, **settings}.items():
        config = TransformerConfig(
            num_layers=1,
            hidden_size=hidden,
            num_attention_heads=16,
            num_moe_experts=num_experts,
            moe_router_topk=top_k,
            moe_ffn_hidden_size=16,
            moe_router_dtype="fp32",
            moe_grouped_gemm=False,
            expert_model_parallel_size=dist.get_world_size(),
            add_bias_linear=False,
            gradient_accumulation_fusion=False,
            perform_initialization=False,
            **{"moe_token_dispatcher_type": "alltoall"} | fields,
        )
        layer = get_moe_module_spec(False, num_experts, False)(config)
        if name == OURS:
            enable(layer, num_sms=num_sms)
        yield SixCalls(shape, name, layer.token_dispatcher, *inputs)


def check_agreement(group):
    results = []
    for calls in group:
        outputs = calls.forward()
        results.append([outputs[0].detach(), *calls.backward(outputs)])
    for calls, result in zip(group, results, strict=True):
        for got, want in zip(result, results[0], strict=True):
            error = float((got - want).float().norm() / want.float().norm())
            if not error < 2e-2:
                raise SystemExit(f"{calls.name} differs from {OURS} by {error:.1e}")


def step_seconds(calls):
    settle()
    start = time.perf_counter()
    for _ in range(ITERATIONS):
        calls.backward(calls.forward())
    torch.cuda.synchronize()
    return largest(time.perf_counter() - start) / ITERATIONS


def host_seconds(calls):
    """The host's time in the calls, their waits included, when each finds the GPU idle."""
    spent = []

    def timed(call, *args):
        settle()
        start = time.perf_counter()
        result = call(*args)
        spent.append(time.perf_counter() - start)
        return result

    timed(calls.backward, calls.forward(timed))
    return sum(spent)


def kept_bytes(calls):
    """What one more micro-batch in flight holds for its backward pass."""
    graphs, levels = [], []
    for _ in range(2):
        graphs.append([output.grad_fn for output in calls.forward(fresh=True)])
        settle()
        levels.append(torch.cuda.memory_allocated())
    return largest(levels[1] - levels[0])


def blocking_calls(calls):
    """How many calls of each pass outlast work that was queued before them.

    A profiler would miss a host that waits by polling memory.
    """
    blocked = []

    def behind_work(call, *args):
        settle()
        torch.cuda._sleep(BUSY_CYCLES)
        done = torch.cuda.current_stream().record_event()
        result = call(*args)
        blocked.append(done.query())
        return result

    behind_work(calls.backward, calls.forward(behind_work))
    return sum(blocked[:-1]), int(blocked[-1])


def profiled(call, *args):
    """Returns the result, and on rank 0 the GPU's launches and the host's synchronizations."""
    torch.cuda.synchronize()
    if dist.get_rank() != 0:
        settle()
        return call(*args), 0, 0
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        settle()
        result = call(*args)
    events = profile.events()
    launches = sum(event.device_type == torch.autograd.DeviceType.CUDA for event in events)
    waits = sum(event.name.endswith(("StreamSynchronize", "EventSynchronize")) for event in events)
    return result, launches, waits


def say(*cells):
    if dist.get_rank() == 0:
        csv.writer(sys.stdout, lineterminator="\n").writerow(cells)
        sys.stdout.flush()


def report_speed(groups):
    say("shape", "dispatcher", "ms", f"time / {OURS}", "host ms", "MiB kept")
    for group in groups:
        rounds = [[step_seconds(each) for each in group] for _ in range(5)]
        times = [statistics.median(column) for column in zip(*rounds, strict=True)]
        for each, seconds in zip(group, times, strict=True):
            host = statistics.median(host_seconds(each) for _ in range(5))
            figures = seconds * 1e3, seconds / times[0], host * 1e3, kept_bytes(each) / 2**20
            say(each.shape, each.name, *(f"{figure:.2f}" for figure in figures))


def report_calls(groups):
    say("shape", "dispatcher", *(f"{way} {n}" for n in ("syncs", "launches") for way in PASSES))
    for each in (each for group in groups for each in group):
        blocked = blocking_calls(each)
        outputs, forward_launches, forward_waits = profiled(each.forward)
        _, backward_launches, backward_waits = profiled(each.backward, outputs)
        waits = map(max, blocked, (forward_waits, backward_waits))
        say(each.shape, each.name, *waits, forward_launches, backward_launches)


def start():
    """Sets Megatron up. Returns the SMs of a transfer, and whether the ranks share a GPU."""
    if "RANK" not in os.environ or not torch.cuda.device_count():
        sys.exit("this needs a GPU, and ranks started by `ep-layers launch` or torchrun")

    warnings.simplefilter("ignore")
    from megatron.core import config, parallel_state

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    gpu, num_ranks = torch.cuda.get_device_properties(), int(os.environ["WORLD_SIZE"])
    shares_gpu = int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count()
    dist.init_process_group("gloo" if shares_gpu or num_ranks == 1 else "cpu:gloo,cuda:nccl")
    parallel_state.initialize_model_parallel(expert_model_parallel_size=num_ranks)
    config.set_experimental_flag(True)  # flex then converts its indices in one kernel
    num_sms = gpu.multi_processor_count // num_ranks // 2 * 2 if shares_gpu else None

    if dist.get_rank() == 0:
        print(
            f"{num_ranks} rank(s) {'sharing one' if shares_gpu else 'on'} {gpu.name}, bf16, "
            f"SMs per rank: {num_sms or 'default'}, "
            f"TORCHDYNAMO_DISABLE={os.environ.get('TORCHDYNAMO_DISABLE', '0')}",
            flush=True,
        )
    return num_sms, shares_gpu


def main():
    num_sms, shares_gpu = start()
    settings = baselines(num_sms, shares_gpu)
    groups = [list(build_all(shape, settings, num_sms)) for shape in SHAPES]
    for group in groups:
        check_agreement(group)
    report_speed(groups)
    report_calls(groups)  # last, because launches stay slower once the profiler has run
    settle()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
