"""The arguments of the extension's kernels, which pybind11 reads as plain tuples.

The fields have the names and meanings that they have in csrc/kernels.cuh and
csrc/common/layout.cuh. A tensor is given by its address, and 0 stands for none.
"""

from collections.abc import Callable
from types import MethodType
from typing import TYPE_CHECKING, NamedTuple, ParamSpec, TypeVar

if TYPE_CHECKING:
    from ep_layers._C import ForwardingStep

P = ParamSpec("P")
T = TypeVar("T")


class LaunchSettings(NamedTuple):
    header: bytes
    num_sms: int
    use_tma: bool
    timeout: float
    counters: int
    meets: bool = False


class PlanArgs(NamedTuple):
    """A plan is two int32 tensors: `state`, sized by this rank's tokens, and `lists`."""

    state: int = 0
    num_tokens: int = 0
    top_k: int = 0
    num_local_experts: int = 0
    alignment: int = 0
    lists: int = 0
    num_visits: int = 0
    num_routes: int = 0
    num_rows: int = 0
    by_expert: bool = False  # `lists` has room for the visits by their first and last expert


class RoutingArgs(NamedTuple):
    ids: int
    ids_are_int64: bool
    weights: int
    tokens_per_expert: int
    offsets: int
    loads: int = 0
    records: int = 0
    record_words: int = 0


class PackingArgs(NamedTuple):
    room: int
    exponents: bool
    ranges: int
    totals: int


class OutputArgs(NamedTuple):
    rows: int = 0
    weights: int = 0
    scales: int = 0
    zeroes_tail: bool = False
    packing: PackingArgs | None = None


class AreaArgs(NamedTuple):
    """`WindowTable`: the block of the node's i-th rank is at base + i × stride."""

    base: int
    stride: int


class DispatchArgs(NamedTuple):
    plan: PlanArgs
    routing: RoutingArgs | None  # None: the plan exists already
    x: int
    output: OutputArgs
    may_overflow: bool = False
    landed: int = 0
    planning_sms: int = 0
    staged: AreaArgs | None = None


class CombineArgs(NamedTuple):
    plan: PlanArgs
    rows: int = 0
    weights: int = 0
    y: int = 0
    has_values: bool = False
    values: int = 0
    route_values: int = 0
    by_route: bool = False
    route_weights: int = 0
    finished: int = 0
    summing_sms: int = 0


class ForwardingArgs(NamedTuple):
    plan: PlanArgs
    step: "ForwardingStep"
    input: int
    index: int  # type: ignore[assignment]  # it hides tuple.index
    output: int
    own_rows: int
    own_begin: int
    own_end: int
    values: int = 0
    slots: int = 0
    route_values: int = 0
    values_top_k: int = 0


class LedgerArgs(NamedTuple):
    """This and the next three are in csrc/normal/opening.h."""

    board: int
    num_calls: int
    totals: int
    verdict: int


class PostArgs(NamedTuple):
    plan: PlanArgs
    ledger: LedgerArgs
    given: list[int]
    is_pending: int
    reports: int
    report_words: int
    messages: int
    num_nodes: int
    words: int


class GatherArgs(NamedTuple):
    ledger: LedgerArgs
    relayed: int
    relays: int
    num_nodes: int
    words: int
    landing: AreaArgs
    heard: int
    rank: int
    is_pending: int
    pending_headers: int


class CloseArgs(NamedTuple):
    plan: PlanArgs
    ledger: LedgerArgs
    calls: int
    network_bytes: int
    output: OutputArgs
    y: int
    route_values: int


class WeightGradArgs(NamedTuple):
    plan: PlanArgs
    dtype: int  # an index into DTYPES
    row_bytes: int
    grad: int
    rows: int
    weights: int
    dots: int


class LentPartArgs(NamedTuple):
    """`LentPart` in csrc/lending/lending.h."""

    own: int
    distances: int
    slots: int
    bytes: int
    offset: int
    dtype: int  # an index into DTYPES


class LendingArgs(NamedTuple):
    repays: bool
    table: int
    num_slots: int
    num_local_experts: int
    failed: int
    parts: list[LentPartArgs]
    unload_blocks: int


class GemmArgs(NamedTuple):
    """`Problem` in csrc/experts/gemm.h."""

    a: int
    row_index: int
    b: int
    out: int
    offsets: int
    counter: int
    num_experts: int
    num_rows: int
    a_columns: int
    width: int
    activation: int  # an index into ACTIVATIONS
    pre: int
    grad_pre: int
    bias: int
    weights: int
    shares: int
    accumulates: bool
    longest: int
    is_wide: bool
    first_segment: int
    table: int
    thin_a: int
    thin_b: int
    rank: int
    landed: int
    finished: int
    num_yielding: int
    yields_from: float
    max_delay_ns: int


class Fp8Args(NamedTuple):
    """`Fp8Operands` in csrc/experts/gemm.h."""

    a_scales: int
    b_scales: int
    out_scales: int
    hidden: int
    hidden_scales: int
    grad_pre: int
    grad_pre_scales: int
    part_width: int


class CastArgs(NamedTuple):
    """`CastArgs` in csrc/experts/cast.h."""

    source: int
    table: int
    values: int
    scales: int
    transposed_values: int
    transposed_scales: int
    num_experts: int
    rows: int
    columns: int


class TokenCastArgs(NamedTuple):
    """`TokenCastArgs` in csrc/experts/cast.h."""

    source: int
    values: int
    scales: int
    num_blocks: int


class SampleArgs(NamedTuple):
    """`SampleArgs` in csrc/experts/cast.h."""

    up: int
    up_words: int
    down: int
    down_words: int
    sample: int
    has_changed: int


def _constructor(named_tuple: Callable[P, T]) -> Callable[P, T]:
    """As calling the class, in less than half the time: keywords pass through no dictionary."""
    return MethodType(named_tuple.__new__, named_tuple)


# For the arguments that every call makes.
plan_args = _constructor(PlanArgs)
routing_args = _constructor(RoutingArgs)
output_args = _constructor(OutputArgs)
dispatch_args = _constructor(DispatchArgs)
combine_args = _constructor(CombineArgs)
gemm_args = _constructor(GemmArgs)
fp8_args = _constructor(Fp8Args)
token_cast_args = _constructor(TokenCastArgs)
sample_args = _constructor(SampleArgs)
