"""One update, and the loop around it."""

import math

import pytest
import torch
from torch import nn
from toy import At, Tagger, examples, flat, train

from trainlib import Loss, Supervised, Task, Tensors
from trainlib.core.config import TrainConfig
from trainlib.core.errors import UserError
from trainlib.core.reporting import Reporter, read_log
from trainlib.core.state import Training
from trainlib.core.trainer import fit, update


def log(folder):
    return read_log(folder / "train_log.csv")


def one_update(task, data, size, **settings):
    training = Training(task, TrainConfig(device="cpu", grad_clip=0, **settings), data, None)
    training.passes.size = size
    row, _ = update(training)
    return row, torch.cat([weight.grad.flatten() for weight in task.model.parameters()])


def test_micro_batches_are_weighted_by_their_targets():
    class Counted(Tensors):
        def targets(self, rows):
            return int(self.tensors["count"][rows.indices].sum())

    class Given(Task):
        def __init__(self):
            self.model = nn.Linear(1, 1, bias=False)
            nn.init.ones_(self.model.weight)

        def loss(self, batch):
            return Loss((self.model.weight[0] * batch["each"] * batch["count"]).sum())

    data = Counted(each=torch.tensor([4.0, 0.0]), count=torch.tensor([1, 3]))
    row, gradient = one_update(Given(), data, size=1, batch_size=2)
    assert row["batch_loss"] == 1.0
    assert gradient.item() == 1.0


def test_an_update_of_16_equals_4_micro_batches_of_4():
    whole, whole_gradient = one_update(Tagger(), examples(16), 16, batch_size=16)
    task = Tagger()
    pieces, gradient = one_update(task, examples(16), 4, batch_size=4, accumulate_steps=4)
    assert task.sizes == [4] * 4
    assert pieces["batch_loss"] == pytest.approx(whole["batch_loss"], rel=1e-6)
    torch.testing.assert_close(gradient, whole_gradient)


def test_the_short_last_batch_is_trained_on_and_weighted_by_its_count(tmp_path):
    task = Supervised(nn.Linear(1, 1, bias=False), nn.functional.mse_loss)
    data = Tensors(inputs=torch.zeros(5, 1), targets=torch.full((5, 1), 2.0))
    fit(task, TrainConfig(save_dir=tmp_path, epochs=1, batch_size=4, progress=False), data)
    assert log(tmp_path)["batch_loss"] == [4.0, 4.0]


def test_the_logged_rate_is_the_one_used():
    task = Tagger()
    before = flat(task)
    row, _ = one_update(
        task, examples(), 32, lr=0.1, warmup_steps=9, total_steps=20, weight_decay=0
    )
    assert row["lr"] == pytest.approx(0.01)
    # Adam's first step moves each weight by the rate.
    assert (flat(task) - before).abs().max() == pytest.approx(0.01, rel=1e-3)


def test_small_updates_are_not_rounded_away_in_bf16(tmp_path):
    model = nn.Linear(1, 1, bias=False).bfloat16()
    nn.init.ones_(model.weight)
    task = Supervised(model, lambda output, targets, reduction: output.float())
    settings = {"lr": 1e-4, "schedule": "constant", "weight_decay": 0, "precision": "bf16"}
    config = TrainConfig(save_dir=tmp_path, total_steps=1000, progress=False, **settings)
    fit(task, config, Tensors(inputs=torch.ones(1, 1), targets=torch.ones(1, 1)))
    assert model.weight.item() == pytest.approx(0.9, abs=1e-3)


class Poisoned(Tagger):
    poison = None

    def loss(self, batch):
        loss = super().loss(batch)
        if self.poison == "gradient":
            return Loss(loss.total + (self.model[0].weight * 0).sum().sqrt())
        return Loss(loss.total * math.nan) if self.poison and self.model.training else loss


@pytest.mark.parametrize("poison", ["loss", "gradient"])
def test_a_non_finite_update_is_skipped_and_counted(tmp_path, poison):
    task, seen = Poisoned(), []
    reporters = [
        At(2, lambda: (seen.append(flat(task)), setattr(task, "poison", poison))),
        At(3, lambda: (seen.append(flat(task)), setattr(task, "poison", None))),
    ]
    train(tmp_path, task, reporters)
    assert torch.equal(*seen)
    assert log(tmp_path)["skipped"] == [0, 0, 1, 1, 1, 1, 1, 1]
    assert task.summary["updates_skipped"] == 1
    assert math.isfinite(log(tmp_path)["avg_loss"][-1])


def test_a_streak_of_non_finite_updates_ends_the_run(tmp_path):
    task = Poisoned()
    task.poison = "loss"
    with pytest.raises(UserError, match="last 3 updates"):
        train(tmp_path, task, max_skipped=3)


def test_a_skipped_update_leaves_batch_norm_clean(tmp_path):
    model = nn.Sequential(nn.Linear(1, 2), nn.BatchNorm1d(2), nn.Linear(2, 1))
    inputs = torch.randn(8, 1)
    inputs[3] = math.nan
    config = TrainConfig(save_dir=tmp_path, epochs=2, batch_size=4, progress=False)
    fit(Supervised(model, nn.functional.mse_loss), config, Tensors(inputs=inputs, targets=inputs))
    assert model[1].running_mean.isfinite().all()
    assert model[1].num_batches_tracked == 2


def test_clipping_bounds_the_gradient():
    task = Tagger()
    row, _ = update(Training(task, TrainConfig(device="cpu", grad_clip=0.01), examples(), None))
    norm = torch.cat([weight.grad.flatten() for weight in task.model.parameters()]).norm()
    assert row["grad_norm"] > 0.1
    assert norm == pytest.approx(0.01, rel=1e-3)


def test_gradient_checkpointing_recomputes_and_changes_nothing(tmp_path):
    tasks, calls = [Tagger(dropout=0.2), Tagger(dropout=0.2)], [[], []]
    for number, task in enumerate(tasks):
        task.model[1][0].register_forward_hook(lambda *_, n=number: calls[n].append(1))
        train(tmp_path / str(number), task, gradient_checkpointing=bool(number))
    assert torch.equal(*map(flat, tasks))
    assert len(calls[1]) > len(calls[0])


def test_the_average_is_exported_and_does_not_steer(tmp_path):
    plain, averaged = train(tmp_path / "a"), train(tmp_path / "b", ema_decay=0.9)
    assert log(tmp_path / "a") == log(tmp_path / "b")
    assert not torch.equal(flat(plain), flat(averaged))


def test_previews_and_reporters_leave_no_mark(tmp_path):
    class Previewing(Tagger):
        def preview(self, stem):
            assert not self.model.training
            torch.rand(9)
            return []

    class Meddling(Reporter):
        def update(self, row, pace):
            row["step"] = 99

    busy = train(tmp_path / "a", Previewing(dropout=0.3), [Meddling()], eval_every=1)
    quiet = train(tmp_path / "b", Tagger(dropout=0.3), eval_every=100)
    assert torch.equal(flat(busy), flat(quiet))
    assert log(tmp_path / "a") == log(tmp_path / "b")


def test_the_logs_start_with_the_promised_columns(tmp_path):
    train(tmp_path, eval_every=4)
    columns = log(tmp_path)
    assert list(columns)[:4] == ["step", "batch_loss", "avg_loss", "lr"]
    assert columns["avg_loss"][-1] == pytest.approx(sum(columns["batch_loss"]) / 8)
    assert read_log(tmp_path / "eval_log.csv")["step"] == [0, 4, 8]


def test_targets_that_would_broadcast_and_a_second_weight_are_refused(tmp_path):
    task, inputs = Supervised(nn.Linear(1, 1), nn.functional.mse_loss), torch.ones(4, 1)
    config = TrainConfig(save_dir=tmp_path, progress=False)
    with pytest.raises(UserError, match="Reshape the targets"):
        fit(task, config, Tensors(inputs=inputs.numpy(), targets=inputs[:, 0]))
    with pytest.raises(UserError, match="another name"):
        fit(task, config, Tensors(inputs=inputs, targets=inputs, weight=inputs))
