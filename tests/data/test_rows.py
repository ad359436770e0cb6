"""The one reader of rows."""

import gzip
import time
import tracemalloc

import pytest
from tables import as_bytes

from trainlib.core.errors import UserError
from trainlib.data.files import MAX_LINE, Reading, sample_path
from trainlib.data.rows import read_rows

ROWS = [
    {"text": "007", "target": 'a, "b"\nc'},
    {"text": "None", "target": "2024-03-01"},
    {"text": "é ряд", "target": "    x"},
]


def read(file, content, **how):
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    rows = read_rows(file, Reading(**how), [["text", "target"]])
    return [{name: row.text(name) for name in ("text", "target")} for row in rows]


@pytest.mark.parametrize("packed", ["", ".gz"])
@pytest.mark.parametrize(
    "suffix", [".jsonl", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".feather"]
)
def test_every_container_gives_the_same_rows(tmp_path, suffix, packed):
    content = gzip.compress(as_bytes(suffix, ROWS)) if packed else as_bytes(suffix, ROWS)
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


def test_a_stray_quote_in_a_quoted_tsv_stays_and_the_rest_is_unquoted(tmp_path):
    rows = read(tmp_path / "a.tsv", '"text"\t"target"\n"a"\t"say ""b"""\n"c\t"d"\n"e"\t"f"\n')
    assert [list(row.values()) for row in rows] == [["a", 'say "b"'], ['"c', "d"], ["e", "f"]]


def test_doubled_marks_show_that_a_tsv_with_a_stray_one_is_a_spreadsheets(tmp_path):
    rows = read(tmp_path / "a.tsv", 'text\ttarget\n"a, b"\t"say ""c"""\n"half\td\ne\t"f, g"\n')
    assert [list(row.values()) for row in rows] == [
        ["a, b", 'say "c"'],
        ['"half', "d"],
        ["e", "f, g"],
    ]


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
        ("a.parquet", as_bytes(".parquet", ROWS)[:-20], "Cannot read .*a.parquet as parquet"),
        (
            "a.parquet",
            "version https://git-lfs.github.com/spec/v1",
            "Cannot read .*a.parquet as parquet",
        ),
        ("a.jsonl.gz", gzip.compress(as_bytes(".jsonl", ROWS))[:-12], "damaged gzip"),
        ("a.csv", b"RIFF\0\0\0\0WAVEfmt \x10\0\0\0", "not UTF-8 text"),
        ("a.csv", sample_path("speech/en/digits_1.ogg").read_bytes(), "not UTF-8 text"),
        ("a.xlsx", b"PK\3\4\x14\0", 'spreadsheet saved as "CSV UTF-8"'),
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


TYPED = [{"text": "007", "target": 'a, "b"'}, {"text": "None", "target": "2024-03-01"}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,target\n007,"a, ""b"""\nNone,2024-03-01\n'),
        ("a.CSV", '\ufeffTarget; Text\r\n\r\n"a, ""b""";007\r\n;\r\n2024-03-01;None'),
        ("a.csv", 'My pairs,\n\ntext,target,\n007, "a, ""b""",\nNone,2024-03-01,\n'),
        ("a.tsv", 'text\ttarget\n007\ta, "b"\nNone\t2024-03-01\n'),
        (
            "a.jsonl",
            '{"text": "007", "target": "a, \\"b\\""}\n\n{"Text": "None", "target": "2024-03-01"}',
        ),
    ],
)
def test_tables_as_people_save_them(tmp_path, name, content):
    assert read(tmp_path / name, content) == TYPED


def test_quotation_marks_in_a_plain_tsv_stay_text(tmp_path):
    found = read(tmp_path / "a.tsv", 'text\ttarget\n"Go," he said\t"Va\nb\tc"\n')
    rows = [list(row.values()) for row in found]
    assert rows == [['"Go," he said', '"Va'], ["b", 'c"']]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"text,target\na,b\nc,d,e\n", "line 3: 3 cells"),
        ("a.csv", b'text,target\na,"b\nc,d\n', "line 2"),
        ("a.csv", b"en,ru\na,b\n", "needs a header.*'en,ru'"),
        ("a.csv", b"", "is empty"),
        ("a.csv", b"text,target\na,caf\xe9\n", "line 2.*UTF-8"),
        ("a.jsonl", b'{"text": "a"}', "line 1: no 'target'"),
        ("a.jsonl", b'\n{"text": "a",\n', "line 2: not valid JSON"),
        pytest.param("a.jsonl", b"x" * 1_000_001, "line 1: longer than", id="long"),
    ],
)
def test_a_bad_table_is_named_with_its_line(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path / name, content)


@pytest.mark.parametrize("delimiter", ",;\t")
def test_an_indent_is_kept_with_or_without_quotation_marks(tmp_path, delimiter):
    lines = ["text,target", "a,    return 1", 'b,"    return 1"', 'c,     "d"', "    e, f"]
    rows = read(tmp_path / "a.csv", "\n".join(lines).replace(",", delimiter))
    wanted = [["a", "    return 1"], ["b", "    return 1"], ["c", "d"], ["    e", "f"]]
    assert [list(row.values()) for row in rows] == wanted


def test_each_row_says_which_layout_it_has_and_has_a_place_of_its_own(tmp_path):
    (tmp_path / "a.json").write_text('[{"a": 1, "b": 2}, {"b": 3}, {"a": null, "b": 4}]')
    rows = list(read_rows(tmp_path / "a.json", Reading(), [["a"], ["b"]]))
    assert [row.text(*row.layout) for row in rows] == ["1", "3", "4"]
    assert len({row.place for row in rows}) == 3
