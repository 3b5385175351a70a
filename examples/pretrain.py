"""Train a small mixture-of-experts language model on bytes.

Dense weights are data-parallel and experts are expert-parallel. Run it in any of these ways:

    python examples/pretrain.py
    ep-layers launch --ranks 2 examples/pretrain.py --data my_texts/
    torchrun --nproc-per-node 8 examples/pretrain.py --ep-size 4 --save run/
    srun --nodes 2 --ntasks-per-node 8 --gpus-per-node 8 python examples/pretrain.py
"""

import math
import sys
import time
from contextlib import ExitStack
from functools import partial

import checkpoints
import corpus
import logs
import torch
import torch.nn.functional as F
from job import RunError, main, new_parser, number, path, printable
from replay import Replay
from settings import SETTINGS, flag, new_model, parser_of, settle
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

import ep_layers as ep

FUSED = {"auto": None, "on": True, "off": False}
WARMUP_STEPS = 30
SAMPLE_BYTES = 160
IGNORED = -100
PROBE_BYTES = 2048
MAX_RISE = 0.5  # nats per byte over a run's lowest probe loss, past which weights have diverged


def parse_arguments(argv=None):
    parser = new_parser(__doc__)
    add = parser.add_argument
    add(
        "--data",
        type=path,
        metavar="FILE_OR_FOLDER",
        help="default: the checkpoint's, or else Python's language reference",
    )
    add("--steps", type=number(int, 0), default=300, help="the step to end at (300)")
    add("--log", type=path, metavar="FILE", help="write a JSON line for each step")
    add("--save", type=path, metavar="FOLDER", help="keep a checkpoint here")
    add("--save-every", type=number(int, 1), default=100, metavar="N", help="steps (100)")
    add("--resume", type=path, metavar="FOLDER", help="go on from this checkpoint")
    add("--transport", default="auto", help="the Dispatcher's (auto)")
    add("--fused", choices=FUSED, default="auto", help="the router's and experts' kernels (auto)")
    text = "of the experts' GEMMs, which a checkpoint does not keep (that of the other layers)"
    add("--expert-precision", choices=["fp8_block128"], help=text)
    add("--chunks", type=number(int, 1), default=1, metavar="N", help="the layers' num_chunks (1)")
    text = "slots on each rank for busy ranks' experts (0)"
    add("--redundant-experts", type=number(int, 0), default=0, metavar="N", help=text)
    text = "the weight of the balance loss, which a checkpoint does not keep (0.01)"
    add("--aux-loss-coeff", type=number(float, 0), default=1e-2, metavar="N", help=text)
    add("--compile", action="store_true", help="train through torch.compile")
    add("--graphs", action="store_true", help="replay forward and backward as one CUDA graph")
    add("--ep-size", type=number(int, 1), metavar="N", help="ranks that share the experts (all)")
    for name, (default, meaning) in SETTINGS.items():
        add(flag(name), type=parser_of(name), metavar="N", help=f"{meaning} ({default})")
    return parser.parse_args(argv)


def learning_rate(step, peak):
    """It does not depend on --steps, so a run that is extended matches one that was not."""
    return peak * min(step / WARMUP_STEPS, 1, (4 * WARMUP_STEPS / step) ** 0.5)


def predict(job, model, inputs):
    with torch.autocast(job.device.type, torch.bfloat16, enabled=job.device.type == "cuda"):
        return model(inputs.to(job.device)).float()


def summed_loss(job, model, inputs, targets):
    """The loss, summed over this rank's share of a batch."""
    inputs, targets = (part.tensor_split(job.size)[job.rank] for part in (inputs, targets))
    logits = predict(job, model, inputs).flatten(0, 1)
    targets = targets.flatten().to(job.device)
    return F.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="sum")


def backward(job, model, inputs, targets):
    """Adds to the gradients, and returns this rank's part of the batch's loss."""
    loss = summed_loss(job, model, inputs, targets) / targets.numel()
    (loss * job.size).backward()  # gradients are averaged over the ranks
    return loss.detach()


def summary(job, model, loss):
    """The batch's loss, and the busiest expert's load ÷ the mean."""
    loads = torch.stack([stats["tokens_per_expert"] for stats in ep.router_stats(model).values()])
    totals = job.sum(torch.cat([loss.double()[None], loads.flatten()])).cpu()
    return totals[0].item(), (totals[1:].max() / totals[1:].mean()).item()


@torch.no_grad()
def held_out_loss(job, model, text, args):
    inputs, targets = text.scored(args.seq_len)
    count = targets.numel()
    filler = (0, 0, 0, -len(inputs) % args.batch_size)
    inputs, targets = F.pad(inputs, filler), F.pad(targets, filler, value=IGNORED)
    batches = zip(inputs.split(args.batch_size), targets.split(args.batch_size), strict=True)
    return job.sum(sum(summed_loss(job, model, *batch) for batch in batches)).item() / count


@torch.no_grad()
def probe_loss(job, model, text, args):
    """The loss on a fixed part of the training text, which overfitting does not raise."""
    count = math.ceil(PROBE_BYTES / (args.batch_size * args.seq_len))
    batches = [text.batch(-n, args.seed, args.batch_size, args.seq_len) for n in range(count)]
    total = job.sum(sum(summed_loss(job, model, *batch) for batch in batches)).item()
    ep.check(model)
    ep.router_stats(model)  # drops these passes' loads
    return total / (count * args.batch_size * args.seq_len)


@torch.no_grad()
def sample(job, model, text, args):
    """Every rank writes one, since each must serve its experts to the others."""
    generator = torch.Generator().manual_seed(args.seed)
    written = text.held_out[:16].long()
    for _ in range(SAMPLE_BYTES):
        logits = predict(job, model, written[None, -args.seq_len :])[0, -1].cpu()
        choice = torch.multinomial((logits / 0.7).softmax(-1), 1, generator=generator)
        written = torch.cat([written, choice])
    return printable(bytes(written.tolist()))


def dispatcher_options(job, args):
    if not args.graphs:
        return {"transport": args.transport}
    if job.device.type != "cuda" or args.transport == "collective":
        raise RunError("--graphs needs a GPU and the peer transport; leave it out")
    # Static shapes, with room for the worst routing. With enough slots, that is the mean.
    tokens = math.ceil(math.ceil(args.batch_size / job.size) * args.seq_len / args.chunks)
    is_level = args.redundant_experts * args.ep_size >= args.experts
    rows = (1 if is_level else args.ep_size) * tokens * args.top_k
    return {"transport": "peer", "max_tokens_per_rank": tokens, "max_recv_rows": rows}


def gradient_function(job, args, model, expert_dp_group):
    """Returns `backward` for a batch, with the gradients averaged over the ranks."""
    if job.group is not None and not (args.compile or args.graphs):
        ep.prepare_ddp(model, expert_dp_group=expert_dp_group)
        return partial(backward, job, DistributedDataParallel(model, process_group=job.group))

    # DDP's hooks would break the graph, so the averaging comes after it.
    run = partial(backward, job, torch.compile(model, fullgraph=True) if args.compile else model)
    if args.graphs:
        run = Replay(run, model, job.device)
    experts = {weight for block in model.blocks for weight in block.moe.experts.parameters()}

    def averaged(inputs, targets):
        loss = run(inputs, targets)
        for weight in model.parameters():
            job.sum_over(expert_dp_group if weight in experts else job.group, weight.grad)
            weight.grad /= job.size
        return loss

    return run if job.group is None else averaged


def build(job, args):
    """The model, the function that finds its gradients, and the optimizer."""
    ep_group, expert_dp_group = job.expert_groups(args.ep_size)
    torch.manual_seed(args.seed)
    model = new_model(
        vars(args),
        ep_group=ep_group,
        aux_loss_coeff=args.aux_loss_coeff,
        z_loss_coeff=1e-3,
        fused=FUSED[args.fused],
        expert_precision=args.expert_precision,
        num_chunks=args.chunks,
        redundant_experts=args.redundant_experts,
        **dispatcher_options(job, args),
    ).to(job.device)
    ep.set_aux_loss_scale(model, 1)  # a step uses the gradients of one backward pass
    find_gradients = gradient_function(job, args, model, expert_dp_group)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    return model, find_gradients, optimizer


def load_text(args, index):
    """The text to train on: that of --data, or else the checkpoint's."""
    if index and index["data"] and not args.data:
        args.data = path(index["data"])
        if not args.data.exists():
            raise RunError(f"the checkpoint's data, {index['data']!r}, is gone; name it in --data")
    return corpus.load(args.data, args.seq_len, filter(None, [args.log, args.save, args.resume]))


class CheckpointKeeper:
    """Keeps the checkpoint of --save, which neither other runs nor diverged weights replace."""

    def __init__(self, job, args, text):
        self.job, self.args, self.text = job, args, text
        self.last = checkpoints.prepare(args.save, args.resume)
        self.lowest = math.inf
        if self.last and self.last["data_checksum"] != text.checksum:
            raise RunError(
                f"{str(args.save)!r} was trained on other data than {text.name}; name that data "
                "in --data, or --save elsewhere"
            )

    def divergence(self, model):
        """What shows that the weights have diverged, or None. A step's own loss predates them."""
        loss = probe_loss(self.job, model, self.text, self.args)
        self.lowest = min(self.lowest, loss)
        if math.isfinite(loss) and loss <= self.lowest + MAX_RISE:
            return None
        return f"the loss has gone from {self.lowest:.3f} to {loss:.3f}"

    def save(self, model, optimizer, step, loss):
        """Returns None, or why this step was not saved."""
        args = self.args
        if sign := self.divergence(model):
            kept = f"keeps step {self.last['step']}" if self.last else "has no checkpoint"
            return f"step {step} is not saved, since {sign}; {str(args.save)!r} {kept}"
        facts = {
            "step": step,
            "loss": loss,
            "settings": {name: getattr(args, name) for name in [*SETTINGS, "renormalize"]},
            "data": args.data and str(args.data.resolve()),
            "data_checksum": self.text.checksum,
        }
        self.last = checkpoints.save(self.job, args.save, self.last, model, optimizer, **facts)
        return None


def train(job, args, cleanup):
    logs_here = args.log and job.rank == 0
    with job.together():
        index = checkpoints.read_index(args.resume) if args.resume else None
        done, loss = (index["step"], index["loss"]) if index else (0, None)
        if done > args.steps:
            raise RunError(
                f"the checkpoint is at step {done}, past --steps {args.steps}; raise that"
            )
        settle(args, index["settings"] if index else {}, job.size)
        text = load_text(args, index)
        keeper = CheckpointKeeper(job, args, text) if args.save else None
        logged = logs.lines_to_keep(args.log, index) if logs_here else []

    model, find_gradients, optimizer = build(job, args)
    if index:
        checkpoints.load(job, args.resume, index, model, optimizer)
        other = ", which was trained on other data" * (index["data_checksum"] != text.checksum)
        job.say(f"resuming from step {done}{other}")

    def batch(step):
        return text.batch(step, args.seed, args.batch_size, args.seq_len)

    # A trial pass connects the ranks. DDP also reorders its sums after its first pass, which
    # would otherwise make the first step after a resume round differently.
    summary(job, model, find_gradients(*batch(0)))
    if keeper:
        keeper.divergence(model)  # later weights are held against these
    with job.together():
        log = cleanup.enter_context(logs.open_with(args.log, logged)) if logs_here else None
    job.say(f"data: {text.name}, {len(text.train):,} bytes and {len(text.held_out):,} held out")
    job.say(f"ranks: {job.size} on {job.device.type}, {args.experts} experts over {args.ep_size}")
    job.say(f"transport: {model.blocks[0].moe.dispatcher.transport}")

    interval = 0.1 if sys.stderr.isatty() else 5
    with tqdm(total=args.steps, initial=done, mininterval=interval, disable=job.rank > 0) as bar:
        began = time.perf_counter()
        for step in range(done + 1, args.steps + 1):
            optimizer.zero_grad()
            loss, balance = summary(job, model, find_gradients(*batch(step)))
            norm = ep.clip_grad_norm_(model.parameters(), 1.0).item()
            if not math.isfinite(loss + norm):
                raise RunError(
                    f"the loss is {loss} and the gradient's norm {norm} at step {step}; lower --lr"
                )
            optimizer.param_groups[0]["lr"] = learning_rate(step, args.lr)
            optimizer.step()

            speed = (step - done) * args.batch_size * args.seq_len / (time.perf_counter() - began)
            status = f"loss {loss:.3f}, {speed:,.0f} tokens/s, balance {balance:.2f}"
            bar.set_postfix_str(status, refresh=False)
            bar.update()
            if log:
                logs.append(log, step, loss, balance)
            due = keeper and step % args.save_every == 0 and step < args.steps
            if due and (unsaved := keeper.save(model, optimizer, step, loss)):
                job.say(unsaved)  # the run may yet recover
    if keeper and (unsaved := keeper.save(model, optimizer, args.steps, loss)):
        raise RunError(f"{unsaved}; lower --lr")

    ours, bigram = held_out_loss(job, model, text, args), text.bigram_loss(args.seq_len)
    if not math.isfinite(ours):
        raise RunError(f"the held-out loss is {ours}; lower --lr")
    job.say(f"held-out loss: {ours:.4f} nats per byte (bigram model: {bigram:.4f})")
    job.say(f"sample:\n{sample(job, model, text, args)}")


def run(job, args):
    with ExitStack() as cleanup:
        train(job, args, cleanup)


if __name__ == "__main__":
    main(run, parse_arguments())
