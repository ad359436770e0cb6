"""Running text: its tokens, its windows and the stretch that is held out."""

import numpy as np
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from trainlib.core.samplers import Rows
from trainlib.core.task import IGNORE
from trainlib.data.text import pieces, tokenizer_from_text, windows_of
from trainlib.data.tokenizers import check_round_trip, encode, load_tokenizer, train_tokenizer
from trainlib.recipes.gpt import GPTConfig, GPTRecipe

AWKWARD = "3.14, кто-то {a}\n<|end|> and more"


@pytest.fixture(scope="module")
def tokenizer():
    return train_tokenizer(["to be or not to be"], 300)


def split_windows(path, tokenizer, length, **fields):
    config = GPTConfig(data_path=path, **fields)
    parts = GPTRecipe.parts(config)
    train = windows_of(parts.train, tokenizer, length, config.cache, sliding=True)
    return train, windows_of(parts.held, tokenizer, length, config.cache)


def whole(path):
    return GPTRecipe.read_files(GPTConfig(), GPTRecipe.find_held(GPTConfig(), path, ()).files)


def word_tokenizer(folder, size):
    backend = Tokenizer(models.WordLevel({f"w{n}": n for n in range(size)}, "w0"))
    backend.pre_tokenizer, backend.normalizer = pre_tokenizers.Whitespace(), normalizers.Lowercase()
    backend.save(str(folder / "words.json"))
    return load_tokenizer(folder / "words.json")


def test_a_token_id_past_16_bits_reads_back(tmp_path):
    (tmp_path / "a.txt").write_text("w5 w70000 w1")
    windows = windows_of(whole(tmp_path / "a.txt"), word_tokenizer(tmp_path, 70_001), 4, tmp_path)
    assert windows.batch(Rows(np.array([0])))["labels"].tolist() == [[70_000, 1, IGNORE, IGNORE]]


def test_text_round_trips_or_the_loss_is_reported(tmp_path, tokenizer, capsys):
    [ids] = encode(tokenizer, [AWKWARD])
    assert tokenizer.decode(ids) == AWKWARD and tokenizer.eos_token_id not in ids
    check_round_trip(tokenizer, [AWKWARD])
    assert not capsys.readouterr().out
    check_round_trip(word_tokenizer(tmp_path, 5), [AWKWARD])
    assert "loses part of the text: '3.14" in capsys.readouterr().out


def test_a_file_from_windows_gives_the_same_tokens(tmp_path, play, tokenizer):
    folder = tmp_path / "мои тексты"
    (folder / ".ipynb_checkpoints").mkdir(parents=True)
    (folder / "PLAY.TXT").write_text(play.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    for stray in (".DS_Store", "._PLAY.TXT", ".ipynb_checkpoints/PLAY.txt", "cover.png"):
        (folder / stray).write_bytes(b"\xff\x00")
    clean, saved = (
        split_windows(path, tokenizer, 16, cache_dir=tmp_path / name)
        for path, name in ((play, "a"), (folder, "b"))
    )
    for one, other in zip(clean, saved, strict=True):
        assert np.array_equal(one.tokens, other.tokens) and one.text_bytes == other.text_bytes


def test_the_cache_is_reused_until_the_text_changes(tmp_path, tokenizer):
    files = []
    for text in ("to be", "to be", "or no"):
        (tmp_path / "a.txt").write_text(text)
        files.append(windows_of(whole(tmp_path / "a.txt"), tokenizer, 4, tmp_path).tokens.filename)
    assert files[0] == files[1] != files[2]


@pytest.mark.parametrize("split_seed", [0, 1, 7])
def test_the_two_sides_of_a_split_make_up_the_text(play, split_seed):
    parts = GPTRecipe.parts(GPTConfig(data_path=play, val_share=0.1, split_seed=split_seed))
    held_text = "".join(pieces(parts.held))
    assert len(held_text) == 2000
    assert play.read_text("utf-8").replace(held_text, "") == "".join(pieces(parts.train))


def test_held_out_ids_of_a_bin_file_are_never_trained_on(tmp_path, tokenizer):
    np.arange(250, dtype="<u2").tofile(tmp_path / "ids.BIN")
    train, held = split_windows(tmp_path / "ids.BIN", tokenizer, 8, val_share=0.1, split_seed=3)
    seen = set(train.batch(Rows(np.arange(len(train)), epoch=2))["inputs"].flatten().tolist())
    assert isinstance(train.tokens, np.memmap)
    assert held.size == 25 and not seen & set(held.tokens.tolist()) and len(seen) >= 224


def test_a_large_text_teaches_its_tokenizer_from_an_even_sample(tmp_path, monkeypatch):
    file = tmp_path / "large.txt"
    file.write_text("early words\n" * 50_000 + "later phrases\n" * 50_000)
    monkeypatch.setattr("trainlib.data.text._TOKENIZER_SAMPLE", 200_000)
    monkeypatch.setattr("trainlib.data.text.train_tokenizer", lambda texts, size: "".join(texts))
    seen = tokenizer_from_text(whole(file), 300)
    assert len(seen) < 250_000 and "early" in seen and "later" in seen
