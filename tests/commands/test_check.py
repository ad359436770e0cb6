"""`trainlib check`: what it catches, what it says of a GPU, and how it takes failures."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import trainlib
from trainlib import _checking, _examining, _machine, _trials
from trainlib.commands.main import main
from trainlib.core import hardware
from trainlib.core.optimizers import Updater
from trainlib.core.passes import Passes
from trainlib.core.state import Training
from trainlib.recipes.catalog import find_recipe, recipe_names
from trainlib.recipes.gpt import GPTRecipe


@pytest.fixture(scope="module")
def tried(tmp_path_factory, play):
    """Runs a trial of a small `gpt` on the settings of `full`, in two micro-batches."""
    folder = tmp_path_factory.mktemp("trial")
    config = _examining.trial_config(GPTRecipe, "full", "cpu", folder)
    config = config.replace(data_path=play, batch_size=4, max_seq_len=32, preview_every=0)
    config = _examining._prepared(GPTRecipe, config)

    def run(kind=GPTRecipe, **changes):
        changed = config.replace(micro_batch_size=2, **changes)
        return _trials.trial(kind, changed, str(tmp_path_factory.mktemp("run")))

    return run


@pytest.mark.parametrize(
    ("precision", "optimizer"), [("fp32", "adamw"), ("bf16", "muon"), ("bf16", "adamw8bit")]
)
def test_rounding_stays_far_inside_the_allowance(tried, precision, optimizer):
    found = tried(precision=precision, optimizer=optimizer)
    assert found["problem"] is None and found["allowance_used"] < 0.25
    assert (found["precision"], found["optimizer"]) == (precision, optimizer)
    assert found["micro_batches"] == 2 and len(found["losses"]) == 8
    assert found["losses"] != found["plain_losses"]


class SkipsABlock(GPTRecipe):
    """Under autocast, the last block learns nothing, and passes no gradient on."""

    def loss(self, batch):
        if not torch.is_autocast_enabled("cpu"):
            return super().loss(batch)
        hook = self.model.blocks[-1].register_forward_hook(
            lambda block, inputs, output: (output[0].detach(), output[1])
        )
        with hook:
            return super().loss(batch)


class SkipsARow(GPTRecipe):
    def loss(self, batch):
        if torch.is_autocast_enabled("cpu"):
            batch["weight"][-1] = 0
        return super().loss(batch)


@pytest.mark.parametrize("kind", [SkipsABlock, SkipsARow])
def test_a_recipe_that_skips_work_fails_even_in_bf16(tried, kind):
    assert "plain fp32 loop's is" in tried(kind, precision="bf16")["problem"]


def test_a_micro_batch_with_no_backward_pass_fails_even_in_bf16(tried, monkeypatch):
    backward, calls = Passes._backward, []

    def lossy(self, batch):
        calls.append(None)
        return backward(self, batch | {"_scale": batch["_scale"] * (len(calls) % 2)})

    monkeypatch.setattr(Passes, "_backward", lossy)
    assert "plain fp32 loop's is" in tried(precision="bf16")["problem"]


def test_an_optimizer_that_does_nothing_in_both_loops_fails(tried, monkeypatch):
    monkeypatch.setattr(Updater, "step", Updater.follow)
    assert "did not fall" in tried()["problem"]


@pytest.mark.parametrize(
    ("owner", "method", "precision", "words"),
    [
        (Training, "restore", "bf16", "did not go on from its stop"),
        (trainlib.core.state, "load_weights", "bf16", "update 5, after the resume"),
        (Updater, "load_state_dict", "fp32", "after the resume"),
    ],
)
def test_a_resume_that_forgets_something_fails(tried, monkeypatch, owner, method, precision, words):
    monkeypatch.setattr(owner, method, lambda *_: None)
    assert words in tried(precision=precision)["problem"]


def test_updates_that_fp16_skips_are_not_compared(tried):
    class Overflows(GPTRecipe):
        def loss(self, batch):
            loss = super().loss(batch)
            if torch.is_grad_enabled() and self.last_step:  # not in the plain loop
                self.passes = getattr(self, "passes", 0) + 1
                if self.passes in (2, 4):  # the first pass only tries the size
                    loss.total.register_hook(lambda gradient: gradient * torch.inf)
            return loss

    calls = []
    found = tried(lambda *given: calls.append(Overflows(*given)) or calls[-1])
    assert found["problem"] is None and calls[0].passes == 1 + 2 * (4 + 2)


def test_the_estimate_is_the_lessons_updates_at_the_measured_rate(tmp_path, play):
    config = _examining.brief_config(GPTRecipe, "smoke", "cpu", tmp_path).replace(data_path=play)
    found = _examining.time_lesson(GPTRecipe, config.replace(total_steps=60_000), seconds=0.2)
    tokens = 60_000 * config.batch_size * config.max_seq_len
    assert found["estimated_minutes"] == pytest.approx(tokens / found["rate"] / 60, rel=0.01)
    assert found["updates_timed"] >= 1 and found["peak_memory_gb"] > 0.1


@pytest.mark.parametrize("name", recipe_names())
@pytest.mark.parametrize(("device", "sizes"), [("cpu", "smoke"), ("cuda", "gpu")])
def test_a_trial_has_the_presets_paths_at_the_devices_sizes(
    name, device, sizes, tmp_path, monkeypatch
):
    monkeypatch.setattr(_examining, "pick_device", lambda _: torch.device(device))
    kind = find_recipe(name)
    sized = _examining.brief_config(kind, sizes, "cpu", tmp_path)
    for preset in ("gpu", "full"):
        config = _examining.trial_config(kind, preset, "cpu", tmp_path)
        wanted = kind.config_class.from_preset(preset, device="cpu")
        for field in ("compile", "cuda_graphs", "precision", "gradient_checkpointing", "ema_decay"):
            assert getattr(config, field) == getattr(wanted, field)
        in_8_bits = (name, preset) == ("flow", "full")
        assert config.optimizer == ("paged_adamw8bit" if in_8_bits else wanted.optimizer)
        assert (config.preset, config.examples_per_update) == (sizes, sized.batch_size)
        assert not config.pretrained_names()


@pytest.mark.parametrize(
    ("major", "triton", "off"),
    [
        (9, True, {"fp16"}),
        (9, False, {"fp16", "compile"}),
        (8, True, {"fp16", "grouped experts"}),
        (7, True, {"bf16", "TF32", "compile", "grouped experts", "flash attention"}),
    ],
)
def test_what_is_said_of_a_gpu(monkeypatch, major, triton, off):
    card, cuda = SimpleNamespace(major=major, total_memory=16e9), torch.device("cuda", 0)
    monkeypatch.setattr(hardware.Hardware, "join", lambda _: hardware.Hardware(None, cuda))
    monkeypatch.setattr(hardware, "find_spec", lambda _: triton)
    monkeypatch.setattr(hardware.platform, "release", lambda: "6.8")
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setenv("CC", "cc")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A Card")
    kernels = {"flash": major >= 8, "efficient": True}
    monkeypatch.setattr(_machine, "_attention_kernels", lambda *_: kernels)
    before = torch.get_float32_matmul_precision()
    try:
        machine = _machine.describe_machine("cuda")
    finally:
        torch.set_float32_matmul_precision(before)
    reasons = {
        name: path["why_off"] for name, path in machine["fast_paths"].items() if not path["on"]
    }
    assert reasons.keys() == off and all(reasons.values())
    assert triton or "Triton" in reasons["compile"]
    assert machine["device"] == f"cuda:0, A Card, capability {major}.0, 16 GB"
    wanted = ("bf16", "gpu") if major >= 8 else ("fp16", "cpu")
    assert (machine["precision"], machine["lesson_preset"]) == wanted


def test_the_question_about_attention_kernels_is_well_formed():
    assert _machine._attention_kernels(torch.device("cpu"), "bf16") == dict.fromkeys(
        ["flash", "efficient"], False
    )


# The real worker, with recipes that fail in every way and take no time.
WORKER = """
import json, os, signal, tempfile, time, faulthandler
from pathlib import Path
from trainlib import _check_worker
from trainlib.core.errors import UserError

poisoned = False

def findings(job, device, folder):
    global poisoned
    assert not poisoned and os.environ["HF_HUB_OFFLINE"] == "1"
    if job == _check_worker.MACHINE:
        if device == "gpu":
            raise UserError("device cannot be 'gpu'.")
        if device == "cuda":
            raise RuntimeError("CUDA driver initialization failed")
        return
    for place in (tempfile.gettempdir(), os.environ["HF_HOME"], os.environ["TRAINLIB_CACHE"], "."):
        Path(place, "litter").touch()
    yield "gpu", {"problem": "The loss differs." if job == "tts" else None}
    if job == "chat":
        poisoned = True
        token = os.environ["HF_TOKEN"]
        raise RuntimeError(f"CUDA error in {Path.home()}/a.py, {folder}, {token}, a://me:pw@b")
    if job == "flow":
        os.kill(os.getpid(), signal.SIGKILL)
    if job == "seq2seq":
        faulthandler.cancel_dump_traceback_later()
    if job in ("scripted", "seq2seq"):
        time.sleep(60)
    if job == "voice":
        os.kill(int(os.environ["TEST_PID"]), signal.SIGTERM)
        time.sleep(60)

_check_worker._findings = findings
_check_worker.work()
"""


@pytest.fixture
def out(monkeypatch, tmp_path):
    """The report's file, for a check with that worker. Nothing else may be left behind."""
    monkeypatch.setattr(_checking, "_WORKER", WORKER)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path / "ada"))
    monkeypatch.setenv("HF_TOKEN", "a-made-up-token")
    monkeypatch.setenv("TEST_PID", str(os.getpid()))
    monkeypatch.chdir(tmp_path)
    yield tmp_path / "report.json"
    assert {file.name for file in tmp_path.iterdir()} <= {"report.json"}


def test_no_failure_stops_the_rest(out, monkeypatch, capsys):
    monkeypatch.setattr(_checking, "_GRACE", 1.5)
    names = ["chat", "tts", "flow", "scripted", "seq2seq", "gpt"]
    assert main(["check", "--recipes", *names, "--timeout", "1", "--out", str(out)]) == 1
    report, printed = json.loads(out.read_text()), capsys.readouterr().out
    found = report["recipes"]
    assert report["finished"] and not report["passed"]
    assert [entry["passed"] for entry in found.values()] == [False] * 5 + [True]
    assert "Failed: chat, tts, flow, scripted, seq2seq." in printed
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
        ("--timeout 0", "timeout cannot be 0"),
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
