"""`fit` gives what a plain PyTorch loop gives on the same model, criterion and data."""

import copy
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from own_worker import Tempered
from torch import nn
from torch.utils.data import TensorDataset
from toy import At

from trainlib import BucketSampler, Supervised, TrainConfig, fit
from trainlib.core.errors import Stopped
from trainlib.core.reporting import read_log

WEIGHT, ROWS, STEPS = torch.tensor([1.0, 9.0, 3.0]), 28, 6


def flattening(outputs, targets, reduction="mean"):
    return F.cross_entropy(outputs.flatten(0, -2), targets.flatten(), WEIGHT, reduction=reduction)


CRITERIA = {
    "plain": nn.CrossEntropyLoss,
    "weighted": partial(nn.CrossEntropyLoss, WEIGHT, label_smoothing=0.1),
    "summed": partial(nn.CrossEntropyLoss, reduction="sum"),
    "function": lambda: F.cross_entropy,
    "weighted function": lambda: partial(F.cross_entropy, weight=WEIGHT),
    "flattening": lambda: flattening,
    "tempered": Tempered,
}


class Network(nn.Module):
    """Maps (batch, 4, *positions) to logits whose classes are on axis 1, or on the last."""

    def __init__(self, norm, positions, classes_last):
        super().__init__()
        first = nn.Conv1d(4, 8, 1, bias=False)
        first = nn.utils.parametrizations.spectral_norm(first) if norm == "spectral" else first
        norms = [nn.BatchNorm1d(8)] * (norm == "batch")
        self.body, self.head = nn.Sequential(first, *norms, nn.Tanh()), nn.Conv1d(8, 3, 1)
        self.positions, self.classes_last = positions, classes_last

    def forward(self, inputs):
        logits = self.head(self.body(inputs.flatten(1).unflatten(1, (4, -1))))
        logits = logits.reshape(len(inputs), 3, *self.positions)
        return logits.movedim(1, -1) if self.classes_last else logits


class Switching(Supervised):
    flips = ()

    def after_update(self, step, sums, updater):
        for weight in self.model.body.parameters() if step in self.flips else ():
            weight.requires_grad_(not weight.requires_grad)


def plain_loop(task, config, inputs, targets):
    """Gives the training losses, and the loss on all of the data at the end."""
    model, criterion, losses = task.model, task.criterion, []
    weights = [*model.parameters(), *getattr(criterion, "parameters", list)()]
    groups = [
        {"params": [w for w in weights if w.ndim >= 2], "weight_decay": config.weight_decay},
        {"params": [w for w in weights if w.ndim < 2], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, config.lr, (config.beta1, config.beta2), config.eps)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS - 1)
    sampler = BucketSampler([0] * ROWS, config.batch_size, config.seed)
    for step, rows in enumerate([*sampler, *sampler][:STEPS], 1):
        optimizer.zero_grad()
        (loss := criterion(model(inputs[rows]), targets[rows])).backward()
        if config.grad_clip:
            nn.utils.clip_grad_norm_(weights, config.grad_clip)
        optimizer.step()
        schedule.step()
        task.after_update(step, None, None)
        losses.append(loss.item())
    return losses, criterion(model.eval()(inputs), targets).item()


@pytest.mark.parametrize("seed", range(42))
def test_fit_equals_a_plain_loop(tmp_path, seed):
    draw, name = random.Random(seed).choice, list(CRITERIA)[seed % len(CRITERIA)]
    torch.manual_seed(seed)
    norm, positions = draw([None, "batch", "batch", "spectral"]), draw([(), (3,), (5,), (2, 3)])
    task = Switching(Network(norm, positions, name == "flattening"), CRITERIA[name]())
    task.model.body.requires_grad_(draw([True, False])).train(draw([True, False]))
    task.flips = draw([(), (2,), (1, 3), (2, 3, 5)])
    inputs, targets = torch.randn(ROWS, 4, *positions), torch.randint(3, (ROWS, *positions))
    if positions:
        targets[:, 1:][torch.rand(targets[:, 1:].shape) < 0.4] = -100
    learns_in_passing = norm and task.model.body.training
    config = TrainConfig(
        save_dir=tmp_path,
        seed=seed,
        total_steps=STEPS,
        batch_size=draw([8, 10]),
        micro_batch_size=None if learns_in_passing else draw([None, 1, 3]),
        gradient_checkpointing=norm != "spectral" and draw([False, True]),
        lr=0.03,
        eps=1e-4,  # Adam would blow the rounding of a gradient near 0 up to a whole step
        weight_decay=draw([0, 0.3]),
        grad_clip=draw([0, 0.1, 1]),
        eval_every=draw([1, 100]),
        export_weights="last",
        device="cpu",
        progress=False,
    )
    twin, stopped, data = copy.deepcopy(task), copy.deepcopy(task), TensorDataset(inputs, targets)
    losses, val_loss = plain_loop(twin, config, inputs, targets)

    if stop := draw([None, 2, 4]):
        with pytest.raises(Stopped):
            fit(stopped, config, data, data, [At(stop)])
    summary = fit(task, config, data, data, num_workers=draw([0, 0, 0, 2]))
    assert read_log(tmp_path / "train_log.csv")["batch_loss"] == pytest.approx(losses, rel=1e-4)
    assert summary["val_loss"] == pytest.approx(val_loss, rel=1e-4)
    torch.testing.assert_close(task.model.state_dict(), twin.model.state_dict(), atol=1e-4, rtol=0)
    if name == "tempered":
        torch.testing.assert_close(task.criterion.t, twin.criterion.t)
