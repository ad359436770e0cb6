"""`fit` with the user's own optimizer, scheduler, sampler, stream and reporters; and `predict`."""

import shutil
from itertools import chain, islice, repeat
from random import Random

import datasets
import pytest
import torch
import torch.nn.functional as F
from own_worker import KINDS, Augmented, Flowing, classifier, everything, logs, network
from torch import nn, optim
from torch.optim import lr_scheduler as rates
from torch.utils import data as loading
from torch.utils.data import DataLoader, TensorDataset
from toy import At

from trainlib import (
    Reporter,
    ResolutionSampler,
    Stopped,
    Supervised,
    TrainConfig,
    UserError,
    fit,
    predict,
)
from trainlib.core.reporting import read_log

X = torch.randn(23, 4, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)
DATA = TensorDataset(X, Y)


def train(folder, data=DATA, val=None, reporters=(), model=None, settings=(), **given):
    settings = {"total_steps": 9, "progress": False, "device": "cpu"} | dict(settings)
    task = Supervised(model or network(), nn.CrossEntropyLoss())
    fit(task, TrainConfig(save_dir=folder, **settings), data, val, reporters, **given)
    return task.model


def seeded():
    return torch.Generator().manual_seed(3)


def groups(model):
    return [{"params": model[0].parameters(), "lr": 0.01}, {"params": model[2].parameters()}]


class Listed(loading.IterableDataset):
    def __iter__(self):
        return iter(DATA)


OPTIMIZERS = [
    lambda model: optim.SGD(groups(model), 0.1, momentum=0.9, nesterov=True),
    lambda model: optim.Adam(groups(model), 0.03, weight_decay=0.1, amsgrad=True),
    lambda model: optim.RMSprop(model.parameters(), momentum=0.5),
    lambda model: optim.NAdam(model[2].parameters()),
]
SCHEDULERS = [
    None,
    lambda optimizer, updates: rates.OneCycleLR(optimizer, 0.1, updates),
    lambda optimizer, updates: rates.MultiStepLR(optimizer, [2, 5]),
    lambda optimizer, updates: rates.LambdaLR(optimizer, lambda step: 1 - step / updates),
    lambda optimizer, updates: rates.SequentialLR(
        optimizer, [rates.LinearLR(optimizer), rates.CosineAnnealingLR(optimizer, updates)], [3]
    ),
]
LOADERS = [
    lambda: DataLoader(DATA, 5),
    lambda: DataLoader(DATA, 7, shuffle=True, generator=seeded(), drop_last=True),
    lambda: DataLoader(DATA, 6, sampler=loading.WeightedRandomSampler(Y + 1, 20, True, seeded())),
    lambda: DataLoader(DATA, batch_sampler=ResolutionSampler([(8, 8 + 8 * y) for y in Y], 4)),
    lambda: DataLoader(DATA, batch_sampler=[[0, 5], [3], [1, 2, 4]]),
    lambda: DataLoader(Listed(), 5),
]


@pytest.mark.parametrize("seed", range(18))
def test_the_weights_and_the_logged_rates_are_a_plain_loops_also_after_a_stop(tmp_path, seed):
    random = Random(seed)
    make, schedule = random.choice(OPTIMIZERS), SCHEDULERS[seed % 5]
    loader = LOADERS[seed % 6]
    model = network()
    optimizer = make(model)
    scheduler = schedule and schedule(optimizer, 9)
    used = []
    for x, y in islice(chain.from_iterable(repeat(loader())), 9):
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        used.append(optimizer.param_groups[-1]["lr"])
        optimizer.step()
        if scheduler:
            scheduler.step()

    given = {"optimizer": make, "scheduler": schedule}
    given["settings"] = {"micro_batch_size": random.choice([None, 2])}
    with pytest.raises(Stopped):
        train(tmp_path, loader(), reporters=[At(random.randint(1, 8))], **given)
    torch.testing.assert_close(train(tmp_path, loader(), **given).state_dict(), model.state_dict())
    log = read_log(tmp_path / "train_log.csv")
    assert log.get("lr_2", log["lr"]) == pytest.approx(used)


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_ends_the_same_from_any_checkpoint(tmp_path, kind):
    whole = tmp_path / "whole"

    class Copying(Reporter):  # what a kill would leave, at each point where a run can be saved
        def update(self, row, pace):
            shutil.copytree(whole, tmp_path / f"killed {row['step']}")

        def evaluation(self, row):
            shutil.copytree(whole, tmp_path / f"killed in evaluation {row['step']}")

    everything(whole, kind, [Copying()], save_every=1)
    for step in (2, 3, 4, 6):
        with pytest.raises(Stopped):
            everything(tmp_path / f"stopped {step}", kind, [At(step)], save_every=0)
    late = everything(tmp_path / "by the clock", kind, [At(5, lambda: 0)], save_minutes=1e-9)
    assert late["total_steps"] == (8 if kind == "steering" else 10)
    for run in set(tmp_path.iterdir()) - {whole}:
        everything(run, kind)
        assert logs(run) == logs(whole), run.name
        files = (folder / "export/model.safetensors" for folder in (run, whole))
        assert len({file.read_bytes() for file in files}) == 1, run.name


@pytest.mark.parametrize("kind", ["plateau", "steering"])
def test_an_evaluation_that_was_acted_on_before_the_checkpoint_is_not_acted_on_again(
    tmp_path, kind
):
    class Failing(Reporter):
        def evaluation(self, row):
            assert row["step"] != 4

    everything(tmp_path / "whole", kind)
    with pytest.raises(AssertionError):
        everything(tmp_path / "broken", kind, [Failing()])
    everything(tmp_path / "broken", kind)
    assert logs(tmp_path / "broken") == logs(tmp_path / "whole")


def test_a_reporter_unfreezes_adds_columns_and_stops(tmp_path):
    summary = everything(tmp_path, "steering")
    assert summary["stopped_early"] and everything(tmp_path, "steering") == summary
    log, evaluations = (read_log(tmp_path / f"{part}_log.csv") for part in ("train", "eval"))
    assert log["twice"] == [2 * loss for loss in log["batch_loss"]]
    assert log["epoch"][2::3] == [1, 2] and log["lr_2"][3:] == [0.01] * 5
    assert evaluations["seen"] == [1, 2, 3, 4, 5] and evaluations["step"] == [0, 2, 4, 6, 8]


@pytest.mark.parametrize(("hook", "end"), [("on_start", 1), ("on_update", 1), ("on_epoch", 5)])
def test_a_reporter_can_stop_a_run_with_no_hold_out(tmp_path, hook, end):
    stopping = type("Stopping", (Reporter,), {hook: lambda _, run: run.stop()})()
    train(tmp_path, DataLoader(DATA, 5), reporters=[stopping])
    assert read_log(tmp_path / "train_log.csv")["step"][-1] == end
    assert (tmp_path / "export/model.safetensors").exists()


def test_the_rate_falls_on_a_plateau(tmp_path):
    everything(tmp_path, "plateau")
    assert read_log(tmp_path / "train_log.csv")["lr"] == pytest.approx([0.1] * 6 + [0.01] * 4)


def test_a_named_schedule_scales_each_group_and_a_scheduler_drives_the_usual_optimizer(tmp_path):
    train(tmp_path / "a", optimizer=OPTIMIZERS[0], settings={"schedule": "cosine"})
    log = read_log(tmp_path / "a/train_log.csv")
    assert (log["lr"][4], log["lr_2"][4]) == pytest.approx((0.005, 0.05))
    train(tmp_path / "b", scheduler=SCHEDULERS[2], settings={"lr": 0.5})
    assert read_log(tmp_path / "b/train_log.csv")["lr"][1:3] == pytest.approx([0.5, 0.05])


def test_the_same_objects_continue_in_one_process_and_other_ones_are_refused(tmp_path):
    model = network()
    optimizer = OPTIMIZERS[0](model)
    same = {"model": model, "optimizer": optimizer, "scheduler": SCHEDULERS[1](optimizer, 9)}
    loader = LOADERS[1]()
    with pytest.raises(Stopped):
        train(tmp_path / "a", loader, reporters=[At(4)], **same)
    train(tmp_path / "a", loader, **same)
    fresh = {"optimizer": OPTIMIZERS[0], "scheduler": SCHEDULERS[1]}
    assert torch.equal(train(tmp_path / "b", loader, **fresh)[0].weight, model[0].weight)
    for other in (
        {"optimizer": OPTIMIZERS[1]},
        {"scheduler": None},
        {"scheduler": lambda optimizer, updates: rates.OneCycleLR(optimizer, 0.2, updates)},
        {"data": DataLoader(DATA, 7, drop_last=True)},
    ):
        with pytest.raises(UserError, match="another task"):
            train(tmp_path / "b", **{"data": loader} | fresh | other)


class Unsavable(Reporter):
    def state_dict(self):
        return {"random": Random()}


def plateau(optimizer, updates):
    return rates.ReduceLROnPlateau(optimizer)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"optimizer": OPTIMIZERS[0], "settings": {"lr": 1e-3}}, "decides lr"),
        ({"scheduler": SCHEDULERS[1], "settings": {"schedule": "cosine"}}, "decides schedule"),
        ({"optimizer": lambda model: optim.LBFGS(model.parameters())}, "needs a closure"),
        ({"optimizer": optim.SGD}, "is a class"),
        ({"optimizer": optim.SGD(network().parameters())}, "did not begin with"),
        ({"scheduler": lambda optimizer, _: rates.OneCycleLR(optimizer, 1, 8)}, "ends before"),
        ({"scheduler": plateau}, "held-out data"),
        ({"scheduler": plateau, "settings": {"best_by": "max:f1"}}, "mode is not"),
        ({"data": DataLoader(DATA, 5), "settings": {"batch_size": 32}}, "batches of 5"),
        ({"data": DataLoader(DATA, 5), "sampler": range(3)}, "sampler beside it"),
        ({"data": DataLoader(DATA, None)}, "batch_size=None"),
        ({"sampler": loading.DistributedSampler(DATA, 2, 0)}, "DistributedSampler"),
        ({"sampler": [[0, 1]], "settings": {"accumulate_steps": 2}}, "accumulate_steps"),
        ({"sampler": []}, "gave no batch"),
        ({"data": Listed(), "settings": {"total_steps": None}}, "total_steps"),
        ({"data": Listed(), "sampler": range(3)}, "with a sampler"),
        ({"reporters": [Unsavable()]}, "Unsavable cannot go into a checkpoint"),
    ],
)
def test_what_cannot_be_exact_is_refused_before_training(tmp_path, given, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path, **given)
    assert not (tmp_path / "config.json").exists()


def test_pictures_of_several_sizes_train_and_are_evaluated(tmp_path):
    sizes = [(8, 8 + 4 * (n % 3)) for n in range(20)]
    data = [(torch.full((1, *size), n / 20), n % 3) for n, size in enumerate(sizes)]
    model = nn.Sequential(nn.Conv2d(1, 3, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    train(tmp_path, data, data, model=model, sampler=ResolutionSampler(sizes, 4), num_workers=1)
    loss = F.cross_entropy(predict(model, data, batch_size=1), torch.arange(20) % 3)
    assert read_log(tmp_path / "eval_log.csv")["val_loss"][-1] == pytest.approx(loss.item())


def test_a_held_out_loader_gives_only_the_examples_that_its_sampler_picks(tmp_path):
    held = DataLoader(DATA, 4, sampler=loading.SubsetRandomSampler(range(17, 23)), drop_last=True)
    model = train(tmp_path, val=held, sampler=loading.SubsetRandomSampler(range(17)))
    loss = F.cross_entropy(model(X[17:]), Y[17:]).item()
    assert read_log(tmp_path / "eval_log.csv")["val_loss"][-1] == pytest.approx(loss)


def test_a_shuffled_stream_of_datasets_continues_at_the_same_example(tmp_path):
    def run(name, reporters=()):
        table = datasets.Dataset.from_dict({"input": X.tolist(), "label": Y.tolist()})
        stream = table.to_iterable_dataset(3).shuffle(seed=0, buffer_size=10)
        train(tmp_path / name, stream, stream, reporters, settings={"batch_size": 4})
        return logs(tmp_path / name)

    with pytest.raises(Stopped):
        run("stopped", [At(7)])
    assert run("stopped") == run("whole")


def test_a_stream_that_fails_loses_no_update(tmp_path):
    class Failing(Flowing):
        limit = 12

        def __iter__(self):
            for number, item in enumerate(super().__iter__()):
                if number == Failing.limit:
                    raise ConnectionError
                yield item

    with pytest.raises(ConnectionError):
        train(tmp_path / "failed", DataLoader(Failing(), 4))
    assert (tmp_path / "failed/checkpoints/step_000003").exists()
    Failing.limit = None
    models = [train(tmp_path / name, DataLoader(Failing(), 4)) for name in ("failed", "whole")]
    assert torch.equal(models[0][0].weight, models[1][0].weight)


def test_a_sparse_embedding_trains(tmp_path):
    torch.manual_seed(0)
    model = nn.Embedding(3, 3, sparse=True)
    optimizer = optim.SparseAdam(model.parameters(), 0.5)
    train(tmp_path, TensorDataset(Y, Y), model=model, optimizer=optimizer)
    assert model.weight.argmax(1).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "data",
    [X, X.numpy(), DATA, Listed(), DataLoader(DATA, 4, shuffle=True), [{"x": x} for x in X]],
    ids=lambda data: type(data).__name__,
)
def test_predictions_come_in_order_without_dropout_and_leave_the_modes(data):
    task = classifier(nn.Dropout())
    outputs = predict(task, data, batch_size=5, progress=False)
    assert task.model[1].training and not outputs.requires_grad
    torch.testing.assert_close(outputs, task.model.eval()(X))


def test_predictions_keep_the_form_of_the_answer_and_are_padded():
    class Twice(nn.Module):
        def forward(self, x):
            return {"same": x, "sums": (x.sum(1), None)}

    def pad(items):
        return nn.utils.rnn.pad_sequence(items, batch_first=True)

    found = predict(Twice(), [torch.ones(n) for n in (1, 2, 3)], pad, batch_size=2)
    assert torch.equal(found["same"], torch.ones(3, 3).tril())
    assert found["sums"][0].tolist() == [1, 2, 3]
    assert torch.equal(predict(network(), Augmented()), predict(network(), Augmented()))
