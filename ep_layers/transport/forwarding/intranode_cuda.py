"""The intranode step on our kernels: normal mode among a node's ranks, with each route's row given.

To the kernels each rank of the node holds one expert. Everything runs on the channel's stream.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ep_layers.kernels.launch_args import (
    CombineArgs,
    DispatchArgs,
    ForwardingArgs,
    OutputArgs,
    PlanArgs,
    RoutingArgs,
)
from ep_layers.plan import Dispatched
from ep_layers.transport.all_to_all.message_plan import CombineInputs
from ep_layers.transport.base import Combined, Request
from ep_layers.transport.forwarding.intranode import Landing, Spread, StateFormat
from ep_layers.transport.group.rendezvous import Rendezvous
from ep_layers.transport.hardware.topology import Gpu, refuse_capture
from ep_layers.transport.header import DTYPES, IS_CAST, Header, Operation
from ep_layers.transport.peer.base import PeerPlan
from ep_layers.transport.peer.channel import LaunchArgs, WindowSize
from ep_layers.transport.peer.inflight import InFlightTensors, address, current_stream, packed
from ep_layers.transport.peer.lending import LendingTransport
from ep_layers.transport.stats import INTRANODE

T = TypeVar("T")


class CudaSegments(NamedTuple):
    """A plan that has only its state and its segments."""

    state: Tensor
    plan: PlanArgs


class CudaIntranode(LendingTransport):
    _first_counter = INTRANODE
    _queued: InFlightTensors  # of the operation that is being queued

    def __init__(
        self,
        rendezvous: Rendezvous,
        device: torch.device,
        gpus: list[Gpu],
        timeout: float,
        node: list[int],
        wait_for_network: Callable[[float], None],  # takes a timeout
    ) -> None:
        super().__init__(rendezvous, device, gpus, timeout, node)
        self._wait_for_network = wait_for_network
        self._channel.unit, self._channel.may_cross = "the intranode step", False
        # NCCL's kernels run beside ours, and must fit where ranks share a GPU.
        self._default_sms, self._max_sms = gpus[self._rank]["link_sms"], max(1, self._max_sms // 2)
        self._most_waiting_sms = self._max_sms

    def queue(self, job: Callable[[], T], inputs: list[Tensor]) -> Callable[[], T]:
        """Run `job` on the channel's stream, behind the caller's. Returns its hook."""
        stream = self._channel.stream
        self._queued = tensors = InFlightTensors(self.device, stream)
        tensors.inputs += inputs
        for tensor in inputs:
            if type(tensor) is not Tensor:  # a collective's result is waited for on its first use
                packed(tensor)
        stream.wait_stream(tensors.origin)
        try:
            with torch.cuda.stream(stream), torch.autocast("cuda", enabled=False), torch.no_grad():
                result = job()
        except BaseException:
            tensors.origin.wait_stream(stream)  # or a capture could not end
            raise
        finally:
            del self._queued
        hook = self._channel.hook(tensors, result, blocking=False)

        def wait() -> T:
            for tensor in _tensors_of(result):  # the small ones belong to the channel's stream
                tensor.record_stream(current_stream(self.device))
            return hook()

        return wait

    def raise_if_missing(self, timeout: float) -> None:
        self._channel.raise_if_missing(timeout)

    def new_result(self, shape: tuple[int, ...], *, dtype: torch.dtype) -> Tensor:
        with torch.cuda.stream(self._queued.origin):
            tensor = self._queued.new(shape, dtype)
        # Its memory may have been in use there, and deterministic mode may fill it there.
        self._channel.stream.wait_stream(self._queued.origin)
        return tensor

    @property
    def state_format(self) -> StateFormat:
        return StateFormat(self._native.state_words(0, 0), self._native.FAILED_WORD)

    def describe(self, request: Request, state: Tensor, num_rows: int) -> CudaSegments:
        plan = PlanArgs(
            state=state.data_ptr(),
            num_local_experts=(len(state) - self.state_format.num_words) // 2,
            alignment=request.options.expert_alignment,
            num_rows=num_rows,
        )
        return CudaSegments(state, plan)

    def clear_padding(
        self, request: Request, segments: CudaSegments, landing: Landing, tail: bool
    ) -> None:
        step, output = self._native.ForwardingStep.CLEAR_PADDING, _output(landing, tail)
        self._run_local(
            request, ForwardingArgs(segments.plan, step, input=0, index=0, output=output)
        )

    def pack(self, request: Request, x: Tensor, tokens: Tensor) -> Tensor:
        native, hidden = self._native, request.header.hidden
        if request.header.encoding:
            wire = x.new_empty(len(tokens), native.fp8_wire_bytes(hidden), dtype=torch.uint8)
        else:
            wire = x.new_empty(len(tokens), hidden)
        if len(tokens) and len(x):
            args = ForwardingArgs(
                plan=PlanArgs(num_tokens=len(tokens), top_k=1, alignment=1),
                step=native.ForwardingStep.PACK,
                input=x.data_ptr(),
                index=tokens.data_ptr(),
                output=OutputArgs(rows=wire.data_ptr()),
            )
            self._run_local(request, args)
        return wire

    def plan(
        self, request: Request, routes: Tensor, max_tokens: int, num_rows: int
    ) -> tuple[PeerPlan, Spread]:
        num_ranks, (_, num_tokens, top_k) = self._num_ranks, routes.shape
        size = WindowSize(max_tokens, max_tokens * min(top_k, num_ranks - 1), max_tokens * top_k)
        num_visits = min(num_rows, num_ranks * size.tokens)
        num_routes = min(num_rows, num_ranks * size.routes)
        state = routes.new_empty(self._native.state_words(num_tokens * top_k, 1))
        lists = routes.new_empty(self._native.list_words(num_visits, num_routes))
        args = PlanArgs(
            state=state.data_ptr(),
            num_tokens=num_tokens,
            top_k=top_k,
            num_local_experts=1,
            alignment=1,
            lists=lists.data_ptr(),
            num_visits=num_visits,
            num_routes=num_routes,
        )
        stream = current_stream(self.device)
        plan = PeerPlan(num_tokens, top_k, 0, self, request, state, lists, args, stream, size)

        def spread(request: Request, wire: Tensor, landing: Landing) -> None:
            places, rows, weights = routes
            # The kernel counts the routes that it gets, and stores every weight.
            count, offset = routes.new_empty(2, dtype=torch.int64)
            if landing.weights is None:
                landing = landing._replace(weights=wire.new_empty(num_rows, dtype=torch.float32))
            routing = RoutingArgs(
                ids=places.data_ptr(),
                ids_are_int64=False,
                weights=weights.data_ptr(),
                tokens_per_expert=count.data_ptr(),
                offsets=offset.data_ptr(),
                rows=rows.data_ptr(),
            )
            self.spread(request, plan, wire, landing, routing)

        return plan, spread

    def spread(
        self,
        request: Request,
        plan: PeerPlan,
        wire: Tensor,
        landing: Landing,
        routing: RoutingArgs | None = None,
    ) -> None:
        outer, tensors = request.header, self._hold_plan(plan)
        inner = Header(
            Operation.DISPATCH,
            hidden=outer.hidden,
            dtype=outer.dtype,
            encoding=outer.encoding and outer.encoding | IS_CAST,
            num_experts=self._num_ranks,
            num_tokens=plan.num_tokens,
            top_k=plan.top_k,
        )
        args = DispatchArgs(plan.args, routing, x=wire.data_ptr(), output=_output(landing))
        self._run(args, self._prepare(request.with_header(inner), plan.window_size), tensors)

    def collect(self, request: Request, plan: PeerPlan, inputs: CombineInputs) -> Combined:
        inner = Header(Operation.COMBINE, hidden=request.header.hidden, dtype=request.header.dtype)
        tensors = self._hold_plan(plan)
        args, result = self._combine_args(inner, plan, tensors, *inputs)
        self._run(args, self._prepare(request.with_header(inner), plan.window_size), tensors)
        return result

    def sum(
        self, request: Request, segments: CudaSegments, returned: Tensor, terms: Tensor, y: Tensor
    ) -> None:
        if len(y):
            state, (num_tokens, top_k) = segments.plan.state, terms.shape
            args = ForwardingArgs(
                plan=PlanArgs(state=state, num_tokens=num_tokens, top_k=top_k, alignment=1),
                step=self._native.ForwardingStep.SUM,
                input=returned.data_ptr(),
                index=terms.data_ptr(),
                output=OutputArgs(rows=y.data_ptr()),
            )
            header = Header(hidden=y.shape[1], dtype=DTYPES.index(y.dtype))
            self._run_local(request.with_header(header), args)

    def weigh(
        self, segments: CudaSegments, grad: Tensor, rows: Tensor | None, weights: Tensor
    ) -> Tensor | None:
        segments.state.record_stream(current_stream(self.device))
        return self._weight_grad(segments.plan, grad, rows, weights)

    def _run(
        self, args: DispatchArgs | CombineArgs, launch: LaunchArgs, tensors: InFlightTensors
    ) -> None:
        self._await_network(launch)
        self._channel.start(args, launch, tensors, None, blocking=True)

    def _await_network(self, launch: LaunchArgs) -> None:
        if launch.window_bytes > self.window_bytes:
            # The host is about to wait for a kernel, whose own deadline starts only after NCCL's.
            refuse_capture("growing the window")
            with launch.stats.blocked:
                self._wait_for_network(launch.settings.timeout)

    def _run_local(self, request: Request, args: ForwardingArgs) -> None:
        """Launch a kernel that needs no other rank."""
        channel, settings = self._channel, self._launch_args(request).settings
        channel.launcher.forwarding(args, settings, channel.stream.cuda_stream)


def _output(landing: Landing, zeroes_tail: bool = False) -> OutputArgs:
    return OutputArgs(
        rows=landing.rows.data_ptr(),
        weights=address(landing.weights),
        scales=address(landing.scales),
        zeroes_tail=zeroes_tail,
    )


def _tensors_of(result: object) -> list[Tensor]:
    if isinstance(result, Dispatched):
        result = tuple(vars(result).values())
    parts = result if isinstance(result, tuple) else (result,)
    return [part for part in parts if isinstance(part, Tensor) and part.is_cuda]
