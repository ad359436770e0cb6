"""Small speech data sets, as they are published."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile

from trainlib.data.files import sample_path

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


SPLITS = {"train": range(6), "validation": [6, 7], "test": [8]}


def clip(n):
    return sample_path(f"speech/en/digits_{n}.ogg")


def said(n):
    return WORDS[n] + "."


def by(n):
    return ["ann", "bob"][n % 2]


def put(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    return file


def embedded(numbers):
    return [
        {
            "path": f"/home/publisher/{n}.ogg",
            "audio": {"bytes": clip(n).read_bytes(), "path": f"../{n}.ogg"},
            "transcription": said(n),
            "speaker_id": by(n),
        }
        for n in numbers
    ]


def parquet(file, rows, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), file, **options)
    return file


def hub_parquet(folder):
    for split, numbers in SPLITS.items():
        for shard, start in enumerate(range(0, len(numbers), 3)):
            parquet(folder / f"data/{split}-0000{shard}.parquet", embedded(numbers[start:][:3]))
    files = "".join(f"  - split: {split}\n    path: data/{split}-*\n" for split in SPLITS)
    put(folder / "README.md", f"---\nconfigs:\n- config_name: default\n  data_files:\n{files}---\n")


def common_voice(folder):
    tables = SPLITS | {"validated": range(9), "invalidated": [9], "other": [9]}
    for split, numbers in tables.items():
        rows = "".join(f"{by(n)}\t{n}.ogg\t{said(n)}\t2\t\n" for n in numbers)
        file = folder / f"{split.replace('validation', 'dev')}.tsv"
        put(file, "client_id\tpath\tsentence\tup_votes\tage\n" + rows)
    for n in range(10):
        put(folder / f"clips/{n}.ogg", clip(n).read_bytes())
    put(folder / "clip_durations.tsv", "clip\tduration[ms]\n0.ogg\t900\n")


def odd_file(kind, samples, rate):
    data = io.BytesIO()
    if kind == "gsm":
        soundfile.write(data, samples, rate, "GSM610", format="WAV")
    elif kind == "inverted":
        hiss = np.random.default_rng(0).normal(0, 1e-3, len(samples))
        soundfile.write(data, np.stack([samples, hiss - samples], 1), rate, format="WAV")
    else:
        soundfile.write(data, samples, rate, format="FLAC")
        header = data.getbuffer()  # a stream's has no count of samples, and no checksum
        header[21], header[22:42] = header[21] & 0xF0, bytes(20)
    return data.getvalue()


def tone(hertz, rate, seconds=1.0):
    return 0.3 * np.sin(2 * np.pi * hertz * np.arange(int(rate * seconds)) / rate)
