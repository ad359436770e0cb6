"""A base that is tuned on any template, with any markers, replies as it was taught."""

import json
import shutil

import pytest
import small
import torch
from chats import (
    CALL,
    HEADER,
    SKY,
    TOOLS,
    ask_transformers,
    byte_tokenizer,
    save_base,
    talk,
    tokenizer_for,
    tune,
)
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import trainlib
from trainlib.core.errors import UserError
from trainlib.data.tokenizers import train_tokenizer
from trainlib.families.chat import causal
from trainlib.recipes.chat import ChatRecipe
from trainlib.recipes.tuning import DEFAULT_BASE


@pytest.mark.parametrize("family", ["header", "deepseek_r1_distill", "qwen3"])
def test_a_model_taught_blue_says_blue(tmp_path, family):
    tokenizer = train_tokenizer([""], 259) if family == "header" else tokenizer_for(family)
    tokenizer.chat_template = tokenizer.chat_template or HEADER
    save_base(tmp_path / "base", tokenizer)
    assert tune(tmp_path, SKY, total_steps=60)["exact_match"] == 1
    assert trainlib.generate(tmp_path / "run", "Sky?", temperature=0) == "Blue"
    assert "Blue<" in ask_transformers(tmp_path / "run/export", talk("Sky?"))


def test_a_template_with_no_place_for_tools_gets_one_that_the_export_keeps(tmp_path):
    save_base(tmp_path / "base", tokenizer_for("smollm2"))
    row = {
        "messages": [*talk("Rain?"), {"role": "assistant", "tool_calls": [CALL]}],
        "tools": TOOLS,
    }
    assert tune(tmp_path, [row], total_steps=120, full_finetune=True, lr=3e-3)["exact_match"] == 1
    written = ask_transformers(tmp_path / "run/export", talk("Rain?"), tools=TOOLS)
    assert written.startswith('<tool_call>{"name": "weather"')


@pytest.mark.parametrize("tied", [True, False])
def test_an_end_token_that_the_base_never_learned_is_trained(tmp_path, tied):
    model = save_base(
        tmp_path / "base", tokenizer := train_tokenizer([""], 259), tie_word_embeddings=tied
    )
    model.lm_head.weight.data[tokenizer.eos_token_id] = 0
    model.save_pretrained(tmp_path / "base")
    assert tune(tmp_path, SKY, "frozen", total_steps=60, train_markers=False)["exact_match"] == 0
    summary = tune(tmp_path, SKY, total_steps=60)
    assert ask_transformers(tmp_path / "run/export", talk("Sky?")).endswith("Blue<|end|>")
    assert trainlib.evaluate(tmp_path / "run")["val_loss"] == summary["val_loss"]
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "run/export")
    ids = torch.tensor([[0, 50, 2, 1, 60]])
    live = ChatRecipe.load(tmp_path / "run", device="cpu").model
    assert torch.allclose(merged(ids).logits, live(ids).logits, atol=1e-4)
    assert torch.equal(merged.lm_head.weight[3:], model.lm_head.weight[3:])
    adapted = PeftModel.from_pretrained(model, tmp_path / "run/export/adapter", torch_device="cpu")
    assert torch.allclose(adapted(ids).logits, live(ids).logits, atol=1e-4)


def test_a_base_that_knows_its_end_token_keeps_its_embeddings(tmp_path):
    save_base(tmp_path / "base", train_tokenizer([""], 259))
    rows = [{"prompt": "Hello", "completion": "Hello! How can I help you?"}]
    tune(tmp_path, rows, "first", total_steps=30, full_finetune=True)
    tune(tmp_path, SKY, base_model=tmp_path / "first")
    trained = ChatRecipe.load(tmp_path / "run", device="cpu").saved_weights()
    assert trained and all(".adapter." in name for name in trained)


@pytest.mark.slow
def test_smollm2_learns_a_new_end_token(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(DEFAULT_BASE)
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_BASE)
    tokenizer.add_special_tokens({"eos_token": "<|stop|>"})
    tokenizer.chat_template = tokenizer.chat_template.replace("<|im_end|>", "<|stop|>")
    model.resize_token_embeddings(len(tokenizer))
    model.save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    data = tmp_path / "a.txt"
    data.write_text("".join(f"say {n} | {n}\n" for n in range(40)))
    fields = {"data_path": data, "base_model": tmp_path / "base", "preview_every": 0}
    summary = trainlib.train("chat", "cpu", save_dir=tmp_path / "run", total_steps=30, **fields)
    assert summary["val_loss"] < 0.3
    assert ask_transformers(tmp_path / "run/export", talk("say 7")) == "7<|stop|>"


def test_the_bases_generation_settings_are_extended(tmp_path):
    save_base(tmp_path / "base", tokenizer := train_tokenizer([""], 259))
    settings = GenerationConfig(
        eos_token_id=[7, 9], temperature=0.6, do_sample=True, repetition_penalty=9.0
    )
    settings.save_pretrained(tmp_path / "base")
    tune(tmp_path, [{"prompt": "Sky?", "completion": "aaab"}], total_steps=80)
    kept = GenerationConfig.from_pretrained(tmp_path / "run/export")
    assert kept.eos_token_id == [tokenizer.eos_token_id, 7, 9] and kept.temperature == 0.6
    assert trainlib.generate(tmp_path / "run", "Sky?", temperature=0) == "aaab"


def test_unusable_rows_are_skipped_and_a_conversation_stays_on_one_side(tmp_path):
    save_base(tmp_path / "base", tokenizer_for("qwen3"))
    rows = [{"messages": talk(f"Q{n}", "a", "b", "c")} for n in range(10)] + [
        {"messages": talk("a", "")}
    ]
    summary = tune(tmp_path, rows, val_path=None, val_share=0.3)
    assert (summary["examples_used"], summary["examples_skipped"]) == (14, 1)
    assert (
        "line 11: a message of the assistant is empty" in (tmp_path / "run/skipped.txt").read_text()
    )
    train, val = ChatRecipe.load(tmp_path / "run", device="cpu").data()
    assert len(val) == 6 and not set(train.origins) & set(val.origins)
    trainlib.evaluate(tmp_path / "run", out=tmp_path / "out.jsonl")
    rows = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [(row["input"][0], row["target"]) for row in rows] == [("Q", "a"), ("b", "c")] * 3


LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


def test_an_export_whose_template_loops_is_refused(trained, tmp_path, capsys, impatient):
    export = shutil.copytree(trained("chat")[1] / "export", tmp_path / "export")
    template = export / "chat_template.jinja"
    template.write_text(LOOPS + template.read_text())
    assert small.generate("chat", export, tmp_path / "out.txt") == 2
    assert "chat template is still running" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "text", "flag"),
    [
        ("seq2seq", "one line\nanother\n", "target_path"),
        ("chat", "a | " + "é" * 3000, "max_seq_len"),
    ],
    ids=["seq2seq", "chat"],
)
def test_eval_names_no_setting_that_only_train_has(trained, tmp_path, name, text, flag):
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    with pytest.raises(UserError, match=r"a\.txt") as caught:
        trainlib.evaluate(trained(name)[1], tmp_path / "a.txt", device="cpu")
    assert flag not in str(caught.value)


def test_a_new_run_loads_its_base_once_and_keeps_what_it_settled(tmp_path, monkeypatch):
    save_base(tmp_path / "base", byte_tokenizer())
    loads, load = [], causal.load_causal
    monkeypatch.setattr(causal, "load_causal", lambda *a, **k: loads.append(a) or load(*a, **k))
    monkeypatch.setattr(causal, "never_ends", lambda *_: True)
    tune(tmp_path, SKY, total_steps=1)
    assert len(loads) == 1
    monkeypatch.setattr(causal, "never_ends", lambda *_: False)
    assert tune(tmp_path, SKY, resume=tmp_path / "run", total_steps=2)["step"] == 2
    assert "marker_head.head" in ChatRecipe.load(tmp_path / "run", device="cpu").saved_weights()
