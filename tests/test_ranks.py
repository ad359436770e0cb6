"""Two gloo ranks on loopback against one process."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from ranks_worker import EXPERTS, SHARDED
from safetensors.torch import load_file
from toy import TORCHRUN, At, examples, train

from trainlib import api
from trainlib.core.checkpoints import Checkpoints
from trainlib.core.errors import Stopped, UserError
from trainlib.core.reporting import read_log

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="starts gloo ranks on loopback")


@pytest.fixture(scope="module")
def two(tmp_path_factory, play):
    root = tmp_path_factory.mktemp("ranks")
    for name, settings in (("begun alone", {}), ("fsdp begun alone", SHARDED)):
        with pytest.raises(Stopped):
            train(root / name, None, [At(4)], **settings)
    worker = Path(__file__).with_name("ranks_worker.py")
    done = subprocess.run(
        [*TORCHRUN, worker, root, play], capture_output=True, text=True, timeout=900
    )
    if done.returncode:
        pytest.fail(done.stderr, pytrace=False)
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
    api.train("gpt", "smoke", data_path=play, save_dir=tmp_path, **settings)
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
        api.train(recipe, "smoke", data_path=play, save_dir=tmp_path, fsdp=True, **settings)


def test_an_error_while_one_rank_prepares_stops_both_with_its_message(two):
    assert all("gone.txt does not exist" in (two / f"error{n}.txt").read_text() for n in (0, 1))
