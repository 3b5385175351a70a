"""Low-latency mode through our kernels: a start sends, and its hook waits and places the rows.

Both run on the caller's stream, and nothing runs between them.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ep_layers.kernels.launch_args import CombineArgs, DispatchArgs, PackingArgs
from ep_layers.plan import Dispatched
from ep_layers.transport.base import DispatchInputs, Request
from ep_layers.transport.group.rendezvous import Rendezvous
from ep_layers.transport.hardware.topology import Gpu
from ep_layers.transport.peer.base import MappedTransport, PeerPlan
from ep_layers.transport.peer.channel import LaunchArgs, LowLatencyChannel, WindowSize
from ep_layers.transport.peer.inflight import InFlightTensors, address
from ep_layers.transport.peer.window import Peers


class LowLatencyTransport(MappedTransport):
    kind = "low_latency"
    _channel: LowLatencyChannel

    def __init__(
        self, rendezvous: Rendezvous, device: torch.device, gpus: list[Gpu], timeout: float
    ) -> None:
        super().__init__(rendezvous, device, gpus, timeout)
        # No compute runs beside these kernels, but another group's kernel may have to.
        self._default_sms = max(self._default_sms, self._max_sms // 2)

    def _connect(self, peers: Peers, timeout: float) -> LowLatencyChannel:
        return LowLatencyChannel(peers, self.device, timeout)

    def dispatch(
        self, request: Request, inputs: DispatchInputs | None, blocking: bool
    ) -> Callable[[], Dispatched]:
        try:
            tensors = InFlightTensors(self.device, self._channel.stream)
            args, launch, got = self._plan(request, tensors, inputs, self._num_ranks)
            return self._channel.start(args, launch, tensors, got, blocking)
        except torch.OutOfMemoryError as error:
            self._refuse_for_memory(request, error)
            got = self._blank_dispatch(request)
        return lambda: got

    def dispatch_packed(
        self,
        request: Request,
        inputs: DispatchInputs,
        exponents: bool,
        totals: Tensor | None,
        blocking: bool,
    ) -> tuple[Dispatched, Tensor, Callable[[], None]]:
        """Dispatch with Packing (csrc/common/layout.cuh), for `combine_by_route` in one node.

        Returns the result and the ranges, which the hook fills. The header's message is the
        error for a rank that sends one expert more rows than it may have tokens.
        """
        options, header, num_ranks = request.options, request.header, self._num_ranks
        ranges_shape = options.num_experts // num_ranks, num_ranks
        try:
            tensors = InFlightTensors(self.device, self._channel.stream)
            args, launch, got = self._plan(request, tensors, inputs, max(num_ranks, header.top_k))
            ranges = tensors.new(ranges_shape, torch.int64)
            if totals is not None:
                tensors.inputs.append(totals)
            packing = PackingArgs(
                room=num_ranks * options.group_max_tokens,
                exponents=exponents,
                ranges=ranges.data_ptr(),
                totals=address(totals),
            )
            output = args.output._replace(zeroes_tail=False, packing=packing)
            args = DispatchArgs(plan=args.plan, routing=args.routing, x=args.x, output=output)
            return got, ranges, self._channel.start(args, launch, tensors, None, blocking)
        except torch.OutOfMemoryError as error:
            self._refuse_for_memory(request, error)
            got = self._blank_dispatch(request, header.max_recv_rows)
        return got, self._channel.blanks.zeros(ranges_shape, torch.int64), lambda: None

    def combine_by_route(
        self,
        request: Request,
        plan: PeerPlan,
        rows: Tensor,
        weights: Tensor,
        y: Tensor,
        blocking: bool,
    ) -> Callable[[], None]:
        """Sum rows [N, H] times weights [T, K] into y [T, H]."""
        try:
            tensors, launch = self._hold_plan(plan), self._prepare(request, plan.window_size)
            tensors.inputs.append(y)
            args = CombineArgs(
                plan=plan.args,
                rows=tensors.hold(rows),
                y=y.data_ptr(),
                by_route=True,
                route_weights=tensors.hold(weights),
            )
            return self._channel.start(args, launch, tensors, None, blocking)
        except torch.OutOfMemoryError as error:
            self._refuse_for_memory(request, error)
        y.fill_(torch.nan)
        return lambda: None

    def _plan(
        self,
        request: Request,
        tensors: InFlightTensors,
        inputs: DispatchInputs | None,
        slots_per_token: int,
    ) -> tuple[DispatchArgs, LaunchArgs, Dispatched]:
        header, launch = request.header, self._prepared.get(request)
        if launch is None:
            tokens = request.options.group_max_tokens
            size = WindowSize(tokens, slots_per_token * tokens, tokens * header.top_k)
            launch = self._prepare(request, size)
        size, new = launch.window_size, self._begin_plan(request, tensors, inputs)
        num_routes, num_rows = self._num_ranks * size.routes, header.max_recv_rows
        args, got = self._end_plan(
            request, tensors, new, size, 0, num_routes, num_rows, launch.may_overflow
        )
        return args, launch, got

    def _prepare(self, request: Request, size: WindowSize) -> LaunchArgs:
        launch, header, native = self._prepared.get(request), request.header, self._native
        if launch is None or launch.window_size != size:
            header.slot_tokens = size.tokens
            header.lists_offset = self._rows_bytes(header, size.slots, size.slots)
            lists = size.routes * native.PUSHED_BYTES_PER_ROUTE + 4 * native.MAX_PUSHED_EXPERTS
            header.window_bytes = native.NUM_SLOTS * (header.lists_offset + self._num_ranks * lists)
            launch = self._prepared[request] = self._launch_args(request, size)
        return launch

    def check(self, timeout: float) -> None:
        self._channel.complete(keep=0)
        super().check(timeout)

    def is_idle(self) -> bool:
        self._channel.complete(keep=0)
        return super().is_idle()

    def release(self) -> bool:
        self._channel.complete(keep=0)
        return super().release()

    def leave(self, failing: bool) -> None:
        self._channel.drop_pending()
        super().leave(failing)
