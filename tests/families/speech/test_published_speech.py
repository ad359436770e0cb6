"""Speech data sets as they are published, and their previews."""

import csv
import io
import json
import shutil
import tracemalloc
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import small
import soundfile
import torch

import trainlib
from trainlib import _preview
from trainlib.core.errors import UserError
from trainlib.data.files import sample_path
from trainlib.families.speech import _parts, _transcripts
from trainlib.families.speech._aligner import Aligner
from trainlib.families.speech._labelling import _clips
from trainlib.families.speech._layouts import Found
from trainlib.families.speech._parts import read_part
from trainlib.families.speech.audio import read_speech
from trainlib.families.speech.codec import MelCodec
from trainlib.families.speech.recordings import read_recordings
from trainlib.recipes.base import first_rows
from trainlib.recipes.catalog import find_recipe
from trainlib.recipes.tts import TTSConfig, TTSRecipe

both = pytest.mark.parametrize("name", ["tts", "voice"])
WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
SPLITS = {"train": range(6), "validation": [6, 7], "test": [8]}


def clip(n):
    return sample_path(f"speech/en/digits_{n}.ogg")


def said(n):
    return WORDS[n] + "."


def by(n):
    return ["ann", "bob"][n % 2]


def put(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    return file


def embedded(numbers):
    return [
        {
            "path": f"/home/publisher/{n}.ogg",
            "audio": {"bytes": clip(n).read_bytes(), "path": f"../{n}.ogg"},
            "transcription": said(n),
            "speaker_id": by(n),
        }
        for n in numbers
    ]


def parquet(file, rows, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), file, **options)
    return file


def hub_parquet(folder):
    for split, numbers in SPLITS.items():
        for shard, start in enumerate(range(0, len(numbers), 3)):
            parquet(folder / f"data/{split}-0000{shard}.parquet", embedded(numbers[start:][:3]))
    files = "".join(f"  - split: {split}\n    path: data/{split}-*\n" for split in SPLITS)
    put(folder / "README.md", f"---\nconfigs:\n- config_name: default\n  data_files:\n{files}---\n")


def saved_to_disk(folder):
    from datasets import Dataset, DatasetDict

    parts = {split: Dataset.from_list(embedded(numbers)) for split, numbers in SPLITS.items()}
    DatasetDict(parts).save_to_disk(folder)


def common_voice(folder):
    tables = SPLITS | {"validated": range(9), "invalidated": [9], "other": [9]}
    for split, numbers in tables.items():
        rows = "".join(f"{by(n)}\t{n}.ogg\t{said(n)}\t2\t\n" for n in numbers)
        file = folder / f"{split.replace('validation', 'dev')}.tsv"
        put(file, "client_id\tpath\tsentence\tup_votes\tage\n" + rows)
    for n in range(10):
        put(folder / f"clips/{n}.ogg", clip(n).read_bytes())
    put(folder / "clip_durations.tsv", "clip\tduration[ms]\n0.ogg\t900\n")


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


def parts(path, began=3, **fields):
    config = replace(TTSConfig.from_preset("smoke", progress=False, **fields), _began=began)
    found = Found.at(path, config)
    return [
        read_part(found, files, 20, 500) for files in (found.data.train, found.data.held) if files
    ]


def rows_of(part):
    return sorted((item.text, item.speaker, item.file.read_bytes()) for item in part.items)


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


def test_common_voice_trains_on_no_rejected_or_test_clip(tmp_path):
    common_voice(tmp_path)
    counts = trainlib.preview("tts", "smoke", data_path=tmp_path, data_split="validated")
    assert (counts["train"], counts["held_out"], counts["in_both"]) == (6, 2, 0)
    for split in ("train", "dev", "test"):
        (tmp_path / f"{split}.tsv").unlink()
    assert list(map(rows_of, parts(tmp_path))) == [expected(range(9))]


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


def test_clips_are_unpacked_once_in_level_memory(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    rows = [
        {"audio": {"bytes": random.bytes(400_000), "path": None}, "text": "a"} for _ in range(100)
    ]
    file = parquet(tmp_path / "a.parquet", rows, row_group_size=5)
    config = TTSConfig.from_preset("smoke", cache_dir=tmp_path / "cache")
    found = Found.at(file, config)
    tracemalloc.start()
    entries = list(found.entries([file], found.data.how))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 15e6 and entries[99].file.read_bytes() == rows[99]["audio"]["bytes"]
    monkeypatch.delattr(_transcripts, "_unpack")
    assert list(found.entries([file], found.data.how)) == entries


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
    assert all(f"a.parquet, {w}" in reason for w, reason in zip(words, part.skipped, strict=True))
    lines = [
        json.dumps({"file_name": str(clip(1)), "text": text}) for text in ("NaN", np.nan, None)
    ]
    [part] = parts(put(tmp_path / "a.jsonl", "\n".join(lines)))
    assert [item.text for item in part.items] == ["NaN"] and "line 2" in part.skipped[0]
    [before] = parts(put(tmp_path / "a.jsonl", "\n".join(lines[:2])), began=2)
    assert [item.text for item in before.items] == ["NaN", "nan"]


@pytest.fixture
def listed(tmp_path):
    """The texts and speakers that a metadata.csv gives."""
    for n in range(4):
        put(tmp_path / f"wavs/c{n}.ogg", clip(n).read_bytes())

    def read(table, **fields):
        put(tmp_path / "metadata.csv", table)
        return [(item.text, item.speaker) for item in parts(tmp_path, **fields)[0].items]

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
    assert listed(line, began=2) == [(line.split("|")[2], "default")]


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
        ('path\tsentence\n"c0"\t"Say ""a"""\n"c1"\t"b\n"c2"\t"c"', ['Say "a"', '"b', "c"]),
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


def odd_file(kind, samples, rate):
    data = io.BytesIO()
    if kind == "gsm":
        soundfile.write(data, samples, rate, "GSM610", format="WAV")
    elif kind == "inverted":
        hiss = np.random.default_rng(0).normal(0, 1e-3, len(samples))
        soundfile.write(data, np.stack([samples, hiss - samples], 1), rate, format="WAV")
    else:
        soundfile.write(data, samples, rate, format="FLAC")
        header = data.getbuffer()  # a stream's has no count of samples, and no checksum
        header[21], header[22:42] = header[21] & 0xF0, bytes(20)
    return data.getvalue()


@pytest.mark.parametrize("kind", ["gsm", "streamed", "inverted"])
def test_odd_sound_files_are_heard_in_training_and_by_transcribe(tmp_path, kind):
    samples = 0.3 * np.sin(2 * np.pi * 440 * np.arange(16_000) / 8000)
    file = put(tmp_path / "a.wav", odd_file(kind, np.pad(samples, 8000), 8000))
    [cut] = _clips([file], set(), 10, show=False)
    for wave in (read_speech(file, 8000), cut.wave):
        power = torch.fft.rfft(wave[1000:9000]).abs().square()
        assert 2 <= len(wave) / 8000 < 2.5 and power[440] > 0.9 * power.sum()
    with pytest.raises(UserError, match=r"lasts .*over 1 s"):
        read_speech(file, 8000, 1)


@both
def test_an_earlier_run_hears_what_it_did_and_shares_no_cache_with_a_new_one(name, tmp_path):
    data = small.recordings(tmp_path / "data")
    for n, kind in ((0, "inverted"), (1, "streamed")):
        put(data / f"{n}.ogg", odd_file(kind, *soundfile.read(clip(n))))
    kind = find_recipe(name)

    def examples(began, cache):
        places = {"data_path": data, "val_path": data, "cache_dir": tmp_path / cache}
        run = tmp_path / f"{cache}-{began}"
        config = kind.config_class.from_preset("smoke", save_dir=run, progress=False, **places)
        config = replace(config, _began=began)
        (run / "assets").mkdir(parents=True)
        kind.prepare(config, run / "assets")
        found = kind(config, run / "assets").data()[0]
        return [found.example(n)[2].tolist() for n in range(len(found))]

    before, now = examples(2, "shared"), examples(3, "shared")
    assert (len(before), len(now)) == (5, 6) and now == examples(3, "own")
    [old], [new] = parts(data, began=2), parts(data)
    assert not torch.allclose(old.items[0]._sound(16_000)[:999], new.items[0]._sound(16_000)[:999])


def test_shards_keep_their_splits_unless_the_run_began_earlier(tmp_path):
    for split, lengths in {"train": range(4, 10), "val": [11, 12], "test": [13]}.items():
        (small.shards(tmp_path / split, lengths) / "shard_00000.pt").rename(
            tmp_path / f"{split}.pt"
        )
    small.train("tts", tmp_path / ".run", data_path=tmp_path, total_steps=1)
    recipe = TTSRecipe.load(tmp_path / ".run")
    assert [part.frames.tolist() for part in recipe.data()] == [[*range(4, 10)], [11, 12]]
    assert len(replace(recipe.config, _began=2)._found().data.train) == 3


def test_linked_folders_are_read_and_clips_left_out_are_listed(tmp_path):
    for folder, n in (("data", 1), ("data", 2), ("elsewhere", 3)):
        put(tmp_path / f"{folder}/{n}.ogg", clip(n).read_bytes())
        put(tmp_path / f"{folder}/{n}.txt", said(n))
    put(tmp_path / "data/4.ogg", clip(4).read_bytes())
    put(tmp_path / "data/5.m4a", b"")
    (tmp_path / "data/more").symlink_to(tmp_path / "elsewhere")
    assert trainlib.preview("tts", "smoke", tmp_path / "out", data_path=tmp_path / "data")[
        "files"
    ] == {
        **dict.fromkeys(["1.ogg", "2.ogg", "more/3.ogg"], "train"),
        "4.ogg": "no transcript in the files that are read",
        "5.m4a": "this recipe reads no .m4a files",
    }
    with pytest.raises(UserError, match=r"has clips, but no transcripts.*transcribe"):
        parts(put(tmp_path / "bare/1.ogg", b"").parent)


def test_other_tables_beside_a_metadata_csv_are_not_read(tmp_path):
    data = small.recordings(tmp_path / "data")
    shutil.copy(data / "metadata.csv", data / "metadata_old.csv")
    put(data / "dev.json", "[1, 2]")
    put(data / "test/unlisted.ogg", clip(9).read_bytes())
    assert [len(part.items) for part in parts(data)] == [6]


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
        sounds = recipe.voice.pronouncer.sounds(train.items[row].text.strip("."))
        assert first == [f"  {train.items[row].text}", f"  {' '.join(sounds)}"]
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
    if layout == "shards":
        for n in range(40):
            small.shards(data / str(n), range(200 + n, 210 + n))
    elif layout == "parquet":
        rows = [
            row | {"transcription": text}
            for row, text in zip(embedded([1]) * 400, texts, strict=True)
        ]
        parquet(data / "a.parquet", rows, use_dictionary=False, compression=None)
    elif layout == "table":
        lines = io.StringIO()
        csv.writer(lines).writerows([("path", "text"), *((clip(1), text) for text in texts)])
        put(data / "metadata.csv", lines.getvalue())
    else:
        for text in texts:
            put(put(data / f"{text}.ogg", clip(1).read_bytes()).with_suffix(".txt"), text)
    monkeypatch.setattr(_preview, "_SAMPLE_BYTES", 20_000)
    monkeypatch.setattr(_parts, "_MOST_CLIPS", 40)
    decoded, real = [], soundfile.SoundFile.read
    monkeypatch.setattr(
        soundfile.SoundFile, "read", lambda *a, **k: decoded.append(1) or real(*a, **k)
    )
    for name in ["tts"] + ["voice"] * (layout != "shards"):
        counts = trainlib.preview(name, "smoke", tmp_path / "out", data_path=data)
        assert counts["sampled"]
        assert counts["train"] + counts["held_out"] == pytest.approx(400, rel=0.1)
    assert len(decoded) < 200
