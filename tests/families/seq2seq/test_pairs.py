"""Reading pairs of texts, and making batches of them."""

import json

import numpy as np
import pytest
import small
from tables import as_bytes
from text_pairs import read_pairs

from trainlib.core.errors import UserError
from trainlib.core.samplers import BucketSampler
from trainlib.core.task import IGNORE
from trainlib.families.seq2seq.pairs import PairFormat, Pairs
from trainlib.families.seq2seq.vocabulary import train_unigram
from trainlib.recipes.seq2seq import Seq2SeqRecipe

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
    return read_pairs(folder / name, **options)


@pytest.mark.parametrize("name", FILES)
def test_every_cell_stays_text(tmp_path, name):
    texts = read(tmp_path, name, FILES[name])
    assert [one.text for one in texts] == ["007", "2024-03-01"]
    assert [one.target for one in texts] == ["None", "1.50"]


def test_columns_may_have_other_names_and_a_changed_file_is_read_again(tmp_path, capsys):
    first = read(tmp_path, "a.csv", "en,ru\nrow,строка\n", text_column="ru", target_column="en")
    second = read(tmp_path, "a.csv", "en,ru\nrow,ряд\n", text_column="ru", target_column="en")
    assert [one.text for one in (*first, *second)] == ["строка", "ряд"]
    assert first.fingerprint != second.fingerprint
    assert isinstance(second.store.flat.base, np.memmap)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.jsonl", "", "a.jsonl is empty"),
        ("a.csv", "text,target\nrow,\n", "Nothing in .* can be used.*line 2: no target"),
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
        read_pairs(tmp_path / "a.csv")


def test_a_folder_with_no_rows_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"has no \.jsonl.*It is empty"):
        read_pairs(tmp_path)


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


def write(file, content):
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return file


PAIRS = [(f"Go {n}.", f"Va {n} !") for n in range(20)]


NESTED = [{"translation": {"en": a, "fr": b}} for a, b in PAIRS]


TSV = "".join(f"{a}\t{b}\n" for a, b in PAIRS)


BY_NAME = {"text_column": "translation.en", "target_column": "translation.fr"}


def pairs(path, **fields):
    return sorted((one.text, one.target) for one in read_pairs(path, **fields))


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
        val_path=write(tmp_path / "val.csv", "text,target\nHi.,Salut."),
        extend_vocabulary=False,
    )
    assert (tmp_path / "run/skipped.txt").read_text() == "1.jsonl, line 12: no target\n"
    assert "1.jsonl, line 11 has a line break" in capsys.readouterr().out


def test_a_second_pair_of_files_is_held_out_and_serves_no_other_file(tmp_path):
    fields = {
        "data_path": write(tmp_path / "a.en", "Go.\nHi."),
        "target_path": write(tmp_path / "a.fr", "Va !\nSalut."),
        "val_path": write(tmp_path / "b.en", "Run!"),
        "val_target_path": write(tmp_path / "b.fr", "Cours !"),
    }
    small.train("seq2seq", tmp_path / "run", total_steps=1, **fields)
    recipe = Seq2SeqRecipe.load(tmp_path / "run", device="cpu")
    assert [(one.text, one.target) for one in recipe.to_judge(None)[0]] == [("Run!", "Cours !")]
    other = write(tmp_path / "c.csv", "text,target\nWow!,Ça alors !")
    assert [one.target for one in recipe.to_judge(other)[0]] == ["Ça alors !"]
    with pytest.raises(UserError, match="val_target_path needs a val_path"):
        pairs(other, val_target_path=fields["val_target_path"])


@pytest.mark.parametrize(
    ("row", "columns", "text"),
    [
        ({"text": "a", "input": "b", "Context": "c", "target": "d"}, {}, "a\n\nb\n\nc"),
        ({"text": "a", "context": None, "target": "d"}, {}, "a"),
        ({"context": "a", "target": "d"}, {"text_column": "context"}, "a"),
        ({"text": "a", "context": "d"}, {"target_column": "context"}, "a"),
        ({"input": {"en": "a"}, "target": "d"}, {"text_column": "input.en"}, "a"),
    ],
)
def test_a_passage_follows_the_text_unless_it_is_a_side_itself(tmp_path, row, columns, text):
    assert pairs(write(tmp_path / "a.jsonl", json.dumps(row)), **columns) == [(text, "d")]
