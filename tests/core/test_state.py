"""Frozen parts, modes, and checkpoints by the clock."""

import copy
import shutil
import time
from itertools import compress
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from own_worker import Thawing, network, run
from torch import nn
from toy import At, Overfitting, Tagger, flat, train

from trainlib import Supervised
from trainlib.core import state, trainer
from trainlib.core.checkpoints import Checkpoints
from trainlib.core.errors import Stopped
from trainlib.core.hardware import import_bitsandbytes
from trainlib.core.optimizers import Updater
from trainlib.core.reporting import Reporter

SETTINGS = [
    {},
    {"optimizer": "adamw8bit"},
    {"optimizer": "muon", "snoo_every": 2, "ema_decay": 0.9, "percentile_clip": 50},
    {"fused_backward": True, "grad_clip": 0},
]


@pytest.mark.parametrize("settings", SETTINGS)
def test_layers_that_a_task_freezes_and_unfreezes_resume_exactly(tmp_path, settings):
    whole, broken, seen = Thawing(), Thawing(), []
    watchers = [At(step, lambda: seen.append(copy.deepcopy(whole.model))) for step in (2, 5, 7)]
    run(tmp_path / "whole", whole, reporters=watchers, **settings)
    assert torch.equal(seen[0][0].weight, network()[0].weight)
    assert not torch.equal(seen[1][0].weight, seen[0][0].weight)
    assert torch.equal(seen[2][-1].weight, seen[1][-1].weight)
    for step in (2, 3, 6):
        with pytest.raises(Stopped):
            run(tmp_path / "broken", Thawing(), reporters=[At(step)], **settings)
    run(tmp_path / "broken", broken, **settings)
    assert torch.equal(flat(whole), flat(broken))


@pytest.mark.parametrize("has_names", [True, False], ids=["format 4", "format 3"])
@pytest.mark.parametrize("settings", SETTINGS)
def test_what_has_requires_grad_trains_after_a_resume(tmp_path, monkeypatch, settings, has_names):
    def moved(frozen, **changes):
        task, seen = Supervised(network(), nn.CrossEntropyLoss()), []
        task.model[frozen].requires_grad_(False)
        last = changes["total_steps"]
        watchers = [At(n, lambda: seen.append(copy.deepcopy(task.model))) for n in (last - 2, last)]
        run(tmp_path, task, reporters=watchers, schedule="constant", **settings | changes)
        return [not torch.equal(seen[0][n].weight, seen[1][n].weight) for n in (0, 2)]

    def numbered(updater):
        """As format 3 saved it: the optimizers had only the weights that trained."""
        optimizers = [optimizer.state_dict() for optimizer in updater.optimizers]
        for saved, optimizer in zip(optimizers, updater.optimizers, strict=True):
            for group, live in zip(saved["param_groups"], optimizer.param_groups, strict=True):
                trains = [weight.requires_grad for weight in live["params"]]
                group["params"] = list(compress(group["params"], trains))
        own = {name: t for name, t in updater.memory().items() if not name.startswith("norms")}
        own |= {"norms": updater.clipper.norms} if updater.clipper else {}
        return {"applied": updater.applied, "optimizers": optimizers, "own": own}

    if not has_names:
        monkeypatch.setattr(Updater, "state_dict", numbered)
    assert moved(0, total_steps=3) == [False, True]
    assert moved(1, total_steps=6, resume=tmp_path) == [True, True]  # that one has no weights
    assert moved(2, total_steps=9, resume=tmp_path) == [True, False]


def modes_in_training(folder, model, data=None, criterion=F.cross_entropy):
    """The names of the parts that were in evaluation mode while `model` trained."""
    names = []
    watcher = At(1, lambda: names.extend(n for n, m in model.named_modules() if not m.training))
    run(folder, Supervised(model, criterion), data, None, [watcher], total_steps=1, batch_size=7)
    return names


def test_a_part_in_eval_stays_so_in_a_later_run_and_a_whole_model_wakes(tmp_path):
    def build():
        body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout())
        return nn.Sequential(body, nn.Dropout(), nn.Linear(8, 3))

    model, body = build(), ["0", "0.0", "0.1", "0.2"]
    model[0].requires_grad_(False).eval()
    for name in ("first", "second"):
        assert modes_in_training(tmp_path / name, model) == body
        assert not model[0][1].running_mean.any() and not model.training
    model[0].requires_grad_(True).train()
    assert modes_in_training(tmp_path / "thawed", model) == []
    assert modes_in_training(tmp_path / "reused", nn.Sequential(model, nn.Linear(3, 3))) == []
    assert modes_in_training(tmp_path / "asleep", build().eval()) == []

    model = build().eval()
    model[0].requires_grad_(False)
    assert modes_in_training(tmp_path / "asleep and frozen", model) == ["0.1"]
    model = build().eval()
    model[2].train()
    assert modes_in_training(tmp_path / "only the head", model) == ["", *body, "1"]


def test_a_model_from_pretrained_trains_with_its_dropout_under_a_new_head(tmp_path):
    def loaded():
        sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1}
        config = hf.BertConfig(vocab_size=9, num_attention_heads=1, **sizes)
        return hf.BertForSequenceClassification(config).eval()

    data = [(torch.tensor([n % 9, 1]), n % 2) for n in range(12)]
    model = loaded()
    model.classifier = nn.Linear(4, 2)
    assert modes_in_training(tmp_path / "head", model, data) == []
    wrapped = nn.Sequential(loaded())
    assert modes_in_training(tmp_path / "wrapped", wrapped, data, nn.CrossEntropyLoss()) == []
    import_bitsandbytes()
    import peft

    adapted = peft.get_peft_model(loaded(), peft.LoraConfig(task_type="SEQ_CLS"))
    assert modes_in_training(tmp_path / "adapted", adapted, data) == []
    model = loaded().train()
    model.bert.pooler.eval()
    assert "bert.pooler" in modes_in_training(tmp_path / "chosen", model, data)


def test_a_failure_in_the_read_saves_the_update_before_exactly(tmp_path, monkeypatch):
    def with_statistics():
        task = Tagger()
        task.model[1].append(torch.nn.BatchNorm1d(6))
        return task

    def broken(sums, hardware):
        raise RuntimeError("connection closed")

    whole = train(tmp_path / "a", with_statistics())
    cut = At(3, lambda: monkeypatch.setattr(trainer, "read", broken))
    with pytest.raises(RuntimeError, match="connection closed"):
        train(tmp_path / "b", with_statistics(), [cut])
    monkeypatch.undo()
    assert Checkpoints(tmp_path / "b").steps() == [3]
    resumed = train(tmp_path / "b", with_statistics())
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)


class Slow(Reporter):
    """Makes each update seem to take 11 minutes, and notes the checkpoints that it finds."""

    def __init__(self, run, monkeypatch):
        self.checkpoints, self.now, self.seen = Checkpoints(run), 0, []
        clock = SimpleNamespace(monotonic=lambda: self.now, perf_counter=time.perf_counter)
        monkeypatch.setattr(state, "time", clock)

    def update(self, row, pace):
        self.now += 660
        self.seen.append(self.checkpoints.steps())


@pytest.mark.parametrize(
    "settings",
    [
        {"keep_last": 1},
        {"keep_last": 0, "save_every": 7},
        {"export_weights": "best"},
        {"fused_backward": True, "grad_clip": 0},
    ],
)
def test_the_clock_saves_and_leaves_the_finished_run_as_it_would_be(
    tmp_path, monkeypatch, settings
):
    settings, runs = settings | {"total_steps": 12, "eval_every": 4}, {}
    for name, minutes in {"off": {"save_minutes": 0}, "on": {}}.items():
        slow = Slow(tmp_path / name, monkeypatch)
        runs[name] = train(tmp_path / name, Overfitting(4), [slow], **settings | minutes), slow.seen
    (off, seen_off), (on, seen_on) = runs.values()
    lost = [[n - max(steps, default=0) for n, steps in enumerate(s)] for s in (seen_off, seen_on)]
    assert max(lost[1]) <= 3 < max(lost[0])
    assert torch.equal(flat(on), flat(off))
    assert Checkpoints(tmp_path / "on").steps() == Checkpoints(tmp_path / "off").steps()


def test_a_run_that_is_killed_continues_exactly_from_the_clocks_checkpoint(tmp_path, monkeypatch):
    snapshot = At(7, lambda: shutil.copytree(tmp_path / "a", tmp_path / "b"))
    settings = {"ema_decay": 0.9, "eval_every": 8}  # an earlier evaluation would save too
    whole = train(
        tmp_path / "a", Tagger(0.1), [Slow(tmp_path / "a", monkeypatch), snapshot], **settings
    )
    assert Checkpoints(tmp_path / "b").steps() == [4]
    assert torch.equal(flat(train(tmp_path / "b", Tagger(0.1), **settings)), flat(whole))
    for log in ("train_log.csv", "eval_log.csv"):
        assert (tmp_path / "b" / log).read_bytes() == (tmp_path / "a" / log).read_bytes()
