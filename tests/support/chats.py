"""Conversations, real chat templates, and tiny bases to tune on them."""

import json
import re
from copy import deepcopy
from functools import cache
from importlib.metadata import distribution
from itertools import groupby
from pathlib import Path

import small
import torch
from tables import as_bytes
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from trainlib.core.task import IGNORE
from trainlib.data.tokenizers import train_tokenizer

TEMPLATES = Path(distribution("trl").locate_file("trl/chat_templates"))
MARKER = r"<[|｜][^<>\s]+[|｜]>|<\|\w+>|<\w+\|>|<(?:start|end)_of_turn>|\[/?INST\]"
TEXTS = [
    "What colour is the sky?",
    "Blue\n\nand wide",
    "And grass?",
    "Green",
    "Why?",
    "    y = x\n    return y",
]
TOOL = {
    "name": "weather",
    "description": "Forecast",
    "parameters": {
        "type": "object",
        "properties": {"days": {"type": "integer", "description": "Ahead"}},
    },
}
TOOLS = [{"type": "function", "function": TOOL}]
CALL = {
    "type": "function",
    "id": "abcdefghi",
    "function": {"name": "weather", "arguments": {"days": 37}},
}


HEADER = (
    "{% for m in messages %}<|{{m.role}}|>{{'Answer: ' if m.role == "
    "'assistant'}}{{m.content}}<|end|>{% endfor %}{{'<|assistant|>' if add_generation_prompt}}"
)
SKY = [{"prompt": "Sky?", "completion": "Blue"}]


def talk(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


def tokenizer_for(family):
    return deepcopy(_trained_tokenizer(family))


@cache
def _trained_tokenizer(family):
    template = (TEMPLATES / f"{family}.jinja").read_text("utf-8")
    tokenizer = train_tokenizer([*TEXTS, template] * 3, 600)
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer.add_tokens(sorted(set(re.findall(MARKER, template))), special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"] * ("think>" in template))
    tokenizer.chat_template = template
    return tokenizer


def byte_tokenizer(template=None):
    tokenizer = train_tokenizer([""], 259)
    tokenizer.chat_template = template
    return tokenizer


def replies_in(sequence):
    """The places of each stretch of targets."""
    stretches = groupby(range(len(sequence.ids)), lambda n: sequence.labels[n] != IGNORE)
    return [list(places) for is_target, places in stretches if is_target]


def save_base(folder, tokenizer, kind="llama", **sizes):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "initializer_range": 0.2,
        "eos_token_id": tokenizer.eos_token_id,
    } | sizes
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(kind, vocab_size=len(tokenizer), **sizes)
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


def tune(folder, rows, name="run", **fields):
    (folder / "a.jsonl").write_bytes(as_bytes(".jsonl", rows))
    paths = {
        "data_path": folder / "a.jsonl",
        "val_path": folder / "a.jsonl",
        "base_model": folder / "base",
    }
    return small.train(
        "chat", folder / name, **paths | {"save_every": 0, "eval_every": 1000} | fields
    )


def ask_transformers(export, messages, **options):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(export),
        AutoTokenizer.from_pretrained(export),
    )
    given = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt", **options
    )
    ids = model.generate(**given, max_new_tokens=40, do_sample=False)
    return tokenizer.decode(ids[0, given["input_ids"].size(1) :])


def jsonl(*conversations):
    return "".join(json.dumps({"messages": messages}) + "\n" for messages in conversations)


def adapted_twin(base, run):
    """The base under peft, with the run's adapters, ready to train."""
    from peft import PeftModel

    model = AutoModelForCausalLM.from_pretrained(base)
    return PeftModel.from_pretrained(
        model, run / "export/adapter", is_trainable=True, torch_device="cpu"
    )


def forget_tuning_in_reference(twin):
    """TRL takes a copy of the adapters that it is given as its reference, and we take the base."""
    for name, weight in twin.named_parameters():
        if "lora_B.ref" in name:
            weight.data.zero_()


def assert_same_gradients(ours, twin):
    theirs = dict(twin.named_parameters())
    trained = {name: weight for name, weight in ours.named_parameters() if weight.requires_grad}
    largest = max(weight.grad.abs().max() for weight in trained.values())
    assert largest > 1e-3
    for name, weight in trained.items():
        other = theirs[f"base_model.model.{name.replace('.adapter.', '.')}.default.weight"]
        assert (weight.grad - other.grad).abs().max() < 1e-3 * largest, name
