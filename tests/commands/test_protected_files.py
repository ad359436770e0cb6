"""No result is written over a file that a run or a command needs."""

import shutil
from pathlib import Path

import pytest
import small
from places import ROOT
from run_folders import every_recipe, put
from small import generate, train

import trainlib
from trainlib.commands.main import main
from trainlib.core.errors import UserError


@every_recipe
def test_generate_writes_over_nothing_that_the_run_needs(name, trained, tmp_path, capsys):
    data, run = trained(name)
    inputs = list(data.iterdir()) if data.is_dir() else [data]
    needed = [*inputs, run / "config.json", run / "export/README.md", *run.glob("checkpoints/*/*")]
    before = [file.read_bytes() for file in needed]
    for source in (run, run / "export"):
        assert {generate(name, source, file, "--overwrite") for file in needed} == {2}
    assert capsys.readouterr().err.count("Give another out") == 2 * len(needed)
    assert [file.read_bytes() for file in needed] == before


def test_the_default_out_and_a_voice_to_copy_are_guarded_too(tmp_path, monkeypatch):
    monkeypatch.chdir(small.recordings(tmp_path / "clips"))
    Path("0.ogg").rename("speech.wav")
    put(Path("metadata.csv"), Path("metadata.csv").read_text().replace("0.ogg", "speech.wav"))
    train("tts", tmp_path / "run", data_path="metadata.csv")
    voice = shutil.copy("1.ogg", tmp_path / "voice.ogg")
    for options in ({}, {"speaker": str(voice), "out": voice}):
        with pytest.raises(UserError, match="Give another out"):
            trainlib.generate(tmp_path / "run", "one", **options)


def test_a_lesson_is_not_written_over_another_kind_of_file(tmp_path, capsys):
    lesson = ROOT / "nbs/02_moe_gpt.ipynb"
    assert main(["run", str(lesson), str(put(tmp_path / "my.txt"))]) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert (tmp_path / "my.txt").read_text() == "mine"
