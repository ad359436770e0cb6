"""One guard decides what every command may write, and nothing printed can steer a terminal."""

import json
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
TITLE = "\x1b]0;x\x07"


def run(*words):
    return main(list(map(str, words)))


@pytest.fixture
def command(writer, trained, tmp_path, monkeypatch):
    """The words of a command up to its file, and a name for that file."""
    gpt = trained("gpt")[1]
    (tmp_path / "q.txt").write_text("one\ntwo\n")
    monkeypatch.setattr("trainlib.commands.check._findings", lambda *_: (found for found in ()))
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


@pytest.fixture
def answers(trained, tmp_path):
    """Runs one job of four prompts into a file or a folder."""
    (tmp_path / "q.txt").write_text("one\ntwo\nthree\nfour\n")
    words = ["generate", trained("gpt")[1], "--prompts", tmp_path / "q.txt", "--seed", 0]
    return lambda out: run(*words, "--max_new_tokens", 3, "--out", out)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
@pytest.mark.parametrize("gone", [{0}, {1}, {3}, {0, 2}])
def test_a_deleted_result_is_made_again_in_its_place(answers, tmp_path, name, gone):
    out = tmp_path / name
    assert answers(out) == 0
    lines = out.read_bytes().splitlines(keepends=True)
    out.write_bytes(b"".join(line for n, line in enumerate(lines) if n not in gone))
    assert answers(out) == 0 and out.read_bytes() == b"".join(lines)


def test_corrected_results_stay(answers, tmp_path, capsys):
    out = tmp_path / "a.txt"
    assert answers(out) == 0
    one, two, three, _ = out.read_text("utf-8").splitlines()
    out.write_text(f"{one}\n{two}\n{three}\nfour", "utf-8")
    assert answers(out) == 0 and out.read_text("utf-8").splitlines()[3] == "four"
    out.write_bytes(f"\ufeff{one}\r\n{three}\r\nmended".encode())
    assert answers(out) == 0 and out.read_text("utf-8").splitlines() == [one, two, three, "mended"]
    for unclear in (f"{one}\nwhich?\n", f"{two}\n{one}\n{three}\nx\n", f"{one}\nmine"):
        out.write_text(unclear, "utf-8")
        assert answers(out) == 2 and out.read_text("utf-8") == unclear
    assert "fits no one prompt" in capsys.readouterr().err


def test_corrected_results_in_a_folder_stay(answers, tmp_path):
    (out := tmp_path / "made").mkdir()
    assert answers(out) == 0
    (out / "000003.txt").write_text("mended")
    before = contents(out)
    (out / "000002.txt").unlink()
    assert answers(out) == 0 and contents(out) == before


def test_control_characters_are_shown_as_text(trained, tmp_path, capsys):
    gpt = trained("gpt")[1]
    export = shutil.copytree(gpt / "export", tmp_path / "export")
    label = json.loads((export / "trainlib.json").read_text())
    label["config"]["preview_prompt"] = label["config"]["encoding"] = TITLE
    (export / "trainlib.json").write_text(json.dumps(label))
    commands = [
        ["generate", gpt, "--prompt", TITLE, "--max_new_tokens", 1],
        ["compare", gpt, export],
        ["eval", gpt, "--data_path", TITLE],
    ]
    if sys.platform != "win32":
        pictures = small.pictures(tmp_path / "pics")
        for suffix in ("png", "txt"):
            (pictures / f"{TITLE}.{suffix}").write_text("broken")
        flags = ["flow", "--preset", "smoke", "--data_path", pictures]
        commands.append(["preview", *flags, "--out", tmp_path / "look"])
    for words in commands:
        run(*words)
        printed = "".join(capsys.readouterr())
        assert "\x1b" not in printed and r"\x1b]0;x\x07" in printed, words
