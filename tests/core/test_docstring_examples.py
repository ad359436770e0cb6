"""The examples in the docstrings of the parts that work alone."""

import doctest
from inspect import getmodule

import pytest

from trainlib import BucketSampler, fit, token_loss


@pytest.mark.parametrize(
    "module", list(map(getmodule, [token_loss, BucketSampler, fit])), ids=lambda m: m.__name__
)
def test_a_docstring_example_gives_what_it_shows(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, tried = doctest.testmod(module)
    assert tried and not failed
