"""Forwarding on GPUs: the steps of each operation. base.py describes the pipeline."""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ep_layers import kernels
from ep_layers.kernels import launch_args
from ep_layers.kernels.launch_args import AreaArgs, ForwardingArgs, OutputArgs, PlanArgs
from ep_layers.plan import Dispatched, build
from ep_layers.transport import fp8
from ep_layers.transport.all_to_all.message_plan import CombineInputs, MessagePlan, NewDispatch
from ep_layers.transport.base import Combined, Request
from ep_layers.transport.forwarding.base import (
    Landing,
    TokenChunk,
    list_chunks,
    pipeline,
    static_chunks,
)
from ep_layers.transport.forwarding.chunks import LANDING_SLOTS, Cut, cut, route_bytes, top_k_of
from ep_layers.transport.forwarding.cuda_calls import SIZES_AT_A_TIME, CudaCalls, OpeningFailed
from ep_layers.transport.forwarding.intranode_cuda import CudaStep
from ep_layers.transport.forwarding.kernel_planning import (
    CountedOnGpu,
    KernelPlanner,
    Lists,
    PlacedOnGpu,
)
from ep_layers.transport.forwarding.network import Part
from ep_layers.transport.forwarding.opening import Frame, Stance, Way
from ep_layers.transport.forwarding.planning import State
from ep_layers.transport.group.rendezvous import Rendezvous
from ep_layers.transport.header import Header, diagnose
from ep_layers.transport.lending import Holdings, Own
from ep_layers.transport.peer.inflight import address, current_stream, new_on_current_gpu, packed

_ALIGNMENT = 128


@dataclass(slots=True, weakref_slot=True)
class _Tables:
    number: int  # Frame.plan
    cut: Cut  # the most of any rank
    chunks: list[TokenChunk]
    steps: list[CudaStep]
    state: Tensor
    segments: PlanArgs  # a plan that has only that state
    lists: Lists
    stream: torch.cuda.Stream  # on which they were allocated


class _Planned(NamedTuple):
    placed: PlacedOnGpu
    state: Tensor
    number: int
    cut: Cut
    chunks: list[TokenChunk]
    num_rows: int
    record_bytes: int
    landing: Landing | None  # None: it can wait until the first chunk has left


def _aligned(num_bytes: int) -> int:
    return num_bytes + -num_bytes % _ALIGNMENT


def _row_type(request: Request) -> tuple[int, int]:
    return request.header.hidden, request.header.dtype


class CudaForwarding(CudaCalls[_Tables]):
    def __init__(
        self, rendezvous: Rendezvous, device: torch.device, nodes: list[list[int]], timeout: float
    ) -> None:
        super().__init__(rendezvous, device, nodes, timeout)
        self._native = kernels.extension()
        self._planner = KernelPlanner(self._map, self._pending)
        self._plans = weakref.WeakValueDictionary[int, _Tables]()

    def _chunks_of(self, frame: Frame) -> list[TokenChunk] | None:
        if not frame.plan:
            return static_chunks(Cut(frame.num_chunks, frame.chunk_tokens), len(self._nodes))
        return tables.chunks if (tables := self._plans.get(frame.plan)) else None

    def _dispatch(self, request: Request, new: NewDispatch) -> Callable[[], Dispatched]:
        options, x = request.options, packed(new.x)
        planned = (self._plan_static if options.static else self._plan_dynamic)(request, new)
        placed, state, number, shape, chunks, num_rows, record_bytes, landing = planned
        segments = launch_args.plan_args(
            state=state.data_ptr(),
            num_local_experts=options.num_experts // self._group.size,
            alignment=options.expert_alignment,
            num_rows=num_rows,
        )
        stream = current_stream(self.device)
        tables = _Tables(number, shape, chunks, [], state, segments, placed.lists, stream)
        deliver = self._send_out(request, tables, x, placed.records, record_bytes)
        rows, scales, weights = landing or self._new_landing(request.header, num_rows)
        addresses = rows.data_ptr(), address(weights), address(scales)
        deliver(launch_args.output_args(*addresses))
        self._close(request, segments, launch_args.output_args(*addresses, new.zeroes_tail))
        counts_cpu = None
        if placed.summary is not None:
            self._plans[number], counts_cpu = tables, placed.summary.counts()
        got = build(
            Dispatched,
            tokens=rows,
            weights=weights,
            tokens_per_expert=placed.counts,
            tokens_per_expert_cpu=counts_cpu,
            offsets=placed.offsets,
            plan=new.plan(segments.num_rows, tables, None),
            scales=scales,
        )
        return lambda: got

    def _plan_static(self, request: Request, new: NewDispatch) -> _Planned:
        header, shape = request.header, self._cut(request, new)
        counted = self._planner.count(request, new.ids, shape, 0)
        landing = self._new_landing(header, header.max_recv_rows)
        chunks = static_chunks(shape, len(self._nodes))
        frame = Frame(Way.OUT, 0, *shape, *self._widths(header, counted))
        self._reserve(chunks, frame)
        placed, state = self._place(request, new, counted, frame, None)
        if placed is None:
            raise OpeningFailed
        return _Planned(
            placed, state, 0, shape, chunks, header.max_recv_rows, frame.extra_bytes, landing
        )

    def _plan_dynamic(self, request: Request, new: NewDispatch) -> _Planned:
        """Each rank cuts its own tokens, and sends empty chunks after its last."""
        header, openings, num_sizes = request.header, self._openings, 0
        while True:
            own = self._cut(request, new)
            num_sizes = max(num_sizes, own.num_chunks + -own.num_chunks % SIZES_AT_A_TIME)
            counted = self._planner.count(request, new.ids, own, num_sizes)
            frame = Frame(Way.OUT, 0, 0, 0, *self._widths(header, counted))
            placed, state = self._place(request, new, counted, frame, Stance.RAISES)
            if placed is not None:
                break
            if openings.has_earlier_error() or diagnose(self._watch.headers()):
                raise OpeningFailed
            # The ranks differ in K or in W, and try again with the largest.
            openings.close(calls=0)
            frames = openings.frames()
            new = new.widened(top_k_of(max(each.extra_bytes for each in frames)))
            num_sizes += max(each.report_words for each in frames) - frame.report_words

        summary = placed.summary
        assert summary is not None
        if summary.has_error and (error := self._pending.take()):  # all ranks have seen it
            raise error
        self._pending.found_none()
        shape = openings.longest_cut()
        chunks = list_chunks(own.chunk_tokens, *summary.sizes(shape.num_chunks))
        sizes = summary.num_rows, summary.record_bytes
        return _Planned(placed, state, openings.number, shape, chunks, *sizes, None)

    def _widths(self, header: Header, counted: CountedOnGpu) -> tuple[int, int, int]:
        """The last three fields of a dispatch's Frame."""
        return (
            self._wire_bytes(header),
            route_bytes(counted.ids.shape[1]),
            counted.layout.report_words,
        )

    def _place(
        self,
        request: Request,
        new: NewDispatch,
        counted: CountedOnGpu,
        frame: Frame,
        stance: Stance | None,
    ) -> tuple[PlacedOnGpu | None, Tensor]:
        """Open the call and plan it. No tables: this rank has waited, and the opening failed."""
        openings, node = self._openings, self._node
        num_words = node.num_state_words + 2 * request.options.num_experts // self._group.size
        state = new_on_current_gpu((num_words,), torch.int32)
        reports = openings.open(
            request,
            frame,
            needs=_row_type(request),
            stance=stance,
            state=state,
            report=counted.message_address,
            own_cut=counted.cut,
        )
        if reports is None:
            if not openings.proceeds(request):
                return None, state
            reports = openings.share(request, counted.message)
        words = State(state, node.num_state_words, node.failed_word)
        placed = self._planner.place(request, counted, new.weights, reports, words)
        wait = None if placed.summary is None else placed.summary.wait
        return placed if openings.proceeds(request, wait) else None, state

    def _redispatch(
        self, request: Request, plan: MessagePlan, tables: _Tables, x: Tensor
    ) -> Callable[[], Tensor]:
        header, x = request.header, packed(x)
        rows, scales = fp8.new_rows(header, plan.num_rows, self._node.new_result)
        output = OutputArgs(rows.data_ptr(), 0, address(scales))
        self._open_on(request, tables, Way.OUT, self._wire_bytes(header), 0)
        self._send_out(request, tables, x, None, 0)(output)
        self._close(
            plan.request, tables.segments, output._replace(zeroes_tail=plan.request.zeroes_tail)
        )
        return lambda: fp8.delivered(header, rows, scales)

    def _close(self, dispatch: Request, segments: PlanArgs, output: OutputArgs) -> None:
        has_padding = segments.alignment > 1 or dispatch.options.static
        self._openings.close(segments, output, has_padding=has_padding)

    def _send_out(
        self,
        request: Request,
        tables: _Tables,
        x: Tensor,
        records: Tensor | None,
        record_bytes: int,
    ) -> Callable[[OutputArgs], None]:
        """Send the first chunk. The function that this returns does the rest.

        Chunk c lands once step c - 2 has ended here, and so step c - 3 on all peers.
        """
        node, (num_chunks, chunk_tokens) = self._node, tables.cut
        most_rows, wire_bytes = len(self._nodes) * chunk_tokens, self._wire_bytes(request.header)
        slot_bytes = _aligned(most_rows * wire_bytes)
        base, stride = node.area(
            min(num_chunks, LANDING_SLOTS) * slot_bytes, request.options.timeout
        )

        top_k, beside = tables.lists.top_k, num_chunks > 1

        def start(number: int, chunk: TokenChunk) -> Callable[[OutputArgs], None]:
            landed = AreaArgs(base + number % LANDING_SLOTS * slot_bytes, stride)
            parts, arrived = [self._pack(request, tables, chunk, x, landed, wire_bytes)], None
            if records is not None:
                arrived = new_on_current_gpu((sum(chunk.receives), record_bytes), torch.uint8)
                listed = records[chunk.listed.start * record_bytes :] if number else records
                parts.append(Part(listed, arrived.data_ptr(), record_bytes))
            wait = self._network.send(parts, chunk.sends, chunk.receives, beside)

            def finish(output: OutputArgs) -> None:
                if arrived is not None:
                    sizes = sum(chunk.receives), top_k, most_rows, tables.segments.num_rows
                    tables.steps.append(node.new_step(*sizes, beside))
                wait()
                node.spread(request, tables.steps[number], landed, output, arrived)

            return finish

        started = itertools.starmap(start, enumerate(tables.chunks))
        finishes = itertools.chain([next(started)], started)
        return lambda output: pipeline(functools.partial(finish, output) for finish in finishes)

    def _pack(
        self,
        request: Request,
        tables: _Tables,
        chunk: TokenChunk,
        x: Tensor,
        landed: AreaArgs,
        wire_bytes: int,
    ) -> Part:
        """The rows that stay in this node go straight to the landing area."""
        target, num_rows = landed.base + self._node.place * landed.stride, sum(chunk.sends)
        wire = new_on_current_gpu((num_rows * wire_bytes,), torch.uint8)
        if num_rows and x.shape[0]:
            args = ForwardingArgs(
                launch_args.plan_args(num_tokens=num_rows),
                self._native.ForwardingStep.PACK,
                x.data_ptr(),
                tables.lists.tokens + 4 * chunk.listed.start,
                wire.data_ptr(),
                *self._own_rows(chunk, target, wire_bytes),
            )
            self._run_local(request, tables, args)
        return Part(wire, target, wire_bytes, moves_own=False)

    def _combine(
        self, request: Request, plan: MessagePlan, tables: _Tables, inputs: CombineInputs
    ) -> Callable[[], Combined]:
        node, header, top_k = self._node, request.header, tables.lists.top_k
        inputs = CombineInputs(*[None if tensor is None else packed(tensor) for tensor in inputs])
        y = route_values = None
        if inputs.rows is not None:
            y = node.new_result((plan.num_tokens, header.hidden), dtype=header.row_dtype)
        if inputs.values is not None:
            route_values = node.new_result((plan.num_tokens, plan.top_k), dtype=torch.float32)
        row_bytes = header.hidden * header.row_dtype.itemsize
        widths = row_bytes, 0 if route_values is None else 4 * top_k
        self._open_on(request, tables, Way.BACK, *widths)

        def start(chunk: TokenChunk, step: CudaStep) -> Callable[[], None]:
            sums, values = node.collect(request, step, inputs)
            rows_at = _aligned(sum(chunk.sends) * widths[1])  # after the values
            returned = new_on_current_gpu((rows_at + sum(chunk.sends) * row_bytes,), torch.uint8)
            values_at, rows_at = returned.data_ptr(), returned.data_ptr() + rows_at
            parts = [] if sums is None else [Part(sums, rows_at, row_bytes, moves_own=False)]
            parts += [] if values is None else [Part(values, values_at, widths[1])]
            wait = self._network.send(parts, chunk.receives, chunk.sends, len(tables.chunks) > 1)

            def finish() -> None:
                wait()
                first, end = chunk.own.start, min(chunk.own.stop, plan.num_tokens)
                if first < end:
                    args = ForwardingArgs(
                        launch_args.plan_args(num_tokens=end - first, top_k=top_k),
                        self._native.ForwardingStep.SUM,
                        rows_at,
                        tables.lists.terms + 4 * top_k * first,
                        address(y) + row_bytes * first,
                        *self._own_rows(chunk, address(sums), row_bytes),
                        values=returned.data_ptr(),
                        slots=tables.lists.slots + 4 * top_k * first,
                        route_values=address(route_values) + 4 * plan.top_k * first,
                        values_top_k=0 if route_values is None else plan.top_k,
                    )
                    self._run_local(request, tables, args)

            return finish

        pipeline(map(start, tables.chunks, tables.steps))
        shape = launch_args.plan_args(num_tokens=plan.num_tokens, top_k=plan.top_k)
        self._openings.close(shape, y=address(y), route_values=address(route_values))
        return lambda: Combined(y, route_values)

    def _weigh(
        self, tables: _Tables, grad: Tensor, rows: Tensor | None, weights: Tensor
    ) -> Tensor | None:
        tables.state.record_stream(current_stream(self.device))
        return self._node.weigh(tables.segments, grad, rows, weights)

    def _open_on(
        self, request: Request, tables: _Tables, way: Way, row_bytes: int, extra_bytes: int
    ) -> None:
        """Open a call along a saved plan."""
        if (stream := current_stream(self.device)) is not tables.stream:
            steps = (step.memory for step in tables.steps)
            for tensor in tables.state, tables.lists.memory, *steps:
                tensor.record_stream(stream)
        frame = Frame(way, tables.number, *tables.cut, row_bytes, extra_bytes)
        self._reserve(tables.chunks, frame)
        needs = tables.lists.top_k, _row_type(request)
        self._openings.open(request, frame, needs=needs, plan=tables.segments)
        if not self._openings.proceeds(request):
            raise OpeningFailed

    def _reserve(self, chunks: list[TokenChunk], frame: Frame) -> None:
        """Before the opening, which can still report a lack of memory. The allocator keeps it."""
        rows = sorted([sum(chunk.sends) + sum(chunk.receives) for chunk in chunks])[-2:]
        num_bytes = sum(rows) * (frame.row_bytes + frame.extra_bytes)
        new_on_current_gpu((num_bytes,), torch.uint8)

    def _cut(self, request: Request, new: NewDispatch) -> Cut:
        row_bytes = request.header.hidden * request.header.row_dtype.itemsize
        group = len(self._nodes), len(self._map.node)
        return cut(new.max_tokens, row_bytes, new.ids.shape[1], *group)

    def _wire_bytes(self, header: Header) -> int:
        if header.encoding:
            return self._native.fp8_wire_bytes(header.hidden)
        return header.hidden * header.row_dtype.itemsize

    def _new_landing(self, header: Header, num_rows: int) -> Landing:
        new = self._node.new_result
        return Landing(*fp8.new_rows(header, num_rows, new), new((num_rows,), dtype=torch.float32))

    def _own_rows(self, chunk: TokenChunk, relayed: int, row_bytes: int) -> tuple[int, int, int]:
        """The own hop's address among the M rows at `relayed`, and its range of those sent."""
        own = self._map.own_hop
        begin = sum(chunk.sends[:own])
        return relayed + sum(chunk.receives[:own]) * row_bytes, begin, begin + chunk.sends[own]

    def _run_local(self, request: Request, tables: _Tables, args: ForwardingArgs) -> None:
        node, settings = self._node, self._node.settings(request)
        blocks = settings.beside_network if len(tables.chunks) > 1 else settings.all_blocks
        node.launcher.forwarding(args, blocks, node.raw_stream())

    # Redundant experts.

    def _share_counts(self, request: Request, counts: Tensor) -> Tensor:
        openings, report = self._openings, counts.long().repeat(len(self._nodes), 1)
        reports = openings.open(request, Frame(report_words=len(counts)), report=report.data_ptr())
        if not openings.proceeds(request):
            raise OpeningFailed
        if reports is None:
            reports = openings.share(request, report)
        shared = reports[:, : len(counts)].int().masked_fill_(openings.failed, 0)
        openings.close()
        return shared

    def _lend(self, request: Request, holdings: Holdings, weights: Sequence[Own]) -> list[Tensor]:
        self._open_within(request, holdings)
        slots = self._node.move_weights(request, holdings, weights)
        self._openings.close()
        return slots

    def _repay(
        self, request: Request, holdings: Holdings, grads: Sequence[tuple[Own, Tensor]]
    ) -> None:
        self._open_within(request, holdings)
        self._node.move_gradients(request, holdings, grads)()
        self._openings.close()

    def _open_within(self, request: Request, holdings: Holdings) -> None:
        needs = request.header.dispatcher, holdings.table.shape, request.header.operation
        self._openings.open(request, Frame(Way.WITHIN), needs=needs)
        if not self._openings.proceeds(request):
            raise OpeningFailed
