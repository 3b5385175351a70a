"""The forwarding transport: a pipeline of chunks over the network and the node's links.

    dispatch   x ──pack══network══▶ relay ══spread══▶ each of its rows in that node
    combine    rows ══collect══▶ one sum at the relay ══network══▶ source ──sum──▶ y

Counts travel first, so that a sender knows each route's final row. forwarding/planning.py has the
letters, and M counts the rows of one chunk that reach a relay, its own among them. Every rank
queues the same steps in the same order, and no step needs a later one of another rank, so the
pipeline is also safe where a launch blocks. This file has what cpu.py and cuda.py share.
"""

import itertools
import zlib
from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import Tensor

from ep_layers.transport.all_to_all.lending import MessageLender
from ep_layers.transport.all_to_all.message_plan import TablesT
from ep_layers.transport.base import Options
from ep_layers.transport.forwarding.chunks import Cut
from ep_layers.transport.forwarding.rails import RailMap
from ep_layers.transport.group.rendezvous import Rendezvous
from ep_layers.transport.hardware.topology import Gpu


class Landing(NamedTuple):
    """A dispatch's results, which all of its chunks fill."""

    rows: Tensor
    scales: Tensor | None = None
    weights: Tensor | None = None


class TokenChunk(NamedTuple):
    own: slice  # this rank's tokens in it
    listed: slice  # its part of Placed.tokens and Placed.routes
    sends: list[int]  # [n]
    receives: list[int]  # [n]


def list_chunks(
    chunk_tokens: int, sends: list[list[int]], receives: list[list[int]]
) -> list[TokenChunk]:
    """From the rows [C, n] that are sent and received."""
    chunks, end = [], 0
    for number, (sent, received) in enumerate(zip(sends, receives, strict=True)):
        own = slice(number * chunk_tokens, (number + 1) * chunk_tokens)
        chunks.append(TokenChunk(own, slice(end, end := end + sum(sent)), sent, received))
    return chunks


def static_chunks(cut: Cut, num_nodes: int) -> list[TokenChunk]:
    sizes = [[cut.chunk_tokens] * num_nodes] * cut.num_chunks
    return list_chunks(cut.chunk_tokens, sizes, sizes)


def pipeline(started: Iterable[Callable[[], object]]) -> None:
    """Finish each chunk once the next has started, so that two are in flight."""
    previous = None
    for finish in itertools.chain(started, [None]):
        if previous is not None:
            previous()
        previous = finish


def kind_of(name: str, nodes: list[list[int]]) -> str:
    return f"{name} {zlib.crc32(repr(nodes).encode())}"


class Forwarding(MessageLender[TablesT]):
    """Redundant experts' counts go to all ranks, and their weights stay within their node."""

    name = "forwarding"

    def _place_on(self, nodes: list[list[int]]) -> None:
        self.kind, self._nodes = kind_of(self.name, nodes), sorted(map(sorted, nodes))
        self._map = RailMap(nodes, self._group.rank, self.device)

    @property
    def nodes(self) -> list[list[int]]:
        return self._nodes

    def map_node(self, rendezvous: Rendezvous, gpus: list[Gpu], options: Options) -> None:
        """Called for every new Dispatcher, where the ranks have GPUs."""
