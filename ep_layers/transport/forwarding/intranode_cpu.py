"""The intranode steps from stock PyTorch operations, for CPUs. base.py has the letters."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_layers.transport import fp8
from ep_layers.transport.all_to_all.communicator import Communicator
from ep_layers.transport.all_to_all.indices import find_visits, number_visits, sum_rows
from ep_layers.transport.all_to_all.message_plan import CombineInputs
from ep_layers.transport.base import Combined
from ep_layers.transport.forwarding.base import Landing
from ep_layers.transport.header import NONE, Header


class CpuStep(NamedTuple):
    """One chunk's plan within the node."""

    sends: list[int]
    receives: list[int]
    sent: Tensor  # the relayed row behind each row sent
    slots: Tensor  # [M, L], as in CollectiveTables
    rows: Tensor  # the row of each route of each row received; N for none


class CpuIntranode:
    def __init__(self, communicator: Communicator, node: list[int]) -> None:
        self._communicator, self._node = communicator, node

    def _exchange(self, rows: Tensor, sends: list[int], receives: list[int]) -> Tensor:
        return self._communicator.exchange(rows, self._node, sends, receives)()

    def plan(self, routes: Tensor, num_rows: int, weights: Tensor | None = None) -> CpuStep:
        """From a chunk's routes [M, 3, K]. Those that end here put their weights in `weights`."""
        ones = [1] * len(self._node)
        visits = find_visits(routes[:, 0].long(), len(ones)).t().contiguous()
        counts = visits.sum(1, keepdim=True)
        sends = counts[:, 0].tolist()
        receives = self._exchange(counts, ones, ones)[:, 0].tolist()
        sent, slots = number_visits(visits, sum(sends))
        targets = torch.repeat_interleave(counts[:, 0])[:, None]
        table = routes[sent]
        table[:, 1].masked_fill_(table[:, 0] != targets, NONE)
        rows, bits = self._exchange(table[:, 1:].flatten(1), sends, receives).chunk(2, dim=1)
        here = rows != NONE
        if weights is not None:
            weights[rows[here]] = bits[here].view(weights.dtype)
        return CpuStep(sends, receives, sent, slots, torch.where(here, rows, num_rows).long())

    def spread(self, header: Header, step: CpuStep, wire: Tensor, landing: Landing) -> None:
        """Take M packed rows to their places on the node's ranks."""
        wire = self._exchange(wire[step.sent], step.sends, step.receives)
        sources, routes = (step.rows < len(landing.rows)).nonzero(as_tuple=True)
        rows = step.rows[sources, routes]
        values, scales = fp8.from_wire(wire, header, sources)
        if landing.scales is None:
            landing.rows[rows] = values
        else:
            assert scales is not None
            landing.rows.view(torch.uint8)[rows] = values.view(torch.uint8)
            landing.scales[rows] = scales

    def collect(self, step: CpuStep, inputs: CombineInputs) -> Combined:
        """Transport.combine within the node: sums [M, H] and values [M, K]."""

        def send(partial: Tensor) -> Tensor:
            returned = self._exchange(partial, step.receives, step.sends)
            return sum_rows(returned, step.slots, None)

        rows, weights, values = inputs
        return Combined(
            None if rows is None else send(sum_rows(rows, step.rows, weights)),
            None if values is None else send(F.pad(values, (0, 1))[step.rows]),
        )
