"""What `trainlib preview flow` counts and shows."""

import datasets
import numpy as np
import pytest
import torch
from picture_data import CAPTIONS, parquet, png, put, settings, with_splits
from PIL import Image

import trainlib
from trainlib.families.flow.text_encoder import choose_tokenizer
from trainlib.recipes.base import first_rows
from trainlib.recipes.flow import FlowRecipe


def kohya(folder):
    for number in range(14):
        name = f"{'3_dog' if number % 2 else '1_cat'}/{number}"
        picture = png((number, 0, 0), [(16, 16), (40, 20), (20, 40)][number % 3])
        put(folder, {f"{name}.png": picture, f"{name}.txt": f"picture {number}"})
    return put(folder, {"1_cat/x.png": "broken", "3_dog/0.npz": "x"})


PREVIEWS = {
    "kohya": lambda folder: {"data_path": kohya(folder), "folder_repeats": True, "batch_size": 4},
    "shards": lambda folder: {"data_path": with_splits(folder, "shards"), "batch_size": 2},
    "latents": lambda folder: {"data_path": with_splits(folder, "latents"), "batch_size": 2},
    "emoji": lambda _: {},
    "scenes": lambda _: {"sample_set": "scenes", "sample_pictures": 20},
}


@pytest.mark.parametrize("kind", PREVIEWS)
def test_a_preview_counts_what_a_run_does(kind, tmp_path, monkeypatch, capsys):
    fields = PREVIEWS[kind](tmp_path / "data") | {"save_dir": tmp_path / "run", "epochs": 1}
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.Module, "__init__", lambda *_: pytest.fail("a network was made"))
        shown = trainlib.preview("flow", "smoke", tmp_path / "shown", **fields)
    said = capsys.readouterr().out
    assert not (tmp_path / "run").exists() and not shown["sampled"]
    summary = trainlib.train(
        "flow", "smoke", preview_every=0, device="cpu", progress=False, **fields
    )
    train, held = FlowRecipe.load(tmp_path / "run", device="cpu").data()
    assert (shown["train"], shown["held_out"]) == (len(train), len(held))
    assert (shown["updates"], shown["skipped"]) == (summary["step"], summary["examples_skipped"])
    first, _ = first_rows(train, settings(**fields))
    assert f"first batch\n  {train.captions(first.indices)[0]}\n" in said
    assert [file.name for file in shown["media"]] == ["pictures.png"] * (kind != "latents")


def test_a_preview_names_what_is_left_out_cut_and_repeated(tmp_path, monkeypatch, capsys):
    folder = with_splits(tmp_path / "a", "caption files")
    long, wide = " ".join(map(str, range(100))), Image.new("RGB", (90, 30), "red")
    wide.paste("lime", (15, 0, 75, 30))
    wide.save(folder / "train/wide.png")
    copies = {"train/again.png": png("blue"), "train/again.txt": "all blue", "train/wide.txt": long}
    copies |= {"validation/a.png": png("red"), "validation/a.txt": "all red", "train/b.png": "x"}
    put(folder, copies | {"train/lost.txt": "a", "train/a.mp4": "x"})
    choose_tokenizer(settings(), CAPTIONS)[0].save_pretrained(tmp_path / "llm")  # and no weights
    fields = {"data_path": folder, "max_text_tokens": 16, "text_encoder_path": tmp_path / "llm"}
    shown = trainlib.preview("flow", "smoke", tmp_path / "shown", **fields)
    assert [shown[name] for name in ("cut", "skipped", "repeated", "in_both")] == [1, 2, 1, 1]
    assert {name: role for name, role in shown["files"].items() if role != "train"} == {
        **dict.fromkeys([f"validation/{name}.png" for name in "01a"], "held out"),
        "test/0.png": "the test split",
        "train/lost.txt": "beside no file",
        "train/a.mp4": "this recipe reads no .mp4 files",
    }
    said = capsys.readouterr().out
    assert "16 x 16 (3), 20 x 12 (1)" in said and "cropped by more than a fifth: 1" in said
    sheet = np.asarray(Image.open(shown["media"][0]).convert("RGB"))
    is_lime = (sheet[..., 1] > 240) & (sheet[..., 0] < 60)
    assert is_lime.any(0).sum() / is_lime.any(1).sum() == pytest.approx(20 / 12, rel=0.05)
    assert not ((sheet[..., 0] > 240) & (sheet[..., 1] < 60)).any()  # it has lost its red ends


@pytest.mark.parametrize("kind", ["files", "shards", "latents"])
@pytest.mark.parametrize("limit", [None, 300])
def test_a_preview_of_much_data_estimates_from_a_sample(kind, limit, tmp_path, monkeypatch):
    monkeypatch.setattr(FlowRecipe, "sample_bytes", 80_000)
    noise, folder = np.random.default_rng(0), tmp_path / "data"
    some = [{"image": png("red") + noise.bytes(2000), "text": f"a {n}"} for n in range(600)]
    if kind == "files":
        put(folder, {f"{n}.png": row["image"] for n, row in enumerate(some)})
    elif kind == "shards":
        for number in range(3):
            parquet(folder / f"{number}.parquet", some[number::3])
    else:
        columns = {"vae": noise.random((600, 4, 8, 8)), "text": ["a"] * 600}
        datasets.Dataset.from_dict(columns).save_to_disk(folder)
    fields = {"data_path": folder, "limit": limit, "trigger_word": "a", "val_share": 0.1}
    shown, total = (
        trainlib.preview("flow", "smoke", tmp_path / "shown", epochs=1, **fields),
        limit or 600,
    )
    assert shown["sampled"] and shown["train"] == pytest.approx(0.9 * total, rel=0.1)
    assert shown["held_out"] == pytest.approx(0.1 * total, rel=0.15)
    assert shown["updates"] == pytest.approx(0.9 * total / 8, rel=0.1)
