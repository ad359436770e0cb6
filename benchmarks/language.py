"""The baselines of the four language recipes."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import arithmetic
from benchmarks.harness import Case, Job, mean_loss, ours, stock_loop, stock_trainer
from trainlib.core.losses import IGNORE
from trainlib.core.task import Batch
from trainlib.families.chat.causal import load_causal
from trainlib.families.gpt.qwen import to_transformers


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
    model = to_transformers(job.recipe.model)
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


def gpt_compiled(job: Job) -> None:
    def loss_of(batch: Batch) -> Tensor:
        return mean_loss(job.recipe.model(batch["inputs"]), batch["labels"])

    torch.set_float32_matmul_precision("high")
    compiled = torch.compile(loss_of, disable=job.device.type != "cuda")
    stock_loop(job, job.recipe.model, compiled, fused=True)


def _peft_dora(job: Job) -> Any:
    from peft import LoraConfig, get_peft_model

    base = load_causal(job.recipe.base, job.device, allow_bf16=job.device.type == "cuda")
    base.config.use_cache, job.recipe.model = False, None
    sizes = {"r": job.config.rank, "lora_alpha": job.config.alpha}
    adapter = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", use_dora=True, **sizes)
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
    _accumulating(job, _peft_dora(job), _chat_batches(job, min(256, job.recipe.limit)))


def chat_trainer(job: Job) -> None:
    stock_trainer(job, _peft_dora(job), [_for_trainer(batch) for batch in _chat_batches(job, None)])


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


def _pair_batches(job: Job, length: int | None) -> list[Batch]:
    batches = []
    for batch in job.batches:
        source = length or int(batch["mask"].sum(1).max())
        target = length or int((batch["labels"] != IGNORE).sum(1).max())
        batches.append(
            {
                "input_ids": _padded(batch["inputs"], source, 0),
                "attention_mask": _padded(batch["mask"].long(), source, 0),
                "labels": _padded(batch["labels"], target, IGNORE),
            }
        )
    return batches


def seq2seq_plain(job: Job) -> None:
    model = job.recipe.model.to(job.device).train()
    optimizer = job.adamw(model)
    for batch in _pair_batches(job, job.config.max_source_len):
        loss = model(**{name: t.to(job.device) for name, t in batch.items()}, use_cache=False).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), job.config.grad_clip)
        optimizer.step()
        optimizer.zero_grad()
        job.tick(loss.item())


def seq2seq_trainer(job: Job) -> None:
    job.recipe.model.config.use_cache = False
    stock_trainer(job, job.recipe.model, _pair_batches(job, None))


_WITH_8_BIT = {"trainlib": ours, "trainlib, 8-bit": partial(ours, optimizer="paged_adamw8bit")}
_DENSE = {"n_experts": 1, "embed_dim": 768, "n_layers": 12, "n_heads": 12, "ffn_dim": 2048}
_DENSE |= {"vocab_size": 50_304, "max_seq_len": 1024, "batch_size": 32, "accumulate_steps": 1}
# `full` at half its width and length, a third of its depth and a quarter of its vocabulary.
_SMALL = {"vocab_size": 8000, "embed_dim": 128, "n_heads": 4, "max_seq_len": 128, "n_experts": 8}
_SMALL |= {"batch_size": 2, "accumulate_steps": 8, "lr": 3e-4}
CASES = {
    "gpt": Case(
        "gpt",
        _WITH_8_BIT
        | {"plain": gpt_plain, "peer": partial(gpt_trainer, compile=False)}
        | {"peer, compiled": partial(gpt_trainer, compile=True)},
        timed=24,
        tiny=_SMALL | {"micro_batch_size": 16},
        operations=arithmetic.gpt,
    ),
    "dense": Case(
        "gpt",
        {"trainlib": ours, "peer": gpt_compiled},
        _DENSE,
        tiny=_SMALL | {"n_experts": 1, "batch_size": 16, "accumulate_steps": 1},
        operations=arithmetic.gpt,
    ),
    "chat": Case(
        "chat",
        {"trainlib": ours, "plain": chat_plain, "peer": chat_trainer},
        warm_up=12,
        timed=12,
        operations=arithmetic.chat,
    ),
    "scripted": Case(
        "scripted",
        {"trainlib": ours, "plain": scripted_plain},
        timed=100,
        tiny={"vocab_size": 2048, "embed_dim": 128, "ffn_dim": 512, "max_seq_len": 128},
        operations=arithmetic.scripted,
    ),
    "seq2seq": Case(
        "seq2seq",
        {"trainlib": ours, "plain": seq2seq_plain, "peer": seq2seq_trainer},
        warm_up=24,
        timed=24,
        operations=arithmetic.seq2seq,
    ),
}
