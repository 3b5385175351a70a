"""Time a transformers model with `experts_implementation="ep_layers"` and with `"grouped_mm"`.

    python benchmarks/transformers_step.py

The model has four layers and Qwen3-30B-A3B's widths and vocabulary, with random bfloat16 weights,
on one GPU. "Blocks" is the forward and backward pass of its four MoE blocks, routers included. A
"step" is forward with the model's own loss, backward, and fused AdamW. Both run with all weights
training, and then with PEFT's LoRA of rank 16 on the usual seven names.

The contenders share the weights and the random inputs, and the learning rate is zero, so they see
the same routes. They take turns. A turn is one run to warm up and then several in a row, timed by
the host's clock until the GPU is idle. The result is the median turn. Memory is the peak of
PyTorch's allocations above the weights and the optimizer's state.
"""

import argparse
import statistics
import time
from functools import partial

import peft
import torch
import transformers

import ep_layers.integrations.transformers  # noqa: F401
from ep_layers.tools.arguments import positive_int

CONTENDERS = OURS, THEIRS = "ep_layers", "grouped_mm"
QWEN3_30B_A3B = {
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
LAYERS, TURNS, STEPS, PROFILE_ROWS = 4, 3, 4, 16


def parse_arguments(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = partial(parser.add_argument, type=positive_int, metavar="N")
    add("--batch-size", default=2, help="sequences in a step (2)")
    add("--seq-len", default=4096, help="tokens in a sequence (4096)")
    parser.add_argument("--profile", action="store_true", help="list our LoRA's longest kernels")
    return parser.parse_args(argv)


def run_blocks(model, x, grad):
    inputs = [x.detach().requires_grad_() for _ in model.model.layers]
    outputs = [layer.mlp(each) for layer, each in zip(model.model.layers, inputs, strict=True)]
    torch.autograd.backward(outputs, [grad] * len(outputs))
    model.zero_grad()
    return inputs[0].grad.norm()


def run_step(model, optimizer, tokens):
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def take_turn(run):
    """The seconds of a run, its peak bytes, and its result."""
    on_gpu = (result := run()).is_cuda
    result.item()  # waits for the GPU
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    before, began = torch.cuda.memory_allocated() if on_gpu else 0, time.perf_counter()
    value = [run() for _ in range(STEPS)][-1].item()
    peak = torch.cuda.max_memory_allocated() - before if on_gpu else 0
    return (time.perf_counter() - began) / STEPS, peak, value


def report(title, model, run):
    turns = {name: [] for name in CONTENDERS}
    for _ in range(TURNS):
        for name in CONTENDERS:
            model.set_experts_implementation(name)
            turns[name].append(take_turn(run))
    model.set_experts_implementation(OURS)
    medians = {}
    for name in CONTENDERS:
        seconds, peaks, results = zip(*turns[name], strict=True)
        medians[name] = statistics.median(seconds)
        print(
            f"{title:12} {name:10} {1e3 * medians[name]:7.1f} ms ({1e3 * min(seconds):.1f} to "
            f"{1e3 * max(seconds):.1f}), {max(peaks) / 2**20:6.0f} MiB, result {results[-1]:.4f}"
        )
    print(f"{title:12} speedup {medians[THEIRS] / medians[OURS]:.2f}")


def print_profile(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run().item()
    rows = [(event.self_device_time_total / 1e3, event) for event in profile.key_averages()]
    print(f"\n{sum(ms for ms, _ in rows):.1f} ms busy")
    for ms, event in sorted(rows, key=lambda row: -row[0])[:PROFILE_ROWS]:
        label = event.key.removeprefix("void ").replace("at::native::", "")
        print(f"{ms:8.2f} ms {event.count:5} calls  {label[:110]}")


def compare(widths, args, device):
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(num_hidden_layers=LAYERS, use_cache=False, **widths)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16")
        tokens = torch.randint(config.vocab_size, (args.batch_size, args.seq_len))
        x, grad = torch.randn(2, *tokens.shape, config.hidden_size, dtype=torch.bfloat16)
    print(f"{args.batch_size} sequences of {args.seq_len} tokens")
    blocks = partial(run_blocks, model, x, grad)
    for prefix in "", "LoRA ":
        if prefix:
            with device:  # it changes the model in place
                peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=SEVEN))
        report(f"{prefix}blocks", model, blocks)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, lr=0, fused=True)
        report(f"{prefix}step", model, partial(run_step, model, optimizer, tokens))
        del optimizer
    if args.profile:  # last, since a profiler slows later launches
        print_profile(blocks)


if __name__ == "__main__":
    arguments = parse_arguments()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    versions = f"transformers {transformers.__version__}, PEFT {peft.__version__}"
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {versions}")
    compare(QWEN3_30B_A3B, arguments, torch.device("cuda"))
