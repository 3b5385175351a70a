"""A layer's call in stages, with one chunk's experts running while its neighbours travel.

Autograd runs nodes in the reverse of the order in which they were made, so the same schedule
overlaps the backward pass.
"""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

from ep_layers.dispatcher import Dispatcher
from ep_layers.errors import EPError
from ep_layers.plan import Dispatched, Plan

T = TypeVar("T")
# A chunk's tokens, and the function that starts their dispatch.
Chunk = tuple[Tensor, Callable[[], Callable[[], Dispatched]]]
Results = tuple[Tensor, Plan, Tensor | None]  # the arguments of combine


class Stage(Generic[T]):
    """A hook. It works once, in the grad mode in which it was made, and then drops its inputs."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._work: Callable[[], T] | None = work
        self._grad_enabled = torch.is_grad_enabled()
        self._results: list[T] = []

    def __call__(self) -> T:
        work, self._work = self._work, None
        if work is not None:
            with torch.set_grad_enabled(self._grad_enabled):
                self._results.append(work())
        if not self._results:
            raise EPError("this stage of the layer's call has failed; start a new call")
        return self._results[0]


def split(
    dispatcher: Dispatcher, count: int, rows: Tensor, topk_idx: Tensor, topk_weights: Tensor
) -> list[Chunk]:
    """`count` runs of tokens, empty ones included, so that every rank makes the same calls."""

    def chunk(x: Tensor, ids: Tensor, weights: Tensor) -> Chunk:
        return x, lambda: dispatcher.start_dispatch(x, ids, weights)

    if count == 1:
        return [chunk(rows, topk_idx, topk_weights)]
    sizes = [(rows.shape[0] + number) // count for number in range(count)]
    parts = [whole.split(sizes) for whole in (rows, topk_idx, topk_weights)]
    return [chunk(*inputs) for inputs in zip(*parts, strict=True)]


def start(
    dispatcher: Dispatcher,
    chunks: Sequence[Chunk],
    run_experts: Callable[[Dispatched, Tensor], Results],
    complete: Callable[[Tensor], Tensor],
) -> Stage[Stage[Tensor]]:
    """Start the first dispatch.

    The first hook leaves only the last combine in flight. The second gives `complete` of the
    chunks' sums [T, H].
    """
    arriving = [chunks[0][1]()]

    def run() -> Stage[Tensor]:
        sums: list[Tensor] = []
        results: list[Results] = []
        for number, (tokens, _) in enumerate(chunks):
            got = arriving.pop()()
            # Before the combine, or a dispatch that waits for the host would wait for that too.
            if number + 1 < len(chunks):
                arriving.append(chunks[number + 1][1]())
            returning = dispatcher.start_combine(*results.pop()) if number else None
            results.append(run_experts(got, tokens))
            del got
            if returning is not None:
                sums.append(returning())
        last = dispatcher.start_combine(*results.pop())
        return Stage(lambda: complete(torch.cat([*sums, last()]) if sums else last()))

    return Stage(run)
