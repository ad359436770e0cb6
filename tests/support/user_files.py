"""The files that the pages of the manual take for granted, made in the working folder."""

import json
import shutil
from itertools import product
from pathlib import Path

import small
import torch

import trainlib

PAIRS = [
    (f"What is the {colour} {pet}?", f"The {pet} is {colour}, and sleeps.")
    for colour, pet in product(small.COLOURS, ["cat", "dog", "fox", "owl", "hen", "cow", "bee"])
]
CODEC = """
class Codec:
    sample_rate = 8000

    def decode(self, codes):
        return codes[0].float().repeat_interleave(80).sin()
"""


def write_common():
    lines = "".join(f"{question} | {reply}\n" for question, reply in PAIRS)
    Path("corpus").mkdir()
    for name in ("my.txt", "other.txt", "corpus/all.txt"):
        Path(name).write_text(lines * 4)
    chat, pairs = ("prompt", "completion"), ("text", "target")
    for name, columns in {"my.jsonl": chat, "test.jsonl": chat, "other.jsonl": pairs}.items():
        rows = (dict(zip(columns, pair, strict=True)) for pair in PAIRS)
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    for name in ("pairs.csv", "my.csv"):
        Path(name).write_text("text,target\n" + "".join(f'{a},"{b}"\n' for a, b in PAIRS))
    Path("questions.txt").write_text("Hello\nGoodbye\n")
    Path("settings.yaml").write_text("data_path: my.jsonl\nrank: 2\n")
    small.recordings(Path("recordings"))
    small.recordings(Path("my_voice"))
    small.pictures(Path("pictures"))


def write_distilbert():
    """transformers takes a folder of a model's name in place of the model on the Hub."""
    from transformers import DistilBertConfig, DistilBertModel, DistilBertTokenizer

    name, words = "distilbert/distilbert-base-uncased", "[PAD] [UNK] [CLS] [SEP] [MASK] good bad"
    shape = DistilBertConfig(vocab_size=7, dim=8, hidden_dim=8, n_layers=1, n_heads=1)
    DistilBertModel(shape).save_pretrained(name)
    DistilBertTokenizer({word: n for n, word in enumerate(words.split())}).save_pretrained(name)
    Path("reviews.csv").write_text("text,label\n" + "good good,1\nbad,0\n" * 10)


def write_model_file(trained):
    export = trained("scripted")[1] / "export"
    for name in ("model.pt", "tokenizer.json"):
        shutil.copyfile(export / name, name)
    Path("openai-community/gpt2").mkdir(parents=True)
    for file in export.glob("tokenizer*"):
        shutil.copy(file, "openai-community/gpt2")


def prepared_data():
    """The variables that the programs of data.md leave to the reader."""
    Path("shards").mkdir()
    row = {
        "text_ids": torch.arange(20),
        "audio_codes": torch.arange(9),
        "speaker_emb": torch.ones(4),
    }
    return {
        "torch": torch,
        "ids": row["text_ids"],
        "codes": row["audio_codes"],
        "vector": row["speaker_emb"],
        "another_row": row | {"audio_codes": torch.arange(8)},
        "a_third_row": row | {"audio_codes": torch.arange(7)},
        "latents": torch.linspace(-1, 1, 6 * 64).view(6, 4, 4, 4).tolist(),
        "captions": small.COLOURS,
    }


def write_for(page, trained, data_programs):
    """Writes what `page` needs, and gives the variables that its programs start with."""
    write_common()
    variables = prepared_data() if page in ("data.md", "tts.md", "flow.md") else {}
    if page in ("tts.md", "flow.md"):
        for program in data_programs:
            exec(program, variables)
    if page in ("README.md", "scripted.md"):
        write_model_file(trained)
    if page == "own-model.md":
        write_distilbert()
    if page == "chat.md":
        shutil.copytree(trained("gpt")[1], "runs/gpt-cpu")
    if page == "using.md":
        for name in ("mine", "a", "b"):
            shutil.copytree(trained("chat")[1], f"runs/{name}")
        shutil.copytree("runs/mine/export", "copy/of/export")
    if page == "tts.md":
        trainlib.train("tts", "smoke", data_path="shards", save_dir="RUN", **small.QUICK)
        torch.save(torch.ones(4), "voice.pt")
        Path("my_codec.py").write_text(CODEC)
    if page == "flow.md":
        export = trained("flow")[1] / "export"
        shutil.copytree(export / "vae", "my/vae")
        shutil.copytree(export / "text_encoder", "my/llm")
        for file in (export / "tokenizer").iterdir():
            shutil.copy(file, "my/llm")
    return variables
