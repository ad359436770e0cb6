"""Runs that a release trained until they had learned something must give what they gave then.

Each archive has the run, its data and cache, what it generated, and in expected.json its settings
and losses. Paths in it were made relative. Never regenerate one: add a folder beside it.
"""

import shutil
from pathlib import Path

import pytest
import torch
from outputs import alike
from places import STORED_RUNS
from safetensors.torch import load_file

import trainlib
from trainlib.core.files import read_json
from trainlib.core.reporting import read_log
from trainlib.recipes import base as recipe
from trainlib.recipes.catalog import find_recipe

ARCHIVES = sorted(STORED_RUNS.glob("learned-*/*.zip"))
UNFINISHED = [archive for archive in ARCHIVES if "unfinished" in archive.stem]


def over(archives):
    return pytest.mark.parametrize("stored", archives, indirect=True, ids=lambda path: path.stem)


@pytest.fixture
def stored(request, tmp_path, monkeypatch):
    shutil.unpack_archive(request.param, tmp_path)
    monkeypatch.chdir(tmp_path)
    if (tmp_path / "cache").exists():
        monkeypatch.setenv("TRAINLIB_CACHE", str(tmp_path / "cache"))
    return read_json(tmp_path / "expected.json")


def evaluates_as_stored(stored):
    return abs(trainlib.evaluate("run", device="cpu")["val_loss"] - stored["val_loss"]) < 1e-4


def generates_as_stored(stored):
    old, new = Path(stored["output"]), Path(f"new_{stored['output']}")
    trainlib.generate("run", stored["prompt"], out=new, device="cpu", **stored["options"])
    return alike(old, new)


def test_every_released_recipe_has_one():
    names = {"gpt", "chat", "scripted", "seq2seq", "tts", "flow", "gpt-unfinished"}
    assert names <= {archive.stem for archive in ARCHIVES}


@over(ARCHIVES)
def test_it_evaluates_and_generates_as_it_did_also_when_exported_again(stored):
    assert stored["val_loss"] < 0.7 * read_log("run/eval_log.csv")["val_loss"][0]
    assert evaluates_as_stored(stored)
    assert generates_as_stored(stored)
    loaded = find_recipe(stored["recipe"]).load("run", device="cpu").saved_weights()
    *_, newest = sorted(Path("run/checkpoints").iterdir())
    saved = load_file(min(newest.glob("*.safetensors")))  # the average, if there is one
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)
    trainlib.export("run", device="cpu")
    assert generates_as_stored(stored)


@over(UNFINISHED)
def test_an_unfinished_one_ends_as_it_did(stored):
    summary, ending = (
        trainlib.train(stored["recipe"], "smoke", **stored["fields"]),
        stored["ending"],
    )
    losses = read_log("run/train_log.csv")["batch_loss"][-len(ending["batch_loss"]) :]
    assert losses == pytest.approx(ending["batch_loss"], abs=1e-3)
    assert summary["val_loss"] == pytest.approx(ending["val_loss"], abs=1e-3)


@over(ARCHIVES)
def test_one_tensor_left_unloaded_is_noticed(stored, monkeypatch):
    load_weights = recipe.load_weights

    def all_but_one(into, weights, source):
        name = next(name for name in into if into[name].ndim > 1)
        load_weights(into, weights | {name: into[name].clone()}, source)

    monkeypatch.setattr(recipe, "load_weights", all_but_one)
    assert not evaluates_as_stored(stored)
