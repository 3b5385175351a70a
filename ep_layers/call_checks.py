"""Checks the arguments of a dispatch or combine, and makes its Request.

Raising on one rank alone would put the ranks out of step. So an error travels in the call's
header, and every rank gets it. Calls that look alike are checked once, and share their Request.
"""

import logging
import operator
from collections.abc import Hashable
from typing import NoReturn

import torch
from torch import Tensor

from ep_layers.errors import CapacityExceeded, EPError, InvalidInput
from ep_layers.transport.base import Options, Request, Transport, TransportPlan
from ep_layers.transport.caller import CallSite
from ep_layers.transport.connection import Connection
from ep_layers.transport.header import (
    DTYPES,
    MAX_ROWS,
    ROWS_NEED_GRAD,
    STAYS_FP8,
    WEIGHTED,
    WEIGHTS_NEED_GRAD,
    Header,
    Operation,
)
from ep_layers.validation import INDEX_DTYPES, tensor_error

MAX_ROW_BYTES = 2**30
_INDEX_BYTES_PER_ROUTE = 48  # the least that sorting a route takes without our kernels

_log = logging.getLogger("ep_layers")
# All that the checks read from a tensor, and what reading it from anything else may raise.
_signature = operator.attrgetter("__class__", "shape", "dtype", "device", "layout", "requires_grad")
_UNREADABLE = AttributeError, TypeError, RuntimeError


def dispatch_request(
    connection: Connection, site: CallSite | None, x: Tensor, topk_idx: Tensor, weights: Tensor
) -> Request:
    """The first call connects the ranks. The tensors may be anything that a user has passed."""
    key: Hashable
    try:
        grad_enabled = torch.is_grad_enabled()
        key = site, grad_enabled, _signature(x), _signature(topk_idx), _signature(weights)
        if request := connection.requests.get(key):
            return request
    except _UNREADABLE:
        key = None
    header = _dispatch_header(connection, site, x, topk_idx, weights)
    if error := _dispatch_error(connection, x, topk_idx, weights):
        request = _refused(connection, header, error)
    else:
        request = connection.remember(key, header)
    if site is not None:
        request.reader = site.reader
    return request


def refused_dispatch_request(
    connection: Connection, site: CallSite | None, message: str, x: Tensor, weights: Tensor
) -> Request:
    """A dispatch that fails with `message` on every rank. The tensors give only shapes."""
    header = _dispatch_header(connection, site, x, weights, weights)
    return _refused(connection, header, _invalid(connection, message))


def combine_request(
    connection: Connection, rows: Tensor, plan: TransportPlan, weights: Tensor | None
) -> Request:
    """The last three arguments may be anything that a user has passed."""
    key: Hashable
    try:
        given = None if weights is None else _signature(weights)
        key = torch.is_grad_enabled(), _signature(rows), given, plan.transport, plan.num_rows
        if request := connection.requests.get(key):
            return request
    except _UNREADABLE:
        key = None
    transport = connection.live()
    if not isinstance(plan, TransportPlan):
        message = f"plan is of type {type(plan).__name__}; pass a dispatch's .plan"
        _raise_now(connection, Operation.COMBINE, _invalid(connection, message))
    if plan.transport is not transport:
        message = "plan is from another Dispatcher; combine with the one that made it"
        _raise_now(connection, Operation.COMBINE, _invalid(connection, message))
    flags = _gradient_flags(rows, weights) | WEIGHTED * (weights is not None)
    sent = plan.request.header
    header = Header(Operation.COMBINE, hidden=sent.hidden, dtype=sent.dtype, flags=flags)
    if _is_rows(rows):
        header.hidden, header.dtype = rows.shape[1], DTYPES.index(rows.dtype)
    if reason := _combine_error(plan, rows, weights):
        return _refused(connection, header, _invalid(connection, reason))
    return connection.remember(key, header)


def _dispatch_header(
    connection: Connection, site: CallSite | None, x: Tensor, topk_idx: Tensor, weights: Tensor
) -> Header:
    transport = connection.transport_for(x, site)
    options, num_ranks = connection.options, connection.group.size
    number, name = connection.identify(site)
    header = Header(
        Operation.DISPATCH,
        dispatcher=number,
        message=name.encode(),
        hidden=1,
        flags=_gradient_flags(x, weights),
        encoding=(site and site.encoding) or options.encoding,
        num_experts=options.num_experts,
    )
    if _is_rows(x):
        header.num_tokens, header.hidden = x.shape
        header.dtype = DTYPES.index(x.dtype)
    if isinstance(topk_idx, Tensor) and topk_idx.dim() == 2 and not topk_idx.is_nested:
        header.top_k = topk_idx.shape[1]
    if options.static:
        header.static_top_k, fixed = header.top_k, options.max_recv_rows
        header.max_recv_rows = (
            options.worst_rows(num_ranks, header.top_k) if fixed is None else fixed
        )
        if message := _capacity_error(num_ranks, transport, options, header):
            error = CapacityExceeded(f"{message}; lower max_tokens_per_rank or max_recv_rows")
            _raise_now(connection, Operation.DISPATCH, error)
    return header


def _gradient_flags(rows: object, weights: object) -> int:
    if not torch.is_grad_enabled():
        return 0
    return ROWS_NEED_GRAD * (isinstance(rows, Tensor) and rows.requires_grad) | (
        WEIGHTS_NEED_GRAD * (isinstance(weights, Tensor) and weights.requires_grad)
    )


def _invalid(connection: Connection, message: str) -> InvalidInput:
    return InvalidInput(f"on rank {connection.group.rank}, {message}")


def _refused(connection: Connection, header: Header, error: EPError) -> Request:
    if connection.group.size == 1 and isinstance(error, InvalidInput):
        raise error
    if header.operation != Operation.DISPATCH or connection.options.static:
        _log.error("%s. The call gives NaN, and check() raises this on every rank", error)
    return connection.request(header.refused(error))


def _raise_now(connection: Connection, operation: Operation, error: EPError) -> NoReturn:
    """For a call that cannot have a result. The other ranks learn of it from the header."""
    connection.refuse(operation, error)
    raise error


def _is_rows(value: object) -> bool:
    """Whether `value` has a width and a dtype that a result can take from it."""
    return (
        isinstance(value, Tensor)
        and not value.is_nested
        and value.dim() == 2
        and value.dtype in DTYPES
        and 0 < value.shape[1] * value.element_size() <= MAX_ROW_BYTES
    )


def _rows_error(name: str, rows: Tensor, transport: Transport) -> str | None:
    if message := tensor_error(name, rows, ("T", "H"), DTYPES, transport.device):
        return message
    if not _is_rows(rows):
        return f"{name} has shape {list(rows.shape)}, but a row may have {MAX_ROW_BYTES} bytes"
    if rows.dtype == torch.float64 and not transport.carries_float64:
        return (
            f"{name} is float64, which the {transport.name} transport does not carry on a GPU; "
            "use transport='collective'"
        )
    return None


def _dispatch_error(
    connection: Connection, x: Tensor, topk_idx: Tensor, weights: Tensor
) -> EPError | None:
    transport, options, rank = connection.connected(), connection.options, connection.group.rank
    if message := (
        _rows_error("x", x, transport)
        or tensor_error("topk_idx", topk_idx, None, INDEX_DTYPES, x.device)
        or tensor_error("topk_weights", weights, topk_idx.shape, DTYPES, x.device)
    ):
        return _invalid(connection, message)
    num_tokens, max_tokens = len(x), options.max_tokens_per_rank
    if topk_idx.shape[:-1] != (num_tokens,):  # K may be 0
        message = f"topk_idx has shape {list(topk_idx.shape)}, but must be [{num_tokens}, K]"
        return _invalid(connection, message)
    if not options.dequantize and x.requires_grad and torch.is_grad_enabled():
        return InvalidInput(
            f"rank {rank} needs a gradient for x, which FP8 rows cannot carry; detach x, or leave "
            "dequantize=True"
        )
    if max_tokens is not None and num_tokens > max_tokens:
        return CapacityExceeded(
            f"rank {rank} has {num_tokens} tokens, but max_tokens_per_rank is {max_tokens}; "
            f"raise it{'' if options.static else ' or leave it unset'}"
        )
    if max(topk_idx.numel(), num_tokens) > MAX_ROWS:
        return CapacityExceeded(
            f"rank {rank} has {num_tokens} tokens with {topk_idx.numel()} routes, but the limit is "
            f"{MAX_ROWS}; dispatch fewer tokens at a time"
        )
    return None


def _combine_error(plan: TransportPlan, rows: Tensor, weights: Tensor | None) -> str | None:
    if message := _rows_error("rows", rows, plan.transport):
        return message
    if len(rows) != plan.num_rows:
        return (
            f"combine was given {len(rows)} rows, but its plan has {plan.num_rows}; pass one for "
            "each dispatched row, padding included"
        )
    if weights is None:
        return None
    return tensor_error("weights", weights, (plan.num_rows,), DTYPES, rows.device)


def _capacity_error(
    num_ranks: int, transport: Transport, options: Options, header: Header
) -> str | None:
    """Whether static shapes can fit in memory at all."""
    max_tokens, num_rows = options.group_max_tokens, header.max_recv_rows
    row_bytes = header.hidden * header.row_dtype.itemsize
    # Four slots of the low-latency window, or the collective transport's padded messages.
    copies = 4 * num_ranks if options.mode == "low_latency" else min(header.top_k, num_ranks - 1)
    num_bytes = copies * max_tokens * row_bytes
    if transport.name == "collective":  # each rank is sent every rank's routes
        num_bytes += num_ranks * max_tokens * header.top_k * _INDEX_BYTES_PER_ROUTE
    num_bytes += num_rows * (header.hidden if header.encoding & STAYS_FP8 else row_bytes)
    if num_bytes > options.memory.num_bytes:
        return (
            f"a rank would need {num_bytes} bytes, for {num_rows} rows and for {max_tokens} tokens "
            f"per rank in flight, but {options.memory}"
        )
    if (most := max(num_rows, max_tokens * header.top_k)) > MAX_ROWS:
        return f"a rank would have {most} rows or routes, but the limit is {MAX_ROWS}"
    return None
