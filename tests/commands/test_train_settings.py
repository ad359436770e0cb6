"""`--config`: settings from a file or from a run."""

import pytest

import trainlib
from trainlib.commands.main import main
from trainlib.core.errors import UserError
from trainlib.core.files import read_json


def test_a_file_of_settings_is_overridden_by_flags(trained, tmp_path):
    text = (
        f"preset: smoke\nteach: false\ndata_path: {trained('seq2seq')[0]}\nlr: 3e-4\nprefix: "
        "no\ntotal_steps: 50\nseed: 3\nval_path:\ntrackers: []\n"
    )
    (tmp_path / "a.yaml").write_text("\ufeff" + text)
    words = [
        "train",
        "seq2seq",
        "--config",
        tmp_path / "a.yaml",
        "--save_dir",
        tmp_path / "run",
        "--epochs",
        1,
        "--seed",
        4,
    ]
    assert main(list(map(str, words))) == 0
    config = read_json(tmp_path / "run/config.json")["config"]
    assert [config[key] for key in ("lr", "prefix", "total_steps", "seed")] == [3e-4, "no", None, 4]
    for content, message in {
        "l: 1": "Did you mean lr",
        "- a": "name: value",
        "a: [": "not valid YAML",
    }.items():
        (tmp_path / "a.yaml").write_text(content)
        with pytest.raises(UserError, match=message):
            trainlib.train("seq2seq", config=tmp_path / "a.yaml")


@pytest.mark.parametrize("name", ["scripted", "chat"])
def test_a_runs_own_settings_train_it_again(name, trained, tmp_path):
    run = trained(name)[1]
    trainlib.train(name, config=run / "config.json", save_dir=tmp_path / "again")
    assert (tmp_path / "again/train_log.csv").read_bytes() == (run / "train_log.csv").read_bytes()
    with pytest.raises(UserError, match="not of gpt"):
        trainlib.train("gpt", config=run)
