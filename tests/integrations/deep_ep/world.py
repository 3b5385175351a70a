"""Inputs that every rank can draw for every other, so that references need no transfer."""

import dataclasses
import functools

import torch

from ep_layers import kernels
from ep_layers.integrations import deep_ep


def new_buffer(env, for_graphs=False, **arguments):
    """A window that a graph has used stays with its group, which other tests must not share."""
    buffer = deep_ep.Buffer(env.fresh_group() if for_graphs else env.group, **arguments)
    options = {"transport": env.transport, "ranks_per_node": env.ranks_per_node, "timeout": 20}
    buffer._dispatchers.options = options
    return buffer


def new_elastic_buffer(env, for_graphs=False, kind=deep_ep.ElasticBuffer, **arguments):
    group = env.fresh_group() if for_graphs else env.group
    buffer = kind(group, num_gpu_timeout_secs=20, **arguments)
    buffer._dispatchers.options |= {
        "transport": env.transport,
        "ranks_per_node": env.ranks_per_node,
    }
    return buffer


def launches(env):
    return kernels.launch_count() if env.transport == "peer" else 0


def same_bits(actual, wanted):
    assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
    actual, wanted = (each.cpu().flatten().clone() for each in (actual, wanted))
    return torch.equal(actual.view(torch.uint8), wanted.view(torch.uint8))


@dataclasses.dataclass(frozen=True)
class Tokens:
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor

    def to(self, device):
        return Tokens(self.x.to(device), self.ids.to(device), self.weights.to(device))


@dataclasses.dataclass(frozen=True)
class Shape:
    tokens: tuple[int, ...]  # of each rank
    hidden: int
    top_k: int
    num_local: int
    dtype: torch.dtype = torch.bfloat16
    ids: torch.dtype = torch.int64
    seed: int = 0

    @property
    def num_experts(self):
        return self.num_local * len(self.tokens)

    @functools.cached_property
    def ranks(self):
        """Each rank's tokens. A fifth of the routes are none, with NaN for a weight."""
        random = torch.Generator().manual_seed(self.seed)
        drawn = []
        for count in self.tokens:
            x = torch.randn(count, self.hidden, generator=random).to(self.dtype)
            ids = torch.rand(count, self.num_experts, generator=random).topk(self.top_k).indices
            none = torch.rand(ids.shape, generator=random) < 0.2
            weights = torch.rand(ids.shape, generator=random).masked_fill(none, torch.nan)
            drawn.append(Tokens(x, ids.masked_fill(none, -1).to(self.ids), weights))
        return drawn

    def senders(self, experts):
        """(rank, token) of the tokens that name any of `experts`, in that order."""
        return [
            (rank, token)
            for rank, tokens in enumerate(self.ranks)
            for token, ids in enumerate(tokens.ids.tolist())
            if any(expert in experts for expert in ids)
        ]

    def experts_of(self, rank):
        return range(rank * self.num_local, (rank + 1) * self.num_local)


def pick(per_rank, senders):
    """The rows of the ranks' tensors that `senders` names."""
    starts = [0, *torch.tensor([len(each) for each in per_rank]).cumsum(0).tolist()]
    return torch.cat(per_rank)[[starts[rank] + token for rank, token in senders]]
