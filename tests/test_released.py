"""A program written against a release keeps working. Never edit a snapshot: add one beside it."""

import json
import re
from pathlib import Path

import pytest
from surface import describe

from trainlib import api
from trainlib.core import losses, task

SNAPSHOTS = sorted(Path(__file__).with_name("released").glob("*.json"))


def accepts_every_call(new, old):
    """Whether a signature keeps all parameters in their places, and adds only optional ones."""
    # A parameter that was required may gain a default.
    new = [bare if (bare := item.partition("=")[0]) in old else item for item in new]
    placed = [item for item in old if not item.startswith(("!", "**"))]
    kept = {item.lstrip("!") for item in old}
    added = {item.lstrip("!") for item in new} - kept
    return (
        new[: len(placed)] == placed
        and kept <= {item.lstrip("!") for item in new}
        and all("=" in item or item.startswith("*") for item in added)
    )


def breaks(snapshot):
    released = json.loads(snapshot.read_bytes())
    today = describe(name for name in released if re.fullmatch(r"[\w.]+", name))
    return [
        name
        for name, old in released.items()
        if name not in today or not accepts_every_call(today[name], old)
    ]


@pytest.mark.parametrize("snapshot", SNAPSHOTS, ids=lambda path: path.stem)
def test_nothing_that_was_released_is_gone_or_changed(snapshot):
    assert breaks(snapshot) == []


def test_a_lost_method_a_renamed_argument_and_a_lost_flag_are_noticed(monkeypatch):
    monkeypatch.delattr(task.Examples, "buckets")
    monkeypatch.setattr(losses, "token_loss", lambda scores, labels, weight=1.0: None)
    monkeypatch.setattr(api.find_recipe("gpt"), "generate", lambda export, prompt: "")
    assert set(breaks(SNAPSHOTS[0])) >= {
        "trainlib.core.task:Examples.buckets",
        "trainlib.core.losses:token_loss",
        "trainlib generate gpt --top_p",
    }


@pytest.mark.parametrize(
    ("new", "accepted"),
    [
        (["a", "b=1", "c=2", "!d=3", "!e=4"], True),
        (["a", "b=1", "d=3"], True),
        (["a=0", "b=1", "!d=3"], True),
        (["a", "b", "!d=3"], False),
        (["a", "c=2", "b=1", "!d=3"], False),
        (["a", "b=2", "!d=3"], False),
        (["a", "b=1", "!d=3", "!e"], False),
        (["a", "b=1"], False),
    ],
)
def test_which_changes_to_a_signature_are_allowed(new, accepted):
    assert accepts_every_call(new, ["a", "b=1", "!d=3"]) == accepted
