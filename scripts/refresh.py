"""Run notebooks (by default all) and store their outputs in nbs/. Lessons train for real."""

import argparse
import base64
import io
import os
import re
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any

import nbformat
import papermill
from PIL import Image

NOTEBOOKS = Path(__file__).resolve().parents[1] / "nbs"


def save_cover(cell: Any, path: Path) -> None:
    """The last picture of the cell tagged `cover` stands for its lesson in the map and README."""
    pictures = [out.data["image/png"] for out in cell.outputs if "image/png" in out.get("data", {})]
    picture = Image.open(io.BytesIO(base64.b64decode(pictures[-1]))).convert("RGB")
    picture.save(NOTEBOOKS / "pictures" / f"{path.stem}.png", optimize=True)


def as_last_shown(outputs: list[Any]) -> list[Any]:
    """Without the earlier states of progress bars, which a git host would show as well."""
    kept: list[Any] = []
    for output in outputs:
        if kept and "name" in output and kept[-1].get("name") == output.name:
            kept[-1].text = re.sub(r".*\r(?!\n)", "", kept[-1].text + output.text)
        else:
            kept.append(output)
    for output in kept:
        if "name" in output:  # a lesson's scratch folder is a path of this machine
            output.text = re.sub(
                re.escape(gettempdir()) + r"[/\\]trainlib-\w+", "scratch", output.text
            )
    return kept


def refresh(path: Path, folder: Path) -> None:
    """Run a notebook in a new `folder`, where it finds no earlier run and no prepared data."""
    folder.mkdir(parents=True)
    os.environ["TRAINLIB_CACHE"] = str(folder / "cache")
    executed = papermill.execute_notebook(path, folder / path.name, cwd=folder, progress_bar=False)
    outputs = {cell.id: cell.get("outputs") for cell in executed.cells}
    notebook = nbformat.read(path, as_version=4)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = as_last_shown(outputs.get(cell.id, []))
        if "cover" in cell.metadata.get("tags", []):
            save_cover(cell, path)
    nbformat.write(notebook, path)


if __name__ == "__main__":
    everything = sorted(
        [
            *NOTEBOOKS.glob("*.ipynb"),
            *NOTEBOOKS.glob("[a-z]*/*.ipynb"),
            *NOTEBOOKS.glob("families/*/*.ipynb"),
        ]
    )
    parser = argparse.ArgumentParser("python course.py refresh", description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, default=everything)
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the runs")
    args = parser.parse_args()
    with TemporaryDirectory() as scratch:
        for path in [path.resolve() for path in args.notebooks]:
            print(path.name, flush=True)
            refresh(path, Path(args.keep or scratch).resolve() / path.parent.name / path.stem)
