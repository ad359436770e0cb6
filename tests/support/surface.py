"""What a release promises. `python tests/support/surface.py tests/released/VERSION` records it."""

import inspect
import io
import json
import re
import sys
from contextlib import redirect_stdout, suppress
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory

import trainlib
from trainlib.commands.main import main

ROOT = Path(trainlib.__file__).parents[1]
RECIPES = ["gpt", "chat", "scripted", "seq2seq", "tts", "voice", "flow"]
FOR_EACH_RECIPE = ["train", "preview", "gather", "generate"]
OTHERS = ["check", "compare", "eval", "export", "lessons", "run", "transcribe"]
COMMANDS = [*FOR_EACH_RECIPE, *OTHERS, "chat"]
# Below the top level, all that the manual, the lessons' exercises and the model cards show.
DEEPER = [
    "trainlib.core.reporting.read_log",
    "trainlib.exercises.check",
    "trainlib.families.flow.judge.judge",
    "trainlib.families.speech.speaking.generate_codes",
    "trainlib.families.speech.synthesizer.Synthesizer",
    "trainlib.families.speech.voice.Voice",
    "trainlib.models.sampling.Sampling",
]
# Users get these from `load`, and never call the class.
LOADED = ("Synthesizer", "Voice")


def parameters(name):
    """Such as ["a", "b=", "*c", "!d=", "**e"]. A = marks a default, and a ! a keyword-only one."""
    marks = {"VAR_POSITIONAL": "*", "KEYWORD_ONLY": "!", "VAR_KEYWORD": "**"}
    found = inspect.signature(resolve_name(name)).parameters.values()
    return [
        marks.get(item.kind.name, "") + item.name + "=" * (item.default is not item.empty)
        for item in found
        if not item.name.startswith("_") and item.name != "given"
    ]


def promised_names():
    """Each name with its parameters, or with None where only the name is promised."""
    found = {}
    for name in [*(f"trainlib.{name}" for name in trainlib.__all__), *DEEPER]:
        thing, found[name] = resolve_name(name), None
        if not callable(thing) or name.endswith(("Recipe", "Stopped", "UserError")):
            continue
        if not name.endswith(LOADED):
            found[name] = " ".join(parameters(name))
        for method, member in inspect.getmembers(thing, inspect.isroutine):
            if not method.startswith("_") and "trainlib" in str(member.__module__):
                found[f"{name}.{method}"] = " ".join(parameters(f"{name}.{method}"))
    return found


@cache
def flags(command):
    """The flags that --help lists. In "generate gpt", the recipe stands for a run of it."""
    words = command.split()
    with TemporaryDirectory() as export, redirect_stdout(io.StringIO()) as printed:
        if words[0] in ("generate", "chat"):
            label = {"format_version": 1, "recipe": words[1]}
            Path(export, "trainlib.json").write_text(json.dumps(label))
            words[1] = export
        with suppress(SystemExit):
            main([*words, "--help"])
    return re.findall(r"(?m)^  (?:-h, )?(--?\w+)", printed.getvalue())


def promised_flags():
    commands = [*OTHERS, "chat chat"]
    for command in FOR_EACH_RECIPE:
        commands += [f"{command} {recipe}" for recipe in RECIPES]
    return {command: " ".join(flags(command)) for command in commands}


def lesson_parameters(name):
    cells = json.loads((ROOT / "nbs" / name).read_bytes())["cells"]
    [cell] = (cell for cell in cells if "parameters" in cell["metadata"].get("tags", []))
    return re.findall(r"(?m)^(\w+) =", "".join(cell["source"]))


def promised_lessons():
    names = sorted(lesson.name for lesson in ROOT.glob("nbs/[0-9]*.ipynb"))
    return {name: " ".join(lesson_parameters(name)) for name in names}


def programs_in(page):
    """The Python programs of a page, and its commands that run trainlib, a lesson or an export."""
    starts = rf"trainlib (?:{'|'.join(COMMANDS)})\b|papermill |python runs/|\w+ .*-m trainlib "
    pattern = rf"(?ms:^```python\n(.*?)^```)|(?m:^(?: {{4}})?((?:{starts})[^#\n]*))"
    return [
        f"```python\n{code}```" if code else f"```sh\n{command.strip()}\n```"
        for code, command in re.findall(pattern, page.read_text("utf-8"))
    ]


def user_programs():
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    parts = []
    for page in pages:
        if page.stem not in ("architecture", "contributing") and (found := programs_in(page)):
            parts += [f"# {page.name}", *found]
    return "\n".join(parts) + "\n"


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True)
    record = {"names": promised_names(), "flags": promised_flags(), "lessons": promised_lessons()}
    (folder / "promised.json").write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
    (folder / "programs.md").write_text(user_programs(), encoding="utf-8")
