"""With one rank no token has to move, so the fused GEMMs gather their rows from x itself.

The Dispatcher still checks and sorts the routes, and sums the results. What it dispatches is each
token's number, so that the rows it returns are the index to gather by. FP8 GEMMs gather from a cast
of x, which is all that is left of their dispatch.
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

    Row i is `tokens[row_index[i]]`. Experts return for it the tokens' sums [T, H]. Before they sum,
    they must `confirm` it with its transport, unless they need no counts and it cannot fail.
    """

    row_index: Tensor  # [N] int32
    row_weights: Tensor  # [N]
    dispatcher: Dispatcher
    may_fail: bool  # an id may be out of range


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
    may_fail: bool,
) -> Gathered:
    """In place of a dispatch."""
    site = CallSite(site.caller, site.options, Reader.GATHERING_EXPERTS)
    with torch.no_grad():
        got = dispatch_from(site, dispatcher, x, topk_idx, topk_weights)
    return build(
        Gathered,
        **vars(got) | {"tokens": x, "weights": topk_weights},
        row_index=got.tokens.view(-1).view(torch.int32),
        row_weights=got.weights,
        dispatcher=dispatcher,
        may_fail=may_fail,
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
