"""The alphabet and the speaker vector."""

import pytest
import torch
import torch.nn.functional as F

from trainlib.data.files import sample_path
from trainlib.families.speech.audio import read_speech
from trainlib.families.speech.recordings import read_recordings
from trainlib.families.speech.synthesizer import Alphabet, SpeakerEncoder, voice_features


@pytest.fixture(scope="module")
def clips():
    items = read_recordings(sample_path("speech"))[::3]
    return [read_speech(item.file, 16_000) for item in items], [item.speaker for item in items]


def test_the_alphabet_is_the_datas_own():
    text = "3.14, кто-то {a} 你好 ß"
    alphabet = Alphabet().extended(text)
    assert alphabet.decode(alphabet.encode(text)) == text
    assert alphabet.encode("КТО") == alphabet.encode("кто")
    assert alphabet.extended("0z").encode(text) == alphabet.encode(text)


def test_the_speaker_vector_tells_held_out_clips_apart(clips):
    waves, names = clips
    encoder = SpeakerEncoder.fit(
        torch.stack([voice_features(w) for w in waves[::2]]), names[::2], 128
    )
    voices = {
        voice: F.normalize(
            sum(encoder(w) for w, n in zip(waves[::2], names[::2], strict=True) if n == voice),
            dim=0,
        )
        for voice in set(names)
    }
    guesses = [
        max(voices, key=lambda n: voices[n] @ vector) for vector in map(encoder, waves[1::2])
    ]
    assert sum(a == b for a, b in zip(guesses, names[1::2], strict=True)) >= 0.9 * len(guesses)


def test_one_speaker_gives_a_vector_of_zeros(clips):
    features = torch.stack([voice_features(wave) for wave in clips[0][:3]])
    assert not SpeakerEncoder.fit(features, ["a"] * 3, 4)(clips[0][3]).any()
