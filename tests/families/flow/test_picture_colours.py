"""Pictures with colour profiles or 16 bits are read as a viewer shows them, or refused."""

import itertools
import struct
import zlib
from io import BytesIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import small
from picture_data import (
    read,
    settings,
)
from PIL import Image, ImageCms

import trainlib
from trainlib.core.errors import UserError
from trainlib.families.flow.pictures import (
    open_picture,
    pixels_of,
)
from trainlib.recipes.flow import FlowRecipe

GREEN, SHOWN = (100, 150, 80), (69, 175, 82)  # in ProPhoto, and in sRGB


def fixed(*numbers):
    return b"".join(struct.pack(">i", round(number * 65536)) for number in numbers)


def xyz(*numbers):
    return b"XYZ " + bytes(4) + fixed(*numbers)


def gamma(power):
    return b"curv" + struct.pack(">IIHH", 0, 1, round(power * 256), 0)


def profile(kinds, **tags):
    """An ICC file. `kinds` are its class, its colour space and the one that it converts to."""
    white = fixed(0.9642, 1, 0.8249)
    index, data, start = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
    for name, tag in tags.items():
        index += name.encode() + struct.pack(">II", start + len(data), len(tag))
        data += tag
    header = struct.pack(">III12s12x4s28x", start + len(data), 0, 0x02100000, kinds, b"acsp")
    return (header + white).ljust(128, b"\0") + index + data


def inks():
    """A table in which full cyan prints as Lab (62, -44, -50), and no ink is white."""
    corners = {(0, 0, 0, 0): (255, 128, 128), (1, 0, 0, 0): (158, 84, 78)}
    grid = (corners.get(corner, (0, 128, 128)) for corner in itertools.product((0, 1), repeat=4))
    head = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + fixed(*np.eye(3).flat)
    return head + 4 * bytes(range(256)) + bytes(itertools.chain(*grid)) + 3 * bytes(range(256))


PROPHOTO = profile(
    b"mntrRGB XYZ ",
    rXYZ=xyz(0.7977, 0.2880, 0),
    gXYZ=xyz(0.1352, 0.7119, 0),
    bXYZ=xyz(0.0313, 0.0001, 0.8249),
    **dict.fromkeys(["rTRC", "gTRC", "bTRC"], gamma(1.8)),
)
LINEAR_GREY = profile(b"mntrGRAYXYZ ", kTRC=gamma(1))
PRESS = profile(b"prtrCMYKLab ", A2B0=inks())
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def saved(picture, kind="PNG", **options):
    picture.save(file := BytesIO(), kind, **options)
    return file.getvalue()


def plain(mode, colour):
    return Image.new(mode, (16, 16), colour)


@pytest.mark.parametrize(
    ("picture", "kind", "icc", "shown"),
    [
        *[(plain("RGB", GREEN), kind, PROPHOTO, SHOWN) for kind in ("PNG", "JPEG", "TIFF", "WEBP")],
        (plain("RGB", GREEN).quantize(), "PNG", PROPHOTO, SHOWN),
        (plain("RGBA", (*GREEN, 128)), "PNG", PROPHOTO, (162, 215, 168)),
        (plain("CMYK", (255, 0, 0, 0)), "JPEG", PRESS, (0, 173, 238)),
        (plain("L", 55), "PNG", LINEAR_GREY, (128, 128, 128)),
        (plain("LA", (55, 255)), "PNG", LINEAR_GREY, (128, 128, 128)),
        (plain("I;16", 55 << 8), "PNG", LINEAR_GREY, (128, 128, 128)),
        (plain("RGB", GREEN), "PNG", SRGB, GREEN),
        (plain("RGB", GREEN), "PNG", PROPHOTO[:150], GREEN),
        (plain("RGB", GREEN), "PNG", PRESS, GREEN),
    ],
    ids=lambda value: value if isinstance(value, str) else getattr(value, "mode", ""),
)
def test_a_profile_is_applied_unless_it_is_unusable(picture, kind, icc, shown):
    opened = open_picture(BytesIO(saved(picture, kind, icc_profile=icc)))
    assert opened.getpixel((8, 8)) == pytest.approx(shown, abs=3)


def data_set(place, contents):
    """As a folder of files, or with `place` a parquet file, as rows."""
    if place.suffix:
        some = [{"image": data, "text": f"picture {n}"} for n, data in enumerate(contents)]
        pq.write_table(pa.Table.from_pylist(some), place)
        return place
    place.mkdir()
    for number, data in enumerate(contents):
        (place / f"{number}.png").write_bytes(data)
        (place / f"{number}.txt").write_text(f"picture {number}")
    return place


def greens(icc):
    return [saved(plain("RGB", (100, 150, 80 + n)), icc_profile=icc) for n in range(6)]


@pytest.mark.parametrize("name", ["files", "rows.parquet"])
@pytest.mark.parametrize(("icc", "shown"), [(PROPHOTO, SHOWN), (SRGB, GREEN)], ids=["wide", "sRGB"])
def test_training_gets_the_converted_colours(tmp_path, name, icc, shown):
    records = read(data_set(tmp_path / name, greens(icc)))
    assert pixels_of(records[0])[:, 8, 8].tolist() == pytest.approx(shown, abs=3)
    # This decides whether an older run is told that its pictures have changed.
    assert [record.target["recoloured"] for record in records] == [icc is PROPHOTO] * 6


def deep(most, channels=1):
    """A 16-bit PNG of a ramp up to `most`. Pillow writes only the grey ones."""
    values = np.linspace(0, most, 256).reshape(16, 16, 1).repeat(channels, 2).astype(">u2")
    if channels in (2, 4):
        values[..., -1] = 65535
    chunks = {
        b"IHDR": struct.pack(">IIBB3x", 16, 16, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels]),
        b"IDAT": zlib.compress(b"".join(b"\0" + row.tobytes() for row in values)),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        for name, data in chunks.items()
    )


@pytest.mark.parametrize("name", ["files", "rows.parquet"])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_a_set_whose_16_bit_pictures_are_all_dark_is_refused(tmp_path, name, channels):
    contents = [deep(16383 - n, channels) for n in range(4)] + [saved(plain("RGB", "white"))]
    data = data_set(tmp_path / name, contents)
    with pytest.raises(UserError, match=r"above 16,383.*14-bit sensor by 4"):
        trainlib.preview("flow", "smoke", data_path=data)
    with pytest.raises(UserError, match="above 16,383"):
        small.train("flow", tmp_path / "run", data_path=data)


def test_one_brighter_picture_shows_that_the_others_are_meant_to_be_dark(tmp_path):
    dark = data_set(tmp_path / "dark", [deep(16383 - n) for n in range(4)])
    bright = data_set(tmp_path / "bright", [deep(16384)])
    assert trainlib.preview("flow", "smoke", data_path=bright, val_path=dark)
    assert np.max(open_picture(dark / "0.png")) == 63


def test_dark_pictures_are_not_evaluated_on_but_a_run_that_has_them_can_read_them(
    trained, tmp_path
):
    run, dark = trained("flow")[1], data_set(tmp_path / "dark", [deep(9000 + n) for n in range(4)])
    with pytest.raises(UserError, match="above 16,383"):
        trainlib.evaluate(run, data_path=dark, device="cpu")
    recipe = FlowRecipe(settings(data_path=dark, save_dir=tmp_path / "run"), run / "assets")
    assert sum(map(len, recipe.data())) == 4
