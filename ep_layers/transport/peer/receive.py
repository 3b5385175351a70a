"""The receiving half of a low-latency call, which its hook or a later call launches."""

from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor

from ep_layers.errors import EPError
from ep_layers.transport.group.deadlock import LOST
from ep_layers.transport.peer.inflight import InFlightTensors, current_stream

T = TypeVar("T")


class Receive:
    """The second half of a call, launched at most once."""

    def __init__(self, launch: Callable[[int], None], tensors: InFlightTensors) -> None:
        self._launch: Callable[[int], None] | None = launch
        self._tensors = tensors
        self._captured = torch.cuda.is_current_stream_capturing()
        self.stream = tensors.origin
        self.is_lost = False  # its connection ended before it was launched

    @property
    def is_pending(self) -> bool:
        return self._launch is not None

    def abandon(self) -> None:
        """The hook is gone, and a graph replay would not know to complete its call."""
        if self.may_run_unasked():
            self.run()
        elif self._captured:  # its capture has ended
            self.cancel()

    def may_run_unasked(self) -> bool:
        """A graph must not gain, or lose, half of a call behind the caller's back."""
        return self._captured == torch.cuda.is_current_stream_capturing()

    def run(self) -> None:
        launch, self._launch = self._launch, None
        if launch is not None:
            self.stream = current_stream(self.stream.device)
            launch(self.stream.cuda_stream)
            self._tensors.release(self.stream)

    def cancel(self) -> None:
        self._launch = None
        self._tensors.release(self.stream)


class ReceiveHook(Generic[T]):
    def __init__(self, receive: Receive, result: T, tensors: list[Tensor]) -> None:
        self._receive, self._result, self._tensors = receive, result, tensors

    def __call__(self) -> T:
        receive = self._receive
        if receive.is_lost:
            raise EPError(LOST)
        receive.run()
        stream = current_stream(receive.stream.device)
        if stream is not receive.stream:  # a later start has run it, on another stream
            stream.wait_stream(receive.stream)
            for tensor in self._tensors:
                tensor.record_stream(stream)
        return self._result

    def __del__(self) -> None:
        if self._receive.is_pending:
            self._receive.abandon()
