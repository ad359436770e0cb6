"""The library as it is installed elsewhere: in a new environment, with no extras."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest
from places import ROOT

from trainlib.commands.lessons import copy_lessons
from trainlib.recipes.catalog import recipe_names

pytestmark = pytest.mark.slow

STRAYS = (
    "nbs/runs/stray.ipynb",
    "nbs/lib/core/runs/stray.ipynb",
    "nbs/.ipynb_checkpoints/stray.ipynb",
)
OUTS = {"tts": "tts.wav", "voice": "voice.wav", "flow": "flow.png"}
# One process for all recipes, since importing the libraries takes longer than a smoke run.
EVERY_RECIPE = f"""
import sys
from importlib.util import find_spec
from pathlib import Path

import trainlib
from trainlib.commands.main import main
from trainlib.data.files import sample_path

assert sample_path("plays").is_relative_to(sys.prefix), sample_path("plays")
assert Path(trainlib.__file__).with_name("py.typed").exists()
for extra in ("jupyterlab", "nbdev", "tensorboard", "wandb", "comet_ml"):
    assert not find_spec(extra), extra
for name in recipe_names():
    assert main(["train", name, "--preset", "smoke", "--device", "cpu"]) == 0
    out = {OUTS}.get(name, name + ".txt")
    assert main(["generate", "runs/" + name + "-smoke", "--prompt", "one", "--out", out]) == 0
"""


def run(*command, **options):
    subprocess.run([str(word) for word in command], check=True, **options)


def contents(folder):
    return {f.relative_to(folder): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of this working tree, with the litter that using it leaves."""
    ignore = shutil.ignore_patterns(".*", "_docs", "runs", "build", "*.egg-info", "__pycache__")
    folder = shutil.copytree(ROOT, tmp_path_factory.mktemp("source") / "trainlib", ignore=ignore)
    identity = ["-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
        run("git", *words, cwd=folder, stdout=subprocess.DEVNULL)
    for name in STRAYS:
        (folder / name).parent.mkdir()
        (folder / name).touch()
    return folder


@pytest.fixture(scope="module")
def dist(source, tmp_path_factory):
    """An sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, source)
    return folder


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """The programs of a new environment. Both forms use it, so torch is installed once."""
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", folder)
    return folder / ("Scripts" if os.name == "nt" else "bin")


def test_no_runs_or_backups_are_packed(source, dist, tmp_path):
    run(
        sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, source
    )  # as `pip install .`
    with (
        tarfile.open(next(dist.glob("*.tar.gz"))) as sdist,
        zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel,
    ):
        for names in (sdist.getnames(), wheel.namelist()):
            assert any(name.endswith("nbs/lib/core/runs.ipynb") for name in names)
            assert not [name for name in names if name.endswith("stray.ipynb")]


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_installed_library_trains_and_teaches(form, source, dist, programs, tmp_path):
    target = next(dist.glob("*.whl")) if form == "wheel" else f"git+{source.as_uri()}"
    path = f"{programs}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "PYTHONPATH": "", "PYTHONUTF8": "1", "HF_HUB_OFFLINE": "1"}
    outside = {"cwd": tmp_path, "env": env | {"TRAINLIB_CACHE": str(tmp_path / "cache")}}
    pip = [programs / "python", "-m", "pip", "--quiet"]
    run(*pip, "uninstall", "--yes", "trainlib", **outside)
    run(*pip, "install", "--no-compile", "-c", ROOT / "constraints.txt", target, **outside)

    run(programs / "python", "-c", EVERY_RECIPE, **outside)
    for name in recipe_names():
        assert (tmp_path / OUTS.get(name, f"{name}.txt")).stat().st_size > 0

    run(programs / "trainlib", "lessons", "course", **outside)
    copy_lessons(tmp_path / "from the checkout")
    assert contents(tmp_path / "course") == contents(tmp_path / "from the checkout")
    lesson = "course/nbs/01_training_loop.ipynb"
    given = ["-p", "preset", "smoke", "-p", "save_dir", "run", "--no-progress-bar"]
    run(programs / "papermill", lesson, "out.ipynb", *given, **outside)
    assert (tmp_path / "run/summary.json").exists()
