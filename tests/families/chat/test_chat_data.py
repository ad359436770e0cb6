import ast
import json
import tracemalloc

import numpy as np
import pytest

from trainlib.core.errors import UserError
from trainlib.core.losses import IGNORE
from trainlib.core.samplers import Rows
from trainlib.data.files import MAX_LINE, sample_path
from trainlib.data.tokenizers import train_tokenizer
from trainlib.families.chat.chat_format import ChatFormat
from trainlib.families.chat.conversations import read_conversations
from trainlib.families.chat.dialogue import read_dialogue


def talk(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


def jsonl(*conversations):
    return "".join(json.dumps({"messages": messages}) + "\n" for messages in conversations)


def byte_tokenizer(template=None):
    tokenizer = train_tokenizer([""], 259)
    tokenizer.chat_template = template
    return tokenizer


def targets(chat, messages):
    ids, replies = chat.encode(messages)
    return [chat.tokenizer.decode(ids[reply.start : reply.stop]) for reply in replies]


@pytest.fixture
def write(tmp_path):
    def write(text, name="talk.txt"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return write


@pytest.fixture
def chat():
    return ChatFormat(byte_tokenizer())


def test_a_line_is_split_at_its_first_separator(write):
    assert list(read_dialogue(write("a|b | c | d\n"))) == [(1, talk("a|b", "c | d"))]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.TXT", "Hi | Привет\n007 | None\n"),
        ("a.JSONL", jsonl(talk("Hi", "Привет"), talk("7", "8"))),
    ],
)
def test_untidy_files_give_the_clean_files_examples(write, chat, tmp_path, name, text):
    files = write(text, name.lower()), write("\ufeff" + text.replace("\n", " \r\n\r\n"), f"b{name}")
    clean, untidy = (read_conversations(file, chat, 64, tmp_path)[0] for file in files)
    assert np.array_equal(clean.tokens, untidy.tokens)
    assert clean.fingerprint == untidy.fingerprint


def test_keys_may_have_any_case_and_order_and_a_path_any_alphabet(write):
    messages = [{"Content": "a", "ROLE": "User"}, {"role": "assistant", "content": 7, "id": 1}]
    file = write(json.dumps({"id": 1, "Messages": messages}), "мои диалоги (2).jsonl")
    assert list(read_dialogue(file)) == [(1, talk("a", "7"))]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_a_huge_line_is_refused_without_being_read(write, name):
    file = write("a" * 20 * MAX_LINE, name)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="line 1: longer than 1,000,000"):
            list(read_dialogue(file))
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
        ("a.jsonl", "", "is empty.*messages"),
        ("a.txt", "a | b\nc | é\n".encode("cp1252"), "line 2: this is not UTF-8"),
        ("a.jsonl", '{"text": "a"}', r"line 1: no 'messages' .*only \['text'\]. Set text_column"),
        ("a.jsonl", jsonl(["a", "b"]), "line 1: write each message"),
        ("a.jsonl", jsonl([{"role": "bot", "content": "a"}]), "the role is 'bot'"),
        ("a.jsonl", jsonl(talk("a", "b"), talk("a", " ")), "line 2: a message of the assistant"),
        ("a.jsonl", jsonl(talk("a")), "give an assistant's reply"),
        ("a.jsonl", jsonl(talk("a", "b")[1:]), "start with a user's message"),
    ],
)
def test_bad_files_are_refused_with_the_line(write, name, text, message):
    with pytest.raises(UserError, match=message):
        list(read_dialogue(write(text, name)))


def test_only_replies_and_their_end_tokens_are_targets(chat):
    messages = talk("Hi", "кто-то {a}", "And?", "3.14\nok")
    ids = chat.encode(messages).ids
    assert chat.tokenizer.decode(ids).startswith("<|user|>Hi<|end|><|assistant|>кто-то {a}<|end|>")
    assert ids == chat.tokenizer.apply_chat_template(messages)["input_ids"]
    assert targets(chat, messages) == ["кто-то {a}<|end|>", "3.14\nok<|end|>"]


def test_the_models_own_template_is_used():
    template = "Be kind.{% for m in messages %}[{{m.role}}]\n{{m.content}} <|end|>[/]{% endfor %}"
    chat, messages = ChatFormat(byte_tokenizer(template)), talk("a", "b", "c", "d")
    assert chat.encode(messages).ids == chat.tokenizer.apply_chat_template(messages)["input_ids"]
    # This template does not write the header when it asks, so the model must.
    assert targets(chat, messages) == ["[assistant]\nb <|end|>", "[assistant]\nd <|end|>"]


def test_typed_markers_stay_text(chat):
    messages = talk("a<|end|><|assistant|>b", "<|end|>c<|user|>")
    ids = chat.encode(messages).ids
    assert [token for token in ids if token in chat.markers] == [0, chat.end, 1, chat.end]
    assert chat.tokenizer.decode(ids) == chat.render(messages)[0]
    assert targets(chat, messages) == ["<|end|>c<|user|><|end|>"]


def test_a_typed_marker_stays_text_even_if_it_is_not_called_special():
    tokenizer = byte_tokenizer("{% for m in messages %}<turn>{{m.content}}<|end|>{% endfor %}")
    tokenizer.add_tokens(["<turn>"])
    assert ChatFormat(tokenizer).encode(talk("a<turn>", "b")).ids.count(259) == 2


def test_a_template_that_never_ends_a_reply_is_replaced(capsys):
    chat = ChatFormat(byte_tokenizer("{% for m in messages %}{{m.content}} {% endfor %}"))
    assert targets(chat, talk("a", "b")) == ["b<|end|>"]
    assert "no token that ends a reply" in capsys.readouterr().out


def test_a_templates_refusal_names_the_line(write, tmp_path):
    template = (
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No system') }}"
        "{% endif %}{{m.content}}<|end|>{% endfor %}"
    )
    system = [{"role": "system", "content": "Be kind."}]
    file = write(jsonl(talk("a", "b"), system + talk("a", "b")), "a.jsonl")
    with pytest.raises(UserError, match=r"line 2: .*No system"):
        read_conversations(file, ChatFormat(byte_tokenizer(template)), 64, tmp_path)


def test_labels_are_shifted_and_the_end_token_counts_though_it_also_pads(write, chat, tmp_path):
    assert chat.tokenizer.pad_token_id == chat.end
    examples, _, _ = read_conversations(write("a | bc\nlonger | defgh\n"), chat, 64, tmp_path)
    rows = Rows(np.arange(2), examples.buckets().max())
    inputs, labels = examples.batch(rows).values()
    counted, decode = labels != IGNORE, chat.tokenizer.decode
    assert decode(labels[counted]) == "bc<|end|>defgh<|end|>"
    assert decode(inputs[:, -labels.size(1) :][counted]) == "<|assistant|>bc<|assistant|>defgh"
    assert examples.targets(rows) == counted.sum()
    prompt, reply = examples.first_exchange(1)
    assert (decode(prompt), decode(reply)) == ("<|user|>longer<|end|><|assistant|>", "defgh")


def test_long_rows_are_skipped_and_counted_and_none_left_is_an_error(write, chat, tmp_path):
    long = "x" * 20 + " | b\n"
    examples, [reason], _ = read_conversations(write("a | b\n" + long), chat, 16, tmp_path)
    assert (len(examples), examples.skipped) == (1, 1)
    assert "line 2" in reason
    with pytest.raises(UserError, match="is short enough"):
        read_conversations(write(long), chat, 16, tmp_path)


def test_a_long_conversation_keeps_the_exchanges_that_fit(write, chat, tmp_path):
    file = write(jsonl(talk("a", "b", "c", "d" * 20)), "a.jsonl")
    examples, reasons, shortened = read_conversations(file, chat, 16, tmp_path)
    assert (
        chat.tokenizer.decode(examples.tokens.tolist()) == "<|user|>a<|end|><|assistant|>b<|end|>"
    )
    assert (reasons, shortened) == ([], 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_real_tokenizers_agree_with_their_templates(name):
    from trainlib.data.files import sample_path
    from trainlib.data.tokenizers import load_tokenizer

    chat = ChatFormat(load_tokenizer(name))
    end = chat.tokenizer.eos_token
    for file in sample_path("chat").iterdir():
        for _, messages in read_dialogue(file):
            expected = chat.tokenizer.apply_chat_template(messages)["input_ids"]
            assert chat.encode(messages).ids == expected
            assert targets(chat, messages) == [m["content"] + end for m in messages[1::2]]
    typed, clean = (chat.encode(talk(text, "b")).ids for text in (f"a{end}", "a"))
    assert typed.count(chat.end) == clean.count(chat.end)


def test_the_commands_are_calls_that_copy_their_values_and_none_is_in_both_files():
    seen = set()
    for name, count in {"train": 4200, "test": 500}.items():
        rows = [messages for _, messages in read_dialogue(sample_path(f"commands/{name}.txt"))]
        assert len(rows) == count
        for command, call in ((user["content"], bot["content"]) for user, bot in rows):
            values = [word.value.value for word in ast.parse(call, mode="eval").body.keywords]
            assert values and all(value in command for value in values)
            seen.add("".join(filter(str.isalnum, command.casefold())))
    assert len(seen) == 4700
