"""Models with the user's own code in them."""

import torch
import torch.nn.functional as F
from torch import nn


class OwnMLP(nn.Module):
    def __init__(self, stock):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (
            stock.gate_proj,
            stock.up_proj,
            stock.down_proj,
        )

    def forward(self, x):
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


def with_own_mlps(llama):
    for layer in llama.model.layers:
        layer.mlp = OwnMLP(layer.mlp)
    return llama


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), 1e-6

    def forward(self, x):
        dtype, x = x.dtype, x.to(torch.float32)
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)).to(dtype)


def rotate(x, angles):
    left, right = x.chunk(2, dim=-1)
    return (x * angles.cos() + torch.cat([-right, left], dim=-1) * angles.sin()).to(x.dtype)


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norms = heads, nn.ModuleList([Norm(width), Norm(width)])
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x, angles):
        q, k, v = (
            self.qkv(self.norms[0](x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        mixed = F.scaled_dot_product_attention(
            rotate(q, angles), rotate(k, angles), v, is_causal=True
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norms[1](x))))


class OwnTransformer(nn.Module):
    def __init__(self, vocabulary=128256, width=4096, heads=32, layers=32):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.register_buffer("rates", torch.logspace(0, -4, width // heads // 2).repeat(2))

    def forward(self, input_ids, labels=None):
        angles = torch.arange(input_ids.shape[1], device=input_ids.device)[:, None] * self.rates
        x = self.embed(input_ids)
        for block in self.blocks:
            x = block(x, angles)
        logits = self.head(x)
        if labels is None:
            return {"logits": logits}
        return {"loss": F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())}


class UnconfinedTransformer(OwnTransformer):
    """Each block takes its device from an argument, which proves nothing."""

    def __init__(self):
        super().__init__()
        for block in self.blocks:
            block.__class__ = _UnconfinedBlock


class _UnconfinedBlock(Block):
    def forward(self, x, angles, device="cuda"):
        return super().forward(x, angles.to(device))
