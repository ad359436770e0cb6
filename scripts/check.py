"""Every check of the project. `python course.py test` runs this inside .venv."""

import argparse
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat

ROOT = Path(__file__).resolve().parents[1]
Result = tuple[bool, str]
CACHE = TemporaryDirectory(ignore_cleanup_errors=True)  # shared by the lessons, and not the user's
FAMILIES = {  # its recipe, its lesson, and the words in the names of its tests
    "gpt": ("gpt", "02", "gpt or test_text"),
    "chat": ("chat", "03", "chat or dora"),
    "scripted": ("scripted", "04", "scripted"),
    "seq2seq": ("seq2seq", "05", "seq2seq or test_pairs"),
    "speech": ("tts", "06", "tts or speech"),
    "voice": ("voice", "06b", "voice or transcribe"),
    "flow": ("flow", "07", "flow or pictures"),
}


def run(*command: object, cwd: Path = ROOT) -> Result:
    # Two checks run at once, and threads that compete for a core are slower than one.
    env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONUTF8": "1"}
    env["TRAINLIB_CACHE"] = CACHE.name
    paths = [str(ROOT / "tests" / "support" / "start_up"), os.environ.get("PYTHONPATH")]
    env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    words = [str(word) for word in command]
    done = subprocess.run(words, cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    return done.returncode == 0, done.stdout.decode(errors="replace")


def modules(root: Path) -> dict[Path, str]:
    files = (root / "trainlib").rglob("*.py")
    return {file.relative_to(root): file.read_text(encoding="utf-8") for file in files}


def export_drift() -> Result:
    """Compare trainlib/ with an export into an empty folder, which also shows leftover modules."""
    with TemporaryDirectory() as scratch:
        copy = Path(scratch)
        shutil.copytree(ROOT / "nbs", copy / "nbs", ignore=shutil.ignore_patterns("runs", ".*"))
        shutil.copy(ROOT / "pyproject.toml", copy)
        passed, output = run("nbdev-export", cwd=copy)
        clean, present = modules(copy), modules(ROOT)
    stale = sorted(str(name) for name in clean | present if clean.get(name) != present.get(name))
    advice = f"These differ from their notebooks; run nbdev-export: {', '.join(stale)}"
    return passed and not stale, output + advice * bool(stale)


def lesson(notebook: Path) -> Result:
    """Run a lesson briefly, and then try its exercises' checks on right and wrong answers."""
    cells, grader = nbformat.read(notebook, 4), str(ROOT / "tests/wrong_answers/grade.py")
    grading = f"import runpy\nrunpy.run_path({grader!r})['grade']({str(notebook)!r}, globals())"
    cells.cells.append(nbformat.v4.new_code_cell(grading))
    with TemporaryDirectory() as scratch:
        nbformat.write(cells, Path(scratch, "in.ipynb"))
        options = ["-p", "preset", "smoke", "-p", "device", "cpu", "--no-progress-bar"]
        passed, output = run("papermill", "in.ipynb", "out.ipynb", *options, cwd=Path(scratch))
    return passed, "" if passed else output


def plan(only: str | None, slow: bool) -> dict[str, Callable[[], Result]]:
    """The checks of everything, of one family or of one lesson."""
    pytest = ["pytest", "-q", "--durations=5", *["-m", ""] * slow]
    chapters = [sys.executable, ROOT / "scripts" / "chapters.py"]
    checks: dict[str, Callable[[], Result]] = {
        "ruff": partial(run, "ruff", "check"),
        "ruff format": partial(run, "ruff", "format", "--check"),
        "export drift": export_drift,
        "mypy": partial(run, "mypy"),
    }
    if only in FAMILIES:
        family = "speech" if only == "voice" else only
        recipe, only, words = FAMILIES[only]
        checks["chapters"] = partial(run, *chapters, f"families/{family}/*", f"recipes/{recipe}")
        checks["pytest"] = partial(run, *pytest, "-k", f"{words} or {only}_")
    elif only:
        checks["pytest"] = partial(
            run, *pytest, "tests/course/test_notebooks.py", "-k", f"{only}_ or links"
        )
    else:
        checks["chapters"] = partial(run, *chapters)
        checks["pytest"] = partial(run, *pytest, "-n2", "--dist=loadfile", "--no-loadscope-reorder")
    for notebook in sorted(ROOT.glob(f"nbs/{only or '[0-9]*'}_*.ipynb"), reverse=True):
        checks[notebook.stem] = partial(lesson, notebook)
    return checks


def main() -> int:
    lessons = sorted(notebook.stem.split("_")[0] for notebook in ROOT.glob("nbs/[0-9]*.ipynb"))
    parser = argparse.ArgumentParser("python course.py test", description=__doc__)
    parser.add_argument("only", nargs="?", choices=[*FAMILIES, *lessons], help="by default, all")
    parser.add_argument("--slow", action="store_true", help="also installs, a browser, downloads")
    args = parser.parse_args()
    checks = plan(args.only, args.slow)
    alone = [] if args.only else ["pytest"]  # it then uses both cores by itself

    def attempt(name: str) -> bool:
        began = time.monotonic()
        passed, output = checks[name]()
        verdict = f"== {name}: {'ok' if passed else 'FAILED'} in {time.monotonic() - began:.0f} s"
        print(f"{verdict}\n{output}".rstrip(), flush=True)
        return passed

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(attempt, [name for name in checks if name not in alone]))
    results += map(attempt, alone)
    print(f"checks: {sum(results)} passed, {results.count(False)} failed")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
