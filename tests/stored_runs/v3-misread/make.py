"""How misread.tar.xz was made, with release 0.3 (commit 346ea5d) and ../v3 on the path:

    python make.py OUT_FOLDER

Each case is a short run, without its export, on data that the release misread. Its expected.json
has the settings, what the run held out, and its summary.
"""

import json
import os
import runpy
import shutil
import sys
import tarfile
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

import trainlib

V3 = runpy.run_path(str(Path(__file__).parents[1] / "v3/make.py"))
TINY = {
    "gpt": {"vocab_size": 270, "embed_dim": 8, "ffn_dim": 8, "n_experts": 1, "max_seq_len": 16},
    "seq2seq": {"new_tokens": 60},
    "chat": {},
    "flow": {},
}


def write(name, rows):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def talks(numbers, **more):
    return [{"prompt": f"ask {n}", "completion": f"say {n}"} | more for n in numbers]


def merged():
    for n, name in enumerate(["en_train", "en_validation", "en_test", "extra"]):
        write(f"data/{name}.jsonl", talks(range(10 * n, 10 * n + 10)))
    return "chat", {"data_path": "data"}


def split_column():
    rows = talks(range(20), split="train") + talks(range(20, 30), split="validation")
    write("data.jsonl", rows + talks(range(30, 40), split="test"))
    return "seq2seq", {
        "data_path": "data.jsonl",
        "text_column": "prompt",
        "target_column": "completion",
    }


def overlap():
    write("train.jsonl", talks(range(30)))
    write("val.jsonl", talks(range(20, 40)))
    return "chat", {"data_path": "train.jsonl", "val_path": "val.jsonl"}


def rejected():
    write("data.jsonl", [row | {"label": n % 4 > 0} for n, row in enumerate(talks(range(40)))])
    return "chat", {"data_path": "data.jsonl"}


def context():
    rows = [{"question": f"ask {n}", "context": "a text", "answer": f"say {n}"} for n in range(40)]
    write("data.jsonl", rows)
    return "chat", {"data_path": "data.jsonl", "text_column": "question", "target_column": "answer"}


def readme():
    Path("data").mkdir()
    for name in ("README.md", "a.txt", "b.txt"):
        Path("data", name).write_text("".join(f"Line {n} of {name}.\n" for n in range(40)))
    return "gpt", {"data_path": "data"}


def captions():
    Path("data").mkdir()
    rows = []
    for n in range(40):
        Image.new("RGB", (16, 16), (6 * (n // 2), 0, 0)).save(f"data/{n // 2}.png")
        rows.append({"file_name": f"{n // 2}.png", "text": f"ask {n}"})
    write("data/metadata.jsonl", rows)
    fields = V3["flow"]()[0]  # for its tiny UNet
    shutil.rmtree("pictures")
    return "flow", fields | {"data_path": "data", "vae_steps": 1}


def run(make):
    recipe, fields = make()
    fields |= TINY[recipe] | {"val_share": 0.2, "device": "cpu", "progress": False}
    summary = trainlib.train(recipe, "smoke", save_dir="run", total_steps=1, **fields)
    trainlib.evaluate("run", device="cpu", out=Path(os.environ["TRAINLIB_CACHE"], "rows.jsonl"))
    rows = Path(os.environ["TRAINLIB_CACHE"], "rows.jsonl").read_text("utf-8").splitlines()
    held_out = [json.loads(row)["input"] for row in rows]
    found = {"recipe": recipe, "fields": fields, "held_out": held_out, "summary": summary}
    shutil.rmtree("run/export")
    Path("expected.json").write_text(json.dumps(found, indent=1))


if __name__ == "__main__":
    out = Path(sys.argv[1], "misread.tar.xz").resolve()
    with TemporaryDirectory() as scratch, tarfile.open(out, "w:xz") as archive:
        os.environ["TRAINLIB_CACHE"] = f"{scratch}/cache"
        for make in (merged, split_column, overlap, rejected, context, readme, captions):
            (root := Path(scratch, make.__name__).resolve()).mkdir()
            with chdir(root):
                run(make)
            V3["remove_paths"](root)
            archive.add(root, root.name, filter=V3["anonymous"])
