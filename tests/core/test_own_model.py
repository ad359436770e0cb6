"""`fit` on a user's own module, criterion and data set."""

import copy
import multiprocessing
import os
import random
import re
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import own_worker
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from own_worker import Augmented, OwnLoss, Tempered, classifier, f1, network, run
from places import ROOT
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from toy import TORCHRUN, At, Tagger, examples, flat, train

from trainlib import Loss, Supervised, Tensors, TrainConfig, fit
from trainlib.core.datasets import as_examples
from trainlib.core.errors import Stopped, UserError
from trainlib.core.files import read_json, write_json
from trainlib.core.reporting import Reporter, read_log
from trainlib.core.samplers import Rows

forks = pytest.mark.skipif(sys.platform != "linux", reason="its data set cannot be pickled")


def logs(folder):
    return [(folder / name).read_text() for name in ("train_log.csv", "eval_log.csv")]


def assert_close_logs(one, other):
    for name in ("train_log.csv", "eval_log.csv"):
        for column, values in read_log(one / name).items():
            assert read_log(other / name)[column] == pytest.approx(values, rel=1e-4, abs=1e-6)


# Data sets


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
    data = Watched(lambda index: (seen.append(index), time.sleep(600 * (len(seen) > 30))))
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


class Stream(IterableDataset):
    def __iter__(self):
        yield torch.zeros(4), 0


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (Stream(), "__len__ and __getitem__"),
        (datasets.Dataset.from_dict({"a": [1]}).to_iterable_dataset(), "leave out streaming"),
        (DataLoader(Augmented()), "loader.dataset"),
        (datasets.DatasetDict(train=datasets.Dataset.from_dict({"a": [1]})), "one split"),
        ("train.csv", "cannot use this str"),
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


# Criteria


class Gradient(Reporter):
    def __init__(self, model):
        self.model = model

    def update(self, row, pace):
        self.value = torch.cat(
            [w.grad.flatten() for w in self.model.parameters() if w.grad is not None]
        )


def assert_trains_on(folder, task, data, loss_of, size, collate_fn=None):
    """One update on all of `data` has the loss and the gradient that `loss_of(model)` has."""
    twin, watch = copy.deepcopy(task.model), Gradient(task.model)
    (expected := loss_of(twin)).backward()
    settings = {"total_steps": 1, "batch_size": len(data), "micro_batch_size": size, "grad_clip": 0}
    summary = run(folder, task, data, data, [watch], collate_fn, **settings)
    assert read_log(folder / "train_log.csv")["batch_loss"] == pytest.approx(
        [expected.item()], 1e-5
    )
    assert summary["val_loss"] == pytest.approx(loss_of(task.model).item(), 1e-5)
    gradient = torch.cat([w.grad.flatten() for w in twin.parameters() if w.grad is not None])
    torch.testing.assert_close(watch.value, gradient, rtol=1e-4, atol=1e-5)


class Focal(nn.Module):
    def __init__(self, reduce):
        super().__init__()
        self.reduce = reduce

    def forward(self, outputs, targets):
        each = F.cross_entropy(outputs, targets, reduction="none")
        return self.reduce((1 - (-each).exp()) ** 2 * each, targets != -100)


_random = torch.Generator().manual_seed(0)
CLASSES, WEIGHT = torch.randint(3, (11, 5), generator=_random), torch.tensor([1.0, 2.0, 5.0])
SPARSE = CLASSES.masked_fill(torch.arange(5) >= torch.arange(11)[:, None] % 6, -100)
SHARES = torch.rand(11, 3, 5, generator=_random).softmax(1)


def flattening(outputs, targets, reduction="mean"):
    return F.cross_entropy(outputs.mT.flatten(0, 1), targets.flatten(), WEIGHT, reduction=reduction)


def masking_by_hand(outputs, targets):
    each, counted = F.cross_entropy(outputs, targets.clamp_min(0), reduction="none"), targets >= 0
    return (each * counted).sum() / counted.sum()


CRITERIA = {
    "smoothed": (nn.CrossEntropyLoss(label_smoothing=0.1), SPARSE),
    "weighted": (nn.CrossEntropyLoss(WEIGHT, label_smoothing=0.1), SPARSE),
    "ignoring": (nn.CrossEntropyLoss(WEIGHT, ignore_index=1), CLASSES),
    "soft": (nn.CrossEntropyLoss(WEIGHT), SHARES),
    "summed": (nn.CrossEntropyLoss(WEIGHT, reduction="sum"), SPARSE),
    "nll": (nn.NLLLoss(WEIGHT), SPARSE),
    "mse": (nn.MSELoss(), SHARES),
    "huber": (nn.HuberLoss(reduction="sum"), SHARES),
    "bce": (nn.BCEWithLogitsLoss(pos_weight=WEIGHT[:, None]), SHARES.round()),
    "kl": (nn.KLDivLoss(reduction="batchmean"), SHARES),
    "own mean": (Focal(lambda each, counted: each.mean()), SPARSE),
    "own masked mean": (Focal(lambda each, counted: each.sum() / counted.sum()), SPARSE),
    "own sum": (Focal(lambda each, counted: each.sum()), SPARSE),
    "function": (F.cross_entropy, SPARSE),
    "summing function": (partial(F.mse_loss, reduction="sum"), SHARES),
    "open-ended": (lambda outputs, targets, **_: F.mse_loss(outputs, targets), SHARES),
    "weighted function": (partial(F.cross_entropy, weight=WEIGHT), SPARSE),
    "ignoring function": (partial(F.cross_entropy, weight=WEIGHT, ignore_index=1), CLASSES),
    "flattening": (flattening, SPARSE),
    "shifting": (lambda o, t: F.cross_entropy(o[..., :-1], t[:, 1:], WEIGHT), SPARSE),
    "weighted terms": (lambda o, t: F.cross_entropy(o, t, WEIGHT, reduction="none").mean(), SPARSE),
    "masking by hand": (masking_by_hand, SPARSE),
    "lambda": (lambda outputs, targets: (outputs - targets).abs().mean(), SHARES),
}


def tagging():
    torch.manual_seed(0)
    return nn.Conv1d(2, 3, 1), torch.randn(11, 2, 5)


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("name", CRITERIA)
def test_the_loss_and_the_gradient_are_the_criterions_own(tmp_path, name, size):
    (criterion, targets), (model, inputs) = CRITERIA[name], tagging()
    task, data = Supervised(model, criterion), TensorDataset(inputs, targets)
    assert_trains_on(tmp_path, task, data, lambda m: criterion(m(inputs), targets), size)


@pytest.mark.parametrize("name", ["weighted", "own mean", "own sum"])
def test_fillers_count_for_nothing(name):
    (criterion, targets), (model, inputs) = CRITERIA[name], tagging()
    task, real = Supervised(model, criterion), {"inputs": inputs[:4], "targets": targets[:4]}
    filled = {"inputs": inputs, "targets": targets, "weight": (torch.arange(11) < 4).float()}
    real["weight"] = torch.ones(4)
    torch.testing.assert_close(task.loss(filled).total, task.loss(real).total)
    assert task._terms(filled) == task._terms(real)


def test_class_weights_within_a_models_own_loss_are_counted(tmp_path):
    class Weighted(OwnLoss):
        def forward(self, points, labels):
            return F.cross_entropy(self.layers(points), labels, WEIGHT)

    points, labels = tagging()[1][:, 0, :4], CLASSES[:, 0]
    data = TensorDataset(points, labels)
    assert_trains_on(tmp_path, Supervised(Weighted()), data, lambda m: m(points, labels), 4)


def test_a_rare_class_is_weighed_or_refused_though_the_trial_does_not_meet_it(tmp_path):
    def by_hand(outputs, targets):
        each = F.cross_entropy(outputs, targets, reduction="none")
        return (each * WEIGHT[targets]).sum() / WEIGHT[targets].sum()

    points, labels = torch.randn(40, 4), (torch.arange(40) == 1).long()
    criterion, data = partial(F.cross_entropy, weight=WEIGHT), TensorDataset(points, labels)
    task = Supervised(network(), criterion)
    assert_trains_on(tmp_path / "a", task, data, lambda m: criterion(m(points), labels), 4)
    with pytest.raises(UserError, match="cannot be added up"):
        run(tmp_path / "b", Supervised(network(), by_hand), data)


@pytest.mark.parametrize("criterion", [nn.CrossEntropyLoss(WEIGHT), F.cross_entropy])
def test_classes_on_the_last_axis_are_refused_unless_torch_takes_them(tmp_path, criterion):
    inputs = torch.randn(11, 5, 4)
    with pytest.raises(UserError, match=r"axis 1 .* \[8, 5, 3\] .* last axis"):
        run(tmp_path / "a", Supervised(network(), criterion), TensorDataset(inputs, CLASSES))
    inputs, labels = inputs[:, :3], CLASSES[:, :3]
    task, data = Supervised(network(), criterion), TensorDataset(inputs, labels)
    assert_trains_on(tmp_path / "b", task, data, lambda m: criterion(m(inputs), labels), 4)


@pytest.mark.parametrize("settings", [{}, {"ema_decay": 0.9, "optimizer": "muon"}])
def test_a_criterions_parameter_is_trained_and_saved(tmp_path, settings):
    whole, broken, loaded = (Supervised(network(), Tempered()) for _ in range(3))
    run(tmp_path / "whole", whole, **settings)
    assert abs(whole.criterion.t.item() - 1) > 0.01
    with pytest.raises(Stopped):
        run(tmp_path / "broken", Supervised(network(), Tempered()), reporters=[At(4)], **settings)
    run(tmp_path / "broken", broken, **settings)
    run(tmp_path / "broken", loaded, **settings)
    assert whole.criterion.t == broken.criterion.t == loaded.criterion.t
    assert load_file(tmp_path / "whole/export/criterion.safetensors") == {"t": whole.criterion.t}
    network().load_state_dict(load_file(tmp_path / "whole/export/model.safetensors"))


def test_fused_backward_weighs_alike_and_a_subclass_keeps_its_own_loss(tmp_path):
    run(tmp_path / "plain", classifier(), grad_clip=0)
    run(tmp_path / "fused", fused := classifier(), grad_clip=0, fused_backward=True, num_workers=1)
    losses = [
        read_log(tmp_path / name / "train_log.csv")["batch_loss"] for name in ("plain", "fused")
    ]
    assert losses[0] == pytest.approx(losses[1], 1e-4)

    class Constant(Supervised):
        def loss(self, batch):
            return Loss(self.model(batch["inputs"]).sum() * 0 + 2 * batch["weight"].sum())

    assert run(tmp_path / "own", Constant(network(), fused.criterion))["val_loss"] == 2


@pytest.mark.parametrize(
    ("criterion", "message"),
    [
        (nn.MSELoss(reduction="none"), "Use mean or sum"),
        (nn.MSELoss, "Make one"),
        (nn.CTCLoss(), "more than outputs and targets"),
        (lambda outputs, targets: F.mse_loss(outputs, targets).sqrt(), "cannot be added up"),
        (lambda outputs, targets: (outputs - targets) ** 2, "mean or sum"),
        (None, "needs a criterion"),
    ],
)
def test_a_criterion_that_cannot_be_summed_is_explained(tmp_path, criterion, message):
    model, inputs = tagging()
    with pytest.raises(UserError, match=message):
        run(tmp_path, Supervised(model, criterion), TensorDataset(inputs, SHARES))


def test_a_loss_that_couples_rows_gets_a_notice(tmp_path, capsys):
    class Coupled(OwnLoss):
        def forward(self, points, labels):
            return self.layers(points).mean(0).square().sum()

    run(tmp_path, Supervised(Coupled()))
    assert "depends on micro_batch_size" in capsys.readouterr().out


def test_metrics_see_the_whole_hold_out(tmp_path):
    points, labels = torch.randn(30, 4), torch.arange(30) % 3
    task, data = classifier(), TensorDataset(points, labels)
    summary = run(tmp_path, task, data, data, micro_batch_size=4, eval_examples=9)
    assert summary["f1"] == pytest.approx(float(f1(task.model(points), labels)))
    assert summary["in_order"] == own_worker.in_order(None, labels)
    assert read_log(tmp_path / "eval_log.csv")["f1"][-1] == summary["f1"]


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ([lambda outputs, targets: 1], "name of its own"),
        (["accuracy"], "is a function"),
        ({"step": f1}, "another name"),
        ({"each": lambda outputs, targets: targets}, "one number"),
    ],
)
def test_a_wrong_metric_is_explained(tmp_path, metrics, message):
    with pytest.raises(UserError, match=message):
        run(tmp_path, Supervised(network(), nn.CrossEntropyLoss(), metrics))


# transformers

WORDS = ["[PAD]", "[UNK]", "[MASK]", *"abcdefghi"]
SIZES = {"vocab_size": 12, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "pad_token_id": 0, "initializer_range": 0.5}
BERT = SIZES | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def tokenizer():
    inner = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "[PAD]", "unk_token": "[UNK]", "mask_token": "[MASK]"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner, **special)


def sentences(**columns):
    texts = [" ".join(random.Random(n).choices(WORDS[3:], k=2 + n)) for n in range(9)]
    return datasets.Dataset.from_dict({"text": texts, **tokenizer()(texts), **columns})


def pretrained_case(name):
    torch.manual_seed(0)
    words, ids = tokenizer(), list(sentences()["input_ids"])
    causal, padding = (
        hf.DataCollatorForLanguageModeling(words, mlm=False),
        hf.DataCollatorWithPadding(words),
    )
    if name == "classes":
        model = hf.BertForSequenceClassification(hf.BertConfig(**BERT, num_labels=3))
        return model, sentences(label=[0, 1, 2] * 3), padding
    if name == "numbers":
        model = hf.BertForSequenceClassification(hf.BertConfig(**BERT, num_labels=1))
        return model, sentences(label=[0.5, 1.0, 2.0] * 3), padding
    if name == "causal":
        return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES)), sentences(), causal
    if name == "masked":
        labels = [[token if token % 3 == 0 else -100 for token in row] for row in ids]
        labels[4] = [-100] * len(labels[4])
        model = hf.BertForMaskedLM(hf.BertConfig(**BERT))
        return model, sentences(labels=labels), hf.DataCollatorForTokenClassification(words)
    sizes = {
        "d_model": 8,
        "d_kv": 4,
        "d_ff": 8,
        "num_layers": 1,
        "num_heads": 2,
        "dropout_rate": 0.0,
    }
    model = hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=12, decoder_start_token_id=0, **sizes)
    )
    return model, sentences(labels=ids[::-1]), hf.DataCollatorForSeq2Seq(words)


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("name", ["classes", "numbers", "causal", "masked", "seq2seq"])
def test_a_transformers_model_trains_on_its_own_loss(tmp_path, capsys, name, size):
    model, data, collate = pretrained_case(name)
    batch = collate(list(data.remove_columns("text")))
    task = Supervised(model, tokenizer=tokenizer())
    assert_trains_on(tmp_path, task, data, lambda m: m(**batch).loss, size, collate)
    assert "micro_batch_size" not in capsys.readouterr().out
    code = re.search(r"(?s)```python\n.*?\n(.*?)```", (tmp_path / "export/README.md").read_text())[
        1
    ]
    exec(code, found := {"folder": tmp_path / "export"})
    assert torch.equal(found["model"](**batch).loss, model(**batch).loss)
    assert hf.AutoTokenizer.from_pretrained(tmp_path / "export")("a b")["input_ids"] == [3, 4]


def test_metrics_of_tokens_are_padded_and_checkpointing_works(tmp_path):
    def right(logits, labels):
        return (logits[:, :-1].argmax(-1) == labels[:, 1:])[labels[:, 1:] != -100].float().mean()

    model, data, collate = pretrained_case("causal")
    settings = {"collate_fn": collate, "micro_batch_size": 2, "gradient_checkpointing": True}
    summary = run(tmp_path, Supervised(model, metrics=[right]), data, data, **settings)
    batch = collate(list(data.remove_columns("text")))
    assert summary["right"] == pytest.approx(float(right(model(**batch).logits, batch["labels"])))


@pytest.mark.parametrize("seed", [None, 5])
def test_a_random_collator_resumes_exactly(tmp_path, seed):
    def trained(name, reporters=(), workers=0):
        task, data = Supervised(pretrained_case("masked")[0]), sentences()
        collate = hf.DataCollatorForLanguageModeling(tokenizer(), mlm_probability=0.3, seed=seed)
        run(tmp_path / name, task, data, data, reporters, collate, workers, micro_batch_size=2)
        return flat(task)

    with pytest.raises(Stopped):
        trained("broken", [At(4)], workers=2)
    assert torch.equal(trained("broken"), trained("whole"))
    assert logs(tmp_path / "broken") == logs(tmp_path / "whole")


def test_a_language_model_without_labels_is_explained(tmp_path):
    model, data, _ = pretrained_case("causal")
    with pytest.raises(UserError, match="returned no loss"):
        run(tmp_path, Supervised(model), data, collate_fn=hf.DataCollatorWithPadding(tokenizer()))


# BatchNorm, ranks and the manual


@pytest.mark.parametrize(
    ("norm", "settings", "notices"),
    [
        (nn.BatchNorm1d(8), {"batch_size": 7}, 0),
        (nn.BatchNorm1d(8), {"batch_size": 7, "micro_batch_size": 4}, 1),
        (nn.BatchNorm1d(8), {"batch_size": 7, "accumulate_steps": 3}, 1),
        (nn.LayerNorm(8), {"batch_size": 7, "micro_batch_size": 4}, 0),
    ],
)
def test_batch_norm_is_told_of_a_cut(tmp_path, capsys, norm, settings, notices):
    run(tmp_path, classifier(norm), **settings)
    assert capsys.readouterr().out.count("BatchNorm sees") == notices


def test_batch_norm_is_told_once_when_memory_cuts_the_update(tmp_path, capsys):
    task = Tagger()
    task.model.insert(1, nn.BatchNorm1d(6))
    train(tmp_path, task, [At(1, lambda: setattr(task, "limit", 4))])
    assert capsys.readouterr().out.count("BatchNorm sees") == 1 and task.sizes[-1] <= 4


def test_a_lone_example_under_batch_norm_is_explained(tmp_path):
    with pytest.raises(UserError, match="none is left alone"):
        run(tmp_path, classifier(nn.BatchNorm1d(8)))


def test_two_ranks_give_the_results_of_one(tmp_path):
    command = [*TORCHRUN, own_worker.__file__, str(tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.count("BatchNorm sees 4 examples") == 1
    ranks = [read_json(tmp_path / f"{rank}.json") for rank in (0, 1)]
    for name, train_it in own_worker.RUNS.items():
        alone = train_it(tmp_path / f"{name} alone")
        assert_close_logs(tmp_path / f"{name} alone", tmp_path / name)
        for key in ("step", "total_steps", "stopped_early", "val_loss"):
            assert ranks[0][name][key] == ranks[1][name][key] == pytest.approx(alone[key], 1e-4)
        assert train_it(tmp_path / name)["step"] == alone["step"]  # so the fingerprints agree
    assert ranks[0]["early"]["stopped_early"]


def test_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, words = pretrained_case("classes")[0], tokenizer()
    model.save_pretrained("base"), words.save_pretrained("base")
    Path("reviews.csv").write_text("text,label\n" + "a b,0\nc d e,1\n" * 10)
    manual = (ROOT / "docs/own-model.md").read_text("utf-8")
    found = {}
    for block in re.findall(r"(?s)```python\n(.*?)```", manual):
        exec(block.replace("distilbert/distilbert-base-uncased", "base"), found)
    assert found["summary"]["accuracy"] > 0.9 and found["summary"]["stopped_early"]
    assert torch.equal(found["tuned"].classifier.weight, found["model"].classifier.weight.cpu())
