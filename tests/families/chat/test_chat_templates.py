"""Whatever a template does, a model is taught the continuation of what it will be asked."""

import re
from importlib.metadata import distribution
from pathlib import Path

import pytest

from trainlib.core.errors import UserError
from trainlib.data.tokenizers import train_tokenizer
from trainlib.families.chat._templates import teach_tools
from trainlib.families.chat.chat_format import ChatFormat

TEMPLATES = Path(distribution("trl").locate_file("trl/chat_templates"))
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
MARKER = r"<[|｜][^<>\s]+[|｜]>|<\|\w+>|<\w+\|>|<(?:start|end)_of_turn>|\[/?INST\]"
TEXTS = [
    "What colour is the sky?",
    "Blue\n\nand wide",
    "And grass?",
    "Green",
    "Why?",
    "    y = x\n    return y",
]
TOOL = {
    "name": "weather",
    "description": "Forecast",
    "parameters": {
        "type": "object",
        "properties": {"days": {"type": "integer", "description": "Ahead"}},
    },
}
TOOLS = [{"type": "function", "function": TOOL}]
CALL = {
    "type": "function",
    "id": "abcdefghi",
    "function": {"name": "weather", "arguments": {"days": 37}},
}


def talk(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


def tokenizer_for(family):
    template = (TEMPLATES / f"{family}.jinja").read_text("utf-8")
    tokenizer = train_tokenizer([*TEXTS, template] * 3, 600)
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer.add_tokens(sorted(set(re.findall(MARKER, template))), special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"] * ("think>" in template))
    tokenizer.chat_template = template
    return tokenizer


def taught(chat, messages, tools=None, **options):
    """The text in the loss for each reply, after checking that transformers' prompt leads to it."""
    turns = [n for n, m in enumerate(messages) if m["role"] == "assistant" and m.get("weight", 1)]
    found = [(ids, reply) for ids, replies in chat._sequences(messages, tools) for reply in replies]
    for turn, (ids, reply) in zip(turns, found, strict=True):
        asked = chat.tokenizer.apply_chat_template(
            messages[:turn], tools=tools, add_generation_prompt=True, **options
        )
        assert ids[: reply.start] == asked["input_ids"]
        assert ids[reply.stop - 1] in chat.markers
    return [chat.tokenizer.decode(ids[reply.start : reply.stop]) for ids, reply in found]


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
        assert reply in text and chat._words(ids[:-1]) == reply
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
    [text], [(ids, _)] = taught(chat, messages, **options), chat._sequences(messages)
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
        expected = list(chat._sequences(messages, TOOLS))
        function = CALL["function"] | {"arguments": '{"days": 37}'}
        messages[1]["tool_calls"] = [CALL | {"function": function}]
        assert list(chat._sequences(messages, TOOLS)) == expected
    call, answer = taught(chat, messages, TOOLS)
    assert "weather" in call and "37" in call and "No rain." in answer
    assert not re.search("sunny|Forecast|Rain", call + answer)
    whole = tokenizer.decode(list(chat._sequences(messages, TOOLS))[-1].ids)
    assert "Forecast" in whole and "sunny" in whole


@pytest.mark.parametrize("family", FAMILIES)
def test_a_reply_of_weight_zero_is_read_and_not_learned(family):
    chat, messages = ChatFormat(tokenizer_for(family)), talk("One?", "Wrong", "Again?", "Right")
    messages[1]["weight"] = 0
    [text], [(ids, _)] = taught(chat, messages), chat._sequences(messages)
    assert "Right" in text and "Wrong" not in text and "Wrong" in chat.tokenizer.decode(ids)


def test_a_template_that_keeps_its_history_gives_one_sequence():
    counts = [
        len(list(ChatFormat(tokenizer_for(f))._sequences(talk(*TEXTS))))
        for f in ("qwen2_5", "qwen3")
    ]
    assert counts == [1, 3]


def test_a_plain_template_starts_as_the_tokenizer_does():
    from tokenizers.processors import TemplateProcessing

    tokenizer = train_tokenizer([""], 259)
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    start = [("<s>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=start)
    ids = ChatFormat(tokenizer).encode(talk("a", "b")).ids
    assert ids[0] == tokenizer.bos_token_id and ids.count(ids[0]) == 1
    assert ids == tokenizer.apply_chat_template(talk("a", "b"))["input_ids"]
