"""Dispatch and combine as each other's backward.

`start_*` and its hook are two autograd nodes, joined only by an empty tensor. In backward they
swap roles: the hook's node starts the reverse transfer and the start's node waits for it, so work
placed between them overlaps a transfer in both passes. Buffers travel on a per-call object,
because the engine may read or copy any gradient that it is handed. A blocking call has nothing
between the two, so it is one node, which costs the host half as much.
"""

import abc
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, ParamSpec, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from ep_layers import _torch_internals as internals
from ep_layers.errors import InvalidInput
from ep_layers.plan import Dispatched, Plan, build, weight_dtype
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
    DTYPES,
    IN_AUTOGRAD,
    ROWS_NEED_GRAD,
    WEIGHTED,
    WEIGHTS_NEED_GRAD,
    Header,
    Operation,
    is_out_of_memory,
    out_of_memory,
)
from ep_layers.transport.stats import COMBINE, DISPATCH

T = TypeVar("T")
P = ParamSpec("P")

# About 10 µs, in which a transfer's kernel starts on its own stream. Without them, a GEMM that is
# next on the caller's stream takes every SM first, and the transfer waits for its end.
_HEAD_START_CYCLES = 20_000
Gradients = tuple[Tensor | None, ...]
_NEEDS_GRAD = ROWS_NEED_GRAD | WEIGHTS_NEED_GRAD


@dataclass(frozen=True, eq=False, kw_only=True)
class Returnable(Dispatched):
    """Rows whose only consumer may start the dispatch's backward pass from inside its own."""

    # Starts to send the gradients that the consumer will return for `tokens` and `weights`, and
    # calls a function beside that transfer.
    overlap_backward: Callable[[Gradients, Callable[[], None]], None]


def dispatch(
    connection: Connection, request: Request, x: Tensor, topk_idx: Tensor, topk_weights: Tensor
) -> Dispatched:
    got = _send_dispatch(connection, request, x, topk_idx, topk_weights, True)()
    if not request.header.flags:
        return got
    backward = _DispatchBackward(connection, request.header)
    backward.plan = transport_plan(got.plan)
    return _with_graph(got, _whole(backward, x, topk_weights, [got.tokens, got.weights]))


def start_dispatch(
    connection: Connection, request: Request, x: Tensor, topk_idx: Tensor, topk_weights: Tensor
) -> Callable[[], Dispatched]:
    wait = _send_dispatch(connection, request, x, topk_idx, topk_weights, False)
    if not request.header.flags:
        return _Hook(connection, DISPATCH, wait)
    backward = _DispatchBackward(connection, request.header)
    joint = _start(backward, x, topk_weights)

    def finish() -> Dispatched:
        got = wait()
        backward.plan = transport_plan(got.plan)
        return _with_graph(got, _join(backward, joint, [got.tokens, got.weights]))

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
    return _whole(_CombineBackward(connection, request.header, plan), rows, weights, [y])[0]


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
    backward = _CombineBackward(connection, request.header, plan)
    joint = _start(backward, rows, weights)
    return _Hook(connection, COMBINE, lambda: _join(backward, joint, [_sum_of(wait)])[0])


def returnable(got: Dispatched) -> Dispatched:
    """A dispatch's own result as a `Returnable`, if it has a backward pass."""
    if (node := got.tokens.grad_fn or got.weights.grad_fn) is None:
        return got

    backward = cast(_DispatchBackward, cast(_Context, node).reverse)
    got_on_gpu = got.tokens.is_cuda

    def overlap_backward(grads: Gradients, work: Callable[[], None]) -> None:
        if internals.backward_will_run(node):
            backward.start_early(grads)
            if got_on_gpu:
                internals.gpu_sleep(_HEAD_START_CYCLES)
        try:
            work()
        except RuntimeError as error:  # it is too late to tell the other ranks in the transfer
            backward.connection.group.raise_on_all(error)

    return build(Returnable, **vars(got), overlap_backward=overlap_backward)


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
    began = connection.stats.begin(_DispatchBackward.name)
    try:
        request = connection.request_on_plan(Operation.DISPATCH_BACKWARD, rows, flags)
        return connection.connected().combine(request, plan, rows, None, weights, True)()
    finally:
        connection.stats.end(COMBINE, began)


def combine_outside(connection: Connection, rows: Tensor, plan: Plan, tracked: bool) -> Tensor:
    """A combine of rows that need no checks. If it is `tracked`, call `combine_backward` later."""
    began = connection.stats.begin("combine")
    try:
        request = connection.request_on_plan(Operation.COMBINE, rows, ROWS_NEED_GRAD * tracked)
        return _sum_of(_send_combine(connection, request, rows, transport_plan(plan), None, True))
    finally:
        connection.stats.end(COMBINE, began)


def combine_backward(connection: Connection, plan: Plan, grad: Tensor) -> Tensor:
    """The gradient of the rows [N, H] from that of their sums [T, H]."""
    began = connection.stats.begin(_CombineBackward.name)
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


def first_derivative_only(backward: Callable[P, T]) -> Callable[P, T]:
    """Raises under create_graph=True. PyTorch's once_differentiable often gives a wrong result."""

    @functools.wraps(backward)
    def run(*arguments: P.args, **keywords: P.kwargs) -> T:
        if torch.is_grad_enabled():
            raise InvalidInput(
                "a backward pass with create_graph=True has reached a mixture-of-experts layer, "
                "which has no second derivative; leave create_graph out"
            )
        return backward(*arguments, **keywords)

    return run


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
        x = torch.arange(len(x), dtype=torch.int32, device=x.device).view(torch.float32).view(-1, 1)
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


class _Context(FunctionCtx):
    """The fields of a node's `ctx`."""

    reverse: "_Backward"
    device: torch.device
    saved_tensors: Gradients


class _Backward(abc.ABC):
    """The backward pass of one call, shared by its nodes. Holding a result would make a cycle."""

    plan: TransportPlan
    name: str
    direction: int  # in which the gradients go

    def __init__(self, connection: Connection, header: Header) -> None:
        self.connection, self.header = connection, header

    def mark_results(self, ctx: _Context, results: list[Tensor]) -> tuple[Tensor, ...]:
        return tuple(results)

    @abc.abstractmethod
    def start(self, grads: Gradients, blocking: bool) -> None:
        """Start sending the gradients of the results."""

    @abc.abstractmethod
    def finish(self, ctx: _Context) -> Gradients:
        """Wait for those of the rows and the weights."""


class _DispatchBackward(_Backward):
    name, direction = "dispatch_backward", COMBINE
    _wait: Callable[[], Combined]
    _early: tuple[Gradients, list[object]] | None = None  # held, so that no address is reused

    def mark_results(self, ctx: _Context, results: list[Tensor]) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        if not self.header.flags & ROWS_NEED_GRAD:  # one of the two needs a gradient
            ctx.mark_non_differentiable(results[0])
        elif not self.header.flags & WEIGHTS_NEED_GRAD:
            ctx.mark_non_differentiable(results[1])
        return tuple(results)

    def start_early(self, grads: Gradients) -> None:
        stats, self._early = self.connection.stats, None
        began = stats.begin(f"{self.name}.start")
        try:
            self.start(grads, blocking=False)
            self._early = grads, _identities(grads)
        finally:
            stats.end(self.direction, began)

    def start(self, grads: Gradients, blocking: bool) -> None:
        early, self._early = self._early, None
        if early is not None:
            if early[1] == _identities(grads):
                return
            self._wait()  # a hook has changed the gradients or added to them, so they go again
        plan, header, transport = self.plan, self.header, self.connection.connected()
        rows, values = grads
        if not header.flags & ROWS_NEED_GRAD:
            rows = None
        elif rows is None:  # the transport allocates these, and tells the other ranks if it cannot
            zero = torch.zeros((), dtype=header.row_dtype, device=transport.device)
            rows = zero.expand(plan.num_rows, header.hidden)
        if not header.flags & WEIGHTS_NEED_GRAD:
            values = None
        elif values is None:
            zero = torch.zeros((), dtype=weight_dtype(header.row_dtype), device=transport.device)
            values = zero.expand(plan.num_rows)
        request = self.connection.request_on_plan(Operation.DISPATCH_BACKWARD, rows, header.flags)
        self._wait = transport.combine(request, plan, rows, None, values, blocking)

    def finish(self, ctx: _Context) -> Gradients:
        wait = self._wait
        del self._wait
        arrived = wait()
        if self.header.refusal:  # its inputs may have any shape
            return None, None
        _ = ctx.saved_tensors  # raises in a second backward pass
        return arrived


def _identities(grads: Gradients) -> list[object]:
    return [g if g is None else (g.data_ptr(), g.stride(), internals.version_of(g)) for g in grads]


class _CombineBackward(_Backward):
    name, direction = "combine_backward", DISPATCH
    _wait: Callable[[], Tensor]

    def __init__(self, connection: Connection, header: Header, plan: TransportPlan) -> None:
        self.connection, self.header, self.plan = connection, header, plan

    def start(self, grads: Gradients, blocking: bool) -> None:
        (grad,), transport = grads, self.connection.connected()
        assert grad is not None  # the engine has made zeros of a missing one
        flags, encoding = self.header.flags, self.plan.gradient_encoding
        request = self.connection.request_on_plan(Operation.COMBINE_BACKWARD, grad, flags, encoding)
        self._wait = transport.redispatch(request, self.plan, grad, blocking)

    def finish(self, ctx: _Context) -> Gradients:
        wait, header = self._wait, self.header
        del self._wait
        grad, dots = wait(), None
        if header.refusal:
            return None, None
        if saved := ctx.saved_tensors:
            rows, weights = saved
            assert weights is not None
            try:
                weights = weights.to(weight_dtype(header.row_dtype))
            except RuntimeError as error:
                self.connection.group.raise_on_all(error)
            dots = self.connection.connected().weigh_gradient(self.plan, grad, rows, weights)
        return grad if header.flags & ROWS_NEED_GRAD else None, dots


def _save_inputs(ctx: _Context, backward: _Backward, rows: Tensor, weights: Tensor) -> None:
    ctx.reverse, header = backward, backward.header
    if header.flags & WEIGHTED and not header.refusal:
        kept = rows if header.flags & WEIGHTS_NEED_GRAD else None
        ctx.save_for_backward(kept, weights)  # type: ignore[arg-type]


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, backward: _Backward, rows: Tensor, weights: Tensor) -> Tensor:
        _save_inputs(ctx, backward, rows, weights)
        # On the transport's device, so that the engine runs both nodes on one thread.
        return torch.empty(0, device=backward.connection.connected().device)

    @staticmethod
    @first_derivative_only
    def backward(ctx: _Context, _: Tensor) -> Gradients:
        backward, stats = ctx.reverse, ctx.reverse.connection.stats
        began = stats.begin(f"{backward.name}.wait")
        try:
            return None, *backward.finish(ctx)
        finally:
            stats.end(backward.direction, began)


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context, backward: _Backward, joint: Tensor, results: list[Tensor]
    ) -> tuple[Tensor, ...]:
        ctx.reverse, ctx.device = backward, joint.device
        return backward.mark_results(ctx, results)

    @staticmethod
    @first_derivative_only
    def backward(ctx: _Context, *grads: Tensor | None) -> Gradients:
        backward, stats = ctx.reverse, ctx.reverse.connection.stats
        began = stats.begin(f"{backward.name}.start")
        try:
            backward.start(grads, blocking=False)
        finally:
            stats.end(backward.direction, began)
        return None, torch.empty(0, device=ctx.device), None


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context, backward: _Backward, rows: Tensor, weights: Tensor, results: list[Tensor]
    ) -> tuple[Tensor, ...]:
        _save_inputs(ctx, backward, rows, weights)
        return backward.mark_results(ctx, results)

    @staticmethod
    @first_derivative_only
    def backward(ctx: _Context, *grads: Tensor | None) -> Gradients:
        backward, stats = ctx.reverse, ctx.reverse.connection.stats
        began = stats.begin(backward.name)
        try:
            backward.start(grads, blocking=True)
            return None, *backward.finish(ctx), None
        finally:
            stats.end(backward.direction, began)


_start: Callable[[_Backward, Tensor, Tensor | None], Tensor]
_finish: Callable[[_Backward, Tensor, list[Tensor]], tuple[Tensor, ...]]
_whole: Callable[[_Backward, Tensor, Tensor | None, list[Tensor]], tuple[Tensor, ...]]
# Function.apply's Python half serves only functorch, and costs as much as the rest.
_start, _finish, _whole = (
    super(torch.autograd.Function, node).apply  # type: ignore[misc]
    for node in (_Start, _Finish, _Whole)
)


def _join(backward: _Backward, joint: Tensor, results: list[Tensor]) -> tuple[Tensor, ...]:
    if torch.is_grad_enabled():
        return _finish(backward, joint, results)
    with torch.enable_grad():  # the start decides, as the other ranks were told
        return _finish(backward, joint, results)
