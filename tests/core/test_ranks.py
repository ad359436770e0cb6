"""Two gloo ranks on loopback against one process."""

import os
import shutil
import socket
import subprocess
import sys

import own_worker
import pytest
import torch
from own_worker import assert_close_logs
from places import SUPPORT
from processes import PYTHON, TORCHRUN
from ranks_worker import EXPERTS, SHARDED
from safetensors.torch import load_file
from toy import At, examples, train

import trainlib
from trainlib.core.checkpoints import Checkpoints
from trainlib.core.errors import Stopped, UserError
from trainlib.core.files import read_json
from trainlib.core.reporting import read_log

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="starts gloo ranks on loopback")


@pytest.fixture(scope="module")
def two(tmp_path_factory, play):
    root = tmp_path_factory.mktemp("ranks")
    for name, settings in (("begun alone", {}), ("fsdp begun alone", SHARDED)):
        with pytest.raises(Stopped):
            train(root / name, None, [At(4)], **settings)
    worker = SUPPORT / "ranks_worker.py"
    done = subprocess.run(
        [*TORCHRUN, worker, root, play], capture_output=True, text=True, timeout=900
    )
    if done.returncode:
        pytest.fail(done.stderr, pytrace=False)
    (root / "printed.txt").write_text(done.stdout)
    return root


def assert_same_run(one, other):
    for log in ("train_log.csv", "eval_log.csv"):
        for name, column in read_log(one / log).items():
            assert read_log(other / log)[name] == pytest.approx(column, rel=2e-3), name
    weights = (load_file(run / "export/model.safetensors") for run in (one, other))
    torch.testing.assert_close(*weights, atol=2e-3, rtol=0)


def test_two_ranks_equal_one_though_the_last_batch_has_a_single_row(two, tmp_path):
    train(tmp_path, data=examples(33))
    assert_same_run(two / "ddp", tmp_path)
    assert torch.equal(torch.load(two / "0.pt"), torch.load(two / "1.pt"))


def test_a_nan_on_one_rank_is_skipped_by_both(two):
    assert read_log(two / "nan/train_log.csv")["skipped"] == [0, 0, 0, 1, 1, 1, 1, 1]
    assert torch.equal(torch.load(two / "nan0.pt"), torch.load(two / "nan1.pt"))


@pytest.mark.parametrize("name", ["uneven memory", "begun alone", "fsdp", "fsdp begun alone"])
def test_equals_one_process(two, tmp_path, name):
    train(tmp_path, **(SHARDED if "fsdp" in name else {}))
    assert_same_run(two / name, tmp_path)


@pytest.mark.parametrize("name", ["stopped", "fsdp stopped"])
def test_a_signal_to_one_rank_saves_and_one_process_continues(two, tmp_path, name):
    settings = SHARDED if "fsdp" in name else {}
    assert Checkpoints(two / name).last() == 4
    train(two / name, **settings)
    train(tmp_path, **settings)
    assert_same_run(two / name, tmp_path)


@pytest.mark.parametrize(("name", "revive_every"), [("experts", 2), ("fsdp experts", 0)])
def test_experts_and_their_revival_agree(two, play, tmp_path, name, revive_every):
    settings = EXPERTS | {"revive_every": revive_every}
    trainlib.train("gpt", "smoke", data_path=play, save_dir=tmp_path, **settings)
    assert (read_log(tmp_path / "train_log.csv")["revived"][-1] > 0) == (revive_every > 0)
    assert_same_run(two / name, tmp_path)


@pytest.mark.parametrize(
    ("recipe", "settings", "named"),
    [
        ("gpt", {}, "expert revival"),
        ("gpt", {"n_experts": 1, "optimizer": "adamw8bit"}, "optimizer adamw8bit"),
        ("scripted", {}, "fsdp cannot work"),
    ],
)
def test_what_cannot_be_sharded_is_refused_by_name(play, tmp_path, recipe, settings, named):
    with pytest.raises(UserError, match=named):
        trainlib.train(recipe, "smoke", data_path=play, save_dir=tmp_path, fsdp=True, **settings)


def test_layers_that_are_skipped_at_random_do_not_stop_two_ranks(two):
    assert all(Checkpoints(two / f"layerdrop{seed}").last() == 12 for seed in range(3))


def test_an_error_while_one_rank_prepares_stops_both_with_its_message(two):
    assert all("gone.txt does not exist" in (two / f"error{n}.txt").read_text() for n in (0, 1))


def test_ranks_in_new_interpreters_train_and_end_quietly(two, tmp_path):
    """The other tests' ranks are forks, which skip the imports and part of Python's exit."""
    rank = [sys.executable, "-c", "import sys, toy; toy.train(sys.argv[1])", tmp_path]
    command = [sys.executable, *TORCHRUN[1:], "--no-python", *rank]
    done = subprocess.run(command, cwd=SUPPORT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "destroy_process_group" not in done.stderr, done.stderr
    assert_same_run(tmp_path, two / "begun alone")


def started_by_hand(program, *arguments):
    """The exit status and the errors of two ranks that no launcher watches."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    shared = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2"}
    ranks = [
        subprocess.Popen(
            [PYTHON, "-c", program, *arguments],
            env=shared | {"RANK": rank, "LOCAL_RANK": rank},
            cwd=SUPPORT,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    printed = [rank.communicate(timeout=300)[1] for rank in ranks]
    return [rank.returncode for rank in ranks], printed


FAILING = """
import os, sys
from toy import Tagger, train

class Failing(Tagger):
    step = 0

    def after_update(self, step, sums, updater):
        self.step = step

    def loss(self, batch):
        if self.step == 3 and self.model.training and os.environ["RANK"] == "1":
            raise ValueError("a bad batch")
        return super().loss(batch)

train(sys.argv[1], Failing())
"""


def test_an_error_in_mid_training_stops_both_with_its_message_and_saves(tmp_path):
    _, printed = started_by_hand(FAILING, tmp_path)
    assert "ValueError: a bad batch" in printed[1] and "UserError" not in printed[1]
    assert "UserError: Rank 1 failed: ValueError('a bad batch')" in printed[0]
    assert Checkpoints(tmp_path).last() == 3


STUCK = """
import time
from trainlib.core import hardware as module
from trainlib.core.hardware import Hardware

module._GRACE, hardware = 1, Hardware.join("cpu")
with hardware.together():
    hardware.wait()
    time.sleep(600) if hardware.rank else 1 / 0
"""


def test_a_rank_that_is_stuck_exits_with_the_message_though_no_launcher_kills_it():
    statuses, printed = started_by_hand(STUCK)
    assert statuses == [1, 2], printed
    assert "Rank 0 failed: ZeroDivisionError" in printed[1]


def test_each_rank_saves_its_own_slices_and_continues_from_them_exactly(two):
    shards = sorted((two / "fsdp continued/checkpoints/step_000008/shards").iterdir())
    assert [load_file(file)["model/0.weight"].shape for file in shards] == [(6, 64), (6, 64)]
    for file in ("train_log.csv", "eval_log.csv", "export/model.safetensors"):
        assert (two / "fsdp continued" / file).read_bytes() == (
            two / "fsdp unbroken" / file
        ).read_bytes()


def test_a_lost_shard_counts_as_a_damaged_checkpoint(two, tmp_path):
    checkpoints = Checkpoints(shutil.copytree(two / "fsdp continued", tmp_path / "run"))
    next((checkpoints.path(8) / "shards").iterdir()).unlink()
    assert 8 not in checkpoints.steps() and 8 in Checkpoints(two / "fsdp continued").steps()


def test_a_sharded_run_exports_in_one_process(two, tmp_path):
    run = shutil.copytree(two / "fsdp experts", tmp_path / "run")
    before = load_file(run / "export/model.safetensors")
    after = load_file(trainlib.export(run, device="cpu") / "model.safetensors")
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_ranks_close_their_group_at_the_end(two):
    assert [(two / f"connected{rank}.txt").read_text() for rank in (0, 1)] == ["False"] * 2


def test_sharded_ranks_save_together_by_the_first_ones_clock(two):
    assert (two / "seen.txt").read_text() == "[[], [], [], [3], [3], [3], [3], [3]]"


@pytest.mark.parametrize("name", ["chat", "flow", "tts"])
def test_a_sharded_recipe_previews_and_exports(two, name):
    assert list((two / name / "samples").glob("step_000002*"))
    assert (two / name / "export/trainlib.json").exists()


def test_two_ranks_fit_a_users_model_as_one_does(two, tmp_path):
    assert (two / "printed.txt").read_text().count("BatchNorm sees 4 examples") == 1
    ranks = [read_json(two / f"{rank}.json") for rank in (0, 1)]
    for name, train_it in own_worker.RUNS.items():
        alone = train_it(tmp_path / f"{name} alone")
        assert_close_logs(tmp_path / f"{name} alone", two / name)
        for key in ("step", "total_steps", "stopped_early", "val_loss"):
            assert ranks[0][name][key] == ranks[1][name][key] == pytest.approx(alone[key], 1e-4)
        assert train_it(two / name)["step"] == alone["step"]  # so the fingerprints agree
    assert ranks[0]["early"]["stopped_early"]
