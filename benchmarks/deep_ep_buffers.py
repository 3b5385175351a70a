"""The calls of our two DeepEP Buffers beside the Dispatcher's.

    ep-layers launch --ranks 8 benchmarks/deep_ep_buffers.py

H=7168, K=8 and E=256, in bfloat16 on 16 SMs. Every dispatch makes a new handle or plan. With up to
128 tokens nothing synchronizes, and the calls are replayed from a CUDA graph. The ways take turns,
and a figure is the median, over the rounds, of the slowest rank's time.
"""

import argparse
from functools import partial

import torch
from node_in_miniature import jobs, medians

import ep_layers as ep
from ep_layers.integrations import deep_ep

HIDDEN, TOP_K, NUM_EXPERTS, NUM_SMS, MOST_DECODED, CALLS_PER_GRAPH = 7168, 8, 256, 16, 128, 10


def dispatcher_calls(job, x, ids, weights):
    options = (
        {"mode": "low_latency", "max_tokens_per_rank": len(x)} if len(x) <= MOST_DECODED else {}
    )
    dispatcher = ep.Dispatcher(NUM_EXPERTS, job.group, num_sms=NUM_SMS, timeout=20, **options)
    got = (dispatch := partial(dispatcher.dispatch, x, ids, weights))()
    return dispatcher, dispatch, partial(dispatcher.combine, got.tokens, got.plan)


def elastic_calls(job, x, ids, weights, do_expand):
    buffer = deep_ep.EPBuffer(job.group, num_max_tokens_per_rank=len(x), num_gpu_timeout_secs=20)
    options = {"num_experts": NUM_EXPERTS, "num_sms": NUM_SMS, "do_cpu_sync": len(x) > MOST_DECODED}
    dispatch = partial(buffer.dispatch, x, ids, weights, do_expand=do_expand, **options)
    rows, _, _, handle, _ = dispatch()
    return buffer, dispatch, partial(buffer.combine, rows, handle)


def v1_calls(job, x, ids, weights):
    buffer, config = deep_ep.Buffer(job.group), deep_ep.Config(NUM_SMS)

    def dispatch():
        per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, NUM_EXPERTS)
        layout = per_rank, None, in_rank, per_expert
        return buffer.dispatch(x, None, *layout, ids, weights, config=config)

    rows, *_, handle, _ = dispatch()
    return buffer, dispatch, partial(buffer.combine, rows, handle, config=config)


def replayed(call):
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(CALLS_PER_GRAPH):
            call()
    return graph.replay


@torch.no_grad()
def measure(job, args):
    job.say("Tokens per rank,Calls,Dispatch (µs),Combine (µs),Dispatch ratio,Combine ratio")
    torch.manual_seed(job.rank)
    for num_tokens in args.tokens:
        x = torch.randn(num_tokens, HIDDEN, device=job.device, dtype=torch.bfloat16)
        weights, ids = torch.rand(num_tokens, NUM_EXPERTS, device=job.device).topk(TOP_K)
        given, decodes = (job, x, ids, weights), num_tokens <= MOST_DECODED
        ways = {
            "Dispatcher": dispatcher_calls(*given),
            "V2 expanded": elastic_calls(*given, do_expand=True),
            "V2 not expanded": elastic_calls(*given, do_expand=False),
        }
        if not decodes:
            ways["V1 with its layout"] = v1_calls(*given)
        steps = {
            (name, side): replayed(call) if decodes else call
            for name, (_, *calls) in ways.items()
            for side, call in enumerate(calls)
        }
        times, scale = medians(steps, args.rounds), 1e3 / (CALLS_PER_GRAPH if decodes else 1)
        for name, (owner, *_) in ways.items():
            owner.check()
            both = [f"{times[name, side] * scale:.{int(decodes)}f}" for side in range(2)]
            ratios = [f"{times[name, side] / times['Dispatcher', side]:.2f}" for side in range(2)]
            job.say(",".join([str(num_tokens), name, *both, *ratios]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", nargs="+", type=int, default=[4096, 1024, 128, 16])
    parser.add_argument("--rounds", type=int, default=3)
    jobs.main(measure, parser.parse_args())
