import os

import pytest

from trainlib.data.reading import sample_path

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # ranks that tests start talk over loopback


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Keeps tests, and the processes that they start, out of the user's own cache."""
    os.environ["TRAINLIB_CACHE"] = str(tmp_path_factory.mktemp("cache"))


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
    from trainlib import api

    run = tmp_path_factory.mktemp("gpt") / "run"
    api.train("gpt", "smoke", data_path=play, save_dir=run, save_every=10, device="cpu")
    return run
