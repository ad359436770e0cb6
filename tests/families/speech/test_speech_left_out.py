"""Clips that `tts` and `voice` leave out: rows marked for review, and those that `eval` skips."""

import csv
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import small

import trainlib
from trainlib.core.errors import UserError
from trainlib.core.files import read_json
from trainlib.data.files import sample_path
from trainlib.families.speech.recordings import read_recordings
from trainlib.recipes.catalog import find_recipe

both = pytest.mark.parametrize("name", ["tts", "voice"])
DOUBT = "Whisper is unsure"


def rows(marked=()):
    return [
        {
            "file_name": str(sample_path(f"speech/en/digits_{n}.ogg")),
            "text": f"one {n}",
            "review": DOUBT * (n in marked),
        }
        for n in range(10)
    ]


def table(file, rows, delimiter=","):
    with file.open("w", encoding="utf-8", newline="") as handle:
        writer = csv.DictWriter(handle, list(rows[0]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    return file


@both
def test_marked_rows_are_left_out_counted_and_listed(name, tmp_path, capsys):
    data = table(tmp_path / "metadata.csv", rows(marked=[1, 4, 7]))
    small.train(name, tmp_path / "run", data_path=data, total_steps=1)
    summary = read_json(tmp_path / "run/summary.json")
    assert (summary["examples_used"], summary["examples_skipped"]) == (6, 3)
    listed = (tmp_path / "run/skipped.txt").read_text("utf-8").splitlines()
    assert [line.partition(":")[0][-6:] for line in listed] == ["line 3", "line 6", "line 9"]
    assert all(DOUBT in line for line in listed) and DOUBT in capsys.readouterr().out


@both
@pytest.mark.parametrize("form", ["csv", "bars", "parquet"])
def test_preview_counts_the_marks_until_they_are_emptied(name, form, tmp_path, capsys):
    for marked in ([1, 4, 7], [4], []):
        if form == "parquet":
            pq.write_table(pa.Table.from_pylist(rows(marked)), data := tmp_path / "a.parquet")
        else:
            data = table(tmp_path / "a.csv", rows(marked), "|" if form == "bars" else ",")
        trainlib.preview(name, "smoke", data_path=data, progress=False)
        printed = capsys.readouterr().out
        assert f"skipped: {len(marked)};" in printed and printed.count(DOUBT) == len(marked)


def test_a_column_called_review_may_be_the_transcript(tmp_path, capsys):
    data = table(tmp_path / "a.csv", rows(marked=range(10)))
    with pytest.raises(UserError, match="empty its review cell"):
        trainlib.preview("tts", "smoke", data_path=data)
    trainlib.preview("tts", "smoke", data_path=data, text_column="review")
    assert "skipped: 0;" in capsys.readouterr().out


@both
def test_an_earlier_run_goes_on_without_its_marked_rows_and_keeps_its_hold_out(
    name, tmp_path, capsys
):
    data, run, kind = table(tmp_path / "a.csv", rows()), tmp_path / "run", find_recipe(name)
    fields = small.QUICK | {"data_path": data, "val_share": 0.3, "progress": False}
    config = kind.config_class.from_preset("smoke", save_dir=run, **fields)
    before = kind.train(replace(config, _began=3))
    table(data, rows(marked=range(5)))  # such a run read no marks, so these may have been there
    assert trainlib.evaluate(run, device="cpu")["val_loss"] == pytest.approx(before["val_loss"])
    capsys.readouterr()
    after = trainlib.train(name, resume=run, save_dir=run, total_steps=5, device="cpu")
    assert 2 <= after["examples_skipped"] == before["examples_used"] - after["examples_used"]
    assert "marked under review are no longer trained on" in capsys.readouterr().out


@both
def test_eval_counts_what_it_leaves_out_and_says_why(name, trained, tmp_path, capsys):
    run = trained(name)[1]
    wordy = [row | {"text": "one " * 200} for row in rows()[:4]]
    data = table(tmp_path / "a.csv", rows(marked=[0])[:6] + wordy)
    for _ in ("encoding", "from the cache"):
        capsys.readouterr()
        found = trainlib.evaluate(run, data, device="cpu")
        printed = capsys.readouterr().out
        assert (found["examples"], found["examples_skipped"]) == (5, 5) and "Skipped 5" in printed
        assert {"tts": "over max_text_len", "voice": "too short for its"}[name] in printed


def test_transcripts_that_are_not_english_stop_a_voice_with_no_language(tmp_path, capsys):
    italian = [item for item in read_recordings(sample_path("speech")) if item.speaker == "it"]
    some = [{"file_name": item.file, "text": item.text} for item in italian[-30:]]
    data = table(tmp_path / "a.csv", some)
    with pytest.raises(UserError, match=r"not in the English dictionary.*Set language"):
        small.train("voice", tmp_path / "run", data_path=data)
    trainlib.preview("voice", "smoke", data_path=data, language="en")
    assert "dictionary" not in capsys.readouterr().out
