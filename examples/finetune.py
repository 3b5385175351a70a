"""Fine-tune a transformers mixture-of-experts model on a text, with FSDP2 and expert parallelism.

    torchrun --nproc-per-node 8 examples/finetune.py allenai/OLMoE-1B-7B-0924 \\
        --data my_text.txt --output tuned/ --ep-size 4

Weights and optimizer state are float32, and a GPU computes in bfloat16. Stock transformers loads
the output.
"""

import math
import sys

import torch
import torch.distributed as dist
from job import RunError, main, make_writable_folder, new_parser, number, path
from torch.distributed.fsdp import MixedPrecisionPolicy
from tqdm import tqdm
from transformers import AutoTokenizer

import ep_layers as ep
from ep_layers.integrations.transformers import from_pretrained

MAX_BYTES = 2**27  # every rank tokenises the whole text
PIECE = 2**16  # characters that are tokenised at a time, rounded up to a whole line
MODEL_FILES = ("config.json", "*.safetensors", "pytorch_model*.bin", "tokenizer*.json")


def parse_arguments(argv=None):
    parser = new_parser(__doc__)
    add, count = parser.add_argument, {"type": number(int, 1), "metavar": "N"}
    add("model", help="a folder or a name on the Hub, with a tokenizer")
    add("--data", type=path, required=True, metavar="FILE", help="UTF-8 text")
    add("--output", type=path, required=True, metavar="FOLDER", help="with no model in it")
    add("--steps", default=100, help="optimizer steps (100)", **count)
    add("--batch-size", help="sequences in a step, over all ranks (one for each)", **count)
    add("--seq-len", type=number(int, 2), default=1024, metavar="N", help="tokens (1024)")
    add("--lr", type=number(float, 0), default=1e-5, metavar="N", help="learning rate (1e-5)")
    add("--ep-size", help="ranks that share the experts (all)", **count)
    return parser.parse_args(argv)


def read_tokens(args):
    """The tokenizer, and the text's tokens."""
    name = repr(str(args.data))
    if (size := args.data.stat().st_size) > MAX_BYTES or not args.data.is_file():
        raise RunError(f"{name} ({size} bytes) must be a file of at most {MAX_BYTES} bytes")
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model, trust_remote_code=False)
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise RunError(f"cannot load a tokenizer from {args.model!r}: {cause}") from None
    pieces = [torch.zeros(0, dtype=torch.long)]
    try:
        with args.data.open(encoding="utf-8-sig") as file:
            while text := "".join(file.readlines(PIECE)):
                ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
                pieces.append(torch.tensor(ids, dtype=torch.long))
    except UnicodeDecodeError:
        raise RunError(f"{name} is not UTF-8 text") from None
    if len(tokens := torch.cat(pieces)) < args.seq_len:
        raise RunError(f"{name} gives {len(tokens)} tokens, but --seq-len is {args.seq_len}")
    return tokenizer, tokens


def prepare_output(folder):
    """Find out before training whether saving can work, and would replace no model."""
    make_writable_folder(folder)
    if found := [file.name for pattern in MODEL_FILES for file in folder.glob(pattern)]:
        raise RunError(
            f"{str(folder)!r} holds a model's {found[0]!r}; name another --output, or remove it"
        )


def make_meshes(job, ep_size):
    """All ranks, those that hold the same experts as this one, and those that share them out."""
    kind, shape = job.device.type, (job.size // ep_size, ep_size)
    grid = dist.init_device_mesh(kind, shape, mesh_dim_names=("dp", "ep"))
    return dist.init_device_mesh(kind, (job.size,)), grid["dp"], grid["ep"]


def build(job, args):
    world, expert_mesh, ep_mesh = make_meshes(job, args.ep_size) if job.group else [None] * 3
    with job.together():  # a file may be missing in one expert-parallel group only
        try:
            model = from_pretrained(args.model, ep_group=ep_mesh, dtype=torch.float32)
        except ep.EPError as error:
            raise RunError(str(error)) from None
    # Newer versions of transformers have renamed it.
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    if job.group is None:
        return model.to(job.device).train()
    compute = torch.bfloat16 if job.device.type == "cuda" else None
    policy = MixedPrecisionPolicy(param_dtype=compute, reduce_dtype=torch.float32)
    for block in *model.model.layers, model:  # each is moved to the GPU as it is sharded
        ep.fully_shard(block, mesh=world, expert_mesh=expert_mesh, mp_policy=policy)
    return model.train()


def run(job, args):
    args.ep_size, args.batch_size = args.ep_size or job.size, args.batch_size or job.size
    if job.size % args.ep_size:
        raise RunError(f"--ep-size is {args.ep_size}, but must divide the {job.size} ranks")
    if args.batch_size % job.size:
        raise RunError(f"--batch-size is {args.batch_size}, but {job.size} ranks must divide it")
    with job.together():
        tokenizer, tokens = read_tokens(args)
        if job.rank == 0:
            prepare_output(args.output)
    model = build(job, args)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

    windows, generator = tokens.unfold(0, args.seq_len, 1), torch.Generator().manual_seed(0)
    autocast = job.group is None and job.device.type == "cuda"  # otherwise FSDP2 casts

    def next_loss(steps_done):
        """This rank's loss on a new batch, and the mean of all ranks'."""
        starts = torch.randint(len(windows), (args.batch_size,), generator=generator)
        ids = windows[starts.chunk(job.size)[job.rank]].to(job.device)
        with torch.autocast(job.device.type, torch.bfloat16, enabled=autocast):
            # The router's logits add the model's own balance loss, if it has one.
            loss = model(ids, labels=ids, output_router_logits=True, use_cache=False).loss
        if not math.isfinite(mean := job.sum(loss.detach() / job.size).item()):
            raise RunError(f"the loss is {mean} after step {steps_done}; lower --lr")
        return loss, mean

    losses, interval = [], 0.1 if sys.stderr.isatty() else 5
    with tqdm(range(args.steps), mininterval=interval, disable=job.rank > 0) as bar:
        for step in bar:
            loss, mean = next_loss(step)
            loss.backward()
            ep.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(mean)
            bar.set_postfix_str(f"loss {mean:.3f}", refresh=False)
    with torch.no_grad():
        next_loss(args.steps)  # no loss has tried the last step's weights yet

    with job.together():
        if job.rank == 0:  # first, so that a folder whose model loads is complete
            tokenizer.save_pretrained(args.output)
    model.save_pretrained(args.output)
    job.say(f"loss: {losses[0]:.4f} at first, {losses[-1]:.4f} at last")
    job.say(f"saved to {str(args.output)!r}")


if __name__ == "__main__":
    main(run, parse_arguments())
