"""Redundant experts through our kernels. csrc/lending/lending.cu describes the transfers."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ep_layers.kernels.experts.stack import Stack
from ep_layers.kernels.launch_args import LendingArgs, LentPartArgs
from ep_layers.transport.base import Request
from ep_layers.transport.header import DTYPES
from ep_layers.transport.lending import Holdings, Lender, Own, slots_shape
from ep_layers.transport.peer.inflight import InFlightTensors
from ep_layers.transport.peer.normal import NormalTransport

_ALIGNMENT = 128


class LendingTransport(NormalTransport, Lender):
    @property
    def nodes(self) -> list[list[int]]:
        return [list(range(self._num_ranks))]

    def share_counts(self, request: Request, counts: Tensor) -> tuple[Tensor, int]:
        """It is a loan in which each rank has one expert, its counts, and borrows all."""
        shape = self._num_ranks, len(counts)
        try:
            tensors = self._begin_loan()
            shared = tensors.new(shape, counts.dtype)
            part = self._part(tensors, [counts], shared)
            self._start_loan(request, tensors, 0, self._num_ranks, 1, [part], repays=False)()
            return shared, 0
        except torch.OutOfMemoryError as error:
            self._refuse_for_memory(request, error)
        return self._channel.blanks.zeros(shape, counts.dtype), 0

    def lend(self, request: Request, holdings: Holdings, weights: Sequence[Own]) -> list[Tensor]:
        try:
            return self.move_weights(request, holdings, weights)
        except torch.OutOfMemoryError as error:
            self._refuse_for_memory(request, error)
        nans = self._channel.blanks.nans
        return [nans(slots_shape(own, holdings), own[0].dtype) for own in weights]

    def repay(
        self, request: Request, holdings: Holdings, grads: Sequence[tuple[Own, Tensor]]
    ) -> Callable[[], None]:
        try:
            return self.move_gradients(request, holdings, grads)
        except torch.OutOfMemoryError as error:
            self._refuse_for_memory(request, error)
        for own, _ in grads:
            for part in own:
                part.fill_(torch.nan)
        return lambda: None

    def move_weights(
        self, request: Request, holdings: Holdings, weights: Sequence[Own]
    ) -> list[Tensor]:
        """`lend`, which raises if this rank finds no memory."""
        tensors = self._begin_loan()
        slots = [tensors.new(slots_shape(own, holdings), own[0].dtype) for own in weights]
        parts = [
            self._part(tensors, own if _is_packed(own, each) else [Stack(own).joined()], each)
            for own, each in zip(weights, slots, strict=True)
        ]
        self._start_on(request, tensors, holdings, parts, repays=False)()
        return slots

    def move_gradients(
        self, request: Request, holdings: Holdings, grads: Sequence[tuple[Own, Tensor]]
    ) -> Callable[[], None]:
        """`repay`, which raises if this rank finds no memory."""
        tensors, parts = self._begin_loan(), []
        detours: list[tuple[Own, Tensor]] = []  # gradients that the kernel cannot reach in place
        for own, slots in grads:
            if not _is_packed(own, slots):
                detours.append((own, slots.new_zeros(holdings.num_local * slots[0].numel())))
                own = [detours[-1][1]]
            parts.append(self._part(tensors, own, slots))
        wait = self._start_on(request, tensors, holdings, parts, repays=True)

        def finish() -> None:
            wait()
            for own, total in detours:
                for part, addend in zip(own, total.split([t.numel() for t in own]), strict=True):
                    part.add_(addend.view(part.shape))

        return finish

    def _begin_loan(self) -> InFlightTensors:
        if self._shortage is not None:
            raise torch.OutOfMemoryError(self._shortage)
        return InFlightTensors(self.device, self._channel.stream)

    def _part(self, tensors: InFlightTensors, own: Own, slots: Tensor) -> LentPartArgs:
        """Several tensors must be packed. Its place in the window is still to be filled in."""
        addresses = [tensors.hold(part) for part in own]
        return LentPartArgs(
            own=min(addresses),
            distances=tensors.hold(Stack(own).table()) if len(own) > 1 else 0,
            slots=tensors.hold(slots),
            bytes=slots.numel() // len(slots) * slots.element_size(),
            offset=0,
            dtype=DTYPES.index(slots.dtype) if slots.dtype in DTYPES else 0,
        )

    def _start_on(
        self,
        request: Request,
        tensors: InFlightTensors,
        holdings: Holdings,
        parts: list[LentPartArgs],
        repays: bool,
    ) -> Callable[[], None]:
        table, num_local = holdings
        tensors.inputs.append(table)
        sizes = table.shape[1], num_local
        return self._start_loan(request, tensors, table.data_ptr(), *sizes, parts, repays)

    def _start_loan(
        self,
        request: Request,
        tensors: InFlightTensors,
        table: int,
        num_slots: int,
        num_local: int,
        parts: list[LentPartArgs],
        repays: bool,
    ) -> Callable[[], None]:
        placed, end = [], 0
        for part in parts:
            placed.append(part._replace(offset=end))
            end += -(-num_slots * part.bytes // _ALIGNMENT) * _ALIGNMENT
        request.header.window_bytes = end
        args = LendingArgs(
            repays=repays,
            table=table,
            num_slots=num_slots,
            num_local_experts=num_local,
            failed=0 if repays else tensors.new((1,), torch.int32).data_ptr(),
            parts=placed,
            unload_blocks=_num_sms(self.device),
        )
        launch = self._launch_args(request)
        return self._channel.start(args, launch, tensors, None, blocking=not repays)


def _is_packed(own: Own, slots: Tensor) -> bool:
    """Whether the kernels can use these tensors where they are."""
    is_whole = slots.numel() // len(slots) * slots.element_size() % 16 == 0
    return (len(own) == 1 or is_whole) and all(
        type(part) in (Tensor, torch.nn.Parameter)
        and part.is_contiguous()
        and part.data_ptr() % 16 == 0
        for part in own
    )


@functools.cache
def _num_sms(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count
