"""The models that come with the course, measured again on what they never trained on."""

import re

import pytest
import torch
from places import ROOT
from safetensors.torch import load_file

from trainlib.core.files import read_json
from trainlib.recipes.catalog import find_recipe

TRAINED = ROOT / "data_samples" / "trained"
each_model = pytest.mark.parametrize("name", ["gpt", "voice"])


def test_they_take_five_megabytes_in_all():
    assert sum(file.stat().st_size for file in TRAINED.rglob("*") if file.is_file()) <= 5e6


@each_model
def test_it_is_the_cpu_preset_in_16_bits(name):
    preset = find_recipe(name).config_class.from_preset("cpu").to_dict()
    stored = read_json(TRAINED / name / "trainlib.json")["config"]
    assert stored == {setting: preset[setting] for setting in stored}
    weights = load_file(TRAINED / name / "model.safetensors").values()
    assert {weight.dtype for weight in weights if weight.is_floating_point()} == {torch.float16}


@each_model
def test_its_card_states_the_measures_that_it_has(name):
    recipe = find_recipe(name).load(TRAINED / name, device="cpu")
    held = recipe.parts(recipe.config).held
    recipe.to_judge = lambda _: (held, recipe.examples(held, training=False))
    measured = recipe.evaluate()
    card = dict(
        re.findall(r"\| `(\w+)` \| ([\d.]+) \|", (TRAINED / name / "README.md").read_text())
    )
    assert len(measured) >= 3
    assert measured == pytest.approx({key: float(card[key]) for key in measured}, rel=2e-3)
