"""Sound files, and the vocoder."""

import numpy as np
import pytest
import soundfile
import torch
from speech_sets import odd_file, put, tone

from trainlib.core.errors import UserError
from trainlib.families.speech.audio import (
    FRAME,
    PITCH,
    VOICED,
    analyse,
    open_long,
    read_audio,
    read_speech,
    synthesise,
)
from trainlib.families.speech.transcription import cut_at_pauses


@pytest.mark.parametrize("suffix", ["wav", "FLAC", "ogg", "mp3"])
@pytest.mark.parametrize("rate", [8000, 22050, 48000])
def test_any_file_becomes_mono_with_its_duration_and_pitch(tmp_path, rate, suffix):
    file = tmp_path / f"тон 1.{suffix}"
    soundfile.write(file, np.stack([np.zeros(rate), tone(440, rate)], 1), rate)
    wave = read_audio(file, 16_000)
    assert wave.shape == (16_000,)
    assert torch.fft.rfft(wave).abs().argmax() == 440
    assert wave.std() == pytest.approx(0.15 / 2**0.5, rel=0.1)


def test_a_long_clip_is_refused_by_its_header(tmp_path, monkeypatch):
    soundfile.write(tmp_path / "long.flac", np.zeros(601 * 1000), 1000)
    monkeypatch.delattr(soundfile.SoundFile, "read")
    with pytest.raises(UserError, match=r"long\.flac lasts 601\.0 s, over 600 s"):
        read_audio(tmp_path / "long.flac", 16_000)


@pytest.mark.parametrize("kind", ["gsm", "streamed", "inverted"])
def test_odd_sound_files_are_heard_in_training_and_by_transcribe(tmp_path, kind):
    samples = 0.3 * np.sin(2 * np.pi * 440 * np.arange(16_000) / 8000)
    file = put(tmp_path / "a.wav", odd_file(kind, np.pad(samples, 8000), 8000))
    with open_long(file) as long:
        [piece] = cut_at_pauses(long, 10)
        long.seek(piece.start)
        cut = torch.from_numpy(long.read(piece.stop - piece.start, always_2d=True)).mean(1)
    for wave in (read_speech(file, 8000), cut):
        power = torch.fft.rfft(wave[1000:9000]).abs().square()
        assert 2 <= len(wave) / 8000 < 2.5 and power[440] > 0.9 * power.sum()
    with pytest.raises(UserError, match=r"lasts .*over 1 s"):
        read_speech(file, 8000, 1)


@pytest.mark.parametrize("hertz", [80, 150, 400])
def test_the_vocoder_keeps_pitch_and_envelope(hertz):
    frames = torch.ones(60, FRAME)
    frames[:, :PITCH], frames[:, PITCH] = torch.linspace(-2, -5, PITCH), np.log(hertz)
    again = analyse(synthesise(frames))[10:-10]
    assert again[:, PITCH].exp().median() == pytest.approx(hertz, rel=0.02)
    assert (again - frames[10:-10])[:, 15:75].mean(0).abs().max() < 0.4
    frames[:, VOICED] = 0
    assert again[:, VOICED].all() and analyse(synthesise(frames))[:, VOICED].mean() < 0.2
