"""`fit` continues a run only with the task and the data that it began with."""

import shutil
from functools import partial

import datasets
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from own_worker import Tempered, f1, run
from torch import nn
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from toy import At, Tagger, flat, train

from trainlib import Loss, Supervised
from trainlib.core.errors import Stopped, UserError
from trainlib.core.files import read_json


class Net(nn.Module):
    def __init__(self, scale=1.0):
        super().__init__()
        self.layer, self.scale, self.calls = nn.Linear(4, 3), scale, 0

    def forward(self, inputs):
        self.calls += 1
        return self.scale * self.layer(inputs).relu()


def edited_net():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 3)

        def forward(self, inputs):
            return self.layer(inputs).tanh()

    return Net()


def layers(middle=nn.ReLU):
    return nn.Sequential(nn.Linear(4, 8), middle(), nn.Linear(8, 3))


def smoothed(share):
    return lambda outputs, targets: F.cross_entropy(outputs, targets, label_smoothing=share)


def weighted(weight):
    return partial(F.cross_entropy, weight=torch.tensor([1.0, 1.0, weight]))


def task_of(model=layers, criterion=nn.CrossEntropyLoss):
    return lambda: Supervised(model(), criterion())


CHANGES = {
    "model.1 was ReLU and is now Tanh": (task_of(), task_of(partial(layers, nn.Tanh))),
    "model.1.p was 0.5 and is now 0.1": (
        task_of(partial(layers, nn.Dropout)),
        task_of(partial(layers, partial(nn.Dropout, 0.1))),
    ),
    "model.scale was 1.0 and is now 2.0": (task_of(Net), task_of(partial(Net, 2.0))),
    "the code of model has changed": (task_of(Net), task_of(edited_net)),
    "label_smoothing was 0.0 and is now 0.3": (
        task_of(),
        task_of(criterion=partial(nn.CrossEntropyLoss, label_smoothing=0.3)),
    ),
    "criterion.weight was None and is now": (
        task_of(),
        task_of(criterion=partial(nn.CrossEntropyLoss, torch.ones(3))),
    ),
    r"weight was \[1, 1, 2\] and is now \[1, 1, 9\]": (
        task_of(criterion=partial(weighted, 2)),
        task_of(criterion=partial(weighted, 9)),
    ),
    "share was 0.1 and is now 0.2": (
        task_of(criterion=partial(smoothed, 0.1)),
        task_of(criterion=partial(smoothed, 0.2)),
    ),
}


@pytest.mark.parametrize("stopped", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_another_task_is_refused_by_name_and_the_same_one_continues(tmp_path, change, stopped):
    same, other = CHANGES[change]
    first = same()
    if stopped:
        with pytest.raises(Stopped):
            run(tmp_path, first, reporters=[At(3)])
    else:
        run(tmp_path, first)
    refused, record = other(), (tmp_path / "config.json").read_bytes()
    before = flat(refused)
    with pytest.raises(UserError, match=change):
        run(tmp_path, refused)
    assert torch.equal(flat(refused), before) and (tmp_path / "config.json").read_bytes() == record
    for task in (same(), first, same()):
        assert run(tmp_path, task)["total_steps"] == 7


def test_resume_accepts_mended_code_but_no_other_layer(tmp_path, capsys):
    longer = {"resume": tmp_path, "total_steps": 9}
    run(tmp_path, task_of(Net)())
    with pytest.raises(UserError, match=r"model\.scale"):
        run(tmp_path, task_of(partial(Net, 2.0))(), **longer)
    assert run(tmp_path, task_of(edited_net)(), **longer)["total_steps"] == 9
    assert "the code of model has changed" in capsys.readouterr().out


def test_a_finished_run_is_not_handed_to_a_task_with_another_loss(tmp_path):
    class Doubled(Tagger):
        def loss(self, batch):
            return Loss(2 * super().loss(batch).total)

    train(tmp_path)
    with pytest.raises(UserError, match="the code of the task has changed"):
        train(tmp_path, Doubled())


def test_a_transformers_model_is_told_from_one_with_other_settings(tmp_path):
    def bert(**changes):
        sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1}
        config = hf.BertConfig(vocab_size=9, num_attention_heads=1, **sizes | changes)
        return Supervised(hf.BertForSequenceClassification(config))

    data = [{"input_ids": [n % 9, 1], "labels": n % 2} for n in range(12)]
    first = bert()
    for task in (first, first, bert()):
        assert run(tmp_path, task, data, total_steps=2)["step"] == 2
    for changes in ({"hidden_act": "relu"}, {"hidden_dropout_prob": 0.3}):
        with pytest.raises(UserError, match="another task"):
            run(tmp_path, bert(**changes), data, total_steps=2)


def test_a_new_or_changed_metric_is_measured_on_a_finished_run(tmp_path):
    def with_metrics(**metrics):
        return run(tmp_path, Supervised(layers(), nn.CrossEntropyLoss(), metrics))

    first = with_metrics(f1=f1)
    assert with_metrics(f1=f1) == first
    assert with_metrics(f1=f1, count=lambda _, targets: len(targets)) == first | {"count": 13}
    assert with_metrics(count=lambda outputs, _: outputs.numel())["count"] == 39
    assert read_json(tmp_path / "summary.json")["count"] == 39


def test_a_run_whose_checkpoints_are_gone_gives_its_export_or_says_that_it_cannot(tmp_path):
    first, again = (Supervised(layers(), Tempered()) for _ in range(2))
    run(tmp_path, first)
    shutil.rmtree(tmp_path / "checkpoints")
    run(tmp_path, again)
    assert torch.equal(flat(again), flat(first)) and again.criterion.t == first.criterion.t
    shutil.rmtree(tmp_path / "export")
    with pytest.raises(UserError, match="checkpoint is gone"):
        run(tmp_path, again)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_unusual_modules_and_criteria_are_outlined(tmp_path):
    class Called:
        def __init__(self, scale):
            self.scale, self.kinds, self.loop = scale, [np.float32, Net], []
            self.loop.append(self.loop)

        @torch.autocast("cpu", enabled=False)
        def __call__(self, outputs, targets):
            return self.scale * F.cross_entropy(outputs, targets)

    for _ in range(2):
        assert run(tmp_path, Supervised(torch.jit.script(layers()), Called(1)))["step"] == 7
    with pytest.raises(UserError, match=r"criterion\.scale was 1 and is now 2"):
        run(tmp_path, Supervised(torch.jit.script(layers()), Called(2)))


class Held(torch.utils.data.Dataset):
    def __init__(self, points, labels):
        self.points, self.labels, self.cache = points.numpy(), labels.tolist(), {}

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.cache.setdefault(index, (self.points[index], self.labels[index]))


class Encoded(torch.utils.data.Dataset):
    def __init__(self, points, labels):
        self.encodings = hf.BatchEncoding({"x": points.tolist(), "label": labels.tolist()})

    def __len__(self):
        return len(self.encodings["x"])

    def __getitem__(self, index):
        return {name: column[index] for name, column in self.encodings.items()}


IN_MEMORY = {
    "list": lambda x, y: list(zip(x, y.tolist(), strict=True)),
    "dictionaries": lambda x, y: [{"x": a.tolist(), "label": b} for a, b in zip(x, y, strict=True)],
    "tensors": TensorDataset,
    "subset": lambda x, y: Subset(TensorDataset(x, y), range(190)),
    "joined": lambda x, y: ConcatDataset([TensorDataset(x, y)] * 2),
    "arrow": lambda x, y: datasets.Dataset.from_dict({"x": x.tolist(), "label": y.tolist()}),
    "own class": Held,
    "own class of encodings": Encoded,
}


@pytest.mark.parametrize("kind", IN_MEMORY)
def test_one_changed_item_in_memory_is_refused(tmp_path, capsys, kind):
    points, labels, make = torch.randn(200, 4), torch.arange(200) % 3, IN_MEMORY[kind]
    reversed_row, flipped = points.clone(), labels.clone()
    reversed_row[1], flipped[1] = points[1].flip(0), 0
    longer, task, same = {"resume": tmp_path, "total_steps": 9}, task_of(), make(points, labels)
    run(tmp_path, task(), same, same)
    for other in (make(reversed_row, labels), make(points, flipped)):
        for sets in ((other, same), (same, other)):
            with pytest.raises(UserError, match="is not what"):
                run(tmp_path, task(), *sets, **longer)
    for data in (same, make(points.clone(), labels.clone())):
        assert run(tmp_path, task(), data, data, **longer)["total_steps"] == 9
    assert ("32 of its" in capsys.readouterr().out) == kind.startswith("own class")


def test_data_on_disk_is_sampled_and_may_move_and_the_run_says_so(tmp_path, capsys):
    read = set()

    class Files:
        def __init__(self, folder):
            self.files = [str(folder / f"{n}.npy") for n in range(100)]

        def __len__(self):
            return len(self.files)

        def __getitem__(self, index):
            read.add(index)
            return np.load(self.files[index]), index % 3

    (tmp_path / "here").mkdir()
    for file in Files(tmp_path / "here").files:
        np.save(file, torch.randn(4).numpy())
    run(tmp_path / "run", task_of()(), Files(tmp_path / "here"))
    read.clear()
    run(tmp_path / "run", task_of()(), Files((tmp_path / "here").rename(tmp_path / "there")))
    assert len(read) == 32 and "32 of its 100 items" in capsys.readouterr().out


def test_a_finished_run_measures_no_more_than_a_batch_at_once(tmp_path):
    def task():
        return Supervised(layers(), nn.CrossEntropyLoss(), [f1])

    run(tmp_path, task(), batch_size=4, accumulate_steps=5)
    again, sizes = task(), []
    again.model.register_forward_hook(lambda _, inputs, __: sizes.append(len(inputs[0])))
    run(tmp_path, again, batch_size=4, accumulate_steps=5)
    assert sizes[-4:] == [4, 4, 4, 1]
