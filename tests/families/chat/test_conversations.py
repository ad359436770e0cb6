"""From rows to batches: the right labels, whole exchanges, and errors that name the row."""

import copy
import datetime
import json
import random
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from chats import CALL, TOOLS, byte_tokenizer, jsonl, save_base, talk, tokenizer_for, tune

import trainlib
from trainlib.core.errors import UserError
from trainlib.core.passes import load_batch
from trainlib.core.samplers import Rows
from trainlib.core.task import IGNORE
from trainlib.data.sources import Files
from trainlib.data.tokenizers import train_tokenizer
from trainlib.families.chat.chat_format import ChatFormat
from trainlib.families.chat.conversations import Conversations
from trainlib.recipes.chat import ChatConfig, ChatRecipe


@pytest.fixture
def chat():
    return ChatFormat(byte_tokenizer())


def conversations(file, chat, limit):
    """The examples of a file, and why any row is skipped."""
    config = ChatConfig(cache_dir=str(file.parent / "cache"))
    records = ChatRecipe.read_files(config, Files((file,), folder=file.parent))
    return Conversations(records, chat, limit, config.cache), records.reasons()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.TXT", "Hi | Привет\n007 | None\n"),
        ("a.JSONL", jsonl(talk("Hi", "Привет"), talk("7", "8"))),
    ],
)
def test_untidy_files_give_the_clean_files_examples(write, chat, name, text):
    files = write(text, name.lower()), write("\ufeff" + text.replace("\n", " \r\n\r\n"), f"b{name}")
    clean, untidy = (conversations(file, chat, 64)[0] for file in files)
    assert np.array_equal(clean.inputs.flat, untidy.inputs.flat)
    assert np.array_equal(clean.labels.flat, untidy.labels.flat)
    found = (ChatRecipe.read_files(ChatConfig(), Files((file,))) for file in files)
    assert len({records.fingerprint for records in found}) == 1


def test_a_templates_refusal_names_the_line(write):
    template = (
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No system') }}"
        "{% endif %}{{m.content}}<|end|>{% endfor %}"
    )
    system = [{"role": "system", "content": "Be kind."}]
    file = write(jsonl(talk("a", "b"), system + talk("a", "b")), "a.jsonl")
    with pytest.raises(UserError, match=r"line 2: .*No system"):
        conversations(file, ChatFormat(byte_tokenizer(template)), 64)


def test_labels_are_shifted_and_the_end_token_counts_though_it_also_pads(write, chat):
    assert chat.tokenizer.pad_token_id == chat.end
    examples, _ = conversations(write("a | bc\nlonger | defgh\n"), chat, 64)
    rows = Rows(np.arange(2), examples.buckets().max())
    inputs, labels = examples.batch(rows).values()
    counted, decode = labels != IGNORE, chat.tokenizer.decode
    assert decode(labels[counted]) == "bc<|end|>defgh<|end|>"
    assert decode(inputs[:, -labels.size(1) :][counted]) == "<|assistant|>bc<|assistant|>defgh"
    assert examples.targets(rows) == counted.sum()
    prompt, reply = examples.last_exchange(1)
    assert (decode(prompt), decode(reply)) == ("<|user|>longer<|end|><|assistant|>", "defgh")


def test_long_rows_are_skipped_and_counted_and_none_left_is_an_error(write, chat):
    long = "x" * 20 + " | b\n"
    examples, [reason] = conversations(write("a | b\n" + long), chat, 16)
    assert len(examples) == 1 and "line 2" in reason
    with pytest.raises(UserError, match="is short enough"):
        conversations(write(long), chat, 16)


def test_a_long_conversation_keeps_the_exchanges_that_fit(write, chat):
    file = write(jsonl(talk("a", "b", "c", "d" * 20)), "a.jsonl")
    examples, reasons = conversations(file, chat, 16)
    assert chat.tokenizer.decode(examples.marked(0)[0]) == "<|user|>a<|end|><|assistant|>b<|end|>"
    assert (reasons, examples.cut) == ([], 1)


CALLING = [*talk("Rain?"), {"role": "assistant", "tool_calls": [CALL]}]


GOOD = [
    {"instruction": "Add.", "input": "2, 2", "output": "4", "history": [["Hi", "Yo"]]},
    {"prompt": talk("Hi"), "completion": talk("", "Yo")[1:], "system": "Be kind."},
    {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]},
    {
        "tools": TOOLS,
        "messages": [
            *CALLING,
            {"role": "tool", "content": [{"type": "text", "text": "no"}], "name": "weather"},
            {"role": "assistant", "content": "No.", "reasoning_content": "Dry.", "weight": 1},
        ],
    },
]


HALF_AN_EMOJI = json.dumps(talk("\ud800", "b"))


ODD = [None, 5, 1.5, True, "", " ", "x", "5", "[", "null", [], {}, [[]], [None], [5], [{}]]


ODD += [{"name": 5}, {"function": 5}, "[" * 5000, HALF_AN_EMOJI, '"\\ud800"', "9" * 5000]
ODD += ['{"name": "a", "arguments": ' + "[" * depth + "]" * depth + "}" for depth in (400, 900)]


def after_a_good_row(folder, row):
    (file := folder / "a.jsonl").write_text(f"{json.dumps(GOOD[0])}\n{json.dumps(row)}\n")
    return file


@pytest.mark.parametrize(
    "row",
    [
        GOOD[0] | {"history": 5},
        GOOD[0] | {"instruction": []},
        {"messages": [*talk("a"), {"role": "assistant", "tool_calls": [{"name": 5}]}]},
        {"messages": "[" * 5000},
        {"messages": HALF_AN_EMOJI},
    ],
    ids=["history", "instruction", "name", "nesting", "surrogate"],
)
def test_a_malformed_row_is_named(tmp_path, row):
    with pytest.raises(UserError, match=r"a\.jsonl, line 2: "):
        trainlib.preview("chat", "smoke", data_path=after_a_good_row(tmp_path, row))


def test_a_parquet_value_that_json_lacks_is_named(tmp_path):
    row = {"messages": talk("a", "b"), "tools": [{"name": "a", "since": datetime.date(2020, 1, 1)}]}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    with pytest.raises(UserError, match=r"a\.parquet, row 1: "):
        trainlib.preview("chat", "smoke", data_path=tmp_path / "a.parquet")


def slots(value):
    """Every container in `value`, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from slots(value[key])


@pytest.mark.parametrize("family", ["smollm2", "qwen3"])
def test_a_mutated_row_is_used_or_skipped_or_named(tmp_path, family):
    chat, draw, refused = ChatFormat(tokenizer_for(family)), random.Random(family), 0
    for _ in range(120):
        row = json.loads(json.dumps(draw.choice(GOOD)))
        for _ in range(draw.randint(1, 2)):
            owner, key = draw.choice(list(slots(row)))
            owner[key] = copy.deepcopy(draw.choice([*ODD, json.dumps(owner[key])]))
        try:
            file = after_a_good_row(tmp_path, row)
            examples, skipped = conversations(file, chat, 100_000)
        except UserError as error:
            assert "a.jsonl, line 2: " in str(error), row
            refused += 1
        else:
            assert len(examples) + len(skipped) >= 2, row
    assert 0.2 < refused / 120 < 0.8


@pytest.mark.parametrize(
    "code",
    [
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n else '' }}{% endmacro %}{{ f(60) }}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        "{{ range(10000000) | length }}",
        "{{ 1 // (messages | length * 0) }}",
    ],
    ids=["doubling", "recursion", "range", "division"],
)
def test_a_template_that_runs_away_on_one_row_names_it(tmp_path, code, impatient):
    tokenizer = tokenizer_for("smollm2")
    trap = "{% if messages[0].content == 'now' %}" + code + "{% endif %}"
    tokenizer.chat_template = trap + tokenizer.chat_template
    file, tracer = after_a_good_row(tmp_path, {"messages": talk("now", "b")}), sys.gettrace()
    with pytest.raises(UserError, match=r"a\.jsonl, line 2: The model's chat template"):
        conversations(file, ChatFormat(tokenizer), 1000)
    assert sys.gettrace() is tracer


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


@pytest.mark.parametrize("seed", range(3))
def test_a_small_hold_out_is_drawn_from_the_conversations_that_fit(tmp_path, seed):
    lines = [f"{'long ' * 200 * (n > 3)}{n} | yes" for n in range(30)]
    (tmp_path / "a.txt").write_text("\n".join(lines))
    fields = {"data_path": tmp_path / "a.txt", "max_seq_len": 32, "split_seed": seed}
    found = trainlib.preview("chat", "smoke", **fields)
    assert (found["train"], found["held_out"], found["skipped"]) == (3, 1, 26)
