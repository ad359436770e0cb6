"""`trainlib export`: in 16 bits, and with no local path."""

import json
import os
import re
import shutil
import zipfile
from pathlib import Path

import gguf
import pytest
import small
import torch
from chats import SKY, save_base, tune
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import trainlib
from trainlib.core.errors import UserError
from trainlib.core.exports import write_card
from trainlib.core.files import read_json, write_json
from trainlib.core.reporting import read_log
from trainlib.data.tokenizers import train_tokenizer
from trainlib.families.flow.networks import load_part


def on_card(run, name):
    card = (run / "export/README.md").read_text("utf-8")
    found = re.search(rf"\| `{name}` \| (.*) \|", card)
    return found and found[1]


@pytest.mark.parametrize("name", ["gpt", "chat", "seq2seq", "tts", "voice", "flow"])
def test_an_export_in_bf16_is_half_the_size_and_still_works(name, own, tmp_path):
    _, run = own
    before = trainlib.evaluate(run)["val_loss"]
    [file] = [*run.glob("export/model.safetensors"), *run.glob("export/unet/*model.safetensors")]
    size = file.stat().st_size
    trainlib.export(run, dtype="bf16")
    assert {w.dtype for w in load_file(file).values() if w.is_floating_point()} == {torch.bfloat16}
    assert file.stat().st_size < 0.6 * size and on_card(run, "stored as") == "bf16"
    after = trainlib.evaluate(run / "export")["val_loss"]
    assert after == pytest.approx(before, rel=0.02) and on_card(run, "val_loss") == f"{after:.4g}"
    assert small.generate(name, run, small.out_for(name, tmp_path)) == 0


def tuned_from_bf16(folder, spread=0.2, **fields):
    """A chat run on a base whose weights are all bf16 numbers, as those of most bases are."""
    model = save_base(folder / "base", train_tokenizer([""], 259), initializer_range=spread)
    model.bfloat16().save_pretrained(folder / "base")
    tune(folder, SKY, **fields)
    return folder / "run"


@pytest.fixture(scope="module")
def lightly_tuned(tmp_path_factory):
    return tuned_from_bf16(tmp_path_factory.mktemp("light"), lr=1e-4)


@pytest.mark.parametrize("has_data", [True, False])
def test_rounding_that_would_lose_the_tuning_is_refused(has_data, tmp_path):
    run = tuned_from_bf16(tmp_path, lr=1e-4)
    before = small.contents(run)
    if not has_data:
        (tmp_path / "a.jsonl").unlink()
    with pytest.raises(UserError, match=r"bf16 would undo \d+%.* or fp16.*export/adapter"):
        trainlib.export(run, dtype="bf16")
    assert small.contents(run) == before


def test_the_type_that_a_refusal_names_keeps_the_tuning(lightly_tuned, tmp_path):
    run = shutil.copytree(lightly_tuned, tmp_path / "run")
    base, *_, tuned = read_log(run / "eval_log.csv")["val_loss"]
    stored = trainlib.evaluate(trainlib.export(run, dtype="fp16"))["val_loss"]
    assert base - stored > 0.8 * (base - tuned) > 0


def test_a_gguf_file_keeps_light_tuning_or_is_refused(lightly_tuned, tmp_path):
    for source in (lightly_tuned, lightly_tuned / "export"):
        with pytest.raises(UserError, match="bf16 would undo"):
            trainlib.export(source, gguf=tmp_path / "a.gguf", dtype="bf16")
    assert not list(tmp_path.iterdir())
    reader = gguf.GGUFReader(trainlib.export(lightly_tuned, gguf=tmp_path / "a.gguf"))
    assert {tensor.tensor_type.name for tensor in reader.tensors} == {"F32"}


def test_the_card_of_a_rounded_export_has_its_own_measures(tmp_path):
    run = tuned_from_bf16(tmp_path, spread=1.0)  # so that rounding shows in four digits
    summary, whole = read_json(run / "summary.json"), on_card(run, "val_perplexity")
    rounded = trainlib.evaluate(trainlib.export(run, dtype="bf16"))["val_perplexity"]
    assert on_card(run, "val_perplexity") == f"{rounded:.4g}" != whole
    trainlib.export(run)
    assert on_card(run, "val_perplexity") == whole and read_json(run / "summary.json") == summary
    (tmp_path / "a.jsonl").unlink()
    trainlib.export(run, dtype="bf16")
    assert on_card(run, "val_loss") is None


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_a_base_held_in_bf16_is_merged_in_fp32_where_that_matters(kind, tmp_path, monkeypatch):
    def stored(run):
        return torch.cat(
            [w.flatten() for w in load_file(run / "export/model.safetensors").values()]
        )

    model = save_base(tmp_path / "base", train_tokenizer([""], 259), kind)
    model.bfloat16().save_pretrained(tmp_path / "base")
    for name, lr, dtype in [("light", 1e-4, torch.float32), ("heavy", 1e-2, torch.bfloat16)]:
        run = tmp_path / name
        with monkeypatch.context() as on_a_gpu:
            on_a_gpu.setattr("trainlib.recipes.tuning.is_modern_gpu", lambda device: True)
            tune(tmp_path, SKY, name, lr=lr)
            by_default = stored(run)
            assert AutoModelForCausalLM.from_pretrained(run / "export").dtype == dtype
            asked = stored(trainlib.export(run, dtype="fp32").parent)
        exact = stored(trainlib.export(run).parent)
        assert torch.equal(asked, exact)
        step = torch.finfo(dtype).eps * exact.abs().max()
        assert (by_default - exact).abs().max() <= step


def test_a_gguf_file_is_made_from_the_checkpoint(gpt_run, tmp_path):
    run = shutil.copytree(gpt_run, tmp_path / "run")
    exact = load_file(run / "export/model.safetensors")["model.embed_tokens.weight"]
    rounded = small.contents(trainlib.export(run, dtype="bf16"))
    for dtype in ("fp32", None):
        reader = gguf.GGUFReader(trainlib.export(run, gguf=tmp_path / f"{dtype}.gguf", dtype=dtype))
        [table] = [tensor for tensor in reader.tensors if tensor.name == "token_embd.weight"]
        assert torch.equal(torch.tensor(table.data), exact)
    assert small.contents(run / "export") == rounded


def test_a_unets_fp16_variant_is_left_out_if_it_has_lost_the_tuning(trained, tmp_path):
    data, run = trained("flow")
    base = shutil.copytree(run / "export", tmp_path / "base")
    assert list(base.glob("unet/*fp16*"))
    load_part(base, "unet").half().save_pretrained(base / "unet")
    small.train("flow", tmp_path / "run", data_path=data, base_model=base, use_lora=True, lr=1e-7)
    assert not list(tmp_path.glob("run/export/unet/*fp16*"))
    with pytest.raises(UserError, match=r"fp16 would undo.*export/lora"):
        trainlib.export(tmp_path / "run", dtype="fp16")


@pytest.mark.parametrize(
    ("epochs", "words"),
    [(0.12, "0.12 of one pass, so some"), (1.0, "1 pass over"), (2.504, "2.5 passes over")],
)
def test_the_card_gives_the_passes_made(epochs, words, tmp_path):
    task = trainlib.Supervised(torch.nn.Linear(2, 2), torch.nn.MSELoss())
    write_card(tmp_path, task, trainlib.TrainConfig(), {"step": 3, "epochs_done": epochs})
    assert f"The run made {words}" in (tmp_path / "README.md").read_text()


def test_a_run_that_diverged_is_used_only_by_naming_a_checkpoint(gpt_run, tmp_path):
    run = shutil.copytree(gpt_run, tmp_path / "run", ignore=shutil.ignore_patterns("export"))
    write_json(run / "summary.json", read_json(run / "summary.json") | {"diverged": True})
    for use in (trainlib.export, trainlib.generate, trainlib.load, trainlib.evaluate):
        with pytest.raises(UserError, match=r"diverged.*--checkpoint best"):
            use(run)
    with pytest.raises(UserError, match="diverged"):
        trainlib.export(run, gguf=tmp_path / "a.gguf")
    assert not (run / "export").exists()
    trainlib.export(run, checkpoint="best")
    assert trainlib.generate(run, "KING", max_new_tokens=2).startswith("KING")


def test_a_copied_run_uses_this_machines_cache(play, tmp_path):
    small.train("gpt", tmp_path / "run", data_path=play, cache_dir=tmp_path / "theirs")
    shutil.rmtree(tmp_path / "theirs")
    assert trainlib.evaluate(tmp_path / "run")["examples"] > 0
    assert on_card(trainlib.export(tmp_path / "run", checkpoint=2, dtype="bf16").parent, "val_loss")
    assert not (tmp_path / "theirs").exists()


def naming_a_folder(export, *folders):
    """The files of an export, and those in its archives, that name any of these folders."""
    files = small.contents(export)
    for name in [name for name in files if zipfile.is_zipfile(export / name)]:
        with zipfile.ZipFile(export / name) as archive:
            files |= {f"{name}/{part}": archive.read(part) for part in archive.namelist()}
    installed = [Path(module.__file__).parents[1] for module in (trainlib, torch)]
    folders = [*folders, *installed, os.environ["TRAINLIB_CACHE"]]
    spellings = [spell(str(folder)) for folder in folders for spell in (str, as_in_json)]
    assert len(files) > 1
    return [name for name, data in files.items() if any(s.encode() in data for s in spellings)]


def as_in_json(text):
    return json.dumps(text)[1:-1]


@pytest.mark.parametrize("name", small.RECIPES)
def test_no_export_names_a_folder_of_the_machine(name, trained, tmp_path, tmp_path_factory):
    data, base = trained(name)
    parts = {"vae_path": base / "export/vae", "text_encoder_path": base / "export/text_encoder"}
    parts |= {"tokenizer_path": base / "export/tokenizer", "use_lora": True}
    paths = {"data_path": data, "val_path": data, "base_model": base, "cache_dir": tmp_path / "c"}
    small.train(name, tmp_path / "run", total_steps=1, **paths | (parts if name == "flow" else {}))
    if name in ("gpt", "chat"):
        shutil.move(
            trainlib.export(tmp_path / "run", gguf=tmp_path / "a.gguf"), tmp_path / "run/export"
        )
    for run in (base, tmp_path / "run"):
        assert naming_a_folder(run / "export", tmp_path_factory.getbasetemp()) == []


@pytest.mark.parametrize("file_format", ["traced", "exported"])
def test_no_kind_of_model_file_names_a_folder(file_format, play, tmp_path):
    small.train("scripted", tmp_path, data_path=play, file_format=file_format, total_steps=1)
    assert naming_a_folder(tmp_path / "export", tmp_path, play.parent) == []


@pytest.mark.parametrize("relative", [False, True])
def test_an_export_of_fit_names_no_folder(relative, tmp_path, monkeypatch):
    from peft import LoraConfig, PeftModel, get_peft_model

    monkeypatch.chdir(tmp_path)
    place = Path("clients/acme") if relative else tmp_path / "clients/acme"
    save_base(place, train_tokenizer([""], 259))
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(place), LoraConfig())
    task = trainlib.Supervised(model, tokenizer=AutoTokenizer.from_pretrained(place))
    rows = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 4
    trainlib.fit(task, trainlib.TrainConfig(save_dir="run", device="cpu", progress=False), rows)
    assert naming_a_folder(tmp_path / "run/export", tmp_path, place) == []
    again = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(place), "run/export", torch_device="cpu"
    )
    ids = torch.arange(4)[None]
    torch.testing.assert_close(again(ids).logits, model(ids).logits)


def test_an_adapter_keeps_the_hub_name_of_its_base(tmp_path):
    settings = {"base_model_name_or_path": "owner/name"}
    write_json(tmp_path / "adapter_config.json", settings)
    task = trainlib.Supervised(torch.nn.Linear(2, 2), torch.nn.MSELoss())
    write_card(tmp_path, task, trainlib.TrainConfig(), {})
    assert read_json(tmp_path / "adapter_config.json") == settings


def test_what_cannot_be_shipped_so_is_refused(trained, tmp_path):
    with pytest.raises(UserError, match="keeps its own types"):
        trainlib.export(trained("scripted")[1], dtype="bf16")
    with pytest.raises(UserError, match="Use bf16"):
        trainlib.export(trained("seq2seq")[1], dtype="fp16")
    save_base(tmp_path / "base", train_tokenizer([""], 259), "gpt2")
    tune(tmp_path, SKY)
    for run in (trained("seq2seq")[1], tmp_path / "run"):
        with pytest.raises(UserError, match=r"convert_hf_to_gguf\.py"):
            trainlib.export(run, gguf=tmp_path / "a.gguf")
    assert not list(tmp_path.glob("*gguf*"))
