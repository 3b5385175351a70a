"""One call of a layer: dispatch, experts and combine, as three steps.

With several chunks, one chunk's experts run while its neighbours travel. Autograd runs nodes in
the reverse of the order in which they were made, so the same schedule overlaps the backward pass.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from ep_layers import plan_transfers
from ep_layers.backward import returnable
from ep_layers.dispatcher import (
    Dispatcher,
    connection_of,
    dispatch_from,
    start_dispatch_from,
    start_refused_dispatch,
)
from ep_layers.modules import refusal, selective_checkpoint
from ep_layers.modules.call_experts import CallExperts
from ep_layers.modules.experts import gather, routed, stand_ins
from ep_layers.modules.experts.chunk_weights import ChunkWeights
from ep_layers.modules.lending.loans import Lending, PlannedLoan
from ep_layers.modules.router.load_stats import LoadStats, in_recompute
from ep_layers.modules.selective_checkpoint import SavedTransfer
from ep_layers.modules.stage import Stage
from ep_layers.plan import Dispatched, Plan
from ep_layers.transport.base import Reader
from ep_layers.transport.caller import CallSite
from ep_layers.transport.header import is_out_of_memory


class Chunk(NamedTuple):
    """What one dispatch sends."""

    tokens: Tensor  # [T, H]
    topk_idx: Tensor  # [T, K]
    topk_weights: Tensor  # [T, K]


class ExpertOutput(NamedTuple):
    """What one combine sends back."""

    rows: Tensor  # [N, H], or the sums [T, H] if the experts have gathered their rows
    plan: Plan
    weights: Tensor | None  # [N], or None if the experts have applied them


class LayerCall:
    """Call `start_dispatch`, `run_experts` and `finish`, in that order, inside `with` blocks.

    An exception that leaves such a block fails the other ranks' transfers too.

    The first two steps leave a transfer in flight. Their `overlap` says that the caller has work to
    put beside it. Without that the transfer blocks, which costs the host less. Where they can, the
    built-in experts make both transfers beside their own GEMMs, in the second step, unless the
    caller has asked for them `apart`.

    Args:
        site: The layer that calls, which must be the same on all ranks.
        x: The layer's input. The Dispatcher connects on its device.
        experts: Maps a Dispatched to rows [N, H].
        experts_forward: Called in place of `experts`, if that module is itself the caller.
        weighted_combine: The experts leave the route weights for combine to apply.
        redundant_experts: The slots of each rank. The experts must then take a `loan`.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        site: CallSite,
        x: Tensor,
        experts: nn.Module,
        *,
        experts_forward: Callable[..., Tensor] | None = None,
        weighted_combine: bool = False,
        num_chunks: int = 1,
        recompute_dispatch: bool = False,
        redundant_experts: int = 0,
    ) -> None:
        self._experts = CallExperts(experts, experts_forward, weighted_combine, recompute_dispatch)
        site = self._experts.reading_from(site)
        self._lending = None
        if redundant_experts and dispatcher.num_ranks > 1 and dispatcher.mode == "normal":
            site = site._replace(options=(*site.options, ("redundant_experts", redundant_experts)))
            self._lending = Lending(dispatcher, site, redundant_experts, num_chunks)
        self._dispatcher, self._site, self._x = dispatcher, site, x
        self._num_chunks = self._dispatches_left = self._combines_left = num_chunks
        self._selective = selective_checkpoint.active()
        # The experts may send their rows' gradients back before they compute their weights'.
        self._returns_early = (
            site.reader == Reader.OWN_EXPERTS and not self._selective and dispatcher.num_ranks > 1
        )
        self._gathers = False  # the experts read x in place, and sum their own results
        self._joins = False  # the experts make the transfers
        self.error: str | None = None  # why this rank refuses the call
        self.may_misroute = True  # an id may be out of range
        self.output_shape: torch.Size | None = None  # None: [T, H]
        self.padding_mask: Tensor | None = None  # True where the output is to be zero
        self.addends: list[Tensor] = []  # added to the output, before the mask applies
        self.load_stats: LoadStats | None = None  # which is to count the rows that run here
        self._loads: list[Tensor] = []  # by segment, for each chunk
        self._chunks: list[Chunk] = []
        self._sums: list[Tensor] = []  # of the chunks that are back
        # The hooks of the transfers in flight. A called hook holds its rows, so it is popped.
        self._dispatches: list[Callable[[], Dispatched]] = []
        self._combines: list[Callable[[], Tensor]] = []

    def start_dispatch(
        self,
        tokens: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        *,
        overlap: bool,
        apart: bool | None = None,
    ) -> None:
        """Start to send tokens [T, H] along their routes [T, K]. `apart` defaults to `overlap`."""
        if self._choose_way(tokens, overlap if apart is None else apart):
            # With a node here, the tokens' gradients are summed in the same order as apart.
            sent = tokens.view_as(tokens) if overlap else tokens
            self._chunks = [Chunk(sent, topk_idx, topk_weights)]
            return
        if not self._selective:  # whose policy may ask to save the transfers, so they are made
            self._gathers = self._experts.can_gather(
                self._dispatcher, tokens, topk_idx, topk_weights
            )
        if (count := self._num_chunks) == 1:
            self._chunks = [Chunk(tokens, topk_idx, topk_weights)]
        else:  # empty chunks are sent too, so that every rank makes the same transfers
            sizes = [(len(tokens) + number) // count for number in range(count)]
            parts = [whole.split(sizes) for whole in (tokens, topk_idx, topk_weights)]
            self._chunks = list(map(Chunk, *parts))
        self._dispatch(self._chunks[0], overlap)

    def start_refused(
        self, error: str, token: Tensor, topk_weights: Tensor, *, apart: bool = False
    ) -> None:
        """In place of `start_dispatch`: make every transfer fail with `error`, on all ranks.

        Where the host does not wait, the other steps go on, with one token [1, H] and its weights
        [1, K] as stand-ins, and the output is NaN.
        """
        self.error = error
        no_routes = topk_weights.new_full(topk_weights.shape, -1, dtype=torch.int64)
        self._chunks = [Chunk(token, no_routes, topk_weights)] * self._num_chunks
        if not self._choose_way(token, apart):
            self._dispatch(self._chunks[0], overlap=True)
        # A refused dispatch gives its inputs no gradient, and DDP would wait for theirs.
        self.addends.append((token.sum() + topk_weights.sum()).to(token.dtype))

    def run_experts(self, *, overlap: bool) -> None:
        """Run the experts on every chunk, and leave only the last combine in flight."""
        chunks = self._chunks
        if self._joins:
            return self._run_joined(chunks[0])
        chunk_weights = ChunkWeights(len(chunks)) if len(chunks) > 1 else None
        outputs: list[ExpertOutput] = []
        for number, chunk in enumerate(chunks, 1):
            got = self._dispatches.pop()()
            # Before the combine, or a dispatch that waits for the host would wait for that too.
            if number < len(chunks):
                self._dispatch(chunks[number], overlap=True)
            if outputs:
                self._combine(outputs.pop(), overlap=True)
            outputs.append(self._compute(got, chunk.tokens, chunk_weights))
            del got  # unless backward needs the rows, what comes next can have their memory
            if self._combines:
                self._sums.append(self._combines.pop()())
        self._combine(outputs.pop(), overlap or self.error is not None)

    def finish(self) -> Tensor:
        """Wait for the last combine, and return the output."""
        y = self._combines.pop()()
        if self.load_stats is not None:  # last, so that no launch waits for it
            self.load_stats.count_rows(self._loads)
        if self._sums:
            y, self._sums = torch.cat([*self._sums, y]), []
        if self.error is not None:
            return (y.sum() + sum(self.addends)).expand(self.output_shape or ()).clone()
        if self.output_shape is not None:
            y = y.view(self.output_shape)
        for addend in self.addends:
            y = y + addend
        return y if self.padding_mask is None else y.masked_fill(self.padding_mask[..., None], 0)

    def stages(self) -> Stage[Stage[Tensor]]:
        """The last two steps, for a user who puts other work between them."""

        def run_experts() -> Stage[Tensor]:
            self.run_experts(overlap=True)
            return Stage(self, self.finish)

        return Stage(self, run_experts)

    # In place of the three steps, for a schedule that gives each of these three a stream and an
    # autograd graph of its own. It may detach the rows and weights between them. One chunk only.

    def dispatch_apart(self, tokens: Tensor, topk_idx: Tensor, topk_weights: Tensor) -> Dispatched:
        self._returns_early = False
        self._handover = stand_ins.Handover() if self._site.encoding else None
        self._chunks = [Chunk(tokens, topk_idx, topk_weights)]
        self._dispatch(self._chunks[0], overlap=False)
        return self._dispatches.pop()()

    def compute_apart(self, got: Dispatched) -> Tensor:
        if self._handover is not None:
            stand_ins.read_on_this_stream(got.tokens)
        rows = self._compute(got, self._chunks.pop().tokens, None).rows
        return rows if self._handover is None else self._handover.from_experts(rows)

    def combine_apart(self, rows: Tensor, plan: Plan) -> Tensor:
        if self._handover is not None:
            rows = self._handover.to_combine(rows)
        self._combine(ExpertOutput(rows, plan, None), overlap=False)
        return self.finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, exception: BaseException | None, trace: object) -> None:
        if isinstance(exception, Exception):
            lending, left = self._lending, self._dispatches_left + self._combines_left
            if self._dispatches_left and not connection_of(self._dispatcher).options.static:
                # The other ranks stop at a dispatch that waits, since it raises.
                left = 1
                if lending:
                    left += lending.transfers_before_dispatch(self._dispatches_left)
            elif lending:
                left += lending.transfers_left()
            refusal.abandon(self._dispatcher, self._site, self._x, exception, left)

    def _choose_way(self, tokens: Tensor, apart: bool) -> bool:
        """Whether the experts make the transfers."""
        if self._lending and (apart or self._num_chunks > 1):
            self._lending.send_ahead(self._experts.module, tokens.dtype)
        if self._returns_early and not apart and self._num_chunks == 1:
            self._joins = self._experts.can_join(self._dispatcher, self._site, tokens)
        return self._joins

    def _run_joined(self, chunk: Chunk) -> None:
        dispatcher, (x, ids, weights) = self._plan_loans(chunk)
        connection, loan = connection_of(self._dispatcher), self._take_loan()
        arrived: list[Dispatched] = []

        def dispatch(tokens: Tensor, topk_weights: Tensor) -> Dispatched:
            self._dispatches_left -= 1
            arrived.append(self._send(dispatcher, Chunk(tokens, ids, topk_weights), False)())
            self._loads.append(arrived[0].tokens_per_expert)
            return returnable(arrived[0])

        def combine(rows: Tensor, plan: Plan, tracked: bool) -> Tensor:
            self._combines_left -= 1
            return plan_transfers.combine_outside(connection, rows, plan, tracked)

        recomputes = self._experts.recompute_dispatch and torch.is_grad_enabled()
        experts, count = self._experts.module, dispatcher.num_local_experts
        tokens = routed.Routed(x, weights, count, connection, dispatch, combine, recomputes)
        try:
            y = experts(tokens, loan=loan) if loan else experts(tokens)
        except RuntimeError as error:
            is_between_transfers = self._combines_left and (self._dispatches_left or arrived)
            if not (is_between_transfers and is_out_of_memory(error)) or in_recompute():
                raise
            if loan:
                loan.borrow_nothing()
            got = arrived[0] if arrived else dispatch(x, weights)
            rows = self._experts.failed(error, got, x if recomputes else None, loan)
            return self._combine(ExpertOutput(rows, got.plan, None), overlap=False)
        finally:
            arrived.clear()  # an exception's traceback would keep the rows
        self._combines.append(lambda: y)

    def _plan_loans(self, chunk: Chunk) -> tuple[Dispatcher, Chunk]:
        """What to dispatch, and on which Dispatcher."""
        if not self._lending:
            return self._dispatcher, chunk
        dispatcher, ids = self._lending.plan(*chunk[:2], self.error is not None, self._joins)
        return dispatcher, chunk._replace(topk_idx=ids)

    def _take_loan(self) -> PlannedLoan | None:
        return self._lending.take() if self._lending else None

    def _compute(
        self, got: Dispatched, tokens: Tensor, chunk_weights: ChunkWeights | None
    ) -> ExpertOutput:
        experts, loan = self._experts, self._take_loan()
        self._loads.append(got.tokens_per_expert)
        if self._returns_early:
            got = returnable(got)
        rows = experts.run(got, tokens, chunk_weights, loan)
        return ExpertOutput(rows, got.plan, got.weights if experts.weighted_combine else None)

    def _dispatch(self, chunk: Chunk, overlap: bool) -> None:
        dispatcher, chunk = self._plan_loans(chunk)
        self._dispatches_left -= 1
        send = functools.partial(self._send, dispatcher, chunk, overlap)
        if not self._selective:
            self._dispatches.append(send())
            return
        saved = SavedTransfer[Dispatched](selective_checkpoint.dispatch_operator)
        with selective_checkpoint.unseen():
            self._dispatches.append(saved.hook or saved.record(send()))

    def _combine(self, output: ExpertOutput, overlap: bool) -> None:
        self._combines_left -= 1
        if not self._selective:
            hook = self._send_back(output, overlap)
        else:
            saved = SavedTransfer[Tensor](selective_checkpoint.combine_operator)
            if saved.hook and output.weights is not None:
                selective_checkpoint.SaveAsCombine.apply(output.rows, output.weights)
            with selective_checkpoint.unseen():
                hook = saved.hook or saved.record(self._send_back(output, overlap))
        self._combines.append(self._lending.note_combine(hook) if self._lending else hook)

    def _send(
        self, dispatcher: Dispatcher, chunk: Chunk, overlap: bool
    ) -> Callable[[], Dispatched]:
        site, (tokens, topk_idx, topk_weights) = self._site, chunk
        if self.error is not None:
            return start_refused_dispatch(site, dispatcher, self.error, tokens, topk_weights)
        if self._gathers:  # nothing travels, so it can wait until the experts are next
            sort = functools.partial(
                gather.sort_routes, site, dispatcher, *chunk, self.may_misroute
            )
            return gather.hand_over(sort, *chunk)
        if overlap:
            return start_dispatch_from(site, dispatcher, tokens, topk_idx, topk_weights)
        got = dispatch_from(site, dispatcher, tokens, topk_idx, topk_weights)
        return lambda: got

    def _send_back(self, output: ExpertOutput, overlap: bool) -> Callable[[], Tensor]:
        if self._gathers:
            y = output.rows
            return gather.hand_over(lambda: y, y)
        if overlap:
            return self._dispatcher.start_combine(*output)
        y = self._dispatcher.combine(*output)
        return lambda: y
