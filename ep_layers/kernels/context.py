"""The CUDA context that a Triton launch needs."""

import torch


class context_of(torch.cuda.device_of):
    """Makes a tensor's device current, and binds its context to this thread. No-op on a CPU.

    A new thread, such as autograd's, reports device 0 but has no context, and `device_of` skips
    cudaSetDevice when the number already matches. Triton's descriptors then fail in the driver.
    `set_device` never skips it, queues nothing, and may be called during a graph's capture.
    """

    def __enter__(self) -> None:
        super().__enter__()
        torch.cuda.set_device(self.idx)
