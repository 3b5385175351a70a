"""Dispatch and combine as each other's backward.

`start_*` and its hook are two autograd nodes, joined only by an empty tensor. In backward they
swap roles: the hook's node starts the reverse transfer and the start's node waits for it, so work
placed between them overlaps a transfer in both passes. Buffers travel on a per-call object,
because the engine may read or copy any gradient that it is handed. A blocking call has nothing
between the two, so it is one node, which costs the host half as much.
"""

import abc
from collections.abc import Callable
from typing import Any, cast

import torch
from torch.autograd.function import once_differentiable

from ep_layers.plan import Dispatched, Plan, weight_dtype
from ep_layers.transport.header import (
    DTYPES,
    ROWS_NEED_GRAD,
    WEIGHTED,
    WEIGHTS_NEED_GRAD,
    Header,
    Operation,
)
from ep_layers.transport.link import Link

Tensor = torch.Tensor
Gradients = tuple[Tensor | None, Tensor | None]


def gradient_flags(rows: object, weights: object) -> int:
    """The header's flags for these two inputs, whatever they are."""
    if not torch.is_grad_enabled():
        return 0
    return ROWS_NEED_GRAD * (isinstance(rows, Tensor) and rows.requires_grad) | (
        WEIGHTS_NEED_GRAD * (isinstance(weights, Tensor) and weights.requires_grad)
    )


class _Call(abc.ABC):
    """What the two nodes of one call share. It never holds a result, which would be a cycle."""

    plan: Plan

    def __init__(self, link: Link, header: Header) -> None:
        self.link = link
        self.flags = header.flags
        self.refused = bool(header.refusal)
        self.reverse: Callable[[], Any] | None = None

    def backward_header(self, operation: Operation, rows: Tensor | None) -> Header:
        if rows is None:
            return Header(operation, flags=self.flags)
        return Header(
            operation, hidden=rows.shape[1], dtype=DTYPES.index(rows.dtype), flags=self.flags
        )

    @abc.abstractmethod
    def start_backward(
        self, grads: tuple[Tensor | None, ...], blocking: bool
    ) -> Callable[[], Any]: ...

    @abc.abstractmethod
    def finish_backward(self, arrived: Any, *saved: Tensor | None) -> Gradients: ...


class _DispatchCall(_Call):
    def start_backward(self, grads: tuple[Tensor | None, ...], blocking: bool) -> Callable[[], Any]:
        plan, transport = self.plan, self.link.connected()
        rows, values = grads
        if not self.flags & ROWS_NEED_GRAD:
            rows = None
        elif rows is None:
            rows = torch.zeros(
                plan.num_rows, plan._hidden, dtype=plan._dtype, device=transport.device
            )
        if not self.flags & WEIGHTS_NEED_GRAD:
            values = None
        elif values is None:
            dtype = weight_dtype(plan._dtype)
            values = torch.zeros(plan.num_rows, dtype=dtype, device=transport.device)
        header = self.backward_header(Operation.DISPATCH_BACKWARD, rows)
        return transport.combine(self.link.options, header, plan, (rows, None, values), blocking)

    def finish_backward(self, arrived: Any, *saved: Tensor | None) -> Gradients:
        return arrived


class _CombineCall(_Call):
    def __init__(self, link: Link, header: Header, plan: Plan) -> None:
        super().__init__(link, header)
        self.plan, self.hidden, self.dtype = plan, header.hidden, DTYPES[header.dtype]

    def start_backward(self, grads: tuple[Tensor | None, ...], blocking: bool) -> Callable[[], Any]:
        (grad,), transport = grads, self.link.connected()
        if grad is None:
            shape = (self.plan.num_tokens, self.hidden)
            grad = torch.zeros(shape, dtype=self.dtype, device=transport.device)
        header = self.backward_header(Operation.COMBINE_BACKWARD, grad)
        return transport.redispatch(self.link.options, header, self.plan, grad, blocking)

    def finish_backward(self, arrived: Any, *saved: Tensor | None) -> Gradients:
        dots = None
        if self.flags & WEIGHTED:
            rows, weights = saved
            assert weights is not None
            weights = weights.to(weight_dtype(self.dtype))
            dots = self.link.connected().weigh_gradient(self.plan, arrived, rows, weights)
        return arrived if self.flags & ROWS_NEED_GRAD else None, dots


def _save_inputs(ctx: Any, call: _Call, rows: Any, weights: Any) -> None:
    ctx.call = call
    if call.flags & WEIGHTED and not call.refused:
        ctx.save_for_backward(rows if call.flags & WEIGHTS_NEED_GRAD else None, weights)


def _mark_results(ctx: Any, call: _Call, results: list[Tensor]) -> tuple[Tensor, ...]:
    ctx.call = call
    ctx.set_materialize_grads(False)
    if isinstance(call, _DispatchCall):  # the call exists, so one of the two needs a gradient
        if not call.flags & ROWS_NEED_GRAD:
            ctx.mark_non_differentiable(results[0])
        elif not call.flags & WEIGHTS_NEED_GRAD:
            ctx.mark_non_differentiable(results[1])
    return tuple(results)


def _input_gradients(ctx: Any, arrived: Any) -> Gradients:
    if ctx.call.refused:  # its inputs may have any shape
        return None, None
    return ctx.call.finish_backward(arrived, *ctx.saved_tensors)


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, rows: Any, weights: Any) -> Tensor:
        _save_inputs(ctx, call, rows, weights)
        # On the transport's device, so that the engine runs both nodes on one thread.
        return torch.empty(0, device=call.link.connected().device)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        reverse, ctx.call.reverse = ctx.call.reverse, None
        return None, *_input_gradients(ctx, reverse())


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, joint: Tensor, results: list[Tensor]) -> tuple[Tensor, ...]:
        ctx.device = joint.device
        return _mark_results(ctx, call, results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.call.reverse = ctx.call.start_backward(grads, blocking=False)
        return None, torch.empty(0, device=ctx.device), None


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: _Call, rows: Any, weights: Any, results: list[Tensor]
    ) -> tuple[Tensor, ...]:
        _save_inputs(ctx, call, rows, weights)
        return _mark_results(ctx, call, results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_input_gradients(ctx, ctx.call.start_backward(grads, blocking=True)()), None


def _begin_recording(
    call: _Call, rows: Any, weights: Any, blocking: bool
) -> Callable[[list[Tensor]], tuple[Tensor, ...]]:
    """Returns a function that joins the call's results to the graph."""
    if blocking:
        return lambda results: _Whole.apply(call, rows, weights, results)
    joint = _Start.apply(call, rows, weights)

    def finish(results: list[Tensor]) -> tuple[Tensor, ...]:
        with torch.enable_grad():  # the start decides, as the other ranks were told
            return _Finish.apply(call, joint, results)

    return finish


class _Hook:
    """Waits for a transfer and returns its result; called again, returns the same result."""

    def __init__(self, link: Link, wait: Callable[[], Any]) -> None:
        self._link = link
        self._wait: Callable[[], Any] | None = wait
        self._result: Any = None

    def __call__(self) -> Any:
        if self._wait is not None:
            self._link.raise_if_ended()
            self._result, self._wait = self._wait(), None
        return self._result


def _plain_weights(weights: Tensor, rows: Tensor) -> Tensor:
    dtype = weight_dtype(rows.dtype)
    return weights.detach() if weights.dtype == dtype else weights.detach().to(dtype)


def start_dispatch(
    link: Link, header: Header, x: Any, topk_idx: Any, topk_weights: Any, blocking: bool
) -> Callable[[], Dispatched]:
    inputs = None
    if not header.refusal:
        inputs = (x.detach(), topk_idx, _plain_weights(topk_weights, x))
    wait = link.connected().dispatch(link.options, header, inputs, blocking)
    if not header.flags:
        return _Hook(link, wait)
    call = _DispatchCall(link, header)
    record = _begin_recording(call, x, topk_weights, blocking)

    def finish() -> Dispatched:
        got = wait()
        call.plan = got.plan
        tokens, weights = record([got.tokens, got.weights])
        counts = got.tokens_per_expert, got.tokens_per_expert_cpu
        return Dispatched(tokens, weights, *counts, got.offsets, got.plan, got.scales)

    return _Hook(link, finish)


def start_combine(
    link: Link, header: Header, rows: Any, plan: Plan, weights: Any, blocking: bool
) -> Callable[[], Tensor]:
    plain_rows = plain_weights = None
    if not header.refusal:
        plain_rows = rows.detach()
        if weights is not None:
            plain_weights = _plain_weights(weights, rows)
    wait = link.connected().combine(
        link.options, header, plan, (plain_rows, plain_weights, None), blocking
    )
    if not header.flags & (ROWS_NEED_GRAD | WEIGHTS_NEED_GRAD):
        return _Hook(link, lambda: wait()[0])
    record = _begin_recording(_CombineCall(link, header, plan), rows, weights, blocking)
    return _Hook(link, lambda: record([cast(Tensor, wait()[0])])[0])


def redispatch(x: Tensor, plan: Plan) -> Callable[[], Tensor]:
    """Send x [T, H] along a saved plan, cast as its dispatch was, outside autograd."""
    header = Header(Operation.COMBINE_BACKWARD, hidden=x.shape[1], dtype=DTYPES.index(x.dtype))
    header.encoding = plan._options.encoding
    return plan._transport.redispatch(plan._options, header, plan, x.detach())
