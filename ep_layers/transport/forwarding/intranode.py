"""Forwarding's intranode steps: what a rank does with rows inside its node.

M counts the rows of one chunk that have reached this rank over the network, its own among them.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from ep_layers.transport.all_to_all.message_plan import CombineInputs
from ep_layers.transport.base import Combined, Request

PlanT = TypeVar("PlanT")
SegmentsT = TypeVar("SegmentsT")


class Landing(NamedTuple):
    """A dispatch's results, which all of its chunks fill."""

    rows: Tensor
    scales: Tensor | None = None
    weights: Tensor | None = None


class StateFormat(NamedTuple):
    """A dispatch's state is int32: these words, and then each local expert's two ends.

    Those are where its rows end, and where its padding does. The leading words are zero, except
    that one is 1 if a dispatch with static shapes has failed.
    """

    num_words: int
    failed_word: int


Spread = Callable[[Request, Tensor, Landing], None]  # `Intranode.spread`, with its plan bound


class Intranode(Protocol[PlanT, SegmentsT]):
    @property
    def state_format(self) -> StateFormat:
        """The one that `describe` takes."""

    def new_result(self, shape: tuple[int, ...], *, dtype: torch.dtype) -> Tensor:
        """A tensor for the caller."""

    def describe(self, request: Request, state: Tensor, num_rows: int) -> SegmentsT:
        """This rank's segments, as the other methods take them."""

    def clear_padding(
        self, request: Request, segments: SegmentsT, landing: Landing, tail: bool
    ) -> None:
        """After the last chunk: zero the padding, and with `tail` the rows after the last segment.

        If a rank went missing on the way, every row becomes NaN instead.
        """

    def pack(self, request: Request, x: Tensor, tokens: Tensor) -> Tensor:
        """These tokens of x, as they travel. A row for token -1 holds anything."""

    def plan(
        self, request: Request, routes: Tensor, max_tokens: int, num_rows: int
    ) -> tuple[PlanT, Spread]:
        """A chunk's plan from its routes [3, M, K], and the first `spread`, which completes it.

        Each of the three fields is contiguous. `max_tokens` bounds M on all ranks.
        """

    def spread(self, request: Request, plan: PlanT, wire: Tensor, landing: Landing) -> None:
        """Take M packed rows to their places on the node's ranks."""

    def collect(self, request: Request, plan: PlanT, inputs: CombineInputs) -> Combined:
        """Transport.combine within the node: sums [M, H] and values [M, K]."""

    def sum(
        self, request: Request, segments: SegmentsT, returned: Tensor, terms: Tensor, y: Tensor
    ) -> None:
        """y[t] = the sum of returned[terms[t]]; NaN if the dispatch failed."""

    def weigh(
        self, segments: SegmentsT, grad: Tensor, rows: Tensor | None, weights: Tensor
    ) -> Tensor | None:
        """Transport.weigh_gradient."""
