"""The interface that every transport offers."""

import abc
import contextlib
import enum
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from ep_layers.errors import EPError, InvalidInput
from ep_layers.kernels.join import Join
from ep_layers.plan import Dispatched, Plan
from ep_layers.transport.header import FP8, IN_AUTOGRAD, POWER_OF_TWO, STAYS_FP8, Header
from ep_layers.transport.memory import Capacity
from ep_layers.transport.stats import TransferStats


@dataclass(frozen=True)
class Options:
    """A Dispatcher's checked options."""

    num_experts: int
    mode: str
    transport: str
    max_tokens_per_rank: int | None
    max_recv_rows: int | None
    expert_alignment: int
    quantization: str | None
    dequantize: bool
    num_sms: int | None
    ranks_per_node: int | None
    timeout: float
    # Settled when the ranks first meet.
    number: int = 0  # the same for this Dispatcher on every rank
    group_max_tokens: int = 0  # the largest max_tokens_per_rank of any rank
    group_min_rows: int = 0  # the smallest max_recv_rows of any rank
    memory: Capacity = Capacity(0, "")  # noqa: RUF009  # the least of any rank
    use_tma: bool = True

    def check(self, num_ranks: int) -> None:
        """Raise unless the options go together."""
        if self.max_recv_rows is not None and self.max_tokens_per_rank is None:
            raise InvalidInput("max_recv_rows needs max_tokens_per_rank; set both or neither")
        if self.mode == "low_latency" and self.max_tokens_per_rank is None:
            raise InvalidInput("mode='low_latency' needs max_tokens_per_rank; set it")
        if not self.dequantize and self.quantization is None:
            raise InvalidInput("dequantize=False needs quantization; set both or neither")
        if self.num_experts % num_ranks:
            raise InvalidInput(
                f"num_experts is {self.num_experts}, but must be a multiple of the group's "
                f"{num_ranks} ranks"
            )

    @property
    def static(self) -> bool:
        """Whether N is known beforehand, so that the host never waits."""
        return self.max_recv_rows is not None or self.mode == "low_latency"

    def worst_rows(self, num_ranks: int, top_k: int) -> int:
        """N if every route comes to one rank: a token may name one expert K times."""
        alignment = self.expert_alignment
        padding = self.num_experts // num_ranks * (alignment - 1)
        return (num_ranks * self.group_max_tokens * top_k + padding) // alignment * alignment

    @property
    def encoding(self) -> int:
        if self.quantization is None:
            return 0
        rounding = POWER_OF_TWO if self.quantization.endswith("_pow2") else 0
        return FP8 | rounding | (0 if self.dequantize else STAYS_FP8)


class Reader(enum.IntEnum):
    """What reads a dispatch's rows, and so what the dispatch may leave out."""

    ANY = 0
    OWN_EXPERTS = 1  # they never use the spare rows, which therefore need not be zero
    # The same on one rank, but they read x itself, and their rows are its indices [N, 1]. N may be
    # T·K, and the host need not wait before it launches them. See `confirm`.
    GATHERING_EXPERTS = 2


@dataclass(eq=False, slots=True, weakref_slot=True)
class Request:
    """A checked call. Calls of one shape share one, so a transport can cache what it derives."""

    options: Options
    header: Header
    stats: TransferStats
    reader: Reader = Reader.ANY

    @property
    def zeroes_tail(self) -> bool:
        """Whether the spare rows of this dispatch's plan must be zero where gradients are taken."""
        return self.reader == Reader.ANY or torch.is_anomaly_enabled()  # it reads all gradients

    def with_header(self, header: Header) -> "Request":
        return Request(self.options, header, self.stats, self.reader)

    def refused(self, error: EPError, *, raised: bool = False) -> "Request":
        return self.with_header(self.header.refused(error, raised=raised))


class DispatchInputs(NamedTuple):
    x: Tensor  # [T, H]
    topk_idx: Tensor  # [T, K]
    topk_weights: Tensor  # [T, K]


class Combined(NamedTuple):
    y: Tensor | None  # [T, H]; None where the header's hidden size is 0
    values: Tensor | None  # [T, K]; None if none were given


@dataclass(frozen=True, eq=False, repr=False)
class TransportPlan(Plan):
    """A Plan as the package sees it. Each transport adds its own tables in a subclass."""

    transport: "Transport"
    request: Request  # of the dispatch that made it

    @property
    def gradient_encoding(self) -> int:
        """How the backward pass of this plan's combine sends its rows."""
        encoding = self.request.header.encoding
        return encoding if encoding & IN_AUTOGRAD else 0


def transport_plan(plan: Plan) -> TransportPlan:
    return plan  # type: ignore[return-value]


class User(Protocol):
    """A Dispatcher's Connection, as a transport knows it."""

    def disconnect(self) -> None: ...


P = TypeVar("P", bound=TransportPlan)


class Transport(abc.ABC, Generic[P]):
    """Moves rows between the ranks of one group, for all of its Dispatchers.

    Each operation starts a transfer and returns a function that waits for it, to be called at
    most once. Shapes come from the header: where it carries a refusal the tensors are None, and
    the operation fails on every rank. A failed operation returns NaN, or zero counts, and keeps
    its error for `check`. A dispatch that waits for the host raises instead, and on every rank if
    any still keeps an error. `blocking` promises that the caller waits at once, so the transfer
    may run on the caller's stream.
    """

    name: str  # as users know it
    kind: str  # a group holds one transport of each kind
    can_join = False  # its kernels can run beside GEMMs, expert by expert

    def __init__(self, number: int, device: torch.device) -> None:
        self.number = number  # the same on every rank that holds this connection
        self.device = device
        self.users: weakref.WeakSet[User] = weakref.WeakSet()
        self.kept: list[Tensor] = []  # for kernels and graphs that outlive their Dispatcher

    @property
    def carries_float64(self) -> bool:
        return self.device.type == "cpu" or self.name == "collective"

    @property
    def window_bytes(self) -> int:
        return 0

    def pick_num_sms(self, requested: int | None) -> int | None:
        """The SM count that kernels will be held to, if this transport can hold them."""
        return None

    def new_join(self, options: Options) -> Join:
        return Join(self.device, 0)

    def joining(self, join: Join) -> contextlib.AbstractContextManager[object]:
        """Wraps one blocking transfer, and for a dispatch also the GEMM that is to follow it."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def dispatch(
        self, request: Request, inputs: DispatchInputs | None, blocking: bool
    ) -> Callable[[], Dispatched]:
        """Plan and send."""

    def confirm(self, got: Dispatched) -> Tensor | None:
        """The counts on the CPU, unless shapes are static. No other operation may come between.

        A dispatch for gathering experts may leave its wait and its errors to this.
        """
        return got.tokens_per_expert_cpu

    @abc.abstractmethod
    def redispatch(
        self, request: Request, plan: P, x: Tensor, blocking: bool
    ) -> Callable[[], Tensor]:
        """Send x [T, H] along a saved plan, giving [N, H] with zeros between the segments.

        The spare rows are zero too, if the plan's request asks for that. The result goes through
        `fp8.delivered`.
        """

    @abc.abstractmethod
    def combine(
        self,
        request: Request,
        plan: P,
        rows: Tensor | None,
        weights: Tensor | None,
        values: Tensor | None,
        blocking: bool,
    ) -> Callable[[], Combined]:
        """Sum rows [N, H] times weights [N], and send values [N] back to their source ranks."""

    @abc.abstractmethod
    def refuse(self, request: Request) -> None:
        """Publish the header of a call that cannot even have a result."""

    @abc.abstractmethod
    def weigh_gradient(
        self, plan: P, grad: Tensor, rows: Tensor | None, weights: Tensor
    ) -> Tensor | None:
        """The local half of a weighted combine's backward.

        Returns each row's dot product with `grad` [N, H], zero for padding, if `rows` is given.
        Then multiplies `grad` by `weights` in place. Padding in either is never used.
        """

    @abc.abstractmethod
    def fail_next(self, error: Exception) -> None:
        """Work between two operations has found no memory: the next fails on every rank.

        Raises `error` if it is of another kind, or if no other rank would wait for this one.
        """

    @abc.abstractmethod
    def check(self, timeout: float) -> None:
        """Wait for work in flight and raise the first error since the last one raised.

        It also works after `release`.
        """

    def is_idle(self) -> bool:
        """Whether `check` would need no other rank. This never waits."""
        return False

    def settle(self, timeout: float) -> None:
        """Wait, with a deadline, for whatever work in flight has none of its own."""

    @abc.abstractmethod
    def release(self) -> bool:
        """Called when no Dispatcher uses this any more. False: it stays connected."""

    @abc.abstractmethod
    def leave(self, failing: bool) -> None:
        """Stop for good. Work in flight is abandoned if `failing`, and otherwise finished."""
