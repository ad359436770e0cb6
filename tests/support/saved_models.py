"""Tiny language models, sound and faulty, to save with their code."""

import torch
from torch import nn

from trainlib.families.scripted.model_files import (
    ModelFile,
    PortableGPT,
    PortableShape,
    inspect_model,
)

FORMATS = ["scripted", "traced", "exported"]


VOCABULARY = 320


IDS = torch.randint(VOCABULARY, (2, 16), generator=torch.Generator().manual_seed(0))


class Tied(nn.Module):
    """Has a tied head, a cast, a constant and positions that name a device. Returns a list."""

    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, 16), nn.Embedding(64, 16)
        self.mix, self.head = nn.Linear(16, 16), nn.Linear(16, VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight
        self.scale = torch.full((16,), 0.5)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(ids.size(1), device=ids.device))
        return [self.head(self.mix(x).float() * self.scale), x]


class Recurrent(nn.Module):
    def __init__(self, inputs=VOCABULARY, bidirectional=False):
        super().__init__()
        self.tokens = nn.Embedding(inputs, 16)
        self.lstm = nn.LSTM(16, 16, batch_first=True, bidirectional=bidirectional)
        self.head = nn.Linear(16 * (1 + bidirectional), VOCABULARY)

    def forward(self, ids):
        features, state = self.lstm(self.tokens(ids))
        return self.head(features), state


class Through(nn.Module):
    """A bigram table, whose logits then go through `change`."""

    def __init__(self, change):
        super().__init__()
        self.table, self.change = nn.Embedding(VOCABULARY, VOCABULARY), change

    def forward(self, ids):
        return self.change(self.table(ids))


class Logits(nn.Module):
    """How people wrap a transformers model to trace it."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, use_cache=False).logits


def gpt(dropout=0.0):
    torch.manual_seed(0)
    return PortableGPT(PortableShape(VOCABULARY, 16, 1, 2, 32, 40), dropout)


def fixed_length():
    return Through(lambda logits: logits + torch.zeros(len(logits[0]), 1))


def traced(model, folder, ids=IDS):
    torch.jit.trace(model, ids, check_trace=False, strict=False).save(folder / "theirs.pt")
    return folder / "theirs.pt"


def inspected(file, length=16, tokens=VOCABULARY, device="cpu"):
    return inspect_model(ModelFile(file, device), length, tokens)
