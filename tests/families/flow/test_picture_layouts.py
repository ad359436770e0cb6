"""Pictures as they are published: beside their captions, in tables and in splits."""

import gzip
import json
import re
import tracemalloc

import huggingface_hub
import numpy as np
import pytest
import small
import torch
from picture_data import (
    CAPTIONS,
    COLOURS,
    SPLITS,
    bare,
    both,
    captions,
    dataset,
    parquet,
    png,
    put,
    read,
    rows,
    settings,
    table,
    with_splits,
)
from PIL import Image

import trainlib
from trainlib.core.errors import UserError
from trainlib.families.flow.pictures import (
    is_latent,
    pixels_of,
)
from trainlib.recipes.flow import FlowRecipe


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The folder of the data set someone/colours in the Hub's cache, with the Hub offline."""
    repository, commit = tmp_path / "hub/datasets--someone--colours", "0" * 40
    put(repository, {"refs/main": commit})
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return repository / "snapshots" / commit


def shards(folder):
    parquet(folder / "data/train-00000-of-00002.parquet", rows()[:4])
    parquet(folder / "data/train-00001-of-00002.parquet", rows()[4:])
    return put(folder, {"README.md": "# Colours", "banner.png": png("pink")})


def saved(folder):
    dataset().save_to_disk(folder, num_shards=2)
    return folder


def named_in_parquet(folder, name="metadata.parquet"):
    parquet(folder / name, [{"file_name": f"{c}.png", "caption": f"all {c}"} for c in COLOURS])
    return bare(folder)


def partly_embedded(folder):
    some = rows()
    some[0]["image"]["bytes"] = some[3]["image"]["bytes"] = None
    return parquet(bare(folder) / "a.parquet", some)


LAYOUTS = {
    "one file": lambda folder: parquet(folder / "a.parquet", rows()),
    "gzipped": lambda folder: put(
        folder, {"a.parquet.gz": gzip.compress(parquet(folder / "a", rows()).read_bytes())}
    ),
    "shards": shards,
    "saved": saved,
    "arrow": lambda folder: dataset().save_to_disk(folder) or next(folder.glob("*.arrow")),
    "other names": lambda folder: parquet(folder / "a.parquet", rows(COLOURS, "JPG", "Prompt")),
    "plain bytes": lambda folder: parquet(
        folder / "a.parquet", [row | {"image": row["image"]["bytes"]} for row in rows()]
    ),
    "a name too": lambda folder: parquet(
        folder / "a.parquet", [{"file_name": "gone.png"} | row for row in rows()]
    ),
    "lists": lambda folder: parquet(
        folder / "a.parquet", [row | {"text": [row["text"], "another"]} for row in rows()]
    ),
    "partly embedded": partly_embedded,
    "metadata.parquet": named_in_parquet,
    "any table": lambda folder: put(bare(folder), {"list.csv": table(header="image,caption")}),
    "a table below": lambda folder: put(bare(folder / "a"), {"metadata.csv": table()}).parent,
    "a stray table": lambda folder: put(small.pictures(folder), {"scores.csv": table(["red"])}),
    "a.png.txt": lambda folder: put(
        folder,
        {f"{n}.png": png(c) for n, c in enumerate(COLOURS)}
        | {f"{n}.png.txt": text for n, text in enumerate(CAPTIONS)},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_pictures(tmp_path, layout):
    clean, found = read(small.pictures(tmp_path / "clean")), read(LAYOUTS[layout](tmp_path / "a"))
    assert captions(found) == CAPTIONS and not found.reasons()
    assert all(torch.equal(pixels_of(found[n]), pixels_of(clean[n])) for n in range(6))
    assert torch.equal(pixels_of(found.take([4])[0]), pixels_of(clean[4]))


def test_the_fingerprint_follows_the_pictures_and_not_the_shards(tmp_path):
    whole = read(file := parquet(tmp_path / "a.parquet", rows())).fingerprint
    assert read(shards(tmp_path / "b")).fingerprint == whole
    parquet(file, [*rows()[:5], rows(["pink"])[0] | {"text": CAPTIONS[5]}])
    assert read(file).fingerprint != whole


def test_limit_and_exclude_prefixes_reach_across_shards(tmp_path):
    assert captions(read(shards(tmp_path), limit=5, exclude_prefixes=["gr"])) == [
        caption for caption in CAPTIONS[:5] if "green" not in caption
    ]
    assert captions(read(tmp_path, limit=4)) == CAPTIONS[:4]


def test_named_and_nested_columns(tmp_path):
    some = [{"x": {"y": r["image"]}, "notes": {"en": [r["text"]], "de": ["ja"]}} for r in rows()]
    file = parquet(tmp_path / "a.parquet", some)
    with pytest.raises(UserError, match=r"'x\.y', 'notes\.en'.*image_column.*text_column"):
        read(file)
    assert captions(read(file, image_column="x.y", text_column="notes.en")) == CAPTIONS
    assert captions(read(file, image_column="x.y", text_column="notes.de")) == ["ja"] * 6
    assert captions(read(file, image_column="x.y", trigger_word="zwx")) == ["zwx"] * 6
    with pytest.raises(UserError, match=r"a\.parquet, row 1: 'notes' must be text.*notes\.en"):
        read(file, image_column="x.y", text_column="notes")
    put(bare(tmp_path / "b"), {"metadata.csv": table(header="file_name,title")})
    with pytest.raises(UserError, match=r"'file_name,title'.*text_column"):
        read(tmp_path / "b")
    assert captions(read(tmp_path / "b", text_column="title")) == CAPTIONS
    put(tmp_path / "b", {"metadata.csv": table(header="")})
    assert captions(read(tmp_path / "b", image_column="1", text_column="2")) == CAPTIONS


def test_bad_rows_are_named(tmp_path):
    some = rows()
    some[1]["image"], some[2]["text"] = None, None
    some[3]["image"] = {"bytes": b"words", "path": None}
    some[4]["image"] = {"bytes": None, "path": "gone.png"}
    found = read(parquet(tmp_path / "a.parquet", some))
    assert captions(found) == ["all red", "all orange"]
    assert [re.split(r", or of| \(see", reason)[0] for reason in found.reasons()] == [
        "a.parquet, row 2: no picture",
        "a.parquet, row 3: no caption",
        "a.parquet, row 4: not a picture",
        "a.parquet, row 5: no such file as gone.png",
    ]
    put(bare(tmp_path / "b"), {"metadata.jsonl": '{"file_name": "red.png", "text": "a"}\n{"a": 1}'})
    with pytest.raises(UserError, match=r"metadata\.jsonl, line 2: no 'file_name'"):
        read(tmp_path / "b")


def test_embedded_pictures_are_not_held_in_memory(tmp_path):
    noise = np.random.default_rng(0)
    some = [{"image": png("red") + noise.bytes(200_000), "text": "a"} for _ in range(300)]
    file = parquet(tmp_path / "a.parquet", some, row_group_size=10)
    tracemalloc.start()
    found = read(file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(found) == 300 and peak < file.stat().st_size / 4


@pytest.mark.parametrize(
    "form",
    [
        *("shards", "saved", "latents", "caption files", "no train folder"),
        *("split tables", "one table", "a table each"),
    ],
)
def test_a_folders_own_splits_are_never_merged(tmp_path, form):
    folder, other = with_splits(tmp_path / "a", form), small.pictures(tmp_path / "b", ["grey"])
    parts = FlowRecipe.parts(settings(data_path=folder))
    train, held = parts.train, parts.held
    assert (captions(train), captions(held)) == (CAPTIONS[:3], CAPTIONS[3:5])
    assert is_latent(train[0]) == (form == "latents") and not (train.reasons() or held.reasons())
    assert both(folder, val_split="test") == [CAPTIONS[:3], CAPTIONS[5:]]
    assert both(folder, data_split="test") == [CAPTIONS[5:], CAPTIONS[3:5]]
    assert both(folder, val_path=other) == [CAPTIONS[:3], ["all grey"]]
    assert both(other, val_path=folder) == [["all grey"], CAPTIONS[3:5]]


def test_a_missing_picture_is_counted_in_its_own_split(tmp_path):
    (with_splits(tmp_path, "one table") / "validation/black.png").unlink()
    parts = FlowRecipe.parts(settings(data_path=tmp_path))
    train, held = parts.train, parts.held
    assert not train.reasons()
    assert held.reasons() == ["metadata.csv, line 6: no such file as validation/black.png"]


def test_a_shard_given_as_val_path_is_not_trained_on(tmp_path):
    held = shards(tmp_path) / "data/train-00001-of-00002.parquet"
    assert both(tmp_path, val_path=held) == [CAPTIONS[:4], CAPTIONS[4:]]


def test_a_hub_name_trains_and_evaluates(hub, tmp_path, capsys):
    files = "".join(f"\n  - split: {name}\n    path: data/{name}-*" for name in SPLITS)
    card = f"---\nconfigs:\n- config_name: default\n  data_files:{files}\n---\n"
    put(with_splits(hub, "shards"), {"README.md": card})
    run = tmp_path / "run"
    summary = small.train("flow", run, data_path="someone/colours", flip=True, folder_repeats=True)
    assert summary["examples_used"] == 3 and "(the test split)" in capsys.readouterr().out
    assert "validation-00000-of-00001.parquet" in (run / "export/README.md").read_text("utf-8")
    folder = with_splits(tmp_path / "folder", "caption files")
    for data in (None, "someone/colours", folder):
        assert trainlib.evaluate(run, data)["val_loss"] == pytest.approx(summary["val_loss"])


def test_a_linked_subfolder_is_read(tmp_path):
    folder = small.pictures(tmp_path / "a", COLOURS[:4])
    (folder / "more").symlink_to(small.pictures(tmp_path / "b", COLOURS[4:]))
    (folder / "loop").symlink_to(folder)
    assert captions(read(folder)) == CAPTIONS


def test_a_captioned_file_is_read_or_counted(tmp_path):
    Image.new("RGB", (16, 16), "red").save(tmp_path / "a.jfif", "JPEG")
    Image.new("RGB", (16, 16)).save(tmp_path / "d.dng", "TIFF", tiffinfo={254: 1})
    heic = b"\0\0\0\x18ftypheic" + bytes(100)
    put(tmp_path, {"b.HEIC": heic, "c.png": png("blue"), "c.heic": heic})
    found = read(put(tmp_path, {f"{name}.txt": name for name in "abcd"}))
    assert captions(found) == ["a", "c"] and pixels_of(found[0])[0].min() > 250
    [first, second] = found.reasons()
    assert first.startswith("b.HEIC") and "convert" in first
    assert second.startswith("d.dng") and "thumbnail" in second


def test_a_picture_named_like_a_licence_is_read(tmp_path):
    with_splits(tmp_path, "a table each")
    line = "\nlicense plate.png,a plate"
    own = {"license plate.png": png("red"), "metadata.csv": table(SPLITS["train"]) + line}
    put(tmp_path / "train", own)
    assert both(tmp_path)[0] == [*CAPTIONS[:3], "a plate"]


def test_a_spreadsheets_quotes_are_not_trained_on(tmp_path):
    wanted = ['a "red" cat, sitting', "green, wet", '"blue"']
    quoted = ['"a ""red"" cat, sitting"', '"green, wet"', '"""blue"""']
    folder = small.pictures(tmp_path / "a", COLOURS[:3])
    put(folder, {f"{n}.txt": text for n, text in enumerate([*quoted[:2], '"blue"'])})
    assert captions(read(folder)) == wanted
    lines = "file_name\ttext\n" + "".join(f"{n}.png\t{text}\n" for n, text in enumerate(quoted))
    assert captions(read(put(folder, {"metadata.tsv": lines}))) == wanted
    unpaired = read(put(folder, {"metadata.tsv": lines + '0.png\t"half\n1.png\tnext\n'}))
    assert captions(unpaired)[3:] == ['"half', "next"]  # it swallows no row


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-16", "cp1251"])
@pytest.mark.parametrize("name", ["red.txt", "red.caption", "metadata.csv", "metadata.jsonl"])
def test_encoding_reaches_every_caption(tmp_path, name, encoding):
    forms = {"csv": "file_name,text\nred.png,кот", "jsonl": '{"image": "red.png", "text": "кот"}'}
    put(bare(tmp_path, ["red"]), {name: forms.get(name.split(".")[1], "кот").encode(encoding)})
    fields = {"caption_extension": ".caption"} if name == "red.caption" else {}
    with pytest.raises(UserError, match=rf"{name}, line \d.*Set encoding"):
        read(tmp_path, **fields)
    assert captions(read(tmp_path, encoding=encoding, **fields)) == ["кот"]
    assert "red heart" in captions(read(None, encoding=encoding))  # the sample stays UTF-8


def test_a_nan_caption_is_no_caption(tmp_path):
    texts = {"red": float("nan"), "green": "nan", "blue": None}
    lines = [json.dumps({"file_name": f"{c}.png", "text": text}) for c, text in texts.items()]
    found = read(put(bare(tmp_path / "a", texts), {"metadata.jsonl": "\n".join(lines)}))
    assert captions(found) == ["nan"]
    assert found.reasons()[0].startswith("metadata.jsonl, line 1: no caption")
    some = [row | {"text": value} for row, value in zip(rows(), [float("nan"), 7.5], strict=False)]
    assert captions(read(parquet(tmp_path / "a.parquet", some))) == ["7.5"]


def test_a_picture_with_several_captions_stays_on_one_side(tmp_path):
    lines = [f"{n}.png,picture {n} {word}" for word in "abcde" for n in range(10)]
    files = {f"{n}.png": png((n, 0, 0)) for n in range(10)}
    put(tmp_path, files | {"metadata.csv": "\n".join(["file_name,text", *lines])})
    train, held = both(tmp_path, val_share=0.2)
    assert (len(train), len(held)) == (40, 10)
    assert not {text[:-2] for text in train} & {text[:-2] for text in held}


@pytest.mark.parametrize("whole", ["", "metadata.csv"])
def test_a_column_called_split_is_obeyed(tmp_path, whole):
    lines = [f"{c}.png,all {c},{name}" for name, colours in SPLITS.items() for c in colours]
    put(bare(tmp_path), {"metadata.csv": "\n".join(["file_name,text,split", *lines])})
    parts = FlowRecipe.parts(settings(data_path=tmp_path / whole))
    assert [captions(parts.train), captions(parts.held)] == [CAPTIONS[:3], CAPTIONS[3:5]]
    assert not (parts.train.skips or parts.held.skips)
    assert both(tmp_path / whole, val_split="test") == [CAPTIONS[:3], CAPTIONS[5:]]
