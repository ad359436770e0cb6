"""`trainlib compare`."""

import shutil

import pytest
import small
from PIL import Image

import trainlib
from trainlib.commands.main import main
from trainlib.core.files import read_json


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
