"""The baselines of the four language recipes."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import arithmetic
from benchmarks.harness import Case, Job, mean_loss, ours, peers, stock_loop, stock_trainer
from benchmarks.nanogpt import NanoGPT
from trainlib.core.task import IGNORE, Batch
from trainlib.families.chat.causal import load_causal
from trainlib.families.gpt.qwen import to_transformers
from trainlib.families.seq2seq.model import architecture, build_model, head_is_tied


def _padded(tensor: Tensor, length: int, value: int) -> Tensor:
    return F.pad(tensor, (0, length - tensor.size(1)), value=value)


def _accumulating(job: Job, model: Any, batches: list[Batch]) -> None:
    """Eager, with the 8-bit optimizer, in micro-batches of batch_size whose losses are all read."""
    from bitsandbytes.optim import AdamW8bit

    optimizer, size = job.adamw(model.to(job.device).train(), AdamW8bit), job.config.batch_size
    for batch in batches:
        count, total = int((batch["labels"] != IGNORE).sum()), 0.0
        for ids, labels in zip(
            batch["inputs"].split(size), batch["labels"].split(size), strict=True
        ):
            with job.autocast():
                logits = model(ids.to(job.device), use_cache=False).logits
            share = int((labels != IGNORE).sum()) / count
            loss = mean_loss(logits, labels.to(job.device)) * share
            loss.backward()
            total += loss.item()
        nn.utils.clip_grad_norm_(model.parameters(), job.config.grad_clip)
        optimizer.step()
        optimizer.zero_grad()
        job.tick(total)


def _for_trainer(batch: Batch) -> Batch:
    """transformers shifts the labels itself, unless it is given them shifted."""
    labels = batch["labels"]
    return {"input_ids": batch["inputs"], "labels": labels, "shift_labels": labels}


def gpt_plain(job: Job) -> None:
    model = to_transformers(job.recipe.model)
    model.set_experts_implementation("eager")
    _accumulating(job, model, job.batches)


def gpt_trainer(job: Job, compile: bool) -> None:
    model, job.recipe.model = to_transformers(job.recipe.model), None
    model.config.use_cache = False
    model.set_experts_implementation("grouped_mm")
    # Autocast does not cast for the grouped kernel, which is only fast in bf16.
    for name, module in model.named_modules():
        if name.endswith("mlp.experts") and job.device.type == "cuda":
            for weight in ("gate_up_proj", "down_proj"):
                nn.utils.parametrize.register_parametrization(module, weight, _Half(), unsafe=True)
    stock_trainer(job, model, [_for_trainer(batch) for batch in job.batches], compile)


class _Half(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.bfloat16()


def nanogpt(job: Job, compile: bool) -> None:
    shape, job.recipe.model = job.recipe.model.shape, None
    model = NanoGPT(
        shape.vocab_size, shape.max_seq_len, shape.embed_dim, shape.n_layers, shape.n_heads
    )
    stock_loop(job, model, lambda batch: model(batch["inputs"], batch["labels"]), compile)


def with_peft(job: Job) -> Any:
    from peft import LoraConfig, get_peft_model

    base = load_causal(job.recipe.base, job.device, allow_bf16=job.device.type == "cuda")
    base.config.use_cache, job.recipe.model = False, None
    sizes = {"r": job.config.rank, "lora_alpha": job.config.alpha}
    adapter = LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", use_dora=job.config.dora, **sizes
    )
    return get_peft_model(base, adapter)


def _chat_batches(job: Job, length: int | None) -> list[Batch]:
    """With a label for every position; padded to `length`, or else to the longest row."""
    batches = []
    for batch in job.batches:
        ids = batch["inputs"]
        labels = F.pad(batch["labels"], (ids.size(1) - batch["labels"].size(1), 0), value=IGNORE)
        width = length or int((labels != IGNORE).any(0).nonzero().max()) + 1
        batches.append({"inputs": _padded(ids, width, 0), "labels": _padded(labels, width, IGNORE)})
    return batches


def chat_plain(job: Job) -> None:
    _accumulating(job, with_peft(job), _chat_batches(job, min(256, job.recipe.limit)))


def chat_trainer(job: Job, packing: bool, compile: bool = False) -> None:
    """TRL's SFTTrainer: packed, or on the same batches of like length."""
    from datasets import Dataset

    def conversation(index: int) -> dict[str, list[int]]:
        ids, is_target = job.train.marked(index)
        return {"input_ids": ids, "labels": np.where(is_target, ids, IGNORE).tolist()}

    sets = [Dataset.from_list(list(map(conversation, rows.indices))) for rows in job.rows]
    stock_trainer(
        job,
        with_peft(job),
        sets,
        compile,
        {"packing": packing, "max_length": min(256, job.recipe.limit)},
    )


def scripted_peer(job: Job, compile: bool) -> None:
    """torch.compile cannot see into TorchScript, so only the loss is compiled."""
    model, loss = job.recipe.model, torch.compile(mean_loss, disable=not compile)
    stock_loop(job, model, lambda batch: loss(model(batch["inputs"]), batch["labels"]))


def scripted_plain(job: Job) -> None:
    model, scaler = (
        job.recipe.model.train(),
        torch.amp.GradScaler(enabled=job.device.type == "cuda"),
    )
    optimizer = job.adamw(model)
    for batch in job.on_device():
        with job.autocast(torch.float16):
            logits = model(batch["inputs"])
            loss = mean_loss(logits, batch["labels"])
        if logits.isfinite().all() and loss.isfinite():
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), job.config.grad_clip)
            scaler.step(optimizer)
            scaler.update()
        optimizer.zero_grad()
        job.tick(loss.item())


def _pair_batches(job: Job) -> list[Batch]:
    """Padded to the longest row."""
    batches = []
    for batch in job.batches:
        source, target = (
            int(batch["mask"].sum(1).max()),
            int((batch["labels"] != IGNORE).sum(1).max()),
        )
        batches.append(
            {
                "input_ids": _padded(batch["inputs"], source, 0),
                "attention_mask": _padded(batch["mask"].long(), source, 0),
                "labels": _padded(batch["labels"], target, IGNORE),
            }
        )
    return batches


def seq2seq_trainer(job: Job, compile: bool = False) -> None:
    weights, shape = job.recipe.model.state_dict(), job.recipe.model.config
    tied, job.recipe.model = head_is_tied(job.recipe.model), None
    model = build_model(shape, tied)  # with none of trainlib's layers
    model.load_state_dict(weights)
    model.config.use_cache = False
    del weights
    stock_trainer(job, model, _pair_batches(job), compile)


def _thin_smollm(root: Path) -> Path:
    """SmolLM2-135M's width, with a tenth of its depth and of its vocabulary."""
    from transformers import LlamaConfig

    sizes = {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
    }
    LlamaConfig(
        vocab_size=4928, num_hidden_layers=3, tie_word_embeddings=True, **sizes
    ).save_pretrained(root / "shape")
    return root / "shape"


def _thin_t5(root: Path) -> Path:
    """flan-t5-small's width, with a quarter of its depth and of its vocabulary."""
    shape = architecture("google/flan-t5-small")
    shape.update({"num_layers": 2, "num_decoder_layers": 2, "vocab_size": 8032})
    shape.save_pretrained(root / "shape")
    return root / "shape"


_DENSE = {"n_experts": 1, "embed_dim": 768, "n_layers": 12, "n_heads": 12, "ffn_dim": 2048}
_DENSE |= {"vocab_size": 50_304, "max_seq_len": 1024, "batch_size": 16, "accumulate_steps": 1}
# `full` at half its width and length, a third of its depth and a quarter of its vocabulary.
SMALL_GPT = {"vocab_size": 8000, "embed_dim": 128, "n_heads": 4, "max_seq_len": 128, "n_experts": 8}
SMALL_GPT |= {"batch_size": 2, "accumulate_steps": 8, "lr": 3e-4, "micro_batch_size": 16}
SMALL_CHAT = {"base_model": _thin_smollm, "rank": 16, "alpha": 32, "lr": 3e-4, "batch_size": 16}
CASES = {
    "gpt": Case(
        "gpt",
        {"trainlib": ours, "plain": gpt_plain, "peer": partial(gpt_trainer, compile=False)}
        | {"peer, compiled": partial(gpt_trainer, compile=True)},
        timed=24,
        tiny=SMALL_GPT,
        operations=arithmetic.gpt,
    ),
    "dense": Case(
        "gpt",
        {
            "trainlib": ours,
            "peer": partial(nanogpt, compile=False),
            "peer, compiled": partial(nanogpt, compile=True),
        },
        _DENSE,
        tiny=SMALL_GPT | {"n_experts": 1, "ffn_dim": 344},  # as many weights as the rival's
        operations=arithmetic.gpt,
        gigabytes=22,
        tolerance=0.1,  # it is another architecture
    ),
    "chat": Case(
        "chat",
        {"trainlib": ours, "plain": chat_plain, "peer": partial(chat_trainer, packing=True)}
        | {"peer, buckets": partial(chat_trainer, packing=False)}
        | {"peer, compiled": partial(chat_trainer, packing=True, compile=True)}
        | {"peer, buckets, compiled": partial(chat_trainer, packing=False, compile=True)},
        warm_up=12,
        timed=16,
        tiny=SMALL_CHAT,
        operations=arithmetic.chat,
    ),
    "scripted": Case(
        "scripted",
        {"trainlib": ours, "plain": scripted_plain} | peers(scripted_peer),
        timed=96,
        tiny={"vocab_size": 2048, "embed_dim": 128, "ffn_dim": 512, "max_seq_len": 128},
        operations=arithmetic.scripted,
        gigabytes=5,
    ),
    "seq2seq": Case(
        "seq2seq",
        {
            "trainlib": ours,
            "peer": seq2seq_trainer,
            "peer, compiled": partial(seq2seq_trainer, compile=True),
        },
        warm_up=24,
        timed=24,
        tiny={
            "base_model": _thin_t5,
            "from_config": True,
            "new_tokens": 3000,
            "batch_size": 32,
            "lr": 3e-4,
        },
        operations=arithmetic.seq2seq,
        gigabytes=20,
        tolerance=0.05,  # each draws its own dropout
    ),
}
