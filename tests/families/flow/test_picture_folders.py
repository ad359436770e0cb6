"""Folders made for other trainers: their conventions are settings."""

from pathlib import Path

import numpy as np
import pytest
import small
import torch
from picture_data import captions, read
from PIL import Image

import trainlib
from trainlib.core.errors import UserError
from trainlib.core.samplers import Rows
from trainlib.families.flow.networks import encode_pixels
from trainlib.recipes.flow import FlowRecipe


def write(folder, notes):
    """A picture of noise for each name, and its caption in the file of that name."""
    for number, (name, caption) in enumerate(notes.items()):
        (note := folder / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng([number, len(notes)]).integers(
            256, size=(16, 16, 3), dtype=np.uint8
        )
        Image.fromarray(pixels).save(note.with_suffix(".png"))
        if caption:
            note.write_text(caption, encoding="utf-8")
    return folder


def captions_of(folder, **fields):
    return {Path(record.file).stem: record.text for record in read(folder, **fields)}


def train(folder, **fields):
    return small.train("flow", folder, total_steps=1, **fields)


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
    assert "set folder_repeats" in said and "caption_extension" in said
    holiday = write(tmp_path / "2024_holiday", {"a.txt": None, "b.txt": None})
    with pytest.raises(UserError, match=r"Nothing in .* can be used.*trigger_word"):
        train(tmp_path / "b", data_path=holiday)
    trainlib.preview("flow", "smoke", tmp_path / "shown", data_path=holiday, trigger_word="zwx")
    assert "folder_repeats" not in capsys.readouterr().out


def test_repeats_flips_and_shuffling_touch_only_training(kohya, tmp_path):
    fields = {"folder_repeats": True, "flip": True, "shuffle_tags": True, "keep_tags": 1}
    held = write(tmp_path / "5_held", {"z.txt": "a, b, c, d"})
    summary = train(tmp_path / "run", data_path=kohya, val_path=held, caption_dropout=0, **fields)
    assert summary["examples_used"] == 3 * 3 + 1 + 1 and summary["examples_skipped"] == 1
    recipe = FlowRecipe.load(tmp_path / "run", device="cpu")
    examples, val = recipe.data()
    row = captions(examples.records).index("ohwx, red, outdoors, sitting")
    pixels = torch.from_numpy(np.array(Image.open(kohya / "3_ohwx dog/a.png"))).permute(2, 0, 1)
    sides = encode_pixels(recipe.text_to_image().vae, torch.stack([pixels, pixels.flip(-1)]))
    asked, used = [], []
    examples.text = lambda some: asked.extend(some) or {}
    for step in range(60):
        batch = examples.batch(Rows(np.array([row]), step=step))
        errors = (batch["noisy"] - batch["t"] * batch["velocity"] - sides).abs().amax((1, 2, 3))
        assert errors.min() < 0.01 < errors.max()
        used.append(int(errors.argmin()))
    assert len(val) == 1 and (used[0], asked[0]) == (0, "ohwx, red, outdoors, sitting")
    assert 15 < sum(used) < 45
    assert len(set(asked)) == 6 and all(caption.startswith("ohwx, ") for caption in asked)


def test_repeated_pictures_stay_on_one_side_of_the_split(tmp_path):
    folder = write(tmp_path / "img", {f"4_a/{n}.txt": f"picture {n}" for n in range(10)})
    train(tmp_path / "run", data_path=folder, folder_repeats=True, val_share=0.2)
    kept, held = (captions(part.records) for part in FlowRecipe.load(tmp_path / "run").data())
    assert (len(kept), len(held)) == (32, 2) and not set(kept) & set(held)
    (folder / "4_a").rename(folder / "0_a")
    with pytest.raises(UserError, match="ask for 0 repeats"):
        train(tmp_path / "none", data_path=folder, folder_repeats=True)
