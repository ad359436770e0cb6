"""A damaged or hostile file gets a quick error that names it."""

import json
import re
import shutil
import subprocess
import sys

import pyarrow as pa
import pytest
import small
from processes import PYTHON
from pyarrow import ipc, parquet

from trainlib.commands.main import main
from trainlib.recipes.catalog import find_recipe

ALIASES = "&a0 [x, x]"
for level in range(1, 10):
    ALIASES = f"&a{level} [{ALIASES}{f', *a{level - 1}' * 9}]"
PREVIEW = ["preview", "gpt", "--preset", "smoke"]


def run(*words):
    return main(list(map(str, words)))


def edit(file, change):
    record = json.loads(file.read_text("utf-8"))
    change(record)
    file.write_text(json.dumps(record))


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on memory")
def test_small_files_that_stand_for_gigabytes_are_refused_quickly(tmp_path):
    huge = pa.DictionaryArray.from_arrays([0] * 20_000, ["some words " * 1_700_000])
    table = pa.table({"text": huge})
    parquet.write_table(table, tmp_path / "a.parquet", compression="zstd", store_schema=False)
    options = ipc.IpcWriteOptions(compression="zstd")
    with ipc.new_stream(tmp_path / "a.arrow", table.schema, options=options) as writer:
        writer.write_table(table)
    (tmp_path / "a.yaml").write_text(f"lr: {ALIASES}")
    (tmp_path / "set").mkdir()
    (tmp_path / "set/README.md").write_text(f"---\nconfigs:\n- config_name: {ALIASES}\n---\n")
    jobs = [["--data_path", name] for name in ("a.parquet", "a.arrow", "set")]
    program = (
        "import resource; resource.setrlimit(resource.RLIMIT_DATA, (3 * 10**9,) * 2)\n"
        "from trainlib.commands.main import main\n"
        f"for job in {[*jobs, ['--config', 'a.yaml']]}: assert main({PREVIEW} + job) == 2"
    )
    done = subprocess.run(
        [PYTHON, "-c", program], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr[-500:]
    assert done.stderr.count("unpacks to over") == done.stderr.count("aliases stand for") == 2


def test_ordinary_aliases_and_repeated_values_are_read(tmp_path):
    rows = {"text": [f"Line {n} of a plain text." for n in range(400)], "source": ["a" * 999] * 400}
    (tmp_path / "set").mkdir()
    parquet.write_table(pa.table(rows), tmp_path / "set/a.parquet")
    (tmp_path / "set/README.md").write_text(
        "---\nconfigs:\n- {config_name: no, data_files: &files a.parquet}\n"
        "- {config_name: b, default: true, data_files: *files}\n---\n"
    )
    (tmp_path / "a.yaml").write_text("lr: &rate 1e-3\nmin_lr: *rate")
    words = [*PREVIEW, "--data_path", tmp_path / "set", "--config", tmp_path / "a.yaml"]
    assert run(*words) == run(*words, "--data_config", "no") == 0


@pytest.mark.parametrize(
    "text", ["lr: !!int x", "lr: !!bool x", "lr: &a [*a]", "format_version: 3\nconfig: {}"]
)
def test_bad_settings_name_their_file(tmp_path, capsys, text):
    (tmp_path / "mine.yaml").write_text(text)
    assert run(*PREVIEW, "--config", tmp_path / "mine.yaml") == 2
    assert "mine.yaml" in capsys.readouterr().err


def test_bad_columns_name_the_cause(tmp_path, capsys):
    late = pa.array([10**12], pa.timestamp("s"))
    parquet.write_table(pa.table({"text": late}), tmp_path / "late.parquet")
    assert run(*PREVIEW, "--data_path", tmp_path / "late.parquet") == 2
    assert re.search(r"late\.parquet.*out of range", capsys.readouterr().err)
    (tmp_path / "bare.csv").write_text("one,two\nthree,four\n")
    assert run(*PREVIEW, "--data_path", tmp_path / "bare.csv", "--text_column", "²") == 2
    assert "needs a header row with the columns ²" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["gpt"])
@pytest.mark.parametrize("file", ["summary.json", "config.json", "export/trainlib.json"])
@pytest.mark.parametrize("text", ["[]", '{"format_version": 3, "recipe": "gpt", "config": 5}'])
def test_a_damaged_record_is_named(own, tmp_path, capsys, file, text):
    data, folder = own
    (folder / file).write_text("[]" if file == "summary.json" else text)
    if file.startswith("export"):
        folder = (folder / "export").rename(tmp_path / "lone")
    for words in (["eval", folder, "--data_path", data], ["compare", folder, folder]):
        assert run(*words) == 2
        assert file.removeprefix("export/") in capsys.readouterr().err


@pytest.mark.parametrize("name", ["gpt"])
def test_an_unknown_setting_and_an_empty_record_of_prompts_are_named(own, tmp_path, capsys):
    data, folder = own
    lone = shutil.copytree(folder / "export", tmp_path / "lone")
    for source, file in ((lone, "trainlib.json"), (folder, "config.json")):
        edit(source / file, lambda record: record["config"].update(colour="red"))
        assert run("eval", source, "--data_path", data) == 2
        assert re.search(f"{file}.*colour", capsys.readouterr().err)
    for file, text in {"q.txt": "one", "a.txt": "two\n", ".a.txt.prompts.json": "{}"}.items():
        (tmp_path / file).write_text(text)
    whole = shutil.copytree(folder / "export", tmp_path / "whole")
    assert run("generate", whole, "--prompts", tmp_path / "q.txt", "--out", tmp_path / "a.txt") == 2
    assert ".a.txt.prompts.json" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["gpt"])
def test_a_cache_folder_that_a_record_names_is_never_made(own, tmp_path):
    data, folder = own
    theirs = tmp_path / "theirs"
    lone = shutil.copytree(folder / "export", tmp_path / "lone")
    for file in (folder / "config.json", lone / "trainlib.json"):
        edit(file, lambda record: record["config"].update(cache_dir=str(theirs)))
    edit(folder / "config.json", lambda record: record["given"].append("cache_dir"))
    copy = shutil.copy(folder / "config.json", tmp_path)
    for words in [
        ["eval", folder],
        ["eval", folder, "--checkpoint", "base"],
        ["eval", lone, "--data_path", data],
        ["export", folder, "--checkpoint", 2],
        ["train", "gpt", "--config", folder, "--save_dir", tmp_path / "a"],
        ["train", "gpt", "--config", copy, "--save_dir", tmp_path / "b"],
        ["train", "gpt", "--resume", folder, "--save_dir", tmp_path / "c", "--total_steps", 5],
    ]:
        assert run(*words) == 0 and not theirs.exists(), words


@pytest.mark.parametrize("name", small.RECIPES)
def test_eval_takes_every_flag_that_its_errors_name(name, trained, tmp_path, capsys):
    files = {
        "lines.txt": b"one red cat\none blue cat\n",
        "latin.txt": b"caf\xe9 | caf\xe9\n",
        "columns.csv": b"a,b\none,two\n",
        "long.jsonl": json.dumps({"prompt": "one cat " * 3000, "completion": "red"}).encode(),
        "empty.jsonl": b"",
    }
    folder = trained(name)[1]
    settings = {key for key in find_recipe(name).config_class.options() if "_" in key}
    named = set()
    for file, data in files.items():
        (tmp_path / file).write_bytes(data)
        if run("eval", folder, "--data_path", tmp_path / file) == 2:
            named |= settings & set(re.findall(r"\w+", capsys.readouterr().err))
    assert named
    for flag in named:
        run("eval", folder, "--data_path", tmp_path / "empty.jsonl", f"--{flag}", "x")
        assert not re.search("no (flag|setting)", capsys.readouterr().err), flag


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("Story {} is short.\n<|endoftext|>", ["--document_separator", "<|endoftext|>"]),
        ('{{"text": "Story {} is short."}}', ["--data_format", "json"]),
    ],
)
def test_text_that_is_not_plain_is_refused_until_the_user_says(tmp_path, capsys, line, remedy):
    (tmp_path / "a.txt").write_text("\n".join(map(line.format, range(400))))
    words = [*PREVIEW, "--data_path", tmp_path / "a.txt"]
    assert run(*words) == 2 and remedy[0][2:] in capsys.readouterr().err
    assert run(*words, *remedy) == run(*words, "--data_format", "text") == 0
