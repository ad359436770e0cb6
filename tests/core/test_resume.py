import signal
import subprocess
from contextlib import ExitStack

import pytest
import torch
from places import SUPPORT
from processes import PYTHON
from safetensors.torch import load_file
from toy import At, Tagger, examples, files_limited_to, flat, train

from trainlib.core.checkpoints import Checkpoints, load_weights, weights_of
from trainlib.core.errors import Stopped, UserError
from trainlib.core.files import read_json, write_json
from trainlib.core.reporting import read_log


def contents(run):
    names = ("train_log.csv", "eval_log.csv", "export/model.safetensors")
    return [(run / name).read_bytes() for name in names]


def stop_at(step, run, task=None, **settings):
    with pytest.raises(Stopped):
        train(run, task, [At(step)], **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"optimizer": "adamw8bit"},
        {"optimizer": "muon", "snoo_every": 3, "ema_decay": 0.9, "percentile_clip": 50},
        {"fused_backward": True, "grad_clip": 0},
        {"export_weights": "best", "lr": 0.3, "schedule": "constant"},
    ],
)
def test_stopping_twice_in_the_second_epoch_changes_nothing(tmp_path, settings):
    train(tmp_path / "whole", Tagger(dropout=0.2), **settings)
    for step in (4, 5):
        stop_at(step, tmp_path / "broken", Tagger(dropout=0.2), **settings)
    train(tmp_path / "broken", Tagger(dropout=0.2), **settings)
    assert contents(tmp_path / "broken") == contents(tmp_path / "whole")


def test_a_signal_in_the_middle_of_an_update_waits_for_its_end(tmp_path):
    class Interrupted(Tagger):
        def loss(self, batch):
            if len(self.sizes) == 9:
                signal.raise_signal(signal.SIGTERM)
            return super().loss(batch)

    settings = {"micro_batch_size": 4, "eval_every": 100}
    with pytest.raises(Stopped):
        train(tmp_path / "a", Interrupted(), **settings)
    assert torch.equal(
        flat(train(tmp_path / "a", **settings)), flat(train(tmp_path / "b", **settings))
    )


def test_a_truncated_checkpoint_is_passed_over_with_a_warning(tmp_path, capsys):
    stop_at(4, tmp_path / "a", save_every=2, eval_every=2)
    file = Checkpoints(tmp_path / "a").path(4) / "state.pt"
    file.write_bytes(file.read_bytes()[:100])
    train(tmp_path / "a", save_every=2, eval_every=2)
    assert "step_000004 is damaged: going back to step 2" in capsys.readouterr().out
    train(tmp_path / "b", eval_every=2)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_the_best_checkpoint_survives_pruning_and_a_restart(tmp_path):
    class Scored(Tagger):
        step = 0

        def after_update(self, step, sums, updater):
            self.step = step

        def loss(self, batch):
            loss = super().loss(batch)
            return loss if self.model.training or self.step != 8 else type(loss)(loss.total * 0)

    settings = {"total_steps": 10, "save_every": 1, "eval_every": 1, "keep_last": 1}
    stop_at(9, tmp_path, Scored(), **settings)
    train(tmp_path, Scored(), **settings)
    assert Checkpoints(tmp_path).steps() == [8, 10]


def test_saving_by_epoch_and_keeping_everything(tmp_path):
    train(tmp_path, save_each_epoch=True, keep_last=0, eval_every=100)
    assert Checkpoints(tmp_path).steps() == [3, 6, 8]


@pytest.mark.parametrize("method", ["measure", "preview"])
@pytest.mark.parametrize("save_every", [2, 100])
def test_a_crash_while_judging_comes_after_the_checkpoint(tmp_path, method, save_every):
    task = Tagger()
    sabotage = At(1, lambda: setattr(task, method, lambda *_: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, task, [sabotage], save_every=save_every, eval_every=2)
    assert Checkpoints(tmp_path).steps() == [2]


def test_a_compiled_model_with_a_tied_head_loads_strictly(tmp_path):
    task = Tagger()
    task.model[1].compile(backend="eager")
    train(tmp_path, task)
    fresh = Tagger()
    load_weights(weights_of(fresh.model), load_file(tmp_path / "export/model.safetensors"), "it")
    assert torch.equal(flat(fresh), flat(task))
    assert fresh.model[0].weight is fresh.model[2].weight


def test_a_finished_run_is_loaded_and_not_trained_again(tmp_path):
    first = train(tmp_path)
    again = train(tmp_path, save_every=3, micro_batch_size=2)
    assert (again.sizes, again.summary) == ([], first.summary)
    assert torch.equal(flat(again), flat(first))


def test_other_settings_or_data_are_named_and_overwrite_nothing(tmp_path):
    stop_at(4, tmp_path)
    files = {file: file.read_bytes() for file in tmp_path.rglob("*.*") if file.is_file()}
    with pytest.raises(UserError, match=r"lr was 0\.01 and is now 0\.5"):
        train(tmp_path, lr=0.5)
    with pytest.raises(UserError, match="data_path"):
        train(tmp_path, data=examples(seed=5))
    assert all(file.read_bytes() == before for file, before in files.items())


@pytest.mark.parametrize("name", ["config.json", "export", "assets"])
def test_somebody_elses_folder_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(UserError, match="not a run"):
        train(tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == [name]


def test_resume_continues_a_checkpoint_into_another_folder(tmp_path):
    train(tmp_path / "a", save_every=4)
    source = Checkpoints(tmp_path / "a").path(4)
    stop_at(6, tmp_path / "b", resume=source)
    train(tmp_path / "b", resume=source)
    assert contents(tmp_path / "b") == contents(tmp_path / "a")


@pytest.mark.parametrize("into", ["a", "b"])
def test_resume_may_change_the_rate_and_the_length(tmp_path, into):
    train(tmp_path / "a", schedule="constant")
    changes = {"resume": tmp_path / "a", "schedule": "constant", "total_steps": 10, "lr": 0.002}
    assert train(tmp_path / into, **changes).summary["step"] == 10
    assert read_log(tmp_path / into / "train_log.csv")["lr"] == [0.01] * 8 + [0.002] * 2
    with pytest.raises(UserError, match="batch_size"):
        train(tmp_path / "c", **changes, batch_size=2)


def test_a_later_format_is_refused(tmp_path):
    stop_at(2, tmp_path)
    write_json(
        tmp_path / "config.json", read_json(tmp_path / "config.json") | {"format_version": 99}
    )
    with pytest.raises(UserError, match="format version 99"):
        train(tmp_path)


@pytest.mark.parametrize("room", [100, 5_000, 30_000])  # the log, the weights, the optimizer
def test_a_full_disk_leaves_the_last_good_checkpoint(tmp_path, room):
    with pytest.raises(UserError, match=r"File too large.*Free some space"), ExitStack() as stack:
        fill = At(3, lambda: stack.enter_context(files_limited_to(room)))
        train(tmp_path / "run", None, [fill], save_every=2, keep_last=1)
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step_000002"]
    assert torch.equal(flat(train(tmp_path / "run")), flat(train(tmp_path / "unbroken")))


def test_auto_is_adamw_where_memory_allows_and_stays_what_it_was(tmp_path, monkeypatch):
    train(tmp_path / "roomy", optimizer="auto")
    assert read_json(tmp_path / "roomy/config.json")["config"]["optimizer"] == "adamw"
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr("trainlib.core.optimizers.gpu_memory", lambda device: 100_000)
        train(tmp_path / "tight", None, [At(3)], optimizer="auto")
    continued = train(tmp_path / "tight", optimizer="auto")
    assert torch.equal(flat(continued), flat(train(tmp_path / "8bit", optimizer="adamw8bit")))


def test_a_second_process_in_the_same_folder_is_refused(tmp_path):
    command = [PYTHON, "-c", f"import toy; toy.train({str(tmp_path)!r})"]
    results = []

    def intrude():
        results.append(subprocess.run(command, cwd=SUPPORT, capture_output=True))

    train(tmp_path, None, [At(2, intrude)])
    assert b"Another process is training" in results[0].stderr


@pytest.mark.parametrize("into", ["a", "b"])
def test_a_refused_resume_changes_nothing_and_can_be_corrected(tmp_path, into):
    train(tmp_path / "a")
    before = {file: file.read_bytes() for file in (tmp_path / "a").glob("*.json")}
    with pytest.raises(UserError, match="counts from step 0"):
        train(tmp_path / into, resume=tmp_path / "a", total_steps=5)
    with pytest.raises(UserError, match="data_path"):
        train(tmp_path / into, resume=tmp_path / "a", total_steps=20, data=examples(seed=5))
    assert all(file.read_bytes() == content for file, content in before.items())
    assert train(tmp_path / into, resume=tmp_path / "a", total_steps=13).summary["step"] == 13


def test_the_same_command_continues_a_resume_in_place(tmp_path):
    train(tmp_path)
    longer = {"resume": Checkpoints(tmp_path).path(8), "total_steps": 14, "save_every": 1}
    stop_at(13, tmp_path, **longer)
    assert train(tmp_path, **longer).summary["step"] == 14
    assert train(tmp_path, **longer).sizes == []


@pytest.mark.parametrize("culprit", ["reporter", "loss"])
def test_a_crash_in_the_users_code_keeps_the_steps_so_far(tmp_path, culprit):
    task = Tagger()
    actions = {"reporter": lambda: 1 / 0, "loss": lambda: setattr(task, "loss", lambda _: 1 / 0)}
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, task, [At(3, actions[culprit])], eval_every=100)
    assert Checkpoints(tmp_path).steps() == [3]


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="check the path and its permissions"):
        train(tmp_path / "file" / "run")
