"""The manual's recipe, in a user's own file, gets every command."""

import json
import re
import shlex
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
from places import ROOT
from toy import At

import trainlib
from trainlib.commands.main import main
from trainlib.core.checkpoints import Checkpoints
from trainlib.core.errors import Stopped
from trainlib.core.files import read_json
from trainlib.core.reporting import read_log
from trainlib.data.files import sample_path
from trainlib.recipes.catalog import find_recipe

PAGE = (ROOT / "docs/own-recipe.md").read_text("utf-8")
CODE = re.search(r"(?s)```python\n(.*?)```", PAGE)[1]
COMMANDS = [shlex.split(line) for line in re.findall(r"(?m)^    trainlib (.*)", PAGE)]
TRAIN = COMMANDS[1][:-2]  # without its save_dir
OWN = ["--recipe", "names.py:Names"]
RUN = Path("runs/names")


@pytest.fixture(scope="module", autouse=True)
def _home(tmp_path_factory):
    plays = "".join(file.read_text("utf-8") for file in sample_path("plays").glob("*.txt"))
    names = sorted({name.title() for name in re.findall(r"(?m)^([A-Z ]+):$", plays)})
    with chdir(tmp_path_factory.mktemp("names")):
        Path("names.py").write_text(CODE, "utf-8")
        Path("names.csv").write_text("\n".join(["name,id", ",0", *(f"{name},1" for name in names)]))
        assert [main(words) for words in COMMANDS] == [0] * 5
        yield


def printed(capsys, *words, status=0):
    capsys.readouterr()
    assert main([str(word) for word in words]) == status
    return capsys.readouterr()[bool(status)].strip()


def test_it_is_short_and_has_help_for_its_own_field(capsys):
    assert CODE.count("\n") < 80
    with pytest.raises(SystemExit):
        main(["train", "names.py:Names", "--help"])
    assert "units in the hidden layer" in capsys.readouterr().out


def test_it_learns_and_lists_what_it_skips(capsys):
    held_out = read_log(RUN / "eval_log.csv")["val_loss"]
    assert min(held_out) < 0.7 * held_out[0]
    assert (RUN / "skipped.txt").read_text() == "names.csv, line 2: no name\n"
    shown = printed(capsys, *COMMANDS[0])
    assert f"Training: {read_json(RUN / 'summary.json')['examples_used']:,} examples" in shown
    assert "skipped: 1" in shown


def test_a_stopped_run_ends_as_an_unbroken_one(tmp_path, capsys):
    kind = find_recipe("names.py:Names")
    fields = {"data_path": "names.csv", "total_steps": 300, "lr": 0.01, "save_dir": tmp_path}
    with pytest.raises(Stopped):
        kind.train(kind.config_class.from_preset(**fields), [At(70)])
    assert Checkpoints(tmp_path).last() == 70
    assert trainlib.load(tmp_path, recipe=kind).generate("Ki").startswith("Ki")
    assert "continuing from step 70" in printed(capsys, *TRAIN, "--save_dir", tmp_path)
    weights = Checkpoints(RUN).path(300).relative_to(RUN) / "model.safetensors"
    for file in ("train_log.csv", "eval_log.csv", weights):
        assert (tmp_path / file).read_bytes() == (RUN / file).read_bytes()


def test_eval_repeats_the_summary_and_writes_predictions(capsys):
    measured = json.loads(printed(capsys, "eval", RUN, *OWN))
    assert measured["val_loss"] == pytest.approx(read_json(RUN / "summary.json")["val_loss"])
    rows = list(map(json.loads, Path("predictions.jsonl").read_text().splitlines()))
    assert rows and all(row["prediction"].startswith(row["input"]) for row in rows)


def test_an_export_made_again_generates_without_its_run(tmp_path, capsys):
    copy = shutil.copytree(RUN, tmp_path / "copy", ignore=shutil.ignore_patterns("export"))
    export = Path(printed(capsys, "export", copy, *OWN)).rename(tmp_path / "alone")
    shutil.rmtree(copy)
    name = printed(capsys, "generate", export, *OWN, "--seed", 3)
    assert name and name == printed(capsys, "generate", RUN, *OWN, "--seed", 3)


def test_it_learns_a_users_names_in_any_alphabet(tmp_path, capsys):
    own = tmp_path / "my dogs.csv"
    own.write_bytes(
        "\r\n\r\n".join(["Name", *(f"Шарик {n}" for n in range(100))]).encode("utf-8-sig")
    )
    printed(capsys, *TRAIN, "--data_path", own, "--save_dir", tmp_path / "run", "--width", 32)
    assert printed(capsys, "generate", tmp_path / "run", *OWN, "--temperature", 0).startswith(
        "Шарик "
    )
    fitted, other = (
        json.loads(printed(capsys, "eval", run, *OWN, "--data_path", own))["val_loss"]
        for run in (tmp_path / "run", RUN)
    )
    assert fitted < other / 2


def test_a_base_model_that_it_would_ignore_is_refused(tmp_path, capsys):
    error = printed(capsys, *TRAIN, "--save_dir", tmp_path, "--base_model", RUN, status=2)
    assert "cannot start from a base_model" in error


@pytest.mark.parametrize("command", ["eval", "generate", "export", "chat"])
def test_no_file_is_run_because_a_run_names_it(command, tmp_path, capsys):
    assert "--recipe FILE.py:CLASS" in printed(capsys, command, RUN, status=2)
    (tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'sprung')!r}, 'w')")
    run = shutil.copytree(RUN, tmp_path / "run")
    record = read_json(run / "config.json") | {"recipe": f"{tmp_path / 'trap.py'}:Names"}
    (run / "config.json").write_text(json.dumps(record))
    printed(capsys, command, run, status=2)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("class Names(", "class Other("), "is not a subclass of trainlib.Recipe"),
        (("def examples(", "def read("), "lacks the methods examples"),
        (('recipe = "names"', 'recipe = "gpt"'), "a name of its own"),
        (('recipe = "names"', 'recipe = "other"'), "made by the recipe 'names'"),
    ],
)
def test_a_wrong_file_is_explained(tmp_path, capsys, change, message):
    (tmp_path / "a.py").write_text(CODE.replace(*change), "utf-8")
    assert message in printed(capsys, "eval", RUN, "--recipe", f"{tmp_path}/a.py:Names", status=2)
