"""A user's own small data for each recipe, and runs on it that take a moment."""

import shutil

import torch
from PIL import Image

import trainlib
from trainlib.commands.main import main
from trainlib.data.files import sample_path

RECIPES = ["gpt", "chat", "scripted", "seq2seq", "tts", "voice", "flow"]
VARIETY = f"{__file__}:variety"
COLOURS = ["red", "green", "blue", "yellow", "black", "orange"]
QUICK = {"device": "cpu", "total_steps": 4, "save_every": 2, "eval_every": 2, "preview_every": 0}
BART_SIZES = {"d_model": 16, "max_position_embeddings": 64} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 2, "ffn_dim": 16}.items()
}


def variety(completions, **_):
    """A reward that even a random model's replies differ in."""
    return [sum(map(ord, text)) % 7 / 7 for text in completions]


def pictures(folder, colours=COLOURS):
    folder.mkdir(parents=True)
    for number, colour in enumerate(colours):
        Image.new("RGB", (16, 16), colour).save(folder / f"{number}.png")
        (folder / f"{number}.txt").write_text(f"all {colour}")
    return folder


def recordings(folder, digits=range(6)):
    folder.mkdir(parents=True)
    rows = ["file_name,text"]
    for number, digit in enumerate(digits):
        shutil.copyfile(sample_path(f"speech/en/digits_{digit}.ogg"), folder / f"{number}.ogg")
        rows.append(f"{number}.ogg,one {digit}")
    (folder / "metadata.csv").write_text("\n".join(rows))
    return folder


def write_shards(examples, folder, size=1000):
    rows = list(examples)
    for number, start in enumerate(range(0, len(rows), size)):
        torch.save(rows[start : start + size], folder / f"shard_{number:05d}.pt")


def shards(folder, lengths=range(4, 10)):
    folder.mkdir(parents=True)
    voice = {"speaker_emb": torch.ones(4), "text_ids": torch.arange(3)}
    write_shards([voice | {"audio_codes": torch.arange(n)} for n in lengths], folder)
    return folder


def rows(name, file, colours=COLOURS):
    pairs = [(f"one {colour} cat", f"the cat is {colour}") for colour in colours]
    forms = {
        "chat": "{} | {}",
        "dpo": '{{"prompt": "{}", "chosen": "{}", "rejected": "no cat"}}',
        "grpo": '{{"prompt": "{}", "answer": "{}"}}',
    }
    lines = [forms.get(name, '{{"text": "{}", "target": "{}"}}').format(*pair) for pair in pairs]
    file.write_text("\n".join(lines))
    return file


def data_for(name, folder):
    folder.mkdir(parents=True, exist_ok=True)
    if name in ("tts", "voice", "flow"):
        return (pictures if name == "flow" else recordings)(folder / "data")
    if name in ("chat", "dpo", "grpo", "seq2seq"):
        return rows(name, folder / ("data.txt" if name == "chat" else "data.jsonl"))
    text = sample_path("plays/king_lear.txt").read_text("utf-8")[:6000]
    (folder / "data.txt").write_text(text, "utf-8")
    return folder / "data.txt"


def with_layerdrop(folder):
    """The fields for a tiny BART that skips layers at random."""
    from transformers import BartConfig

    BartConfig(
        vocab_size=64, encoder_layerdrop=0.3, decoder_layerdrop=0.3, **BART_SIZES
    ).save_pretrained(folder)
    return {"base_model": folder, "from_config": True}


def train(name, run, **fields):
    fields = {"reward": VARIETY} | fields if name == "grpo" else fields
    return trainlib.train(name, "smoke", **QUICK | {"save_dir": run, "progress": False} | fields)


def out_for(name, folder):
    return folder / {"tts": "out.wav", "voice": "out.wav", "flow": "out.png"}.get(name, "out.txt")


def generate(name, run, out, *flags):
    """The exit status of a short `trainlib generate`."""
    brief = {"tts": ["--max_frames", 4], "voice": [], "flow": []}.get(name, ["--max_new_tokens", 4])
    words = ["generate", run, "--prompt", "one", "--out", out, "--seed", 0, *brief, *flags]
    return main([*map(str, words), "--device", "cpu"])


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def zero(file, share=1.0):
    """Damage that keeps a file's size."""
    data = file.read_bytes()
    kept = int(len(data) * (1 - share))
    file.write_bytes(data[:kept] + bytes(len(data) - kept))
