"""Comparing what a model generates with what it generated on another processor."""

import numpy as np
import soundfile
import torch
from PIL import Image


def loudness(file):
    """The spectrogram, since the phases of a wave depend on the processor's rounding."""
    wave = torch.from_numpy(soundfile.read(file)[0])
    return wave.stft(512, window=torch.hann_window(512), return_complex=True).abs()


def alike(old, new):
    """Whether two pictures, clips or texts are the same, up to rounding."""
    if old.suffix == ".png":
        return np.abs(np.asarray(Image.open(old), int) - np.asarray(Image.open(new))).max() <= 1
    if old.suffix == ".wav":
        old, new = loudness(old), loudness(new)
        return old.shape == new.shape and (old - new).norm() < 0.02 * old.norm()
    return old.read_bytes() == new.read_bytes()
