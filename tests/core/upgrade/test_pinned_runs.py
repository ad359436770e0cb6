"""The runs of release 0.3, finished and half-way, give what that release gave.

stored_runs/v3/make.py says how they were made. The data of a `mended` case is of a kind that the
release misread, so such a run continues on other examples, and says so.
"""

import csv
import json
import math
import runpy
import shutil
import tarfile
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from outputs import alike
from places import STORED_RUNS
from safetensors.torch import load_file

import trainlib
from trainlib.core.reporting import read_log

FOLDER = STORED_RUNS / "v3"
EXPECTED = json.loads((FOLDER / "expected.json").read_text("utf-8"))
PROGRAMS = runpy.run_path(str(FOLDER / "programs.py"))
RECIPE_CASES = [name for name in EXPECTED if "recipe" in EXPECTED[name]]
PLAIN_CASES = [name for name in RECIPE_CASES if "mended" not in name]
STEPS, HALF = 40, 20


@pytest.fixture
def stored(case, tmp_path, monkeypatch):
    """Unpacks a case as the working folder, and gives what the release recorded of it."""
    with tarfile.open(FOLDER / f"{case.removesuffix('-mended')}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    root = tmp_path / case
    for record in root.glob("*/config.json"):
        record.write_text(record.read_text("utf-8").replace("{root}", root.as_posix()), "utf-8")
    monkeypatch.chdir(root)
    return EXPECTED[case]


def generates_as(run, model, stored):
    """Whether `model` generates what the release generated from `run`."""
    [old] = Path().glob(f"{run}.*")
    new = old.with_stem(f"new-{len(list(Path().iterdir()))}")
    trainlib.generate(model, stored["prompt"], out=new, device="cpu", **stored["options"])
    return alike(old, new)


def assert_measures(found, recorded, case):
    assert found.keys() >= recorded.keys()
    names = [name for name in recorded if not name.endswith(("_low", "_high"))]
    if case == "seq2seq":  # its release forgave an answer that had lost its line breaks
        names = ["val_loss", "examples"]
    for name in names:
        assert found[name] == pytest.approx(recorded[name], rel=2e-3, abs=1e-4), name


def train(stored, run, **changes):
    fields = stored["fields"] | {"save_dir": run} | changes
    if "recipe" in stored:
        return trainlib.train(stored["recipe"], "smoke", **fields)
    task, examples, held_out = PROGRAMS[stored["program"]]()
    return trainlib.fit(task, trainlib.TrainConfig(**fields), examples, held_out)


def losses(run):
    return read_log(f"{run}/train_log.csv")["batch_loss"]


def assert_same_hold_out(run, stored):
    """A clip that is marked for review may be left out of it, but no other leaves or joins."""
    trainlib.evaluate(run, device="cpu", out="held-out.jsonl")
    rows = Path("held-out.jsonl").read_text("utf-8").splitlines()
    now, before = {json.loads(row)["input"] for row in rows}, set(stored["held_out"])
    tables = (csv.DictReader(f.read_text("utf-8").splitlines()) for f in Path().glob("clips/*.csv"))
    marked = {row["text"] for table in tables for row in table if row["review"]}
    assert before - marked <= now <= before


@pytest.mark.parametrize("case", PLAIN_CASES)
@pytest.mark.parametrize("run", ["finished", "halfway"])
def test_a_run_evaluates_generates_and_exports_as_it_did(case, run, stored):
    record = Path(run, "config.json").read_bytes()
    assert_measures(trainlib.evaluate(run, device="cpu"), stored[run], case)
    assert generates_as(run, run, stored)
    shutil.rmtree(f"{run}/export")
    export = trainlib.export(run, device="cpu")
    assert generates_as(run, export, stored)
    assert Path(run, "config.json").read_bytes() == record, "only continuing may rewrite it"


@pytest.mark.parametrize("case", PLAIN_CASES)
def test_an_export_that_has_left_its_run_evaluates_and_generates_as_it_did(case, stored):
    export = shutil.move("finished/export", "lone")
    shutil.rmtree("finished")
    found = trainlib.evaluate(export, stored["fields"]["data_path"], device="cpu")
    assert_measures(found, stored["export"], case)
    assert generates_as("finished", export, stored)


@pytest.mark.parametrize("case", [*PLAIN_CASES, "fit"])
def test_a_halfway_run_ends_as_it_did(case, stored):
    summary = train(stored, "halfway")
    assert losses("halfway") == pytest.approx(losses("finished"), rel=2e-3)
    assert summary["val_loss"] == pytest.approx(stored["summary"]["val_loss"], rel=2e-3)
    for name in ("step", "total_steps", "examples_used", "examples_skipped"):
        assert summary[name] == stored["summary"][name]


@pytest.mark.parametrize("case", EXPECTED)
def test_a_finished_run_stays_finished_and_can_be_lengthened(case, stored):
    before = losses("finished")
    assert train(stored, "finished")["val_loss"] == stored["summary"]["val_loss"]
    summary = train(stored, "finished", resume="finished", total_steps=STEPS + 2)
    assert summary["total_steps"] == len(losses("finished")) == STEPS + 2
    assert losses("finished")[:STEPS] == before
    if "recipe" in stored:
        assert_same_hold_out("finished", stored)


@pytest.mark.parametrize("case", [name for name in RECIPE_CASES if "mended" in name])
def test_a_misread_run_continues_on_corrected_data_with_its_hold_out(case, stored, capsys):
    assert_same_hold_out("halfway", stored)
    assert generates_as("halfway", trainlib.export("halfway", device="cpu"), stored)
    capsys.readouterr()
    assert train(stored, "halfway")["total_steps"] == STEPS
    assert ("sRGB" if stored["recipe"] == "flow" else "review") in capsys.readouterr().out
    assert losses("halfway") != pytest.approx(losses("finished"), rel=2e-3)
    assert losses("halfway")[:HALF] == losses("finished")[:HALF]
    assert all(map(math.isfinite, losses("halfway")))
    assert_same_hold_out("halfway", stored)


@pytest.mark.parametrize("case", ["fit"])
def test_fit_exports_the_weights_that_it_did_and_leaves_the_frozen_layer_alone(case, stored):
    assert train(stored, "halfway")["accuracy"] == pytest.approx(stored["summary"]["accuracy"])
    old, new = (load_file(f"{run}/export/model.safetensors") for run in ("finished", "halfway"))
    torch.testing.assert_close(new, old, rtol=0, atol=1e-4)
    assert torch.equal(new["0.weight"], PROGRAMS[stored["program"]]()[0].model[0].weight)


@pytest.mark.parametrize("case", ["fit-mended"])
def test_fit_continues_a_run_whose_checkpoint_has_no_criterion(case, stored):
    summary = train(stored, "halfway")
    assert summary["total_steps"] == STEPS
    assert losses("halfway")[:HALF] == losses("finished")[:HALF]
    assert summary["val_loss"] < read_log("halfway/eval_log.csv")["val_loss"][2]


@pytest.mark.parametrize("case", [*PLAIN_CASES, "fit"])
def test_the_code_of_its_model_card_runs_on_the_export_and_on_a_new_one(case, stored):
    card = Path("finished/export/README.md").read_text("utf-8")
    code = card.split("```python")[1].split("```")[0]
    train(stored, "halfway")
    for run in ("finished", "halfway"):
        with chdir(run):
            exec(code, variables := {})
        assert variables.keys() & {"pipeline", "model", "wave", "voice", "weights"}
