"""What the collective and forwarding transports share: the calls, and a failed call's results."""

import abc
import functools
import logging
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from ep_layers.errors import EPError
from ep_layers.plan import Dispatched, Plan, weight_dtype
from ep_layers.transport import fp8
from ep_layers.transport.all_to_all.indices import weigh_rows
from ep_layers.transport.all_to_all.message_plan import (
    CombineInputs,
    MessagePlan,
    NewDispatch,
    TablesT,
)
from ep_layers.transport.all_to_all.pending import Pending
from ep_layers.transport.base import (
    Combined,
    DispatchInputs,
    Request,
    Transport,
)
from ep_layers.transport.group.rendezvous import Rendezvous
from ep_layers.transport.hardware import topology
from ep_layers.transport.header import (
    is_out_of_memory,
    out_of_memory,
)

T = TypeVar("T")

_log = logging.getLogger("ep_layers")


class MessageTransport(Transport[MessagePlan[TablesT]]):
    def __init__(self, rendezvous: Rendezvous, device: torch.device) -> None:
        super().__init__(rendezvous.number, device)
        self._group = rendezvous.group
        self._pending = Pending(self._group.size, device)
        self._untold: EPError | None = None  # met after an operation's last agreement

    @abc.abstractmethod
    def _operate(
        self,
        request: Request,
        plan: MessagePlan[TablesT] | None,
        send: Callable[[int], Callable[[], T]],
        failed: Callable[[int], T],
        inputs: tuple[Tensor | None, ...],
        blocking: bool,
    ) -> Callable[[], T]:
        """Start an operation. `send`, or `failed` in its stead, gets a number for its plan."""

    # Each of these three issues all communication, and returns the local work that follows it.
    # The ranks may not have met yet: they do before the first exchange.

    @abc.abstractmethod
    def _dispatch(self, request: Request, new: NewDispatch) -> Callable[[], Dispatched]: ...

    @abc.abstractmethod
    def _redispatch(
        self, request: Request, plan: MessagePlan[TablesT], tables: TablesT, x: Tensor
    ) -> Callable[[], Tensor]: ...

    @abc.abstractmethod
    def _combine(
        self,
        request: Request,
        plan: MessagePlan[TablesT],
        tables: TablesT,
        inputs: CombineInputs,
    ) -> Callable[[], Combined]: ...

    @abc.abstractmethod
    def _weigh(
        self, tables: TablesT, grad: Tensor, rows: Tensor | None, weights: Tensor
    ) -> Tensor | None: ...

    def dispatch(
        self,
        request: Request,
        inputs: DispatchInputs | None,
        blocking: bool,
    ) -> Callable[[], Dispatched]:
        options, header = request.options, request.header
        if self.device.type == "cuda" and not options.static:
            topology.refuse_capture("a dispatch without max_recv_rows")
        dtype, zeroes_tail = header.row_dtype, torch.is_grad_enabled() and request.zeroes_tail

        def plan(number: int, num_rows: int, tables: object, failed: Tensor | None) -> Plan:
            shape = header.num_tokens, header.top_k, num_rows
            return MessagePlan(*shape, self, request, number, tables, failed)

        def send(number: int) -> Callable[[], Dispatched]:
            assert inputs is not None
            x, ids, weights = inputs
            most = options.group_max_tokens if options.static else header.num_tokens
            numbered = functools.partial(plan, number)
            new = NewDispatch(x, ids.long(), weights, most, zeroes_tail, numbered)
            return self._dispatch(request, new.widened(1))

        def failed(number: int) -> Dispatched:
            num_rows, zeros = max(header.max_recv_rows, 0), functools.partial(self._full, 0)
            shape = (options.num_experts // self._group.size,)
            rows, scales = fp8.new_rows(header, num_rows, zeros)
            return Dispatched(
                rows,
                zeros((num_rows,), dtype=weight_dtype(dtype)),
                zeros(shape, dtype=torch.int64),
                None if options.static else torch.zeros(shape, dtype=torch.int64, device="cpu"),
                zeros(shape, dtype=torch.int32),
                plan(number, num_rows, None, None),
                scales,
            )

        wait = self._operate(request, None, send, failed, inputs or (), blocking)
        if options.static or self.device.type == "cuda":
            return wait
        got = wait()  # it may raise, and that must happen here on every rank
        return lambda: got

    def redispatch(
        self, request: Request, plan: MessagePlan[TablesT], x: Tensor, blocking: bool
    ) -> Callable[[], Tensor]:
        def send(_: int) -> Callable[[], Tensor]:
            assert plan.tables is not None
            return self._redispatch(request, plan, plan.tables, x)

        def failed(_: int) -> Tensor:
            value = 0.0 if plan.tables is None else torch.nan  # a failed plan is all padding
            full = functools.partial(self._full, value)
            return fp8.delivered(request.header, *fp8.new_rows(request.header, plan.num_rows, full))

        return self._operate(request, plan, send, failed, (x,), blocking)

    def combine(
        self,
        request: Request,
        plan: MessagePlan[TablesT],
        rows: Tensor | None,
        weights: Tensor | None,
        values: Tensor | None,
        blocking: bool,
    ) -> Callable[[], Combined]:
        header, inputs = request.header, CombineInputs(rows, weights, values)
        values_dtype = None if values is None else values.dtype

        def send(_: int) -> Callable[[], Combined]:
            assert plan.tables is not None
            return self._combine(request, plan, plan.tables, inputs)

        def nans(width: int, dtype: torch.dtype) -> Tensor:
            return self._full(torch.nan, (plan.num_tokens, width), dtype=dtype)

        def failed(_: int) -> Combined:
            y = nans(header.hidden, header.row_dtype) if header.hidden else None
            return Combined(y, None if values_dtype is None else nans(plan.top_k, values_dtype))

        return self._operate(request, plan, send, failed, inputs, blocking)

    def refuse(self, request: Request) -> None:
        wait = self._operate(request, None, lambda _: lambda: None, lambda _: None, (), True)
        if self.device.type == "cuda":
            wait()  # for streams only, which a capture needs joined

    def weigh_gradient(
        self, plan: MessagePlan[TablesT], grad: Tensor, rows: Tensor | None, weights: Tensor
    ) -> Tensor | None:
        if grad.numel() < 2 or any(grad.stride()):  # otherwise it is from `_full`
            try:
                if plan.tables is not None:
                    return self._weigh(plan.tables, grad, rows, weights)
                return weigh_rows(torch.zeros_like(weights, dtype=torch.bool), grad, rows, weights)
            except (RuntimeError, MemoryError) as error:
                self.fail_next(error)
            grad.fill_(torch.nan)
        return None if rows is None else self._full(torch.nan, weights.shape, dtype=weights.dtype)

    def release(self) -> bool:
        return False  # connecting again would cost seconds

    def fail_next(self, error: Exception) -> None:
        self._untold = self._error_for_all(error, raises_soon=False)
        self._pending.keep(self._untold)

    def _error_for_all(self, error: Exception, raises_soon: bool) -> EPError:
        """Raises `error` unless memory ran out and others wait. A capture has run nothing."""
        captures = self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        if not is_out_of_memory(error) or self._group.size == 1 or captures:
            raise error
        refusal = out_of_memory(self._group.rank, error)
        if not raises_soon:
            _log.error("%s. The call gives NaN, and check() raises this on every rank", refusal)
        return refusal

    def _full(self, value: float, shape: tuple[int, ...], *, dtype: torch.dtype) -> Tensor:
        """A failed operation's result, even where there is no memory for it."""
        try:
            return torch.full(shape, value, dtype=dtype, device=self.device)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        return torch.full((), value, dtype=dtype, device=self.device).expand(shape)
