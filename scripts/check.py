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

ROOT = Path(__file__).resolve().parents[1]
Result = tuple[bool, str]


def run(*command: object, cwd: Path = ROOT) -> Result:
    # Two checks run at once, and threads that compete for a core are slower than one.
    env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONUTF8": "1"}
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
    with TemporaryDirectory() as scratch:
        options = ["-p", "preset", "smoke", "-p", "device", "cpu", "--no-progress-bar"]
        passed, output = run("papermill", notebook, "out.ipynb", *options, cwd=Path(scratch))
    return passed, "" if passed else output


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slow", action="store_true", help="also installs, a browser, downloads")
    marks = ["-m", ""] if parser.parse_args().slow else []
    lessons = sorted(ROOT.glob("nbs/[0-9]*.ipynb"))
    checks: dict[str, Callable[[], Result]] = {
        "pytest": partial(run, "pytest", "-q", "--durations=5", *marks),
        "ruff": partial(run, "ruff", "check"),
        "ruff format": partial(run, "ruff", "format", "--check"),
        "export drift": export_drift,
        "mypy": partial(run, "mypy"),
        "chapters": partial(run, sys.executable, ROOT / "scripts" / "chapters.py"),
        **{notebook.stem: partial(lesson, notebook) for notebook in lessons},
    }

    def attempt(name: str) -> bool:
        began = time.monotonic()
        passed, output = checks[name]()
        verdict = f"== {name}: {'ok' if passed else 'FAILED'} in {time.monotonic() - began:.0f} s"
        print(f"{verdict}\n{output}".rstrip(), flush=True)
        return passed

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(attempt, checks))
    print(f"checks: {sum(results)} passed, {results.count(False)} failed")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
