"""How `trainlib check` takes failures, and what it leaves behind."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import trainlib
from trainlib.commands import check
from trainlib.commands.main import main
from trainlib.recipes.catalog import recipe_names

# The real worker, with recipes that fail in every way and take no time.
WORKER = """
import json, os, signal, tempfile, time, faulthandler
from pathlib import Path
from trainlib.commands import check
from trainlib.core.errors import UserError

poisoned = False

def findings(job, device):
    global poisoned
    assert not poisoned and os.environ["HF_HUB_OFFLINE"] == "1"
    if job == check._MACHINE:
        if device == "gpu":
            raise UserError("device cannot be 'gpu'.")
        if device == "cuda":
            raise RuntimeError("CUDA driver initialization failed")
        texts = dict.fromkeys(["device", "driver", "cuda", "precision", "lesson_preset"], "some")
        paths = {"a": {"why_off": None}, "b": {"why_off": "needs CUDA"}}
        yield texts | {"versions": {}, "fast_paths": paths}
        return
    for place in (tempfile.gettempdir(), os.environ["HF_HOME"], os.environ["TRAINLIB_CACHE"], "."):
        Path(place, "litter").touch()
    yield {"gpu": {"problem": "The loss differs." if job == "tts" else None}}
    if job == "chat":
        poisoned = True
        token = os.environ["HF_TOKEN"]
        raise RuntimeError(f"CUDA error in {Path.home()}/a.py, {Path(job).absolute()}, {token}, a://me:pw@b")
    if job == "flow":
        os.kill(os.getpid(), signal.SIGKILL)
    if job == "seq2seq":
        faulthandler.cancel_dump_traceback_later()
    if job in ("scripted", "seq2seq"):
        time.sleep(60)
    if job == "voice":
        os.kill(int(os.environ["TEST_PID"]), signal.SIGTERM)
        time.sleep(60)

check._examine = findings
check.work()
"""


@pytest.fixture
def out(monkeypatch, tmp_path):
    """The report's file, for a check with that worker. Nothing else may be left behind."""
    monkeypatch.setattr(check, "_WORKER", WORKER)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path / "ada"))
    monkeypatch.setenv("HF_TOKEN", "a-made-up-token")
    monkeypatch.setenv("TEST_PID", str(os.getpid()))
    monkeypatch.chdir(tmp_path)
    yield tmp_path / "report.json"
    assert {file.name for file in tmp_path.iterdir()} <= {"report.json"}


def test_no_failure_stops_the_rest(out, monkeypatch, capsys):
    monkeypatch.setattr(check, "_GRACE", 3)
    names = ["chat", "tts", "flow", "scripted", "seq2seq", "gpt"]
    assert main(["check", "--recipes", *names, "--timeout", "1", "--out", str(out)]) == 1
    report, printed = json.loads(out.read_text()), capsys.readouterr().out
    found = report["recipes"]
    assert report["finished"] and not report["passed"]
    assert [entry["passed"] for entry in found.values()] == [False] * 5 + [True]
    assert "Failed: chat, tts, flow, scripted, seq2seq." in printed
    assert "on         a\noff        b: needs CUDA\n" in printed
    assert "With the settings of gpu: The loss differs." in printed
    assert "status -9" in found["flow"]["error"] and "gpu" in found["flow"]
    assert all("after 1 seconds" in found[name]["error"] for name in ("scripted", "seq2seq"))
    assert all("in findings" in found[name]["traceback"] for name in ("chat", "scripted"))
    scrubbed = "CUDA error in ~/a.py, <temporary>/chat, <secret>, a://<secret>@b"
    assert scrubbed in found["chat"]["traceback"] and scrubbed in printed
    assert not any(word in out.read_text() for word in (str(out.parent), "made-up", sys.prefix))


def test_a_check_that_is_stopped_has_written_what_it_knew(out):
    assert main(["check", "--recipes", "gpt", "voice", "tts", "--out", str(out)]) == 130
    report = json.loads(out.read_text())
    assert not report["finished"] and not report["passed"]
    assert [entry["passed"] for entry in report["recipes"].values()] == [True, None, None]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_the_verdict_covers_the_machine_too(out):
    assert trainlib.check("gpt")["passed"] and main(["check", "--recipes", "gpt"]) == 0
    report = trainlib.check("gpt", device="cuda")
    assert report["recipes"]["gpt"]["passed"] and not report["passed"]
    assert "driver initialization" in report["machine"]["traceback"] and not out.exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--recipes gtp", "no recipe called 'gtp'"),
        ("--device gpu", "device cannot be 'gpu'"),
        ("--out missing/report.json", "in a folder that exists"),
        ("--out .", "Name a file"),
        ("--timeout 0", "timeout cannot be '0'"),
        ("--timeout soon", "timeout cannot be 'soon'"),
    ],
)
def test_a_mistake_gets_one_message(out, capsys, words, message):
    assert main(["check", *words.split()]) == 2 and message in capsys.readouterr().err


@pytest.mark.slow
def test_the_whole_command_needs_no_download_and_leaves_only_its_report(tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    own = ("HF_", "XDG_", "TRAINLIB_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(own)}
    environment |= {"HOME": str(home), "TMPDIR": str(home), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "trainlib", "check", "--device", "cpu", "--out", "report.json"]
    subprocess.run(command, cwd=home, env=environment, check=True)
    assert list(home.iterdir()) == [home / "report.json"]
    text = (home / "report.json").read_text()
    report = json.loads(text)
    assert report["passed"] and list(report["recipes"]) == recipe_names()
    assert str(home) not in text and str(Path(trainlib.__file__).parent) not in text
    for entry in report["recipes"].values():
        assert entry["lesson"]["preset"] == "cpu" and entry["lesson"]["estimated_minutes"] > 0
        assert max(entry[preset]["allowance_used"] for preset in ("gpu", "full")) < 0.5
