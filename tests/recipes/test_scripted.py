"""The scripted recipe, on tiny model files."""

import math
import subprocess
import sys

import pytest
import torch
from saved_models import (
    FORMATS,
    IDS,
    VOCABULARY,
    Logits,
    Recurrent,
    Tied,
    fixed_length,
    gpt,
    inspected,
    traced,
)
from torch import nn

import trainlib
from trainlib.core.errors import UserError
from trainlib.core.reporting import read_log
from trainlib.data.files import sample_path
from trainlib.data.tokenizers import train_tokenizer
from trainlib.families.scripted.model_files import (
    ModelFile,
    from_gpt2,
    save_with_code,
    suffix_for,
)
from trainlib.recipes.scripted import ScriptedConfig, ScriptedRecipe

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
]


needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def plain(export):
    if (export / "model.pt").exists():
        return torch.jit.load(export / "model.pt")
    return torch.export.load(export / "model.pt2").module()


def tiny_gpt2(**changes):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "initializer_range": 0.3, **changes}
    config = GPT2Config(vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, **sizes)
    return GPT2LMHeadModel(config).eval()


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    text = sample_path("chat/dialogue.txt").read_text("utf-8")
    train_tokenizer([text], VOCABULARY).save_pretrained(folder)
    return folder


@pytest.fixture
def tune(tmp_path, tokenizer):
    """Trains in tmp_path/run unless told otherwise, and gives the summary."""

    def train(file=None, **fields):
        given = {"base_model": file, "tokenizer_path": tokenizer, "save_dir": tmp_path / "run"}
        given |= {"device": "cpu", "preview_every": 0, "max_seq_len": 16, "lr": 1e-2}
        return trainlib.train("scripted", "smoke", **given | fields)

    return train


def first_val_loss(run):
    return read_log(run / "eval_log.csv")["val_loss"][0]


@pytest.mark.parametrize("file_format", FORMATS)
def test_each_format_trains_and_comes_back_as_it_came(file_format, tune, tmp_path, capsys):
    source, run = gpt(), tmp_path / "run"
    file = save_with_code(source, tmp_path / "theirs", file_format)
    file = file.rename(tmp_path / "моя модель.bin")
    content = file.read_bytes()
    summary = tune(file)

    report = capsys.readouterr().out
    count = sum(weight.numel() for weight in source.parameters())
    assert all(fact in report for fact in ("on cpu", "float32", f"{count:,}", "vocabulary  320"))
    assert summary["val_loss"] < first_val_loss(run) - 0.5
    assert summary["val_perplexity"] == pytest.approx(math.exp(summary["val_loss"]))
    assert summary["val_bits_per_byte"] > 0 and summary["updates_skipped"] == 0
    assert (run / "export" / f"model{suffix_for(file)}").exists() and file.read_bytes() == content

    file.unlink()
    tuned = ScriptedRecipe.load(run, device="cpu").model
    assert torch.allclose(plain(run / "export")(IDS), tuned(IDS), atol=1e-5)
    assert trainlib.evaluate(run, device="cpu")["val_loss"] == pytest.approx(summary["val_loss"])
    prompt = "What is a computer, and what is it for? " * 3  # longer than a window
    assert trainlib.generate(run, prompt, max_new_tokens=3, device="cpu").startswith(prompt)


@pytest.mark.parametrize("kind", ["scripted", "exported", "fixed length"])
def test_the_loading_code_gives_the_tuned_logits(kind, tune, tmp_path):
    file = traced(fixed_length(), tmp_path) if kind == "fixed length" else None
    tune(file or save_with_code(gpt(), tmp_path / "theirs", kind), total_steps=1)
    recipe = ScriptedRecipe.load(tmp_path / "run", device="cpu")
    exec(recipe.loading_code, made := {"folder": str(tmp_path / "run/export")})
    count = made["ids"].size(1)
    expected = recipe.model(nn.functional.pad(made["ids"], (0, 16 - count)))
    torch.testing.assert_close(made["output"][:, :count], expected[:, :count])


def test_pretrained_names_are_what_a_run_would_load(tmp_path):
    def names(preset, **fields):
        return ScriptedConfig.from_preset(preset, **fields).pretrained_names()

    file, gpt2 = str(traced(gpt(), tmp_path)), "openai-community/gpt2"
    assert (names("cpu"), names("full")) == (["distilbert/distilgpt2"], [gpt2])
    assert names("smoke") == names("cpu", from_config=True) == []
    assert names("cpu", base_model=file) == [file, gpt2]
    assert names("cpu", base_model=file, tokenizer_path="a/b") == [file, "a/b"]


def test_a_preview_prompt_stays_text(tune, tmp_path):
    prompt = "=$x^$ <b>../a"
    tune(total_steps=1, preview_every=1, preview_prompt=prompt)
    files = list((tmp_path / "run/samples").iterdir())
    assert files and all(file.name.startswith("step_") for file in files)
    assert all(file.read_text(encoding="utf-8").startswith(prompt) for file in files)


def test_an_untidy_folder_gives_the_clean_texts_run(tune, tmp_path):
    text, folder = (
        sample_path("chat/dialogue.txt").read_text("utf-8")[:4000],
        tmp_path / "мой текст",
    )
    (tmp_path / "clean.txt").write_text(text, encoding="utf-8")
    (folder / ".ipynb_checkpoints").mkdir(parents=True)
    (folder / "часть 1.TXT").write_text(text, encoding="utf-8-sig", newline="\r\n")
    for stray in (".DS_Store", "Thumbs.db", ".ipynb_checkpoints/old.txt"):
        (folder / stray).write_bytes(b"\xff\x00")
    clean, untidy = (
        tune(data_path=path, total_steps=2, save_dir=tmp_path / f"run {path.stem}")["val_loss"]
        for path in (tmp_path / "clean.txt", folder)
    )
    assert clean == untidy


def test_an_export_loads_with_torch_alone(tune, tmp_path):
    tune(total_steps=2)
    code = (
        "import sys; sys.modules['trainlib'] = sys.modules['transformers'] = None; import torch; "
        "model = torch.jit.load(sys.argv[1]); "
        "print(model.training, *model(torch.zeros(3, 5, dtype=torch.long)).shape)"
    )
    command = [sys.executable, "-c", code, tmp_path / "run/export/model.pt"]
    assert subprocess.check_output(command, text=True).split() == ["False", "3", "5", "320"]


def test_a_scripted_lstm_trains(tune, tmp_path):
    summary = tune(save_with_code(Recurrent(), tmp_path / "lstm", "scripted"), lr=3e-2)
    assert summary["val_loss"] < first_val_loss(tmp_path / "run") - 1


def test_a_traced_transformers_model_trains(tune, tmp_path):
    summary = tune(traced(Logits(tiny_gpt2()).eval(), tmp_path), max_seq_len=24)
    assert summary["val_loss"] < first_val_loss(tmp_path / "run") - 0.5


@pytest.mark.parametrize("file_format", FORMATS)
def test_tied_weights_stay_one_under_mixed_precision(file_format, tune, tmp_path):
    source = Tied()
    file = save_with_code(source, tmp_path / "tied", file_format)
    count = sum(weight.numel() for weight in source.parameters())
    assert f"; {count:,} get a gradient" in str(inspected(file))
    assert len(list(ModelFile(file).parameters())) == len(list(source.parameters()))
    tune(file, total_steps=3, precision="bf16", optimizer="muon")
    weights = plain(tmp_path / "run/export").state_dict()
    assert torch.equal(weights["tokens.weight"], weights["head.weight"])
    assert not torch.equal(weights["tokens.weight"], source.tokens.weight)


def test_a_continued_run_equals_an_unbroken_one(tune, tmp_path):
    tune(dropout=0.2, total_steps=8, save_every=4)
    again = {"save_dir": tmp_path / "again", "resume": tmp_path / "run/checkpoints/step_000004"}
    tune(dropout=0.2, total_steps=8, **again)
    first, second = (plain(tmp_path / name / "export").state_dict() for name in ("run", "again"))
    assert all(torch.equal(first[name], second[name]) for name in first)


def test_each_epoch_is_evaluated_and_a_run_can_be_the_next_base(tune, tmp_path):
    summary = tune(epochs=2, eval_every=0, batch_size=512, eval_examples=10_000)
    total = summary["total_steps"]
    assert read_log(tmp_path / "run/eval_log.csv")["step"] == [0, total / 2, total]
    fields = {"tokenizer_path": None, "save_dir": tmp_path / "next", "eval_examples": 10_000}
    tune(tmp_path / "run", total_steps=1, **fields)
    assert first_val_loss(tmp_path / "next") == pytest.approx(summary["val_loss"], rel=1e-5)


def test_an_update_that_overflows_is_skipped_and_counted(tmp_path, tokenizer):
    class Overflowing(ScriptedRecipe):
        def loss(self, batch):
            loss = super().loss(batch)
            overflows = torch.is_grad_enabled() and len(batch["weight"]) < 512
            return type(loss)(loss.total * (math.inf if overflows else 1))

    fields = {"tokenizer_path": tokenizer, "save_dir": tmp_path, "epochs": 2, "batch_size": 512}
    config = ScriptedConfig.from_preset("smoke", device="cpu", preview_every=0, **fields)
    assert Overflowing.train(config)["updates_skipped"] == 2  # the short batch of each epoch


def test_a_fixed_length_trains_and_writes_at_that_length(tune, tmp_path):
    tune(traced(fixed_length(), tmp_path), total_steps=2)
    recipe = ScriptedRecipe.load(tmp_path / "run", device="cpu")
    [token] = recipe.tokenizer.encode("a")
    expected = recipe.tokenizer.decode(
        [token, int(recipe.model.inner.table.weight[token].argmax())]
    )
    options = {"temperature": 0, "max_new_tokens": 1, "device": "cpu"}
    assert trainlib.generate(tmp_path / "run", "a", **options) == expected


def test_an_empty_prompt_keeps_the_end_token_as_its_start(tune, tmp_path):
    tune(total_steps=1)
    recipe, seen = ScriptedRecipe.load(tmp_path / "run", device="cpu"), []
    recipe.model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0].tolist()))
    recipe.preview(tmp_path / "preview")
    assert seen[1][:1] == seen[0] == [recipe.tokenizer.eos_token_id] and len(seen[1]) == 2


def test_a_frozen_file_is_named(tune, tmp_path):
    torch.jit.freeze(torch.jit.script(gpt().eval())).save(tmp_path / "theirs.pt")
    with pytest.raises(UserError, match=r"theirs\.pt has no parameters.*frozen.*before"):
        tune(tmp_path / "theirs.pt")
    assert tune(traced(gpt(), tmp_path), total_steps=1)["step"] == 1  # the folder is still usable


def test_dropout_that_cannot_be_switched_off_gets_a_notice(tune, tmp_path, capsys):
    tune(traced(gpt(0.3), tmp_path), total_steps=1)
    assert "random even in evaluation mode" in capsys.readouterr().out


def test_a_model_that_sees_its_answers_is_refused(tune, tmp_path):
    with pytest.raises(UserError, match="sees later tokens"):
        tune(traced(Recurrent(bidirectional=True), tmp_path), total_steps=1)


@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize(("lr", "dtype"), [(2e-6, torch.float32), (1e-2, torch.bfloat16)])
def test_a_file_in_16_bits_is_widened_if_it_would_lose_its_tuning(
    file_format, lr, dtype, tune, tmp_path
):
    file, run = save_with_code(gpt().bfloat16(), tmp_path / "theirs", file_format), tmp_path / "run"
    tuned = tune(file, lr=lr, total_steps=5, eval_examples=10_000)["val_loss"]
    assert plain(run / "export")(IDS).dtype == dtype
    base, stored = first_val_loss(run), trainlib.evaluate(run / "export")["val_loss"]
    assert base - stored > 0.9 * (base - tuned) > 0


def test_other_files_are_refused_unopened(tune, tmp_path):
    whole = traced(gpt(), tmp_path).read_bytes()
    torch.save(gpt().state_dict(), tmp_path / "weights.pt")
    (tmp_path / "cut.pt").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "empty.pt2").touch()
    expected = {"weights.pt": "without their code", "cut.pt": "cut short"}
    expected |= {"empty.pt2": "not a TorchScript", "absent.pt": "does not exist"}
    for name, message in expected.items():
        with pytest.raises(UserError, match=f"{name} .*{message}"):
            tune(tmp_path / name)


@pytest.mark.parametrize(
    "field", [{"n_layers": 3}, {"from_config": True}, {"dropout": 0.1}, {"file_format": "exported"}]
)
def test_a_setting_that_cannot_apply_to_a_file_is_refused(field, tune, tmp_path):
    with pytest.raises(UserError, match=f"{next(iter(field))} cannot apply"):
        tune(traced(gpt(), tmp_path), **field)


def test_a_gpt2_folder_becomes_a_file_with_its_logits(tune, tmp_path):
    original = tiny_gpt2()
    original.save_pretrained(tmp_path / "gpt2")
    tune(tmp_path / "gpt2", file_format="traced", total_steps=1)
    assert torch.allclose(plain(tmp_path / "run/assets")(IDS), original(IDS).logits, atol=1e-4)

    tiny_gpt2(activation_function="relu").save_pretrained(tmp_path / "other")
    with pytest.raises(UserError, match="standard GPT-2"):
        from_gpt2(tmp_path / "other")


@pytest.mark.parametrize("preset", ["smoke", "cpu", "gpu", "full"])
def test_every_preset_makes_its_own_file(preset, tmp_path):
    fields = {"vocab_size": 320, "embed_dim": 24, "ffn_dim": 16, "n_layers": 1, "total_steps": 1}
    fields |= {"from_config": True, "device": "cpu", "preview_every": 0, "save_dir": tmp_path}
    assert math.isfinite(trainlib.train("scripted", preset, **fields)["val_loss"])
    assert plain(tmp_path / "export")(IDS).shape == (2, 16, 320)


def test_full_has_the_reference_settings():
    expected = {"n_layers": 2, "n_heads": 4, "embed_dim": 768, "ffn_dim": 3072}
    expected |= {"vocab_size": 50_257, "n_positions": 8192, "max_seq_len": 256, "batch_size": 12}
    expected |= {"epochs": 10, "lr": 1e-6, "weight_decay": 0.01, "grad_clip": 0.5}
    expected |= {"precision": "fp16", "val_share": 0.05, "eval_every": 0}
    assert expected.items() <= ScriptedConfig.from_preset("full").to_dict().items()


def test_cpu_reads_a_long_text_once():
    config = ScriptedConfig.from_preset("cpu", data_path=sample_path("plays"))
    assert config.epochs == 1 and config.total_steps is None


@needs_cuda
@pytest.mark.parametrize(("made_on", "other"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_device_baked_in_by_tracing_is_named(made_on, other, tune, tmp_path):
    source = Tied().to(made_on)
    source.scale = source.scale.to(made_on)
    file = traced(source, tmp_path, IDS.to(made_on))
    with pytest.raises(UserError, match=f"device {made_on}.* baked.*Use device {made_on}"):
        tune(file, device=other)
    assert tune(file, device=made_on, total_steps=2)["step"] == 2


@needs_cuda
def test_too_long_a_window_leaves_cuda_usable(tune, tmp_path):
    file = save_with_code(Tied(), tmp_path / "theirs", "scripted")
    with pytest.raises(UserError, match="at most 64 tokens"):
        tune(file, device="cuda", max_seq_len=128)
    assert tune(file, device="cuda", total_steps=2)["step"] == 2


@needs_cuda
@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.parametrize(
    ("make", "file_format"),
    [*((gpt, name) for name in FORMATS), (Tied, "scripted"), (Tied, "exported")],
)
def test_fp16_on_cuda_exports_a_file_for_the_cpu(make, file_format, cuda_graphs, tune, tmp_path):
    file, run = save_with_code(make(), tmp_path / "theirs", file_format), tmp_path / "run"
    fields = {"precision": "fp16", "cuda_graphs": cuda_graphs, "preview_every": 20}
    summary = tune(file, device="cuda", total_steps=40, **fields)
    assert summary["val_loss"] < first_val_loss(run) - 0.5 and summary["updates_skipped"] < 15

    exported = plain(run / "export")
    assert {(w.device.type, w.dtype) for w in exported.parameters()} == {("cpu", torch.float32)}
    output = exported(IDS)
    logits = output[0] if isinstance(output, list | tuple) else output
    on_cuda = ScriptedRecipe.load(run, device="cuda").model(IDS.cuda())
    assert torch.allclose(logits, on_cuda.cpu(), atol=0.05)
    assert trainlib.generate(run, "What", max_new_tokens=3, device="cuda").startswith("What")


@pytest.mark.slow
def test_distilgpt2_traced_from_transformers_loses_a_fifth_of_its_perplexity(tmp_path):
    from transformers import AutoModelForCausalLM

    model = Logits(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")).eval()
    fields = {"base_model": traced(model, tmp_path), "save_dir": tmp_path / "run", "device": "cpu"}
    summary = trainlib.train("scripted", "cpu", total_steps=8, preview_every=0, **fields)
    assert summary["val_perplexity"] < 0.8 * math.exp(first_val_loss(tmp_path / "run"))
