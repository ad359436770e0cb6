"""What all contenders share: the job, the clock, and the three kinds of loop."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor, nn
from torch._dynamo.utils import calculate_time_spent

from trainlib.core.hardware import Hardware, pick_device
from trainlib.core.reporting import Pace, Reporter, Row
from trainlib.core.samplers import BucketSampler, Rows
from trainlib.core.task import Batch
from trainlib.core.trainer import fit
from trainlib.models.quick_layers import QuickDropout
from trainlib.recipes.catalog import find_recipe

WINDOWS = 8  # the timed updates are split into this many, and each is one turn


@dataclass(frozen=True)
class Case:
    """One row of the table. `settings` apply to all contenders, on top of the `full` preset."""

    recipe: str
    contenders: dict[str, Callable[["Job"], None]]
    settings: dict[str, Any] = field(default_factory=dict)
    warm_up: int = 10
    timed: int = 40
    tiny: dict[str, Any] = field(default_factory=dict)  # on top of `smoke`, in the CPU mode
    operations: Callable[[Any, Any, Rows], float] | None = None  # from `arithmetic`
    gigabytes: float = 8  # a guess at what one contender needs of a GPU
    tolerance: float = 0.03  # how far the mean losses of a window may differ


class Job:
    """A case's model, starting weights and batches, and the clock of one contender."""

    def __init__(
        self, case: Case, tiny: bool, compile: bool, folder: Path, wait_for_turn: Callable[[], None]
    ) -> None:
        self.warm_up, timed = (
            (3, min(3 * WINDOWS, 2 * case.timed)) if tiny else (case.warm_up, case.timed)
        )
        self.steps, self.window = self.warm_up + timed, timed // WINDOWS
        # trainlib decides for itself whether to compile on a CPU, so it is told of a long run.
        length = 10**6 if tiny and compile else self.steps + 3
        fixed = {"total_steps": length, "schedule": "constant", "warmup_steps": 0}
        fixed |= {"from_config": True, "save_dir": folder, "progress": False, "preview_every": 0}
        fixed |= {"eval_every": 10**6, "eval_examples": 1, "save_each_epoch": False}
        own = case.tiny | {"device": "cpu"} if tiny else case.settings
        kind, assets = find_recipe(case.recipe), folder.parent / "assets"
        folder.mkdir()
        with FileLock(folder.parent / "lock"):  # the first one prepares, so all have one tokenizer
            own = {name: v(folder.parent) if callable(v) else v for name, v in own.items()}
            self.config = kind.config_class.from_preset("smoke" if tiny else "full", **fixed | own)
            if not assets.exists():
                assets.mkdir()
                torch.manual_seed(0)
                kind.prepare(self.config, kind.parts(self.config), assets)
        self.device, self.wait_for_turn = pick_device(self.config.device), wait_for_turn
        torch.manual_seed(0)
        self.recipe = kind(self.config, assets)
        self.train, self.val = self.recipe.data()
        size = self.config.examples_per_update
        sampler = BucketSampler(self.train.buckets(), size, self.config.seed, self.train.spill)
        self.rows: list[Rows] = [sampler.rows(step + 1) for step in range(self.steps)]
        # Counted now, since a baseline may take the recipe's model apart.
        count, timed_rows = case.operations, self.rows[self.warm_up :]
        self.operations = count and sum(count(self.recipe, self.train, r) for r in timed_rows)
        self.losses: list[Any] = []
        self.counts: list[int] = []  # of each round, where they are not the batches' targets
        self.marks: list[float] = []  # the end of the warm-up, then each window's start and end
        self.unit, self.memory, self.shares = self.recipe.unit, 0, dict[str, float]()
        self.began = time.perf_counter()

    @cached_property
    def batches(self) -> list[Batch]:
        """Baselines get their batches ready-made, and so pay nothing for loading data."""
        batches = [self.train.batch(rows) for rows in self.rows]
        self.began = time.perf_counter()
        return batches

    def on_device(self) -> Iterator[Batch]:
        for batch in self.batches:
            yield {
                name: tensor.to(self.device, non_blocking=True) for name, tensor in batch.items()
            }

    def autocast(self, dtype: torch.dtype = torch.bfloat16) -> Any:
        return torch.autocast(self.device.type, dtype, enabled=self.device.type == "cuda")

    def adamw(self, model: nn.Module, kind: Any = torch.optim.AdamW, **options: Any) -> Any:
        weights, config = [w for w in model.parameters() if w.requires_grad], self.config
        groups = [
            {"params": [w for w in weights if w.ndim >= 2], "weight_decay": config.weight_decay},
            {"params": [w for w in weights if w.ndim < 2], "weight_decay": 0.0},
        ]
        betas = config.beta1, config.beta2
        return kind(groups, lr=config.lr, betas=betas, eps=config.eps, **options)

    def tick(self, loss: Tensor | float) -> None:
        """Call after each update. Waits for the device only at the end of a window."""
        self.losses.append(loss.detach() if isinstance(loss, Tensor) else loss)
        timed = len(self.losses) - self.warm_up
        if timed >= 0 and timed % self.window == 0:
            if self.device.type == "cuda":
                torch.cuda.synchronize()
            self.marks.append(time.perf_counter())
            self.memory = Hardware(None, self.device).peak_memory()
            self.wait_for_turn()  # after the last window too: ending takes the device's time
            self.marks.append(time.perf_counter())

    @contextmanager
    def profiling(self) -> Iterator[None]:
        """Note each operation's share of the device's time in this block."""
        with torch.profiler.profile() as found:
            yield
        cuda = self.device.type == "cuda"
        events = [e for e in found.key_averages() if not cuda or e.device_type.name == "CUDA"]
        times = {
            e.key[:60]: e.self_device_time_total if cuda else e.self_cpu_time_total for e in events
        }
        longest = sorted(times, key=times.__getitem__, reverse=True)[:15]
        self.shares = {name: times[name] / (sum(times.values()) or 1) for name in longest}

    def result(self) -> dict[str, Any]:
        counts = (self.counts or [self.train.targets(rows) for rows in self.rows])[self.warm_up :]
        windows = [counts[n : n + self.window] for n in range(0, len(counts), self.window)]
        spans = zip(self.marks[1:-1:2], self.marks[2::2], strict=True)
        rates = [sum(c) / (b - a) for c, (a, b) in zip(windows, spans, strict=True)]
        losses = [float(loss) for loss in self.losses]
        ends = range(self.warm_up, self.steps + 1, self.window)
        return {
            "rate": statistics.median(rates),
            "operations_per_target": self.operations and self.operations / sum(counts),
            "compile_seconds": calculate_time_spent()["total_wall_time"],
            "window_losses": [statistics.fmean(losses[a:b]) for a, b in pairwise(ends)],
            "rates": rates,
            "unit": self.unit,
            "profile": self.shares,
            "start_up_seconds": self.marks[0] - self.began,
            "peak_memory_gb": self.memory / 1e9,
            "losses": losses,
        }


def mean_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())


class _Timed(Exception):
    pass


def ours(job: Job, **changes: Any) -> None:
    """trainlib's own loop, with its data loading and logs."""

    class Ticking(Reporter):
        def update(self, row: Row, pace: Pace) -> None:
            if row["step"] <= job.steps:
                job.tick(row["batch_loss"])
            if row["step"] == job.steps:
                stack.enter_context(job.profiling())
            if row["step"] == job.steps + 2:
                stack.close()
                raise _Timed

    with suppress(_Timed), ExitStack() as stack:
        fit(job.recipe, job.config.replace(**changes), job.train, job.val, [Ticking()])


def peers(loop: Callable[[Job, bool], None]) -> dict[str, Callable[[Job], None]]:
    return {"peer": lambda job: loop(job, False), "peer, compiled": lambda job: loop(job, True)}


def stock_loop(
    job: Job,
    model: nn.Module,
    loss_of: Callable[[Batch], Tensor],
    compile: bool = False,
    dynamic: bool = False,
) -> None:
    """A bf16 loop with fused AdamW and one pass an update, which never waits for the device."""
    for layer in model.modules():
        if isinstance(layer, QuickDropout):  # which is trainlib's own
            layer.__class__ = nn.Dropout
    optimizer = job.adamw(model.to(job.device).train(), fused=True)
    loss_of = torch.compile(loss_of, dynamic=dynamic) if compile else loss_of
    for batch in job.on_device():
        with job.autocast():
            loss = loss_of(batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), job.config.grad_clip)
        optimizer.step()
        optimizer.zero_grad()
        job.tick(loss)


def trainer_settings(job: Job, compile: bool) -> dict[str, Any]:
    """What makes transformers' Trainer quickest: bf16 and TF32, and no checkpointing or logs."""
    cuda = job.device.type == "cuda"
    return {
        "output_dir": job.config.save_dir,
        "max_steps": job.steps,
        "lr_scheduler_type": "constant",
        "max_grad_norm": job.config.grad_clip,
        "bf16": cuda,
        "tf32": cuda,
        "use_cpu": not cuda,
        "torch_compile": compile,
        "gradient_checkpointing": False,
        "logging_nan_inf_filter": False,
        "logging_strategy": "no",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def stock_trainer(
    job: Job,
    model: nn.Module,
    batches: list[Any],
    compile: bool = False,
    sft: dict[str, Any] | None = None,
) -> None:
    """transformers' Trainer with bf16, TF32 and fused AdamW, on the same batches.

    With `sft`, it is TRL's SFTTrainer with those settings, and `batches` are its data sets.
    """
    import transformers

    prefix = "Seq2Seq" if model.config.is_encoder_decoder else ""
    kind, settings = (
        getattr(transformers, prefix + name) for name in ("Trainer", "TrainingArguments")
    )
    if sft is not None:
        from trl import SFTConfig as settings, SFTTrainer as kind
    cuda, latest = job.device.type == "cuda", []

    class Watched(kind):
        def get_train_dataloader(self) -> Any:
            return torch.utils.data.DataLoader(batches, batch_size=None, pin_memory=cuda)

        def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
            latest[:] = [super().training_step(*args, **kwargs)]
            return latest[0]

    class Ticking(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            job.tick(latest[0])

    arguments = settings(**trainer_settings(job, compile), **sft or {})
    optimizers = job.adamw(model.to(job.device), fused=True), None
    given = {"optimizers": optimizers, "callbacks": [Ticking()]}
    if sft is None:
        Watched(model, arguments, train_dataset=batches, **given).train()
        return
    words = job.recipe.chat.tokenizer
    trainer = Watched(model, arguments, train_dataset=batches[0], processing_class=words, **given)
    # TRL packs and collates each update's conversations, before the clock starts.
    packing = trainer.args.packing
    prepared = (
        trainer._prepare_dataset(b, words, trainer.args, packing, None, "train") for b in batches
    )
    batches = [trainer.data_collator(list(rows)) for rows in prepared]
    trainer.train()
