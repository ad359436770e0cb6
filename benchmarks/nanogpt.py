"""The dense rival: GPT-2's architecture as nanoGPT trains it. It shares no code with trainlib."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.first_norm, self.second_norm = (nn.LayerNorm(width, bias=False) for _ in range(2))
        self.qkv, self.mix_out = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.widen, self.mlp_out = (
            nn.Linear(width, 4 * width, False),
            nn.Linear(4 * width, width, False),
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.first_norm(x)).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix_out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp_out(F.gelu(self.widen(self.second_norm(x))))


class NanoGPT(nn.Module):
    """Learned positions, LayerNorm and GELU, with no biases and a tied head."""

    def __init__(self, tokens: int, length: int, width: int, layers: int, heads: int) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(tokens, width), nn.Embedding(length, width)
        self.layers = nn.Sequential(*(Layer(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width, bias=False)
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.02 / (2 * layers) ** 0.5 if "_out" in name else 0.02)

    def forward(self, ids: Tensor, labels: Tensor) -> Tensor:
        x = self.tokens(ids) + self.places(torch.arange(ids.size(1), device=ids.device))
        logits = F.linear(self.norm(self.layers(x)), self.tokens.weight)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())
