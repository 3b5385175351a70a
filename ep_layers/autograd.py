"""Starts a checked dispatch or combine on its transport, and records it for autograd."""

import functools
from collections.abc import Callable
from typing import Generic, TypeVar

from torch import Tensor

from ep_layers.backward import (
    CombineBackward,
    DispatchBackward,
    record_finish,
    record_start,
    record_whole,
)
from ep_layers.plan import Dispatched, build, weight_dtype
from ep_layers.transport import fp8
from ep_layers.transport.base import (
    Combined,
    DispatchInputs,
    Reader,
    Request,
    TransportPlan,
    transport_plan,
)
from ep_layers.transport.connection import Connection
from ep_layers.transport.header import (
    IN_AUTOGRAD,
    ROWS_NEED_GRAD,
    WEIGHTS_NEED_GRAD,
    is_out_of_memory,
    out_of_memory,
)
from ep_layers.transport.stats import COMBINE, DISPATCH

T = TypeVar("T")
_NEEDS_GRAD = ROWS_NEED_GRAD | WEIGHTS_NEED_GRAD


def dispatch(
    connection: Connection, request: Request, x: Tensor, topk_idx: Tensor, topk_weights: Tensor
) -> Dispatched:
    got = _send_dispatch(connection, request, x, topk_idx, topk_weights, True)()
    if not request.header.flags:
        return got
    backward = DispatchBackward(connection, request.header)
    backward.plan = transport_plan(got.plan)
    return _with_graph(got, record_whole(backward, x, topk_weights, [got.tokens, got.weights]))


def start_dispatch(
    connection: Connection, request: Request, x: Tensor, topk_idx: Tensor, topk_weights: Tensor
) -> Callable[[], Dispatched]:
    wait = _send_dispatch(connection, request, x, topk_idx, topk_weights, False)
    if not request.header.flags:
        return _Hook(connection, DISPATCH, wait)
    backward = DispatchBackward(connection, request.header)
    joint = record_start(backward, x, topk_weights)

    def finish() -> Dispatched:
        got = wait()
        backward.plan = transport_plan(got.plan)
        return _with_graph(got, record_finish(backward, joint, [got.tokens, got.weights]))

    return _Hook(connection, DISPATCH, finish)


def combine(
    connection: Connection,
    request: Request,
    rows: Tensor,
    plan: TransportPlan,
    weights: Tensor | None,
) -> Tensor:
    y = _sum_of(_send_combine(connection, request, rows, plan, weights, True))
    if not request.header.flags & _NEEDS_GRAD:
        return y
    return record_whole(CombineBackward(connection, request.header, plan), rows, weights, [y])[0]


def start_combine(
    connection: Connection,
    request: Request,
    rows: Tensor,
    plan: TransportPlan,
    weights: Tensor | None,
) -> Callable[[], Tensor]:
    wait = _send_combine(connection, request, rows, plan, weights, False)
    if not request.header.flags & _NEEDS_GRAD:
        return _Hook(connection, COMBINE, functools.partial(_sum_of, wait))
    backward = CombineBackward(connection, request.header, plan)
    joint = record_start(backward, rows, weights)
    return _Hook(connection, COMBINE, lambda: record_finish(backward, joint, [_sum_of(wait)])[0])


def _send_dispatch(
    connection: Connection,
    request: Request,
    x: Tensor,
    topk_idx: Tensor,
    weights: Tensor,
    blocking: bool,
) -> Callable[[], Dispatched]:
    transport, inputs = connection.connected(), None
    if (recorder := connection.group.recorder) is not None:
        with request.stats.blocked:
            recorder.add(request.options, request.header, topk_idx, transport.device)
    if request.reader == Reader.GATHERING_EXPERTS:
        request = connection.request_for_numbers(request)
        x = connection.constants.numbers(x)
    if not request.header.refusal:
        try:
            if not blocking:  # until the hook, the caller may replace the `.data` of its tensors
                x, weights = x.detach(), weights.detach()
            inputs = DispatchInputs(x, topk_idx, _widened(weights, x))
        except RuntimeError as error:
            request = _without_memory(connection, request, error)
    wait = transport.dispatch(request, inputs, blocking)
    if request.header.encoding & IN_AUTOGRAD:
        return lambda: fp8.behind_stand_in(request.header, wait())
    return wait


def _send_combine(
    connection: Connection,
    request: Request,
    rows: Tensor,
    plan: TransportPlan,
    weights: Tensor | None,
    blocking: bool,
) -> Callable[[], Combined]:
    transport = connection.connected()
    if not request.header.refusal:
        try:
            rows = rows if blocking else rows.detach()
            if weights is not None:
                weights = _widened(weights if blocking else weights.detach(), rows)
        except RuntimeError as error:
            request = _without_memory(connection, request, error)
    if request.header.refusal:
        return transport.combine(request, plan, None, None, None, blocking)
    return transport.combine(request, plan, rows, weights, None, blocking)


def _widened(weights: Tensor, rows: Tensor) -> Tensor:
    dtype = weight_dtype(rows.dtype)
    return weights if weights.dtype == dtype else weights.detach().to(dtype)


def _without_memory(connection: Connection, request: Request, error: RuntimeError) -> Request:
    if not is_out_of_memory(error):
        raise error
    return request.refused(out_of_memory(connection.group.rank, error))


def _sum_of(wait: Callable[[], Combined]) -> Tensor:
    y = wait().y
    assert y is not None  # only a backward pass may combine without rows
    return y


def _with_graph(got: Dispatched, results: tuple[Tensor, ...]) -> Dispatched:
    if results[0] is got.tokens and results[1] is got.weights:
        return got
    return build(Dispatched, **vars(got) | {"tokens": results[0], "weights": results[1]})


class _Hook(Generic[T]):
    """Waits for a transfer and returns its result; called again, returns the same result."""

    _result: T

    def __init__(self, connection: Connection, direction: int, wait: Callable[[], T]) -> None:
        self._connection, self._direction = connection, direction
        self._wait: Callable[[], T] | None = wait

    def __call__(self) -> T:
        if self._wait is not None:
            self._connection.raise_if_ended()
            stats = self._connection.stats
            began = stats.begin("dispatch.wait" if self._direction == DISPATCH else "combine.wait")
            try:
                self._result, self._wait = self._wait(), None
            finally:
                stats.end(self._direction, began)
        return self._result
