"""Runs written by earlier releases must still open. Never regenerate one: add a folder beside it.

Each is two updates of a recipe's smoke preset on the sample data, with a still smaller model.
"""

import shutil

import pytest
from places import STORED_RUNS
from small import out_for

import trainlib
from trainlib.core.files import read_json
from trainlib.core.reporting import read_log
from trainlib.recipes.catalog import recipe_names

STORED = sorted(STORED_RUNS.glob("v*/*.zip"))


def test_every_recipe_has_a_stored_run():
    assert {archive.stem for archive in STORED} == set(recipe_names()) - {"dpo", "grpo"}


@pytest.mark.parametrize("archive", STORED, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_stored_run_evaluates_generates_and_continues(archive, tmp_path):
    run, name = tmp_path / "run", archive.stem
    shutil.unpack_archive(archive, run)
    stored = read_json(run / "summary.json")["val_loss"]
    assert trainlib.evaluate(run, device="cpu")["val_loss"] == pytest.approx(stored, rel=0.02)

    out = out_for(name, tmp_path)
    trainlib.generate(run, "one", out=out, seed=0, device="cpu")
    assert out.stat().st_size > 0

    before = read_log(run / "train_log.csv")["batch_loss"]
    summary = trainlib.train(
        name, resume=run, save_dir=tmp_path / "more", total_steps=3, device="cpu"
    )
    assert summary["total_steps"] == 3
    assert read_log(tmp_path / "more/train_log.csv")["batch_loss"][:2] == before
