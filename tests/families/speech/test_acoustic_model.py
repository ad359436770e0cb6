"""What lesson 06b exports, against plainer ways to compute the same."""

import itertools

import numpy as np
import torch
import torch.nn.functional as F

from trainlib.families.speech.acoustic_model import (
    VoiceModel,
    gaussian_scores,
    predict_durations,
    regulate_length,
    viterbi,
    voice_loss,
)
from trainlib.families.speech.audio import FRAME


def test_scores_are_gaussian_log_likelihoods_without_the_constant():
    features, means, variances = torch.randn(5, 2), torch.randn(3, 2), torch.rand(3, 2) + 0.5
    exact = torch.distributions.Normal(means, variances.sqrt()).log_prob(features[:, None]).sum(2)
    constant = np.log(2 * np.pi)
    assert torch.allclose(gaussian_scores(features, means, variances), exact + constant, atol=1e-4)


def test_viterbi_finds_the_best_of_all_paths():
    scores = torch.randn(9, 4, generator=torch.Generator().manual_seed(0))
    cuts = itertools.combinations(range(1, 9), 3)
    paths = [np.searchsorted(cut, range(9), "right") for cut in cuts]
    best = max(paths, key=lambda path: scores[range(9), path].sum())
    assert viterbi(scores, np.array([[0, 1, 2, 3], [0, 0, 1, 2]])).tolist() == best.tolist()


def test_the_length_regulator_repeats_each_row_and_marks_padding():
    x, durations = torch.randn(2, 3, 4), torch.tensor([[2, 0, 5], [1, 3, 0]])
    repeated, progress = regulate_length(x, durations, 8)
    for row in range(2):
        real = repeated[row][progress[row] < 1]
        assert torch.equal(real, x[row].repeat_interleave(durations[row], 0))


def test_rounding_the_durations_keeps_their_total():
    typical = torch.zeros(1, 50, 3)
    assert predict_durations(typical, typical, speed=1.0).sum() == 50 * 8 * 1.2


def test_padding_does_not_change_the_loss_of_a_clip():
    model, speaker = VoiceModel(5, 1, 16, 1, 1, dropout=0.0), torch.tensor([0])
    tokens, frames = torch.tensor([[[0, 0, 0], [3, 2, 3]]]), torch.rand(1, 9, FRAME)
    durations = torch.tensor([[[1, 1, 1], [1, 3, 2]]])
    alone = voice_loss(model, tokens, speaker, durations, F.pad(frames, (0, 0, 0, 1)))
    padded = F.pad(tokens, (0, 0, 0, 2), value=-1), speaker, F.pad(durations, (0, 0, 0, 2))
    assert torch.allclose(alone, voice_loss(model, *padded, F.pad(frames, (0, 0, 0, 7))), atol=1e-5)
