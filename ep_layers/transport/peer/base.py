"""What both modes of the peer transport share: GPUs that map each other's memory.

This file allocates results and fills in the kernels' arguments, and makes the transfers along a
saved plan. normal.py and low_latency.py lay out the window and make the plans.
"""

import abc
import logging
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from ep_layers import kernels
from ep_layers.errors import CapacityExceeded, EPError
from ep_layers.kernels import launch_args
from ep_layers.kernels.join import LANDED, Join
from ep_layers.kernels.launch_args import (
    CombineArgs,
    DispatchArgs,
    LaunchSettings,
    PlanArgs,
    RoutingArgs,
    WeightGradArgs,
)
from ep_layers.plan import Dispatched, build
from ep_layers.transport.base import Combined, DispatchInputs, Request, Transport, TransportPlan
from ep_layers.transport.fp8 import delivered, new_rows
from ep_layers.transport.group.deadlock import LOST
from ep_layers.transport.group.rendezvous import Rendezvous
from ep_layers.transport.hardware import topology
from ep_layers.transport.hardware.topology import Gpu
from ep_layers.transport.header import DTYPES, FP8, Header, is_out_of_memory, out_of_memory
from ep_layers.transport.peer.channel import Channel, LaunchArgs, WindowSize
from ep_layers.transport.peer.inflight import InFlightTensors, address, current_stream, packed
from ep_layers.transport.peer.window import Peers
from ep_layers.transport.stats import direction_of

T = TypeVar("T")

_log = logging.getLogger("ep_layers")

_NO_PLAN = PlanArgs()
_NO_WINDOW = WindowSize(0, 0, 0)
_ALIGNMENT = 128
_LEAST_TOKENS_TO_WIDEN = 512
_LEAST_BYTES_TO_MEET = 32 << 20  # in the window. Such a transfer does not notice one more launch.
HEADER_ONLY = CombineArgs(plan=_NO_PLAN)  # a launch that only publishes a refusal


@dataclass(frozen=True, eq=False, repr=False)
class PeerPlan(TransportPlan):
    transport: "MappedTransport"
    state: Tensor  # csrc/common/layout.cuh describes both tensors
    lists: Tensor
    args: PlanArgs
    stream: torch.cuda.Stream  # on which they were allocated
    window_size: WindowSize


@dataclass(slots=True)
class NewPlan:
    """The parts of a dispatch that do not depend on N."""

    x: int
    routing: RoutingArgs
    state: Tensor
    tokens_per_expert: Tensor
    offsets: Tensor


class MappedTransport(Transport[PeerPlan]):
    name = "peer"
    _first_counter = 0
    _join: Join | None = None  # of the transfer that is being made

    def __init__(
        self,
        rendezvous: Rendezvous,
        device: torch.device,
        gpus: list[Gpu],
        timeout: float,
        node: list[int] | None = None,
    ) -> None:
        """With `node`, every rank of the group connects to the ranks of its own node only."""
        super().__init__(rendezvous.number, device)
        self._native = kernels.extension()
        node = node or list(range(len(gpus)))
        self._rank, self._num_ranks = rendezvous.group.rank, len(node)
        peers = Peers(rendezvous, node, one_host=len({gpus[rank]["host"] for rank in node}) == 1)
        self._channel = self._connect(peers, timeout)
        self.kept = self._channel.kept
        self._prepared = weakref.WeakKeyDictionary[Request, LaunchArgs]()
        self._shortage: str | None = None  # of memory, which the other ranks have yet to learn of
        # A waiting block keeps its SM, so ranks that share a GPU must fit on it side by side.
        own, properties = gpus[self._rank], torch.cuda.get_device_properties(device)
        sharers = topology.num_sharing(gpus, self._rank)
        self._max_sms = max(1, properties.multi_processor_count // sharers)
        # Waiting blocks of more SMs would keep a quarter of the GPU from the last of those ranks.
        self._most_waiting_sms = properties.multi_processor_count // max(4 * (sharers - 1), 1)
        self._default_sms = self._max_sms if self._num_ranks == 1 else own["link_sms"]

    def _connect(self, peers: Peers, timeout: float) -> Channel:
        return Channel(peers, self.device, timeout)

    @property
    def window_bytes(self) -> int:
        return self._channel.window_bytes

    def pick_num_sms(self, requested: int | None) -> int:
        return min(requested or self._default_sms, self._max_sms)

    def check(self, timeout: float) -> None:
        self._channel.check(timeout)
        if self._shortage is not None:  # the others learn of it only in the next call
            raise out_of_memory(self._rank, torch.OutOfMemoryError(self._shortage))

    def is_idle(self) -> bool:
        return self._channel.is_idle()

    def release(self) -> bool:
        if self._channel.has_graphs():
            return False
        self._channel.close()
        return True

    def leave(self, failing: bool) -> None:
        self._channel.leave(failing)

    def redispatch(
        self, request: Request, plan: PeerPlan, x: Tensor, blocking: bool
    ) -> Callable[[], Tensor]:
        try:
            tensors, launch = self._hold_plan(plan), self._prepare(request, plan.window_size)
            rows, scales = new_rows(request.header, plan.num_rows, tensors.new)
            output = launch_args.output_args(
                rows=rows.data_ptr(), scales=address(scales), zeroes_tail=plan.request.zeroes_tail
            )
            args = launch_args.dispatch_args(
                plan=plan.args, routing=None, x=tensors.hold(x), output=output
            )
            rows = delivered(request.header, rows, scales)
            args = self._leading(args, launch, tensors, blocking)
            return self._led(args, self._channel.start(args, launch, tensors, rows, blocking))
        except torch.OutOfMemoryError as error:
            self._refuse_for_memory(request, error)
        blank = new_rows(request.header, plan.num_rows, self._channel.blanks.nans)
        return lambda: delivered(request.header, *blank)

    def combine(
        self,
        request: Request,
        plan: PeerPlan,
        rows: Tensor | None,
        weights: Tensor | None,
        values: Tensor | None,
        blocking: bool,
    ) -> Callable[[], Combined]:
        try:
            tensors, launch = self._hold_plan(plan), self._prepare(request, plan.window_size)
            args, result = self._combine_args(request.header, plan, tensors, rows, weights, values)
            join = None if launch.settings.meets else self._join
            if join is not None and plan.args.by_expert:
                # The last sums cross no link, so only the user's own limit holds them back.
                summing_sms = 0 if request.options.num_sms else join.gemm_sms
                args = args._replace(finished=join.finished, summing_sms=summing_sms)
            return self._channel.start(args, launch, tensors, result, blocking)
        except torch.OutOfMemoryError as error:
            self._refuse_for_memory(request, error)
        blank = self._blank_combine(request.header, plan, values is not None)
        return lambda: blank

    def refuse(self, request: Request, blocking: bool = False) -> None:
        """Nobody calls the hook, so in low-latency mode both halves run now."""
        channel = self._channel
        tensors, launch = InFlightTensors(self.device, channel.stream), self._launch_args(request)
        channel.start(HEADER_ONLY, launch, tensors, None, blocking or channel.low_latency)

    # A dispatch that a GEMM follows.

    def _leading(
        self, args: DispatchArgs, launch: LaunchArgs, tensors: InFlightTensors, blocking: bool
    ) -> DispatchArgs:
        """A launch that only finds the window too small would set the flags too early."""
        join = self._join
        if join is None or not (blocking and args.plan.by_expert):
            return args
        if launch.window_bytes > self.window_bytes:
            return args
        join.held += tensors.inputs
        return self._widened(args, blocking)._replace(landed=join.address(LANDED))

    def _widened(self, args: DispatchArgs, blocking: bool) -> DispatchArgs:
        """Planning and staging take the SMs that the GEMM cannot use yet."""
        if self._join is None or not blocking or args.plan.num_tokens < _LEAST_TOKENS_TO_WIDEN:
            return args
        return args._replace(planning_sms=self._join.planning_sms)

    def _led(self, args: DispatchArgs, hook: T) -> T:
        """The kernel has been launched."""
        if self._join is not None:
            self._join.landed = args.landed
        return hook

    # The arguments of a launch.

    @abc.abstractmethod
    def _prepare(self, request: Request, size: WindowSize) -> LaunchArgs:
        """Lay out the window in the header, unless this request's last call had the same size."""

    def _launch_args(self, request: Request, size: WindowSize = _NO_WINDOW) -> LaunchArgs:
        options, header, stats = request.options, request.header, request.stats
        counter = self._first_counter + direction_of(header)
        num_sms = self.pick_num_sms(options.num_sms)
        settings = LaunchSettings(
            header=header.pack(),
            num_sms=num_sms,
            use_tma=options.use_tma,
            timeout=options.timeout,
            counters=stats.address(counter),
            meets=num_sms > self._most_waiting_sms and header.window_bytes >= _LEAST_BYTES_TO_MEET,
        )
        worst = options.worst_rows(self._num_ranks, header.top_k)
        may_overflow = options.max_recv_rows is not None and options.group_min_rows < worst
        return LaunchArgs(settings, size, header.window_bytes, may_overflow, stats, counter)

    def _rows_bytes(self, header: Header, num_tokens: int, num_slots: int) -> int:
        """Room for the tokens of a dispatch, and for the slots of its combine."""
        num_bytes = num_slots * header.hidden * header.row_dtype.itemsize
        if header.encoding & FP8:
            num_bytes = max(num_bytes, num_tokens * self._native.fp8_wire_bytes(header.hidden))
        return num_bytes + -num_bytes % _ALIGNMENT

    def _begin_plan(
        self, request: Request, tensors: InFlightTensors, inputs: DispatchInputs | None
    ) -> NewPlan:
        if self._shortage is not None:
            raise torch.OutOfMemoryError(self._shortage)
        header, num_local = request.header, request.options.num_experts // self._num_ranks
        x, ids, weights = inputs or (None, None, None)
        num_words = self._native.state_words(header.num_tokens * header.top_k, num_local)
        state = tensors.new((num_words,), torch.int32)
        counts = tensors.new((num_local,), torch.int64)
        offsets = tensors.new((num_local,), torch.int32)
        routing = launch_args.routing_args(
            ids=tensors.hold(ids),
            ids_are_int64=ids is not None and ids.dtype == torch.int64,
            weights=tensors.hold(weights),
            tokens_per_expert=counts.data_ptr(),
            offsets=offsets.data_ptr(),
            loads=request.stats.loads_address,
        )
        return NewPlan(tensors.hold(x), routing, state, counts, offsets)

    def _end_plan(
        self,
        request: Request,
        tensors: InFlightTensors,
        new: NewPlan,
        size: WindowSize,
        num_visits: int,
        num_routes: int,
        num_rows: int,
        may_overflow: bool,
        counts_cpu: Tensor | None = None,
    ) -> tuple[DispatchArgs, Dispatched]:
        """Allocate for what arrives here. The kernel fills the result."""
        options, header = request.options, request.header
        rows, scales = new_rows(header, num_rows, tensors.new)
        weights = tensors.new((num_rows,), torch.float32)
        by_expert = self._join is not None
        num_words = self._native.list_words(num_visits + 2 * num_rows * by_expert, num_routes)
        lists = tensors.new((num_words,), torch.int32)
        plan_args = launch_args.plan_args(
            state=new.state.data_ptr(),
            num_tokens=header.num_tokens,
            top_k=header.top_k,
            num_local_experts=options.num_experts // self._num_ranks,
            alignment=options.expert_alignment,
            lists=lists.data_ptr(),
            num_visits=num_visits,
            num_routes=num_routes,
            num_rows=num_rows,
            by_expert=by_expert,
        )
        output = launch_args.output_args(
            rows=rows.data_ptr(),
            weights=weights.data_ptr(),
            scales=0 if scales is None else scales.data_ptr(),
            # The experts may need gradients even if x does not.
            zeroes_tail=torch.is_grad_enabled() and request.zeroes_tail,
        )
        plan = build(
            PeerPlan,
            num_tokens=header.num_tokens,
            top_k=header.top_k,
            num_rows=num_rows,
            transport=self,
            request=request,
            state=new.state,
            lists=lists,
            args=plan_args,
            stream=tensors.origin,
            window_size=size,
        )
        got = build(
            Dispatched,
            tokens=rows,
            weights=weights,
            tokens_per_expert=new.tokens_per_expert,
            tokens_per_expert_cpu=counts_cpu,
            offsets=new.offsets,
            plan=plan,
            scales=scales,
        )
        args = launch_args.dispatch_args(
            plan=plan_args, routing=new.routing, x=new.x, output=output, may_overflow=may_overflow
        )
        return args, got

    def _hold_plan(self, plan: PeerPlan) -> InFlightTensors:
        """Begin a transfer along a saved plan."""
        if plan.transport is not self and plan.transport._channel.detector.verdict:
            raise EPError(LOST)  # the plan may be half written
        if self._shortage is not None or plan.args is _NO_PLAN:
            raise torch.OutOfMemoryError(self._shortage or "its dispatch found none")
        tensors = InFlightTensors(self.device, self._channel.stream)
        tensors.inputs += plan.state, plan.lists
        if tensors.origin is not plan.stream:
            plan.state.record_stream(tensors.origin)
            plan.lists.record_stream(tensors.origin)
        return tensors

    def _combine_args(
        self,
        header: Header,
        plan: PeerPlan,
        tensors: InFlightTensors,
        rows: Tensor | None,
        weights: Tensor | None,
        values: Tensor | None,
    ) -> tuple[CombineArgs, Combined]:
        y = route_values = None
        rows_at = weights_at = y_at = values_at = route_values_at = 0
        if header.hidden:
            y = tensors.new((plan.num_tokens, header.hidden), DTYPES[header.dtype])
            rows_at, weights_at, y_at = tensors.hold(rows), tensors.hold(weights), y.data_ptr()
        if values is not None:
            route_values = tensors.new((plan.num_tokens, plan.top_k), torch.float32)
            values_at, route_values_at = tensors.hold(values), route_values.data_ptr()
        args = launch_args.combine_args(
            plan=plan.args,
            rows=rows_at,
            weights=weights_at,
            y=y_at,
            has_values=values is not None,
            values=values_at,
            route_values=route_values_at,
        )
        return args, Combined(y, route_values)

    # The one kernel that needs no other rank, and is the same in both modes.

    def weigh_gradient(
        self, plan: PeerPlan, grad: Tensor, rows: Tensor | None, weights: Tensor
    ) -> Tensor | None:
        try:
            if plan.args is not _NO_PLAN and grad.is_contiguous():  # or it has been refused
                return self._weight_grad(plan.args, grad, rows, weights)
        except torch.OutOfMemoryError as error:
            self.fail_next(error)
            grad.fill_(torch.nan)
        return None if rows is None else self._channel.blanks.nans(weights.shape, weights.dtype)

    def _weight_grad(
        self, plan: PlanArgs, grad: Tensor, rows: Tensor | None, weights: Tensor
    ) -> Tensor | None:
        rows, weights = None if rows is None else packed(rows.detach()), packed(weights.detach())
        dots = None if rows is None else torch.empty_like(weights)
        args = WeightGradArgs(
            plan=plan,
            dtype=DTYPES.index(grad.dtype),
            row_bytes=grad.shape[1] * grad.element_size(),
            grad=grad.data_ptr(),
            rows=address(rows),
            weights=weights.data_ptr(),
            dots=address(dots),
        )
        self._channel.launcher.combine_weight_grad(args, current_stream(self.device).cuda_stream)
        return dots

    # Out of memory. The other ranks do not wait to learn of it, so this rank launches a refusal in
    # place of its call, returns a blank result, and raises when they do.

    def fail_next(self, error: Exception) -> None:
        if not is_out_of_memory(error):
            raise error
        self._error_for_all(error)
        self._shortage = str(error)

    def _error_for_all(self, error: Exception, raises_soon: bool = False) -> CapacityExceeded:
        """Raises `error` itself where no rank waits for this one. A capture has run nothing."""
        if self._num_ranks == 1 or torch.cuda.is_current_stream_capturing():
            raise error
        refusal = out_of_memory(self._rank, error)
        if not raises_soon:
            _log.error("%s. The call gives NaN, and check() raises this on every rank", refusal)
        return refusal

    def _memory_refusal(self, request: Request, error: Exception) -> Request:
        header = Header(request.header.operation).refused(self._error_for_all(error))
        self._shortage = None
        return request.with_header(header)

    def _refuse_for_memory(self, request: Request, error: Exception) -> None:
        self.refuse(self._memory_refusal(request, error), blocking=True)

    def _blank_dispatch(self, request: Request, num_rows: int = 0) -> Dispatched:
        """With no rows, the experts will need no memory either."""
        header, zeros = request.header, self._channel.blanks.zeros
        num_local = request.options.num_experts // self._num_ranks
        rows, scales = new_rows(header, num_rows, zeros)
        empty, stream = zeros((0,), torch.int32), current_stream(self.device)
        shape = header.num_tokens, header.top_k, num_rows
        plan = PeerPlan(*shape, self, request, empty, empty, _NO_PLAN, stream, _NO_WINDOW)
        counts, offsets = zeros((num_local,), torch.int64), zeros((num_local,), torch.int32)
        weights = zeros((num_rows,), torch.float32)
        return Dispatched(rows, weights, counts, None, offsets, plan, scales)

    def _blank_combine(self, header: Header, plan: PeerPlan, has_values: bool) -> Combined:
        nans, num_tokens = self._channel.blanks.nans, plan.num_tokens
        y = nans((num_tokens, header.hidden), header.row_dtype) if header.hidden else None
        return Combined(y, nans((num_tokens, plan.top_k), torch.float32) if has_values else None)
