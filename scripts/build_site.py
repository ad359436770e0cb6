"""Build the site in _docs from the notebooks' stored outputs. No cell is run."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from string import Template
from tempfile import TemporaryDirectory

import nbformat

from trainlib.commands.lessons import copy_lessons

ROOT = Path(__file__).resolve().parents[1]
FOLDED = {"solution": "Solution", "parameters": "Parameters"}
NAMES_MODULE = r"#\| default_exp \S+\s*"
# nbdev would drop each notebook's introduction, and run the exported cells to show their signatures
# in place of their code, which is what a lesson is about.
PROJECT = """
[project]
name = "trainlib"

[tool.nbdev]
nbs_path = "pages"
custom_sidebar = true
skip_procs = "FrontmatterProc,add_show_docs,exec_show_docs,rm_export,add_links"
"""


def fold(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    notebook.cells = [c for c in notebook.cells if not re.fullmatch(NAMES_MODULE, c.source)]
    for cell in notebook.cells:
        cell.source = re.sub(NAMES_MODULE, "", cell.source)
        cell.metadata.pop("jupyter", None)  # Quarto would leave a hidden source out altogether
        for tag in FOLDED.keys() & cell.metadata.pop("tags", []):
            cell.source = f"#| code-fold: true\n#| code-summary: {FOLDED[tag]}\n{cell.source}"
    nbformat.write(notebook, path)


def stage(project: Path) -> None:
    """nbdev writes into its project and sees only one folder of it, so it works on a copy."""
    pages = project / "pages"
    copy_lessons(pages)
    for notebook in pages.rglob("*.ipynb"):
        fold(notebook)
    shutil.copy(ROOT / "README.md", pages / "index.md")
    for page in [*pages.rglob("*.ipynb"), *pages.rglob("*.md")]:
        # Links to sections keep their capitals for JupyterLab, and Quarto's anchors have none.
        text = re.sub(r"#[\w-]+\)", lambda found: found[0].lower(), page.read_text("utf-8"))
        page.write_text(text, "utf-8")
    shutil.copy(ROOT / "LICENSE", pages)
    settings = Template((ROOT / "scripts" / "site.yml").read_text(encoding="utf-8")).substitute(
        lessons=sorted(f"nbs/{path.name}" for path in pages.glob("nbs/[0-9]*.ipynb")),
        families=json.dumps(
            [
                {"section": path.name, "contents": f"nbs/lib/families/{path.name}/*.ipynb"}
                for path in sorted(pages.glob("nbs/lib/families/*"))
            ]
        ),
    )
    (pages / "_quarto.yml").write_text(settings, encoding="utf-8")
    (project / "pyproject.toml").write_text(PROJECT, encoding="utf-8")


def main() -> None:
    if not shutil.which("quarto"):  # nbdev would install it, as root
        sys.exit(
            "The site needs Quarto on PATH. Get it from https://quarto.org/docs/get-started/, "
            "or with `conda install -c conda-forge quarto` in an activated environment."
        )
    print("Building the site, which takes a few minutes.", flush=True)
    with TemporaryDirectory() as scratch:
        stage(Path(scratch))
        if subprocess.call(["nbdev-docs", "--n-workers", "1"], cwd=scratch):
            sys.exit("The site was not built; the reason is above.")
        shutil.rmtree(ROOT / "_docs", ignore_errors=True)
        shutil.move(Path(scratch, "_docs"), ROOT / "_docs")
    print(f"Open {ROOT / '_docs' / 'index.html'}")


if __name__ == "__main__":
    main()
