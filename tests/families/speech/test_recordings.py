"""Speech data sets as they are saved and published, and what both recipes make of them."""

import codecs
import csv
import io
import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import small
import soundfile
import torch
from speech_sets import (
    SPLITS,
    by,
    clip,
    common_voice,
    embedded,
    hub_parquet,
    parquet,
    put,
    said,
    tone,
)

import trainlib
from trainlib.core.errors import UserError
from trainlib.core.files import read_json
from trainlib.data.files import sample_path
from trainlib.families.speech.aligner import Aligner
from trainlib.families.speech.audio import read_speech
from trainlib.families.speech.codec import MelCodec
from trainlib.families.speech.recordings import ClipReader, read_recordings
from trainlib.recipes.base import first_rows
from trainlib.recipes.catalog import find_recipe
from trainlib.recipes.tts import TTSConfig, TTSRecipe

both = pytest.mark.parametrize("name", ["tts", "voice"])


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "wavs").mkdir()
    for name in "ab":
        soundfile.write(tmp_path / "wavs" / f"{name}.wav", tone(200, 8000), 8000)
    for stray in (".DS_Store", "._metadata.csv", "wavs/Thumbs.db"):
        (tmp_path / stray).write_bytes(b"\0\xff")
    return tmp_path


def read(folder, table):
    (folder / "metadata.csv").write_bytes(table if isinstance(table, bytes) else table.encode())
    return [(item.file.name, item.text, item.speaker) for item in read_recordings(folder)]


@pytest.mark.parametrize(
    "table",
    [
        'file_name,text\nwavs/a.wav,"""Oui"", café"\nwavs/b.wav,два | 2\n',
        'Text;File Name\n\n"""Oui"",  cafe\u0301";wavs\\a.wav\nдва | 2; wavs/b.wav\n;\n',
        'My clips\n\nfile_name\ttext\nwavs/a.wav\t"Oui", café\nwavs/b.wav\tдва | 2\n',
    ],
)
def test_tables_as_people_save_them(folder, table):
    clean = [("a.wav", '"Oui", café', "default"), ("b.wav", "два | 2", "default")]
    assert read(folder, table) == clean
    assert read(folder, codecs.BOM_UTF8 + table.replace("\n", "\r\n").encode()) == clean


def test_ljspeech_uses_the_spelled_out_text_and_keeps_quotes(folder):
    table = '\ufeffa|"In 1, he|"In one, he\r\n\r\n"b"|"Two."\r\n'
    assert read(folder, table) == [
        ("a.wav", '"In one, he', "default"),
        ("b.wav", "Two.", "default"),
    ]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("file_name,text\nwavs/a.wav,x\nwavs/c.wav,y\n", r"metadata.csv, line 3: .*c\.wav"),
        (
            "file_name,text\nwavs/a.wav,x\n\nwavs/b.wav, \n",
            "metadata.csv, line 4: b.wav has an empty",
        ),
        ("a|x\nc|y\n", r"metadata.csv, line 2: there is no clip .*c\."),
        ("a|x|x|remark\n", "line 1: over 3 cells"),
        ("a|x\nb||\n", "metadata.csv, line 2: b.wav has an empty"),
        ("take,words\nwavs/a.wav,x\n", "columns file_name, text.*'take,words'.*text_column"),
        ("My clips\na|x\n", "first line is 'My clips'"),
        ("file_name,text\nwavs/a.wav,café\n".encode("cp1252"), "line 2: this is not UTF-8"),
        ("a|café\n".encode("utf-16"), "line 1: this is not UTF-8"),
    ],
)
def test_a_bad_row_is_named(folder, table, message):
    with pytest.raises(UserError, match=message):
        read(folder, table)


def test_a_table_with_no_rows_is_refused(folder):
    table = put(folder / "metadata.csv", "file_name,text\n")
    with pytest.raises(UserError, match=r"metadata\.csv is empty"):
        parts(table)


def test_bad_clips_are_skipped_with_reasons_and_a_mended_one_is_noticed(folder):
    soundfile.write(folder / "long.wav", tone(200, 8000, 3), 8000)
    soundfile.write(folder / "quiet.wav", np.zeros(8000), 8000)
    soundfile.write(folder / "empty.wav", np.zeros(0), 8000)
    (folder / "broken.mp3").write_text("not sound")
    rows = "wavs/a.wav,x\nlong.wav,x\nquiet.wav,x\nempty.wav,x\nbroken.mp3,x\nwavs/b.wav,xxxxxx\n"
    read(folder, "file_name,text\n" + rows)
    limits = {"max_seconds": 2, "max_text_len": 5}
    [kept] = parts(folder, **limits)
    assert [item.file for item in kept] == [str(folder / "wavs/a.wav")]
    expected = ["long.wav lasts 3.0 s", "quiet.wav is silent", "empty.wav is silent"]
    expected += ["broken.mp3 is unreadable", "b.wav has a transcript of 6"]
    for line, (reason, words) in enumerate(zip(kept.reasons(), expected, strict=True), 3):
        assert f"line {line}: {words}" in reason
    with pytest.raises(UserError, match=r"Nothing in .* can be used.*a.wav lasts 1.0 s"):
        parts(folder, max_seconds=0.5)
    soundfile.write(folder / "quiet.wav", tone(200, 8000), 8000)
    assert len(parts(folder, **limits)[0]) == 2


def parts(path, **fields):
    """The records for training, and those of the data's own validation split if it has one."""
    config = TTSConfig.from_preset("smoke", data_path=path, progress=False, **fields)
    found, _ = TTSRecipe.find_parts(config)
    return [TTSRecipe.read_files(config, files) for files in (found.files, found.held) if files]


def rows_of(part):
    return sorted((item.text, item.target, Path(item.file).read_bytes()) for item in part)


def saved_to_disk(folder):
    from datasets import Dataset, DatasetDict

    parts = {split: Dataset.from_list(embedded(numbers)) for split, numbers in SPLITS.items()}
    DatasetDict(parts).save_to_disk(folder)


def libritts(folder):
    for split, numbers in zip(
        ("train-clean-100", "dev-clean", "test-other"), SPLITS.values(), strict=True
    ):
        for n in numbers:
            file = put(folder / f"{split}/{by(n)}/12/{by(n)}_12_{n}.ogg", clip(n).read_bytes())
            put(file.with_suffix(".normalized.txt"), said(n) + "\r\n")
            put(file.with_suffix(".original.txt"), str(n))
            put(file.with_name(f"{by(n)}_12.trans.tsv"), f"{file.stem}\t{n}\t{said(n)}\n")
    put(folder / "speakers.tsv", "READER\tGENDER\nann\tF\n")


def table_in_each_folder(folder):
    for split, numbers in SPLITS.items():
        rows = [{"file_name": f"{n}.ogg", "text": said(n), "speaker": by(n)} for n in numbers]
        put(folder / split / "metadata.jsonl", "\n".join(map(json.dumps, rows)))
        for n in numbers:
            put(folder / split / f"{n}.ogg", clip(n).read_bytes())


def one_table_above_the_folders(folder):
    rows = ["file_name,text,speaker"]
    for split, numbers in SPLITS.items():
        for n in numbers:
            put(folder / split / f"{n}.ogg", clip(n).read_bytes())
            rows.append(f"{split}/{n}.ogg,{said(n)},{by(n)}")
    put(folder / "metadata.csv", "\n".join(rows))


def coqui(folder):
    for split in ("train", "validation"):
        rows = "".join(f"wavs/{n}.ogg|{said(n)}|{by(n)}\n" for n in SPLITS[split])
        put(folder / f"metadata_{split}.csv", "audio_file|text|speaker_name\n" + rows)
    for n in range(8):
        put(folder / f"wavs/{n}.ogg", clip(n).read_bytes())
    put(folder / "config.json", '{\n  "language": "en"\n}')


def expected(numbers):
    return sorted((said(n), by(n), clip(n).read_bytes()) for n in numbers)


@pytest.mark.parametrize(
    "write",
    [
        hub_parquet,
        saved_to_disk,
        common_voice,
        libritts,
        table_in_each_folder,
        one_table_above_the_folders,
        coqui,
    ],
)
def test_each_layout_gives_the_same_clips_in_its_own_splits(tmp_path, write):
    write(tmp_path)
    assert list(map(rows_of, parts(tmp_path))) == [expected(range(6)), expected([6, 7])]
    if write is not coqui:
        assert rows_of(parts(tmp_path, val_split="test")[1]) == expected([8])


def test_common_voice_trains_on_no_rejected_or_test_clip(tmp_path):
    common_voice(tmp_path)
    counts = trainlib.preview("tts", "smoke", data_path=tmp_path, data_split="validated")
    assert (counts["train"], counts["held_out"], counts["in_both"]) == (6, 2, 2)
    for split in ("train", "dev", "test"):
        (tmp_path / f"{split}.tsv").unlink()
    assert list(map(rows_of, parts(tmp_path))) == [expected(range(9))]


def test_decoded_samples_bare_bytes_and_paths_in_parquet(tmp_path):
    samples, rate = soundfile.read(shutil.copy(clip(1), tmp_path / "1.ogg"), dtype="float32")
    decoded = {"array": samples.tolist(), "sampling_rate": rate}
    for cell in (decoded, clip(1).read_bytes(), "1.ogg", {"bytes": None, "path": "1.ogg"}):
        [item] = read_recordings(parquet(tmp_path / "a.parquet", [{"audio": cell, "text": "007"}]))
        assert item.text == "007"
        assert torch.equal(read_speech(item.file, 16_000), read_speech(clip(1), 16_000))


def test_other_columns_are_shown_and_can_be_named(tmp_path):
    rows = [
        {"sound": r["audio"], "words": {"en": r["transcription"]}, "who": r["speaker_id"]}
        for r in embedded([1, 2])
    ]
    parquet(tmp_path / "a.parquet", rows)
    put(tmp_path / "b/rows.csv", "sound,words\n1.ogg,one")
    with pytest.raises(UserError, match=r"a\.parquet, row 1: .*'words\.en', 'who'.*text_column"):
        parts(tmp_path)
    with pytest.raises(UserError, match=r"rows\.csv needs .*'sound,words'.*text_column"):
        parts(tmp_path / "b")
    columns = {"audio_column": "sound", "text_column": "words.en"}
    assert rows_of(parts(tmp_path, **columns, speaker_column="who")[0]) == expected([1, 2])
    with pytest.raises(UserError, match="no 'whom'"):
        parts(tmp_path, **columns, speaker_column="whom")


def test_rows_with_no_transcript_or_clip_are_skipped_by_file_and_line(tmp_path):
    rows = embedded(range(4))
    rows[1]["transcription"], rows[2]["audio"], rows[3]["audio"]["bytes"] = None, None, b"junk"
    [part] = parts(parquet(tmp_path / "a.parquet", rows))
    words = ["row 2: 2-1.ogg has no transcript", "row 3: there is no clip", "row 4: 4-3.ogg is unr"]
    assert all(f"a.parquet, {w}" in reason for w, reason in zip(words, part.reasons(), strict=True))
    lines = [
        json.dumps({"file_name": str(clip(1)), "text": text}) for text in ("NaN", np.nan, None)
    ]
    [part] = parts(put(tmp_path / "a.jsonl", "\n".join(lines)))
    assert [item.text for item in part] == ["NaN"] and "line 2" in part.reasons()[0]


@pytest.fixture
def listed(tmp_path):
    """The texts and speakers that a metadata.csv gives."""
    for n in range(4):
        put(tmp_path / f"wavs/c{n}.ogg", clip(n).read_bytes())

    def read(table, **fields):
        put(tmp_path / "metadata.csv", table)
        return [(item.text, item.target) for item in parts(tmp_path, **fields)[0]]

    return read


TALK = [("good morning", "bob"), ("good night", "ann"), ("hello", "bob"), ("see you, then", "ann")]


@pytest.mark.parametrize(
    ("header", "form"),
    [
        ("", "c{0}|{1}|{2}"),
        ("", "c{0}|{2}|{1}"),
        ("", '"c{0}|{2}|{1}"'),
        ("", '"c{0}"|"{1}"|"{2}"'),
        ("audio_file|text|speaker_name\n", "wavs/c{0}.ogg|{1}|{2}"),
        ("My clips, 2025\n\naudio_file|text|speaker\n", "c{0}|{1}|{2}"),
        ("Speaker|Text|ID|remark\n", "{2}|{1}|c{0}|fine"),
    ],
)
def test_a_list_with_speakers(listed, header, form):
    assert listed(header + "\n".join(form.format(n, *row) for n, row in enumerate(TALK))) == TALK


@pytest.mark.parametrize(
    ("line", "text", "speaker"), [("c0|good morning|bob", 2, 3), ("c0|bob|good morning", 3, 2)]
)
def test_a_list_too_short_to_tell_asks_for_its_columns(listed, line, text, speaker):
    with pytest.raises(UserError, match=r"line 1: .*column 2, '.*column 3, '.*text_column"):
        listed(line)
    assert listed(line, text_column=str(text), speaker_column=str(speaker)) == TALK[:1]
    assert listed(line, speaker_column=str(speaker)) == TALK[:1]


@pytest.mark.parametrize(
    ("table", "texts"),
    [
        ("audio_file|text\nwavs/c0.ogg|Hello", ["Hello"]),
        (
            'c0|"In 1469, he|"In fourteen sixty-nine, he\nc1|said "no"|said "no"\nc2|Yes|',
            ['"In fourteen sixty-nine, he', 'said "no"', "Yes"],
        ),
        ("c0|7|seven\nc1|8|eight\nc2|7|seven\nc3|8|eight", ["seven", "eight"] * 2),
        ('"c0|Hi, ""you"""\nc1|Hello', ['Hi, "you"', "Hello"]),
        ('c0|"this | that"', ["this | that"]),
        ('path\tsentence\nc0\t"Say ""a"""\nc1\t"b\nc2\tc', ['Say "a"', '"b', "c"]),
    ],
)
def test_headers_spellings_and_quotation_marks(listed, table, texts):
    assert listed(table) == [(text, "default") for text in texts]


def test_a_table_with_no_header_is_read_by_its_columns_numbers(listed):
    table = "\n".join(f"{speaker}\tc{n}\t{text}" for n, (text, speaker) in enumerate(TALK))
    with pytest.raises(UserError, match="with no header to their numbers"):
        listed(table)
    assert listed(table, speaker_column="1", audio_column="2", text_column="3") == TALK


def test_encoding_reaches_every_text_file(listed, tmp_path):
    for table in ("c0|café", "file_name,text\nwavs/c0.ogg,café"):
        with pytest.raises(UserError, match="Set encoding"):
            listed(table.replace("é", "e").encode("utf-16-le"))
        assert listed(table.encode("utf-16-le"), encoding="utf-16-le") == [("café", "default")]
    (tmp_path / "metadata.csv").unlink()
    for n in range(4):
        put(tmp_path / f"wavs/c{n}.txt", "thé".encode("cp1252"))
    with pytest.raises(UserError, match=r"c0\.txt, line 1: this is not UTF-8"):
        parts(tmp_path)
    words = put(tmp_path / ".words", "thé = tay".encode("cp1252"))
    small.train(
        "voice",
        tmp_path / ".run",
        data_path=tmp_path,
        encoding="cp1252",
        pronunciations=words,
        total_steps=1,
    )
    record = json.loads((tmp_path / ".run/assets/voice.json").read_text("utf-8"))
    assert list(record["pronunciations"].values()) == ["tay"]


def test_linked_folders_are_read_and_clips_left_out_are_listed(tmp_path, capsys):
    for folder, n in (("data", 1), ("data", 2), ("elsewhere", 3)):
        put(tmp_path / f"{folder}/{n}.ogg", clip(n).read_bytes())
        put(tmp_path / f"{folder}/{n}.txt", said(n))
    put(tmp_path / "data/4.ogg", clip(4).read_bytes())
    put(tmp_path / "data/5.m4a", b"")
    (tmp_path / "data/more").symlink_to(tmp_path / "elsewhere")
    counts = trainlib.preview("tts", "smoke", tmp_path / "out", data_path=tmp_path / "data")
    assert counts["train"] + counts["held_out"] == 3
    assert counts["skipped"] == 1 and "4.ogg has no transcript" in capsys.readouterr().out
    assert counts["files"] == {
        **dict.fromkeys(["1.ogg", "2.ogg", "4.ogg", "more/3.ogg"], "train"),
        "5.m4a": "this recipe reads no .m4a files",
    }
    with pytest.raises(UserError, match=r"has no transcript.*transcribe"):
        parts(put(tmp_path / "bare/1.ogg", b"").parent)


def test_other_tables_beside_a_metadata_csv_are_not_read(tmp_path):
    data = small.recordings(tmp_path / "data")
    shutil.copy(data / "metadata.csv", data / "metadata_old.csv")
    put(data / "dev.json", "[1, 2]")
    put(data / "test/unlisted.ogg", clip(9).read_bytes())
    assert [len(part) for part in parts(data)] == [6]


def test_clips_are_unpacked_once_in_level_memory(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    rows = [
        {"audio": {"bytes": random.bytes(400_000), "path": None}, "text": "a"} for _ in range(100)
    ]
    file = parquet(tmp_path / "a.parquet", rows, row_group_size=5)
    read_recordings(parquet(tmp_path / "b.parquet", rows[:1]))  # whatever that imports
    tracemalloc.start()
    items = read_recordings(file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 15e6 and items[99].file.read_bytes() == rows[99]["audio"]["bytes"]
    monkeypatch.delattr(Path, "write_bytes")
    assert read_recordings(file) == items


@pytest.mark.parametrize("array", [[[0.1, 0.2]], ["a"]])
def test_samples_must_be_one_list_of_numbers(tmp_path, array):
    rows = [{"audio": {"array": array, "sampling_rate": 8000}, "text": "a"}]
    with pytest.raises(UserError, match="row 1: a clip's array must be one list"):
        read_recordings(parquet(tmp_path / "a.parquet", rows))


@both
@pytest.mark.parametrize("seed", range(3))
def test_a_clip_with_three_transcripts_stays_on_one_side(name, tmp_path, seed):
    lines = [f"{clip(n)},{start} {said(n)}" for start in ("a", "the", "my") for n in range(10)]
    data = put(tmp_path / "a.csv", "\n".join(["file_name,text", *lines]))
    kind = find_recipe(name)
    fields = {"data_path": data, "val_share": 0.1, "split_seed": seed, "progress": False}
    found = kind.parts(kind.config_class.from_preset("smoke", **fields))
    assert len(found.held) and len(found.train) + len(found.held) == 30
    assert not {one.file for one in found.train} & {one.file for one in found.held}


DOUBT = "Whisper is unsure"


def rows(marked=()):
    return [
        {
            "file_name": str(sample_path(f"speech/en/digits_{n}.ogg")),
            "text": f"one {n}",
            "review": DOUBT * (n in marked),
        }
        for n in range(10)
    ]


def table(file, rows, delimiter=","):
    with file.open("w", encoding="utf-8", newline="") as handle:
        writer = csv.DictWriter(handle, list(rows[0]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    return file


@both
def test_marked_rows_are_left_out_counted_and_listed(name, tmp_path, capsys):
    data = table(tmp_path / "metadata.csv", rows(marked=[1, 4, 7]))
    small.train(name, tmp_path / "run", data_path=data, total_steps=1)
    summary = read_json(tmp_path / "run/summary.json")
    assert (summary["examples_used"], summary["examples_skipped"]) == (6, 3)
    listed = (tmp_path / "run/skipped.txt").read_text("utf-8").splitlines()
    assert [line.partition(":")[0][-6:] for line in listed] == ["line 3", "line 6", "line 9"]
    assert all(DOUBT in line for line in listed) and DOUBT in capsys.readouterr().out


@both
@pytest.mark.parametrize("form", ["csv", "bars", "parquet"])
def test_preview_counts_the_marks_until_they_are_emptied(name, form, tmp_path, capsys):
    for marked in ([1, 4, 7], [4], []):
        if form == "parquet":
            pq.write_table(pa.Table.from_pylist(rows(marked)), data := tmp_path / "a.parquet")
        else:
            data = table(tmp_path / "a.csv", rows(marked), "|" if form == "bars" else ",")
        trainlib.preview(name, "smoke", data_path=data, progress=False)
        printed = capsys.readouterr().out
        assert f"skipped: {len(marked)};" in printed and printed.count(DOUBT) == len(marked)


def test_a_column_called_review_may_be_the_transcript(tmp_path, capsys):
    data = table(tmp_path / "a.csv", rows(marked=range(10)))
    with pytest.raises(UserError, match="empty its review cell"):
        trainlib.preview("tts", "smoke", data_path=data)
    trainlib.preview("tts", "smoke", data_path=data, text_column="review")
    assert "skipped: 0;" in capsys.readouterr().out


@both
def test_eval_counts_what_it_leaves_out_and_says_why(name, trained, tmp_path, capsys):
    run = trained(name)[1]
    wordy = [row | {"text": "one " * 200} for row in rows()[:4]]
    data = table(tmp_path / "a.csv", rows(marked=[0])[:6] + wordy)
    for _ in ("encoding", "from the cache"):
        capsys.readouterr()
        found = trainlib.evaluate(run, data, device="cpu")
        printed = capsys.readouterr().out
        assert (found["examples"], found["examples_skipped"]) == (5, 5) and "Skipped 5" in printed
        assert {"tts": "over max_text_len", "voice": "too short for its"}[name] in printed


def test_transcripts_that_are_not_english_stop_a_voice_with_no_language(tmp_path, capsys):
    italian = [item for item in read_recordings(sample_path("speech")) if item.speaker == "it"]
    some = [{"file_name": item.file, "text": item.text} for item in italian[-30:]]
    data = table(tmp_path / "a.csv", some)
    with pytest.raises(UserError, match=r"not in the English dictionary.*Set language"):
        small.train("voice", tmp_path / "run", data_path=data)
    trainlib.preview("voice", "smoke", data_path=data, language="en")
    assert "dictionary" not in capsys.readouterr().out


def test_a_hub_name_is_read_from_the_hubs_cache(tmp_path, monkeypatch):
    from huggingface_hub import constants

    repo = tmp_path / "datasets--someone--digits"
    hub_parquet(repo / "snapshots" / ("a" * 40))
    put(repo / "refs/main", "a" * 40)
    for number, file in enumerate(list(repo.rglob("*.parquet"))):
        blob = put(repo / f"blobs/{number}", file.read_bytes())
        file.unlink()
        file.symlink_to(blob)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert list(map(rows_of, parts("someone/digits"))) == [expected(range(6)), expected([6, 7])]
    small.train("tts", tmp_path / "run", data_path="someone/digits", total_steps=1)
    assert trainlib.evaluate(tmp_path / "run", "someone/digits") == trainlib.evaluate(
        tmp_path / "run"
    )
    assert (
        trainlib.preview("voice", "smoke", tmp_path / "out", data_path="someone/digits")["train"]
        == 6
    )


@both
def test_a_run_holds_out_the_folders_split_and_its_card_says_so(name, tmp_path, capsys):
    common_voice(data := tmp_path / "data")
    hub_parquet(other := tmp_path / "other")
    small.train(name, run := tmp_path / "run", data_path=data, total_steps=1)
    assert capsys.readouterr().out.count("Files left out") == 1
    assert [len(part) for part in find_recipe(name).load(run).data()] == [6, 2]
    card = (run / "export/README.md").read_text()
    assert "dev.tsv" in card and "val_share" not in card
    assert (
        trainlib.evaluate(run, other)
        == trainlib.evaluate(run, data / "dev.tsv")
        == trainlib.evaluate(run)
    )
    assert small.generate(name, run, data / "clips/8.ogg") != 0


def test_a_voice_holds_out_a_share_if_the_splits_speakers_are_others(tmp_path, capsys):
    parquet(tmp_path / "data/train.parquet", embedded(range(8)))
    parquet(
        tmp_path / "data/dev.parquet", [row | {"speaker_id": "eve"} for row in embedded([8, 9])]
    )
    small.train("voice", tmp_path / "run", data_path=tmp_path / "data", total_steps=1)
    assert "dev.parquet (none of its speakers is in training)" in capsys.readouterr().out
    assert [len(part) for part in find_recipe("voice").load(tmp_path / "run").data()] == [7, 1]


def test_shards_keep_their_splits(tmp_path):
    for split, lengths in {"train": range(4, 10), "val": [11, 12], "test": [13]}.items():
        (small.shards(tmp_path / split, lengths) / "shard_00000.pt").rename(
            tmp_path / f"{split}.pt"
        )
    small.train("tts", tmp_path / ".run", data_path=tmp_path, total_steps=1)
    recipe = TTSRecipe.load(tmp_path / ".run")
    assert [part.frames.tolist() for part in recipe.data()] == [[*range(4, 10)], [11, 12]]


def untidy(folder):
    """With a repeat, a silent clip, a null and a text that English cannot say."""
    silence = io.BytesIO()
    soundfile.write(silence, np.zeros(800), 8000, format="WAV")
    rows = embedded([*range(10), 0, 4, 5, 1, 2, 3])
    rows[-1]["audio"]["bytes"], rows[-2]["transcription"] = silence.getvalue(), None
    rows[-3]["transcription"] = "один два"
    return parquet(folder / "a.parquet", rows)


@pytest.mark.parametrize(
    ("name", "write", "fields"),
    [
        ("tts", untidy, {}),
        ("tts", untidy, {"joined_examples": 50, "max_joined_words": 3}),
        (
            "tts",
            lambda folder: small.shards(folder, [*range(4, 20), 4, 5, 6, 7, 8]),
            {"max_frames": 17},
        ),
        ("voice", untidy, {}),
    ],
)
def test_a_preview_fits_nothing_and_counts_as_a_run_does(tmp_path, name, write, fields, capsys):
    fields = fields | {"data_path": write(tmp_path / "data"), "val_share": 0.2, "epochs": 2}
    fields |= {"save_dir": tmp_path / "run", "batch_size": 4, "progress": False, "preview_every": 0}
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(MelCodec, "fit")
        patch.delattr(Aligner, "fit")
        counts, shown = (
            trainlib.preview(name, "smoke", tmp_path / "out", **fields),
            capsys.readouterr().out,
        )
    assert not (tmp_path / "run").exists() and not counts["sampled"]
    summary = trainlib.train(name, "smoke", device="cpu", **fields)
    recipe = find_recipe(name).load(tmp_path / "run")
    train, held = recipe.data()
    assert (counts["train"], counts["held_out"]) == (len(train), len(held))
    assert counts["updates"] == summary["step"] and counts["repeated"] + counts["in_both"] > 0
    assert counts["skipped"] == len((tmp_path / "run/skipped.txt").read_text().splitlines()) > 0
    row = first_rows(train, recipe.config)[0].indices[0]
    first = shown.split("From the first batch")[1].splitlines()[1:3]
    if name == "voice":
        sounds = recipe.voice.pronouncer.sounds(train.clips[row].text.strip("."))
        assert first == [f"  {train.clips[row].text}", f"  {' '.join(sounds)}"]
        assert soundfile.info(counts["media"][0]).frames // 160 + 1 == train.lengths[row]
    elif alphabet := recipe.synthesizer.front_end.alphabet:
        assert first[0].strip() == alphabet.decode(train.example(row)[0])
        assert soundfile.info(counts["media"][0]).frames / 640 == pytest.approx(
            train.frames[row], abs=3
        )
    else:
        assert str(train.example(row)[2][0].tolist()) in first[1]


@pytest.mark.parametrize("layout", ["parquet", "table", "beside", "shards"])
def test_a_large_set_is_previewed_from_a_sample(tmp_path, layout, monkeypatch):
    data, texts = tmp_path / "data", [f"one {n:03}" for n in range(400)]

    def own(text):
        """A sound of its own, since copies of one would all stay on one side."""
        file = io.BytesIO()
        soundfile.write(file, tone(200 + int(text[-3:]), 4000, 0.9), 4000, format="WAV")
        return file.getvalue()

    if layout == "shards":
        for n in range(40):
            small.shards(data / str(n), range(200 + n, 210 + n))
    elif layout == "parquet":
        rows = [{"audio": own(text), "text": text} for text in texts]
        parquet(data / "a.parquet", rows, use_dictionary=False, compression=None)
    elif layout == "table":
        lines = io.StringIO()
        csv.writer(lines).writerows(
            [("path", "text"), *((put(data / f"{text}.wav", own(text)), text) for text in texts)]
        )
        put(data / "metadata.csv", lines.getvalue())
    else:
        for text in texts:
            put(put(data / f"{text}.wav", own(text)).with_suffix(".txt"), text)
    monkeypatch.setattr(ClipReader, "sample_bytes", 40_000)
    decoded, real = [], soundfile.SoundFile.read
    monkeypatch.setattr(
        soundfile.SoundFile, "read", lambda *a, **k: decoded.append(1) or real(*a, **k)
    )
    for name in ["tts"] + ["voice"] * (layout != "shards"):
        counts = trainlib.preview(name, "smoke", tmp_path / "out", data_path=data)
        assert counts["sampled"]
        assert counts["train"] + counts["held_out"] == pytest.approx(400, rel=0.1)
    assert len(decoded) < 200
