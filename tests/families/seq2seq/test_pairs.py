"""Reading pairs of texts, and extending a tokenizer to write them."""

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from trainlib.core.errors import UserError
from trainlib.core.losses import IGNORE
from trainlib.core.samplers import BucketSampler
from trainlib.data.files import sample_path
from trainlib.data.tokenizers import train_tokenizer
from trainlib.families.seq2seq.pairs import PairFormat, Pairs, read_pairs
from trainlib.families.seq2seq.vocabulary import extend_tokenizer, round_trip, train_unigram

ENGLISH = ["delete the row", "insert a new table", "select the sheet"] * 2
FILES = {
    "a.jsonl": '{"text": "007", "target": "None"}\n{"target": 1.50, "text": "2024-03-01"}\n',
    "a.csv": "text,target\n007,None\n2024-03-01,1.50\n",
    "a.tsv": "text\ttarget\n007\tNone\n2024-03-01\t1.50\n",
    "мои пары (2).csv": "Glossary\n\ntext,target\n007,None\n,\n2024-03-01,1.50\n",
    "A.CSV": "\ufeffTarget;id;Text\r\nNone;1;007\r\n\r\n1.50;2;2024-03-01\r\n",
}


@pytest.fixture(scope="module")
def tokenizer():
    return train_unigram(ENGLISH, 100)


def read(folder, name, content, **options):
    (folder / name).write_bytes(content.encode())
    return read_pairs(folder / name, folder / "cache", **options)


@pytest.mark.parametrize("name", FILES)
def test_every_cell_stays_text(tmp_path, name):
    texts = read(tmp_path, name, FILES[name])
    assert list(texts.column("text")) == ["007", "2024-03-01"]
    assert list(texts.column("target")) == ["None", "1.50"]


def test_columns_may_have_other_names_and_a_changed_file_is_read_again(tmp_path, capsys):
    first = read(tmp_path, "a.csv", "en,ru\nrow,строка\n", columns=("ru", "en"))
    second = read(tmp_path, "a.csv", "en,ru\nrow,ряд\n", columns=("ru", "en"))
    assert [*first.column("text"), *second.column("text")] == ["строка", "ряд"]
    assert first.fingerprint != second.fingerprint
    assert second.table.cache_files  # mapped from disk
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.jsonl", "", "no row with both"),
        ("a.csv", "text,target\nrow,\n", "no row with both"),
        ("a.csv", "source,target\nrow,ряд\n", "columns text, target"),
        ("a.jsonl", '{"text": "a", "target": "b"}\n{"text": "a"', "a.jsonl, line 2"),
    ],
)
def test_bad_files_are_named(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, name, content)


def test_a_huge_line_and_another_encoding_are_refused(tmp_path):
    with pytest.raises(UserError, match="line 2: longer than 1,000,000"):
        read(tmp_path, "a.csv", "text,target\n" + "a" * 2_000_000)
    (tmp_path / "a.csv").write_text("text,target\nrow,ряд\n", encoding="cp1251")
    with pytest.raises(UserError, match=r"a\.csv, line 2: this is not UTF-8"):
        read_pairs(tmp_path / "a.csv", tmp_path / "cache")


def test_a_folder_with_no_rows_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"has no \.jsonl.*It is empty"):
        read_pairs(tmp_path, tmp_path / "cache")


def test_shapes_depend_on_the_bucket_alone_and_grow_with_it(tmp_path, tokenizer):
    lines = [f"{'row ' * (n + 1)},{'table ' * (n % 3 + 1)}\n" for n in range(40)]
    texts = read(tmp_path, "a.csv", "text,target\n" + "".join(lines))
    pairs, shapes = Pairs(texts, tokenizer, PairFormat(max_source_len=30), tmp_path), {}
    sampler = BucketSampler(pairs.buckets(), batch_size=3, spill=True)
    for rows in map(sampler.rows, range(1, 3 * len(sampler) + 1)):
        batch = pairs.batch(rows)
        shape = batch["inputs"].size(1), batch["labels"].size(1)
        assert shapes.setdefault(rows.bucket, shape) == shape
        assert (batch["labels"] != IGNORE).sum() == pairs.targets(rows)
        assert (batch["mask"] == (batch["inputs"] != tokenizer.pad_token_id)).all()
        assert ((batch["inputs"] == tokenizer.eos_token_id).sum(1) == 1).all()
    ladder = np.array([shapes[bucket] for bucket in sorted(shapes)])
    assert (np.diff(ladder, axis=0) >= 0).all() and ladder[-1].tolist() == [30, 4]
    assert pairs.truncated.tolist() == list(range(29, 40))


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


def test_extension_is_repeatable_and_covers_the_sample(tmp_path, tokenizer):
    texts = read_pairs(sample_path("translation/en_ru.jsonl"), tmp_path)
    targets = list(texts.column("target"))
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
