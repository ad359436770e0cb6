"""Run by test_kills.py: trains in forked children, and kills each at a seeded random moment."""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import accelerate  # noqa: F401  (imported once here, and not in every child)
import datasets  # noqa: F401
import torch._dynamo  # noqa: F401
from diffusers import AutoencoderKL, UNet2DConditionModel  # noqa: F401
from small import variety
from transformers import AutoTokenizer, Qwen3MoeForCausalLM  # noqa: F401

import trainlib
from trainlib.core.reporting import read_log
from trainlib.recipes.catalog import find_recipe

STEPS = 60


def start(folder, recipe, play):
    if pid := os.fork():
        return pid
    settings = {"total_steps": STEPS, "save_every": 2, "eval_every": 10, "export_weights": "best"}
    settings |= {"ema_decay": 0.9, "batch_size": 4, "eval_examples": 2, "preview_every": 30}
    settings |= {"save_dir": folder / "run", "cache_dir": folder / "cache"}
    own = {"dropout": 0.1, "revive_every": 10}
    options = find_recipe(recipe).config_class.options()
    settings |= {name: value for name, value in own.items() if name in options}
    settings |= {"data_path": play} if recipe in ("gpt", "scripted") else {}
    settings |= {"reward": variety} if recipe == "grpo" else {}
    trainlib.train(recipe, "smoke", device="cpu", progress=False, **settings)
    os._exit(0)


def kill_when(pid, condition, delay):
    while not condition():
        if os.waitpid(pid, os.WNOHANG)[0]:
            return False
        time.sleep(0.001)
    time.sleep(delay)
    os.kill(pid, signal.SIGKILL)
    return os.WIFSIGNALED(os.waitpid(pid, 0)[1])


def drafting(root, pattern):
    """Whether a half-written folder has appeared at `pattern` since now."""

    def drafts():
        try:
            return {(path, path.stat().st_mtime_ns) for path in root.glob(pattern)}
        except FileNotFoundError:
            return set()

    old = drafts()
    return lambda: drafts() - old


def past(log, step):
    since = time.time_ns()
    return lambda: (
        log.exists()
        and log.stat().st_mtime_ns > since
        and len(read_log(log).get("step", [])) >= step
    )


DRAFTS = {
    "assets": "run/.assets.draft",
    "cache": "cache/v*/.*.draft",
    "save": "run/checkpoints/.*.draft",
    "export": "run/.export.draft",
}

if __name__ == "__main__":
    root, job, count = Path(sys.argv[1]), sys.argv[2:4], int(sys.argv[4])
    dice, folder, killed = random.Random(0), root / "killed", []
    assert os.waitpid(start(root / "whole", *job), 0)[1] == 0
    first = ["assets", *["cache"] * (root / "whole/cache").exists(), "save", "update"]
    if job[0] == "grpo":  # it caches only its records, and those come before its assets
        first[:2] = "cache", "assets"
    middle = [dice.choice(["save", "update"]) for _ in range(count - len(first) - 1)]
    for number, moment in enumerate([*first, *middle, "export"]):
        if moment == "update":
            condition = past(folder / "run/train_log.csv", number * (STEPS - 15) // count)
            delay = dice.random() / 50
        else:
            condition, delay = drafting(folder, DRAFTS[moment]), dice.random() / 500
        if kill_when(start(folder, *job), condition, delay):
            killed.append(moment)
    assert os.waitpid(start(folder, *job), 0)[1] == 0
    print(json.dumps(killed))
