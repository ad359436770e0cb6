"""Run under torchrun by test_other_cards.py: sharded runs, and then a clean end."""

import atexit
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import small
import torch
from toy import train

from trainlib.core import state
from trainlib.core.checkpoints import Checkpoints
from trainlib.core.reporting import Reporter
from trainlib.recipes import chat


class Pause(Reporter):
    """An hour passes after update 2. Only the first rank has reporters, so only it notices."""

    def __init__(self, run):
        self.checkpoints, self.now, self.seen = Checkpoints(run), 0, []
        state.time = SimpleNamespace(monotonic=lambda: self.now, perf_counter=time.perf_counter)

    def update(self, row, pace):
        self.now += 3600 * (row["step"] == 2)
        self.seen.append(self.checkpoints.steps())


if __name__ == "__main__":
    root, rank = Path(sys.argv[1]), os.environ["RANK"]
    note = root / f"connected{rank}.txt"
    atexit.register(lambda: note.write_text(str(torch.distributed.is_initialized())))  # runs last
    train(root / "clock", None, [pause := Pause(root / "clock")], fsdp=True, eval_every=8)
    if rank == "0":
        (root / "seen.txt").write_text(str(pause.seen))
    load = chat._load_for  # as on a GPU: a base in bf16 under adapters in fp32
    chat._load_for = lambda *arguments: load(*arguments).bfloat16()
    for name in ("chat", "flow", "tts"):
        if rank == "0":
            small.data_for(name, root / f"{name} data")
        torch.distributed.barrier()
        [data] = (root / f"{name} data").iterdir()
        small.train(name, root / name, data_path=data, fsdp=True, total_steps=2, preview_every=2)
