"""The seq2seq recipe, on tiny models built from configs."""

import gc
import json

import numpy as np
import pytest
import torch
import transformers
from tables import as_bytes
from text_pairs import PAIRS, losses, read_pairs, starting_point, train, write_pairs
from torch._dynamo.testing import CompileCounterWithBackend

import trainlib
from trainlib.core.errors import UserError
from trainlib.core.hardware import _pick_precision
from trainlib.core.passes import load_batch
from trainlib.core.samplers import Rows
from trainlib.data.files import sample_path
from trainlib.data.tokenizers import load_tokenizer, train_tokenizer
from trainlib.families.seq2seq.model import (
    architecture,
    build_model,
    head_is_tied,
    load_model,
    write_answers,
)
from trainlib.families.seq2seq.vocabulary import round_trip, train_unigram
from trainlib.recipes.seq2seq import Seq2SeqConfig, Seq2SeqRecipe


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", PAIRS * 4)


@pytest.fixture(scope="module")
def english_t5(tmp_path_factory):
    """Like Flan-T5: no Cyrillic, and a head of its own that its config calls tied."""
    folder = tmp_path_factory.mktemp("english_t5")
    tokenizer = train_unigram([text for text, _ in PAIRS] * 2 + ["task:"], 100)
    config = architecture(None)
    config.vocab_size = len(tokenizer) + 3
    torch.manual_seed(0)
    build_model(config, tied=False).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def learned(tmp_path_factory, data, english_t5):
    run = tmp_path_factory.mktemp("learned") / "run"
    settings = {"data_path": data, "val_path": data, "base_model": english_t5, "prefix": "task: "}
    train(run, **settings, total_steps=100, lr=1e-2, dropout=0, preview_every=100, batch_size=32)
    return run


def test_learns_an_alphabet_that_the_base_model_lacks(learned):
    measures = trainlib.evaluate(learned, device="cpu")
    assert (measures["chrf"], measures["exact_match"]) == (100, 1)
    assert trainlib.generate(learned, "agent", device="cpu") == "007"
    assert trainlib.generate(learned, "new row", num_beams=2, device="cpu") == "новая строка"
    preview = (learned / "samples/step_000100.txt").read_text(encoding="utf-8")
    assert "new table -> новая таблица" in preview


def test_the_export_loads_in_plain_transformers(learned):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    model = AutoModelForSeq2SeqLM.from_pretrained(learned / "export")
    tokenizer = AutoTokenizer.from_pretrained(learned / "export")
    written = model.generate(**tokenizer("task: delete row", return_tensors="pt"))
    assert tokenizer.decode(written[0], skip_special_tokens=True) == "удалить строку"
    ours = Seq2SeqRecipe.load(learned, device="cpu").model
    inputs = {"input_ids": written, "decoder_input_ids": written}
    torch.testing.assert_close(model(**inputs).logits, ours(**inputs).logits)
    assert not (learned / "export/previews.json").exists()


def test_the_loading_code_has_the_prefix(learned, capsys):
    code = Seq2SeqRecipe.load(learned, device="cpu").loading_code
    exec(code, {"folder": str(learned / "export")})
    assert capsys.readouterr().out.strip() == trainlib.generate(learned, "Delete row", device="cpu")
    assert "'task: Delete row'" in code


def test_pretrained_names_are_what_a_run_and_its_lesson_would_load():
    def names(preset, **fields):
        return Seq2SeqConfig.from_preset(preset, **fields).pretrained_names()

    small, large = "google/flan-t5-small", "google/flan-t5-large"
    assert (names("cpu"), names("full")) == ([small], [large, small])
    assert names("full", data_path="my.csv") == [large]
    assert names("smoke") == names("full", from_config=True) == []
    assert names("cpu", base_model="a/b", from_config=True) == ["a/b"]


def test_texts_stay_text_in_previews(tmp_path):
    pair = "=$x^$ <b>../a", "=1+1"
    data = write_pairs(tmp_path / "pairs.jsonl", [pair] * 4)
    train(tmp_path / "run", data_path=data, total_steps=1, preview_every=1)
    files = list((tmp_path / "run/samples").iterdir())
    assert files and all(file.name.startswith("step_") for file in files)
    for text in (file.read_text(encoding="utf-8") for file in files):
        assert text.startswith(f"{pair[0]} -> ") and text.endswith(f"(target: {pair[1]})\n")


def test_twin_blocks_share_their_compiled_graphs(tmp_path, data):
    shape = architecture(None)
    shape.num_layers = shape.num_decoder_layers = 3
    shape.save_pretrained(tmp_path / "base")
    fields = {"base_model": tmp_path / "base", "from_config": True, "dropout": 0}
    recipe = starting_point(tmp_path, data_path=data, **fields)
    pairs, counter = recipe.data()[0], CompileCounterWithBackend("aot_eager")
    batch = load_batch(pairs, Rows(np.arange(4), int(pairs.buckets().max())), torch.device("cpu"))
    eager = recipe.loss(batch).total
    torch.compiler.reset()
    for module in recipe.to_compile():
        module.compile(backend=counter, dynamic=False)
    compiled, weights = recipe.loss(batch).total, list(recipe.model.parameters())
    torch.testing.assert_close(compiled, eager)
    gradients = (torch.autograd.grad(loss, weights) for loss in (compiled, eager))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    assert counter.frame_count == 4  # on each side, the block with the position bias and the rest


def test_sampling_follows_its_seed(learned):
    hot = [
        trainlib.generate(learned, "agent", temperature=9, seed=n, device="cpu") for n in (1, 1, 2)
    ]
    assert hot[0] == hot[1] != hot[2]
    with pytest.raises(UserError, match="prompt"):
        trainlib.generate(learned, " ")


def test_a_run_can_be_the_next_base_model(tmp_path, learned, data):
    recipe = starting_point(tmp_path, data_path=data, base_model=learned, prefix="task: ")
    recipe.set_training(False)
    assert recipe.answers(["first of march"]) == ["2024-03-01"]


def test_extension_keeps_the_old_logits(tmp_path, data, english_t5):
    recipe = starting_point(tmp_path, data_path=data, base_model=english_t5)
    base, old = load_model(english_t5), load_tokenizer(english_t5)
    assert len(recipe.tokenizer) > base.config.vocab_size and not head_is_tied(recipe.model)
    ids = old("delete the row", return_tensors="pt").input_ids
    before, after = (m.eval()(ids, decoder_input_ids=ids).logits for m in (base, recipe.model))
    torch.testing.assert_close(after[..., : len(old)], before[..., : len(old)])
    new_rows = recipe.model.shared.weight[len(old) : len(recipe.tokenizer)]
    assert len(new_rows.unique(dim=0)) == len(new_rows)


def test_without_extension_the_loss_is_reported_before_training(tmp_path, data, english_t5, capsys):
    recipe = starting_point(
        tmp_path, data_path=data, base_model=english_t5, extend_vocabulary=False
    )
    said = capsys.readouterr()
    assert "loses part of the data" in said.out and "extend_vocabulary" in said.out
    assert len(recipe.tokenizer) == len(load_tokenizer(english_t5))
    assert not said.err


def test_bart_trains_and_keeps_its_tied_head_and_position_limit(tmp_path, data):
    from transformers import BartConfig, BartForConditionalGeneration

    tokenizer = train_tokenizer([text for text, _ in PAIRS], 300)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()}
    config = BartConfig(vocab_size=300, d_model=16, max_position_embeddings=12, **sizes)
    BartForConditionalGeneration(config).save_pretrained(tmp_path / "bart")
    tokenizer.save_pretrained(tmp_path / "bart")
    run = tmp_path / "run"
    train(run, data_path=data, base_model=tmp_path / "bart", total_steps=12, batch_size=32, lr=0.02)
    assert losses(run)[-1] < losses(run)[0] - 0.5
    assert head_is_tied(load_model(run))
    assert Seq2SeqRecipe.load(run, device="cpu").fp16_problem is None


@pytest.mark.parametrize("kind", ["mbart", "two BERTs"])
def test_other_architectures_learn_a_new_alphabet(tmp_path, english_t5, kind):

    tokenizer = load_tokenizer(english_t5)
    ids = {"pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0}
    if kind == "mbart":
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
        sizes = {
            f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()
        }
        config = transformers.MBartConfig(vocab_size=len(tokenizer), d_model=32, **sizes, **ids)
    else:
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
        sizes |= {"num_attention_heads": 2, "vocab_size": len(tokenizer)}
        halves = (transformers.BertConfig(**sizes) for _ in range(2))
        config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(*halves, **ids)
    torch.manual_seed(0)
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    data = write_pairs(tmp_path / "pairs.jsonl", PAIRS[:1] * 4)
    settings = {"data_path": data, "base_model": tmp_path / "base", "lr": 0.02, "dropout": 0}
    train(tmp_path / "run", **settings, total_steps=30)
    assert trainlib.generate(tmp_path / "run", "new table", device="cpu") == "новая таблица"
    assert train(tmp_path / "random", **settings, from_config=True)["total_steps"] == 3


def test_fp16_is_changed_with_the_reason(learned, monkeypatch, capsys):
    problem = Seq2SeqRecipe.load(learned, device="cpu").fp16_problem
    for capability, instead in (((9, 0), "bf16"), ((7, 5), "fp32")):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, c=capability: c)
        assert _pick_precision("fp16", torch.device("cuda", 0), problem) == instead
        assert "T5's activations overflow fp16" in capsys.readouterr().out


def test_padding_and_fillers_change_no_loss(learned):
    recipe, cpu = Seq2SeqRecipe.load(learned, device="cpu"), torch.device("cpu")
    pairs = recipe.data()[0]
    rows = Rows(np.array([0, 4, 7, 0]), int(pairs.buckets().max()), fillers=1)
    expected = 0
    for number in (0, 4, 7):
        source, target = (torch.tensor([pairs.ids[2 * number + n].tolist()]) for n in (0, 1))
        expected += recipe.model(source, labels=target).loss * target.numel()
    torch.testing.assert_close(recipe.loss(load_batch(pairs, rows, cpu)).total, expected)
    recipe.to(torch.device("meta"))  # where reading a value on the host raises
    assert recipe.loss(load_batch(pairs, rows, torch.device("meta"))).total.is_meta


def test_the_finder_tries_the_longest_rows_and_a_later_overflow_changes_nothing(tmp_path, capsys):
    long = ("a row " * 9, "строка")
    data, seen = write_pairs(tmp_path / "pairs.jsonl", [*PAIRS * 4, long]), []

    class Cramped(Seq2SeqRecipe):
        room = 5

        def loss(self, batch):
            if torch.is_grad_enabled():
                seen.append(batch["inputs"].shape)
                if len(batch["inputs"]) > self.room:
                    raise torch.OutOfMemoryError("out of memory")
            return super().loss(batch)

        def after_update(self, step, sums, updater):
            self.room = 2

    settings = {"data_path": data, "val_path": data, "dropout": 0, "batch_size": 16}
    train(tmp_path / "cramped", Cramped, **settings)
    train(tmp_path / "roomy", **settings)
    assert seen[0] == (16, 19)
    assert "micro-batches of 2" in capsys.readouterr().out
    assert losses(tmp_path / "cramped") == pytest.approx(losses(tmp_path / "roomy"), rel=1e-4)


def test_generation_survives_an_overflow(learned, monkeypatch):
    recipe = Seq2SeqRecipe.load(learned, device="cpu")
    generate = recipe.model.generate

    def cramped(inputs, **options):
        if len(inputs) > 3:
            raise torch.OutOfMemoryError("out of memory")
        return generate(inputs, **options)

    monkeypatch.setattr(recipe.model, "generate", cramped)
    assert recipe.answers([text for text, _ in PAIRS]) == [target for _, target in PAIRS]


def test_cut_and_empty_rows_are_counted(tmp_path, capsys):
    data = write_pairs(tmp_path / "pairs.jsonl", [*PAIRS, ("row " * 50, "строка"), ("row", "")])
    val = write_pairs(tmp_path / "val.jsonl", [("row", "строка")])
    summary = train(tmp_path / "run", data_path=data, val_path=val)
    assert (
        "Truncated 1 of 9 training pairs, the first at pairs.jsonl, line 9"
        in capsys.readouterr().out
    )
    assert (summary["examples_used"], summary["examples_skipped"]) == (9, 1)
    assert (tmp_path / "run/skipped.txt").read_text() == "pairs.jsonl, line 10: no target\n"


def test_unusable_models_and_prefixes_are_refused(tmp_path, data, english_t5):
    from transformers import GPT2Config, T5EncoderModel

    GPT2Config().save_pretrained(tmp_path / "causal")
    T5EncoderModel(architecture(None)).save_pretrained(tmp_path / "half")
    config = json.loads((tmp_path / "half/config.json").read_text())
    (tmp_path / "half/config.json").write_text(json.dumps(config | {"is_encoder_decoder": True}))
    mistakes = {
        "not an encoder-decoder": {"base_model": tmp_path / "causal"},
        "lacks .* weights": {"base_model": tmp_path / "half"},
        "does not exist": {"base_model": tmp_path / "absent"},
        "prefix leaves no room": {"prefix": "row " * 40},
        "no 'russian'": {"target_column": "russian"},
    }
    for message, fields in mistakes.items():
        with pytest.raises(UserError, match=message):
            train(tmp_path / "run", data_path=data, **fields)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_the_finder_meets_a_real_cuda_overflow(tmp_path):
    pairs = [(f"{n} " + "delete row " * 130, "новая строка " * 130) for n in range(64)]
    settings = {"data_path": write_pairs(tmp_path / "long.jsonl", pairs), "device": "cuda"}
    settings |= {"val_path": write_pairs(tmp_path / "val.jsonl", PAIRS[:2]), "dropout": 0}
    settings |= {"base_model": "google/flan-t5-small", "from_config": True, "batch_size": 64}
    settings |= {"max_source_len": 256, "max_target_len": 256, "lr": 1e-4}
    sizes = []

    class Watched(Seq2SeqRecipe):
        def loss(self, batch):
            if torch.is_grad_enabled():
                sizes.append(len(batch["inputs"]))
            return super().loss(batch)

    gc.collect()
    torch.cuda.empty_cache()
    overflows = torch.cuda.memory_stats().get("num_ooms", 0)
    # The logits of 64 such rows and their gradient alone take more than this.
    room = torch.cuda.memory_reserved() + 4e9
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        summary = train(tmp_path / "found", Watched, **settings)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > overflows
    assert sizes[0] == 64 and sizes[-1] < 64 and summary["total_steps"] == 3
    train(tmp_path / "given", **settings, micro_batch_size=2)
    assert losses(tmp_path / "found") == pytest.approx(losses(tmp_path / "given"), rel=0.02)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_graphs_replay_the_same_run(tmp_path, data, capsys):
    settings = {"data_path": data, "device": "cuda", "dropout": 0, "total_steps": 12}
    train(tmp_path / "replayed", **settings, cuda_graphs=True, precision="fp32")
    assert "cuda_graphs" not in capsys.readouterr().out
    train(tmp_path / "eager", **settings, precision="fp32")
    assert losses(tmp_path / "replayed") == pytest.approx(losses(tmp_path / "eager"), rel=0.02)


@pytest.mark.slow
def test_real_flan_t5_writes_the_whole_sample_and_keeps_its_english(tmp_path):
    name, path = "google/flan-t5-small", sample_path("translation/en_ru.jsonl")
    recipe = starting_point(tmp_path, base_model=name, new_tokens=6000)
    texts, old = read_pairs(path), load_tokenizer(name)
    assert round_trip(old, (one.target for one in texts)).unknown > 10_000
    trip = round_trip(recipe.tokenizer, [side for one in texts for side in (one.text, one.target)])
    assert (trip.texts, trip.changed, trip.unknown) == (2 * 12_984, 0, 0)
    assert old.get_vocab().items() <= recipe.tokenizer.get_vocab().items()

    base, question = load_model(name), "translate English to German: The house is small."
    assert recipe.tokenizer(question).input_ids == old(question).input_ids
    ids = old(question, return_tensors="pt").input_ids
    before, after = (m.eval()(ids, decoder_input_ids=ids).logits for m in (base, recipe.model))
    torch.testing.assert_close(after[..., : len(old)], before[..., : len(old)], atol=1e-3, rtol=0)
    assert "Haus" in write_answers(base, old, ids.tolist(), max_new_tokens=12)[0]
    known = architecture(name)
    for size in ("d_model", "d_ff", "d_kv", "num_heads", "num_decoder_layers", "dense_act_fn"):
        assert getattr(known, size) == getattr(base.config, size)


@pytest.mark.parametrize("beside", ["context", "input"])
def test_train_eval_and_generate_all_read_the_passage_beside_a_question(tmp_path, beside):
    rows = [{"question": "Who?", beside: f"Cat {n} sat.", "answer": f"Cat {n}"} for n in range(4)]
    expected = [f"Who?\n\nCat {n} sat." for n in range(4)]
    (data := tmp_path / "a.csv").write_bytes(as_bytes(".csv", rows))
    run = tmp_path / "run"
    train(run, data_path=data, text_column="question", target_column="answer", total_steps=1)
    parts = Seq2SeqRecipe.load(run, device="cpu").data()
    assert sorted(one.text for part in parts for one in part.records) == expected

    def column(name, file):
        return [json.loads(line)[name] for line in file.read_text().splitlines()]

    trainlib.evaluate(run, data, out=tmp_path / "judged.jsonl", device="cpu")
    assert column("input", tmp_path / "judged.jsonl") == expected
    unanswered = [{"question": row["question"], beside: row[beside]} for row in rows]
    (asked := tmp_path / "b.parquet").write_bytes(as_bytes(".parquet", unanswered))
    for file in (data, asked):
        out = file.with_suffix(".jsonl")
        trainlib.generate(run, prompts=file, out=out, max_new_tokens=1, device="cpu")
        assert column("prompt", out) == expected
