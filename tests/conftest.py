import gc
import os
import shutil
import sys
from functools import cache

import processes  # noqa: F401  (before torch is imported, and before any worker starts)
import pytest

from trainlib.data.files import sample_path

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # ranks that tests start talk over loopback
os.environ["CXX"] = "no-compiler"  # nothing may need one, and compiling takes minutes
sys.executable = os.environ["NEW_PYTHON"]  # also in a worker that is itself a fork


def pytest_collection_modifyitems(items):
    """These files take longest. Run first, they leave no core idle at the end."""
    first = ["second_device", "released", "ranks", "recipes", "awkward_input", "flow"]
    first += ["stored_runs", "pinned_runs", "scripted", "seq2seq", "gpt_recipe", "chat", "voice"]
    places = {f"test_{name}": place for place, name in enumerate(first)}
    items.sort(key=lambda item: places.get(item.path.stem, len(first)))


@pytest.fixture(scope="module", autouse=True)
def _short_collections():
    """What is alive by now mostly stays so, and `gc.collect` need not look through it again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Keeps tests, and the processes that they start, out of the user's own cache."""
    root = tmp_path_factory.getbasetemp()
    shared = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    os.environ["TRAINLIB_CACHE"] = os.environ.get("CHECKS_CACHE", str(shared / "cache"))


@pytest.fixture(scope="session", autouse=True)
def _no_waiting_for_the_disk():
    """No test cuts the power. The processes that tests start, and kill, still wait."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)
        yield


@pytest.fixture(scope="session")
def play(tmp_path_factory):
    """A short real text."""
    path = tmp_path_factory.mktemp("text") / "play.txt"
    text = sample_path("plays/king_lear.txt").read_text(encoding="utf-8")
    path.write_text(text[:20_000], encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def gpt_run(tmp_path_factory, play):
    """A finished, tiny mixture-of-experts run. Do not change it."""
    import trainlib

    run = tmp_path_factory.mktemp("gpt") / "run"
    trainlib.train("gpt", "smoke", data_path=play, save_dir=run, save_every=10, device="cpu")
    return run


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Gives a recipe's small data and a finished run on it, made once. Do not change them."""
    import small

    @cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        data = small.data_for(name, folder)
        small.train(name, folder / "run", data_path=data)
        return data, folder / "run"

    return make


@pytest.fixture
def own(name, trained, tmp_path):
    """The small data of the recipe `name`, and this test's own copy of the run on it."""
    data, run = trained(name)
    return data, shutil.copytree(run, tmp_path / "run")


@pytest.fixture
def write(tmp_path):
    """Gives a function that puts a text or bytes into a file, and returns its path."""

    def write(text, name="talk.txt"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return write
