"""Time trainlib beside its baselines, each in a process of its own, on random weights."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from benchmarks import arithmetic, language, media
from benchmarks.harness import Job

CASES = language.CASES | media.CASES
TOLERANCE = 0.03  # how far the mean losses of a window of updates may differ

# trainlib gives itself this setting of glibc on a CPU, so every contender gets it.
ALLOCATOR = dict.fromkeys(["MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"], str(1 << 30))


def contend(case: str, name: str, tiny: bool, folder: Path) -> None:
    job = Job(CASES[case], tiny, folder)
    CASES[case].contenders[name](job)
    (folder / "result.json").write_text(json.dumps(job.result()))


def contenders(case: str, tiny: bool) -> list[str]:
    """Nothing is compiled on a CPU, so those contenders would only repeat others there."""
    return [name for name in CASES[case].contenders if not (tiny and "compiled" in name)]


def measure(case: str, tiny: bool) -> dict[str, Any]:
    results = {}
    with TemporaryDirectory() as scratch:
        for number, name in enumerate(contenders(case, tiny)):
            folder = Path(scratch, str(number))
            command = [sys.executable, "-m", "benchmarks", case, "--one", name, str(folder)]
            command += ["--cpu"] * tiny
            done = subprocess.run(
                command, capture_output=True, text=True, env=os.environ | ALLOCATOR
            )
            if done.returncode:
                print(f"{case}, {name} failed:\n{done.stderr[-1500:]}", file=sys.stderr)
            else:
                results[name] = json.loads((folder / "result.json").read_text())
                results[name]["notices"] = [x for x in done.stdout.splitlines() if "note:" in x]
    return results


def report(case: str, results: dict[str, Any], peak: float) -> bool:
    """Print a case's rows. Says whether they learned alike."""
    good = True
    for name, result in results.items():
        first = next(iter(results.values()))
        curves = zip(result["window_losses"], first["window_losses"], strict=True)
        gaps = [abs(loss / reference - 1) for loss, reference in curves]
        agrees, operations = all(gap < TOLERANCE for gap in gaps), result["operations_per_target"]
        share = f"{result['rate'] * operations / peak:.1%}" if operations else ""
        print(
            f"| {case} | {name} | {result['rate']:,.0f} {result['unit']}/s "
            f"({min(result['rates']):,.0f} to {max(result['rates']):,.0f}) "
            f"| {first['rate'] / result['rate']:.2f} | {share} | {result['peak_memory_gb']:.1f} GB "
            f"| {result['start_up_seconds']:.0f} s | {result['compile_seconds']:.0f} s "
            f"| {max(gaps):.2%}{'' if agrees else ' DIFFERS'} |",
            flush=True,
        )
        good &= agrees
    return good


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument("--cpu", action="store_true", help="small models; the default with no GPU")
    parser.add_argument("--out", type=Path, help="a JSON file for all figures and loss curves")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"there is no case called {unknown.pop()}")
    tiny = args.cpu or not torch.cuda.is_available()
    if args.one:
        contend(args.cases[0], args.one[0], tiny, Path(args.one[1]))
        return 0
    device = "CPU, with small models" if tiny else torch.cuda.get_device_name()
    peak, source = arithmetic.peak(torch.device("cpu" if tiny else "cuda"))
    print(f"{device}, torch {torch.__version__}, peak {peak / 1e12:.3g} TFLOP/s ({source})\n")
    columns = ["case", "loop", "median rate (range)", "lead of trainlib", "share of peak"]
    columns += ["memory", "start-up", "compiling", "loss differs by"]
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    everything, good = {}, True
    for case in args.cases or CASES:
        everything[case] = measure(case, tiny)
        good &= list(everything[case]) == contenders(case, tiny)
        good &= report(case, everything[case], peak)
        if args.out:
            args.out.write_text(json.dumps(everything))
    return 0 if good else 1


if __name__ == "__main__":
    sys.exit(main())
