"""A run that is resumed, lengthened or moved."""

import shutil

import pytest
import toy
from run_folders import posix
from small import train
from toy import At

import trainlib
from trainlib.core.checkpoints import Checkpoints
from trainlib.core.errors import UserError


def test_a_resume_into_another_folder_takes_the_best_checkpoint_along(tmp_path):
    settings = {"export_weights": "best", "eval_every": 1, "schedule": "constant"}
    best = toy.train(tmp_path / "a", toy.Overfitting(best=3), **settings).summary
    more = toy.train(
        tmp_path / "b", toy.Overfitting(best=3), resume=tmp_path / "a", total_steps=12, **settings
    )
    assert best["step"] == more.summary["step"] == 3
    a, b = ((tmp_path / run / "export/model.safetensors").read_bytes() for run in "ab")
    assert a == b
    assert Checkpoints(tmp_path / "b").measures(3) == Checkpoints(tmp_path / "a").measures(3)


def test_a_checkpoint_that_was_taken_over_stays_whole_when_it_is_measured_again(tmp_path):
    toy.train(tmp_path / "a")
    settings = {"resume": tmp_path / "a", "total_steps": 10, "eval_every": 2, "keep_last": 0}
    toy.train(tmp_path / "b", eval_examples=3, **settings)
    copied = Checkpoints(tmp_path / "b")
    assert copied.measures(8)["examples"] == 3 and copied.is_whole(8)


@pytest.mark.parametrize(("schedule", "jumps"), [("cosine", True), ("constant", False)])
def test_lengthening_a_run_says_if_the_rate_jumps(tmp_path, capsys, schedule, jumps):
    settings = {"schedule": schedule, "min_lr_share": 0.05}
    toy.train(tmp_path, total_steps=30, **settings)
    toy.train(tmp_path, total_steps=60, resume=tmp_path, **settings)
    said = capsys.readouterr().out
    assert ("jumps from 0.0005" in said and "To warm up again" in said) == jumps


def test_examples_with_no_fingerprint_are_not_taken_for_the_same_in_silence(tmp_path, capsys):
    same, other = toy.examples(seed=0), toy.examples(seed=1)
    same.fingerprint = other.fingerprint = ""
    for _ in range(2):
        assert capsys.readouterr().out == ""
        toy.train(tmp_path, data=same)
    assert "train has no fingerprint" in capsys.readouterr().out
    with pytest.raises(UserError, match="is not what"):
        toy.train(tmp_path, data=other)


@posix
@pytest.mark.parametrize("new", ["renamed", "elsewhere/run"])
def test_a_run_that_is_moved_while_it_trains_stops_and_continues_there(tmp_path, new):
    (tmp_path / "elsewhere").mkdir()
    move = At(3, lambda: (tmp_path / "run").rename(tmp_path / new))
    with pytest.raises(UserError, match="was moved or deleted during training"):
        toy.train(tmp_path / "run", None, [move], save_every=2)
    assert not (tmp_path / "run").exists()
    assert Checkpoints(tmp_path / new).last() == (3 if new == "renamed" else 2)
    assert toy.flat(toy.train(tmp_path / new)).equal(toy.flat(toy.train(tmp_path / "unbroken")))


@pytest.mark.parametrize("base", ["gpt", "plain folder"])
def test_a_chat_run_opens_after_its_base_has_moved_or_trained_on(trained, tmp_path, base):
    runs, (text, gpt), (talk, _) = tmp_path / "runs", trained("gpt"), trained("chat")
    if base == "gpt":
        shutil.copytree(gpt, runs / base)
    else:
        shutil.copytree(gpt / "export", runs / base, ignore=shutil.ignore_patterns("trainlib*"))
    summary = train("chat", runs / "chat", data_path=talk, base_model=runs / base)
    if base == "gpt":
        train("gpt", runs / base, data_path=text, resume=runs / base, total_steps=8)
    moved = runs.rename(tmp_path / "moved")
    assert trainlib.evaluate(moved / "chat")["val_loss"] == pytest.approx(summary["val_loss"])
    assert train("chat", moved / "chat", data_path=talk, base_model=moved / base) == summary


@pytest.mark.parametrize(
    ("changes", "offers_resume"),
    [({"lr": 0.02}, False), ({"lr": 0.02, "total_steps": 12}, True), ({"seed": 1}, False)],
)
def test_each_piece_of_advice_after_a_changed_setting_trains(tmp_path, changes, offers_resume):
    toy.train(run := tmp_path / "a")
    (tmp_path / "a-2").mkdir()
    with pytest.raises(UserError, match=r"new save_dir, such as \S+a-3\.") as refusal:
        toy.train(run, **changes)
    assert (f"set resume to {run}" in str(refusal.value)) == offers_resume
    assert toy.train(tmp_path / "a-3", **changes).summary["step"] == changes.get("total_steps", 8)
    if offers_resume:
        assert toy.train(run, resume=run, **changes).summary["step"] == 12


@pytest.mark.parametrize("into", ["a", "b"])
def test_a_new_rate_is_refused_where_no_update_is_left_for_it(tmp_path, into):
    toy.train(tmp_path / "a")
    with pytest.raises(UserError, match="none is left for the new lr"):
        toy.train(tmp_path / into, resume=tmp_path / "a", lr=0.02)
