"""All that needs a GPU, within a time limit, with each result written as it comes."""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch

from benchmarks.__main__ import lead

ROOT = Path(__file__).resolve().parents[1]
GOALS = {"gpt": 1.5, "seq2seq": 1.5, "chat": 2, "tts": 1.3, "flow": 1.3, "dpo": 1.5, "grpo": 2}
PARTS = ("check", "tests", "lessons", "benchmark")


@dataclass(frozen=True)
class Session:
    out: Path
    deadline: float

    def say(self, line: str) -> None:
        print(line, flush=True)
        with (self.out / "results.txt").open("a", encoding="utf-8") as file:
            print(line, file=file)

    def run(self, name: str, words: list[object], threads: int | None = None) -> bool:
        """Run a module of Python, with its output in a log of its own. Says whether it passed."""
        began = time.monotonic()
        if began >= self.deadline:
            self.say(f"{name}: NOT BEGUN")
            return False
        paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
        env = os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"}
        env |= {"OMP_NUM_THREADS": str(threads)} if threads else {}
        command = [sys.executable, "-m", *map(str, words)]
        with (self.out / f"{name}.log").open("w") as log, TemporaryDirectory() as scratch:
            process = subprocess.Popen(command, stdout=log, stderr=log, cwd=scratch, env=env)
            try:
                verdict = "FAILED" if process.wait(self.deadline - began) else "passed"
            except subprocess.TimeoutExpired:
                verdict = "OUT OF TIME"
                for one in (*psutil.Process(process.pid).children(recursive=True), process):
                    with suppress(psutil.NoSuchProcess):
                        one.kill()
                process.wait()
        self.say(f"{name}: {verdict} after {time.monotonic() - began:.0f} s")
        return verdict == "passed"


def jobs_of(parts: list[str], out: Path, small: bool) -> dict[str, list[object]]:
    """What tests for faults and times nothing, the most valuable first."""
    jobs: dict[str, list[object]] = {}
    if "check" in parts:  # on the stand-in, a GPU's sizes would take hours
        jobs["check"] = ["trainlib", "check", *["--device", "cpu"] * small]
    if "tests" in parts:
        chosen = "not slow and not real_gpu" if small else "not slow"
        for file in sorted(ROOT.glob("tests/cuda/test_cuda*.py")):
            jobs[file.stem] = ["pytest", file, "-v", "-m", chosen, "-p", "no:cacheprovider"]
    if "lessons" in parts:
        for lesson in sorted(ROOT.glob("nbs/[0-9]*.ipynb")):
            jobs[lesson.stem] = ["papermill", lesson, out / lesson.name, "-p", "preset", "smoke"]
    return jobs


def leads(file: Path) -> list[str]:
    """A line for each case that the benchmark has finished."""
    lines = []
    for case, results in (json.loads(file.read_text()) if file.exists() else {}).items():
        peers = {name: one for name, one in results.items() if name.startswith("peer")}
        if peers and "trainlib" in results:
            ratio, name = min((lead(results["trainlib"], one), name) for name, one in peers.items())
            goal = f"; the goal on a GPU is {GOALS[case]}" if case in GOALS else ""
            lines.append(f"{case}: {ratio:.2f} times the best of {len(peers)} ({name}){goal}")
    return lines


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--cases", nargs="+", default=[], help="of the benchmark; by default all")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"), help="a folder for the logs")
    parser.add_argument("--minutes", type=float, default=9.5, help="stop all that is left then")
    parser.add_argument("--small", action="store_true", help="a rehearsal, for the stand-in device")
    args = parser.parse_args(words)
    out = args.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    session = Session(out, time.monotonic() + 60 * args.minutes)
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    session.say(f"{time.strftime('%F %T')}, {device}, torch {torch.__version__}")

    # These mostly wait for Python, so they share the device. The benchmark has it alone.
    jobs = jobs_of(args.only, out, args.small)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 12)) as pool:
        passed = list(pool.map(lambda name: session.run(name, jobs[name], threads=1), jobs))
    if "benchmark" in args.only:
        figures = out / "benchmark.json"
        figures.unlink(missing_ok=True)
        command = ["benchmarks", *args.cases, "--out", figures, *["--cpu"] * args.small]
        passed.append(session.run("benchmark", command))
        for line in leads(figures):
            session.say(line)
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
