"""Lesson 06b with the model that comes with the course, and with cells that a learner edited."""

import runpy
import subprocess

import nbformat
import pytest
import torch
from places import ROOT
from processes import PYTHON

from trainlib.core.reporting import read_log
from trainlib.data.files import sample_path
from trainlib.families.speech.voice import Voice

LESSON = ROOT / "nbs/06b_any_sentence.ipynb"
TEXT = "The river is frozen over."


def run_lesson(notebook, folder, *parameters):
    """Each cell's outputs, and the wave of TEXT in the voice that the lesson judged."""
    notebook.cells.append(nbformat.v4.new_code_cell(f"torch.save(voice.speak({TEXT!r}), 'a.pt')"))
    nbformat.write(notebook, folder / "in.ipynb")
    command = [PYTHON, "-m", "papermill", "in.ipynb", "out.ipynb", "-p", "preset", "smoke"]
    command += ["-p", "device", "cpu", "--no-request-save-on-cell-execute", *parameters]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    cells = nbformat.read(folder / "out.ipynb", 4).cells
    return {cell.id: str(cell.get("outputs")) for cell in cells}, torch.load(folder / "a.pt")


def test_with_use_trained_no_run_is_made_and_the_trained_voice_is_judged(tmp_path):
    outputs, wave = run_lesson(nbformat.read(LESSON, 4), tmp_path, "-p", "use_trained", "True")
    assert not (tmp_path / "runs").exists()
    assert torch.allclose(wave, Voice.load(sample_path("trained/voice")).speak(TEXT), atol=1e-2)
    for cell in ("first", "listen", "yours", "break"):
        assert "<audio" in outputs[cell], cell
    assert "2 sentences" in outputs["wer"] and "Not answered yet" in outputs["exercise-1"]
    assert "nan%" not in str(outputs)


def test_an_edited_network_loss_and_sampler_are_trained_and_exported(tmp_path):
    notebook = nbformat.read(LESSON, 4)
    cells = {cell.id: cell for cell in notebook.cells}
    for name, old, new in [
        ("block", "F.gelu(", "F.tanh("),
        ("loss", "0.1 * (", "100 * ("),
        ("predict-durations", "* 1.2 /", "* 2.4 /"),
    ]:
        assert cells[name].source.count(old) == 1
        cells[name].source = cells[name].source.replace(old, new)
    _, wave = run_lesson(notebook, tmp_path, "-p", "teach", "False")
    [run] = tmp_path.glob("runs/edited-*")
    assert read_log(run / "eval_log.csv")["val_loss"][0] > 50

    script = run / "export/speak.py"
    assert "F.tanh(" in script.read_text("utf-8")
    exported = runpy.run_path(str(script))["Voice"].load(run / "export").speak(TEXT)
    assert torch.allclose(wave, exported, atol=1e-2)
    unedited = Voice.load(run / "export").speak(TEXT)
    assert len(wave) == pytest.approx(2 * len(unedited), rel=0.25)
