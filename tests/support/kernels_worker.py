"""Trains on CUDA with a mock for the Hub's kernels, and prints those that were asked for.

kernels_worker.py FOLDER trainlib|transformers     whichever is used first
"""

import json
import sys
from pathlib import Path

import kernels
import torch

asked = []


def mock_download(repository, *args, **kwargs):
    asked.append(str(repository))
    raise FileNotFoundError  # so the plain layer is used


kernels.get_kernel = kernels.LayerRepository.load = mock_download
folder, first = Path(sys.argv[1]), sys.argv[2]
if first == "trainlib":
    import trainlib  # noqa: F401

import transformers  # noqa: E402

classifier = transformers.AutoModelForSequenceClassification.from_pretrained(folder / "distilbert")
bystander = transformers.AutoModel.from_pretrained(folder / "distilbert")

from trainlib import Supervised, TrainConfig, fit, train  # noqa: E402

rows = [{"input_ids": torch.arange(4) + n, "labels": n % 2} for n in range(8)]
quick = {"device": "cuda", "total_steps": 1, "batch_size": 4, "progress": False}
fit(Supervised(classifier), TrainConfig(save_dir=folder / "fit", **quick), rows)
bystander.cuda().train()
quick |= {"data_path": folder / "talk.txt", "base_model": folder / "base", "preview_every": 0}
train("chat", "smoke", save_dir=folder / "chat", load_in_4bit=True, **quick)
print(json.dumps(asked))
