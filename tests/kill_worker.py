"""Run by test_kills.py: trains in forked children, and kills each at a seeded random moment."""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import accelerate  # noqa: F401  (imported once here, and not in every child)
import torch._dynamo  # noqa: F401
from transformers import AutoTokenizer, Qwen3MoeForCausalLM  # noqa: F401

from trainlib import api
from trainlib.core.reporting import read_log

STEPS = 60


def start(folder, play):
    if pid := os.fork():
        return pid
    settings = {"total_steps": STEPS, "save_every": 2, "eval_every": 5, "export_weights": "best"}
    settings |= {"dropout": 0.1, "ema_decay": 0.9, "revive_every": 10, "batch_size": 4}
    places = {"data_path": play, "save_dir": folder / "run", "cache_dir": folder / "cache"}
    api.train("gpt", "smoke", device="cpu", progress=False, **settings, **places)
    os._exit(0)


def kill_when(pid, condition, delay):
    while not condition():
        if os.waitpid(pid, os.WNOHANG)[0]:
            return False
        time.sleep(0.001)
    time.sleep(delay)
    os.kill(pid, signal.SIGKILL)
    return os.WIFSIGNALED(os.waitpid(pid, 0)[1])


def drafting(place):
    """Whether a half-written folder has appeared at `place` since now."""

    def drafts():
        try:
            return {(path, path.stat().st_mtime_ns) for path in place.glob(".*.draft")}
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


if __name__ == "__main__":
    root, play, count = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
    dice, run, killed = random.Random(0), root / "killed/run", []
    assert os.waitpid(start(root / "whole", play), 0)[1] == 0
    places = {
        "assets": run,
        "cache": root / "killed/cache/v1",
        "save": run / "checkpoints",
        "export": run,
    }
    middle = [dice.choice(["save", "update"]) for _ in range(count - 5)]
    for number, moment in enumerate(["assets", "cache", "save", "update", *middle, "export"]):
        if moment == "update":
            condition, delay = (
                past(run / "train_log.csv", number * STEPS // count),
                dice.random() / 20,
            )
        else:
            condition, delay = drafting(places[moment]), dice.random() / 500
        if kill_when(start(root / "killed", play), condition, delay):
            killed.append(moment)
    assert os.waitpid(start(root / "killed", play), 0)[1] == 0
    print(json.dumps(killed))
