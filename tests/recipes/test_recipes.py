"""What every recipe promises, checked on its smoke preset and the sample data."""

import json
import shutil
import subprocess
import sys

import pytest
from places import SUPPORT
from processes import TORCHRUN
from small import VARIETY, out_for
from toy import At, files_limited_to

import trainlib
from trainlib.commands.main import main
from trainlib.core.checkpoints import Checkpoints
from trainlib.core.errors import Stopped, UserError
from trainlib.core.files import read_json
from trainlib.core.reporting import read_log
from trainlib.core.task import Task
from trainlib.data.files import sample_path
from trainlib.recipes.catalog import find_recipe, recipe_names

STEPS = 4


def settings(name, run, **changes):
    options = find_recipe(name).config_class.options()
    fixed = {"save_dir": run, "device": "cpu", "total_steps": STEPS, "eval_examples": 4}
    fixed |= {"eval_every": STEPS, "preview_every": 0}
    if name == "gpt":  # tokenizing all of the plays takes seconds, and lesson 02 does that
        fixed |= {"data_path": sample_path("plays/king_lear.txt"), "val_share": 0.05}
    if name == "grpo":  # a random model never ends on the right number
        fixed |= {"reward": VARIETY}
    return fixed | ({"dropout": 0} if "dropout" in options else {}) | changes


def losses(run):
    trained, held_out = (read_log(run / f"{log}_log.csv") for log in ("train", "eval"))
    return trained["batch_loss"] + held_out["val_loss"]


@pytest.fixture(scope="module", params=recipe_names())
def name(request):
    return request.param


@pytest.fixture(scope="module")
def run(name, tmp_path_factory):
    folder = tmp_path_factory.mktemp(name) / "run"
    trainlib.train(name, "smoke", **settings(name, folder))
    return folder


def test_all_four_presets_are_valid(name):
    for preset in ("smoke", "cpu", "gpu", "full"):
        assert find_recipe(name).config_class.from_preset(preset).preset == preset


def test_the_run_folder_has_what_is_promised(run):
    summary = read_json(run / "summary.json")
    assert {"step", "val_loss", "examples_used", "examples_skipped"} <= set(summary)
    assert min(summary[key] for key in ("seconds", "throughput", "peak_memory_gb")) > 0
    assert read_log(run / "train_log.csv")["step"] == list(range(1, STEPS + 1))
    assert list(read_log(run / "eval_log.csv"))[:2] == ["step", "val_loss"]


def test_a_stopped_run_ends_as_an_unbroken_one(name, run, tmp_path):
    kind = find_recipe(name)
    config = kind.config_class.from_preset("smoke", **settings(name, tmp_path))
    with pytest.raises(Stopped):
        kind.train(config, [At(2)])
    kind.train(config)
    weights = Checkpoints(run).path(STEPS).relative_to(run) / "model.safetensors"
    for file in ("train_log.csv", "eval_log.csv", weights):
        assert (tmp_path / file).read_bytes() == (run / file).read_bytes()


def test_the_micro_batch_does_not_matter(name, run, tmp_path):
    trainlib.train(name, "smoke", **settings(name, tmp_path, micro_batch_size=3))
    assert losses(tmp_path) == pytest.approx(losses(run), rel=1e-3)


@pytest.fixture(scope="module")
def on_two_ranks(request, tmp_path_factory):
    """The runs that the selected cases of the test below need, and what they printed."""
    root, commands = tmp_path_factory.mktemp("ranks"), []
    for item in request.session.items:
        if item.originalname == "test_two_ranks_equal_one":
            name, fsdp = (item.callspec.params[key] for key in ("name", "fsdp"))
            values = settings(name, root / f"{name}-{fsdp}", fsdp=fsdp)
            flags = [f"--{key}={value}" for key, value in values.items()]
            commands += [["train", name, "--preset=smoke", *flags]] * (not refused(name, fsdp))
    command = [*TORCHRUN, SUPPORT / "commands_worker.py", json.dumps(commands)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("on 2 x cpu") == len(commands)
    return root


def refused(name, fsdp):
    return fsdp and name in ("gpt", "scripted", "dpo", "grpo")


@pytest.mark.skipif(sys.platform != "linux", reason="starts gloo ranks on loopback")
@pytest.mark.parametrize("fsdp", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_two_ranks_equal_one(name, run, on_two_ranks, fsdp):
    if refused(name, fsdp):
        pytest.skip("refused with these settings; test_ranks.py covers both")
    assert losses(on_two_ranks / f"{name}-{fsdp}") == pytest.approx(losses(run), rel=1e-3)


def test_a_moved_run_evaluates_exports_and_generates(name, run, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    moved = str(shutil.copytree(run, tmp_path / "moved"))
    assert main(["eval", moved, "--device", "cpu"]) == 0
    measured = json.loads(capsys.readouterr().out)["val_loss"]
    assert measured == pytest.approx(read_json(run / "summary.json")["val_loss"], rel=1e-4)
    shutil.rmtree(f"{moved}/export")
    assert main(["export", moved, "--checkpoint", "last"]) == 0
    out = out_for(name, tmp_path)
    greedy = [] if name == "voice" else ["--temperature", "0"]
    assert main(["generate", moved, "--prompt", "one", *greedy, "--out", str(out)]) == 0
    assert out.stat().st_size > 0


def test_the_card_tells_of_the_export_and_its_code_runs(name, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    card = (shutil.copytree(run / "export", tmp_path / "export") / "README.md").read_text("utf-8")
    assert f"| `val_loss` | {read_json(run / 'summary.json')['val_loss']:.4g} |" in card
    assert f"`{name}`" in card and Task.description not in card and str(run.parent) not in card
    exec(card.split("```python")[1].split("```")[0], {})


def test_an_export_that_meets_a_full_disk_leaves_the_one_before(run, tmp_path):
    run = shutil.copytree(run, tmp_path / "run")
    before = {file: file.read_bytes() for file in run.glob("export/**/*") if file.is_file()}
    with pytest.raises(UserError, match="Free some space"), files_limited_to(10_000):
        trainlib.export(run, device="cpu")
    assert all(file.read_bytes() == content for file, content in before.items())
