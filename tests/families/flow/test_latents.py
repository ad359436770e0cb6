"""Encoding pictures, and reading latents that a user has prepared."""

import shutil

import numpy as np
import pytest
import torch
from datasets import Array3D, Dataset, DatasetDict, Features, List, Value
from picture_data import captions, read, settings, stopping

from trainlib.core.errors import UserError
from trainlib.families.flow import networks, pictures
from trainlib.families.flow.networks import decode_latents, encode_pixels, latent_source, new_vae
from trainlib.families.flow.pictures import pixels_of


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
    whole = read(tmp_path)
    [reason] = whole.reasons()
    assert reason.endswith(", row 6: no caption" if form == "splits" else ", row 3: no caption")
    latent_of = latent_source(settings(), whole, tmp_path)
    assert all(torch.equal(latent_of(whole[row]), made[row]) for row in range(5))
    part = read(tmp_path, limit=4, exclude_prefixes=["y/"])
    assert captions(part) == ["a", "c", "d"] and torch.equal(latent_of(part[2]), made[3])


def test_the_fingerprint_covers_every_latent_and_is_worked_out_once(tmp_path, monkeypatch):
    values, data = np.ones((500, 1, 1, 1)), tmp_path / "data"

    def save(**options):
        shutil.rmtree(data, ignore_errors=True)
        Dataset.from_dict({"vae": values, "text": ["a"] * 500}).save_to_disk(data, **options)
        return read(data).fingerprint

    before = save()
    assert save(num_shards=3) == before
    assert read(shutil.copytree(data, tmp_path / "копия 1")).fingerprint == before
    values[123] = 2
    after = save(num_shards=3)
    assert after != before
    monkeypatch.setattr(pictures, "latent_at", lambda *_: pytest.fail("read again"))
    assert read(data).fingerprint == after


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"latent": [[[[1.0]]]], "text": ["a"]}, "need a column 'vae'"),
        ({"vae": [[1.0]], "text": ["a"]}, "channels x height x width"),
        ({"vae": ["file.pt"], "text": ["a"]}, "channels x height x width"),
        ({"vae": [[[[1.0]]], None], "text": ["a", "b"]}, "row 2"),
        ({"vae": [[[[1.0]]], [[[1.0]], [[2.0]]]], "text": ["a", "b"]}, "row 2.*same channels"),
        ({"vae": [[[[1.0], [1.0, 2.0]]]], "text": ["a"]}, "channels x height x width"),
        ({"vae": [[[[1.0]]]], "text": [None]}, "Nothing in .* no caption"),
    ],
)
def test_bad_latents_are_refused(tmp_path, columns, message):
    Dataset.from_dict(columns).save_to_disk(tmp_path)
    with pytest.raises(UserError, match=message):
        read(tmp_path)


def test_encoding_pictures_goes_on_after_a_stop(tmp_path, monkeypatch):
    (vae := new_vae([4, 4], 4)).save_pretrained(tmp_path / "vae")
    fields = {"max_aspect": 1, "sample_pictures": 150, "cache_dir": tmp_path / "cache"}
    records = read(None, **fields)
    monkeypatch.setattr(networks, "encode_pixels", stopping(encode_pixels, sizes := []))
    with pytest.raises(KeyboardInterrupt):
        latent_source(settings(**fields), records, tmp_path)
    latent_of = latent_source(settings(**fields), records, tmp_path)
    assert sizes == [64, 64, 64, 22] and not list(tmp_path.glob("cache/.unfinished/*"))
    expected = encode_pixels(vae, torch.stack(list(map(pixels_of, records))))
    assert torch.allclose(torch.stack(list(map(latent_of, records))), expected, atol=5e-3)
