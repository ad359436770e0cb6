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
