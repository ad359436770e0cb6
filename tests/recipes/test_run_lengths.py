"""On a user's data, a preset reads all of it a few times, and skips no example for its length."""

import json

import pytest

import trainlib
from trainlib.data.files import sample_path
from trainlib.recipes.catalog import find_recipe

PRESETS = ["cpu", "gpu", "full"]


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return file


def preview(name, preset, file, **fields):
    return trainlib.preview(name, preset, data_path=file, from_config=True, **fields)


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("count", [40, 5000])
def test_chat_makes_a_few_passes(tmp_path, preset, count):
    rows = ({"prompt": f"say {n}", "completion": str(n)} for n in range(count))
    found = preview("chat", preset, write_rows(tmp_path / "a.jsonl", rows))
    assert found["train"] + found["held_out"] == count
    assert 1 <= found["epochs"] <= 5


@pytest.mark.parametrize("preset", ["cpu", "gpu"])
def test_chat_on_a_gpt_run_makes_a_few_passes(tmp_path, gpt_run, preset):
    rows = ({"prompt": f"say {n}", "completion": str(n)} for n in range(40))
    file = write_rows(tmp_path / "a.jsonl", rows)
    assert trainlib.preview("chat", preset, data_path=file, base_model=gpt_run)["epochs"] == 15


@pytest.mark.parametrize(("preset", "count"), [("cpu", 50_000), *((p, 100) for p in PRESETS)])
def test_seq2seq_makes_a_few_passes(tmp_path, monkeypatch, preset, count):
    monkeypatch.setattr(trainlib.Seq2SeqRecipe, "sample_bytes", 200_000)
    rows = ({"text": f"say the number {n}", "target": f"it is {n}"} for n in range(count))
    found = preview("seq2seq", preset, write_rows(tmp_path / "a.jsonl", rows))
    assert 1 <= found["epochs"] <= 15


@pytest.mark.parametrize("preset", PRESETS)
def test_gpt_does_not_read_a_small_text_hundreds_of_times(play, preset):
    assert trainlib.preview("gpt", preset, data_path=play)["epochs"] == 30


def test_gpt_keeps_its_updates_on_a_text_that_is_large_enough():
    kind = find_recipe("gpt").config_class
    assert kind.from_preset("cpu", data_path=sample_path("plays")).total_steps == 1100


def long_rows(file, text, target, words):
    rows = ({text: f"say {n}", target: "so " * (words if n % 3 else 3)} for n in range(12))
    return write_rows(file, rows)


@pytest.mark.parametrize("preset", PRESETS)
def test_chat_keeps_the_conversations_that_its_base_can_read(tmp_path, preset):
    found = preview("chat", preset, long_rows(tmp_path / "a.jsonl", "instruction", "output", 1500))
    assert (found["skipped"], found["cut"]) == (0, 0)


@pytest.mark.parametrize(("words", "rows"), [(300, 3), (1500, 9)])
def test_packed_rows_are_as_wide_as_the_data_needs_and_not_as_the_base(tmp_path, words, rows):
    file = long_rows(tmp_path / "a.jsonl", "prompt", "completion", words)
    found = preview("chat", "cpu", file, packing=True)
    assert found["skipped"] == 0 and found["train"] == rows


def test_seq2seq_cuts_no_target_of_a_few_hundred_words(tmp_path):
    assert (
        preview("seq2seq", "cpu", long_rows(tmp_path / "a.jsonl", "text", "target", 300))["cut"]
        == 0
    )


@pytest.mark.parametrize("name", ["chat", "seq2seq"])
@pytest.mark.parametrize("preset", ["cpu", "gpu"])
def test_only_a_sample_that_is_learned_by_heart_exports_its_last_weights(name, preset):
    config = find_recipe(name).config_class
    assert config.from_preset(preset).export_weights == "last"
    assert config.from_preset(preset, data_path="mine.jsonl").export_weights == "auto"
