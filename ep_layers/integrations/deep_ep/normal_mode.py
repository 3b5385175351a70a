"""V1's normal mode: what its calls check, and the counts that they return beside the rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from ep_layers.dispatcher import Dispatcher, connection_of, start_refused_dispatch
from ep_layers.errors import CapacityExceeded, InvalidInput
from ep_layers.integrations.deep_ep import rank_layout, routes, rows
from ep_layers.integrations.deep_ep.dispatchers import (
    Dispatchers,
    local_experts,
    tell_peers,
    telling_peers,
    with_sms,
)
from ep_layers.integrations.deep_ep.rank_layout import Arrival
from ep_layers.integrations.deep_ep.rows import Bias, Rows
from ep_layers.plan import Plan
from ep_layers.transport.header import NONE
from ep_layers.validation import INDEX_DTYPES, check_size, check_tensor


class NormalHandle(NamedTuple):
    rank_prefix_matrix: Tensor | None  # [i, j]: the rows that ranks 0 to i send to rank j
    dispatcher: Dispatcher
    plan: Plan


class Received(NamedTuple):
    x: Rows
    topk_idx: Tensor | None
    topk_weights: Tensor | None
    num_tokens_per_expert: list[int] | None = None
    handle: NormalHandle | None = None


class RoutingArguments(NamedTuple):
    """A dispatch's arguments of these names, unchecked."""

    num_tokens_per_rank: Tensor | None
    num_tokens_per_expert: Tensor | None
    is_token_in_rank: Tensor | None
    topk_idx: Tensor | None
    topk_weights: Tensor | None


class _CheckedRouting(NamedTuple):
    per_rank: Tensor
    per_expert: Tensor
    is_token_in_rank: Tensor
    num_local: int


def layout(
    topk_idx: Tensor, num_experts: int, num_ranks: int
) -> tuple[Tensor, None, Tensor, Tensor]:
    """A bad id counts as no route here. The dispatch that is given it raises on every rank."""
    num_experts = check_size("num_experts", num_experts)
    num_local = local_experts("num_experts", num_experts, num_ranks)
    check_tensor("topk_idx", topk_idx, ("T", "K"), INDEX_DTYPES, None)
    counts, in_rank = routes.count(routes.Place(num_local, num_ranks, 0), topk_idx)
    per_rank, per_expert = counts.split_with_sizes((num_ranks, num_experts))
    return per_rank, None, per_expert, in_rank


def dispatch(
    dispatchers: Dispatchers, x: Rows, given: RoutingArguments, alignment: int, num_sms: int
) -> Received:
    num_ranks = dispatchers.num_ranks
    # The counts are gathered with static shapes, so that the host waits only for the rows' plan.
    gatherer = with_sms(dispatchers.gatherer(), num_sms)
    stand_in = with_sms(dispatchers.get(num_ranks), num_sms)
    for each in gatherer, stand_in:
        device = connection_of(each).transport_for(rows.values_of(x)).device
    try:
        alignment = check_size("expert_alignment", alignment)
        routing = _check(x, given, num_ranks, device)
    except InvalidInput as error:  # the others' second transfer waits for the host, and raises
        tell_peers(gatherer, error, 1)
        nothing = torch.empty(0, 1, device=device)
        start_refused_dispatch(None, stand_in, str(error), nothing, nothing)
        raise

    place = routes.Place(routing.num_local, num_ranks, dispatchers.rank)
    counts = dispatchers.gather(_joined(routing.per_rank, routing.per_expert))
    totals = dispatchers.host_words(place.num_local, device)  # filled once a dispatch has waited
    rank_prefix_matrix = routes.sum_over_ranks(place, counts, totals)

    dispatcher = with_sms(dispatchers.get(place.num_local * num_ranks), num_sms)
    if connection_of(dispatcher).transport is None:  # a rank that refused would not connect it
        rank_layout.send_unweighted(stand_in, counts.view(torch.float32)[:0], counts[:0])
    received, plan = _send(dispatcher, x, given, routing)
    dispatchers.keep_gather_plan()
    per_expert = [count + -count % alignment for count in totals.tolist()]
    return Received(*received, per_expert, NormalHandle(rank_prefix_matrix, dispatcher, plan))


def dispatch_static(
    dispatchers: Dispatchers, x: Rows, given: RoutingArguments, num_rows: int, num_sms: int
) -> Received:
    """With `num_worst_tokens`: the host does not wait."""
    num_ranks, values = dispatchers.num_ranks, rows.values_of(x)
    num_transfers = 1 + (isinstance(x, tuple) or given.topk_idx is not None)
    with telling_peers(dispatchers.any_of("normal"), num_transfers):
        num_rows = check_size("num_worst_tokens", num_rows)
        routing = _check(x, given, num_ranks, getattr(values, "device", None))
        limit = max(len(values), -(-num_rows // num_ranks))
        dispatcher = dispatchers.get(len(routing.per_expert), "normal", num_rows, None, limit)
        if len(values) > (limit := dispatcher.max_tokens_per_rank or 0):
            raise CapacityExceeded(
                f"x has {len(values)} tokens, but num_worst_tokens={num_rows} was first used with "
                f"room for {limit}; pass the most tokens of a rank times {num_ranks}"
            )
    received, plan = _send(with_sms(dispatcher, num_sms), x, given, routing)
    return Received(*received, [], NormalHandle(None, dispatcher, plan))


def dispatch_cached(
    dispatchers: Dispatchers, x: Rows, given: RoutingArguments, handle: object, num_sms: int
) -> Received:
    with telling_peers(dispatchers.any_of("normal"), 1 + isinstance(x, tuple)):
        _, dispatcher, plan = _open(dispatchers, handle, num_sms)
        if given.topk_idx is not None or given.topk_weights is not None:
            raise InvalidInput("topk_idx and topk_weights do not go with handle; leave them out")
        rows.check_rows(x, plan.num_tokens, connection_of(dispatcher).connected().device)
    return Received(rows.send_again(dispatcher, plan, x), None, None)


def combine(
    dispatchers: Dispatchers,
    x: Tensor,
    handle: object,
    weights: Tensor | None,
    bias: Bias,
    num_sms: int,
) -> tuple[Tensor, Tensor | None]:
    with telling_peers(dispatchers.any_of("normal"), 1 + (weights is not None)):
        _, dispatcher, plan = _open(dispatchers, handle, num_sms)
        device = connection_of(dispatcher).connected().device
        biases = rows.check_combine(x, bias, plan, device)
        if weights is not None:
            check_tensor("topk_weights", weights, (plan.num_rows, "K"), [torch.float32], device)
    return rank_layout.combine(dispatcher, plan, x, weights, biases)


def _send(
    dispatcher: Dispatcher, x: Rows, given: RoutingArguments, routing: _CheckedRouting
) -> tuple[Arrival, Plan]:
    if given.topk_idx is not None:
        layout = rank_layout.send_routes(dispatcher, x, given.topk_idx, given.topk_weights)
        values = rank_layout.send_rows(layout, x)  # first, since the GPU may be waiting for it
        unpacked = rank_layout.unpack(layout, x, given.topk_idx, given.topk_weights)
        return rank_layout.arrival(values, unpacked), layout.plan
    in_rank = routing.is_token_in_rank
    firsts = torch.arange(0, dispatcher.num_experts, routing.num_local, device=in_rank.device)
    got = rank_layout.send_unweighted(
        dispatcher, rows.carried(x), torch.where(in_rank, firsts, NONE)
    )
    scales = rows.send_scales(dispatcher, got.plan, x, False)
    return Arrival(rows.arrived(got.tokens, scales), None, None), got.plan


def _joined(first: Tensor, second: Tensor) -> Tensor:
    """Both as one row. That takes no launch where they lie as `layout` has left them."""
    length, width = first.numel(), first.numel() + second.numel()
    if (
        type(first) is type(second) is Tensor
        and first.stride() == second.stride() == (1,)
        and first.storage_offset() + length == second.storage_offset()
        and first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
    ):
        return first.as_strided((1, width), (width, 1))
    return torch.cat([first, second])[None]


def _open(dispatchers: Dispatchers, handle: object, num_sms: int) -> NormalHandle:
    if not isinstance(handle, NormalHandle) or handle.dispatcher.group is not dispatchers.group:
        raise InvalidInput(
            "handle does not come from a dispatch() on this group; pass one that does"
        )
    with_sms(handle.dispatcher, num_sms)
    return handle


def _check(
    x: Rows, given: RoutingArguments, num_ranks: int, device: torch.device | None
) -> _CheckedRouting:
    rows.check_rows(x, "T", device)
    num_tokens, int32 = rows.values_of(x).shape[0], [torch.int32]
    per_rank, per_expert, in_rank, ids, weights = given
    per_rank = check_tensor("num_tokens_per_rank", per_rank, [num_ranks], int32, device)
    per_expert = check_tensor("num_tokens_per_expert", per_expert, ["E"], int32, device)
    shape = num_tokens, num_ranks
    in_rank = check_tensor("is_token_in_rank", in_rank, shape, [torch.bool], device)
    if ids is not None or weights is not None:
        ids = check_tensor("topk_idx", ids, (num_tokens, "K"), INDEX_DTYPES, device)
        check_tensor("topk_weights", weights, ids.shape, [torch.float32], device)
    num_local = local_experts("num_tokens_per_expert", per_expert.shape[0], num_ranks)
    return _CheckedRouting(per_rank, per_expert, in_rank, num_local)
