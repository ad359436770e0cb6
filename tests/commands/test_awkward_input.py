"""What people really type and do ends in a result or a quick message, never a traceback."""

import json
import os
import shutil
import subprocess
import sys
from configparser import ConfigParser
from functools import partial
from pathlib import Path, PureWindowsPath

import pytest
import small
import toy
from places import ROOT
from small import RECIPES, generate, out_for, train

import trainlib
from trainlib.commands.main import main
from trainlib.core.errors import Stopped, UserError
from trainlib.core.pretrained import locate, pretrained
from trainlib.core.reporting import read_log
from trainlib.data.tokenizers import load_tokenizer

every_recipe = pytest.mark.parametrize("name", RECIPES)


linux = pytest.mark.skipif(sys.platform != "linux", reason="needs file names of any bytes")


HUGE = 10**22 + 7


@every_recipe
@pytest.mark.parametrize("prompt", ["one " * 64, "~5 km one"], ids=["256 bytes", "tilde"])
def test_a_prompt_is_never_taken_for_a_path(name, trained, tmp_path, prompt):
    assert generate(name, trained(name)[1], out_for(name, tmp_path), "--prompt", prompt) == 0


@every_recipe
@pytest.mark.parametrize("listed", [True, False], ids=["with its manifest", "without"])
def test_a_half_copied_export_works_or_is_named(name, trained, tmp_path, capsys, listed):
    export, out = (
        shutil.copytree(trained(name)[1] / "export", tmp_path / "copy"),
        out_for(name, tmp_path),
    )
    assert generate(name, export, out) == 0
    expected = out.read_bytes()
    if not listed:
        (export / "trainlib-files.json").unlink()
    for file, data in small.contents(export).items():
        for damage in (partial(Path.write_bytes, data=data[: len(data) // 2]), Path.unlink):
            damage(export / file)
            capsys.readouterr()
            status, said = generate(name, export, out), capsys.readouterr().err
            assert "Free some space" not in said and (status == 0 or "error: " in said), file
            if listed and (status or out.read_bytes() != expected):
                assert file in said or file == "trainlib.json", file
        (export / file).write_bytes(data)


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace("\n", "\n\n", 2) + "\n",
        lambda text: "\ufeff" + text.replace("\n", "\r\n") + ",,\r\n",
        lambda text: text + "\0" * 9,
    ],
    ids=["blank lines", "saved by Excel", "a power cut"],
)
def test_an_edited_log_is_continued(tmp_path, edit):
    with pytest.raises(Stopped):
        toy.train(tmp_path / "a", None, [toy.At(4)])
    for log in tmp_path.glob("a/*.csv"):
        log.write_bytes(edit(log.read_text()).encode())
    for run in "ab":
        toy.train(tmp_path / run)
    for log in ("train_log.csv", "eval_log.csv"):
        assert (tmp_path / "a" / log).read_bytes() == (tmp_path / "b" / log).read_bytes()


def test_a_log_with_words_in_it_is_named(tmp_path):
    (tmp_path / "log.csv").write_text("step,batch_loss\nmy note\n")
    with pytest.raises(UserError, match="a row that is not numbers"):
        read_log(tmp_path / "log.csv")


@linux
@every_recipe
def test_a_latin_1_name_in_the_data_trains_and_continues(name, trained, tmp_path):
    data, odd = trained(name)[0], os.fsdecode(b"caf\xe9")
    copy = (shutil.copytree if data.is_dir() else shutil.copy)(data, tmp_path / (odd + data.suffix))
    if name == "flow":
        (copy / f"{odd}.png").write_text("no picture, and so listed")
    first = train(name, tmp_path / "run", data_path=copy, progress=True)
    assert train(name, tmp_path / "run", data_path=copy) == first
    assert trainlib.evaluate(tmp_path / "run")["val_loss"] == pytest.approx(first["val_loss"])


@linux
@pytest.mark.parametrize("flag", ["--save_dir", "--cache_dir", "--base_model", "--preview_prompt"])
def test_other_latin_1_settings_are_named(tmp_path, capsys, flag):
    words = ["train", "gpt", "--preset", "smoke", "--save_dir", str(tmp_path / "run")]
    assert main([*words, flag, os.fsdecode(bytes(tmp_path) + b"/caf\xe9")]) == 2
    assert f"{flag[2:]} is not UTF-8" in capsys.readouterr().err


def test_a_latin_1_prompt_is_named(trained, tmp_path, capsys):
    assert generate("gpt", trained("gpt")[1], tmp_path / "out.txt", "--prompt", "caf\udce9") == 2
    assert "prompt is not UTF-8" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["chat", "seq2seq", "tts", "flow"])
def test_json_that_is_too_deep_is_named(name, tmp_path):
    (tmp_path / "metadata.jsonl").write_text('{"text": ' + "[" * 15_000 + "]" * 15_000 + "}")
    with pytest.raises(UserError, match="line 1: not valid JSON"):
        train(name, tmp_path / "run", data_path=tmp_path / "metadata.jsonl")


@pytest.mark.parametrize("text", ["[" * 15_000, "[]", "{}", "7"], ids=lambda text: text[:2])
@pytest.mark.parametrize("file", ["trainlib.json", "config.json"])
def test_a_folder_with_other_json_is_named(tmp_path, capsys, file, text):
    (tmp_path / file).write_text(text)
    assert main(["generate", str(tmp_path)]) == 2
    assert str(tmp_path) in capsys.readouterr().err


@every_recipe
def test_a_seed_may_have_any_size(name, trained, tmp_path):
    train(name, tmp_path / "run", data_path=trained(name)[0], seed=HUGE, split_seed=HUGE)
    assert generate(name, tmp_path / "run", out_for(name, tmp_path), "--seed", HUGE) == 0


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("gpt", "vocab_size"),
        ("gpt", "embed_dim"),
        ("scripted", "vocab_size"),
        ("chat", "rank"),
        ("tts", "ffn_dim"),
        ("flow", "text_width"),
    ],
)
@pytest.mark.parametrize("size", [10**11, 10**23])
def test_an_absurd_size_is_refused(name, trained, tmp_path, field, size):
    with pytest.raises(UserError, match=f"{field} cannot be|not enough memory"):
        train(name, tmp_path, data_path=trained(name)[0], **{field: size})


def test_new_tokens_is_only_an_upper_limit(trained, tmp_path):
    assert train("seq2seq", tmp_path, data_path=trained("seq2seq")[0], new_tokens=10**10)["step"]


def with_a_spare_token(tokenizer_folder):
    tokenizer = load_tokenizer(tokenizer_folder)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image_soft_token>"]})
    tokenizer.save_pretrained(tokenizer_folder)
    return len(tokenizer)


@pytest.mark.parametrize("name", ["chat", "gpt", "scripted", "flow"])
def test_a_special_token_with_no_embedding_is_no_obstacle(name, trained, tmp_path):
    source = {"chat": "gpt"}.get(name, name)
    ours = shutil.ignore_patterns("trainlib-files.json")
    base = shutil.copytree(trained(source)[1] / "export", tmp_path / "base", ignore=ours)
    tokens = with_a_spare_token(base / "tokenizer" if name == "flow" else base)
    assert name == "flow" or tokens == 321
    data = small.data_for(name, tmp_path)
    typed = data / "0.txt" if name == "flow" else data
    typed.write_text(f"<image_soft_token> {typed.read_text('utf-8')}", "utf-8")
    train(name, tmp_path / "run", data_path=data, base_model=base)
    prompt = ["--prompt", "<image_soft_token>"]
    assert generate(name, tmp_path / "run", out_for(name, tmp_path), *prompt) == 0


def test_a_hub_name_keeps_its_slash_on_windows():
    class Model:
        from_pretrained = staticmethod(lambda place: place)

    class AsOnWindows(PureWindowsPath):
        def __fspath__(self):
            return self.as_posix()  # what the file system here needs; `str` has the backslash

    name = AsOnWindows("org/name")
    assert str(name) == "org\\name" and locate(name) == pretrained(Model, name) == "org/name"


QUIET = """
import sys, kernels
kernels.get_kernel = lambda *_, **__: sys.exit("asked for a kernel")
import trainlib.recipes.flow
assert "bitsandbytes" in sys.modules, "diffusers would import it with the Hub in reach"
assert sys.modules["kernels"] is kernels
"""


def test_flow_is_quiet_and_asks_the_hub_for_no_kernel():
    done = subprocess.run([sys.executable, "-c", QUIET], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def test_the_lowest_pillow_allowed_has_every_format_that_is_read():
    settings = ConfigParser()
    settings.read(ROOT / "settings.ini")
    lowest = settings["project"]["requirements"].split("pillow>=")[1].split()[0]
    assert [int(part) for part in lowest.split(".")] >= [11, 3]  # the first wheels with AVIF


def test_a_gated_model_names_the_token():
    class Gated:
        @staticmethod
        def from_pretrained(place):
            raise OSError("You are trying to access a gated repo.\nMake sure to have access.")

    with pytest.raises(UserError, match=r"gated repo.*HF_TOKEN"):
        pretrained(Gated, "org/name")


def test_an_adapter_as_a_base_points_to_its_export(trained, tmp_path):
    data, run = trained("chat")
    with pytest.raises(UserError, match=r"only an adapter\. Give .*export/, which"):
        train("chat", tmp_path, data_path=data, base_model=run / "export/adapter")


TITLE = "\x1b]0;x\x07"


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
        main(list(map(str, words)))
        printed = "".join(capsys.readouterr())
        assert "\x1b" not in printed and r"\x1b]0;x\x07" in printed, words
