"""The sampler, batches of one size, and the noise of an example."""

import numpy as np
import pytest
import torch
from datasets import Dataset
from diffusers import FlowMatchEulerDiscreteScheduler
from picture_data import read, settings

from trainlib.core.samplers import Rows
from trainlib.families.flow.batches import NoisyLatents, ResolutionSampler
from trainlib.families.flow.matching import euler_path, guided
from trainlib.families.flow.networks import latent_source
from trainlib.recipes.flow import FlowConfig


@pytest.mark.parametrize("steps", [1, 4, 10, 28, 40])
def test_guided_euler_equals_diffusers(steps):
    def model(x, step, pull):
        return (x.roll(1, -1) + step[:, None] / 10).sin() + pull

    scheduler, noise = FlowMatchEulerDiscreteScheduler(), torch.randn(2, 5)
    scheduler.set_timesteps(steps)
    x = noise
    for step in scheduler.timesteps:
        wanted, unwanted = (model(x, step.floor().expand(2), pull) for pull in (1.0, -0.5))
        x = scheduler.step(unwanted + 4 * (wanted - unwanted), step, x).prev_sample
    both = (lambda x, t, pull=pull: model(x, (1000 * t).floor(), pull) for pull in (1.0, -0.5))
    torch.testing.assert_close(list(euler_path(guided(*both, 4), noise, steps))[-1], x)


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
    sizes = np.array(FlowConfig.from_preset("full").buckets)
    sampler = ResolutionSampler(sizes[np.arange(1_000_000) % len(sizes)], 64)
    assert sum(map(len, sampler)) == 1_000_000


def test_noise_belongs_to_the_example_and_evaluation_keeps_captions(tmp_path):
    Dataset.from_dict({"vae": np.ones((200, 1, 2, 2)), "text": ["a"] * 200}).save_to_disk(tmp_path)
    records = read(tmp_path)

    def text(some):
        return {"kept": torch.tensor([len(caption) for caption in some]).float()}

    def noisy(**fields):
        config = settings(**fields)
        return NoisyLatents(config, records, latent_source(config, records, tmp_path), text)

    examples, everyone = noisy(caption_dropout=0.75), np.arange(200)
    whole, alone = (examples.batch(Rows(some, step=3)) for some in (everyone, everyone[7:8]))
    assert all(torch.equal(whole[name][7:8], alone[name]) for name in whole)
    assert 0.15 < whole["kept"].mean() < 0.35
    assert examples.batch(Rows(everyone))["kept"].all()
    late = noisy(time_sampling="logit_normal", logit_mean=1.0).batch(Rows(everyone))["t"]
    assert abs(whole["t"].mean() - 0.5) < 0.07 and abs(late.logit().mean() - 1) < 0.25

    usual, eased = (noisy(time_sampling="logit_normal", noisy_start_steps=n) for n in (0, 10))
    for step, shift in {0: 0, 1: 2.5, 10: 2.5, 15: 1.25, 20: 0, 99: 0}.items():  # 0 is evaluation
        before, after = (each.batch(Rows(everyone, step=step))["t"] for each in (usual, eased))
        assert torch.allclose(after.logit() - before.logit(), torch.tensor(shift * 1.0), atol=0.01)
