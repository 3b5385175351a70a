"""DeepEP V2's handle."""

from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor

from ep_layers.integrations.deep_ep import routes
from ep_layers.integrations.deep_ep.expert_layout import ExpertLayout
from ep_layers.integrations.deep_ep.rank_layout import RankLayout
from ep_layers.integrations.deep_ep.utils import EventHandle
from ep_layers.transport.header import NONE

T = TypeVar("T")


class _on_demand(Generic[T]):
    """An attribute that is worked out when it is read, unless it has been set."""

    def __init__(self, compute: Callable[["EPHandle"], T]) -> None:
        self._compute, self._name = compute, compute.__name__

    def __set__(self, handle: "EPHandle", value: T) -> None:
        vars(handle)[self._name] = value

    def __get__(self, handle: "EPHandle", owner: type) -> T:
        if handle is None:
            return self
        if self._name in vars(handle):
            return vars(handle)[self._name]
        # An event cannot be waited for across the start or end of a capture.
        if handle._written is not None and handle._was_captured == _is_capturing():
            handle._written.current_stream_wait()
        value = self._compute(handle)
        if handle._layout.dispatcher.max_recv_rows is None:  # or a graph's replay may change it
            self.__set__(handle, value)
        return value


class EPHandle:
    """What `ElasticBuffer.dispatch` leaves for a combine, or for a dispatch along the same routes.

    L is a rank's number of experts, and every tensor but `topk_idx` is int32. What few programs
    read is worked out when it is read, on the current stream and with no other rank.

    Attributes:
        do_expand, num_experts, expert_alignment, num_max_tokens_per_rank, num_sms, topk_idx: Those
            of the dispatch.
        num_recv_tokens: The tokens that arrived, or their worst case with no synchronization.
        num_expanded_tokens: The rows of the expanded layout, or their worst case likewise.
        num_recv_tokens_per_expert_list: Each local expert's aligned count. With no synchronization
            the list is empty.
        num_unaligned_recv_tokens_per_expert: Each local expert's count, `[L]`.
        psum_num_recv_tokens_per_expert: The running sum of the aligned counts, `[L]`. In the
            expanded layout, each expert's first row plus its count.
        psum_num_recv_tokens_per_scaleup_rank: The running sum of the tokens from each rank, `[R]`.
        recv_src_metadata: `[num_recv_tokens, 2 + K]`, ordered by source rank and token. It has
            rank × `num_max_tokens_per_rank` + token, then rank × K + the token's last route to this
            rank, and then each route's row in the expanded layout, or -1.
        dst_buffer_slot_idx: `[T, K]`. At a token's last route to a rank, this rank ×
            `num_max_tokens_per_rank` + the token's place among those sent there. Otherwise -1.
        token_metadata_at_forward, channel_linked_list: None.
    """

    do_expand: bool
    num_experts: int
    expert_alignment: int
    num_max_tokens_per_rank: int
    num_sms: int
    topk_idx: Tensor
    num_expanded_tokens: int
    num_recv_tokens_per_expert_list: list[int]
    psum_num_recv_tokens_per_expert: Tensor
    token_metadata_at_forward = channel_linked_list = None
    _layout: RankLayout | ExpertLayout
    _written: EventHandle | None = None  # of an asynchronous dispatch
    _was_captured = False

    @_on_demand
    def num_recv_tokens(self) -> int:
        return int(self.psum_num_recv_tokens_per_scaleup_rank[-1])

    @_on_demand
    def num_unaligned_recv_tokens_per_expert(self) -> Tensor:
        assert isinstance(self._layout, ExpertLayout)  # the other layout's dispatch sets it
        return self._layout.counts.int()

    @_on_demand
    def psum_num_recv_tokens_per_scaleup_rank(self) -> Tensor:
        origins, _, is_first = self._rows_by_token()
        ranks = origins[:, 0].masked_fill(~is_first, NONE)
        return routes.running_sum_by_rank(ranks, self._layout.dispatcher.num_ranks)

    @_on_demand
    def recv_src_metadata(self) -> Tensor:
        layout, top_k, num_tokens = self._layout, self.topk_idx.shape[1], self.num_recv_tokens
        rows = self.topk_idx.new_full((num_tokens + 1, top_k), NONE, dtype=torch.int32)
        if isinstance(layout, RankLayout):
            sources = routes.sources_of(layout.words, layout.ends, top_k)
            owners = (
                layout.words.view(torch.int32)[:, :top_k] // layout.dispatcher.num_local_experts
            )
            is_here = owners == layout.dispatcher.rank
        else:
            origins, order, is_first = self._rows_by_token()
            places = (is_first.cumsum(0) - 1).masked_fill_(origins[:, 0] < 0, num_tokens)
            rows[places, origins[:, 2].long()] = order.int()  # padding goes to the spare last entry
            sources = rows.new_full((num_tokens + 1, 2), NONE).index_put_((places,), origins[:, :2])
            sources, is_here = sources[:-1], rows[:-1] >= 0
        last_k = (is_here * torch.arange(top_k, dtype=torch.int32, device=rows.device)).amax(1)
        ranks, tokens = sources.unbind(1)
        first = torch.stack(
            [ranks * self.num_max_tokens_per_rank + tokens, ranks * top_k + last_k], 1
        )
        return torch.cat([first.masked_fill_(ranks[:, None] < 0, NONE), rows[:-1]], dim=1)

    @_on_demand
    def dst_buffer_slot_idx(self) -> Tensor:
        dispatcher = self._layout.dispatcher
        place = routes.Place(dispatcher.num_local_experts, dispatcher.num_ranks, dispatcher.rank)
        firsts = routes.pack(place, self.topk_idx, None, None, None).firsts.long()
        sent_before = routes.count(place, self.topk_idx)[1].cumsum(0, dtype=torch.int32) - 1
        ranks = (firsts // place.num_local).clamp(0, place.num_ranks - 1)
        slots = sent_before.gather(1, ranks) + place.rank * self.num_max_tokens_per_rank
        return slots.masked_fill_(firsts < 0, NONE)

    def _rows_by_token(self) -> tuple[Tensor, Tensor, Tensor]:
        """The expanded rows' origins in order, those rows, and which are their token's first."""
        assert isinstance(self._layout, ExpertLayout)
        origins = self._layout.origins()
        keys, order = (origins[:, 0].long() * 2**32 + origins[:, 1]).sort()
        is_first = keys != torch.cat([keys.new_full((1,), NONE), keys])[:-1]
        return origins[order], order, is_first & (keys >= 0)


def new_handle(layout: RankLayout | ExpertLayout, **attributes: object) -> EPHandle:
    handle = EPHandle()
    vars(handle).update(attributes, _layout=layout)
    return handle


def layout_of(handle: EPHandle) -> RankLayout | ExpertLayout:
    return handle._layout


def contents_of(handle: object) -> tuple[object, ...]:
    """Among them its tensors, which a call on another stream must keep from the allocator."""
    return tuple(vars(handle).values()) if isinstance(handle, EPHandle) else ()


def note_written(handle: EPHandle, event: EventHandle | None) -> None:
    if event is not None:
        handle._written, handle._was_captured = event, _is_capturing()


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
