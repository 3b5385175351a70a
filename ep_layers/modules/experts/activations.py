"""The built-in activations, in eager PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

CLAMP_ALPHA, CLAMP_LIMIT = 1.702, 7.0


def is_gated(name: str) -> bool:
    """Whether the activation takes a gate beside each unit."""
    return name != "squared_relu"


def activate(name: str, pre: Tensor) -> Tensor:
    """Pre-activations [..., 2I], gates first, or [..., I] if not gated -> [..., I]."""
    if not is_gated(name):
        return F.relu(pre).square()
    gate, up = pre.chunk(2, dim=-1)
    if name == "swiglu":
        return F.silu(gate) * up
    if name == "geglu":
        return F.gelu(gate, approximate="tanh") * up
    gate, up = gate.clamp(max=CLAMP_LIMIT), up.clamp(-CLAMP_LIMIT, CLAMP_LIMIT)
    return gate * torch.sigmoid(CLAMP_ALPHA * gate) * (up + 1)
