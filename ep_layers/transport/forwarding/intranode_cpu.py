"""The intranode steps from stock PyTorch operations, for CPUs. intranode.py has the letters."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_layers.transport import fp8
from ep_layers.transport.all_to_all.communicator import Communicator
from ep_layers.transport.all_to_all.indices import (
    find_visits,
    number_visits,
    sum_rows,
    take_rows,
    weigh_rows,
)
from ep_layers.transport.all_to_all.message_plan import CombineInputs
from ep_layers.transport.base import Combined, Request
from ep_layers.transport.forwarding.intranode import Landing, Spread, StateFormat
from ep_layers.transport.header import NONE


class _IntranodePlan(NamedTuple):
    sends: list[int]
    receives: list[int]
    sent: Tensor  # the relayed row behind each row sent
    slots: Tensor  # [M, L], as in CollectiveTables
    rows: Tensor  # the row of each route of each row received; N for none


class RowSegments(NamedTuple):
    ends: Tensor  # [E/R], padding left out
    offsets: Tensor  # [E/R]
    failed: bool
    num_rows: int


class CpuIntranode:
    state_format = StateFormat(num_words=1, failed_word=0)

    def __init__(self, communicator: Communicator, node: list[int]) -> None:
        self._communicator, self._node = communicator, node

    def _exchange(self, rows: Tensor, sends: list[int], receives: list[int]) -> Tensor:
        return self._communicator.exchange(rows, self._node, sends, receives)()

    def new_result(self, shape: tuple[int, ...], *, dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device="cpu")

    def describe(self, request: Request, state: Tensor, num_rows: int) -> RowSegments:
        return RowSegments(state[1::2], state[2::2].contiguous(), bool(state[0]), num_rows)

    def clear_padding(
        self, request: Request, segments: RowSegments, landing: Landing, tail: bool
    ) -> None:
        pass  # results start as zeros

    def pack(self, request: Request, x: Tensor, tokens: Tensor) -> Tensor:
        return fp8.to_wire(take_rows(x, tokens % (len(x) + 1)), request.header)

    def plan(
        self, request: Request, routes: Tensor, max_tokens: int, num_rows: int
    ) -> tuple[_IntranodePlan, Spread]:
        ones = [1] * len(self._node)
        visits = find_visits(routes[0].long(), len(ones)).t().contiguous()
        counts = visits.sum(1, keepdim=True)
        sends = counts[:, 0].tolist()
        receives = self._exchange(counts, ones, ones)[:, 0].tolist()
        sent, slots = number_visits(visits, sum(sends))
        targets = torch.repeat_interleave(counts[:, 0])[:, None]
        table = routes.transpose(0, 1)[sent]
        table[:, 1].masked_fill_(table[:, 0] != targets, NONE)
        table = self._exchange(table[:, 1:].flatten(1), sends, receives)
        rows, bits = table.chunk(2, dim=1)
        plan = _IntranodePlan(
            sends, receives, sent, slots, torch.where(rows == NONE, num_rows, rows).long()
        )

        def spread(request: Request, wire: Tensor, landing: Landing) -> None:
            self.spread(request, plan, wire, landing)
            if landing.weights is not None:
                here = rows != NONE
                landing.weights[rows[here]] = bits[here].view(landing.weights.dtype)

        return plan, spread

    def spread(
        self, request: Request, plan: _IntranodePlan, wire: Tensor, landing: Landing
    ) -> None:
        wire = self._exchange(wire[plan.sent], plan.sends, plan.receives)
        sources, routes = (plan.rows < len(landing.rows)).nonzero(as_tuple=True)
        rows = plan.rows[sources, routes]
        values, scales = fp8.from_wire(wire, request.header, sources)
        if landing.scales is None:
            landing.rows[rows] = values
        else:
            assert scales is not None
            landing.rows.view(torch.uint8)[rows] = values.view(torch.uint8)
            landing.scales[rows] = scales

    def collect(self, request: Request, plan: _IntranodePlan, inputs: CombineInputs) -> Combined:
        def send(partial: Tensor) -> Tensor:
            returned = self._exchange(partial, plan.receives, plan.sends)
            return sum_rows(returned, plan.slots, None)

        rows, weights, values = inputs
        return Combined(
            None if rows is None else send(sum_rows(rows, plan.rows, weights)),
            None if values is None else send(F.pad(values, (0, 1))[plan.rows]),
        )

    def sum(
        self, request: Request, segments: RowSegments, returned: Tensor, terms: Tensor, y: Tensor
    ) -> None:
        y.copy_(sum_rows(returned, terms.long() % (len(returned) + 1), None))
        if segments.failed:
            y.fill_(torch.nan)

    def weigh(
        self, segments: RowSegments, grad: Tensor, rows: Tensor | None, weights: Tensor
    ) -> Tensor | None:
        numbers = torch.arange(segments.num_rows, device="cpu")
        experts = torch.bucketize(numbers, segments.offsets, right=True)
        return weigh_rows(numbers < F.pad(segments.ends, (0, 1))[experts], grad, rows, weights)
