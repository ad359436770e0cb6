"""The layers of the library, and what `import trainlib` offers."""

import ast
import re
import subprocess
import sys
from collections import defaultdict
from configparser import ConfigParser
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path

import pytest
from places import ROOT

import trainlib
from trainlib.core.reporting import read_log
from trainlib.recipes.catalog import recipe_names

BELOW = {
    "core": {"core"},
    "data": {"core", "data"},
    "models": {"core", "models"},
    "families": {"core", "data", "models"},
    "recipes": {"core", "data", "models", "families"},
}


def imports():
    """Each module in a layer and one that it imports, both as the parts after "trainlib"."""
    for file in (ROOT / "trainlib").glob("*/**/*.py"):
        *package, name = file.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), ".".join(package))
                names = [f"{source}.{alias.name}" for alias in node.names]
            for used in names:
                if used.startswith("trainlib."):
                    yield (*package[1:], name), tuple(used.split(".")[1:])


def test_imports_run_one_way_and_no_family_imports_another():
    found = list(imports())
    assert {user[0] for user, _ in found} == BELOW.keys()
    for user, used in found:
        within_a_family = user[0] == "families" and user[:2] == used[:2]
        shared_by_recipes = user[0] == used[0] == "recipes" and used[1].startswith("_")
        assert used[0] in BELOW[user[0]] or within_a_family or shared_by_recipes, (user, used)


def test_models_and_data_hold_only_what_several_recipes_use():
    direct, users = defaultdict(set), defaultdict(set)
    for user, used in imports():
        direct[user[:2]].add(used[:2])
    for recipe in recipe_names():
        waiting = [("recipes", recipe)]
        while waiting:
            for used in direct[waiting.pop()]:
                waiting += [used] * (recipe not in users[used])
                users[used].add(recipe)
    for file in [*ROOT.glob("trainlib/models/*.py"), *ROOT.glob("trainlib/data/*.py")]:
        assert file.stem == "__init__" or len(users[file.parent.name, file.stem]) > 1, file


def test_importing_trainlib_imports_no_torch_and_gives_the_version():
    code = "import sys, trainlib; print(trainlib.__version__, 'torch' in sys.modules)"
    settings = ConfigParser()
    settings.read(ROOT / "settings.ini")
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.split() == [settings["project"]["version"], "False"] and trainlib.__doc__


def test_editors_see_the_names_that_are_loaded_lazily():
    tree = ast.parse(Path(trainlib.__file__).read_text("utf-8"))
    [block] = [n for n in tree.body if isinstance(n, ast.If) and isinstance(n.test, ast.Name)]
    seen = {a.asname: n.module for n in block.body for a in getattr(n, "names", ())}
    assert sorted(seen) == trainlib.__all__ and set(seen) <= set(dir(trainlib))
    for name, module in seen.items():
        assert getattr(trainlib, name) is getattr(import_module(module), name)
    with pytest.raises(AttributeError, match="fitt"):
        trainlib.fitt  # noqa: B018


def test_the_example_of_the_readme_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"))[1], {})
    losses = read_log("runs/linear/train_log.csv")["batch_loss"]
    assert losses[-1] < losses[0] / 3
