"""The course's last exercise, as one more module among the recipes, with nothing else changed."""

import ast
import json
import shutil
import sys
from pathlib import Path

import nbformat
import pytest
from places import ROOT
from toy import At

import trainlib
import trainlib.recipes
from trainlib.commands.main import main
from trainlib.core.checkpoints import Checkpoints
from trainlib.core.errors import Stopped
from trainlib.core.files import read_json
from trainlib.core.reporting import read_log
from trainlib.recipes.catalog import find_recipe, recipe_names

LESSON = ROOT / "nbs" / "09_scaling_out.ipynb"
SMOKE = ["train", "names", "--preset", "smoke", "--device", "cpu"]


def last_solution():
    cells = nbformat.read(LESSON, 4).cells
    *_, cell = (cell for cell in cells if "solution" in cell.metadata.get("tags", []))
    check = ast.parse(cell.source).body[-1]
    assert ast.unparse(check).startswith("check_family(")
    return "\n".join(cell.source.splitlines()[: check.lineno - 1])


@pytest.fixture(scope="module", autouse=True)
def _names_module(tmp_path_factory):
    assert "names" not in recipe_names()
    folder = tmp_path_factory.mktemp("recipes")
    (folder / "names.py").write_text(last_solution(), encoding="utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainlib.recipes, "__path__", [*trainlib.recipes.__path__, str(folder)])
        yield
    sys.modules.pop("trainlib.recipes.names", None)
    vars(trainlib.recipes).pop("names", None)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("names") / "run"
    assert main([*SMOKE, "--save_dir", str(folder)]) == 0
    return folder


def printed(capsys, *words):
    capsys.readouterr()
    assert main([str(word) for word in words]) == 0
    return capsys.readouterr().out.strip()


def test_it_has_four_valid_presets_and_help_for_its_own_field(capsys):
    for preset in ("smoke", "cpu", "gpu", "full"):
        assert find_recipe("names").config_class.from_preset(preset).preset == preset
    with pytest.raises(SystemExit):
        main(["train", "names", "--help"])
    assert "units in the hidden layer" in capsys.readouterr().out


def test_it_learns_the_sample(run):
    held_out = read_log(run / "eval_log.csv")["val_loss"]
    assert held_out[-1] < held_out[0] / 2


def test_a_stopped_run_ends_as_an_unbroken_one(run, tmp_path, capsys):
    kind = find_recipe("names")
    with pytest.raises(Stopped):
        kind.train(
            kind.config_class.from_preset("smoke", device="cpu", save_dir=tmp_path), [At(70)]
        )
    assert Checkpoints(tmp_path).last() == 70
    assert printed(capsys, "generate", tmp_path, "--prompt", "KI").startswith("KI")

    assert "continuing from step 70" in printed(capsys, *SMOKE, "--save_dir", tmp_path)
    for file in ("train_log.csv", "eval_log.csv", "export/model.safetensors"):
        assert (tmp_path / file).read_bytes() == (run / file).read_bytes()


def test_eval_repeats_the_summary(run, capsys):
    measured = json.loads(printed(capsys, "eval", run, "--device", "cpu"))
    assert measured["val_loss"] == pytest.approx(read_json(run / "summary.json")["val_loss"])


def test_an_export_made_again_generates_without_its_run(run, tmp_path, capsys):
    copy = shutil.copytree(run, tmp_path / "copy", ignore=shutil.ignore_patterns("export"))
    export = Path(printed(capsys, "export", copy)).rename(tmp_path / "alone")
    shutil.rmtree(copy)
    name = printed(capsys, "generate", export, "--seed", 3)
    assert name and name == printed(capsys, "generate", run, "--seed", 3)


def test_it_learns_a_users_names_in_any_alphabet(run, tmp_path, capsys):
    own, mine = tmp_path / "my dogs.txt", tmp_path / "run"
    own.write_bytes("\r\n\r\n".join(f"Шарик {n}" for n in range(100)).encode("utf-8-sig"))
    printed(capsys, *SMOKE, "--data_path", own, "--save_dir", mine, "--width", 32)
    assert printed(capsys, "generate", mine, "--temperature", 0).startswith("Шарик ")
    fitted, other = (
        json.loads(printed(capsys, "eval", r, "--data_path", own)) for r in (mine, run)
    )
    assert fitted["val_loss"] < other["val_loss"] / 2


def test_a_base_model_that_it_would_ignore_is_refused(run, tmp_path, capsys):
    assert main([*SMOKE, "--save_dir", str(tmp_path), "--base_model", str(run)]) == 2
    assert "cannot start from a base_model" in capsys.readouterr().err
