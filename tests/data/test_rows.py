"""The one reader of rows, and the choice of a data set's files."""

import csv
import gzip
import io
import json
import time
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset, DatasetDict

from trainlib.core.errors import UserError
from trainlib.core.presets import RecipeConfig
from trainlib.data.files import MAX_LINE, Reading, sample_path
from trainlib.data.rows import read_rows
from trainlib.data.sources import find_data, held_out_files
from trainlib.data.text import SUFFIXES

ROWS = [
    {"text": "007", "target": 'a, "b"\nc'},
    {"text": "None", "target": "2024-03-01"},
    {"text": "é ряд", "target": "    x"},
]


def as_bytes(suffix, rows=ROWS):
    out = io.BytesIO()
    if suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), out)
    elif suffix in (".arrow", ".feather"):
        table = pa.Table.from_pylist(rows)
        with (pa.ipc.new_stream if suffix == ".arrow" else pa.ipc.new_file)(
            out, table.schema
        ) as writer:
            writer.write_table(table)
    elif suffix in (".csv", ".tsv"):
        text = io.StringIO()
        writer = csv.DictWriter(
            text, rows[0], delimiter="," if suffix == ".csv" else "\t", quoting=csv.QUOTE_ALL
        )
        writer.writeheader()
        writer.writerows(rows)
        return text.getvalue().encode()
    else:
        return (
            json.dumps(rows, indent=2) if suffix == ".json" else "\n".join(map(json.dumps, rows))
        ).encode()
    return out.getvalue()


def read(file, content, **how):
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    rows = read_rows(file, Reading(**how), [["text", "target"]])
    return [{name: row.text(name) for name in ("text", "target")} for row in rows]


@pytest.mark.parametrize("packed", ["", ".gz"])
@pytest.mark.parametrize(
    "suffix", [".jsonl", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".feather"]
)
def test_every_container_gives_the_same_rows(tmp_path, suffix, packed):
    content = gzip.compress(as_bytes(suffix)) if packed else as_bytes(suffix)
    assert read(tmp_path / f"a{suffix}{packed}", content) == ROWS


@pytest.mark.parametrize("suffix", [".jsonl", ".json"])
def test_json_rows_of_any_size_are_read_across_the_pieces(tmp_path, suffix):
    rows = [{"text": "é" * (n * 997 % 40_000 + 1), "target": f"{n}"} for n in range(200)]
    assert read(tmp_path / f"a{suffix}", as_bytes(suffix, rows)) == rows


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "cp1251"])
def test_another_encoding_is_read_when_named_and_only_then(tmp_path, encoding):
    content = "text,target\nстрока таблицы,ряд\n".encode(encoding)
    assert read(tmp_path / "a.csv", content, encoding=encoding) == [
        {"text": "строка таблицы", "target": "ряд"}
    ]
    with pytest.raises(UserError, match=r"not UTF-8 text\. Set encoding"):
        read(tmp_path / "a.csv", content)


def test_a_stray_quote_in_a_quoted_tsv_is_named_and_the_rest_unquoted(tmp_path, capsys):
    rows = read(tmp_path / "a.tsv", '"text"\t"target"\n"a"\t"say ""b"""\n"c\t"d"\n"e"\t"f"\n')
    assert [list(row.values()) for row in rows] == [["a", 'say "b"'], ['"c', "d"], ["e", "f"]]
    assert "a.tsv, line 3: a quotation mark has no partner" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.json",
            '[\n {"text": "a", "target": "b"},\n {"text": "a",\n  "target": }\n]',
            "line 3: not valid JSON",
        ),
        (
            "a.jsonl",
            '{"text": "a", "target": "b"}\n["a", "b"]',
            "line 2: each row must be one JSON object",
        ),
        ("a.json", '{"data": [], "version": 1}', r"no 'text', only \['data', 'version'\]"),
        (
            "a.parquet",
            as_bytes(".parquet", [{"translation": {"en": "a"}}]),
            r"row 1: .*only \['translation.en'\]",
        ),
        ("a.parquet", as_bytes(".parquet")[:-20], "Cannot read .*a.parquet as parquet"),
        (
            "a.parquet",
            "version https://git-lfs.github.com/spec/v1",
            "Cannot read .*a.parquet as parquet",
        ),
        ("a.jsonl.gz", gzip.compress(as_bytes(".jsonl"))[:-12], "damaged gzip"),
        ("a.csv", b"RIFF\0\0\0\0WAVEfmt \x10\0\0\0", "it is a sound file"),
        ("a.csv", sample_path("speech/en/digits_1.ogg").read_bytes(), "it is a sound file"),
        ("a.xlsx", b"PK\3\4\x14\0", "Office file"),
        (
            "a.parquet",
            as_bytes(".parquet", [{"text": "a" * (MAX_LINE + 1), "target": "b"}]),
            "row 1: longer than",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path / name, content)


@pytest.mark.parametrize(
    ("filler", "message"),
    [(b"a", "longer than"), (b" " * 999 + b"\n", "gzip bomb")],
    ids=["row", "blanks"],
)
def test_a_gzip_bomb_is_refused_quickly(tmp_path, filler, message):
    began, member = time.process_time(), gzip.compress(filler * (10_000_000 // len(filler)))
    with pytest.raises(UserError, match=message):
        read(tmp_path / "a.jsonl.gz", member * 1000)  # 10 GB
    assert time.process_time() - began < 10


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".parquet"])
def test_rows_stream(tmp_path, suffix):
    file = tmp_path / f"a{suffix}"
    file.write_bytes(as_bytes(suffix, [{"text": f"{n} " * 400} for n in range(10_000)]))
    tracemalloc.start()
    try:
        assert sum(len(row.text("text")) for row in read_rows(file, Reading(), [["text"]])) > 19e6
        assert tracemalloc.get_traced_memory()[1] < 3e6
    finally:
        tracemalloc.stop()


def folder_of(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("words")
    return root


def parts(path, **fields):
    data = find_data(path, RecipeConfig(**fields), SUFFIXES)
    return [" ".join(map(data.name_of, part)) for part in (data.train, data.held)]


@pytest.mark.parametrize(
    ("names", "train", "held"),
    [
        ("README.md a.jsonl b.parquet", "a.jsonl b.parquet", ""),
        ("README.md a.txt", "README.md a.txt", ""),
        ("train.csv dev.csv test.csv all.csv", "train.csv", "dev.csv"),
        ("train.jsonl test.jsonl", "train.jsonl", ""),
        ("a.jsonl b.jsonl test.jsonl", "a.jsonl b.jsonl", ""),
        (
            "d/train-00000-of-00001.parquet d/validation-00000-of-00001.parquet",
            "d/train-00000-of-00001.parquet",
            "d/validation-00000-of-00001.parquet",
        ),
        ("wiki.train.txt wiki.valid.txt wiki.test.txt", "wiki.train.txt", "wiki.valid.txt"),
        ("Train/a.txt val/b.txt test/c.txt", "Train/a.txt", "val/b.txt"),
        ("hamlet.txt night_train.txt the_test.txt", "hamlet.txt night_train.txt the_test.txt", ""),
        ("a.txt test.txt", "a.txt test.txt", ""),
    ],
)
def test_a_folders_own_splits_are_respected(tmp_path, names, train, held):
    assert parts(folder_of(tmp_path, *names.split())) == [train, held]


def test_splits_may_be_chosen_and_a_folder_may_be_evaluated_on(tmp_path):
    folder_of(tmp_path, "train_sft-0.jsonl", "test_sft-0.jsonl", "train_gen-0.jsonl")
    assert parts(tmp_path, data_split="train_sft", val_split="test_sft") == [
        "train_sft-0.jsonl",
        "test_sft-0.jsonl",
    ]
    assert held_out_files(tmp_path, RecipeConfig(), SUFFIXES) == (tmp_path / "test_sft-0.jsonl",)
    with pytest.raises(UserError, match="no split called 'trian'"):
        parts(tmp_path, data_split="trian")


def test_what_save_to_disk_wrote_is_read_without_its_caches(tmp_path):
    DatasetDict(train=Dataset.from_list(ROWS), validation=Dataset.from_list(ROWS[:1])).save_to_disk(
        tmp_path
    )
    Dataset.load_from_disk(tmp_path / "train").map(lambda row: {"text": "changed"})
    assert parts(tmp_path) == [
        f"{name}/data-00000-of-00001.arrow" for name in ("train", "validation")
    ]


def test_a_linked_folder_is_read_once_and_a_dead_link_is_listed(tmp_path):
    root = folder_of(tmp_path, "data/a.txt", "more/b.txt") / "data"
    for name, target in {
        "more": "../more",
        "again": "../more",
        "loop": ".",
        "up": "..",
        "c.txt": "gone",
    }.items():
        (root / name).symlink_to(target)
    assert parts(root)[0] == "a.txt again/b.txt"
    assert find_data(root, RecipeConfig(), SUFFIXES).roles()["c.txt"] == "a link that leads nowhere"


CARD = """---
configs:
- config_name: de
  data_files:
  - {split: train, path: de/learn-*}
  - {split: validation, path: de/tune-*}
  - {split: test, path: de/final-*}
- config_name: fr
  data_files: fr/*.jsonl
---
"""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A data set as the Hub's client caches it, with the Hub switched off."""
    repository = tmp_path / "hub/datasets--owner--tales"
    names = (
        "de/learn-0.jsonl",
        "de/learn-1.jsonl",
        "de/tune-0.jsonl",
        "de/final-0.jsonl",
        "fr/a.jsonl",
    )
    (folder_of(repository / "snapshots" / ("a" * 40), *names) / "README.md").write_text(CARD)
    folder_of(repository, "refs/main").joinpath("refs/main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return repository / "snapshots" / ("a" * 40)


def test_a_hub_name_and_its_local_copy_follow_the_card(hub):
    for path in ("owner/tales", hub):
        assert parts(path, data_config="de") == [
            "de/learn-0.jsonl de/learn-1.jsonl",
            "de/tune-0.jsonl",
        ]
        assert parts(path, data_config="de", data_split="test", _sample=1)[0] == "de/final-0.jsonl"
        assert parts(path, data_config="fr") == ["fr/a.jsonl", ""]
        with pytest.raises(UserError, match="Set data_config to one of: de, fr"):
            parts(path)
    with pytest.raises(UserError, match="does not exist here, and cannot be downloaded"):
        parts("owner/other")
