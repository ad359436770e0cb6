"""Make data_samples/clothes, and train its classifier, from Fashion-MNIST's four files.

On Debian, `apt-get install dataset-fashion-mnist` puts those in /usr/share/datasets/fashion-mnist.
"""

import argparse
import gzip
from pathlib import Path

import datasets
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor

from trainlib.families.flow.clothes import GARMENTS, SIDE, TINTS, caption_of, tint_of, tinted
from trainlib.families.flow.clothes_judge import new_classifier
from trainlib.families.flow.pictures import to_image

CLOTHES = Path(__file__).resolve().parents[1] / "data_samples" / "clothes"
TRAIN, HELD = 600, 80  # photographs of each garment, in `train` and in each of the other parts


def read(folder: Path, split: str) -> Tensor:
    """Bytes (photographs of a garment, garments, 28, 28), in the published order."""

    def values(name: str, header: int) -> Tensor:
        with gzip.open(folder / f"{split}-{name}-ubyte.gz") as file:
            return torch.tensor(np.frombuffer(file.read(), np.uint8, offset=header))

    pictures = values("images-idx3", 16).view(-1, SIDE, SIDE)
    labels = values("labels-idx1", 8)
    return torch.stack([pictures[labels == garment] for garment in range(len(GARMENTS))], 1)


def write_sheet(photographs: Tensor, part: str) -> None:
    sheet = photographs.reshape(-1, 100, SIDE, SIDE).transpose(1, 2).reshape(-1, 100 * SIDE)
    Image.fromarray(sheet.numpy()).save(CLOTHES / f"{part}.webp", lossless=True, method=6)


def train_classifier(photographs: Tensor, updates: int = 2500) -> None:
    torch.manual_seed(0)
    model = new_classifier().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, updates)
    garments = torch.arange(len(GARMENTS)).repeat(2 * len(TINTS))
    for _ in range(updates):
        grey = photographs[torch.randint(len(photographs), garments.shape), garments]
        pictures = torch.cat(list(map(tinted, grey.chunk(len(TINTS)), TINTS)))
        optimizer.zero_grad()
        F.cross_entropy(model(pictures / 255), garments).backward()
        optimizer.step()
        schedule.step()
    halves = {name: weight.half().contiguous() for name, weight in model.state_dict().items()}
    save_file(halves, CLOTHES / "classifier.safetensors")


def write_all(photographs: Tensor, file: Path) -> None:
    """Every training photograph, in the tints of the sample's `train`."""
    rows = {"image": [], "text": []}
    for number, garments in enumerate(photographs):
        for garment, grey in enumerate(garments):
            tint = tint_of("train", garment, number)
            rows["image"].append(datasets.Image().encode_example(to_image(tinted(grey, tint))))
            rows["text"].append(caption_of(garment, tint))
    datasets.Dataset.from_dict(rows).cast_column("image", datasets.Image()).to_parquet(file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="that holds train-images-idx3-ubyte.gz")
    parser.add_argument("--all", type=Path, help="only write all 60,000 to this parquet file")
    args = parser.parse_args()
    train = read(args.folder, "train")
    if args.all:
        write_all(train, args.all)
    else:
        CLOTHES.mkdir(exist_ok=True)
        write_sheet(train[:TRAIN], "train")
        write_sheet(train[TRAIN : TRAIN + HELD], "tuning")
        write_sheet(read(args.folder, "t10k")[:HELD], "test")
        train_classifier(train[TRAIN + HELD :])
