"""Run folders from before there were checksums."""

import shutil

import pytest
from places import STORED_RUNS
from run_folders import put
from small import contents, zero

import trainlib
from trainlib.core.errors import UserError
from trainlib.core.files import read_json

STORED = STORED_RUNS / "learned-v1"


def test_an_export_of_format_1_is_replaced_and_keeps_added_files(tmp_path):
    shutil.unpack_archive(STORED / "gpt.zip", tmp_path)
    put(tmp_path / "run/export/model.gguf")
    before = set(contents(tmp_path / "run/export"))
    after = set(contents(trainlib.export(tmp_path / "run", device="cpu")))
    assert after == before | {"trainlib-files.json"}


def test_an_unreadable_checkpoint_of_format_1_is_named(tmp_path, monkeypatch):
    shutil.unpack_archive(STORED / "gpt-unfinished.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    zero(tmp_path / "run/checkpoints/step_000120/state.pt")
    with pytest.raises(UserError, match=r"state\.pt cannot be read"):
        trainlib.train("gpt", "smoke", **read_json(tmp_path / "expected.json")["fields"])


@pytest.mark.parametrize("name", ["chat", "seq2seq", "flow", "gpt"])
def test_a_run_of_format_1_keeps_its_split_through_a_resume(name, tmp_path, monkeypatch):
    shutil.unpack_archive(STORED / f"{name}.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    fields = read_json(tmp_path / "expected.json")["fields"]
    more = {"resume": "run", "total_steps": fields["total_steps"] + 1}
    shutil.rmtree("unet", ignore_errors=True)  # a run needs its base only at the start
    summary = trainlib.train(name, "smoke", **fields | more)
    assert read_json(tmp_path / "run/config.json")["format_version"] == 4
    assert trainlib.evaluate("run", device="cpu")["val_loss"] == pytest.approx(summary["val_loss"])
