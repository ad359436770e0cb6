"""One guard decides what every command may write."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import small
from small import contents

from trainlib.commands.main import main

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs links and named pipes")


WRITERS = ["generate", "prompts", "picture", "sound", "eval", "compare", "gguf", "check"]


def run(*words):
    return main(list(map(str, words)))


@pytest.fixture
def command(writer, trained, tmp_path, monkeypatch):
    """The words of a command up to its file, and a name for that file."""
    gpt = trained("gpt")[1]
    (tmp_path / "q.txt").write_text("one\ntwo\n")
    monkeypatch.setattr("trainlib.commands.check._watch", lambda jobs, *_: jobs.clear())
    if writer in ("picture", "sound"):
        name = "flow" if writer == "picture" else "voice"
        words = ["generate", trained(name)[1], "--prompt", "one", "--out"]
        return words, small.out_for(name, tmp_path)
    brief = ["generate", gpt, "--max_new_tokens", 2]
    words, name = {
        "generate": ([*brief, "--prompt", "hi", "--out"], "notes.txt"),
        "prompts": ([*brief, "--prompts", tmp_path / "q.txt", "--out"], "notes.txt"),
        "eval": (["eval", gpt, "--out"], "notes.jsonl"),
        "compare": (["compare", gpt, gpt, "--out"], "notes.png"),
        "gguf": (["export", gpt, "--gguf"], "notes.gguf"),
        "check": (["check", "--recipes", "gpt", "--out"], "notes.json"),
    }[writer]
    return words, tmp_path / name


@pytest.mark.parametrize("writer", WRITERS)
def test_a_users_file_is_replaced_only_on_request(command, capsys):
    words, out = command
    out.write_text("mine")
    out.chmod(0o600)
    assert run(*words, out) == 2 and out.read_text() == "mine"
    assert "--overwrite" in capsys.readouterr().err
    assert run(*words, out, "--overwrite", "false") == 2 and out.read_text() == "mine"
    assert run(*words, out, "--overwrite") != 2 and out.read_bytes() != b"mine"
    assert run(*words, out) != 2  # its own result
    assert sys.platform == "win32" or out.stat().st_mode & 0o777 == 0o600
    assert not list(out.parent.glob(".trainlib-*"))


@pytest.mark.parametrize("writer", WRITERS)
def test_no_runs_own_file_is_ever_written(command, trained, tmp_path, capsys):
    other = shutil.copytree(trained("seq2seq")[1], tmp_path / "other")
    lone = shutil.copytree(other / "export", tmp_path / "lone")
    files = [other / "config.json", other / "export/model.safetensors", lone / "config.json"]
    files += [next(other.glob("checkpoints/*/state.pt")), other / "assets/new.png"]
    before = contents(tmp_path)
    for file in files:
        assert run(*command[0], file) == 2
        assert run(*command[0], file, "--overwrite") == 2
    assert contents(tmp_path) == before
    assert "part of a run" in capsys.readouterr().err


@posix
@pytest.mark.parametrize("writer", WRITERS)
def test_a_link_a_pipe_and_a_device_are_written_through(command, tmp_path):
    words, out = command
    target = tmp_path / "elsewhere"
    out.symlink_to(target)
    assert run(*words, out) != 2 and out.is_symlink() and target.stat().st_size
    out.unlink()
    os.mkfifo(out)
    holder = os.open(out, os.O_RDWR)  # so that the reader ends even if nothing is written
    with ThreadPoolExecutor() as pool, out.open("rb") as pipe:
        reading = pool.submit(pipe.read)
        try:
            status = run(*words, out)
        finally:
            os.close(holder)
        assert reading.result() and status != 2 and out.is_fifo()
    out.unlink()
    out.symlink_to(os.devnull)
    assert run(*words, out) != 2 and out.is_char_device()


def test_data_is_never_written(trained, tmp_path):
    pairs, seq2seq = trained("seq2seq")
    (tmp_path / "set").mkdir()
    test = shutil.copy(pairs, tmp_path / "set/test.jsonl")
    pictures = shutil.copytree(trained("flow")[0], tmp_path / "pics")
    shutil.copy(pictures / "0.png", pictures / "pictures.png")
    small.train("flow", tmp_path / "a", data_path=pictures)
    before = contents(tmp_path)
    for words in [
        ["eval", seq2seq, "--data_path", test.parent, "--out", test],
        ["eval", seq2seq, "--data_path", test.parent, "--out", test.with_name("new.jsonl")],
        ["compare", seq2seq, tmp_path / "a", "--out", pictures / "0.png"],
        ["preview", "flow", "--preset", "smoke", "--data_path", pictures, "--out", pictures],
    ]:
        assert run(*words) == 2 and run(*words, "--overwrite") == 2
    assert contents(tmp_path) == before


def test_files_that_a_command_names_by_itself_are_guarded(trained, tmp_path, monkeypatch, capsys):
    pictures, flow = trained("flow")
    monkeypatch.chdir(tmp_path)
    Path("e_files").mkdir()
    for name in ["picture.png", "frog_2.png", "pictures.png", "e_files/000001_target.png"]:
        Path(name).write_text("mine")
    before = contents(tmp_path)
    assert run("generate", flow, "--prompt", "hi") == 2
    assert run("generate", flow, "--prompt", "hi", "--count", 2, "--out", "frog.png") == 2
    assert run("preview", "flow", "--preset", "smoke", "--data_path", pictures, "--out", ".") == 2
    assert run("eval", flow, "--out", "e.jsonl") == 2
    assert run("compare", flow, flow) == 0
    assert contents(tmp_path) == before
    assert run("generate", flow, "--prompt", "hi", "--seed", 0, "--overwrite") == 0
    assert capsys.readouterr().out.endswith("\nWrote picture.png, with seed 0.\n")


@pytest.mark.parametrize("name", ["voice", "flow"])
def test_the_files_that_a_table_names_are_never_written(name, trained, tmp_path, capsys):
    folder = shutil.copytree(trained(name)[0], tmp_path / "media")
    files = sorted(file for file in folder.iterdir() if file.suffix in (".ogg", ".png"))
    rows = [f"media/{file.name},one {n}," for n, file in enumerate(files)]
    rows[0] += "unsure"  # a recipe for speech leaves this one out
    (table := tmp_path / "table.csv").write_text("\n".join(["file_name,text,review", *rows]))
    small.train(name, tmp_path / "run", data_path=table, total_steps=1)
    before = contents(tmp_path)
    for file in (table, *files, *folder.glob("*.txt")):
        assert run("compare", tmp_path / "run", tmp_path / "run", "--out", file, "--overwrite") == 2
        assert "an input that must stay" in capsys.readouterr().err, file
    assert contents(tmp_path) == before


@posix
def test_a_file_that_the_data_links_to_is_never_written(trained, tmp_path):
    folder = shutil.copytree(trained("flow")[0], tmp_path / "pics")
    caption = (folder / "0.txt").rename(tmp_path / "caption.png")
    (folder / "0.txt").symlink_to(caption)
    small.train("flow", tmp_path / "run", data_path=folder, total_steps=1)
    assert run("compare", tmp_path / "run", tmp_path / "run", "--out", caption, "--overwrite") == 2
    assert caption.read_text() == "all red"
