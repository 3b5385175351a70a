"""Which stream a call runs on, unless it is one of V1's low-latency calls."""

from collections.abc import Callable, Iterator
from typing import TypeVarTuple

import torch

from ep_layers.integrations.deep_ep.utils import EventHandle, EventOverlap
from ep_layers.training.reducer import eagerly

Results = TypeVarTuple("Results")


class Streams:
    """Only a call with `async_finish` leaves the caller's stream."""

    def __init__(self) -> None:
        self._side: torch.cuda.Stream | None = None

    def side(self) -> torch.cuda.Stream:
        if self._side is None:
            self._side = torch.cuda.Stream(priority=-1)
        return self._side

    @eagerly
    @torch.no_grad()
    def run(
        self,
        call: Callable[[], tuple[*Results]],
        inputs: tuple[object, ...],
        previous: object,
        async_finish: bool,
    ) -> tuple[*Results, EventOverlap]:
        """The results of `call`, which reads `inputs`, and then an event.

        `previous` is an EventOverlap or EventHandle to wait for, or None. In a tuple of those, the
        first stands for the caller's stream, and the others are waited for as well.
        """
        if previous is None and not async_finish and self._side is None:
            return *call(), EventOverlap()
        events = previous if isinstance(previous, tuple) else (previous,)
        start, *others = (getattr(event, "event", event) for event in events)
        tensors = list(_cuda_tensors(inputs))
        if not tensors:
            return *call(), EventOverlap(EventHandle() if async_finish else None)
        if not async_finish:
            for event in filter(None, (start, *others)):
                event.current_stream_wait()
            self._follow_side()
            return *call(), EventOverlap()

        start, side, caller = start or EventHandle(), self.side(), torch.cuda.current_stream()
        for tensor in tensors:
            tensor.record_stream(side)
        with torch.cuda.stream(side):
            for event in filter(None, (start, *others)):
                event.current_stream_wait()
            results = call()
            done = EventHandle()
        for tensor in _cuda_tensors(results):
            tensor.record_stream(caller)
        return *results, EventOverlap(done)

    def _follow_side(self) -> None:
        """Calls run in order, and one may read an earlier one's results without its event."""
        if self._side is None:
            return
        with torch.cuda.stream(self._side):
            side_is_captured = torch.cuda.is_current_stream_capturing()
        if side_is_captured == torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream().wait_stream(self._side)


def _cuda_tensors(values: tuple[object, ...]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, tuple):
            yield from _cuda_tensors(value)
        elif isinstance(value, torch.Tensor) and value.is_cuda:
            yield value
