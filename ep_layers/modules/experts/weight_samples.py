"""A sample of the experts' weights, which shows a write that PyTorch does not count.

Each comparison is queued with the pass that it is for, so that no work has to drain for its answer.
"""

import torch
from torch import Tensor

from ep_layers.kernels.experts.fp8 import SAMPLE_WORDS, sample_weights
from ep_layers.modules.experts.kernel_choice import runs_hopper_kernels
from ep_layers.transport.peer.inflight import current_stream, is_packed

_ELEMENTS = 1024  # that stand for a projection in an `EagerSample`


class KernelSample:
    """One launch compares both projections, and writes its answer to the host."""

    def __init__(self, up: Tensor, down: Tensor) -> None:
        self._tensors = up, down, up.new_empty(SAMPLE_WORDS, dtype=torch.int32)
        self._flag: Tensor | None = None
        self._compared: dict[torch.cuda.Stream, torch.cuda.Event] = {}
        sample_weights(*self._tensors, None)

    def compare(self) -> None:
        if self._flag is None:
            self._flag = torch.zeros((), dtype=torch.int32, device="cpu", pin_memory=True)
        sample_weights(*self._tensors, self._flag)
        stream = current_stream(self._tensors[0].device)
        self._compared[stream] = stream.record_event(self._compared.get(stream))

    def has_differed(self) -> bool:
        for event in self._compared.values():
            event.synchronize()
        return bool(self._flag)


class EagerSample:
    """The same in PyTorch, for any device and strides. Its answer waits for the whole stream."""

    def __init__(self, up: Tensor, down: Tensor) -> None:
        self._weights = up, down
        self._sample = self._take()
        self._flag: Tensor | bool = False

    def compare(self) -> None:
        self._flag = (self._take() != self._sample).any() | self._flag

    def has_differed(self) -> bool:
        return bool(self._flag)

    def _take(self) -> Tensor:
        """Bytes from every matrix's first row, so that a NaN equals itself."""
        rows = [
            w[..., 0, : -(-_ELEMENTS * w.shape[-2:].numel() // w.numel())] for w in self._weights
        ]
        copies = [part.clone(memory_format=torch.contiguous_format) for part in rows]
        return torch.cat([part.flatten().view(torch.uint8) for part in copies])


Sample = KernelSample | EagerSample


def sample_of(up: Tensor, down: Tensor) -> Sample:
    if runs_hopper_kernels(up.device) and is_packed(up) and is_packed(down):
        return KernelSample(up, down)
    return EagerSample(up, down)
