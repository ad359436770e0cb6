"""Audio files, tables of recordings, shards and the batches made from them."""

import codecs
import pickle
import tracemalloc

import numpy as np
import pytest
import soundfile
import torch

from trainlib.core.errors import UserError
from trainlib.core.losses import IGNORE
from trainlib.core.samplers import BucketSampler
from trainlib.families.speech.audio import _read_audio
from trainlib.families.speech.model import SpeechShape
from trainlib.families.speech.recordings import (
    Alphabet,
    read_recordings,
    sample_recordings,
    usable_recordings,
)
from trainlib.families.speech.shards import Shards, write_shards
from trainlib.families.speech.utterances import Utterances, join_words


def tone(hertz, rate, seconds=1.0):
    return 0.3 * np.sin(2 * np.pi * hertz * np.arange(int(rate * seconds)) / rate)


@pytest.mark.parametrize("suffix", ["wav", "FLAC", "ogg", "mp3"])
@pytest.mark.parametrize("rate", [8000, 22050, 48000])
def test_any_file_becomes_mono_with_its_duration_and_pitch(tmp_path, rate, suffix):
    file = tmp_path / f"тон 1.{suffix}"
    soundfile.write(file, np.stack([np.zeros(rate), tone(440, rate)], 1), rate)
    wave = _read_audio(file, 16_000)
    assert wave.shape == (16_000,)
    assert torch.fft.rfft(wave).abs().argmax() == 440
    assert wave.std() == pytest.approx(0.15 / 2**0.5, rel=0.1)


def test_a_long_clip_is_refused_by_its_header(tmp_path, monkeypatch):
    soundfile.write(tmp_path / "long.flac", np.zeros(601 * 1000), 1000)
    monkeypatch.delattr(soundfile.SoundFile, "read")
    with pytest.raises(UserError, match=r"long\.flac lasts 601\.0 s, over 600 s"):
        _read_audio(tmp_path / "long.flac")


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
        ("a|x\nc|y\n", r"metadata.csv, line 2: .*c\.wav"),
        ("a|x|x|remark\n", "line 1: over three cells"),
        ("a|x\nb||\n", "metadata.csv, line 2: b.wav has an empty"),
        ("take,words\nwavs/a.wav,x\n", "columns file_name, text.*'take,words'.*text_column"),
        ("file_name,text\n", "lists no recordings"),
        ("My clips\na|x\n", "first line is 'My clips'"),
        ("file_name,text\nwavs/a.wav,café\n".encode("cp1252"), "line 2: this is not UTF-8"),
        ("a|café\n".encode("utf-16"), "line 1: this is not UTF-8"),
    ],
)
def test_a_bad_row_is_named(folder, table, message):
    with pytest.raises(UserError, match=message):
        read(folder, table)


def test_bad_clips_are_skipped_with_reasons_and_a_mended_one_is_noticed(folder):
    soundfile.write(folder / "long.wav", tone(200, 8000, 3), 8000)
    soundfile.write(folder / "quiet.wav", np.zeros(8000), 8000)
    soundfile.write(folder / "empty.wav", np.zeros(0), 8000)
    (folder / "broken.mp3").write_text("not sound")
    rows = "wavs/a.wav,x\nlong.wav,x\nquiet.wav,x\nempty.wav,x\nbroken.mp3,x\nwavs/b.wav,xxxxxx\n"
    read(folder, "file_name,text\n" + rows)
    items = read_recordings(folder)
    kept, reasons = usable_recordings(items, 2.0, 5, folder / "cache")
    assert kept == items[:1]
    expected = ["long.wav lasts 3.0 s", "quiet.wav is silent", "empty.wav is silent"]
    expected += ["broken.mp3 is unreadable", "b.wav has a transcript of 6"]
    for line, (reason, words) in enumerate(zip(reasons, expected, strict=True), 3):
        assert f"line {line}: {words}" in reason
    with pytest.raises(UserError, match="None of the 5 clips"):
        usable_recordings(items[1:], 2.0, 5, folder / "cache")
    soundfile.write(folder / "quiet.wav", tone(200, 8000), 8000)
    assert len(usable_recordings(items, 2.0, 5, folder / "cache")[0]) == 2


def test_the_alphabet_is_the_datas_own():
    text = "3.14, кто-то {a} 你好 ß"
    alphabet = Alphabet().extended([text])
    assert alphabet.decode(alphabet.encode(text)) == text
    assert alphabet.encode("КТО") == alphabet.encode("кто")
    assert alphabet.extended(["0z"]).encode(text) == alphabet.encode(text)


def row(frames=5, **changes):
    codes, ids = torch.arange(frames) % 7, torch.arange(1 + frames // 3) % 4
    return {"text_ids": ids, "audio_codes": codes, "speaker_emb": torch.ones(3)} | changes


@pytest.mark.parametrize(
    "kind", [torch.uint8, torch.int16, torch.uint32, torch.float16, torch.bfloat16, torch.float64]
)
def test_shards_of_any_width(tmp_path, kind):
    torch.save([{key: value.to(kind) for key, value in row().items()}], tmp_path / "a.PT")
    shards = Shards(tmp_path, tmp_path / "cache")
    assert shards.codes(0).tolist() == [[0, 1, 2, 3, 4]] and shards.text(0).tolist() == [0, 1]
    sizes = shards.text_vocab_size, shards.n_codebooks, shards.codebook_size, shards.speaker_dim
    assert sizes == (2, 1, 5, 3)


def test_large_ids_and_several_codebooks_read_back(tmp_path):
    codes = torch.tensor([[70_000, 1, 2], [3, 4, 5]])
    write_shards([row(audio_codes=codes[None]), row(audio_codes=codes.flip(1))], tmp_path, size=1)
    shards = Shards(tmp_path, tmp_path / "cache")
    assert shards.codes(0).tolist() == codes.tolist()
    assert shards.codes(1).tolist() == codes.flip(1).tolist()


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"text_ids": torch.ones(2), "audio_codes": torch.ones(2)}, "no 'speaker_emb'"),
        (row(audio_codes=torch.tensor([1, -1])), "audio_codes has -1, out of range"),
        (row(audio_codes=torch.tensor([1.5])), "audio_codes has 1.5"),
        (row(audio_codes=torch.tensor([8])), "audio_codes has 8, out of range for codebook_size 8"),
        (row(text_ids=torch.tensor([4])), "text_ids has 4, out of range for text_vocab_size 4"),
        (row(text_ids=torch.zeros(0)), "text_ids is empty"),
        (row(text_ids="hello"), "text_ids must be a tensor"),
        (row(audio_codes=torch.ones(5, 2)), "5 codebooks"),
        (row(speaker_emb=torch.full((3,), torch.nan)), "speaker_emb has nan"),
    ],
)
def test_a_bad_shard_row_is_named(tmp_path, bad, message):
    torch.save([row()], tmp_path / "a.pt")
    torch.save([row(), row(), bad], tmp_path / "b.pt")
    with pytest.raises(UserError, match=rf"b\.pt, row 3 \(index 2\): {message}"):
        Shards(tmp_path, tmp_path / "cache").check(4, 1, 8, 3)


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_shard_is_never_unpickled_freely(tmp_path):
    torch.save([Marker(tmp_path / "ran")], tmp_path / "a.pt", pickle_module=pickle)
    with pytest.raises(UserError, match=r"a\.pt is damaged, or holds more than tensors"):
        Shards(tmp_path, tmp_path / "cache")
    assert not (tmp_path / "ran").exists()


def test_shards_are_converted_once_in_level_memory(tmp_path, monkeypatch):
    write_shards((row(20_000) for _ in range(200)), tmp_path, size=10)  # 16 MB of codes
    tracemalloc.start()
    Shards(tmp_path, tmp_path / "cache")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3e6
    monkeypatch.delattr(torch, "load")
    assert Shards(tmp_path, tmp_path / "cache").codes(199).shape == (1, 20_000)


def test_batches_are_grouped_by_length_and_only_codes_and_ends_are_targets(tmp_path):
    lengths = np.random.default_rng(0).integers(1, 200, 160)
    write_shards(
        [row(audio_codes=torch.ones(3, n), text_ids=torch.zeros(n)) for n in lengths], tmp_path
    )
    shape = SpeechShape(4, 3, 8, 3, 8, 1, 8, 1, 1)
    examples = Utterances(Shards(tmp_path, tmp_path / "cache"), np.arange(160), shape)
    sampler, padded, shapes = BucketSampler(examples.buckets(), 8, spill=True), 0, {}
    for step in range(1, len(sampler) + 1):
        rows = sampler.rows(step)
        batch = examples.batch(rows)
        labels, own = batch["labels"], lengths[rows.indices].tolist()
        assert (labels == 1).sum((1, 2)).tolist() == [3 * n for n in own]
        assert (labels == shape.end).sum((1, 2)).tolist() == [1] * 8
        assert (labels != IGNORE).sum() == examples.targets(rows)
        assert (batch["text"] == 0).sum(1).tolist() == own
        assert shapes.setdefault(rows.bucket, batch["text"].shape) == batch["text"].shape
        padded += labels[..., 0].numel()
    assert padded < 1.35 * lengths.sum()


def test_held_out_strings_are_never_trained_on_in_either_spelling():
    clips = sample_recordings(only_digits=True)
    train, held = join_words(clips, 3000, 3, 0.05, seed=0)
    heard, unheard = (
        {tuple(clips[n].file for n in string if n >= 0) for string in part}
        for part in (train, held)
    )
    assert not heard & unheard
    assert {len(string) for string in unheard} == {1, 2, 3}
    assert set(train.ravel()) == {-1, *range(len(clips))}
    assert all(len({file.parent for file in string}) == 1 for string in heard)
