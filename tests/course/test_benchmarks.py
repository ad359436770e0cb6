"""The benchmark's own sums and verdicts. No test asserts a time."""

import subprocess
import sys

import pytest
from places import ROOT


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)


def test_the_arithmetic_of_a_gpt_counts_only_its_active_experts(gpt_run):
    from benchmarks import arithmetic
    from trainlib.core.samplers import BucketSampler
    from trainlib.recipes.gpt import GPTRecipe

    recipe = GPTRecipe.load(gpt_run, device="cpu")
    train, _ = recipe.data()
    # Width 32; in each of 2 blocks, attention, a router of 4 and 2 experts of 64; 320 tokens.
    weights = 2 * (4 * 32 * 32 + 4 * 32 + 2 * 3 * 32 * 64) + 320 * 32
    rows = BucketSampler(train.buckets(), 3).rows(1)
    assert arithmetic.gpt(recipe, train, rows) == 3 * 64 * (6 * weights + 12 * 2 * 32 * 64)


@pytest.mark.parametrize(("last", "agrees"), [(2.01, True), (2.1, False), (float("nan"), False)])
def test_a_loop_that_learns_less_fails_the_benchmark(last, agrees):
    from benchmarks.__main__ import report

    shared = {"rate": 1, "rates": [1], "unit": "tokens", "operations_per_target": None}
    shared |= {"peak_memory_gb": 1, "start_up_seconds": 1, "compile_seconds": 0}
    curves = {"trainlib": [3.0, 2.0], "peer": [3.0, last]}
    results = {name: shared | {"window_losses": curve} for name, curve in curves.items()}
    assert report("gpt", results, peak=1) == agrees


def test_contenders_share_a_card_as_far_as_they_fit():
    from benchmarks.turns import Entry, waves

    entries = [Entry(case, "", size) for case, size in [("a", 30), ("a", 30), ("b", 30), ("c", 5)]]
    assert ["".join(one.case for one in wave) for wave in waves(entries, 80)] == ["aac", "b"]
    assert ["".join(one.case for one in wave) for wave in waves(entries, None)] == ["aa", "b", "c"]


@pytest.mark.slow
def test_every_contender_runs_on_a_cpu_and_learns_alike():
    subprocess.run([sys.executable, "-m", "benchmarks", "--cpu"], cwd=ROOT, check=True)


def test_the_gpu_command_writes_each_verdict_and_keeps_to_its_time(tmp_path, monkeypatch):
    from benchmarks import gpu

    jobs = {"quick": ["this"], "broken": ["no_such_module"]}
    jobs |= {"endless": ["timeit", "while True: pass"], "late": ["this"]}
    monkeypatch.setattr(gpu, "jobs_of", lambda *_: jobs)
    monkeypatch.setattr("os.cpu_count", lambda: 1)
    assert gpu.main(["--out", str(tmp_path), "--minutes", "0.1"]) == 1
    lines = (tmp_path / "results.txt").read_text().splitlines()[1:]
    verdicts = [line.split(": ")[1].partition(" after")[0] for line in lines]
    assert verdicts == ["passed", "FAILED", "OUT OF TIME", "NOT BEGUN", "NOT BEGUN"]
    assert "no_such_module" in (tmp_path / "broken.log").read_text()
