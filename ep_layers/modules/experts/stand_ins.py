"""FP8 rows behind stand-ins, where code that knows nothing of them comes between the steps."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ep_layers import _torch_internals as internals
from ep_layers.modules.experts.base import GroupedExperts
from ep_layers.plan import Dispatched
from ep_layers.transport import fp8
from ep_layers.transport.peer.inflight import current_stream


def is_watched(experts: nn.Module) -> bool:
    """Whether a hook of the user's would be given a stand-in."""
    assert isinstance(experts, GroupedExperts)
    return experts.has_user_hooks() or internals.has_backward_hooks(experts)


def run_widened(experts: Callable[..., Tensor], got: Dispatched, *others: object) -> Tensor:
    """`experts(got, *others)` on rows and gradients with values, which the user's hooks can read.

    The experts cast them again, which changes no value.
    """
    rows = experts(dataclasses.replace(got, tokens=_Widen.apply(got.tokens), scales=None), *others)
    return _with_hook(rows, _widened)


class Handover:
    """For a schedule that gives each step a stream and a graph of its own.

    Between two graphs autograd copies a gradient, and a stand-in's copy carries nothing.
    """

    def __init__(self) -> None:
        self._gradients: list[Tensor] = []

    def from_experts(self, rows: Tensor) -> Tensor:
        return _with_hook(rows, lambda _: read_on_this_stream(self._gradients.pop()))

    def to_combine(self, rows: Tensor) -> Tensor:
        return _with_hook(rows, lambda grad: self._gradients.append(grad))


def _with_hook(rows: Tensor, hook: Callable[[Tensor], Tensor | None]) -> Tensor:
    """On a view, so that it runs before any that the rows have."""
    if not (rows.requires_grad and torch.is_grad_enabled()):
        return rows
    view = rows.view_as(rows)
    view.register_hook(hook)
    return view


def read_on_this_stream(stand_in: Tensor) -> Tensor:
    if stand_in.is_cuda:
        for part in fp8.carried_by(stand_in) or ():
            part.record_stream(current_stream(stand_in.device))
    return stand_in


def _widened(stand_in: Tensor) -> Tensor:
    rows = fp8.carried_by(stand_in)
    assert rows is not None
    return fp8.dequantize(*rows, stand_in.dtype)


class _Widen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stand_in: Tensor) -> Tensor:
        return _widened(stand_in)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad
