"""One Dispatcher's running totals, and its profiler ranges.

What a CUDA graph replays must be counted on the device. The rest is counted on the host, and
`read` adds the two.
"""

import contextlib
import copy
import os
from collections.abc import Collection, Iterator, Mapping
from time import perf_counter_ns
from typing import Any

import torch

from ep_layers import _torch_internals as internals
from ep_layers import kernels
from ep_layers.transport.header import Header, Operation

# The counters: one for each direction and one for redundant experts, and the same again for
# forwarding's intranode step.
DISPATCH, COMBINE, LENDING, INTRANODE = 0, 1, 2, 3
_NUM_COUNTERS = 6
# The words of each, as in Counters of csrc/common/layout.cuh.
CALLS, BUSY_NS, WAIT_NS, LINK_BYTES, NETWORK_BYTES = range(_WORDS := 5)
_LOADS = _NUM_COUNTERS * _WORDS

# Set by NVIDIA's profilers for the processes that they start.
_NVTX = "NVTX_INJECTION64_PATH" in os.environ and torch.backends.cuda.is_built()


def direction_of(header: Header) -> int:
    if header.operation >= Operation.COUNT:
        return LENDING
    return (
        DISPATCH
        if header.operation in (Operation.DISPATCH, Operation.COMBINE_BACKWARD)
        else COMBINE
    )


class _Blocked:
    """In a `with` block, the caller waits for the device or another rank. Blocks may nest."""

    def __init__(self) -> None:
        self.ns = 0
        self._starts: list[int] = []

    def __enter__(self) -> None:
        self._starts.append(perf_counter_ns() - self.ns)

    def __exit__(self, *exception: object) -> None:
        self.ns = perf_counter_ns() - self._starts.pop()


class TransferStats:
    def __init__(self, num_local_experts: int) -> None:
        self.totals: torch.Tensor | None = None  # the counters, and then the experts' loads
        self.blocked = _Blocked()
        self._ranges: list[contextlib.AbstractContextManager[object]] = []  # that are open
        self._host_ns = [0, 0, 0]
        self._lends = False
        self._counted = [0] * (_LOADS + num_local_experts)
        self._last_read = self._counted.copy()
        self._has_clock = True

    def connect(self, device: torch.device, node: Collection[int]) -> torch.Tensor:
        """Returns memory that must outlive every kernel and graph that counts here."""
        with torch.inference_mode(False):
            self.totals = torch.zeros(len(self._counted), dtype=torch.int64, device=device)
            self.loads = self.totals[_LOADS:]
            self._words = self.totals[:_LOADS].unbind()
        self.loads_address = self.loads.data_ptr()
        self._device, self._node = device, set(node)
        self._has_clock = device.type == "cpu" or kernels.load(device) is None
        return self.totals

    def with_segments(self, num_segments: int) -> "TransferStats":
        """The same totals, for dispatches to experts and slots, whose `loads` nothing reads."""
        self._lends = True
        view = copy.copy(self)
        with torch.inference_mode(False):
            view.loads = torch.zeros(num_segments, dtype=torch.int64, device=self._device)
        view.loads_address = view.loads.data_ptr()
        return view

    def address(self, counter: int, word: int = 0) -> int:
        return self._words[counter * _WORDS + word].data_ptr()

    def add(self, counter: int, word: int, amount: int) -> None:
        self._counted[counter * _WORDS + word] += amount

    def begin(self, name: str) -> int:
        """Start counting host time, inside a profiler range. Pass the result to `end`."""
        began = perf_counter_ns() - self.blocked.ns
        if internals.is_profiling() or _NVTX:
            self._ranges.append(_open_range(f"ep_layers.{name}"))
        return began

    def end(self, direction: int, began: int) -> None:
        if self._ranges:
            self._ranges.pop().__exit__(None, None, None)
        self._host_ns[direction] += perf_counter_ns() - self.blocked.ns - began

    # The rest of the counting is for transports that send messages. Our kernels do their own.

    @contextlib.contextmanager
    def transferring(self, direction: int) -> Iterator[None]:
        """Time what the block does, or puts on the current stream."""
        self._add_clock(direction, -1)
        try:
            yield
        finally:
            self._add_clock(direction, 1)

    @contextlib.contextmanager
    def meeting(self, direction: int) -> Iterator[None]:
        """Inside `transferring`: the block waits for the other ranks' hosts."""
        pauses = self._device.type == "cpu" or not torch.cuda.is_current_stream_capturing()
        if pauses:
            self._add_clock(direction, 1)
        start = perf_counter_ns()
        try:
            yield
        finally:
            waited = perf_counter_ns() - start
            if pauses:
                self._add_clock(direction, -1)
            self.add(direction, BUSY_NS, waited)
            self.add(direction, WAIT_NS, waited)
            if self._device.type == "cuda":  # on CPU the caller is blocked for the whole operation
                self.blocked.ns += waited

    def _add_clock(self, direction: int, sign: int) -> None:
        if self._device.type == "cpu":
            self.add(direction, BUSY_NS, sign * perf_counter_ns())
        elif self._has_clock:
            index = self._device.index
            stream = internals.raw_stream(index)
            kernels.extension().add_clock(index, stream, self.address(direction, BUSY_NS), sign)

    def count_call(self, direction: int, sent: Mapping[tuple[int, bool], int]) -> None:
        """`sent` has the bytes for each rank, by whether they left from the GPU."""
        captures = self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        amounts = {CALLS: 1, LINK_BYTES: 0, NETWORK_BYTES: 0}
        for (rank, from_gpu), num_bytes in sent.items():
            word = LINK_BYTES if rank in self._node else NETWORK_BYTES
            if captures and not from_gpu:  # a replay does not send these again
                self.add(direction, word, num_bytes)
            else:
                amounts[word] += num_bytes
        for word, amount in amounts.items():
            if not captures:
                self.add(direction, word, amount)
            elif amount:
                self._words[direction * _WORDS + word].add_(amount)

    def read(self) -> dict[str, Any]:
        """Dispatcher.stats(). No transfer may be running: a clock that is open reads nonsense."""
        now = self._counted.copy()
        if self.totals is not None:
            now = [a + b for a, b in zip(now, self.totals.tolist(), strict=True)]
        new = [a - b for a, b in zip(now, self._last_read, strict=True)]
        host_ns, self._host_ns[:], self._last_read = self._host_ns.copy(), [0, 0, 0], now

        def report(direction: int) -> dict[str, Any]:
            outer, inner = new[direction * _WORDS :], new[(INTRANODE + direction) * _WORDS :]
            wait_ns = outer[WAIT_NS] + inner[WAIT_NS]
            return {
                "calls": outer[CALLS],
                "wait_us": wait_ns / 1e3,
                "transfer_us": max(outer[BUSY_NS] - wait_ns, 0) / 1e3 if self._has_clock else None,
                "host_us": host_ns[direction] / 1e3,
                "inner_us": max(inner[BUSY_NS] - inner[WAIT_NS], 0) / 1e3,
                "nvlink_bytes": outer[LINK_BYTES] + inner[LINK_BYTES],
                "network_bytes": outer[NETWORK_BYTES],
            }

        return {
            "dispatch": report(DISPATCH),
            "combine": report(COMBINE),
            **({"lending": report(LENDING)} if self._lends else {}),
            "tokens_per_expert": new[_LOADS:],
        }


def _open_range(name: str) -> contextlib.AbstractContextManager[object]:
    # Unlike record_function this is no operator, so selective checkpointing does not see it.
    # torch.autograd.profiler.emit_nvtx turns it into an NVTX range too.
    scope: contextlib.AbstractContextManager[object]
    if internals.is_profiling():
        scope = internals.ProfilerRange(name)
    else:
        scope = torch.cuda.nvtx.range(name)
    scope.__enter__()
    return scope
