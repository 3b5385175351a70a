"""The built-in activations, in eager PyTorch."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

CLAMP_ALPHA, CLAMP_LIMIT = 1.702, 7.0

Activation = str | Callable[[Tensor], Tensor]  # a built-in one's name, or any function of `pre`


def is_gated(name: str) -> bool:
    """Whether the activation takes a gate beside each unit."""
    return name != "squared_relu"


def activate(name: Activation, pre: Tensor) -> Tensor:
    """Pre-activations [..., 2I], gates first, or [..., I] if not gated -> [..., I]."""
    if not isinstance(name, str):
        return name(pre)
    if not is_gated(name):
        return F.relu(pre).square()
    gate, up = pre.chunk(2, dim=-1)
    if name == "swiglu":
        return F.silu(gate) * up
    if name == "geglu":
        return F.gelu(gate, approximate="tanh") * up
    gate, up = gate.clamp(max=CLAMP_LIMIT), up.clamp(-CLAMP_LIMIT, CLAMP_LIMIT)
    return gate * torch.sigmoid(CLAMP_ALPHA * gate) * (up + 1)
