"""The baselines of speech and pictures. Their data is random, in the usual shapes."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.harness import Case, Job, mean_loss, ours, stock_loop
from trainlib.core.losses import IGNORE
from trainlib.core.task import Batch
from trainlib.families.flow.unet import unet_velocity


def _shards(root: Path) -> Path:
    random, folder = np.random.default_rng(0), root / "shards"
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
    """Random batches, padded to their longest row."""
    random, buckets, model = np.random.default_rng(0), job.train.buckets(), job.recipe.model
    for number, rows in enumerate(job.rows):
        indices = random.choice(len(buckets), len(rows), replace=False)
        job.rows[number] = replace(rows, indices=indices, bucket=int(buckets[indices].max()))
    for batch in job.batches:
        steps = int((batch["labels"] != IGNORE).any(2).any(0).nonzero().max()) + 1
        batch["text"] = batch["text"][:, : int((batch["text"] >= 0).sum(1).max())].contiguous()
        batch |= {name: batch[name][:, :steps].contiguous() for name in ("inputs", "labels")}

    def loss_of(batch: Batch) -> Tensor:
        return mean_loss(model(batch["text"], batch["speaker"], batch["inputs"]), batch["labels"])

    compiled = torch.compile(
        loss_of, dynamic=True, disable=not compile or job.device.type != "cuda"
    )
    stock_loop(job, model, compiled, fused=compile)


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


def flow_plain(job: Job) -> None:
    """fp32 with TF32, gradient checkpointing, an 8-bit optimizer for each tensor, full padding."""
    from bitsandbytes.optim import AdamW8bit

    torch.set_float32_matmul_precision("high")
    unet, config = job.recipe.model.to(job.device).train(), job.config
    unet.enable_gradient_checkpointing()
    settings = {"lr": config.lr, "betas": (config.beta1, config.beta2), "eps": config.eps}
    optimizers = [AdamW8bit([weight], **settings) for weight in unet.parameters()]
    for batch in job.on_device():
        for name in ("ids", "real", "places", "text_mask"):
            batch[name] = F.pad(batch[name], (0, config.max_text_tokens - batch[name].size(1)))
        loss = _flow_loss(job, batch)
        loss.backward()
        nn.utils.clip_grad_norm_(unet.parameters(), config.grad_clip)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        job.tick(loss.item())


def flow_peer(job: Job) -> None:
    stock_loop(job, job.recipe.model, partial(_flow_loss, job), fused=True)


CASES = {
    "tts": Case(
        "tts",
        {
            "trainlib": ours,
            "plain": partial(tts_loop, compile=False),
            "peer": partial(tts_loop, compile=True),
        },
        {"data_path": _shards},
        warm_up=60,
        timed=60,
        tiny={"embed_dim": 128, "n_heads": 4, "ffn_dim": 192, "batch_size": 16, "lr": 3e-4},
    ),
    "flow": Case(
        "flow",
        {"trainlib": ours, "trainlib, compiled": partial(ours, compile=True)}
        | {"plain": flow_plain, "peer": flow_peer},
        {"data_path": _latents, "batch_size": 16, "text_cache_gb": 0},
        warm_up=3,
        timed=8,
        tiny={"text_cache_gb": 0, "unet_channels": (96,), "resolution": 32},
    ),
}
