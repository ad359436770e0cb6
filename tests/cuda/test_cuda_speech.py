"""Whisper on CUDA: on a GPU, or on the stand-in of test_second_device.py."""

import pytest
import torch
from small_whisper import dictate, save_whisper

from trainlib.families.speech.transcription import Listener

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_whisper_judges_speech_in_the_dtype_that_it_is_stored_in(tmp_path, dtype):
    listener = dictate(Listener(str(save_whisper(tmp_path, dtype)), "cuda"), "one two")
    assert listener([torch.zeros(16_000)] * 2) == ["one two"] * 2
    assert (listener.model.dtype, listener.model.device.type) == (dtype, "cuda")
