"""`trainlib gather`, and training on what it has gathered."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
from places import ROOT

from trainlib.commands.main import main
from trainlib.core.files import read_json
from trainlib.recipes.catalog import find_recipe
from trainlib.recipes.seq2seq import Seq2SeqConfig


def files_under(folder):
    return sorted(f.relative_to(folder).as_posix() for f in folder.rglob("*") if f.is_file())


@pytest.mark.parametrize("command", [["lessons"], ["gather", "seq2seq"]])
def test_a_file_in_place_of_the_folder_is_refused(tmp_path, capsys, command):
    (tmp_path / "file").write_text("mine")
    assert main([*command, str(tmp_path / "file")]) == 2
    assert "is a file" in capsys.readouterr().err


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Repositories to fill, by name. Downloads arrive as empty files under FOLDER/NAME."""
    repositories = {}

    def list_repo_files(name):
        if name not in repositories:
            raise OSError("404 Client Error.\nMore than anyone needs.")
        return repositories[name]

    def snapshot_download(name, cache_dir, allow_patterns):
        for file in allow_patterns:
            (cache_dir / name / file).parent.mkdir(parents=True, exist_ok=True)
            (cache_dir / name / file).touch()

    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_repo_files)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.chdir(tmp_path)
    return repositories


@pytest.mark.parametrize(
    ("wanted", "others"),
    [
        (
            "config.json spiece.model model.safetensors LICENSE",
            "pytorch_model.bin tf_model.h5 flax_model.msgpack onnx/config.json onnx/model.onnx",
        ),
        ("config.json pytorch_model.bin", "training_args.bin rust_model.ot"),
        (
            "config.json model.safetensors.index.json model-00001-of-00002.safetensors "
            "model-00002-of-00002.safetensors",
            "consolidated.safetensors original/model.safetensors pytorch_model-00001-of-00002.bin",
        ),
        (
            "model_index.json vae/config.json vae/diffusion_pytorch_model.safetensors",
            "all-in-one.safetensors vae/diffusion_pytorch_model.fp16.safetensors "
            "vae/diffusion_pytorch_model.bin safety_checker/config.json",
        ),
    ],
    ids=["many formats", "no safetensors", "shards", "a pipeline"],
)
def test_one_form_of_the_weights_is_gathered(hub, capsys, wanted, others):
    hub["some/model"] = [*others.split(), *wanted.split()]
    assert main(["gather", "seq2seq", "models", "--preset=smoke", "--base_model=some/model"]) == 0
    assert files_under(Path("models/some/model")) == sorted(wanted.split())
    printed = capsys.readouterr().out
    assert "HF_HUB_CACHE=" in printed and "HF_HUB_OFFLINE=1" in printed
    assert "trainlib train seq2seq --preset=smoke --base_model=some/model" in printed


def test_no_preset_gathers_for_a_server_with_or_without_a_gpu(hub, monkeypatch):
    monkeypatch.setattr(Seq2SeqConfig, "pretrained_names", lambda self: [f"for/{self.preset}"])
    hub |= {f"for/{preset}": ["config.json"] for preset in Seq2SeqConfig.presets}
    assert main(["gather", "seq2seq", "both", "--device", "cuda"]) == 0
    assert files_under(Path("both/for")) == ["cpu/config.json", "gpu/config.json"]
    assert main(["gather", "seq2seq", "one", "--preset", "full"]) == 0
    assert files_under(Path("one/for")) == ["full/config.json"]


def test_a_missing_model_is_an_error_and_a_path_is_only_mentioned(hub, monkeypatch, capsys):
    names = ["no/such", "only/gguf", "here", "/on/the/server", "tokenizer.json", "some/model"]
    monkeypatch.setattr(Seq2SeqConfig, "pretrained_names", lambda self: names)
    hub |= {"only/gguf": ["model.gguf"], "some/model": ["config.json"]}
    Path("here").mkdir()
    assert main(["gather", "seq2seq", "models"]) == 2
    printed, error = capsys.readouterr()
    assert re.findall(r"Cannot fetch (\S+):", error) == names[:2] and "stays in models" in error
    assert re.findall(r"(\S+) is a path", printed) == names[2:5]
    assert files_under(Path("models")) == ["some/model/config.json"]


def test_from_config_needs_nothing(hub, capsys):
    assert main(["gather", "seq2seq", "models", "--from_config"]) == 0
    assert "needs nothing" in capsys.readouterr().out


def run_offline(models, *words):
    env = os.environ | {"HF_HUB_CACHE": str(models), "HF_HUB_OFFLINE": "1", "PYTHONUTF8": "1"}
    command = [sys.executable, "-m", "trainlib", *map(str, words)]
    done = subprocess.run(command, cwd=models.parent, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_flan_t5_trains_offline_from_a_zipped_copy(tmp_path):
    gathered, copy = tmp_path / "gathered", tmp_path / "on the server"
    flags = ["--preset", "smoke", "--base_model", "google/flan-t5-small", "--total_steps", "2"]
    Path(tmp_path, "pairs.csv").write_text(
        "text,target\n" + "".join(f"count {n},number {n}\n" for n in range(40))
    )
    flags += ["--data_path", "pairs.csv"]
    assert main(["gather", "seq2seq", str(gathered), *flags]) == 0
    assert not any(path.is_symlink() for path in gathered.rglob("*"))
    large = [path.name for path in gathered.rglob("*") if path.stat().st_size > 1e7]
    assert large == ["model.safetensors"]

    shutil.unpack_archive(shutil.make_archive(tmp_path / "models", "zip", gathered), copy)
    shutil.rmtree(gathered)
    run_offline(copy, "train", "seq2seq", *flags, "--save_dir", "run")
    assert read_json(tmp_path / "run/summary.json")["step"] == 2
    assert read_json(tmp_path / "run/export/config.json")["d_model"] == 512


@pytest.mark.slow
def test_the_speech_lesson_goes_on_without_whisper(tmp_path):
    # The smoke preset never asks for a judge, so this is the cpu preset at the smoke preset's size.
    small = find_recipe("tts").config_class.from_preset("smoke").to_dict()
    small |= {"preset": "cpu", "from_config": False, "teach": False, "save_dir": "run"}
    plain = {name: value for name, value in small.items() if isinstance(value, str | int | float)}
    flags = [word for name, value in plain.items() for word in ("-p", name, value)]
    (tmp_path / "empty").mkdir()
    [lesson] = ROOT.glob("nbs/06_*.ipynb")
    printed = run_offline(tmp_path / "empty", "run", lesson, "out.ipynb", *flags)
    assert re.search(r"note: .*whisper", printed, re.IGNORECASE)
    assert (tmp_path / "run/summary.json").exists()
