"""An update is cut to fit the memory, and gives the same gradient."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from own_worker import classifier, run
from torch import nn
from toy import At, Tagger, Tagging, examples, flat, train

from trainlib.core.checkpoints import Checkpoints
from trainlib.core.config import TrainConfig
from trainlib.core.errors import Stopped, UserError
from trainlib.core.hardware import Hardware
from trainlib.core.passes import Objective, Passes, fit_to_memory
from trainlib.core.state import Training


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


@settings(derandomize=True, deadline=None, database=None, max_examples=30)
@given(st.integers(1, 20), st.integers(1, 20))
def test_any_cut_gives_the_same_gradient(count, size):
    data, gradients = examples(count), []
    for rows in (count, size):
        config = TrainConfig(device="cpu", batch_size=count, micro_batch_size=rows)
        training = Training(Tagger(), config, data)
        training.passes.accumulate(1, data.targets(training.sampler.rows(1)))
        assert max(training.task.sizes) == min(rows, count)
        gradients.append([weight.grad for weight in training.passes.weights])
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("norm", "settings", "notices"),
    [
        (nn.BatchNorm1d(8), {"batch_size": 7}, 0),
        (nn.BatchNorm1d(8), {"batch_size": 7, "micro_batch_size": 4}, 1),
        (nn.BatchNorm1d(8), {"batch_size": 7, "accumulate_steps": 3}, 1),
        (nn.LayerNorm(8), {"batch_size": 7, "micro_batch_size": 4}, 0),
    ],
)
def test_batch_norm_is_told_of_a_cut(tmp_path, capsys, norm, settings, notices):
    run(tmp_path, classifier(norm), **settings)
    assert capsys.readouterr().out.count("BatchNorm sees") == notices


def test_batch_norm_is_told_once_when_memory_cuts_the_update(tmp_path, capsys):
    task = Tagger()
    task.model.insert(1, nn.BatchNorm1d(6))
    train(tmp_path, task, [At(1, lambda: setattr(task, "limit", 4))])
    assert capsys.readouterr().out.count("BatchNorm sees") == 1 and task.sizes[-1] <= 4


def test_a_lone_example_under_batch_norm_is_explained(tmp_path):
    with pytest.raises(UserError, match="none is left alone"):
        run(tmp_path, classifier(nn.BatchNorm1d(8)))


def test_the_cache_is_emptied_between_every_trial_and_the_next_word_among_ranks(monkeypatch):
    events = []

    def noting(name):
        return lambda value=None: events.append(name) or value

    class Noted(Tagger):
        def loss(self, batch):
            events.append("trial")
            return super().loss(batch)

    ranks = SimpleNamespace(gather=noting("gather"), prepare_model=noting("ddp"))
    ranks.wait_for_everyone, ranks.ddp_handler = noting("wait"), SimpleNamespace()
    monkeypatch.setattr(torch.cuda, "empty_cache", noting("empty"))
    task, config = Noted(), TrainConfig(batch_size=16)
    fit_to_memory(
        Passes(Objective(task), examples(), Hardware(ranks, torch.device("cpu"), ranks=2), config),
        task,
    )
    assert events == ["wait", "trial", "empty", "gather", "trial", "empty", "ddp"]
