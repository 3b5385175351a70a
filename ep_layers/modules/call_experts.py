"""A layer's experts in one call: the ways that they can take, and how a chunk's rows run."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ep_layers.dispatcher import Dispatcher
from ep_layers.kernels.experts.problem import MAX_GATHERED_ELEMENTS
from ep_layers.modules import refusal
from ep_layers.modules.experts import gather, precision, routed, stand_ins
from ep_layers.modules.experts.base import GroupedExperts
from ep_layers.modules.experts.chunk_weights import ChunkWeights
from ep_layers.modules.experts.recompute import run_without_keeping_rows
from ep_layers.modules.lending.loans import PlannedLoan
from ep_layers.plan import Dispatched
from ep_layers.transport.base import Reader
from ep_layers.transport.caller import CallSite


class CallExperts:
    """The arguments are those of `LayerCall`."""

    def __init__(
        self,
        module: nn.Module,
        forward: Callable[..., Tensor] | None,
        weighted_combine: bool,
        recompute_dispatch: bool,
    ) -> None:
        self.module, self._forward = module, forward
        self.weighted_combine, self.recompute_dispatch = weighted_combine, recompute_dispatch
        self._built_in = own = module if isinstance(module, GroupedExperts) else None
        self._takes_fp8 = own is not None and own.precision is not None and forward is None

    def reading_from(self, site: CallSite) -> CallSite:
        """The same site, with what these experts need of a dispatch."""
        if self._built_in is None:
            return site
        encoding = precision.ENCODING if self._takes_fp8 else 0
        return CallSite(site.caller, site.options, Reader.OWN_EXPERTS, encoding)

    def can_gather(self, dispatcher: Dispatcher, tokens: Tensor, *routes: Tensor) -> bool:
        """Whether they can take the way of experts/gather.py."""
        experts = self._built_in
        return (
            experts is not None
            and gather.only_copies(dispatcher)
            and dispatcher.mode == "normal"  # a few rows are quicker to copy, and then load by TMA
            and not (stand_ins.is_watched(experts) if self._takes_fp8 else experts.has_user_hooks())
            and tokens.dim() == 2
            and tokens.numel() <= MAX_GATHERED_ELEMENTS
            and all(isinstance(part, Tensor) and part.device == tokens.device for part in routes)
            and experts.can_gather(tokens, routes[0].numel())
        )

    def can_join(self, dispatcher: Dispatcher, site: CallSite, tokens: Tensor) -> bool:
        """Whether they can take the way of experts/routed.py."""
        experts = self._built_in
        return (
            experts is not None
            and self._forward is None
            and not experts.has_user_hooks()
            and tokens.dim() == 2
            and routed.can_join(dispatcher, site, tokens)
            and experts.can_join(tokens)
        )

    def run(
        self,
        got: Dispatched,
        tokens: Tensor,
        chunk_weights: ChunkWeights | None,
        loan: PlannedLoan | None,
    ) -> Tensor:
        """The output for `got`, the dispatch of `tokens`. It is NaN if there was no memory."""
        forward = self.module if self._forward is None else self._forward
        is_gathered = isinstance(got, gather.Gathered)
        if loan:
            forward = functools.partial(forward, loan=loan)
        if self._takes_fp8 and not is_gathered and stand_ins.is_watched(self.module):
            forward = functools.partial(stand_ins.run_widened, forward)
        recomputes = self.recompute_dispatch and torch.is_grad_enabled() and not is_gathered
        try:
            if recomputes:
                return run_without_keeping_rows(forward, got, tokens, chunk_weights)
            if chunk_weights is None or self.weighted_combine:
                return forward(got)
            return forward(got, None, chunk_weights)
        except RuntimeError as error:
            return self.failed(error, got, tokens if recomputes else None, loan)

    def failed(
        self, error: RuntimeError, got: Dispatched, resent: Tensor | None, loan: PlannedLoan | None
    ) -> Tensor:
        """In place of their output. `resent` has the tokens, if backward dispatches them again."""
        sent = None if resent is None else resent.detach()
        rows = refusal.failed_rows(error, self.module, got, sent)
        if loan:
            loan.follow(rows)
        return rows
