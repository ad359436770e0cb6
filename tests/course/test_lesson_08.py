"""The check that lesson 08 makes of each speed-up."""

from types import SimpleNamespace

import nbformat
import numpy as np
import pytest
import torch
from places import ROOT


def test_lesson_08_passes_rounding_and_trips_on_skipped_work(tmp_path, monkeypatch):
    monkeypatch.setattr("matplotlib.pyplot.show", lambda: None)
    cells = {cell.id: cell.source for cell in nbformat.read(ROOT / "nbs/08_speed.ipynb", 4).cells}
    given = {"preset": "smoke", "device": "cpu"}
    names = {
        "lesson": SimpleNamespace(
            given=given, device=torch.device("cpu"), scratch=tmp_path, quick=True
        )
    }
    exec(cells["6ed80592"].partition("lesson = ")[0], names)
    exec(cells["a31e744f"], names)
    for cell in ("285d2ae7", "06f87662", "15240ed1", "d509a732", "25771c95", "ledger", "predict"):
        exec(cells[cell], names)
    names["modern"] = True  # so the bf16 step runs, on the CPU
    for cell in ("9c75283f", "632c09ec"):
        exec(cells[cell], names)
    for cell in ("21708ce4", "81c0e27e", "9f57fdc6", "7d5b9b42", "same-losses"):
        exec(cells[cell], names)
    fused = names["versions"]["fused optimizer"]
    assert names["error"](fused["gradient"]) > 1e-4
    fused["losses"] += [np.inf]  # however far the curves part late in a run
    exec(cells["draw-losses"], names)

    class Careless(names["Fused"]):
        def backward(self, piece):
            return super().backward({name: tensor[1:] for name, tensor in piece.items()})

    names["measure"]("careless", Careless)
    for cell in ("same-losses", "draw-losses"):
        with pytest.raises(AssertionError):
            exec(cells[cell], names)
    names["plt"].close("all")
