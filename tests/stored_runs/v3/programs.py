"""The programs of a user who made the stored runs of `fit`. Each gives its task and its data."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from trainlib import Supervised


def points(count, seed):
    """Whole numbers over 8, which are the same bytes on every processor."""
    inputs = torch.randint(-16, 17, (count, 4), generator=torch.Generator().manual_seed(seed)) / 8
    return inputs, (inputs.sum(1) > 0).long()


def accuracy(outputs, targets):
    return (outputs.argmax(1) == targets).float().mean()


def frozen_layer():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    model[0].requires_grad_(False)
    criterion = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0]))
    train = list(zip(*points(200, seed=0), strict=True))
    val = list(zip(*points(40, seed=1), strict=True))
    return Supervised(model, criterion, metrics=[accuracy]), train, val


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(()))

    def forward(self, outputs, targets):
        return F.cross_entropy(outputs / self.temperature, targets)


def criterion_with_a_parameter():
    """Its release trained no criterion, and let the statistics of the frozen body move."""
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)).requires_grad_(False).eval()
    task = Supervised(nn.Sequential(body, nn.Linear(8, 2)), Tempered())
    return task, TensorDataset(*points(200, seed=0)), TensorDataset(*points(40, seed=1))
