"""Which of a folder's files are read, and in which split."""

import pytest
from datasets import Dataset, DatasetDict

from trainlib.core.errors import UserError
from trainlib.core.presets import RecipeConfig
from trainlib.data.parts import Reader
from trainlib.data.sources import find

ROWS = [{"text": "one"}, {"text": "two"}]


def folder_of(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("words")
    return root


def found_at(path, to_judge=False, **fields):
    return find(path, RecipeConfig(**fields), Reader.suffixes, Reader.sift, to_judge)


def parts(path, **fields):
    found = found_at(path, **fields)
    splits = found.files, found.held
    return [" ".join(map(split.label, split.paths)) if split else "" for split in splits]


@pytest.mark.parametrize(
    ("names", "train", "held"),
    [
        ("README.md a.jsonl b.parquet", "a.jsonl b.parquet", ""),
        ("README.md LICENSE.txt LICENSE-MIT.txt a.txt", "a.txt", ""),
        ("data.jsonl license-plates.jsonl README_zh.md", "data.jsonl license-plates.jsonl", ""),
        (
            "en_train.csv en_validation.csv en_test.csv extra.csv",
            "en_train.csv",
            "en_validation.csv",
        ),
        ("en_train.txt en_dev.txt en_test.txt extra.txt", "en_train.txt", "en_dev.txt"),
        ("trainset.csv devset.csv testset.csv", "trainset.csv", "devset.csv"),
        ("TrainData.csv TestData.csv", "TrainData.csv", ""),
        ("data.csv data_test.csv", "data.csv", ""),
        ("contest.csv latest.csv trains.csv", "contest.csv latest.csv trains.csv", ""),
        ("train.csv dev.csv test.csv all.csv", "train.csv", "dev.csv"),
        ("train.jsonl test.jsonl", "train.jsonl", ""),
        ("a.jsonl b.jsonl test.jsonl", "a.jsonl b.jsonl", ""),
        (
            "d/train-00000-of-00001.parquet d/validation-00000-of-00001.parquet",
            "d/train-00000-of-00001.parquet",
            "d/validation-00000-of-00001.parquet",
        ),
        ("wiki.train.txt wiki.valid.txt wiki.test.txt", "wiki.train.txt", "wiki.valid.txt"),
        ("Train/a.txt val/b.txt test/c.txt", "Train/a.txt", "val/b.txt"),
        ("hamlet.txt night_train.txt the_test.txt", "hamlet.txt night_train.txt the_test.txt", ""),
        ("a.txt test.txt", "a.txt test.txt", ""),
    ],
)
def test_a_folders_own_splits_are_respected(tmp_path, names, train, held):
    assert parts(folder_of(tmp_path, *names.split())) == [train, held]


def test_splits_may_be_chosen_and_a_folder_may_be_evaluated_on(tmp_path):
    folder_of(tmp_path, "train_sft-0.jsonl", "test_sft-0.jsonl", "train_gen-0.jsonl")
    assert parts(tmp_path, data_split="train_sft", val_split="test_sft") == [
        "train_sft-0.jsonl",
        "test_sft-0.jsonl",
    ]
    assert found_at(tmp_path, to_judge=True).files.paths == (tmp_path / "test_sft-0.jsonl",)
    with pytest.raises(UserError, match="no split called 'trian'"):
        parts(tmp_path, data_split="trian")


def test_what_save_to_disk_wrote_is_read_without_its_caches(tmp_path):
    DatasetDict(train=Dataset.from_list(ROWS), validation=Dataset.from_list(ROWS[:1])).save_to_disk(
        tmp_path
    )
    Dataset.load_from_disk(tmp_path / "train").map(lambda row: {"text": "changed"})
    assert parts(tmp_path) == [
        f"{name}/data-00000-of-00001.arrow" for name in ("train", "validation")
    ]


def test_a_linked_folder_is_read_once_and_a_dead_link_is_listed(tmp_path):
    root = folder_of(tmp_path, "data/a.txt", "more/b.txt") / "data"
    for name, target in {
        "more": "../more",
        "again": "../more",
        "loop": ".",
        "up": "..",
        "c.txt": "gone",
    }.items():
        (root / name).symlink_to(target)
    assert parts(root)[0] == "a.txt again/b.txt"
    assert found_at(root).left_out[root / "c.txt"] == "a link that leads nowhere"
