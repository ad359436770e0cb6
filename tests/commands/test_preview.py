"""`trainlib preview` shows what training would do, and leaves nothing behind."""

import re

import pytest
import small
from tables import as_bytes

import trainlib
from trainlib.commands.main import main


@pytest.mark.parametrize("name", small.RECIPES)
def test_the_counts_are_those_of_the_run_and_nothing_is_written(name, tmp_path, monkeypatch):
    data = small.data_for(name, tmp_path)
    monkeypatch.chdir(tmp_path)
    before, fields = small.contents(tmp_path), {"data_path": data, "epochs": 2, "batch_size": 2}
    found = trainlib.preview(name, "smoke", **fields)
    assert small.contents(tmp_path) == before and not (tmp_path / "runs").exists()
    summary = small.train(
        name, tmp_path / "run", total_steps=None, eval_every=100, save_every=0, **fields
    )
    assert (found["train"], found["updates"]) == (summary["examples_used"], summary["total_steps"])
    assert found["epochs"] == 2 and not found["sampled"]
    assert bool(found["media"]) == (name in ("tts", "voice", "flow"))


@pytest.mark.parametrize("packing", ["false", "true"])
def test_files_counts_and_the_tokens_in_the_loss(tmp_path, capsys, packing):
    rows = [
        {"prompt": a, "completion": b}
        for a, b in [("Sky?", "Blue"), ("Sky?", "Blue"), ("Hm", ""), ("Grass?", "Green")]
    ]
    for name, some in {"train": rows, "dev": rows[3:], "test": rows[:1]}.items():
        (tmp_path / f"{name}.jsonl").write_bytes(as_bytes(".jsonl", some))
    flags = ["--preset", "smoke", "--data_path", str(tmp_path), "--packing", packing]
    assert main(["preview", "chat", *flags]) == 0
    out = capsys.readouterr().out
    assert "held out: dev.jsonl" in out and "left out, the test split: test.jsonl" in out
    assert "cut: 0; skipped: 2; repeated: 1; in both parts: 1" in out
    assert "train.jsonl, line 4: it is held out too" in out
    assert "<|user|>Sky?<|end|><|assistant|>«Blue<|end|>»" in out
    assert sorted(re.findall(r"«(\w+)<\|end\|>»", out)) == ["Blue", "Blue"]


def test_a_terminal_gets_colour(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    data = small.data_for("seq2seq", tmp_path)
    trainlib.preview("seq2seq", "smoke", data_path=data, prefix="one ", max_source_len=4)
    out = capsys.readouterr().out
    assert "\x1b[1;32mthe cat is" in out and "«" not in out and "cut: 6" in out


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".parquet", ".arrow"])
def test_large_data_is_estimated_from_a_sample(tmp_path, capsys, monkeypatch, suffix):
    monkeypatch.setattr(trainlib.Seq2SeqRecipe, "sample_bytes", 200_000)
    rows = [
        {"text": f"{hash(str(n)):x} and\n{n:06}" * 3, "target": f"{n:06}"} for n in range(40_000)
    ]
    (tmp_path / f"a{suffix}").write_bytes(as_bytes(suffix, rows))
    found = trainlib.preview("seq2seq", "smoke", data_path=tmp_path / f"a{suffix}")
    assert found["sampled"] and found["train"] + found["held_out"] == pytest.approx(
        40_000, rel=0.12
    )
    assert "this is a sample of" in capsys.readouterr().out
