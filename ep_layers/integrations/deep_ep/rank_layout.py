"""One row for each token and rank, ordered by (source rank, token), for both Buffers.

That is a Dispatcher's layout when a token names the first expert of each of its ranks, once. The
dispatch that makes the plan carries only the token's words, and the rows follow on that plan. So
the counts reach the host while the rows travel.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ep_layers.dispatcher import Dispatcher, connection_of
from ep_layers.integrations.deep_ep import routes, rows
from ep_layers.integrations.deep_ep.routes import Place, Tally, Unpacked
from ep_layers.integrations.deep_ep.rows import Rows
from ep_layers.plan import Dispatched, Plan
from ep_layers.plan_transfers import resend


class RankLayout(NamedTuple):
    dispatcher: Dispatcher
    plan: Plan
    words: Tensor  # [N, W], as they arrived
    ends: Tensor  # [L]: the last of them says how many rows are tokens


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
    dispatcher: Dispatcher, x: Rows, ids: Tensor, weights: Tensor | None, tally: Tally | None = None
) -> RankLayout:
    """The first transfer of a new handle."""
    firsts, words = routes.pack(place_of(dispatcher), ids, weights, rows.scales_of(x), tally)
    if weights is None:
        got = send_unweighted(dispatcher, words, firsts)
    else:  # they only save an allocation
        got = dispatcher.dispatch(words, firsts, weights)
    return RankLayout(dispatcher, rows.sparing_tail(got.plan), got.tokens, got.offsets)


def resend_routes(layout: RankLayout, x: Rows, ids: Tensor, weights: Tensor | None) -> RankLayout:
    """The same on a cached handle. It is a transfer only if there are weights or scales."""
    if (scales := rows.scales_of(x)) is None and weights is None:
        return layout
    words = routes.pack(place_of(layout.dispatcher), ids, weights, scales, None).words
    return layout._replace(words=resend(connection_of(layout.dispatcher), words, layout.plan))


def send_rows(layout: RankLayout, x: Rows) -> Tensor:
    """The second transfer."""
    return resend(connection_of(layout.dispatcher), rows.carried(x), layout.plan)


def unpack(
    layout: RankLayout,
    x: Rows,
    ids: Tensor,
    weights: Tensor | None,
    column_major: bool = False,
    tally: Tally | None = None,
) -> Unpacked:
    """The words that have arrived, in the form of those that this rank has sent."""
    words, scales = layout.words, rows.scales_of(x)
    shape = words.shape[0], ids.shape[1]
    out = Unpacked(
        routes.new_empty(words, shape, ids.dtype),
        None if weights is None else routes.new_empty(words, shape, weights.dtype),
        None if scales is None else rows.new_scales(scales, shape[0], column_major),
    )
    routes.unpack(place_of(layout.dispatcher), words, layout.ends, out, tally)
    return out


def arrival(values: Tensor, unpacked: Unpacked) -> Arrival:
    return Arrival(rows.arrived(values, unpacked.scales), unpacked.ids, unpacked.weights)


def combine(
    dispatcher: Dispatcher, plan: Plan, x: Tensor, weights: Tensor | None, biases: list[Tensor]
) -> tuple[Tensor, Tensor | None]:
    weights = None if weights is None else dispatcher.combine(weights, plan)
    y = dispatcher.combine(x, plan)
    for bias in biases:
        y += bias
    return y, weights
