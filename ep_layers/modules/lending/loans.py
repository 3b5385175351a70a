"""The loans of one dispatch: planned before it, and kept by the experts' autograd node.

    forward    counts, dispatch, weights, the GEMMs, combine
    backward   combine's, weights again, the GEMMs, dispatch's, the gradients in two parts

The slots are ordinary tensors that live from the weights' arrival to their last GEMM. So all layers
share their memory through the allocator, and calls in flight together cannot disturb each other.
"""

import zlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ep_layers.dispatcher import Dispatcher, connection_of
from ep_layers.modules.experts.loan import GradPair
from ep_layers.modules.experts.matrices import Matrices, shape_of, tensors_of
from ep_layers.modules.lending.slots import slots_of
from ep_layers.modules.selective_checkpoint import unseen
from ep_layers.transport.base import Request
from ep_layers.transport.caller import CallSite
from ep_layers.transport.connection import Connection
from ep_layers.transport.header import CALLER, MAX_ROWS, Header, Operation
from ep_layers.transport.lending import Holdings, Lender, Own, slots_shape
from ep_layers.transport.peer.inflight import current_stream
from ep_layers.transport.stats import LENDING
from ep_layers.validation import INDEX_DTYPES, tensor_error


def _lender(connection: Connection) -> Lender:
    transport = connection.connected()
    assert isinstance(transport, Lender)
    return transport


class PlannedLoan:
    """The experts' `Loan`. All of its transfers are made even if nothing is lent."""

    def __init__(self, connection: Connection, holdings: Holdings, number: int) -> None:
        self._connection, self._holdings, self._number = connection, holdings, number
        device = holdings.table.device
        self._stream = current_stream(device) if device.type == "cuda" else None
        self.has_borrowed = False

    def borrow(self, own: Matrices) -> Matrices:
        fields = {name: field for name, field in own._asdict().items() if field is not None}
        with unseen():
            slots = self._lend([tensors_of(field) for field in fields.values()])
            shaped = zip(fields.items(), slots, strict=True)
            return Matrices(**{n: t.unflatten(1, shape_of(f)[1:]) for (n, f), t in shaped})

    def repay(self, grads: Sequence[GradPair]) -> Callable[[], None]:
        connection = self._connection
        began = connection.stats.begin("repay.start")
        try:
            request = self._request(Operation.REPAY, [own for own, _ in grads])
            return _lender(connection).repay(request, self._holdings, grads)
        finally:
            connection.stats.end(LENDING, began)

    def borrow_nothing(self) -> None:
        """Make the forward pass's transfer, unless the experts did before they failed."""
        if not self.has_borrowed:
            self._lend([])

    def follow(self, failed_rows: Tensor) -> None:
        """This rank's experts have failed, but the other ranks still make every transfer."""

        def backward(_: Tensor | None) -> None:
            self._lend([])
            self.repay([])()
            self.repay([])()

        self.borrow_nothing()
        if failed_rows.requires_grad:
            failed_rows.register_hook(backward)

    def _lend(self, weights: Sequence[Own]) -> list[Tensor]:
        connection, table = self._connection, self._holdings.table
        if self._stream is not None and (now := current_stream(table.device)) is not self._stream:
            table.record_stream(now)
        began = connection.stats.begin("lend")
        try:
            request = self._request(Operation.LEND, weights)
            slots = _lender(connection).lend(request, self._holdings, weights)
            self.has_borrowed = True
            return slots
        finally:
            connection.stats.end(LENDING, began)

    def _request(self, operation: Operation, fields: Sequence[Own]) -> Request:
        layout = [(slots_shape(own, self._holdings)[1], own[0].dtype) for own in fields]
        num_bytes = sum(size * dtype.itemsize for size, dtype in layout)
        kind = "weights" if operation == Operation.LEND else "gradients, of what is not frozen,"
        text = f"{CALLER} {self._connection.options.number} with {num_bytes} bytes of {kind}"
        header = Header(
            operation,
            dispatcher=zlib.crc32(repr(layout).encode()),
            plan=self._number,
            message=f"{text} for each lent expert".encode(),
        )
        return self._connection.request(header)


class Lending:
    """The loans of one call, in the order of its chunks."""

    def __init__(self, dispatcher: Dispatcher, site: CallSite, num_slots: int, num_chunks: int):
        self._dispatcher, self._site, self._num_slots = dispatcher, site, num_slots
        self._num_chunks = num_chunks
        self._loans: list[PlannedLoan] = []
        self._num_counts = self._num_taken = 0

    def plan(self, x: Tensor, topk_idx: Tensor, refuses: bool) -> tuple[Dispatcher, Tensor]:
        """The Dispatcher and the ids with which to send the next chunk's tokens `x`.

        Unusable ids count as no routes, and come back unchanged for the dispatch to refuse.
        """
        connection = connection_of(self._dispatcher)
        with unseen():
            slots = slots_of(self._dispatcher, self._site, x, self._num_slots)
            planner, stats, device = slots.planner, connection.stats, slots.planner.members.device
            number, name = connection.identify(self._site)
            header = Header(Operation.COUNT, dispatcher=number, message=name.encode())
            is_usable = (
                not tensor_error("topk_idx", topk_idx, ("T", "K"), INDEX_DTYPES, device)
                and topk_idx.numel() <= MAX_ROWS
            )
            ids = topk_idx if is_usable else torch.empty(0, 0, dtype=torch.int64, device=device)
            _record(connection, x, ids, is_usable and not refuses)
            began = stats.begin("plan_loans")
            try:
                counted = planner.count(ids)
                own = counted.histogram.sum(0, dtype=torch.int32)
                counts, number = _lender(connection).share_counts(connection.request(header), own)
                self._num_counts += 1
                table = planner.plan(counted, counts.contiguous(), stats.loads)
            finally:
                stats.end(LENDING, began)
            holdings = Holdings(table[planner.own_node], planner.num_local)
        self._loans.append(PlannedLoan(connection, holdings, number))
        return slots.dispatcher, counted.segments if is_usable else topk_idx

    def take(self) -> PlannedLoan:
        """The loan of the next chunk whose experts run."""
        self._num_taken += 1
        return self._loans[self._num_taken - 1]

    def transfers_left(self) -> int:
        """Of the forward pass, besides the dispatches and combines."""
        num_made = self._num_counts + sum(loan.has_borrowed for loan in self._loans)
        return 2 * self._num_chunks - num_made

    def transfers_before_dispatch(self) -> int:
        """Those of them that come before the next dispatch."""
        is_counted = self._num_counts > len(self._loans)
        return (not is_counted) + sum(not n.has_borrowed for n in self._loans[: self._num_taken])


def _record(connection: Connection, x: Tensor, ids: Tensor, is_usable: bool) -> None:
    """A record has the router's own routes. The recorder passes over the dispatch itself."""
    if (recorder := connection.group.recorder) is not None:
        header = Header(num_tokens=ids.shape[0], top_k=ids.shape[1], refusal=int(not is_usable))
        header.hidden = x.shape[-1] if is_usable else 0
        with connection.stats.blocked:
            recorder.add(connection.options, header, ids, ids.device)
