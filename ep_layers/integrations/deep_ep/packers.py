"""How rows get into the packed layout [L, C, H], and back out of it."""

import abc
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ep_layers.call_checks import dispatch_request
from ep_layers.dispatcher import Dispatcher, connection_of
from ep_layers.errors import InvalidInput
from ep_layers.plan import Plan
from ep_layers.plan_transfers import resend
from ep_layers.transport.base import DispatchInputs, Request
from ep_layers.transport.header import DTYPES, WEIGHTED, Header, Operation
from ep_layers.transport.peer.base import PeerPlan
from ep_layers.transport.peer.low_latency import LowLatencyTransport

Hook = Callable[[], None]


class Format(NamedTuple):
    """What the rows are cast to."""

    fp8: bool
    round_scale: bool
    ue8m0: bool

    @property
    def quantization(self) -> str | None:
        if not self.fp8:
            return None
        return "fp8_block128_pow2" if self.round_scale else "fp8_block128"


class Packed(NamedTuple):
    rows: Tensor  # [L, C, H]
    scales: Tensor | None  # [L, C, S], laid out as [L, S, C]
    counts: Tensor  # [L] int32
    tokens: Tensor  # [L, C] int32
    ranges: Tensor  # [L, R] int64
    plan: Plan


class Packer(abc.ABC):
    """The low-latency calls of one connected Dispatcher. Their arguments have been checked."""

    combine_transfers: int

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher, self._connection = dispatcher, connection_of(dispatcher)
        self._max_tokens = self._connection.options.group_max_tokens
        self._shape = dispatcher.num_local_experts, dispatcher.num_ranks * self._max_tokens
        self._too_many = (
            f"topk_idx names one expert more than num_max_dispatch_tokens_per_rank="
            f"{self._max_tokens} times; let no token name an expert twice, or raise that limit"
        )

    @abc.abstractmethod
    def check_repeats(self, topk_idx: Tensor) -> None:
        """Raise if an expert's rows may not fit, unless the transfer will report that itself."""

    @abc.abstractmethod
    def dispatch(
        self, x: Tensor, topk_idx: Tensor, totals: Tensor | None, ue8m0: bool, blocking: bool
    ) -> tuple[Packed, Hook]:
        """The results are filled, and the counts added to `totals`, once the hook has run."""

    @abc.abstractmethod
    def combine(self, x: Tensor, weights: Tensor, plan: Plan, out: Tensor, blocking: bool) -> Hook:
        """out [T, H] = the sum of each token's rows in x [L, C, H], times weights [T, K]."""


def packer_for(dispatcher: Dispatcher) -> Packer:
    # Not its subclass: across nodes, rows are put in runs that a combine by route would break.
    has_kernels = type(connection_of(dispatcher).connected()) is LowLatencyTransport
    return KernelPacker(dispatcher) if has_kernels else EagerPacker(dispatcher)


class KernelPacker(Packer):
    """The low-latency kernels use the packed layout themselves, so a call launches no others."""

    combine_transfers = 1

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__(dispatcher)
        self._token_numbers: dict[int, Tensor] = {}
        # For each of the Dispatcher's requests, the same with the kernel's error message.
        self._requests = weakref.WeakKeyDictionary[Request, Request]()

    def check_repeats(self, topk_idx: Tensor) -> None:
        """The kernel does."""

    def dispatch(
        self, x: Tensor, topk_idx: Tensor, totals: Tensor | None, ue8m0: bool, blocking: bool
    ) -> tuple[Packed, Hook]:
        num_local, room = self._shape
        inputs = DispatchInputs(x, topk_idx, self._numbers(topk_idx.shape[1], x.device)[: len(x)])
        checked = dispatch_request(self._connection, None, *inputs)
        if (request := self._requests.get(checked)) is None:
            message = f"on rank {self.dispatcher.rank}, {self._too_many}".encode()
            request = checked.with_header(replace(checked.header, message=message))
            self._requests[checked] = request
        got, ranges, hook = self._transport().dispatch_packed(
            request, inputs, ue8m0, totals, blocking
        )
        if (scales := got.scales) is not None:
            if ue8m0:
                scales = scales.flatten()[: scales.numel() // 4].view(torch.int32)
            scales = scales.view(num_local, -1, room).mT
        rows, tokens = got.tokens.view(num_local, room, -1), got.weights.view(torch.int32)
        return Packed(rows, scales, got.offsets, tokens.view(self._shape), ranges, got.plan), hook

    def combine(self, x: Tensor, weights: Tensor, plan: Plan, out: Tensor, blocking: bool) -> Hook:
        key, connection = ("by route", x.shape[2], x.dtype), self._connection
        request = connection.requests.get(key) or connection.remember(
            key,
            Header(
                Operation.COMBINE, hidden=x.shape[2], dtype=DTYPES.index(x.dtype), flags=WEIGHTED
            ),
        )
        return self._transport().combine_by_route(
            request, cast(PeerPlan, plan), x, weights, out, blocking
        )

    def _transport(self) -> LowLatencyTransport:
        return cast(LowLatencyTransport, self._connection.connected())

    def _numbers(self, top_k: int, device: torch.device) -> Tensor:
        """[max tokens, K]: each route's token, which travels in place of its weight."""
        if top_k in self._token_numbers:
            return self._token_numbers[top_k]
        tokens = torch.arange(self._max_tokens, dtype=torch.int32, device=device)
        numbers = tokens[:, None].repeat(1, top_k).view(torch.float32)
        if not torch.cuda.is_current_stream_capturing():  # or only a replay would fill it
            self._token_numbers[top_k] = numbers
        return numbers


@dataclass(frozen=True, eq=False, repr=False)
class _EagerPlan(Plan):
    inner: Plan  # the Dispatcher's
    places: Tensor  # [N]: where each of the Dispatcher's rows lies in the packed layout
    routes: Tensor  # [N, 1]: which of its token's K routes it is


class EagerPacker(Packer):
    """For any transport: PyTorch moves the Dispatcher's rows. Hooks have nothing left to do."""

    combine_transfers = 2

    def check_repeats(self, topk_idx: Tensor) -> None:
        if topk_idx.is_cuda and torch.cuda.is_current_stream_capturing():
            return
        ids, limit = topk_idx.flatten().sort().values, self._max_tokens
        if ((ids[limit:] == ids[:-limit]) & (ids[limit:] >= 0)).any():
            raise InvalidInput(self._too_many)

    def dispatch(
        self, x: Tensor, topk_idx: Tensor, totals: Tensor | None, ue8m0: bool, blocking: bool
    ) -> tuple[Packed, Hook]:
        dispatcher, (num_local, room) = self.dispatcher, self._shape
        top_k, per_rank = topk_idx.shape[1], self._max_tokens * topk_idx.shape[1]
        # Each route's number among all ranks' travels in place of its weight.
        numbers = torch.arange(topk_idx.numel(), dtype=torch.int32, device=x.device)
        numbers = (numbers + dispatcher.rank * per_rank).view(topk_idx.shape)
        got = dispatcher.dispatch(x, topk_idx, numbers.view(torch.float32))
        numbers, counts = got.weights.view(torch.int32).long(), got.tokens_per_expert

        index = torch.arange(num_local * room, device=x.device)
        starts, real = got.offsets - counts, index[:room] < counts[:, None]
        sources = (starts[:, None] + index[:room]) * real
        experts = torch.searchsorted(got.offsets, index, right=True).clamp_(max=num_local - 1)
        places = (experts * room + index - starts[experts]).clamp_(max=len(index) - 1)

        # As bytes, since not every version of PyTorch can index FP8.
        rows = got.tokens.view(torch.uint8)[sources].view(got.tokens.dtype)
        scales = None if got.scales is None else got.scales[sources]
        if scales is not None:
            if ue8m0:
                scales = (scales.view(torch.int32) >> 23).to(torch.uint8).view(torch.int32)
            scales = scales.mT.contiguous().mT
        senders = numbers[sources] // per_rank
        sizes = counts.new_zeros(num_local, dispatcher.num_ranks)
        sizes.scatter_add_(1, senders, real.long())
        if totals is not None:
            totals += counts
        packed = Packed(
            rows,
            scales,
            counts.int(),
            (numbers[sources] % per_rank // top_k).int(),
            (sizes.cumsum(1) - sizes) << 32 | sizes,
            _EagerPlan(
                len(x), top_k, got.plan.num_rows, got.plan, places, numbers[:, None] % top_k
            ),
        )
        return packed, _done

    def combine(self, x: Tensor, weights: Tensor, plan: Plan, out: Tensor, blocking: bool) -> Hook:
        assert isinstance(plan, _EagerPlan)
        row_weights = resend(self._connection, weights, plan.inner).gather(1, plan.routes)[:, 0]
        out.copy_(self.dispatcher.combine(x.flatten(0, 1)[plan.places], plan.inner, row_weights))
        return _done


def _done() -> None:
    pass
