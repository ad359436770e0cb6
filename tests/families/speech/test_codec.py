"""Our codec, and transformers'."""

import pytest
import torch

from trainlib.core.errors import UserError
from trainlib.data.files import sample_path
from trainlib.families.speech.audio import log_mel, read_speech
from trainlib.families.speech.codec import MelCodec, load_codec
from trainlib.families.speech.recordings import read_recordings


def test_each_codebook_brings_an_unseen_clip_closer():
    items = read_recordings(sample_path("speech"))[:180:3]
    *others, wave = (read_speech(item.file) for item in items)
    codec, truth = MelCodec.fit(others, 4, 64), log_mel(wave)
    codes = codec.encode(wave)
    errors = [(log_mel(codec.decode(codes[:n]))[: len(truth)] - truth).std() for n in (1, 2, 4)]
    assert errors[2] < errors[1] < errors[0] < (truth - truth.mean(0)).std()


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
