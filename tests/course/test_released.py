"""A program that follows the user docs of a release keeps working.

released/ has each release's promised names, and the programs and commands of its manual. Never
edit one of its folders: add one beside it.
"""

import io
import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from pkgutil import resolve_name

import pytest
import small
import user_files
from places import TESTS
from surface import ROOT, flags, lesson_parameters, parameters

import trainlib
from trainlib.commands.main import main

RELEASES = sorted((TESTS / "released").iterdir())
# What cannot run here, and why. Of such a command, only the flags are checked.
NOT_RUN = {
    "trainlib transcribe": "downloads Whisper",
    "--device cuda:1": "needs two GPUs",
    "%pip install": "installs from a repository, in Colab",
}
# These start kernels or workers, and take minutes. Only the slow tests run them.
SLOW = r"^trainlib check$|^trainlib run |papermill"
# `smoke` has a folder of its own, where the manual goes on to use that of another preset.
RENAMED = {"chat-cpu": "chat-smoke", "voice-cpu": "voice-smoke", "tuned": "flow-tuned"}


def read_pages(release):
    pages, text = {}, (release / "programs.md").read_text("utf-8")
    for title, language, code in re.findall(r"(?ms)^# (\S+)$|^```(\w+)\n(.*?)\n```", text):
        if title:
            blocks = pages[title] = []
        else:
            blocks.append((language, code))
    return pages


PAGES = {release.name: read_pages(release) for release in RELEASES}
BLOCKS = [(name, *block) for name in PAGES for page in PAGES[name].values() for block in page]


def accepts_every_call(new, old):
    """Whether a signature keeps all parameters in their places, and adds only optional ones."""
    new = [item.rstrip("=") if item.rstrip("=") in old else item for item in new]
    placed = [item for item in old if not item.startswith(("!", "**"))]
    kept, now = ({item.lstrip("!") for item in items} for items in (old, new))
    optional = all(item.endswith("=") or item.startswith("*") for item in now - kept)
    return new[: len(placed)] == placed and kept <= now and optional


def broken_names(promised):
    for name, old in promised.items():
        try:
            resolve_name(name)
        except (AttributeError, ImportError):
            yield name
        else:
            if old is not None and not accepts_every_call(parameters(name), old.split()):
                yield name


def lost(promised, today):
    return [f"{key} {n}" for key in promised for n in set(promised[key].split()) - set(today(key))]


def read_promised(release):
    return json.loads((release / "promised.json").read_text("utf-8"))


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_no_promised_name_flag_or_parameter_is_gone(release):
    promised = read_promised(release)
    assert list(broken_names(promised["names"])) == []
    assert lost(promised["flags"], flags) == []
    assert lost(promised["lessons"], lesson_parameters) == []


def test_a_lost_method_a_renamed_argument_and_a_lost_flag_are_noticed(monkeypatch):
    monkeypatch.delattr(trainlib.Reporter, "close")
    monkeypatch.setattr(resolve_name(trainlib.token_loss.__module__), "token_loss", lambda x, y: 0)
    broken = broken_names(read_promised(RELEASES[0])["names"])
    assert set(broken) == {"trainlib.Reporter.close", "trainlib.token_loss"}
    assert lost({"eval": "--out --colour"}, flags) == ["eval --colour"]


@pytest.mark.parametrize(
    ("new", "accepted"),
    [
        ("a b= c= !d= !e=", True),
        ("a b= d=", True),
        ("a= b= !d=", True),
        ("a b !d=", False),
        ("a c= b= !d=", False),
        ("a b= !d= !e", False),
        ("a b=", False),
    ],
)
def test_which_changes_to_a_signature_are_allowed(new, accepted):
    assert accepts_every_call(new.split(), ["a", "b=", "!d="]) == accepted


def is_quick(code):
    return not re.search(SLOW, code) and not any(sign in code for sign in NOT_RUN)


def with_smoke(command):
    """A command's words. A launcher of several ranks becomes the plain command."""
    command = re.sub(r"^(torchrun|accelerate) .* -m trainlib", "trainlib", command)
    words = shlex.split(re.sub(r"preset \w+", "preset smoke", command))
    if words[1] in ("train", "preview", "gather"):
        words += ["--preset", "smoke"]
    if "--use_lora" in words:  # the page trains a second model, in the same default folder
        words += ["--save_dir", "runs/flow-tuned"]
    return words


def run_command(words, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
    if words[0] == "python":
        monkeypatch.setattr(sys, "argv", words[1:])
        runpy.run_path(words[1], run_name="__main__")
    else:
        assert main(words[1:]) == 0, shlex.join(words)
    for flag, value in pairwise(words):
        if flag in ("--out", "--gguf"):
            written = list(Path().glob(f"{Path(value).stem}*{Path(value).suffix}"))
            assert written and all(file.stat().st_size for file in written), shlex.join(words)
        if flag == "--save_dir":
            assert Path(value, "export/trainlib.json").exists(), shlex.join(words)


@pytest.fixture
def offline(tmp_path, monkeypatch):
    """An empty working folder, with no Hub and nothing cached from it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "hub")


@pytest.mark.parametrize(
    ("release", "page"),
    [
        (release, page)
        for release, pages in PAGES.items()
        for page, blocks in pages.items()
        if any(is_quick(code) for _, code in blocks)
    ],
)
def test_a_page_of_the_manual_runs_from_top_to_bottom(release, page, offline, trained, monkeypatch):
    data_programs = [code for language, code in PAGES[release]["data.md"] if language == "python"]
    variables = user_files.write_for(page, trained, data_programs)
    for language, code in PAGES[release][page]:
        if not is_quick(code):
            continue
        code = re.sub(r"(?<=runs/)[\w-]+", lambda name: RENAMED.get(name[0], name[0]), code)
        if language == "sh":
            run_command(with_smoke(code), monkeypatch)
            continue
        if page == "README.md":  # its program and its commands both use runs/mine
            shutil.rmtree("runs")
        exec(code, variables)


def test_the_code_in_the_card_of_a_speech_model_with_its_own_ids_runs(offline):
    """The cards of other exports are in stored_runs/."""
    from trainlib.families.speech.speaking import generate_codes
    from trainlib.families.speech.synthesizer import Synthesizer
    from trainlib.models.sampling import Sampling

    small.train("tts", "run", data_path=small.shards(Path("shards")))
    synthesizer = Synthesizer.load("run/export")
    ids, voice = [0], synthesizer.front_end.voice()
    [spoken] = generate_codes(synthesizer.model, [ids], voice[None], Sampling(0.7, 50))
    assert spoken.codes.ndim == 2 and spoken.codes.size(0) == 1


@pytest.mark.parametrize(
    "command", [code for _, language, code in BLOCKS if language == "sh" and not is_quick(code)]
)
def test_a_command_that_is_not_run_here_has_its_flags_or_its_lesson(command):
    words = shlex.split(command)
    if lesson := re.search(r"nbs/(\S+)", command):
        assert set(re.findall(r" -p (\w+)", command)) <= set(lesson_parameters(lesson[1]))
    else:
        assert {"--help", *(word for word in words if word.startswith("--"))} <= {*flags(words[1])}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("language", "code"),
    [pytest.param(*block[1:], id=block[2][:30]) for block in BLOCKS if re.search(SLOW, block[2])],
)
def test_what_starts_kernels_or_workers_runs(language, code, offline):
    user_files.write_common()
    shutil.copytree(ROOT / "nbs", "nbs", ignore=shutil.ignore_patterns("runs"))
    words = ["-c", code] if language == "python" else ["-m", *with_smoke(code)]
    subprocess.run([sys.executable, *words], check=True)
