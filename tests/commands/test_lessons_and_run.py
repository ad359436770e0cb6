"""`trainlib lessons` and `trainlib run`."""

import re
import subprocess
from pathlib import Path

import nbformat
import pytest
import small
from places import ROOT
from processes import PYTHON

from trainlib.commands import lessons
from trainlib.commands.main import main


def prose(page):
    if page.suffix == ".md":
        text = page.read_text("utf-8")
    else:
        cells = nbformat.read(page, 4).cells
        text = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    return re.sub(r"```.*?```|`[^`\n]*`", "", text, flags=re.DOTALL)


def test_every_link_in_a_copy_of_the_course_leads_somewhere(tmp_path):
    folder = tmp_path / "мой курс"
    assert main(["lessons", str(folder)]) == 0
    assert len(list(folder.glob("nbs/0*.ipynb"))) == 14
    for page in [*folder.rglob("*.ipynb"), *folder.rglob("*.md")]:
        for link in re.findall(r'(?:\]\(|<img src=")([^:)#"]+)[)#"]', prose(page)):
            assert (page.parent / link).exists(), (page, link)


def test_a_second_copy_keeps_edits_and_restores_what_was_deleted(tmp_path, capsys):
    main(["lessons", str(tmp_path)])
    edited, deleted = tmp_path / "nbs/index.ipynb", tmp_path / "docs/gpt.md"
    edited.write_text("mine")
    deleted.unlink()
    assert main(["lessons", str(tmp_path)]) == 0
    assert edited.read_text() == "mine"
    assert deleted.read_bytes() == (ROOT / "docs/gpt.md").read_bytes()
    printed = capsys.readouterr().out
    assert printed.count("Kept") == 1 and f"Kept your {edited}" in printed


def test_runs_and_backups_in_a_checkout_are_not_copied(tmp_path, monkeypatch):
    wanted = ["nbs/01.ipynb", "nbs/lib/core/runs.ipynb", "nbs/lib/pictures/a.png"]
    strays = ["nbs/runs/01.ipynb", "nbs/.ipynb_checkpoints/01.ipynb", "nbs/lib/pictures/.DS_Store"]
    for name in wanted + strays:
        (tmp_path / "checkout" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "checkout" / name).touch()
    monkeypatch.setattr(lessons, "sample_path", lambda _: tmp_path / "checkout/data_samples")
    lessons.copy_lessons(tmp_path / "copy")
    assert sorted(small.contents(tmp_path / "copy")) == wanted


@pytest.mark.parametrize("content", [b"Some text.", b"\xff\xfe", b"[]", b"{}"])
def test_running_what_is_no_notebook_is_named(tmp_path, capsys, content):
    (tmp_path / "t.txt").write_bytes(content)
    assert main(["run", str(tmp_path / "t.txt"), str(tmp_path / "o.ipynb")]) == 2
    assert "is not a Jupyter notebook" in capsys.readouterr().err


def test_run_takes_parameters_from_files_and_flags(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    cells = [
        nbformat.v4.new_code_cell(
            "a = None\nb = None\nc = None", metadata={"tags": ["parameters"]}
        ),
        nbformat.v4.new_code_cell("print([a, b, c])"),
    ]
    kernel = {"kernelspec": {"name": "python3", "language": "python", "display_name": "Python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), "in.ipynb")
    Path("1.yaml").write_text("a: 007\nb: first\nc: first\n")
    Path("2.yaml").write_text("b: no\n")
    words = ["run", "in.ipynb", "out.ipynb", "-p", "c", "flag", "-f", "1.yaml", "-f", "2.yaml"]
    command = [PYTHON, "-m", "trainlib", *words]  # it replaces the signals' handlers
    subprocess.run(command, check=True)
    assert "['007', 'no', 'flag']" in capfd.readouterr().out
    Path("2.yaml").write_text("d: 1\n")
    assert main(words) == 2 and "no parameter called 'd'" in capfd.readouterr().err
