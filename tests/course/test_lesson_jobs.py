"""Which cells a lesson runs, and on which sample."""

import json

import pytest
from IPython.core.interactiveshell import InteractiveShell

from trainlib.lessons import read_parameters

SETTINGS = "preset = None\nteach = None\ndata_path = None\nsave_dir = None\nsample_set = None"


def lesson(shell=None, **given):
    names = dict.fromkeys(["preset", "teach", "data_path", "save_dir", "sample_set"]) | given
    names |= {"In": [SETTINGS]} | ({"get_ipython": lambda: shell} if shell else {})
    return read_parameters(names, sample_set="scenes")


def test_teaching_cells_are_skipped_in_a_job_and_come_back():
    shell = InteractiveShell.instance()

    def runs(source, **given):
        lesson(shell, **given)
        return "x = 1" in shell.transform_cell(source)

    assert not runs("# teaching\nx = 1", data_path="mine.txt")
    assert not runs("\n# teaching: a drawing\nx = 1", teach="false")
    assert runs("x = 1\n# teaching", data_path="mine.txt")
    assert runs("# teaching\nx = 1", data_path="mine.txt", teach=True)
    assert runs("# teaching\nx = 1")
    InteractiveShell.clear_instance()


@pytest.mark.parametrize("stored", [None, "emoji", "scenes"])
def test_a_stored_run_keeps_its_sample(tmp_path, stored):
    assert lesson(save_dir=tmp_path).given["sample_set"] == "scenes"
    config = {"sample_set": stored} if stored else {}
    record = {"format_version": 1, "recipe": "flow", "config": config, "given": [], "data": ""}
    (tmp_path / "config.json").write_text(json.dumps(record))
    assert lesson(save_dir=tmp_path).given.get("sample_set") == stored


def test_what_the_user_names_wins_over_the_lessons_sample():
    assert lesson(sample_set="emoji").given == {"sample_set": "emoji"}
    assert lesson(data_path="mine").given == {"data_path": "mine"}
