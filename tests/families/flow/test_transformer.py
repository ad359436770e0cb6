"""The diffusion transformer, in the recipe and in its export."""

import shutil
import subprocess

import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline
from PIL import Image
from processes import PYTHON
from safetensors.torch import load_file, save_file

import trainlib
from trainlib.core.files import read_json
from trainlib.families.flow.matching import DiffusionTransformer
from trainlib.recipes.flow import FlowConfig, FlowRecipe

QUIET = {"device": "cpu", "progress": False, "preview_every": 0, "lr": 0.02}


def train(folder, **fields):
    trainlib.train("flow", "smoke", save_dir=folder, **QUIET | fields)
    return folder


def generated(run, out):
    trainlib.generate(run, "a red sneaker", out=out, seed=0, device="cpu")
    return np.asarray(Image.open(out), int)


def kind_of(run):
    return read_json(run / "export/unet/config.json")["_class_name"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("clothes"), sample_set="clothes")


@pytest.mark.parametrize("seed", range(8))
def test_any_size_fits_and_neither_padding_nor_other_rows_count(seed):
    torch.manual_seed(seed)
    channels, patch, height, width, words = torch.randint(1, 7, (5,)).tolist()
    network = DiffusionTransformer(channels, 8, 32, 2, patch)
    for weight in network.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    x, t, text = (
        torch.randn(2, channels, height, width),
        torch.rand(2),
        torch.randn(2, words + 3, 8),
    )
    mask = torch.arange(words + 3) < torch.tensor([[words], [words + 3]])
    both = network(x, t, text, mask)
    alone = network(x[:1], t[:1], text[:1, :words], mask[:1, :words])
    assert both.shape == x.shape
    torch.testing.assert_close(both[:1], alone, atol=1e-3, rtol=1e-3)
    assert not torch.allclose(both, network(x, t, -text, mask), atol=1e-3)


def test_it_is_the_default_only_for_clothes():
    for preset in ("smoke", "cpu", "gpu"):
        for sample, network in {
            "emoji": "unet",
            "scenes": "unet",
            "clothes": "transformer",
        }.items():
            assert FlowConfig.from_preset(preset, sample_set=sample).network == network


def test_the_export_needs_no_trainlib_and_trainlib_never_runs_it(run, tmp_path):
    export = shutil.copytree(run / "export", tmp_path / "moved")
    assert not (export / "vae").exists()
    code = f"import sys; sys.modules['trainlib'] = None; folder = {str(export)!r}\n"
    code += FlowRecipe.load(run).loading_code + "picture.save('theirs.png')"
    subprocess.run([PYTHON, "-c", code], cwd=tmp_path, check=True)
    (export / "unet/transformer.py").write_text("raise SystemExit('the export was run')")
    ours = generated(export, tmp_path / "a.png")
    assert ours.shape == (28, 28, 3)
    assert np.allclose(Image.open(tmp_path / "theirs.png"), ours, atol=1)


def test_a_base_keeps_its_network_and_its_pipeline_takes_the_adapter(run, tmp_path):
    tuned = train(
        tmp_path / "tuned", base_model=run, use_lora=True, network="unet", lora_rank=4, lora_alpha=8
    )
    assert kind_of(tuned) == "FlowTransformer" and not (tuned / "export/vae").exists()
    pipeline = DiffusionPipeline.from_pretrained(run / "export", trust_remote_code=True)

    def piped():
        random = torch.Generator().manual_seed(0)
        return np.asarray(pipeline("a red sneaker", 16, 16, generator=random).images[0], int)

    wanted = generated(tuned, tmp_path / "a.png")
    assert np.abs(piped() - wanted).max() > 3
    pipeline.load_lora_weights(tuned / "export/lora")
    assert np.abs(piped() - wanted).max() <= 1


def test_it_trains_on_latents_of_several_shapes(tmp_path):
    run = train(tmp_path / "emoji", network="transformer", gradient_checkpointing=True)
    assert kind_of(run) == "FlowTransformer" and (run / "export/vae").exists()
    assert generated(run, tmp_path / "a.png").shape == (16, 16, 3)


@pytest.mark.parametrize("change", ["more", "fewer"])
def test_the_weights_of_an_edited_network_are_refused(run, tmp_path, change):
    export = shutil.copytree(run / "export", tmp_path / "edited")
    file = export / "unet/diffusion_pytorch_model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    bias = weights["network.project_in.bias"]
    if change == "more":
        weights["network.mine.bias"] = bias.clone()
    else:
        del weights["network.project_in.bias"]
    save_file(weights, file)
    with pytest.raises(trainlib.UserError, match=r"at network\.\w+\.bias.*nbdev-export"):
        generated(export, tmp_path / "a.png")
