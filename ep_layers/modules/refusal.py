"""Makes an error that one rank's layer found the error of every rank."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ep_layers import autograd
from ep_layers.dispatcher import Dispatcher
from ep_layers.errors import InvalidInput
from ep_layers.plan import Dispatched
from ep_layers.transport.header import DTYPES, NONE, Header, Operation


def start_refused(
    dispatcher: Dispatcher, problem: str, x: Tensor, topk_weights: Tensor
) -> Callable[[], Dispatched]:
    """A dispatch that fails with `problem`. x [T, H] and the weights [T, K] give only shapes."""
    dispatcher._transport_for(x)
    options = dispatcher._link.options
    static = options.max_recv_rows is not None
    header = Header(
        Operation.DISPATCH,
        dispatcher=options.number,
        hidden=x.shape[1],
        dtype=DTYPES.index(x.dtype),
        flags=autograd.gradient_flags(x, topk_weights),
        num_experts=options.num_experts,
        max_recv_rows=NONE if options.max_recv_rows is None else options.max_recv_rows,
        num_tokens=x.shape[0],
        top_k=topk_weights.shape[1],
    )
    error = InvalidInput(f"on rank {dispatcher.rank}, {problem}")
    dispatcher._refuse(header, error, raises_soon=not static)
    return autograd.start_dispatch(dispatcher._link, header, x, None, topk_weights)


def stand_in(argument: Any, shape: tuple[int, ...], like: Tensor, dtype: torch.dtype) -> Tensor:
    """Zeros in place of an unusable argument, through which backward still reaches its makers."""
    zeros = like.new_zeros(shape, dtype=dtype)
    if type(argument) in (Tensor, torch.nn.Parameter) and argument.requires_grad:
        return zeros + 0 * argument.sum().to(like.device, dtype)
    return zeros
