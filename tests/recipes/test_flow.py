"""The flow recipe: conditioning, sampling, training options and the export."""

import json
import shutil
import subprocess
from types import SimpleNamespace

import nbformat
import numpy as np
import pytest
import torch
from datasets import Dataset
from diffusers import DiffusionPipeline, UNet2DConditionModel
from PIL import Image
from places import ROOT, STORED_RUNS
from processes import PYTHON
from safetensors.torch import load_file

import trainlib
from trainlib.commands.main import main
from trainlib.core.errors import UserError
from trainlib.core.reporting import read_log
from trainlib.core.task import MedianBalancer
from trainlib.core.trainer import check_fusable
from trainlib.data.tokenizers import END
from trainlib.families.flow.networks import encode_pixels, new_unet, new_vae
from trainlib.families.flow.pictures import to_image
from trainlib.families.flow.text_encoder import caption_tokens, choose_tokenizer, new_language_model
from trainlib.families.flow.text_to_image import TextToImageModel
from trainlib.recipes.flow import FlowConfig, FlowRecipe

CPU = torch.device("cpu")
WEIGHTS = "export/unet/diffusion_pytorch_model.safetensors"
CAPTIONS = ["a red heart", "", "a long caption, about a small green square on a white page"]


def train(folder, preset="smoke", **fields):
    settings = {"total_steps": 4, "preview_every": 0, "device": "cpu", "progress": False}
    trainlib.train("flow", preset, save_dir=folder, **settings | fields)
    return folder


def save_language_model(folder, width):
    tokenizer, _ = choose_tokenizer(FlowConfig(from_config=True), CAPTIONS)
    tokenizer.save_pretrained(folder)
    new_language_model(tokenizer, width).save_pretrained(folder)


def distance(run, other):
    mine, theirs = load_file(run / WEIGHTS), load_file(other / WEIGHTS)
    assert mine.keys() == theirs.keys()
    return float(torch.cat([(mine[name] - theirs[name]).flatten() for name in mine]).abs().mean())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("flow"), preview_every=2, save_every=2, keep_last=0)


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    """Models and latents as a user has them: made by other code, in folders of their own."""
    folder = tmp_path_factory.mktemp("theirs")
    torch.manual_seed(0)
    save_language_model(folder / "llm", 32)
    new_unet(4, 32, [32], 1).save_pretrained(folder / "unet")
    new_vae([4, 4], 4).save_pretrained(folder / "vae")
    for name, channels in {"latents": 4, "other_latents": 8}.items():
        latents = [torch.randn(channels, 4, 3 + row % 2) for row in range(10)]
        texts = [f"The image shows heart {row}" for row in range(10)]
        Dataset.from_dict({"vae": latents, "text": texts}).save_to_disk(folder / name)
    names = {"base_model": "unet", "vae_path": "vae", "text_encoder_path": "llm"}
    return {key: folder / name for key, name in (names | {"data_path": "latents"}).items()}


def test_balancer_uses_the_median_of_its_window():
    balancer = MedianBalancer({"a": 0.9, "b": 0.1}, window=3)
    for value in (100.0, 100.0, 2.0, 1e9, 3.0):
        balancer.update({"a": value, "b": 0.5})
    assert balancer.combine({"a": torch.tensor(3.0), "b": torch.tensor(0.5)}) == pytest.approx(1)


def test_log_has_raw_losses_and_the_weights_that_were_used(run):
    log = read_log(run / "train_log.csv")
    assert log["mse"] == log["batch_loss"] and log["mse_weight"][0] == pytest.approx(0.9)
    assert log["mae_weight"][3] == pytest.approx(0.1 / np.median(log["mae"][:3]))


def test_resume_is_exact(run, tmp_path):
    train(tmp_path, resume=run / "checkpoints/step_000002", total_steps=None)
    assert distance(run, tmp_path) == 0
    assert read_log(run / "train_log.csv") == read_log(tmp_path / "train_log.csv")


def test_previews_leave_training_untouched(theirs, run, tmp_path):
    names = {file.name.removeprefix("step_00000") for file in (run / "samples").iterdir()}
    assert names == {"0.png", "0_vae.png", "0_captions.json", "2.png", "4.png"}
    assert len(json.loads((run / "samples/step_000000_captions.json").read_text())) == 3
    fields = theirs | {"base_model": None, "dropout": 0.3}  # which evaluation mode would turn off
    watched = train(tmp_path / "watched", preview_every=1, **fields)
    assert distance(watched, train(tmp_path / "unwatched", **fields)) == 0
    assert distance(watched, train(tmp_path / "no dropout", **fields | {"dropout": 0})) > 0


@pytest.mark.parametrize(
    "change", [{"text_cache_gb": 0}, {"gradient_checkpointing": True}, {"micro_batch_size": 3}]
)
def test_saving_memory_changes_nothing(run, tmp_path, change):
    mine, usual = (read_log(f / "train_log.csv") for f in (train(tmp_path, **change), run))
    assert mine["batch_loss"] == pytest.approx(usual["batch_loss"], rel=1e-4)


@pytest.mark.parametrize("optimizer", ["adamw", "adamw8bit"])
def test_fused_backward_equals_the_ordinary_update(tmp_path, optimizer):
    fields = {"warmup_steps": 2, "percentile_clip": 50, "optimizer": optimizer}
    fused = train(tmp_path / "fused", fused_backward=True, gradient_checkpointing=True, **fields)
    assert distance(fused, train(tmp_path / "ordinary", grad_clip=0, **fields)) < 1e-7
    assert len(set(read_log(fused / "train_log.csv")["lr"])) > 2


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"accumulate_steps": 2}, "accumulation"),
        ({"grad_clip": 1}, "global clipping"),
        ({"precision": "fp16"}, "fp16"),
    ],
)
def test_fused_backward_refuses_by_name(tmp_path, fields, name):
    with pytest.raises(UserError, match=f"fused_backward cannot work with {name}"):
        train(tmp_path, fused_backward=True, **fields)


def test_fused_backward_refuses_two_ranks():
    config = FlowConfig.from_preset("full", fused_backward=True)
    hardware = SimpleNamespace(ranks=2, precision="bf16")
    with pytest.raises(UserError, match="cannot work with several ranks"):
        check_fusable(SimpleNamespace(config=config, hardware=hardware))


def test_save_barrier_holds_back_a_worse_export(run):
    recipe, wanted = FlowRecipe.load(run, device="cpu"), []
    recipe.config = recipe.config.replace(save_barrier=1.01)
    for loss in (1.0, 1.005, 1.02, 0.9, 1.0):
        recipe.balancer.load_state_dict({"mse": [loss], "mae": [loss]})
        wanted.append(recipe.wants_export())
    assert wanted == [True, True, False, True, False]


def test_export_is_the_average_and_leaves_the_weights_alone(run, tmp_path):
    average = load_file(run / "checkpoints/step_000004/average.safetensors")
    recipe = FlowRecipe.load(run, device="cpu")
    recipe.export(tmp_path)
    half = UNet2DConditionModel.from_pretrained(tmp_path, subfolder="unet", variant="fp16")
    for name, weight in load_file(run / WEIGHTS).items():
        assert torch.equal(weight, average[name])
        assert torch.equal(weight, recipe.model.get_parameter(name))
        assert torch.equal(weight.half(), half.get_parameter(name).half())


def test_a_moved_export_generates(run, tmp_path):
    export = shutil.copytree(run / "export", tmp_path / "moved")
    for name, seed in {"a": 1, "b": 1, "c": 2}.items():
        trainlib.generate(export, "$x$ ../ <b>", out=tmp_path / f"{name}.png", seed=seed, width=24)
    a, b, c = (Image.open(tmp_path / f"{name}.png") for name in "abc")
    assert a.size == (24, 16) and a.tobytes() == b.tobytes() != c.tobytes()
    with pytest.raises(UserError, match="multiples of 4"):
        trainlib.generate(export, "a", out=tmp_path / "d.png", width=17)
    with pytest.raises(UserError, match=r"Name a \.png"):
        trainlib.generate(export, "a", out=tmp_path / "d.txt")


def test_a_run_as_base_model_brings_its_parts(run, tmp_path):
    train(tmp_path, base_model=run)
    before, after = (read_log(folder / "eval_log.csv")["val_loss"] for folder in (run, tmp_path))
    assert after[0] == pytest.approx(before[-1], rel=1e-6)


def test_lora_on_a_foreign_unet_loads_in_diffusers(theirs, tmp_path):
    train(tmp_path, use_lora=True, lr=0.01, **theirs)
    settings = json.loads((tmp_path / "export/conditioning.json").read_text())
    assert not settings["mask_template"] and not settings["standardize"]
    assert all(
        "lora" in n for n in load_file(tmp_path / "checkpoints/step_000004/model.safetensors")
    )

    inputs = torch.randn(1, 4, 4, 4), 500, torch.randn(1, 3, 32)
    trained = FlowRecipe.load(tmp_path, device="cpu").model(*inputs).sample
    unet = UNet2DConditionModel.from_pretrained(theirs["base_model"])
    assert (unet(*inputs).sample - trained).abs().max() > 0.01
    unet.load_lora_adapter(tmp_path / "export/lora", prefix=None, use_safetensors=True)
    merged = UNet2DConditionModel.from_pretrained(tmp_path / "export/unet")
    for model in (unet, merged):
        torch.testing.assert_close(model(*inputs).sample, trained, atol=1e-4, rtol=1e-4)


def test_full_preset_previews_through_each_epoch(theirs, tmp_path):
    fields = {"total_steps": None, "preview_every": None, "previews_per_epoch": 2, "epochs": 2}
    train(tmp_path, "full", batch_size=3, sample_steps=1, eval_every=100, **theirs | fields)
    assert len(list((tmp_path / "samples").glob("step_??????.png"))) == 5


def test_the_cards_code_makes_what_generate_does(run, theirs, tmp_path):
    foreign = train(tmp_path / "foreign", negative_prompt="low quality", **theirs)
    for folder in (run, foreign):
        trainlib.generate(folder, "red heart", out=tmp_path / "a.png", seed=0, device="cpu")
        exec(FlowRecipe.load(folder).loading_code, found := {"folder": str(folder / "export")})
        assert np.allclose(found["picture"], Image.open(tmp_path / "a.png"), atol=1)


def generated(run, prompt, file, **options):
    trainlib.generate(run, prompt, out=file, **{"seed": 3, "device": "cpu"} | options)
    return np.asarray(Image.open(file), int)


def piped(pipeline, prompt, **options):
    [picture] = pipeline(prompt, generator=torch.Generator().manual_seed(3), **options).images
    return np.asarray(picture, int)


def test_the_pipeline_makes_what_generate_does(run, tmp_path):
    pipeline = DiffusionPipeline.from_pretrained(run / "export", trust_remote_code=True)
    ours = {"steps": 3, "guidance": 2.5, "negative_prompt": "blue", "width": 24}
    names = {
        "num_inference_steps": 3,
        "guidance_scale": 2.5,
        "negative_prompt": "blue",
        "width": 24,
    }
    for prompt in ("", " a cat ", f"a {END} b", "red heart " * 200):
        wanted = generated(run, prompt, tmp_path / "a.png", **ours)
        assert np.abs(piped(pipeline, prompt, **names) - wanted).max() <= 1
    randoms = [torch.Generator().manual_seed(seed) for seed in range(4)]
    four = pipeline(["a", "a red heart"], num_images_per_prompt=2, generator=randoms).images
    assert np.allclose(four[3], generated(run, "a red heart", tmp_path / "a.png"), atol=1)


def test_the_pipeline_needs_no_trainlib_and_trainlib_never_runs_it(run, tmp_path):
    export = shutil.copytree(run / "export", tmp_path / "moved")
    code = f"import sys; sys.modules['trainlib'] = None; folder = {str(export)!r}\n"
    code += FlowRecipe.load(run).loading_code + "picture.save('theirs.png')"
    subprocess.run([PYTHON, "-c", code], cwd=tmp_path, check=True)
    (export / "pipeline.py").write_text("raise SystemExit('the export was run')")
    ours = generated(export, "red heart", tmp_path / "a.png", seed=0)
    assert np.allclose(Image.open(tmp_path / "theirs.png"), ours, atol=1)
    train(tmp_path / "tuned", base_model=export, total_steps=1)


def test_the_bases_pipeline_takes_our_adapter(run, tmp_path):
    tuned = train(
        tmp_path / "tuned", base_model=run, use_lora=True, lr=0.02, lora_rank=4, lora_alpha=12
    )
    wanted = generated(tuned, "red heart", tmp_path / "a.png")
    pipeline = DiffusionPipeline.from_pretrained(run / "export", trust_remote_code=True)
    before = piped(pipeline, "red heart")
    assert np.abs(before - wanted).max() > 5
    pipeline.load_lora_weights(tuned / "export/lora")
    assert np.abs(piped(pipeline, "red heart") - wanted).max() <= 1
    pipeline.unload_lora_weights()
    assert np.array_equal(piped(pipeline, "red heart"), before)


def test_count_numbers_the_files_and_each_says_how_to_make_it_again(run, tmp_path):
    words = ["generate", str(run), "--prompt", "лягушка", "--out", str(tmp_path / "frog.png")]
    assert main([*words, "--count", "3", "--guidance", "2"]) == 0
    assert sorted(file.name for file in tmp_path.iterdir()) == [f"frog_{n}.png" for n in (1, 2, 3)]
    pictures = [Image.open(tmp_path / f"frog_{n}.png") for n in (1, 2, 3)]
    assert len({picture.tobytes() for picture in pictures}) == 3
    settings = json.loads(pictures[2].text["trainlib"])
    assert pictures[2].text["parameters"].startswith("лягушка\n")
    assert f"CFG scale: 2.0, Seed: {settings['seed']}," in pictures[2].text["parameters"]
    trainlib.generate(run, out=tmp_path / "again.png", **settings)
    assert Image.open(tmp_path / "again.png").tobytes() == pictures[2].tobytes()
    assert main([*words, "--count", "0"]) == 2
    assert main([*words, "--count", "2", "--image", str(tmp_path / "frog_2.png")]) == 2


def test_generate_names_the_words_that_training_never_had(run, theirs, tmp_path, capsys):
    def said(model, prompt):
        capsys.readouterr()
        trainlib.generate(model, prompt, out=tmp_path / "a.png", steps=1)
        return capsys.readouterr().out

    assert said(run, "Red, HEART!") == said(run, "") == ""
    unseen, known = said(run, "red ohwx, zebu heart").splitlines()
    assert unseen.endswith(": ohwx, zebu.") and " heart, " in known and "ohwx" not in known

    (folder := tmp_path / "pictures").mkdir()
    for name in "abcd":
        Image.effect_noise((16, 16), 50).save(folder / f"{name}.png")
    tuned = train(tmp_path / "tuned", base_model=run, data_path=folder, trigger_word="ohwx")
    assert said(tuned, "red ohwx, zebu heart").splitlines()[0].endswith(": zebu.")

    (tuned / "export/words.txt").unlink()
    assert "zebu" not in said(tuned / "export", "zebu")
    assert said(train(tmp_path / "foreign", total_steps=1, **theirs), "zebu") == ""


def test_a_file_of_prompts_lists_the_known_words_once(run, tmp_path, capsys):
    (tmp_path / "prompts.txt").write_text("ohwx\nred heart\nzebu\n")
    trainlib.generate(run, prompts=tmp_path / "prompts.txt", out=tmp_path / "made", steps=1)
    said = capsys.readouterr().out
    assert said.count("No training caption") == 2 and said.count("that it knows") == 1


@pytest.mark.filterwarnings("ignore:.*non-interactive")
def test_your_turn_in_lesson_07_needs_only_the_settings_and_imports(
    run, tmp_path, monkeypatch, capsys
):
    notebook = nbformat.read(ROOT / "nbs/07_text_to_image.ipynb", 4)
    cells = {cell.id: cell.source for cell in notebook.cells if cell.cell_type == "code"}
    settings, imports, *_ = cells.values()
    monkeypatch.setattr(torch, "set_printoptions", lambda **options: None)

    def said(save_dir):
        names = {"In": [f"{settings}\nsave_dir = {str(save_dir)!r}"]}
        for source in (*names["In"], imports, cells["your-scene"]):
            exec(source, names)
        assert len(names.get("panels", ())) == 8
        names["plt"].close("all")
        return capsys.readouterr().out

    exec(cells["your-scene"], {})
    assert "the settings and the imports" in capsys.readouterr().out
    assert "comes with the course" in said(tmp_path / "none")
    assert "boot" in said(run).splitlines()[0]


def test_strength_goes_from_the_starting_picture_to_none_of_it(run, tmp_path):
    pixels = torch.randint(256, (3, 16, 16), dtype=torch.uint8)
    to_image(pixels).save(start := tmp_path / "start.png")
    model = TextToImageModel.load(run / "export", CPU)
    kept = np.asarray(to_image(model.decode(encode_pixels(model.vae, pixels[None]))[0]))
    made = [
        generated(run, "a", tmp_path / "a.png", image=start, strength=s) for s in (1e-4, 0.3, 1)
    ]
    faint, some, whole = (np.abs(picture - kept).mean() for picture in made)
    assert faint < 0.1 < some < whole
    assert np.array_equal(made[2], generated(run, "a", tmp_path / "a.png"))
    Image.new("RGBA", (400, 100)).save(start)
    assert generated(run, "a", tmp_path / "a.jpg", image=start).shape == (8, 32, 3)
    start.write_text("not one")
    cases = {"not a picture": {"image": start}, "Give image": {"strength": 0.5}}
    cases |= {"strength cannot": {"image": start, "strength": 2}, "exist": {"image": "nowhere.png"}}
    for message, options in cases.items():
        with pytest.raises(UserError, match=message):
            trainlib.generate(run, "a", out=tmp_path / "a.png", **options)


def test_a_run_that_has_memorised_says_so(theirs, tmp_path, capsys):
    latents = torch.randn(8, 4, 2, 2, generator=torch.Generator().manual_seed(1))
    texts = ["cat", "dog", "red heart", "sun", "a b c", "green", "page", "square"]
    Dataset.from_dict({"vae": latents, "text": texts}).save_to_disk(tmp_path / "data")
    fields = {"data_path": tmp_path / "data", "val_share": 0.4, "judged_pictures": 4, "guidance": 1}
    fields |= {"total_steps": 150, "eval_every": 150, "optimizer": "muon", "lr": 0.01}
    run = train(tmp_path / "run", sample_steps=8, unet_pointwise=True, **fields)
    assert capsys.readouterr().out.count("has memorised") == 1
    log, measures = read_log(run / "eval_log.csv"), trainlib.evaluate(run, device="cpu")
    assert log["copied"][0] == 0 and log["copied"][-1] == measures["copied"] >= 0.75
    assert measures["sample_distance"] < measures["held_out_distance"] / 2
    assert "has memorised" in capsys.readouterr().out


def test_pretrained_names_are_what_a_run_loads(tmp_path):
    def names(preset, **fields):
        return FlowConfig.from_preset(preset, **fields).pretrained_names()

    assert names("cpu") == names("gpu") == ["HuggingFaceTB/SmolLM2-135M-Instruct"]
    assert names("smoke") == names("cpu", from_config=True, base_model="their/unet") == []
    parts = {"vae_path": "their/vae", "text_encoder_path": "their/llm", "tokenizer_path": "words"}
    assert names("full", base_model="their/unet", **parts) == ["their/unet", *parts.values()]
    (tmp_path / "conditioning.json").write_text('{"name": "their/llm"}')
    assert names("cpu", base_model=tmp_path) == [str(tmp_path), "their/llm"]


def test_a_changed_latent_stops_a_resume(theirs, tmp_path):
    values = np.zeros((300, 4, 2, 2), np.float32)

    def save():
        shutil.rmtree(tmp_path / "data", ignore_errors=True)
        Dataset.from_dict({"vae": values, "text": ["a"] * 300}).save_to_disk(tmp_path / "data")

    save()
    fields = theirs | {"data_path": tmp_path / "data"}
    train(tmp_path / "run", total_steps=1, **fields)
    values[2, 0, 0, 0] = 1
    save()
    with pytest.raises(UserError, match="is not what"):
        train(tmp_path / "more", resume=tmp_path / "run", **fields)


def test_markup_in_captions_stays_text(theirs, tmp_path):
    captions = ["=1+1", "$x^$", "<b>bold", "../../b"]
    (folder := tmp_path / "мои фото").mkdir()
    for number, caption in enumerate(captions):
        Image.effect_noise((16, 16), 50).save(folder / f"{number}.png")
        (folder / f"{number}.txt").write_text(caption)
    fields = {"data_path": folder, "val_path": folder, "vae_path": theirs["vae_path"]}
    run = train(tmp_path / "run", total_steps=1, preview_every=1, preview_pictures=4, **fields)
    [shown] = json.loads((run / "samples/step_000000_captions.json").read_text())
    assert sorted(shown) == sorted(captions)
    assert all(file.name.startswith("step_00000") for file in (run / "samples").iterdir())
    assert {file.name for file in tmp_path.iterdir()} == {"мои фото", "run"}


def test_latents_without_a_vae_train_but_make_no_pictures(theirs, tmp_path, capsys):
    train(tmp_path, data_path=theirs["data_path"], preview_every=2)
    assert "No previews" in capsys.readouterr().out
    assert trainlib.evaluate(tmp_path, theirs["data_path"])["val_loss"] > 0
    found = {"folder": str(tmp_path / "export")}
    exec(FlowRecipe.load(tmp_path).loading_code, found)
    assert len(found["latent"]) == 4 and "picture" not in found
    with pytest.raises(UserError, match="vae_path"):
        trainlib.generate(tmp_path, "a heart", out=tmp_path / "a.png")


def test_parts_that_do_not_match_are_refused_before_training(theirs, tmp_path):
    other = theirs["data_path"].with_name("other_latents")
    save_language_model(tmp_path / "narrow", 16)
    cases = {
        "8 channels, but the UNet takes 4": {"data_path": other, "vae_path": None},
        "8 channels, but the VAE makes 4": {"data_path": other},
        "16 wide, but the UNet attends to 32": {"text_encoder_path": tmp_path / "narrow"},
        "Give text_encoder_path": {"text_encoder_path": None},
        "Give vae_path": {"data_path": None, "vae_path": None},
        "holds no AutoencoderKL": {"vae_path": theirs["base_model"]},
        "use_lora needs": {"use_lora": True, "base_model": None},
        "bucket_step must be": {"data_path": None, "bucket_step": 1},
        "full preset needs a trained VAE": {"preset": "full", "vae_path": None},
    }
    for message, change in cases.items():
        with pytest.raises(UserError, match=message):
            train(tmp_path / "run", **theirs | change)
        assert not (tmp_path / "run/train_log.csv").exists()


def test_skipped_pictures_are_counted_and_listed(theirs, tmp_path):
    (folder := tmp_path / "pictures").mkdir()
    for name in "abcde":
        Image.effect_noise((20, 20), 50).save(folder / f"{name}.png")
    (folder / "b.png").write_text("broken")
    (folder / "metadata.csv").write_text(
        "file_name,text\n" + "".join(f"{n}.png,x\n" for n in "abcdf")
    )
    run = train(tmp_path / "run", data_path=folder, vae_path=theirs["vae_path"])
    summary = json.loads((run / "summary.json").read_text())
    assert (summary["examples_used"], summary["examples_skipped"]) == (2, 3)
    lines = sorted((run / "skipped.txt").read_text().splitlines())
    places = [line.partition(":")[0] for line in lines]
    assert places == ["e.png", "metadata.csv, line 3", "metadata.csv, line 6"]


def test_the_settings_for_scenes_export_what_they_trained(theirs, tmp_path):
    fields = {"text_layers": 2, "text_template": 'A "picture" {{of: {}.', "lr": 0.01}
    run = train(tmp_path / "run", sample_set="scenes", **fields)
    recipe, model = FlowRecipe.load(run, device="cpu"), TextToImageModel.load(run / "export", CPU)
    assert recipe.model.mid_block.resnets[1].conv1.weight.shape[2:] == (1, 1)
    inputs = torch.randn(1, 4, 2, 2), 500, torch.randn(1, 3, 32)
    torch.testing.assert_close(model.unet(*inputs).sample, recipe.model(*inputs).sample)
    ids, _ = caption_tokens(model.text.tokenizer, model.text.template, "a frog", limit=64)
    assert model.text.tokenizer.decode(ids) == 'A "picture" {{of: a frog.'
    assert len(model.text.model.layers) == 2

    wanted = generated(run, "red heart", tmp_path / "a.png", seed=0)
    exec(recipe.loading_code, found := {"folder": str(run / "export")})
    assert np.allclose(found["picture"], wanted, atol=1)
    more = train(tmp_path / "more", sample_set="scenes", base_model=run)
    before, after = (read_log(folder / "eval_log.csv")["val_loss"] for folder in (run, more))
    assert after[0] == pytest.approx(before[-1], rel=1e-5)
    for name, value in {"text_layers": 4, "text_template": "no place"}.items():
        with pytest.raises(UserError, match=f"{name} cannot be"):
            train(tmp_path / "bad", **{name: value})


def test_a_released_run_exports_a_pipeline(tmp_path):
    shutil.unpack_archive(STORED_RUNS / "v1/flow.zip", tmp_path / "run")
    export = trainlib.export(tmp_path / "run", device="cpu")
    assert not (export / "words.txt").exists()
    pipeline = DiffusionPipeline.from_pretrained(export, trust_remote_code=True)
    assert np.allclose(piped(pipeline, "one"), generated(export, "one", tmp_path / "a.png"), atol=1)
