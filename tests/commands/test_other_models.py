"""Models that trainlib did not write, and one model measured against another."""

import json

import numpy as np
import pytest
import small
import torch
from chats import byte_tokenizer, save_base, tokenizer_for
from huggingface_hub import ModelCard
from scipy import stats
from tables import as_bytes

import trainlib
from trainlib.commands.main import main
from trainlib.core.errors import UserError
from trainlib.core.files import read_json
from trainlib.core.reporting import read_log

ROWS = [{"prompt": f"Sky {n}?", "completion": f"Blue {n * 37 % 90 + 10}"} for n in range(20)]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    save_base(folder / "base", tokenizer_for("smollm2"))
    (folder / "base/README.md").write_text("---\nlicense: mit\nbase_model: a/b\n---\n")
    (folder / "a.jsonl").write_bytes(as_bytes(".jsonl", ROWS))
    paths = {"data_path": folder / "a.jsonl", "val_path": folder / "a.jsonl"}
    small.train("chat", folder / "run", base_model=folder / "base", total_steps=10, **paths)
    return folder


def test_a_transformers_folder_generates_chats_and_evaluates_as_the_base_does(tuned, capsys):
    base = tuned / "base"
    before = small.contents(base)
    assert main(["generate", str(base), "--prompt", "Sky?", "--max_new_tokens", "3"]) == 0
    options = {"temperature": 0, "max_new_tokens": 3}
    reply = trainlib.load(base).chat(**options).say("Sky 0?")
    assert trainlib.generate(base, prompts=tuned / "a.jsonl", **options).startswith(reply)
    theirs = trainlib.evaluate(base, tuned / "a.jsonl")
    assert theirs["val_loss"] == pytest.approx(
        trainlib.evaluate(tuned / "run", checkpoint="base")["val_loss"], rel=1e-5
    )
    assert "general_loss_base" not in theirs and small.contents(base) == before
    with pytest.raises(UserError, match="Give only a data_path"):
        trainlib.evaluate(base)


def test_an_encoder_decoder_that_trainlib_did_not_write(trained, tmp_path):
    data, run = trained("seq2seq")
    for file in (run / "export").iterdir():
        if file.name.startswith(("config", "generation", "model", "tokenizer")):
            (tmp_path / file.name).write_bytes(file.read_bytes())
    options = {"max_new_tokens": 3}
    assert trainlib.generate(tmp_path, "one", **options) == trainlib.generate(run, "one", **options)
    found = trainlib.evaluate(run, data, against=tmp_path)
    assert found["val_loss_change"] == pytest.approx(0, abs=1e-4) and "chrf_change" in found


def test_the_change_is_paired_by_example(tuned, tmp_path):
    found = trainlib.evaluate(tuned / "run", against="base")
    differences = []
    for row in ROWS[:: len(ROWS) // 20]:
        (tmp_path / "one.jsonl").write_text(json.dumps(row))
        both = (
            trainlib.evaluate(tuned / "run", tmp_path / "one.jsonl", checkpoint)["val_loss"]
            for checkpoint in (None, "base")
        )
        differences.append(np.subtract(*both))
    low, high = stats.ttest_1samp(differences, 0).confidence_interval()
    assert found["val_loss_change"] == pytest.approx(np.mean(differences), rel=0.02)
    assert found["val_loss_change_high"] - found["val_loss_change_low"] == pytest.approx(
        high - low, rel=0.15
    )
    by_name = trainlib.evaluate(tuned / "run/export", against=tuned / "base")
    assert by_name["val_loss_change_low"] == pytest.approx(found["val_loss_change_low"], rel=1e-3)
    same = trainlib.evaluate(tuned / "run", against=tuned / "run/export")
    assert abs(same["val_loss_change_low"]) < 1e-4 and same["exact_match_change"] == 0


@pytest.mark.parametrize("name", small.RECIPES)
def test_every_recipe_is_measured_against_its_base(name, trained):
    data, run = trained(name)
    found = trainlib.evaluate(run, data, device="cpu", against="base")
    base = trainlib.evaluate(run, data, "base", "cpu")
    assert found["val_loss_change"] == pytest.approx(found["val_loss"] - base["val_loss"], abs=1e-5)
    assert found["val_loss_change_low"] < found["val_loss_change"] < found["val_loss_change_high"]


def test_a_loss_for_each_token_is_not_compared_across_tokenizers(tuned, tmp_path):
    save_base(tmp_path, byte_tokenizer())
    found = trainlib.evaluate(tuned / "run", against=tmp_path)
    assert "exact_match_change" in found and "val_loss_change" not in found


def test_the_general_loss_of_the_base_is_that_of_step_0(tuned):
    summary = read_json(tuned / "run/summary.json")
    base = trainlib.evaluate(tuned / "base", tuned / "a.jsonl")["general_loss"]
    assert summary["general_loss_base"] == pytest.approx(base, rel=1e-5) != summary["general_loss"]
    assert set(read_log(tuned / "run/eval_log.csv")["general_loss_base"]) == {
        summary["general_loss_base"]
    }


def test_the_card_has_the_hubs_header_with_the_licence_of_the_base(tuned):
    header = ModelCard.load(tuned / "run/export/README.md").data.to_dict()
    assert header == {
        "base_model": "a/b",
        "license": "mit",
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["trainlib"],
    }


@pytest.mark.parametrize("suffix", [".txt", ".jsonl"])
def test_documents_continue_the_pretraining_of_a_model_with_no_template(tmp_path, suffix):
    base = save_base(tmp_path / "base", tokenizer := byte_tokenizer())
    text = "the cat sat on a mat. " * 20
    rows = as_bytes(".jsonl", [{"text": f"{n} {text}"} for n in range(4)])
    (data := tmp_path / f"a{suffix}").write_bytes(text.encode() * 4 if suffix == ".txt" else rows)
    given = {"base_model": tmp_path / "base", "data_path": data, "train_on": "all"}
    assert trainlib.preview("chat", "smoke", **given)["train"] > 15
    summary = small.train("chat", tmp_path / "run", total_steps=60, eval_every=60, **given)
    assert summary["throughput_unit"] == "tokens/s" and "val_bits_per_byte" in summary
    written = trainlib.generate(tmp_path / "run", "the cat s", temperature=0, max_new_tokens=6)
    assert written == "the cat sat on "
    with pytest.raises(UserError, match="no chat template"):
        trainlib.load(tmp_path / "run").chat()

    (tmp_path / "b.txt").write_text("a short text")
    ids = torch.tensor([[tokenizer.eos_token_id, *tokenizer.encode("a short text")]])
    found = trainlib.evaluate(tmp_path / "base", tmp_path / "b.txt", train_on="all")
    assert found["val_loss"] == pytest.approx(base(ids, labels=ids).loss.item(), rel=1e-4)
