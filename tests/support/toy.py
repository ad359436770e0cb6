"""A small task with unequal target counts, shared by the tests of the loop."""

import signal
from contextlib import contextmanager

import pytest
import torch
from torch import nn

from trainlib.core.config import TrainConfig
from trainlib.core.descent import Loss
from trainlib.core.reporting import Reporter
from trainlib.core.task import IGNORE, Task, Tensors, token_loss
from trainlib.core.trainer import fit


class Tagging(Tensors):
    def targets(self, rows):
        return int((self.tensors["labels"][rows.indices] != IGNORE).sum())


def examples(count=40, seed=0):
    random = torch.Generator().manual_seed(seed)
    ids = torch.randint(12, (count, 6), generator=random)
    lengths = torch.randint(1, 7, (count, 1), generator=random)
    return Tagging(ids=ids, labels=((ids + 1) % 12).masked_fill(torch.arange(6) >= lengths, IGNORE))


class Tagger(Task):
    """`limit` is the most rows that fit in its pretend memory."""

    def __init__(self, dropout=0.0, limit=None):
        torch.manual_seed(0)
        # Wide enough for the 8-bit optimizers, which leave small tensors in fp32.
        block = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Dropout(dropout))
        self.model = nn.Sequential(nn.Embedding(12, 64), block, nn.Linear(64, 12, bias=False))
        self.model[2].weight = self.model[0].weight
        self.limit, self.sizes = limit, []

    def loss(self, batch):
        logits = self.model(batch["ids"])
        if self.limit is not None and len(logits) > self.limit:
            raise torch.OutOfMemoryError
        self.sizes.append(len(logits))
        return Loss(token_loss(logits, batch["labels"], batch["weight"]))


class Overfitting(Tagger):
    """Its held-out loss is lowest at the step `best`."""

    def __init__(self, best):
        super().__init__()
        self.best, self.step = best, 0

    def after_update(self, step, sums, updater):
        self.step = step

    def loss(self, batch):
        loss = super().loss(batch)
        made_up = batch["weight"].sum() * (1 + abs(self.step - self.best))
        return loss if self.model.training else Loss(made_up)


class At(Reporter):
    """Does something after one update; by default, presses Ctrl+C."""

    def __init__(self, step, action=lambda: signal.raise_signal(signal.SIGINT)):
        self.step, self.action = step, action

    def update(self, row, pace):
        if row["step"] == self.step:
            self.action()


def train(folder, task=None, reporters=(), data=None, held_out=10, **changes):
    task = task or Tagger()
    settings = {"save_dir": folder, "total_steps": 8, "batch_size": 16, "lr": 0.01}
    config = TrainConfig(**settings | {"device": "cpu", "progress": False} | changes)
    task.summary = fit(task, config, data or examples(), examples(held_out, seed=1), reporters)
    return task


def flat(task):
    return torch.cat([weight.detach().flatten().cpu() for weight in task.model.parameters()])


@contextmanager
def files_limited_to(size):
    """The system refuses to write any file past `size` bytes, as on a disk that is nearly full."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
