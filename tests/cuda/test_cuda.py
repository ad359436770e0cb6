"""The loop and the layers on CUDA: on a GPU, or on the stand-in of test_second_device.py."""

import platform
import subprocess
import warnings
from contextlib import contextmanager

import pytest
import torch
from processes import TORCHRUN
from toy import At, Tagger, examples, flat, train

import trainlib
from trainlib.core.config import TrainConfig
from trainlib.core.errors import Stopped
from trainlib.core.hardware import Hardware, fits, is_modern_gpu
from trainlib.core.passes import fit_to_memory
from trainlib.core.reporting import read_log
from trainlib.core.state import Training
from trainlib.core.trainer import update
from trainlib.families.chat.causal import suit_experts
from trainlib.families.gpt.model import MixtureOfExperts
from trainlib.models import experts
from trainlib.recipes.gpt import GPTConfig, GPTRecipe

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
EIGHT_BIT = [
    pytest.param(name, marks=pytest.mark.real_gpu) for name in ("adamw8bit", "paged_adamw8bit")
]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("optimizer", ["adamw", "muon", *EIGHT_BIT])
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


@pytest.mark.real_gpu
def test_check_takes_the_fast_paths_and_passes():
    report = trainlib.check(["gpt", "voice"], device="cuda")
    assert report["passed"], report
    paths, gpt = report["machine"]["fast_paths"], report["recipes"]["gpt"]
    assert report["machine"]["driver"] and gpt["gpu"]["sizes"] == "gpu"
    assert gpt["gpu"]["precision"] == report["machine"]["precision"] != "fp32"
    assert gpt["gpu"]["compile"] == paths["compile"]["on"]
    assert gpt["gpu"]["cuda_graphs"] or any("cuda_graphs" in note for note in gpt["gpu"]["notes"])
    assert gpt["lesson"]["estimated_minutes"] > 0


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_experts_never_wait_on_this_card_and_agree_with_the_cpu(dtype):
    layer, x = MixtureOfExperts(64, 64, 16, 2), torch.randn(300, 64)
    given = x, torch.rand(300, 16).topk(2).indices, layer.gate_up, layer.down
    expected = experts.run_experts(*given)
    given = [t.to("cuda", dtype if t.is_floating_point() else None) for t in given]
    with never_waiting():
        found = experts.run_experts(*given)
        torch.autograd.grad(found.square().sum(), given[2:])
    assert (found.float().cpu() - expected).norm() < 0.03 * expected.norm()


@pytest.mark.real_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_experts_compile_into_one_graph_on_this_card(dtype):
    if not is_modern_gpu(torch.device("cuda")):
        pytest.skip("compiling needs Ampere or later")
    layer, x = MixtureOfExperts(64, 64, 16, 2).cuda(), torch.randn(2, 64, 64).cuda()
    with torch.autocast("cuda", dtype):
        plain, compiled = layer(x)[0], torch.compile(layer, fullgraph=True)(x)[0]
    assert (compiled - plain).norm() < 0.05 * plain.norm()


def test_a_bases_experts_never_wait_on_this_card():
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    model = MixtralForCausalLM(MixtralConfig(vocab_size=64, **sizes)).cuda()
    layer, x = model.model.layers[0].mlp, torch.randn(2, 50, 64).cuda()
    model.set_experts_implementation("eager")
    expected = layer(x)
    suit_experts(model, x.device)
    with never_waiting():
        found = layer(x)
        found.sum().backward()
    assert (found - expected).norm() < 0.01 * expected.norm()


@pytest.mark.real_gpu
def test_more_than_the_card_has_overflows_though_windows_could_spill_it():
    if platform.system() != "Windows" and "microsoft" not in platform.release().lower():
        pytest.skip("only Windows' driver spills")
    device = Hardware.choose(TrainConfig(device="cuda")).device
    total = torch.cuda.get_device_properties(device).total_memory
    assert not fits(lambda: torch.empty(total, dtype=torch.uint8, device=device))


@pytest.mark.real_gpu
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("fsdp", ["true", "false"])
def test_a_run_over_nccl_ends_quietly(tmp_path, ranks, fsdp):
    if torch.cuda.device_count() < ranks or not torch.distributed.is_nccl_available():
        pytest.skip("needs NCCL and a card for each rank")
    launch = [word.replace("per-node=2", f"per-node={ranks}") for word in TORCHRUN]
    flags = ["--preset", "smoke", "--device", "cuda", "--fsdp", fsdp, "--save_dir", tmp_path]
    flags += ["--precision", "fp32"]
    done = subprocess.run(
        [*launch, "-m", "trainlib", "train", "chat", *flags], capture_output=True, text=True
    )
    assert done.returncode == 0 and "destroy_process_group" not in done.stderr, done.stderr
