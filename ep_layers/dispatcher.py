"""Dispatcher: sends tokens to their experts' ranks and sums the results back."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ep_layers import autograd, call_checks, operators
from ep_layers.choices import MODES, QUANTIZATIONS, TRANSPORTS
from ep_layers.operators import CarriedPlan
from ep_layers.plan import Dispatched, Plan
from ep_layers.transport.base import Options, transport_plan
from ep_layers.transport.caller import CallSite
from ep_layers.transport.connection import Connection
from ep_layers.transport.group.state import group_of
from ep_layers.transport.stats import COMBINE, DISPATCH
from ep_layers.validation import check_choice, check_flag, check_group, check_number, check_size

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_MAX_TIMEOUT = 1e8
_MAX_EXPERTS = 2**20  # every rank holds every rank's count for each


class Dispatcher:
    """Dispatch and combine for `num_experts` experts, spread evenly over `ep_group`.

    Expert e lives on rank e // (E/R). Building one is local. The ranks connect in the first
    dispatch, on the device of its `x`, and must then make the same calls in the same order. Leaving
    a `with` block calls `check()` and `close()`.

    Args:
        num_experts: E, the experts of all ranks together: a multiple of R, and at most 1,048,576.
        ep_group: A ProcessGroup or a 1-D DeviceMesh. With None, every expert is local.
        mode: "normal", or "low_latency" for a few tokens at a time. Low-latency mode has static
            shapes and needs `max_tokens_per_rank`.
        transport: "peer" (our kernels, within one node), "forwarding" (NCCL between nodes, and our
            kernels within each), "collective" (all-to-all), or "auto" for the best that works.
        max_tokens_per_rank: The most tokens in a call. With None, the window grows as needed.
        max_recv_rows: A fixed N, padding included, which gives static shapes: no CPU-GPU
            synchronization, and calls that a CUDA graph can capture. It needs
            `max_tokens_per_rank`. With None, N follows the routes, or is the worst case in
            low-latency mode.
        expert_alignment: Each expert's segment of rows starts at a multiple of this.
        quantization: "fp8_block128" dispatches e4m3 values, with a float32 scale for each 128
            channels. "fp8_block128_pow2" rounds the scales up to powers of two. None casts nothing.
        dequantize: False leaves quantized rows in e4m3, beside their scales and with no gradient.
        num_sms: The most SMs that a dispatch or combine kernel takes. None chooses for the GPU.
        ranks_per_node: Each contiguous range of this many ranks is a node. None finds the nodes
            from the hardware.
        timeout: The seconds to wait for another rank. None takes the group's timeout.

    Raises:
        InvalidInput: If an option is invalid, or lacks another that it needs.
    """

    def __init__(
        self,
        num_experts: int,
        ep_group: "dist.ProcessGroup | DeviceMesh | None" = None,
        *,
        mode: str = "normal",
        transport: str = "auto",
        max_tokens_per_rank: int | None = None,
        max_recv_rows: int | None = None,
        expert_alignment: int = 1,
        quantization: str | None = None,
        dequantize: bool = True,
        num_sms: int | None = None,
        ranks_per_node: int | None = None,
        timeout: float | None = None,
    ) -> None:
        def optional(name: str, value: int | None, least: int) -> int | None:
            return None if value is None else check_size(name, value, least)

        self._process_group = check_group("ep_group", ep_group)
        group = group_of(self._process_group)
        if timeout is not None:
            timeout = check_number("timeout", timeout, positive=True)
        options = Options(
            num_experts=check_size("num_experts", num_experts, 1, _MAX_EXPERTS),
            mode=check_choice("mode", mode, MODES),
            transport=check_choice("transport", transport, TRANSPORTS),
            max_tokens_per_rank=optional("max_tokens_per_rank", max_tokens_per_rank, 0),
            max_recv_rows=optional("max_recv_rows", max_recv_rows, 0),
            expert_alignment=check_size("expert_alignment", expert_alignment),
            quantization=check_choice("quantization", quantization, (None, *QUANTIZATIONS)),
            dequantize=check_flag("dequantize", dequantize),
            num_sms=optional("num_sms", num_sms, 1),
            ranks_per_node=optional("ranks_per_node", ranks_per_node, 1),
            timeout=min(timeout or group.timeout, _MAX_TIMEOUT),
        )
        options.check(group.size)
        self._connection = Connection(group, options)
        self._carrier = operators.carrier_of(self._connection)

    def dispatch(self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor) -> Dispatched:
        """Send each token to its experts. Its backward pass is a combine.

        With static shapes, a failed call gives zero counts, and `check()` raises its error.

        Args:
            x: The `[T, H]` tokens: bfloat16, float16 or float32, or float64 on the CPU and on the
                collective transport. T may be 0, and may differ between ranks.
            topk_idx: The `[T, K]` expert ids, int32 or int64, where -1 is no route.
            topk_weights: The `[T, K]` floating-point weights of the routes.

        Returns:
            The rows for this rank's experts, with their weights, counts and plan.

        Raises:
            InvalidInput: If any rank passes a bad argument or expert id.
            CapacityExceeded: If any rank has too many tokens or rows, or too little memory.
            RankMismatch: If the ranks differ in their options, call, H, dtype or gradient needs.
            PeerTimeout: If a rank does not arrive within `timeout`.
        """
        if is_dynamo_compiling():
            return dispatch_as_operator(self, x, topk_idx, topk_weights)
        return dispatch_from(None, self, x, topk_idx, topk_weights)

    def start_dispatch(
        self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor
    ) -> Callable[[], Dispatched]:
        """Start a `dispatch`, so that other work can overlap it. Its errors are the same.

        Args:
            x, topk_idx, topk_weights: As for `dispatch`. Leave them unchanged until the hook.

        Returns:
            A hook that waits for the transfer and returns its result. It may be called again.
        """
        if is_dynamo_compiling():
            got = dispatch_as_operator(self, x, topk_idx, topk_weights)
            return lambda: got
        return start_dispatch_from(None, self, x, topk_idx, topk_weights)

    def combine(self, rows: Tensor, plan: Plan, weights: Tensor | None = None) -> Tensor:
        """Send rows back to their source ranks, and sum those of each token.

        It does not wait for the GPU. A failed call gives NaN, and `check()` raises its error.

        Args:
            rows: The `[N, H]` outputs of the experts. H and the dtype may differ from dispatch's.
            plan: The plan of their dispatch.
            weights: `[N]` floating-point factors on the rows. None sums the rows as they are.

        Returns:
            The `[T, H]` sums, in the dtype of `rows`. A token with no route gets zeros.

        Raises:
            InvalidInput: If `plan` comes from no dispatch on this group and transport. With one
                rank, also for any other bad argument.
        """
        if type(plan) is CarriedPlan or is_dynamo_compiling():
            return _combine_as_operator(self, rows, plan, weights)
        connection, stats, plan = self._connection, self._connection.stats, transport_plan(plan)
        began = stats.begin("combine")
        try:
            request = call_checks.combine_request(connection, rows, plan, weights)
            return autograd.combine(connection, request, rows, plan, weights)
        finally:
            stats.end(COMBINE, began)

    def start_combine(
        self, rows: Tensor, plan: Plan, weights: Tensor | None = None
    ) -> Callable[[], Tensor]:
        """Start a `combine`, so that other work can overlap it. Its errors are the same.

        Args:
            rows, plan, weights: As for `combine`. Leave them unchanged until the hook.

        Returns:
            A hook that waits for the transfer and returns its result. It may be called again.
        """
        if type(plan) is CarriedPlan or is_dynamo_compiling():
            y = _combine_as_operator(self, rows, plan, weights)
            return lambda: y
        connection, stats, plan = self._connection, self._connection.stats, transport_plan(plan)
        began = stats.begin("combine.start")
        try:
            request = call_checks.combine_request(connection, rows, plan, weights)
            return autograd.start_combine(connection, request, rows, plan, weights)
        finally:
            stats.end(COMBINE, began)

    def check(self) -> None:
        """Wait for the transfers of all the group's Dispatchers. No other rank need call this.

        Raises:
            EPError: The first error that a transfer has reported since the last one was raised.
        """
        self._connection.check()

    def stats(self) -> dict[str, Any]:
        """Read this rank's totals and reset them. It waits for the GPU, but for no other rank.

        Returns:
            The calls, times and bytes of each direction under "dispatch" and "combine", and each
            local expert's rows under "tokens_per_expert". A backward pass counts as the transfer
            that it makes, so a dispatch's counts as a combine.

        Raises:
            EPError: If a CUDA graph is being captured.
        """
        return self._connection.read_stats()

    def close(self) -> None:
        """Let go of the window, after the last backward pass. No other rank need call this."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, exception: BaseException | None, trace: object) -> None:
        self._connection.leave_block(exception)

    @property
    def num_experts(self) -> int:
        """E, the number of experts on all ranks together."""
        return self._connection.options.num_experts

    @property
    def num_local_experts(self) -> int:
        """E/R, the number of experts on this rank."""
        return self.num_experts // self.num_ranks

    @property
    def group(self) -> dist.ProcessGroup | None:
        """The process group, or None if every expert is local."""
        return self._process_group

    @property
    def rank(self) -> int:
        """This rank's number within the group."""
        return self._connection.group.rank

    @property
    def num_ranks(self) -> int:
        """R, the size of the group."""
        return self._connection.group.size

    @property
    def mode(self) -> str:
        """Either "normal" or "low_latency"."""
        return self._connection.options.mode

    @property
    def quantization(self) -> str | None:
        """The FP8 format of a dispatch, or None."""
        return self._connection.options.quantization

    @property
    def dequantize(self) -> bool:
        """Whether quantized rows arrive in the dtype of `x`."""
        return self._connection.options.dequantize

    @property
    def expert_alignment(self) -> int:
        """The multiple at which each expert's segment starts."""
        return self._connection.options.expert_alignment

    @property
    def max_tokens_per_rank(self) -> int | None:
        """The most tokens in a call, or None."""
        return self._connection.options.max_tokens_per_rank

    @property
    def max_recv_rows(self) -> int | None:
        """The fixed N that was asked for, or None."""
        return self._connection.options.max_recv_rows

    @property
    def transport(self) -> str:
        """The transport in use; before the first dispatch, the one asked for."""
        transport = self._connection.transport
        return self._connection.options.transport if transport is None else transport.name

    @property
    def num_sms(self) -> int | None:
        """The SMs of a transfer, or at first the count asked for. None on "collective"."""
        transport, requested = self._connection.transport, self._connection.options.num_sms
        return requested if transport is None else transport.pick_num_sms(requested)

    @property
    def window_bytes(self) -> int:
        """The size in bytes of this rank's window, which the group's Dispatchers share."""
        return 0 if self._connection.transport is None else self._connection.transport.window_bytes

    def __repr__(self) -> str:
        return (
            f"Dispatcher(num_experts={self.num_experts}, num_ranks={self.num_ranks}, "
            f"transport={self.transport!r})"
        )

    def __deepcopy__(self, memo: dict[int, object]) -> "Dispatcher":
        return self._builder()()

    def __reduce__(self) -> tuple[Callable[[], "Dispatcher"], tuple[()]]:
        if self.group is not None:
            raise TypeError("a Dispatcher on a process group cannot be pickled; save state_dict()")
        return self._builder(), ()

    def _builder(self) -> Callable[[], "Dispatcher"]:
        names = Dispatcher.__init__.__kwdefaults__ or {}
        keywords = {name: getattr(self._connection.options, name) for name in names}
        return functools.partial(Dispatcher, self.num_experts, self.group, **keywords)


# For layers, integrations and tools. All ranks must make a dispatch from the same `site`.


def connection_of(dispatcher: Dispatcher) -> Connection:
    return dispatcher._connection


def dispatch_as_operator(
    dispatcher: Dispatcher, x: Tensor, topk_idx: Tensor, weights: Tensor
) -> Dispatched:
    """A dispatch that the compiler or a checkpoint's policy can see, as it will the combine."""
    if not operators.can_dispatch(x, topk_idx, weights):
        return torch.compiler.disable(dispatch_from)(None, dispatcher, x, topk_idx, weights)
    options, num_local = dispatcher._connection.options, dispatcher.num_local_experts
    return operators.dispatch(dispatcher._carrier, options, num_local, x, topk_idx, weights)


def _combine_as_operator(
    dispatcher: Dispatcher, rows: Tensor, plan: Plan, weights: Tensor | None
) -> Tensor:
    if isinstance(plan, CarriedPlan) and operators.can_combine(rows, weights):
        return operators.combine(dispatcher._carrier, rows, plan, weights)
    eager = torch.compiler.disable(
        lambda: dispatcher.combine(rows, operators.uncarried(plan), weights)
    )
    return eager()


def dispatch_from(
    site: CallSite | None, dispatcher: Dispatcher, x: Tensor, topk_idx: Tensor, weights: Tensor
) -> Dispatched:
    connection, stats = dispatcher._connection, dispatcher._connection.stats
    began = stats.begin("dispatch")
    try:
        request = call_checks.dispatch_request(connection, site, x, topk_idx, weights)
        return autograd.dispatch(connection, request, x, topk_idx, weights)
    finally:
        stats.end(DISPATCH, began)


def start_dispatch_from(
    site: CallSite | None, dispatcher: Dispatcher, x: Tensor, topk_idx: Tensor, weights: Tensor
) -> Callable[[], Dispatched]:
    connection, stats = dispatcher._connection, dispatcher._connection.stats
    began = stats.begin("dispatch.start")
    try:
        request = call_checks.dispatch_request(connection, site, x, topk_idx, weights)
        return autograd.start_dispatch(connection, request, x, topk_idx, weights)
    finally:
        stats.end(DISPATCH, began)


def start_refused_dispatch(
    site: CallSite | None, dispatcher: Dispatcher, message: str, x: Tensor, weights: Tensor
) -> Callable[[], Dispatched]:
    """A dispatch that fails with `message` on every rank. The tensors give only shapes."""
    connection = dispatcher._connection
    request = call_checks.refused_dispatch_request(connection, site, message, x, weights)
    return autograd.start_dispatch(connection, request, x, weights, weights)
