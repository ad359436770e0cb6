"""What counts as the expected answer. wrong_answers/grade.py tries the lessons' own checks."""

import numpy as np
import pytest
import torch

from trainlib.exercises import Case, check


@pytest.mark.parametrize(
    ("found", "expected", "right"),
    [
        (0.1 + 0.2, 0.3, True),
        (torch.tensor(0.3), 0.3, True),
        (np.float32(0.3), 0.3, True),
        (0.31, 0.3, False),
        (float("nan"), 0.3, False),
        (np.ones(2), 1.0, False),
        (torch.ones(2, 1), torch.ones(2), False),
        (torch.ones(1), torch.ones(2), False),
        ([torch.ones(2), 3], (torch.ones(2), 3), True),
        ([torch.ones(2)], (torch.ones(2), 3), False),
        (False, True, False),
    ],
)
def test_rounding_is_forgiven_and_another_shape_is_not(capsys, found, expected, right):
    check(lambda: found, Case((), expected, "look again"))
    assert capsys.readouterr().out.endswith("Correct.\n" if right else "Hint: look again\n")


def test_only_a_function_that_never_answers_is_called_unanswered(capsys):
    cases = Case((1,), 1, "first"), Case((-1,), 1, "second")
    check(lambda x: None, *cases)
    assert capsys.readouterr().out.startswith("Not answered yet")
    check(lambda x: x if x > 0 else None, *cases)
    said = capsys.readouterr().out
    assert said.startswith("Not right yet: 1 of 2 cases pass") and said.endswith("Hint: second\n")


def test_a_crash_shows_the_learners_line_and_none_of_torchs(capsys):
    def answer(x):
        return torch.nn.Linear(3, 3)(x)

    check(answer, Case((torch.ones(2),), 1, "look again"))
    said = capsys.readouterr().out
    assert "RuntimeError" in said and "return torch.nn.Linear(3, 3)(x)" in said
    assert said.count(", line ") == 1
