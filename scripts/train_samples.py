"""Train the models in data_samples/trained with their lessons' `cpu` presets."""

import argparse
import shutil
from pathlib import Path

import trainlib

TRAINED = Path(__file__).resolve().parents[1] / "data_samples" / "trained"
CREDITS = {
    "gpt": "It was trained on the plays of William Shakespeare, which are in the public domain, "
    "and is under the project's licence, Apache-2.0.",
    "voice": "It was trained on Allison Smith's recordings in the Asterisk core sounds, and like "
    "them is under CC-BY-SA-3.0. The pronouncing dictionary is Carnegie Mellon University's, under "
    "the licence in `cmudict-licence.txt`. `speak.py` is under Apache-2.0.",
    "flow": "It was trained on photographs from Fashion-MNIST, by Zalando Research, which are "
    "under the MIT licence. The model is under the project's licence, Apache-2.0.",
}
SAMPLES = {"flow": {"sample_set": "clothes"}}
LEFT_OUT = shutil.ignore_patterns("trainlib-files.json", "*.fp16.safetensors")


def train(recipe: str, runs: Path) -> None:
    run = runs / f"{recipe}-cpu"
    trainlib.train(recipe, "cpu", device="cpu", save_dir=run, **SAMPLES.get(recipe, {}))
    export = trainlib.export(run, dtype="fp16", device="cpu")
    shutil.rmtree(TRAINED / recipe, ignore_errors=True)
    shutil.copytree(export, TRAINED / recipe, ignore=LEFT_OUT)
    with (TRAINED / recipe / "README.md").open("a", encoding="utf-8") as card:
        card.write(f"\n## Licence\n\n{CREDITS[recipe]}\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, help="a folder for the runs; a stopped one continues")
    parser.add_argument("--only", choices=CREDITS)
    args = parser.parse_args()
    for name in [args.only] if args.only else CREDITS:
        train(name, args.runs)
