"""The one exchange with which a forwarded call opens on GPUs.

An opening has the same size in every call. It holds a rank's header, the frame of the messages that
it will send, and a dispatch's counts. It crosses the network once for each node, as a token does,
and a kernel then shares and judges it, so it replays in a graph like the rest of the call.

A rank that has made a call of this frame before queues its rows at once. Any other waits for the
verdict: in a dispatch without static shapes, in a first call of some shape, and with an error. If
the call fails, such a rank stands in for the frame that the others have queued, so the sizes always
match. Only where two ranks have queued different frames is that impossible. The kernel then holds
up everything behind it, and watch.py aborts NCCL before any of those messages can run.
"""

import enum
import time
import weakref
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from ep_layers.kernels.launch_args import (
    CloseArgs,
    GatherArgs,
    LedgerArgs,
    OutputArgs,
    PlanArgs,
    PostArgs,
)
from ep_layers.transport.all_to_all.pending import Pending
from ep_layers.transport.base import Request
from ep_layers.transport.forwarding.chunks import LANDING_SLOTS, Cut
from ep_layers.transport.forwarding.intranode_cuda import CudaIntranode
from ep_layers.transport.forwarding.network import Network, Part
from ep_layers.transport.forwarding.rails import RailMap
from ep_layers.transport.forwarding.watch import BEGAN, FAILED, HEADER_WORDS, OPENING_WORDS, Watch
from ep_layers.transport.peer.inflight import current_stream
from ep_layers.transport.stats import TransferStats

_SPIN_SECONDS = 0.002
_NO_PLAN, _NO_OUTPUT = PlanArgs(), OutputArgs()


class Way(enum.IntEnum):
    NONE = 0  # no rows
    OUT = 1
    BACK = 2
    WITHIN = 3  # one intranode step


class Stance(enum.IntEnum):
    QUEUED = 0
    WAITS = 1
    RAISES = 2  # it waits, and raises any rank's earlier error


class Frame(NamedTuple):
    """All that fixes a call's messages after its opening."""

    way: int = Way.NONE
    plan: int = 0  # the call whose dispatch has the chunks' sizes; 0 with static shapes
    num_chunks: int = 0
    chunk_tokens: int = 0  # the most of any rank
    row_bytes: int = 0
    extra_bytes: int = 0  # of each row's routes or values
    report_words: int = 0


# Columns of Watch.openings.
_FRAME = slice(HEADER_WORDS, HEADER_WORDS + len(Frame._fields))
_STANCE, _UNRAISED, _CUT = range(_FRAME.stop, _FRAME.stop + 3)


class Openings:
    def __init__(
        self,
        rails: RailMap,
        network: Network,
        node: CudaIntranode,
        watch: Watch,
        pending: Pending,
        ledger: tuple[Tensor, Tensor],
        room: int,
    ) -> None:
        """`ledger` is the board and the count of calls. An opening has `room` words of report."""
        self._rails, self._network, self._node, self._watch = rails, network, node, watch
        self._pending, self._ones = pending, [1] * len(rails.relays)
        self.room, words = room, OPENING_WORDS + room + room % 2
        board, num_calls = ledger
        with torch.inference_mode(False):
            self._sent, self._relayed = num_calls.new_zeros(2, len(rails.relays), words)
            self._heard = num_calls.new_zeros(rails.num_ranks, words)
            self._reports = self._heard[:, OPENING_WORDS:]
            self._verdict = num_calls.new_zeros(node.num_state_words, dtype=torch.int32)
        self._parts = [Part(self._sent, self._relayed.data_ptr(), 8 * words)]
        self._books = board.data_ptr(), num_calls.data_ptr()
        node.kept += board, num_calls, self._sent, self._heard, self._verdict
        node.kept += pending.on_device, pending.headers, rails.relays_on_device
        # For each Dispatcher, the longest chunks of each kind of call that has succeeded.
        self._known = weakref.WeakKeyDictionary[TransferStats, dict[Hashable, int]]()
        self._lesson: tuple[dict[Hashable, int], Hashable, int] | None = None  # of this call
        self._done = torch.cuda.Event()
        # A dispatch reads these while its rows wait, and NumPy takes several times as long.
        self._board = watch.board.data
        self._cuts = watch.openings[:, _CUT].data, watch.openings[:, _CUT + 1].data
        self.is_open, self.stance = False, Stance.QUEUED

    @property
    def heard_bytes(self) -> int:
        return self._heard.nbytes

    @property
    def failed(self) -> Tensor:
        """[1], for a call with no `state`."""
        return self._verdict[self._node.failed_word, None] != 0

    def open(
        self,
        request: Request,
        frame: Frame,
        *,
        needs: Hashable = None,
        stance: Stance | None = None,
        plan: PlanArgs = _NO_PLAN,
        state: Tensor | None = None,
        report: int = 0,
        own_cut: Cut = Cut(0, 0),  # noqa: B008
    ) -> Tensor | None:
        """Begin a call. Returns every rank's report, unless that is too long for an opening.

        Args:
            request, frame: The call.
            needs: What else decides how large a window it needs.
            stance: By default, it is QUEUED if such a call has succeeded before.
            plan: The saved plan that it follows.
            state: That of the plan that it makes, whose leading words then get the verdict.
            report: The address of [n, frame.report_words] int64, a row for each node.
            own_cut: For `longest_cut`.
        """
        node, watch, pending, sent = self._node, self._watch, self._pending, self._sent
        self._lesson = None
        watch.captured |= (captures := torch.cuda.is_current_stream_capturing())
        if stance is None:
            kind = frame.way, min(frame.num_chunks, LANDING_SLOTS), frame[4:], needs
            known = self._known.setdefault(request.stats, {})
            if not (captures or known.get(kind, -1) >= frame.chunk_tokens):
                stance, self._lesson = Stance.WAITS, (known, kind, frame.chunk_tokens)
        self.stance = stance or Stance.QUEUED
        if frame.report_words > self.room:
            report = 0
        settings = self._settings = node.settings(request)
        verdict = self._verdict if state is None else state
        self._state = verdict  # the last kernel reads it
        ledger = self._ledger = LedgerArgs(*self._books, settings.totals, verdict.data_ptr())
        given = [*frame, self.stance, pending.on_host is not None, *own_cut, 0]
        reports = report, frame.report_words if report else 0
        flag, stream = pending.on_device.data_ptr(), node.raw_stream()
        args = PostArgs(plan, ledger, given, flag, *reports, sent.data_ptr(), *sent.shape)

        watch.count_call(request.options.timeout)
        self.is_open = True
        node.launcher.post_opening(args, settings.one_block, stream)
        self._network.send(self._parts, self._ones, self._ones)
        records = self.stance == Stance.QUEUED and pending.begin_record()
        kept = (flag, pending.headers.data_ptr()) if records else (0, 0)
        self._gather(request, ledger, self._relayed, self._heard, kept)
        return self._reports if report else None

    def share(self, request: Request, report: Tensor) -> Tensor:
        """Every rank's report, by a second exchange."""
        relayed = torch.empty_like(report)
        heard = report.new_empty(self._rails.num_ranks, report.shape[1])
        parts = [Part(report, relayed.data_ptr(), 8 * report.shape[1])]
        self._network.send(parts, self._ones, self._ones)
        self._gather(request, self._ledger._replace(verdict=0), relayed, heard, (0, 0))
        return heard

    def proceeds(self, request: Request, wait: Callable[[float], bool] | None = None) -> bool:
        """Unless this rank has queued its call, it waits for all that is on the current stream.

        `wait` may end that sooner. It takes seconds, and says whether enough has run in that time.
        """
        if self.stance == Stance.QUEUED:
            return True
        with request.stats.blocked:
            self._wait(wait)
        self._watch.raise_if_halted()
        return self._board[FAILED] != self._board[BEGAN]

    def _wait(self, wait: Callable[[float], bool] | None) -> None:
        done, start = self._done, time.monotonic()
        if wait is not None and wait(_SPIN_SECONDS):
            return
        done.record(current_stream(self._sent.device))
        while not done.query():
            if (waited := time.monotonic() - start) > _SPIN_SECONDS:
                self._watch.raise_if_halted()
                time.sleep(min(waited / 100, 0.01))

    def close(
        self,
        plan: PlanArgs = _NO_PLAN,
        output: OutputArgs = _NO_OUTPUT,
        y: int = 0,
        route_values: int = 0,
        calls: int = 1,
        has_padding: bool = False,
    ) -> None:
        """End the call. Its results get their padding, or NaN if it has failed."""
        network, node, self.is_open = self._network, self._node, False
        args = CloseArgs(plan, self._ledger, calls, network.num_bytes, output, y, route_values)
        # Each block reads the host's memory, which is slow.
        blocks = self._settings.all_blocks if has_padding else self._settings.one_block
        node.launcher.close_call(args, blocks, node.raw_stream())
        network.num_bytes = 0

    def remember(self) -> None:
        """The call has succeeded, so every rank has room for the next of its kind."""
        if self._lesson is not None:
            known, kind, chunk_tokens = self._lesson
            known[kind] = chunk_tokens

    # What a rank knows once it has waited.

    @property
    def number(self) -> int:
        return self._board[BEGAN]

    def frames(self) -> list[Frame]:
        return [Frame(*words) for words in self._watch.openings[:, _FRAME].tolist()]

    def queued_frame(self) -> Frame | None:
        stances = self._watch.openings[:, _STANCE].tolist()
        return self.frames()[stances.index(Stance.QUEUED)] if Stance.QUEUED in stances else None

    def has_earlier_error(self) -> bool:
        """Whether all ranks are to raise one."""
        openings = self._watch.openings
        return bool((openings[:, _STANCE] == Stance.RAISES).all() and openings[:, _UNRAISED].any())

    def longest_cut(self) -> Cut:
        return Cut(*map(max, self._cuts))

    def _gather(
        self,
        request: Request,
        ledger: LedgerArgs,
        relayed: Tensor,
        heard: Tensor,
        kept: tuple[int, int],
    ) -> None:
        node, rails, (num_nodes, words) = self._node, self._rails, relayed.shape
        sources = relayed.data_ptr(), rails.relays_on_device.data_ptr(), num_nodes, words
        area = node.area(heard.nbytes, request.options.timeout)
        args = GatherArgs(ledger, *sources, area, heard.data_ptr(), rails.rank, *kept)
        node.launcher.gather_openings(args, self._settings.gathering, node.raw_stream())
