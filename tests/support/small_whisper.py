"""A tiny Whisper with random weights, whose tokens are single bytes."""

from itertools import count

import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import (
    GenerationConfig,
    WhisperConfig,
    WhisperFeatureExtractor,
    WhisperForConditionalGeneration,
    WhisperProcessor,
    WhisperTokenizer,
)

MARKERS = ["endoftext", "startoftranscript", "en", "ka", "bn", "transcribe", "notimestamps"]


def save_whisper(folder, dtype=torch.float32, multilingual=True):
    markers = [f"<|{name}|>" for name in MARKERS]
    ids = {token: n for n, token in enumerate([*sorted(ByteLevel.alphabet()), *markers])}
    tokenizer = WhisperTokenizer(vocab=ids, merges=[], additional_special_tokens=markers[1:])
    WhisperProcessor(WhisperFeatureExtractor(), tokenizer).save_pretrained(folder)
    special = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], ids[markers[0]])
    special["decoder_start_token_id"] = ids[markers[1]]
    sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in {"layers": 1, "attention_heads": 1, "ffn_dim": 8}.items()
    }
    torch.manual_seed(0)
    config = WhisperConfig(vocab_size=len(ids), d_model=8, **sizes, **special)
    model = WhisperForConditionalGeneration(config)
    model.generation_config = GenerationConfig(
        is_multilingual=multilingual,
        lang_to_id={marker: ids[marker] for marker in markers[2:5]},
        task_to_id={"transcribe": ids[markers[5]]},
        no_timestamps_token_id=ids[markers[6]],
        **special,
    )
    model.to(dtype).save_pretrained(folder)
    return folder


def dictate(listener, text):
    """Make `listener` hear `text` in each clip of its next batch, and be sure of it."""
    tokenizer, steps = listener.processor.tokenizer, count()
    ids = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]

    def forced(module, inputs, logits):
        logits = torch.zeros_like(logits)
        logits[..., ids[next(steps)]] = 30
        return logits

    listener.model.proj_out.register_forward_hook(forced)
    return listener
