"""The intranode step on our kernels: normal mode among a node's ranks, with each route's row given.

To the kernels each rank of the node holds one expert. A chunk's rows are not staged: they land in
an area that the node's ranks have mapped, and are pulled from there. base.py has the letters.
"""

import time
import weakref
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ep_layers import _torch_internals as internals
from ep_layers.errors import EPError
from ep_layers.kernels import launch_args
from ep_layers.kernels.launch_args import (
    AreaArgs,
    CombineArgs,
    DispatchArgs,
    LaunchSettings,
    OutputArgs,
    PlanArgs,
)
from ep_layers.plan import Dispatched
from ep_layers.transport.all_to_all.message_plan import CombineInputs
from ep_layers.transport.base import Combined, Request
from ep_layers.transport.forwarding.watch import Watch
from ep_layers.transport.group.rendezvous import Rendezvous
from ep_layers.transport.hardware.topology import Gpu, refuse_capture
from ep_layers.transport.header import Header, Operation
from ep_layers.transport.peer.channel import Channel, LaunchArgs, WindowSize
from ep_layers.transport.peer.inflight import (
    InFlightTensors,
    address,
    current_stream,
    new_on_current_gpu,
    packed,
)
from ep_layers.transport.peer.lending import LendingTransport
from ep_layers.transport.peer.window import Blocks, CannotMap, Peers
from ep_layers.transport.stats import INTRANODE, direction_of

T = TypeVar("T")

# A kernel would blame a rank of its node that only waits for another node. So the Watch goes first.
_WATCH_SECONDS = 20.0
_POLL_SECONDS = 1e-4
_NO_WINDOW = WindowSize(0, 0, 0)
_GATHERING = Header(Operation.COUNT, plan=-1).pack()  # unlike any other intranode step's


class CudaStep(NamedTuple):
    """One chunk's plan within the node."""

    memory: Tensor
    args: PlanArgs
    size: WindowSize
    is_beside_network: bool  # another chunk's message may run at the same time


class LocalSettings(NamedTuple):
    """What the kernels of one request share."""

    all_blocks: LaunchSettings
    beside_network: LaunchSettings
    one_block: LaunchSettings
    gathering: LaunchSettings
    totals: int
    inner: Request  # of its intranode steps


class _NodeChannel(Channel):
    """Errors are those of the opening and of the Watch, which know all nodes."""

    may_cross = False
    unit = "the intranode step"

    def __init__(self, peers: Peers, device: torch.device, timeout: float, watch: Watch) -> None:
        self._watch = watch
        self.areas: list[Blocks] = []  # each larger than the one before
        self.keeps_areas = False
        super().__init__(peers, device, timeout)
        watch.guard_kernels(self._mailbox)

    def add_area(self, num_bytes: int, timeout: float) -> None:
        """All ranks have waited for the same opening, or are connecting, so none uses an area."""
        if self.areas:
            self._peers.rendezvous.purpose = "the growing of the window"
            growth = 2 if self.keeps_areas else self.growth
            num_bytes = max(num_bytes, int(growth * self.areas[-1].block_bytes))
        area = self._map(num_bytes, timeout)
        while self.areas and not self.keeps_areas:
            self.areas.pop().release()
        self.areas.append(area)

    def count_call(self, timeout: float) -> int:
        return 0  # the Watch counts whole calls

    def raise_if_missing(self, timeout: float) -> None:
        self._watch.raise_if_halted()

    def take_error(self) -> None:
        return None

    def check(self, timeout: float) -> None:
        while not self.is_idle():
            self._watch.raise_if_halted()
            time.sleep(_POLL_SECONDS)
        super().check(timeout)
        super().raise_if_missing(timeout)

    def finishing(self) -> Callable[[], bool]:
        return (lambda: True) if self.is_idle() and not self.has_graphs() else self._is_finished()

    def _map(self, num_bytes: int, timeout: float) -> Blocks:
        with self._watch.paused():
            return super()._map(num_bytes, timeout)

    def _release_resources(self) -> None:
        while self.areas:
            self.areas.pop().release()
        super()._release_resources()


class CudaIntranode(LendingTransport):
    _first_counter = INTRANODE
    _channel: _NodeChannel
    _queued: InFlightTensors | None = None  # of the operation that `queue` is running

    def __init__(
        self,
        rendezvous: Rendezvous,
        device: torch.device,
        gpus: list[Gpu],
        timeout: float,
        node: list[int],
        watch: Watch,
    ) -> None:
        self._watch, self.place = watch, node.index(rendezvous.group.rank)
        super().__init__(rendezvous, device, gpus, timeout, node)
        self._default_sms = gpus[self._rank]["link_sms"]
        self._most_waiting_sms = self._max_sms  # all ranks have come to the opening by then
        self._settings = weakref.WeakKeyDictionary[Request, LocalSettings]()
        self.launcher, native = self._channel.launcher, self._native
        self.num_state_words, self.failed_word = native.state_words(0, 0), native.FAILED_WORD

    def _connect(self, peers: Peers, timeout: float) -> _NodeChannel:
        return _NodeChannel(peers, self.device, timeout, self._watch)

    @property
    def window_bytes(self) -> int:
        return self._channel.window_bytes + sum(area.block_bytes for area in self._channel.areas)

    def keep_areas(self) -> None:
        """A graph has an area's address, and a rank that runs its calls must use the same area."""
        self._channel.keeps_areas = True

    def area(self, num_bytes: int, timeout: float) -> AreaArgs:
        """The first that is large enough. Every rank asks for the same sizes."""
        channel = self._channel
        for area in channel.areas:
            if area.block_bytes >= num_bytes:
                return AreaArgs(area.address, area.block_bytes)
        refuse_capture("growing the window")
        is_first = not channel.areas
        try:
            channel.add_area(num_bytes, timeout)
        except CannotMap as error:
            if is_first:
                raise
            raise EPError(f"the window cannot grow to {num_bytes} bytes: {error}") from None
        return self.area(num_bytes, timeout)

    def finishing(self) -> Callable[[], bool]:
        """A function that says whether all kernels have ended."""
        return self._channel.finishing()

    # Streams. A blocking call stays on the caller's. Either way, the device is current in a call.

    def raw_stream(self) -> int:
        return internals.raw_stream(self.device.index)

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
            with torch.cuda.stream(stream):
                result = job()
        except BaseException:
            tensors.origin.wait_stream(stream)  # or a capture could not end
            raise
        finally:
            self._queued = None
        hook = self._channel.hook(tensors, result, blocking=False)

        def wait() -> T:
            for tensor in _tensors_of(result):  # the small ones belong to the channel's stream
                tensor.record_stream(current_stream(self.device))
            return hook()

        return wait

    def new_result(self, shape: tuple[int, ...], *, dtype: torch.dtype) -> Tensor:
        """A tensor for the caller."""
        if (queued := self._queued) is None:
            return new_on_current_gpu(shape, dtype)
        with torch.cuda.stream(queued.origin):
            tensor = queued.new(shape, dtype)
        # Its memory may have been in use there, and deterministic mode may fill it there.
        self._channel.stream.wait_stream(queued.origin)
        return tensor

    # The steps.

    def new_step(
        self, num_tokens: int, top_k: int, max_tokens: int, num_rows: int, is_beside_network: bool
    ) -> CudaStep:
        """Room for the plan of a chunk of M tokens. `max_tokens` bounds M on all ranks."""
        num_ranks = self._num_ranks
        size = WindowSize(max_tokens, max_tokens * min(top_k, num_ranks - 1), max_tokens * top_k)
        num_visits = min(num_rows, num_ranks * size.tokens)
        num_routes = min(num_rows, num_ranks * size.routes)
        # First come 16 bytes for the count and the offset of the one expert.
        num_words = 4 + self._native.state_words(num_tokens * top_k, 1)
        num_words += -num_words % 4
        memory = new_on_current_gpu(
            (num_words + self._native.list_words(num_visits, num_routes),), torch.int32
        )
        args = launch_args.plan_args(
            state=memory.data_ptr() + 16,
            num_tokens=num_tokens,
            top_k=top_k,
            num_local_experts=1,
            alignment=1,
            lists=memory.data_ptr() + 4 * num_words,
            num_visits=num_visits,
            num_routes=num_routes,
        )
        return CudaStep(memory, args, size, is_beside_network)

    def spread(
        self,
        request: Request,
        step: CudaStep,
        landed: AreaArgs,
        output: OutputArgs,
        records: Tensor | None,
    ) -> None:
        """Take the M rows that have landed to their places. With `records`, it makes the plan."""
        plan, routing = step.args, None
        if records is not None:
            routing = launch_args.routing_args(
                ids=0,
                ids_are_int64=False,
                weights=0,
                tokens_per_expert=plan.state - 16,
                offsets=plan.state - 8,
                records=records.data_ptr(),
                record_words=records.shape[1] // 4,
            )
        x = landed.base + self.place * landed.stride
        args = launch_args.dispatch_args(plan, routing, x, output, staged=landed)
        self._run(request, step, args)

    def collect(self, request: Request, step: CudaStep, inputs: CombineInputs) -> Combined:
        """Transport.combine within the node, of packed inputs: sums [M, H] and values [M, K]."""
        (rows, weights, values), plan, outer = inputs, step.args, request.header
        y = route_values = None
        if rows is not None:
            y = new_on_current_gpu((plan.num_tokens, outer.hidden), rows.dtype)
        if values is not None:
            route_values = new_on_current_gpu((plan.num_tokens, plan.top_k), values.dtype)
        args = launch_args.combine_args(
            plan=plan,
            rows=address(rows),
            weights=address(weights),
            y=address(y),
            has_values=values is not None,
            values=address(values),
            route_values=address(route_values),
        )
        self._run(request, step, args)
        return Combined(y, route_values)

    def skip_step(self, request: Request) -> None:
        """Fail the step that the node's other ranks have queued, if any."""
        self.refuse(request.with_header(Header(request.header.operation, refusal=-1)), True)

    def weigh(
        self, plan: PlanArgs, grad: Tensor, rows: Tensor | None, weights: Tensor
    ) -> Tensor | None:
        return self._weight_grad(plan, grad, rows, weights)

    def settings(self, request: Request) -> LocalSettings:
        if (found := self._settings.get(request)) is None:
            outer, beside = request.header, self._launch_args(request).settings
            inner = Header(
                hidden=outer.hidden,
                dtype=outer.dtype,
                encoding=outer.encoding,
                num_experts=self._num_ranks,
            )
            single = beside._replace(num_sms=1)
            found = self._settings[request] = LocalSettings(
                all_blocks=beside._replace(num_sms=self.pick_num_sms(request.options.num_sms)),
                beside_network=beside,
                one_block=single,
                gathering=single._replace(header=_GATHERING),
                totals=request.stats.address(direction_of(outer)),
                inner=request.with_header(inner),
            )
        return found

    def _run(self, request: Request, step: CudaStep, args: DispatchArgs | CombineArgs) -> None:
        """A request's steps share a header, and all go the same way."""
        channel, local = self._channel, self.settings(request)
        header = local.inner.header
        header.operation = Operation.COMBINE if type(args) is CombineArgs else Operation.DISPATCH
        header.num_tokens, header.top_k = step.args.num_tokens, step.args.top_k
        usual = self._prepare(local.inner, step.size)
        blocks = local.beside_network if step.is_beside_network else local.all_blocks
        settings = LaunchSettings(header.pack(), blocks.num_sms, *usual.settings[2:])
        launch = LaunchArgs(settings, *usual[1:])
        channel.open(args, launch, self.raw_stream(), True, channel.both_steps)

    def _launch_args(self, request: Request, size: WindowSize = _NO_WINDOW) -> LaunchArgs:
        """It leaves room for the network's kernel, which must fit where ranks share a GPU."""
        launch = super()._launch_args(request, size)
        settings = launch.settings._replace(
            num_sms=min(launch.settings.num_sms, max(1, self._max_sms // 2)),
            timeout=launch.settings.timeout + _WATCH_SECONDS,
        )
        return launch._replace(settings=settings)


def _tensors_of(result: object) -> list[Tensor]:
    if isinstance(result, Dispatched):
        result = tuple(vars(result).values())
    parts = result if isinstance(result, tuple) else (result,)
    return [part for part in parts if isinstance(part, Tensor) and part.is_cuda]
