"""A card states what was really used, and a user's names are text in it."""

import shutil
import sys

import pytest
from markdown_it import MarkdownIt
from run_folders import card
from small import train

import trainlib


@pytest.mark.parametrize(
    ("name", "from_base", "field", "asked", "true"),
    [
        ("gpt", False, "min_lr", 0.5, "0.003"),
        ("gpt", False, "snoo_lr", 0.3, None),
        ("chat", False, "max_seq_len", 9999, "2048"),
        ("seq2seq", True, "layerdrop", 0.2, None),
        ("tts", False, "max_joined_words", 3, None),
        ("flow", True, "unet_channels", [64], "[32]"),
        ("flow", True, "vae_steps", 7, None),
        ("flow", False, "lora_rank", 4, None),
    ],
)
def test_an_overruled_setting_gets_a_notice_and_a_true_card(
    trained, tmp_path, capsys, name, from_base, field, asked, true
):
    data, base = trained(name)
    train(name, tmp_path, data_path=data, base_model=base if from_base else None, **{field: asked})
    [said] = [line for line in capsys.readouterr().out.splitlines() if f"note: {field} " in line]
    assert ("becomes" if true else "has no effect") in said
    trainlib.export(tmp_path, device="cpu")
    stated = [line.split(": ")[1] for line in card(tmp_path).splitlines() if f" {field}: " in line]
    assert stated == ([true] if true else [])


def test_a_card_has_the_sizes_of_the_base_and_not_of_the_preset(trained, tmp_path, capsys):
    data, _ = trained("gpt")
    train("gpt", tmp_path / "a", data_path=data, embed_dim=48)
    train("gpt", tmp_path / "b", data_path=data, base_model=tmp_path / "a")
    assert "embed_dim: 48" in card(tmp_path / "b") and "embed_dim" not in capsys.readouterr().out


@pytest.mark.skipif(sys.platform == "win32", reason="no such file name there")
@pytest.mark.parametrize("stem", ["a`<img src=x>`b", "``\n\n<img src=x>", "[a](b) *c*"])
def test_a_files_name_is_text_in_the_card(trained, tmp_path, stem):
    data = shutil.copy(trained("gpt")[0], tmp_path / f"{stem}.txt")
    train("gpt", tmp_path / "run", data_path=data, val_path=data, total_steps=1)
    page = MarkdownIt().render(card(tmp_path / "run"))
    shown = " ".join(stem.splitlines()).replace("<", "&lt;").replace(">", "&gt;")
    assert "<img" not in page and page.count(f"<code>{shown}.txt</code>") == 2
