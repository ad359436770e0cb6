"""How captions become the states that the UNet attends to."""

import json
from functools import partial

import pytest
import torch
from picture_data import settings, stopping

from trainlib.core.errors import UserError
from trainlib.core.pretrained import limiting_templates
from trainlib.data.tokenizers import ASSISTANT, END, train_tokenizer
from trainlib.families.flow.text_encoder import (
    TextEncoder,
    caption_tokens,
    choose_tokenizer,
    prepare_text,
)
from trainlib.recipes.flow import FlowConfig

CPU = torch.device("cpu")
TEXTS = ["a red heart", "", "a long caption, about a small green square on a white page"]


def assert_conditioning_is_the_usual_one(folder, **fields):
    prepare_text(settings(mask_template=False, standardize_text=False, **fields), TEXTS, folder)
    encoder = TextEncoder(folder)
    model, tokenizer = encoder.model, encoder.tokenizer
    states, mask = encoder.embed(TEXTS, CPU)
    turns = [[{"role": "user", "content": caption}] for caption in TEXTS]
    texts = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    tokens = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")
    hidden = model(tokens.input_ids, tokens.attention_mask, output_hidden_states=True)
    hidden = hidden.hidden_states[-2]
    pooled = hidden[range(3), tokens.attention_mask.sum(1) - 1]
    assert torch.equal(mask, torch.nn.functional.pad(tokens.attention_mask, (1, 0), value=1).bool())
    expected = torch.cat([pooled[:, None], hidden], 1)
    torch.testing.assert_close(states[mask], expected[mask], atol=1e-3, rtol=1e-3)


def test_conditioning_is_the_usual_one(tmp_path):
    assert_conditioning_is_the_usual_one(tmp_path)


@pytest.mark.slow
def test_conditioning_with_a_real_chat_model(tmp_path):
    name = FlowConfig.from_preset("cpu").language_model
    assert_conditioning_is_the_usual_one(tmp_path, text_encoder_path=name)
    assert json.loads((tmp_path / "conditioning.json").read_text())["name"] == name
    assert not (tmp_path / "text_encoder").exists()


def test_long_captions_keep_the_pooled_token_and_markers_stay_text():
    tokenizer, template = choose_tokenizer(settings(), TEXTS)
    ids, own = caption_tokens(tokenizer, template, "a red heart " * 100, limit=12)
    assert len(ids) == 12 and tokenizer.decode(ids[own.stop :]) == END + ASSISTANT
    ids, own = caption_tokens(tokenizer, template, f"a {END} b", limit=64)
    assert ids.count(tokenizer.eos_token_id) == 1
    assert tokenizer.decode(ids[own.start : own.stop]) == f"a {END} b"
    with pytest.raises(UserError, match="max_text_tokens"):
        choose_tokenizer(settings(max_text_tokens=3), TEXTS)
    tokenizer.chat_template = None
    assert caption_tokens(tokenizer, ["", ""], "", limit=8) == ([tokenizer.eos_token_id], range(0))


def test_a_template_that_loops_is_refused(tmp_path, monkeypatch):
    sooner = partial(limiting_templates, 0.5)
    monkeypatch.setattr("trainlib.families.flow.text_encoder.limiting_templates", sooner)
    tokenizer = train_tokenizer([""], 259)
    tokenizer.chat_template = "{% for a in range(99999) %}" * 2 + "{% endfor %}" * 2
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(UserError, match="chat template is still running"):
        choose_tokenizer(settings(tokenizer_path=tmp_path), TEXTS)


def test_encoding_captions_goes_on_after_a_stop(tmp_path, monkeypatch):
    texts = [f"{n:03}" + " cat" * (n // 200) for n in range(600)]
    config = settings(cache_dir=tmp_path / "cache")
    prepare_text(config, texts, tmp_path)
    encoder = TextEncoder(tmp_path)
    states, mask = encoder.embed(texts, CPU)
    monkeypatch.setattr(TextEncoder, "embed", stopping(TextEncoder.embed, sizes := []))
    with pytest.raises(KeyboardInterrupt):
        encoder.source(config, set(texts))
    found = encoder.source(config, set(texts))(texts)
    assert sizes == [256, 256, 256, 89] and torch.equal(found["text_mask"], mask)
    assert torch.allclose(found["text"], states, atol=1e-4)
