"""A layer's call that one rank cannot make.

Where the host does not wait, the other ranks carry on. So a rank with bad arguments takes part in
all their transfers, backward too, with stand-ins for its inputs, and one whose experts find no
memory with a stand-in for their output. One that meets any other exception refuses the transfers
that are left. In a recompute those are the rest of the backward pass, and cannot be counted.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ep_layers import _torch_internals as internals
from ep_layers import plan_transfers
from ep_layers.dispatcher import Dispatcher, connection_of
from ep_layers.errors import EPError, InvalidInput
from ep_layers.modules.layer_checks import BadResult, compute_dtype
from ep_layers.modules.router.load_stats import in_recompute
from ep_layers.plan import Dispatched, Plan
from ep_layers.transport.base import transport_plan
from ep_layers.transport.caller import CallSite
from ep_layers.transport.header import is_out_of_memory, out_of_memory

_DENSE = (Tensor, nn.Parameter)


def stand_in(argument: object, size: int, weight: Tensor) -> Tensor:
    """Zeros [1, size] for an unusable argument, through which backward still reaches its makers."""
    zeros = weight.new_zeros(1, size, dtype=compute_dtype(weight))
    if isinstance(argument, Tensor) and argument.requires_grad and type(argument) in _DENSE:
        return zeros + 0 * argument.sum().to(zeros.device, zeros.dtype)
    return zeros


def failed_rows(
    error: Exception, experts: nn.Module, got: Dispatched, sent: Tensor | None
) -> Tensor:
    """NaN for the output of experts that ran out of memory. Any other `error` is raised.

    `sent` has the tokens, if the other ranks will dispatch them again in backward.
    """
    if in_recompute():  # it must repeat the first run
        raise error
    transport_plan(got.plan).transport.fail_next(error)
    return _FailedRows.apply(got.plan, sent, got.tokens, got.weights, *experts.parameters())


class _FailedRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, sent: Tensor | None, rows: Tensor, *_: Tensor) -> Tensor:
        ctx.plan, ctx.sent = plan, sent
        ctx.set_materialize_grads(False)
        return rows.new_full((), torch.nan).expand(rows.shape)

    @staticmethod
    def backward(ctx: Any, _: Tensor | None) -> tuple[None, ...]:
        if ctx.sent is not None:
            plan_transfers.redispatch(ctx.sent, ctx.plan)()
        return (None,) * len(ctx.needs_input_grad)


def abandon(
    dispatcher: Dispatcher, site: CallSite, x: Tensor, exception: Exception, num_transfers: int
) -> None:
    """Fail the other ranks' transfers for `exception` from the layer's own work.

    If the call has none left, that is their next one. This raises what they get, unless it is
    `exception` that the caller should raise.
    """
    rank, is_ours = dispatcher.rank, isinstance(exception, BadResult)
    if in_recompute() and is_out_of_memory(exception):
        connection_of(dispatcher).group.raise_on_all(exception)
    is_common = isinstance(exception, EPError | internals.StopRecomputation) or in_recompute()
    if not is_ours and (is_common or dispatcher.num_ranks == 1):
        return

    def error() -> EPError:  # in a variable, it would keep the call's tensors in a cycle
        if is_out_of_memory(exception):
            return out_of_memory(rank, exception)
        cause = exception if is_ours else f"the layer's call raised {exception!r}"
        return InvalidInput(f"on rank {rank}, {cause}")

    connection_of(dispatcher).abandon(site, x, error(), num_transfers)
    if is_ours or is_out_of_memory(exception):
        raise error() from (None if is_ours else exception)
