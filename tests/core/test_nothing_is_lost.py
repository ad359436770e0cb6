"""trainlib deletes and overwrites only what it wrote, and survives damage to that."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import small
import toy
from places import ROOT, STORED_RUNS
from small import RECIPES, contents, generate, train, zero
from toy import At

import trainlib
from trainlib.commands.main import main
from trainlib.core.checkpoints import Checkpoints
from trainlib.core.errors import Stopped, UserError
from trainlib.core.files import read_json
from trainlib.core.reporting import read_log
from trainlib.data.files import files_in
from trainlib.recipes.catalog import find_recipe

every_recipe = pytest.mark.parametrize("name", RECIPES)
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs links, modes and free renaming")
STORED = STORED_RUNS / "learned-v1"


def put(file, text="mine"):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return file


@pytest.mark.parametrize(
    "mine", ["assets/a.txt", "export/a.txt", "samples/a.txt", "checkpoints/a.txt", "skipped.txt"]
)
def test_files_put_in_after_a_failed_start_stay_and_count_as_data(tmp_path, play, mine):
    with pytest.raises(UserError, match="does not exist"):
        train("gpt", tmp_path, data_path=tmp_path / "misspelt.txt")
    file = put(tmp_path / mine)
    with pytest.raises(UserError, match=f"has its own {mine.split('/')[0]}"):
        train("gpt", tmp_path, data_path=play)
    assert file.read_text() == "mine" and files_in(tmp_path, [".txt"]) == [file]


def test_a_start_that_failed_after_preparing_is_tried_again_unless_files_were_added(tmp_path):
    data = small.data_for("flow", tmp_path)
    put(data / "broken.png"), put(data / "broken.txt")
    for _ in range(2):
        with pytest.raises(UserError, match="fused_backward cannot"):
            train("flow", tmp_path / "run", data_path=data, fused_backward=True, grad_clip=1)
    assert (tmp_path / "run/skipped.txt").exists()
    note = put(tmp_path / "run/assets/vae/note.txt")
    with pytest.raises(UserError, match="has its own assets"):
        train("flow", tmp_path / "run", data_path=data)
    note.unlink()
    assert train("flow", tmp_path / "run", data_path=data)["step"] == 4


@every_recipe
def test_exporting_again_keeps_added_and_edited_files(own, capsys):
    export = own[1] / "export"
    before = set(contents(export))
    added = [put(export / name) for name in (".git/HEAD", "model.gguf", "README.md")]
    trainlib.export(own[1], 2, device="cpu")
    assert "kept as README.md.kept-1" in capsys.readouterr().out
    assert "| `step` | 2 |" in added.pop().read_text("utf-8")
    assert all(file.read_text() == "mine" for file in [*added, export / "README.md.kept-1"])
    assert set(contents(export)) - before == {".git/HEAD", "model.gguf", "README.md.kept-1"}


def test_an_export_of_format_1_is_replaced_and_keeps_added_files(tmp_path):
    shutil.unpack_archive(STORED / "gpt.zip", tmp_path)
    put(tmp_path / "run/export/model.gguf")
    before = set(contents(tmp_path / "run/export"))
    after = set(contents(trainlib.export(tmp_path / "run", device="cpu")))
    assert after == before | {"trainlib-files.json"}


def test_pruning_leaves_a_users_file_in_a_checkpoint(tmp_path):
    note = tmp_path / "checkpoints/step_000001/notes.txt"
    toy.train(tmp_path, None, [At(2, lambda: put(note))], save_every=1, keep_last=1)
    assert list(note.parent.iterdir()) == [note] and Checkpoints(tmp_path).steps() == [8]


@every_recipe
def test_generate_writes_over_nothing_that_the_run_needs(name, trained, tmp_path, capsys):
    data, run = trained(name)
    inputs = list(data.iterdir()) if data.is_dir() else [data]
    needed = [*inputs, run / "config.json", run / "export/README.md", *run.glob("checkpoints/*/*")]
    before = [file.read_bytes() for file in needed]
    for source in (run, run / "export"):
        assert {generate(name, source, file, "--overwrite") for file in needed} == {2}
    assert capsys.readouterr().err.count("Give another out") == 2 * len(needed)
    assert [file.read_bytes() for file in needed] == before


def test_the_default_out_and_a_voice_to_copy_are_guarded_too(tmp_path, monkeypatch):
    monkeypatch.chdir(small.recordings(tmp_path / "clips"))
    Path("0.ogg").rename("speech.wav")
    put(Path("metadata.csv"), Path("metadata.csv").read_text().replace("0.ogg", "speech.wav"))
    train("tts", tmp_path / "run", data_path="metadata.csv")
    voice = shutil.copy("1.ogg", tmp_path / "voice.ogg")
    for options in ({}, {"speaker": str(voice), "out": voice}):
        with pytest.raises(UserError, match="Give another out"):
            trainlib.generate(tmp_path / "run", "one", **options)


def test_a_lesson_is_not_written_over_another_kind_of_file(tmp_path, capsys):
    lesson = ROOT / "nbs/02_moe_gpt.ipynb"
    assert main(["run", str(lesson), str(put(tmp_path / "my.txt"))]) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert (tmp_path / "my.txt").read_text() == "mine"


@pytest.mark.parametrize("base", ["gpt", "plain folder"])
def test_a_chat_run_opens_after_its_base_has_moved_or_trained_on(trained, tmp_path, base):
    runs, (text, gpt), (talk, _) = tmp_path / "runs", trained("gpt"), trained("chat")
    if base == "gpt":
        shutil.copytree(gpt, runs / base)
    else:
        shutil.copytree(gpt / "export", runs / base, ignore=shutil.ignore_patterns("trainlib*"))
    summary = train("chat", runs / "chat", data_path=talk, base_model=runs / base)
    if base == "gpt":
        train("gpt", runs / base, data_path=text, resume=runs / base, total_steps=8)
    moved = runs.rename(tmp_path / "moved")
    assert trainlib.evaluate(moved / "chat")["val_loss"] == pytest.approx(summary["val_loss"])
    assert train("chat", moved / "chat", data_path=talk, base_model=moved / base) == summary


@every_recipe
@pytest.mark.parametrize(("file", "share"), [("model.safetensors", 0.5), ("state.pt", 1)])
def test_a_zeroed_checkpoint_is_passed_over_and_made_again(name, own, capsys, file, share):
    data, run = own
    weights = (run / "checkpoints/step_000004/model.safetensors").read_bytes()
    zero(run / "checkpoints/step_000004" / file, share)
    measures = trainlib.evaluate(run, device="cpu")
    assert "step_000004 is damaged: going back to step 2" in capsys.readouterr().out
    assert measures["step"] == 2
    assert measures["val_loss"] == pytest.approx(read_log(run / "eval_log.csv")["val_loss"][1])
    assert train(name, run, data_path=data)["step"] == 4
    assert (run / "checkpoints/step_000004/model.safetensors").read_bytes() == weights


def test_an_unreadable_checkpoint_of_format_1_is_named(tmp_path, monkeypatch):
    shutil.unpack_archive(STORED / "gpt-unfinished.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    zero(tmp_path / "run/checkpoints/step_000120/state.pt")
    with pytest.raises(UserError, match=r"state\.pt cannot be read"):
        trainlib.train("gpt", "smoke", **read_json(tmp_path / "expected.json")["fields"])


@every_recipe
def test_a_damaged_cache_is_made_again(name, trained, tmp_path, capsys):
    fields = {"data_path": trained(name)[0], "cache_dir": tmp_path / "cache"}
    train(name, tmp_path / "first", **fields)
    entries = list(tmp_path.glob("cache/*/[!.]*"))
    for entry in entries:
        files = (file for file in entry.rglob("*.*") if file.name != "trainlib-files.json")
        largest = max([*files, *entry.glob("codes")], key=lambda file: file.stat().st_size)
        os.truncate(largest, largest.stat().st_size // 4 * 2)
    train(name, tmp_path / "second", **fields)
    assert capsys.readouterr().out.count("is damaged: making it again") == len(entries) > 0
    first, second = (read_log(tmp_path / run / "train_log.csv") for run in ("first", "second"))
    assert first == second


def test_a_resume_into_another_folder_takes_the_best_checkpoint_along(tmp_path):
    settings = {"export_weights": "best", "eval_every": 1, "schedule": "constant"}
    best = toy.train(tmp_path / "a", toy.Overfitting(best=3), **settings).summary
    more = toy.train(
        tmp_path / "b", toy.Overfitting(best=3), resume=tmp_path / "a", total_steps=12, **settings
    )
    assert best["step"] == more.summary["step"] == 3
    a, b = ((tmp_path / run / "export/model.safetensors").read_bytes() for run in "ab")
    assert a == b


@posix
@pytest.mark.parametrize("name", ["gpt"])
def test_an_export_that_is_a_link_is_written_through_it(name, own, tmp_path):
    export = own[1] / "export"
    shutil.rmtree(export)
    readme = put(tmp_path / "clone/README.md")
    export.symlink_to(readme.parent)
    for step in (2, 4):
        trainlib.export(own[1], step, device="cpu")
    assert export.is_symlink() and (readme.parent / "README.md.kept-1").read_text() == "mine"
    assert generate(name, readme.parent, tmp_path / "out.txt") == 0


@every_recipe
def test_a_finished_run_whose_export_was_deleted_writes_it_again(name, own):
    data, run = own
    before = contents(run / "export")
    shutil.rmtree(run / "export")
    if name == "gpt":  # as `rm export/*` leaves it
        before[".git/HEAD"] = put(run / "export/.git/HEAD").read_bytes()
    train(name, run, data_path=data)
    after = contents(run / "export")
    assert after.keys() == before.keys() and after["README.md"] == before["README.md"]
    assert all(after[file] == before[file] for file in before if file.endswith(".safetensors"))


@posix
@pytest.mark.parametrize("new", ["renamed", "elsewhere/run"])
def test_a_run_that_is_moved_while_it_trains_stops_and_continues_there(tmp_path, new):
    (tmp_path / "elsewhere").mkdir()
    move = At(3, lambda: (tmp_path / "run").rename(tmp_path / new))
    with pytest.raises(UserError, match="was moved or deleted during training"):
        toy.train(tmp_path / "run", None, [move], save_every=2)
    assert not (tmp_path / "run").exists()
    assert Checkpoints(tmp_path / new).last() == (3 if new == "renamed" else 2)
    assert toy.flat(toy.train(tmp_path / new)).equal(toy.flat(toy.train(tmp_path / "unbroken")))


@posix
@pytest.mark.parametrize(("name", "umask"), [*((name, 0o022) for name in RECIPES), ("gpt", 0o077)])
def test_the_umask_decides_who_may_read(name, trained, tmp_path, umask):
    data, before = trained(name)[0], os.umask(umask)
    try:
        kind = find_recipe(name)
        fields = small.QUICK | {"data_path": data, "save_dir": tmp_path / "run"}
        with pytest.raises(Stopped):
            kind.train(kind.config_class.from_preset("smoke", **fields), [At(1)])
        trainlib.export(tmp_path / "run", device="cpu")
    finally:
        os.umask(before)
    files = [file for file in tmp_path.glob("run/*/**/*") if file.is_file()]
    assert {file.stat().st_mode & 0o777 for file in files} == {0o666 & ~umask}
