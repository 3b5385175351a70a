"""A transport whose hosts compare headers over gloo, and then send rows."""

import functools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from ep_layers.errors import CapacityExceeded, EPError
from ep_layers.transport.all_to_all.communicator import Communicator, OperationFailed
from ep_layers.transport.all_to_all.message_plan import MessagePlan, NewDispatch, TablesT
from ep_layers.transport.all_to_all.message_transport import MessageTransport
from ep_layers.transport.base import Request
from ep_layers.transport.group import shutdown
from ep_layers.transport.group.rendezvous import Rendezvous
from ep_layers.transport.group.worker import Worker
from ep_layers.transport.header import NONE, STAYS_FP8, Header, Operation
from ep_layers.transport.stats import direction_of

T = TypeVar("T")


class HostTransport(MessageTransport[TablesT]):
    _defers = True  # whether the three operations leave any work for the hook

    def __init__(self, rendezvous: Rendezvous, device: torch.device, timeout: float) -> None:
        super().__init__(rendezvous, device)
        self._communicator = Communicator(rendezvous, device, timeout, self.name)
        self._worker = Worker() if device.type == "cpu" and self._group.size > 1 else None

    def _agreed(self, request: Request, new: NewDispatch) -> NewDispatch:
        """The dispatch in the sizes that all ranks share."""
        if request.options.static:
            return new
        headers = self._communicator.agree()
        most = max(header.num_tokens for header in headers)
        return new.widened(max(header.top_k for header in headers))._replace(max_tokens=most)

    def check(self, timeout: float) -> None:
        def begin() -> Callable[[], None]:
            if not self._communicator.stopped:
                self._communicator.synchronize(timeout)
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
        self._start(lambda: lambda: self._communicator.synchronize(timeout))()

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
            return self._start(counted)
        # The caller's host does none of the transfer, or does it in the device's stead.
        with stats.blocked:
            wait = self._start(counted)

        def blocked_wait() -> T:
            with stats.blocked:
                return wait()

        return blocked_wait

    def _start(self, begin: Callable[[], Callable[[], T]]) -> Callable[[], T]:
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
                self._communicator.synchronize(request.options.timeout)


def _waits(header: Header) -> bool:
    """Whether it is of a dispatch whose host waits."""
    return header.operation == Operation.DISPATCH and header.max_recv_rows == NONE
