"""One group's connection for the kernels: its stream, control blocks, window and mailbox."""

import collections
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

from ep_layers import kernels
from ep_layers.errors import EPError
from ep_layers.transport import topology
from ep_layers.transport.group import Meeting
from ep_layers.transport.header import diagnose, unpack_headers
from ep_layers.transport.window import CannotMap, map_blocks

T = TypeVar("T")

_GROWTH = 1.25  # so that a slowly rising T does not grow the window in every step
_POLL_SECONDS = 0.05  # how often a waiting host lets Python handle signals
_CLOSE_SECONDS = 1.0

# PyTorch's allocator may name a stream long after its last use, so streams are reused, not freed.
_spare_streams: dict[torch.device, list[torch.cuda.Stream]] = collections.defaultdict(list)
# Closed, but a kernel or a captured graph may still use their memory.
_retired: list["Channel"] = []


class Channel:
    def __init__(
        self, meeting: Meeting, device: torch.device, one_host: bool, timeout: float
    ) -> None:
        _free_retired()
        native, group = kernels.extension(), meeting.group
        self._meeting, self._device, self._one_host = meeting, device, one_host
        self._controls = map_blocks(meeting, device, native.CONTROL_BYTES, one_host, timeout)
        self._mailbox = torch.zeros(
            native.MAILBOX_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True
        )
        # Not from PyTorch's pool, where it could be some communicator's stream as well.
        self.stream = (
            _spare_streams[device].pop()
            if _spare_streams[device]
            else torch.cuda.ExternalStream(native.create_urgent_stream(device.index), device)
        )
        self.launcher = native.Launcher(
            device.index,
            self.stream.cuda_stream,
            group.rank,
            group.size,
            self._controls.address,
            self._controls.block_bytes,
            self._mailbox.data_ptr(),
        )
        self.window: Any = None
        self.window_bytes = 0
        self.captured = False
        self._closed = False
        self._num_reports = 0
        meeting.exchange(None, timeout)  # every control block is zero before any is written

    def open(
        self, launch: Callable[[int], None], window_bytes: int, timeout: float, wait: bool
    ) -> Any:
        """Open an operation with `launch(report_id)`, growing the window as needed.

        Returns the kernel's report if the host waited: because of `wait`, or because the window is
        too small. Ranks that agree on a call also agree on the latter.
        """
        self.raise_if_missing(timeout)
        if self._closed:
            raise EPError("the Dispatchers that used this window are closed")
        if not wait and window_bytes <= self.window_bytes:
            self.captured = self.captured or torch.cuda.is_current_stream_capturing()
            launch(0)
            return None
        topology.refuse_capture(
            "a dispatch without max_recv_rows" if wait else "growing the window"
        )
        while True:
            self._num_reports += 1
            launch(self._num_reports)
            while not self.launcher.wait_for_report(self._num_reports, _POLL_SECONDS):
                pass  # the kernel has the deadline
            report = self.launcher.report()
            if not report.must_grow:
                self.raise_if_missing(timeout)
                return report
            self._grow(report.max_window_bytes, timeout)

    def _grow(self, needed: int, timeout: float) -> None:
        """All ranks have just exchanged headers, so none uses a window."""
        num_bytes = max(needed, int(self.window_bytes * _GROWTH))
        try:
            window = map_blocks(self._meeting, self._device, num_bytes, self._one_host, timeout)
        except CannotMap as error:
            raise EPError(f"the window cannot grow to {num_bytes} bytes: {error}") from None
        self.launcher.set_window(window.address, window.block_bytes)
        if self.window is not None:
            self.window.release()
        self.window, self.window_bytes = window, window.block_bytes

    def raise_if_missing(self, timeout: float) -> None:
        if not self._closed and (missing := self.launcher.missing_ranks()):
            self._meeting.group.end(missing, f"left, or did not arrive within {timeout:g} s")

    def raise_fault(self) -> None:
        if headers := self.launcher.take_fault():
            raise diagnose(unpack_headers(headers)) or EPError("a transfer failed")

    def wait_until_idle(self, seconds: float) -> bool:
        start = time.monotonic()
        while not self.launcher.is_idle():
            waited = time.monotonic() - start
            if waited > seconds:
                return False
            time.sleep(min(waited / 100, 0.01))
        return True

    def close(self, *, abort: bool, seconds: float = _CLOSE_SECONDS) -> None:
        """Tell the other ranks, and free the memory if the stream runs dry within `seconds`."""
        self._closed = True
        _retired.append(self)
        self.launcher.leave(abort)
        self.wait_until_idle(seconds)
        _free_retired()

    def _free(self) -> bool:
        if self.captured or not self.launcher.is_idle():
            return False
        for mapping in (self.window, self._controls):
            if mapping is not None:
                mapping.release()
        self.window, self.window_bytes = None, 0
        _spare_streams[self._device].append(self.stream)
        return True


def _free_retired() -> None:
    _retired[:] = [channel for channel in _retired if not channel._free()]


class Transfer(Generic[T]):
    """Keeps a transfer's tensors from the allocator until the caller's stream has waited for it.

    `record_stream` would do that too, but a host that runs ahead then frees everything late. It is
    left for a hook that is dropped, or called on another stream.
    """

    def __init__(self, channel: Channel, device: torch.device) -> None:
        self._tensors: list[torch.Tensor] = []
        self._channel, self._device = channel, device
        self.origin = torch.cuda.current_stream(device)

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
        return tensor

    def hook(self, result: T) -> Callable[[], T]:
        """Call this after the last launch."""
        done = self._channel.stream.record_event()

        def wait() -> T:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(done)
            if stream != self.origin:
                self._record(stream)
            self._tensors = []
            return result

        return wait

    def _record(self, stream: torch.cuda.Stream) -> None:
        for tensor in self._tensors:
            tensor.record_stream(stream)

    def __del__(self) -> None:
        self._record(self._channel.stream)


def packed(tensor: torch.Tensor) -> torch.Tensor:
    if type(tensor) is not torch.Tensor or tensor.is_neg() or tensor.data_ptr() == 0:
        # Its memory may not hold its values: a functional collective's result, or a zero gradient.
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
