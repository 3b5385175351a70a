"""What `EPMoELayer.start` returns."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Generic, TypeVar

import torch

from ep_layers.errors import EPError

T = TypeVar("T")


class Stage(Generic[T]):
    """A step of a call. It runs once, in the grad mode in which it was made, and drops the call."""

    def __init__(self, call: AbstractContextManager[object], step: Callable[[], T]) -> None:
        self._pending = [(call, step)]
        self._grad_enabled = torch.is_grad_enabled()
        self._results: list[T] = []

    def __call__(self) -> T:
        if self._pending:
            call, step = self._pending.pop()
            with torch.set_grad_enabled(self._grad_enabled), call:
                self._results.append(step())
        if not self._results:
            raise EPError("this stage of the layer's call has failed; start a new call")
        return self._results[0]
