"""Which settings, cells and code a lesson runs with."""

import json
import sys

import nbformat
import pytest
from IPython.core.interactiveshell import InteractiveShell
from places import ROOT

from trainlib import UserError
from trainlib.families.gpt import model
from trainlib.models import attention

NAMES = ["preset", "device", "teach", "use_trained", "data_path", "save_dir", "sample_set", "lr"]
IMPORTS = """from trainlib.lessons import read_parameters
lesson = read_parameters(globals(), sample_set="scenes")"""


def settings(**given):
    return "\n".join(f"{name} = {given.get(name)!r}" for name in NAMES)


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs cells in an IPython of their own, and gives its names."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setattr(InteractiveShell, "init_sys_modules", lambda _: None)  # keeps __main__
    shell = InteractiveShell.instance()

    def run(*cells):
        for cell in cells:
            shell.run_cell(cell, store_history=True).raise_error()
        return shell.user_ns

    yield run
    InteractiveShell.clear_instance()


def test_the_settings_cell_alone_decides_and_at_once(run):
    lesson = run(settings(preset="auto", lr=0.1), IMPORTS, "lr = 3.0", IMPORTS)["lesson"]
    assert lesson.given == {"lr": 0.1, "sample_set": "scenes"} and not lesson.quick
    run(settings(preset="smoke", device="cpu"))
    assert "lr" not in lesson.given and lesson.quick and lesson.device.type == "cpu"


def test_teaching_cells_are_skipped_with_own_data_and_come_back(run, capsys):
    run(settings(), IMPORTS)

    def runs(source, **given):
        return run("x = 0", settings(**given), source)["x"] == 1

    assert not runs("# teaching\nx = 1", data_path="mine.txt")
    assert capsys.readouterr().out.splitlines()[-1].startswith("Skipped. For teaching cells and")
    assert not runs("\n# teaching: a drawing\nx = 1", teach="false")
    assert runs("x = 1\n# teaching", data_path="mine.txt")
    assert runs("# teaching\nx = 1", data_path="mine.txt", teach=True)
    assert runs("# teaching\nx = 1")


def test_a_job_says_once_that_it_skips_cells(run, capsys):
    run(
        settings(), "# Parameters\nteach = False", IMPORTS, "# teaching\n1 / 0", "# teaching\n1 / 0"
    )
    assert capsys.readouterr().out.lower().count("skipped") == 1


def test_smoke_says_that_its_results_are_not_the_texts(run, capsys):
    run(settings(preset="smoke"), IMPORTS)
    assert "will not be those that the text describes" in capsys.readouterr().out


def test_the_trained_model_is_not_passed_off_as_one_of_your_own_data(run):
    lesson = run(settings(use_trained="true"), IMPORTS)["lesson"]
    assert lesson.use_trained and "use_trained" not in lesson.given
    run(settings(use_trained=True, data_path="mine.txt"))
    with pytest.raises(UserError, match="use_trained trains nothing"):
        lesson.use_trained  # noqa: B018


@pytest.mark.parametrize("stored", [None, "emoji", "scenes"])
def test_a_stored_run_keeps_its_sample(run, tmp_path, stored):
    lesson = run(settings(save_dir=str(tmp_path)), IMPORTS)["lesson"]
    assert lesson.given["sample_set"] == "scenes"
    config = {"sample_set": stored} if stored else {}
    record = {"format_version": 1, "recipe": "flow", "config": config, "given": [], "data": ""}
    (tmp_path / "config.json").write_text(json.dumps(record))
    assert lesson.given.get("sample_set") == stored


def test_what_the_user_names_wins_over_the_lessons_sample(run):
    lesson = run(settings(sample_set="emoji"), IMPORTS)["lesson"]
    assert lesson.given == {"sample_set": "emoji"}
    run(settings(data_path="mine"))
    assert lesson.given == {"data_path": "mine"}


def test_an_exported_cell_is_the_librarys_and_an_edit_replaces_it(run, monkeypatch, capsys):
    original = attention.RMSNorm
    for name, module in list(sys.modules.items()):  # so that the edit ends with this test
        if name.startswith("trainlib.") and "RMSNorm" in vars(module):
            monkeypatch.setattr(module, "RMSNorm", original)
    cells = [cell.source for cell in nbformat.read(ROOT / "nbs/01b_transformer.ipynb", 4).cells]
    [source] = (cell for cell in cells if "class RMSNorm" in cell)
    imports = "#| default_exp models.attention\nimport torch\nfrom torch import Tensor, nn"
    names = run(settings(), IMPORTS, imports, source)
    lesson = names["lesson"]
    assert names["RMSNorm"] is original and "save_dir" not in lesson.given

    folders = set()
    for start in ("zeros", "rand"):
        run(source.replace("torch.ones", f"torch.{start}"))
        folders.add(lesson.given["save_dir"])
        assert lesson.given["save_dir"] in capsys.readouterr().out
        assert model.GPT(model.GPTShape(8, 8, 1, 1, 8, 8)).norm.weight.max() < 1
    assert len(folders) == 2
    run(source)
    assert "save_dir" not in lesson.given
    assert model.GPT(model.GPTShape(8, 8, 1, 1, 8, 8)).norm.weight.min() == 1
