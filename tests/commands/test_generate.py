"""`trainlib generate` on a file of prompts."""

import json

import pytest
import small
from small import contents

import trainlib
from trainlib.commands.main import main
from trainlib.commands.model import Model
from trainlib.core.errors import UserError


def run(*words):
    return main(list(map(str, words)))


@pytest.mark.parametrize("name", ["tts", "voice", "flow"])
def test_a_file_of_prompts_makes_a_file_for_each(name, trained, tmp_path):
    (tmp_path / "p.txt").write_text("one\none one\none\n")
    options = {"seed": 3} | ({"max_frames": 4} if name == "tts" else {})
    job = {"prompts": tmp_path / "p.txt", "out": tmp_path / "made", **options}
    trainlib.generate(trained(name)[1], **job)
    whole, files = small.contents(tmp_path / "made"), sorted((tmp_path / "made").glob("0*"))
    model = trainlib.load(trained(name)[1])
    model.generate("one one", out=small.out_for(name, tmp_path), **options | {"seed": 4})
    assert len(files) == 3 and files[1].read_bytes() == small.out_for(name, tmp_path).read_bytes()
    files[2].unlink()
    files[0].unlink()
    trainlib.generate(trained(name)[1], **job)
    assert small.contents(tmp_path / "made") == whole


@pytest.mark.parametrize("out", ["out.txt", "out.jsonl"])
def test_a_file_of_prompts_keeps_its_order_and_continues(gpt_run, tmp_path, out, capsys):
    prompts, out = [f"{n} {'a' * (n % 7)}".strip() for n in range(150)], tmp_path / out
    (tmp_path / "p.txt").write_text("\ufeff" + "\r\n".join(prompts) + "\r\n\r\n")
    words = [
        "generate",
        gpt_run,
        "--prompts",
        tmp_path / "p.txt",
        "--out",
        out,
        "--max_new_tokens",
        6,
        "--seed",
        0,
    ]
    assert main(list(map(str, words))) == 0
    assert "150/150" in capsys.readouterr().err
    whole, lines = out.read_bytes(), out.read_text("utf-8").splitlines()
    texts = [json.loads(line)["output"] for line in lines] if out.suffix == ".jsonl" else lines
    assert all(text.startswith(prompt) for text, prompt in zip(texts, prompts, strict=True))
    out.write_bytes(whole[: len(whole) // 2 - 2])
    assert main(list(map(str, words))) == 0 and out.read_bytes() == whole
    assert "of the 150 results already" in capsys.readouterr().err
    assert main([*map(str, words), "--temperature", "0"]) == 2 and out.read_bytes() == whole
    words[5] = tmp_path / "p.txt"
    assert main(list(map(str, words))) == 2


def test_a_bad_prompt_is_named_and_can_be_mended(trained, tmp_path):
    file, job = tmp_path / "p.csv", {"out": tmp_path / "out.jsonl", "max_new_tokens": 2}
    file.write_text('id,Prompt\n1,"a, b"\n2,\n3,c\n')
    with pytest.raises(UserError, match=r"p.csv, line 3: .*something to reply to"):
        trainlib.generate(trained("chat")[1], prompts=file, **job)
    file.write_text(file.read_text().replace("2,", "2,007"))
    trainlib.generate(trained("chat")[1], prompts=file, **job)
    assert [json.loads(line)["prompt"] for line in job["out"].read_text().splitlines()] == [
        "a, b",
        "007",
        "c",
    ]


@pytest.fixture
def answers(trained, tmp_path):
    """Runs one job of four prompts into a file or a folder."""
    (tmp_path / "q.txt").write_text("one\ntwo\nthree\nfour\n")
    words = ["generate", trained("gpt")[1], "--prompts", tmp_path / "q.txt", "--seed", 0]
    return lambda out: run(*words, "--max_new_tokens", 3, "--out", out)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
@pytest.mark.parametrize("gone", [{0}, {1}, {3}, {0, 2}])
def test_a_deleted_result_is_made_again_in_its_place(answers, tmp_path, name, gone):
    out = tmp_path / name
    assert answers(out) == 0
    lines = out.read_bytes().splitlines(keepends=True)
    out.write_bytes(b"".join(line for n, line in enumerate(lines) if n not in gone))
    assert answers(out) == 0 and out.read_bytes() == b"".join(lines)


def test_corrected_results_stay(answers, tmp_path, capsys):
    out = tmp_path / "a.txt"
    assert answers(out) == 0
    one, two, three, _ = out.read_text("utf-8").splitlines()
    out.write_text(f"{one}\n{two}\n{three}\nfour", "utf-8")
    assert answers(out) == 0 and out.read_text("utf-8").splitlines()[3] == "four"
    out.write_bytes(f"\ufeff{one}\r\n{three}\r\nmended".encode())
    assert answers(out) == 0 and out.read_text("utf-8").splitlines() == [one, two, three, "mended"]
    for unclear in (f"{one}\nwhich?\n", f"{two}\n{one}\n{three}\nx\n", f"{one}\nmine"):
        out.write_text(unclear, "utf-8")
        assert answers(out) == 2 and out.read_text("utf-8") == unclear
    assert "fits no one prompt" in capsys.readouterr().err


def test_corrected_results_in_a_folder_stay(answers, tmp_path):
    (out := tmp_path / "made").mkdir()
    assert answers(out) == 0
    (out / "000003.txt").write_text("mended")
    before = contents(out)
    (out / "000002.txt").unlink()
    assert answers(out) == 0 and contents(out) == before


def test_a_stop_leaves_whole_lines_and_the_same_command_adds_the_rest(
    gpt_run, tmp_path, monkeypatch
):
    (tmp_path / "p.txt").write_text("".join(f"{n}\n" for n in range(130)))
    job = {"prompts": tmp_path / "p.txt", "out": tmp_path / "a.txt", "max_new_tokens": 1, "seed": 0}
    results = Model.results

    def stopping(self, prompts, *rest):
        if 0 not in prompts:
            raise KeyboardInterrupt
        return results(self, prompts, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Model, "results", stopping)
        trainlib.generate(gpt_run, **job)
    assert job["out"].read_bytes().count(b"\n") == 128
    trainlib.generate(gpt_run, **job)
    assert job["out"].read_text("utf-8") == trainlib.generate(gpt_run, **job | {"out": None}) + "\n"


@pytest.mark.parametrize(
    ("out", "hidden"), [("a.txt", ".a.txt.prompts.json"), ("a", "a/.prompts.json")]
)
def test_a_damaged_record_is_named(answers, tmp_path, capsys, out, hidden):
    (tmp_path / "a").mkdir()
    assert answers(tmp_path / out) == 0
    (tmp_path / hidden).write_text("{}")
    assert answers(tmp_path / out) == 2 and str(tmp_path / hidden) in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("generate --max_new_tokens many", "max_new_tokens cannot be 'many'"),
        ("generate --top_p 2", "top_p cannot be '2'"),
        ("generate --prompts missing.txt", "missing.txt"),
        ("generate --out mine.txt", "--overwrite"),
        ("chat --temperature -1", "temperature cannot be '-1'"),
    ],
)
def test_a_mistake_is_refused_before_the_model_is_loaded(
    words, message, trained, tmp_path, monkeypatch, capsys
):
    folder = trained("chat")[1]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.txt").write_text("mine")
    monkeypatch.setattr(trainlib.ChatRecipe, "open", lambda *_: pytest.fail("it was loaded"))
    assert run(*words.split(), folder) == 2 and message in capsys.readouterr().err
