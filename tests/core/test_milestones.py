"""How a run ends: early or not, with which weights, and that a diverged one fails."""

import json
import math
import re
import shutil

import numpy as np
import own_worker
import pytest
import small
import torch
from own_worker import logs
from small import RECIPES
from toy import At, Overfitting, Tagger, examples, flat, train

import trainlib
from trainlib import TrainConfig, fit
from trainlib.commands.main import main
from trainlib.core.checkpoints import Checkpoints
from trainlib.core.descent import Loss
from trainlib.core.errors import Stopped, UserError
from trainlib.core.files import read_json
from trainlib.core.reporting import Reporter, read_log

EARLY = {"total_steps": 30, "eval_every": 2, "patience": 3}


class Scored(Overfitting):
    """Its held-out loss is lowest at step `best`, and its `skill` follows a list."""

    def __init__(self, best=4, skills=(0,)):
        super().__init__(best)
        self.skills = skills

    def measure(self, sums, examples, indices):
        return {"skill": self.skills[min(self.step, len(self.skills) - 1)]}

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


def ends(task):
    return [task.summary[name] for name in ("step", "total_steps", "stopped_early")]


def test_a_run_stops_says_so_and_exports_its_best_weights(tmp_path, capsys):
    task = train(tmp_path, Scored(), **EARLY)
    assert ends(task) == [4, 10, True]
    assert read_json(tmp_path / "summary.json")["stopped_early"] is True
    assert read_log(tmp_path / "eval_log.csv")["step"] == [0, 2, 4, 6, 8, 10]
    said, best = capsys.readouterr().out, Checkpoints(tmp_path).score(4)
    assert f"step 10 of 30: val_loss has not improved on {best:.4g} at step 4" in said
    assert torch.equal(task.model[0].weight, Checkpoints(tmp_path).weights(4)["0.weight"])


def test_it_is_off_by_default_and_the_last_step_is_not_early(tmp_path):
    assert ends(train(tmp_path / "a", Scored(), total_steps=12, eval_every=1)) == [12, 12, False]
    assert ends(train(tmp_path / "b", Scored(), **EARLY | {"total_steps": 10})) == [4, 10, False]


def test_the_last_weights_are_exported_when_asked_for(tmp_path):
    assert ends(train(tmp_path, Scored(), **EARLY, export_weights="last")) == [10, 10, True]
    assert TrainConfig().replace(patience=2).export_weights == "best"
    assert TrainConfig(export_weights="last").replace(patience=2).export_weights == "last"


class Crash(Reporter):
    def evaluation(self, row):
        if row["step"] == 8:
            raise RuntimeError("after an evaluation has been counted")


@pytest.mark.parametrize("export", ["best", "last"])
@pytest.mark.parametrize("trouble", [At(3), At(4), At(7), At(10), Crash()])
def test_a_continued_run_stops_where_an_unbroken_one_does(tmp_path, trouble, export):
    whole = train(tmp_path / "whole", Scored(), **EARLY, export_weights=export)
    with pytest.raises((Stopped, RuntimeError)):
        train(tmp_path / "broken", Scored(), [trouble], **EARLY, export_weights=export)
    again = train(tmp_path / "broken", Scored(), **EARLY, export_weights=export)
    assert ends(again) == ends(whole) and torch.equal(flat(again), flat(whole))
    assert logs(tmp_path / "broken") == logs(tmp_path / "whole")


def test_a_run_that_stopped_is_finished_until_it_is_resumed_with_more_patience(tmp_path, capsys):
    first = train(tmp_path, Scored(), **EARLY)
    again = train(tmp_path, Scored(), **EARLY, progress=True)
    assert again.summary == first.summary and not again.sizes
    assert torch.equal(flat(again), flat(first))
    assert "already finished, early, at step 10" in capsys.readouterr().out
    longer = train(tmp_path, Scored(), **EARLY | {"patience": 5}, resume=tmp_path)
    assert ends(longer) == [4, 14, True]
    shutil.rmtree(Checkpoints(tmp_path).path(4))
    assert train(tmp_path, Scored(), **EARLY).summary == longer.summary


def test_another_measure_decides_the_stop_and_the_export(tmp_path, capsys):
    skills = (9, 1, math.nan, 5, 4, 5, 5, 7)  # step 0 does not count, and a tie is no gain
    settings = EARLY | {"eval_every": 1, "best_by": "max:skill", "save_every": 1}
    assert ends(train(tmp_path, Scored(1, skills), **settings)) == [3, 6, True]
    assert Checkpoints(tmp_path).find("best") == 3
    assert "was best at step" not in capsys.readouterr().out


def test_mistakes_are_named_and_can_be_mended_in_the_same_folder(tmp_path):
    with pytest.raises(UserError, match="needs held-out data"):
        fit(Tagger(), TrainConfig(save_dir=tmp_path, patience=1), examples())
    with pytest.raises(UserError, match="max:accuracy"):
        TrainConfig(best_by="accuracy")
    with pytest.raises(UserError, match="Did you mean skill"):
        train(tmp_path, Scored(), **EARLY, best_by="max:skil")
    assert ends(train(tmp_path, Scored(), **EARLY, best_by="max:skill")) == [2, 8, True]


def test_a_recipe_stops_and_opens_with_its_best_weights(tmp_path, play):
    settings = {"data_path": play, "save_dir": tmp_path, "device": "cpu", "eval_every": 2}
    summary = trainlib.train("gpt", "smoke", **settings, patience=2, best_by="max:val_loss")
    assert (summary["step"], summary["total_steps"], summary["stopped_early"]) == (2, 6, True)
    assert trainlib.train("gpt", "smoke", **settings) == summary
    assert trainlib.evaluate(tmp_path, device="cpu")["val_loss"] == pytest.approx(
        summary["val_loss"]
    )


def overfit(folder, **changes):
    return train(folder, Overfitting(best=2), eval_every=1, **changes)


def test_the_best_weights_are_exported_when_the_last_are_clearly_worse(tmp_path, capsys):
    task = overfit(tmp_path / "a", held_out=16)
    assert (task.summary["step"], task.summary["total_steps"]) == (2, 8)
    said = capsys.readouterr().out
    assert "Exported step 2" in said and "step_000008" in said
    asked = overfit(tmp_path / "b", held_out=16, export_weights="best")
    assert flat(task).equal(flat(asked))


@pytest.mark.parametrize("why", [{"held_out": 15}, {"held_out": 16, "export_weights": "last"}])
def test_the_best_weights_stay_when_the_last_are_exported(tmp_path, capsys, why):
    assert overfit(tmp_path, **why).summary["step"] == 8
    assert Checkpoints(tmp_path).steps() == [2, 8]
    said = capsys.readouterr().out
    assert "Exported step 8" in said and "step_000002" in said


def test_a_sound_run_exports_its_last_weights_and_says_nothing(tmp_path, capsys):
    with pytest.raises(Stopped):
        train(tmp_path, Overfitting(best=8), [At(3)], held_out=16)
    summary = train(tmp_path, Overfitting(best=8), held_out=16).summary
    assert summary["step"] == 8 and not summary["diverged"]
    assert capsys.readouterr().out == ""


def test_an_unfinished_run_is_judged_by_its_last_evaluation(tmp_path):
    with pytest.raises(Stopped):
        train(tmp_path, Overfitting(best=2), [At(5)], held_out=16, eval_every=2)
    assert Checkpoints(tmp_path).last() == 5 and Checkpoints(tmp_path).find("auto") == 2


def test_an_overfitted_recipe_says_how_to_export_the_other_step(tmp_path, capsys):
    words = [f"{a}{b}" for a in "abcdefgh" for b in "stuvw"]
    targets = np.random.default_rng(0).choice(list("klmnopqr"), (40, 4))
    rows = [{"text": a, "target": " ".join(b)} for a, b in zip(words, targets, strict=True)]
    data, run = tmp_path / "pairs.jsonl", tmp_path / "run"
    data.write_text("\n".join(map(json.dumps, rows)))
    fields = {"total_steps": 80, "eval_every": 8, "save_every": 0, "lr": 0.01, "val_share": 0.5}
    summary = small.train("seq2seq", run, data_path=data, **fields)
    assert summary["val_loss"] == pytest.approx(min(read_log(run / "eval_log.csv")["val_loss"]))
    assert main(capsys.readouterr().out.split("For step 80: trainlib ")[1].split()) == 0
    last = read_json(run / "summary.json")
    assert last["step"] == 80 and last["val_loss"] > 1.02 * summary["val_loss"]
    assert last["epochs_done"] == summary["epochs_done"]


@pytest.mark.parametrize("name", RECIPES)
def test_a_diverged_run_fails_each_time_and_exports_nothing(name, trained, tmp_path, capsys):
    # The frozen norm and head of chat's base keep its loss small until the adapters overflow.
    fields = {"data_path": trained(name)[0], "save_dir": tmp_path} | small.QUICK
    fields["lr"] = 1e30 if name == "chat" else 100
    flags = [str(word) for key, value in fields.items() for word in (f"--{key}", value)]
    for _ in range(2):
        assert main(["train", name, "--preset", "smoke", *flags]) == 1
        assert "The run diverged" in capsys.readouterr().err
        assert not (tmp_path / "export").exists() and Checkpoints(tmp_path).last() == 4
    assert main(["export", str(tmp_path)]) != 0 and not (tmp_path / "export").exists()
    assert main(["eval", str(tmp_path), "--checkpoint", "last"]) == 0
    for text in (capsys.readouterr().out, (tmp_path / "summary.json").read_text()):
        assert "val_loss" in json.loads(text, parse_constant=pytest.fail)


@pytest.mark.parametrize(("allowed", "sign"), [(50, "19 of 20 updates"), (5, "last 5 updates")])
def test_a_run_that_skips_its_updates_has_diverged(tmp_path, allowed, sign):
    task = Tagger()
    loss = task.loss

    def poisoned(batch):
        return Loss(loss(batch).total * (np.nan if task.model.training else 1))

    poison = At(1, lambda: setattr(task, "loss", poisoned))
    with pytest.raises(UserError, match=f"diverged: .*{sign}") as caught:
        train(tmp_path, task, [poison], total_steps=20, max_skipped=allowed)
    assert caught.type is trainlib.Diverged and not (tmp_path / "export").exists()


def test_a_first_batch_with_no_targets_is_no_sign_of_divergence(tmp_path):
    assert own_worker.run(tmp_path, own_worker.classifier(), own_worker.Augmented())["step"] == 7
    assert (tmp_path / "train_log.csv").read_text().splitlines()[1].startswith("1,0.0,")


def test_a_longer_run_that_diverges_keeps_the_earlier_export(tmp_path):
    train(tmp_path)
    before = small.contents(tmp_path / "export")
    with pytest.raises(UserError, match="diverged"):
        train(tmp_path, resume=tmp_path, total_steps=16, lr=100)
    assert small.contents(tmp_path / "export") == before and Checkpoints(tmp_path).best() <= 8


def test_a_run_gives_its_passes_early_and_at_the_end(tmp_path, capsys):
    summary = train(tmp_path, data=examples(64), total_steps=30, progress=True).summary
    assert summary["epochs_done"] == 7.5
    assert "7.5" in (tmp_path / "export/README.md").read_text("utf-8")
    early = capsys.readouterr().out.split("step 12/30")[0]
    assert re.search(r"7.50 epochs in all; the updates will take about \d+ seconds", early)
