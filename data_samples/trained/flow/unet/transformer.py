import torch
import torch.nn.functional as F
from torch import Tensor, nn

class RMSNorm(nn.Module):
    """Scales the last dimension to a root mean square of 1, then by a learned gain."""

    def __init__(self, width: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        exact = x.float()
        scale = torch.rsqrt(exact.square().mean(-1, keepdim=True) + self.eps)
        return (exact * scale * self.weight).to(x.dtype)

Rotation = tuple[Tensor, Tensor]  # cosines and sines, each (length, head width / 2)


def rotation(positions: Tensor, head_width: int, base: float = 10_000.0) -> Rotation:
    """How far to rotate each pair of channels at each of `positions`."""
    steps = torch.arange(0, head_width, 2, device=positions.device) / head_width
    angles = positions[:, None] * base**-steps
    return angles.cos(), angles.sin()


def rotate(x: Tensor, by: Rotation) -> Tensor:
    """Rotate x (..., length, head width), pairing its first half of channels with its second."""
    cos, sin = by
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)

class KVCache:
    """One layer's keys and values so far, each (batch, key heads, length, head width)."""

    def __init__(self) -> None:
        self.held: tuple[Tensor, Tensor] | None = None

    @property
    def length(self) -> int:
        return self.held[0].size(2) if self.held else 0

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Add new positions, and return all of them."""
        if self.held:
            keys = torch.cat([self.held[0], keys], 2)
            values = torch.cat([self.held[1], values], 2)
        self.held = keys, values
        return self.held

class SelfAttention(nn.Module):
    """Multi-head attention with rotary positions. It is causal unless a `mask` is given."""

    def __init__(self, width: int, heads: int, kv_heads: int = 0, qk_norm: bool = True) -> None:
        super().__init__()
        self.heads = heads
        self.kv_heads = kv_heads or heads
        head_width = width // heads
        self.qkv = nn.Linear(width, width + 2 * self.kv_heads * head_width, bias=False)
        self.q_norm = RMSNorm(head_width) if qk_norm else nn.Identity()
        self.k_norm = RMSNorm(head_width) if qk_norm else nn.Identity()
        self.out = nn.Linear(width, width, bias=False)

    def forward(
        self, x: Tensor, turn: Rotation, cache: KVCache | None = None, mask: Tensor | None = None
    ) -> Tensor:
        counts = [self.heads, self.kv_heads, self.kv_heads]
        parts = self.qkv(x).unflatten(-1, (sum(counts), -1)).split(counts, 2)
        q, k, v = (part.transpose(1, 2) for part in parts)  # (batch, its heads, length, head width)
        q = rotate(self.q_norm(q), turn)
        k = rotate(self.k_norm(k), turn)
        past = cache.length if cache else 0
        if cache:
            k, v = cache.extend(k, v)
        if past and mask is None:  # `is_causal` would line the new queries up with the oldest keys
            mask = torch.ones(q.size(2), k.size(2), dtype=torch.bool, device=x.device).tril(past)
        mixed = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, enable_gqa=self.kv_heads < self.heads
        )
        return self.out(mixed.transpose(1, 2).flatten(2))


def swiglu(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, dim=-1)
    return F.silu(gate) * up


class FeedForward(nn.Module):
    """A dense SwiGLU layer."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate_up = nn.Linear(width, 2 * hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(swiglu(self.gate_up(x)))


from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def velocity_pair(clean: Tensor, noise: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    """The point at time `t` on the straight path from data to noise, and the velocity there."""
    t = t.view(-1, *[1] * (clean.ndim - 1))  # (batch,) against (batch, ...)
    return (1 - t) * clean + t * noise, noise - clean

def flow_loss(predicted: Tensor, velocity: Tensor) -> Tensor:
    """The mean squared error of each example's predicted velocity: (batch, ...) to (batch,)."""
    return (predicted - velocity).flatten(1).square().mean(1)

Velocity = Callable[[Tensor, Tensor], Tensor]  # of the points (batch, ...) and times (batch,)


def euler_path(
    velocity: Velocity, noise: Tensor, steps: int, start: float = 1.0
) -> Iterator[Tensor]:
    """The points after each of `steps` steps from `noise` at time `start`, up to the sample."""
    times = torch.linspace(start, 0.001 * start, steps, dtype=torch.float64).float().tolist()
    point = noise
    for now, then in pairwise([*times, 0.0]):
        t = torch.full((len(point),), now, device=point.device)
        point = point + (then - now) * velocity(point, t).float()
        yield point

def guided(wanted: Velocity, unwanted: Velocity, scale: float) -> Velocity:
    """The velocity `unwanted + scale * (wanted - unwanted)`, which is what `lerp` computes."""
    if scale == 1:  # `unwanted` cancels out, so it need not be computed
        return wanted
    return lambda x, t: torch.lerp(unwanted(x, t).float(), wanted(x, t).float(), scale)

def grid_rotation(words: int, rows: int, columns: int, like: Tensor) -> Rotation:
    """For `words` tokens at row 0 and column 0, and then the patches: each (tokens, 16)."""
    number = torch.arange(rows * columns, device=like.device)
    row = F.pad(number // columns + 1, (words, 0))
    column = F.pad(number % columns + 1, (words, 0))
    down, across = (rotation(place, 16, base=30) for place in (row, column))
    return torch.cat([down[0], across[0]], 1), torch.cat([down[1], across[1]], 1)

def time_embedding(t: Tensor, width: int) -> Tensor:
    """Time steps (B,) to (B, D)."""
    return torch.cat(rotation(1000 * t, width), 1)

class AdaptiveNorm(nn.Module):
    """Normalises x (B, tokens, D). The `condition` (B, D) sets its scale, its shift and a gate."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.modulation = nn.Linear(width, 3 * width)
        nn.init.zeros_(self.modulation.weight)
        nn.init.zeros_(self.modulation.bias)

    def forward(self, x: Tensor, condition: Tensor) -> tuple[Tensor, Tensor]:
        scale, shift, gate = self.modulation(condition)[:, None].chunk(3, -1)
        return F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift, gate

class DiTBlock(nn.Module):
    """Lesson 01b's block, with adaptive norms and gates, and with no causal mask."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = AdaptiveNorm(width)
        self.attention = SelfAttention(width, heads=width // 32, qk_norm=False)
        self.mlp_norm = AdaptiveNorm(width)
        self.mlp = FeedForward(width, 2 * width)

    def forward(self, x: Tensor, condition: Tensor, turn: Rotation, mask: Tensor) -> Tensor:
        normed, gate = self.attention_norm(x, condition)
        x = x + gate * self.attention(normed, turn, mask=mask)
        normed, gate = self.mlp_norm(x, condition)
        return x + gate * self.mlp(normed)

class DiffusionTransformer(nn.Module):
    """The velocity at x (B, C, H, W), for time steps (B,), words (B, T, text_width) and a mask."""

    def __init__(self, channels: int, text_width: int, width: int, layers: int, patch: int) -> None:
        super().__init__()
        self.patch = patch
        self.project_in = nn.Linear(channels * patch**2, width)
        self.project_text = nn.Linear(text_width, width)
        self.project_place = nn.Linear(32, width)
        self.time_mlp = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
        self.blocks = nn.ModuleList(DiTBlock(width) for _ in range(layers))
        self.norm = AdaptiveNorm(width)
        self.project_out = nn.Linear(width, channels * patch**2)
        nn.init.zeros_(self.project_out.weight)

    def forward(self, x: Tensor, t: Tensor, text: Tensor, mask: Tensor) -> Tensor:
        whole = F.pad(x, (0, -x.size(3) % self.patch, 0, -x.size(2) % self.patch))
        patches = F.pixel_unshuffle(whole, self.patch)  # (B, C * patch * patch, rows, columns)
        rows, columns = patches.shape[2:]
        words = self.project_text(text) * mask[..., None]  # (B, T, D)
        time = self.time_mlp(time_embedding(t, words.size(2)).type_as(words))
        condition = F.silu(time + words.sum(1) / mask.sum(1, keepdim=True))  # (B, D)

        turn = grid_rotation(words.size(1), rows, columns, x)
        tokens = torch.cat([words, self.project_in(patches.flatten(2).mT)], 1)
        tokens = tokens.type_as(x) + self.project_place(torch.cat(turn, 1).type_as(x))
        visible = F.pad(mask, (0, rows * columns), value=True)[:, None, None]
        for block in self.blocks:
            tokens = block(tokens, condition, turn, visible)

        normed, _ = self.norm(tokens[:, words.size(1) :], condition)
        clean = F.pixel_shuffle(self.project_out(normed).mT.reshape(patches.shape), self.patch)
        return (x - clean[..., : x.size(2), : x.size(3)]) / t.clamp_min(0.05).view(-1, 1, 1, 1)


from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from diffusers.loaders import PeftAdapterMixin
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor



class FlowTransformer(ModelMixin, ConfigMixin, PeftAdapterMixin):
    """A `DiffusionTransformer` that is called as a `UNet2DConditionModel` is."""

    @register_to_config
    def __init__(
        self,
        in_channels: int,
        encoder_hid_dim: int,
        width: int,
        layers: int,
        patch: int,
        sample_size: list[int] | None = None,
    ) -> None:
        super().__init__()
        self.network = DiffusionTransformer(in_channels, encoder_hid_dim, width, layers, patch)

    def forward(
        self,
        sample: Tensor,
        timestep: Tensor,
        encoder_hidden_states: Tensor,
        encoder_attention_mask: Tensor,
    ) -> Transformer2DModelOutput:
        t = timestep.expand(len(sample)) / 1000
        velocity = self.network(sample, t, encoder_hidden_states, encoder_attention_mask.bool())
        return Transformer2DModelOutput(velocity)
