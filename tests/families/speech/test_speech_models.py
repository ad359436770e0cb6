"""Codecs, the speaker vector, the speech model and its generation."""

import pytest
import torch
import torch.nn.functional as F

from trainlib.core.errors import UserError
from trainlib.data.files import sample_path
from trainlib.families.speech.audio import read_speech
from trainlib.families.speech.codec import MelCodec
from trainlib.families.speech.mel import log_mel
from trainlib.families.speech.model import SpeechModel, SpeechShape, teacher_forcing
from trainlib.families.speech.other_codecs import load_codec
from trainlib.families.speech.recordings import read_recordings
from trainlib.families.speech.speaker import SpeakerEncoder, voice_features
from trainlib.families.speech.speaking import generate_codes
from trainlib.families.speech.transcription import word_error_rate
from trainlib.models.attention import KVCache
from trainlib.models.sampling import Sampling, seeded


@pytest.fixture(scope="module")
def clips():
    items = read_recordings(sample_path("speech"))[::3]
    return [read_speech(item.file, 16_000) for item in items], [item.speaker for item in items]


def test_each_codebook_brings_an_unseen_clip_closer(clips):
    *others, wave = clips[0][:60]
    codec, truth = MelCodec.fit(others, 4, 64), log_mel(wave)
    codes = codec.encode(wave)
    errors = [(log_mel(codec.decode(codes[:n]))[: len(truth)] - truth).std() for n in (1, 2, 4)]
    assert errors[2] < errors[1] < errors[0] < (truth - truth.mean(0)).std()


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


def small_codec(kind, **changes):
    import transformers

    shared = {"num_filters": 4, "hidden_size": 16, "codebook_size": 32}
    sizes = {
        "Encodec": {**shared, "num_lstm_layers": 1, "target_bandwidths": [0.75, 1.5]},
        "Mimi": {
            **shared,
            "codebook_dim": 8,
            "vector_quantization_hidden_dimension": 8,
            "num_quantizers": 4,
            "upsample_groups": 16,
            "num_hidden_layers": 1,
            "intermediate_size": 16,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
        },
        "Dac": {
            "encoder_hidden_size": 4,
            "decoder_hidden_size": 16,
            "n_codebooks": 4,
            "codebook_size": 32,
        },
    }
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(**sizes[kind] | changes)
    model = getattr(transformers, f"{kind}Model")(config).eval()
    for name, buffer in model.named_buffers():
        if name.endswith(("embed", "embed_sum")):  # the codebooks start as zeros
            buffer.normal_(std=0.01)
    return model


@pytest.mark.parametrize("kind", ["Encodec", "Mimi", "Dac"])
def test_transformers_codecs_agree_with_their_own_round_trip(tmp_path, kind):
    model = small_codec(kind)
    model.save_pretrained(tmp_path)
    wave = torch.randn(15_360)
    options = {
        "Encodec": {"bandwidth": 0.75},
        "Mimi": {"num_quantizers": 2},
        "Dac": {"n_quantizers": 2},
    }
    with torch.no_grad():
        expected = model(wave[None, None], **options[kind])
    codec = load_codec(tmp_path, 2)
    codes = codec.encode(wave)
    assert codec.sizes == (2, 32) and codec.sample_rate == model.config.sampling_rate
    assert torch.equal(codes, expected.audio_codes.reshape(2, -1)) and len(codes.unique()) > 1
    assert torch.allclose(codec.decode(codes), expected.audio_values.flatten(), atol=1e-4)
    assert load_codec(tmp_path).sizes == (4, 32)
    with pytest.raises(UserError, match="has 4 codebooks, not 5"):
        load_codec(tmp_path, 5)


def test_a_codec_whose_codes_do_not_hold_the_sound_is_refused(tmp_path):
    small_codec("Encodec", normalize=True).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="cannot be the codec"):
        load_codec(tmp_path)


def tiny(books):
    torch.manual_seed(0)
    return SpeechModel(SpeechShape(6, books, 8, 4, 32, 2, 32, 1, 2))


@pytest.mark.parametrize("books", [1, 3])
def test_logits_are_equal_with_and_without_the_cache_and_padding(books):
    model, speaker, inputs = tiny(books), torch.randn(2, 4), torch.randint(8, (2, 7, books))
    text = torch.tensor([[0, 1, 2, 3], [4, 0, -1, -1]])
    whole, caches = model(text, speaker, inputs), [(KVCache(), KVCache()) for _ in model.decoder]
    steps = [model.decode(step, model.encode(text, speaker), caches) for step in inputs.split(1, 1)]
    assert torch.allclose(torch.cat(steps, 1), whole, atol=1e-5)
    assert torch.allclose(model(text[1:, :2], speaker[1:], inputs[1:]), whole[1:], atol=1e-5)


def test_the_encoder_sees_both_ways():
    model, speaker = tiny(1), torch.ones(2, 4)
    first, second = model.encode(torch.tensor([[1, 2, 3], [1, 2, 4]]), speaker).vectors
    assert not torch.allclose(first[0], second[0])


@pytest.mark.parametrize("books", [1, 3])
def test_a_model_says_what_it_learned_for_each_text_and_voice_and_then_stops(books):
    model, texts, speakers = tiny(books), [[1, 2], [3, 2], [1, 2]], torch.eye(4)[[0, 0, 1]]
    truths = [torch.randint(8, (books, frames)) for frames in (2, 6, 4)]
    padded = torch.stack([F.pad(codes, (0, 9 - codes.size(1)), value=8) for codes in truths])
    inputs, labels = teacher_forcing(padded, model.shape)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(80):
        optimizer.zero_grad()
        logits = model(torch.tensor(texts), speakers, inputs)
        F.cross_entropy(logits.flatten(0, 2), labels.flatten()).backward()
        optimizer.step()
    for sampling in (Sampling(0), Sampling(5.0, top_k=1)):
        results = generate_codes(model, texts, speakers, sampling, 20, seeded(0))
        assert [(r.codes.tolist(), r.stopped) for r in results] == [
            (t.tolist(), True) for t in truths
        ]
    cut = generate_codes(model, texts, speakers, Sampling(0), max_frames=4)
    assert [(r.codes.size(1), r.stopped) for r in cut] == [(2, True), (4, False), (4, True)]
    wild = generate_codes(model, texts, speakers, Sampling(100.0), 30, seeded(0))
    assert all(r.codes.numel() and r.codes.max() < 8 for r in wild)


def test_word_errors_ignore_how_numbers_are_written():
    assert word_error_rate(["zero zero seven one", "one", "eight"], ["0-0, 71.", "One.", "8"]) == 0
    assert word_error_rate(["june ninth at ten thirty a.m."], ["June 9th at 10.30 AM"]) == 0
    assert word_error_rate(["nine two six zero eight seven"], ["926-087."]) == 0
    assert word_error_rate(["1 2 3 4", "5"], ["1 3 9", "5 5"]) == 3 / 5


def test_the_quick_cpu_blocks_have_the_plain_ones_gradients():
    torch.manual_seed(0)
    model = SpeechModel(SpeechShape(20, 2, 10, 6, 24, 3, 16, 2, 2))
    for weight in model.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    text = torch.tensor([[3, 4, 5, 6], [7, 8, -1, -1]])
    speaker, codes, found = torch.randn(2, 6), torch.randint(10, (2, 7, 2)), []
    towards = torch.randn_like(model(text, speaker, codes))
    for quick in (True, False):
        logits = model(text, speaker, codes, quick)
        slopes = torch.autograd.grad((logits * towards).sum(), list(model.parameters()))
        found.append([logits, *slopes])
    assert not torch.equal(found[0][0], found[1][0])  # they round differently
    for quick, plain in zip(*found, strict=True):
        assert (quick - plain).norm() < 1e-4 * plain.norm()
