"""How these archives were made, with release 0.3 (commit 346ea5d) on the path:

    python make.py OUT_FOLDER

A case is a folder with its data, a `finished` run, a `halfway` one that was stopped and exported,
and what each generated. expected.json has its settings and what the release measured.
"""

import json
import os
import shutil
import signal
import sys
import tarfile
import zipfile
from contextlib import chdir, suppress
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import programs
import torch
from diffusers import UNet2DConditionModel
from PIL import Image, ImageCms
from transformers import AutoModelForCausalLM, LlamaConfig, T5Config

import trainlib
from trainlib.api import find_recipe
from trainlib.core._manifest import MANIFEST, Manifest
from trainlib.core.reporting import read_log
from trainlib.data.reading import sample_path
from trainlib.data.tokenizers import train_tokenizer

STEPS = 40
COMMON = {"total_steps": STEPS, "lr": 0.01, "device": "cpu", "eval_every": 10, "progress": False}
COLOURS = ["red", "green", "blue", "yellow", "black", "orange", "white", "purple"]
PETS = list(product(COLOURS, ["cat", "dog", "fox", "owl", "hen", "cow", "bee", "elk"]))
NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve thirteen"
GREEDY = {"temperature": 0, "max_new_tokens": 12}
SMALL_GPT = {"data_path": "pets.txt", "vocab_size": 340, "embed_dim": 16, "ffn_dim": 16}


def write_rows(rows):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_text():
    lines = (f"The {pet} is {colour}, and sleeps in a barn.\n" for colour, pet in PETS)
    Path("pets.txt").write_text("".join(lines) * 3)


def gpt():
    write_text()
    return SMALL_GPT | {"lr": 0.03, "val_share": 0.1, "ema_decay": 0.5}, "The", GREEDY


def scripted():
    write_text()
    return SMALL_GPT | {"lr": 0.03, "val_share": 0.1, "n_positions": 32}, "The", GREEDY


def chat():
    """Alpaca rows, on a base in bf16 that lies outside the run."""
    rows = [
        {"instruction": "Name the colour.", "input": f"a {colour} {pet}", "output": colour}
        | ({"system": "Be brief."} if pet == "owl" else {})
        for colour, pet in PETS
    ]
    write_rows(rows)
    tokenizer = train_tokenizer((text for row in rows for text in row.values()), 300)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    ids = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    shape = LlamaConfig(vocab_size=320, num_hidden_layers=1, initializer_range=0.3, **sizes, **ids)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16).save_pretrained("base")
    tokenizer.save_pretrained("base")
    fields = {"data_path": "rows.jsonl", "base_model": "base", "val_share": 0.3, "lr": 0.03}
    return fields, "Name the colour.\n\na red cat", GREEDY


def seq2seq():
    """The targets have a line break and an indent, which its tokenizer folds."""
    write_rows({"text": f"{colour} {pet}", "target": f"{pet}\n  {colour}"} for colour, pet in PETS)
    shape = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    T5Config(vocab_size=64, decoder_start_token_id=0, **shape).save_pretrained("shape")
    sizes = {"base_model": "shape", "from_config": True, "dropout": 0}
    return {"data_path": "rows.jsonl", "val_share": 0.25, "lr": 0.03} | sizes, "red cat", {}


def write_clips(mended):
    """With `mended`, a third of the rows are marked for review, and one has a king's number."""
    Path("clips").mkdir()
    lines = ["file_name,text,speaker,review"]
    for number, word in enumerate(NUMBERS.split()):
        shutil.copyfile(sample_path(f"speech/en/digits_{number}.ogg"), f"clips/{number}.ogg")
        text = "Henry VIII" if mended and word == "thirteen" else word
        mark = "Whisper is unsure" if mended and number % 3 == 0 else ""
        lines.append(f"{number}.ogg,{text},default,{mark}")
    Path("clips/metadata.csv").write_text("\n".join(lines) + "\n")
    return {"data_path": "clips", "val_share": 0.3, "embed_dim": 16, "dropout": 0}


def tts(mended=False):
    sizes = {"ffn_dim": 32, "decoder_layers": 1, "codebook_size": 16, "speaker_dim": 4}
    return write_clips(mended) | sizes, "one", {"temperature": 0, "max_frames": 8}


def voice(mended=False):
    return write_clips(mended), "one", {}


def flow(mended=False):
    """With `mended`, the pictures have a colour profile that swaps red and green."""
    Path("pictures").mkdir()
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"gXYZ", b"rXYZ").replace(b"?XYZ", b"gXYZ")
    for colour, side in product(COLOURS, (6, 12)):
        picture = Image.new("RGB", (16, 16), "grey")
        picture.paste(colour, (2, 2, 2 + side, 2 + side))
        picture.save(f"pictures/{colour}{side}.png", icc_profile=swapped if mended else None)
        Path(f"pictures/{colour}{side}.txt").write_text(f"{colour} {side}")
    UNet2DConditionModel(
        block_out_channels=(8,),
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("UpBlock2D",),
        mid_block_type=None,
        layers_per_block=1,
        cross_attention_dim=16,
        attention_head_dim=1,
        norm_num_groups=2,
    ).save_config("unet")
    sizes = {"base_model": "unet", "from_config": True, "vae_channels": [4, 4, 4], "text_width": 16}
    fields = {"data_path": "pictures", "val_share": 0.25, "vae_steps": 40}
    return fields | sizes, "red 6", {"seed": 1}


class StopHalfway(trainlib.Reporter):
    def update(self, row, pace):
        if row["step"] == STEPS // 2:
            signal.raise_signal(signal.SIGINT)


def run_recipe(recipe, **how):
    fields, prompt, options = globals()[recipe](**how)
    fields = COMMON | {"preview_every": 0} | fields
    summary = trainlib.train(recipe, "smoke", save_dir="finished", **fields)
    kind = find_recipe(recipe)
    with suppress(trainlib.Stopped):
        config = kind.config_class.from_preset("smoke", save_dir="halfway", **fields)
        kind.train(config, [StopHalfway()])
    trainlib.export("halfway", device="cpu")
    suffix = {"tts": ".wav", "voice": ".wav", "flow": ".png"}.get(recipe, ".txt")
    found = {"recipe": recipe, "fields": fields, "prompt": prompt, "options": options}
    for run in ("finished", "halfway"):
        trainlib.generate(run, prompt, out=run + suffix, device="cpu", **options)
        found[run] = trainlib.evaluate(run, device="cpu")
    with TemporaryDirectory() as scratch:
        trainlib.evaluate("finished", device="cpu", out=f"{scratch}/rows.jsonl")
        rows = Path(scratch, "rows.jsonl").read_text("utf-8").splitlines()
        lone = shutil.copytree("finished/export", f"{scratch}/lone")
        found["export"] = trainlib.evaluate(lone, fields["data_path"], device="cpu")
    return found | {"held_out": [json.loads(row)["input"] for row in rows], "summary": summary}


def run_fit(program):
    def fit(run, reporters=()):
        task, train, val = getattr(programs, program)()
        config = trainlib.TrainConfig(save_dir=run, **COMMON)
        return trainlib.fit(task, config, train, val, reporters)

    with suppress(trainlib.Stopped):
        fit("halfway", [StopHalfway()])
    return {"program": program, "fields": COMMON, "summary": fit("finished")}


def remove_paths(root):
    """A run's config.json gets {root} for the case's folder, and other paths become relative."""
    for file in root.rglob("*.json"):
        stand_in = "{root}/" if file.parent.parent == root else ""
        text = file.read_text("utf-8").replace(f"{root}/", stand_in)
        file.write_text(text.replace(f"{os.environ['TRAINLIB_CACHE']}/", "cache/"), "utf-8")
    for file in root.rglob("model.pt"):  # TorchScript notes where each line of its source was
        with zipfile.ZipFile(file) as old:
            kept = {name: old.read(name) for name in old.namelist() if "debug_pkl" not in name}
        with zipfile.ZipFile(file, "w") as new:
            for name, content in kept.items():
                new.writestr(name, content)
    for file in sorted(root.rglob(MANIFEST), reverse=True):
        manifest = Manifest(file.parent)
        manifest.write(manifest.record["format_version"])


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main(out):
    recipes = ["gpt", "chat", "scripted", "seq2seq", "tts", "voice", "flow"]
    cases = {name: (run_recipe, {"recipe": name}) for name in recipes}
    for name in ("tts", "voice", "flow"):
        cases[f"{name}-mended"] = run_recipe, {"recipe": name, "mended": True}
    cases["fit"] = run_fit, {"program": "frozen_layer"}
    cases["fit-mended"] = run_fit, {"program": "criterion_with_a_parameter"}
    expected = {}
    with TemporaryDirectory() as scratch:
        os.environ["TRAINLIB_CACHE"] = f"{scratch}/cache"
        for name, (make, arguments) in cases.items():
            (root := Path(scratch, name).resolve()).mkdir()
            with chdir(root):
                expected[name] = make(**arguments)
                print(name, read_log("finished/eval_log.csv")["val_loss"])
            remove_paths(root)
        for name in [*recipes, "fit"]:
            # One stream, so that a file that several runs share is stored once.
            with tarfile.open(out / f"{name}.tar.xz", "w:xz") as archive:
                for root in sorted(Path(scratch).glob(f"{name}*")):
                    archive.add(root, root.name, filter=anonymous)
    (out / "expected.json").write_text(json.dumps(expected, indent=1) + "\n", "utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
