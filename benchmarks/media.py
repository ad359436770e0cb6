"""The rivals for speech and pictures."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import Case, Job, mean_loss, ours, peers, stock_loop
from trainlib.core.task import IGNORE, Batch
from trainlib.families.flow.networks import unet_velocity
from trainlib.recipes.voice import without_padding


def _shards(root: Path) -> Path:
    random, folder = np.random.default_rng(0), root / "shards"
    if folder.exists():
        return folder
    rows = [
        {
            "text_ids": torch.tensor(random.integers(256, size=frames // 4)),
            "audio_codes": torch.tensor(random.integers(12_800, size=frames)),
            "speaker_emb": torch.tensor(random.normal(size=128)),
        }
        for frames in random.integers(50, 500, size=4000)
    ]
    folder.mkdir(exist_ok=True)
    torch.save(rows, folder / "shard.pt")
    return folder


def tts_loop(job: Job, compile: bool) -> None:
    """The same batches of like length, padded to their longest row."""
    model = job.recipe.model
    for batch in job.batches:
        steps = int((batch["labels"] != IGNORE).any(2).any(0).nonzero().max()) + 1
        batch["text"] = batch["text"][:, : int((batch["text"] >= 0).sum(1).max())].contiguous()
        batch |= {name: batch[name][:, :steps].contiguous() for name in ("inputs", "labels")}

    def loss_of(batch: Batch) -> Tensor:
        return mean_loss(model(batch["text"], batch["speaker"], batch["inputs"]), batch["labels"])

    stock_loop(job, model, loss_of, compile, dynamic=True)


def voice_loop(job: Job, compile: bool) -> None:
    """No library has this model, so the rival is a bare loop around the recipe's own loss."""
    for batch, rows in zip(job.batches, job.rows, strict=True):
        batch |= {"weight": torch.ones(len(rows)), "count": torch.tensor(job.train.targets(rows))}
        if not compile:  # which would compile the convolutions anew for each length
            batch |= {name: part.contiguous() for name, part in without_padding(batch).items()}
    job.recipe.takes_shortcuts = False

    def loss_of(batch: Batch) -> Tensor:
        loss = job.recipe.loss(batch)
        return (loss.total + loss.penalty - torch.as_tensor(loss.penalty).detach()) / batch["count"]

    stock_loop(job, job.recipe.model, loss_of, compile, dynamic=True)


def _latents(root: Path) -> Path:
    import datasets

    random, folder = np.random.default_rng(0), root / "latents"
    if not folder.exists():
        shape = (16, 96, 96)
        kinds = {"vae": datasets.Array3D(shape, "float32"), "text": datasets.Value("string")}
        words = (random.integers(1000, size=size) for size in random.integers(5, 60, size=162))
        columns = {
            "vae": random.standard_normal((162, *shape), dtype=np.float32),
            "text": [" ".join(map(str, caption)) for caption in words],
        }
        datasets.Dataset.from_dict(columns, datasets.Features(kinds)).save_to_disk(folder)
    return folder


def _flow_loss(job: Job, batch: Batch) -> Tensor:
    text = batch["text"] if "text" in batch else job.recipe.text.states(batch)
    guess = unet_velocity(job.recipe.model, text, batch["text_mask"])(batch["noisy"], batch["t"])
    return F.mse_loss(guess.float(), batch["velocity"])


def flow_peer(job: Job, compile: bool) -> None:
    unet = (
        job.recipe.model.to(memory_format=torch.channels_last)
        if job.device.type == "cuda"
        else job.recipe.model
    )
    if compile:
        unet.compile_repeated_blocks()
    stock_loop(job, unet, partial(_flow_loss, job))


_RECORDED = {"trainlib": ours, "trainlib, graphs": partial(ours, cuda_graphs=True)}
CASES = {
    "tts": Case(
        "tts",
        _RECORDED | peers(tts_loop),
        {"data_path": _shards},
        warm_up=60,
        timed=64,
        tiny={"embed_dim": 128, "n_heads": 4, "ffn_dim": 192, "batch_size": 16, "lr": 3e-4},
    ),
    "voice": Case(
        "voice",
        _RECORDED | peers(voice_loop),
        {"optimizer": "adamw", "max_clips": 100, "epochs": None},
        warm_up=30,
        timed=64,
        tiny={"embed_dim": 128, "encoder_layers": 3, "decoder_layers": 4, "lr": 3e-4},
        gigabytes=3,
        tolerance=0.05,  # each draws its own dropout
    ),
    "flow": Case(
        "flow",
        {"trainlib": ours, "trainlib, compiled": partial(ours, compile=True)} | peers(flow_peer),
        # No rival averages its weights.
        {"data_path": _latents, "batch_size": 4, "text_cache_gb": 0, "ema_decay": 0},
        warm_up=3,
        timed=8,
        tiny={"text_cache_gb": 0, "unet_channels": (96,), "resolution": 32, "ema_decay": 0},
        gigabytes=34,
    ),
}
