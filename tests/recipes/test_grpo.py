"""The grpo recipe: its rewards, whose code it runs, and its loss beside TRL's."""

import json
import shutil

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
from torch.nn.utils.rnn import pad_sequence

from trainlib.commands.main import main
from trainlib.core.checkpoints import Checkpoints
from trainlib.core.errors import UserError
from trainlib.core.files import read_json
from trainlib.core.passes import load_batch
from trainlib.core.reporting import read_log
from trainlib.core.samplers import Rows
from trainlib.core.task import IGNORE
from trainlib.data.records import Record
from trainlib.families.chat import rewards
from trainlib.recipes.grpo import GRPORecipe

ROWS = [{"prompt": f"Sky {'number ' * (n % 3)}{n}?", "answer": "7", "level": n} for n in range(16)]


def tune(folder, name="run", rows=ROWS, suffix=".jsonl", **fields):
    if not (folder / "base").exists():
        save_base(folder / "base", tokenizer_for("smollm2"))
    (folder / f"a{suffix}").write_bytes(as_bytes(suffix, rows))
    given = {"data_path": folder / f"a{suffix}", "base_model": folder / "base", "val_share": 0.25}
    return small.train("grpo", folder / name, **given | fields)


@pytest.mark.parametrize(
    ("reward", "answer", "right", "wrong"),
    [
        ("exact", "Paris", [" paris.", "PARIS"], ["Paris, I think", ""]),
        (
            "number",
            "So 6*12=72.\n#### 72",
            ["72", "3 and then 72.", "$72.00", "70-72"],
            ["72 or 3", "-72", "172", "no"],
        ),
        ("number", 1250, ["1,250 miles", "1250.0"], ["1,25", "12.50"]),
        ("number", "-0.5", ["x = -.5", "(-0.50)"], ["0.5", "3-0.5"]),
    ],
)
def test_the_built_in_rewards(reward, answer, right, wrong):
    record = Record("", "", {"columns": {"answer": answer}})
    found = rewards.rewards_of(reward, record, right + wrong, "answer")
    assert found == [1.0] * len(right) + [0.0] * len(wrong)


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
@pytest.mark.parametrize("as_messages", [False, True])
def test_a_reward_is_called_as_trl_calls_it(tmp_path, suffix, as_messages):
    calls = []

    def reward(prompts, completions, answer, level):
        calls.append((prompts, completions, answer, level))
        return [0.0] * len(prompts)

    rows = [row | {"prompt": talk(row["prompt"])} for row in ROWS] if as_messages else ROWS
    tune(tmp_path, rows=rows, suffix=suffix, reward=reward, total_steps=1, group_size=3)
    prompts, completions, answers, levels = next(call for call in calls if len(call[0]) == 3)
    assert prompts == [rows[levels[0]]["prompt"]] * 3 and answers == ["7"] * 3
    assert completions[0][0]["role"] == "assistant" if as_messages else type(completions[0]) is str
    assert read_log(tmp_path / "run/train_log.csv")["no_signal"] == [1]


def test_it_learns_what_is_rewarded_and_logs_how(tmp_path):
    def letters(completions, **_):
        return [sum(map(str.isalpha, text)) / max(len(text), 1) for text in completions]

    summary = tune(
        tmp_path, reward=letters, total_steps=25, lr=3e-2, eval_every=25, preview_every=25
    )
    log = read_log(tmp_path / "run/train_log.csv")
    assert np.mean(log["reward"][-5:]) > np.mean(log["reward"][:5]) + 0.1
    assert log["batch_loss"] == pytest.approx([-reward for reward in log["reward"]])
    assert log["kl"][0] < 1e-6 < 0.01 < log["kl"][-1] and log["reward_std"][0] > 0
    assert 1 <= min(log["length"]) <= max(log["length"]) <= 4
    assert summary["reward"] == -summary["val_loss"]
    assert (tmp_path / "run/samples/step_000025.txt").read_text("utf-8").count("(reward ") == 3


@pytest.mark.parametrize("failure", ["float('nan')", "1 / 0", "None"])
def test_a_failing_reward_stops_the_run_with_the_reply_and_loses_nothing(tmp_path, failure):
    tune(tmp_path, "unbroken", eval_every=4, save_every=0)
    seen = []

    def variety(prompts, completions, **_):
        seen.extend(completions[2:3])
        scores = small.variety(completions)
        is_due = len(read_log(tmp_path / "run/train_log.csv").get("step", [])) == 2
        bad = [is_due and is_broken and text == seen[-1] for text in completions]
        return [eval(failure) if fails else score for fails, score in zip(bad, scores, strict=True)]

    is_broken = True
    with pytest.raises(UserError, match="prompt: 'Sky ") as caught:
        tune(tmp_path, reward=variety, eval_every=4, save_every=0)
    assert f"replies: {[seen[-1]]!r}" in str(caught.value)
    assert Checkpoints(tmp_path / "run").last() == 2
    is_broken = False
    tune(tmp_path, reward=variety, eval_every=4, save_every=0)
    logs = [(tmp_path / name / "train_log.csv").read_bytes() for name in ("run", "unbroken")]
    assert logs[0] == logs[1]


def test_a_rewards_file_runs_only_when_the_command_names_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code = (
        "open('ran', 'w').close()\ndef score(completions, **_):\n    return map(len, completions)"
    )
    (tmp_path / "mine.py").write_text(code)
    tune(tmp_path, reward=f"{tmp_path}/mine.py:score", total_steps=2)
    assert read_json(tmp_path / "run/config.json")["config"]["reward"] == "mine:score"
    assert str(tmp_path) not in (tmp_path / "run/export/README.md").read_text("utf-8")
    (tmp_path / "ran").unlink()
    monkeypatch.setattr(rewards, "_NAMED", {})  # as in a new process

    shutil.copytree("run", "edited")
    record = read_json(tmp_path / "run/config.json")
    record["config"]["reward"] = "mine.py:score"
    for file in ("edited/config.json", "copy.json"):
        (tmp_path / file).write_text(json.dumps(record))
    (tmp_path / "settings.yaml").write_text("reward: mine.py:score")
    commands = [
        f"train grpo --config {name} --save_dir new" for name in ("copy.json", "settings.yaml")
    ]
    for run in ("run", "edited"):
        commands += [f"eval {run}", f"train grpo --config {run} --save_dir new-{run}"]
        commands += [f"train grpo --resume {run} --save_dir {run} --total_steps 3"]
    for command in commands:
        assert main(command.split()) == 2 and "--reward" in capsys.readouterr().err, command
    assert main(["generate", "run", "--prompt", "Sky?", "--max_new_tokens", "2"]) == 0
    assert not (tmp_path / "ran").exists()
    capsys.readouterr()
    assert main(["eval", "run", "--reward", "mine.py:score", "--against", "base"]) == 0
    assert "reward_change_low" in json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"reward": None}, "needs a reward"),
        ({"reward": "exakt"}, "Did you mean exact"),
        ({"reward": f"{small.__file__}:absent"}, "no function called 'absent'"),
        ({"reward": "exact", "target_column": "solution"}, "no column 'solution'"),
        ({"max_seq_len": 8}, "max_new_tokens are over 8"),
    ],
)
def test_a_mistake_is_named(tmp_path, fields, message):
    with pytest.raises(UserError, match=message):
        tune(tmp_path, **fields)


def test_the_loss_and_the_gradients_are_trls(tmp_path):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    tune(tmp_path, dora=False, beta=0.5, lr=3e-2, group_size=4, export_weights="last")
    recipe = GRPORecipe.load(tmp_path / "run", device="cpu")
    recipe.model.generation_config.eos_token_id += range(10, 150)  # for replies of all lengths
    train, _ = recipe.data()
    batch = load_batch(train, Rows(np.arange(3), step=1), torch.device("cpu"))
    loss = recipe.loss(batch).penalty / 3
    loss.backward()
    sequences, scores = recipe.rollouts(batch["which"].tolist(), 4)
    prompts = [one.ids[: one.labels.count(IGNORE)] for one in sequences]
    replies = [one.ids[len(prompt) :] for one, prompt in zip(sequences, prompts, strict=True)]
    assert len(set(map(len, replies))) > 1

    twin = adapted_twin(tmp_path / "base", tmp_path / "run")
    settings = GRPOConfig(
        tmp_path / "trl",
        loss_type="dr_grpo",
        beta=0.5,
        num_generations=4,
        per_device_train_batch_size=12,
        max_completion_length=4,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
    )

    def reward(**_):
        return scores.flatten().tolist()

    trainer = GRPOTrainer(
        twin, reward, settings, Dataset.from_list(ROWS), processing_class=recipe.chat.tokenizer
    )
    trainer._tokenize_prompts = lambda _: (prompts, None, {})
    trainer._generate_single_turn = lambda *_, **__: (replies, None, None)
    trainer.current_gradient_accumulation_steps = 1
    forget_tuning_in_reference(twin)
    twin.train()
    inputs = trainer._generate_and_score_completions(ROWS[:12])
    padded = pad_sequence(list(map(torch.tensor, replies)), True, -1)
    assert torch.equal(inputs["completion_ids"].where(inputs["completion_mask"] > 0, -1), padded)
    theirs = trainer.compute_loss(twin, inputs)
    theirs.backward()
    assert loss.item() == pytest.approx(theirs.item(), rel=1e-3)
    assert_same_gradients(recipe.model, twin)
