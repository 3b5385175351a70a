"""The extension of csrc/bindings.cpp. Addresses and streams are ints."""

import enum
from collections.abc import Callable
from typing import type_check_only

from ep_layers.kernels import launch_args as args

class OutOfMemory(RuntimeError): ...

class Sharing(enum.Enum):
    NONE = 0
    FILE_DESCRIPTOR = 1
    FABRIC = 2

class ForwardingStep(enum.Enum):
    PACK = 0
    SUM = 1

class Mapping:
    address: int
    block_bytes: int
    def __init__(
        self, device: int, rank: int, num_ranks: int, num_bytes: int, sharing: Sharing, /
    ) -> None: ...
    def export_file_descriptor(self) -> int: ...
    def export_fabric_handle(self) -> bytes: ...
    def map_file_descriptor(self, rank: int, descriptor: int, /) -> None: ...
    def map_fabric_handle(self, rank: int, handle: bytes, /) -> None: ...
    def release(self) -> None: ...

class Report:
    must_grow: bool
    proceeds: bool
    finds_unraised: bool
    num_rows: int
    num_visits: int
    num_routes: int
    max_window_bytes: int
    max_tokens: int
    max_slots: int
    max_routes: int
    def copy_counts(self, counts: int, num_local_experts: int, /) -> None: ...

class ForwardingPlanner:
    """csrc/forwarding/bindings.cpp. A call is a Shape, and the ids, scratch and message."""

    def __init__(
        self,
        hops: int,
        places: int,
        relays: int,
        num_ranks: int,
        num_nodes: int,
        rank: int,
        own_hop: int,
        is_pending: int,
        pending_fields: int,
        device: int,
        /,
    ) -> None: ...
    def count(
        self,
        call: tuple[tuple[int, int, int, int, int, int, bool], int, int, int],
        max_recv_rows: int,
        stream: int,
        /,
    ) -> None: ...
    def place(
        self,
        call: tuple[tuple[int, int, int, int, int, int, bool], int, int, int],
        weights: int,
        reports: int,
        report_stride: int,
        alignment: int,
        num_slots: int,
        keeps_error: bool,
        failed: int,
        segments: int,
        counts: int,
        offsets: int,
        loads: int,
        summary: int,
        ticket: int,
        tokens: int,
        slots: int,
        terms: int,
        records: int,
        stream: int,
        /,
    ) -> None: ...

class Launcher:
    def __init__(
        self,
        low_latency: bool,
        device: int,
        stream: int,
        rank: int,
        num_ranks: int,
        controls: int,
        control_stride: int,
        mailbox: int,
        /,
    ) -> None: ...
    def set_window(self, address: int, num_bytes: int, /) -> None: ...
    def dispatch(
        self,
        kernel: args.DispatchArgs,
        settings: args.LaunchSettings,
        stream: int,
        blocking: bool,
        steps: int,
        saved_sequence: int,
        report_id: int,
        /,
    ) -> None: ...
    def combine(
        self,
        kernel: args.CombineArgs,
        settings: args.LaunchSettings,
        stream: int,
        blocking: bool,
        steps: int,
        saved_sequence: int,
        report_id: int,
        /,
    ) -> None: ...
    def forwarding(
        self, kernel: args.ForwardingArgs, settings: args.LaunchSettings, stream: int, /
    ) -> None: ...
    def post_opening(
        self, kernel: args.PostArgs, settings: args.LaunchSettings, stream: int, /
    ) -> None: ...
    def gather_openings(
        self, kernel: args.GatherArgs, settings: args.LaunchSettings, stream: int, /
    ) -> None: ...
    def close_call(
        self, kernel: args.CloseArgs, settings: args.LaunchSettings, stream: int, /
    ) -> None: ...
    def lend(
        self,
        kernel: args.LendingArgs,
        settings: args.LaunchSettings,
        stream: int,
        blocking: bool,
        steps: int,
        report_id: int,
        /,
    ) -> None: ...
    def combine_weight_grad(self, kernel: args.WeightGradArgs, stream: int, /) -> None: ...
    def mark_end(self) -> None: ...
    def set_probe(self, timeline: int, max_delay_ns: int, /) -> None: ...
    def abort(self) -> None: ...
    def leave(self) -> None: ...
    def was_captured(self) -> bool: ...
    def join(self) -> None: ...
    def num_launches(self) -> int: ...
    def is_idle(self) -> bool: ...
    def wait_for_report(self, report_id: int, seconds: float, /) -> bool: ...
    def report(self) -> Report: ...
    def take_stall(self) -> tuple[int, list[int]] | None: ...
    def missing_ranks(self) -> list[int]: ...
    def read_traces(
        self, seconds: float, /
    ) -> tuple[int, int, list[tuple[int, int, int, bool]]]: ...
    def take_error(self) -> bytes | None: ...

class Rail:
    def __init__(
        self, device: int, rail_id: bytes, own_hop: int, num_hops: int, max_sms: int, /
    ) -> None: ...
    def confirm_messages(self, mailbox: int, words: int, /) -> None: ...
    def send(
        self,
        parts: list[tuple[int, int, int, bool]],
        sends: list[int],
        receives: list[int],
        stream: int,
        /,
    ) -> None: ...
    def abort(self) -> None: ...
    def shutdown(self) -> None: ...

class Watchdog:
    def __init__(self, board: int, /) -> None: ...
    def guard_kernels(self, mailbox: int, /) -> None: ...
    def guard_rail(self, rail: Rail, /) -> None: ...
    def set_timeout(self, seconds: float, /) -> None: ...
    def feed(self, grace: float, /) -> None: ...
    def halt(self) -> None: ...
    def last_look(self) -> tuple[list[int], float] | None: ...
    def stop(self) -> None: ...

@type_check_only
class Extension:
    """The module itself, as `kernels.extension()` returns it."""

    MAX_RANKS: int
    MAX_EXPERTS: int
    MAX_PUSHED_EXPERTS: int
    NUM_SLOTS: int
    CONTROL_BYTES: int
    MAILBOX_BYTES: int
    LIST_BYTES_PER_ROUTE: int
    PUSHED_BYTES_PER_ROUTE: int
    FAILED_WORD: int
    SEND: int
    RECEIVE: int
    OutOfMemory: type[OutOfMemory]
    Sharing: type[Sharing]
    ForwardingStep: type[ForwardingStep]
    ForwardingPlanner: type[ForwardingPlanner]
    Mapping: type[Mapping]
    Report: type[Report]
    Launcher: type[Launcher]
    Rail: type[Rail]
    Watchdog: type[Watchdog]
    def load_nccl(self) -> None: ...
    def new_rail_id(self) -> bytes: ...
    def planning_bytes(
        self, shape: tuple[int, int, int, int, int, int, bool], num_nodes: int, /
    ) -> int: ...
    def wait_for_ticket(self, word: int, ticket: int, seconds: float, /) -> bool: ...
    def load_kernels(self, device: int, /) -> int: ...
    def create_urgent_stream(self, device: int, /) -> int: ...
    def drain(self, device: int, /) -> Callable[[], bool]: ...
    def launch_count(self) -> int: ...
    def add_clock(self, device: int, stream: int, total: int, sign: int, /) -> None: ...
    def load_gemms(self, device: int, /) -> None: ...
    def launch_gemm(
        self,
        gemm: int,
        is_half: bool,
        problem: args.GemmArgs,
        num_sms: int,
        cluster_size: int,
        device: int,
        stream: int,
        /,
    ) -> None: ...
    def launch_fp8_gemm(
        self,
        gemm: int,
        problem: args.GemmArgs,
        fp8: args.Fp8Args,
        num_sms: int,
        cluster_size: int,
        device: int,
        stream: int,
        /,
    ) -> None: ...
    def cast_matrices(self, cast: args.CastArgs, device: int, stream: int, /) -> None: ...
    def cast_tokens(self, cast: args.TokenCastArgs, device: int, stream: int, /) -> None: ...
    def sample_weights(self, sample: args.SampleArgs, device: int, stream: int, /) -> None: ...
    def fp8_wire_bytes(self, hidden: int, /) -> int: ...
    def state_words(self, num_routes: int, num_local_experts: int, /) -> int: ...
    def list_words(self, num_visits: int, num_routes: int, /) -> int: ...
    def count_routes(
        self,
        sizes: tuple[int, int, int, int, int, int, int],
        ids: tuple[int, bool],
        counts: int,
        in_rank: int,
        device: int,
        stream: int,
        /,
    ) -> None: ...
    def pack_routes(
        self,
        sizes: tuple[int, int, int, int, int, int, int],
        ids: tuple[int, bool],
        weights: int,
        scales: tuple[int, int, int],
        firsts: tuple[int, bool],
        words: int,
        tally: int,
        device: int,
        stream: int,
        /,
    ) -> None: ...
    def unpack_routes(
        self,
        sizes: tuple[int, int, int, int, int, int, int],
        words: int,
        end: int,
        ids: tuple[int, bool],
        weights: int,
        scales: tuple[int, int, int],
        tally: int,
        alignment: int,
        totals: int,
        device: int,
        stream: int,
        /,
    ) -> None: ...
    def sum_over_ranks(
        self,
        num_local_experts: int,
        num_ranks: int,
        rank: int,
        counts: int,
        rank_prefix: int,
        totals: int,
        device: int,
        stream: int,
        /,
    ) -> None: ...
    def find_ends(
        self,
        num_local_experts: int,
        counts: int,
        offsets: int,
        ends: int,
        totals: int,
        device: int,
        stream: int,
        /,
    ) -> None: ...
    def find_origins(
        self,
        plan: args.PlanArgs,
        low_latency: bool,
        num_ranks: int,
        rank: int,
        origins: int,
        device: int,
        stream: int,
        /,
    ) -> None: ...
