"""Pairs of texts, and tiny seq2seq runs on them."""

import json

from trainlib.core.reporting import read_log
from trainlib.recipes.seq2seq import Seq2SeqConfig, Seq2SeqRecipe

PAIRS = [
    ("new table", "новая таблица"),
    ("new row", "новая строка"),
    ("delete row", "удалить строку"),
    ("delete table", "удалить таблицу"),
    ("agent", "007"),
    ("nothing", "None"),
    ("first of march", "2024-03-01"),
    ("delete the row and the table", "удалить строку и таблицу"),
]


def write_pairs(path, pairs):
    lines = (json.dumps({"text": text, "target": target}) + "\n" for text, target in pairs)
    path.write_text("".join(lines), encoding="utf-8")
    return path


def train(run, kind=Seq2SeqRecipe, **fields):
    settings = {"save_dir": run, "device": "cpu", "total_steps": 3, "progress": False}
    settings |= {"preview_every": 0, "eval_every": 1000}
    return kind.train(Seq2SeqConfig.from_preset("smoke", **settings | fields))


def losses(run):
    return read_log(run / "train_log.csv")["batch_loss"]


def starting_point(folder, **fields):
    config = Seq2SeqConfig.from_preset("smoke", save_dir=folder, **fields)
    (folder / "assets").mkdir(parents=True)
    Seq2SeqRecipe.prepare(config, Seq2SeqRecipe.parts(config), folder / "assets")
    recipe = Seq2SeqRecipe(config, folder / "assets")
    recipe.initialize()
    return recipe


def read_pairs(path, **fields):
    """All usable records at `path`."""
    config = Seq2SeqConfig(data_path=path, **fields)
    return Seq2SeqRecipe.read_files(config, Seq2SeqRecipe.find_parts(config)[0].files)
