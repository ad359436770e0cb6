"""Off CUDA, long examples go through the model a few at a time, and the result is the same."""

import json
import subprocess
import sys

import pytest
import small
import torch

import trainlib
from trainlib.core.files import read_json
from trainlib.core.reporting import read_log
from trainlib.recipes.chat import ChatRecipe
from trainlib.recipes.seq2seq import Seq2SeqRecipe


def write_rows(folder, words, count=4, columns=("prompt", "completion")):
    rows = (dict(zip(columns, (f"say {n}", "so " * words), strict=True)) for n in range(count))
    (folder / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"data_path": folder / "a.jsonl", "val_path": folder / "a.jsonl"}


def watch(monkeypatch, kind):
    """The rows of each batch that the recipe takes a loss of."""
    seen, loss = [], kind.loss

    def noting(self, batch):
        seen.append(len(batch["inputs"]))
        return loss(self, batch)

    monkeypatch.setattr(kind, "loss", noting)
    return seen


@pytest.mark.parametrize(
    ("words", "packing", "rows"), [(20, False, 4), (200, False, 2), (900, False, 1), (900, True, 1)]
)
def test_chat_takes_a_few_hundred_tokens_at_once(tmp_path, monkeypatch, words, packing, rows):
    seen = watch(monkeypatch, ChatRecipe)
    fields = write_rows(tmp_path, words) | {"packing": packing, "total_steps": 1}
    small.train("chat", tmp_path / "run", **fields)
    trainlib.evaluate(tmp_path / "run", device="cpu")
    assert max(seen) == rows


def test_seq2seq_takes_fewer_long_pairs_at_once(tmp_path, monkeypatch):
    seen = watch(monkeypatch, Seq2SeqRecipe)
    monkeypatch.setattr(Seq2SeqRecipe, "measure", lambda *_: {})  # long answers are slow to write
    fields = write_rows(tmp_path, 700, 16, ("text", "target")) | {"max_target_len": 1024}
    small.train("seq2seq", tmp_path / "run", total_steps=1, **fields)
    assert max(seen) == 11


def test_a_long_conversation_is_recomputed_and_learns_the_same(tmp_path, monkeypatch):
    def train(name):
        kept = []

        def keep(tensor):
            kept.append(tensor.numel())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            small.train("chat", tmp_path / name, total_steps=3, max_seq_len=2000, **fields)
        return sum(kept), read_log(tmp_path / name / "train_log.csv")["batch_loss"]

    fields = write_rows(tmp_path, 1100, count=2)
    little, losses = train("recomputed")
    monkeypatch.setattr("trainlib.recipes.tuning.PASS_TOKENS", 2000)
    much, plain = train("plain")
    assert little < 0.7 * much and losses == pytest.approx(plain, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("steps", [19, 38])
def test_smollm2_tunes_on_four_worked_problems_in_4_gb(tmp_path, steps):
    def worked(n):
        return "\n".join(
            f"Step {k}: we add {n} to {n * k}, which gives {n * k + n}." for k in range(steps)
        )

    data = tmp_path / "a.jsonl"
    rows = (
        {"prompt": f"What is {steps} times {n}?", "completion": worked(n)} for n in range(11, 15)
    )
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    words = ["--preset", "cpu", "--device", "cpu", "--total_steps", "2", "--preview_every", "0"]
    words += [
        "--eval_every",
        "2",
        "--data_path",
        data,
        "--val_path",
        data,
        "--save_dir",
        tmp_path / "run",
    ]
    subprocess.run([sys.executable, "-m", "trainlib", "train", "chat", *words], check=True)
    summary = read_json(tmp_path / "run/summary.json")
    assert summary["examples_used"] == 4 and summary["peak_memory_gb"] < 4
