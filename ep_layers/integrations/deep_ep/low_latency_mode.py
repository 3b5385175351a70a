"""Low-latency mode: [L, C, H], for L local experts with room for C = R × max tokens rows each.

Combine's weights are given on the source rank, as [T, K].
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ep_layers.dispatcher import Dispatcher, connection_of
from ep_layers.errors import CapacityExceeded, InvalidInput, RankMismatch
from ep_layers.integrations.deep_ep.dispatchers import (
    Dispatchers,
    check_in_place,
    check_totals,
    local_experts,
    telling_peers,
)
from ep_layers.integrations.deep_ep.packers import Format, Packer, packer_for
from ep_layers.integrations.deep_ep.rows import Rows
from ep_layers.plan import Plan
from ep_layers.training.reducer import eagerly
from ep_layers.transport.header import DTYPES
from ep_layers.validation import INDEX_DTYPES, check_size, check_tensor

_MAX_TOP_K = 32
_HIDDEN_STEP = 16
_UE8M0_HIDDEN_STEP = 512  # four scales make a word


class LowLatencyHandle(NamedTuple):
    src_info: Tensor  # [L, C] int32: each row's token, numbered on its own rank
    layout_range: Tensor  # [L, R] int64: a source rank's first row << 32 | its number of rows
    num_max_dispatch_tokens_per_rank: int
    hidden: int
    num_experts: int
    packer: Packer
    plan: Plan


class LowLatencyMode:
    def __init__(self, dispatchers: Dispatchers) -> None:
        self._dispatchers = dispatchers
        self._packers: dict[Dispatcher, Packer] = {}
        self._combine_buffers: dict[tuple[int, ...], Tensor] = {}

    @staticmethod
    def is_blocking(async_finish: bool, return_recv_hook: bool) -> bool:
        if async_finish and return_recv_hook:
            raise InvalidInput("async_finish and return_recv_hook exclude each other; set one")
        return not return_recv_hook

    @eagerly
    def dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        max_tokens: int,
        num_experts: int,
        totals: Tensor | None,
        form: Format,
        blocking: bool,
    ) -> tuple[Rows, Tensor, LowLatencyHandle, Callable[[], None]]:
        max_tokens = check_size("num_max_dispatch_tokens_per_rank", max_tokens)
        num_experts = check_size("num_experts", num_experts)
        num_local = local_experts("num_experts", num_experts, self._dispatchers.num_ranks)
        packer = self._packer(x, max_tokens, num_experts, form)
        with telling_peers(packer.dispatcher):
            device = connection_of(packer.dispatcher).connected().device
            check_tensor("x", x, ("T", "H"), DTYPES[:3], device)
            check_tensor("topk_idx", topk_idx, (len(x), "K"), INDEX_DTYPES, device)
            _check_limits(x, topk_idx, max_tokens, form)
            check_totals(totals, num_local, device)
            packer.check_repeats(topk_idx)
        got, hook = packer.dispatch(x, topk_idx, totals, form.ue8m0, blocking)
        sizes = max_tokens, x.shape[1], num_experts
        handle = LowLatencyHandle(got.tokens, got.ranges, *sizes, packer, got.plan)
        return got.rows if got.scales is None else (got.rows, got.scales), got.counts, handle, hook

    @eagerly
    def combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: LowLatencyHandle,
        zero_copy: bool,
        out: Tensor | None,
        blocking: bool,
    ) -> tuple[Tensor, Callable[[], None]]:
        dispatcher = self._dispatchers.any_of("low_latency")
        any_packer = None if dispatcher is None else self._packers.get(dispatcher)
        with telling_peers(dispatcher, any_packer.combine_transfers if any_packer else 0):
            packer = self._open(handle)
            device, routes = (
                connection_of(packer.dispatcher).connected().device,
                (handle.plan.num_tokens, handle.plan.top_k),
            )
            x = self.combine_buffer(handle) if zero_copy else x
            check_tensor("x", x, (*handle.src_info.shape, "H"), DTYPES[:3], device)
            _check_hidden(x.shape[2], _HIDDEN_STEP, "low-latency mode")
            check_tensor("topk_idx", topk_idx, routes, INDEX_DTYPES, device)
            check_tensor("topk_weights", topk_weights, routes, [torch.float32], device)
            if out is None:
                out = x.new_empty(routes[0], x.shape[2])
            else:
                check_tensor("out", out, (routes[0], x.shape[2]), [x.dtype], device)
                check_in_place("out", out, 16)
        return out, packer.combine(x, topk_weights, handle.plan, out, blocking)

    def combine_buffer(self, handle: LowLatencyHandle) -> Tensor:
        """One is enough: a combine has read all of it before its hook."""
        self._open(handle)
        shape = (*handle.src_info.shape, handle.hidden)
        if shape not in self._combine_buffers:
            with torch.inference_mode(False):
                buffer = handle.src_info.new_empty(shape, dtype=torch.bfloat16)
            self._combine_buffers[shape] = buffer
        return self._combine_buffers[shape]

    def _open(self, handle: LowLatencyHandle) -> Packer:
        if (
            not isinstance(handle, LowLatencyHandle)
            or handle.packer.dispatcher not in self._packers
        ):
            raise InvalidInput(
                "handle does not come from this Buffer's low_latency_dispatch(); pass one that does"
            )
        return handle.packer

    def _packer(self, x: object, max_tokens: int, num_experts: int, form: Format) -> Packer:
        num_rows = num_experts * max_tokens
        dispatcher = self._dispatchers.get(
            num_experts, "low_latency", num_rows, form.quantization, max_tokens
        )
        if dispatcher not in self._packers:
            connection_of(dispatcher).transport_for(x)
            options = connection_of(dispatcher).options
            if (least := options.group_min_rows // num_experts) != options.group_max_tokens:
                raise RankMismatch(
                    f"num_max_dispatch_tokens_per_rank is {least} on one rank and "
                    f"{options.group_max_tokens} on another; it must be the same on every rank"
                )
            self._packers[dispatcher] = packer_for(dispatcher)
        return self._packers[dispatcher]


def _check_limits(x: Tensor, topk_idx: Tensor, max_tokens: int, form: Format) -> None:
    if len(x) > max_tokens:
        raise CapacityExceeded(
            f"x has {len(x)} tokens, but num_max_dispatch_tokens_per_rank is {max_tokens}; raise it"
        )
    if topk_idx.shape[1] > _MAX_TOP_K:
        raise InvalidInput(
            f"topk_idx has {topk_idx.shape[1]} routes per token, but low-latency mode takes at "
            f"most {_MAX_TOP_K}; use dispatch()"
        )
    _check_hidden(x.shape[1], _HIDDEN_STEP, "low-latency mode")
    if form.ue8m0:
        _check_hidden(x.shape[1], _UE8M0_HIDDEN_STEP, "use_ue8m0")


def _check_hidden(hidden: int, step: int, who: str) -> None:
    if hidden % step:
        raise InvalidInput(f"x has hidden size {hidden}, but {who} needs a multiple of {step}")
