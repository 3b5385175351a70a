"""The three operations that redundant experts add to a transport in normal mode."""

import abc
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from ep_layers.transport.base import Request

# One parameter of a rank's E/R experts, or its gradient: in one tensor, or in several.
Own = Sequence[Tensor]


class Holdings(NamedTuple):
    """What the slots of this rank's node hold in one call."""

    table: Tensor  # [ranks, n] int32: an expert's number within the node, or -1 in the last slots
    num_local: int  # E/R


class Lender(abc.ABC):
    """Each operation has a header, and fails as a Transport's does. None waits for a GPU."""

    @property
    @abc.abstractmethod
    def nodes(self) -> list[list[int]]:
        """The ranks that can lend to each other, in rising order. All nodes have one size."""

    @abc.abstractmethod
    def share_counts(self, request: Request, counts: Tensor) -> tuple[Tensor, int]:
        """Every rank's `counts` [E] int32, as [R, E], and a number for Header.plan.

        If it fails, no count is positive.
        """

    @abc.abstractmethod
    def lend(self, request: Request, holdings: Holdings, weights: Sequence[Own]) -> list[Tensor]:
        """The slots [n, an expert's elements] for each of `weights`. Spare ones hold anything."""

    @abc.abstractmethod
    def repay(
        self, request: Request, holdings: Holdings, grads: Sequence[tuple[Own, Tensor]]
    ) -> Callable[[], None]:
        """Start to add each slot's gradient to its owner's, in place, and return the hook."""


def slots_shape(own: Own, holdings: Holdings) -> tuple[int, int]:
    return holdings.table.shape[1], sum(part.numel() for part in own) // holdings.num_local
