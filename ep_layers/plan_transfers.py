"""Transfers along a saved plan, with no checks and outside autograd, for nodes of our own."""

from collections.abc import Callable

from torch import Tensor

from ep_layers.backward import CombineBackward, DispatchBackward
from ep_layers.plan import Plan
from ep_layers.transport.base import Combined, transport_plan
from ep_layers.transport.connection import Connection
from ep_layers.transport.header import (
    DTYPES,
    ROWS_NEED_GRAD,
    WEIGHTS_NEED_GRAD,
    Header,
    Operation,
)
from ep_layers.transport.stats import COMBINE, DISPATCH


def redispatch(x: Tensor, plan: Plan) -> Callable[[], Tensor]:
    """Start sending x [T, H] along a saved plan, cast as its dispatch was, outside autograd."""
    plan = transport_plan(plan)
    first = plan.request
    header = Header(Operation.COMBINE_BACKWARD, hidden=x.shape[1], dtype=DTYPES.index(x.dtype))
    header.encoding = first.header.encoding
    began = first.stats.begin("redispatch.start")
    try:
        return plan.transport.redispatch(first.with_header(header), plan, x.detach(), False)
    finally:
        first.stats.end(DISPATCH, began)


def dispatch_backward(
    connection: Connection, plan: Plan, rows: Tensor | None, weights: Tensor | None
) -> Combined:
    """The gradients of x [T, H] and topk_weights [T, K] from those of rows [N, H] and weights [N].

    It is for a node that has made a dispatch outside autograd.
    """
    plan = transport_plan(plan)
    if plan.request.header.refusal:
        return Combined(None, None)
    flags = ROWS_NEED_GRAD * (rows is not None) | WEIGHTS_NEED_GRAD * (weights is not None)
    began = connection.stats.begin(DispatchBackward.name)
    try:
        request = connection.request_on_plan(Operation.DISPATCH_BACKWARD, rows, flags)
        return connection.connected().combine(request, plan, rows, None, weights, True)()
    finally:
        connection.stats.end(COMBINE, began)


def combine_outside(connection: Connection, rows: Tensor, plan: Plan, tracked: bool) -> Tensor:
    """A combine of rows that need no checks. If it is `tracked`, call `combine_backward` later."""
    transport, began = connection.connected(), connection.stats.begin("combine")
    try:
        request = connection.request_on_plan(Operation.COMBINE, rows, ROWS_NEED_GRAD * tracked)
        y, _ = transport.combine(request, transport_plan(plan), rows, None, None, True)()
        assert y is not None  # only a backward pass may combine without rows
        return y
    finally:
        connection.stats.end(COMBINE, began)


def combine_backward(connection: Connection, plan: Plan, grad: Tensor) -> Tensor:
    """The gradient of the rows [N, H] from that of their sums [T, H]."""
    began = connection.stats.begin(CombineBackward.name)
    try:
        flags, encoding = ROWS_NEED_GRAD, transport_plan(plan).gradient_encoding
        request = connection.request_on_plan(Operation.COMBINE_BACKWARD, grad, flags, encoding)
        return connection.connected().redispatch(request, transport_plan(plan), grad, True)()
    finally:
        connection.stats.end(DISPATCH, began)


def resend(connection: Connection, x: Tensor, plan: Plan) -> Tensor:
    """The bits of x [T, W] along a saved plan, never cast: [N, W], with zeros for padding."""
    request = connection.request_on_plan(Operation.COMBINE_BACKWARD, x, 0)
    return connection.connected().redispatch(request, transport_plan(plan), x, True)()
