"""A malformed row or a runaway template ends in an error that names it, never in a traceback."""

import copy
import datetime
import json
import random
import shutil
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from test_chat_templates import CALL, TOOLS, talk, tokenizer_for

import trainlib
from trainlib.core.errors import UserError
from trainlib.families.chat.chat_format import ChatFormat
from trainlib.families.chat.conversations import read_conversations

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
    for _ in range(250):
        row = json.loads(json.dumps(draw.choice(GOOD)))
        for _ in range(draw.randint(1, 2)):
            owner, key = draw.choice(list(slots(row)))
            owner[key] = copy.deepcopy(draw.choice([*ODD, json.dumps(owner[key])]))
        try:
            file = after_a_good_row(tmp_path, row)
            examples, skipped, _ = read_conversations(file, chat, 100_000, tmp_path / "cache")
        except UserError as error:
            assert "a.jsonl, line 2: " in str(error), row
            refused += 1
        else:
            assert len(examples) + len(skipped) >= 2, row
    assert 0.2 < refused / 250 < 0.8


LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


def test_an_export_whose_template_loops_is_refused(trained, tmp_path):
    export = shutil.copytree(trained("chat")[1] / "export", tmp_path / "export")
    template = export / "chat_template.jinja"
    template.write_text(LOOPS + template.read_text())
    words = [sys.executable, "-m", "trainlib", "generate", export, "--prompt", "Hi"]
    done = subprocess.run(words, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 2 and "chat template is still running" in done.stderr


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
def test_a_template_that_runs_away_on_one_row_names_it(tmp_path, code):
    tokenizer = copy.deepcopy(tokenizer_for("smollm2"))
    trap = "{% if messages[0].content == 'now' %}" + code + "{% endif %}"
    tokenizer.chat_template = trap + tokenizer.chat_template
    file, tracer = after_a_good_row(tmp_path, {"messages": talk("now", "b")}), sys.gettrace()
    with pytest.raises(UserError, match=r"a\.jsonl, line 2: The model's chat template"):
        read_conversations(file, ChatFormat(tokenizer), 1000, tmp_path / "cache")
    assert sys.gettrace() is tracer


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
