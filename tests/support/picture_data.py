"""Small sets of pictures, and what the flow recipe reads of them."""

from io import BytesIO

import datasets
import numpy as np
import pyarrow as pa
import small
from PIL import Image
from pyarrow.parquet import write_table

from trainlib.recipes.flow import FlowConfig, FlowRecipe

COLOURS = small.COLOURS
CAPTIONS = [f"all {colour}" for colour in COLOURS]
SPLITS = {"train": COLOURS[:3], "validation": COLOURS[3:5], "test": COLOURS[5:]}


def settings(**fields):
    return FlowConfig.from_preset("smoke", **{"progress": False, "device": "cpu"} | fields)


def read(path, **fields):
    """The records of the training split, with nothing held out."""
    config = settings(data_path=path, **fields)
    return FlowRecipe.read_files(config, FlowRecipe.find_parts(config)[0].files)


def captions(records):
    return [record.text for record in records]


def both(path, **fields):
    """The captions that are trained on, and those that are held out."""
    parts = FlowRecipe.parts(settings(data_path=path, **fields))
    return [captions(parts.train), captions(parts.held)]


def png(colour, size=(16, 16)):
    Image.new("RGB", size, colour).save(file := BytesIO(), "PNG")
    return file.getvalue()


def rows(colours=COLOURS, image="image", text="text"):
    return [{image: {"bytes": png(c), "path": f"{c}.png"}, text: f"all {c}"} for c in colours]


def parquet(file, some, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    write_table(pa.Table.from_pylist(some), file, **options)
    return file


def dataset(colours=COLOURS):
    return datasets.Dataset.from_list(rows(colours)).cast_column("image", datasets.Image())


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def bare(folder, colours=COLOURS):
    return put(folder, {f"{colour}.png": png(colour) for colour in colours})


def table(colours=COLOURS, header="file_name,text", below=""):
    return "\n".join([header, *(f"{below}{colour}.png,all {colour}" for colour in colours)])


def with_splits(folder, form):
    if form == "saved":
        splits = {name: dataset(colours) for name, colours in SPLITS.items()}
        datasets.DatasetDict(splits | {"extra": dataset(["pink"])}).save_to_disk(folder)
    if form == "latents":
        columns = {
            name: {
                "vae": np.ones((len(colours), 4, 4, 4)),
                "caption": [f"all {c}" for c in colours],
            }
            for name, colours in SPLITS.items()
        }
        splits = {name: datasets.Dataset.from_dict(some) for name, some in columns.items()}
        datasets.DatasetDict(splits).save_to_disk(folder)
    if form == "one table":
        lines = [table(colours, "", f"{name}/") for name, colours in SPLITS.items()]
        put(folder, {"metadata.csv": "file_name,text" + "".join(lines)})
    for name, colours in SPLITS.items():
        if form == "shards":
            parquet(folder / f"data/{name}-00000-of-00001.parquet", rows(colours))
        elif form == "caption files":
            small.pictures(folder / name, colours)
        elif form == "no train folder":
            small.pictures(folder / name.replace("train", "."), colours)
        elif form == "split tables":
            bare(folder / "images", colours)
            put(folder, {f"{name}.csv": table(colours, below="images/")})
        elif form in ("one table", "a table each"):
            own = {"metadata.csv": table(colours)} if form == "a table each" else {}
            put(bare(folder / name, colours), own)
    return folder


def stopping(function, sizes):
    """`function`, noting the size of its second argument, and interrupted at its second call."""

    def counted(first, items, *rest):
        sizes.append(len(items))
        if len(sizes) == 2:
            raise KeyboardInterrupt
        return function(first, items, *rest)

    return counted
