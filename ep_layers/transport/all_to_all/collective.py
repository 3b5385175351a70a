"""The contract from stock PyTorch operations and all-to-all.

A token is sent once per destination rank. S counts the rows that this rank sends and M those
that it receives. With static shapes every rank is sent every token slot, so S = M = R × the
largest max_tokens_per_rank. In every table, an index one past the end means "none".
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_layers.plan import Dispatched
from ep_layers.transport import fp8
from ep_layers.transport.all_to_all.communicator import RowMessage
from ep_layers.transport.all_to_all.indices import (
    count_routes,
    find_visits,
    number_visits,
    place_rows,
    sum_rows,
    take_rows,
    weigh_rows,
)
from ep_layers.transport.all_to_all.lending import HostLender
from ep_layers.transport.all_to_all.message_plan import (
    CombineInputs,
    MessagePlan,
    NewDispatch,
    lay_out,
    summarize,
)
from ep_layers.transport.base import Combined, Request
from ep_layers.transport.header import NONE


class CollectiveTables(NamedTuple):
    sends: list[int]  # [R], summing to S
    receives: list[int]  # [R], summing to M
    sent_tokens: Tensor  # [S], the token in each sent row
    slots: Tensor  # [T, R], the sent row of each token and destination
    rows: Tensor  # [M, K], the expert row of each route of each received row
    sources: Tensor  # [N], the received row behind each expert row


class CollectiveTransport(HostLender[CollectiveTables]):
    name = kind = "collective"

    @property
    def nodes(self) -> list[list[int]]:
        return [list(range(self._group.size))]

    def _share_counts(self, request: Request, counts: Tensor) -> Tensor:
        ones = [1] * self._group.size
        return self._communicator.send(RowMessage(counts.expand(len(ones), -1), ones, ones))[0]()[
            :-1
        ]

    def _dispatch(self, request: Request, new: NewDispatch) -> Callable[[], Dispatched]:
        options, header, new = request.options, request.header, self._agreed(request, new)
        rank, num_ranks = self._group.rank, self._group.size
        num_local, num_tokens = options.num_experts // num_ranks, header.num_tokens
        ids, weights = new.padded(new.max_tokens if options.static else num_tokens)
        ids, report = count_routes(ids, options.num_experts, header.max_recv_rows)
        # Ids and weights share a message, as integers of the weights' width.
        bits = torch.int64 if weights.element_size() == 8 else torch.int32
        routes = torch.cat([ids.to(bits), weights.contiguous().view(bits)], dim=1)
        top_k, plan = ids.shape[1], new.plan  # `finish` must not keep the inputs alive
        ones, counts_cpu = [1] * num_ranks, None

        if options.static:  # all get the same routes, and the report with them
            num_rows, sends, receives = header.max_recv_rows, *[[len(ids)] * num_ranks] * 2
            numbers = torch.arange(sum(sends), device=ids.device)
            sent_slots, slots = numbers % max(len(ids), 1), numbers.view(num_ranks, len(ids)).t()
            report = report.view(bits)
            lead = RowMessage(
                torch.cat([report, routes.flatten()]).expand(num_ranks, -1), ones, ones
            )
        else:
            visits = find_visits(ids // num_local, num_ranks).t().contiguous()
            lead = RowMessage(torch.cat([report, visits.sum(1)]).expand(num_ranks, -1), ones, ones)
            reports, sizes = self._communicator.send(lead)[0]()[:-1].tensor_split([len(report)], 1)
            layout = lay_out(request, reports, rank, self._pending)
            summary = summarize(layout, rank, self._pending, sizes[rank], sizes[:, rank])
            num_rows, counts_cpu, splits = self._read(request, summary)
            sends, receives = splits.view(2, num_ranks).tolist()
            sent_slots, slots = number_visits(visits, sum(sends))
            lead = RowMessage(routes[sent_slots], sends, receives)

        slots, sent_tokens = slots[:num_tokens].contiguous(), sent_slots.clamp(max=num_tokens)
        wire = fp8.to_wire(take_rows(new.x, sent_tokens), header)
        wait_routes, wait_rows = self._communicator.send(lead, RowMessage(wire, sends, receives))
        arrived = None
        if options.static:  # an error is recorded even if the hook is never called
            reports, arrived = wait_routes()[:-1].tensor_split([len(report)], dim=1)
            reports = reports.clone(memory_format=torch.contiguous_format).view(torch.int64)
            layout = lay_out(request, reports, rank, self._pending)
            arrived = F.pad(arrived.reshape(-1, 2 * top_k), (0, 0, 0, 1))
        counts, offsets, dtype = layout.counts[rank].clone(), layout.offsets[rank], weights.dtype

        def finish() -> Dispatched:
            ids, weights = (wait_routes() if arrived is None else arrived).chunk(2, dim=1)
            local_ids = ids[:-1].long() - rank * num_local
            if layout.failed is not None:
                local_ids.masked_fill_(layout.failed, NONE)
            rows, routes = place_rows(local_ids, counts, offsets, num_rows)
            tables = CollectiveTables(sends, receives, sent_tokens, slots, rows, routes // top_k)
            tokens, scales = fp8.from_wire(wait_rows(), header, tables.sources)
            return Dispatched(
                tokens,
                weights.view(dtype).flatten()[routes],
                counts,
                counts_cpu,
                offsets.int(),
                plan(num_rows, tables, layout.failed),
                scales,
            )

        return finish

    def _redispatch(
        self, request: Request, plan: MessagePlan, tables: CollectiveTables, x: Tensor
    ) -> Callable[[], Tensor]:
        header = request.header
        wire = fp8.to_wire(take_rows(x, tables.sent_tokens), header)
        (wait,) = self._communicator.send(RowMessage(wire, tables.sends, tables.receives))
        return lambda: fp8.delivered(header, *fp8.from_wire(wait(), header, tables.sources))

    def _combine(
        self, request: Request, plan: MessagePlan, tables: CollectiveTables, inputs: CombineInputs
    ) -> Callable[[], Combined]:
        rows, weights, values = inputs
        has_rows, has_values = rows is not None, values is not None
        partials = [] if rows is None else [sum_rows(rows, tables.rows, weights)]
        partials += [] if values is None else [F.pad(values, (0, 1))[tables.rows]]
        waits = self._communicator.send(
            *(RowMessage(partial, tables.receives, tables.sends) for partial in partials)
        )

        def finish() -> Combined:
            sums = [sum_rows(wait()[:-1], tables.slots, None) for wait in waits]
            if plan.failed is not None:
                for total in sums:
                    total.masked_fill_(plan.failed, torch.nan)
            y = sums[0] if has_rows else None
            return Combined(y, sums[-1][:, : plan.top_k] if has_values else None)

        return finish

    def _weigh(
        self, tables: CollectiveTables, grad: Tensor, rows: Tensor | None, weights: Tensor
    ) -> Tensor | None:
        return weigh_rows(tables.sources < len(tables.rows), grad, rows, weights)
