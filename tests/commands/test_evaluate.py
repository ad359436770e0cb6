"""`trainlib eval` on runs, exports and bases."""

import json
import shutil

import numpy as np
import pytest
import small
import torch

import trainlib
from trainlib import Supervised, Tensors
from trainlib.commands.evaluate import _without_each
from trainlib.commands.main import main
from trainlib.core.errors import UserError
from trainlib.core.hardware import Hardware
from trainlib.core.reporting import read_log


@pytest.mark.parametrize("name", small.RECIPES)
def test_an_export_is_judged_as_its_run_is_and_the_base_as_step_0(name, trained, tmp_path):
    data, run = trained(name)
    export, out = shutil.copytree(run / "export", tmp_path / "alone"), tmp_path / "p.jsonl"
    found = trainlib.evaluate(export, data, out=out)
    of_run = trainlib.evaluate(run, data)
    of_run.pop("general_loss_base", None)  # which only the run's log knows
    assert {"step": 4} | found == pytest.approx(of_run, rel=1e-4, abs=1e-6)
    assert found["val_loss_low"] < found["val_loss"] < found["val_loss_high"]
    measures = [key for key in read_log(run / "eval_log.csv") if key in found]
    measures = set(measures) - {"general_loss"}  # which is not of these examples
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
    task.measure_again = lambda *_: {}
    margins = []
    for seed in range(20):
        values = 10 + torch.randn(count, 1, generator=torch.Generator().manual_seed(seed))
        data = Tensors(inputs=values, targets=torch.zeros(count, 1))
        margins.append(_without_each(task, data, Hardware.join("cpu"), 500)["val_loss"].std())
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


@pytest.mark.parametrize(
    ("place", "flag", "known"),
    [
        ("set/en", "--val_split", "It has: test, validation."),
        ("set/en/test.jsonl", "--val_split", "It has: train."),
        ("set", "--data_config", "It has: de, en."),
        ("set/en/test.jsonl", "--data_config", "Leave data_config out."),
    ],
)
def test_a_part_that_the_data_lacks_is_an_error(trained, tmp_path, capsys, place, flag, known):
    pairs, run = trained("seq2seq")
    for language in ("de", "en"):
        (tmp_path / "set" / language).mkdir(parents=True)
        for split in ("test", "validation"):
            shutil.copy(pairs, tmp_path / "set" / language / f"{split}.jsonl")
    assert main(["eval", str(run), "--data_path", str(tmp_path / place), flag, "tset"]) == 2
    error = capsys.readouterr().err
    assert "'tset'" in error and known in error
