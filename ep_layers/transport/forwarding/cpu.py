"""Forwarding on a CPU, where both hops are exchanges over gloo. base.py describes the pipeline."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_layers.plan import Dispatched, weight_dtype
from ep_layers.transport import fp8
from ep_layers.transport.all_to_all.indices import sum_rows, take_rows, weigh_rows
from ep_layers.transport.all_to_all.lending import HostLender
from ep_layers.transport.all_to_all.message_plan import CombineInputs, MessagePlan, NewDispatch
from ep_layers.transport.base import Combined, Request
from ep_layers.transport.forwarding.base import (
    Forwarding,
    Landing,
    TokenChunk,
    list_chunks,
    pipeline,
    static_chunks,
)
from ep_layers.transport.forwarding.chunks import cut
from ep_layers.transport.forwarding.intranode_cpu import CpuIntranode, CpuStep
from ep_layers.transport.forwarding.planning import FIRST_OWN_TERM, Planner, State
from ep_layers.transport.group.rendezvous import Rendezvous
from ep_layers.transport.header import NONE, Header


class _Tables(NamedTuple):
    chunks: list[TokenChunk]
    steps: list[CpuStep]
    state: Tensor
    tokens: Tensor  # these three as in Placed
    slots: Tensor
    terms: Tensor


def _zeros(shape: tuple[int, ...], *, dtype: torch.dtype) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device="cpu")


class CpuForwarding(HostLender[_Tables], Forwarding[_Tables]):
    _defers = False

    def __init__(
        self, rendezvous: Rendezvous, device: torch.device, nodes: list[list[int]], timeout: float
    ) -> None:
        super().__init__(rendezvous, device, timeout)
        self._place_on(nodes)
        self._routes_to_all = self._map.routes_to_all()
        self._planner = Planner(self._map, self._pending)
        self._intranode = CpuIntranode(self._communicator, self._map.node)

    def _to_relays(
        self, rows: Tensor, sends: list[int], receives: list[int]
    ) -> Callable[[], Tensor]:
        return self._communicator.exchange(rows, self._map.relays, sends, receives)

    def _share(self, message: Tensor) -> Tensor:
        """Send each node its row of `message`. Returns every rank's row for this one."""
        ones, reports = [1] * len(message), message.new_zeros(self._group.size, message.shape[1])
        relayed = self._to_relays(message, ones, ones)()
        step = self._intranode.plan(self._routes_to_all, len(reports))
        self._intranode.spread(Header(), step, relayed, Landing(reports))
        return reports

    def _dispatch(self, request: Request, new: NewDispatch) -> Callable[[], Dispatched]:
        header, options, new = request.header, request.options, self._agreed(request, new)
        num_nodes, row_bytes = len(self._map.relays), header.hidden * header.row_dtype.itemsize
        shape = cut(new.max_tokens, row_bytes, new.ids.shape[1], num_nodes, len(self._map.node))
        counted = self._planner.count(request, new.ids, shape, shape.num_chunks)
        state = _zeros((1 + 2 * options.num_experts // self._group.size,), dtype=torch.int32)
        reports = self._share(counted.message)
        placed = self._planner.place(request, counted, new.weights, reports, State(state, 1, 0))
        if placed.summary is None:
            num_rows, counts_cpu = header.max_recv_rows, None
            chunks = static_chunks(shape, num_nodes)
        else:
            num_rows, counts_cpu, sizes = self._read(request, placed.summary)
            chunks = list_chunks(shape.chunk_tokens, *sizes.view(2, num_nodes, -1).mT.tolist())

        tables = _Tables(chunks, [], state, placed.tokens, placed.slots, placed.terms)
        rows, scales = fp8.new_rows(header, num_rows, _zeros)
        weights = _zeros((num_rows,), dtype=weight_dtype(header.row_dtype))

        def start(chunk: TokenChunk) -> Callable[[], None]:
            routes = self._to_relays(placed.routes[chunk.listed], chunk.sends, chunk.receives)
            wire = self._send_chunk(header, tables, chunk, new.x)

            def finish() -> None:
                tables.steps.append(step := self._intranode.plan(routes(), num_rows, weights))
                self._intranode.spread(header, step, wire(), Landing(rows, scales))

            return finish

        pipeline(map(start, chunks))
        plan = new.plan(num_rows, tables, state[0].bool() if options.static else None)
        got = Dispatched(rows, weights, placed.counts, counts_cpu, placed.offsets, plan, scales)
        return lambda: got

    def _send_chunk(
        self, header: Header, tables: _Tables, chunk: TokenChunk, x: Tensor
    ) -> Callable[[], Tensor]:
        wire = fp8.to_wire(take_rows(x, tables.tokens[chunk.listed] % (len(x) + 1)), header)
        return self._to_relays(wire, chunk.sends, chunk.receives)

    def _redispatch(
        self, request: Request, plan: MessagePlan, tables: _Tables, x: Tensor
    ) -> Callable[[], Tensor]:
        header = request.header
        landing = Landing(*fp8.new_rows(header, plan.num_rows, _zeros))

        def start(chunk: TokenChunk, step: CpuStep) -> Callable[[], None]:
            wire = self._send_chunk(header, tables, chunk, x)
            return lambda: self._intranode.spread(header, step, wire(), landing)

        pipeline(map(start, tables.chunks, tables.steps))
        return lambda: fp8.delivered(header, landing.rows, landing.scales)

    def _combine(
        self, request: Request, plan: MessagePlan, tables: _Tables, inputs: CombineInputs
    ) -> Callable[[], Combined]:
        rows, _, values = inputs
        y = None if rows is None else rows.new_empty(plan.num_tokens, request.header.hidden)
        route_values = None if values is None else values.new_empty(plan.num_tokens, plan.top_k)

        def start(chunk: TokenChunk, step: CpuStep) -> Callable[[], None]:
            wait_rows, wait_values = (
                None if part is None else self._to_relays(part, chunk.receives, chunk.sends)
                for part in self._intranode.collect(step, inputs)
            )

            def finish() -> None:
                own = chunk.own
                if wait_rows and y is not None:
                    returned, terms = wait_rows(), tables.terms[own].long()
                    terms = torch.where(terms < NONE, FIRST_OWN_TERM - terms, terms)
                    y[own] = sum_rows(returned, terms % (len(returned) + 1), None)
                if wait_values and route_values is not None:
                    returned = F.pad(wait_values(), (0, 0, 1, 0))  # zeros for "no route"
                    route_values[own] = returned.gather(0, tables.slots[own, : plan.top_k] + 1)

            return finish

        pipeline(map(start, tables.chunks, tables.steps))
        for result in y, route_values:
            if result is not None and plan.failed:
                result.fill_(torch.nan)
        return lambda: Combined(y, route_values)

    def _weigh(
        self, tables: _Tables, grad: Tensor, rows: Tensor | None, weights: Tensor
    ) -> Tensor | None:
        ends, offsets = tables.state[1::2], tables.state[2::2].contiguous()
        numbers = torch.arange(len(grad), device="cpu")
        experts = torch.bucketize(numbers, offsets, right=True)
        return weigh_rows(numbers < F.pad(ends, (0, 1))[experts], grad, rows, weights)

    def _share_counts(self, request: Request, counts: Tensor) -> Tensor:
        return self._share(counts.expand(len(self._nodes), -1))
