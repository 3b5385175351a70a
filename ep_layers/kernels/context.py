"""The CUDA context that a Triton launch needs."""

import threading

import torch


class _Thread(threading.local):
    def __init__(self) -> None:
        self.bound: set[int] = set()


_thread = _Thread()


class context_of(torch.cuda.device):
    """Makes a tensor's device current, and binds its context to this thread. No-op on a CPU.

    A new thread, such as autograd's, reports device 0 but has no context, and the base class skips
    cudaSetDevice when the number already matches. Triton's descriptors then fail in the driver.
    `set_device` never skips it, queues nothing, and may be called during a graph's capture. Once
    is enough: after that, a thread's device is that of its context.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self.idx, self.prev_idx = tensor.get_device(), -1

    def __enter__(self) -> None:
        super().__enter__()
        if self.idx not in _thread.bound:
            torch.cuda.set_device(self.idx)
            _thread.bound.add(self.idx)
