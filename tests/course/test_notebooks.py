"""The lessons as files and as jobs."""

import json
import re
import signal
import subprocess
import sys
import time
from collections import Counter

import nbformat
import papermill
import pytest
from places import ROOT
from processes import PYTHON

from trainlib.commands.main import main
from trainlib.core.checkpoints import Checkpoints
from trainlib.core.presets import Presets
from trainlib.core.reporting import read_log
from trainlib.lessons import assigned_names, read_parameters
from trainlib.recipes.catalog import find_recipe

LESSONS = sorted([*ROOT.glob("nbs/0[1-7]_*.ipynb"), *ROOT.glob("nbs/0[2-7][bc]_*.ipynb")])
NOTEBOOKS = [path for path in ROOT.glob("nbs/**/*.ipynb") if ".ipynb_checkpoints" not in path.parts]


def tagged(notebook, tag):
    return [cell for cell in notebook.cells if tag in cell.metadata.get("tags", [])]


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_the_settings_cell_has_every_field_and_starts_with_the_usual_values(path):
    text = path.read_text("utf-8")
    recipes = re.findall(r"from trainlib\.recipes\.(\w+) import \w+Config", text)
    config = find_recipe(recipes[-1]).config_class if recipes else Presets
    [cell] = tagged(nbformat.read(path, 4), "parameters")
    ours = ["teach", *["use_trained"] * (path.stem[:3] in ("02_", "06b", "07_"))]
    assert sorted(papermill.inspect_notebook(path)) == sorted([*config.options(), *ours])
    exec(cell.source, {}, values := {})
    assert read_parameters({"In": [cell.source]} | values).given == {}
    sample = dict(re.findall(r'read_parameters\(globals\(\), (sample_set)=\\"(\w+)', text))
    for preset in ("cpu", "gpu") if recipes else ():
        stated = dict(re.findall(rf"(?m)^(\w+) = .* (\S+) with the {preset} preset", cell.source))
        real = config.from_preset(preset, **sample)
        assert "lr" in stated and all(getattr(real, k) == float(v) for k, v in stated.items())


@pytest.mark.parametrize("path", sorted(ROOT.glob("nbs/[0-9]*.ipynb")), ids=lambda path: path.stem)
def test_a_setting_or_an_exported_name_is_assigned_in_one_cell_only(path):
    """Or running that cell again would undo another's work."""
    notebook = nbformat.read(path, 4)
    exported = [cell for cell in code_cells(notebook) if "#| export\n" in cell.source]
    counts = Counter(name for cell in code_cells(notebook) for name in assigned_names(cell.source))
    cells = tagged(notebook, "parameters") + exported
    assert [
        name for cell in cells for name in assigned_names(cell.source) if counts[name] > 1
    ] == []


@pytest.mark.parametrize("path", sorted(ROOT.glob("nbs/[0-9]*.ipynb")), ids=lambda path: path.stem)
def test_a_lesson_reads_whole_as_it_is_stored(path):
    notebook = nbformat.read(path, 4)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    prose = " ".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 3
    exercises = len(tagged(notebook, "exercise"))
    assert len(prose.split()) >= 1000 and exercises >= 4
    for part in ("What you will learn", "$$", ".svg)", "## Summary", "Papers to read"):
        assert part in prose
    assert len(tagged(notebook, "solution")) == exercises and len(tagged(notebook, "cover")) == 1
    assert f"pictures/{path.stem}.png" in (ROOT / "nbs/index.ipynb").read_text("utf-8")


@pytest.mark.parametrize("path", sorted(ROOT.glob("nbs/[0-9]*.ipynb")), ids=lambda path: path.stem)
def test_a_job_needs_nothing_from_a_teaching_cell(path):
    notebook = nbformat.read(path, 4)
    [parameters] = tagged(notebook, "parameters")
    assert parameters.metadata.jupyter.source_hidden
    kept = [cell for cell in code_cells(notebook) if not cell.source.startswith("# teaching")]
    source = "\n".join(cell.source for cell in kept)
    assert "lesson.teach" not in source and "# teaching" not in source
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--select=F821", "-"]
    done = subprocess.run(command, input=source.encode(), capture_output=True)
    assert done.returncode == 0, done.stdout.decode()


def test_lesson_01_quotes_the_trainer_as_it_is():
    [table] = [cell.source for cell in nbformat.read(LESSONS[0], 4).cells if cell.id == "beside"]
    quotes = re.findall("`(.+?)`", "".join(re.findall(r"(?m)^\|.*", table)))
    files = (ROOT / f"trainlib/core/{name}.py" for name in ("trainer", "passes"))
    source = "".join(file.read_text("utf-8") for file in files)
    assert len(quotes) > 10 and [quote for quote in quotes if quote not in source] == []


def test_stored_outputs_are_clean_and_links_lead_somewhere():
    for path in NOTEBOOKS:
        cells = nbformat.read(path, 4).cells
        outputs = [output for cell in cells for output in cell.get("outputs", [])]
        texts = json.dumps([o.get("text") or o.get("data", {}).get("text/plain") for o in outputs])
        assert not any(o.output_type == "error" or o.get("name") == "stderr" for o in outputs), path
        assert not re.search(r"/(tmp|home|root|work|Users)/", texts), path
        assert path.stat().st_size < 2e6, path
        prose = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
        for link in re.findall(r"\]\(([^:)#]+\.(?:ipynb|md|png|svg|mp3))", prose):
            assert (path.parent / link).exists(), (path, link)


def markdown_of(path):
    if path.suffix == ".md":
        return path.read_text("utf-8")
    return "\n".join(c.source for c in nbformat.read(path, 4).cells if c.cell_type == "markdown")


def test_links_to_sections_use_the_anchors_of_jupyterlab_and_the_map_links_every_page():
    pages = list(ROOT.glob("docs/*.md"))
    for path in [ROOT / "README.md", *pages, *NOTEBOOKS]:
        for target, anchor in re.findall(r"\]\(([^:)#]*)#([^)]+)\)", markdown_of(path)):
            text = markdown_of(path.parent / target if target else path).replace("`", "")
            headings = re.findall(r"(?m)^#+ (.*)", text)
            assert anchor in [heading.replace(" ", "-") for heading in headings], path
    the_map = markdown_of(ROOT / "nbs/index.ipynb")
    assert [page.name for page in pages if f"(../docs/{page.name})" not in the_map] == []


def test_stored_sounds_are_linked_files_which_play_in_an_untrusted_notebook():
    linked = set()
    for path in NOTEBOOKS:
        text = path.read_text("utf-8")
        assert "data:audio" not in text, path
        linked |= {
            path.parent / link for link in re.findall(r'<audio controls src=\\"(.+?)\\"', text)
        }
    assert len(linked) > 10 and linked == set(ROOT.glob("nbs/lib/sounds/*"))


@pytest.mark.parametrize(
    ("keep_tag", "name", "message"),
    [(True, "total_step", "Did you mean total_steps"), (False, "lr", "tagged `parameters`")],
)
def test_plain_papermill_and_trainlib_run_refuse_a_lost_parameter(
    tmp_path, capsys, keep_tag, name, message
):
    notebook = nbformat.read(LESSONS[0], 4)
    if not keep_tag:
        tagged(notebook, "parameters")[0].metadata.tags = []
    nbformat.write(notebook, tmp_path / "in.ipynb")
    words = [str(tmp_path / "in.ipynb"), str(tmp_path / "out.ipynb"), "-p", name, "1"]
    python = sys.executable if keep_tag else PYTHON  # once in a kernel that starts from nothing
    done = subprocess.run([python, "-m", "papermill", *words], capture_output=True, text=True)
    assert done.returncode != 0 and message in done.stderr
    assert main(["run", *words]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
def test_a_lesson_on_own_text_saves_when_terminated_and_then_continues(tmp_path, play):
    command = [PYTHON, "-m", "trainlib", "run", str(LESSONS[1]), "out.ipynb"]
    given = {"preset": "smoke", "data_path": play, "save_dir": "run", "total_steps": 200}
    for name, value in (given | {"eval_every": 200}).items():
        command += ["-p", name, str(value)]
    process, log = subprocess.Popen(command, cwd=tmp_path), tmp_path / "run/train_log.csv"
    while len(read_log(log).get("step", [])) < 5 and process.poll() is None:
        time.sleep(0.02)
    process.send_signal(signal.SIGTERM)
    assert process.wait(120) == 130
    assert Checkpoints(tmp_path / "run").last() == read_log(log)["step"][-1] < 200

    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "continuing from step" in done.stdout and "no defence" not in done.stdout
    assert read_log(log)["step"] == list(range(1, 201))
