"""The tensors of one transfer, on their way to and from a kernel."""

import torch

from ep_layers import _torch_internals as internals

_PLAIN = torch.Tensor, torch.nn.Parameter
_streams: dict[tuple[int, int], torch.cuda.Stream] = {}


def current_stream(device: torch.device) -> torch.cuda.Stream:
    """As torch.cuda.current_stream, at a tenth of its cost, and always the same object."""
    index = device.index
    key = index, internals.raw_stream(index)
    if (stream := _streams.get(key)) is None:
        stream = _streams[key] = torch.cuda.current_stream(device)
    return stream


class InFlightTensors:
    """Keeps a transfer's tensors from the allocator until the caller's stream has waited for it.

    `record_stream` would do that too, but a host that runs ahead then frees everything late. It is
    left for a hook that is dropped, or called on another stream.
    """

    def __init__(self, device: torch.device, kernel_stream: torch.cuda.Stream) -> None:
        self.inputs: list[torch.Tensor] = []
        self.results: list[torch.Tensor] = []
        self._device, self._kernel_stream = device, kernel_stream
        self._device_is_current = internals.current_device() == device.index
        self.origin = current_stream(device)

    def hold(self, tensor: torch.Tensor | None) -> int:
        """The tensor's address. It is copied first unless it is contiguous and 16-byte aligned."""
        if tensor is None:
            return 0
        if not (address := _usable_address(tensor)):
            tensor = _copy(tensor)
            address = tensor.data_ptr()
        self.inputs.append(tensor)
        return address

    def new(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """A tensor of one or two dimensions."""
        if self._device_is_current:
            tensor = internals.empty_strided_cuda(
                shape, (shape[1] or 1, 1) if len(shape) > 1 else (1,), dtype
            )
        else:
            tensor = torch.empty(shape, dtype=dtype, device=self._device)
        self.results.append(tensor)
        return tensor

    def release(self, stream: torch.cuda.Stream) -> None:
        """`stream` is now behind the transfer's last kernel."""
        if stream is not self.origin:
            for tensor in self.inputs + self.results:
                tensor.record_stream(stream)
        self.inputs, self.results = [], []

    def __del__(self) -> None:
        if self.inputs or self.results:
            self.release(self._kernel_stream)


class Blanks:
    """Results for a rank that has run out of memory. If need be, they repeat one element."""

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self._bytes = torch.zeros(2, 8, dtype=torch.uint8, device=device)
            self._bytes[1] = 255  # NaN in every type of float

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return self._filled(0, shape, dtype)

    def nans(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return self._filled(1, shape, dtype)

    def _filled(self, index: int, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        repeated = self._bytes[index].view(dtype)[0].expand(shape).detach()
        try:
            return _copy(repeated)
        except torch.OutOfMemoryError:
            return repeated


def new_on_current_gpu(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """As InFlightTensors.new, for a caller that knows the device to be current."""
    return internals.empty_strided_cuda(
        shape, (shape[1] or 1, 1) if len(shape) > 1 else (1,), dtype
    )


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def packed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if _usable_address(tensor) else _copy(tensor)


def is_packed(tensor: torch.Tensor) -> bool:
    return bool(_usable_address(tensor))


def _usable_address(tensor: torch.Tensor) -> int:
    # Its memory may not even hold its values: a functional collective's result, or a zero gradient.
    if type(tensor) not in _PLAIN or tensor.is_neg() or not tensor.is_contiguous():
        return 0
    address = tensor.data_ptr()
    return 0 if address % 16 else address


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return copy.copy_(tensor.detach())
