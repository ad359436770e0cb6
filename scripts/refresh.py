"""Run notebooks (by default all) and store their outputs in nbs/. Lessons train for real."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
import papermill

NOTEBOOKS = Path(__file__).resolve().parents[1] / "nbs"


def refresh(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    with TemporaryDirectory() as scratch:  # so that no earlier run is found and continued
        executed = papermill.execute_notebook(path, None, cwd=scratch, progress_bar=False)
    for cell, result in zip(notebook.cells, executed.cells, strict=True):
        if cell.cell_type == "code":
            cell.outputs = result.outputs
    nbformat.write(notebook, path)


if __name__ == "__main__":
    everything = sorted([*NOTEBOOKS.glob("*.ipynb"), *NOTEBOOKS.glob("[a-z]*/*.ipynb")])
    for path in [Path(name).resolve() for name in sys.argv[1:]] or everything:
        print(path.name, flush=True)
        refresh(path)
