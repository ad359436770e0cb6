"""Users' folders of pictures: other trainers' conventions, and long preparation."""

import numpy as np
import pytest
import torch
from PIL import Image

import trainlib
from trainlib.core.errors import UserError
from trainlib.core.samplers import Rows
from trainlib.families.flow import latents as latents_module
from trainlib.families.flow.picture_sets import read_set
from trainlib.families.flow.text_encoder import caption_source, new_text_encoder, save_text_encoder
from trainlib.families.flow.vae import encode_pixels, new_vae
from trainlib.recipes.flow import FlowConfig, FlowRecipe

CPU = torch.device("cpu")


def write(folder, captions):
    """A picture of noise for each name, and its caption in the file of that name."""
    for number, (name, caption) in enumerate(captions.items()):
        (note := folder / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(256, size=(16, 16, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(note.with_suffix(".png"))
        if caption:
            note.write_text(caption, encoding="utf-8")
    return folder


def captions_of(folder, **fields):
    found = read_set(FlowConfig.from_preset("smoke", **fields), folder)
    return {file.stem: text for file, text in zip(found.files, found.captions, strict=True)}


def train(folder, **fields):
    settings = {"total_steps": 1, "preview_every": 0, "device": "cpu", "progress": False}
    return trainlib.train("flow", "smoke", save_dir=folder, **settings | fields)


@pytest.fixture
def kohya(tmp_path):
    names = {"3_ohwx dog/a.txt": "ohwx, red, outdoors, sitting", "3_ohwx dog/b.caption": "a dog"}
    names |= {"3_ohwx dog/c.txt": None, "1_dog/d.txt": "dog, blue", "e.txt": "x, y", "f.txt": None}
    return write(tmp_path / "img", names)


def test_each_convention_is_a_setting(kohya):
    usual = captions_of(kohya)
    assert usual.keys() == set("abde") and usual["b"] == "a dog"
    assert captions_of(kohya, caption_extension=".txt").keys() == set("ade")
    assert captions_of(kohya, caption_extension=".caption") == {"b": "a dog"}
    assert captions_of(kohya, folder_repeats=True) == usual | {"c": "ohwx dog"}
    assert captions_of(kohya / "3_ohwx dog", folder_repeats=True)["c"] == "ohwx dog"
    assert captions_of(kohya, trigger_word="zwx") == usual | dict.fromkeys("cf", "zwx")
    (kohya / "e.caption").write_text("gives way")
    assert captions_of(kohya) == usual


def test_a_notice_suggests_the_setting(kohya, tmp_path, capsys):
    train(tmp_path / "a", data_path=kohya, caption_extension=".txt")
    said = capsys.readouterr().out
    assert "set folder_repeats" in said and "set caption_extension .caption" in said
    bare = write(tmp_path / "2024_holiday", {"a.txt": None, "b.txt": None})
    with pytest.raises(UserError, match="no usable picture"):
        train(tmp_path / "b", data_path=bare)
    said = capsys.readouterr().out
    assert "trigger_word" in said and "folder_repeats" not in said


def test_repeats_flips_and_shuffling_touch_only_training(kohya, tmp_path):
    fields = {"folder_repeats": True, "flip": True, "shuffle_tags": True, "keep_tags": 1}
    held = write(tmp_path / "5_held", {"z.txt": "a, b, c, d"})
    summary = train(tmp_path / "run", data_path=kohya, val_path=held, caption_dropout=0, **fields)
    assert summary["examples_used"] == 3 * 3 + 1 + 1 and summary["examples_skipped"] == 1
    recipe = FlowRecipe.load(tmp_path / "run", device="cpu")
    examples, val = recipe.data()
    row = examples.latents.captions.index("ohwx, red, outdoors, sitting")
    pixels = torch.from_numpy(np.array(Image.open(kohya / "3_ohwx dog/a.png"))).permute(2, 0, 1)
    both = encode_pixels(recipe._painter().vae, torch.stack([pixels, pixels.flip(-1)]))
    asked, sides = [], []
    examples.text = lambda captions: asked.extend(captions) or {}
    for step in range(60):
        batch = examples.batch(Rows(np.array([row]), step=step))
        errors = (batch["noisy"] - batch["t"] * batch["velocity"] - both).abs().amax((1, 2, 3))
        assert errors.min() < 0.01 < errors.max()
        sides.append(int(errors.argmin()))
    assert len(val) == 1 and (sides[0], asked[0]) == (0, "ohwx, red, outdoors, sitting")
    assert 15 < sum(sides) < 45
    assert len(set(asked)) == 6 and all(caption.startswith("ohwx, ") for caption in asked)


def test_repeated_pictures_stay_on_one_side_of_the_split(tmp_path):
    folder = write(tmp_path / "img", {f"4_a/{n}.txt": f"picture {n}" for n in range(10)})
    train(tmp_path / "run", data_path=folder, folder_repeats=True, val_share=0.2)
    kept, held = (part.latents.captions for part in FlowRecipe.load(tmp_path / "run").data())
    assert (len(kept), len(held)) == (32, 2) and not set(kept) & set(held)
    (folder / "4_a").rename(folder / "0_a")
    with pytest.raises(UserError, match="ask for 0 repeats"):
        train(tmp_path / "none", data_path=folder, folder_repeats=True)


def stopping(function, sizes):
    """`function`, noting the size of its second argument, and interrupted at its second call."""

    def counted(first, items, *rest):
        sizes.append(len(items))
        if len(sizes) == 2:
            raise KeyboardInterrupt
        return function(first, items, *rest)

    return counted


def test_encoding_pictures_goes_on_after_a_stop(tmp_path, monkeypatch):
    (vae := new_vae([4, 4], 4)).save_pretrained(tmp_path / "vae")
    pictures = read_set(FlowConfig.from_preset("smoke", max_aspect=1, sample_pictures=150), None)
    monkeypatch.setattr(latents_module, "encode_pixels", stopping(encode_pixels, sizes := []))
    arguments = pictures, tmp_path / "vae", tmp_path / "cache", CPU
    with pytest.raises(KeyboardInterrupt):
        latents_module.encode_pictures(*arguments)
    found = latents_module.encode_pictures(*arguments)
    assert sizes == [64, 64, 64, 22] and not list(tmp_path.glob("cache/.unfinished/*"))
    expected = encode_pixels(vae, torch.stack([pictures.pixels(n) for n in range(150)]))
    assert torch.allclose(torch.stack([found.tensor(n) for n in range(150)]), expected, atol=5e-3)


def test_encoding_captions_goes_on_after_a_stop(tmp_path, monkeypatch):
    captions = [f"{n:03}" + " cat" * (n // 200) for n in range(600)]
    encoder = save_text_encoder(tmp_path, *new_text_encoder(captions, 16), 32, True, False)
    states, mask = encoder.embed(captions, CPU)
    monkeypatch.setattr(type(encoder), "embed", stopping(type(encoder).embed, sizes := []))
    with pytest.raises(KeyboardInterrupt):
        caption_source(encoder, captions, tmp_path / "cache", 1, CPU)
    found = caption_source(encoder, captions, tmp_path / "cache", 1, CPU)(captions)
    assert sizes == [256, 256, 256, 89] and torch.equal(found["text_mask"], mask)
    assert torch.allclose(found["text"], states, atol=1e-5)
