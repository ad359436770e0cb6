"""The device, the precision and the ranks, tested with stand-ins for the hardware."""

import platform
import re
import sys
from types import SimpleNamespace

import pytest
import torch
from cards import A100, RTX_4090, pretend_card
from places import ROOT

from trainlib.core import hardware
from trainlib.core.config import TrainConfig
from trainlib.core.errors import UserError
from trainlib.core.hardware import Hardware, _pick_precision, largest_that_fits


@pytest.mark.parametrize("limit", [0, 1, 7, 64, 100])
def test_the_search_finds_the_largest_size(limit):
    def attempt(size):
        if size > limit:
            raise RuntimeError("CUDA out of memory")

    assert largest_that_fits(attempt, 64) == min(limit, 64)


def test_other_errors_are_not_taken_for_overflows():
    with pytest.raises(RuntimeError, match="shape"):
        largest_that_fits(lambda size: torch.zeros(2).view(3), 4)


@pytest.mark.parametrize(
    ("capability", "wanted", "problem", "expected"),
    [
        (8, "auto", None, "bf16"),
        (7, "auto", None, "fp16"),
        (7, "bf16", None, "fp16"),
        (7, "auto", "T5 overflows", "fp32"),
        (9, "fp16", "T5 overflows", "bf16"),
    ],
)
def test_precision_follows_the_card(monkeypatch, capsys, capability, wanted, problem, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (capability, 0))
    assert _pick_precision(wanted, torch.device("cuda"), problem) == expected
    assert ("note:" in capsys.readouterr().out) == (capability == 7 or problem is not None)


@pytest.mark.parametrize(("built_for_it", "expected"), [(True, "bf16"), (False, "fp32")])
def test_native_precision_follows_the_processor(monkeypatch, built_for_it, expected):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: built_for_it)
    assert _pick_precision("native", torch.device("cpu"), None) == expected
    assert _pick_precision("auto", torch.device("cpu"), None) == "fp32"


@pytest.mark.parametrize(
    ("system", "release", "own", "caps"),
    [
        ("Windows", "11", 1.0, [0.675]),
        ("Linux", "5.15.167.4-microsoft-standard-WSL2", 1.0, [0.675]),
        ("Windows", "11", 0.5, [0.5]),
        ("Linux", "6.8.0-generic", 1.0, []),
    ],
)
def test_memory_is_capped_where_the_driver_would_spill(monkeypatch, system, release, own, caps):
    pretend_card(monkeypatch, RTX_4090)
    found = []
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "release", lambda: release)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (10e9, 16e9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 2e9)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda device: own)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda x, _: found.append(x))
    hardware._stay_on_the_card.cache_clear()
    for _ in range(2):
        Hardware.choose(TrainConfig(device="cuda"))
    hardware._stay_on_the_card.cache_clear()
    assert found == pytest.approx(caps)


def test_a_card_that_is_not_the_ranks_own_is_refused(monkeypatch):
    pretend_card(monkeypatch, A100)
    assert Hardware.join("cuda:1").device.index == 1
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "0")
    with pytest.raises(UserError, match=r"has cuda:0\. Use device cuda.*CUDA_VISIBLE_DEVICES"):
        Hardware.join("cuda:1")
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert Hardware.join("cuda").device.index == Hardware.join("cuda:1").device.index == 1


def test_the_slurm_job_asks_for_one_node():
    page = (ROOT / "docs/servers.md").read_text("utf-8")
    assert "--standalone" in page and re.search(r"(?m)^#SBATCH .*--nodes=1\b", page)


@pytest.mark.parametrize("ending", ["well", "failed", "crashed"])
def test_a_group_is_not_closed_when_a_rank_may_be_stuck_in_it(monkeypatch, ending):
    closed, two_ranks = [], SimpleNamespace(rank=0, ranks=2)
    board = SimpleNamespace(watch=id, meet=list, post=id, message="")
    monkeypatch.setattr(hardware, "_Board", lambda _: board)
    monkeypatch.setattr(hardware.dist, "is_initialized", lambda: True)
    monkeypatch.setattr(hardware.dist, "destroy_process_group", lambda: closed.append(True))
    monkeypatch.delattr(sys, "last_value", raising=False)
    with hardware.failing_together(two_ranks):
        pass
    if ending == "failed":
        with pytest.raises(UserError), hardware.failing_together(two_ranks):
            raise UserError("a bad batch")
    if ending == "crashed":
        monkeypatch.setattr(sys, "last_value", ValueError(), raising=False)
    hardware._disconnect()
    assert bool(closed) == (ending == "well")
