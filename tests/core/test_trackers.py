import json
import shutil
import zipfile
from itertools import pairwise

import numpy as np
import pytest
import soundfile
from PIL import Image
from toy import At, Tagger, train

from trainlib.core import reporting as trackers
from trainlib.core.errors import Stopped, UserError
from trainlib.core.reporting import read_log


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setenv("COMET_START_ONLINE", "0")
    monkeypatch.setenv("COMET_ERROR_TRACKING_ENABLE", "false")
    monkeypatch.setenv("COMET_OFFLINE_DIRECTORY", str(tmp_path / "comet"))


class Previewing(Tagger):
    def preview(self, stem):
        files = [stem.with_suffix(suffix) for suffix in (".txt", ".png", ".wav")]
        files[0].write_text("a preview")
        Image.new("RGB", (4, 4)).save(files[1])
        soundfile.write(files[2], np.zeros(800), 8000)
        return files


def track(folder, name, capsys):
    train(folder, Previewing(), trackers=name, run_name="my-run", eval_every=8)
    assert "failed" not in capsys.readouterr().out


def test_tensorboard(tmp_path, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    track(tmp_path, "tensorboard", capsys)
    events = EventAccumulator(str(tmp_path / "tensorboard" / "my-run")).Reload()
    losses = read_log(tmp_path / "train_log.csv")["batch_loss"]
    assert [event.value for event in events.Scalars("batch_loss")] == pytest.approx(losses)
    means = [event.value for event in events.Scalars("epoch_loss")]
    assert means == pytest.approx([np.mean(losses[:3]), np.mean(losses[3:6])])
    assert all(events.Tags()[kind] for kind in ("images", "audio", "tensors"))


def test_wandb_offline(tmp_path, capsys):
    track(tmp_path / "run", "wandb", capsys)
    [record] = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    assert all(word in record.read_bytes() for word in (b"my-run", b"epoch_loss", b"a preview"))
    assert {".png", ".wav"} <= {file.suffix for file in record.parent.rglob("*")}


def test_comet_offline(tmp_path, capsys):
    track(tmp_path / "run", "comet", capsys)
    [archive] = (tmp_path / "comet").glob("*.zip")
    with zipfile.ZipFile(archive) as files:
        text = "".join(files.read(name).decode(errors="ignore") for name in files.namelist())
    assert all(word in text for word in ("my-run", "epoch_loss", "a preview", "image", "audio"))


def track_in_three_starts(folder, name, capsys, last_name="renamed"):
    """Stopped at step 2; then killed at step 5, which loses that step; then renamed and ended."""
    settings = {"trackers": name, "eval_every": 2, "save_every": 4}
    with pytest.raises(Stopped):
        train(folder, Previewing(), [At(2)], **settings)
    with pytest.raises(Stopped):
        train(folder, Previewing(), [At(5)], **settings)
    shutil.rmtree(folder / "checkpoints/step_000005")
    folder = folder.rename(folder.with_name(last_name))
    train(folder, Previewing(), **settings)
    assert "failed" not in capsys.readouterr().out
    return folder


@pytest.mark.parametrize("last_name", ["run", "renamed"])
def test_a_continued_run_is_one_run_and_one_curve_in_tensorboard(tmp_path, capsys, last_name):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = track_in_three_starts(tmp_path / "run", "tensorboard", capsys, last_name)
    events = EventAccumulator(str(run / "tensorboard/run")).Reload()
    for name, log in {"batch_loss": "train_log.csv", "val_loss": "eval_log.csv"}.items():
        logged, shown = read_log(run / log), events.Scalars(name)
        assert [event.step for event in shown] == logged["step"]
        assert [event.value for event in shown] == pytest.approx(logged[name])
    listed = {file.parent for file in run.glob("tensorboard/**/events.*")}
    assert len(listed) == 2, "the curves, and the settings"


def test_a_continued_run_is_one_run_and_one_curve_in_wandb(tmp_path, monkeypatch, capsys):
    import wandb

    starts, init, log = [], wandb.init, wandb.Run.log

    def watched_init(**settings):
        starts.append((settings, []))
        return init(**settings)

    def watched_log(run, values, step):
        starts[-1][1].append((step, values))
        log(run, values, step=step)

    monkeypatch.setattr(wandb, "init", watched_init)
    monkeypatch.setattr(wandb.Run, "log", watched_log)
    run = track_in_three_starts(tmp_path / "run", "wandb", capsys)
    assert len({file.name for file in run.glob("wandb/offline-run-*/*.wandb")}) == 1
    assert [settings["resume"] for settings, _ in starts] == ["allow"] * 3
    for (_, before), (_, after) in pairwise(starts):
        assert before[-1][0] < after[0][0], "the server would drop it"
    sent = [row for _, rows in starts for row in rows]
    assert [step for step, values in sent if "batch_loss" in values] == list(range(1, 9))
    measured = [values["val_loss"] for _, values in sent if "val_loss" in values]
    assert measured == pytest.approx(read_log(run / "eval_log.csv")["val_loss"])


def comet_messages(folder):
    keys, messages = set(), []
    for file in folder.glob("*.zip"):
        with zipfile.ZipFile(file) as archive:
            keys.add(json.loads(archive.read("experiment.json"))["offline_id"])
            messages += map(json.loads, archive.read("messages.json").splitlines())
    return keys, [message["payload"] for message in messages]


def test_a_continued_run_is_one_run_and_one_curve_in_comet(tmp_path, capsys):
    track_in_three_starts(tmp_path / "run", "comet", capsys)
    keys, messages = comet_messages(tmp_path / "comet")
    assert len(keys) == 1
    metrics = [message["metric"] for message in messages if message.get("metric")]
    steps = [metric["step"] for metric in metrics if metric["metricName"] == "batch_loss"]
    assert sorted(steps) == list(range(1, 9))


def test_comets_text_previews_have_their_steps(tmp_path):
    train(tmp_path / "run", Previewing(), trackers="comet", eval_every=4)
    _, messages = comet_messages(tmp_path / "comet")
    texts = [message for message in messages if message.get("upload_type") == "text-sample"]
    assert sorted(text["additional_params"]["step"] for text in texts) == [0, 4, 8]


def test_a_resume_into_another_folder_is_another_run(tmp_path):
    train(tmp_path / "a", trackers="comet")
    train(tmp_path / "b", trackers="comet", resume=tmp_path / "a", total_steps=10)
    assert len(comet_messages(tmp_path / "comet")[0]) == 2


def test_a_failing_tracker_does_not_stop_training(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(trackers, "_open", lambda *_: 1 / 0)
    assert train(tmp_path, trackers="tensorboard").summary["step"] == 8
    assert "tensorboard failed" in capsys.readouterr().out


def test_a_missing_tracker_is_named_before_training(tmp_path, monkeypatch):
    monkeypatch.setattr(trackers, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install comet_ml"):
        train(tmp_path, trackers="comet")
    assert not (tmp_path / "config.json").exists()
