"""Small tensors that every call on one rank needs, kept so that no call has to fill them."""

from collections.abc import Callable

import torch
from torch import Tensor

from ep_layers import _torch_internals as internals


class Constants:
    """Each stream has its own. So does a graph, since it may be replayed on any."""

    def __init__(self) -> None:
        self._kept: dict[tuple[object, int, int], Tensor] = {}

    def numbers(self, tokens: Tensor) -> Tensor:
        """The bits of 0 to T - 1 in int32, as float32 rows [T, 1]."""
        return self._get(_numbers, tokens.shape[0], tokens)

    def zero(self, like: Tensor) -> Tensor:
        """One int32, for kernels that leave it zero."""
        return self._get(_zeros, 1, like)

    def _get(self, make: Callable[[int, Tensor], Tensor], size: int, like: Tensor) -> Tensor:
        if not like.is_cuda or torch.cuda.is_current_stream_capturing():
            return make(size, like)
        device = like.get_device()
        key = make, device, internals.raw_stream(device)
        if (kept := self._kept.get(key)) is None or kept.shape[0] != size:
            kept = self._kept[key] = make(size, like)
        return kept


def _numbers(size: int, like: Tensor) -> Tensor:
    return torch.arange(size, dtype=torch.int32, device=like.device).view(torch.float32).view(-1, 1)


def _zeros(size: int, like: Tensor) -> Tensor:
    return like.new_zeros(size, dtype=torch.int32)
