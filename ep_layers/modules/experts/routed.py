"""Tokens that have yet to travel, for experts that make the transfers beside their own GEMMs.

Nothing else may then be launched between a dispatch and the first GEMM, or between the last GEMM
and the combine. So both happen inside the experts' `forward`, behind its hooks, such as FSDP2's.
The transfers are the ordinary ones, but under a checkpoint or with loans their order differs. So
whether a call takes this way depends only on what is the same on all ranks.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ep_layers import plan_transfers
from ep_layers.dispatcher import Dispatcher, connection_of
from ep_layers.kernels.join import Join
from ep_layers.modules.experts.eager import Redispatch
from ep_layers.plan import Dispatched, Plan
from ep_layers.transport.caller import CallSite
from ep_layers.transport.connection import Connection


@dataclass(frozen=True, eq=False)
class Routed:
    """Experts call `dispatch` and then `combine`, once each, and return the sums [T, H]."""

    tokens: Tensor  # [T, H]
    weights: Tensor  # [T, K]
    num_segments: int
    connection: Connection
    dispatch: Callable[[Tensor, Tensor], Dispatched]  # takes the first two, and is in autograd
    combine: Callable[[Tensor, Plan, bool], Tensor]  # is not, and is told if it has a backward pass
    recomputes: bool  # backward is to dispatch the tokens again, in place of keeping the rows


def can_join(dispatcher: Dispatcher, site: CallSite, x: Tensor) -> bool:
    """Whether this Dispatcher's kernels can run beside GEMMs, expert by expert. It may connect."""
    connection = connection_of(dispatcher)
    options = connection.options
    return (
        1 < connection.group.size < options.num_experts
        and options.expert_alignment == 1
        and options.dequantize
        and connection.transport_for(x, site).can_join
    )


class Incoming:
    """The transfers that bring the experts' backward pass its inputs. Each is made once.

    Args:
        grad: Of the experts' output: the rows [N, H], or with `connection` the sums [T, H].
        connection: On which the experts made the combine, if they did.
        redispatch: Brings the rows, if they were not kept.
    """

    def __init__(
        self,
        grad: Tensor,
        plan: Plan,
        connection: Connection | None,
        redispatch: Redispatch | None,
    ) -> None:
        self.grad, self._plan, self._unsent, self._redispatch = grad, plan, connection, redispatch
        self._hook: Callable[[], Tensor] | None = None
        if connection is None:
            self.start_rows()

    @contextlib.contextmanager
    def rows_gradient(self) -> Iterator[tuple[Tensor, Join | None]]:
        """The gradient [N, H]. With a `Join` it is still landing, for the block's first GEMM."""
        if (connection := self._unsent) is None:
            yield self.grad, None
            return
        transport = connection.connected()
        with transport.joining(join := transport.new_join(connection.options)):
            self._unsent = None
            yield plan_transfers.combine_backward(connection, self._plan, self.grad), join

    def start_rows(self) -> Callable[[], Tensor] | None:
        """A hook that gives the rows, or None if they were kept."""
        if (redispatch := self._redispatch) is not None:
            self._redispatch = None
            self._hook = redispatch()
        return self._hook

    def catch_up(self) -> None:
        """This rank's pass has failed, but the other ranks make every transfer."""
        if self._unsent is not None:
            plan_transfers.combine_backward(self._unsent, self._plan, self.grad)
        self.start_rows()


def placeholder(like: Tensor) -> Tensor:
    """What the experts' node outputs before the sums exist. It takes no memory."""
    return like.new_empty_strided(like.shape, (0, 0))


def deliver(placeholder: Tensor, sums: Tensor) -> Tensor:
    """`sums`, whose gradient goes to the node that has output `placeholder`."""
    return _Deliver.apply(placeholder, [sums])


class _Deliver(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, placeholder: Tensor, sums: list[Tensor]) -> Tensor:
        return sums[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
