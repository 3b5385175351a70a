"""A Buffer's Dispatchers, and how a call with bad arguments fails on the other ranks."""

import contextlib
from collections.abc import Iterator
from typing import NoReturn, TypedDict

import torch
import torch.distributed as dist
from torch import Tensor

from ep_layers.dispatcher import Dispatcher, connection_of
from ep_layers.errors import CapacityExceeded, EPError, InvalidInput
from ep_layers.plan_transfers import resend
from ep_layers.transport.base import TransportPlan, transport_plan
from ep_layers.transport.header import Operation
from ep_layers.validation import check_group, check_tensor


class _SharedOptions(TypedDict, total=False):
    transport: str
    ranks_per_node: int | None
    timeout: float


class Dispatchers:
    """A Buffer learns its shapes from its calls, and makes a Dispatcher for each set of them."""

    def __init__(self, group: dist.ProcessGroup, tells_limits_apart: bool = False) -> None:
        self.group, self.rank, self.num_ranks = group, group.rank(), group.size()
        self.options: _SharedOptions = {}
        self._made: dict[tuple[object, ...], Dispatcher] = {}
        self._tells_limits_apart, self._closed = tells_limits_apart, False
        self._everyone: dict[torch.device, Tensor] = {}
        self._last_gather: TransportPlan | None = None
        self._kept_gather: TransportPlan | None = None
        self._on_host: dict[tuple[int, torch.device], Tensor] = {}

    def get(
        self,
        num_experts: int,
        mode: str = "normal",
        max_recv_rows: int | None = None,
        quantization: str | None = None,
        max_tokens_per_rank: int | None = None,
        expert_alignment: int = 1,
    ) -> Dispatcher:
        """Unless limits are told apart, `max_tokens_per_rank` counts only when the rest are new."""
        if self._closed:
            raise EPError("this Buffer has been destroyed; make a new one")
        limit = max_tokens_per_rank if self._tells_limits_apart else None
        key = num_experts, mode, max_recv_rows, quantization, expert_alignment, limit
        if key not in self._made:
            self._made[key] = Dispatcher(
                num_experts,
                self.group,
                mode=mode,
                max_tokens_per_rank=max_tokens_per_rank,
                max_recv_rows=max_recv_rows,
                expert_alignment=expert_alignment,
                quantization=quantization,
                dequantize=quantization is None,
                **self.options,
            )
        return self._made[key]

    def gatherer(self) -> Dispatcher:
        return self.get(self.num_ranks, "normal", self.num_ranks, None, 1)

    def gather(self, words: Tensor) -> Tensor:
        """Every rank's int32 `words` [1, W] as [R, W], in one launch with no synchronization."""
        gatherer, row, plan = self.gatherer(), words.view(torch.float32), self._kept_gather
        if plan is not None and plan.transport is connection_of(gatherer).transport_for(row):
            self._last_gather = plan
            return resend(connection_of(gatherer), row, plan).view(torch.int32)
        if (ids := self._everyone.get(words.device)) is None:
            with torch.inference_mode(False):  # the copy ends before any stream reads it
                ids = torch.tensor([range(self.num_ranks)], dtype=torch.int32, device=words.device)
            self._everyone[words.device] = ids
        got = gatherer.dispatch(row, ids, ids.view(torch.float32))
        self._last_gather = transport_plan(got.plan)
        return got.tokens.view(torch.int32)

    def keep_gather_plan(self) -> None:
        """For all ranks together, once they know that the last gather has succeeded."""
        self._kept_gather = self._last_gather

    def host_words(self, size: int, device: torch.device) -> Tensor:
        """int32 words on the CPU that `device` can write, which all calls share."""
        if (words := self._on_host.get((size, device))) is None:
            with torch.inference_mode(False):
                pinned = device.type == "cuda"
                words = torch.empty(size, dtype=torch.int32, device="cpu", pin_memory=pinned)
            self._on_host[size, device] = words
        return words

    def any_of(self, mode: str) -> Dispatcher | None:
        return next((each for each in self._made.values() if each.mode == mode), None)

    @property
    def window_bytes(self) -> int:
        return max((each.window_bytes for each in self._made.values()), default=0)

    def check(self) -> None:
        for dispatcher in self._made.values():
            dispatcher.check()

    def close(self) -> None:
        self._closed, self._last_gather, self._kept_gather = True, None, None
        while self._made:
            self._made.popitem()[1].close()


@contextlib.contextmanager
def telling_peers(dispatcher: Dispatcher | None, num_transfers: int = 1) -> Iterator[None]:
    """If the checks in the block fail, so do the call's transfers on the other ranks."""
    try:
        yield
    except (InvalidInput, CapacityExceeded) as error:
        if dispatcher is None:
            raise
        raise tell_peers(dispatcher, error, num_transfers) from None


def tell_peers(dispatcher: Dispatcher, error: EPError, num_transfers: int) -> EPError:
    """Fails the other ranks' next transfers. Returns the error as they will get it."""
    named = type(error)(f"on rank {dispatcher.rank}, {error}")
    for _ in range(num_transfers):
        connection_of(dispatcher).refuse(Operation.COMBINE, named)
    return named


def with_sms(dispatcher: Dispatcher, num_sms: int) -> Dispatcher:
    connection_of(dispatcher).set_num_sms(num_sms)
    return dispatcher


def unsupported(what: str, fix: str) -> NoReturn:
    raise InvalidInput(f"{what} is not supported by ep_layers' Buffer; {fix}")


def require_unset(**options: object) -> None:
    for name, value in options.items():
        if value is not None and value is not False:
            unsupported(name, "leave it out")


def require_group(value: object) -> dist.ProcessGroup:
    if (group := check_group("group", value)) is None:
        raise InvalidInput("group is None, but must be a ProcessGroup that holds this rank")
    return group


def check_in_place(name: str, tensor: Tensor, alignment: int) -> None:
    if not tensor.is_contiguous() or tensor.data_ptr() % alignment:
        raise InvalidInput(
            f"{name} is written in place, so it must be contiguous and {alignment}-byte aligned"
        )


def check_totals(totals: Tensor | None, num_local: int, device: torch.device) -> None:
    if totals is not None:
        name = "cumulative_local_expert_recv_stats"
        check_tensor(name, totals, [num_local], [torch.int32], device)
        check_in_place(name, totals, 4)


def local_experts(name: str, num_experts: int, num_ranks: int) -> int:
    if num_experts % num_ranks:
        raise InvalidInput(
            f"{name} gives {num_experts} experts, but that must be a multiple of the group's "
            f"{num_ranks} ranks"
        )
    return num_experts // num_ranks
