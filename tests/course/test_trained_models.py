"""The models that come with the course, measured again on what they never trained on."""

import json
import re

import pytest
import torch
from places import ROOT
from safetensors.torch import load_file

from trainlib.core.files import read_json
from trainlib.recipes.catalog import find_recipe

TRAINED = ROOT / "data_samples" / "trained"
each_model = pytest.mark.parametrize("name", ["gpt", "voice", "flow"])


@pytest.mark.parametrize(("names", "most"), [(["gpt", "voice"], 5e6), (["flow"], 4e6)])
def test_they_are_small(names, most):
    files = [file for name in names for file in (TRAINED / name).rglob("*") if file.is_file()]
    assert sum(file.stat().st_size for file in files) <= most


@each_model
def test_it_is_the_cpu_preset_in_16_bits(name):
    kind, sample = find_recipe(name), {"sample_set": "clothes"} if name == "flow" else {}
    preset = kind.config_class.from_preset("cpu", **sample).to_dict()
    stored = read_json(TRAINED / name / "trainlib.json")["config"]
    assert stored == json.loads(json.dumps({setting: preset[setting] for setting in stored}))
    weights = load_file(next((TRAINED / name).glob(kind.weight_files[0]))).values()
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
    assert len(measured) >= (2 if name == "flow" else 3)  # which samples only in its own run
    assert measured == pytest.approx({key: float(card[key]) for key in measured}, rel=2e-3)
