"""`chat` trains on dialogue as it is published, and on the right tokens."""

import json

import numpy as np
import pytest
import small
import torch
from peft import PeftModel
from test_chat_templates import CALL, TOOL, TOOLS, talk, tokenizer_for
from test_rows import as_bytes
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import trainlib
from trainlib.core.errors import UserError
from trainlib.core.passes import load_batch
from trainlib.core.samplers import Rows
from trainlib.data.files import Reading
from trainlib.data.tokenizers import train_tokenizer
from trainlib.families.chat._layouts import read_talks
from trainlib.families.chat.prepare import DEFAULT_BASE
from trainlib.recipes.chat import ChatRecipe

CODE = "    y = x\n    return y"
SYSTEM = [{"role": "system", "content": "Be kind."}]
SHAREGPT = [{"from": "human", "value": "Hi, you"}, {"from": "gpt", "value": CODE}]


def read(folder, suffix, rows, *columns):
    (file := folder / f"a{suffix}").write_bytes(as_bytes(suffix, rows))
    return list(read_talks(file, Reading(), (*columns, None, None)[:2]))


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".parquet"])
@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"prompt": "unused", "messages": talk("Hi, you", CODE)}, ()),
        ({"conversations": SHAREGPT}, ()),
        ({"messages": json.dumps(talk("Hi, you", CODE))}, ()),
        ({"instruction": "Hi, you", "input": "", "output": CODE}, ()),
        ({"prompt": "Hi, you", "completion": CODE}, ()),
        ({"prompt": talk("Hi, you"), "completion": talk("", CODE)[1:]}, ()),
        ({"qa": {"q": "Hi, you"}, "Answer": CODE}, ("qa.q", "answer")),
        ({"chosen": SHAREGPT}, ("chosen",)),
    ],
)
def test_every_layout_gives_the_same_conversation(tmp_path, suffix, row, columns):
    [found] = read(tmp_path, suffix, [row | {"system": "Be kind."}], *columns)
    assert found.messages == SYSTEM + talk("Hi, you", CODE) and not found.problem


def test_a_spreadsheet_is_read_with_two_columns_or_one(tmp_path):
    assert read(tmp_path, ".csv", [{"Prompt": "Hi, you", "Completion": CODE}])[0].messages == talk(
        "Hi, you", CODE
    )
    for name in ("b.csv", "b.txt"):
        (tmp_path / name).write_text('"Hi, you | Say ""hi"""\n"a" | "b"\n')
        found = [one.messages for one in read_talks(tmp_path / name, Reading())]
        assert found == [talk("Hi, you", 'Say "hi"'), talk('"a"', '"b"')]


def test_alpacas_input_and_history(tmp_path):
    row = {"instruction": "Add.", "input": "2, 2", "output": 4, "history": [["Hi", "Hello"]]}
    assert read(tmp_path, ".json", [row])[0].messages == talk("Hi", "Hello", "Add.\n\n2, 2", "4")


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_tools_in_openais_and_llama_factorys_form(tmp_path, suffix):
    function = CALL["function"]
    turns = [
        ("human", "Rain?"),
        ("function_call", json.dumps(function)),
        ("observation", "no"),
        ("gpt", "No."),
    ]
    factory = {
        "conversations": [{"from": a, "value": b} for a, b in turns],
        "tools": json.dumps([TOOL]),
    }
    call = {"type": "function", "function": function | {"arguments": '{"days": 37}'}}
    messages = [
        *talk("Rain?"),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "no"},
        *talk("", "No.")[1:],
    ]
    first, second = (
        read(tmp_path, suffix, [row])[0]
        for row in (factory, {"messages": messages, "tools": TOOLS})
    )
    assert first == second and first.tools == TOOLS
    assert first.messages[1]["tool_calls"] == [{"type": "function", "function": function}]


def save_base(folder, tokenizer, kind="llama", **sizes):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "initializer_range": 0.2,
        "eos_token_id": tokenizer.eos_token_id,
    } | sizes
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(kind, vocab_size=len(tokenizer), **sizes)
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


def tune(folder, rows, name="run", **fields):
    (folder / "a.jsonl").write_bytes(as_bytes(".jsonl", rows))
    paths = {
        "data_path": folder / "a.jsonl",
        "val_path": folder / "a.jsonl",
        "base_model": folder / "base",
    }
    return small.train(
        "chat", folder / name, **paths | {"save_every": 0, "eval_every": 1000} | fields
    )


def ask_transformers(export, messages, **options):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(export),
        AutoTokenizer.from_pretrained(export),
    )
    given = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt", **options
    )
    ids = model.generate(**given, max_new_tokens=40, do_sample=False)
    return tokenizer.decode(ids[0, given["input_ids"].size(1) :])


HEADER = (
    "{% for m in messages %}<|{{m.role}}|>{{'Answer: ' if m.role == "
    "'assistant'}}{{m.content}}<|end|>{% endfor %}{{'<|assistant|>' if add_generation_prompt}}"
)
SKY = [{"prompt": "Sky?", "completion": "Blue"}]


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
    assert not set(train._contents()) & set(val._contents())


VARIED = [
    {"messages": talk("a" * n, "b" * (9 - n), "c", "d")[: 2 + n % 2 * 2]} for n in range(1, 9)
]


@pytest.mark.parametrize(
    ("kind", "sizes"), [("llama", {}), ("gpt2", {}), ("mistral", {"sliding_window": 4})]
)
def test_packed_conversations_have_the_loss_that_they_have_alone(tmp_path, kind, sizes):
    save_base(tmp_path / "base", train_tokenizer([""], 259), kind, **sizes)
    tune(tmp_path, VARIED, packing=True, max_seq_len=48)
    recipe = ChatRecipe.load(tmp_path / "run", device="cpu")
    found = []
    for examples in recipe.data():
        rows = Rows(np.arange(len(examples)), int(examples.buckets().max()))
        loss = recipe.loss(load_batch(examples, rows, torch.device("cpu"))).total.item()
        found.append((len(examples), examples.targets(rows), loss))
    assert (found[0][0], found[1][0]) == (3, 8) and found[0][1:] == pytest.approx(
        found[1][1:], rel=1e-5
    )


def test_a_model_that_cannot_keep_packs_apart_is_refused(tmp_path):
    save_base(
        tmp_path / "base",
        train_tokenizer([""], 259),
        "lfm2",
        layer_types=["conv", "full_attention"],
    )
    with pytest.raises(UserError, match="Leave packing off"):
        tune(tmp_path, VARIED, packing=True)
