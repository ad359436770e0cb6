"""Whatever a template does, a model is taught the continuation of what it will be asked."""

import re

import pytest
from chats import (
    CALL,
    MARKER,
    TEMPLATES,
    TEXTS,
    TOOLS,
    byte_tokenizer,
    replies_in,
    talk,
    tokenizer_for,
)

from trainlib.core.errors import UserError
from trainlib.data.files import Reading, sample_path
from trainlib.data.tokenizers import load_tokenizer, train_tokenizer
from trainlib.families.chat.chat_format import ChatFormat, teach_tools
from trainlib.families.chat.dialogue import read_dialogue

FAMILIES = [
    "cohere",
    "cohere2",
    "deepseek_r1_distill",
    "deepseekv3",
    "gemma",
    "gemma3",
    "gemma4",
    "glm4moe",
    "glm5",
    "gptoss",
    "lfm2",
    "llama3",
    "llama3_1",
    "llama3_2",
    "mistral",
    "nemotron_3_nano",
    "olmo3_think",
    "phi3",
    "phi4",
    "qwen2_5",
    "qwen3",
    "qwen3_5_nothink",
    "qwen3_5_think",
    "qwen3_thinking_2507",
    "smollm2",
]


@pytest.fixture
def chat():
    return ChatFormat(byte_tokenizer())


def targets(chat, messages):
    sequences, _ = chat.sequences(messages)
    decode = chat.tokenizer.decode
    return [
        decode([one.labels[n] for n in reply]) for one in sequences for reply in replies_in(one)
    ]


def taught(chat, messages, tools=None, **options):
    """The text in the loss for each reply, after checking that transformers' prompt leads to it."""
    turns = [n for n, m in enumerate(messages) if m["role"] == "assistant" and m.get("weight", 1)]
    sequences, _ = chat.sequences(messages, tools)
    found = [(one.ids, reply) for one in sequences for reply in replies_in(one)]
    for turn, (ids, reply) in zip(turns, found, strict=True):
        asked = chat.tokenizer.apply_chat_template(
            messages[:turn], tools=tools, add_generation_prompt=True, **options
        )
        assert ids[: reply[0]] == asked["input_ids"]
        assert ids[reply[-1]] in chat.markers
    return [chat.tokenizer.decode([ids[n] for n in reply]) for ids, reply in found]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "system", [[], [{"role": "system", "content": "Be brief."}]], ids=["plain", "system"]
)
def test_the_prompt_is_a_prefix_and_only_the_reply_is_in_the_loss(family, system):
    chat, messages = ChatFormat(tokenizer_for(family)), system + talk(*TEXTS)
    assert chat.tokenizer.chat_template == (TEMPLATES / f"{family}.jinja").read_text("utf-8")
    if family == "gemma" and system:
        with pytest.raises(UserError, match="System role not supported"):
            taught(chat, messages)
        return
    for text, reply in zip(taught(chat, messages), TEXTS[1::2], strict=True):
        ids = chat.tokenizer.encode(text)
        assert ids[-1] == chat.end and chat.end not in ids[:-1]
        assert reply in text and chat.words(ids[:-1]) == reply
        rest = re.sub(f"{MARKER}|</?think>|</s>", "", text.replace(reply, ""))
        assert rest.strip() in ("", "final")  # the name of gpt-oss's channel


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "reply",
    [{"content": "<think>add up</think>4"}, {"content": "4", "reasoning_content": "add up"}],
    ids=["tags", "key"],
)
def test_reasoning_is_taught_once_before_the_answer(family, reply):
    chat = ChatFormat(tokenizer_for(family))
    messages = [*talk("2 + 2?"), {"role": "assistant"} | reply]
    asked = chat.tokenizer.apply_chat_template(
        messages[:1], tokenize=False, add_generation_prompt=True
    )
    options = (
        {"enable_thinking": True, "thinking": True} if asked.rstrip().endswith("</think>") else {}
    )
    [text] = taught(chat, messages, **options)
    [(ids, _, _)], _ = chat.sequences(messages)
    whole = chat.tokenizer.decode(ids).partition("2 + 2?")[2]
    assert text.count("add up") == 1 and text.index("add up") < text.rindex("4")
    assert whole.count("<think>") == whole.count("</think>") <= 1
    if "</think>" in chat.tokenizer.get_added_vocab():
        assert ids.count(chat.tokenizer.convert_tokens_to_ids("</think>")) == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_tools_are_shown_calls_are_taught_and_results_are_not(family):
    teach_tools(tokenizer := tokenizer_for(family))
    chat = ChatFormat(tokenizer)
    messages = [
        *talk("Rain?"),
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "sunny", "name": "weather", "tool_call_id": CALL["id"]},
        {"role": "assistant", "content": "No rain."},
    ]
    if family == "deepseekv3":  # transformers itself needs them as a string here
        expected = chat.sequences(messages, TOOLS)[0]
        function = CALL["function"] | {"arguments": '{"days": 37}'}
        messages[1]["tool_calls"] = [CALL | {"function": function}]
        assert chat.sequences(messages, TOOLS)[0] == expected
    call, answer = taught(chat, messages, TOOLS)
    assert "weather" in call and "37" in call and "No rain." in answer
    assert not re.search("sunny|Forecast|Rain", call + answer)
    whole = tokenizer.decode(chat.sequences(messages, TOOLS)[0][-1].ids)
    assert "Forecast" in whole and "sunny" in whole


@pytest.mark.parametrize("family", FAMILIES)
def test_a_reply_of_weight_zero_is_read_and_not_learned(family):
    chat, messages = ChatFormat(tokenizer_for(family)), talk("One?", "Wrong", "Again?", "Right")
    messages[1]["weight"] = 0
    [text] = taught(chat, messages)
    [(ids, _, _)], _ = chat.sequences(messages)
    assert "Right" in text and "Wrong" not in text and "Wrong" in chat.tokenizer.decode(ids)


def test_a_template_that_keeps_its_history_gives_one_sequence():
    counts = [
        len(ChatFormat(tokenizer_for(f)).sequences(talk(*TEXTS))[0]) for f in ("qwen2_5", "qwen3")
    ]
    assert counts == [1, 3]


def test_a_plain_template_starts_as_the_tokenizer_does():
    from tokenizers.processors import TemplateProcessing

    tokenizer = train_tokenizer([""], 259)
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    start = [("<s>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=start)
    ids = ChatFormat(tokenizer).encode(talk("a", "b"), prompting=False)
    assert ids[0] == tokenizer.bos_token_id and ids.count(ids[0]) == 1
    assert ids == tokenizer.apply_chat_template(talk("a", "b"))["input_ids"]


def test_only_replies_and_their_end_tokens_are_targets(chat):
    messages = talk("Hi", "кто-то {a}", "And?", "3.14\nok")
    ids = chat.encode(messages, prompting=False)
    assert chat.tokenizer.decode(ids).startswith("<|user|>Hi<|end|><|assistant|>кто-то {a}<|end|>")
    assert ids == chat.tokenizer.apply_chat_template(messages)["input_ids"]
    assert targets(chat, messages) == ["кто-то {a}<|end|>", "3.14\nok<|end|>"]


def test_the_models_own_template_is_used():
    template = "Be kind.{% for m in messages %}[{{m.role}}]\n{{m.content}} <|end|>[/]{% endfor %}"
    chat, messages = ChatFormat(byte_tokenizer(template)), talk("a", "b", "c", "d")
    assert (
        chat.encode(messages, prompting=False)
        == chat.tokenizer.apply_chat_template(messages)["input_ids"]
    )
    # This template does not write the header when it asks, so the model must.
    assert targets(chat, messages) == ["[assistant]\nb <|end|>", "[assistant]\nd <|end|>"]


def test_typed_markers_stay_text(chat):
    messages = talk("a<|end|><|assistant|>b", "<|end|>c<|user|>")
    ids = chat.encode(messages, prompting=False)
    assert [token for token in ids if token in chat.markers] == [0, chat.end, 1, chat.end]
    assert chat.tokenizer.decode(ids) == chat.tokenizer.apply_chat_template(
        messages, tokenize=False
    )
    assert targets(chat, messages) == ["<|end|>c<|user|><|end|>"]


def test_a_typed_marker_stays_text_even_if_it_is_not_called_special():
    tokenizer = byte_tokenizer("{% for m in messages %}<turn>{{m.content}}<|end|>{% endfor %}")
    tokenizer.add_tokens(["<turn>"])
    assert ChatFormat(tokenizer).encode(talk("a<turn>", "b"), prompting=False).count(259) == 2


def test_a_template_that_never_ends_a_reply_is_replaced(capsys):
    chat = ChatFormat(byte_tokenizer("{% for m in messages %}{{m.content}} {% endfor %}"))
    assert targets(chat, talk("a", "b")) == ["b<|end|>"]
    assert "no token that ends a reply" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_real_tokenizers_agree_with_their_templates(name):
    chat = ChatFormat(load_tokenizer(name))
    end = chat.tokenizer.eos_token
    for file in sample_path("chat").iterdir():
        for record in read_dialogue(file, Reading()):
            messages = record.target["messages"]
            expected = chat.tokenizer.apply_chat_template(messages)["input_ids"]
            assert chat.encode(messages, prompting=False) == expected
            assert targets(chat, messages) == [m["content"] + end for m in messages[1::2]]
    typed, clean = (chat.encode(talk(text, "b"), prompting=False) for text in (f"a{end}", "a"))
    assert typed.count(chat.end) == clean.count(chat.end)
