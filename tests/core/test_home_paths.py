"""A path that begins with `~`."""

import shutil
from pathlib import Path

from run_folders import every_recipe
from small import generate, out_for

import trainlib
from trainlib.core.files import read_json
from trainlib.core.reporting import read_log
from trainlib.recipes.catalog import find_recipe


@every_recipe
def test_a_tilde_is_the_home_folder_in_every_path(name, trained, tmp_path, monkeypatch):
    data, run = trained(name)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    kind = find_recipe(name).config_class
    paths = [field for field, item in kind.options().items() if item.metadata["path"]]
    config = kind.from_preset("smoke", **dict.fromkeys([*paths, "save_dir"], "~/a"))
    assert {getattr(config, field) for field in [*paths, "save_dir"]} == {str(tmp_path / "a")}
    shutil.copytree(run, tmp_path / "run")
    (shutil.copytree if data.is_dir() else shutil.copy)(data, tmp_path / data.name)
    assert generate(name, "~/run", out_for(name, Path("~"))) == 0
    assert out_for(name, tmp_path).exists() and read_log("~/run/train_log.csv")
    assert trainlib.evaluate("~/run", f"~/{data.name}", device="cpu")["val_loss"] > 0


def test_weights_under_a_tilde_get_the_vocabulary_of_their_tokenizer(
    trained, tmp_path, monkeypatch
):
    data, run = trained("gpt")
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(run / "checkpoints/step_000004"))
    fields = {"base_model": "~/model.safetensors", "tokenizer_path": run, "data_path": data}
    kind = find_recipe("gpt")
    config = kind.config_class.from_preset("cpu", **fields)
    kind.prepare(config, kind.parts(config), tmp_path)
    assert read_json(tmp_path / "shape.json")["vocab_size"] == 320
