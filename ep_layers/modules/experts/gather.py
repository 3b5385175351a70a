"""With one rank no token has to travel, so both transfers belong to the experts' autograd node.

The Dispatcher still checks and sorts the routes, and sums the results. The 16-bit GEMMs gather
their rows from x itself: what is dispatched is each token's number, so that the rows which return
are the index to gather by. For FP8 GEMMs the dispatch casts the tokens and gathers them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from ep_layers.dispatcher import Dispatcher, connection_of, dispatch_from
from ep_layers.plan import Dispatched, build
from ep_layers.transport.base import Reader
from ep_layers.transport.caller import CallSite
from ep_layers.transport.peer.inflight import current_stream

T = TypeVar("T")


@dataclass(frozen=True, eq=False, kw_only=True)
class Gathered(Dispatched):
    """Here `tokens` is x [T, H], `weights` is topk_weights [T, K], and both are in autograd.

    Experts return for it the tokens' sums [T, H]. Before they sum, they must `confirm` it with its
    transport.
    """

    rows: Dispatched  # outside autograd
    dispatcher: Dispatcher
    recomputes: bool  # backward is to dispatch the tokens again, in place of keeping FP8 rows

    @property
    def row_index(self) -> Tensor:
        """Unless the rows are FP8, row i is `tokens[row_index[i]]`."""
        return self.rows.tokens.view(-1).view(torch.int32)


def only_copies(dispatcher: Dispatcher) -> bool:
    """Whether a dispatch would do nothing to the tokens but repeat and reorder them."""
    connection = connection_of(dispatcher)
    options = connection.options
    return connection.group.size == options.expert_alignment == 1 and options.quantization is None


def sort_routes(
    site: CallSite,
    dispatcher: Dispatcher,
    x: Tensor,
    topk_idx: Tensor,
    topk_weights: Tensor,
    recomputes: bool,
) -> Gathered:
    """In place of a dispatch."""
    reader = Reader.CONFIRMED_EXPERTS if site.encoding else Reader.GATHERING_EXPERTS
    site = CallSite(site.caller, site.options, reader, site.encoding)
    with torch.no_grad():
        got = dispatch_from(site, dispatcher, x, topk_idx, topk_weights)
    return build(
        Gathered,
        **vars(got) | {"tokens": x, "weights": topk_weights},
        rows=got,
        dispatcher=dispatcher,
        recomputes=recomputes and bool(site.encoding),
    )


def hand_over(result: Callable[[], T], *tensors: Tensor) -> Callable[[], T]:
    """`result` as a transfer's hook, which may be called on another stream than made `tensors`."""
    device = tensors[0].device
    if device.type != "cuda":
        return result
    origin = current_stream(device)

    def hook() -> T:
        if (stream := current_stream(device)) is not origin:
            stream.wait_stream(origin)
            for tensor in tensors:
                tensor.record_stream(stream)
        return result()

    return hook
