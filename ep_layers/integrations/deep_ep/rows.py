"""What every layout does with rows: plain ones, or FP8 values with their scales."""

import dataclasses

import torch
from torch import Tensor

from ep_layers.dispatcher import Dispatcher, connection_of
from ep_layers.errors import InvalidInput
from ep_layers.plan import Plan
from ep_layers.plan_transfers import resend
from ep_layers.transport.base import Reader, transport_plan
from ep_layers.transport.fp8 import FP8_DTYPE
from ep_layers.transport.header import DTYPES
from ep_layers.transport.peer.inflight import packed
from ep_layers.validation import check_tensor

Rows = Tensor | tuple[Tensor, Tensor]  # the pair is FP8 values and their scales
Bias = Tensor | tuple[Tensor, Tensor] | None


def values_of(x: Rows) -> Tensor:
    return x[0] if isinstance(x, tuple) and len(x) else x  # type: ignore[return-value]


def scales_of(x: Rows) -> Tensor | None:
    return x[1] if isinstance(x, tuple) else None


def check_rows(x: Rows, num_tokens: int | str, device: torch.device | None) -> None:
    if not (isinstance(x, tuple) and len(x) == 2):
        check_tensor("x", x, (num_tokens, "H"), DTYPES[:3], device)
        return
    check_tensor("x[0]", x[0], (num_tokens, "H"), [FP8_DTYPE], device)
    check_tensor("x[1]", x[1], (len(x[0]), "S"), [torch.float32, torch.int32], device)
    if x[0].shape[1] % 2:
        raise InvalidInput(f"x[0] has hidden size {x[0].shape[1]}, but FP8 rows need an even one")


def check_combine(x: Tensor, bias: Bias, plan: Plan, device: torch.device) -> list[Tensor]:
    """Returns the biases."""
    check_tensor("x", x, (plan.num_rows, "H"), DTYPES[:3], device)
    biases = [each for each in (bias if isinstance(bias, tuple) else [bias]) if each is not None]
    for each in biases:
        check_tensor("bias", each, (plan.num_tokens, x.shape[1]), [x.dtype], device)
    return biases


def carried(x: Rows) -> Tensor:
    """The values as a Dispatcher carries them: FP8 in pairs of bytes."""
    return packed(x[0]).view(torch.bfloat16) if isinstance(x, tuple) else x


def arrived(values: Tensor, scales: Tensor | None) -> Rows:
    return values if scales is None else (values.view(FP8_DTYPE), scales)


def new_scales(like: Tensor, num_rows: int, column_major: bool) -> Tensor:
    """In column-major order each column starts at a multiple of 16 bytes, as TMA needs."""
    width = like.shape[1]
    strides = (1, num_rows + -num_rows % 4) if column_major else (width, 1)
    return like.new_empty_strided((num_rows, width), strides)


def send_scales(dispatcher: Dispatcher, plan: Plan, x: Rows, column_major: bool) -> Tensor | None:
    """Those of x, if it has any, in a transfer of their own."""
    if (scales := scales_of(x)) is None:
        return None
    got = resend(connection_of(dispatcher), scales.view(torch.float32), plan).view(scales.dtype)
    return new_scales(got, len(got), True).copy_(got) if column_major else got


def send_again(dispatcher: Dispatcher, plan: Plan, x: Rows, column_major: bool = False) -> Rows:
    values = resend(connection_of(dispatcher), carried(x), plan)
    return arrived(values, send_scales(dispatcher, plan, x, column_major))


def sparing_tail(plan: Plan) -> Plan:
    """The same plan, along which no transfer writes the spare rows of a worst-case result."""
    request = transport_plan(plan).request
    if not request.options.static:
        return plan
    sparing = dataclasses.replace(request, reader=Reader.OWN_EXPERTS)
    return dataclasses.replace(transport_plan(plan), request=sparing)
