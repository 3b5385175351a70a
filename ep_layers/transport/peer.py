"""Normal mode through our kernels: pull to dispatch, push to combine, on the group's stream."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ep_layers.plan import Dispatched
from ep_layers.transport.base import Options
from ep_layers.transport.header import Header
from ep_layers.transport.mapped import Extent, Kernel, MappedTransport
from ep_layers.transport.transfer import Transfer, current_stream

T = TypeVar("T")


class PeerTransport(MappedTransport):
    kind = "normal"
    low_latency = False

    def dispatch(
        self,
        options: Options,
        header: Header,
        inputs: tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None,
        blocking: bool,
    ) -> Callable[[], Dispatched]:
        # The window is sized here for the combine too, which need not then wait for the host.
        limited = options.max_tokens_per_rank is not None
        tokens = options.group_max_tokens if limited else header.num_tokens
        extent = Extent(
            tokens, tokens * min(header.top_k, self._num_ranks - 1), tokens * header.top_k
        )
        self._size_window(header, extent)
        transfer = self._transfer()
        new = self._begin_plan(options, header, transfer, inputs)
        if options.static:
            num_rows = header.max_recv_rows
            sizes = min(num_rows, self._num_ranks * tokens), num_rows, num_rows
            got, kernel = self._end_plan(options, header, transfer, new, extent, sizes)
            return self._run(options, header, new.view, kernel, transfer, got, blocking)

        # The first launch reports N early, and stages x while the host allocates.
        native = self._native
        kernel = self._dispatch_kernel(new.routing, new.x, native.Output(0, 0, 0, False))
        send = self._launch(options, header, new.view, kernel)
        report = self._channel.open(
            lambda n: send(transfer.origin, native.SEND, n),
            header.window_bytes,
            options.timeout,
            wait=True,
        )
        self._channel.raise_fault()
        counts_cpu = torch.empty(len(new.counts), dtype=torch.int64, device="cpu")
        report.copy_counts(counts_cpu.data_ptr(), len(new.counts))
        extent = Extent(report.max_tokens, report.max_slots, report.max_routes)
        sizes = report.num_visits, report.num_routes, report.num_rows
        got, kernel = self._end_plan(options, header, transfer, new, extent, sizes, counts_cpu)
        self._launch(options, header, new.view, kernel)(transfer.origin, native.RECEIVE)
        return self._hook(transfer, got, blocking)

    def _size_window(self, header: Header, extent: Extent) -> None:
        header.lists_offset = self._rows_bytes(header, extent.tokens, extent.slots)
        header.window_bytes = (
            header.lists_offset + extent.routes * self._native.LIST_BYTES_PER_ROUTE
        )

    def _run(
        self,
        options: Options,
        header: Header,
        view: Any,
        kernel: Kernel,
        transfer: Transfer,
        result: T,
        blocking: bool,
    ) -> Callable[[], T]:
        launch = self._launch(options, header, view, kernel)
        self._channel.open(
            lambda n: launch(transfer.origin, self._both_steps, n),
            header.window_bytes,
            options.timeout,
            wait=False,
        )
        return self._hook(transfer, result, blocking)

    def _hook(self, transfer: Transfer, result: T, blocking: bool) -> Callable[[], T]:
        if blocking:
            self._channel.launcher.hold_up(transfer.origin.cuda_stream)
            transfer.release(transfer.origin)
            return lambda: result
        done = self._channel.stream.record_event()

        def wait() -> T:
            stream = current_stream(self.device)
            stream.wait_event(done)
            transfer.release(stream)
            return result

        return wait
