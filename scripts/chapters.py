"""Run the chapters that match some patterns, or all, each in a fresh namespace of one process."""

import gc
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import datasets
import huggingface_hub.constants
import matplotlib
import nbformat
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from traitlets.config import Config

NOTEBOOKS = Path(__file__).resolve().parents[1] / "nbs" / "lib"


def passes(path: Path, shell: InteractiveShell) -> bool:
    gc.freeze()  # or each reset would search all of the imported libraries for garbage
    shell.reset()
    cells = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    with capture_output() as output:
        passed = all(shell.run_cell(cell.source, store_history=True).success for cell in cells)
    if not passed:
        print(f"{path.relative_to(NOTEBOOKS)} failed:\n{output.stdout}{output.stderr}")
    return passed


if __name__ == "__main__":
    matplotlib.use("Agg")
    patterns = sys.argv[1:] or ["[a-z]*", "[a-z]*/*", "families/*/*"]
    chapters = sorted(path for pattern in patterns for path in NOTEBOOKS.glob(f"{pattern}.ipynb"))
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        os.environ |= {"TRAINLIB_CACHE": scratch, "HF_HUB_OFFLINE": "1"}
        # Both read that variable on import, which is over by now.
        huggingface_hub.constants.HF_HUB_OFFLINE = datasets.config.HF_HUB_OFFLINE = True
        shell = InteractiveShell.instance(
            colors="nocolor", config=Config(HistoryManager={"enabled": False})
        )
        results = [passes(path, shell) for path in chapters]
    print(f"chapters: {sum(results)} passed, {results.count(False)} failed")
    sys.exit(not all(results))
