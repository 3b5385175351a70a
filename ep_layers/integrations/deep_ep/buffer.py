"""The Buffer's calls, with DeepEP's names and order of arguments."""

from collections.abc import Callable
from functools import partial
from typing import NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from ep_layers.errors import InvalidInput
from ep_layers.integrations.deep_ep import normal_mode
from ep_layers.integrations.deep_ep.dispatchers import (
    Dispatchers,
    require_group,
    require_unset,
    unsupported,
)
from ep_layers.integrations.deep_ep.low_latency_mode import LowLatencyHandle, LowLatencyMode
from ep_layers.integrations.deep_ep.normal_mode import NormalHandle
from ep_layers.integrations.deep_ep.packers import Format
from ep_layers.integrations.deep_ep.rows import Rows
from ep_layers.integrations.deep_ep.streams import Streams
from ep_layers.integrations.deep_ep.utils import Config, EventHandle, EventOverlap
from ep_layers.validation import check_size

_NO_MASKS = "a missing rank raises PeerTimeout, and ranks cannot be masked"


class Buffer:
    """Dispatch and combine on `group`, for code written against DeepEP V1.

    Building one is local, and the ranks connect in their first call. L is a rank's number of
    experts, and C is R times `num_max_dispatch_tokens_per_rank`. Rows are bfloat16, float16 or
    float32. A call with a bad argument raises `InvalidInput`, and fails on the other ranks too.

    Args:
        group: The ranks that share the experts.
        num_nvl_bytes, num_rdma_bytes, low_latency_mode, num_qps_per_rank: Ignored.
        allow_mnnvl, use_fabric, explicitly_destroy: Ignored.
        allow_nvlink_for_low_latency_mode, enable_shrink, comm: Only the default is supported.
    """

    num_sms = 20

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        use_fabric: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: object = None,
    ) -> None:
        if group is None and comm is not None:
            unsupported("comm", "pass a ProcessGroup as group")
        group = require_group(group)
        if enable_shrink:
            unsupported("enable_shrink=True", _NO_MASKS)
        if low_latency_mode and not allow_nvlink_for_low_latency_mode:
            unsupported("allow_nvlink_for_low_latency_mode=False", "leave it True")
        self.group, self.rank, self.group_size = group, group.rank(), group.size()
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode, self.explicitly_destroy = low_latency_mode, explicitly_destroy
        self._dispatchers = Dispatchers(group)
        self._low_latency = LowLatencyMode(self._dispatchers)
        self._streams = Streams()

    def check(self) -> None:
        """Wait for the transfers so far, and raise the first error that one has reported."""
        self._dispatchers.check()

    def destroy(self) -> None:
        """Give up the windows. This needs no other rank."""
        self._dispatchers.close()
        self._low_latency = LowLatencyMode(self._dispatchers)

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Whether FP8 rows are supported.

        Returns:
            True, because they are on every device.
        """
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """Set the SM count of normal-mode calls that are given no `config`.

        Args:
            new_num_sms: The most SMs that a dispatch or combine kernel takes.
        """
        Buffer.num_sms = check_size("new_num_sms", new_num_sms)

    @staticmethod
    def capture() -> EventOverlap:
        """Record an event.

        Returns:
            An event that marks the work queued on the current stream so far.
        """
        return EventOverlap(EventHandle())

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        """The default settings of a normal-mode call.

        Args:
            num_ranks: Ignored.

        Returns:
            A `Config` with the SM count of `set_num_sms`.
        """
        return Config(Buffer.num_sms)

    get_combine_config = get_dispatch_config

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """The size of buffer to ask for.

        Args:
            num_max_dispatch_tokens_per_rank, hidden, num_ranks, num_experts: Ignored.

        Returns:
            0, because the window sizes itself.
        """
        return 0

    def get_comm_stream(self) -> torch.cuda.Stream:
        """The communication stream.

        Returns:
            The stream of normal-mode calls with `async_finish`. The other calls also follow it.
        """
        return self._streams.side()

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, None, Tensor, Tensor, EventOverlap]:
        """Count the tokens for each rank and expert.

        Args:
            topk_idx: `[T, K]` int64 or int32 expert ids, where -1 is no route.
            num_experts: E, which is a multiple of R.
            previous_event, async_finish, allocate_on_comm_stream: As for `dispatch`.

        Returns:
            `num_tokens_per_rank` (`[R]` int32), None, `num_tokens_per_expert` (`[E]` int32),
            `is_token_in_rank` (`[T, R]` bool) and an event.
        """
        call = partial(normal_mode.layout, topk_idx, num_experts, self.group_size)
        return self._streams.run(call, (topk_idx,), previous_event, async_finish)

    def dispatch(
        self,
        x: Rows,
        handle: NormalHandle | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[
        Rows, Tensor | None, Tensor | None, list[int] | None, NormalHandle | None, EventOverlap
    ]:
        """Send each token once to each rank that holds one of its experts.

        Args:
            x: `[T, H]` rows, or a pair of e4m3 rows and their `[T, S]` float32 or int32 scales.
            handle: An earlier dispatch's handle, whose routes are then used.
            num_tokens_per_rank, is_token_in_rank, num_tokens_per_expert: The dispatch layout.
            num_tokens_per_rdma_rank, allocate_on_comm_stream: Ignored.
            topk_idx, topk_weights: `[T, K]` expert ids and float32 weights; both or neither.
            expert_alignment: The counts returned are rounded up to a multiple of this.
            num_worst_tokens: If not 0, a fixed N, which avoids the CPU-GPU synchronization.
            config: The SM count. None takes that of `set_num_sms`.
            previous_event: An event that the call waits for.
            async_finish: Whether to run on the communication stream, and return its event.

        Returns:
            The `[N, H]` rows in the form of `x`, their `[N, K]` local ids and weights, the number
            of routes to each local expert, a handle and an event. Given a handle, all but the rows
            and the event are None.
        """
        routes = normal_mode.RoutingArguments(
            num_tokens_per_rank, num_tokens_per_expert, is_token_in_rank, topk_idx, topk_weights
        )
        common, num_sms = (self._dispatchers, x, routes), _num_sms(config)
        if handle is not None:
            call = partial(normal_mode.dispatch_cached, *common, handle, num_sms)
        elif num_worst_tokens:
            call = partial(normal_mode.dispatch_static, *common, num_worst_tokens, num_sms)
        else:
            call = partial(normal_mode.dispatch, *common, expert_alignment, num_sms)
        return self._streams.run(call, (x, routes), previous_event, async_finish)

    def combine(
        self,
        x: Tensor,
        handle: NormalHandle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Send rows back to their source ranks, and sum those of each token.

        Args:
            x: `[N, H]` rows.
            handle: The handle of their dispatch.
            topk_weights: `[N, K]` float32 values that are summed likewise.
            bias: One or two `[T, H]` tensors to add to the sum.
            config, previous_event, async_finish, allocate_on_comm_stream: As for `dispatch`.

        Returns:
            The `[T, H]` sums, the `[T, K]` sums of `topk_weights` or None, and an event.
        """
        call = partial(
            normal_mode.combine, self._dispatchers, x, handle, topk_weights, bias, _num_sms(config)
        )
        return self._streams.run(call, (x, topk_weights, bias), previous_event, async_finish)

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """Does nothing, because each mode has its own window.

        Args:
            num_max_dispatch_tokens_per_rank, hidden, num_experts: Ignored.
        """

    @torch.no_grad()
    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        **others: object,
    ) -> tuple[Rows, Tensor, LowLatencyHandle, EventOverlap, Callable[[], None] | None]:
        """Send each token to its experts, with no CPU-GPU synchronization.

        Args:
            x: `[T, H]` rows, where H is a multiple of 16.
            topk_idx: `[T, K]` int64 or int32 expert ids, where -1 is no route and K is at most 32.
            num_max_dispatch_tokens_per_rank: The limit on T, which is the same on every rank.
            num_experts: E, which is a multiple of R.
            cumulative_local_expert_recv_stats: `[L]` int32 totals, to which the counts are added.
            dispatch_wait_recv_cost_stats: Only None is supported.
            use_fp8: Whether to cast the rows to e4m3, with a scale for each 128 channels.
            round_scale: Whether to round the scales up to powers of two.
            use_ue8m0: Whether to pack four such scales in an int32. H is then a multiple of 512.
            async_finish: Whether to return an event. The call stays on the current stream.
            return_recv_hook: Whether to return a hook that completes the call, and no event.
            **others: Options of DeepEP's forks, such as `use_nvfp4`. They must be None or False.

        Returns:
            The `[L, C, H]` rows, paired with their scales if `use_fp8`, each expert's number of
            rows (`[L]` int32), a handle, an event, and the hook or None.
        """
        require_unset(dispatch_wait_recv_cost_stats=dispatch_wait_recv_cost_stats, **others)
        if use_fp8 and use_ue8m0 and not round_scale:
            raise InvalidInput("use_ue8m0=True needs round_scale=True; set both or neither")
        blocking = LowLatencyMode.is_blocking(async_finish, return_recv_hook)
        rows, counts, handle, hook = self._low_latency.dispatch(
            x,
            topk_idx,
            num_max_dispatch_tokens_per_rank,
            num_experts,
            cumulative_local_expert_recv_stats,
            Format(use_fp8, round_scale, use_fp8 and use_ue8m0),
            blocking,
        )
        return rows, counts, handle, *_ending(hook, async_finish, return_recv_hook)

    @torch.no_grad()
    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: LowLatencyHandle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
        **others: object,
    ) -> tuple[Tensor, EventOverlap, Callable[[], None] | None]:
        """Send the experts' rows back, and take each token's weighted sum.

        Args:
            x: `[L, C, H]` rows.
            topk_idx, handle: Those of the dispatch.
            topk_weights: `[T, K]` float32 weights.
            use_logfmt, combine_wait_recv_cost_stats: Only the default is supported.
            zero_copy: Whether to read `get_next_low_latency_combine_buffer` in place of `x`.
            async_finish, return_recv_hook, **others: As for `low_latency_dispatch`.
            out: A contiguous, 16-byte aligned `[T, H]` tensor for the result.

        Returns:
            The `[T, H]` sums, an event, and the hook or None.
        """
        if use_logfmt:
            unsupported("use_logfmt=True", "leave it False, and rows travel exactly")
        require_unset(combine_wait_recv_cost_stats=combine_wait_recv_cost_stats, **others)
        blocking = LowLatencyMode.is_blocking(async_finish, return_recv_hook)
        y, hook = self._low_latency.combine(
            x, topk_idx, topk_weights, handle, zero_copy, out, blocking
        )
        return y, *_ending(hook, async_finish, return_recv_hook)

    def get_next_low_latency_combine_buffer(self, handle: LowLatencyHandle) -> Tensor:
        """The input of a combine with `zero_copy`.

        Args:
            handle: The handle of the dispatch.

        Returns:
            An `[L, C, H]` bfloat16 tensor to fill.
        """
        return self._low_latency.combine_buffer(handle)

    def get_local_buffer_tensor(self, *args: object, **kwargs: object) -> NoReturn:
        """Not supported: it raises `InvalidInput`.

        Args:
            *args, **kwargs: Ignored.
        """
        unsupported("get_local_buffer_tensor", "the window is private; allocate a tensor")

    def low_latency_update_mask_buffer(self, *args: object, **kwargs: object) -> NoReturn:
        """Not supported: it raises `InvalidInput`.

        Args:
            *args, **kwargs: Ignored.
        """
        unsupported("low_latency_update_mask_buffer", _NO_MASKS)

    def low_latency_query_mask_buffer(self, *args: object, **kwargs: object) -> NoReturn:
        """Not supported: it raises `InvalidInput`.

        Args:
            *args, **kwargs: Ignored.
        """
        unsupported("low_latency_query_mask_buffer", _NO_MASKS)

    def low_latency_clean_mask_buffer(self) -> NoReturn:
        """Not supported: it raises `InvalidInput`."""
        unsupported("low_latency_clean_mask_buffer", _NO_MASKS)


def _num_sms(config: Config | None) -> int:
    if config is not None and not isinstance(config, Config):
        raise InvalidInput(f"config is of type {type(config).__name__}; pass this package's Config")
    return Buffer.num_sms if config is None else config.num_sms


def _ending(
    hook: Callable[[], None], async_finish: bool, return_recv_hook: bool
) -> tuple[EventOverlap, Callable[[], None] | None]:
    """A low-latency call stays on the caller's stream, so its event is only a marker."""
    return Buffer.capture() if async_finish else EventOverlap(), hook if return_recv_hook else None


def window_bytes_of(buffer: Buffer) -> int:
    """The size of this rank's largest window."""
    return buffer._dispatchers.window_bytes
