"""Exports in 16 bits, for transformers 4.57 and for llama.cpp."""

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
from safetensors.torch import load_file
from test_published_chat import SKY, save_base, tune
from tokenizers import Regex, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer

from trainlib import api
from trainlib._gguf import _RULES
from trainlib.core.errors import UserError
from trainlib.data.tokenizers import train_tokenizer

AWKWARD = "It's  3.14159 or 2024\n\n\tкто-то 删除 🙂 I'LL   x=y;\r\n  end "


@pytest.mark.parametrize("name", ["gpt", "chat", "seq2seq", "tts", "voice", "flow"])
def test_an_export_in_bf16_is_half_the_size_and_still_works(name, own, tmp_path):
    _, run = own
    before = api.evaluate(run)["val_loss"]
    [file] = [*run.glob("export/model.safetensors"), *run.glob("export/unet/*model.safetensors")]
    size = file.stat().st_size
    api.export(run, dtype="bf16")
    assert {w.dtype for w in load_file(file).values() if w.is_floating_point()} == {torch.bfloat16}
    assert file.stat().st_size < 0.6 * size and "bf16" in (run / "export/README.md").read_text()
    assert api.evaluate(run / "export")["val_loss"] == pytest.approx(before, rel=0.02)
    assert small.generate(name, run, small.out_for(name, tmp_path)) == 0


def test_what_cannot_be_shipped_so_is_refused(trained, tmp_path):
    with pytest.raises(UserError, match="keeps its own types"):
        api.export(trained("scripted")[1], dtype="bf16")
    with pytest.raises(UserError, match="Use bf16"):
        api.export(trained("seq2seq")[1], dtype="fp16")
    save_base(tmp_path / "base", train_tokenizer([""], 259), "gpt2")
    tune(tmp_path, SKY)
    for run in (trained("seq2seq")[1], tmp_path / "run"):
        with pytest.raises(UserError, match=r"convert_hf_to_gguf\.py"):
            api.export(run, gguf=tmp_path / "a.gguf")
    assert not list(tmp_path.glob("*gguf*"))


def test_a_gguf_file_has_every_weight_and_the_tokenizer(gpt_run, tmp_path):
    reader = gguf.GGUFReader(api.export(gpt_run / "export", gguf=tmp_path / "a.gguf", dtype="bf16"))
    weights = load_file(gpt_run / "export/model.safetensors")
    assert sum(tensor.n_elements for tensor in reader.tensors) == sum(
        map(torch.numel, weights.values())
    )
    assert {tensor.tensor_type.name for tensor in reader.tensors} == {"BF16", "F32"}
    assert reader.fields["tokenizer.ggml.pre"].contents() == "gpt-2"
    assert len(reader.fields["tokenizer.ggml.tokens"].contents()) == 320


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
        rope = LLAMA_3 if case == "llama" else {"rope_type": "default", "rope_theta": 1e6}
        model = save_base(
            folder / "base",
            tokenizer,
            case,
            num_attention_heads=4,
            head_dim=16,
            rope_parameters=rope,
        )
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


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp, as from conda-forge")
@pytest.mark.parametrize("case", ["moe", "dense", "llama", "qwen3", "smollm"])
def test_llama_cpp_gives_the_same_tokens_and_the_same_continuation(case, tmp_path, play):
    export = make_run(case, tmp_path, play) / "export"
    tokenizer, model = (
        AutoTokenizer.from_pretrained(export),
        AutoModelForCausalLM.from_pretrained(export),
    )
    with llama_server(api.export(export.parent, gguf=tmp_path / "a.gguf")) as ask:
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
