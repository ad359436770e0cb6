"""Line breaks and indents in seq2seq's targets are learned, written and measured."""

import random

import pytest
import small
import transformers
from text_pairs import write_pairs

import trainlib
from trainlib.core.errors import UserError
from trainlib.data.tokenizers import load_tokenizer

TARGET = "one\ntwo\n  three"
FLAN = pytest.param("google/flan-t5-small", marks=pytest.mark.slow)


def train(folder, targets, **fields):
    data = write_pairs(folder / "a.jsonl", [(f"say {n}", text) for n, text in enumerate(targets)])
    fields |= {"data_path": data, "save_dir": folder / "run", "eval_every": 1000}
    return trainlib.train("seq2seq", "smoke", device="cpu", preview_every=0, **fields)


@pytest.mark.parametrize("base", [None, FLAN])
def test_they_come_back_from_trainlib_and_from_transformers(tmp_path, base):
    assert train(tmp_path, [TARGET] * 40, total_steps=60, base_model=base)["exact_match"] == 1
    assert trainlib.generate(tmp_path / "run", "say 7", device="cpu") == TARGET
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "run/export")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/export")
    ids = model.generate(**tokenizer("say 7", return_tensors="pt"))
    assert tokenizer.decode(ids[0], skip_special_tokens=True) == TARGET


def test_the_measures_miss_them_when_the_model_does(tmp_path):
    train(tmp_path, ["one two three"] * 40, total_steps=120, lr=1e-2, dropout=0)
    assert trainlib.generate(tmp_path / "run", "say 7", device="cpu") == "one two three"
    other = write_pairs(tmp_path / "b.jsonl", [("say 7", TARGET)])
    measures = trainlib.evaluate(tmp_path / "run", other, device="cpu")
    assert measures["exact_match"] == 0 and measures["chrf"] < 70


@pytest.mark.parametrize("base", [None, FLAN])
def test_any_whitespace_survives_the_exported_tokenizer(tmp_path, base):
    parts = ["if", "row:", "{", "да", " ", "  ", "    ", "\n", "\n\n", "\t"]
    train(tmp_path, ["a " + " ".join(parts) + " a"] * 4, total_steps=1, base_model=base)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/export")
    draw = random.Random(0)
    for text in ("".join(draw.choices(parts, k=8)) for _ in range(300)):
        assert tokenizer.decode(tokenizer(text)["input_ids"], skip_special_tokens=True) == text
    assert tokenizer("if\r\nrow:")["input_ids"] == tokenizer("if\nrow:")["input_ids"]
    if base:
        sentence = "Translate to German: The house isn't small, №1."
        assert tokenizer(sentence)["input_ids"] == load_tokenizer(base)(sentence)["input_ids"]


def test_a_tokenizer_that_cannot_keep_them_is_refused(tmp_path):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyz0123456789"]
    vocabulary = {piece: n for n, piece in enumerate(pieces)}
    transformers.NllbTokenizer(vocab=vocabulary, merges=[]).save_pretrained(tmp_path / "base")
    config = transformers.BartConfig(vocab_size=300, **small.BART_SIZES)
    transformers.BartForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    with pytest.raises(UserError, match=r"line 1 has a line break.*cannot write"):
        train(tmp_path, [TARGET] * 4, base_model=tmp_path / "base", val_path=tmp_path / "a.jsonl")
