"""Time trainlib beside its rivals, each in a process of its own, on random weights."""

import argparse
import json
import os
import statistics
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from benchmarks import arithmetic, generating, language, media, post_training
from benchmarks.harness import Job
from benchmarks.turns import Contender, Entry, run_wave, wait_for_turn, waves

CASES = language.CASES | post_training.CASES | media.CASES | generating.CASES
Results = dict[str, dict[str, Any]]  # by contender


def contend(case: str, name: str, tiny: bool, compile: bool, folder: Path) -> None:
    torch.set_float32_matmul_precision("highest" if tiny else "high")  # TF32 for all
    job = Job(CASES[case], tiny, compile, folder, wait_for_turn)
    CASES[case].contenders[name](job)
    (folder / "result.json").write_text(json.dumps(job.result()))


def contenders(case: str, tiny: bool, compile: bool) -> list[str]:
    """On a CPU, compiling takes minutes, so it must be asked for."""
    names = list(CASES[case].contenders)
    if not tiny:
        return names
    compiles = compile and not case.startswith("generate")
    return [
        name
        for name in names
        if "," not in name or name == "peer, buckets" or (compiles and name.startswith("peer"))
    ]


def lead(ours: dict[str, Any], theirs: dict[str, Any]) -> float:
    """Window by window, since those were timed next to each other, on the same examples."""
    return statistics.median(a / b for a, b in zip(ours["rates"], theirs["rates"], strict=True))


def report(case: str, results: Results, peak: float) -> bool:
    """Print a case's rows. Says whether they learned alike."""
    good = True
    for name, result in results.items():
        first = next(iter(results.values()))
        curves = zip(result["window_losses"], first["window_losses"], strict=True)
        gaps = [abs(loss / reference - 1) for loss, reference in curves]
        agrees, operations = (
            all(gap < CASES[case].tolerance for gap in gaps),
            result["operations_per_target"],
        )
        share = f"{result['rate'] * operations / peak:.1%}" if operations else ""
        print(
            f"| {case} | {name} | {result['rate']:,.1f} {result['unit']}/s "
            f"({min(result['rates']):,.0f} to {max(result['rates']):,.0f}) "
            f"| {lead(first, result):.2f} | {share} | {result['peak_memory_gb']:.2f} GB "
            f"| {result['start_up_seconds']:.0f} s | {result['compile_seconds']:.0f} s "
            f"| {max(gaps):.2%}{'' if agrees else ' DIFFERS'} |",
            flush=True,
        )
        good &= agrees
    return good


def measure(entries: list[Entry], tiny: bool, compile: bool, peak: float, out: Path | None) -> bool:
    memory = None if tiny else torch.cuda.get_device_properties(0).total_memory / 1e9
    queue, good, started = waves(entries, memory), True, 0
    everything: dict[str, Results] = {entry.case: {} for entry in entries}
    left = list(entries)
    with TemporaryDirectory() as scratch:
        for wave in queue:
            threads = max(2 * (os.cpu_count() or 1) // len(wave), 1)
            folders = [Path(scratch, entry.case, str(started := started + 1)) for entry in wave]
            for one in run_wave(
                [
                    Contender(e, f, ["--cpu"] * tiny + ["--compile"] * compile, threads)
                    for e, f in zip(wave, folders, strict=True)
                ]
            ):
                case, name, log = one.entry.case, one.entry.name, one.log.read_text()
                crowded = len(wave) > 1 and "out of memory" in f"{log} {one.notices}".lower()
                if crowded:  # its guess was too low, so it gets the device to itself
                    queue.append([one.entry])
                    continue
                left.remove(one.entry)
                if one.process.returncode:
                    print(f"{case}, {name} failed:\n{log[-1500:]}", file=sys.stderr)
                    good = False
                else:
                    result = json.loads((one.folder / "result.json").read_text())
                    everything[case][name] = result | {"notices": one.notices}
                if out:
                    out.write_text(json.dumps(everything, indent=1))
                if all(entry.case != case for entry in left):
                    done = [name for name in CASES[case].contenders if name in everything[case]]
                    good &= report(case, {name: everything[case][name] for name in done}, peak)
    for case, results in everything.items():
        if profile := results.get("trainlib", {}).get("profile"):
            print(
                f"\n{case}: "
                + ", ".join(f"{name} {share:.0%}" for name, share in list(profile.items())[:6]),
                end="",
            )
    return good


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument("--cpu", action="store_true", help="small models; the default with no GPU")
    parser.add_argument("--compile", action="store_true", help="let all compile on a CPU too")
    parser.add_argument("--out", type=Path, help="a JSON file for figures, curves and profiles")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    args, began = parser.parse_args(), time.perf_counter()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"there is no case called {unknown.pop()}")
    tiny = args.cpu or not torch.cuda.is_available()
    if args.one:
        contend(args.cases[0], args.one[0], tiny, args.compile, Path(args.one[1]))
        return 0
    device = "CPU, with small models" if tiny else torch.cuda.get_device_name()
    peak, source = arithmetic.peak(torch.device("cpu" if tiny else "cuda"))
    print(f"{device}, torch {torch.__version__}, peak {peak / 1e12:.3g} TFLOP/s ({source})\n")
    columns = ["case", "loop", "median rate (range)", "lead of trainlib", "share of peak"]
    columns += ["memory", "start-up", "compiling", "loss differs by"]
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)
    entries = [
        Entry(case, name, CASES[case].gigabytes)
        for case in args.cases or CASES
        for name in contenders(case, tiny, args.compile)
    ]
    good = measure(entries, tiny, args.compile, peak, args.out)
    print(f"\n\n{time.perf_counter() - began:.0f} s in all")
    return 0 if good else 1


if __name__ == "__main__":
    sys.exit(main())
