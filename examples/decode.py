"""Continue prompts greedily, with a model that examples/pretrain.py saved.

Prompts are read in normal mode. Each further byte takes one step in low-latency mode, which on a
GPU is one CUDA graph. The ranks share out the experts and the prompts:

    python examples/pretrain.py --save run/
    ep-layers launch --ranks 2 examples/decode.py run/ --prompt "The " --prompt "A class "
"""

import os

import checkpoints
import torch
import torch.distributed as dist
import torch.nn.functional as F
from job import RunError, main, new_parser, number, path, printable
from settings import new_model
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformer import HEAD_SIZE, rotate

import ep_layers as ep

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def parse_arguments(argv=None):
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("checkpoint", type=path, help="a folder that pretrain.py --save wrote")
    add("--prompt", action="append", metavar="TEXT", help="may be repeated ('The ')")
    add("--bytes", type=number(int, 1), default=160, metavar="N", help="to add to each (160)")
    add("--mode", choices=["low_latency", "normal"], default="low_latency", help="of the steps")
    add("--dtype", choices=list(DTYPES), help="default: bf16 on a GPU, else fp32")
    add("--quantization", choices=["fp8_block128", "fp8_block128_pow2"], help="of the steps")
    add("--transport", default="auto", help="the Dispatcher's (auto)")
    add("--no-graph", action="store_true", help="launch each step's kernels one by one")
    return parser.parse_args(argv)


def load(job, folder, transport):
    """The model, and the longest context that it was trained on."""
    with job.together():
        index = checkpoints.read_index(folder)
    model = new_model(index["settings"], ep_group=job.group, transport=transport).to(job.device)
    state = {"model": model.state_dict()}
    checkpoints.fill(job, folder, index, state)
    model.load_state_dict(state["model"])
    return model.eval(), index["settings"]["seq_len"]


class Context:
    """Each sequence's latest keys and values, in tensors that never move, as a graph needs."""

    def __init__(self, model, batch_size, length):
        weight = model.embedding.weight
        self.model = model
        self.real = weight.new_zeros(batch_size, length, dtype=torch.bool)
        self.cache = weight.new_zeros(
            len(model.blocks), 2, batch_size, weight.shape[1] // HEAD_SIZE, length, HEAD_SIZE
        )

    def extend(self, inputs, real):
        """Reads bytes [batch, n], of which `real` are not padding. Returns the last's logits."""
        length, count = self.real.shape[1], inputs.shape[1]
        known = torch.cat([self.real, real], dim=1)
        places = torch.arange(length + count, device=inputs.device)
        age = places[length:, None] - places
        visible = (known[:, None, None] & (age > 0) & (age < length)) | (age == 0)

        x = self.model.embedding(inputs)
        for block, cache in zip(self.model.blocks, self.cache, strict=True):
            qkv = block.attention.qkv(block.attention_norm(x))
            qkv = qkv.unflatten(-1, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
            keys, values = both = torch.cat([cache, qkv[1:]], dim=-2)
            cache.copy_(both[..., count:, :])
            # Only distances matter, so positions can count from the start of the cache.
            queries = rotate(F.pad(qkv[0], (0, 0, length, 0)))[..., length:, :]
            with sdpa_kernel(SDPBackend.MATH):
                mixed = F.scaled_dot_product_attention(queries, rotate(keys), values, visible)
            x = x + block.attention.out(mixed.transpose(1, 2).flatten(2))
            x = x + block.moe(block.moe_norm(x), padding_mask=~real)
        self.real.copy_(known[:, count:])
        return self.model.head(self.model.norm(x[:, -1]))


@torch.no_grad()
def generate(model, length, prompts, count, decoder, use_graph):
    """`count` more bytes for each prompt. An empty prompt is padding, and is not sent."""
    device = model.embedding.weight.device
    inputs = torch.zeros(len(prompts), length, dtype=torch.int64)
    real = torch.zeros(len(prompts), length, dtype=torch.bool)
    for row, prompt in enumerate(prompts):
        kept = list(prompt[-length:])
        inputs[row, length - len(kept) :] = torch.tensor(kept)
        real[row, length - len(kept) :] = True
    inputs, real = inputs.to(device), real.to(device)

    context = Context(model, len(prompts), length)
    latest = context.extend(inputs, real).argmax(-1, keepdim=True)
    ep.check(model)
    written = [latest.clone()]

    def step():
        latest.copy_(context.extend(latest, real[:, -1:]).argmax(-1, keepdim=True))

    with ep.use_dispatcher(model, decoder):
        advance = step
        for done in range(count - 1):
            if use_graph and done == 1:  # the first step has connected the ranks
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph):
                    step()
                advance = graph.replay
            advance()
            written.append(latest.clone())
        ep.check(model)  # the steps never wait, so this is where an error shows
    return [bytes(row) for row in torch.cat(written, dim=1).tolist()]


def why_no_graph(job, args):
    if job.device.type != "cuda":
        return "there is no GPU"
    if args.no_graph:
        return "--no-graph was given"
    if args.mode == "normal":
        return "normal mode waits for the host"
    return "there are too few steps" if args.bytes < 3 else None


def run(job, args):
    prompts = [os.fsencode(prompt) for prompt in args.prompt or ["The "]]
    if not all(prompts):
        raise RunError("a --prompt is empty; give it at least one character")
    model, length = load(job, args.checkpoint, args.transport)
    dtype = args.dtype or ("bf16" if job.device.type == "cuda" else "fp32")
    model.to(DTYPES[dtype])

    batch_size = -(-len(prompts) // job.size)
    mine = (prompts + [b""] * job.size)[job.rank * batch_size :][:batch_size]
    no_graph = why_no_graph(job, args)
    with ep.Dispatcher(
        model.blocks[0].moe.num_experts,
        job.group,
        mode=args.mode,
        max_tokens_per_rank=batch_size,
        quantization=args.quantization,
        transport=args.transport,
    ) as decoder:
        by_rank = [generate(model, length, mine, args.bytes, decoder, no_graph is None)] * job.size
        job.say(f"steps: {decoder.mode} mode in {dtype}, transport: {decoder.transport}")
    job.say("CUDA graph: " + ("yes" if no_graph is None else f"no, since {no_graph}"))

    if job.group is not None:
        dist.all_gather_object(by_rank, by_rank[job.rank], job.group)
    continuations = [text for texts in by_rank for text in texts]
    for prompt, continuation in zip(prompts, continuations, strict=False):
        job.say(f"---\n{printable(prompt + continuation)}")


if __name__ == "__main__":
    main(run, parse_arguments())
