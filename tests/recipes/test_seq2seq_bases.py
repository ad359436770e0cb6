"""seq2seq on other families than T5, each built tiny with the files that its real ones have."""

import json
import shutil

import pytest
import sentencepiece
import small
import transformers
from small import generate, train
from text_pairs import read_pairs

from trainlib.core.errors import UserError
from trainlib.core.files import read_json
from trainlib.data.tokenizers import load_tokenizer
from trainlib.families.seq2seq.pairs import PairFormat, Pairs
from trainlib.recipes.catalog import find_recipe


@pytest.fixture
def data(trained):
    return trained("seq2seq")[0]


def learn_pieces(file):
    texts = [f"one {colour} cat: the cat is {colour}" for colour in small.COLOURS]
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    with file.open("wb") as model:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
            model_writer=model,
            vocab_size=60,
            hard_vocab_limit=False,
            minloglevel=2,
            **ids,
        )
    pieces = sentencepiece.SentencePieceProcessor(str(file))
    return [pieces.id_to_piece(number) for number in range(len(pieces))]


def test_a_t5_with_only_spiece_model_trains(data, tmp_path):
    base = tmp_path / "base"
    sizes = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_heads": 2, "num_layers": 1}
    config = transformers.T5Config(vocab_size=192, decoder_start_token_id=0, **sizes)
    transformers.T5ForConditionalGeneration(config).save_pretrained(base)
    learn_pieces(base / "spiece.model")
    train("seq2seq", tmp_path / "run", data_path=data, base_model=base)
    assert generate("seq2seq", tmp_path / "run", tmp_path / "out.txt") == 0


@pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")
def test_marian_trains_and_its_export_still_never_writes_padding(data, tmp_path):
    base = tmp_path / "base"
    base.mkdir()
    vocabulary = [*learn_pieces(base / "source.spm")[1:], "<pad>"]
    shutil.copy(base / "source.spm", base / "target.spm")
    (base / "vocab.json").write_text(json.dumps({piece: n for n, piece in enumerate(vocabulary)}))
    pad = len(vocabulary) - 1
    ids = {"pad_token_id": pad, "decoder_start_token_id": pad, "eos_token_id": 0}
    config = transformers.MarianConfig(vocab_size=pad + 1, **small.BART_SIZES, **ids)
    model = transformers.MarianMTModel(config)
    model.generation_config.bad_words_ids = [[pad]]
    model.save_pretrained(base)
    train("seq2seq", tmp_path / "run", data_path=data, base_model=base)
    assert read_json(tmp_path / "run/export/generation_config.json")["bad_words_ids"] == [[pad]]
    assert generate("seq2seq", tmp_path / "run", tmp_path / "out.txt") == 0


def test_cached_labels_follow_the_target_language(data, tmp_path):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyz"]
    vocabulary, texts = {piece: n for n, piece in enumerate(pieces)}, read_pairs(data)
    for language in ("fra_Latn", "deu_Latn"):
        made = transformers.NllbTokenizer(vocab=vocabulary, merges=[], tgt_lang=language)
        made.save_pretrained(tmp_path / "base")
        tokenizer = load_tokenizer(tmp_path / "base")
        first, *_ = Pairs(texts, tokenizer, PairFormat(), tmp_path).ids[1].tolist()
        assert tokenizer.convert_ids_to_tokens(first) == language


@pytest.mark.parametrize(("layerdrop", "expected"), [(None, 0.3), (0, 0)])
def test_dropout_leaves_layerdrop_to_a_setting_of_its_own(data, tmp_path, layerdrop, expected):
    fields = small.with_layerdrop(tmp_path / "base") | {"data_path": data}
    train("seq2seq", tmp_path / "run", dropout=0.1, layerdrop=layerdrop, **fields)
    config = find_recipe("seq2seq").load(tmp_path / "run").model.config
    assert (config.dropout, config.attention_dropout) == (0.1, 0.1)
    assert config.encoder_layerdrop == config.decoder_layerdrop == expected


def test_layerdrop_is_refused_with_fsdp(data, tmp_path):
    fields = small.with_layerdrop(tmp_path / "base") | {"data_path": data}
    with pytest.raises(UserError, match="set layerdrop 0"):
        train("seq2seq", tmp_path / "run", fsdp=True, **fields)
