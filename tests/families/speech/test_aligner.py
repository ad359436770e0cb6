"""Finding when each phoneme is spoken."""

import torch

from trainlib.families.speech.aligner import Aligner
from trainlib.families.speech.audio import FRAME


def test_the_aligner_learns_durations_from_nothing():
    random = torch.Generator().manual_seed(0)
    sounds, clips, truths = torch.randn(6, FRAME, generator=random).cumsum(1), [], []
    for _ in range(40):
        symbols = torch.tensor([0, *(1 + torch.randperm(5, generator=random)[:4]), 0])
        truths.append(torch.randint(5, 15, (6,), generator=random))
        frames = sounds[symbols].repeat_interleave(truths[-1], 0)
        tokens = torch.nn.functional.pad(symbols[:, None], (0, 2))
        clips.append((frames + torch.randn(frames.shape, generator=random), tokens))
    aligner = Aligner.fit(clips, 6)
    found = torch.stack([aligner.align(*clip)[1].sum(1) for clip in clips])
    assert (found - torch.stack(truths)).abs().float().mean() < 1
    assert aligner.means.shape == aligner.variances.shape == (18, 26)
