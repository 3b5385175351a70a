"""What ElasticBuffer's calls check and do, on the stream that it has chosen."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ep_layers.dispatcher import Dispatcher, connection_of, start_refused_dispatch
from ep_layers.errors import CapacityExceeded, InvalidInput
from ep_layers.integrations.deep_ep import expert_layout, rank_layout, routes, rows
from ep_layers.integrations.deep_ep.dispatchers import (
    Dispatchers,
    check_totals,
    local_experts,
    tell_peers,
    telling_peers,
    with_sms,
)
from ep_layers.integrations.deep_ep.expert_layout import ExpertLayout
from ep_layers.integrations.deep_ep.handle import EPHandle, layout_of, new_handle
from ep_layers.integrations.deep_ep.rank_layout import Arrival, RankLayout
from ep_layers.integrations.deep_ep.rows import Bias, Rows
from ep_layers.transport.peer import sm_count
from ep_layers.validation import INDEX_DTYPES, check_size, check_tensor

# Calls with no synchronization and limits up to these take the low-latency kernels.
_LOW_LATENCY_TOKENS, _LOW_LATENCY_GROUP_TOKENS, _LOW_LATENCY_EXPERTS = 256, 4096, 4096
_SMS_WITHOUT_OVERLAP = 64


class DispatchCall(NamedTuple):
    """A dispatch's arguments, unchecked."""

    x: Rows
    topk_idx: Tensor | None
    topk_weights: Tensor | None
    totals: Tensor | None
    num_experts: int | None
    max_tokens: int | None
    alignment: int | None
    num_sms: int
    copies_ids: bool
    waits: bool | None
    expands: bool
    column_major: bool


class _Shape(NamedTuple):
    """Those that choose a Dispatcher, checked."""

    num_experts: int
    max_tokens: int
    alignment: int
    worst_expanded: int


class ElasticMode:
    def __init__(self, group: dist.ProcessGroup, overlaps: bool, timeout: float) -> None:
        self.dispatchers = Dispatchers(group, tells_limits_apart=True)
        self.dispatchers.options = {"timeout": timeout}
        self.default_sms = _default_sms(overlaps)
        self._last: Dispatcher | None = None  # where a call that names none tells the other ranks

    def dispatch(self, call: DispatchCall) -> tuple[Arrival, EPHandle]:
        waits = call.waits is None or bool(call.waits)
        with telling_peers(self._last, 1 if waits else _num_transfers(self._last, call)):
            shape, num_sms = self._shape(call), self._num_sms(call.num_sms, self.default_sms)
        dispatcher = self._last = with_sms(self._dispatcher(shape, call.expands, waits), num_sms)
        device = connection_of(dispatcher).transport_for(rows.values_of(call.x)).device
        try:
            ids = _check_new(call, shape, dispatcher, device)
        except (InvalidInput, CapacityExceeded) as error:
            if not waits:
                raise tell_peers(dispatcher, error, _num_transfers(dispatcher, call)) from None
            nothing = torch.empty(0, 1, dtype=torch.float32, device=device)
            start_refused_dispatch(None, dispatcher, str(error), nothing, nothing)
            raise

        send = _send_expanded if call.expands else _send_by_rank
        arrival, layout, counts, attributes = send(dispatcher, call, ids, shape.alignment, waits)
        aligned = [count + -count % shape.alignment for count in counts]
        if not waits:
            attributes["num_recv_tokens"] = dispatcher.num_ranks * shape.max_tokens
        return arrival, new_handle(
            layout,
            do_expand=call.expands,
            num_experts=shape.num_experts,
            expert_alignment=shape.alignment,
            num_max_tokens_per_rank=shape.max_tokens,
            num_sms=num_sms,
            topk_idx=ids.clone() if call.copies_ids else ids,
            num_expanded_tokens=sum(aligned) if waits else shape.worst_expanded,
            num_recv_tokens_per_expert_list=aligned,
            **attributes,
        )

    def dispatch_cached(self, call: DispatchCall, handle: EPHandle) -> Arrival:
        has_weights, has_scales = call.topk_weights is not None, isinstance(call.x, tuple)
        extras = has_weights + has_scales if call.expands else has_weights or has_scales
        with telling_peers(self._dispatcher_of(handle), 1 + extras):
            layout = self._open(handle, call.num_sms)
            _check_cached(call, handle, connection_of(layout.dispatcher).connected().device)
        x, weights, column_major = call.x, call.topk_weights, call.column_major
        if call.totals is not None:
            call.totals.add_(handle.num_unaligned_recv_tokens_per_expert)
        if isinstance(layout, ExpertLayout):
            return expert_layout.dispatch_again(layout, x, weights, column_major)
        layout = rank_layout.resend_routes(layout, x, handle.topk_idx, weights)
        values = rank_layout.send_rows(layout, x)
        unpacked = rank_layout.unpack(layout, x, handle.topk_idx, weights, column_major)
        return rank_layout.arrival(values, unpacked)

    def combine(
        self, x: Tensor, handle: EPHandle, weights: Tensor | None, bias: Bias, num_sms: int
    ) -> tuple[Tensor, Tensor | None]:
        by_rank = isinstance(weights, Tensor) and weights.dim() != 1
        if isinstance(handle, EPHandle):
            by_rank = weights is not None and not handle.do_expand
        with telling_peers(self._dispatcher_of(handle), 1 + by_rank):
            layout = self._open(handle, num_sms)
            plan, device = layout.plan, connection_of(layout.dispatcher).connected().device
            biases = rows.check_combine(x, bias, plan, device)
            if weights is not None:
                shape = (plan.num_rows, plan.top_k) if by_rank else (plan.num_rows,)
                check_tensor("topk_weights", weights, shape, [torch.float32], device)
        if isinstance(layout, ExpertLayout):
            return expert_layout.combine(layout, x, weights, biases)
        return rank_layout.combine(layout.dispatcher, plan, x, weights, biases)

    def device(self) -> torch.device:
        """That of the calls so far, or else the likeliest."""
        if self._last is not None and (transport := connection_of(self._last).transport):
            return transport.device
        if torch.cuda.is_initialized():
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu")

    def _shape(self, call: DispatchCall) -> _Shape:
        num_experts = check_size("num_experts", call.num_experts)
        num_ranks = self.dispatchers.num_ranks
        num_local = local_experts("num_experts", num_experts, num_ranks)
        max_tokens = check_size("num_max_tokens_per_rank", call.max_tokens, 0)
        alignment = check_size("expert_alignment", 1 if call.alignment is None else call.alignment)
        top_k = getattr(call.topk_idx, "shape", (1, 1))[-1:] or (1,)
        worst = num_ranks * max_tokens * min(top_k[0], num_local) + (alignment - 1) * num_local
        return _Shape(num_experts, max_tokens, alignment, worst + -worst % alignment)

    def _dispatcher(self, shape: _Shape, expands: bool, waits: bool) -> Dispatcher:
        num_experts, max_tokens = shape.num_experts, shape.max_tokens
        alignment = shape.alignment if expands else 1
        if waits:
            return self.dispatchers.get(num_experts, expert_alignment=alignment)
        group_tokens = self.dispatchers.num_ranks * max_tokens
        is_small = (
            max_tokens <= _LOW_LATENCY_TOKENS
            and group_tokens <= _LOW_LATENCY_GROUP_TOKENS
            and num_experts <= _LOW_LATENCY_EXPERTS
        )
        mode, num_rows = "low_latency" if is_small else "normal", shape.worst_expanded
        return self.dispatchers.get(
            num_experts, mode, num_rows if expands else group_tokens, None, max_tokens, alignment
        )

    def _num_sms(self, given: int, default: int) -> int:
        return check_size("num_sms", given, 0) or default

    def _dispatcher_of(self, handle: EPHandle) -> Dispatcher | None:
        return layout_of(handle).dispatcher if self._knows(handle) else self._last

    def _knows(self, handle: object) -> bool:
        group = self.dispatchers.group
        return isinstance(handle, EPHandle) and layout_of(handle).dispatcher.group is group

    def _open(self, handle: EPHandle, num_sms: int) -> RankLayout | ExpertLayout:
        if not self._knows(handle):
            raise InvalidInput(
                "handle does not come from a dispatch() on this group; pass one that does"
            )
        layout = layout_of(handle)
        with_sms(layout.dispatcher, self._num_sms(num_sms, handle.num_sms))
        return layout


_Sent = tuple[Arrival, RankLayout | ExpertLayout, list[int], dict[str, object]]


def _send_expanded(
    dispatcher: Dispatcher, call: DispatchCall, ids: Tensor, alignment: int, waits: bool
) -> _Sent:
    layout, got, arrival = expert_layout.dispatch(
        dispatcher, call.x, ids, call.topk_weights, call.column_major
    )
    ends = routes.segment_ends(got, alignment, call.totals)
    counts = [] if got.tokens_per_expert_cpu is None else got.tokens_per_expert_cpu.tolist()
    return arrival, layout, counts, {"psum_num_recv_tokens_per_expert": ends}


def _send_by_rank(
    dispatcher: Dispatcher, call: DispatchCall, ids: Tensor, alignment: int, waits: bool
) -> _Sent:
    place = rank_layout.place_of(dispatcher)
    tally = routes.new_tally(place, ids, alignment, call.totals)
    layout = rank_layout.send_routes(dispatcher, call.x, ids, call.topk_weights, tally)
    unpacked = rank_layout.unpack(layout, call.x, ids, call.topk_weights, call.column_major, tally)
    counts, expert_ends, rank_ends = tally.parts(place)
    counts_cpu, copied = counts, None
    if waits and counts.is_cuda:
        counts_cpu = counts.to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream(counts.device).record_event()
    arrival = rank_layout.arrival(rank_layout.send_rows(layout, call.x), unpacked)
    if copied is not None:
        copied.synchronize()
    attributes = {
        "num_recv_tokens": layout.plan.num_rows,
        "num_unaligned_recv_tokens_per_expert": counts,
        "psum_num_recv_tokens_per_expert": expert_ends,
        "psum_num_recv_tokens_per_scaleup_rank": rank_ends,
    }
    return arrival, layout, counts_cpu.tolist() if waits else [], attributes


def _num_transfers(dispatcher: Dispatcher | None, call: DispatchCall) -> int:
    """Of a dispatch that makes a new handle."""
    if not call.expands or dispatcher is None:
        return 2
    return 1 + isinstance(call.x, tuple) + expert_layout.sends_origins(dispatcher)


def _check_new(
    call: DispatchCall, shape: _Shape, dispatcher: Dispatcher, device: torch.device
) -> Tensor:
    """Returns the ids."""
    rows.check_rows(call.x, "T", device)
    num_tokens = len(rows.values_of(call.x))
    ids = check_tensor("topk_idx", call.topk_idx, (num_tokens, "K"), INDEX_DTYPES, device)
    if call.topk_weights is not None:
        check_tensor("topk_weights", call.topk_weights, ids.shape, [torch.float32], device)
    check_totals(call.totals, dispatcher.num_local_experts, device)
    if num_tokens > shape.max_tokens:
        raise CapacityExceeded(
            f"x has {num_tokens} tokens, but num_max_tokens_per_rank is {shape.max_tokens}; "
            "raise it"
        )
    return ids


def _check_cached(call: DispatchCall, handle: EPHandle, device: torch.device) -> None:
    if call.topk_idx is not None or call.waits:
        raise InvalidInput("topk_idx and do_cpu_sync=True do not go with handle; leave them out")
    for name, given in (
        ("num_experts", call.num_experts),
        ("num_max_tokens_per_rank", call.max_tokens),
        ("expert_alignment", call.alignment),
        ("do_expand", call.expands),
    ):
        if given is not None and given != (its := getattr(handle, name)):
            raise InvalidInput(f"{name} is {given!r}, but the handle's is {its!r}; pass the same")
    dispatcher, plan = layout_of(handle)[:2]
    rows.check_rows(call.x, plan.num_tokens, device)
    shape = plan.num_tokens, plan.top_k
    check_tensor("handle.topk_idx", handle.topk_idx, shape, INDEX_DTYPES, device)
    if call.topk_weights is not None:
        check_tensor("topk_weights", call.topk_weights, shape, [torch.float32], device)
    check_totals(call.totals, dispatcher.num_local_experts, device)


def _default_sms(overlaps: bool) -> int:
    """Enough to fill this kind of GPU's usual links. No rank has connected yet to measure them."""
    if not torch.cuda.is_available():
        return sm_count.sms_to_fill(0)
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    num_links, gb_per_s = sm_count.usual_links((properties.major, properties.minor))
    wanted = max(
        sm_count.sms_to_fill(num_links * gb_per_s), 0 if overlaps else _SMS_WITHOUT_OVERLAP
    )
    return min(wanted, properties.multi_processor_count)
