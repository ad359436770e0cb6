"""`fit` on CUDA: on a GPU, or on the stand-in of test_second_device.py."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from own_worker import OwnLoss, Tempered, Thawing, network
from torch import nn
from torch.utils.data import TensorDataset
from toy import flat

from trainlib import Supervised, TrainConfig, fit
from trainlib.core.errors import UserError
from trainlib.core.reporting import read_log

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")

POINTS = torch.randn(28, 4, generator=torch.Generator().manual_seed(0))
LABELS = POINTS[:, :3].argmax(1)


def losses(folder, task, data=None, num_workers=0, **changes):
    settings = {"total_steps": 12, "batch_size": 10, "lr": 0.01, "device": "cuda"} | changes
    config = TrainConfig(save_dir=folder, progress=False, eval_every=100, **settings)
    data = data or TensorDataset(POINTS, LABELS)
    fit(task, config, data, data, num_workers=num_workers)
    return read_log(folder / "train_log.csv")["batch_loss"]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("criterion", [nn.BCELoss(), F.binary_cross_entropy], ids=["module", "F"])
def test_the_criterion_runs_in_fp32(tmp_path, criterion, precision):
    model, targets = nn.Sequential(network(), nn.Sigmoid()), F.one_hot(LABELS).float()
    expected = criterion(model(POINTS), targets).item()
    task, data = Supervised(model, criterion), TensorDataset(POINTS, targets)
    found = losses(tmp_path, task, data, precision=precision, batch_size=28)
    assert found[0] == pytest.approx(expected, abs=0.01) and found[-1] < found[0]


def test_bce_within_a_model_is_explained(tmp_path):
    class Own(OwnLoss):
        def forward(self, points, labels):
            return F.binary_cross_entropy(self.layers(points)[:, 0].sigmoid(), (labels > 0).float())

    with pytest.raises(UserError, match="BCEWithLogitsLoss"):
        losses(tmp_path, Supervised(Own()))


@pytest.mark.parametrize("workers", [0, 1])
def test_data_on_the_card_trains_as_data_on_the_host(tmp_path, workers):
    def trained(name, data):
        return losses(tmp_path / name, Supervised(network(), nn.CrossEntropyLoss()), data, workers)

    expected = pytest.approx(trained("host", TensorDataset(POINTS, LABELS)), abs=1e-3)
    assert trained("tensors", TensorDataset(POINTS.cuda(), LABELS.cuda())) == expected
    assert trained("list", list(zip(POINTS.cuda(), LABELS.tolist(), strict=True))) == expected


def test_noise_that_is_drawn_on_the_card_repeats(tmp_path, capsys):
    class Noisy(TensorDataset):
        def __getitem__(self, index):
            point, label = super().__getitem__(index)
            return point + 0.1 * torch.randn_like(point), label

    data = Noisy(POINTS.cuda(), LABELS.cuda())
    one, other = (losses(tmp_path / n, Supervised(network(), F.cross_entropy), data) for n in "ab")
    assert (
        one == pytest.approx(other, abs=1e-4) and "will not repeat" not in capsys.readouterr().out
    )


TASKS = {
    "function": lambda: Supervised(network(), lambda o, t: F.cross_entropy(o, t)),
    "class weights": lambda: Supervised(
        network(), partial(F.cross_entropy, weight=torch.tensor([1.0, 2.0, 5.0]))
    ),
    "parameter": lambda: Supervised(network(), Tempered()),
    "own loss": lambda: Supervised(OwnLoss()),
    "batch norm": lambda: Supervised(
        network(nn.BatchNorm1d(8, affine=False)), nn.CrossEntropyLoss()
    ),
    "thawing": Thawing,
}


@pytest.mark.parametrize("name", TASKS)
def test_a_task_is_recorded_and_replays_what_it_would_compute(tmp_path, capsys, name):
    plain, passes = TASKS[name](), []
    replayed = copy.deepcopy(plain)
    replayed.model.register_forward_hook(lambda model, *_: passes.extend([1] * model.training))
    settings = {"total_steps": 24, "precision": "fp32", "eps": 1e-3}
    expected = losses(tmp_path / "a", plain, **settings)
    found = losses(tmp_path / "b", replayed, cuda_graphs=True, **settings)
    assert "cuda_graphs" not in capsys.readouterr().out and len(passes) < 15
    assert found == pytest.approx(expected, abs=5e-3)
    torch.testing.assert_close(flat(replayed), flat(plain), atol=5e-3, rtol=0)
