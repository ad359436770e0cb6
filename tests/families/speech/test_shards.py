"""Shards, and the batches that are made from them."""

import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from small import write_shards

from trainlib.core.errors import UserError
from trainlib.core.samplers import BucketSampler
from trainlib.core.task import IGNORE
from trainlib.data.records import Record
from trainlib.families.speech.recordings import sample_recordings
from trainlib.families.speech.shards import Utterances, join_words, open_shards
from trainlib.families.speech.speaking import SpeechShape


def shards_in(folder):
    return open_shards(sorted(folder.glob("*.[pP][tT]")), folder / "cache")


def row(frames=5, **changes):
    codes, ids = torch.arange(frames) % 7, torch.arange(1 + frames // 3) % 4
    return {"text_ids": ids, "audio_codes": codes, "speaker_emb": torch.ones(3)} | changes


@pytest.mark.parametrize(
    "kind", [torch.uint8, torch.int16, torch.uint32, torch.float16, torch.bfloat16, torch.float64]
)
def test_shards_of_any_width(tmp_path, kind):
    torch.save([{key: value.to(kind) for key, value in row().items()}], tmp_path / "a.PT")
    shards = shards_in(tmp_path)
    assert shards.codes(0).tolist() == [[0, 1, 2, 3, 4]] and shards.text[0].tolist() == [0, 1]
    assert shards.sizes == {
        "text_vocab_size": 2,
        "n_codebooks": 1,
        "codebook_size": 5,
        "speaker_dim": 3,
    }


def test_large_ids_and_several_codebooks_read_back(tmp_path):
    codes = torch.tensor([[70_000, 1, 2], [3, 4, 5]])
    write_shards([row(audio_codes=codes[None]), row(audio_codes=codes.flip(1))], tmp_path, size=1)
    shards = shards_in(tmp_path)
    assert shards.codes(0).tolist() == codes.tolist()
    assert shards.codes(1).tolist() == codes.flip(1).tolist()


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"text_ids": torch.ones(2), "audio_codes": torch.ones(2)}, "no 'speaker_emb'"),
        (row(audio_codes=torch.tensor([1, -1])), "audio_codes has -1, out of range"),
        (row(audio_codes=torch.tensor([1.5])), "audio_codes has 1.5"),
        (row(audio_codes=torch.tensor([8])), "audio_codes has 8, out of range for codebook_size 8"),
        (row(text_ids=torch.tensor([4])), "text_ids has 4, out of range for text_vocab_size 4"),
        (row(text_ids=torch.zeros(0)), "text_ids is empty"),
        (row(text_ids="hello"), "text_ids must be a tensor"),
        (row(audio_codes=torch.ones(5, 2)), "5 codebooks"),
        (row(speaker_emb=torch.full((3,), torch.nan)), "speaker_emb has nan"),
    ],
)
def test_a_bad_shard_row_is_named(tmp_path, bad, message):
    torch.save([row()], tmp_path / "a.pt")
    torch.save([row(), row(), bad], tmp_path / "b.pt")
    with pytest.raises(UserError, match=rf"b\.pt, row 3 \(index 2\): {message}"):
        shards_in(tmp_path).check(SpeechShape(4, 1, 8, 3, 8, 1, 8, 1, 1))


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_shard_is_never_unpickled_freely(tmp_path):
    torch.save([Marker(tmp_path / "ran")], tmp_path / "a.pt", pickle_module=pickle)
    with pytest.raises(UserError, match=r"a\.pt is damaged, or holds more than tensors"):
        shards_in(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_shards_are_converted_once_in_level_memory(tmp_path, monkeypatch):
    write_shards((row(20_000) for _ in range(200)), tmp_path, size=10)  # 16 MB of codes
    tracemalloc.start()
    shards_in(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3e6
    monkeypatch.delattr(torch, "load")
    assert shards_in(tmp_path).codes(199).shape == (1, 20_000)


def test_batches_are_grouped_by_length_and_only_codes_and_ends_are_targets(tmp_path):
    lengths = np.random.default_rng(0).integers(1, 200, 160)
    write_shards(
        [row(audio_codes=torch.ones(3, n), text_ids=torch.zeros(n)) for n in lengths], tmp_path
    )
    shape = SpeechShape(4, 3, 8, 3, 8, 1, 8, 1, 1)
    examples = Utterances(shards_in(tmp_path), np.arange(160)[:, None], shape)
    sampler, padded, shapes = BucketSampler(examples.buckets(), 8, spill=True), 0, {}
    for step in range(1, len(sampler) + 1):
        rows = sampler.rows(step)
        batch = examples.batch(rows)
        labels, own = batch["labels"], lengths[rows.indices].tolist()
        assert (labels == 1).sum((1, 2)).tolist() == [3 * n for n in own]
        assert (labels == shape.end).sum((1, 2)).tolist() == [1] * 8
        assert (labels != IGNORE).sum() == examples.targets(rows)
        assert (batch["text"] == 0).sum(1).tolist() == own
        assert shapes.setdefault(rows.bucket, batch["text"].shape) == batch["text"].shape
        padded += labels[..., 0].numel()
    assert padded < 1.35 * lengths.sum()


def test_held_out_strings_are_never_trained_on_in_either_spelling():
    clips = sample_recordings(only_digits=True)
    words = [Record(one.place, one.text, one.speaker, file=str(one.file)) for one in clips]
    train, held = join_words(dict(enumerate(words)), 3000, 3, 0.05, seed=0)
    heard, unheard = (
        {tuple(clips[n].file for n in string if n >= 0) for string in part}
        for part in (train, held)
    )
    assert not heard & unheard
    assert {len(string) for string in unheard} == {1, 2, 3}
    assert set(train.ravel()) == {-1, *range(len(clips))}
    assert all(len({file.parent for file in string}) == 1 for string in heard)
