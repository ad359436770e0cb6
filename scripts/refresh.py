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
import soundfile
from PIL import Image

NOTEBOOKS = Path(__file__).resolve().parents[1] / "nbs"


def save_cover(cell: Any, path: Path) -> None:
    """The last picture of the cell tagged `cover` stands for its lesson in the map and README."""
    pictures = [out.data["image/png"] for out in cell.outputs if "image/png" in out.get("data", {})]
    picture = Image.open(io.BytesIO(base64.b64decode(pictures[-1]))).convert("RGB")
    picture.save(NOTEBOOKS / "lib" / "pictures" / f"{path.stem}.png", optimize=True)


def link_sounds(notebook: Any, path: Path) -> None:
    """Move each sound to a file. JupyterLab plays one inside a notebook only if that is trusted."""
    folder = NOTEBOOKS / "lib" / "sounds"
    for old in folder.glob(f"{path.stem}-*"):
        old.unlink()
    number = 0
    for output in (output for cell in notebook.cells for output in cell.get("outputs", [])):
        html = output.get("data", {}).get("text/html", "")
        if found := re.search(r'src="data:audio/[\w-]+;base64,([^"]+)"', html):
            number += 1
            file = folder / f"{path.stem}-{number}.mp3"
            folder.mkdir(exist_ok=True)
            sound = base64.b64decode(found[1])
            if "audio/mpeg" in found[0]:
                file.write_bytes(sound)
            else:
                soundfile.write(file, *soundfile.read(io.BytesIO(sound)))
            link = Path(os.path.relpath(file, path.parent)).as_posix()
            player = f'<audio controls src="{link}"></audio> <a href="{link}">{file.name}</a>'
            output.data = {"text/html": player, "text/plain": link}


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


def store(outputs: dict[str, list[Any]], path: Path) -> None:
    """Put each cell's outputs, given by its id, into the notebook."""
    notebook = nbformat.read(path, as_version=4)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = as_last_shown(outputs.get(cell.id, []))
        if "cover" in cell.metadata.get("tags", []):
            save_cover(cell, path)
    link_sounds(notebook, path)
    nbformat.write(notebook, path)


def refresh(path: Path, folder: Path) -> None:
    """Run a notebook in a new `folder`, where it finds no earlier run and no prepared data."""
    folder.mkdir(parents=True)
    os.environ["TRAINLIB_CACHE"] = str(folder / "cache")
    executed = papermill.execute_notebook(path, folder / path.name, cwd=folder, progress_bar=False)
    store({cell.id: cell.get("outputs", []) for cell in executed.cells}, path)


if __name__ == "__main__":
    everything = sorted([*NOTEBOOKS.glob("*.ipynb"), *NOTEBOOKS.glob("lib/**/[a-z]*.ipynb")])
    parser = argparse.ArgumentParser("python course.py refresh", description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, default=everything)
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the runs")
    args = parser.parse_args()
    with TemporaryDirectory() as scratch:
        for path in [path.resolve() for path in args.notebooks]:
            print(path.name, flush=True)
            refresh(path, Path(args.keep or scratch).resolve() / path.parent.name / path.stem)
