"""What is held out, in every recipe, and that training never meets it."""

import json

import numpy as np
import pytest
import small
from hypothesis import given, settings, strategies as st
from tables import as_bytes

import trainlib
from trainlib.commands.main import main
from trainlib.core.files import read_json
from trainlib.data.records import Ragged, Record, Records, Skip, hold_out
from trainlib.data.sources import Files
from trainlib.recipes.catalog import find_recipe

TEXT_RECIPES = ["gpt", "chat", "seq2seq"]
seeded = settings(derandomize=True, deadline=None, max_examples=60)


def rows(numbers, **more):
    texts = (f"Question {n}. " * 8 for n in numbers)
    return [{"text": t, "prompt": t, "target": "Yes.", "completion": "Yes."} | more for t in texts]


def write(file, found):
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(as_bytes(file.suffix, found))
    return file


def numbers_in(name, **fields):
    kind = find_recipe(name)
    parts = kind.parts(kind.config_class.from_preset("smoke", **fields))
    return [[int(one.text.split()[1][:-1]) for one in part] for part in (parts.train, parts.held)]


@pytest.mark.parametrize("name", TEXT_RECIPES)
@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_a_column_of_splits_is_obeyed(tmp_path, name, suffix):
    found = rows(range(40), split="train") + rows(range(40, 50), split="Validation")
    file = write(tmp_path / f"all{suffix}", found + rows(range(50, 60), split="test"))
    assert numbers_in(name, data_path=file) == [list(range(40)), list(range(40, 50))]
    assert numbers_in(name, data_path=tmp_path, val_split="test")[1] == list(range(50, 60))


def test_a_column_of_other_split_names_asks_which_to_train_on(tmp_path):
    found = rows(range(9), split="train_sft") + rows(range(9, 12), split="test_sft")
    file = write(tmp_path / "a.csv", found)
    with pytest.raises(trainlib.UserError, match="Set data_split to one of: train_sft, test_sft"):
        numbers_in("seq2seq", data_path=file)
    parts = numbers_in("seq2seq", data_path=file, data_split="train_sft", val_split="test_sft")
    assert parts == [list(range(9)), [9, 10, 11]]


def test_a_column_with_one_split_or_with_none_is_only_a_column(tmp_path):
    for found in (
        rows(range(20), split="test"),
        rows(range(9), split="a") + rows(range(9, 20), split="b"),
    ):
        train, held = numbers_in("seq2seq", data_path=write(tmp_path / "a.csv", found))
        assert sorted(train + held) == list(range(20))


@pytest.mark.parametrize("name", TEXT_RECIPES)
def test_rows_that_are_held_out_too_are_left_out_of_training_and_counted(tmp_path, name, capsys):
    train = write(tmp_path / "set/train.csv", rows(range(40)))
    held = write(tmp_path / "set/validation.csv", rows(range(30, 50)))
    wanted = [list(range(30)), list(range(30, 50))]
    assert numbers_in(name, data_path=train, val_path=held) == wanted
    assert numbers_in(name, data_path=tmp_path / "set") == wanted
    summary = small.train(name, tmp_path / "run", data_path=tmp_path / "set", total_steps=1)
    assert summary["examples_skipped"] == 10 and "Skipped 10" in capsys.readouterr().out
    assert "train.csv, line 32: it is held out too" in (tmp_path / "run/skipped.txt").read_text()


def test_a_stray_file_is_left_out_by_name(tmp_path, capsys):
    for n, name in enumerate(["en_train", "en_validation", "en_test", "extra"]):
        write(tmp_path / f"set/{name}.csv", rows(range(10 * n, 10 * n + 10)))
    summary = small.train("seq2seq", tmp_path / "run", data_path=tmp_path / "set", total_steps=1)
    assert summary["examples_used"] == 10
    assert "extra.csv (in none of the folder's splits)" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["seq2seq"])
def test_a_split_or_a_configuration_that_is_not_there_is_an_error(own, tmp_path, capsys):
    data, run = own
    for split in ("train", "validation", "test"):
        write(tmp_path / f"set/{split}.csv", rows(range(5)))
    evaluating = ["eval", run, "--data_path", tmp_path / "set"]
    training = ["train", "seq2seq", "--preset", "smoke", "--save_dir", tmp_path / "new"]
    training += ["--data_path", data, "--val_path", tmp_path / "set"]
    for words, message in [
        ([*evaluating, "--val_split", "tset"], "It has: test, train, validation"),
        ([*training, "--val_split", "nope"], "It has: test, train, validation"),
        ([*evaluating, "--data_config", "nope"], "no configuration called 'nope'"),
    ]:
        assert main(list(map(str, words))) == 2
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", small.RECIPES)
def test_a_run_records_its_hold_out_so_a_new_rule_cannot_move_it(name, trained, monkeypatch):
    run = trained(name)[1]
    assert read_json(run / "config.json")["split"]["held"]
    monkeypatch.setattr(find_recipe(name), "hold_out", None)
    assert trainlib.evaluate(run)["val_loss"] == pytest.approx(
        read_json(run / "summary.json")["val_loss"]
    )


@seeded
@given(
    st.lists(
        st.tuples(st.sampled_from("abcdefgh"), st.sampled_from(["", "x", "y", "z"])), max_size=40
    ),
    st.floats(0.01, 0.5),
    st.integers(0, 50),
)
def test_no_key_is_on_both_sides_and_nothing_is_lost(pairs, share, seed):
    found = [
        Record(str(n), text, key=key)
        for n, (text, key) in enumerate([("i", ""), *pairs, ("j", "")])
    ]
    records = Records.of([Skip("first", "empty"), *found], Files())
    held = hold_out(records, share, seed)
    train = records.without(held)
    assert len(train) and len(held) and sorted([*train, *held]) == sorted(found)
    assert not {one.key or one.text for one in train} & {one.key or one.text for one in held}
    assert list(records.listed(held.listing())) == list(held)


@seeded
@given(
    st.lists(st.integers(50, 500), min_size=1, max_size=30),
    st.floats(0.02, 0.5),
    st.integers(0, 80),
)
def test_the_spans_of_both_sides_make_up_each_text(lengths, share, seed):
    found = [Record("", "", key=str(n), span=(0, length)) for n, length in enumerate(lengths)]
    records = Records.of(found, Files())
    held = records.listed(hold_out(records, share, seed).listing())
    counts = [np.zeros(length) for length in lengths]
    for one in [*held, *records.without(held)]:
        counts[int(one.key)][slice(*one.span)] += 1
    assert all((count == 1).all() for count in counts)


@seeded
@given(st.lists(st.tuples(st.text(), st.lists(st.text())), max_size=8))
def test_the_cache_gives_records_back_as_they_were(tmp_path_factory, pairs):
    found = [Record(str(n), text, {"more": more}) for n, (text, more) in enumerate(pairs)]
    stored = Records.cached(found, Files(), tmp_path_factory.mktemp("cache"), json.dumps(pairs))
    assert list(stored) == found and stored.fingerprint == Records.of(found, Files()).fingerprint


def test_ragged_arrays_read_back(tmp_path):
    arrays = [[1, 2, 3], [], [70_000]]
    with Ragged.writer(tmp_path / "a.bin", "<u4") as add:
        list(map(add, arrays))
    stored = Ragged(tmp_path / "a.bin", "<u4")
    assert [stored[n].tolist() for n in range(len(stored))] == arrays
