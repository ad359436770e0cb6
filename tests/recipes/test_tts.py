"""The tts recipe, from recordings or shards to a sound file."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from safetensors.torch import load_file
from small import write_shards

import trainlib
from trainlib.commands.main import main
from trainlib.core.errors import UserError
from trainlib.core.passes import load_batch
from trainlib.core.samplers import Rows
from trainlib.data.files import sample_path
from trainlib.families.speech.codec import MelCodec
from trainlib.families.speech.speaking import SpeechModel, SpeechShape
from trainlib.families.speech.transcription import DEFAULT_LISTENER
from trainlib.recipes.tts import TTSConfig, TTSRecipe


def train(data, run, **fields):
    quick = {"total_steps": 2, "preview_every": 0, "device": "cpu"}
    return trainlib.train("tts", "smoke", data_path=data, save_dir=run, **quick | fields)


def stored(run, name):
    return json.loads((run / "export" / name).read_text(encoding="utf-8"))


def make_recordings(folder, words):
    lines = ["file_name,text,speaker"]
    for speaker, texts in words.items():
        for digit, text in enumerate(texts.split()):
            name = f"{speaker}{digit}.ogg"
            shutil.copyfile(sample_path(f"speech/{speaker}/digits_{digit}.ogg"), folder / name)
            lines.append(f"{name},{text},{speaker}")
    soundfile.write(folder / "quiet.wav", np.zeros(800), 8000)
    (folder / "metadata.csv").write_text("\n".join([*lines, "quiet.wav,two,"]), encoding="utf-8")
    return folder


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    words = {"en": "zero one two three four", "ru": "ноль один два три четыре"}
    return make_recordings(tmp_path_factory.mktemp("recordings"), words)


@pytest.fixture(scope="module")
def run(tmp_path_factory, recordings):
    folder = tmp_path_factory.mktemp("tts") / "run"
    train(recordings, folder, total_steps=4, preview_every=4)
    return folder


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    torch.manual_seed(0)
    rows = [
        {
            "text_ids": torch.arange(n // 2, dtype=torch.uint8),
            "audio_codes": torch.arange(n, dtype=torch.int16),
            "speaker_emb": torch.randn(6).half(),
        }
        for n in range(4, 25)
    ]
    write_shards(rows, folder, size=8)
    return folder


@pytest.fixture(scope="module")
def shard_run(tmp_path_factory, shards):
    folder = tmp_path_factory.mktemp("tts") / "run"
    train(shards, folder, preview_every=2)
    return folder


def test_a_run_counts_and_lists_what_it_skipped_and_has_previews(run):
    summary = json.loads((run / "summary.json").read_text())
    assert (summary["examples_used"], summary["examples_skipped"]) == (9, 1)
    assert "line 12: quiet.wav is silent" in (run / "skipped.txt").read_text(encoding="utf-8")
    assert soundfile.info(run / "samples/step_000004.wav").frames > 0
    assert (run / "samples/step_000004.png").exists()
    assert trainlib.evaluate(run)["val_loss"] == pytest.approx(summary["val_loss"])


def test_recordings_are_prepared_once(run, recordings, tmp_path, monkeypatch):
    monkeypatch.delattr(MelCodec, "fit")
    monkeypatch.delattr(MelCodec, "encode")
    monkeypatch.delattr(soundfile.SoundFile, "read")
    assert train(recordings, tmp_path / "again", seed=1)["examples_used"] == 9


def test_the_export_alone_speaks_in_a_new_process(run, tmp_path):
    export = shutil.copytree(run / "export", tmp_path / "moved")
    words = ["generate", export, "--prompt", "Два", "--speaker", "ru", "--seed", "1"]
    command = [sys.executable, "-m", "trainlib", *words, "--out", tmp_path / "a.wav"]
    assert "a.wav" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
    trainlib.generate(run, "два", speaker="ru", seed=1, out=tmp_path / "b.wav")
    (there, rate), (here, _) = (soundfile.read(tmp_path / name) for name in ("a.wav", "b.wav"))
    assert rate == 16_000 and here.any() and np.allclose(here, there, atol=1e-2)


def test_a_reference_recording_gives_its_speakers_vector(run, tmp_path):
    front_end = TTSRecipe.load(run).synthesizer.front_end
    for name in ("en", "ru"):
        reference = str(sample_path(f"speech/{name}/digits_7.ogg"))
        assert front_end.voice(reference) @ front_end.voice(name) > 0.9
    trainlib.generate(run, "two", speaker=reference, max_frames=3, out=tmp_path / "a.flac")
    assert 0 < soundfile.info(tmp_path / "a.flac").frames <= 3 * 640


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": "two", "speaker": "rus"}, "Did you mean ru"),
        ({"prompt": "two", "speaker": "absent.wav"}, "absent.wav does not exist"),
        ({"prompt": "?!"}, "Give a prompt in the model's characters"),
        ({"prompt": "two", "out": "speech.txt"}, "End its name in .wav"),
        ({"prompt": "two", "text_ids": "1"}, "either prompt or text_ids"),
        ({"text_ids": "1 999"}, "not 999"),
        ({"text_ids": "1", "codec": "no_such_module:Codec"}, "Cannot import the codec"),
        ({"text_ids": "1", "codec": "math:pi"}, "needs a sample_rate"),
    ],
)
def test_bad_requests_say_what_to_do(run, options, message):
    with pytest.raises(UserError, match=message):
        trainlib.generate(run, **options)


def test_a_base_model_keeps_its_codec_and_gains_characters_and_voices(run, tmp_path):
    data = make_recordings(tmp_path, {"fr": "zéro un deux trois"})
    train(data, tmp_path / "run", base_model=run, lr=1e-9)
    old, new = (stored(folder, "front_end.json") for folder in (run, tmp_path / "run"))
    assert new["characters"].startswith(old["characters"]) and "é" in new["characters"]
    assert list(new["voices"]) == ["fr", "en", "ru"]
    for file in ("model.safetensors", "codec/codebooks.safetensors"):
        before, after = (load_file(folder / "export" / file) for folder in (run, tmp_path / "run"))
        assert all(
            torch.allclose(w, after[name][: len(w)], atol=1e-6) for name, w in before.items()
        )
    with pytest.raises(UserError, match="has embed_dim 32"):
        train(data, tmp_path / "wider", base_model=run, embed_dim=64)


def test_a_transformers_codec_travels_with_the_export(recordings, tmp_path):
    from transformers import DacConfig, DacModel

    sizes = {
        "encoder_hidden_size": 4,
        "decoder_hidden_size": 16,
        "n_codebooks": 3,
        "codebook_size": 16,
    }
    DacModel(DacConfig(**sizes, sampling_rate=24_000)).save_pretrained(tmp_path / "dac")
    train(recordings, tmp_path / "run", codec=tmp_path / "dac", n_codebooks=2)
    shutil.rmtree(tmp_path / "dac")
    shape = stored(tmp_path / "run", "shape.json")
    assert (shape["n_codebooks"], shape["codebook_size"]) == (2, 16)
    trainlib.generate(tmp_path / "run", "one", max_frames=5, out=tmp_path / "a.wav")
    assert soundfile.info(tmp_path / "a.wav").samplerate == 24_000


def test_shards_set_the_sizes_unless_they_are_given(shard_run, shards, tmp_path):
    names = ("text_vocab_size", "n_codebooks", "codebook_size", "speaker_dim")
    assert [stored(shard_run, "shape.json")[name] for name in names] == [12, 1, 24, 6]
    summary = train(shards, tmp_path / "a", text_vocab_size=50, codebook_size=100, max_frames=20)
    assert [stored(tmp_path / "a", "shape.json")[name] for name in names] == [50, 1, 100, 6]
    assert summary["examples_skipped"] == 4
    with pytest.raises(UserError, match=r"shard_00002.pt, row 2 .* 20, out of range"):
        train(shards, tmp_path / "b", codebook_size=20)
    assert not (tmp_path / "b" / "train_log.csv").exists()


def test_without_a_codec_the_codes_are_written(shard_run, tmp_path, capsys):
    torch.save(torch.randn(1, 6), tmp_path / "voice.pt")
    words = ["generate", str(shard_run), "--out", str(tmp_path / "a.wav"), "--text_ids", "0", "3,4"]
    assert main([*words, "--speaker_emb", str(tmp_path / "voice.pt")]) == 0
    assert "no sound" in capsys.readouterr().out
    codes = torch.load(tmp_path / "a.codes.pt", weights_only=True)
    assert len(codes) == 1 and 0 <= codes.min() <= codes.max() < 24
    torch.save(torch.randn(5), tmp_path / "voice.pt")
    assert main([*words, "--speaker_emb", str(tmp_path / "voice.pt")]) == 2
    assert main(["generate", str(shard_run), "--prompt", "hello"]) == 2
    errors = capsys.readouterr().err
    assert "must hold 6 finite numbers" in errors and "Give text_ids" in errors


OWN_CODEC = """
class Codec:
    sample_rate = 8000

    def decode(self, codes):
        return (codes[0] / 100).repeat_interleave(80).numpy()
"""


def test_an_own_codec_is_imported_only_when_it_is_passed(shards, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own_codec.py").write_text(OWN_CODEC)
    run = tmp_path / "run"
    train(shards, run, codec="own_codec:Codec", preview_every=2)
    assert soundfile.info(run / "samples/step_000002.wav").samplerate == 8000
    del sys.modules["own_codec"]
    trainlib.evaluate(run)
    trainlib.export(run)
    train(shards, tmp_path / "longer", resume=run, total_steps=4, preview_every=2)
    assert "no sound" in trainlib.generate(run, text_ids=[1, 2])
    assert "own_codec" not in sys.modules
    trainlib.generate(run, text_ids=[1, 2], codec="own_codec:Codec", out="a.wav")
    assert soundfile.info("a.wav").samplerate == 8000
    del sys.modules["own_codec"]


def test_the_cards_code_speaks_from_text_and_from_ids(run, shard_run):
    for folder, result in ((run, "wave"), (shard_run, "codes")):
        found = {"folder": str(folder / "export")}
        exec(TTSRecipe.load(folder).loading_code, found)
        assert found[result].numel() > 0


def test_pretrained_names_are_what_a_run_and_its_lesson_load():
    def names(preset, **fields):
        return TTSConfig.from_preset(preset, **fields).pretrained_names()

    assert names("cpu") == names("gpu") == [DEFAULT_LISTENER]
    assert names("smoke") == names("full") == names("cpu", from_config=True) == []
    assert names("cpu", data_path="mine", codec="kyutai/mimi") == ["kyutai/mimi"]
    assert names("full", data_path="mine", codec="own:Codec", base_model="run") == ["run"]


def test_markup_in_texts_and_speakers_stays_text(tmp_path):
    text, data = "=$x^$ <b> ../a", tmp_path / "мои клипы"
    data.mkdir()
    table = make_recordings(data, {"en": "one two three"}) / "metadata.csv"
    table.write_text(table.read_text().replace("one", text).replace(",en", f",{text}"))
    train(data, tmp_path / "run", preview_every=2, preview_prompt=text)
    previews = {file.name for file in (tmp_path / "run/samples").iterdir()}
    assert previews == {f"step_00000{step}.{end}" for step in "02" for end in ("png", "wav")}
    front_end = TTSRecipe.load(tmp_path / "run").synthesizer.front_end
    assert list(front_end.voices) == [text]
    assert front_end.alphabet.decode(front_end.text_ids(text)) == text
    trainlib.generate(tmp_path / "run", text, speaker=text, out=tmp_path / "a.wav")
    assert {file.name for file in tmp_path.iterdir()} == {"мои клипы", "run", "a.wav"}


def test_compiled_blocks_give_the_same_loss_in_two_graphs_a_bucket(shard_run, shards):
    from torch._dynamo.testing import CompileCounterWithBackend

    assets = shard_run / "assets"
    recipe = TTSRecipe(TTSConfig.from_preset("smoke", data_path=shards, dropout=0), assets)
    examples, counter = recipe.data()[0], CompileCounterWithBackend("aot_eager")
    buckets, cpu = examples.buckets(), torch.device("cpu")
    batches = [
        load_batch(examples, Rows(np.flatnonzero(buckets == bucket)[[row, row]], bucket), cpu)
        for bucket in np.unique(buckets)[-2:].tolist()
        for row in (0, -1)
    ]
    recipe.set_training(True)
    recipe.takes_shortcuts = False  # so that the padding stays, as on a GPU
    expected = [recipe.loss(batch).total.item() for batch in batches]
    torch.compiler.reset()
    for block in recipe.to_compile():
        block.compile(backend=counter, dynamic=False, fullgraph=True)
    losses = [recipe.loss(batch).total for batch in batches]
    sum(losses).backward()
    assert [loss.item() for loss in losses] == pytest.approx(expected, rel=1e-5)
    assert 3 <= counter.frame_count <= 4  # the two buckets may share the width of their texts
    torch.compiler.reset()


def test_a_width_that_the_heads_do_not_divide_is_refused(tmp_path, recordings):
    with pytest.raises(UserError, match="multiple of twice n_heads"):
        train(recordings, tmp_path / "run", n_heads=3)


def test_full_is_the_reference_size():
    config = TTSConfig.from_preset("full")
    names = ("embed_dim", "n_heads", "ffn_dim", "encoder_layers", "decoder_layers")
    layers = [getattr(config, name) for name in names]
    assert layers == [384, 6, 1536, 4, 8]
    with torch.device("meta"):
        model = SpeechModel(SpeechShape(256, 1, 12_800, 128, *layers))
    assert sum(weight.numel() for weight in model.parameters()) == pytest.approx(38e6, rel=0.01)
    assert (config.batch_size, config.epochs, config.warmup_epochs) == (64, 20, 2)
    assert (config.start_lr, config.lr, config.min_lr, config.schedule) == (0, 7e-5, 5e-6, "cosine")
    assert (config.optimizer, config.weight_decay, config.grad_clip) == ("adamw", 0.01, 1)
    assert config.save_every == 1000 and config.save_each_epoch


@pytest.mark.slow
def test_whisper_understands_digits_through_the_codec():
    from trainlib.families.speech.audio import read_speech
    from trainlib.families.speech.transcription import Listener, word_error_rate

    waves = [read_speech(sample_path(f"speech/en/digits_{n}.ogg"), 16_000) for n in range(10)]
    codec, texts = MelCodec.fit(waves, 4, 64), ["3 1 4 1 5", "9 2 6 0 8 7"]
    joined = [torch.cat([codec.encode(waves[int(n)]) for n in text.split()], 1) for text in texts]
    assert word_error_rate(texts, Listener()([codec.decode(codes) for codes in joined])) == 0
