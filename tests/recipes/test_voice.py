"""The voice recipe: its speakers and languages, and its export."""

import ast
import csv
import shutil
import subprocess
from collections import Counter

import numpy as np
import pytest
import soundfile
import torch
from processes import PYTHON
from small import train

import trainlib
from trainlib.commands.main import main
from trainlib.core.errors import UserError
from trainlib.core.files import read_json
from trainlib.core.reporting import read_log
from trainlib.data.files import sample_path
from trainlib.families.speech.audio import (
    PITCH,
    VOICED,
    analyse,
    read_speech,
    synthesise,
    write_audio,
)
from trainlib.families.speech.recordings import (
    read_recordings,
)
from trainlib.families.speech.transcription import Listener, word_error_rate
from trainlib.families.speech.voice import Voice
from trainlib.recipes.voice import VoiceRecipe, script

SAMPLE = read_recordings(sample_path("speech"))


SENTENCES = list(
    {i.text: i for i in SAMPLE if i.speaker == "en" and i.text.count(" ") > 3}.values()
)


def table(folder, rows):
    folder.mkdir(exist_ok=True)
    with (folder / "metadata.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("file_name", "text", "speaker"), *rows])
    return folder


def pitch_of(wave):
    frames = analyse(wave)
    return float(frames[frames[:, VOICED] > 0, PITCH].exp().median())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Two minutes of sentences, one with a wrong transcript and one with a pause; and a man."""
    folder = tmp_path_factory.mktemp("voice")
    rows = [(item.file, item.text, "high") for item in SENTENCES[:50]]
    rows += [(SENTENCES[60].file, "we saw a yellow moon above the hill", "high")]
    first, second = (read_speech(item.file, 16_000) for item in SENTENCES[:2])
    write_audio(folder / "pause.wav", torch.cat([first, torch.zeros(8000), second]), 16_000)
    rows += [(folder / "pause.wav", f"{SENTENCES[0].text}, {SENTENCES[1].text}", "high")]
    for number, item in enumerate(SENTENCES[50:56]):
        frames = analyse(read_speech(item.file, 16_000))
        frames[:, PITCH] -= 0.7
        write_audio(folder / f"{number}.wav", synthesise(frames) / 2, 16_000)
        rows += [(folder / f"{number}.wav", item.text, "low")]
    fields = {"total_steps": 120, "eval_every": 120, "save_every": 0, "preview_every": 120}
    train("voice", folder / "run", data_path=table(folder, rows), lr=0.01, **fields)
    return folder / "run"


def test_it_learns_and_leaves_a_preview(run):
    before, after = read_log(run / "eval_log.csv")["envelope_error"]
    assert after < 0.65 * before and list(run.glob("samples/*.wav"))


def test_a_wrong_transcript_is_listed_and_a_pause_is_found(run):
    [line] = (run / "skipped.txt").read_text("utf-8").splitlines()
    assert "line 52" in line and "does not sound like its transcript" in line
    assert read_json(run / "summary.json")["examples_skipped"] == 1
    [(tokens, durations, _)] = [
        part.example(n)
        for part in VoiceRecipe.load(run).data()
        for n, item in enumerate(part.clips)
        if item.file.endswith("pause.wav")
    ]
    assert 50 <= durations[1:-1][tokens[1:-1, 0] == 0].sum(1).max() <= 75


def test_speaker_speed_and_pitch_are_obeyed(run):
    voice, text = Voice.load(run / "export"), "we are all alone now"
    plain = voice.speak(text)
    assert pitch_of(voice.speak(text, "low")) == pytest.approx(pitch_of(plain) / 2, rel=0.2)
    assert pitch_of(voice.speak(text, pitch=6)) == pytest.approx(1.41 * pitch_of(plain), rel=0.1)
    assert len(voice.speak(text, speed=2)) == pytest.approx(len(plain) / 2, rel=0.03)
    assert torch.equal(voice.speak("xq", pronounce=["xq=hello"]), voice.speak("hello"))


def test_a_paragraph_is_its_sentences_with_pauses_between(run):
    voice, lines = Voice.load(run / "export"), ["It is late.", "Go home!", "Why?"]
    first, *others = map(voice.speak, lines)
    pieces = [first, *(part for wave in others for part in (torch.zeros(5600), wave))]
    assert torch.equal(voice.speak(" ".join(lines)), torch.cat(pieces))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt", " "], "No text"),
        (["--prompt", "?! 😀 привет"], "can say nothing"),
        (["--prompt", "a", "--speaker", "nobody"], "high, low"),
        (["--prompt", "a", "--speed", "0"], "speed cannot be '0'"),
    ],
)
def test_what_cannot_be_said_gets_a_message_and_no_file(run, tmp_path, capsys, flags, message):
    assert main(["generate", str(run), "--out", str(tmp_path / "a.wav"), *flags]) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_the_export_speaks_without_trainlib(run, tmp_path):
    export, text = shutil.copytree(run / "export", tmp_path / "export"), "Blorp costs $3, Dr. Wu."
    trainlib.generate(export, text, out=tmp_path / "ours.wav", speaker="low")
    code = (
        "import runpy, sys; sys.modules['trainlib'] = None; del sys.argv[0]; "
        "runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    words = [export / "speak.py", text, tmp_path / "its.wav", "--speaker", "low"]
    subprocess.run([PYTHON, "-c", code, *words], check=True, cwd=tmp_path)
    ours, its = (soundfile.read(tmp_path / f"{name}.wav")[0] for name in ("ours", "its"))
    assert np.allclose(ours, its, atol=1e-3) and ours.std() > 0.01


def test_a_new_voice_starts_from_the_base(run, tmp_path):
    data = table(tmp_path / "data", [(item.file, item.text, "new") for item in SENTENCES[70:78]])
    (tmp_path / "words.txt").write_text("\ufeff# mine\r\nGIF = jiff\r\n\r\n", "utf-8")
    train("voice", tmp_path / "a", data_path=data)
    train(
        "voice",
        tmp_path / "b",
        data_path=data,
        base_model=run,
        pronunciations=tmp_path / "words.txt",
    )
    fresh, tuned = (read_log(tmp_path / f"{n}/eval_log.csv")["envelope_error"][0] for n in "ab")
    voice = Voice.load(tmp_path / "b/export")
    assert tuned < 0.75 * fresh and voice.speakers == ["new"]
    assert torch.equal(voice.speak("gif"), voice.speak("jiff"))
    with pytest.raises(UserError, match="Leave embed_dim unset"):
        train("voice", tmp_path / "c", data_path=data, base_model=run, embed_dim=8)


def test_another_language_trains_on_its_letters(run, tmp_path):
    data = table(tmp_path / "data", [(i.file, i.text, "ru") for i in SAMPLE if i.speaker == "ru"])
    with pytest.raises(UserError, match="set language"):
        train("voice", tmp_path / "a", data_path=data, max_clips=4)
    fields = {"language": "ru", "base_model": run, "total_steps": 30, "eval_every": 30}
    train("voice", tmp_path / "b", data_path=data, save_every=0, **fields)
    before, after = read_log(tmp_path / "b/eval_log.csv")["val_loss"]
    assert after < before and not (tmp_path / "b/export/cmudict.txt.xz").exists()
    assert len(Voice.load(tmp_path / "b/export").speak("Привет, мир!")) > 8000


def test_no_held_out_text_is_trained_on(tmp_path):
    rows = [(item.file, item.text, "") for item in SAMPLE if "volume" in item.text]
    train("voice", tmp_path / "run", data_path=table(tmp_path / "data", rows), val_share=0.4)
    taught, held = (
        {i.text for i in part.clips} for part in VoiceRecipe.load(tmp_path / "run").data()
    )
    assert len(taught | held) < len(rows) and held and not taught & held


@pytest.mark.slow
def test_the_cpu_preset_is_understood_on_new_sentences(tmp_path):
    trainlib.train("voice", "cpu", save_dir=tmp_path, progress=False)
    texts = sample_path("sentences/test.txt").read_text("utf-8").splitlines()
    heard = Listener()(list(map(Voice.load(tmp_path / "export").speak, texts)))
    assert word_error_rate(texts, heard) < 0.1


def test_the_modules_of_the_exported_script_share_no_name():
    body = ast.parse(script()).body
    names = Counter(node.name for node in body if hasattr(node, "name"))
    targets = (node.targets[0] for node in body if isinstance(node, ast.Assign))
    names.update(target.id for target in targets if isinstance(target, ast.Name))
    assert [name for name, count in names.items() if count > 1] == []
