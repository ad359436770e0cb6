"""`fit` on a PyTorch data set as it is."""

import copy
import multiprocessing
import os
import random
import signal
import sys
import time

import datasets
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from own_worker import (
    Augmented,
    assert_close_logs,
    classifier,
    logs,
    network,
    run,
)
from torch import nn
from torch.utils.data import TensorDataset
from toy import At, Tagger, examples, flat

from trainlib import Supervised, Tensors, TrainConfig, fit
from trainlib.core.datasets import as_examples
from trainlib.core.errors import Stopped, UserError
from trainlib.core.files import read_json, write_json
from trainlib.core.reporting import read_log
from trainlib.core.samplers import Rows

forks = pytest.mark.skipif(sys.platform != "linux", reason="its data set cannot be pickled")


@pytest.mark.parametrize(("before", "after"), [(0, 0), (2, 1), (1, 0)])
def test_augmented_data_resumes_exactly_with_any_workers(tmp_path, before, after):
    whole, again, settings = classifier(), classifier(), {"micro_batch_size": 4}
    run(tmp_path / "whole", whole, **settings)
    with pytest.raises(Stopped):
        run(tmp_path / "broken", classifier(), reporters=[At(4)], num_workers=before, **settings)
    assert not multiprocessing.active_children()
    np.random.seed(1), random.seed(1), torch.manual_seed(1)
    run(tmp_path / "broken", again, num_workers=after, **settings)
    assert torch.equal(flat(whole), flat(again))
    assert logs(tmp_path / "whole") == logs(tmp_path / "broken")


def test_augmentation_follows_the_epoch_and_the_seed_but_not_the_cut(tmp_path):
    run(tmp_path / "whole", classifier())
    run(tmp_path / "cut", classifier(), micro_batch_size=3)
    assert_close_logs(tmp_path / "whole", tmp_path / "cut")
    data, first = as_examples(Augmented(), None), np.array([0])
    seen = [data.batch(Rows(first, step=step, seed=seed)) for step in (1, 4) for seed in (0, 1)]
    assert len({float(batch["inputs"].sum()) for batch in seen}) == 4


@pytest.mark.parametrize("workers", [0, 1])
def test_the_global_generators_are_left_alone(tmp_path, workers):
    def draws(between):
        np.random.seed(3), random.seed(3), torch.manual_seed(3)
        between()
        return np.random.rand(), random.random(), float(torch.rand(()))

    task = classifier()
    assert draws(lambda: run(tmp_path, task, num_workers=workers)) == draws(lambda: None)


def test_every_form_of_item_trains_alike(tmp_path):
    points, labels = torch.randn(12, 4), torch.randint(3, (12,))
    columns = {"point": points.tolist(), "label": labels.tolist(), "note": ["text"] * 12}
    forms = {
        "tensors": (Tensors(inputs=points, targets=labels), None),
        "tuples": (TensorDataset(points, labels), None),
        "numpy": (list(zip(points.numpy(), labels.numpy(), strict=True)), None),
        "collated": (TensorDataset(points, labels), torch.utils.data.default_collate),
        "arrow": (datasets.Dataset.from_dict(columns), None),
        "formatted": (datasets.Dataset.from_dict(columns).with_format("torch"), None),
    }
    for name, (data, collate) in forms.items():
        run(tmp_path / name, classifier(), data, data, collate_fn=collate)
        assert logs(tmp_path / name) == logs(tmp_path / "tensors"), name


def test_several_inputs_go_by_position_or_by_name(tmp_path):
    left, right, y = torch.randn(9, 2), torch.randn(9, 3), torch.randn(9, 1)
    named = [
        {"input2": b, "target": c, "id": 0, "input1": a}
        for a, b, c in zip(left, right, y, strict=True)
    ]
    model = nn.Bilinear(2, 3, 1)
    expected = F.mse_loss(model(left, right), y).item()
    for name, data in {"placed": TensorDataset(left, right, y), "named": named}.items():
        run(tmp_path / name, Supervised(copy.deepcopy(model), nn.MSELoss()), data)
        assert read_log(tmp_path / name / "train_log.csv")["batch_loss"][0] == pytest.approx(
            expected
        )


def test_workers_also_serve_examples_and_follow_a_shrinking_micro_batch(tmp_path):
    def trained(name, workers):
        task = Tagger()
        shrink = At(2, lambda: setattr(task, "limit", 4))
        run(tmp_path / name, task, examples(), examples(9), [shrink], num_workers=workers)
        return flat(task)

    assert torch.equal(trained("alone", 0), trained("served", 2))


class Watched(Augmented):
    """In a worker, calls `action` before each item."""

    def __init__(self, action):
        super().__init__(200)
        self.action = action

    def __getitem__(self, index):
        if multiprocessing.parent_process() is not self.parent:
            self.action(index)
        return super().__getitem__(index)

    parent = multiprocessing.parent_process()


@forks
def test_workers_load_ahead_while_the_loop_is_busy(tmp_path):
    (loaded := tmp_path / "loaded").mkdir()

    def wait():
        deadline = time.monotonic() + 20
        while len(list(loaded.iterdir())) < 50:  # the loop has asked for 20
            assert time.monotonic() < deadline
            time.sleep(0.01)

    data = Watched(lambda index: (loaded / str(index)).touch())
    assert (
        run(tmp_path / "run", classifier(), data, None, [At(1, wait)], num_workers=2)["step"] == 7
    )


@forks
@pytest.mark.parametrize(("dies", "error"), [(False, KeyError), (True, UserError)])
def test_a_failing_worker_is_reported_and_the_steps_so_far_are_kept(tmp_path, dies, error):
    seen = []

    def fail(index):
        seen.append(index)
        if len(seen) > 60:
            os._exit(1) if dies else {}["a lost label"]

    with pytest.raises(error, match="has died" if dies else "a lost label"):
        run(tmp_path, classifier(), Watched(fail), num_workers=1, total_steps=9)
    assert not multiprocessing.active_children()
    done = len(read_log(tmp_path / "train_log.csv")["step"])
    assert done and (tmp_path / f"checkpoints/step_{done:06d}").exists()


@forks
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_every_process_saves_and_ends_even_a_stuck_worker(tmp_path, number):
    def signal_all():
        for pid in (*(child.pid for child in multiprocessing.active_children()), os.getpid()):
            os.kill(pid, number)

    seen = []
    # It loads 18 items for trials and 30 for three updates, and then gets stuck in one ahead.
    data = Watched(lambda index: (seen.append(index), time.sleep(60 * (len(seen) > 48))))
    with pytest.raises(Stopped, match="Saved at step 2"):
        run(tmp_path, classifier(), data, None, [At(2, signal_all)], num_workers=1)
    assert not multiprocessing.active_children()


class Seeking:
    """Opens its file on first use, and keeps it open."""

    def __init__(self, path):
        self.path, self.file = path, None

    def __len__(self):
        return self.path.stat().st_size // 16

    def __getitem__(self, index):
        self.file = self.file or self.path.open("rb", buffering=0)
        self.file.seek(16 * index)
        time.sleep(1e-4)  # time for another process to move a shared position
        point = torch.frombuffer(bytearray(self.file.read(16).ljust(16)), dtype=torch.float32)
        return point, int(point[0] > 0)


@forks
def test_workers_share_no_position_in_a_file(tmp_path):
    (file := tmp_path / "rows").write_bytes(torch.randn(120, 4).numpy().tobytes())
    used, fresh = Seeking(file), Seeking(file)
    for name, data, workers in [("alone", used, 0), ("fresh", fresh, 2), ("used", used, 2)]:
        run(tmp_path / name, classifier(), data, data, num_workers=workers, total_steps=12)
        assert logs(tmp_path / name) == logs(tmp_path / "alone")
    used.file.close(), fresh.file.close()


def stacked(items):
    return torch.utils.data.default_collate(items)


def with_neighbour(items):
    inputs, labels = stacked(items)
    return [(part + part.roll(1, 0)) / 2 for part in (inputs, F.one_hot(labels, 3).float())]


def sometimes_pasting(items):
    inputs, labels = stacked(items)
    if random.random() < 0.3:
        inputs[:, :2] = inputs[torch.randperm(len(items)), :2]
    return inputs, labels


def pairs(count=30):
    points = torch.randn(count, 4, generator=torch.Generator().manual_seed(0))
    return [(point, int(point[:3].argmax())) for point in points]


@pytest.mark.parametrize("collate", [with_neighbour, sometimes_pasting])
def test_a_collate_function_that_mixes_never_serves_the_hold_out(tmp_path, collate):
    task, data = Supervised(network(), nn.CrossEntropyLoss()), pairs()
    config = TrainConfig(save_dir=tmp_path / "run", total_steps=3, device="cpu", progress=False)
    with pytest.raises(UserError, match="val_collate_fn"):
        fit(task, config, data, data, collate_fn=collate)
    summary = fit(task, config, data, data, collate_fn=collate, val_collate_fn=stacked)
    inputs, labels = stacked(data)
    assert summary["val_loss"] == pytest.approx(F.cross_entropy(task.model(inputs), labels).item())
    assert run(tmp_path / "no val", task, data, collate_fn=collate)["step"] == 7


def test_a_stored_run_that_mixed_its_hold_out_continues_on_the_plain_one(tmp_path, capsys):
    def train(reporters, val_collate_fn):
        config = TrainConfig(save_dir=tmp_path, total_steps=4, device="cpu", progress=False)
        collates = {"collate_fn": with_neighbour, "val_collate_fn": val_collate_fn}
        return fit(classifier(), config, pairs(), pairs(), reporters, **collates)

    def classifier():
        return Supervised(network(), nn.CrossEntropyLoss())

    with pytest.raises(Stopped):
        train([At(2)], with_neighbour)
    with pytest.raises(UserError, match="is not what"):
        train([], stacked)
    older = read_json(tmp_path / "config.json") | {"format_version": 3, "began": 3, "outline": {}}
    write_json(tmp_path / "config.json", older)
    assert train([], stacked)["total_steps"] == 4
    assert "as val_collate_fn gives them" in capsys.readouterr().out


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x / 255,
        lambda x: (x - x.mean(0)) / x.std(0),
        lambda x: x * (torch.rand_like(x) > 0.3) + torch.randn_like(x),
        lambda x: x + torch.tensor(np.random.default_rng().normal(size=x.shape)).float(),
    ],
)
def test_a_collate_function_that_pads_scales_or_masks_serves_the_hold_out(tmp_path, change):
    def collate(items):
        items = sorted(items, key=lambda item: -len(item[0]))
        inputs = torch.stack([F.pad(point, (0, 4 - len(point))) for point, _ in items])
        return change(inputs), torch.tensor([label for _, label in items])

    data = [(point[: 1 + n % 4], label) for n, (point, label) in enumerate(pairs())]
    assert run(tmp_path, classifier(), data, data, collate_fn=collate)["val_loss"] > 0


def test_other_data_is_noticed_and_rounding_is_not(tmp_path):
    run(tmp_path, classifier(), Augmented(), batch_size=7)
    for other in (Augmented(22), Augmented(seed=5)):
        with pytest.raises(UserError, match="is not what"):
            run(tmp_path, classifier(), other, batch_size=7)
    nearly = Augmented()
    nearly.points *= 1 + 2e-7
    assert run(tmp_path, classifier(), nearly, batch_size=7)["step"] == 7
    labels = [torch.zeros(999).long() for _ in range(2)]
    labels[1][1] = 1
    assert len({as_examples(TensorDataset(y), None).fingerprint for y in labels}) == 2


def test_randomness_that_seeding_cannot_reach_is_reported(tmp_path, capsys):
    class Own(Augmented):
        generator = np.random.default_rng()

        def __getitem__(self, index):
            return self.points[index] + self.generator.normal(), 0

    run(tmp_path, classifier(), Own())
    assert "will not repeat or resume exactly" in capsys.readouterr().out
    assert run(tmp_path, classifier(), Own())["step"] == 7


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (datasets.DatasetDict(train=datasets.Dataset.from_dict({"a": [1]})), "one split"),
        ("train.csv", "This str is no data set"),
        ([], "no training"),
        ([(torch.zeros(n), 0) for n in (3, 4)], "collate_fn that pads"),
        ([(object(), 0)], "'inputs' is of type object"),
        ([(torch.zeros(4), "cat")], "'targets' is of type str"),
        ([{"text": "words"}], "Tokenize it"),
        ([{"a": 1, "label": 0}, {"b": 1, "label": 0}], "Give all the same"),
        ([{"x": torch.zeros(4), "y": 0}], "no target"),
        ([{"x": torch.zeros(4), "id": 1, "label": 0}], "the model takes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_data_that_cannot_be_used_is_explained(tmp_path, data, message):
    with pytest.raises(UserError, match=message):
        run(tmp_path, classifier(), data)
