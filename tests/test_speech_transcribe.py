"""`trainlib transcribe`, with a stand-in for Whisper in all but the slow test."""

import csv
import tracemalloc

import numpy as np
import pytest
import soundfile
import torch

from trainlib.cli import main
from trainlib.data.reading import sample_path
from trainlib.families.speech import _labelling
from trainlib.families.speech._cutting import cut_at_pauses
from trainlib.families.speech.audio import read_speech
from trainlib.families.speech.recordings import read_recordings
from trainlib.families.speech.transcription import word_error_rate

SAID = [item for item in read_recordings(sample_path("speech")) if item.text.count(" ") > 5][:12]


def recording(path, items=SAID, pause=0.8, noise=0.003, rate=16_000):
    """Writes the clips as one stereo file, and returns the middle of each pause in samples."""
    waves = [np.pad(read_speech(item.file, rate), int(pause * rate / 2)) for item in items]
    wave = np.concatenate(waves)
    wave = wave + np.random.default_rng(0).normal(0, noise, len(wave))
    soundfile.write(path, np.stack([wave, wave], 1), rate)
    return np.cumsum([len(wave) for wave in waves])[:-1]


@pytest.fixture
def heard(monkeypatch):
    """Counts the clips. It is unsure of the second, and hears nothing in the third."""

    class Whisper:
        count, stop_at = 0, None

        def _scored(self, waves, language):
            if self.count == self.stop_at:
                raise KeyboardInterrupt
            numbers = range(self.count + 1, self.count + len(waves) + 1)
            self.count += len(waves)
            texts = ["" if n == 3 else f'Well, "clip" {n}; so it goes.' for n in numbers]
            sure = [torch.tensor([0.1 if n == 2 else 0.9]) for n in numbers]
            return list(zip(texts, sure, strict=True))

    whisper = Whisper()
    monkeypatch.setattr(_labelling, "Listener", lambda *_: whisper)
    return whisper


def transcribe(source, out, *flags):
    return main(["transcribe", str(source), "--out", str(out), *flags])


def rows_of(out):
    return list(csv.DictReader((out / "metadata.csv").read_text("utf-8").splitlines()))


@pytest.mark.parametrize(("name", "rate", "noise"), [("a.wav", 16_000, 0), ("a.mp3", 44_100, 0.01)])
def test_cuts_fall_in_the_pauses(tmp_path, name, rate, noise):
    middles = recording(tmp_path / name, noise=noise, rate=rate)
    pieces = cut_at_pauses(soundfile.SoundFile(tmp_path / name), 10)
    assert len(pieces) == len(SAID) and not any(piece.forced for piece in pieces)
    for before, middle, after in zip(pieces, middles, pieces[1:], strict=False):
        assert middle - 0.7 * rate < before.stop < middle < after.start < middle + 0.5 * rate


def test_sound_with_no_pause_is_cut_marked_and_kept_whole_in_level_memory(tmp_path):
    peaks = []
    for minutes in (1, 10):
        noise = np.random.default_rng(0).normal(0, 0.1, minutes * 60 * 16_000)
        soundfile.write(tmp_path / "a.wav", noise, 16_000)
        tracemalloc.start()
        pieces = cut_at_pauses(soundfile.SoundFile(tmp_path / "a.wav"), 10)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        lengths = [piece.stop - piece.start for piece in pieces]
        assert max(lengths) <= 160_000 and sum(lengths) >= len(noise)
        assert all(piece.forced for piece in pieces)
    assert peaks[1] < 2 * peaks[0]


def test_it_writes_what_the_recipes_read_and_marks_doubts(tmp_path, heard, capsys):
    recording(tmp_path / "my talk, part 1.wav")
    (tmp_path / "phone.m4a").write_bytes(b"not for libsndfile")
    assert transcribe(tmp_path, tmp_path / "out", "--speaker", "me") == 0
    items, printed = read_recordings(tmp_path / "out"), capsys.readouterr().out
    assert len(items) == 11 and items[0].text == 'Well, "clip" 1; so it goes.'
    assert {item.speaker for item in items} == {"me"} and "phone.m4a is unreadable" in printed
    assert [row["review"] for row in rows_of(tmp_path / "out")][:3] == ["", "Whisper is unsure", ""]
    assert transcribe(tmp_path, tmp_path / "out") == 0 and heard.count == 12


def test_it_continues_after_a_stop_and_keeps_corrections(tmp_path, heard):
    recording(tmp_path / "a.flac")
    heard.stop_at, out = 8, tmp_path / "out"
    assert transcribe(tmp_path / "a.flac", out) == 130
    names = [row["file_name"] for row in rows_of(out)]
    lines = ["text;file_name;mine", *(f"mended, café;{name};x" for name in names[1:])]
    saved = "\r\n".join(lines).encode("utf-8-sig")  # as a spreadsheet would, with one row deleted
    (out / "metadata.csv").write_bytes(saved)
    heard.stop_at = None
    assert transcribe((tmp_path / "a.flac").rename(tmp_path / "b.flac"), out) == 0
    texts = [item.text for item in read_recordings(out)]
    assert (out / "metadata.csv").read_bytes().startswith(saved) and heard.count == 12
    assert texts == ["mended, café"] * 6 + [f'Well, "clip" {n}; so it goes.' for n in range(9, 13)]


def test_bad_input_gets_a_message_and_loses_nothing(tmp_path, heard, capsys):
    assert transcribe(tmp_path, tmp_path / "out") == 2 and "no WAV" in capsys.readouterr().err
    soundfile.write(tmp_path / "a.wav", np.zeros(16_000), 16_000)
    assert transcribe(tmp_path, tmp_path / "out") == 2 and "No speech" in capsys.readouterr().err
    (tmp_path / "metadata.csv").write_text("mine")
    assert transcribe(tmp_path, tmp_path) == 2 and "another out" in capsys.readouterr().err
    assert (tmp_path / "metadata.csv").read_text() == "mine"


@pytest.mark.slow
def test_whisper_writes_down_what_was_said(tmp_path, capsys):
    recording(tmp_path / "a.wav")
    model = ["--model", "openai/whisper-tiny"]
    assert transcribe(tmp_path / "a.wav", tmp_path / "out", *model, "--language", "xx") == 2
    assert "no language 'xx'" in capsys.readouterr().err
    assert transcribe(tmp_path / "a.wav", tmp_path / "out", *model) == 0
    texts = [item.text for item in read_recordings(tmp_path / "out")]
    assert word_error_rate([item.text for item in SAID], texts) < 0.1
