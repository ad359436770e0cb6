"""Shared by the tests of what is in a run folder."""

import sys

import pytest
from small import RECIPES

every_recipe = pytest.mark.parametrize("name", RECIPES)


posix = pytest.mark.skipif(sys.platform == "win32", reason="needs links, modes and free renaming")


def put(file, text="mine"):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return file


def card(run):
    return (run / "export/README.md").read_text("utf-8")
