"""A run on data that release 0.3 misread goes on with the corrected examples and its own hold-out.

stored_runs/v3-misread/make.py says how they were made.
"""

import json
import re
import tarfile
from pathlib import Path

import pytest
from places import STORED_RUNS

import trainlib
from trainlib.core.errors import UserError
from trainlib.core.files import read_json
from trainlib.data.text import pieces
from trainlib.recipes.catalog import recipe_of

EVERY = set(range(40))
# The numbers of the rows that may be trained on now, and of those that may stay held out.
CASES = {
    "merged": (set(range(10)), EVERY),
    "split_column": (set(range(20)), EVERY),
    "overlap": (set(range(20)), EVERY),
    "rejected": ({n for n in EVERY if n % 4}, {n for n in EVERY if n % 4}),
    "context": (EVERY, EVERY),
    "captions": (EVERY, EVERY),
}


@pytest.fixture
def stored(case, tmp_path, monkeypatch):
    with tarfile.open(STORED_RUNS / "v3-misread/misread.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path / case)
    record = Path("run/config.json")
    record.write_text(record.read_text("utf-8").replace("{root}", Path.cwd().as_posix()), "utf-8")
    return read_json(Path("expected.json"))


def numbers(texts):
    return {int(re.search(r"ask (\d+)", text)[1]) for text in texts}


def parts_of(run):
    recipe = recipe_of(Path(run)).load(run, device="cpu")
    recipe.data()
    return recipe.run_parts


def lengthen(stored, capsys):
    record = Path("run/config.json").read_bytes()
    trainlib.train(stored["recipe"], resume="run", save_dir="more", total_steps=2, device="cpu")
    assert "misread this run's data" in capsys.readouterr().out
    assert Path("run/config.json").read_bytes() == record
    assert read_json(Path("more/config.json"))["format_version"] == 4


@pytest.mark.parametrize("case", CASES)
def test_it_continues_on_the_corrected_rows_and_keeps_its_hold_out(case, stored, capsys):
    trainable, holdable = CASES[case]
    held = numbers(stored["held_out"])
    twins = {n ^ 1 for n in held} if case == "captions" else set()  # of the same pictures
    lengthen(stored, capsys)
    for run in ("run", "more"):
        parts = parts_of(run)
        assert numbers(one.text for one in parts.held) == held & holdable
        assert numbers(one.text for one in parts.train) == trainable - held - twins
    assert capsys.readouterr().out.count("misread") == 1, "the continued run is a current one"


@pytest.mark.parametrize("case", ["readme"])
def test_a_readme_is_no_longer_trained_on(stored, capsys):
    loss = trainlib.evaluate("run", device="cpu")["val_loss"]
    assert loss == pytest.approx(stored["summary"]["val_loss"], rel=1e-4)
    lengthen(stored, capsys)
    parts = parts_of("more")
    train, held = ("".join(pieces(part)) for part in (parts.train, parts.held))
    assert "README" not in train and "Line 0 of a.txt" in train
    assert "Line 39 of a.txt" in held and "Line 39" not in train


@pytest.mark.parametrize("case", ["rejected", "split_column"])
def test_changed_data_is_still_refused(stored):
    with Path("data.jsonl").open("a") as file:
        print(json.dumps({"prompt": "ask 40", "completion": "say 40"}), file=file)
    with pytest.raises(UserError, match="data has changed"):
        trainlib.evaluate("run", device="cpu")
    with pytest.raises(UserError, match="is not what"):
        trainlib.train(stored["recipe"], resume="run", save_dir="more", total_steps=2, device="cpu")
