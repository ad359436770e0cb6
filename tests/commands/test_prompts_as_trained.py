"""`generate --prompts` asks a model as training did, in each layout that `train` reads."""

import json

import pytest
import small
from chats import TOOLS, talk
from tables import as_bytes

import trainlib
from trainlib.core.errors import UserError
from trainlib.recipes.chat import ChatRecipe
from trainlib.recipes.tuning import Replier

ALPACA = {"instruction": "Add.", "input": "2", "context": "3", "system": "Be kind."}
ALPACA |= {"history": [["Hi", "Yo"]], "output": "5", "text": "Add. 2 3 5"}
SHAREGPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]
NAMED = {"text_column": "q", "target_column": "a"}
NUMBERED = {"text_column": "2", "target_column": "1"}


def write(file, rows):
    file.write_bytes(rows.encode() if isinstance(rows, str) else as_bytes(file.suffix, rows))
    return file


@pytest.fixture
def asked(monkeypatch):
    """The tokens of each prompt that a chat model is given."""
    seen, replies = [], Replier.replies

    def noting(self, prompts, *rest):
        seen.extend(prompts)
        return replies(self, prompts, *rest)

    monkeypatch.setattr(Replier, "replies", noting)
    return seen


@pytest.mark.parametrize(
    ("name", "rows", "fields"),
    [
        ("a.jsonl", [ALPACA], {}),
        ("a.parquet", [ALPACA], {}),
        ("a.txt", "What is it? | A cat\n", {}),
        ("a.jsonl", [{"messages": talk("a", "b", "c", "d"), "tools": TOOLS}], {}),
        ("a.json", [{"conversations": SHAREGPT, "system": "Be kind."}], {}),
        ("a.jsonl", [{"prompt": talk("a", "b", "c"), "completion": talk("", "d")[1:]}], {}),
        ("a.csv", [{"prompt": "unused", "q": "Hi", "a": "Yo", "system": "Be kind."}], NAMED),
        ("a.csv", [{"chosen": json.dumps(SHAREGPT)}], {"text_column": "chosen"}),
        ("a.csv", [{"q": "Hi", "context": "Rain", "a": "Yo"}], NAMED),
        ("a.jsonl", [{"messages": talk("a", "b", "c"), "chosen": "d", "rejected": "e"}], {}),
        ("a.csv", "Yo,Hi\n", NUMBERED),
        ("a.txt", "Yo\tHi, you\n", NUMBERED),
        ("a.txt", json.dumps(ALPACA), {"data_format": "json"}),
    ],
)
def test_chat_is_asked_with_the_tokens_of_training(tmp_path, asked, name, rows, fields):
    file, run = write(tmp_path / name, rows), tmp_path / "run"
    small.train("chat", run, data_path=file, val_path=file, total_steps=1, **fields)
    prompt, _ = ChatRecipe.load(run, device="cpu").data()[0].last_exchange(0)
    trainlib.generate(run, prompts=file, max_new_tokens=1, device="cpu")
    assert asked == [prompt]


def test_chat_needs_no_replies_and_plain_lines_stay_whole(trained, tmp_path, asked):
    def ask(name, rows, **options):
        asked.clear()
        file = write(tmp_path / name, rows)
        trainlib.generate(trained("chat")[1], prompts=file, max_new_tokens=1, **options)
        return [chat.tokenizer.decode(ids) for ids in asked]

    chat = ChatRecipe.load(trained("chat")[1], device="cpu").chat
    unanswered = {name: cell for name, cell in ALPACA.items() if name != "output"}
    assert ask("a.jsonl", [unanswered], system="Be rude.") == ask("b.jsonl", [ALPACA])
    assert ask("a.jsonl", [{"messages": talk("Hi")}]) == ask("a.txt", "Hi")
    assert ask("a.jsonl", [{"prompt": "Hi"}], system="No.") == ask("a.txt", "Hi", system="No.")
    assert ask("a.csv", [{"mine": "Hi"}], text_column="mine") == ask("a.csv", [{"text": "Hi"}])
    assert ask("a.txt", "Hi", system="")[0].startswith("<|system|><|end|>")
    assert "ls | wc" in ask("a.txt", "Explain ls | wc\nHello\n")[0]
    with pytest.raises(UserError, match="line 1: history"):
        ask("a.jsonl", [ALPACA | {"history": 5}])


def test_results_are_not_kept_for_another_history(trained, tmp_path):
    job = {"out": tmp_path / "out.txt", "max_new_tokens": 1}
    trainlib.generate(trained("chat")[1], prompts=write(tmp_path / "a.jsonl", [ALPACA]), **job)
    other = write(tmp_path / "a.jsonl", [ALPACA | {"history": []}])
    with pytest.raises(UserError, match="holds something other"):
        trainlib.generate(trained("chat")[1], prompts=other, **job)


def prompts_read(run, file):
    out = file.with_suffix(".out.jsonl")
    trainlib.generate(run, prompts=file, out=out, max_new_tokens=1, device="cpu")
    return [json.loads(line)["prompt"] for line in out.read_text().splitlines()]


@pytest.mark.parametrize(
    ("name", "rows", "fields"),
    [
        ("a.jsonl", [{"text": "Hi, you", "target": "Yo", "prompt": "unused"}], {}),
        (
            "a.jsonl",
            [{"t": {"en": "Hi, you", "de": "Yo"}}],
            {"text_column": "t.en", "target_column": "t.de"},
        ),
        ("a.txt", "Hi, you\tYo!\n", {}),
        ("a.csv", 'Yo,"Hi, you"\n', NUMBERED),
    ],
)
def test_seq2seq_is_given_the_text_of_each_pair(tmp_path, name, rows, fields):
    file, run = write(tmp_path / name, rows), tmp_path / "run"
    small.train("seq2seq", run, data_path=file, val_path=file, total_steps=1, **fields)
    assert prompts_read(run, file) == ["Hi, you"]
    assert prompts_read(run, write(tmp_path / "b.txt", "Well, hi\n")) == ["Well, hi"]
    assert prompts_read(run, write(tmp_path / "c.csv", [{"prompt": "Hi"}])) == ["Hi"]


def test_gpt_reads_the_column_that_it_was_trained_on(tmp_path):
    texts = [f"{n} " + "once upon a time " * 20 for n in range(12)]
    file = write(tmp_path / "a.jsonl", [{"body": text} for text in texts])
    small.train("gpt", tmp_path / "run", data_path=file, text_column="body", total_steps=1)
    assert prompts_read(tmp_path / "run", file) == [text.strip() for text in texts]
