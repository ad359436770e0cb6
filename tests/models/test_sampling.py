"""Choosing tokens, for one prompt and for many."""

import pytest
import torch

from trainlib.core.errors import UserError
from trainlib.models.sampling import Chooser, Sampling, in_batches, in_step


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(0), [0, 1, 0]),
        (Sampling(top_k=2), [0, 2 / 3, 1 / 3]),
        (Sampling(top_p=0.5), [0, 1, 0]),
        (Sampling(top_p=0.7), [0, 2 / 3, 1 / 3]),
        (Sampling(0.5), [1 / 46, 36 / 46, 9 / 46]),
    ],
)
def test_sampling(sampling, expected):
    logits = torch.tensor([0.1, 0.6, 0.3]).log()
    assert sampling.probabilities(logits).tolist() == pytest.approx(expected, abs=1e-6)


def test_a_batch_that_runs_out_of_memory_is_halved_and_draws_the_same_tokens():
    def written(room):
        def model(ids, kept):
            if len(ids) > room and ids.size(1) > 2:
                raise torch.OutOfMemoryError("out of memory")
            return torch.zeros(len(ids), 50)

        choose = Chooser(Sampling(), range(5))
        return in_batches([[1]] * 5, 6, choose, lambda some: in_step(model, some, 6, choose, None))

    assert written(2) == written(5) and len(set(map(tuple, written(5)))) == 5
    with pytest.raises(UserError, match="Out of memory with one prompt"):
        written(0)
