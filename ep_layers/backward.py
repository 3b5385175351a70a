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
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from ep_layers import _torch_internals as internals
from ep_layers.errors import InvalidInput
from ep_layers.plan import Dispatched, build, weight_dtype
from ep_layers.transport.base import Combined, TransportPlan
from ep_layers.transport.connection import Connection
from ep_layers.transport.header import (
    ROWS_NEED_GRAD,
    WEIGHTED,
    WEIGHTS_NEED_GRAD,
    Header,
    Operation,
)
from ep_layers.transport.stats import COMBINE, DISPATCH

T = TypeVar("T")
P = ParamSpec("P")

# About 10 µs, in which a transfer's kernel starts on its own stream. Without them, a GEMM that is
# next on the caller's stream takes every SM first, and the transfer waits for its end.
_HEAD_START_CYCLES = 20_000
Gradients = tuple[Tensor | None, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class Returnable(Dispatched):
    """Rows whose only consumer may start the dispatch's backward pass from inside its own."""

    # Starts to send the gradients that the consumer will return for `tokens` and `weights`, and
    # calls a function beside that transfer.
    overlap_backward: Callable[[Gradients, Callable[[], None]], None]


def returnable(got: Dispatched) -> Dispatched:
    """A dispatch's own result as a `Returnable`, if it has a backward pass."""
    if (node := got.tokens.grad_fn or got.weights.grad_fn) is None:
        return got

    backward = cast(DispatchBackward, cast(_Context, node).reverse)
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


def applier(node: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`node.apply` without its Python half, which serves only functorch and doubles its cost."""
    return super(torch.autograd.Function, node).apply  # type: ignore[misc]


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


class DispatchBackward(_Backward):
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


class CombineBackward(_Backward):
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


record_start: Callable[[_Backward, Tensor, Tensor | None], Tensor]
_finish: Callable[[_Backward, Tensor, list[Tensor]], tuple[Tensor, ...]]
record_whole: Callable[[_Backward, Tensor, Tensor | None, list[Tensor]], tuple[Tensor, ...]]
record_start, _finish, record_whole = map(applier, (_Start, _Finish, _Whole))


def record_finish(backward: _Backward, joint: Tensor, results: list[Tensor]) -> tuple[Tensor, ...]:
    if torch.is_grad_enabled():
        return _finish(backward, joint, results)
    with torch.enable_grad():  # the start decides, as the other ranks were told
        return _finish(backward, joint, results)
