"""The rows and the rate of each update."""

import math

import pytest
from hypothesis import given, settings, strategies as st

from trainlib.core.config import TrainConfig
from trainlib.core.samplers import BucketSampler, cut, schedule_of

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
small = st.integers(1, 9)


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


def test_each_pass_over_a_sampler_is_the_next_epoch():
    sampler = BucketSampler([0] * 20, batch_size=4)
    first, second = list(sampler), list(sampler)
    assert first != second == [sampler.rows(step).indices.tolist() for step in range(6, 11)]
    sampler.set_epoch(0)
    assert list(sampler) == first


@pytest.mark.parametrize(
    "warmup", [{"warmup_steps": 20}, {"warmup_share": 0.2}, {"warmup_epochs": 2}]
)
def test_warm_up_by_steps_share_or_epochs(warmup):
    config = TrainConfig(epochs=10, lr=1.0, start_lr=0.16, min_lr=0.1, **warmup)
    schedule = schedule_of(config, steps_per_epoch=10)
    assert [schedule(n) for n in (1, 21, 100)] == pytest.approx([0.2, 1.0, 0.1])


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
    schedule = schedule_of(config, steps_per_epoch=7)
    for rate in map(schedule, range(1, total + 1)):
        assert math.isfinite(rate) and min(rates) * 0.999999 <= rate <= lr * 1.000001
