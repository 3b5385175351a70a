"""The forwarding transport: a pipeline of chunks over the network and the node's links.

    dispatch   x ──pack══network══▶ relay ══spread══▶ each of its rows in that node
    combine    rows ══collect══▶ one sum at the relay ══network══▶ source ──sum──▶ y

Counts travel first, so that a sender knows each route's final row. forwarding/planning.py has the
letters. Every rank queues the same steps in the same order, and no step needs a later one of
another rank, so the pipeline is also safe where a launch blocks.
"""

import contextlib
import functools
import itertools
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_layers.plan import Dispatched, weight_dtype
from ep_layers.transport import fp8
from ep_layers.transport.all_to_all.communicator import Communicator
from ep_layers.transport.all_to_all.lending import MessageLender
from ep_layers.transport.all_to_all.message_plan import CombineInputs, MessagePlan, NewDispatch
from ep_layers.transport.base import Combined, Request
from ep_layers.transport.forwarding.chunks import cut
from ep_layers.transport.forwarding.intranode import Intranode, Landing
from ep_layers.transport.forwarding.intranode_cpu import CpuIntranode
from ep_layers.transport.forwarding.intranode_cuda import CudaIntranode
from ep_layers.transport.forwarding.kernel_planning import KernelPlanner, load_kernels
from ep_layers.transport.forwarding.planning import Planner
from ep_layers.transport.forwarding.rails import RailMap
from ep_layers.transport.group.rendezvous import Rendezvous
from ep_layers.transport.hardware.topology import Gpu
from ep_layers.transport.header import DTYPES, Header
from ep_layers.transport.lending import Holdings, Own
from ep_layers.transport.peer.inflight import packed

T = TypeVar("T")


class _TokenChunk(NamedTuple):
    own: slice  # this rank's tokens in it
    sends: list[int]  # [n]
    receives: list[int]  # [n]
    tokens: Tensor  # its part of Placed.tokens


class _ForwardingTables(NamedTuple):
    chunks: list[_TokenChunk]
    plans: list[object]  # the intranode plan of each chunk
    segments: object
    slots: Tensor
    terms: Tensor


def _pipeline(started: Iterable[Callable[[], None]]) -> None:
    """Finish each chunk once the next has started, so that two are in flight."""
    previous = None
    for finish in itertools.chain(started, [None]):
        if previous is not None:
            previous()
        previous = finish


def _bytes_in_flight(header: Header, chunks: list[_TokenChunk]) -> int:
    rows = sorted(sum(chunk.sends) + sum(chunk.receives) for chunk in chunks)[-2:]
    return sum(rows) * header.hidden * (1 if header.encoding else header.row_dtype.itemsize)


def kind_of(nodes: list[list[int]]) -> str:
    return f"forwarding {zlib.crc32(repr(nodes).encode())}"


class ForwardingTransport(MessageLender[_ForwardingTables]):
    name = "forwarding"
    _defers = False

    def __init__(
        self, rendezvous: Rendezvous, device: torch.device, nodes: list[list[int]], timeout: float
    ) -> None:
        on_gpu = device.type == "cuda"
        if on_gpu:
            load_kernels(rendezvous, device, timeout)
        self.kind, self._nodes = kind_of(nodes), sorted(map(sorted, nodes))
        self._map = RailMap(nodes, rendezvous.group.rank, device)
        self._routes_to_all = self._map.routes_to_all()
        super().__init__(
            rendezvous, device, Communicator(rendezvous, device, timeout, self._map.relays)
        )
        self._planner = (KernelPlanner if on_gpu else Planner)(self._map, self._pending)
        self._kernels: CudaIntranode | None = None
        self._intranode: Intranode[Any, Any] = CpuIntranode(self._communicator, self._map.node)

    def map_node(self, rendezvous: Rendezvous, gpus: list[Gpu], timeout: float) -> None:
        """On GPUs, for every new Dispatcher: the window goes with the last one, on any rank."""
        numbers = rendezvous.exchange(self._kernels and self._kernels.number, timeout)
        if None in numbers or len(set(numbers)) > 1:
            self.release()
            node, wait_for_network = self._map.node, self._communicator.synchronize
            self._intranode = self._kernels = CudaIntranode(
                rendezvous, self.device, gpus, timeout, node, wait_for_network
            )

    @property
    def window_bytes(self) -> int:
        return 0 if self._kernels is None else self._kernels.window_bytes

    def pick_num_sms(self, requested: int | None) -> int | None:
        return None if self._kernels is None else self._kernels.pick_num_sms(requested)

    def release(self) -> bool:
        if self._kernels is not None and self._kernels.release():
            self._kernels = None
        return super().release()

    def leave(self, failing: bool) -> None:
        super().leave(failing)  # first, since our kernels may be queued behind NCCL's
        if self._kernels is not None:
            self._kernels.leave(failing)

    def _start(
        self, begin: Callable[[], Callable[[], T]], *inputs: Tensor | None
    ) -> Callable[[], T]:
        if self._kernels is None:
            return super()._start(begin)
        return self._kernels.queue(lambda: begin()(), [t for t in inputs if t is not None])

    def _synchronize(self, timeout: float) -> None:
        try:
            super()._synchronize(timeout)
        finally:  # a lost host may also show as a CUDA error
            if self._kernels is not None:
                self._kernels.raise_if_missing(timeout)

    def _steps(self, num_bytes: int, last: bool = True) -> contextlib.AbstractContextManager[None]:
        """Around the kernels' steps, which allocate about `num_bytes`."""
        if self._kernels is None:
            return contextlib.nullcontext()
        return self._communicator.commit(num_bytes, last=last)

    def _to_relays(
        self, rows: Tensor, sends: list[int], receives: list[int]
    ) -> Callable[[], Tensor]:
        return self._communicator.exchange(rows, self._map.relays, sends, receives)

    def _share(self, request: Request, message: Tensor, reports: Tensor) -> Tensor:
        """Send each node its row of `message`, and fill `reports` with every rank's to this one.

        A row crosses the network once, as a token does. Returns those that this rank has relayed.
        `reports` starts as zeros, which read as a bad id if the node fails, so no row is sent.
        """
        ones = [1] * len(self._map.relays)
        relayed = self._to_relays(message, ones, ones)()
        header = Header(hidden=2 * message.shape[1], dtype=DTYPES.index(torch.float32))
        _, spread = self._intranode.plan(request, self._routes_to_all, len(ones), len(reports))
        wire, landing = relayed.view(torch.float32), Landing(reports.view(torch.float32))
        spread(request.with_header(header), wire, landing)
        return relayed

    def _dispatch(self, request: Request, new: NewDispatch) -> Callable[[], Dispatched]:
        header, intranode, planner = request.header, self._intranode, self._planner
        num_nodes, top_k = len(self._map.relays), new.ids.shape[1]
        row_bytes = header.hidden * header.row_dtype.itemsize
        shape = cut(new.max_tokens, row_bytes, top_k, num_nodes, len(self._map.node))
        num_chunks, chunk_tokens = shape
        counted = planner.count(request, new.ids, shape)
        with self._steps(0, last=False):
            relayed = self._share(request, counted.message, counted.reports)
        placed = planner.place(request, counted, new.weights, relayed, intranode.state_format)

        if placed.summary is None:
            num_rows, counts_cpu = header.max_recv_rows, None
            sends = receives = [[chunk_tokens] * num_nodes] * num_chunks
        else:
            num_rows, counts_cpu, sizes = self._read(request, placed.summary)
            sends, receives = sizes.view(2, num_nodes, num_chunks).mT.tolist()
        all_sends, all_receives = ([*map(sum, zip(*s, strict=True))] for s in (sends, receives))
        tokens = placed.tokens[: sum(all_sends)].split([*map(sum, sends)])
        owns = [slice(c * chunk_tokens, (c + 1) * chunk_tokens) for c in range(num_chunks)]
        chunks = list(map(_TokenChunk, owns, sends, receives, tokens))

        segments = intranode.describe(request, placed.state, num_rows)
        tables = _ForwardingTables(chunks, [], segments, placed.slots, placed.terms)
        row_weights = intranode.new_result((num_rows,), dtype=weight_dtype(header.row_dtype))
        landing = Landing(*fp8.new_rows(header, num_rows, intranode.new_result), row_weights)
        x, plan = packed(new.x), new.plan(num_rows, tables, placed.failed)
        got = Dispatched(
            landing.rows,
            row_weights,
            placed.counts,
            counts_cpu,
            placed.offsets,
            plan,
            landing.scales,
        )

        @functools.cache
        def routes_by_chunk() -> Sequence[Tensor]:  # late, so that the first rows need not wait
            arranged = planner.arrange(wait_routes(), relayed, shape)
            return arranged.split([*map(sum, receives)], dim=1)

        def start(number: int, chunk: _TokenChunk) -> Callable[[], None]:
            wait_rows = self._send_chunk(request, chunk, x)

            def finish() -> None:
                most = num_nodes * chunk_tokens
                step, spread = intranode.plan(request, routes_by_chunk()[number], most, num_rows)
                tables.plans.append(step)
                spread(request, wait_rows(), landing)

            return finish

        route_bytes = 2 * sum(all_receives) * 3 * top_k * placed.routes.element_size()
        with self._steps(route_bytes + _bytes_in_flight(header, chunks)):
            wait_routes = self._to_relays(placed.routes[: sum(all_sends)], all_sends, all_receives)
            _pipeline(itertools.starmap(start, enumerate(chunks)))
            intranode.clear_padding(request, segments, landing, new.zeroes_tail)
        return lambda: got

    def _send_chunk(self, request: Request, chunk: _TokenChunk, x: Tensor) -> Callable[[], Tensor]:
        wire = self._intranode.pack(request, x, chunk.tokens)
        return self._to_relays(wire, chunk.sends, chunk.receives)

    def _redispatch(
        self, request: Request, plan: MessagePlan, tables: _ForwardingTables, x: Tensor
    ) -> Callable[[], Tensor]:
        intranode, header, x = self._intranode, request.header, packed(x)
        landing = Landing(*fp8.new_rows(header, plan.num_rows, intranode.new_result))

        def start(chunk: _TokenChunk, step: object) -> Callable[[], None]:
            wait = self._send_chunk(request, chunk, x)
            return lambda: intranode.spread(request, step, wait(), landing)

        with self._steps(_bytes_in_flight(header, tables.chunks)):
            _pipeline(map(start, tables.chunks, tables.plans))
            intranode.clear_padding(request, tables.segments, landing, plan.request.zeroes_tail)
        return lambda: fp8.delivered(header, landing.rows, landing.scales)

    def _combine(
        self, request: Request, plan: MessagePlan, tables: _ForwardingTables, inputs: CombineInputs
    ) -> Callable[[], Combined]:
        intranode, header = self._intranode, request.header
        inputs = CombineInputs(*(None if tensor is None else packed(tensor) for tensor in inputs))
        rows, _, values = inputs
        y = route_values = None
        if rows is not None:
            y = intranode.new_result((plan.num_tokens, header.hidden), dtype=rows.dtype)
        if values is not None:
            route_values = intranode.new_result((plan.num_tokens, plan.top_k), dtype=values.dtype)

        def start(chunk: _TokenChunk, step: object) -> Callable[[], None]:
            wait_rows, wait_values = (
                None if part is None else self._to_relays(part, chunk.receives, chunk.sends)
                for part in intranode.collect(request, step, inputs)
            )

            def finish() -> None:
                own = chunk.own
                if wait_rows and y is not None:
                    intranode.sum(request, tables.segments, wait_rows(), tables.terms[own], y[own])
                if wait_values and route_values is not None:
                    returned = F.pad(wait_values(), (0, 0, 1, 0))  # zeros for "no route"
                    route_values[own] = returned.gather(0, tables.slots[own, : plan.top_k] + 1)

            return finish

        with self._steps(_bytes_in_flight(header, tables.chunks)):
            _pipeline(map(start, tables.chunks, tables.plans))
        if route_values is not None and plan.failed is not None:
            route_values.masked_fill_(plan.failed, torch.nan)
        return lambda: Combined(y, route_values)

    def _weigh(
        self, tables: _ForwardingTables, grad: Tensor, rows: Tensor | None, weights: Tensor
    ) -> Tensor | None:
        return self._intranode.weigh(tables.segments, grad, rows, weights)

    # Redundant experts. Counts go to all ranks, and weights stay within their node.

    @property
    def nodes(self) -> list[list[int]]:
        return self._nodes

    def _share_counts(self, request: Request, counts: Tensor) -> Tensor:
        message = counts.long().expand(len(self._nodes), -1)
        reports = message.new_zeros(self._group.size, len(counts))
        with self._steps(0, last=False):
            self._share(request, message, reports)
        return reports.int()

    def _lend(self, request: Request, holdings: Holdings, weights: Sequence[Own]) -> list[Tensor]:
        if self._kernels is None:
            return super()._lend(request, holdings, weights)
        with self._steps(0):
            return self._kernels.move_weights(request, holdings, weights)

    def _repay(
        self, request: Request, holdings: Holdings, grads: Sequence[tuple[Own, Tensor]]
    ) -> None:
        if self._kernels is None:
            return super()._repay(request, holdings, grads)
        with self._steps(0):
            self._kernels.move_gradients(request, holdings, grads)()
