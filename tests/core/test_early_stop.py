"""A run ends when its held-out measure no longer improves."""

import math
import shutil

import pytest
import torch
from toy import At, Overfitting, Tagger, examples, flat, train

import trainlib
from trainlib import TrainConfig, fit
from trainlib.core.checkpoints import Checkpoints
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


def logs(run):
    return [(run / name).read_text() for name in ("train_log.csv", "eval_log.csv")]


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
