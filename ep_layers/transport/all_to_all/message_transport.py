"""What the collective and forwarding transports share: hosts compare headers, then send rows."""

import abc
import functools
import logging
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_layers.errors import CapacityExceeded, EPError
from ep_layers.plan import Dispatched, Plan, weight_dtype
from ep_layers.transport import fp8
from ep_layers.transport.all_to_all.communicator import Communicator, OperationFailed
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
from ep_layers.transport.group import shutdown
from ep_layers.transport.group.rendezvous import Rendezvous
from ep_layers.transport.group.worker import Worker
from ep_layers.transport.hardware import topology
from ep_layers.transport.header import (
    NONE,
    STAYS_FP8,
    Header,
    Operation,
    is_out_of_memory,
    out_of_memory,
)
from ep_layers.transport.stats import direction_of

T = TypeVar("T")

_log = logging.getLogger("ep_layers")


class MessageTransport(Transport[MessagePlan[TablesT]]):
    _defers = True  # whether the three operations leave any work for the hook

    def __init__(
        self, rendezvous: Rendezvous, device: torch.device, communicator: Communicator
    ) -> None:
        super().__init__(rendezvous.number, device)
        self._group = group = rendezvous.group
        self._communicator = communicator
        self._worker = Worker() if device.type == "cpu" and group.size > 1 else None
        self._pending = Pending(group.size, device)
        self._untold: EPError | None = None  # met after an operation's last agreement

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
            top_k, most = header.top_k, options.group_max_tokens
            if not options.static:
                headers = self._communicator.agree()
                top_k, most = max(h.top_k for h in headers), max(h.num_tokens for h in headers)
            ids = ids.long()
            if more := max(1, top_k) - header.top_k:
                ids, weights = F.pad(ids, (0, more), value=NONE), F.pad(weights, (0, more))
            new = NewDispatch(x, ids, weights, most, zeroes_tail, functools.partial(plan, number))
            return self._dispatch(request, new)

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
        if options.static or self._worker is None:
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
        if self._worker is None:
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

    def check(self, timeout: float) -> None:
        def begin() -> Callable[[], None]:
            if not self._communicator.stopped:
                self._synchronize(timeout)
                if error := self._pending.take():
                    raise error
            return lambda: None

        if self.device.type == "cuda":
            self._start(begin)()
        else:  # with no work in flight, the worker need not be woken
            (begin if self.is_idle() else self._start(begin))()

    def is_idle(self) -> bool:
        return self._worker is None or self._worker.is_idle()

    def settle(self, timeout: float) -> None:
        self._start(lambda: lambda: self._synchronize(timeout))()

    def release(self) -> bool:
        return False  # connecting again would cost seconds

    def leave(self, failing: bool) -> None:
        worker = self._worker
        finished = not failing and (worker is None or shutdown.wait(worker.is_idle))
        self._communicator.stop(failing=not finished)
        if worker is not None:
            worker.stop()

    def _operate(
        self,
        request: Request,
        plan: MessagePlan[TablesT] | None,
        send: Callable[[int], Callable[[], T]],
        failed: Callable[[int], T],
        inputs: tuple[Tensor | None, ...],
        blocking: bool,
    ) -> Callable[[], T]:
        """`_start`, counted. `send`, or `failed` in its stead, gets the operation's number."""
        header, stats, direction = request.header, request.stats, direction_of(request.header)
        communicator, on_cpu = self._communicator, self.device.type == "cpu"
        call = communicator.count_call(request.options.timeout)
        defers = self._defers and not (on_cpu or blocking)

        def attempt(number: int) -> Callable[[], T]:
            refusal = self._earlier_error(request)
            if not (refusal or header.refusal or header.failed_plan):
                try:
                    finish = send(number)
                    if plan is not None and plan.failed is not None:
                        self._pending.record(plan.failed)
                    if defers:
                        communicator.end()
                        # Not `send`, which would keep the inputs alive.
                        return functools.partial(self._finish, request, finish, failed, number)
                    result = finish()
                    communicator.end()
                    return lambda: result
                except (RuntimeError, MemoryError) as error:
                    refusal = self._error_for_all(error, raises_soon=_waits(header))
            communicator.agree(refusal)
            raise AssertionError("the ranks agreed on an operation that was refused")

        def counted() -> Callable[[], T]:
            if plan is not None:
                header.plan, header.failed_plan = plan.number, int(plan.tables is None)
            communicator.begin(request)
            number = communicator.step.number + 1
            try:
                with communicator.waiting(call), stats.transferring(direction):
                    return attempt(number)
            except OperationFailed as failure:
                error = failure.error
            finally:
                stats.count_call(direction, communicator.sent)
                communicator.sent.clear()
            self._report(error, header, communicator.headers)
            result = failed(number)
            return lambda: result

        if not on_cpu:
            return self._start(counted, *inputs)
        # The caller's host does none of the transfer, or does it in the device's stead.
        with stats.blocked:
            wait = self._start(counted, *inputs)

        def blocked_wait() -> T:
            with stats.blocked:
                return wait()

        return blocked_wait

    def _start(
        self, begin: Callable[[], Callable[[], T]], *inputs: Tensor | None
    ) -> Callable[[], T]:
        """`begin` issues all communication, and returns the local work that follows it."""
        if self._worker is not None:
            job = self._worker.start(torch.no_grad()(lambda: begin()()))
            return functools.partial(self._await, job.result)
        with torch.autocast(self.device.type, enabled=False), torch.no_grad():
            finish = begin()
        stream = torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None

        def wait() -> T:
            if stream is not None and stream != torch.cuda.current_stream(self.device):
                torch.cuda.current_stream(self.device).wait_stream(stream)
            with torch.autocast(self.device.type, enabled=False), torch.no_grad():
                return finish()

        return wait

    def _await(self, job: Callable[[], T]) -> T:
        try:
            return job()
        except EPError:
            self._group.raise_verdict()  # the worker cannot drop the transports itself
            raise

    def _earlier_error(self, request: Request) -> EPError | None:
        """What an operation must tell the others. Some may have raised it, and others not."""
        untold, self._untold = self._untold, None
        if not _waits(request.header):
            return untold
        if self._pending.may_be_on_device:
            self._block(request)
        return self._pending.take() or untold

    def _report(self, error: EPError, own: Header, headers: list[Header]) -> None:
        """Where some ranks stop, or would go on to different calls, all must stop."""
        callers = {h.dispatcher for h in headers if h.operation == Operation.DISPATCH}
        if len(callers) > 1 or any(map(_waits, headers)):
            self._pending.drop()
            if own.refusal >= 0:
                raise error
        elif any(header.refusal >= 0 for header in headers):
            self._pending.keep(error)

    def _finish(
        self, request: Request, finish: Callable[[], T], failed: Callable[[int], T], number: int
    ) -> T:
        with request.stats.transferring(direction_of(request.header)):
            try:
                return finish()
            except (RuntimeError, MemoryError) as error:
                self.fail_next(error)
            return failed(number)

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

    def _read(self, request: Request, summary: Tensor) -> tuple[int, Tensor, Tensor]:
        """The one synchronization: N, this rank's counts and the sizes, from `summarize`."""
        rank, pending = self._group.rank, self._pending
        header, memory = request.header, request.options.memory
        num_local = request.options.num_experts // self._group.size
        self._block(request)
        failed, num_rows, counts, sizes = summary.cpu().tensor_split([1, 2, 2 + num_local])
        if failed:
            self._communicator.agree(pending.take())
        pending.found_none()
        width = 1 if header.encoding & STAYS_FP8 else header.row_dtype.itemsize
        if (num_bytes := int(num_rows) * header.hidden * width) > memory.num_bytes:
            need = f"rank {rank} would receive {int(num_rows)} rows, of {num_bytes} bytes"
            fix = "dispatch fewer tokens at a time"
            self._communicator.agree(CapacityExceeded(f"{need}, but {memory}; {fix}"))
        return int(num_rows), counts.clone(), sizes

    def _block(self, request: Request) -> None:
        """A CPU-GPU synchronization, which the statistics do not count as host time."""
        if self.device.type == "cuda":
            with request.stats.blocked:
                self._synchronize(request.options.timeout)

    def _synchronize(self, timeout: float) -> None:
        self._communicator.synchronize(timeout)


def _waits(header: Header) -> bool:
    """Whether it is of a dispatch whose host waits."""
    return header.operation == Operation.DISPATCH and header.max_recv_rows == NONE
