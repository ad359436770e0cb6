"""The layers of the library, and what `import trainlib` offers."""

import ast
import re
import subprocess
import sys
from collections import defaultdict
from configparser import ConfigParser
from graphlib import TopologicalSorter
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
    "commands": {"core", "data", "models", "families", "recipes", "commands"},
}
FILES = [f for f in ROOT.glob("trainlib/**/*.py") if f.stem != "_modidx" and f.stat().st_size]
TREES = {
    f.relative_to(ROOT).with_suffix("").parts[1:]: ast.parse(f.read_text("utf-8")) for f in FILES
}


def imports():
    """Each module and a name that it imports, both as the parts after "trainlib"."""
    for module, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                package = ".".join(["trainlib", *module[:-1]])
                source = resolve_name("." * node.level + (node.module or ""), package).split(".")
                if source[0] == "trainlib":
                    yield from ((module, (*source[1:], alias.name)) for alias in node.names)


def graph():
    direct = defaultdict(set)
    for user, used in imports():
        direct[user].add(used if used in TREES else used[:-1])
    return direct


def test_imports_run_one_way_and_no_family_or_recipe_imports_another():
    found = [(user, used) for user, used in imports() if len(user) > 1]
    assert {user[0] for user, _ in found} == BELOW.keys()
    for user, used in found:
        within_a_family = user[0] == "families" and user[:2] == used[:2]
        shared_by_recipes = user[0] == used[0] == "recipes" and used[1] not in recipe_names()
        assert used[0] in BELOW[user[0]] or within_a_family or shared_by_recipes, (user, used)


def test_there_is_no_import_circle():
    assert len(list(TopologicalSorter(graph()).static_order())) >= len(TREES) - 5


def test_an_underscore_means_used_in_this_file_only():
    assert [module for module in TREES if re.match("_[a-z]", module[-1])] == []
    assert [pair for pair in imports() if re.match("_[a-zA-Z]", pair[1][-1])] == []
    homes = defaultdict(set)
    ours = set()
    for module, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute):
                homes[node.attr].add(module)
                ours |= {(module, node.attr)} if isinstance(node.ctx, ast.Store) else set()
            elif isinstance(node, ast.ClassDef):
                for line in node.body:
                    target = getattr(line, "targets", [getattr(line, "target", line)])[0]
                    ours.add((module, getattr(target, "id", getattr(target, "name", ""))))
    private = {name for _, name in ours if re.match("_[a-z]", name)}
    used = [(module, name) for name in private for module in homes[name]]
    assert [pair for pair in used if pair not in ours] == []


def test_models_and_data_hold_only_what_several_recipes_use():
    direct = graph()
    users = defaultdict(set)
    for recipe in recipe_names():
        waiting = [("recipes", recipe)]
        while waiting:
            for used in direct[waiting.pop()]:
                waiting += [used] * (recipe not in users[used])
                users[used].add(recipe)
    for module in TREES:
        assert module[0] not in ("models", "data") or len(users[module]) > 1, module


def test_a_learner_finds_only_the_lessons_and_the_chapters_mirror_the_library():
    names = {path.name for path in (ROOT / "nbs").iterdir() if not path.name.startswith(".")}
    assert {name for name in names if not re.match(r"\d\d.*\.ipynb", name)} <= {
        "index.ipynb",
        "lib",
        "runs",
    }
    for chapter in ROOT.glob("nbs/lib/**/[a-z]*.ipynb"):
        parts = chapter.relative_to(ROOT / "nbs/lib").with_suffix("").parts
        assert parts in TREES or (f"__{parts[0]}__",) in TREES or ".ipynb_checkpoints" in parts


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
