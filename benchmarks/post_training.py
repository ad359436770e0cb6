"""TRL's trainers for preferences and for rewards, on the prompts of trainlib's own batches."""

from statistics import fmean
from typing import Any

from datasets import Dataset
from torch import Tensor
from transformers import TrainerCallback

from benchmarks.harness import Case, Job, ours, peers, trainer_settings
from benchmarks.language import SMALL_CHAT, with_peft


def variety(completions: list[str], **_: Any) -> list[float]:
    """A reward that differs within each group, and whose mean is the same for any model."""
    return [10 + sum(map(ord, str(text))) % 7 / 7 for text in completions]


def _train(job: Job, kind: Any, losses: list[Any], rows: list[Any], **given: Any) -> None:
    class Ticking(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            job.tick(losses[-1])

    model = with_peft(job)
    given |= {"optimizers": (job.adamw(model, fused=True), None), "callbacks": [Ticking()]}
    data = Dataset.from_list(rows)
    kind(model, train_dataset=data, processing_class=job.recipe.chat.tokenizer, **given).train()


def dpo_trainer(job: Job, compile: bool) -> None:
    """Its reference is computed before the clock starts, as trainlib's is."""
    from trl import DPOConfig, DPOTrainer

    talks, end, losses = job.train.talks, job.recipe.chat.end, []

    def pair(index: int) -> dict[str, list[int]]:
        (prompt, chosen), (_, rejected) = (talks.last_exchange(2 * index + n) for n in (0, 1))
        return {
            "prompt_ids": prompt,
            "chosen_ids": [*chosen, end],
            "rejected_ids": [*rejected, end],
        }

    class Watched(DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *args: Any) -> Any:
            return dataset

        def get_train_dataloader(self) -> Any:
            pairs = iter(self.train_dataset)
            return [self.data_collator([next(pairs) for _ in rows.indices]) for rows in job.rows]

        def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
            losses.append(super().training_step(*args, **kwargs))
            return losses[-1]

    options = {"beta": job.config.beta, "precompute_ref_log_probs": True}
    settings = DPOConfig(**trainer_settings(job, compile), **options)
    pairs = [pair(index) for rows in job.rows for index in rows.indices]
    _train(job, Watched, losses, pairs, args=settings)


def grpo_trainer(job: Job, compile: bool) -> None:
    """It samples with transformers' `generate`, since vLLM is another engine and needs a GPU."""
    from trl import GRPOConfig, GRPOTrainer

    config, losses = job.config, []

    def reward(completions: list[Any], **_: Any) -> list[float]:
        scores = variety(completions)
        losses.append(-fmean(scores))  # which is what trainlib logs
        return scores

    settings = GRPOConfig(
        **trainer_settings(job, compile),
        loss_type="dr_grpo",
        beta=config.beta,
        num_generations=config.group_size,
        per_device_train_batch_size=config.examples_per_update * config.group_size,
        max_completion_length=config.max_new_tokens,
        shuffle_dataset=False,
        generation_kwargs={"use_cache": True},
    )
    asked = (job.train.asked[index][0] for rows in job.rows for index in rows.indices)
    prompts = [{"prompt": record.target["messages"]} for record in asked]
    _train(job, GRPOTrainer, losses, prompts, reward_funcs=reward, args=settings)


_DPO = {"dora": False, "accumulate_steps": 1, "lr": 2e-5, "max_examples": None}
_GRPO = _DPO | {"batch_size": 4, "max_new_tokens": 16, "reward": f"{__file__}:variety"}
CASES = {
    "dpo": Case(
        "dpo",
        {"trainlib": ours} | peers(dpo_trainer),
        _DPO,
        timed=16,
        tiny=SMALL_CHAT | _DPO | {"batch_size": 8, "micro_batch_size": 8},
    ),
    "grpo": Case(
        "grpo",
        {"trainlib": ours} | peers(grpo_trainer),
        _GRPO,
        warm_up=3,
        timed=8,
        tiny=SMALL_CHAT | _GRPO,
    ),
}
