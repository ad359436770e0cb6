"""Loading once, generating for many prompts, and chatting."""

import io
import shutil

import pytest
from chats import HEADER, save_base, talk, tune

import trainlib
from trainlib.commands.main import main
from trainlib.core.errors import UserError
from trainlib.data.tokenizers import train_tokenizer

TEXT = ["gpt", "scripted", "chat", "seq2seq"]


PROMPTS = ["one", "one red cat", "the cat is " * 30, "é", "a\nb", "one"]


@pytest.mark.parametrize("name", TEXT)
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_list_gets_what_each_prompt_gets_alone(name, temperature, trained, tmp_path):
    export = shutil.copytree(trained(name)[1] / "export", tmp_path / "export")
    options = {
        "temperature": temperature,
        "max_new_tokens": 70 if name == "gpt" else 10,
    }  # past its window
    first = trainlib.generate(export, PROMPTS[0], seed=5, **options)
    model = trainlib.load(export, "cpu")
    shutil.rmtree(export)
    together = model.generate(PROMPTS, seed=5, **options)
    assert together == [model.generate(p, seed=5 + n, **options) for n, p in enumerate(PROMPTS)]
    assert together[0] == first and (together[0] == together[-1]) == (not temperature)
    assert model.generate([]) == []


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.filterwarnings("error::FutureWarning")
def test_replies_that_end_at_different_times_are_batched_too(tmp_path, kind):
    save_base(tmp_path / "base", train_tokenizer([""], 259), kind, max_position_embeddings=32)
    rows = [
        {"prompt": f"Q {a}", "completion": b}
        for a, b in [("a", "x"), ("bb", "yzyz"), ("cccc", "zx")]
    ]
    tune(tmp_path, rows, full_finetune=True, total_steps=80, lr=3e-3)
    model, prompts = trainlib.load(tmp_path / "run"), [*(row["prompt"] for row in rows), "Q" * 27]
    found = model.generate(prompts, temperature=0)
    assert found[:3] == ["x", "yzyz", "zx"] and found[3] == model.generate(
        prompts[3], temperature=0
    )


def test_an_unfinished_run_loads_and_a_wrong_option_is_named(gpt_run, tmp_path):
    run = shutil.copytree(gpt_run, tmp_path / "run")
    (run / "summary.json").unlink()
    model = trainlib.load(run)
    assert model.generate("a", seed=1) == trainlib.generate(gpt_run, "a", seed=1)
    with pytest.raises(UserError, match="Did you mean temperature"):
        model.generate("a", temprature=0)
    assert trainlib.generate(gpt_run, "Z", seed=1, count=2) == "\n\n".join(
        model.generate(["Z"] * 2, seed=1)
    )


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """Knows a reply that depends on the history, and one that depends on the system prompt."""
    folder, tokenizer = tmp_path_factory.mktemp("talker"), train_tokenizer([""], 259)
    tokenizer.chat_template = HEADER
    save_base(folder / "base", tokenizer, max_position_embeddings=96)
    talks = [
        talk("Hi", "Привет", "Who?", "you"),
        talk("Who?", "nobody"),
        [{"role": "system", "content": "S"}, *talk("Who?", "sir")],
    ]
    assert (
        tune(
            folder, [{"messages": m} for m in talks], full_finetune=True, total_steps=150, lr=3e-3
        )["exact_match"]
        == 1
    )
    return folder / "run"


def test_piped_lines_make_a_conversation(talker, monkeypatch, capsys):
    monkeypatch.setattr(
        "sys.stdin", io.StringIO("Hi\nWho?\n\n/reset\nWho?\n/system S\nWho?\n/exit\nHi\n")
    )
    capsys.readouterr()
    assert main(["chat", str(talker), "--temperature", "0"]) == 0
    assert capsys.readouterr().out == "Привет\nyou\nnobody\nsir\n"


def test_a_reply_streams_whole_characters_and_an_interrupt_ends_only_it(talker):
    conversation, pieces = trainlib.load(talker).chat(temperature=0), []
    assert conversation.say("Hi", pieces.append) == "Привет" and pieces == list("Привет")

    def interrupt(piece):
        raise KeyboardInterrupt

    assert conversation.say("Who?", interrupt) == "y"
    assert conversation.messages == talk("Hi", "Привет", "Who?", "y")


def test_a_long_conversation_drops_its_oldest_turns(talker, capsys):
    model = trainlib.load(talker)
    conversation = model.chat(temperature=0, system="S", max_new_tokens=20)
    for number in range(8):
        conversation.say(f"Who? {number}")
    assert "dropping its oldest 2 messages" in capsys.readouterr().out
    kept = list(conversation.messages)
    assert 2 < len(kept) < 16 and kept[-2]["content"] == "Who? 7" and kept[0]["role"] == "user"
    assert len(model.opened.format.encode(kept, prompting=False)) <= 96
    with pytest.raises(UserError, match="Shorten it"):
        conversation.say("a" * 200)
    assert conversation.messages == kept


def test_another_recipe_points_to_generate(gpt_run, capsys):
    assert main(["chat", str(gpt_run)]) == 2 and "Use generate" in capsys.readouterr().err
