"""Interleaves two micro-batches, so that each one's tokens travel while the other computes.

    ep-layers launch --ranks 2 examples/overlap.py

It takes one step in that way and one with the micro-batches in turn, and compares the gradients.
"""

import torch
import torch.nn.functional as F
from job import main, new_parser, number
from transformer import VOCABULARY, Transformer

import ep_layers as ep

TOLERANCE = 1e-4


def attend_and_send(block, x):
    x = x + block.attention(block.attention_norm(x))
    return x, block.moe.start(block.moe_norm(x))


def interleaved(model, first, second):
    """The logits of both. Backward runs these lines upwards, and overlaps in the same way."""
    a, b = model.embedding(first), model.embedding(second)
    finish_b = None
    for block in model.blocks:
        a, experts_a = attend_and_send(block, a)  # beside b's combine of the block before
        if finish_b is not None:
            b = b + finish_b()
        b, experts_b = attend_and_send(block, b)  # beside a's dispatch
        finish_a = experts_a()  # beside b's dispatch
        finish_b = experts_b()  # beside a's combine
        a = a + finish_a()
    logits_a = model.head(model.norm(a))  # beside b's last combine
    return logits_a, model.head(model.norm(b + finish_b()))


def in_turn(model, first, second):
    return model(first), model(second)


def step(schedule, model, text):
    """The loss and the gradients of this rank's bytes [2, batch, length + 1]."""
    model.zero_grad()
    logits = torch.stack(schedule(model, *text[..., :-1]))
    loss = F.cross_entropy(logits.flatten(0, -2), text[..., 1:].flatten())
    loss.backward()
    ep.check(model)
    return loss.item(), torch.cat([weight.grad.flatten() for weight in model.parameters()])


def run(job, args):
    torch.manual_seed(0)
    model = Transformer(
        num_layers=2,
        hidden_size=64,
        moe_ffn_hidden_size=64,
        num_experts=4 * job.size,
        top_k=2,
        aux_loss_coeff=0.01,
        num_chunks=args.chunks,
        ep_group=job.group,
        transport=args.transport,
    ).to(job.device)
    ep.set_aux_loss_scale(model, 1 / 2)
    torch.manual_seed(1 + job.rank)
    text = torch.randint(VOCABULARY, (2, 4, 33)).to(job.device)

    loss, gradients = step(interleaved, model, text)
    serial_loss, serial_gradients = step(in_turn, model, text)
    difference = ((gradients - serial_gradients).norm() / serial_gradients.norm()).item()
    job.say(f"loss {loss:.6f} interleaved, {serial_loss:.6f} in turn")
    job.say(f"the gradients differ by {difference:.1e} of their norm")
    return 0 if difference <= TOLERANCE else 1


def parse_arguments(argv=None):
    parser = new_parser(__doc__)
    parser.add_argument("--chunks", type=number(int, 1), default=1, help="the layers' num_chunks")
    parser.add_argument("--transport", default="auto", help="the Dispatcher's (auto)")
    return parser.parse_args(argv)


if __name__ == "__main__":
    main(run, parse_arguments())
