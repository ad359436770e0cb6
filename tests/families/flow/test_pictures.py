"""Opening pictures, tidying captions, and the emoji sample."""

import json
import struct
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
import small
import torch
from picture_data import both, captions, put, read, settings
from PIL import Image

from trainlib.core.errors import UserError
from trainlib.families.flow import pictures
from trainlib.families.flow.pictures import COLOURED_SHAPES, UNSEEN, clean_caption, pixels_of


def read_at_32(folder, **fields):
    return read(folder, resolution=32, bucket_step=8, **fields)


def save(folder, name, caption="a picture", picture=None, **options):
    file = folder / name
    file.parent.mkdir(parents=True, exist_ok=True)
    (picture or Image.new("RGB", (32, 32), "red")).save(file, **options)
    if caption is not None:
        file.with_suffix(".txt").write_text(caption, encoding="utf-8")
    return file


def test_exif_orientation_decides_the_bucket(tmp_path):
    sideways, exif = Image.new("RGB", (100, 60), "blue"), Image.Exif()
    sideways.paste("red", (0, 0, 50, 60))
    exif[0x0112] = 6
    save(tmp_path, "phone.jpg", picture=sideways, exif=exif)
    found = read_at_32(tmp_path)
    assert found[0].target["size"] == (24, 40)
    assert (
        pixels_of(found[0])[:, 2, 12].argmax() == 0 and pixels_of(found[0])[:, -2, 12].argmax() == 2
    )


@pytest.mark.parametrize(
    ("name", "picture", "options", "colour"),
    [
        ("alpha.png", Image.new("RGBA", (9, 9), (0, 0, 0, 0)), {}, (255, 255, 255)),
        ("palette.png", Image.new("RGB", (9, 9), "lime").quantize(), {}, (0, 255, 0)),
        ("clear.gif", Image.new("P", (9, 9)), {"transparency": 0}, (255, 255, 255)),
        ("cmyk.jpg", Image.new("CMYK", (9, 9), (255, 0, 0, 0)), {}, (0, 255, 255)),
        ("grey.png", Image.new("L", (9, 9), 100), {}, (100, 100, 100)),
        ("deep.png", Image.new("I;16", (9, 9), 100 << 8), {}, (100, 100, 100)),
    ],
)
def test_every_mode_becomes_rgb(tmp_path, name, picture, options, colour):
    save(tmp_path, name, picture=picture, **options)
    pixels = pixels_of(read_at_32(tmp_path)[0])
    assert pixels.shape == (3, 32, 32)
    assert (pixels - torch.tensor(colour).view(3, 1, 1)).abs().max() <= 2


def test_broken_and_uncaptioned_pictures_are_listed(tmp_path, monkeypatch):
    monkeypatch.setattr(pictures, "MAX_PIXELS", 5000)
    save(tmp_path, "good.png")
    save(tmp_path, "bare.png", caption=None)
    save(tmp_path, "blank.png", caption="\n")
    save(tmp_path, "huge.png", picture=Image.new("RGB", (100, 100)))
    save(tmp_path, "words.png").write_text("no picture")
    cut = save(tmp_path, "cut.png", picture=Image.effect_noise((64, 64), 50))
    cut.write_bytes(cut.read_bytes()[:1000])
    found = read_at_32(tmp_path)
    assert [Path(record.file).name for record in found] == ["good.png"]
    names = sorted(reason.partition(".")[0] for reason in found.reasons())
    assert names == ["bare", "blank", "cut", "huge", "words"]


def test_a_huge_picture_is_refused_by_its_header(tmp_path):
    save(tmp_path, "good.png")
    huge = save(tmp_path, "huge.png", picture=Image.new("1", (9000, 9000)))
    huge.write_bytes(huge.read_bytes()[:100])  # decoding it would fail for another reason
    assert read_at_32(tmp_path).reasons() == [
        "huge.png: cannot be read (more than 80,000,000 pixels)"
    ]


@pytest.mark.parametrize("form", ["txt", "csv", "tsv", "jsonl"])
def test_untidy_folders_give_the_same_examples(tmp_path, form):
    rows = {"a b.PNG": "кот, $5", "папка/c.png": "=1+1"}
    for name in (*rows, ".ipynb_checkpoints/d.png"):
        save(tmp_path, name, caption=None)
    (tmp_path / ".DS_Store").write_bytes(b"\0")
    files = {
        "txt": {name[:-3] + "TXT": f"{text}\n\n" for name, text in rows.items()},
        "csv": {"Metadata.CSV": "Text;File_Name\nкот, $5;./a b.PNG\n\n=1+1;папка\\c.png\n"},
        "tsv": {"metadata.tsv": "My cats\nfile_name\ttext\na b.PNG\tкот, $5\nпапка/c.png\t=1+1"},
        "jsonl": {
            "metadata.jsonl": "\n".join(
                json.dumps({"file_name": name, "text": text}) for name, text in rows.items()
            )
        },
    }
    for name, text in files[form].items():
        (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    found = read_at_32(tmp_path)
    assert captions(found) == list(rows.values()) and not found.reasons()
    assert captions(read_at_32(tmp_path, exclude_prefixes=["папка/"])) == ["кот, $5"]
    assert captions(read_at_32(tmp_path, limit=1)) == ["кот, $5"]


def test_bad_folders_are_refused(tmp_path):
    with pytest.raises(UserError, match="It is empty"):
        read_at_32(tmp_path)
    with pytest.raises(UserError, match="is one file"):
        read_at_32(save(tmp_path, "a.png"))
    (tmp_path / "a.txt").write_bytes("café".encode("cp1252"))
    with pytest.raises(UserError, match=r"a\.txt, line 1.*UTF-8"):
        read_at_32(tmp_path)
    (tmp_path / "a.txt").write_text("x" * 1_000_001)
    with pytest.raises(UserError, match=r"a\.txt, line 1: longer than 1,000,000"):
        read_at_32(tmp_path)
    (tmp_path / "metadata.csv").write_text("file_name,text\na.png,café", encoding="utf-16")
    with pytest.raises(UserError, match=r"metadata\.csv, line 1.*UTF-8"):
        read_at_32(tmp_path)


def test_a_changed_picture_changes_the_fingerprint(tmp_path):
    save(tmp_path, "a.png")
    before = read_at_32(tmp_path).fingerprint
    save(tmp_path, "a.png", picture=Image.new("RGB", (32, 32), "blue"))
    assert read_at_32(tmp_path).fingerprint != before


def test_the_sample_holds_out_whole_combinations():
    train, held = both(None, sample_pictures=100)
    assert set(held) & set(COLOURED_SHAPES) == set(UNSEEN)
    seen = {word for name in COLOURED_SHAPES if name in train for word in name.split()}
    assert seen >= {word for name in UNSEEN for word in name.split()}


def test_caption_rules():
    usual = settings()
    assert clean_caption("Zero gravity selfie", usual) == "Zero gravity selfie"
    assert clean_caption("Zero gravity selfie", settings(uncaptioned_word="zero")) == ""
    assert (
        clean_caption(".Zero gravity selfie", settings(uncaptioned_word="zero"))
        == "Zero gravity selfie"
    )
    assert clean_caption("The image shows a cat", usual) == "a cat"
    assert clean_caption("The\xa0image shows a\xa0cat", usual) == "a cat"
    assert clean_caption("../up", usual) == "../up" and clean_caption(".", usual) == ""
    assert clean_caption("A sign: The image shows ", usual) == "A sign: The image shows"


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
        assert len(found) == 1 and problem in found.reasons()[0]
    else:
        assert np.abs(pixels_of(found[1]).numpy() - 255 * RAMP).max() <= 1
