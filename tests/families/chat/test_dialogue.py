"""Dialogue is read as it is published, and a malformed row is named."""

import ast
import json
import tracemalloc

import pytest
import small
from chats import (
    CALL,
    TOOL,
    TOOLS,
    jsonl,
    talk,
)
from tables import as_bytes

from trainlib.core.errors import UserError
from trainlib.data.files import MAX_LINE, Reading, sample_path
from trainlib.data.records import Record, Skip
from trainlib.data.sources import Files
from trainlib.families.chat.dialogue import read_dialogue
from trainlib.recipes.chat import ChatConfig, ChatRecipe

CODE = "    y = x\n    return y"


SYSTEM = [{"role": "system", "content": "Be kind."}]


SHAREGPT = [{"from": "human", "value": "Hi, you"}, {"from": "gpt", "value": CODE}]


def messages_in(file):
    return [record.target["messages"] for record in read_dialogue(file, Reading())]


def read(folder, suffix, rows, *columns):
    (file := folder / f"a{suffix}").write_bytes(as_bytes(suffix, rows))
    return list(read_dialogue(file, Reading(), columns))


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
    assert found.target == {"messages": SYSTEM + talk("Hi, you", CODE), "tools": None}
    assert found.text == "Hi, you"


def test_a_spreadsheet_is_read_with_two_columns_or_one(tmp_path, write):
    [found] = read(tmp_path, ".csv", [{"Prompt": "Hi, you", "Completion": CODE}])
    assert found.target["messages"] == talk("Hi, you", CODE)
    for name in ("b.csv", "b.txt"):
        file = write('"Hi, you | Say ""hi"""\n"a" | "b"\n', name)
        assert messages_in(file) == [talk("Hi, you", 'Say "hi"'), talk('"a"', '"b"')]


def test_alpacas_input_and_history(tmp_path):
    row = {"instruction": "Add.", "input": "2, 2", "output": 4, "history": [["Hi", "Hello"]]}
    assert read(tmp_path, ".json", [row])[0].target["messages"] == talk(
        "Hi", "Hello", "Add.\n\n2, 2", "4"
    )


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
        read(tmp_path, suffix, [row])[0].target
        for row in (factory, {"messages": messages, "tools": TOOLS})
    )
    assert first == second and first["tools"] == TOOLS
    assert first["messages"][1]["tool_calls"] == [{"type": "function", "function": function}]


def test_a_line_is_split_at_its_first_separator(write):
    assert messages_in(write("a|b | c | d\n")) == [talk("a|b", "c | d")]


def test_keys_may_have_any_case_and_order_and_a_path_any_alphabet(write):
    messages = [{"Content": "a", "ROLE": "User"}, {"role": "assistant", "content": 7, "id": 1}]
    file = write(json.dumps({"id": 1, "Messages": messages}), "мои диалоги (2).jsonl")
    assert messages_in(file) == [talk("a", "7")]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_a_huge_line_is_refused_without_being_read(write, name):
    file = write("a" * 20 * MAX_LINE, name)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="line 1: longer than 1,000,000"):
            messages_in(file)
        assert tracemalloc.get_traced_memory()[1] < 5 * MAX_LINE
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "a | b\n\nno separator\n", r"a.txt, line 3: there is no ' \| '"),
        ("a.txt", "a | b\nc | \n", "line 2: one side"),
        ("a.txt", "My chats\na | b\n", "line 1: .* in 'My chats'"),
        ("a.json", json.dumps([{"messages": talk("a", "b")}])[:-1], "ends before its list does"),
        ("a.jsonl", jsonl(talk("a", "b")).encode("utf-16"), "line 1: this is not UTF-8"),
        ("a.txt", "\n", "is empty"),
        ("a.jsonl", "", "is empty"),
        ("a.txt", "a | b\nc | é\n".encode("cp1252"), "line 2: this is not UTF-8"),
        ("a.jsonl", '{"text": "a"}', r"line 1: no 'messages' .*only \['text'\]. Set text_column"),
        ("a.jsonl", jsonl(["a", "b"]), "line 1: write each message"),
        ("a.jsonl", jsonl([{"role": "bot", "content": "a"}]), "the role is 'bot'"),
        ("a.jsonl", jsonl(talk("a", " ")), "line 1: a message of the assistant"),
        ("a.jsonl", jsonl(talk("a")), "give an assistant's reply"),
        ("a.jsonl", jsonl(talk("a", "b")[1:]), "start with a user's message"),
    ],
)
def test_bad_files_are_refused_with_the_line(write, name, text, message):
    with pytest.raises(UserError, match=message):
        ChatRecipe.read_files(ChatConfig(), Files((write(text, name),)))


def test_the_commands_are_calls_that_copy_their_values_and_none_is_in_both_files():
    seen = set()
    for name, count in {"train": 4200, "test": 500}.items():
        rows = messages_in(sample_path(f"commands/{name}.txt"))
        assert len(rows) == count
        for command, call in ((user["content"], bot["content"]) for user, bot in rows):
            values = [word.value.value for word in ast.parse(call, mode="eval").body.keywords]
            assert values and all(value in command for value in values)
            seen.add("".join(filter(str.isalnum, command.casefold())))
    assert len(seen) == 4700


def test_tools_that_parquet_holds_as_text_keep_their_nulls(tmp_path):
    tool = {"name": "a", "parameters": {"default": None}}
    [found] = read(
        tmp_path, ".parquet", [{"messages": talk("a", "b"), "tools": json.dumps([tool])}]
    )
    assert found.target["tools"] == [{"type": "function", "function": tool}]


CONTAINERS = pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".csv"])


def read_one(folder, suffix, row, *columns):
    """The messages of a row, whose lists and objects a CSV file holds as JSON."""
    if suffix == ".csv":
        row = {k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in row.items()}
    [record] = read(folder, suffix, [row], *columns)
    assert isinstance(record, Record), record.reason
    return record.target["messages"]


@CONTAINERS
@pytest.mark.parametrize(("good", "bad"), [(True, False), (1, 0)])
def test_a_reply_that_is_labelled_bad_is_skipped(tmp_path, suffix, good, bad):
    rows = [
        {"prompt": "a", "completion": "right", "label": good},
        {"prompt": "a", "completion": "WRONG", "label": bad},
    ]
    kept, skipped = read(tmp_path, suffix, rows)
    assert kept.target["messages"] == talk("a", "right")
    assert isinstance(skipped, Skip) and "label" in skipped.reason


def test_a_label_that_is_the_reply_or_a_class_rejects_nothing(tmp_path):
    row = {"q": "Even?", "a": "No", "Label": False}
    assert read_one(tmp_path, ".jsonl", row, "q", "label") == talk("Even?", "false")
    assert read_one(tmp_path, ".jsonl", row | {"Label": 0}, "q", "a") == talk("Even?", "No")


REPLY = {"role": "assistant", "content": "d"}
PREFERRED = [*talk("a"), talk("a", "b")[1] | {"weight": 0}, *talk("c", "d")]


@CONTAINERS
@pytest.mark.parametrize(
    ("row", "columns", "expected"),
    [
        ({"messages": talk("a", "b", "c"), "chosen": [REPLY]}, (), PREFERRED),
        ({"conversations": talk("a", "b", "c"), "chosen": REPLY}, (), PREFERRED),
        ({"prompt": talk("a", "b", "c"), "chosen": [REPLY]}, (), PREFERRED),
        ({"messages": talk("c"), "chosen": "d"}, (), talk("c", "d")),
        ({"prompt": "c", "chosen": "d"}, (), talk("c", "d")),
        ({"question": "c", "chosen": "d"}, (), talk("c", "d")),
        ({"chosen": talk("c", "d")}, ("chosen",), talk("c", "d")),
        ({"prompt": "c", "chosen": talk("c", "d")}, (), talk("c", "d")),
        ({"prompt": "c", "chosen": talk("c", "d")}, ("prompt", "chosen"), talk("c", "d")),
        ({"messages": talk("c", "d"), "chosen": talk("c", "d")}, (), talk("c", "d")),
    ],
)
def test_of_preferences_the_chosen_reply_is_learned(tmp_path, suffix, row, columns, expected):
    assert read_one(tmp_path, suffix, row | {"rejected": "WRONG"}, *columns) == expected


def test_a_reply_of_several_turns_keeps_its_question(tmp_path):
    row = {"prompt": "a", "completion": talk("a", "b", "c", "d")[1:]}
    assert read_one(tmp_path, ".jsonl", row) == talk("a", "b", "c", "d")


@pytest.mark.parametrize(
    "row",
    [
        {"messages": talk("<image>What is this?", "A cat"), "images": ["cat.png"]},
        {"messages": talk("What is this?", "A cat"), "images": ["cat.png"]},
        {"conversations": talk("<image>\nWhat is this?", "A cat"), "image": "cat.png"},
        {"instruction": "<audio>Who is this?", "output": "Ann", "audios": ["a.wav"]},
        {"messages": talk([{"type": "image"}, {"type": "text", "text": "What?"}], "A cat")},
    ],
)
def test_pictures_and_sounds_are_refused(tmp_path, write, row):
    file = write(jsonl(*(talk("a", f"b{n}") for n in range(5))) + json.dumps(row), "a.jsonl")
    with pytest.raises(UserError, match=r"(?i)a\.jsonl, line 6: .*picture"):
        small.train("chat", tmp_path / "run", data_path=file)


@CONTAINERS
def test_talk_of_an_image_tag_is_text(tmp_path, suffix):
    messages = talk("What is SVG's <image>?", "A tag")
    assert read_one(tmp_path, suffix, {"messages": messages, "images": []}) == messages


@CONTAINERS
@pytest.mark.parametrize(
    ("row", "columns", "question"),
    [
        ({"question": "q", "Context": "c", "answer": "a"}, ("question", "answer"), "q\n\nc"),
        ({"instruction": "q", "input": "c", "output": "a"}, ("instruction", "output"), "q\n\nc"),
        ({"prompt": "q", "context": "c", "response": "a"}, (), "q\n\nc"),
        ({"prompt": "q", "context": ["c", "d"], "response": "a"}, (), 'q\n\n["c", "d"]'),
        ({"input": "q", "context": "a"}, ("Input", "context"), "q"),
    ],
)
def test_input_and_context_follow_the_question_once(tmp_path, suffix, row, columns, question):
    assert read_one(tmp_path, suffix, row, *columns) == talk(question, "a")


@CONTAINERS
def test_a_text_part_may_have_its_text_under_value(tmp_path, suffix):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "value": "b"}]
    assert read_one(tmp_path, suffix, {"messages": talk(parts, parts[1:])}) == talk("ab", "b")


@CONTAINERS
@pytest.mark.parametrize("columns", [(), ("q", "a")])
def test_a_question_and_a_reply_may_be_messages_in_json(tmp_path, suffix, columns):
    cells = json.dumps(SYSTEM + talk("c")), json.dumps([REPLY])
    row = dict(zip(columns or ("prompt", "completion"), cells, strict=True))
    assert read_one(tmp_path, suffix, row, *columns) == SYSTEM + talk("c", "d")


@pytest.mark.parametrize(
    "reply", ["[]", "[1, 2]", '[{"from": "USD", "value": 3}]', '{"role": "user", "name": "Ann"}']
)
def test_a_reply_that_is_other_json_stays_text(tmp_path, reply):
    assert read_one(tmp_path, ".csv", {"prompt": "a", "completion": reply}) == talk("a", reply)


def test_messages_as_python_prints_them_are_refused(tmp_path):
    with pytest.raises(UserError, match="line 2: not valid JSON"):
        read(tmp_path, ".csv", [{"prompt": str(talk("a")), "completion": "b"}])


def test_a_bare_cell_of_a_csv_file_keeps_its_indent(write):
    file = write("prompt,completion\nbody,    return 1\nHi, Hello\n", "a.csv")
    assert messages_in(file) == [talk("body", "    return 1"), talk("Hi", "Hello")]
