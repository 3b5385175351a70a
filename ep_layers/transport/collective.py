"""The contract from plain PyTorch operations and all-to-all.

A token is sent once per destination rank. S counts the rows that this rank sends and M those
that it receives. With static shapes every rank is sent every token slot, so S = M = R × the
largest max_tokens_per_rank. In every table, an index one past the end means "none".
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.nn.functional as F

from ep_layers.errors import EPError
from ep_layers.plan import Dispatched, Plan, weight_dtype
from ep_layers.transport import quantization, topology
from ep_layers.transport.base import Combined, Options, Transport
from ep_layers.transport.communicator import Communicator
from ep_layers.transport.group import Meeting
from ep_layers.transport.header import (
    DTYPES,
    MAX_ROWS,
    NONE,
    STAYS_FP8,
    Header,
    diagnose,
    unpack_headers,
)
from ep_layers.transport.tables import Tables, count_routes, place_rows, sum_rows, take_rows
from ep_layers.transport.worker import Worker

T = TypeVar("T")

# The header fields that only the device knows. A fault is [R, 6]: these, for every rank.
_FAULT_FIELDS = ("failed_plan", "bad_token", "bad_id", "num_experts", "num_rows", "max_recv_rows")


@dataclass(frozen=True, eq=False, repr=False)
class CollectivePlan(Plan):
    _number: int
    _tables: Tables | None  # None: the dispatch failed before any row moved
    _failed: torch.Tensor | None  # with static shapes, a flag that only the device knows


class CollectiveTransport(Transport):
    name = kind = "collective"

    def __init__(self, meeting: Meeting, device: torch.device, timeout: float) -> None:
        super().__init__(meeting.number, device)
        self._group = group = meeting.group
        self._communicator = Communicator(meeting, device, timeout)
        self._worker = Worker() if device.type == "cpu" and group.size > 1 else None
        self._num_calls = 0
        # The first error is the device's fault if it has one, and otherwise the host's.
        self._host_error: EPError | None = None
        with torch.inference_mode(False):
            self._fault = torch.zeros(
                group.size, len(_FAULT_FIELDS), dtype=torch.int64, device=device
            )
            self._has_fault = torch.zeros((), dtype=torch.bool, device=device)

    def dispatch(
        self,
        options: Options,
        header: Header,
        inputs: tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None,
        blocking: bool,
    ) -> Callable[[], Dispatched]:
        if options.static:
            return self._start(lambda: self._dispatch(options, header, inputs))
        if self.device.type == "cuda":
            topology.refuse_capture("a dispatch without max_recv_rows")
        wait = self._start(lambda: self._dispatch(options, header, inputs))
        if self._worker is None:
            return wait
        got = wait()  # it may raise, and that must happen here on every rank
        return lambda: got

    def _dispatch(
        self,
        options: Options,
        header: Header,
        inputs: tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None,
    ) -> Callable[[], Dispatched]:
        rank, num_ranks = self._group.rank, self._group.size
        static = options.static
        num_local = options.num_experts // num_ranks
        dtype = DTYPES[header.dtype]
        headers = self._compare(options, header)
        number = self._num_calls

        def plan(num_rows: int, tables: Tables | None, failed: torch.Tensor | None) -> Plan:
            shape = (header.num_tokens, header.top_k, num_rows, header.hidden, dtype)
            return CollectivePlan(*shape, self, options, number, tables, failed)

        if headers is None:
            if not static:
                self._raise_first(options)
            rows, scales = self._filled(header, header.max_recv_rows, 0.0)
            got = Dispatched(
                rows,
                rows.new_zeros(len(rows), dtype=weight_dtype(dtype)),
                rows.new_zeros(num_local, dtype=torch.int64),
                None,
                rows.new_zeros(num_local, dtype=torch.int32),
                plan(len(rows), None, None),
                scales,
            )
            return lambda: got

        assert inputs is not None
        x, ids, weights = inputs
        num_slots = options.group_max_tokens if static else header.num_tokens
        top_k = max(1, *(h.top_k for h in headers))
        ids = F.pad(ids.long(), (0, top_k - header.top_k, 0, num_slots - len(x)), value=NONE)
        weights = F.pad(weights, (0, top_k - header.top_k, 0, num_slots - len(x)))
        ids, visits, report = count_routes(
            ids, options.num_experts, num_ranks, header.max_recv_rows
        )
        counts, offsets, visit_counts, failed = self._exchange_counts(options, report)

        counts_cpu = None
        if static:
            num_rows, sends, receives = header.max_recv_rows, *[[num_slots] * num_ranks] * 2
            counts, offsets = counts.masked_fill(failed, 0), offsets.masked_fill(failed, 0)
            ids, visits = ids.masked_fill(failed, NONE), torch.ones_like(visits)
        else:
            numbers = [
                self._has_fault[None],
                offsets[-1:],
                visit_counts[rank],
                visit_counts[:, rank],
            ]
            self._communicator.synchronize(self.device, options.timeout)
            on_host = torch.cat([*numbers, counts]).cpu()  # the one host wait
            has_fault, num_rows, *splits = on_host[: 2 + 2 * num_ranks].tolist()
            if has_fault or self._host_error:
                self._raise_first(options)
            sends, receives = splits[:num_ranks], splits[num_ranks:]
            counts_cpu = on_host[2 + 2 * num_ranks :].clone()

        sent = torch.nonzero_static(visits.flatten(), size=sum(sends))[:, 0]
        sent_slots = sent % max(num_slots, 1)
        slots = torch.where(visits.flatten(), visits.flatten().cumsum(0) - 1, len(sent))
        slots = slots.view(num_ranks, num_slots).t()[: len(x)].contiguous()
        sent_tokens = sent_slots.clamp(max=len(x))
        exchange = self._communicator.all_to_all
        wait_ids = exchange(ids[sent_slots].int(), sends, receives, options.timeout)
        wait_weights = exchange(weights[sent_slots], sends, receives, options.timeout)
        wait_rows = self._send_rows(options, header, take_rows(x, sent_tokens), sends, receives)

        def finish() -> Dispatched:
            local_ids = wait_ids()[:-1].long() - rank * num_local
            rows, routes = place_rows(local_ids, counts, offsets, num_rows)
            tables = Tables(sends, receives, sent_tokens, slots, rows, routes // top_k)
            tokens, scales = wait_rows(tables.sources)
            return Dispatched(
                tokens,
                wait_weights().flatten()[routes],
                counts,
                counts_cpu,
                offsets.int(),
                plan(num_rows, tables, failed if static else None),
                scales,
            )

        return finish

    def _send_rows(
        self,
        options: Options,
        header: Header,
        rows: torch.Tensor,
        sends: list[int],
        receives: list[int],
    ) -> Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor | None]]:
        """Returns a function from Tables.sources to the experts' rows and their scales."""
        parts = quantization.quantize(rows, header.encoding) if header.encoding else [rows]
        waits = [self._communicator.all_to_all(p, sends, receives, options.timeout) for p in parts]

        def finish(sources: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
            values, *scales = (wait() for wait in waits)
            if header.encoding & STAYS_FP8:
                return values[sources].view(quantization.FP8_DTYPE), scales[0][sources]
            if header.encoding:
                values = quantization.dequantize(values, scales[0], DTYPES[header.dtype])
            return values.index_select(0, sources), None

        return finish

    def _filled(
        self, header: Header, num_rows: int, value: float
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """A failed dispatch's rows and scales."""

        def full(width: int, dtype: torch.dtype) -> torch.Tensor:
            return torch.full((num_rows, width), value, dtype=dtype, device=self.device)

        if not header.encoding & STAYS_FP8:
            return full(header.hidden, DTYPES[header.dtype]), None
        scales = full(quantization.num_scales(header.hidden), torch.float32)
        return full(header.hidden, quantization.FP8_DTYPE), scales

    def _exchange_counts(self, options: Options, report: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """This rank's counts and offsets, the [R, R] visit counts, and whether any rank fails."""
        rank, num_ranks = self._group.rank, self._group.size
        reports = self._communicator.all_gather(report, options.timeout)
        counts, visit_counts, rest = reports.split([options.num_experts, num_ranks, 3], dim=1)
        counts = counts.sum(0).view(num_ranks, -1)
        offsets = (counts + -counts % options.expert_alignment).cumsum(1)
        (bad_token, bad_id, limit), num_rows = rest.unbind(1), offsets[:, -1]
        failed = (
            (bad_token != NONE) | (num_rows > torch.where(limit == NONE, MAX_ROWS, limit))
        ).any()
        zero = torch.zeros_like(limit)
        fault = [zero, bad_token, bad_id, zero + options.num_experts, num_rows, limit]
        self._record(failed, torch.stack(fault, dim=1))
        return counts[rank].clone(), offsets[rank], visit_counts, failed

    def redispatch(
        self,
        options: Options,
        header: Header,
        plan: CollectivePlan,
        x: torch.Tensor,
        blocking: bool = False,
    ) -> Callable[[], torch.Tensor]:
        def begin() -> Callable[[], torch.Tensor]:
            tables = self._open(options, header, plan)
            if tables is None:
                value = 0.0 if plan._tables is None else torch.nan  # a failed plan is all padding
                return lambda: self._filled(header, plan.num_rows, value)[0]
            sent = take_rows(x, tables.sent_tokens)
            wait = self._send_rows(options, header, sent, tables.sends, tables.receives)
            return lambda: wait(tables.sources)[0]

        return self._start(begin)

    def combine(
        self,
        options: Options,
        header: Header,
        plan: CollectivePlan,
        inputs: tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor | None],
        blocking: bool = False,
    ) -> Callable[[], Combined]:
        rows, weights, values = inputs

        def send_home(tables: Tables, partial: torch.Tensor) -> Callable[[], torch.Tensor]:
            wait = self._communicator.all_to_all(
                partial, tables.receives, tables.sends, options.timeout
            )

            def finish() -> torch.Tensor:
                total = sum_rows(wait()[:-1], tables.slots, None)
                return (
                    total if plan._failed is None else total.masked_fill_(plan._failed, torch.nan)
                )

            return finish

        def nans(width: int, dtype: torch.dtype) -> torch.Tensor:
            return torch.full((plan.num_tokens, width), torch.nan, dtype=dtype, device=self.device)

        def begin() -> Callable[[], Combined]:
            tables = self._open(options, header, plan)
            if tables is None:
                return lambda: (
                    nans(header.hidden, DTYPES[header.dtype]) if header.hidden else None,
                    None if values is None else nans(plan.top_k, values.dtype),
                )
            wait_rows = wait_values = None
            if rows is not None:
                wait_rows = send_home(tables, sum_rows(rows, tables.rows, weights))
            if values is not None:
                wait_values = send_home(tables, F.pad(values, (0, 1))[tables.rows])
            return lambda: (
                wait_rows() if wait_rows else None,
                wait_values()[:, : plan.top_k] if wait_values else None,
            )

        return self._start(begin)

    def refuse(self, options: Options, header: Header) -> None:
        def begin() -> Callable[[], None]:
            self._compare(options, header)
            return lambda: None

        self._start(begin)

    def weigh_gradient(
        self,
        plan: CollectivePlan,
        grad: torch.Tensor,
        rows: torch.Tensor | None,
        weights: torch.Tensor,
    ) -> torch.Tensor | None:
        tables = plan._tables
        real = torch.zeros_like(weights, dtype=torch.bool)
        if tables is not None:
            real = tables.sources < len(tables.rows)
        dots = None
        if rows is not None:
            dots = torch.where(real, (grad.to(weights.dtype) * rows).sum(1), 0)
        grad.mul_(torch.where(real, weights, 0)[:, None])
        return dots

    def check(self, options: Options) -> None:
        def begin() -> Callable[[], None]:
            if not self._communicator.stopped:
                self._raise_first(options)
            return lambda: None

        self._start(begin)()

    def release(self) -> bool:
        return False  # there is no window to free, and connecting again would cost seconds

    def leave(self, failing: bool) -> None:
        self._communicator.stopped = failing
        if self._worker is not None:
            self._worker.stop()
        self._communicator.stop(failing)

    def _start(self, begin: Callable[[], Callable[[], T]]) -> Callable[[], T]:
        """`begin` issues all communication, and returns the local work that follows it."""
        if self._worker is not None:
            return self._worker.submit(torch.no_grad()(lambda: begin()()))
        with torch.autocast(self.device.type, enabled=False), torch.no_grad():
            finish = begin()
        stream = torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None

        def wait() -> T:
            if stream is not None and stream != torch.cuda.current_stream(self.device):
                torch.cuda.current_stream(self.device).wait_stream(stream)
            with torch.autocast(self.device.type, enabled=False), torch.no_grad():
                return finish()

        return wait

    def _compare(self, options: Options, header: Header) -> list[Header] | None:
        """Every rank's header, or None if they make the operation fail."""
        self._num_calls += 1
        packed = torch.frombuffer(bytearray(header.pack()), dtype=torch.uint8)
        headers = unpack_headers(
            self._communicator.all_gather(packed, options.timeout).numpy().tobytes()
        )
        error = diagnose(headers)
        if any(header.refusal >= 0 for header in headers):
            self._host_error = self._host_error or error
        return None if error else headers

    def _open(self, options: Options, header: Header, plan: CollectivePlan) -> Tables | None:
        header.plan, header.failed_plan = plan._number, int(plan._tables is None)
        if self._compare(options, header) is None:
            return None
        if plan._failed is not None:
            fault = torch.full_like(self._fault, NONE)  # a non-zero failed_plan, and nothing else
            self._record(plan._failed, fault)
        return plan._tables

    def _record(self, failed: torch.Tensor, fault: torch.Tensor) -> None:
        if self._host_error is None:
            torch.where(self._has_fault, self._fault, fault, out=self._fault)
            self._has_fault |= failed

    def _raise_first(self, options: Options) -> None:
        self._communicator.synchronize(self.device, options.timeout)
        error, self._host_error = self._host_error, None
        if self._has_fault:
            self._has_fault.zero_()
            faults = [dict(zip(_FAULT_FIELDS, row, strict=True)) for row in self._fault.tolist()]
            error = diagnose([Header(**fault) for fault in faults])
        if error:
            raise error
