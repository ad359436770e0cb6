"""What `trainlib check` catches in a recipe, and what it says of a GPU."""

import sys
from types import SimpleNamespace

import pytest
import torch

import trainlib
from trainlib.commands import diagnostics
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
    config = diagnostics._trial_config(GPTRecipe, "full", "cpu", folder)
    config = config.replace(data_path=play, batch_size=4, max_seq_len=32, preview_every=0)

    def run(kind=GPTRecipe, **changes):
        changed = config.replace(micro_batch_size=2, **changes)
        return diagnostics._trial(kind, changed, str(tmp_path_factory.mktemp("run")))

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
    made = []

    class Overflows(GPTRecipe):
        def __init__(self, *given):
            super().__init__(*given)
            made.append(self)

        def loss(self, batch):
            loss = super().loss(batch)
            if torch.is_grad_enabled() and self.last_step:  # not in the plain loop
                self.passes = getattr(self, "passes", 0) + 1
                if self.passes in (2, 4):  # the first pass only tries the size
                    loss.total.register_hook(lambda gradient: gradient * torch.inf)
            return loss

    assert tried(Overflows)["problem"] is None and made[0].passes == 1 + 2 * (4 + 2)


def test_the_estimate_is_the_lessons_updates_at_the_measured_rate(tmp_path, play):
    config = diagnostics._brief_config(GPTRecipe, "smoke", "cpu", tmp_path).replace(data_path=play)
    found = diagnostics._time_lesson(GPTRecipe, config.replace(total_steps=60_000), seconds=0.2)
    tokens = 60_000 * config.batch_size * config.max_seq_len
    assert found["estimated_minutes"] == pytest.approx(tokens / found["rate"] / 60, rel=0.01)
    assert found["updates_timed"] >= 1 and found["peak_memory_gb"] > 0.1


@pytest.mark.parametrize("name", recipe_names())
@pytest.mark.parametrize(("device", "sizes"), [("cpu", "smoke"), ("cuda", "gpu")])
def test_a_trial_has_the_presets_paths_at_the_devices_sizes(
    name, device, sizes, tmp_path, monkeypatch
):
    monkeypatch.setattr(diagnostics, "pick_device", lambda _: torch.device(device))
    kind = find_recipe(name)
    sized = diagnostics._brief_config(kind, sizes, "cpu", tmp_path)
    for preset in ("gpu", "full"):
        config = diagnostics._trial_config(kind, preset, "cpu", tmp_path)
        wanted = kind.config_class.from_preset(preset, device="cpu")
        assert config.compile == (device == "cuda" and wanted.compile)
        for field in ("cuda_graphs", "precision", "gradient_checkpointing", "ema_decay"):
            assert getattr(config, field) == getattr(wanted, field)
        assert config.start_lr == 0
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
    kernels = major >= 8, True
    monkeypatch.setattr(diagnostics, "_attention_kernels", lambda *_: kernels)
    before = torch.get_float32_matmul_precision()
    try:
        machine = diagnostics.describe_machine("cuda")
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
    assert diagnostics._attention_kernels(torch.device("cpu"), "bf16") == (False, False)
