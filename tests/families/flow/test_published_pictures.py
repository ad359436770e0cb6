"""Pictures as they are published: in tables, in splits and in odd files, and their preview."""

import gzip
import json
import shutil
import struct
import tracemalloc
from dataclasses import replace
from io import BytesIO

import datasets
import huggingface_hub
import numpy as np
import pyarrow as pa
import pytest
import small
import torch
from PIL import Image
from pyarrow.parquet import write_table

import trainlib
from trainlib import _preview
from trainlib.core.errors import UserError
from trainlib.core.files import fingerprint
from trainlib.families.flow import _picture_samples, prepare, text_encoder
from trainlib.families.flow.latents import Latents
from trainlib.families.flow.picture_sets import read_set, split_set
from trainlib.families.flow.resolutions import bucket_sizes
from trainlib.recipes.base import first_rows
from trainlib.recipes.flow import FlowConfig, FlowRecipe

COLOURS = small.COLOURS
CAPTIONS = [f"all {colour}" for colour in COLOURS]


def settings(**fields):
    return FlowConfig.from_preset("smoke", progress=False, **fields)


def read(path, **fields):
    config = settings(**fields)
    return read_set(config, path, config.limit)


def parts(path, **fields):
    return [part.captions for part in split_set(settings(data_path=path, **fields))]


def png(colour, size=(16, 16)):
    Image.new("RGB", size, colour).save(file := BytesIO(), "PNG")
    return file.getvalue()


def rows(colours=COLOURS, image="image", text="text"):
    return [{image: {"bytes": png(c), "path": f"{c}.png"}, text: f"all {c}"} for c in colours]


def parquet(file, some, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    write_table(pa.Table.from_pylist(some), file, **options)
    return file


def dataset(colours=COLOURS):
    return datasets.Dataset.from_list(rows(colours)).cast_column("image", datasets.Image())


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def bare(folder, colours=COLOURS):
    return put(folder, {f"{colour}.png": png(colour) for colour in colours})


def table(colours=COLOURS, header="file_name,text", below=""):
    return "\n".join([header, *(f"{below}{colour}.png,all {colour}" for colour in colours)])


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
    assert found.captions == CAPTIONS and not found.skipped
    assert all(torch.equal(found.pixels(n), clean.pixels(n)) for n in range(6))
    assert torch.equal(found.take(np.array([4])).pixels(0), clean.pixels(4))


def test_the_fingerprint_follows_the_pictures_and_not_the_shards(tmp_path):
    whole = read(file := parquet(tmp_path / "a.parquet", rows())).fingerprint
    assert read(shards(tmp_path / "b")).fingerprint == whole
    parquet(file, [*rows()[:5], rows(["pink"])[0] | {"text": CAPTIONS[5]}])
    assert read(file).fingerprint != whole


def test_limit_and_exclude_prefixes_reach_across_shards(tmp_path):
    assert read(shards(tmp_path), limit=5, exclude_prefixes=["gr"]).captions == [
        caption for caption in CAPTIONS[:5] if "green" not in caption
    ]
    assert read(tmp_path, limit=4).captions == CAPTIONS[:4]


def test_named_and_nested_columns(tmp_path):
    some = [{"x": {"y": r["image"]}, "notes": {"en": [r["text"]], "de": ["ja"]}} for r in rows()]
    file = parquet(tmp_path / "a.parquet", some)
    with pytest.raises(UserError, match=r"'x\.y', 'notes\.en'.*image_column.*text_column"):
        read(file)
    assert read(file, image_column="x.y", text_column="notes.en").captions == CAPTIONS
    assert read(file, image_column="x.y", text_column="notes.de").captions == ["ja"] * 6
    assert read(file, image_column="x.y", trigger_word="zwx").captions == ["zwx"] * 6
    with pytest.raises(UserError, match=r"a\.parquet, row 1: 'notes' must be text.*notes\.en"):
        read(file, image_column="x.y", text_column="notes")
    put(bare(tmp_path / "b"), {"metadata.csv": table(header="file_name,title")})
    with pytest.raises(UserError, match=r"\['file_name', 'title'\]\. Set text_column"):
        read(tmp_path / "b")
    assert read(tmp_path / "b", text_column="title").captions == CAPTIONS
    put(tmp_path / "b", {"metadata.csv": table(header="")})
    assert read(tmp_path / "b", image_column="1", text_column="2").captions == CAPTIONS


def test_bad_rows_are_named(tmp_path):
    some = rows()
    some[1]["image"], some[2]["text"] = None, None
    some[3]["image"] = {"bytes": b"words", "path": None}
    some[4]["image"] = {"bytes": None, "path": "gone.png"}
    found = read(parquet(tmp_path / "a.parquet", some))
    assert found.captions == ["all red", "all orange"]
    assert [reason.partition(", or of")[0] for reason in found.skipped] == [
        "a.parquet, row 2: no picture",
        "blue.png: no caption (a.parquet, row 3)",
        "gone.png: no such file (a.parquet, row 5)",
        "a.parquet, row 4: not a picture",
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


SPLITS = {"train": COLOURS[:3], "validation": COLOURS[3:5], "test": COLOURS[5:]}


def with_splits(folder, form):
    if form == "saved":
        splits = {name: dataset(colours) for name, colours in SPLITS.items()}
        datasets.DatasetDict(splits | {"extra": dataset(["pink"])}).save_to_disk(folder)
    if form == "latents":
        columns = {
            name: {
                "vae": np.ones((len(colours), 4, 4, 4)),
                "caption": [f"all {c}" for c in colours],
            }
            for name, colours in SPLITS.items()
        }
        splits = {name: datasets.Dataset.from_dict(some) for name, some in columns.items()}
        datasets.DatasetDict(splits).save_to_disk(folder)
    if form == "one table":
        lines = [table(colours, "", f"{name}/") for name, colours in SPLITS.items()]
        put(folder, {"metadata.csv": "file_name,text" + "".join(lines)})
    for name, colours in SPLITS.items():
        if form == "shards":
            parquet(folder / f"data/{name}-00000-of-00001.parquet", rows(colours))
        elif form == "caption files":
            small.pictures(folder / name, colours)
        elif form == "no train folder":
            small.pictures(folder / name.replace("train", "."), colours)
        elif form == "split tables":
            bare(folder / "images", colours)
            put(folder, {f"{name}.csv": table(colours, below="images/")})
        elif form in ("one table", "a table each"):
            own = {"metadata.csv": table(colours)} if form == "a table each" else {}
            put(bare(folder / name, colours), own)
    return folder


@pytest.mark.parametrize(
    "form",
    [
        *("shards", "saved", "latents", "caption files", "no train folder"),
        *("split tables", "one table", "a table each"),
    ],
)
def test_a_folders_own_splits_are_never_merged(tmp_path, form):
    folder, other = with_splits(tmp_path / "a", form), small.pictures(tmp_path / "b", ["grey"])
    train, held = split_set(settings(data_path=folder))
    assert (train.captions, held.captions) == (CAPTIONS[:3], CAPTIONS[3:5])
    assert isinstance(train, Latents) == (form == "latents") and not (train.skipped or held.skipped)
    assert parts(folder, val_split="test") == [CAPTIONS[:3], CAPTIONS[5:]]
    assert parts(folder, data_split="test") == [CAPTIONS[5:], CAPTIONS[3:5]]
    assert parts(folder, val_path=other) == [CAPTIONS[:3], ["all grey"]]
    assert parts(other, val_path=folder) == [["all grey"], CAPTIONS[3:5]]


def test_a_missing_picture_is_counted_in_its_own_split(tmp_path):
    (with_splits(tmp_path, "one table") / "validation/black.png").unlink()
    train, held = split_set(settings(data_path=tmp_path))
    assert not train.skipped
    assert held.skipped == ["validation/black.png: no such file (metadata.csv, line 6)"]


def test_a_shard_given_as_val_path_is_not_trained_on(tmp_path):
    held = shards(tmp_path) / "data/train-00001-of-00002.parquet"
    assert parts(tmp_path, val_path=held) == [CAPTIONS[:4], CAPTIONS[4:]]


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
    assert read(folder).captions == CAPTIONS


def test_a_captioned_file_is_read_or_counted(tmp_path):
    Image.new("RGB", (16, 16), "red").save(tmp_path / "a.jfif", "JPEG")
    Image.new("RGB", (16, 16)).save(tmp_path / "d.dng", "TIFF", tiffinfo={254: 1})
    heic = b"\0\0\0\x18ftypheic" + bytes(100)
    put(tmp_path, {"b.HEIC": heic, "c.png": png("blue"), "c.heic": heic})
    found = read(put(tmp_path, {f"{name}.txt": name for name in "abcd"}))
    assert found.captions == ["a", "c"] and found.pixels(0)[0].min() > 250
    [first, second] = found.skipped
    assert first.startswith("b.HEIC") and "convert" in first
    assert second.startswith("d.dng") and "thumbnail" in second


def test_a_picture_named_like_a_licence_is_read(tmp_path):
    with_splits(tmp_path, "a table each")
    line = "\nlicense plate.png,a plate"
    own = {"license plate.png": png("red"), "metadata.csv": table(SPLITS["train"]) + line}
    put(tmp_path / "train", own)
    assert parts(tmp_path)[0] == [*CAPTIONS[:3], "a plate"]


RAMP = np.tile(np.linspace(0, 1, 16), (16, 1))


def tiff(values, **options):
    Image.fromarray(values).save(file := BytesIO(), "TIFF", **options)
    return file.getvalue()


def raw_tiff(data, bits, channels=1):
    """Of 16 by 16 pixels, at depths that Pillow does not write."""
    tags = {256: 16, 257: 16, 258: bits, 262: min(channels, 2), 273: 8, 277: channels}
    tags |= {279: len(data)}
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    start = struct.pack("<2sHI", b"II", 42, 8 + len(data))
    return start + data + struct.pack("<H", len(tags)) + entries + bytes(4)


def deep_colour(white):
    return raw_tiff((white * RAMP).repeat(3).astype("<u2").tobytes(), 16, 3)


TWELVE_BITS = "".join(f"{value:03x}" for value in (4095 * RAMP).astype(int).flat)


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (tiff(RAMP.astype(np.float32)), None),
        (tiff((255 * RAMP).astype(np.float32)), None),
        (tiff((65535 * RAMP).astype(np.uint16)), None),
        (tiff((65535 * RAMP).astype(np.int32)), None),
        (raw_tiff(bytes.fromhex(TWELVE_BITS), 12), None),
        (tiff((4095 * RAMP).astype(np.uint16), tiffinfo={281: 4095}), None),
        (deep_colour(65535), None),
        (tiff((4095 * RAMP).astype(np.uint16)), "below 4,096 of 65,535"),
        (deep_colour(4095), "below 4,096 of 65,535"),
        (tiff((2 * RAMP - 1).astype(np.float32)), "from -1 to 1"),
        (tiff((4 * RAMP).astype(np.float32)), "from 0 to 4"),
        (tiff((1e6 * RAMP).astype(np.int32)), "from 0 to 1e+06"),
        (tiff((np.nan * RAMP).astype(np.float32)), "from nan"),
    ],
    ids=lambda value: "tiff" if isinstance(value, bytes) else value,
)
def test_a_deep_picture_is_right_or_skipped(tmp_path, data, problem):
    found = read(put(small.pictures(tmp_path / "a", ["red"]), {"a.tif": data, "a.txt": "a ramp"}))
    if problem:
        assert len(found) == 1 and problem in found.skipped[0]
    else:
        assert np.abs(found.pixels(1).numpy() - 255 * RAMP).max() <= 1


def test_a_spreadsheets_quotes_are_not_trained_on(tmp_path, capsys):
    wanted = ['a "red" cat, sitting', "green, wet", '"blue"']
    quoted = ['"a ""red"" cat, sitting"', '"green, wet"', '"""blue"""']
    folder = small.pictures(tmp_path / "a", COLOURS[:3])
    put(folder, {f"{n}.txt": text for n, text in enumerate([*quoted[:2], '"blue"'])})
    assert read(folder).captions == wanted
    lines = "file_name\ttext\n" + "".join(f"{n}.png\t{text}\n" for n, text in enumerate(quoted))
    assert read(put(folder, {"metadata.tsv": lines})).captions == wanted
    assert read(put(folder, {"metadata.tsv": lines + '0.png\t"half\n'})).captions[:3] == wanted
    assert "metadata.tsv, line 5: a quotation mark has no partner" in capsys.readouterr().out


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-16", "cp1251"])
@pytest.mark.parametrize("name", ["red.txt", "red.caption", "metadata.csv", "metadata.jsonl"])
def test_encoding_reaches_every_caption(tmp_path, name, encoding):
    forms = {"csv": "file_name,text\nred.png,кот", "jsonl": '{"image": "red.png", "text": "кот"}'}
    put(bare(tmp_path, ["red"]), {name: forms.get(name.split(".")[1], "кот").encode(encoding)})
    fields = {"caption_extension": ".caption"} if name == "red.caption" else {}
    with pytest.raises(UserError, match=rf"{name}, line \d.*Set encoding"):
        read(tmp_path, **fields)
    assert read(tmp_path, encoding=encoding, **fields).captions == ["кот"]
    assert "red heart" in read(None, encoding=encoding).captions  # the sample stays UTF-8


def test_a_nan_caption_is_no_caption(tmp_path):
    texts = {"red": float("nan"), "green": "nan", "blue": None}
    lines = [json.dumps({"file_name": f"{c}.png", "text": text}) for c, text in texts.items()]
    found = read(put(bare(tmp_path / "a", texts), {"metadata.jsonl": "\n".join(lines)}))
    assert found.captions == ["nan"]
    assert found.skipped[0] == "red.png: no caption (metadata.jsonl, line 1)"
    some = [row | {"text": value} for row, value in zip(rows(), [float("nan"), 7.5], strict=False)]
    assert read(parquet(tmp_path / "a.parquet", some)).captions == ["7.5"]


def test_a_run_from_before_format_3_reads_as_it_did(tmp_path):
    folder = with_splits(tmp_path / "a", "caption files")
    (folder / "more").symlink_to(small.pictures(tmp_path / "b", ["pink"]))
    put(folder, {"train/a.tif": tiff(RAMP.astype(np.float32)), "train/a.txt": '"a, b"'})
    put(folder, {"train/b.jfif": png("red"), "train/b.txt": "b"})
    new, old = read(folder), replace(settings(), _began=2)
    found = read_set(old, folder)
    assert found.captions == [CAPTIONS[5], *CAPTIONS[:3], '"a, b"', *CAPTIONS[3:5]]
    assert found.pixels(4).max() == 1 and new.pixels(3).max() == 255
    assert found.fingerprint == fingerprint((), fingerprint(found.files), bucket_sizes(16, 4), True)
    alone = put(tmp_path / "c", {"a.tif": tiff((4095 * RAMP).astype(np.uint16)), "a.txt": "a"})
    shutil.copytree(tmp_path / "b", alone, dirs_exist_ok=True)
    assert len(read_set(old, alone)) == 2 and len(read(alone)) == 1  # with one cache
    assert read_set(old, alone).fingerprint != read(alone).fingerprint
    assert read_set(old, shards(tmp_path / "d") / "data").captions == CAPTIONS  # for `eval`


def kohya(folder):
    for number in range(14):
        name = f"{'3_dog' if number % 2 else '1_cat'}/{number}"
        picture = png(COLOURS[number % 6], [(16, 16), (40, 20), (20, 40)][number % 3])
        put(folder, {f"{name}.png": picture, f"{name}.txt": f"picture {number}"})
    return put(folder, {"1_cat/x.png": "broken", "3_dog/0.npz": "x"})


PREVIEWS = {
    "kohya": lambda folder: {"data_path": kohya(folder), "folder_repeats": True, "batch_size": 4},
    "shards": lambda folder: {"data_path": with_splits(folder, "shards"), "batch_size": 2},
    "latents": lambda folder: {"data_path": with_splits(folder, "latents"), "batch_size": 2},
    "emoji": lambda _: {},
    "scenes": lambda _: {"sample_set": "scenes"},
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
    assert f"first batch\n  {train.latents.captions[first.indices[0]]}\n" in said
    assert [file.name for file in shown["media"]] == ["pictures.png"] * (kind != "latents")


def test_a_preview_names_what_is_left_out_cut_and_repeated(tmp_path, monkeypatch, capsys):
    folder = with_splits(tmp_path / "a", "caption files")
    long, wide = " ".join(map(str, range(100))), Image.new("RGB", (90, 30), "red")
    wide.paste("lime", (15, 0, 75, 30))
    wide.save(folder / "train/wide.png")
    copies = {"train/again.png": png("red"), "train/again.txt": "all red", "train/wide.txt": long}
    copies |= {"validation/a.png": png("red"), "validation/a.txt": "all red", "train/b.png": "x"}
    put(folder, copies | {"train/lost.txt": "a", "train/a.mp4": "x"})
    for part in text_encoder.new_text_encoder(CAPTIONS, 32):
        part.save_pretrained(tmp_path / "llm")
    monkeypatch.setattr(prepare, "_load_model", lambda _: pytest.fail("weights were loaded"))
    fields = {"data_path": folder, "max_text_tokens": 16, "text_encoder_path": tmp_path / "llm"}
    shown = trainlib.preview("flow", "smoke", tmp_path / "shown", **fields)
    assert [shown[name] for name in ("cut", "skipped", "repeated", "in_both")] == [1, 1, 1, 1]
    assert {name: role for name, role in shown["files"].items() if role != "train"} == {
        **dict.fromkeys([f"validation/{name}.png" for name in "01a"], "held out"),
        "test/0.png": "the test split",
        "train/lost.txt": "a caption with no picture",
        "train/a.mp4": "this recipe reads no .mp4 files",
    }
    said = capsys.readouterr().out
    assert "16 x 16 (4), 20 x 12 (1)" in said and "cropped by more than a fifth: 1" in said
    sheet = np.asarray(Image.open(shown["media"][0]))
    zoom = 192 // 20  # and the wide picture has lost its red ends
    assert (sheet[..., 1] > 240)[sheet[..., 0] < 60].sum() == 20 * 12 * zoom**2


@pytest.mark.parametrize("kind", ["files", "shards", "latents"])
@pytest.mark.parametrize("limit", [None, 300])
def test_a_preview_of_much_data_estimates_from_a_sample(kind, limit, tmp_path, monkeypatch):
    monkeypatch.setattr(_preview, "_SAMPLE_BYTES", 5000)
    monkeypatch.setattr(_picture_samples, "MOST_PICTURES", 100)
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
