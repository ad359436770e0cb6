"""What only a GPU can show. Skipped without one."""

import warnings

import pytest
import torch
from toy import At, Tagger, examples, flat, train

from trainlib.core.config import TrainConfig
from trainlib.core.errors import Stopped
from trainlib.core.passes import fit_to_memory
from trainlib.core.reporting import read_log
from trainlib.core.state import Training
from trainlib.core.trainer import update
from trainlib.recipes.gpt import GPTConfig, GPTRecipe

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("optimizer", ["adamw", "adamw8bit", "paged_adamw8bit", "muon"])
def test_resume_on_cuda(tmp_path, optimizer, precision):
    settings = {"device": "cuda", "optimizer": optimizer, "precision": precision}
    settings |= {"total_steps": 30, "snoo_every": 4, "ema_decay": 0.9, "cuda_graphs": True}
    whole = train(tmp_path / "a", Tagger(dropout=0.1), **settings)
    with pytest.raises(Stopped):
        train(tmp_path / "b", Tagger(dropout=0.1), [At(15)], **settings)
    resumed = train(tmp_path / "b", Tagger(dropout=0.1), **settings)
    assert whole.summary["updates_skipped"] < 10
    torch.testing.assert_close(flat(resumed), flat(whole), atol=2e-3, rtol=0)


def test_replayed_updates_equal_ordinary_ones(tmp_path):
    settings = {"device": "cuda", "micro_batch_size": 8, "total_steps": 20, "eval_every": 100}
    plain = train(tmp_path / "a", Tagger(dropout=0.2), **settings)
    replayed = train(tmp_path / "b", Tagger(dropout=0.2), cuda_graphs=True, **settings)
    assert len(replayed.sizes) < 15 < len(plain.sizes)
    torch.testing.assert_close(flat(replayed), flat(plain), atol=2e-3, rtol=0)


def test_a_model_that_waits_for_the_gpu_is_not_recorded(tmp_path, capsys):
    class Waiting(Tagger):
        def loss(self, batch):
            batch["ids"].max().item()
            return super().loss(batch)

    assert train(tmp_path, Waiting(), device="cuda", cuda_graphs=True).summary["step"] == 8
    assert "running without cuda_graphs" in capsys.readouterr().out


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_an_update_reads_from_the_device_once(gpt_run, optimizer):
    recipe = GPTRecipe.load(gpt_run, device="cuda")
    config = recipe.config.replace(optimizer=optimizer, ema_decay=0.9)
    training = Training(recipe, config, *recipe.data())
    update(training)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            update(training)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(item.message) for item in caught) == 1


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp32"])
def test_the_gpt_learns_as_on_a_cpu(gpt_run, play, tmp_path, precision):
    settings = {
        "data_path": play,
        "save_dir": tmp_path,
        "precision": precision,
        "cuda_graphs": True,
    }
    GPTRecipe.train(GPTConfig.from_preset("smoke", device="cuda", **settings))
    losses = [read_log(run / "train_log.csv")["batch_loss"] for run in (tmp_path, gpt_run)]
    assert losses[0] == pytest.approx(losses[1], abs=0.02)


def test_the_search_meets_a_real_overflow():
    class Greedy(Tagger):
        def loss(self, batch):
            total = torch.cuda.get_device_properties(0).total_memory
            too_many = len(batch["ids"]) > 4
            torch.empty(2 * total if too_many else 1, dtype=torch.uint8, device="cuda")
            return super().loss(batch)

    task = Greedy()
    training = Training(task, TrainConfig(device="cuda", batch_size=16), examples(), None)
    fit_to_memory(training.passes, task)
    assert training.passes.size == 4
