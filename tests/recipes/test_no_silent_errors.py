"""A result is right, or the user is told."""

import json
import os
import pickle
import shutil
import sys
import zipfile
from io import BytesIO
from pathlib import Path

import pytest
import small
import torch
import toy
from markdown_it import MarkdownIt
from places import STORED_RUNS
from small import COLOURS, RECIPES, generate, out_for, train

import trainlib
import trainlib.recipes
from trainlib.core.errors import UserError
from trainlib.core.files import read_json
from trainlib.core.reporting import read_log
from trainlib.data.text import held_out_stretch
from trainlib.recipes.base import evaluate_recipe
from trainlib.recipes.catalog import find_recipe

every_recipe = pytest.mark.parametrize("name", RECIPES)


def parts(name, run):
    return find_recipe(name).load(run, device="cpu").data()


def card(run):
    return (run / "export/README.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("name", "write", "held"),
    [
        ("flow", small.pictures, ["pink", "grey"]),
        ("tts", small.shards, [11, 12]),
        ("tts", small.recordings, [7, 8]),
    ],
)
def test_a_val_path_inside_the_data_is_not_trained_on(tmp_path, name, write, held):
    data, val = write(tmp_path / "data"), write(tmp_path / "data/val", held)
    if write is small.recordings:  # the outer table lists every clip
        with (data / "metadata.csv").open("a") as table:
            table.write("\nval/0.ogg,one 7\nval/1.ogg,one 8")
    train(name, tmp_path / "run", data_path=data, val_path=val)
    assert [len(part) for part in parts(name, tmp_path / "run")] == [6, 2]


@every_recipe
def test_a_val_path_that_is_the_data_gets_a_notice(name, trained, tmp_path, capsys):
    data, _ = trained(name)
    train(name, tmp_path, data_path=data, val_path=data, total_steps=1)
    assert capsys.readouterr().out.count("val_loss is not a held-out measure") == 1


@pytest.mark.parametrize("kind", ["chat", "seq2seq", "pictures", "recordings", "shards", "files"])
def test_all_copies_of_a_row_fall_on_one_side(tmp_path, kind):
    name = {"pictures": "flow", "recordings": "tts", "shards": "tts", "files": "gpt"}.get(
        kind, kind
    )
    copies = [0] * 16 + [1] * 4 + [2]  # so that a side's size tells which rows it has
    if kind == "files":
        copies, data = [*range(4)] * 3, tmp_path / "data"
        data.mkdir()
        for number, row in enumerate(copies):
            (data / f"{number}.txt").write_text(f"The cat is {COLOURS[row]}. " * 40)
    elif kind in ("chat", "seq2seq"):
        file = tmp_path / ("a.txt" if kind == "chat" else "a.jsonl")
        data = small.rows(name, file, [COLOURS[row] for row in copies])
    else:
        rows = [COLOURS[row] if kind == "pictures" else row + 4 for row in copies]
        data = getattr(small, kind)(tmp_path / "data", rows)
    train(name, tmp_path / "run", data_path=data, val_share=0.3, total_steps=1)
    kept, held = parts(name, tmp_path / "run")
    if kind == "files":
        kept, held = (part.tokenizer.decode(part.tokens.tolist()) for part in (kept, held))
        assert [colour in kept for colour in COLOURS[:4]] == [c not in held for c in COLOURS[:4]]
    else:
        assert len(held) in (1, 4, 16) and len(kept) + len(held) == 21


def test_each_split_seed_holds_out_another_stretch():
    stretches = [held_out_stretch(100_000, 0.05, seed) for seed in range(60)]
    assert len(set(stretches)) == 60 and {stop - start for start, stop in stretches} == {5000}
    assert stretches[:2] == [(95_000, 100_000), (90_000, 95_000)]


@pytest.mark.parametrize("name", ["chat", "seq2seq", "flow", "gpt"])
def test_a_run_of_format_1_keeps_its_split_through_a_resume(name, tmp_path, monkeypatch):
    shutil.unpack_archive(STORED_RUNS / f"learned-v1/{name}.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    fields = read_json(tmp_path / "expected.json")["fields"]
    more = {"resume": "run", "total_steps": fields["total_steps"] + 1}
    shutil.rmtree("unet", ignore_errors=True)  # a run needs its base only at the start
    summary = trainlib.train(name, "smoke", **fields | more)
    assert read_json(tmp_path / "run/config.json")["format_version"] == 4
    assert trainlib.evaluate("run", device="cpu")["val_loss"] == pytest.approx(summary["val_loss"])


@pytest.mark.parametrize(("schedule", "jumps"), [("cosine", True), ("constant", False)])
def test_lengthening_a_run_says_if_the_rate_jumps(tmp_path, capsys, schedule, jumps):
    settings = {"schedule": schedule, "min_lr_share": 0.05}
    toy.train(tmp_path, total_steps=30, **settings)
    toy.train(tmp_path, total_steps=60, resume=tmp_path, **settings)
    said = capsys.readouterr().out
    assert ("jumps from 0.0005" in said and "To warm up again" in said) == jumps


@pytest.mark.parametrize(
    ("name", "from_base", "field", "asked", "true"),
    [
        ("gpt", False, "min_lr", 0.5, "0.003"),
        ("gpt", False, "snoo_lr", 0.3, None),
        ("chat", False, "max_seq_len", 9999, "2048"),
        ("seq2seq", True, "layerdrop", 0.2, None),
        ("tts", False, "max_joined_words", 3, None),
        ("flow", True, "unet_channels", [64], "[32]"),
        ("flow", True, "vae_steps", 7, None),
        ("flow", False, "lora_rank", 4, None),
    ],
)
def test_an_overruled_setting_gets_a_notice_and_a_true_card(
    trained, tmp_path, capsys, name, from_base, field, asked, true
):
    data, base = trained(name)
    train(name, tmp_path, data_path=data, base_model=base if from_base else None, **{field: asked})
    [said] = [line for line in capsys.readouterr().out.splitlines() if f"note: {field} " in line]
    assert ("becomes" if true else "has no effect") in said
    trainlib.export(tmp_path, device="cpu")
    stated = [line.split(": ")[1] for line in card(tmp_path).splitlines() if f" {field}: " in line]
    assert stated == ([true] if true else [])


def test_a_card_has_the_sizes_of_the_base_and_not_of_the_preset(trained, tmp_path, capsys):
    data, _ = trained("gpt")
    train("gpt", tmp_path / "a", data_path=data, embed_dim=48)
    train("gpt", tmp_path / "b", data_path=data, base_model=tmp_path / "a")
    assert "embed_dim: 48" in card(tmp_path / "b") and "embed_dim" not in capsys.readouterr().out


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


@every_recipe
@pytest.mark.parametrize("training", [False, True])
def test_evaluating_leaves_a_model_in_its_mode(name, trained, training):
    recipe = find_recipe(name).load(trained(name)[1], device="cpu")
    recipe.set_training(training)
    before = [module.training for module in recipe.model.modules()]
    evaluate_recipe(recipe)
    assert [module.training for module in recipe.model.modules()] == before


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
    config = find_recipe("gpt").config_class.from_preset("cpu", **fields)
    find_recipe("gpt").prepare(config, tmp_path)
    assert read_json(tmp_path / "shape.json")["vocab_size"] == 320


FAMILY = """
from trainlib.recipes.base import Recipe
from trainlib.recipes.gpt import GPTRecipe
class MineLoss({base}): ...
class MineRecipe(MineLoss, GPTRecipe): ...
"""


@pytest.mark.parametrize("base", ["Recipe", "GPTRecipe"])
def test_the_concrete_recipe_of_a_new_family_is_found(tmp_path, monkeypatch, base):
    (tmp_path / "mine.py").write_text(FAMILY.format(base=base))
    monkeypatch.setattr(trainlib.recipes, "__path__", [*trainlib.recipes.__path__, str(tmp_path)])
    try:
        assert find_recipe("mine").__name__ == "MineRecipe"
    finally:
        del sys.modules["trainlib.recipes.mine"], trainlib.recipes.mine


def test_examples_with_no_fingerprint_are_not_taken_for_the_same_in_silence(tmp_path, capsys):
    same, other = toy.examples(seed=0), toy.examples(seed=1)
    same.fingerprint = other.fingerprint = ""
    for _ in range(2):
        assert capsys.readouterr().out == ""
        toy.train(tmp_path, data=same)
    assert "train has no fingerprint" in capsys.readouterr().out
    with pytest.raises(UserError, match="is not what"):
        toy.train(tmp_path, data=other)


class Planted:
    """Makes a folder when it is unpickled."""

    def __init__(self, place):
        self.place = str(place)

    def __reduce__(self):
        return os.mkdir, (self.place,)


@pytest.mark.parametrize("where", ["example inputs", "weights", "constants"])
def test_a_pickle_in_a_pt2_runs_only_when_it_is_allowed(tmp_path, monkeypatch, capsys, where):
    shutil.unpack_archive(STORED_RUNS / "learned-v1/scripted.zip", tmp_path)
    export, sign, saved = tmp_path / "run/export", tmp_path / "ran", BytesIO()
    assert generate("scripted", export, tmp_path / "out.txt") == 0
    with zipfile.ZipFile(export / "model.pt2") as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    torch.save(Planted(sign), saved)
    root = next(iter(files)).split("/")[0]
    if where == "example inputs":
        files[f"{root}/data/sample_inputs/model.pt"] = saved.getvalue()
    else:
        name = "weight_99" if where == "weights" else "opaque_obj_0"
        entry = {"path_name": name, "is_param": False, "use_pickle": True, "tensor_meta": None}
        listing = f"{root}/data/{where}/model_{where}_config.json"
        files[listing] = json.dumps({"config": json.loads(files[listing])["config"] | {"x": entry}})
        planted = saved.getvalue() if where == "weights" else pickle.dumps(Planted(sign))
        files[f"{root}/data/{where}/{name}"] = planted
    with zipfile.ZipFile(export / "model.pt2", "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    assert generate("scripted", export, tmp_path / "out.txt") == 2
    assert "TRAINLIB_ALLOW_PICKLE=1" in capsys.readouterr().err and not sign.exists()
    with pytest.raises(UserError, match="holds a pickle"):
        train("scripted", tmp_path / "new", base_model=export)
    if where != "constants":  # which not every torch can load
        monkeypatch.setenv("TRAINLIB_ALLOW_PICKLE", "1")
        generate("scripted", export, tmp_path / "out.txt")
        assert sign.exists()


@pytest.mark.skipif(sys.platform == "win32", reason="no such file name there")
@pytest.mark.parametrize("stem", ["a`<img src=x>`b", "``\n\n<img src=x>", "[a](b) *c*"])
def test_a_files_name_is_text_in_the_card(trained, tmp_path, stem):
    data = shutil.copy(trained("gpt")[0], tmp_path / f"{stem}.txt")
    train("gpt", tmp_path / "run", data_path=data, val_path=data, total_steps=1)
    page = MarkdownIt().render(card(tmp_path / "run"))
    shown = " ".join(stem.splitlines()).replace("<", "&lt;").replace(">", "&gt;")
    assert "<img" not in page and page.count(f"<code>{shown}.txt</code>") == 2
