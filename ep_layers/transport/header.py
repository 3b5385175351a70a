"""The header that every rank publishes for every operation, and the errors read from a set.

All ranks see all headers and pass them through `diagnose`, so all get the same error.
csrc/common/layout.cuh has the same fields in the same order.
"""

import enum
import operator
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from ep_layers.errors import CapacityExceeded, EPError, InvalidInput, RankMismatch
from ep_layers.validation import FLOAT_DTYPES, MAX_SIZE

DTYPES = FLOAT_DTYPES  # the kernels number them in this order
NONE = -1
MAX_ROWS = MAX_SIZE  # and routes

CALLER = "Dispatcher"  # how a message that names the caller starts

_LAYOUT = struct.Struct("<21q344s")


class Operation(enum.IntEnum):
    DISPATCH = 1
    COMBINE = 2
    DISPATCH_BACKWARD = 3
    COMBINE_BACKWARD = 4
    # Redundant experts.
    COUNT = 5
    LEND = 6
    REPAY = 7

    @property
    def label(self) -> str:
        return _LABELS.get(self) or self.name.lower().replace("_", " ")


_LABELS = {
    Operation.COUNT: "the planning of loans",
    Operation.LEND: "the lending of experts",
    Operation.REPAY: "the return of lent experts' gradients",
}


# Bits of Header.flags.
ROWS_NEED_GRAD, WEIGHTS_NEED_GRAD, WEIGHTED = 1, 2, 4

# Bits of Header.encoding. With the last, which no kernel reads, the rows arrive behind a stand-in
# (fp8.py), and the gradient of their combine is sent as they were.
FP8, POWER_OF_TWO, STAYS_FP8, IN_AUTOGRAD = 1, 2, 4, 8

_REFUSALS: tuple[type[EPError], ...] = (InvalidInput, CapacityExceeded, RankMismatch)


@dataclass(slots=True)
class Header:
    # Ranks must agree on these.
    operation: int = 0
    dispatcher: int = 0  # and layer. In dispatch only; after that the plan identifies the call
    plan: int = 0
    hidden: int = 0
    dtype: int = 0  # an index into DTYPES
    flags: int = 0
    static_top_k: int = 0  # K where shapes are static; otherwise it may differ between ranks
    encoding: int = 0
    # Reasons to fail.
    refusal: int = 0  # 1 + an index into _REFUSALS, negated if the rank has raised it already
    failed_plan: int = 0
    bad_token: int = NONE
    bad_id: int = 0
    num_experts: int = 0
    num_rows: int = 0  # the N that this rank needs, known once counts are exchanged
    max_recv_rows: int = NONE
    # This rank's sizes.
    num_tokens: int = 0
    top_k: int = 0
    window_bytes: int = 0
    lists_offset: int = 0  # where the rows end in this rank's window
    slot_tokens: int = 0  # low-latency mode: how many tokens of each rank the window holds
    num_slots: int = 0  # of each rank's experts, those that are slots for other ranks' experts
    message: bytes = b""  # the refusal's, or else what `dispatcher` stands for

    def refuse(self, error: EPError, *, raised: bool = False) -> None:
        """Make the operation fail with `error` on every rank. If all have raised, none keeps it."""
        self.refusal = (1 + _REFUSALS.index(type(error))) * (-1 if raised else 1)
        self.message = str(error).encode()

    def refused(self, error: EPError, *, raised: bool = False) -> "Header":
        """A copy that refuses, since other calls may share this one."""
        header = replace(self)
        header.refuse(error, raised=raised)
        return header

    @property
    def row_dtype(self) -> torch.dtype:
        return DTYPES[self.dtype]

    @property
    def text(self) -> str:
        return self.message.rstrip(b"\0").decode(errors="ignore")

    def pack(self) -> bytes:
        return _LAYOUT.pack(*_FIELDS(self))


_FIELDS = operator.attrgetter(*Header.__slots__)


def unpack_headers(data: bytes) -> list[Header]:
    return [Header(*values) for values in _LAYOUT.iter_unpack(data)]


def is_out_of_memory(error: BaseException) -> bool:
    # On a CPU, PyTorch raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        type(error) is RuntimeError
        and any(words in str(error) for words in ("DefaultCPUAllocator", "std::bad_alloc"))
    )


def out_of_memory(rank: int, error: BaseException) -> CapacityExceeded:
    text = str(error)
    cause = text[max(text.find("DefaultCPUAllocator"), 0) :].partition("\n")[0][:220]
    return CapacityExceeded(
        f"rank {rank} ran out of memory ({cause or 'on the host'}); free some there, or dispatch "
        "fewer tokens at a time"
    )


def _inputs(flags: int) -> str:
    names = [
        n for bit, n in ((ROWS_NEED_GRAD, "rows"), (WEIGHTS_NEED_GRAD, "weights")) if flags & bit
    ]
    needs = f"needs gradients for {' and '.join(names)}" if names else "needs no gradient"
    return f"passes weights and {needs}" if flags & WEIGHTED else needs


SAME_ORDER = "every rank must make the same calls, and run their backward passes, in the same order"
_SAME = "it must be the same on every rank"
_AGREED: dict[str, tuple[Callable[[int], str], str]] = {
    "operation": (lambda n: f"is in {Operation(n).label}", SAME_ORDER),
    "dispatcher": (str, SAME_ORDER),
    "plan": (lambda n: f"uses the plan of call {n}", SAME_ORDER),
    "hidden": (lambda n: f"has hidden size {n}", _SAME),
    "dtype": (lambda n: f"has dtype {DTYPES[n]}", _SAME),
    "flags": (_inputs, "the same inputs must be passed, and need gradients, on every rank"),
    "static_top_k": (lambda n: f"has top-k {n}", f"with static shapes {_SAME}"),
    "encoding": (lambda n: "sends FP8" if n else "sends uncast rows", SAME_ORDER),
}


def find_mismatch(values: Sequence, describe: Callable[..., str], fix: str) -> RankMismatch | None:
    """Name the first rank whose value is not the most common one."""
    if values.count(values[0]) == len(values):
        return None
    usual = max(values, key=values.count)
    for rank, value in enumerate(values):
        if value != usual:
            other = values.index(usual)
            return RankMismatch(
                f"rank {rank} {describe(value)}, but rank {other} {describe(usual)}; {fix}"
            )
    return None


def diagnose(headers: Sequence[Header]) -> EPError | None:
    """The error of the operation with these headers, one per rank."""
    for header in headers:
        if header.refusal:
            return _REFUSALS[abs(header.refusal) - 1](header.text)

    def caller(number: int) -> str:
        text = next(header.text for header in headers if header.dispatcher == number)
        return f"calls {text if text.startswith(CALLER) else f'{CALLER} {number}'}"

    for name, (describe, fix) in _AGREED.items():
        describe = caller if name == "dispatcher" else describe
        if error := find_mismatch([getattr(h, name) for h in headers], describe, fix):
            return error
    for rank, header in enumerate(headers):
        if header.bad_token != NONE:
            num_slots = len(headers) * header.num_slots  # the caller's ids leave them out
            bad_id = header.bad_id - num_slots * (header.bad_id >= 0)
            num_experts = header.num_experts - num_slots
            return InvalidInput(
                f"rank {rank} routes token {header.bad_token} to expert {bad_id}, but there "
                f"are {num_experts} experts; use 0 to {num_experts - 1}, or -1 for no route"
            )
    if any(header.failed_plan for header in headers):
        return InvalidInput("the plan comes from a dispatch that failed; dispatch again")
    for rank, header in enumerate(headers):
        if NONE < header.max_recv_rows < header.num_rows:
            return CapacityExceeded(
                f"rank {rank} would receive {header.num_rows} rows, padding included, but "
                f"max_recv_rows is {header.max_recv_rows}; raise it or leave it unset"
            )
        if header.num_rows > MAX_ROWS:
            return CapacityExceeded(
                f"rank {rank} would receive {header.num_rows} rows, but the limit is {MAX_ROWS}; "
                "dispatch fewer tokens at a time"
            )
    return None
