"""What trainlib wrote is made again when it is damaged or gone."""

import os
import shutil

import pytest
from run_folders import every_recipe, put
from small import RECIPES, contents, train, zero

import trainlib
from trainlib.core.files import MANIFEST, cached, checksum
from trainlib.core.reporting import read_log


@pytest.mark.parametrize(
    ("name", "file", "share"),
    [*((name, "model.safetensors", 0.5) for name in RECIPES), ("gpt", "state.pt", 1)],
)
def test_a_zeroed_checkpoint_is_passed_over_and_made_again(name, own, capsys, file, share):
    data, run = own
    weights = (run / "checkpoints/step_000004/model.safetensors").read_bytes()
    zero(run / "checkpoints/step_000004" / file, share)
    measures = trainlib.evaluate(run, device="cpu")
    assert "step_000004 is damaged: going back to step 2" in capsys.readouterr().out
    assert measures["step"] == 2
    assert measures["val_loss"] == pytest.approx(read_log(run / "eval_log.csv")["val_loss"][1])
    assert train(name, run, data_path=data)["step"] == 4
    assert (run / "checkpoints/step_000004/model.safetensors").read_bytes() == weights


@every_recipe
def test_a_damaged_cache_is_made_again(name, trained, tmp_path, capsys):
    fields = {"data_path": trained(name)[0], "cache_dir": tmp_path / "cache", "total_steps": 2}
    train(name, tmp_path / "first", **fields)
    entries = list(tmp_path.glob("cache/*/[!.]*"))
    for entry in entries:
        files = (file for file in entry.rglob("*.*") if file.name != "trainlib-files.json")
        largest = max([*files, *entry.glob("codes")], key=lambda file: file.stat().st_size)
        os.truncate(largest, largest.stat().st_size // 4 * 2)
    train(name, tmp_path / "second", **fields)
    assert capsys.readouterr().out.count("is damaged: making it again") == len(entries) > 0
    first, second = (read_log(tmp_path / run / "train_log.csv") for run in ("first", "second"))
    assert first == second


@every_recipe
def test_a_finished_run_whose_export_was_deleted_writes_it_again(name, own):
    data, run = own
    before = contents(run / "export")
    shutil.rmtree(run / "export")
    if name == "gpt":  # as `rm export/*` leaves it
        before[".git/HEAD"] = put(run / "export/.git/HEAD").read_bytes()
    train(name, run, data_path=data)
    after = contents(run / "export")
    assert after.keys() == before.keys() and after["README.md"] == before["README.md"]
    assert all(after[file] == before[file] for file in before if file.endswith(".safetensors"))


def test_a_cache_entry_with_no_manifest_is_made_again(tmp_path):
    entry = cached(tmp_path, "entry", lambda folder: put(folder / "a.txt", "first"))
    (entry / MANIFEST).unlink()
    for text in ("second", "third"):
        cached(tmp_path, "entry", lambda folder, text=text: put(folder / "a.txt", text))
        assert (entry / "a.txt").read_text() == "second"


def test_a_checksum_follows_a_file_that_is_rewritten_at_once(tmp_path):
    assert len({checksum(put(tmp_path / "a.txt", text)) for text in "abcdefgh"}) == 8
