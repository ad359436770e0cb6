"""A `ClassLabel` column is read as its names, by every recipe."""

import json
from io import BytesIO

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import small
from datasets import ClassLabel, Dataset, List
from PIL import Image

import trainlib
from trainlib.core import upgrade
from trainlib.core.errors import UserError
from trainlib.data.files import Reading, sample_path
from trainlib.data.rows import read_rows
from trainlib.recipes.flow import FlowConfig, FlowRecipe

PETS = ClassLabel(names=["cat", "dog"])


def published(file, names=PETS, **columns):
    data = Dataset.from_dict(columns).cast_column("label", names)
    data.to_parquet(file) if file.suffix else data.save_to_disk(file)
    return file


def labels_in(file):
    return [row.get("label") for row in read_rows(file, Reading(), [["label"]])]


def read_captions(path, **fields):
    config = FlowConfig.from_preset("smoke", text_column="label", progress=False, **fields)
    return FlowRecipe.read_files(config, FlowRecipe.find_held(config, path, ()).files)


def png(colour):
    Image.new("RGB", (16, 16), colour).save(file := BytesIO(), "PNG")
    return {"bytes": file.getvalue(), "path": None}


@pytest.mark.parametrize("name", ["pets.parquet", "saved"])
@pytest.mark.parametrize(
    ("feature", "numbers", "names"),
    [
        (PETS, [1, 0, -1, None], ["dog", "cat", None, None]),
        (List(PETS), [[1, 0], []], [["dog", "cat"], []]),
        ({"kinds": List(PETS)}, [{"kinds": [1]}], [{"kinds": ["dog"]}]),
        (List({"kind": PETS}), [[{"kind": 0}]], [[{"kind": "cat"}]]),
    ],
)
def test_a_label_is_its_name_at_any_depth(tmp_path, name, feature, numbers, names):
    path = published(tmp_path / name, feature, label=numbers, id=[1] * len(numbers))
    file = path if path.suffix else next(path.glob("*.arrow"))
    assert labels_in(file) == names
    assert {row.get("id") for row in read_rows(file, Reading(), [["id"]])} == {1}


def test_a_label_with_no_name_is_an_error_and_other_metadata_is_ignored(tmp_path):
    file, table = tmp_path / "pets.parquet", pa.table({"label": [0, 2]})
    for other in ("{", "[]", '{"info": {"features": 5}}', "[" * 5000):
        pq.write_table(table.replace_schema_metadata({"huggingface": other}), file)
        assert labels_in(file) == [0, 2]
    features = {"label": {"_type": "ClassLabel", "names": ["cat", "dog"]}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(metadata), file)
    with pytest.raises(UserError, match=r"pets\.parquet.*label 2, but names only 2"):
        labels_in(file)


@pytest.mark.parametrize(
    ("name", "media"),
    [
        ("pets.parquet", {"image": [png("red"), png("green"), png("blue")]}),
        ("latents", {"vae": [[[[0.5]]]] * 3}),
    ],
)
def test_captions_are_the_names(tmp_path, name, media):
    path = published(tmp_path / name, label=[0, 1, -1], **media)
    found = read_captions(path)
    assert [one.text for one in found] == ["cat", "dog"] and len(found.skips) == 1


def test_an_older_run_keeps_the_numbers_and_its_cache_serves_no_new_run(tmp_path):
    path = published(tmp_path / "pets.parquet", label=[0, 1], image=[png("red"), png("blue")])
    older = upgrade.current({"format_version": 3, "recipe": "flow"})["config"]
    assert [one.text for one in read_captions(path, **older)] == ["0", "1"]
    assert [one.text for one in read_captions(path)] == ["cat", "dog"]


def test_a_voice_speaks_as_a_named_speaker(tmp_path):
    clips = [sample_path(f"speech/en/digits_{digit}.ogg").read_bytes() for digit in range(6)]
    file = published(
        tmp_path / "clips.parquet",
        ClassLabel(names=["ann", "bob"]),
        audio=[{"bytes": clip, "path": f"{n}.ogg"} for n, clip in enumerate(clips)],
        text=[f"one {digit}" for digit in range(6)],
        label=[0, 1] * 3,
    )
    small.train("voice", tmp_path / "run", data_path=file, speaker_column="label", total_steps=1)
    trainlib.generate(tmp_path / "run", "one", speaker="ann", out=str(tmp_path / "ann.wav"))
    assert (tmp_path / "ann.wav").stat().st_size > 44


@pytest.mark.parametrize("name", ["chat", "seq2seq"])
def test_a_text_recipe_learns_the_names(tmp_path, capsys, name):
    texts = [f"a {colour} pet" for colour in small.COLOURS]
    file = published(tmp_path / "pets.parquet", text=texts, label=[1] * len(texts))
    trainlib.preview(name, "smoke", data_path=file, text_column="text", target_column="label")
    assert "dog" in capsys.readouterr().out
