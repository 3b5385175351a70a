"""Redundant experts on the transports that send messages."""

import abc
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ep_layers.plan import weight_dtype
from ep_layers.transport.all_to_all.host_transport import HostTransport
from ep_layers.transport.all_to_all.message_plan import TablesT
from ep_layers.transport.all_to_all.message_transport import MessageTransport
from ep_layers.transport.base import Request
from ep_layers.transport.lending import Holdings, Lender, Own, slots_shape


class MessageLender(MessageTransport[TablesT], Lender):
    @abc.abstractmethod
    def _share_counts(self, request: Request, counts: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def _lend(
        self, request: Request, holdings: Holdings, weights: Sequence[Own]
    ) -> list[Tensor]: ...

    @abc.abstractmethod
    def _repay(
        self, request: Request, holdings: Holdings, grads: Sequence[tuple[Own, Tensor]]
    ) -> None: ...

    def share_counts(self, request: Request, counts: Tensor) -> tuple[Tensor, int]:
        def send(number: int) -> Callable[[], tuple[Tensor, int]]:
            shared = self._share_counts(request, counts)
            return lambda: (shared, number)

        def failed(number: int) -> tuple[Tensor, int]:
            return self._full(0, (self._group.size, len(counts)), dtype=counts.dtype), number

        return self._operate(request, None, send, failed, (counts,), True)()

    def lend(self, request: Request, holdings: Holdings, weights: Sequence[Own]) -> list[Tensor]:
        def send(_: int) -> Callable[[], tuple[Tensor, ...]]:
            slots = tuple(self._lend(request, holdings, weights))
            return lambda: slots

        def failed(_: int) -> tuple[Tensor, ...]:
            return tuple(self._blank_slots(own, holdings) for own in weights)

        inputs = holdings.table, *(part for own in weights for part in own)
        return list(self._operate(request, None, send, failed, inputs, True)())

    def repay(
        self, request: Request, holdings: Holdings, grads: Sequence[tuple[Own, Tensor]]
    ) -> Callable[[], None]:
        def send(_: int) -> Callable[[], None]:
            self._repay(request, holdings, grads)
            return lambda: None

        def failed(_: int) -> None:
            for own, _slots in grads:
                for part in own:
                    part.fill_(torch.nan)

        inputs = holdings.table, *(part for own, slots in grads for part in (*own, slots))
        return self._operate(request, None, send, failed, inputs, False)

    def _blank_slots(self, own: Own, holdings: Holdings) -> Tensor:
        return self._full(torch.nan, slots_shape(own, holdings), dtype=own[0].dtype)


class HostLender(HostTransport[TablesT], MessageLender[TablesT]):
    """Here the host reads the table."""

    def _lend(self, request: Request, holdings: Holdings, weights: Sequence[Own]) -> list[Tensor]:
        results = [self._blank_slots(own, holdings).contiguous() for own in weights]
        lent, borrowed = self._loans(holdings)
        experts = [_experts(own, results[i].shape[1]) for i, own in enumerate(weights)]
        arrived = self._exchange(results, experts, lent, borrowed)
        for slots, rows in zip(results, arrived, strict=True):
            slots[[slot for each in borrowed for slot in each]] = rows
        return results

    def _repay(
        self, request: Request, holdings: Holdings, grads: Sequence[tuple[Own, Tensor]]
    ) -> None:
        lent, borrowed = self._loans(holdings)
        slots = [each.flatten(1) for _, each in grads]
        arrived = self._exchange(slots, [each.unbind() for each in slots], borrowed, lent)
        order = [local for each in lent for local in each]
        for (own, _), rows in zip(grads, arrived, strict=True):
            experts = _experts(own, rows.shape[1])
            for local in set(order):
                terms = (row for row, each in zip(rows, order, strict=True) if each == local)
                total = sum(term.to(weight_dtype(rows.dtype)) for term in terms)
                assert isinstance(total, Tensor)
                experts[local].copy_(total.view(experts[local].shape) + experts[local])

    @property
    def _node(self) -> list[int]:
        return next(node for node in self.nodes if self._group.rank in node)

    def _loans(self, holdings: Holdings) -> tuple[list[list[int]], list[list[int]]]:
        """For each rank of the node: the local experts that it borrows, and the slots it fills."""
        table, num_local = holdings.table.tolist(), holdings.num_local
        place = self._node.index(self._group.rank)
        lent = [[e % num_local for e in held if e // num_local == place] for held in table]
        borrowed = [
            [slot for slot, expert in enumerate(table[place]) if expert // num_local == owner]
            for owner in range(len(table))
        ]
        return lent, borrowed

    def _exchange(
        self,
        slots: Sequence[Tensor],
        sources: Sequence[Sequence[Tensor]],
        sends: list[list[int]],
        receives: list[list[int]],
    ) -> list[Tensor]:
        """Send each rank those of `sources` that `sends` names, all fields in one message.

        Returns each field's rows, of the width and dtype of its `slots`.
        """
        order = [index for each in sends for index in each]
        widths = [each.shape[1] * each.element_size() for each in slots]
        message = torch.empty(len(order), sum(widths), dtype=torch.uint8, device="cpu")
        for columns, source in zip(message.split(widths, 1), sources, strict=True):
            for row, index in zip(columns, order, strict=True):
                row.copy_(source[index].contiguous().view(-1).view(torch.uint8))
        counts = [*map(len, sends)], [*map(len, receives)]
        arrived = self._communicator.exchange(message, self._node, *counts)()
        results = [each.new_empty(len(arrived), each.shape[1]) for each in slots]
        for rows, columns in zip(results, arrived.split(widths, 1), strict=True):
            rows.view(torch.uint8).copy_(columns)
        return results


def _experts(own: Own, size: int) -> list[Tensor]:
    """A view of each expert's `size` elements."""
    return [one for part in own for one in ([part] if part.numel() == size else part.unbind())]
