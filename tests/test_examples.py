"""The examples in the docstrings of the parts that work alone."""

import doctest

import pytest

from trainlib.core import losses, samplers, trainer


@pytest.mark.parametrize("module", [losses, samplers, trainer], ids=lambda m: m.__name__)
def test_a_docstring_example_gives_what_it_shows(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, tried = doctest.testmod(module)
    assert tried and not failed


def test_each_pass_over_a_sampler_is_the_next_epoch():
    sampler = samplers.BucketSampler([0] * 20, batch_size=4)
    first, second = list(sampler), list(sampler)
    assert first != second == [sampler.rows(step).indices.tolist() for step in range(6, 11)]
    sampler.set_epoch(0)
    assert list(sampler) == first
