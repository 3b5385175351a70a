"""Normal mode through our kernels: pull to dispatch, push to combine.

A start runs on the group's stream, and a blocking call on the caller's.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import NoReturn

import torch
from torch import Tensor

from ep_layers.errors import EPError
from ep_layers.kernels import launch_args
from ep_layers.kernels.join import Join
from ep_layers.kernels.launch_args import OutputArgs
from ep_layers.plan import Dispatched
from ep_layers.transport.base import DispatchInputs, Options, Reader, Request, transport_plan
from ep_layers.transport.hardware import topology
from ep_layers.transport.header import Header, Operation
from ep_layers.transport.peer.base import HEADER_ONLY, MappedTransport
from ep_layers.transport.peer.channel import LaunchArgs, WindowSize
from ep_layers.transport.peer.inflight import InFlightTensors, address, current_stream
from ep_layers.transport.stats import CALLS

_NO_OUTPUT = OutputArgs()


class NormalTransport(MappedTransport):
    kind = "normal"
    can_join = True
    _max_delay_ns = 0

    def new_join(self, options: Options) -> Join:
        # The user's limit holds throughout, and blocks are launched in pairs.
        planning_sms = 0 if options.num_sms else self._max_sms // 2 * 2
        return Join(
            self.device, self.pick_num_sms(options.num_sms), planning_sms, self._max_delay_ns
        )

    @contextlib.contextmanager
    def joining(self, join: Join) -> Iterator[None]:
        self._join = join
        try:
            yield
        finally:
            self._join, join.held = None, []
            self._channel.launcher.mark_end()

    def set_probe(self, timeline: Tensor | None, max_delay_ns: int = 0) -> None:
        """For tests and benchmarks: csrc/common/probe.h, in all later launches."""
        self._max_delay_ns = max_delay_ns
        self._channel.launcher.set_probe(address(timeline), max_delay_ns)

    def dispatch(
        self, request: Request, inputs: DispatchInputs | None, blocking: bool
    ) -> Callable[[], Dispatched]:
        launch = self._prepared.get(request) or self._prepare(request, self._window_size(request))
        if request.options.max_recv_rows is None:
            if request.reader == Reader.GATHERING_EXPERTS and inputs is not None:
                return self._dispatch_ahead(request, launch, inputs)
            return self._dispatch_and_wait(request, launch, inputs, blocking)
        size, num_rows = launch.window_size, request.header.max_recv_rows
        num_visits = min(num_rows, self._num_ranks * size.tokens)
        try:
            tensors = InFlightTensors(self.device, self._channel.stream)
            new = self._begin_plan(request, tensors, inputs)
            args, got = self._end_plan(
                request, tensors, new, size, num_visits, num_rows, num_rows, launch.may_overflow
            )
        except torch.OutOfMemoryError as error:
            self._refuse_for_memory(request, error)
            got = self._blank_dispatch(request)
            return lambda: got
        args = self._leading(args, launch, tensors, blocking)
        return self._led(args, self._channel.start(args, launch, tensors, got, blocking))

    def confirm(self, got: Dispatched) -> Tensor | None:
        request = transport_plan(got.plan).request
        if request.options.static or got.tokens_per_expert_cpu is not None:
            return got.tokens_per_expert_cpu
        self._channel.wait_for_report(request.stats, request.options.timeout)
        if error := self._channel.take_error():
            raise error
        return self._reported_counts(request)

    def _dispatch_ahead(
        self, request: Request, launch: LaunchArgs, inputs: DispatchInputs
    ) -> Callable[[], Dispatched]:
        """One launch, with room for a row for each of this one rank's routes."""
        topology.refuse_capture("a dispatch without max_recv_rows")
        channel, tensors = self._channel, InFlightTensors(self.device, self._channel.stream)
        num_tokens, num_routes = request.header.num_tokens, inputs.topk_idx.numel()
        new, bounds = (
            self._begin_plan(request, tensors, inputs),
            (num_tokens, num_routes, num_routes),
        )
        args, got = self._end_plan(request, tensors, new, launch.window_size, *bounds, False)
        stream = tensors.origin.cuda_stream
        channel.open(args, launch, stream, True, channel.both_steps, reports=True)
        return channel.hook(tensors, got, True)

    def _dispatch_and_wait(
        self, request: Request, launch: LaunchArgs, inputs: DispatchInputs | None, blocking: bool
    ) -> Callable[[], Dispatched]:
        """The first launch reports N early, and stages x while the host allocates."""
        options, header, channel = request.options, request.header, self._channel
        tensors = InFlightTensors(self.device, channel.stream)
        try:
            new = self._begin_plan(request, tensors, inputs)
        except torch.OutOfMemoryError as error:
            self._shortage = None
            self._raise_together(request, self._error_for_all(error, raises_soon=True))
        num_local, stream = options.num_experts // self._num_ranks, tensors.origin.cuda_stream
        plan = launch_args.plan_args(
            state=new.state.data_ptr(),
            num_tokens=header.num_tokens,
            top_k=header.top_k,
            num_local_experts=num_local,
            alignment=options.expert_alignment,
        )
        args = launch_args.dispatch_args(plan=plan, routing=new.routing, x=new.x, output=_NO_OUTPUT)
        args = self._widened(args, blocking)
        channel.open(args, launch, stream, blocking, self._native.SEND, wait=True)
        report = channel.report
        if report.finds_unraised:
            launch.stats.add(launch.counter, CALLS, -1)  # the kernel counts both rounds
            self._raise_together(request, channel.take_error())
        if not report.proceeds:
            self._raise_reported()

        counts = self._reported_counts(request)
        size = WindowSize(report.max_tokens, report.max_slots, report.max_routes)
        arrivals = report.num_visits, report.num_routes, report.num_rows
        try:
            args, got = self._end_plan(request, tensors, new, size, *arrivals, False, counts)
        except torch.OutOfMemoryError as error:
            # The others have returned by now, so this rank does too, with a plan that has failed.
            launch = self._launch_args(self._memory_refusal(request, error))
            args, got = self._end_plan(request, tensors, new, size, 0, 0, 0, False, counts.zero_())
        args = self._leading(args, launch, tensors, blocking)
        channel.launch(args, launch, stream, blocking, self._native.RECEIVE)
        return self._led(args, channel.hook(tensors, got, blocking))

    def _reported_counts(self, request: Request) -> Tensor:
        num_local = request.options.num_experts // self._num_ranks
        counts = torch.empty(num_local, dtype=torch.int64, device="cpu")
        self._channel.report.copy_counts(counts.data_ptr(), num_local)
        return counts

    def _window_size(self, request: Request) -> WindowSize:
        """The window is sized for the combine too, which need not then wait for the host."""
        options, header = request.options, request.header
        limited = options.max_tokens_per_rank is not None
        tokens = options.group_max_tokens if limited else header.num_tokens
        slots = tokens * min(header.top_k, self._num_ranks - 1)
        return WindowSize(tokens, slots, tokens * header.top_k)

    def _prepare(self, request: Request, size: WindowSize) -> LaunchArgs:
        launch, header = self._prepared.get(request), request.header
        if launch is None or launch.window_size != size:
            header.lists_offset = self._rows_bytes(header, size.tokens, size.slots)
            lists_bytes = size.routes * self._native.LIST_BYTES_PER_ROUTE
            header.window_bytes = header.lists_offset + lists_bytes
            launch = self._prepared[request] = self._launch_args(request, size)
        return launch

    def _raise_together(self, request: Request, error: EPError | None) -> NoReturn:
        """For ranks that all wait in a dispatch, at least one of them with an error."""
        header = Header(Operation.DISPATCH, failed_plan=1)  # it has no plan, so must never proceed
        if error is not None:
            header.refuse(error)
        launch, stream = self._launch_args(request.with_header(header)), current_stream(self.device)
        self._channel.open(
            HEADER_ONLY, launch, stream.cuda_stream, True, self._channel.both_steps, wait=True
        )
        self._raise_reported()

    def _raise_reported(self) -> NoReturn:
        error = self._channel.take_error()
        assert error is not None  # a kernel keeps its error before it reports
        raise error
