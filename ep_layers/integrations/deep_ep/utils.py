"""DeepEP's small classes: its tuning settings and its events."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch

from ep_layers.errors import InvalidInput
from ep_layers.validation import check_size


@dataclass(frozen=True)
class Config:
    """The settings of a normal-mode call. Our kernels have no queues, so only the first matters.

    Args:
        num_sms: The most SMs that a dispatch or combine kernel takes.
        num_max_nvl_chunked_send_tokens, num_max_nvl_chunked_recv_tokens: Ignored.
        num_max_rdma_chunked_send_tokens, num_max_rdma_chunked_recv_tokens: Ignored.

    Raises:
        InvalidInput: If `num_sms` is not a positive integer.
    """

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def __post_init__(self) -> None:
        check_size("num_sms", self.num_sms)

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """The size of buffer to ask for.

        Args:
            hidden_bytes, num_ranks: Ignored.

        Returns:
            0, because the window sizes itself.
        """
        return 0

    get_rdma_buffer_size_hint = get_nvl_buffer_size_hint


class EventHandle:
    """A CUDA event that marks the work queued on the current stream so far."""

    def __init__(self) -> None:
        self._event = None
        if torch.cuda.is_initialized():  # otherwise nothing is queued
            self._event = torch.cuda.current_stream().record_event()

    def current_stream_wait(self) -> None:
        """Make the current stream wait for the marked work."""
        if self._event is not None:
            torch.cuda.current_stream().wait_event(self._event)


@dataclass(eq=False)
class EventOverlap:
    """An event, or none. As a context manager it waits at the end of the block.

    Args:
        event: The event to wait for. With None there is nothing to wait for.
        extra_tensors: Tensors to keep alive for as long as this object.
    """

    event: EventHandle | None = None
    extra_tensors: tuple[torch.Tensor, ...] | None = None

    def __post_init__(self) -> None:
        self._hook: Callable[[], object] | None = None
        self._releases = False

    def current_stream_wait(self, release_handle: bool = False) -> Any:
        """Make the current stream wait for the event.

        Args:
            release_handle: Whether to drop the event afterwards.

        Returns:
            The first time, what the hook returns: the results of a call with `defer_epilogue`.
            Otherwise None.
        """
        if self.event is not None:
            self.event.current_stream_wait()
        if release_handle:
            self.event = None
        hook, self._hook = self._hook, None
        return None if hook is None else hook()

    def register_hook_after_wait(self, hook_after_wait: Callable[[], object]) -> None:
        """Have the next wait call a function.

        Args:
            hook_after_wait: The function. An event takes only one.
        """
        if self._hook is not None:
            raise InvalidInput("this event has a hook already; wait for it first")
        self._hook = hook_after_wait

    def __call__(self, release_handle: bool = False) -> Self:
        self._releases = release_handle
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.current_stream_wait(self._releases)
        self._releases = False
