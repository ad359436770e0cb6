"""Building an encoder-decoder, and evening out a T5's weights."""

import pytest
import torch
import transformers
from text_pairs import PAIRS, losses, starting_point, train, write_pairs

from trainlib.families.seq2seq.model import (
    architecture,
    build_model,
    rescale,
)
from trainlib.families.seq2seq.vocabulary import train_unigram


@pytest.mark.parametrize("size, count", [("small", 76_961_152), ("large", 783_150_080)])
def test_flan_shapes_are_known_without_a_download(size, count, monkeypatch):
    monkeypatch.delattr("trainlib.families.seq2seq.model.pretrained")
    with torch.device("meta"):
        model = build_model(architecture(f"google/flan-t5-{size}"), tied=False)
    assert model.num_parameters() == count


def uneven_t5(activation="gated-gelu", tied=False):
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_ff": 48, "d_kv": 8, "num_heads": 2, "num_layers": 2}
    config = transformers.T5Config(
        vocab_size=128,
        decoder_start_token_id=0,
        feed_forward_proj=activation,
        tie_word_embeddings=tied,
        **sizes,
    )
    model = build_model(config, tied).eval().requires_grad_(False)
    for weight in model.parameters():
        weight *= 0.5 + torch.rand(weight.shape)
    model.shared.weight *= 10
    return model


def spread(model):
    sizes = [w.std() for n, w in model.named_parameters() if w.ndim == 2 and "relative" not in n]
    return max(sizes) / min(sizes)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("activation", ["gated-gelu", "relu", "gelu"])
def test_rescaling_evens_the_sizes_and_keeps_the_logits(activation, tied):
    model, ids = uneven_t5(activation, tied), torch.tensor([[5, 9, 30, 1]])
    logits, before = model(ids, labels=ids).logits, spread(model)
    rescale(model)
    # No factor passes through a plain GELU, so its MLP can trade less.
    assert spread(model) < before / (2 if activation == "gelu" else 10)
    torch.testing.assert_close(model(ids, labels=ids).logits, logits, atol=5e-3, rtol=1e-3)


def test_a_tensor_of_zeros_stays_finite():
    model = uneven_t5()
    model.decoder.block[0].layer[0].SelfAttention.o.weight.zero_()
    rescale(model)
    assert all(weight.isfinite().all() for weight in model.parameters())


def test_a_run_rescales_only_when_asked_and_starts_from_the_same_loss(tmp_path):
    uneven_t5().save_pretrained(base := tmp_path / "base")
    train_unigram([text for text, _ in PAIRS] * 2, 100).save_pretrained(base)
    data = write_pairs(tmp_path / "pairs.jsonl", PAIRS)
    fields = {"data_path": data, "base_model": base, "dropout": 0}
    plain = starting_point(tmp_path / "a", **fields).model.requires_grad_(False)
    even = starting_point(tmp_path / "b", **fields, rescale_weights=True).model
    assert spread(even.requires_grad_(False)) < spread(plain) / 10

    train(tmp_path / "plain", **fields)
    train(tmp_path / "even", **fields, rescale_weights=True)
    assert losses(tmp_path / "even")[0] == pytest.approx(losses(tmp_path / "plain")[0], rel=1e-3)
