"""The gpt recipe, mostly through its commands."""

import json
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from processes import PYTHON
from toy import At
from transformers import AutoModelForCausalLM, AutoTokenizer

import trainlib
from trainlib.commands.main import main
from trainlib.core.descent import Schedule
from trainlib.core.errors import Stopped
from trainlib.core.files import read_json
from trainlib.core.reporting import read_log
from trainlib.core.samplers import schedule_of
from trainlib.data.tokenizers import encode, load_tokenizer
from trainlib.recipes.gpt import GPTConfig, GPTRecipe


def command(run, *flags):
    return ["train", "gpt", "--preset", "smoke", "--save_dir", str(run), *map(str, flags)]


BRIEF = ["--total_steps", 2, "--preview_every", 0]


def test_full_has_the_reference_settings():
    expected = {
        "vocab_size": 32000,
        "embed_dim": 256,
        "n_layers": 6,
        "n_heads": 8,
        "max_seq_len": 256,
        "dropout": 0,
        "batch_size": 8,
        "accumulate_steps": 8,
        "weight_decay": 0.1,
        "grad_clip": 1,
        "save_every": 5000,
        "optimizer": "auto",
        "beta1": 0.9,
        "beta2": 0.95,
        "n_experts": 8,
        "experts_per_token": 2,
    }
    config = GPTConfig.from_preset("full")
    assert expected.items() <= config.to_dict().items()
    assert schedule_of(config, 10) == Schedule(3e-5, 100_000, 500, 0, 3e-5 * 0.1)
    assert schedule_of(GPTConfig.from_preset("full", epochs=5), 10).warmup == 5


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
def test_stopped_twice_in_new_processes_it_equals_an_unbroken_run(tmp_path, play):
    flags = ["--data_path", play, "--total_steps", 90, "--dropout", 0.1, "--optimizer", "muon"]
    flags += ["--revive_every", 20, "--revive_below", 0.3, "--lr", 0.02, "--balance_weight", 0]
    flags += ["--eval_every", 30, "--preview_every", 0, "--batch_size", 4, "--device", "cpu"]
    launch = ["-m", "trainlib", *command(tmp_path / "broken", *flags)]
    log = tmp_path / "broken" / "train_log.csv"
    # One of the two is a new interpreter, whose hashes of strings differ from this process's.
    for python, step, number in ((PYTHON, 18, signal.SIGINT), (sys.executable, 30, signal.SIGTERM)):
        process = subprocess.Popen([python, *launch], stdout=subprocess.DEVNULL)
        while len(read_log(log).get("step", [])) < step and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(number)
        assert process.wait() == 130
    assert main(command(tmp_path / "broken", *flags)) == 0
    assert main(command(tmp_path / "whole", *flags)) == 0
    assert read_log(log)["revived"][-1] > 0
    for name in ("train_log.csv", "eval_log.csv", "export/model.safetensors"):
        assert (tmp_path / "broken" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def test_transformers_reads_the_export_as_we_do(gpt_run):
    text = "KING LEAR:\n 3.14, кто-то {a}"
    ids = AutoTokenizer.from_pretrained(gpt_run / "export")(text).input_ids
    assert [ids] == encode(load_tokenizer(gpt_run / "assets"), [text])
    theirs = AutoModelForCausalLM.from_pretrained(gpt_run / "export")(torch.tensor([ids])).logits
    ours = GPTRecipe.load(gpt_run, device="cpu").model(torch.tensor([ids]))
    torch.testing.assert_close(theirs, ours, atol=1e-4, rtol=0)


def test_bits_per_byte_is_the_whole_loss_over_the_files_bytes(gpt_run, tmp_path):
    text = "Nothing will come of nothing: спасибо."
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    recipe = GPTRecipe.load(gpt_run, device="cpu")
    ids = torch.tensor([recipe.tokenizer.eos_token_id, *encode(recipe.tokenizer, [text])[0]])
    nats = torch.nn.functional.cross_entropy(
        recipe.model(ids[None, :-1])[0], ids[1:], reduction="sum"
    )
    measures = trainlib.evaluate(gpt_run, tmp_path / "a.txt", device="cpu")
    expected = nats.item() / np.log(2) / len(text.encode())
    assert measures["val_bits_per_byte"] == pytest.approx(expected, rel=1e-5)


def test_token_ids_with_a_bare_tokenizer(gpt_run, play, tmp_path):
    shutil.copy(gpt_run / "export/tokenizer.json", tmp_path / "mine.json")
    [ids] = encode(load_tokenizer(tmp_path / "mine.json"), [play.read_text("utf-8")])
    np.array(ids, "<u2").tofile(tmp_path / "ids.bin")
    flags = ["--data-path", tmp_path / "ids.bin", "--tokenizer-path", tmp_path / "mine.json"]
    flags += BRIEF
    assert main(command(tmp_path / "run", *flags, "--val_path", play, "--n_experts", 1)) == 0
    as_text = read_json(tmp_path / "run/summary.json")["val_bits_per_byte"]
    as_ids = trainlib.evaluate(tmp_path / "run", tmp_path / "ids.bin")["val_bits_per_byte"]
    assert as_ids == pytest.approx(as_text, rel=1e-2)


def test_a_tokenizer_is_saved_where_none_exists(play, tmp_path):
    flags = ["--data_path", play, "--tokenizer_path", tmp_path / "new.json", *BRIEF]
    assert [main(command(tmp_path / "run", *flags)) for _ in range(2)] == [0, 0]
    assert {"<|user|>", "<|assistant|>", "<|end|>"} <= set(
        load_tokenizer(tmp_path / "new.json").vocab
    )


def test_base_model_starts_from_a_runs_weights(gpt_run, play, tmp_path, capsys):
    flags = ["--data_path", play, "--base_model", gpt_run, "--device", "cpu", *BRIEF]
    assert main(command(tmp_path / "a", *flags)) == 0
    start = read_log(tmp_path / "a/eval_log.csv")["val_loss"][0]
    assert start == pytest.approx(read_json(gpt_run / "summary.json")["val_loss"])
    assert main(command(tmp_path / "b", *flags, "--n_layers", 3)) == 2
    assert "model.layers.2" in capsys.readouterr().err


def test_an_unfinished_run_generates_evaluates_and_exports(play, tmp_path, capsys):
    run = str(tmp_path / "run")
    with pytest.raises(Stopped):
        GPTRecipe.train(GPTConfig.from_preset("smoke", data_path=play, save_dir=run), [At(7)])
    capsys.readouterr()
    assert (
        main(["generate", run, "--prompt", "KENT:", "--temperature", "0", "--max_new_tokens=30"])
        == 0
    )
    greedy = capsys.readouterr().out
    assert greedy.startswith("KENT:") and len(greedy) > 20
    assert main(["eval", run]) == 0
    assert json.loads(capsys.readouterr().out)["step"] == 7
    assert main(["export", run, "--checkpoint", "7"]) == 0
    out = tmp_path / "out.txt"
    trainlib.generate(f"{run}/export", "KENT:", temperature=0, max_new_tokens=30, out=out)
    assert out.read_text("utf-8") == greedy


def test_exporting_another_checkpoint_updates_the_summary(gpt_run, tmp_path):
    run = shutil.copytree(gpt_run, tmp_path / "run")
    trainlib.export(run, 10, device="cpu")
    summary, log = read_json(run / "summary.json"), read_log(run / "eval_log.csv")
    assert (summary["step"], summary["val_loss"]) == (10, pytest.approx(log["val_loss"][1]))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("gone.txt", None, "does not exist"),
        ("empty.txt", b" \n", "is empty"),
        ("short.txt", b"To be.", "is too short"),
        ("latin.txt", b"one\ncaf\xe9\n" * 500, "line 2: this is not UTF-8"),
        ("wide.txt", "To be.".encode("utf-16"), "not UTF-8"),
        ("ids.bin", np.array([1] * 500 + [9999], "<u2").tobytes(), "id 9999 at position 500"),
        ("odd.bin", b"\x00" * 501, "odd number of bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_data_is_named_and_the_folder_stays_usable(
    gpt_run, play, tmp_path, capsys, name, content, message
):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    flags = ["--tokenizer_path", gpt_run] if name.endswith(".bin") else []
    assert main(command(tmp_path / "run", "--data_path", tmp_path / name, *flags)) == 2
    error = capsys.readouterr().err
    assert name in error and message in error
    assert main(command(tmp_path / "run", "--data_path", play, *BRIEF)) == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--n_layer", 2], "Did you mean --n_layers"),
        (["--lr", "fast"], "lr cannot be 'fast'"),
        (["--epochs", 1, "--total_steps", 5], "Give only one"),
        (["--preset", "tiny"], "no preset called 'tiny'"),
        (["--n_heads", 3], "multiple of twice n_heads"),
        (["--data_path", ""], "data_path is empty"),
        (["--use_lora"], "trainlib train chat --base_model"),
        (["--device", "cuda:9"], "CUDA devices"),
        (["--base_model", "./nowhere"], "does not exist"),
    ],
)
def test_bad_flags_are_named(play, tmp_path, capsys, flags, message):
    assert main(command(tmp_path, "--data_path", play, *flags)) == 2
    assert message in capsys.readouterr().err


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_cuda_without_a_gpu_is_named(tmp_path, capsys):
    assert main(command(tmp_path, "--device", "cuda")) == 2
    assert "Use device cpu" in capsys.readouterr().err


def test_help_imports_no_torch():
    code = "import sys, trainlib.commands.main; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_run_and_a_val_path_inside_the_data_folder_are_not_trained_on(play, tmp_path, capsys):
    shutil.copy(play, tmp_path)
    alone = ["--data_path", play, "--val_path", tmp_path / "val.txt", "--total_steps", 2]
    alone += ["--preview_every", 2]
    (tmp_path / "val.txt").write_text("Held out. " * 500)
    for _ in range(2):  # the second time, the first one's previews are there
        assert main(command(tmp_path / "a", *alone, "--data_path", tmp_path)) == 0
    assert main(command(tmp_path / "b", *alone)) == 0
    assert read_log(tmp_path / "a/train_log.csv") == read_log(tmp_path / "b/train_log.csv")

    (tmp_path / "new.txt").write_text("More text.")
    assert main(["eval", str(tmp_path / "a")]) == 2
    assert "data has changed" in capsys.readouterr().err
