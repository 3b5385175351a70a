"""PyTorch's once_differentiable, entered only by the backward passes that need it."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def once_differentiable(backward: Callable[..., Any]) -> Callable[..., Any]:
    guarded = torch.autograd.function.once_differentiable(backward)

    @functools.wraps(backward)
    def run(*arguments: Any) -> Any:
        return (guarded if torch.is_grad_enabled() else backward)(*arguments)

    return run
