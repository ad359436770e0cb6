"""A base that was trained for diffusion, and not for flow matching."""

import shutil

import pytest
from small import train


@pytest.mark.parametrize("part", ["", "unet"])
def test_a_base_that_predicts_noise_is_named_before_training(trained, tmp_path, capsys, part):
    from diffusers import PNDMScheduler

    data, run = trained("flow")
    base = shutil.copytree(run / "export", tmp_path / "base")
    fields = {"data_path": data, "base_model": base / part, "vae_path": base / "vae"}
    fields |= {"text_encoder_path": base / "text_encoder", "tokenizer_path": base / "tokenizer"}
    train("flow", tmp_path / "a", **fields)
    assert "trained for diffusion" not in capsys.readouterr().out
    PNDMScheduler().save_pretrained(base / "scheduler")
    train("flow", tmp_path / "b", progress=True, **fields)
    assert "trained for diffusion, with PNDMScheduler" in capsys.readouterr().out.split("step 0")[0]
