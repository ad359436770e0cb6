import pytest
import torch
from torch import nn
from toy import Tagger, examples, train

from trainlib.core.config import TrainConfig
from trainlib.core.optimizers import SNOO, Muon, Updater
from trainlib.core.reporting import read_log
from trainlib.core.state import Training
from trainlib.core.trainer import update

OPTIMIZERS = ["adamw", "adamw8bit", "paged_adamw8bit", "muon"]


@pytest.mark.parametrize("snoo_every", [0, 3])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_each_optimizer_learns(tmp_path, optimizer, snoo_every):
    train(tmp_path, optimizer=optimizer, snoo_every=snoo_every, total_steps=40, lr=0.03)
    losses = read_log(tmp_path / "eval_log.csv")["val_loss"]
    assert losses[-1] < losses[0] / 10


def muon_step(gradient, **group):
    weight = torch.zeros_like(gradient, requires_grad=True)
    weight.grad = gradient
    Muon([{"params": [weight], **group}], lr=1.0).step()
    return weight.detach()


def test_muon_treats_stacked_experts_one_by_one():
    stack = torch.randn(3, 8, 16) * torch.tensor([1.0, 100.0, 0.0])[:, None, None]
    torch.testing.assert_close(muon_step(stack), torch.stack([muon_step(one) for one in stack]))


def test_muon_treats_a_convolution_as_one_matrix():
    kernel = torch.randn(8, 4, 3, 3)
    torch.testing.assert_close(
        muon_step(kernel, flatten=True).flatten(1), muon_step(kernel.flatten(1))
    )
    muon = Updater(nn.Conv1d(4, 8, 3), TrainConfig(optimizer="muon")).optimizers[-1]
    assert [len(group["params"]) for group in muon.param_groups if group["flatten"]] == [1]


def test_snoo_equals_nesterov_sgd_on_slow_minus_fast():
    fast, slow = torch.zeros(5), torch.zeros(5, requires_grad=True)
    snoo = SNOO({"w": fast}, every=2, lr=0.7, momentum=0.6)
    reference = torch.optim.SGD([slow], lr=0.7, momentum=0.6, nesterov=True)
    for number in range(1, 9):
        fast += torch.randn(5)
        slow.grad = slow.detach() - fast
        snoo.update(number)
        if number % 2 == 0:
            reference.step()
            torch.testing.assert_close(fast, slow.detach())


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_forgotten_row_has_no_momentum(optimizer):
    task = Tagger()
    settings = {"weight_decay": 0, "snoo_every": 2, "ema_decay": 0.9, "total_steps": 9}
    training = Training(
        task, TrainConfig(device="cpu", optimizer=optimizer, **settings), examples(), None
    )
    update(training)
    weight = task.model[1][0].weight
    weight.data[5] = 7.0
    training.updater.forget(weight, 5)
    before = weight.detach().clone()
    weight.grad.zero_()
    training.updater.step()
    assert (weight[5] == 7).all()
    assert (training.updater.ema.average["1.0.weight"][5] == 7).all()
    assert not torch.equal(weight[4], before[4])
