"""The speech model, loss and sampler that lesson 06 exports."""

import pytest
import torch
import torch.nn.functional as F

from trainlib.core.task import IGNORE
from trainlib.families.speech.speaking import (
    SpeechModel,
    SpeechShape,
    generate_codes,
    speech_loss,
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


def test_the_labels_are_the_delayed_codes_and_one_end_and_the_loss_sums_over_them():
    shape = SpeechShape(6, 2, 8, 4, 32, 2, 32, 1, 2)
    codes = torch.tensor([[[1, 2, 8, 8], [4, 5, 8, 8]], [[3, 8, 8, 8], [6, 8, 8, 8]]])
    inputs, labels = teacher_forcing(codes, shape)
    assert inputs[0].T.tolist() == [[9, 1, 2, 8], [9, 9, 4, 5]]
    assert labels[0].T.tolist() == [[1, 2, 8, IGNORE], [IGNORE, 4, 5, IGNORE]]
    uniform = speech_loss(torch.zeros(2, 4, 2, 16), labels)
    assert torch.allclose(uniform, torch.tensor([5, 3]) * torch.tensor(16).log())


def test_a_step_sees_no_later_code_but_the_whole_text():
    model = tiny(2)
    speaker = torch.ones(3, 4)
    inputs = torch.ones(3, 5, 2, dtype=torch.long)
    inputs[1, 3] = 0
    usual, late, other = model(torch.tensor([[3, 1, 4], [3, 1, 4], [3, 1, 5]]), speaker, inputs)
    assert torch.allclose(late[:3], usual[:3], atol=1e-6)
    assert not torch.allclose(late[3], usual[3], atol=1e-4)
    assert not torch.allclose(other[0], usual[0], atol=1e-4)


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
