"""Reading pictures, captions and latents, and sorting them into buckets."""

import json
import shutil

import numpy as np
import pytest
import torch
from datasets import Array3D, Dataset, DatasetDict, Features, List, Value
from PIL import Image

from trainlib.core.errors import UserError
from trainlib.core.samplers import Rows
from trainlib.families.flow import _decoding, latents as latents_module
from trainlib.families.flow.captions import clean_caption
from trainlib.families.flow.emoji import COLOURED_SHAPES, UNSEEN
from trainlib.families.flow.latents import Latents, NoisyLatents, read_latents
from trainlib.families.flow.picture_sets import PictureFields, read_set, split_set
from trainlib.families.flow.resolutions import ResolutionSampler, bucket_sizes
from trainlib.families.flow.vae import decode_latents, encode_pixels, new_vae


def read(folder, **fields):
    config = PictureFields(resolution=32, bucket_step=8, **fields)
    return read_set(config, folder, config.limit)


def put(folder, name, caption="a picture", picture=None, **options):
    file = folder / name
    file.parent.mkdir(parents=True, exist_ok=True)
    (picture or Image.new("RGB", (32, 32), "red")).save(file, **options)
    if caption is not None:
        file.with_suffix(".txt").write_text(caption, encoding="utf-8")
    return file


SIZES = [(64, 64)] * 5 + [(48, 80)] * 3 + [(80, 48)]


def test_small_buckets_on_two_ranks_see_every_picture_in_step():
    samplers = [ResolutionSampler(SIZES, 2, rank=rank, ranks=2) for rank in (0, 1)]
    first, second = map(list, samplers)
    assert len(first) == len(second) == len(samplers[0]) == 6
    assert all(first) and all(second)
    assert {index for batch in first + second for index in batch} == set(range(9))
    for one, other, whole in zip(first, second, ResolutionSampler(SIZES, 2), strict=True):
        assert set(one + other) == set(whole)
        assert len({SIZES[index] for index in whole}) == 1


def test_sampler_reshuffles_and_never_has_no_steps():
    sampler = ResolutionSampler(SIZES, 2)
    first, second = list(sampler), list(sampler)
    sampler.set_epoch(0)
    assert first != second and list(sampler) == first
    assert len(ResolutionSampler(SIZES, 64, ranks=8)) == 3


def test_sampler_takes_a_million_rows():
    sizes = np.array(bucket_sizes(768, 64))
    sampler = ResolutionSampler(sizes[np.arange(1_000_000) % len(sizes)], 64)
    assert sum(map(len, sampler)) == 1_000_000


def test_exif_orientation_decides_the_bucket(tmp_path):
    sideways, exif = Image.new("RGB", (100, 60), "blue"), Image.Exif()
    sideways.paste("red", (0, 0, 50, 60))
    exif[0x0112] = 6
    put(tmp_path, "phone.jpg", picture=sideways, exif=exif)
    found = read(tmp_path)
    assert found.sizes == [(24, 40)]
    assert found.pixels(0)[:, 2, 12].argmax() == 0 and found.pixels(0)[:, -2, 12].argmax() == 2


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
    put(tmp_path, name, picture=picture, **options)
    pixels = read(tmp_path).pixels(0)
    assert pixels.shape == (3, 32, 32)
    assert (pixels - torch.tensor(colour).view(3, 1, 1)).abs().max() <= 2


def test_broken_and_uncaptioned_pictures_are_listed(tmp_path, monkeypatch):
    monkeypatch.setattr(_decoding, "MAX_PIXELS", 5000)
    put(tmp_path, "good.png")
    put(tmp_path, "bare.png", caption=None)
    put(tmp_path, "blank.png", caption="\n")
    put(tmp_path, "huge.png", picture=Image.new("RGB", (100, 100)))
    put(tmp_path, "words.png").write_text("no picture")
    cut = put(tmp_path, "cut.png", picture=Image.effect_noise((64, 64), 50))
    cut.write_bytes(cut.read_bytes()[:1000])
    found = read(tmp_path)
    assert [file.name for file in found.files] == ["good.png"]
    names = sorted(reason.partition(".")[0] for reason in found.skipped)
    assert names == ["bare", "blank", "cut", "huge", "words"]


def test_a_huge_picture_is_refused_by_its_header(tmp_path):
    put(tmp_path, "good.png")
    huge = put(tmp_path, "huge.png", picture=Image.new("1", (9000, 9000)))
    huge.write_bytes(huge.read_bytes()[:100])  # decoding it would fail for another reason
    assert read(tmp_path).skipped == ["huge.png: cannot be read (more than 80,000,000 pixels)"]


@pytest.mark.parametrize("form", ["txt", "csv", "tsv", "jsonl"])
def test_untidy_folders_give_the_same_examples(tmp_path, form):
    rows = {"a b.PNG": "кот, $5", "папка/c.png": "=1+1"}
    for name in (*rows, ".ipynb_checkpoints/d.png"):
        put(tmp_path, name, caption=None)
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
    found = read(tmp_path)
    assert found.captions == list(rows.values()) and not found.skipped
    assert read(tmp_path, exclude_prefixes=["папка/"]).captions == ["кот, $5"]
    assert read(tmp_path, limit=1).captions == ["кот, $5"]


def test_bad_folders_are_refused(tmp_path):
    with pytest.raises(UserError, match="no usable picture"):
        read(tmp_path)
    with pytest.raises(UserError, match="is one picture"):
        read(put(tmp_path, "a.png"))
    (tmp_path / "a.txt").write_bytes("café".encode("cp1252"))
    with pytest.raises(UserError, match=r"a\.txt, line 1.*UTF-8"):
        read(tmp_path)
    (tmp_path / "a.txt").write_text("x" * 1_000_001)
    with pytest.raises(UserError, match=r"a\.txt, line 1: longer than 1,000,000"):
        read(tmp_path)
    (tmp_path / "metadata.csv").write_text("file_name,text\na.png,café", encoding="utf-16")
    with pytest.raises(UserError, match=r"metadata\.csv, line 1.*UTF-8"):
        read(tmp_path)


def test_a_changed_picture_changes_the_fingerprint(tmp_path):
    put(tmp_path, "a.png")
    before = read(tmp_path).fingerprint
    put(tmp_path, "a.png", picture=Image.new("RGB", (32, 32), "blue"))
    assert read(tmp_path).fingerprint != before


def test_the_sample_holds_out_whole_combinations():
    train, held = split_set(PictureFields(resolution=32, bucket_step=8, sample_pictures=100))
    assert set(held.captions) & set(COLOURED_SHAPES) == set(UNSEEN)
    seen = {word for name in COLOURED_SHAPES if name in train.captions for word in name.split()}
    assert seen >= {word for name in UNSEEN for word in name.split()}


def test_caption_rules():
    openings = PictureFields().strip_openings
    assert clean_caption("Zero gravity selfie", openings) == "Zero gravity selfie"
    assert clean_caption("Zero gravity selfie", openings, "zero") == ""
    assert clean_caption(".Zero gravity selfie", openings, "zero") == "Zero gravity selfie"
    assert clean_caption("The image shows a cat", openings) == "a cat"
    assert clean_caption("The\xa0image shows a\xa0cat", openings) == "a cat"
    assert clean_caption("../up", openings) == "../up" and clean_caption(".") == ""
    assert clean_caption("A sign: The image shows ", openings) == "A sign: The image shows"


def test_shift_and_scale_are_applied_and_inverted():
    vae, seen = new_vae([4, 4], 4), []
    vae.register_to_config(shift_factor=0.5, scaling_factor=2.0)
    torch.nn.init.zeros_(vae.encoder.conv_out.weight)
    torch.nn.init.ones_(vae.encoder.conv_out.bias)
    latents = encode_pixels(vae, torch.zeros(1, 3, 8, 8, dtype=torch.uint8))
    assert (latents == 1.0).all()
    vae.decoder.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    decode_latents(vae, torch.cat([latents, 3 * latents]))
    assert (seen[0][0] == 1.0).all() and (seen[0][1] == 2.0).all()


@pytest.mark.parametrize("form", ["lists", "array", "fixed", "batched", "sized", "splits"])
def test_prepared_latents_in_each_form(tmp_path, form):
    ragged = form not in ("array", "fixed")
    made = [torch.randn(4, 2, 3 + ragged * (row % 2)) for row in range(6)]
    columns = {"vae": [m[None] if form == "batched" else m for m in made], "text": list("abcde ")}
    columns["image_path"] = ["x/0", "y/1", "x/2", "x/3", "x/4", "x/5"]
    if form == "sized":
        columns |= {"width": [8 * m.size(2) for m in made], "height": [16] * 6}
    data = Dataset.from_dict(columns)
    if not ragged:
        fixed = List(List(List(Value("float32"), 3), 2), 4)
        kind = fixed if form == "fixed" else Array3D((4, 2, 3), "float32")
        columns["vae"] = [m.tolist() for m in made]
        data = Dataset.from_dict(columns, Features(data.features | {"vae": kind}))
    if form == "splits":
        DatasetDict(train=data).save_to_disk(tmp_path)
    else:
        data.save_to_disk(tmp_path, num_shards=2)
    whole = read_latents(tmp_path, tmp_path / ".cache")
    assert whole.skipped == ["row 5: no caption"]
    assert all(torch.equal(whole.tensor(row), made[row]) for row in range(5))
    part = read_latents(tmp_path, tmp_path / ".cache", limit=4, exclude=["y/"])
    assert part.captions == ["a", "c", "d"] and torch.equal(part.tensor(2), made[3])


def test_indexing_reads_a_fixed_number_of_latents(tmp_path, monkeypatch):
    Dataset.from_dict({"vae": np.ones((5000, 1, 1, 1)), "text": ["a"] * 5000}).save_to_disk(
        tmp_path
    )
    reads = []
    monkeypatch.setattr(Latents, "tensor", lambda _, row: reads.append(row) or torch.ones(1))
    assert len(NoisyLatents(read_latents(tmp_path, tmp_path / ".cache"), dict).buckets()) == 5000
    assert len(reads) == 64  # to check their shapes


def test_the_fingerprint_covers_every_latent_and_is_worked_out_once(tmp_path, monkeypatch):
    values, data, cache = np.ones((5000, 1, 1, 1)), tmp_path / "data", tmp_path / "cache"

    def save(**options):
        shutil.rmtree(data, ignore_errors=True)
        Dataset.from_dict({"vae": values, "text": ["a"] * 5000}).save_to_disk(data, **options)
        return read_latents(data, cache).fingerprint

    before = save()
    assert save(num_shards=3) == before
    assert read_latents(shutil.copytree(data, tmp_path / "копия 1"), cache).fingerprint == before
    values[1234] = 2
    after = save(num_shards=3)
    assert after != before
    monkeypatch.setattr(latents_module, "_hash_numbers", lambda *_: pytest.fail("read again"))
    assert read_latents(data, cache).fingerprint == after


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"latent": [[[[1.0]]]], "text": ["a"]}, "needs a column 'vae'"),
        ({"vae": [[1.0]], "text": ["a"]}, "channels x height x width"),
        ({"vae": ["file.pt"], "text": ["a"]}, "channels x height x width"),
        ({"vae": [[[[1.0]]], None], "text": ["a", "b"]}, "row 1"),
        ({"vae": [[[[1.0]]], [[[1.0]], [[2.0]]]], "text": ["a", "b"]}, "row 1.*same channels"),
        ({"vae": [[[[1.0]]]], "text": [None]}, "no row left"),
    ],
)
def test_bad_latents_are_refused(tmp_path, columns, message):
    Dataset.from_dict(columns).save_to_disk(tmp_path)
    with pytest.raises(UserError, match=message):
        read_latents(tmp_path, tmp_path / ".cache")


def test_noise_belongs_to_the_example_and_evaluation_keeps_captions(tmp_path):
    Dataset.from_dict({"vae": np.ones((200, 1, 2, 2)), "text": ["a"] * 200}).save_to_disk(tmp_path)

    def text(captions):
        return {"kept": torch.tensor([len(caption) for caption in captions]).float()}

    examples, everyone = (
        NoisyLatents(read_latents(tmp_path, tmp_path / ".cache"), text, 0.75),
        np.arange(200),
    )
    whole, alone = (examples.batch(Rows(rows, step=3)) for rows in (everyone, everyone[7:8]))
    assert all(torch.equal(whole[name][7:8], alone[name]) for name in whole)
    assert 0.15 < whole["kept"].mean() < 0.35
    assert examples.batch(Rows(everyone))["kept"].all()
    late = NoisyLatents(examples.latents, text, logit_mean=1.0).batch(Rows(everyone))["t"]
    assert abs(whole["t"].mean() - 0.5) < 0.07 and abs(late.logit().mean() - 1) < 0.25

    usual, eased = (
        NoisyLatents(examples.latents, text, logit_mean=0.0, noisy_start=n) for n in (0, 10)
    )
    for step, shift in {0: 0, 1: 2.5, 10: 2.5, 15: 1.25, 20: 0, 99: 0}.items():  # 0 is evaluation
        before, after = (each.batch(Rows(everyone, step=step))["t"] for each in (usual, eased))
        assert torch.allclose(after.logit() - before.logit(), torch.tensor(shift * 1.0), atol=0.01)
