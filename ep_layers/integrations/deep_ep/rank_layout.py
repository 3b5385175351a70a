"""One row for each token and rank, ordered by (source rank, token), for both Buffers.

That is a Dispatcher's layout when a token names the first expert of each of its ranks, once. The
dispatch that makes the plan carries only the token's words, and the rows follow on that plan. So
the counts reach the host while the rows travel.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ep_layers.autograd import resend
from ep_layers.dispatcher import Dispatcher, connection_of
from ep_layers.integrations.deep_ep import routes, rows
from ep_layers.integrations.deep_ep.routes import Place, Tally, Unpacked
from ep_layers.integrations.deep_ep.rows import Rows
from ep_layers.plan import Dispatched, Plan


class RankLayout(NamedTuple):
    dispatcher: Dispatcher
    plan: Plan
    words: Tensor  # [N, W], as they arrived
    end: Tensor  # [1]: how many rows are tokens


class Arrival(NamedTuple):
    x: Rows
    topk_idx: Tensor | None
    topk_weights: Tensor | None


def place_of(dispatcher: Dispatcher) -> Place:
    return Place(dispatcher.num_local_experts, dispatcher.num_ranks, dispatcher.rank)


def send_unweighted(dispatcher: Dispatcher, x: Tensor, ids: Tensor) -> Dispatched:
    """For a caller that does not read the result's weights."""
    return dispatcher.dispatch(x, ids, ids.new_empty(ids.shape, dtype=torch.float32))


def send_routes(
    dispatcher: Dispatcher,
    x: Rows,
    ids: Tensor,
    weights: Tensor | None,
    column_major: bool = False,
    tally: Tally | None = None,
) -> tuple[RankLayout, Unpacked]:
    """The first transfer of a new handle."""
    packed = routes.pack(place_of(dispatcher), ids, weights, rows.scales_of(x), tally)
    got = send_unweighted(dispatcher, packed.words, packed.firsts)
    layout = RankLayout(dispatcher, rows.sparing_tail(got.plan), got.tokens, got.offsets[-1:])
    return layout, _unpack(layout, got.tokens, x, ids, weights, column_major, tally)


def resend_routes(
    layout: RankLayout, x: Rows, ids: Tensor, weights: Tensor | None, column_major: bool
) -> Unpacked:
    """The same on a cached handle. It is a transfer only if there are weights or scales."""
    words, scales = layout.words, rows.scales_of(x)
    if weights is not None or scales is not None:
        words = routes.pack(place_of(layout.dispatcher), ids, weights, scales, None).words
        words = resend(connection_of(layout.dispatcher), words, layout.plan)
    return _unpack(layout, words, x, ids, weights, column_major, None)


def send_rows(layout: RankLayout, x: Rows, unpacked: Unpacked) -> Arrival:
    """The second transfer."""
    values = resend(connection_of(layout.dispatcher), rows.carried(x), layout.plan)
    return Arrival(rows.arrived(values, unpacked.scales), unpacked.ids, unpacked.weights)


def combine(
    dispatcher: Dispatcher, plan: Plan, x: Tensor, weights: Tensor | None, biases: list[Tensor]
) -> tuple[Tensor, Tensor | None]:
    weights = None if weights is None else dispatcher.combine(weights, plan)
    y = dispatcher.combine(x, plan)
    for bias in biases:
        y += bias
    return y, weights


def _unpack(
    layout: RankLayout,
    words: Tensor,
    x: Rows,
    ids: Tensor,
    weights: Tensor | None,
    column_major: bool,
    tally: Tally | None,
) -> Unpacked:
    shape, scales = (len(words), ids.shape[1]), rows.scales_of(x)
    out = Unpacked(
        ids.new_empty(shape),
        None if weights is None else weights.new_empty(shape),
        None if scales is None else rows.new_scales(scales, len(words), column_major),
    )
    routes.unpack(place_of(layout.dispatcher), words, layout.end, out, tally)
    return out
