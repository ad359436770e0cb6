import json
import zipfile

import numpy as np
import pytest
import soundfile
from PIL import Image
from toy import Tagger, train

from trainlib.core import trackers
from trainlib.core.errors import UserError
from trainlib.core.reporting import read_log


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


def test_wandb_offline(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    track(tmp_path / "run", "wandb", capsys)
    [record] = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    assert all(word in record.read_bytes() for word in (b"my-run", b"epoch_loss", b"a preview"))
    assert {".png", ".wav"} <= {file.suffix for file in record.parent.rglob("*")}


def test_comet_offline(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("COMET_START_ONLINE", "0")
    monkeypatch.setenv("COMET_ERROR_TRACKING_ENABLE", "false")
    monkeypatch.setenv("COMET_OFFLINE_DIRECTORY", str(tmp_path / "comet"))
    track(tmp_path / "run", "comet", capsys)
    [archive] = (tmp_path / "comet").glob("*.zip")
    messages = zipfile.ZipFile(archive).read("messages.json").decode().splitlines()
    text = json.dumps([json.loads(line) for line in messages])
    assert all(word in text for word in ("my-run", "epoch_loss", "a preview", "image", "audio"))


def test_a_failing_tracker_does_not_stop_training(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(trackers, "_open", lambda *_: 1 / 0)
    assert train(tmp_path, trackers="tensorboard").summary["step"] == 8
    assert "tensorboard failed" in capsys.readouterr().out


def test_a_missing_tracker_is_named_before_training(tmp_path, monkeypatch):
    monkeypatch.setattr(trackers, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install comet_ml"):
        train(tmp_path, trackers="comet")
    assert not (tmp_path / "config.json").exists()
