"""Dispatcher: sends tokens to their experts' ranks and sums the results back."""

import logging
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import torch
import torch.distributed as dist

from ep_layers import arguments, autograd
from ep_layers.arguments import checked_count
from ep_layers.errors import EPError, InvalidInput
from ep_layers.plan import Dispatched, Plan
from ep_layers.transport.base import Options, Transport
from ep_layers.transport.group import group_of
from ep_layers.transport.header import DTYPES, NONE, WEIGHTED, Header, Operation
from ep_layers.transport.link import Link

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_log = logging.getLogger("ep_layers")
_MAX_TIMEOUT = 1e8


class Dispatcher:
    """Dispatch and combine for `num_experts` experts, spread evenly over `ep_group`.

    R is the group's size, T this rank's tokens, H the hidden size, K the routes per token and N
    the rows that this rank receives. Expert e lives on rank e // (num_experts / R).

    Building one is local. The ranks connect in the first dispatch, on x's device.

    Args:
        num_experts: experts on all ranks together; a multiple of R.
        ep_group: a ProcessGroup or a 1-D DeviceMesh. None: every expert is local.
        mode: "normal".
        transport: "auto", "peer" (our kernels) or "collective" (all-to-all).
        max_tokens_per_rank: the most tokens a call may bring. None: grow as needed.
        max_recv_rows: a fixed N, padding included, so that the host never waits. It needs
            max_tokens_per_rank.
        expert_alignment: each expert's rows start at a multiple of this.
        quantization: None.
        dequantize: True.
        num_sms: the most SMs that any kernel of a transfer takes. None: chosen for the GPU.
        ranks_per_node: None.
        timeout: seconds to wait for another rank. None: the group's.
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
        for name, value, allowed in (
            ("mode", mode, ["normal"]),
            ("transport", transport, ["auto", "peer", "collective"]),
            ("quantization", quantization, [None]),
            ("dequantize", dequantize, [True]),
            ("ranks_per_node", ranks_per_node, [None]),
        ):
            if value not in allowed:
                choices = " or ".join(map(repr, allowed))
                raise InvalidInput(f"{name}={value!r} is not supported; use {choices}")
        if max_recv_rows is not None and max_tokens_per_rank is None:
            raise InvalidInput("max_recv_rows needs max_tokens_per_rank; set both or neither")
        if timeout is not None and not (
            isinstance(timeout, int | float) and 0 < timeout < math.inf
        ):
            raise InvalidInput(f"timeout is {timeout!r}, but must be a positive number of seconds")

        def optional(name: str, value: int | None, least: int) -> int | None:
            return None if value is None else checked_count(name, value, least)

        self._process_group = _process_group(ep_group)
        group = group_of(self._process_group)
        options = Options(
            num_experts=checked_count("num_experts", num_experts, 1),
            transport=transport,
            max_tokens_per_rank=optional("max_tokens_per_rank", max_tokens_per_rank, 0),
            max_recv_rows=optional("max_recv_rows", max_recv_rows, 0),
            expert_alignment=checked_count("expert_alignment", expert_alignment, 1),
            num_sms=optional("num_sms", num_sms, 1),
            timeout=min(timeout or group.timeout, _MAX_TIMEOUT),
        )
        if num_experts % group.size:
            raise InvalidInput(
                f"num_experts is {num_experts}, but must be a multiple of the group's "
                f"{group.size} ranks"
            )
        self._link = Link(group, options)

    def dispatch(
        self, x: torch.Tensor, topk_idx: torch.Tensor, topk_weights: torch.Tensor
    ) -> Dispatched:
        """Send x [T, H] along the routes topk_idx [T, K], where -1 is no route."""
        return self.start_dispatch(x, topk_idx, topk_weights)()

    def combine(
        self, rows: torch.Tensor, plan: Plan, weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Sum each token's rows [N, H], times weights [N] if given, into [T, H]."""
        return self.start_combine(rows, plan, weights)()

    def start_dispatch(
        self, x: torch.Tensor, topk_idx: torch.Tensor, topk_weights: torch.Tensor
    ) -> Callable[[], Dispatched]:
        """Start `dispatch`. The hook returns its result; until then, leave the inputs unchanged."""
        link = self._link
        transport, options = self._transport_for(x), link.options
        header = Header(
            Operation.DISPATCH,
            dispatcher=options.number,
            hidden=1,
            flags=autograd.gradient_flags(x, topk_weights),
            num_experts=options.num_experts,
            max_recv_rows=NONE if options.max_recv_rows is None else options.max_recv_rows,
        )
        if arguments.is_rows(x):
            header.num_tokens, header.hidden = x.shape
            header.dtype = DTYPES.index(x.dtype)
        if isinstance(topk_idx, torch.Tensor) and topk_idx.dim() == 2:
            header.top_k = topk_idx.shape[1]
        if options.max_recv_rows is not None:
            header.static_top_k = header.top_k
        limit = options.max_tokens_per_rank
        if fault := arguments.dispatch_fault(
            self.rank, transport, limit, x, topk_idx, topk_weights
        ):
            self._refuse(header, fault, raises_soon=options.max_recv_rows is None)
        return autograd.start_dispatch(link, header, x, topk_idx, topk_weights)

    def start_combine(
        self, rows: torch.Tensor, plan: Plan, weights: torch.Tensor | None = None
    ) -> Callable[[], torch.Tensor]:
        """Start `combine`. The hook returns its result; until then, leave the inputs unchanged."""
        link = self._link
        transport = link.live()
        flags = autograd.gradient_flags(rows, weights) | WEIGHTED * (weights is not None)
        header = Header(Operation.COMBINE, flags=flags)
        if fault := arguments.plan_fault(self.rank, transport, plan):
            if transport is not None and self.num_ranks > 1:
                header.refuse(fault)
                transport.refuse(link.options, header)
            raise fault  # with no plan there is no shape for a result
        assert transport is not None
        usable = arguments.is_rows(rows)
        header.hidden = rows.shape[1] if usable else plan._hidden
        header.dtype = DTYPES.index(rows.dtype if usable else plan._dtype)
        if fault := arguments.combine_fault(self.rank, transport, plan, rows, weights):
            self._refuse(header, fault, raises_soon=False)
        return autograd.start_combine(link, header, rows, plan, weights)

    def check(self) -> None:
        """Wait for the group's transfers, and raise the first error that one has reported."""
        if (transport := self._link.live()) is not None:
            transport.check(self._link.options)
            self._link.raise_if_ended()

    def close(self) -> None:
        """Stop using the window, which is freed with its last user. This needs no other rank."""
        self._link.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def num_experts(self) -> int:
        return self._link.options.num_experts

    @property
    def num_local_experts(self) -> int:
        return self.num_experts // self.num_ranks

    @property
    def group(self) -> dist.ProcessGroup | None:
        return self._process_group

    @property
    def rank(self) -> int:
        return self._link.group.rank

    @property
    def num_ranks(self) -> int:
        return self._link.group.size

    @property
    def expert_alignment(self) -> int:
        return self._link.options.expert_alignment

    @property
    def max_tokens_per_rank(self) -> int | None:
        return self._link.options.max_tokens_per_rank

    @property
    def max_recv_rows(self) -> int | None:
        return self._link.options.max_recv_rows

    @property
    def transport(self) -> str:
        """The transport in use; before the first dispatch, the one asked for."""
        link = self._link
        return link.options.transport if link.transport is None else link.transport.name

    @property
    def num_sms(self) -> int | None:
        """The SMs that a transfer takes; before the first dispatch, the count asked for."""
        link = self._link
        requested = link.options.num_sms
        return requested if link.transport is None else link.transport.pick_num_sms(requested)

    @property
    def window_bytes(self) -> int:
        """The size of this rank's window, which the group's Dispatchers share."""
        return 0 if self._link.transport is None else self._link.transport.window_bytes

    def __repr__(self) -> str:
        return (
            f"Dispatcher(num_experts={self.num_experts}, num_ranks={self.num_ranks}, "
            f"transport={self.transport!r})"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Dispatcher":
        return Dispatcher(self.num_experts, self.group, **self._keywords())

    def __reduce__(self) -> tuple[Any, ...]:
        if self.group is not None:
            raise TypeError("a Dispatcher on a process group cannot be pickled; save state_dict()")
        return _rebuild, (self.num_experts, self._keywords())

    def _keywords(self) -> dict[str, Any]:
        names = "transport max_tokens_per_rank max_recv_rows expert_alignment num_sms timeout"
        return {name: getattr(self._link.options, name) for name in names.split()}

    def _transport_for(self, x: object) -> Transport:
        transport = self._link.live()
        if transport is None:
            return self._link.connect(x)
        # Alone, a Dispatcher can follow its model to another device or to float64.
        if self.num_ranks == 1 and isinstance(x, torch.Tensor):
            too_wide = x.dtype == torch.float64 and transport.name == "peer"
            if too_wide or x.device != transport.device:
                return self._link.connect(x)
        return transport

    def _refuse(self, header: Header, fault: EPError, *, raises_soon: bool) -> None:
        """Raising here alone would put the ranks out of step, so the error goes in the header."""
        if self.num_ranks == 1 and isinstance(fault, InvalidInput):
            raise fault
        header.refuse(fault)
        if not raises_soon:
            _log.error("%s. The call gives NaN, and check() raises this on every rank", fault)


def _rebuild(num_experts: int, keywords: dict[str, Any]) -> Dispatcher:
    return Dispatcher(num_experts, **keywords)


def _process_group(ep_group: Any) -> dist.ProcessGroup | None:
    if ep_group is None or isinstance(ep_group, dist.ProcessGroup):
        return ep_group
    if isinstance(ep_group, dist.device_mesh.DeviceMesh):
        if ep_group.ndim == 1:
            return ep_group.get_group()
        raise InvalidInput(f"ep_group has {ep_group.ndim} dimensions; pass one, as in mesh['ep']")
    raise InvalidInput(
        f"ep_group is {ep_group!r}, but must be a ProcessGroup that holds this rank, "
        "a 1-D DeviceMesh or None"
    )
