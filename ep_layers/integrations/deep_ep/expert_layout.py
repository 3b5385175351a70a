"""DeepEP V2's expanded layout, one row for each token and expert, which is the Dispatcher's own."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_layers import _torch_internals as internals
from ep_layers import kernels, plan_transfers
from ep_layers.dispatcher import Dispatcher, connection_of
from ep_layers.integrations.deep_ep import rank_layout, rows
from ep_layers.integrations.deep_ep.rank_layout import Arrival
from ep_layers.integrations.deep_ep.rows import Rows
from ep_layers.plan import Dispatched, Plan
from ep_layers.transport.header import NONE
from ep_layers.transport.peer.base import MappedTransport, PeerPlan


class ExpertLayout(NamedTuple):
    dispatcher: Dispatcher
    plan: Plan
    counts: Tensor  # [L] int64
    sent_origins: Tensor | None  # None where the kernels' plan has them

    def origins(self) -> Tensor:
        """Each row's source rank, token and k [N, 3], or -1 for padding. It needs no other rank."""
        if self.sent_origins is not None:
            return self.sent_origins
        plan, dispatcher = self.plan, self.dispatcher
        assert isinstance(plan, PeerPlan)
        origins = self.counts.new_full((plan.num_rows, 3), NONE, dtype=torch.int32)
        if plan.num_rows:
            for table in plan.state, plan.lists:
                table.record_stream(torch.cuda.current_stream(table.device))
            kernels.extension().find_origins(
                plan.args,
                dispatcher.mode == "low_latency",
                dispatcher.num_ranks,
                dispatcher.rank,
                origins.data_ptr(),
                origins.get_device(),
                internals.raw_stream(origins.get_device()),
            )
        return origins


def sends_origins(dispatcher: Dispatcher) -> bool:
    """Whether a new handle takes a further transfer, because its plan will not name the tokens."""
    return not isinstance(connection_of(dispatcher).transport, MappedTransport)


def dispatch(
    dispatcher: Dispatcher, x: Rows, ids: Tensor, weights: Tensor | None, column_major: bool
) -> tuple[ExpertLayout, Dispatched, Arrival]:
    if weights is None:
        got = rank_layout.send_unweighted(dispatcher, rows.carried(x), ids)
    else:
        got = dispatcher.dispatch(rows.carried(x), ids, weights)
    plan = rows.sparing_tail(got.plan)
    scales = rows.send_scales(dispatcher, plan, x, column_major)
    origins = _send_origins(dispatcher, plan, got, ids) if sends_origins(dispatcher) else None
    arrival = Arrival(
        rows.arrived(got.tokens, scales), None, None if weights is None else got.weights
    )
    return ExpertLayout(dispatcher, plan, got.tokens_per_expert, origins), got, arrival


def dispatch_again(
    layout: ExpertLayout, x: Rows, weights: Tensor | None, column_major: bool
) -> Arrival:
    dispatcher, plan = layout.dispatcher, layout.plan
    if weights is not None:
        all_of_token = plan_transfers.resend(connection_of(dispatcher), weights, plan)
        k = layout.origins()[:, 2]
        weights = all_of_token.gather(1, k.long().clamp(min=0)[:, None])[:, 0].masked_fill(k < 0, 0)
    return Arrival(rows.send_again(dispatcher, plan, x, column_major), None, weights)


def combine(
    layout: ExpertLayout, x: Tensor, weights: Tensor | None, biases: list[Tensor]
) -> tuple[Tensor, Tensor | None]:
    """The weights go back beside the rows, as the gradient of a Dispatcher's weights does."""
    y, weights = plan_transfers.dispatch_backward(
        connection_of(layout.dispatcher), layout.plan, x, weights
    )
    assert y is not None  # only the plan of a refused dispatch gives none, and no handle holds one
    for bias in biases:
        y += bias
    return y, weights


def _send_origins(dispatcher: Dispatcher, plan: Plan, got: Dispatched, ids: Tensor) -> Tensor:
    """A row is sent its token's ids, and finds its own expert among them."""
    tokens = torch.arange(len(ids), dtype=torch.int32, device=ids.device)[:, None]
    words = torch.cat([F.pad(tokens, (1, 0), value=dispatcher.rank), ids.int()], dim=1)
    words = plan_transfers.resend(connection_of(dispatcher), words.view(torch.float32), plan)
    words, counts, offsets = words.view(torch.int32), got.tokens_per_expert, got.offsets
    numbers = torch.arange(len(words), dtype=torch.int32, device=ids.device)
    local = torch.searchsorted(offsets.contiguous(), numbers, right=True).clamp(max=len(counts) - 1)
    is_padding = numbers >= (offsets - -counts % dispatcher.expert_alignment)[local]
    experts = local + dispatcher.rank * dispatcher.num_local_experts
    k = (words[:, 2:] == experts[:, None]).int().argmax(1, keepdim=True).int()
    return torch.cat([words[:, :2], k], dim=1).masked_fill_(is_padding[:, None], NONE)
