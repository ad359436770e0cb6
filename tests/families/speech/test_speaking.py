"""The speech model and its generation."""

import pytest
import torch
import torch.nn.functional as F

from trainlib.families.speech.speaking import (
    SpeechModel,
    SpeechShape,
    generate_codes,
    teacher_forcing,
)
from trainlib.models.attention import KVCache
from trainlib.models.sampling import Sampling, seeded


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
