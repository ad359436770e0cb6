"""Every check of the project. `python course.py test` runs this inside .venv."""

import argparse
import json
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
SUPPORT = ROOT / "tests" / "support"
Result = tuple[bool, str]
CACHE = TemporaryDirectory(ignore_cleanup_errors=True)  # for lessons and tests; not the user's
FAMILIES = {  # its folder in families/, its recipe and its lesson
    "gpt": ("gpt", "gpt", "02"),
    "chat": ("chat", "chat", "03"),
    "dpo": ("chat", "dpo", "03b"),
    "grpo": ("chat", "grpo", "03c"),
    "scripted": ("scripted", "scripted", "04"),
    "seq2seq": ("seq2seq", "seq2seq", "05"),
    "speech": ("speech", "tts", "06"),
    "voice": ("speech", "voice", "06b"),
    "flow": ("flow", "flow", "07"),
}

paths = [str(SUPPORT / "start_up"), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
os.environ |= {"PYTHONUTF8": "1", "TRAINLIB_CACHE": CACHE.name, "CHECKS_CACHE": CACHE.name}
# Several processes run at once, and threads that compete for a core are slower than one.
os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
# glibc keeps freed memory, where it would fetch new pages from the system for each large tensor.
os.environ |= {"MALLOC_MMAP_THRESHOLD_": str(2**28), "MALLOC_TRIM_THRESHOLD_": str(2**30)}
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process compiles trainlib again
sys.path.insert(0, str(SUPPORT))
from processes import PYTHON  # noqa: E402  (its server starts here, and needs those variables)


def run(*command: object, cwd: Path = ROOT) -> Result:
    words = [str(word) for word in command]
    done = subprocess.run(words, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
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
    content = json.loads(notebook.read_bytes())
    grader = str(ROOT / "tests/wrong_answers/grade.py")
    source = f"import runpy\nrunpy.run_path({grader!r})['grade']({str(notebook)!r}, globals())"
    empty = {"metadata": {}, "outputs": [], "execution_count": None}
    content["cells"].append({"cell_type": "code", "id": "grading", "source": source} | empty)
    options = ["-p", "preset", "smoke", "-p", "device", "cpu"]
    options += ["--no-progress-bar", "--no-request-save-on-cell-execute"]
    with TemporaryDirectory() as scratch:
        Path(scratch, "in.ipynb").write_text(json.dumps(content))
        command = [PYTHON, "-m", "papermill", "in.ipynb", "out.ipynb", *options]
        passed, output = run(*command, cwd=Path(scratch))
    return passed, "" if passed else output


def plan(only: str | None, slow: bool) -> dict[str, Callable[[], Result]]:
    """The checks of everything, of one family or of one lesson. The longest comes first."""
    pytest = ["pytest", "-q", "--durations=5", *["-m", ""] * slow]
    chapters = [PYTHON, ROOT / "scripts" / "chapters.py"]
    checks: dict[str, Callable[[], Result]] = {}
    if only in FAMILIES:
        folder, recipe, only = FAMILIES[only]
        # pytest looks for these in the names of a test, its cases, its file and its folders.
        checks["pytest"] = partial(run, *pytest, "-k", f"{folder} or {recipe} or {only}_")
        checks["chapters"] = partial(run, *chapters, f"families/{folder}/*", f"recipes/{recipe}")
    elif only:
        of_lessons = "tests/course/test_notebooks.py"
        checks["pytest"] = partial(run, *pytest, of_lessons, "-k", f"{only}_ or links")
    else:
        workers = [f"--tx=2*popen//python={PYTHON}", "--dist=loadfile", "--no-loadscope-reorder"]
        checks["pytest"] = partial(run, *pytest, *workers)
        checks["chapters"] = partial(run, *chapters)
    checks |= {
        "ruff": partial(run, "ruff", "check"),
        "ruff format": partial(run, "ruff", "format", "--check"),
        "export drift": export_drift,
        "mypy": partial(run, "mypy"),
    }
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

    def attempt(name: str) -> bool:
        began = time.monotonic()
        passed, output = checks[name]()
        verdict = f"== {name}: {'ok' if passed else 'FAILED'} in {time.monotonic() - began:.0f} s"
        print(f"{verdict}\n{output}".rstrip(), flush=True)
        return passed

    # The other checks run beside pytest's two workers, and take a core whenever a test waits.
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(attempt, checks))
    print(f"checks: {sum(results)} passed, {results.count(False)} failed")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
