"""Several data paths in one run."""

import json
from collections import Counter
from random import Random

import pytest
import small
from tables import as_bytes

import trainlib
from trainlib.commands.main import main
from trainlib.core.errors import UserError
from trainlib.core.files import read_json
from trainlib.data.records import Record, Records, joined, weighted
from trainlib.data.sources import Files
from trainlib.data.text import pieces
from trainlib.recipes.catalog import find_recipe, recipe_names


def parts_of(name, paths, **fields):
    kind = find_recipe(name)
    return kind.parts(kind.config_class.from_preset("smoke", data_path=paths, **fields))


def other_data(name, folder):
    folder.mkdir()
    colours = ["pink", "white", "brown", "grey", "purple", "gold"]
    if name == "flow":
        return small.pictures(folder / "data", colours)
    if name in ("tts", "voice"):
        return small.recordings(folder / "data", range(6, 12))
    if name in ("gpt", "scripted"):
        rows = [{"text": f"All {colour} cats. " * 40} for colour in colours]
        (folder / "b.jsonl").write_bytes(as_bytes(".jsonl", rows))
        return folder / "b.jsonl"
    return small.rows(name, folder / ("b.txt" if name == "chat" else "b.jsonl"), colours)


@pytest.mark.parametrize("name", recipe_names())
def test_every_recipe_trains_on_a_mix_with_a_held_out_loss_for_each_source(name, tmp_path):
    paths = [small.data_for(name, tmp_path / "a"), other_data(name, tmp_path / "b")]
    summary = small.train(name, tmp_path / "run", data_path=paths, data_weights=[3, 1])
    low, high = sorted(summary[f"val_loss_{n}"] for n in (1, 2))
    assert low - 0.02 <= summary["val_loss"] <= high + 0.02
    again = trainlib.evaluate(tmp_path / "run", device="cpu")
    assert again["val_loss_2"] == pytest.approx(summary["val_loss_2"], rel=1e-3)
    assert str(tmp_path) not in (tmp_path / "run/export/README.md").read_text("utf-8")
    assert trainlib.preview(name, "smoke", data_path=paths)["train"] > 0


def test_the_command_line_takes_lists_and_each_source_has_its_own_layout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"prompt": f"q{n}", "completion": "a"} for n in range(20)]
    (tmp_path / "a.jsonl").write_bytes(as_bytes(".jsonl", rows))
    rows = [{"instruction": f"i{n}", "output": "b"} for n in range(40)]
    (tmp_path / "[b].csv").write_bytes(as_bytes(".csv", rows))
    words = ["train", "chat", "--preset=smoke", "--total_steps=2", "--save_dir=run"]
    mix = ["--data_path", '["a.jsonl", "[b].csv"]']
    assert main([*words, *mix, "--data_weights", "[3, 1]"]) == 0
    assert read_json(tmp_path / "run/summary.json")["examples_used"] == 4 * 38
    assert main([*words, *mix, "--data_weights", "3", "1"]) == 0  # the same, and finished
    assert main([*words, *mix, "--data_weights", "1", "1"]) == 2
    assert main(["eval", "run", "--out", "a.jsonl", "--overwrite"]) == 2
    assert len(parts_of("chat", "[b].csv").train) == 38


def test_no_source_trains_on_what_another_holds_out(tmp_path):
    rows = [{"text": f"t{n}", "target": "x"} for n in range(40)]
    for name, some in {"a": rows, "b": rows[::-1]}.items():
        (tmp_path / f"{name}.jsonl").write_bytes(as_bytes(".jsonl", some))
    parts = parts_of("seq2seq", [tmp_path / "a.jsonl", tmp_path / "b.jsonl"], val_share=0.2)
    held = {record.text for record in parts.held}
    assert len(held) > 8 and not held & {record.text for record in parts.train}


def test_running_text_is_weighted_by_its_length(tmp_path):
    (tmp_path / "a.txt").write_text("a" * 10_000)
    (tmp_path / "b.jsonl").write_text(
        "\n".join(json.dumps({"text": "b" * n}) for n in range(20, 60))
    )
    for weights in ([1, 2], [25, 1]):
        parts = parts_of("gpt", [tmp_path / "a.txt", tmp_path / "b.jsonl"], data_weights=weights)
        letters = Counter("".join(pieces(parts.train)))
        assert letters["a"] / letters["b"] == pytest.approx(weights[0] / weights[1], rel=0.02)


@pytest.mark.parametrize("seed", range(20))
def test_an_epoch_has_every_record_in_the_given_shares(seed):
    random = Random(seed)
    sizes = [random.randint(1, 50) for _ in range(random.randint(2, 4))]
    weights = [random.uniform(0.1, 5) for _ in sizes]
    sources = [
        Records.of([Record("", f"{number} {n}") for n in range(size)], Files())
        for number, size in enumerate(sizes)
    ]
    seen = Counter(record.text for record in joined(weighted(sources, weights, False)))
    assert len(seen) == sum(sizes) and min(seen.values()) == 1
    epoch = max(size / weight for size, weight in zip(sizes, weights, strict=True))
    for number, weight in enumerate(weights):
        own = [count for text, count in seen.items() if text.startswith(f"{number} ")]
        assert abs(sum(own) - epoch * weight) <= 0.5 + 1e-6 and max(own) - min(own) <= 1


def test_what_cannot_be_mixed_is_named(tmp_path, play):
    with pytest.raises(UserError, match="one number for each"):
        parts_of("gpt", [play, play], data_weights=[1])
    (tmp_path / "ids.bin").write_bytes(bytes(range(1, 201)))
    with pytest.raises(UserError, match="holds ids"):
        parts_of("gpt", [play, tmp_path / "ids.bin"])
    with pytest.raises(UserError, match="target_path answers one file"):
        parts_of("seq2seq", [play, play], target_path=play)
