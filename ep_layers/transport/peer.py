"""Normal mode through our kernels, between GPUs that map each other's memory."""

import collections
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ep_layers import kernels
from ep_layers.plan import Dispatched, Plan
from ep_layers.transport.base import Combined, Options, Transport
from ep_layers.transport.channel import Channel, Transfer, packed
from ep_layers.transport.group import Meeting
from ep_layers.transport.header import DTYPES, Header
from ep_layers.transport.topology import Gpu

_DEFAULT_SMS = 16
_LISTS_ALIGNMENT = 128


@dataclass(frozen=True, eq=False, repr=False)
class PeerPlan(Plan):
    _home: torch.Tensor  # csrc/common/layout.cuh describes both tensors
    _lists: torch.Tensor
    _view: Any  # the two, as the kernels take them
    _stream: torch.cuda.Stream  # on which they were allocated
    # The most of any rank, so that each can tell alone whether all windows are large enough.
    _max_slots: int
    _max_routes: int

    def _visits(self) -> torch.Tensor:
        """[V, 2]: (source rank, token), in the order in which the kernels take them."""
        visits = self._lists[: 4 * int(self._home[3])].view(-1, 4)
        return torch.stack([visits[:, 3] & 0xFF, visits[:, 0]], dim=1)


class PeerTransport(Transport):
    name = "peer"

    def __init__(
        self, meeting: Meeting, device: torch.device, gpus: list[Gpu], timeout: float
    ) -> None:
        super().__init__(meeting.number, device)
        self._native = kernels.extension()
        self._num_ranks = len(gpus)
        self._channel = Channel(meeting, device, len({gpu["host"] for gpu in gpus}) == 1, timeout)
        self._max_sms = torch.cuda.get_device_properties(device).multi_processor_count
        # A waiting block keeps its SM, so ranks that share a GPU must fit on it side by side.
        sharers = collections.Counter(gpu["uuid"] for gpu in gpus)[gpus[meeting.group.rank]["uuid"]]
        self._max_sms = max(1, self._max_sms // sharers)

    @property
    def window_bytes(self) -> int:
        return self._channel.window_bytes

    def pick_num_sms(self, requested: int | None) -> int:
        default = self._max_sms if self._num_ranks == 1 else _DEFAULT_SMS
        return min(requested or default, self._max_sms)

    def dispatch(
        self,
        options: Options,
        header: Header,
        inputs: tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None,
    ) -> Callable[[], Dispatched]:
        native, channel = self._native, self._channel
        num_tokens, top_k, dtype = header.num_tokens, header.top_k, DTYPES[header.dtype]
        num_local = options.num_experts // self._num_ranks
        # The window is sized here for the combine too, which need not then wait for the host.
        room = options.max_tokens_per_rank is not None
        most_tokens = options.group_max_tokens if room else num_tokens
        max_slots, max_routes = most_tokens * min(top_k, self._num_ranks - 1), most_tokens * top_k
        self._size_window(header, max_slots, max_routes)

        transfer: Transfer[Dispatched] = Transfer(channel, self.device)
        x, ids, weights = map(transfer.hold, inputs or (None, None, None))
        home = transfer.new((native.home_words(num_tokens * top_k, num_local),), torch.int32)
        counts = transfer.new((num_local,), torch.int64)
        offsets = transfer.new((num_local,), torch.int32)
        view = native.Plan(home.data_ptr(), num_tokens, top_k, num_local, options.expert_alignment)
        is_int64 = inputs is not None and inputs[1].dtype == torch.int64
        routing = native.Routing(ids, is_int64, weights, counts.data_ptr(), offsets.data_ptr())
        common = (self._settings(options), transfer.origin.cuda_stream, header.pack())

        def launch(report_id: int, steps: int, rows: int = 0, row_weights: int = 0) -> None:
            zeroes_tail = torch.is_grad_enabled()  # the experts may need gradients, if x does not
            channel.launcher.dispatch(
                *common, report_id, view, routing, steps, x, rows, row_weights, zeroes_tail
            )

        counts_cpu = None
        if options.max_recv_rows is None:
            # The kernel reports N early, and stages x while the host allocates.
            report = channel.open(
                lambda n: launch(n, native.SEND), header.window_bytes, options.timeout, wait=True
            )
            channel.raise_fault()
            num_rows, num_visits, num_routes = report.num_rows, report.num_visits, report.num_routes
            max_slots, max_routes = report.max_slots, report.max_routes
            counts_cpu = torch.empty(num_local, dtype=torch.int64, device="cpu")
            report.copy_counts(counts_cpu.data_ptr(), num_local)
        else:
            num_rows = num_routes = options.max_recv_rows
            num_visits = min(num_rows, self._num_ranks * most_tokens)

        rows = transfer.new((num_rows, header.hidden), dtype)
        row_weights = transfer.new((num_rows,), torch.float32)
        lists = transfer.new((native.list_words(num_visits, num_routes),), torch.int32)
        view.add_lists(lists.data_ptr(), num_visits, num_routes, num_rows)
        outputs = rows.data_ptr(), row_weights.data_ptr()
        if options.max_recv_rows is None:
            launch(0, native.RECEIVE, *outputs)
        else:
            steps = native.SEND | native.RECEIVE
            channel.open(
                lambda n: launch(n, steps, *outputs),
                header.window_bytes,
                options.timeout,
                wait=False,
            )

        shape = (num_tokens, top_k, num_rows, header.hidden, dtype)
        plan = PeerPlan(
            *shape, self, options, home, lists, view, transfer.origin, max_slots, max_routes
        )
        return transfer.hook(Dispatched(rows, row_weights, counts, counts_cpu, offsets, plan))

    def redispatch(
        self, options: Options, header: Header, plan: PeerPlan, x: torch.Tensor
    ) -> Callable[[], torch.Tensor]:
        transfer = self._transfer_on(plan, header)
        rows = transfer.new((plan.num_rows, header.hidden), x.dtype)
        steps = self._native.SEND | self._native.RECEIVE
        arguments = (plan._view, None, steps, transfer.hold(x), rows.data_ptr(), 0, True)
        self._open(self._channel.launcher.dispatch, options, header, transfer, arguments)
        return transfer.hook(rows)

    def combine(
        self,
        options: Options,
        header: Header,
        plan: PeerPlan,
        rows: torch.Tensor | None,
        weights: torch.Tensor | None,
        values: torch.Tensor | None,
    ) -> Callable[[], Combined]:
        transfer = self._transfer_on(plan, header)
        y = route_values = None
        if header.hidden:
            y = transfer.new((plan.num_tokens, header.hidden), DTYPES[header.dtype])
        if values is not None:
            route_values = transfer.new((plan.num_tokens, plan.top_k), torch.float32)
        sums = transfer.hold(rows), transfer.hold(weights), _address(y)
        scalars = values is not None, transfer.hold(values), _address(route_values)
        self._open(
            self._channel.launcher.combine, options, header, transfer, (plan._view, *sums, *scalars)
        )
        return transfer.hook((y, route_values))

    def refuse(self, options: Options, header: Header) -> None:
        transfer: Transfer[None] = Transfer(self._channel, self.device)
        nothing = (self._native.Plan(), 0, 0, 0, False, 0, 0)
        self._open(self._channel.launcher.combine, options, header, transfer, nothing)

    def weigh_gradient(
        self, plan: PeerPlan, grad: torch.Tensor, rows: torch.Tensor | None, weights: torch.Tensor
    ) -> torch.Tensor | None:
        rows, weights = None if rows is None else packed(rows.detach()), packed(weights.detach())
        dots = None if rows is None else torch.empty_like(weights)
        self._channel.launcher.weigh(
            torch.cuda.current_stream(self.device).cuda_stream,
            plan._view,
            DTYPES.index(grad.dtype),
            grad.shape[1] * grad.element_size(),
            *map(_address, (grad, rows, weights, dots)),
        )
        return dots

    def check(self, options: Options) -> None:
        if self._channel.captured:  # a graph replays our kernels on the caller's stream
            self._channel.stream.wait_stream(torch.cuda.current_stream(self.device))
        self._channel.wait_until_idle(math.inf)  # each kernel has its deadline
        self._channel.raise_if_missing(options.timeout)
        self._channel.raise_fault()

    def release(self) -> bool:
        if self._channel.captured:
            return False
        self._channel.close(abort=False)
        return True

    def leave(self, failing: bool) -> None:
        if failing:
            self._channel.close(abort=True)
            return
        if self._channel.captured:
            torch.cuda.synchronize(self.device)
        self._channel.close(abort=False, seconds=math.inf)

    def _settings(self, options: Options) -> Any:
        num_sms = self.pick_num_sms(options.num_sms)
        return self._native.Settings(num_sms, options.use_tma, options.timeout)

    def _size_window(self, header: Header, num_slots: int, num_routes: int) -> None:
        rows = num_slots * header.hidden * DTYPES[header.dtype].itemsize
        header.lists_offset = rows + -rows % _LISTS_ALIGNMENT
        header.window_bytes = header.lists_offset + num_routes * self._native.LIST_BYTES_PER_ROUTE

    def _transfer_on(self, plan: PeerPlan, header: Header) -> Transfer[Any]:
        self._size_window(header, plan._max_slots, plan._max_routes)
        transfer: Transfer[Any] = Transfer(self._channel, self.device)
        for tensor in (plan._home, plan._lists):
            transfer.hold(tensor)
            if transfer.origin != plan._stream:
                tensor.record_stream(transfer.origin)
        return transfer

    def _open(
        self,
        kernel: Callable[..., None],
        options: Options,
        header: Header,
        transfer: Transfer[Any],
        arguments: tuple[Any, ...],
    ) -> None:
        common = (self._settings(options), transfer.origin.cuda_stream, header.pack())
        self._channel.open(
            lambda report_id: kernel(*common, report_id, *arguments),
            header.window_bytes,
            options.timeout,
            wait=False,
        )


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
