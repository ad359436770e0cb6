"""Greedy generation for a batch of short prompts, beside transformers' `generate`."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import Case, Job
from benchmarks.language import SMALL_CHAT, SMALL_GPT
from trainlib.data.files import sample_path
from trainlib.data.tokenizers import encode, load_tokenizer
from trainlib.families.chat.causal import continue_prompts, load_causal
from trainlib.models.sampling import Chooser, Sampling

PROMPTS, TOKENS = 32, 16


def _setting(job: Job) -> tuple[Path, list[list[list[int]]]]:
    """The export, and the prompts of each round."""
    job.recipe.export(folder := Path(job.config.save_dir))
    job.recipe.model, job.unit = None, "new tokens"
    lines = sample_path("commands/train.txt").read_text("utf-8").splitlines()
    texts = [line.partition(" | ")[0] for line in lines[: PROMPTS * job.steps]]
    if job.config.recipe == "chat":
        ids = [job.recipe.chat.encode([{"role": "user", "content": text}]) for text in texts]
    else:
        ids = encode(load_tokenizer(folder), texts)
    return folder, [ids[start : start + PROMPTS] for start in range(0, len(ids), PROMPTS)]


def _count(job: Job, written: list[list[int]]) -> None:
    """The mean token id stands in for the loss, to show that all write much the same."""
    job.counts.append(sum(map(len, written)))
    job.tick(sum(map(sum, written)) / job.counts[-1])


def ours(job: Job) -> None:
    folder, rounds = _setting(job)
    if job.config.recipe == "chat":
        opened = job.recipe.open(folder, job.config.device)
        choose = Chooser(Sampling(0), [0] * PROMPTS, len(opened.format.tokenizer))
        write = partial(continue_prompts, opened.model, choose=choose)
    else:
        recipe = job.recipe.load(folder, device=job.config.device)
        write = partial(recipe.after, how=Sampling(0), seeds=[0] * PROMPTS)
    for prompts in rounds:
        _count(job, write(prompts, TOKENS))
    with job.profiling():
        write(rounds[0], TOKENS)


def peer(job: Job, **options: Any) -> None:
    folder, rounds = _setting(job)
    model, tokenizer = load_causal(folder, job.device), load_tokenizer(folder)
    model, end = model.bfloat16() if job.device.type == "cuda" else model, tokenizer.eos_token_id
    spare = list(range(len(tokenizer), model.config.vocab_size)) or None
    longest = max(len(ids) for prompts in rounds for ids in prompts)
    for prompts in rounds:
        width = longest if options else max(map(len, prompts))  # one shape, if it is compiled
        padded = torch.tensor(
            [[-1] * (width - len(ids)) + ids for ids in prompts], device=job.device
        )
        given = {"input_ids": padded.clamp_min(0), "attention_mask": (padded >= 0).long()}
        rows = model.generate(
            **given, max_new_tokens=TOKENS, pad_token_id=end, suppress_tokens=spare, **options
        )
        _count(job, [[token for token in row if token != end] for row in rows[:, width:].tolist()])


_CONTENDERS = {"trainlib": ours, "peer": peer}
_COMPILED = {"peer, compiled": partial(peer, cache_implementation="static")}
_BRIEF: dict[str, Any] = {"warm_up": 2, "timed": 8, "gigabytes": 2, "tolerance": 0.25}
CASES = {
    "generate-gpt": Case("gpt", _CONTENDERS | _COMPILED, tiny=SMALL_GPT, **_BRIEF),
    "generate-chat": Case("chat", _CONTENDERS | _COMPILED, tiny=SMALL_CHAT, **_BRIEF),
}
