"""What needs no GPU: the loop's overhead, start-up, time to quality, and growth with the data."""

import argparse
import json
import random
import string
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from copy import deepcopy
from multiprocessing import get_context
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import torch

import trainlib
from trainlib.core.optimizers import Updater
from trainlib.core.reporting import Pace, Reporter, Row, RunInfo
from trainlib.core.samplers import BucketSampler, schedule_of
from trainlib.core.trainer import fit
from trainlib.data.files import sample_path
from trainlib.recipes.catalog import find_recipe
from trainlib.recipes.gpt import GPTConfig, GPTRecipe

TINY_SHAKESPEARE = 1_115_394  # characters in the text that nanoGPT reports on
QUIET = {"device": "cpu", "eval_every": 10**6, "preview_every": 0}


def plays() -> str:
    return "".join(path.read_text("utf-8") for path in sorted(sample_path("plays").glob("*.txt")))


class BareLoop(Reporter):
    """After each of `fit`'s updates, does the same one on a twin model with nothing around it.

    Taking turns cancels whatever else slows the machine meanwhile.
    """

    def __init__(self, recipe: GPTRecipe, train: Any) -> None:
        self.twin, config = deepcopy(recipe), recipe.config
        sampler = BucketSampler(train.buckets(), config.batch_size, config.seed, train.spill)
        self.schedule = schedule_of(config, len(sampler))
        self.batches = [train.batch(sampler.rows(n + 1)) for n in range(self.schedule.total)]
        self.optimizer = Updater(self.twin.model, config, recipe.not_for_muon)
        self.pairs: list[tuple[float, float]] = []
        self.left = 0.0

    def update(self, row: Row, pace: Pace) -> None:
        began, step = time.perf_counter(), int(row["step"])
        batch = self.batches[step - 1]
        loss = self.twin.loss(batch | {"weight": torch.ones(len(batch["labels"]))})
        ((loss.total + loss.penalty) / batch["labels"].numel()).backward()
        torch.nn.utils.clip_grad_norm_(self.twin.model.parameters(), self.twin.config.grad_clip)
        self.optimizer.set_lr(self.schedule(step))
        for optimizer in self.optimizer.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        self.pairs.append((began - self.left, time.perf_counter() - began))
        self.losses = row["batch_loss"], loss.total.item() / batch["labels"].numel()
        self.left = time.perf_counter()


def overhead(folder: Path) -> None:
    config = GPTConfig.from_preset("cpu", save_dir=folder / "run", total_steps=160, **QUIET)
    GPTRecipe.prepare(config, GPTRecipe.parts(config), folder)
    recipe = GPTRecipe(config, folder)
    train, _ = recipe.data()
    fit(recipe, config, train, reporters=[bare := BareLoop(recipe, train)])
    pairs = bare.pairs[10:]
    ours, theirs = (sum(seconds) / len(pairs) for seconds in zip(*pairs, strict=True))
    low, middle, high = quantiles([a / b - 1 for a, b in pairs])
    print(f"an update takes {ours * 1e3:.1f} ms in fit and {theirs * 1e3:.1f} ms bare")
    print(f"overhead {ours / theirs - 1:.1%}; by update {middle:.1%} ({low:.1%} to {high:.1%})")
    print("last losses: {:.3f} and {:.3f}".format(*bare.losses))


def start_up(folder: Path) -> None:
    times = []
    for _ in range(5):
        began = time.perf_counter()
        subprocess.check_output([sys.executable, "-m", "trainlib", "--help"], cwd=folder)
        times.append(time.perf_counter() - began)
    print(f"trainlib --help takes {median(times):.2f} s")


def quality(folder: Path) -> None:
    for part in (0, 2, 3):  # the preset was chosen on the megabyte that is left out
        file, start = folder / f"{part}.txt", part * TINY_SHAKESPEARE
        file.write_text(plays()[start : start + TINY_SHAKESPEARE], encoding="utf-8")
        given = {"data_path": file, "save_dir": folder / str(part), "val_share": 0.1}
        summary = trainlib.train("gpt", "cpu", device="cpu", progress=False, **given)
        print(
            f"megabyte {part + 1}: {summary['val_bits_per_byte']:.3f} bits per byte "
            f"from update {summary['step']}, in {summary['seconds']:.0f} s",
            flush=True,
        )


def write_text(file: Path, megabytes: int) -> None:
    """The plays again and again, with the letters swapped anew, so that new words keep coming."""
    text, dice = plays().encode(), random.Random(0)
    letters = string.ascii_lowercase.encode()
    with file.open("wb") as out:
        while out.tell() < megabytes * 1e6:
            out.write(text.translate(bytes.maketrans(letters, bytes(dice.sample(letters, 26)))))


def write_pairs(file: Path, count: int) -> None:
    """The sample's pairs, numbered so that none repeats, as a table or as lines of dialogue."""
    lines = sample_path("translation/en_ru.jsonl").read_text("utf-8").splitlines()
    pairs = [json.loads(line) for line in lines if "|" not in line and "\\n" not in line]
    with file.open("w", encoding="utf-8") as out:
        for number in range(count):
            pair = pairs[number % len(pairs)]
            text, target = f"{number} {pair['text']}", f"{number} {pair['target']}"
            row = json.dumps({"text": text, "target": target})
            print(row if file.suffix == ".jsonl" else f"{text} | {target}", file=out)


class Measured(Exception):
    pass


class Meter(Reporter):
    """Notes when preparing ends, and the memory after the 20th update."""

    def start(self, run: RunInfo) -> None:
        self.prepared = time.perf_counter()

    def update(self, row: Row, pace: Pace) -> None:
        if row["step"] == 20:
            memory = psutil.Process().memory_info()
            # Pages of mapped files are the system's to take back, so they are not counted.
            raise Measured(memory.rss - getattr(memory, "shared", 0))


def _start(recipe: str, preset: str, file: Path) -> tuple[float, int]:
    kind, meter = find_recipe(recipe), Meter()
    places = {"data_path": file, "save_dir": f"{file}.run", "cache_dir": f"{file}.cache"}
    config = kind.config_class.from_preset(preset, total_steps=21, progress=False, **QUIET | places)
    import transformers.modeling_utils  # noqa: F401  (importing is not preparing)

    began = time.perf_counter()
    try:
        kind.train(config, [meter])
    except Measured as result:
        return meter.prepared - began, result.args[0]
    raise RuntimeError("The run ended before it was measured.")


def growth(folder: Path) -> None:
    cases: list[tuple[str, str, str, Callable[[Path, int], None], int, str]] = [
        ("gpt", "cpu", ".txt", write_text, 500, "MB"),
        ("seq2seq", "smoke", ".jsonl", write_pairs, 100_000, "pairs"),
        ("chat", "smoke", ".txt", write_pairs, 100_000, "pairs"),
    ]
    for recipe, preset, suffix, write, most, unit in cases:
        for size in (most // 10, most):
            write(file := folder / f"{recipe}-{size}{suffix}", size)
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                seconds, memory = fresh.submit(_start, recipe, preset, file).result()
            row = f"| {recipe} | {size:,} {unit} | {seconds:.1f} s | {memory / 1e9:.2f} GB |"
            print(row, flush=True)


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (overhead, start_up, quality, growth)}
    parser = argparse.ArgumentParser("python -m benchmarks.laptop", description=__doc__)
    parser.add_argument("measure", choices=measures)
    with TemporaryDirectory() as scratch:
        measures[parser.parse_args().measure](Path(scratch))
