"""Extending a tokenizer to write another alphabet."""

import pytest
from text_pairs import read_pairs
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from trainlib.data.files import sample_path
from trainlib.data.tokenizers import train_tokenizer
from trainlib.families.seq2seq.pairs import PairFormat
from trainlib.families.seq2seq.vocabulary import extend_tokenizer, round_trip, train_unigram

ENGLISH = ["delete the row", "insert a new table", "select the sheet"] * 2


@pytest.fixture(scope="module")
def tokenizer():
    return train_unigram(ENGLISH, 100)


@pytest.mark.parametrize(
    "text",
    [
        "3.14, кто-то {a}\nи всё",
        "Καλημέρα κόσμε",
        "删除这一行",
        "مرحبا",
        "Mātra 🙂",
        "a </s> <pad>",
    ],
)
def test_any_alphabet_makes_the_round_trip(tokenizer, text):
    assert round_trip(tokenizer, [text]).changed == 1
    extended = extend_tokenizer(tokenizer, [*ENGLISH, text, text])
    trip = round_trip(extended, [*ENGLISH, text])
    assert (trip.changed, trip.unknown) == (0, 0)
    assert tokenizer.get_vocab().items() < extended.get_vocab().items()
    assert extended(ENGLISH).input_ids == tokenizer(ENGLISH).input_ids
    [ids], _ = PairFormat().targets(extended, [text])
    assert ids.index(extended.eos_token_id) == len(ids) - 1


def test_held_out_text_gives_characters_but_no_word_pieces(tokenizer):
    extended = extend_tokenizer(tokenizer, ["строка"] * 5, also=["ёжик"] * 5)
    assert extended.tokenize("строка") == ["▁строка"]
    assert extended.tokenize("ёжик") == ["▁", *"ёжик"]
    assert round_trip(extended, ["СТРОКА"]).changed == 0


def test_extension_is_repeatable_and_covers_the_sample(tokenizer):
    targets = [one.target for one in read_pairs(sample_path("translation/en_ru.jsonl"))]
    first, second = (extend_tokenizer(tokenizer, targets, 1000) for _ in range(2))
    assert first.backend_tokenizer.to_str() == second.backend_tokenizer.to_str()
    assert round_trip(first, targets).changed == 0


def test_a_tokenizer_that_lacks_nothing_is_left_alone(tokenizer):
    from transformers import ByT5Tokenizer

    assert extend_tokenizer(tokenizer, ["select a row"]) is tokenizer
    for bytewise in (train_tokenizer(ENGLISH, 300), ByT5Tokenizer()):
        assert extend_tokenizer(bytewise, ["строка"]) is bytewise
        assert round_trip(bytewise, ["строка"]).changed == 0


@pytest.mark.parametrize("kind", ["BPE", "WordPiece"])
def test_other_kinds_of_tokenizer_get_the_missing_characters(kind):
    from transformers import PreTrainedTokenizerFast

    vocabulary = {"<unk>": 0, "▁": 1, "a": 2, "##a": 3}
    if kind == "BPE":
        backend = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    else:
        backend = Tokenizer(models.WordPiece(vocabulary, unk_token="<unk>"))
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        backend.decoder = decoders.WordPiece()
    old = PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", pad_token="<pad>")
    extended = extend_tokenizer(old, ["aa ряд"])
    assert round_trip(extended, ["aa ряд"]).changed == 0
    assert old.get_vocab().items() < extended.get_vocab().items()
