"""Word errors, and `trainlib transcribe` with a stand-in for Whisper in all but the slow tests."""

import csv
import re
import shutil
import tracemalloc

import numpy as np
import pytest
import soundfile
import torch
from small import contents
from small_whisper import dictate, save_whisper

from trainlib.commands.main import main
from trainlib.data.files import sample_path
from trainlib.families.speech import transcription
from trainlib.families.speech.audio import read_speech
from trainlib.families.speech.recordings import read_recordings
from trainlib.families.speech.transcription import Listener, cut_at_pauses, word_error_rate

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
        count, stop_at, text = 0, None, 'Well, "clip" {}; so it goes.'

        def scored(self, waves, language):
            if self.count == self.stop_at:
                raise KeyboardInterrupt
            numbers = range(self.count + 1, self.count + len(waves) + 1)
            self.count += len(waves)
            texts = ["" if n == 3 else self.text.format(n) for n in numbers]
            sure = [torch.tensor([0.1 if n == 2 else 0.9]) for n in numbers]
            return list(zip(texts, sure, strict=True))

    whisper = Whisper()
    monkeypatch.setattr(transcription, "Listener", lambda *_: whisper)
    return whisper


def transcribe(source, out, *flags):
    return main(["transcribe", str(source), "--out", str(out), *flags])


def read_back(out):
    """As the recipes read the table, once every row is accepted."""
    accepted = out / "accepted.csv"
    accepted.write_bytes((out / "metadata.csv").read_bytes().replace(b"review", b"remark", 1))
    return read_recordings(accepted)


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
    items, printed = read_back(tmp_path / "out"), capsys.readouterr().out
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


def stretches(out):
    """The first and the last second of each row's clip in its recording, in order."""
    names = [row["file_name"] for row in rows_of(out)]
    starts = [int(name[-13:-5]) / 1000 for name in names]
    lengths = [soundfile.info(out / name).duration for name in names]
    return sorted((start, start + length) for start, length in zip(starts, lengths, strict=True))


def test_a_row_that_a_stop_cut_anywhere_is_made_whole(tmp_path, heard):
    recording(source := tmp_path / "café.wav", SAID[:2])
    heard.text, table = 'Так, "so" it goes.', tmp_path / "out/metadata.csv"
    assert transcribe(source, table.parent) == 0
    whole = contents(table.parent)
    for lost in range(1, len(whole["metadata.csv"].splitlines(keepends=True)[-1]) + 1):
        table.write_bytes(whole["metadata.csv"][:-lost])
        table.with_name("transcribed.log").write_text("")
        heard.count = 1
        assert transcribe(source, table.parent) == 0 and contents(table.parent) == whole


def test_a_last_row_of_the_users_needs_no_line_break(tmp_path, heard):
    recording(tmp_path / "a.wav", SAID[:1])
    table = tmp_path / "out/metadata.csv"
    assert transcribe(tmp_path / "a.wav", table.parent) == 0
    corrected = table.read_text().partition(',"Well')[0] + ",Mended"
    for text in (corrected, corrected + "\nclips/mine.wav,Mine"):
        table.write_text(text)
        assert transcribe(tmp_path / "a.wav", table.parent) == 0 and table.read_text() == text


@pytest.mark.parametrize("older_log", [False, True])
@pytest.mark.parametrize(("first", "then", "stop_at"), [(10, 2, None), (2, 10, 8), (4, 3, 8)])
def test_another_max_seconds_takes_each_stretch_once(
    tmp_path, heard, first, then, stop_at, older_log
):
    recording(source := tmp_path / "a.wav", pause=0.2, rate=22_050)
    heard.count, heard.stop_at, out = 100, stop_at and 100 + stop_at, tmp_path / "out"
    assert transcribe(source, out, "--max_seconds", str(first)) == (130 if stop_at else 0)
    if older_log:
        log = out / "transcribed.log"
        log.write_text(re.sub(r"(_\d+)_\d+", r"\1", log.read_text()))
    heard.stop_at = None
    assert transcribe(source, out, "--max_seconds", str(then)) == 0
    starts, stops = np.array(stretches(out)).T
    assert (starts[1:] - stops[:-1]).min() > -0.002
    for piece in cut_at_pauses(soundfile.SoundFile(source), 2):
        middle = (piece.start + piece.stop) / 2 / 22_050
        assert ((starts - 0.1 < middle) & (middle < stops + 0.1)).any()


def test_a_deleted_clip_does_not_come_back_in_pieces(tmp_path, heard):
    recording(tmp_path / "a.wav", SAID[:2])
    out = tmp_path / "out"
    assert transcribe(tmp_path / "a.wav", out) == 0
    shutil.rmtree(out / "clips")
    (out / "metadata.csv").write_text("file_name,text\n")
    assert transcribe(tmp_path / "a.wav", out, "--max_seconds", "2") == 0
    assert rows_of(out) == [] and heard.count == 2


def test_no_file_of_the_users_is_replaced(tmp_path, heard, capsys):
    recording(source := tmp_path / "a.wav", SAID[:1])
    (out := tmp_path / "out").mkdir()
    (out / "transcribed.log").write_text("my notes")
    assert transcribe(source, out) == 2 and "another out" in capsys.readouterr().err
    assert (out / "transcribed.log").read_text() == "my notes"
    (out / "transcribed.log").unlink()
    assert transcribe(source, out) == 0
    [clip] = (out / "clips").iterdir()
    clip.write_bytes(b"cleaned of its noise")
    (out / "metadata.csv").rename(out / "corrected.csv")
    assert transcribe(source, out) == 0 and clip.read_bytes() == b"cleaned of its noise"
    assert soundfile.info(out / rows_of(out)[0]["file_name"]).duration > 1


@pytest.mark.parametrize("cell", ["=1+1", "+1", "- Yes, sir.", "@A1", "'=1", "'tis"])
def test_no_cell_is_a_formula_and_each_reads_back(tmp_path, heard, cell):
    recording(tmp_path / "a.wav", SAID[:1])
    heard.text = cell
    assert transcribe(tmp_path / "a.wav", tmp_path / "out", f"--speaker=\t{cell}") == 0
    [row], [item] = rows_of(tmp_path / "out"), read_back(tmp_path / "out")
    assert row["text"][0] == row["speaker"][0] == "'" and item.text == item.speaker == cell


@pytest.mark.parametrize("place", ["export", "export/new", "samples", "assets/new", "checkpoints"])
def test_nothing_is_written_into_a_runs_own_folders(tmp_path, heard, gpt_run, place):
    recording(tmp_path / "a.wav", SAID[:1])
    run = shutil.copytree(gpt_run, tmp_path / "run")
    before = contents(run)
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/clips").symlink_to(run / place)
    for out in (run / place, tmp_path / "linked"):
        assert transcribe(tmp_path / "a.wav", out) == 2 and contents(run) == before


def test_the_doubts_of_one_clip_are_counted(tmp_path, heard, capsys):
    recording(tmp_path / "a.wav", SAID[:1])
    assert transcribe(tmp_path / "a.wav", tmp_path / "out") == 0
    assert " 0 that have a note" in capsys.readouterr().out


@pytest.mark.parametrize(("language", "word"), [("ka", "სახლი"), ("bn", "বাড়ি")])
def test_a_long_text_is_whole_or_else_marked(tmp_path, monkeypatch, language, word):
    soundfile.write(tmp_path / "a.wav", 0.3 * np.sin(np.arange(9 * 16_000) / 5), 16_000)
    model = str(save_whisper(tmp_path / "whisper"))
    for words in (22, 40):
        text = " ".join(f"{word}{n}" for n in range(words))
        listener = dictate(Listener(model, "cpu"), text)
        monkeypatch.setattr(transcription, "Listener", lambda *_, own=listener: own)
        assert transcribe(tmp_path / "a.wav", tmp_path / f"{words}", "--language", language) == 0
        [row] = rows_of(tmp_path / f"{words}")
        assert (row["text"] == text, "cut off" in row["review"]) == (words == 22, words == 40)


def test_a_long_clip_is_judged_whole_by_a_whisper_stored_in_fp16(tmp_path):
    text = "twenty seconds of speech " * 4 + "end"
    listener = dictate(Listener(str(save_whisper(tmp_path, torch.float16)), "cpu"), text)
    assert listener([torch.zeros(20 * 16_000)]) == [text]


def test_an_english_whisper_refuses_another_language(tmp_path, capsys):
    recording(tmp_path / "a.wav", SAID[:1])
    model = ["--model", str(save_whisper(tmp_path / "whisper", multilingual=False))]
    assert transcribe(tmp_path / "a.wav", tmp_path / "out", *model, "--language", "ka") == 2
    assert "knows only English" in capsys.readouterr().err


@pytest.mark.slow
def test_whisper_repeats_nothing_under_another_max_seconds(tmp_path):
    source = sample_path("speech/en/confbridge-remove-last-in.ogg")
    for flags in ([], ["--max_seconds", "3"]):
        assert transcribe(source, tmp_path, "--model", "openai/whisper-tiny", *flags) == 0
    assert len(rows_of(tmp_path)) == 1


@pytest.mark.slow
def test_whisper_writes_down_what_was_said(tmp_path, capsys):
    recording(tmp_path / "a.wav")
    model = ["--model", "openai/whisper-tiny"]
    assert transcribe(tmp_path / "a.wav", tmp_path / "out", *model, "--language", "xx") == 2
    assert "no language 'xx'" in capsys.readouterr().err
    assert transcribe(tmp_path / "a.wav", tmp_path / "out", *model) == 0
    texts = [item.text for item in read_back(tmp_path / "out")]
    assert word_error_rate([item.text for item in SAID], texts) < 0.1


def test_word_errors_ignore_how_numbers_are_written():
    assert word_error_rate(["zero zero seven one", "one", "eight"], ["0-0, 71.", "One.", "8"]) == 0
    assert word_error_rate(["june ninth at ten thirty a.m."], ["June 9th at 10.30 AM"]) == 0
    assert word_error_rate(["nine two six zero eight seven"], ["926-087."]) == 0
    assert word_error_rate(["1 2 3 4", "5"], ["1 3 9", "5 5"]) == 3 / 5
