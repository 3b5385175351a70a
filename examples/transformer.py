"""A small language model over bytes, with an EPMoELayer as each block's feed-forward part."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import ep_layers as ep

VOCABULARY = 256
HEAD_SIZE = 32


def rotate(x):
    """Rotary position embedding of x [..., length, HEAD_SIZE]."""
    length, half = x.shape[-2], HEAD_SIZE // 2
    speeds = 1000.0 ** (torch.arange(half, device=x.device) / -half)
    angles = torch.arange(length, device=x.device)[:, None] * speeds
    cos, sin = angles.cos(), angles.sin()
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, hidden_size):
        super().__init__()
        self.qkv = nn.Linear(hidden_size, 3 * hidden_size, bias=False)
        self.out = nn.Linear(hidden_size, hidden_size, bias=False)

    def forward(self, x):
        qkv = self.qkv(x).unflatten(-1, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        query, key = rotate(qkv[:2])
        # On a GPU the fused kernels add gradients in any order, so runs would not repeat exactly.
        with sdpa_kernel(SDPBackend.MATH if x.is_cuda else SDPBackend.FLASH_ATTENTION):
            mixed = F.scaled_dot_product_attention(query, key, qkv[2], is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, hidden_size, **moe_options):
        super().__init__()
        self.attention_norm = nn.RMSNorm(hidden_size)
        self.attention = Attention(hidden_size)
        self.moe_norm = nn.RMSNorm(hidden_size)
        self.moe = ep.EPMoELayer(hidden_size, **moe_options)

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        return x + self.moe(self.moe_norm(x))


class Transformer(nn.Module):
    """Bytes [batch, length] -> logits [batch, length, 256]."""

    def __init__(self, num_layers, hidden_size, **moe_options):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, hidden_size)
        nn.init.normal_(self.embedding.weight, std=0.3)
        self.blocks = nn.Sequential(*(Block(hidden_size, **moe_options) for _ in range(num_layers)))
        self.norm = nn.RMSNorm(hidden_size)
        self.head = nn.Linear(hidden_size, VOCABULARY, bias=False)

    def forward(self, inputs):
        return self.head(self.norm(self.blocks(self.embedding(inputs))))
