"""DeepEP V2's buffer, with DeepEP's names of calls and arguments."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from ep_layers.errors import InvalidInput
from ep_layers.integrations.deep_ep.dispatchers import require_group, unsupported
from ep_layers.integrations.deep_ep.elastic_mode import DispatchCall, ElasticMode
from ep_layers.integrations.deep_ep.handle import EPHandle, contents_of, note_written
from ep_layers.integrations.deep_ep.rows import Bias, Rows
from ep_layers.integrations.deep_ep.streams import Streams
from ep_layers.integrations.deep_ep.utils import EventHandle, EventOverlap
from ep_layers.validation import check_number, check_size

_Event = EventHandle | EventOverlap | None
_ONLY_EXPERTS = "it does expert parallelism alone, so use DeepEP itself for that"
_LENDS_NONE = "its experts stay on their ranks"
# Calls that raise, by how their names start.
_OTHER_CALLS = re.compile(r"(get_|create_|destroy_)?(engram|pp|agrs|lb)_|all_gather")


def _refusal(name: str) -> Callable[..., NoReturn]:
    if not _OTHER_CALLS.match(name):
        raise AttributeError(f"ep_layers' ElasticBuffer has no attribute {name!r}")
    fix = _LENDS_NONE if name.startswith("lb_") else _ONLY_EXPERTS
    return lambda *args, **kwargs: unsupported(name, fix)


class _RefusingOtherCalls(type):
    def __getattr__(cls, name: str) -> Callable[..., NoReturn]:
        return _refusal(name)


class ElasticBuffer(metaclass=_RefusingOtherCalls):
    """Dispatch and combine on `group`, for code written against DeepEP V2.

    Building one is local, and the ranks connect in their first call. L is a rank's number of
    experts. Rows are bfloat16, float16 or float32. A call with a bad argument raises
    `InvalidInput`, and fails on the other ranks too.

    Args:
        group: The ranks that share the experts.
        num_bytes: Only kept as an attribute, because the window sizes itself. None takes the hint.
        num_cpu_bytes: Only 0 is supported.
        num_max_tokens_per_rank: The limit on T in a dispatch that gives none.
        hidden, num_topk, use_fp8_dispatch: Only used for that hint.
        deterministic: Ignored, because every result is.
        prefer_overlap_with_compute: False raises the default SM count to 64.
        num_gpu_timeout_secs: The seconds to wait for another rank.
        allow_hybrid_mode, allow_multiple_reduction, sl_idx, num_allocated_qps: Ignored.
        num_cpu_timeout_secs, explicitly_destroy: Ignored.
    """

    _copies_ids = True

    def __init__(
        self,
        group: dist.ProcessGroup,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int | None = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: int = 300,
        num_gpu_timeout_secs: float = 100,
        explicitly_destroy: bool = False,
    ) -> None:
        self.group = group = require_group(group)
        if num_cpu_bytes:
            unsupported("num_cpu_bytes", _ONLY_EXPERTS)
        timeout = check_number("num_gpu_timeout_secs", num_gpu_timeout_secs, positive=True)
        hint = self.get_buffer_size_hint(group, num_max_tokens_per_rank, hidden, num_topk)
        self.num_bytes = hint if num_bytes is None else num_bytes
        self.num_max_tokens_per_rank = num_max_tokens_per_rank
        self.rank_idx = self.scaleup_rank_idx = group.rank()
        self.num_ranks = self.num_scaleup_ranks = self.num_nvlink_ranks = group.size()
        self.scaleout_rank_idx, self.num_scaleout_ranks, self.num_rdma_ranks = 0, 1, 1
        self.deterministic, self.explicitly_destroy = deterministic, explicitly_destroy
        self.allow_hybrid_mode, self.num_allocated_qps = allow_hybrid_mode, num_allocated_qps
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self._mode = ElasticMode(group, prefer_overlap_with_compute, timeout)
        self._dispatchers, self._streams = self._mode.dispatchers, Streams()

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        return _refusal(name)

    def check(self) -> None:
        """Wait for the transfers so far, and raise the first error that one has reported."""
        self._dispatchers.check()

    def destroy(self) -> None:
        """Give up the windows. This needs no other rank."""
        self._dispatchers.close()

    @staticmethod
    def get_buffer_size_hint(
        group: dist.ProcessGroup,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        """A size by which programs decide whether they need a new buffer.

        Args:
            group, num_max_tokens_per_rank, hidden, num_topk: As for the buffer. K may be 0.
            use_fp8_dispatch, allow_hybrid_mode, allow_multiple_reduction: Ignored.

        Returns:
            The bytes of the 16-bit rows that one combine may return to a rank.
        """
        num_tokens = check_size("num_max_tokens_per_rank", num_max_tokens_per_rank, 0)
        num_ranks = require_group(group).size()
        copies = min(check_size("num_topk", num_topk, 0) or num_ranks, num_ranks)
        return 2 * num_tokens * copies * check_size("hidden", hidden, 0)

    @staticmethod
    def capture() -> EventHandle:
        """Record an event.

        Returns:
            An event that marks the work queued on the current stream so far.
        """
        return EventHandle()

    def get_comm_stream(self) -> torch.cuda.Stream:
        """The communication stream.

        Returns:
            The stream of calls with `async_with_compute_stream`. The other calls also follow it.
        """
        return self._streams.side()

    def get_logical_domain_size(self) -> tuple[int, int]:
        """The numbers of scale-out and scale-up ranks.

        Returns:
            1 and R, wherever the ranks are, because the handles count tokens by rank.
        """
        return 1, self.num_ranks

    get_physical_domain_size = get_logical_domain_size

    def get_theoretical_num_sms(
        self, num_experts: int, num_topk: int, *args: object, **kwargs: object
    ) -> int:
        """The default SM count.

        Args:
            num_experts, num_topk, *args, **kwargs: Ignored.

        Returns:
            Enough SMs to fill the usual links of this kind of GPU.
        """
        return self._mode.default_sms

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        """The default number of queue pairs.

        Args:
            num_sms: Ignored.

        Returns:
            0, because our kernels use none.
        """
        return 0

    def barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        """Make the current stream wait until every rank's has reached this call.

        Args:
            with_cpu_sync: Whether the CPU waits too.
            use_comm_stream, sequential: Ignored.
        """
        word = torch.zeros(1, 1, dtype=torch.int32, device=self._mode.device())
        self._streams.run(lambda: (self._dispatchers.gather(word),), (word,), None, False)
        if with_cpu_sync:
            self.check()

    def dispatch(
        self,
        x: Rows,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: _Event = None,
        *,
        previous_event_before_epilogue: _Event = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool | None = None,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
        defer_epilogue: bool = False,
    ) -> Any:
        """Send each token to its experts' ranks.

        Args:
            x: `[T, H]` rows, or a pair of e4m3 rows and their `[T, S]` float32 or int32 scales.
            topk_idx: `[T, K]` int64 or int32 expert ids, where -1 is no route. None with `handle`.
            topk_weights: `[T, K]` float32 weights, or None.
            cumulative_local_expert_recv_stats: `[L]` int32 totals, to which the counts are added.
            num_experts: E, which is a multiple of R.
            num_max_tokens_per_rank: The limit on T, which is the same on every rank.
            expert_alignment: Each expert's count is rounded up to a multiple of this.
            num_sms: The most SMs that a transfer takes. 0 takes the handle's count, or the default.
            previous_event, previous_event_before_epilogue: Events that the call waits for.
            async_with_compute_stream: Whether to run on the communication stream, and return its
                event.
            handle: An earlier dispatch's handle, whose routes and layout are then used.
            do_handle_copy: Whether the handle keeps a copy of `topk_idx`. By default an
                `ElasticBuffer`'s does, and an `EPBuffer`'s does not.
            do_cpu_sync: False makes N the worst case, which avoids the CPU-GPU synchronization.
            do_expand: Whether to give a row for each token and expert, in a segment for each
                expert, instead of one row for each token.
            use_tma_aligned_col_major_sf: Whether the scales arrive in column-major order.
            defer_epilogue: Whether to return only the event, whose wait gives the other results.
            num_qps, allocate_on_comm_stream: Ignored.
            do_zero_padding: Ignored, because the padding between segments is always zero.

        Returns:
            The `[N, H]` rows in the form of `x`, their local ids, their weights, a handle and an
            event. Ids and weights are `[N, K]`, or with `do_expand` None and `[N]`.
        """
        _check_deferral(defer_epilogue, async_with_compute_stream)
        if num_max_tokens_per_rank is None and handle is None:
            num_max_tokens_per_rank = self.num_max_tokens_per_rank
        call = DispatchCall(
            x=x,
            topk_idx=topk_idx,
            topk_weights=topk_weights,
            totals=cumulative_local_expert_recv_stats,
            num_experts=num_experts,
            max_tokens=num_max_tokens_per_rank,
            alignment=expert_alignment,
            num_sms=num_sms,
            copies_ids=self._copies_ids if do_handle_copy is None else do_handle_copy,
            waits=do_cpu_sync,
            expands=bool(do_expand),
            column_major=use_tma_aligned_col_major_sf,
        )

        def send() -> tuple[tuple[object, ...], EPHandle, tuple[object, ...]]:
            if handle is not None:
                return self._mode.dispatch_cached(call, handle), handle, ()
            arrival, new = self._mode.dispatch(call)
            return arrival, new, contents_of(new)

        inputs = call, contents_of(handle)
        events = previous_event, previous_event_before_epilogue
        arrival, used, _, event = self._streams.run(send, inputs, events, async_with_compute_stream)
        if handle is None:
            note_written(used, event.event)
        return _ending((*arrival, used), event, defer_epilogue)

    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Bias = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: _Event = None,
        *,
        previous_event_before_epilogue: _Event = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        defer_epilogue: bool = False,
    ) -> Any:
        """Send rows back to their source ranks, and sum those of each token.

        Args:
            x: `[N, H]` rows.
            handle: The handle of their dispatch.
            topk_weights: Float32 values in the shape of the dispatch's weights. They go back to
                their routes, and do not multiply the rows.
            bias: One or two `[T, H]` tensors to add to the sum.
            num_sms, num_qps, previous_event, previous_event_before_epilogue: As for `dispatch`.
            async_with_compute_stream, allocate_on_comm_stream, defer_epilogue: As for `dispatch`.

        Returns:
            The `[T, H]` sums, the `[T, K]` values of `topk_weights` or None, and an event.
        """
        _check_deferral(defer_epilogue, async_with_compute_stream)
        call = partial(self._mode.combine, x, handle, topk_weights, bias, num_sms)
        inputs, events = (x, topk_weights, bias), (previous_event, previous_event_before_epilogue)
        y, weights, event = self._streams.run(call, inputs, events, async_with_compute_stream)
        return _ending((y, weights), event, defer_epilogue)


class EPBuffer(ElasticBuffer):
    """`ElasticBuffer`, under the name and with the arguments that it has in DeepEP 2.5.

    Args:
        group, num_bytes, num_max_tokens_per_rank, hidden, num_topk, use_fp8_dispatch: As there.
        lb_allocation_plan_or_num_bytes: Only 0 is supported.
        **options: The others of `ElasticBuffer`.
    """

    _copies_ids = False

    def __init__(
        self,
        group: dist.ProcessGroup,
        num_bytes: int | None = None,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        lb_allocation_plan_or_num_bytes: int = 0,
        **options: Any,
    ) -> None:
        if lb_allocation_plan_or_num_bytes != 0:
            unsupported("lb_allocation_plan_or_num_bytes", _LENDS_NONE)
        sizes = num_max_tokens_per_rank, hidden, num_topk
        super().__init__(group, num_bytes, 0, *sizes, use_fp8_dispatch, **options)


def _check_deferral(defers: bool, is_async: bool) -> None:
    if defers and not is_async:
        raise InvalidInput("defer_epilogue=True needs async_with_compute_stream=True; set both")


def _ending(results: tuple[object, ...], event: EventOverlap, defers: bool) -> object:
    """No work is left for an epilogue, so only the results are deferred."""
    if not defers:
        return *results, event
    event.register_hook_after_wait(lambda: results)
    return event
