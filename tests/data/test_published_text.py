"""`gpt`, `scripted` and `seq2seq` train on text as it is published."""

import gzip
import json

import numpy as np
import pytest
import small
import torch
from test_rows import as_bytes

import trainlib
from trainlib.core.errors import UserError
from trainlib.core.files import read_json
from trainlib.data.text import TextFields, split_windows
from trainlib.data.tokenizers import train_tokenizer
from trainlib.recipes.catalog import find_recipe
from trainlib.recipes.gpt import GPTRecipe
from trainlib.recipes.seq2seq import Seq2SeqConfig

TALES = [f"Tale {n}.\nThe cat sat on mat {n}." for n in range(40)]
ROWS = [{"text": tale, "id": n} for n, tale in enumerate(TALES)]
BYTES = train_tokenizer([""], 259)


def documents(path, **fields):
    parts = split_windows(path, TextFields(**fields), BYTES, 8)
    return [BYTES.decode(part.tokens.tolist()).split("<|end|>")[1:] for part in parts]


def write(file, content):
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return file


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_each_row_is_a_document_whatever_the_file_is_called(tmp_path, suffix):
    names = [f"a{suffix}", "a.txt"] if suffix == ".parquet" else [f"a{suffix}"]
    for name in names:
        train, held = documents(write(tmp_path / name, as_bytes(suffix, ROWS + ROWS[:20])))
        assert (
            set(train + held) == set(TALES) and len(set(held)) == 2 and not set(train) & set(held)
        )


@pytest.mark.parametrize("name", ["gpt", "scripted"])
def test_a_hub_style_folder_trains_on_its_shards_and_is_judged_on_its_own_split(
    name, tmp_path, capsys
):
    write(tmp_path / "data/README.md", "About this data set. " * 50)
    write(tmp_path / "data/train-0.jsonl", as_bytes(".jsonl", [*ROWS[:15], {"text": None}]))
    write(tmp_path / "data/train-1.parquet", as_bytes(".parquet", ROWS[15:30]))
    write(tmp_path / "data/validation.jsonl", as_bytes(".jsonl", ROWS[30:35]))
    write(tmp_path / "data/test.jsonl", as_bytes(".jsonl", ROWS[35:]))
    assert documents(tmp_path / "data") == [TALES[:30], TALES[30:35]]
    summary = small.train(name, tmp_path / "run", data_path=tmp_path / "data")
    assert "test.jsonl (the test split)" in capsys.readouterr().out
    assert (tmp_path / "run/skipped.txt").read_text() == "train-0.jsonl, line 16: no text\n"
    assert "Measured on `validation.jsonl`" in (tmp_path / "run/export/README.md").read_text()
    assert trainlib.evaluate(tmp_path / "run", tmp_path / "data")["val_loss"] == summary["val_loss"]


def test_a_setting_forces_plain_text_and_an_unknown_layout_names_it(tmp_path):
    file = write(
        tmp_path / "a.jsonl", as_bytes(".jsonl", [{"tale": {"en": tale}} for tale in TALES])
    )
    with pytest.raises(UserError, match=r"only \['tale.en'\]. Set text_column, or set data_format"):
        documents(file)
    assert sorted(sum(documents(file, text_column="tale.en"), [])) == sorted(TALES)  # noqa: RUF017
    assert documents(file, data_format="text")[0][0].startswith('{"tale": {"en": "Tale 0.\\n')


def test_an_index_beside_plain_texts_is_left_out_and_gzipped_text_is_read(tmp_path):
    write(tmp_path / "data/a.txt.gz", gzip.compress("\n".join(TALES).encode()))
    write(tmp_path / "data/index.csv", "file,year\na.txt,1900\n")
    [train], [held] = documents(tmp_path / "data")
    assert train + held == "\n".join(TALES)


def test_a_separator_must_be_named(tmp_path):
    file = write(tmp_path / "a.txt", "\n<|endoftext|>\n".join(TALES))
    with pytest.raises(UserError, match="set document_separator to"):
        small.train("gpt", tmp_path / "run", data_path=file)
    train, held = documents(file, document_separator="<|endoftext|>")
    assert sorted(train + held) == sorted(TALES)


@pytest.mark.parametrize("dtype", ["int64", "uint32"])
def test_wider_token_ids_are_read_when_named_and_noticed_when_not(tmp_path, dtype):
    np.arange(3, 203, dtype=dtype).tofile(tmp_path / "a.bin")
    with pytest.raises(UserError, match=f"Set token_dtype to {dtype}"):
        documents(tmp_path / "a.bin")
    train, _ = split_windows(tmp_path / "a.bin", TextFields(token_dtype=dtype), BYTES, 8)
    assert train.tokens.tolist() == list(range(3, 203))
    np.arange(3, 203, dtype="uint16").tofile(tmp_path / "a.bin")
    with pytest.raises(UserError, match="its token_dtype"):
        documents(tmp_path / "a.bin", token_dtype=dtype)


@pytest.mark.parametrize("packing", [True, False])
def test_packed_documents_do_not_see_each_other(tmp_path, packing):
    file = write(tmp_path / "a.jsonl", as_bytes(".jsonl", ROWS))
    small.train("gpt", tmp_path / "run", data_path=file, packing=packing)
    recipe = GPTRecipe.load(tmp_path / "run", device="cpu")
    end = recipe.tokenizer.eos_token_id

    def loss(before):
        inputs, labels = [*before, end, 50, 60], [-100] * len(before) + [50, 60, 70]
        batch = {
            "inputs": torch.tensor([inputs]),
            "labels": torch.tensor([labels]),
            "weight": torch.ones(1),
        }
        return recipe.loss(batch).total.item()

    assert (loss([end, 9, 10, 11]) == pytest.approx(loss([]), abs=1e-5)) == packing


PAIRS = [(f"Go {n}.", f"Va {n} !") for n in range(20)]
NESTED = [{"translation": {"en": a, "fr": b}} for a, b in PAIRS]
TSV = "".join(f"{a}\t{b}\n" for a, b in PAIRS)
BY_NAME = {"text_column": "translation.en", "target_column": "translation.fr"}


def pairs(path, **fields):
    parts = Seq2SeqConfig(data_path=path, **fields).split_texts()
    return sorted((row["text"], row["target"]) for part in parts for row in part.table)


@pytest.mark.parametrize(
    ("name", "content", "fields"),
    [
        ("a.parquet", as_bytes(".parquet", NESTED), BY_NAME),
        ("a.json", as_bytes(".json", NESTED), BY_NAME),
        ("a.txt", TSV, {}),
        ("a.csv", TSV.replace("\t", ","), {}),
        ("a.tsv", TSV.replace("\n", "\tCC-BY\n"), {"text_column": 1, "target_column": 2}),
    ],
    ids=["parquet", "json", "no header", "commas", "numbers"],
)
def test_pairs_in_any_layout(tmp_path, name, content, fields):
    assert pairs(write(tmp_path / name, content), **fields) == sorted(PAIRS)


def test_a_first_row_that_may_be_a_header_is_not_guessed_at(tmp_path):
    with pytest.raises(UserError, match=r"first line is 'en\\tfr'.*as 1 and 2"):
        pairs(write(tmp_path / "a.tsv", "en\tfr\n" + TSV))


def test_two_files_are_aligned_by_line(tmp_path):
    texts, targets = (["", *side] for side in zip(*PAIRS, strict=True))
    source, target = (
        write(tmp_path / "a.en", "\n".join(texts)),
        write(tmp_path / "a.fr", "\n".join(targets) + "\n\n"),
    )
    assert pairs(source, target_path=target) == sorted(PAIRS)
    summary = small.train("seq2seq", tmp_path / "run", data_path=source, target_path=target)
    assert (summary["examples_used"], summary["examples_skipped"]) == (19, 1)
    with pytest.raises(UserError, match=r"a.en, line 21: .*a.fr has already ended"):
        pairs(source, target_path=write(target, "\n".join(targets[1:])))


def test_a_nan_target_is_skipped_and_folded_lines_are_reported(tmp_path, capsys):
    rows = [
        {"text": a, "target": b}
        for a, b in [*PAIRS, ("list", "- tea\n- jam"), ("gap", float("nan"))]
    ]
    write(tmp_path / "data/0.jsonl", as_bytes(".jsonl", rows[:10]))
    write(tmp_path / "data/1.jsonl", as_bytes(".jsonl", rows[10:]))
    small.train(
        "seq2seq",
        tmp_path / "run",
        data_path=tmp_path / "data",
        val_path=tmp_path / "data/0.jsonl",
        extend_vocabulary=False,
    )
    assert (tmp_path / "run/skipped.txt").read_text() == "1.jsonl, line 12: no target\n"
    assert "1.jsonl, line 11 has a line break" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["gpt", "seq2seq", "chat"])
def test_a_run_from_before_these_readers_goes_on_reading_as_it_did(name, tmp_path):
    reply = {"role": "assistant", "content": "    y\n    z", "weight": 0}
    rows = [
        row
        | {
            "target": float("nan") if row["id"] % 2 else "b",
            "system": "Be kind.",
            "messages": [
                {"role": "user", "content": row["text"]},
                reply,
                {"role": "user", "content": "?"},
                {"role": "assistant", "content": "!"},
            ],
        }
        for row in ROWS
    ]
    file = write(tmp_path / "a.jsonl", "\n".join(map(json.dumps, rows)))
    kind, fields = find_recipe(name), small.QUICK | {"data_path": file, "progress": False}
    config = kind.config_class.from_preset("smoke", save_dir=tmp_path / "old", **fields)
    old = kind.train(config.replace(_began=1))
    new = small.train(name, tmp_path / "new", data_path=file)
    assert (
        read_json(tmp_path / "old/config.json")["data"]
        != read_json(tmp_path / "new/config.json")["data"]
    )
    assert trainlib.evaluate(tmp_path / "old")["val_loss"] == old["val_loss"] != new["val_loss"]
    longer = small.train(name, tmp_path / "longer", resume=tmp_path / "old", total_steps=6)
    assert longer["examples_used"] == old["examples_used"]
