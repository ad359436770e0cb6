"""The arithmetic that an update needs, and the most that the device can do.

A weight costs 2 operations for each token that passes through it, 2 more to pass the gradient back,
and 2 more for its own gradient if it trains. Only real tokens and active weights count, so padding,
idle experts and recomputing all show as a lower share of the peak.
"""

import time
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from trainlib.core.samplers import Rows

# The makers' figures for dense bf16, in TFLOP/s. The first name that the card's contains counts.
PUBLISHED = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989}
PUBLISHED |= {"A100-": 312, "A100 ": 312}


def peak(device: torch.device) -> tuple[float, str]:
    """Operations a second, and where the figure comes from."""
    cuda = device.type == "cuda"
    for name, rate in PUBLISHED.items():
        if cuda and name in torch.cuda.get_device_name(device):
            return rate * 1e12, "published"
    size, dtype = (8192, torch.bfloat16) if cuda else (1536, torch.float32)
    square, times = torch.randn(size, size, device=device, dtype=dtype), []
    for _ in range(10):
        began = time.perf_counter()
        (square @ square)[0, 0].item()
        times.append(time.perf_counter() - began)
    return 2 * size**3 / min(times), "measured on one large product"


def _cost(weights: Iterable[Tensor]) -> int:
    return sum(w.numel() * (6 if w.requires_grad else 4) for w in weights if w.ndim >= 2)


def gpt(recipe: Any, examples: Any, rows: Rows) -> float:
    """With attention over the whole window, as nanoGPT and PaLM count it."""
    shape, weights = recipe.model.shape, list(recipe.model.parameters())
    idle = _cost(w for w in weights if w.ndim == 3) * (
        1 - shape.experts_per_token / shape.n_experts
    )
    attention = 12 * shape.n_layers * shape.embed_dim * shape.max_seq_len
    return examples.targets(rows) * (_cost(weights) - idle + attention)


def scripted(recipe: Any, examples: Any, rows: Rows) -> float:
    """A file does not say which matrices are only looked up in, so all count."""
    return examples.targets(rows) * _cost(recipe.model.parameters())


def chat(recipe: Any, examples: Any, rows: Rows) -> float:
    """Every token passes through the blocks, but only replies need the head."""
    blocks = _cost(w for block in recipe.blocks() for w in block.parameters())
    head = _cost(recipe.model.get_output_embeddings().parameters())
    return int(examples.lengths[rows.indices].sum()) * blocks + examples.targets(rows) * head


def seq2seq(recipe: Any, examples: Any, rows: Rows) -> float:
    """The decoder's keys and values for cross-attention are made from the source's tokens."""
    source, target = examples.lengths[rows.indices].sum(0).tolist()
    weights = {name: w for name, w in recipe.model.named_parameters() if ".block." in name}
    of_source = ("encoder.", "EncDecAttention.k.", "EncDecAttention.v.")
    reading = _cost(w for name, w in weights.items() if any(part in name for part in of_source))
    writing = _cost(weights.values()) - reading + _cost(recipe.model.lm_head.parameters())
    return source * reading + target * writing
