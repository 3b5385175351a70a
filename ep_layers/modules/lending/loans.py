"""The loans of one dispatch: planned before it, and kept by the experts' autograd node.

    forward    counts, dispatch, weights, the GEMMs, combine
    backward   combine's, weights again, the GEMMs, dispatch's, the gradients in two parts

The slots are ordinary tensors that live from the weights' arrival to their last GEMM. So all layers
share their memory through the allocator, and calls in flight together cannot disturb each other.

A group's transfers run one at a time. So where other transfers may be started before the experts
run, and are to hide behind them, the weights travel ahead: just before the call's own rows.
"""

import zlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn

from ep_layers.dispatcher import Dispatcher, connection_of
from ep_layers.modules.experts.experts import Experts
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

if TYPE_CHECKING:
    from torch.distributed.fsdp import FSDPModule
    from torch.distributed.tensor import DTensor


def _lender(connection: Connection) -> Lender:
    transport = connection.connected()
    assert isinstance(transport, Lender)
    return transport


class PlannedLoan:
    """The experts' `Loan`. All of its transfers are made even if nothing is lent."""

    def __init__(self, connection: Connection, holdings: Holdings, number: int) -> None:
        self._connection, self._holdings, self._number = connection, holdings, number
        self._stream = self._current_stream()
        self.has_borrowed = False
        self._read: Callable[[], Matrices] | None = None  # set if the weights travel ahead
        self._ahead: tuple[Matrices, torch.cuda.Stream | None] | None = None

    def borrow(self, own: Matrices) -> Matrices:
        if self._ahead is None:
            return self._borrow(own)
        (slots, stream), self._ahead = self._ahead, None
        if (now := self._current_stream()) is not stream and now is not None:
            for part in slots.flat():  # the wait for the rows has put this stream behind that one
                if part is not None:
                    part.record_stream(now)
        return slots

    def borrow_ahead(self, read: Callable[[], Matrices]) -> None:
        """Fetch the slots now, for the next `borrow`."""
        self._read = read
        with torch.no_grad(), unseen():
            self._ahead = self._borrow(read()), self._current_stream()

    def precede(self, y: Tensor) -> Tensor:
        """If the weights went ahead of the dispatch, they go ahead of y's gradient too."""

        def fetch(_: object) -> None:
            assert self._read is not None
            try:
                self.borrow_ahead(self._read)
            except RuntimeError as error:
                self._connection.group.raise_on_all(error)

        if self._read is not None and y.grad_fn is not None:
            y.grad_fn.register_prehook(fetch)
        return y

    def _current_stream(self) -> torch.cuda.Stream | None:
        device = self._holdings.table.device
        return current_stream(device) if device.type == "cuda" else None

    def _borrow(self, own: Matrices) -> Matrices:
        fields = {name: field for name, field in own._asdict().items() if field is not None}
        with unseen():
            slots = self._lend([tensors_of(field) for field in fields.values()])
            self.has_borrowed = True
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
            self.send_nothing()
            self.has_borrowed = True

    def send_nothing(self) -> None:
        """A transfer of no weights."""
        with unseen():
            self._lend([])

    def follow(self, failed_rows: Tensor) -> None:
        """This rank's experts have failed, but the other ranks still make every transfer."""

        def backward(_: Tensor | None) -> None:
            if self._ahead is None:
                self.send_nothing()
            self._ahead = None
            self.repay([])()
            self.repay([])()

        self._ahead = None
        self.borrow_nothing()
        if failed_rows.requires_grad:
            failed_rows.register_hook(backward)

    def _lend(self, weights: Sequence[Own]) -> list[Tensor]:
        connection, now = self._connection, self._current_stream()
        if now is not self._stream and now is not None:
            self._holdings.table.record_stream(now)
        began = connection.stats.begin("lend")
        try:
            request = self._request(Operation.LEND, weights)
            return _lender(connection).lend(request, self._holdings, weights)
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
        self._num_counts = self._num_taken = self._num_combined = 0
        self._reader: _Reader | None = None
        self._has_padded = False

    def send_ahead(self, experts: nn.Module, dtype: torch.dtype) -> None:
        """From now on the weights travel ahead, if they can be read outside `experts.forward`."""
        if isinstance(experts, Experts):
            self._reader = _Reader(experts, dtype)

    def plan(
        self, x: Tensor, topk_idx: Tensor, refuses: bool, joins: bool
    ) -> tuple[Dispatcher, Tensor]:
        """The Dispatcher and the ids with which to send the next chunk's tokens `x`.

        Unusable ids count as no routes, and come back unchanged for the dispatch to refuse.
        `joins` says that the experts will borrow before they make that dispatch themselves.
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
        if self._reader is not None:
            self._loans[-1].borrow_ahead(self._reader)
        elif not (joins or connection.options.static or self._has_padded):
            # A rank that fails before it knows the way must still know how many transfers to refuse
            # until the others stop, at their dispatch. So there are always two before the first.
            self._loans[-1].send_nothing()
            self._has_padded = True
        return slots.dispatcher, counted.segments if is_usable else topk_idx

    def take(self) -> PlannedLoan:
        """The loan of the next chunk whose experts run."""
        self._num_taken += 1
        return self._loans[self._num_taken - 1]

    def note_combine(self, hook: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """The hook of the next chunk's combine, with what its backward pass needs."""
        loan, self._num_combined = self._loans[self._num_combined], self._num_combined + 1
        return lambda: loan.precede(hook())

    def transfers_left(self) -> int:
        """Of the forward pass, besides the dispatches and combines."""
        num_made = self._num_counts + sum(loan.has_borrowed for loan in self._loans)
        return 2 * self._num_chunks - num_made

    def transfers_before_dispatch(self, dispatches_left: int) -> int:
        """Those that come before the next dispatch, where it waits for the host."""
        if dispatches_left == self._num_chunks:
            has_sent = self._has_padded or any(loan.has_borrowed for loan in self._loans)
            return 2 - self._num_counts - has_sent
        later = dispatches_left - 1
        lends_later = later if self._reader else self._num_chunks - self._num_taken
        return self.transfers_left() - later - lends_later


class _Reader:
    """Gives the experts' tensors outside their `forward`: in both passes, those of the first."""

    def __init__(self, experts: Experts, dtype: torch.dtype) -> None:
        self._experts, self._dtype = experts, dtype
        self._own: Matrices | None = None

    def __call__(self) -> Matrices:
        is_sharded = self._experts.fully_sharded
        if is_sharded:  # FSDP2 gathers into the same storage each time
            cast("FSDPModule", self._experts).unshard()
        if self._own is None:
            self._own = self._experts.matrices()
            if is_sharded:
                wholes = cast("Sequence[DTensor]", self._own)
                self._own = Matrices(*[t if t is None else t.to_local() for t in wholes])
        return self._own.for_rows(self._dtype)


def _record(connection: Connection, x: Tensor, ids: Tensor, is_usable: bool) -> None:
    """A record has the router's own routes. The recorder passes over the dispatch itself."""
    if (recorder := connection.group.recorder) is not None:
        header = Header(num_tokens=ids.shape[0], top_k=ids.shape[1], refusal=int(not is_usable))
        header.hidden = x.shape[-1] if is_usable else 0
        with connection.stats.blocked:
            recorder.add(connection.options, header, ids, ids.device)
