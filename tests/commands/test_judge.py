"""Evaluating exports and bases, comparing runs, and settings from a file."""

import json
import shutil

import numpy as np
import pytest
import small
import torch
from PIL import Image

import trainlib
from trainlib import Supervised, Tensors
from trainlib.commands.evaluate import _margins
from trainlib.commands.main import main
from trainlib.core.errors import UserError
from trainlib.core.files import read_json
from trainlib.core.hardware import Hardware
from trainlib.core.reporting import read_log


@pytest.mark.parametrize("name", small.RECIPES)
def test_an_export_is_judged_as_its_run_is_and_the_base_as_step_0(name, trained, tmp_path):
    data, run = trained(name)
    export, out = shutil.copytree(run / "export", tmp_path / "alone"), tmp_path / "p.jsonl"
    found = trainlib.evaluate(export, data, out=out)
    assert {"step": 4} | found == pytest.approx(trainlib.evaluate(run, data), rel=1e-4, abs=1e-6)
    assert found["val_loss_low"] < found["val_loss"] < found["val_loss_high"]
    measures = [key for key in read_log(run / "eval_log.csv") if key in found]
    assert all(found[f"{key}_low"] <= found[key] <= found[f"{key}_high"] for key in measures)
    rows = [json.loads(line) for line in out.read_text("utf-8").splitlines()]
    assert len(rows) == found["examples"] and list(rows[0]) == ["input", "target", "prediction"]
    if name in ("chat", "seq2seq"):
        assert (rows[0]["input"], rows[0]["target"]) == ("one red cat", "the cat is red")
    if name in ("tts", "voice", "flow"):
        assert all((tmp_path / rows[0][key]).is_file() for key in ("target", "prediction"))
    losses = read_log(run / "eval_log.csv")["val_loss"]
    base = trainlib.evaluate(run, checkpoint="base")
    assert base["step"] == 0 and base["val_loss"] == pytest.approx(losses[0], rel=1e-5)
    assert trainlib.evaluate(run / "export")["val_loss"] == pytest.approx(losses[-1], rel=1e-4)
    with pytest.raises(UserError, match="Give a data_path"):
        trainlib.evaluate(export)


@pytest.mark.parametrize("count", [200, 6000])
def test_the_interval_of_a_mean_is_the_textbooks(count):
    task = Supervised(torch.nn.Identity(), torch.nn.functional.l1_loss)
    task._measure_again = lambda *_: {}
    margins = []
    for seed in range(20):
        values = 10 + torch.randn(count, 1, generator=torch.Generator().manual_seed(seed))
        data = Tensors(inputs=values, targets=torch.zeros(count, 1))
        margins.append(_margins(task, data, Hardware.join("cpu"), 500)["val_loss"])
    assert np.mean(margins) == pytest.approx(2 / count**0.5, rel=0.15)


def test_other_data_may_have_other_columns_and_is_never_overwritten(trained, tmp_path, capsys):
    (file := tmp_path / "a.csv").write_text("en,fr\none red cat,chat\n")
    words = [
        "eval",
        str(trained("seq2seq")[1]),
        "--data_path",
        str(file),
        "--text_column",
        "en",
        "--target_column",
        "fr",
    ]
    capsys.readouterr()
    assert main(words) == 0 and json.loads(capsys.readouterr().out)["examples"] == 1
    assert main([*words, "--out", str(file)]) == 2 and file.read_text().startswith("en,fr")


def test_compare_shows_what_differs_and_warns(trained, tmp_path, capsys, monkeypatch):
    data, first = trained("gpt")
    monkeypatch.chdir(tmp_path)
    small.train("gpt", tmp_path / "fast", data_path=data, lr=0.01)
    small.train("gpt", tmp_path / "other", data_path=data, split_seed=1, vocab_size=300)
    found = trainlib.compare(first, "fast", out="compare.png")
    assert found["settings"] == {"lr": [0.003, 0.01]} and not found["warnings"]
    assert found["measures"]["val_loss"][1] == read_json(tmp_path / "fast/summary.json")["val_loss"]
    assert Image.open("compare.png").width > 1000
    alone = shutil.copytree("fast/export", "alone")
    assert trainlib.compare(first, alone)["measures"]["val_loss"] == pytest.approx(
        found["measures"]["val_loss"], rel=1e-3
    )
    capsys.readouterr()
    assert main(["compare", str(first), "other", "--out", "a.svg"]) == 0
    out = capsys.readouterr().out
    assert "hold-outs differ" in out and "tokenizers differ" in out and "split_seed" in out


def test_a_file_of_settings_is_overridden_by_flags(trained, tmp_path):
    text = (
        f"preset: smoke\nteach: false\ndata_path: {trained('seq2seq')[0]}\nlr: 3e-4\nprefix: "
        "no\ntotal_steps: 50\nseed: 3\nval_path:\ntrackers: []\n"
    )
    (tmp_path / "a.yaml").write_text("\ufeff" + text)
    words = [
        "train",
        "seq2seq",
        "--config",
        tmp_path / "a.yaml",
        "--save_dir",
        tmp_path / "run",
        "--epochs",
        1,
        "--seed",
        4,
    ]
    assert main(list(map(str, words))) == 0
    config = read_json(tmp_path / "run/config.json")["config"]
    assert [config[key] for key in ("lr", "prefix", "total_steps", "seed")] == [3e-4, "no", None, 4]
    for content, message in {
        "l: 1": "Did you mean lr",
        "- a": "name: value",
        "a: [": "not valid YAML",
    }.items():
        (tmp_path / "a.yaml").write_text(content)
        with pytest.raises(UserError, match=message):
            trainlib.train("seq2seq", config=tmp_path / "a.yaml")


@pytest.mark.parametrize("name", ["scripted", "chat"])
def test_a_runs_own_settings_train_it_again(name, trained, tmp_path):
    run = trained(name)[1]
    trainlib.train(name, config=run / "config.json", save_dir=tmp_path / "again")
    assert (tmp_path / "again/train_log.csv").read_bytes() == (run / "train_log.csv").read_bytes()
    with pytest.raises(UserError, match="not of gpt"):
        trainlib.train("gpt", config=run)
