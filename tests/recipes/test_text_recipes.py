"""What `gpt` and `scripted` share: text in the forms in which it is published."""

import gzip

import numpy as np
import pytest
import small
import torch
from tables import as_bytes

import trainlib
from trainlib.core.errors import UserError
from trainlib.data.text import windows_of
from trainlib.data.tokenizers import train_tokenizer
from trainlib.recipes.gpt import GPTConfig, GPTRecipe

TALES = [f"Tale {n}.\nThe cat sat on mat {n}." for n in range(40)]


ROWS = [{"text": tale, "id": n} for n, tale in enumerate(TALES)]


BYTES = train_tokenizer([""], 259)


def documents(path, **fields):
    return [BYTES.decode(p.tokens.tolist()).split("<|end|>")[1:] for p in windows(path, **fields)]


def windows(path, **fields):
    config = GPTConfig(data_path=path, **fields)
    parts = GPTRecipe.parts(config)
    return [windows_of(part, BYTES, 8, config.cache) for part in (parts.train, parts.held)]


def write(file, content):
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return file


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_each_row_is_a_document(tmp_path, suffix):
    train, held = documents(write(tmp_path / f"a{suffix}", as_bytes(suffix, ROWS + ROWS[:20])))
    assert set(train + held) == set(TALES) and len(set(held)) == 2 and not set(train) & set(held)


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
    train, held = windows(tmp_path / "a.bin", token_dtype=dtype)
    assert [*train.tokens, *held.tokens] == list(range(3, 203))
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
