"""Dispatch and combine as PyTorch operators, for torch.compile and selective checkpointing.

Operators take and give only tensors, so a Connection or a plan travels as a carrier: one byte on
the host, whose storage refers to the object. Whatever frees the carrier frees the plan.

Like PyTorch's functional collectives they declare no side effect, because PyTorch cannot recompute
an operator that has one. Their headers are those of eager calls, so ranks may mix the two.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ep_layers import _torch_internals as internals
from ep_layers import autograd, call_checks
from ep_layers.backward import first_derivative_only
from ep_layers.errors import EPError
from ep_layers.plan import Dispatched, Plan, weight_dtype
from ep_layers.transport import fp8
from ep_layers.transport.base import Options, TransportPlan
from ep_layers.transport.connection import Connection
from ep_layers.transport.header import (
    DTYPES,
    ROWS_NEED_GRAD,
    WEIGHTED,
    WEIGHTS_NEED_GRAD,
    Operation,
)
from ep_layers.transport.stats import COMBINE, DISPATCH

Gradients = tuple[Tensor | None, ...]
# A replay would skip the Python that makes each call's plan.
_TAGS = (torch.Tag.cudagraph_unsafe,)


@dataclass(frozen=True, eq=False, repr=False)
class CarriedPlan(Plan):
    carrier: Tensor


def carrier_of(cargo: object) -> Tensor:
    with torch.inference_mode(False):  # a checkpoint saves it
        carrier = _empty_carrier()
    vars(carrier.untyped_storage())["cargo"] = cargo
    return carrier


def can_dispatch(x: object, topk_idx: object, topk_weights: object) -> bool:
    """Whether the results and gradients have shapes. Eager code reports what is wrong otherwise."""
    return (
        _is_dense(x, 2, DTYPES)
        and _is_dense(topk_idx, 2, (torch.int32, torch.int64))
        and _is_dense(topk_weights, 2, DTYPES)
    )


def can_combine(rows: object, weights: object) -> bool:
    return _is_dense(rows, 2, DTYPES) and (weights is None or _is_dense(weights, 1, DTYPES))


def dispatch(
    connection: Tensor, options: Options, num_local: int, x: Tensor, ids: Tensor, weights: Tensor
) -> Dispatched:
    """`connection` is a carrier, and a graph's input, so that one graph serves many Dispatchers."""
    tokens, row_weights, counts, counts_cpu, offsets, scales, carrier = (
        torch.ops.ep_layers.dispatch_tokens(
            connection,
            x,
            ids,
            weights,
            _gradient_flags(x, weights),
            torch.is_grad_enabled(),
            num_local,
            options.max_recv_rows,
            not options.dequantize,
        )
    )
    plan = CarriedPlan(x.shape[0], ids.shape[1], tokens.shape[0], carrier)
    counts_cpu, scales = (
        None if options.static else counts_cpu,
        None if options.dequantize else scales,
    )
    return Dispatched(tokens, row_weights, counts, counts_cpu, offsets, plan, scales)


def combine(connection: Tensor, rows: Tensor, plan: CarriedPlan, weights: Tensor | None) -> Tensor:
    flags = _gradient_flags(rows, weights)
    return torch.ops.ep_layers.combine_rows(
        connection, rows, plan.carrier, weights, flags, plan.num_tokens
    )


def uncarried(plan: Plan) -> Plan:
    """The transport's own plan, for an eager call."""
    return _cargo(plan.carrier) if isinstance(plan, CarriedPlan) else plan


def _is_dense(value: object, num_dims: int, dtypes: tuple[torch.dtype, ...]) -> bool:
    return (
        isinstance(value, Tensor)
        and value.layout == torch.strided
        and not hasattr(value, "device_mesh")
        and value.dim() == num_dims
        and value.dtype in dtypes
    )


def _gradient_flags(rows: Tensor, weights: Tensor | None) -> int:
    if not torch.is_grad_enabled():
        return 0
    flags = ROWS_NEED_GRAD if rows.requires_grad else 0
    return flags | (WEIGHTS_NEED_GRAD if weights is not None and weights.requires_grad else 0)


def _empty_carrier() -> Tensor:
    return torch.empty(1, dtype=torch.uint8, device="cpu")


def _cargo(carrier: Tensor) -> Any:
    if (cargo := vars(carrier.untyped_storage()).get("cargo")) is None:
        raise EPError(
            "the tensor that stands for a compiled Dispatcher's plan was copied, as offloading "
            "does; leave tensors that are already on the CPU as they are"
        )
    return cargo


def _as_in_eager(tensor: Tensor, needs_grad: int) -> Tensor:
    """An operator's inputs need no gradient, but the header must say which the caller's do."""
    return tensor.detach().requires_grad_(bool(needs_grad))


@contextlib.contextmanager
def _counted(connection: Connection, name: str, direction: int) -> Iterator[None]:
    stats = connection.stats
    began = stats.begin(name)
    try:
        yield
    finally:
        stats.end(direction, began)


def _gradient_for(given: Tensor | None, shape: list[int], like: Tensor) -> Tensor:
    """The inputs of a refused call may have any shape."""
    if given is not None and list(given.shape) == shape:
        return given.contiguous()
    return like.new_full(shape, torch.nan)


def _keep_in_order() -> None:
    for name in "dispatch_tokens", "combine_rows":
        for suffix in "", "_backward":
            operator = getattr(torch.ops.ep_layers, name + suffix).default
            internals.keep_in_order(operator, has_effect=False)


# Dispatch


@torch.library.custom_op("ep_layers::dispatch_tokens", mutates_args=(), tags=_TAGS)
def _dispatch(
    connection: Tensor,
    x: Tensor,
    topk_idx: Tensor,
    topk_weights: Tensor,
    flags: int,
    grad_enabled: bool,
    num_local: int,
    num_rows: int | None,
    stays_fp8: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """A Dispatched's tensors, unset where it has None, and the carrier of its plan."""
    link: Connection = _cargo(connection)
    with _counted(link, "dispatch", DISPATCH), torch.set_grad_enabled(grad_enabled):
        rows = _as_in_eager(x, flags & ROWS_NEED_GRAD)
        weights = _as_in_eager(topk_weights, flags & WEIGHTS_NEED_GRAD)
        request = call_checks.dispatch_request(link, None, rows, topk_idx, weights)
        got = autograd.dispatch(link, request, x.detach(), topk_idx, topk_weights.detach())
    counts_cpu = got.tokens_per_expert_cpu
    return (
        got.tokens.contiguous(),
        got.weights.contiguous(),
        got.tokens_per_expert,
        torch.empty(num_local, dtype=torch.int64, device="cpu")
        if counts_cpu is None
        else counts_cpu,
        got.offsets,
        x.new_empty(0, dtype=torch.float32) if got.scales is None else got.scales.contiguous(),
        carrier_of(got.plan),
    )


@_dispatch.register_fake
def _(connection: Tensor, x: Tensor, *others: Any) -> tuple[Tensor, ...]:
    *_, num_local, num_rows, stays_fp8 = others
    _keep_in_order()
    if num_rows is None:
        num_rows = torch.library.get_ctx().new_dynamic_size()
    hidden = x.shape[1]
    return (
        x.new_empty(num_rows, hidden, dtype=fp8.FP8_DTYPE if stays_fp8 else x.dtype),
        x.new_empty(num_rows, dtype=weight_dtype(x.dtype)),
        x.new_empty(num_local, dtype=torch.int64),
        torch.empty(num_local, dtype=torch.int64, device="cpu"),
        x.new_empty(num_local, dtype=torch.int32),
        x.new_empty((num_rows, fp8.num_scales(hidden)) if stays_fp8 else 0, dtype=torch.float32),
        _empty_carrier(),
    )


@torch.library.custom_op("ep_layers::dispatch_tokens_backward", mutates_args=(), tags=_TAGS)
def _dispatch_backward(
    connection: Tensor,
    plan: Tensor,
    rows: Tensor | None,
    weights: Tensor | None,
    flags: int,
    x_shape: list[int],
    weights_shape: list[int],
) -> list[Tensor]:
    """The gradients of x and topk_weights, each if that of its result is given."""
    link: Connection = _cargo(connection)
    with _counted(link, "dispatch_backward", COMBINE):
        request = link.request_on_plan(Operation.DISPATCH_BACKWARD, rows, flags)
        sums = link.connected().combine(request, _cargo(plan), rows, None, weights, True)()
    each = zip(sums, (x_shape, weights_shape), (rows, weights), strict=True)
    return [_gradient_for(total, shape, grad) for total, shape, grad in each if grad is not None]


@_dispatch_backward.register_fake
def _(connection: Tensor, plan: Tensor, *others: Any) -> list[Tensor]:
    rows, weights, _, *shapes = others
    each = zip((rows, weights), shapes, strict=True)
    return [grad.new_empty(shape) for grad, shape in each if grad is not None]


def _save_dispatch(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    connection, x, _, topk_weights, ctx.flags, *_ = inputs
    ctx.shapes = list(x.shape), list(topk_weights.shape)
    ctx.save_for_backward(connection, output[-1])
    needs = ctx.flags & ROWS_NEED_GRAD, ctx.flags & WEIGHTS_NEED_GRAD
    idle = [result for result, need in zip(output, needs, strict=False) if not need]
    ctx.mark_non_differentiable(*idle, *output[2:])


@first_derivative_only
def _differentiate_dispatch(ctx: Any, rows: Tensor, weights: Tensor, *_: object) -> Gradients:
    needs = ctx.flags & ROWS_NEED_GRAD, ctx.flags & WEIGHTS_NEED_GRAD
    given = [grad if need else None for grad, need in zip((rows, weights), needs, strict=True)]
    found = iter(_dispatch_backward(*ctx.saved_tensors, *given, ctx.flags, *ctx.shapes))
    x, topk_weights = (next(found) if need else None for need in needs)
    return None, x, None, topk_weights, None, None, None, None, None


_dispatch.register_autograd(_differentiate_dispatch, setup_context=_save_dispatch)


# Combine


@torch.library.custom_op("ep_layers::combine_rows", mutates_args=(), tags=_TAGS)
def _combine(
    connection: Tensor,
    rows: Tensor,
    plan: Tensor,
    weights: Tensor | None,
    flags: int,
    num_tokens: int,
) -> Tensor:
    link: Connection = _cargo(connection)
    own_plan: TransportPlan = _cargo(plan)
    with _counted(link, "combine", COMBINE):
        with torch.set_grad_enabled(bool(flags)):
            scales = None if weights is None else _as_in_eager(weights, flags & WEIGHTS_NEED_GRAD)
            wanting = _as_in_eager(rows, flags & ROWS_NEED_GRAD)
            request = call_checks.combine_request(link, wanting, own_plan, scales)
        with torch.no_grad():
            return autograd.combine(link, request, rows, own_plan, weights).contiguous()


@_combine.register_fake
def _(connection: Tensor, rows: Tensor, *others: Any) -> Tensor:
    _keep_in_order()
    return rows.new_empty(others[-1], rows.shape[1])


@torch.library.custom_op("ep_layers::combine_rows_backward", mutates_args=(), tags=_TAGS)
def _combine_backward(
    connection: Tensor,
    plan: Tensor,
    rows: Tensor | None,
    weights: Tensor | None,
    grad: Tensor,
    flags: int,
    num_rows: int,
) -> list[Tensor]:
    """The gradient of the rows and, if they are given, of the weights."""
    link: Connection = _cargo(connection)
    own_plan: TransportPlan = _cargo(plan)
    with _counted(link, "combine_backward", DISPATCH):
        flags |= WEIGHTED * (weights is not None)
        request, transport = (
            link.request_on_plan(Operation.COMBINE_BACKWARD, grad, flags),
            link.connected(),
        )
        arrived, dots = transport.redispatch(request, own_plan, grad, True)(), None
        if weights is not None:
            weights = weights.to(weight_dtype(grad.dtype))
            if num_rows == len(weights) == own_plan.num_rows:
                dots = transport.weigh_gradient(own_plan, arrived, rows, weights)
    found = [_gradient_for(arrived, [num_rows, grad.shape[1]], grad)]
    if rows is not None and weights is not None:
        found.append(_gradient_for(dots, [len(weights)], weights))
    return found


@_combine_backward.register_fake
def _(connection: Tensor, plan: Tensor, *others: Any) -> list[Tensor]:
    rows, weights, grad, _, num_rows = others
    dots = [] if rows is None else [grad.new_empty(weights.shape, dtype=weight_dtype(grad.dtype))]
    return [grad.new_empty(num_rows, grad.shape[1]), *dots]


def _save_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    connection, rows, plan, weights, ctx.flags, _ = inputs
    ctx.num_rows = rows.shape[0]
    ctx.save_for_backward(
        connection, plan, rows if ctx.flags & WEIGHTS_NEED_GRAD else None, weights
    )


@first_derivative_only
def _differentiate_combine(ctx: Any, grad: Tensor) -> Gradients:
    rows, *dots = _combine_backward(*ctx.saved_tensors, grad, ctx.flags, ctx.num_rows)
    rows = rows if ctx.flags & ROWS_NEED_GRAD else None
    return None, rows, None, dots[0] if dots else None, None, None


_combine.register_autograd(_differentiate_combine, setup_context=_save_combine)
