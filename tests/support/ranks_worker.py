"""Run under torchrun by test_ranks.py: several small runs, to pay for starting ranks only once."""

import atexit
import math
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import own_worker
import small
import torch
from toy import At, Tagger, examples, flat, train

import trainlib
from trainlib import Loss
from trainlib.core import state
from trainlib.core.checkpoints import Checkpoints
from trainlib.core.errors import Stopped, UserError
from trainlib.core.files import write_json
from trainlib.core.reporting import Reporter

SHARDED = {
    "ema_decay": 0.9,
    "snoo_every": 3,
    "export_weights": "best",
    "gradient_checkpointing": True,
}
EXPERTS = {"total_steps": 6, "revive_every": 2, "revive_below": 0.4, "balance_weight": 0}
EXPERTS |= {"n_experts": 16, "lr": 0.03, "batch_size": 3, "device": "cpu"}


class OnRankOne(Tagger):
    """Only on rank 1, and only in update 4: a NaN or a Ctrl+C."""

    def __init__(self, trouble):
        super().__init__()
        self.trouble, self.step = trouble, 0

    def describe(self, sums):
        self.step += 1
        if self.trouble == "signal" and self.step == 3 and os.environ["RANK"] == "1":
            signal.raise_signal(signal.SIGINT)
        return {}

    def loss(self, batch):
        total = super().loss(batch).total
        due = self.step == 3 and self.model.training and os.environ["RANK"] == "1"
        return Loss(total * math.nan if due and self.trouble == "nan" else total)


def with_a_gain():
    """Has a weight with a single row, of which the second rank gets nothing."""
    task = Tagger()
    task.model[1].append(torch.nn.Sequential(torch.nn.PReLU()))
    return task


class Pause(Reporter):
    """An hour passes after update 2. Only the first rank has reporters, so only it notices."""

    def __init__(self, run):
        self.checkpoints, self.now, self.seen = Checkpoints(run), 0, []
        state.time = SimpleNamespace(monotonic=lambda: self.now, perf_counter=time.perf_counter)

    def update(self, row, pace):
        self.now += 3600 * (row["step"] == 2)
        self.seen.append(self.checkpoints.steps())


if __name__ == "__main__":
    root, play, rank = Path(sys.argv[1]), sys.argv[2], os.environ["RANK"]
    note = root / f"connected{rank}.txt"
    atexit.register(lambda: note.write_text(str(torch.distributed.is_initialized())))  # runs last
    torch.save(
        flat(train(root / "ddp", data=examples(33), micro_batch_size=3)), root / f"{rank}.pt"
    )
    torch.save(flat(train(root / "nan", OnRankOne("nan"))), root / f"nan{rank}.pt")
    train(root / "uneven memory", Tagger(limit=2 if rank == "1" else 8))
    train(root / "begun alone")
    with suppress(Stopped):
        train(root / "stopped", OnRankOne("signal"))
    train(root / "fsdp", fsdp=True, micro_batch_size=3, **SHARDED)
    train(root / "fsdp begun alone", fsdp=True, **SHARDED)
    with suppress(Stopped):
        train(root / "fsdp continued", with_a_gain(), [At(4)], fsdp=True, **SHARDED)
    train(root / "fsdp continued", with_a_gain(), fsdp=True, **SHARDED)
    train(root / "fsdp unbroken", with_a_gain(), fsdp=True, **SHARDED)
    with suppress(Stopped):
        train(root / "fsdp stopped", OnRankOne("signal"), fsdp=True, **SHARDED)
    trainlib.train("gpt", "smoke", data_path=play, save_dir=root / "experts", **EXPERTS)
    try:
        trainlib.train(
            "gpt", "smoke", data_path=root / "gone.txt", save_dir=root / "bad", device="cpu"
        )
    except UserError as error:
        (root / f"error{rank}.txt").write_text(str(error))
    sharded = EXPERTS | {"revive_every": 0, "fsdp": True}
    trainlib.train("gpt", "smoke", data_path=play, save_dir=root / "fsdp experts", **sharded)
    skipping = small.with_layerdrop(root / f"bart{rank}") | {"layerdrop": 0.1}
    skipping |= {"data_path": small.data_for("seq2seq", root / f"pairs{rank}"), "total_steps": 12}
    for seed in range(3):  # the trial pass may happen to use every layer
        small.train("seq2seq", root / f"layerdrop{seed}", seed=seed, **skipping)
    summaries = {name: run(root / name) for name, run in own_worker.RUNS.items()}
    own_worker.run(root / "norm", own_worker.classifier(torch.nn.BatchNorm1d(8)), batch_size=7)
    write_json(root / f"{rank}.json", summaries)
    train(root / "clock", None, [pause := Pause(root / "clock")], fsdp=True, eval_every=8)
    if rank == "0":
        (root / "seen.txt").write_text(str(pause.seen))
    from trainlib.families.chat import causal

    load = causal.load_causal  # as on a GPU: a base in bf16 under adapters in fp32
    causal.load_causal = lambda *given, **named: load(*given, **named).bfloat16()
    for name in ("chat", "flow", "tts"):
        if rank == "0":
            small.data_for(name, root / f"{name} data")
        torch.distributed.barrier()
        [data] = (root / f"{name} data").iterdir()
        small.train(name, root / name, data_path=data, fsdp=True, total_steps=2, preview_every=2)
