"""GGUF files, and exports as llama.cpp and transformers 4.57 read them."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, Request, build_opener

import gguf
import pytest
import small
import torch
from chats import HEADER, SKY, TOOLS, save_base, tune
from safetensors.torch import load_file
from tokenizers import AddedToken, Regex, pre_tokenizers, processors
from transformers import AutoModelForCausalLM, AutoTokenizer

import trainlib
from trainlib.commands.gguf import _RULES
from trainlib.core.errors import UserError
from trainlib.data.tokenizers import train_tokenizer

AWKWARD = "It's  3.14159 or 2024\n\n\tкто-то 删除 🙂 I'LL   x=y;\r\n  end "


def test_a_gguf_file_has_every_weight_and_the_tokenizer(gpt_run, tmp_path):
    reader = gguf.GGUFReader(
        trainlib.export(gpt_run / "export", gguf=tmp_path / "a.gguf", dtype="bf16")
    )
    weights = load_file(gpt_run / "export/model.safetensors")
    assert sum(tensor.n_elements for tensor in reader.tensors) == sum(
        map(torch.numel, weights.values())
    )
    assert {tensor.tensor_type.name for tensor in reader.tensors} == {"BF16", "F32"}
    assert reader.fields["tokenizer.ggml.pre"].contents() == "gpt-2"
    assert len(reader.fields["tokenizer.ggml.tokens"].contents()) == 320


def gguf_of(folder, tokenizer, kind="llama", **sizes):
    """The GGUF file of a chat run on a tiny base."""
    save_base(folder / "base", tokenizer, kind, **sizes)
    tune(folder, SKY, total_steps=1)
    return trainlib.export(folder / "run", gguf=folder / "a.gguf")


def with_stops(count):
    """A tokenizer, and the ids of so many stop tokens. The first is its own end token."""
    tokenizer = train_tokenizer([""], 259)
    names = [f"[STOP{n}]" for n in range(2, count + 1)]
    tokenizer.add_tokens(names, special_tokens=True)
    return tokenizer, tokenizer.convert_tokens_to_ids(["<|end|>", *names])


def adding(tokenizer, form):
    """Have the tokenizer put markers around every text."""
    markers = [(name, tokenizer.vocab[name]) for name in form.split() if name != "$A"]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        form, special_tokens=markers
    )


def test_a_gguf_file_has_all_stops_and_templates_and_the_converters_token_types(tmp_path):
    tokenizer, stops = with_stops(4)
    tokenizer.add_tokens(["<|tool|>", "zork"])
    tokenizer.chat_template = {"default": HEADER, "tool_use": "{{ tools }}" + HEADER}
    fields = gguf.GGUFReader(gguf_of(tmp_path, tokenizer, eos_token_id=stops)).fields
    keys = [f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom", "fim_pad")]
    assert [fields[key].contents() for key in keys if key in fields] == stops
    assert fields["tokenizer.chat_template"].contents() == HEADER
    assert fields["tokenizer.chat_template.tool_use"].contents() == "{{ tools }}" + HEADER
    types = fields["tokenizer.ggml.token_type"].contents()[-2:]
    assert types == [gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED]


@pytest.mark.parametrize(
    ("case", "named"),
    [
        ("lstrip", "'zork' has lstrip"),
        ("rstrip", "'zork' has rstrip"),
        ("single_word", "'zork' has single_word"),
        ("stops", r"\[STOP7\]"),
        ("markers", r"adds.*<\|user\|>"),
        ("ignore_merges", "ignore_merges"),
        ("attention_bias", "attention_bias"),
    ],
)
def test_what_gguf_cannot_hold_is_refused_by_name(case, named, tmp_path):
    tokenizer, stops = with_stops(7 if case == "stops" else 1)
    flags = {flag: flag == case for flag in ("lstrip", "rstrip", "single_word")}
    tokenizer.add_tokens([AddedToken("zork", **flags)])
    tokenizer.backend_tokenizer.model.ignore_merges = case == "ignore_merges"
    if case == "markers":
        adding(tokenizer, "$A <|user|>")
    with pytest.raises(UserError, match=named):
        bias = case == "attention_bias"
        gguf_of(tmp_path, tokenizer, "qwen3", eos_token_id=stops, attention_bias=bias)
    assert not list(tmp_path.glob("*gguf*"))


LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}


def make_run(case, folder, play):
    if case in ("moe", "dense"):
        small.train(
            "gpt",
            folder / "run",
            data_path=play,
            total_steps=150,
            eval_every=150,
            save_every=0,
            n_experts=4 if case == "moe" else 1,
        )
    elif case == "smollm":
        tune(folder, SKY, base_model="HuggingFaceTB/SmolLM2-135M-Instruct", total_steps=1, lr=1e-4)
    else:
        tokenizer = train_tokenizer([play.read_text("utf-8"), *[AWKWARD] * 50], 500)
        [(words, _)] = [
            steps
            for steps, name in _RULES.items()
            if name == {"llama": "llama-bpe", "qwen3": "qwen2"}[case]
        ]
        steps = [
            pre_tokenizers.Split(Regex(words), "isolated"),
            pre_tokenizers.ByteLevel(False, use_regex=False),
        ]
        tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
        tokenizer.backend_tokenizer.model.ignore_merges = case == "llama"
        rope = LLAMA_3 if case == "llama" else {"rope_type": "default", "rope_theta": 1e6}
        model = save_base(
            folder / "base",
            tokenizer,
            case,
            num_attention_heads=4,
            head_dim=16,
            rope_parameters=rope,
            attention_bias=case == "llama",
        )
        for name, weight in model.named_parameters():
            if name.endswith("bias"):
                torch.nn.init.normal_(weight)
        # llama.cpp's server refuses to send broken UTF-8, which random weights would write.
        broken = [not tokenizer.decode(n).isascii() for n in range(len(tokenizer))]
        model.lm_head.weight.data[torch.tensor(broken)] = 0
        model.save_pretrained(folder / "base")
        tune(folder, SKY)
    return folder / "run"


@contextmanager
def llama_server(file):
    """Asks llama.cpp's own server, started here on a free port of this machine."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} -c 512 -t 1 -ctk f32 -ctv f32 -fa off --jinja".split()
    server = subprocess.Popen(["llama-server", "-m", file, *flags])

    def ask(path, **body):
        request = Request(f"http://127.0.0.1:{port}/{path}", json.dumps(body).encode())
        for _ in range(300):
            assert server.poll() is None
            with suppress(OSError):
                return json.load(build_opener(ProxyHandler({})).open(request))
            time.sleep(0.2)
        raise TimeoutError(path)

    try:
        yield ask
    finally:
        server.kill()


needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-server"), reason="needs llama.cpp, as from conda-forge"
)


@pytest.mark.slow
@needs_llama_cpp
def test_llama_cpp_has_the_added_tokens_the_stops_and_the_template_for_tools(tmp_path):
    tokenizer, stops = with_stops(6)
    tokenizer.add_tokens(["<|tool|>", "zork", "[L]"])
    tools = "{% for tool in tools or [] %}<|tool|>{{ tool.function.name }}{% endfor %}"
    tokenizer.chat_template = {"default": HEADER, "tool_use": tools + HEADER}
    adding(tokenizer, "<|user|> $A <|end|>")
    with llama_server(gguf_of(tmp_path, tokenizer, eos_token_id=stops)) as ask:
        text = "a [L] b zorks <|tool|>[STOP4] " + AWKWARD
        assert ask("tokenize", content=text, add_special=True)["tokens"] == tokenizer.encode(text)
        for token in (*stops, tokenizer.vocab["<|tool|>"]):
            forced = {"logit_bias": [[token, 1000]], "temperature": 0}
            answer = ask("completion", prompt="a", n_predict=3, **forced)
            assert answer["stop_type"] == ("eos" if token in stops else "limit")
            assert answer["content"] == ""
        asked = {"messages": [{"role": "user", "content": "Rain?"}], "tools": TOOLS}
        assert "<|tool|>weather" in ask("apply-template", **asked)["prompt"]


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("case", ["moe", "dense", "llama", "qwen3", "smollm"])
def test_llama_cpp_gives_the_same_tokens_and_the_same_continuation(case, tmp_path, play):
    export = make_run(case, tmp_path, play) / "export"
    tokenizer, model = (
        AutoTokenizer.from_pretrained(export),
        AutoModelForCausalLM.from_pretrained(export),
    )
    with llama_server(trainlib.export(export.parent, gguf=tmp_path / "a.gguf")) as ask:
        assert ask("tokenize", content=AWKWARD, add_special=True)["tokens"] == tokenizer.encode(
            AWKWARD
        )
        prompt = "KING LEAR:\nWhat is the capital of France?"
        if tokenizer.chat_template:
            messages = [{"role": "user", "content": prompt}]
            prompt = tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
            assert ask("apply-template", messages=messages)["prompt"] == prompt
        ids = tokenizer.encode(prompt)
        assert ask("tokenize", content=prompt)["tokens"] == ids
        ours = model.generate(torch.tensor([ids]), max_new_tokens=24, do_sample=False)[
            0, len(ids) :
        ]
        theirs = ask("completion", prompt=ids, n_predict=24, temperature=0, return_tokens=True)[
            "tokens"
        ]
        assert theirs == ours.tolist()


READER = """
import sys, torch, transformers as t
assert t.__version__.startswith(sys.argv[1])
for folder in sys.argv[3:]:
    config = t.AutoConfig.from_pretrained(folder)
    kind = t.AutoModelForSeq2SeqLM if config.is_encoder_decoder else t.AutoModelForCausalLM
    tokenizer, model = t.AutoTokenizer.from_pretrained(folder), kind.from_pretrained(folder)
    given = tokenizer(sys.argv[2], return_tensors="pt")
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": sys.argv[2]}]
        given = tokenizer.apply_chat_template(messages, return_dict=True, return_tensors="pt")
    model.generate(**given, max_new_tokens=2)
    torch.save(model(**given, labels=given["input_ids"]).logits, f"{folder}/logits{sys.argv[1]}.pt")
"""


@pytest.mark.slow
def test_transformers_4_57_gives_the_same_logits(tmp_path, play, trained):
    packages = ["transformers==4.57.*", "huggingface_hub<1", "tokenizers>=0.22,<=0.23.0"]
    subprocess.run(
        [
            sys.executable,
            "-m",
            "pip",
            "install",
            "-q",
            "--no-deps",
            "--target",
            tmp_path / "old",
            *packages,
        ],
        check=True,
    )
    exports = [shutil.copytree(trained("seq2seq")[1] / "export", tmp_path / "t5")]
    small.train(
        "seq2seq",
        tmp_path / "flan",
        data_path=small.rows("seq2seq", tmp_path / "a.jsonl", ["ёж", "ряд"]),
        base_model="google/flan-t5-small",
        total_steps=1,
    )
    exports.append(tmp_path / "flan/export")
    for case in ("moe", "dense", "llama", "qwen3", "smollm"):
        (tmp_path / case).mkdir()
        exports.append(make_run(case, tmp_path / case, play) / "export")
    for version, path in {"4.57": {"PYTHONPATH": str(tmp_path / "old")}, "5": {}}.items():
        subprocess.run(
            [sys.executable, "-c", READER, version, AWKWARD + "ёж ряд", *exports],
            check=True,
            env=os.environ | path,
        )
    for export in exports:
        old, new = (torch.load(export / f"logits{version}.pt") for version in ("4.57", "5"))
        assert torch.allclose(old, new, atol=1e-3), export


@pytest.mark.parametrize("name", ["dpo", "grpo"])
def test_a_run_on_preferences_or_rewards_gives_a_gguf_file(tmp_path, name):
    small.train(name, tmp_path / "run", data_path=small.data_for(name, tmp_path))
    reader = gguf.GGUFReader(trainlib.export(tmp_path / "run", gguf=tmp_path / "a.gguf"))
    weights = load_file(tmp_path / "run/export/model.safetensors")
    assert len(reader.tensors) == len(weights) and "tokenizer.chat_template" in reader.fields
