"""Claims that must hold for any sizes, checked on seeded random ones."""

import math

import torch
from hypothesis import given, settings, strategies as st
from toy import Tagger, examples

from trainlib.core.config import TrainConfig
from trainlib.core.samplers import BucketSampler, Schedule, cut
from trainlib.core.state import Training
from trainlib.data.tokenizers import encode, train_tokenizer

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
small = st.integers(1, 9)
TOKENIZER = train_tokenizer(["to be, or not to be"], 300)


@seeded
@given(
    st.lists(st.integers(0, 3), min_size=1, max_size=40),
    small,
    small,
    small,
    st.booleans(),
    st.booleans(),
)
def test_an_epoch_covers_each_example_once(buckets, batch, size, ranks, spill, fill):
    sampler, seen = BucketSampler(buckets, batch, seed=3, spill=spill), []
    for step in range(len(sampler) + 1, 2 * len(sampler) + 1):
        rows = sampler.rows(step)
        present = {buckets[index] for index in rows.indices}
        assert max(present) == rows.bucket and (spill or len(present) == 1) and len(rows) <= batch
        shares = [cut(rows, size, rank, ranks, fill) for rank in range(ranks)]
        assert len({len(share) for share in shares}) == 1
        for piece in (piece for share in shares for piece in share):
            assert (size if fill else 1) <= len(piece) <= size
            seen += piece.indices[: len(piece) - piece.fillers].tolist()
    assert sorted(seen) == list(range(len(buckets)))


@seeded
@given(st.integers(1, 20), st.integers(1, 20))
def test_any_cut_gives_the_same_gradient(count, size):
    data, gradients = examples(count), []
    training = Training(Tagger(), TrainConfig(device="cpu", batch_size=count), data, None)
    for training.passes.size in (count, size):
        rows = training.sampler.rows(1)
        training.passes.accumulate(rows, data.targets(rows))
        gradients.append([weight.grad for weight in training.passes.weights])
    torch.testing.assert_close(*gradients)


@seeded
@given(st.lists(st.text() | st.sampled_from(["<|end|>", " ", "\n", " ."])).map("".join))
def test_any_text_round_trips(text):
    [ids] = encode(TOKENIZER, [text])
    assert TOKENIZER.decode(ids) == text and TOKENIZER.eos_token_id not in ids


@seeded
@given(
    st.integers(1, 60),
    st.integers(0, 80),
    st.lists(st.floats(1e-8, 10), min_size=3, max_size=3),
    st.sampled_from(["cosine", "linear", "constant"]),
)
def test_schedules_stay_within_bounds(total, warmup, rates, shape):
    lr, start, floor = rates
    config = TrainConfig(
        total_steps=total, warmup_steps=warmup, lr=lr, start_lr=start, min_lr=floor, schedule=shape
    )
    schedule = Schedule.from_config(config, steps_per_epoch=7)
    for rate in map(schedule, range(1, total + 1)):
        assert math.isfinite(rate) and min(rates) * 0.999999 <= rate <= lr * 1.000001
