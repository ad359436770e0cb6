"""Describes what programs can rely on. `python tests/surface.py FILE.json` stores a release's."""

import ast
import dataclasses
import inspect
import io
import json
import re
import sys
from contextlib import redirect_stdout, suppress
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import trainlib
from trainlib import api
from trainlib.cli import main

PACKAGE = Path(trainlib.__file__).parent
SPECIAL = ("__init__", "__call__", "__len__", "__iter__", "__str__")


def literal(value):
    """A default as text, if it has a form that stays the same between processes."""
    with suppress(ValueError, SyntaxError):
        ast.literal_eval(repr(value))
        return repr(value)
    return "..."


def signature(function):
    """Such as ["a", "b=1", "*c", "!d=2", "**e"], where ! marks a keyword-only parameter."""
    marks = {"VAR_POSITIONAL": "*", "KEYWORD_ONLY": "!", "VAR_KEYWORD": "**"}
    return [
        marks.get(item.kind.name, "")
        + name
        + ("" if item.default is item.empty else f"={literal(item.default)}")
        for name, item in inspect.signature(function).parameters.items()
    ]


def is_method(member):
    return inspect.isfunction(member) or inspect.ismethod(member)


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).startswith("trainlib")


def assigned_on_self(kind):
    tree = ast.parse(inspect.getsource(sys.modules[kind.__module__]))
    return {
        node.attr
        for body in tree.body
        if getattr(body, "name", "") == kind.__name__
        for node in ast.walk(body)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if getattr(node.value, "id", "") == "self"
    }


def describe_class(kind):
    ours, found = [base for base in kind.__mro__ if is_ours(base)], {}
    for base in ours:
        for name in (*vars(base), *vars(base).get("__annotations__", ()), *assigned_on_self(base)):
            if not name.startswith("_") or name in SPECIAL:
                member = getattr(kind, name, None)
                found[f".{name}"] = signature(member) if is_method(member) else []
    if issubclass(kind, tuple):
        found[".__new__"] = signature(kind)
    if dataclasses.is_dataclass(kind):
        found |= {f" field {item.name}": [] for item in dataclasses.fields(kind)}
    bases = (base.__name__ for base in kind.__mro__[1:-1] if not base.__name__.startswith("_"))
    return found | {f" is a {name}": [] for name in bases}


def describe_module(path):
    module = import_module(path)
    found = {path: []}
    for name in getattr(module, "__all__", ()):
        thing = getattr(module, name)
        found[f"{path}:{name}"] = signature(thing) if inspect.isfunction(thing) else []
        if inspect.isclass(thing) and is_ours(thing):
            found |= {f"{path}:{name}{key}": v for key, v in describe_class(thing).items()}
    return found


def flags(*words):
    with redirect_stdout(io.StringIO()) as printed, suppress(SystemExit):
        main([*words, "--help"])
    return re.findall(r"(?m)^  (?:-h, )?(--?\w+)", printed.getvalue())


def describe_commands():
    found = {(command,): flags(command) for command in ("eval", "export", "run", "lessons")}
    for recipe in api.recipe_names():
        found |= {(command, recipe): flags(command, recipe) for command in ("train", "gather")}
        with TemporaryDirectory() as export:
            label = {"format_version": 1, "recipe": recipe}
            Path(export, "trainlib.json").write_text(json.dumps(label))
            found["generate", recipe] = flags("generate", export)
    return {f"trainlib {' '.join(words)} {flag}": [] for words in found for flag in found[words]}


def describe_lessons():
    return {
        f"{lesson.name} -p {name}": []
        for lesson in sorted(PACKAGE.parent.glob("nbs/[0-9]*.ipynb"))
        for cell in json.loads(lesson.read_bytes())["cells"]
        if "parameters" in cell["metadata"].get("tags", [])
        for name in re.findall(r"(?m)^(\w+) =", "".join(cell["source"]))
    }


def public_modules():
    names = (file.relative_to(PACKAGE.parent).with_suffix("") for file in PACKAGE.rglob("*.py"))
    return sorted(".".join(name.parts) for name in names if not name.name.startswith("_"))


def describe(modules):
    """Every name, field, flag and lesson parameter, with its signature if it has one."""
    found = describe_commands() | describe_lessons()
    for path in modules:
        with suppress(ModuleNotFoundError):
            found |= describe_module(path)
    return found


if __name__ == "__main__":
    entries = sorted(describe(public_modules()).items())
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in entries)
    Path(sys.argv[1]).write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
