"""Run under torchrun by test_ranks.py: several small runs, to pay for starting ranks only once."""

import math
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import small
import torch
from toy import At, Tagger, examples, flat, train

import trainlib
from trainlib.core.errors import Stopped, UserError
from trainlib.core.losses import Loss

SHARDED = {
    "ema_decay": 0.9,
    "snoo_every": 3,
    "export_weights": "best",
    "gradient_checkpointing": True,
}
EXPERTS = {"total_steps": 6, "revive_every": 2, "revive_below": 0.4, "balance_weight": 0}
EXPERTS |= {"n_experts": 16, "lr": 0.03, "batch_size": 3, "device": "cpu"}


class OnRankOne(Tagger):
    """Only on rank 1, and only in update 4: a NaN, a Ctrl+C or an error."""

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
        if due and self.trouble == "error":
            raise ValueError("a bad batch")
        return Loss(total * math.nan if due and self.trouble == "nan" else total)


def with_a_gain():
    """Has a weight with a single row, of which the second rank gets nothing."""
    task = Tagger()
    task.model[1].append(torch.nn.Sequential(torch.nn.PReLU()))
    return task


if __name__ == "__main__":
    root, play, rank = Path(sys.argv[1]), sys.argv[2], os.environ["RANK"]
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
    try:  # last, since the ranks cannot meet again afterwards
        train(root / "failed", OnRankOne("error"))
    except (UserError, ValueError) as error:
        (root / f"failure{rank}.txt").write_text(repr(error))
