import gc
import weakref

import numpy as np
import pytest
import torch
from toy import At, Tagger, Tagging, examples, flat, train

from trainlib.core.checkpoints import Checkpoints
from trainlib.core.errors import Stopped, UserError
from trainlib.core.hardware import largest_that_fits


@pytest.mark.parametrize("limit", [0, 1, 7, 64, 100])
def test_the_search_finds_the_largest_size(limit):
    def attempt(size):
        if size > limit:
            raise RuntimeError("CUDA out of memory")

    assert largest_that_fits(attempt, 64) == min(limit, 64)


def test_other_errors_are_not_taken_for_overflows():
    with pytest.raises(RuntimeError, match="shape"):
        largest_that_fits(lambda size: torch.zeros(2).view(3), 4)


def test_asking_for_16_where_4_fit_equals_a_direct_run(tmp_path):
    found = train(tmp_path / "a", Tagger(limit=4))
    direct = train(tmp_path / "b", batch_size=4, accumulate_steps=4)
    assert torch.equal(flat(found), flat(direct))


def test_the_search_tries_the_longest_row_though_it_comes_last(tmp_path, capsys):
    class Bucketed(Tagging):
        def buckets(self):
            return np.array([3] * 39 + [6])

        def batch(self, rows):
            return {name: t[:, : rows.bucket] for name, t in super().batch(rows).items()}

    class ByArea(Tagger):
        def loss(self, batch):
            self.limit = 24 // batch["ids"].size(1)
            return super().loss(batch)

    task = train(tmp_path, ByArea(), data=Bucketed(**examples().tensors))
    assert max(task.sizes) == 4
    assert "Out of memory" not in capsys.readouterr().out


def test_a_later_overflow_is_survived_and_its_tensors_are_freed(tmp_path):
    class Holding(Tagger):
        def loss(self, batch):
            assert all(held() is None for held in attempts)
            activation = torch.ones(3)
            attempts.append(weakref.ref(activation))
            return super().loss(batch)

    attempts, task = [], Holding()
    train(tmp_path / "a", task, [At(3, lambda: setattr(task, "limit", 5))])
    assert max(task.sizes[-4:]) == 4
    torch.testing.assert_close(flat(task), flat(train(tmp_path / "b")), atol=1e-4, rtol=0)


def test_when_nothing_fits_the_run_saves_and_says_what_to_try(tmp_path):
    task = Tagger()
    with pytest.raises(UserError, match="gradient_checkpointing"):
        train(tmp_path, task, [At(3, lambda: setattr(task, "limit", 0))], eval_every=100)
    assert Checkpoints(tmp_path).steps() == [3]


def test_an_interrupt_keeps_no_optimizer_state_alive(tmp_path):
    class Spy(Tagger):
        def after_update(self, step, sums, updater):
            self.updater = weakref.ref(updater)

    task = Spy()
    with pytest.raises(Stopped) as caught:
        train(tmp_path, task, [At(2)])
    gc.collect()
    assert caught.value.__traceback__ is not None
    assert task.updater() is None
