"""A forwarded call on GPUs, apart from its rows: connecting, streams, failures and leaving."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from ep_layers import _torch_internals as internals
from ep_layers import kernels
from ep_layers.errors import EPError
from ep_layers.transport.all_to_all.message_plan import MessagePlan, TablesT
from ep_layers.transport.all_to_all.pending import explain_failure
from ep_layers.transport.base import Options, Request
from ep_layers.transport.forwarding.base import Forwarding, TokenChunk, pipeline
from ep_layers.transport.forwarding.intranode_cuda import CudaIntranode
from ep_layers.transport.forwarding.network import NcclNetwork, Network, Part
from ep_layers.transport.forwarding.opening import Frame, Openings, Stance, Way
from ep_layers.transport.forwarding.watch import ENDED, Watch, new_board
from ep_layers.transport.group import shutdown
from ep_layers.transport.group.rendezvous import Rendezvous
from ep_layers.transport.hardware.topology import Gpu
from ep_layers.transport.header import Header, Operation

T = TypeVar("T")

SIZES_AT_A_TIME = 32  # W is a multiple of this
_MOST_EXPERTS_IN_OPENING = 4096


class OpeningFailed(Exception):
    """The call's opening has failed, and this rank has waited for it."""


class CudaCalls(Forwarding[TablesT]):
    _node: CudaIntranode  # these two from `map_node` on
    _openings: Openings

    def __init__(
        self, rendezvous: Rendezvous, device: torch.device, nodes: list[list[int]], timeout: float
    ) -> None:
        super().__init__(rendezvous, device)
        self._place_on(nodes)
        self._has_node = self._holds_node = False  # ever, and still
        with torch.inference_mode(False):
            board = new_board(self._group.size)
            self._ledger = board, torch.zeros((), dtype=torch.int64, device=device)
        self._network = self._connect(rendezvous, board, timeout)
        watchdog = kernels.extension().Watchdog(board.data_ptr())
        self._watch = Watch(rendezvous, board, self._network, watchdog)

    def _connect(self, rendezvous: Rendezvous, board: Tensor, timeout: float) -> Network:
        return NcclNetwork(rendezvous, self.device, self._map, timeout)

    @abc.abstractmethod
    def _chunks_of(self, frame: Frame) -> list[TokenChunk] | None:
        """This rank's sizes in a frame, unless it has dropped that plan."""

    def map_node(self, rendezvous: Rendezvous, gpus: list[Gpu], options: Options) -> None:
        """The window goes with the last Dispatcher, on any rank."""
        timeout = options.timeout
        numbers = rendezvous.exchange(self._node.number if self._holds_node else None, timeout)
        if None in numbers or len(set(numbers)) > 1:
            self.settle(timeout)  # nothing orders the new channel's kernels behind the old one's
            self.release()
            node = CudaIntranode(
                rendezvous, self.device, gpus, timeout, self._map.node, self._watch
            )
            self._node, self._has_node, self._holds_node = node, True, True
            room = min(options.num_experts, _MOST_EXPERTS_IN_OPENING) + 4 + SIZES_AT_A_TIME
            links = self._map, self._network, node, self._watch
            if self._network.abort_words is not None:
                node.kept.append(self._network.abort_words)
            self._openings = Openings(*links, self._pending, self._ledger, room)
            try:
                node.area(self._openings.heard_bytes, timeout)
            except Exception:
                self.release()
                raise
        if options.static:
            self._node.keep_areas()

    @property
    def window_bytes(self) -> int:
        return self._node.window_bytes if self._holds_node else 0

    def pick_num_sms(self, requested: int | None) -> int | None:
        return self._node.pick_num_sms(requested) if self._has_node else None

    def check(self, timeout: float) -> None:
        self.settle(timeout)
        if error := self._pending.take():
            raise error

    def is_idle(self) -> bool:
        return not self._has_node or self._node.is_idle()

    def settle(self, timeout: float) -> None:
        if self._has_node:
            self._node.check(timeout)

    def release(self) -> bool:
        if self._holds_node and self._node.release():
            self._holds_node = False
        return super().release()

    def leave(self, failing: bool) -> None:
        failing = failing or self._watch.is_ending()
        if self._has_node and not failing:
            failing = not shutdown.wait(self._node.finishing())
        self._watch.stop(failing)
        self._network.close(failing)  # first, since our kernels may be queued behind NCCL's
        if self._holds_node:
            self._node.leave(failing)

    def _operate(
        self,
        request: Request,
        plan: MessagePlan[TablesT] | None,
        send: Callable[[int], Callable[[], T]],
        failed: Callable[[int], T],
        inputs: tuple[Tensor | None, ...],
        blocking: bool,
    ) -> Callable[[], T]:
        self._watch.raise_if_halted()
        if not self._holds_node:
            raise EPError("the Dispatchers that used this window are closed")
        run = functools.partial(self._run, request, plan, send, failed)
        if not blocking:
            return self._node.queue(run, [tensor for tensor in inputs if tensor is not None])
        if internals.current_device() == self.device.index:
            result = run()
        else:
            with torch.cuda.device(self.device):
                result = run()
        return lambda: result

    @torch.no_grad()
    def _run(
        self,
        request: Request,
        plan: MessagePlan[TablesT] | None,
        send: Callable[[int], Callable[[], T]],
        failed: Callable[[int], T],
    ) -> T:
        openings, header = self._openings, request.header
        refusal, self._untold = self._untold, None
        raises = header.operation == Operation.DISPATCH and not request.options.static
        if plan is not None and plan.tables is None:
            header = dataclasses.replace(header, plan=plan.number, failed_plan=1)
        try:
            try:
                if not (refusal or header.refusal or header.failed_plan):
                    result = send(0)()
                    openings.remember()
                    return result
            except OpeningFailed:
                pass
            except (RuntimeError, MemoryError) as shortage:
                if openings.is_open:
                    raise
                refusal = self._error_for_all(shortage, raises_soon=raises)
            if not openings.is_open:
                self._open_refused(request, header.refused(refusal) if refusal else header, raises)
            number, headers = openings.number, self._watch.headers()
            error = self._end_failed(request, headers)
        except BaseException as interruption:
            self._break_off(interruption)
            raise
        if raises:
            self._pending.drop()
            if header.refusal >= 0:
                raise error
        elif any(each.refusal >= 0 for each in headers):
            self._pending.keep(error)
        return failed(number)

    def _open_refused(self, request: Request, header: Header, raises: bool) -> None:
        if torch.cuda.is_current_stream_capturing():  # nothing has run, so no rank is waiting
            raise explain_failure([header])
        stance = Stance.RAISES if raises and header.refusal >= 0 else Stance.WAITS
        self._openings.open(request.with_header(header), Frame(), stance=stance)
        self._openings.proceeds(request)

    def _end_failed(self, request: Request, headers: list[Header]) -> EPError:
        """Close a call whose opening has failed, and return its error."""
        openings, error = self._openings, explain_failure(headers)
        if openings.has_earlier_error():  # which only some ranks may have, and all must raise
            openings.close(calls=0)
            own, earlier = Header(Operation.DISPATCH, failed_plan=1), self._pending.take()
            self._open_refused(request, own.refused(earlier) if earlier else own, raises=False)
            error = explain_failure(self._watch.headers())
        elif (frame := openings.queued_frame()) is not None:
            self._stand_in(request, frame, error)
        openings.close()
        return (openings.stance == Stance.RAISES and self._pending.take()) or error

    def _stand_in(self, request: Request, frame: Frame, error: EPError) -> None:
        """Answer the messages and the intranode steps that other ranks have queued."""
        network, node, ones = self._network, self._node, [1] * len(self._map.relays)
        if (chunks := self._chunks_of(frame)) is None:
            self._watch.fail(error)
        report_bytes = 8 * frame.report_words * (frame.report_words > self._openings.room)
        most_rows = max((sum(each) for chunk in chunks for each in chunk[2:]), default=0)
        num_bytes = max(
            len(ones) * report_bytes, most_rows * max(frame.row_bytes, frame.extra_bytes)
        )
        # All ones are "no route".
        blank, junk = torch.full((2, num_bytes), 255, dtype=torch.uint8, device=self.device)
        if report_bytes:
            network.send([Part(blank, junk.data_ptr(), report_bytes)], ones, ones)
            node.skip_step(request)
        parts = [Part(blank, junk.data_ptr(), frame.row_bytes, moves_own=False)]
        parts.append(Part(blank, junk.data_ptr(), frame.extra_bytes))

        def start(chunk: TokenChunk) -> Callable[[], object]:
            if frame.way == Way.BACK:
                node.skip_step(request)
                return network.send(parts, chunk.receives, chunk.sends, beside=True)
            wait = network.send(parts, chunk.sends, chunk.receives, beside=True)

            def finish() -> None:
                wait()
                node.skip_step(request)

            return finish

        pipeline(map(start, chunks))
        if frame.way == Way.WITHIN:
            node.skip_step(request)

    def _break_off(self, cause: BaseException) -> None:
        """An exception has left a call that other ranks may have queued in full."""
        openings, watch = self._openings, self._watch
        is_open, openings.is_open = openings.is_open, False
        if not is_open:
            return
        captures = torch.cuda.is_current_stream_capturing()
        if watch.captured and not captures:  # or the Watchdog would take it for a stuck replay
            board, num_calls = self._ledger
            board[ENDED].copy_(num_calls, non_blocking=True)
        if watch.is_ending():
            if type(cause) is RuntimeError:  # NCCL refuses a message once it has been aborted
                watch.raise_if_halted()
        elif (
            isinstance(cause, EPError)  # all ranks raise it at the same step
            or self._group.size == 1
            or captures
        ):
            self._network.join()
            openings.close()
        else:
            try:
                if isinstance(cause, Exception):
                    self._group.raise_on_all(cause)
            finally:
                watch.give_up(cause)
