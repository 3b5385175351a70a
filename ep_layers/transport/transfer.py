"""The tensors of one transfer, on their way to and from a kernel."""

import torch

_streams: dict[tuple[int, int], torch.cuda.Stream] = {}


def current_stream(device: torch.device) -> torch.cuda.Stream:
    """As torch.cuda.current_stream, at a tenth of its cost, and always the same object."""
    key = device.index, torch._C._cuda_getCurrentRawStream(device.index)
    if key not in _streams:
        _streams[key] = torch.cuda.current_stream(device)
    return _streams[key]


class Transfer:
    """Keeps a transfer's tensors from the allocator until the caller's stream has waited for it.

    `record_stream` would do that too, but a host that runs ahead then frees everything late. It is
    left for a hook that is dropped, or called on another stream.
    """

    def __init__(self, device: torch.device, kernel_stream: torch.cuda.Stream) -> None:
        self._tensors: list[torch.Tensor] = []
        self._results: list[torch.Tensor] = []
        self._device, self._kernel_stream = device, kernel_stream
        self.origin = current_stream(device)

    def keep(self, *tensors: torch.Tensor) -> None:
        self._tensors += tensors

    def hold(self, tensor: torch.Tensor | None) -> int:
        """The tensor's address. It is copied first unless it is contiguous and 16-byte aligned."""
        if tensor is None:
            return 0
        tensor = packed(tensor)
        self._tensors.append(tensor)
        return tensor.data_ptr()

    def new(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self._device)
        self._tensors.append(tensor)
        self._results.append(tensor)
        return tensor

    def take_results(self) -> list[torch.Tensor]:
        """The tensors made by `new`."""
        results, self._results = self._results, []
        return results

    def release(self, stream: torch.cuda.Stream) -> None:
        """`stream` is now behind the transfer's last kernel."""
        if stream is not self.origin:
            for tensor in self._tensors:
                tensor.record_stream(stream)
        self._tensors, self._results = [], []

    def __del__(self) -> None:
        if self._tensors:
            self.release(self._kernel_stream)


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def packed(tensor: torch.Tensor) -> torch.Tensor:
    address = tensor.data_ptr() if type(tensor) is torch.Tensor and not tensor.is_neg() else 0
    if address == 0:
        # Its memory may not hold its values: a functional collective's result, or a zero gradient.
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
    if address % 16 == 0 and tensor.is_contiguous():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
