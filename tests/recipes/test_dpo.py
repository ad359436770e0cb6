"""The dpo recipe: the layouts that it reads, its reference, and its loss beside TRL's."""

import math

import numpy as np
import pytest
import small
import torch
from chats import (
    adapted_twin,
    assert_same_gradients,
    forget_tuning_in_reference,
    save_base,
    talk,
    tokenizer_for,
)
from tables import as_bytes

import trainlib
from trainlib.core.errors import UserError
from trainlib.core.passes import load_batch
from trainlib.core.reporting import read_log
from trainlib.core.samplers import Rows
from trainlib.core.task import IGNORE
from trainlib.data.records import Skip
from trainlib.data.sources import Files
from trainlib.families.chat.dialogue import read_preferences
from trainlib.recipes.dpo import DPORecipe

BLUE, RED = (talk("Sky?", reply) for reply in ("Blue", "Red"))
PAIRS = [
    {"prompt": f"Sky number {n}?", "chosen": "Blue and wide", "rejected": "Red " * (1 + n % 3)}
    for n in range(24)
]


def pairs_in(write, rows, suffix=".jsonl", question=None, sides=("chosen", "rejected")):
    file = write(as_bytes(suffix, rows), f"pairs{suffix}")
    return list(read_preferences(Files((file,)), question, sides))


def shared_gpt(messages):
    names = {"user": "human", "assistant": "gpt"}
    return [{"from": names[m["role"]], "value": m["content"]} for m in messages]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Sky?", "chosen": "Blue", "rejected": "Red"},
        {"question": "Sky?", "chosen": "Blue", "rejected": "Red"},
        {"input": "Sky?", "chosen": "Blue", "rejected": "Red"},
        {"prompt": BLUE[:1], "chosen": BLUE[1:], "rejected": RED[1:]},
        {"prompt": "Sky?", "chosen": BLUE, "rejected": RED, "messages": BLUE},
        {"chosen": BLUE, "rejected": RED},
        {
            "chosen": "\n\nHuman: Sky?\n\nAssistant: Blue",
            "rejected": "\n\nHuman: Sky?\n\nAssistant: Red",
        },
        {
            "conversations": shared_gpt(BLUE[:1]),
            "chosen": shared_gpt(BLUE)[1],
            "rejected": shared_gpt(RED)[1],
        },
    ],
)
@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_every_published_layout_gives_the_same_pair(write, row, suffix):
    [record] = pairs_in(write, [row], suffix)
    assert record.target == {"messages": BLUE, "rejected": RED, "tools": None}


def test_a_table_with_its_own_names(write):
    rows = [{"Ask": "Sky?", "Good": "Blue", "Bad": "Red"}]
    [record] = pairs_in(write, rows, ".csv", "Ask", ("Good", "Bad"))
    assert record.target["rejected"] == RED
    with pytest.raises(UserError, match="rejected_column"):
        pairs_in(write, rows, ".csv")


def test_replies_in_the_common_opening_are_not_learned(write):
    before = talk("Hi", "Hello")
    [record] = pairs_in(write, [{"chosen": before + BLUE, "rejected": before + RED}])
    for side in ("messages", "rejected"):
        assert [m.get("weight") for m in record.target[side]] == [None, 0, None, None]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Sky?", "chosen": "Blue", "rejected": "Blue"},
        {"prompt": "Sky?", "chosen": "Blue", "rejected": ""},
        {"chosen": BLUE, "rejected": talk("Blood?", "Red")},
    ],
)
def test_what_is_no_pair_is_skipped(write, row):
    assert [type(one) for one in pairs_in(write, [row])] == [Skip]


@pytest.mark.parametrize("prompt", [{"prompt": ""}, {"prompt": None}, {}])
def test_a_row_with_no_prompt_is_skipped_and_the_others_are_read(write, prompt):
    rows = [prompt | {"chosen": "Yes", "rejected": "No"}, PAIRS[0]]
    assert [isinstance(one, Skip) for one in pairs_in(write, rows)] == [True, False]


def tune(folder, name="run", rows=PAIRS, **fields):
    if not (folder / "base").exists():
        save_base(folder / "base", tokenizer_for("smollm2"))
    (folder / "a.jsonl").write_bytes(as_bytes(".jsonl", rows))
    given = {"data_path": folder / "a.jsonl", "base_model": folder / "base", "val_share": 0.25}
    return small.train("dpo", folder / name, **given | fields)


def test_pairs_with_one_prompt_stay_on_one_side(tmp_path):
    rows = [pair | {"rejected": wrong} for pair in PAIRS for wrong in ("Red", "Green")]
    tune(tmp_path, rows=rows, total_steps=1)
    parts = DPORecipe.parts(DPORecipe.stored_config(tmp_path / "run"))
    assert len(parts.held) == 12 and not {r.key for r in parts.held} & {r.key for r in parts.train}


@pytest.mark.parametrize("whole", [False, True])
def test_it_begins_at_the_base_and_learns_the_preference(tmp_path, whole):
    summary = tune(tmp_path, total_steps=12, full_finetune=whole, lr=1e-3 if whole else 1e-2)
    assert read_log(tmp_path / "run/train_log.csv")["batch_loss"][0] == pytest.approx(
        math.log(2), abs=1e-4
    )
    assert summary["preference_accuracy"] == 1 and summary["val_loss"] < 0.5
    assert summary["chosen_reward"] > summary["rejected_reward"]
    for model in ("run", "run/export"):  # with no cache, the reference is worked out again
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRAINLIB_CACHE", str(tmp_path / f"cache-{len(model)}"))
            found = trainlib.evaluate(tmp_path / model, device="cpu")
        assert found["val_loss"] == pytest.approx(summary["val_loss"], abs=1e-4)


def test_the_base_scores_each_pair_once_and_another_base_is_not_taken_for_it(tmp_path, monkeypatch):
    scored = []
    real = DPORecipe.base_losses

    def counting(self, inputs, labels):
        scored.append(len(inputs) // 2)
        return real(self, inputs, labels)

    monkeypatch.setattr(DPORecipe, "base_losses", counting)
    tune(tmp_path, total_steps=9, cache_dir=tmp_path / "cache")
    assert sum(scored) == len(PAIRS)
    tune(tmp_path, "next", base_model=tmp_path / "run", total_steps=1, cache_dir=tmp_path / "cache")
    first = read_log(tmp_path / "next/train_log.csv")["batch_loss"][0]
    assert first == pytest.approx(math.log(2), abs=1e-4)


def test_the_loss_and_the_gradients_are_trls(tmp_path):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    tune(tmp_path, dora=False, beta=0.3, lr=2e-2)
    recipe = DPORecipe.load(tmp_path / "run", device="cpu")
    train, _ = recipe.data()
    rows = Rows(np.arange(5), int(train.buckets().max()))
    loss = recipe.loss(load_batch(train, rows, torch.device("cpu"))).total / 5
    loss.backward()

    twin = adapted_twin(tmp_path / "base", tmp_path / "run")
    settings = DPOConfig(
        tmp_path / "trl", beta=0.3, use_cpu=True, bf16=False, gradient_checkpointing=False
    )
    data = Dataset.from_list(PAIRS)
    trainer = DPOTrainer(
        twin, None, settings, train_dataset=data, processing_class=recipe.chat.tokenizer
    )
    forget_tuning_in_reference(twin)
    examples = []
    for n in range(5):
        (prompt, chosen), (_, rejected) = (train.talks.last_exchange(2 * n + k) for k in (0, 1))
        ended = {
            "chosen_ids": [*chosen, recipe.chat.end],
            "rejected_ids": [*rejected, recipe.chat.end],
        }
        examples.append({"prompt_ids": prompt} | ended)
    assert (train.batch(rows)["labels"] != IGNORE).sum() > 20
    theirs = trainer.compute_loss(twin, trainer.data_collator(examples))
    theirs.backward()
    assert loss.item() == pytest.approx(theirs.item(), rel=1e-4) and abs(loss - math.log(2)) > 0.05
    assert_same_gradients(recipe.model, twin)


def test_it_previews_chats_and_predicts(tmp_path, capsys):
    tune(tmp_path)
    counts = trainlib.preview("dpo", config=tmp_path / "run", save_dir=tmp_path / "other")
    assert (counts["train"], counts["held_out"]) == (18, 6)
    assert "«Blue and wide" in capsys.readouterr().out
    assert isinstance(trainlib.load(tmp_path / "run").chat(max_new_tokens=2).say("Sky?"), str)
    trainlib.evaluate(tmp_path / "run", out=tmp_path / "out.jsonl")
    assert (tmp_path / "out.jsonl").read_text().count('"target": "Blue and wide"') == 6
    assert trainlib.export(tmp_path / "run", dtype="fp16").is_dir()
    assert "`preference_accuracy`" in (tmp_path / "run/export/README.md").read_text()
