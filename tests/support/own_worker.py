"""A user's own models, criteria and data, for the tests of `fit`."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler

from trainlib import Reporter, Supervised, TrainConfig, fit
from trainlib.core.reporting import read_log


class Augmented(Dataset):
    """Draws from all three global generators. A fifth of its labels are to be ignored."""

    def __init__(self, count=21, seed=0):
        self.points = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        noise = torch.randn(4) + np.random.normal() + random.gauss(0, 1)
        label = int(self.points[index, :3].argmax()) if index % 5 else -100
        return self.points[index] + 0.1 * noise, label


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


def f1(outputs, targets):
    found, true = outputs.argmax(-1) == 1, targets == 1
    return 2 * (found & true).sum() / (found.sum() + true.sum())


def in_order(outputs, targets):
    return (targets * torch.arange(len(targets))).sum()


def classifier(*middle):
    criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 5.0]), label_smoothing=0.1)
    return Supervised(network(*middle), criterion, [f1, in_order])


def run(folder, task, data=None, val=None, reporters=(), collate_fn=None, num_workers=0, **changes):
    settings = {"total_steps": 7, "batch_size": 10, "lr": 0.02, "eval_every": 3}
    config = TrainConfig(save_dir=folder, device="cpu", **{"progress": False} | settings | changes)
    if data is None:
        data, val = Augmented(), Augmented(13, seed=1)
    return fit(task, config, data, val, reporters, collate_fn=collate_fn, num_workers=num_workers)


class OwnLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = network()

    def forward(self, points, labels):
        logits = self.layers(points)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.t = nn.Parameter(torch.ones(()))

    def forward(self, outputs, targets):
        return nn.functional.cross_entropy(outputs / self.t, targets)


class Thawing(Supervised):
    """Its first layer trains from update 3 on, and its last until update 5."""

    def __init__(self, *middle):
        super().__init__(network(*middle), nn.CrossEntropyLoss())
        self.model[0].requires_grad_(False)

    def after_update(self, step, sums, updater):
        if step == 2:
            self.model[0].requires_grad_(True)
        if step == 5:
            self.model[-1].requires_grad_(False)


class Flowing(IterableDataset):
    """Shuffled by the global generator, as many streams are."""

    def __iter__(self):
        data = Augmented(23)
        return (data[index] for index in torch.randperm(len(data)).tolist())


class Steering(Reporter):
    """Does everything that a reporter may, and some of it by its own count."""

    evaluations = 0

    def on_start(self, run):
        run.model[0].requires_grad_(False)

    def on_update(self, run):
        return {"twice": 2 * run.row["batch_loss"]}

    def on_epoch(self, run):
        if run.epoch == 1:
            thawed = run.model[0].requires_grad_(True).parameters()
            run.optimizer.add_param_group({"params": thawed, "lr": np.float64(0.01)})
        return {"epoch": run.epoch}

    def on_evaluation(self, run):
        self.evaluations += 1
        run.optimizer.param_groups[0]["lr"] *= 0.9
        if self.evaluations == 5 and run.is_main:
            run.stop()
        return {"seen": self.evaluations}

    def state_dict(self):
        return {"evaluations": self.evaluations}


def everything(folder, kind, reporters=(), **changes):
    """A run with the user's own optimizer, and with one `kind` of all else."""
    task = classifier()
    weights = task.model[-1] if kind == "steering" else task.model
    given = {"optimizer": torch.optim.SGD(weights.parameters(), 0.1, momentum=0.9)}
    generator = torch.Generator().manual_seed(0)
    sampler = WeightedRandomSampler(torch.arange(21.0), 27, generator=generator)
    data = DataLoader(Augmented(), 10, sampler=sampler)
    schedulers = torch.optim.lr_scheduler
    if kind == "stream":
        data = DataLoader(Flowing(), 10)
        given["scheduler"] = lambda optimizer, updates: schedulers.OneCycleLR(optimizer, 1, updates)
    elif kind == "plateau":
        options = {"patience": 1, "threshold_mode": "abs"}
        given["scheduler"] = schedulers.ReduceLROnPlateau(given["optimizer"], "max", **options)
        changes["best_by"] = "max:in_order"  # which never improves
    else:
        reporters = [Steering(), *reporters]
    settings = {"total_steps": 10, "eval_every": 2, "progress": False, "device": "cpu"} | changes
    config = TrainConfig(save_dir=folder, **settings)
    return fit(task, config, data, Augmented(13, seed=1), reporters, **given)


KINDS = ["stream", "plateau", "steering"]
RUNS = {
    **{f"own {kind}": partial(everything, kind=kind) for kind in KINDS},
    "tempered": lambda at: run(at, Supervised(network(), Tempered())),
    "thawing": lambda at: run(at, Thawing(), micro_batch_size=2),
    "thawing sharded": lambda at: run(at, Thawing(), fsdp=True, ema_decay=0.9),
    "weighted": lambda at: run(at, classifier(), num_workers=1, micro_batch_size=2),
    "own loss": lambda at: run(at, Supervised(OwnLoss(), metrics=[f1])),
    "sharded": lambda at: run(at, Supervised(OwnLoss(), metrics=[f1]), fsdp=True, patience=9),
    "sum": lambda at: run(at, Supervised(network(), nn.CrossEntropyLoss(reduction="sum"))),
    "early": lambda at: run(at, classifier(), total_steps=99, patience=2, best_by="max:in_order"),
}


def logs(folder):
    return [(folder / name).read_text() for name in ("train_log.csv", "eval_log.csv")]


def assert_close_logs(one, other):
    for name in ("train_log.csv", "eval_log.csv"):
        for column, values in read_log(one / name).items():
            close = pytest.approx(values, rel=1e-4, abs=1e-6, nan_ok=True)  # an empty cell is NaN
            assert read_log(other / name)[column] == close
