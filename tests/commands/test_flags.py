"""The flags of each command, and its help."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import small
from places import ROOT
from surface import COMMANDS

import trainlib
from trainlib.commands.main import main
from trainlib.recipes.catalog import find_recipe, recipe_names

QUICK = """
import contextlib, runpy, sys
helps = [f"{command} --help" for command in ("", "train", "gather", "lessons", "run", "check")]
for words in ("--version", *helps):
    sys.argv = ["trainlib", *words.split()]
    with contextlib.suppress(SystemExit):
        runpy.run_module("trainlib", run_name="__main__")
assert "torch" not in sys.modules
"""


def help_of(capsys, *words):
    with pytest.raises(SystemExit):
        main([*map(str, words), "--help"])
    return capsys.readouterr().out


def test_the_version_and_the_help_import_no_torch():
    done = subprocess.run([sys.executable, "-c", QUICK], capture_output=True, text=True, check=True)
    assert done.stdout.startswith(f"trainlib {trainlib.__version__}\n")
    assert done.stdout.count("usage: trainlib") == 6


@pytest.mark.parametrize("recipe", recipe_names())
def test_the_help_explains_each_field(recipe, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    printed = help_of(capsys, "train", recipe)
    for name, item in find_recipe(recipe).config_class.options().items():
        assert f"--{name} " in printed and item.metadata["help"] in printed
    assert "--schedule cosine|linear|constant" in printed
    assert f"smoke: runs/{recipe}-smoke" in printed and "[0.8]" in printed


@pytest.mark.parametrize("command", ["train", "preview"])
@pytest.mark.parametrize("recipe", recipe_names())
def test_the_help_opens_with_two_examples_and_a_dozen_flags(command, recipe, capsys):
    opening, rest = help_of(capsys, command, recipe).split(f"\nthe {recipe} recipe:\n")
    assert opening.count(f"\n  trainlib {command} {recipe} --") == 2
    first = re.findall(r"(?m)^  --(\w+)", opening)
    assert first[:2] == ["preset", "data_path"] and 10 <= len(first) <= 13
    own = re.findall(r"(?m)^  --(\w+)", rest.partition("\n\n")[0])
    assert own and not set(own) & set(trainlib.RecipeConfig.options())


@pytest.mark.parametrize("command", sorted(COMMANDS))
def test_each_help_has_an_example(command, capsys):
    assert f"\n  trainlib {command}" in help_of(capsys, command)


def test_a_runs_options_are_flags_wherever_the_run_stands(gpt_run, capsys):
    assert "--top_k N" in help_of(capsys, "generate", gpt_run)
    assert "--top_k" not in help_of(capsys, "generate")
    flags = ["--prompt", "KING", "--seed=1", "--max-new-tokens", "3"]
    assert main(["generate", *flags, str(gpt_run)]) == 0
    assert (
        capsys.readouterr().out
        == trainlib.generate(gpt_run, "KING", seed=1, max_new_tokens=3) + "\n"
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train gpt --batchsize 4", "Did you mean --batch_size?"),
        ("train gpt --preview_prompt two words", "'words' belongs to no flag"),
        ("train --preset smoke gpt", "Choose from: FILE.py:CLASS, chat"),
        ("generate nowhere --temperature 0", "nowhere is not a run folder"),
    ],
)
def test_a_slip_is_named(words, message, capsys):
    assert main(words.split()) == 2 and message in capsys.readouterr().err


def test_a_users_recipe_file_is_run_once_for_a_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code = re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs/own-recipe.md").read_text("utf-8"))
    Path("names.py").write_text(code[1] + "print('the file is run')\n", "utf-8")
    Path("names.csv").write_text("\n".join(["name", *small.COLOURS]))
    Path("mine.txt").write_text("mine")
    for words in [
        "preview names.py:Names --data_path names.csv",
        "train names.py:Names --data_path names.csv --total_steps 1 --save_dir run",
        "gather names.py:Names models",
        "generate --recipe=names.py:Names run --max_new_tokens 2 --out mine.txt --overwrite",
        "eval run --recipe names.py:Names",
        "export run --recipe names.py:Names --dtype bf16",
    ]:
        assert main(words.split()) == 0
        assert "".join(capsys.readouterr()).count("the file is run") == 1, words
