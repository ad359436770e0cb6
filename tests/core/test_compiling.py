"""When a run on a CPU compiles, and that it still continues exactly."""

import os
import subprocess
import sys

import pytest
import torch
from toy import Tagger

from trainlib import Tensors, TrainConfig
from trainlib.core import hardware, state


@pytest.mark.parametrize(
    ("gains", "steps", "asked", "has_compiler", "compiles"),
    [
        (True, 10**12, None, True, True),
        (True, 1000, None, True, False),
        (False, 10**12, None, True, False),
        (True, 10**12, False, True, False),
        (True, 10**12, None, False, False),
        (False, 1, True, True, True),
        (False, 1, True, False, False),
    ],
)
def test_a_long_run_compiles_unasked_if_it_gains_and_can(
    monkeypatch, capsys, gains, steps, asked, has_compiler, compiles
):
    monkeypatch.setattr(hardware, "_compiles_for_cpu", lambda: has_compiler)
    task = Tagger()
    task.compiles_from = 2e13 if gains else float("inf")
    config = TrainConfig(total_steps=steps, compile=asked, device="cpu")
    training = state.Training(task, config, Tensors(inputs=torch.zeros(8), targets=torch.zeros(8)))
    assert training.hardware.compile == training.passes.hardware.compile == compiles
    assert ("compile needs" in str(capsys.readouterr())) == bool(asked and not has_compiler)


@pytest.mark.parametrize(("gains", "compiles"), [(True, True), (False, False)])
def test_a_preset_does_not_compile_what_is_slower_on_a_cpu(monkeypatch, gains, compiles):
    monkeypatch.setattr(hardware, "_compiles_for_cpu", lambda: True)
    task = Tagger()
    task.compiles_from = 2e13 if gains else float("inf")
    config = TrainConfig(total_steps=10**12, compile=True, device="cpu", given=frozenset())
    training = state.Training(task, config, Tensors(inputs=torch.zeros(8), targets=torch.zeros(8)))
    assert training.hardware.compile == compiles


RUN = """
import sys, torch
from toy import At
from trainlib.recipes.tts import TTSConfig, TTSRecipe

given = {"compile": True, "dropout": 0.1, "total_steps": 12, "device": "cpu", "preview_every": 0}
config = TTSConfig.from_preset("smoke", save_dir=sys.argv[1], progress=False, **given)
torch.set_num_threads(2)
try:
    TTSRecipe.train(config, [At(int(sys.argv[2]))])
finally:
    print("graphs", torch._dynamo.utils.counters["stats"]["unique_graphs"])
"""


@pytest.mark.slow
def test_a_compiled_run_continues_bit_for_bit(tmp_path):
    env = {name: value for name, value in os.environ.items() if name != "CXX"}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    for name, stop in [("whole", 99), ("broken", 5), ("broken", 99)]:
        command = [sys.executable, "-c", RUN, tmp_path / name, str(stop)]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert bool(done.returncode) == (stop == 5), done.stderr
        assert int(done.stdout.rpartition("graphs")[2]) >= 3  # the trial, and each kind of block
    for file in ("train_log.csv", "export/model.safetensors"):
        assert (tmp_path / "whole" / file).read_bytes() == (tmp_path / "broken" / file).read_bytes()
