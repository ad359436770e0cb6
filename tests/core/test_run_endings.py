"""How a run ends: which weights it exports, what it reports, and that a diverged one fails."""

import json
import re

import numpy as np
import own_worker
import pytest
import small
import toy
from small import RECIPES, train

import trainlib
from trainlib.commands.main import main
from trainlib.core.checkpoints import Checkpoints
from trainlib.core.errors import Stopped, UserError
from trainlib.core.files import read_json
from trainlib.core.losses import Loss
from trainlib.core.reporting import read_log


def overfit(folder, **changes):
    return toy.train(folder, toy.Overfitting(best=2), eval_every=1, **changes)


def test_the_best_weights_are_exported_when_the_last_are_clearly_worse(tmp_path, capsys):
    task = overfit(tmp_path / "a", held_out=16)
    assert (task.summary["step"], task.summary["total_steps"]) == (2, 8)
    said = capsys.readouterr().out
    assert "Exported step 2" in said and "step_000008" in said
    asked = overfit(tmp_path / "b", held_out=16, export_weights="best")
    assert toy.flat(task).equal(toy.flat(asked))


@pytest.mark.parametrize("why", [{"held_out": 15}, {"held_out": 16, "export_weights": "last"}])
def test_the_best_weights_stay_when_the_last_are_exported(tmp_path, capsys, why):
    assert overfit(tmp_path, **why).summary["step"] == 8
    assert Checkpoints(tmp_path).steps() == [2, 8]
    said = capsys.readouterr().out
    assert "Exported step 8" in said and "step_000002" in said


def test_a_sound_run_exports_its_last_weights_and_says_nothing(tmp_path, capsys):
    with pytest.raises(Stopped):
        toy.train(tmp_path, toy.Overfitting(best=8), [toy.At(3)], held_out=16)
    summary = toy.train(tmp_path, toy.Overfitting(best=8), held_out=16).summary
    assert summary["step"] == 8 and not summary["diverged"]
    assert capsys.readouterr().out == ""


def test_an_unfinished_run_is_judged_by_its_last_evaluation(tmp_path):
    with pytest.raises(Stopped):
        toy.train(tmp_path, toy.Overfitting(best=2), [toy.At(5)], held_out=16, eval_every=2)
    assert Checkpoints(tmp_path).last() == 5 and Checkpoints(tmp_path).find("auto") == 2


def test_an_overfitted_recipe_says_how_to_export_the_other_step(tmp_path, capsys):
    words = [f"{a}{b}" for a in "abcdefgh" for b in "stuvw"]
    targets = np.random.default_rng(0).choice(list("klmnopqr"), (40, 4))
    rows = [{"text": a, "target": " ".join(b)} for a, b in zip(words, targets, strict=True)]
    data, run = tmp_path / "pairs.jsonl", tmp_path / "run"
    data.write_text("\n".join(map(json.dumps, rows)))
    fields = {"total_steps": 80, "eval_every": 8, "save_every": 0, "lr": 0.01, "val_share": 0.5}
    summary = train("seq2seq", run, data_path=data, **fields)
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
    task = toy.Tagger()
    loss = task.loss

    def poisoned(batch):
        return Loss(loss(batch).total * (np.nan if task.model.training else 1))

    poison = toy.At(1, lambda: setattr(task, "loss", poisoned))
    with pytest.raises(UserError, match=f"diverged: .*{sign}") as caught:
        toy.train(tmp_path, task, [poison], total_steps=20, max_skipped=allowed)
    assert caught.type is trainlib.Diverged and not (tmp_path / "export").exists()


def test_a_first_batch_with_no_targets_is_no_sign_of_divergence(tmp_path):
    assert own_worker.run(tmp_path, own_worker.classifier(), own_worker.Augmented())["step"] == 7
    assert (tmp_path / "train_log.csv").read_text().splitlines()[1].startswith("1,0.0,")


def test_a_longer_run_that_diverges_keeps_the_earlier_export(tmp_path):
    toy.train(tmp_path)
    before = small.contents(tmp_path / "export")
    with pytest.raises(UserError, match="diverged"):
        toy.train(tmp_path, resume=tmp_path, total_steps=16, lr=100)
    assert small.contents(tmp_path / "export") == before and Checkpoints(tmp_path).best() <= 8


def test_a_run_gives_its_passes_early_and_at_the_end(tmp_path, capsys):
    summary = toy.train(tmp_path, data=toy.examples(64), total_steps=30, progress=True).summary
    assert summary["epochs_done"] == 7.5
    assert "7.5" in (tmp_path / "export/README.md").read_text("utf-8")
    early = capsys.readouterr().out.split("step 12/30")[0]
    assert re.search(r"7.50 epochs in all; the updates will take about \d+ seconds", early)
