"""`fit` on a user's own module, criterion and data set."""

import copy
import multiprocessing
import os
import random
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import datasets
import numpy as np
import own_worker
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from own_worker import Augmented, OwnLoss, classifier, f1, network, run
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from toy import TORCHRUN, At, Tagger, examples, flat, train

from trainlib import Loss, Supervised, Tensors
from trainlib.core._datasets import as_examples
from trainlib.core.errors import Stopped, UserError
from trainlib.core.files import read_json
from trainlib.core.reporting import Reporter, read_log
from trainlib.core.samplers import Rows

forks = pytest.mark.skipif(sys.platform != "linux", reason="its data set cannot be pickled")


def logs(folder):
    return [(folder / name).read_text() for name in ("train_log.csv", "eval_log.csv")]


def assert_close_logs(one, other):
    for name in ("train_log.csv", "eval_log.csv"):
        for column, values in read_log(one / name).items():
            assert read_log(other / name)[column] == pytest.approx(values, rel=1e-4, abs=1e-6)


# Data sets


@pytest.mark.parametrize(("before", "after"), [(0, 0), (2, 1), (1, 0)])
def test_augmented_data_resumes_exactly_with_any_workers(tmp_path, before, after):
    whole, again, settings = classifier(), classifier(), {"micro_batch_size": 4}
    run(tmp_path / "whole", whole, **settings)
    with pytest.raises(Stopped):
        run(tmp_path / "broken", classifier(), reporters=[At(4)], num_workers=before, **settings)
    assert not multiprocessing.active_children()
    np.random.seed(1), random.seed(1), torch.manual_seed(1)
    run(tmp_path / "broken", again, num_workers=after, **settings)
    assert torch.equal(flat(whole), flat(again))
    assert logs(tmp_path / "whole") == logs(tmp_path / "broken")


def test_augmentation_follows_the_epoch_and_the_seed_but_not_the_cut(tmp_path):
    run(tmp_path / "whole", classifier())
    run(tmp_path / "cut", classifier(), micro_batch_size=3)
    assert_close_logs(tmp_path / "whole", tmp_path / "cut")
    data, first = as_examples(Augmented(), None), np.array([0])
    seen = [data.batch(Rows(first, step=step, seed=seed)) for step in (1, 4) for seed in (0, 1)]
    assert len({float(batch["inputs"].sum()) for batch in seen}) == 4


@pytest.mark.parametrize("workers", [0, 1])
def test_the_global_generators_are_left_alone(tmp_path, workers):
    def draws(between):
        np.random.seed(3), random.seed(3), torch.manual_seed(3)
        between()
        return np.random.rand(), random.random(), float(torch.rand(()))

    task = classifier()
    assert draws(lambda: run(tmp_path, task, num_workers=workers)) == draws(lambda: None)


def test_every_form_of_item_trains_alike(tmp_path):
    points, labels = torch.randn(12, 4), torch.randint(3, (12,))
    columns = {"point": points.tolist(), "label": labels.tolist(), "note": ["text"] * 12}
    forms = {
        "tensors": (Tensors(inputs=points, targets=labels), None),
        "tuples": (TensorDataset(points, labels), None),
        "numpy": (list(zip(points.numpy(), labels.numpy(), strict=True)), None),
        "collated": (TensorDataset(points, labels), torch.utils.data.default_collate),
        "arrow": (datasets.Dataset.from_dict(columns), None),
        "formatted": (datasets.Dataset.from_dict(columns).with_format("torch"), None),
    }
    for name, (data, collate) in forms.items():
        run(tmp_path / name, classifier(), data, data, collate_fn=collate)
        assert logs(tmp_path / name) == logs(tmp_path / "tensors"), name


def test_several_inputs_go_by_position_or_by_name(tmp_path):
    left, right, y = torch.randn(9, 2), torch.randn(9, 3), torch.randn(9, 1)
    named = [
        {"input2": b, "target": c, "id": 0, "input1": a}
        for a, b, c in zip(left, right, y, strict=True)
    ]
    model = nn.Bilinear(2, 3, 1)
    expected = F.mse_loss(model(left, right), y).item()
    for name, data in {"placed": TensorDataset(left, right, y), "named": named}.items():
        run(tmp_path / name, Supervised(copy.deepcopy(model), nn.MSELoss()), data)
        assert read_log(tmp_path / name / "train_log.csv")["batch_loss"][0] == pytest.approx(
            expected
        )


def test_workers_also_serve_examples_and_follow_a_shrinking_micro_batch(tmp_path):
    def trained(name, workers):
        task = Tagger()
        shrink = At(2, lambda: setattr(task, "limit", 4))
        run(tmp_path / name, task, examples(), examples(9), [shrink], num_workers=workers)
        return flat(task)

    assert torch.equal(trained("alone", 0), trained("served", 2))


class Watched(Augmented):
    """In a worker, calls `action` before each item."""

    def __init__(self, action):
        super().__init__(200)
        self.action = action

    def __getitem__(self, index):
        if multiprocessing.parent_process() is not self.parent:
            self.action(index)
        return super().__getitem__(index)

    parent = multiprocessing.parent_process()


@forks
def test_workers_load_ahead_while_the_loop_is_busy(tmp_path):
    (loaded := tmp_path / "loaded").mkdir()

    def wait():
        deadline = time.monotonic() + 20
        while len(list(loaded.iterdir())) < 50:  # the loop has asked for 20
            assert time.monotonic() < deadline
            time.sleep(0.01)

    data = Watched(lambda index: (loaded / str(index)).touch())
    assert (
        run(tmp_path / "run", classifier(), data, None, [At(1, wait)], num_workers=2)["step"] == 7
    )


@forks
@pytest.mark.parametrize(("dies", "error"), [(False, KeyError), (True, UserError)])
def test_a_failing_worker_is_reported_and_the_steps_so_far_are_kept(tmp_path, dies, error):
    seen = []

    def fail(index):
        seen.append(index)
        if len(seen) > 60:
            os._exit(1) if dies else {}["a lost label"]

    with pytest.raises(error, match="has died" if dies else "a lost label"):
        run(tmp_path, classifier(), Watched(fail), num_workers=1, total_steps=9)
    assert not multiprocessing.active_children()
    done = len(read_log(tmp_path / "train_log.csv")["step"])
    assert done and (tmp_path / f"checkpoints/step_{done:06d}").exists()


@forks
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_every_process_saves_and_ends_even_a_stuck_worker(tmp_path, number):
    def signal_all():
        for pid in (*(child.pid for child in multiprocessing.active_children()), os.getpid()):
            os.kill(pid, number)

    seen = []
    data = Watched(lambda index: (seen.append(index), time.sleep(600 * (len(seen) > 30))))
    with pytest.raises(Stopped, match="Saved at step 2"):
        run(tmp_path, classifier(), data, None, [At(2, signal_all)], num_workers=1)
    assert not multiprocessing.active_children()


def test_other_data_is_noticed_and_rounding_is_not(tmp_path):
    run(tmp_path, classifier(), Augmented())
    for other in (Augmented(22), Augmented(seed=5)):
        with pytest.raises(UserError, match="is not what"):
            run(tmp_path, classifier(), other)
    nearly = Augmented()
    nearly.points *= 1 + 2e-7
    assert run(tmp_path, classifier(), nearly)["step"] == 7
    labels = [torch.zeros(999).long() for _ in range(2)]
    labels[1][1] = 1
    assert len({as_examples(TensorDataset(y), None).fingerprint for y in labels}) == 2


def test_randomness_that_seeding_cannot_reach_is_reported(tmp_path, capsys):
    class Own(Augmented):
        generator = np.random.default_rng()

        def __getitem__(self, index):
            return self.points[index] + self.generator.normal(), 0

    run(tmp_path, classifier(), Own())
    assert "will not repeat or resume exactly" in capsys.readouterr().out
    assert run(tmp_path, classifier(), Own())["step"] == 7


class Stream(IterableDataset):
    def __iter__(self):
        yield torch.zeros(4), 0


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (Stream(), "__len__ and __getitem__"),
        (datasets.Dataset.from_dict({"a": [1]}).to_iterable_dataset(), "leave out streaming"),
        (DataLoader(Augmented()), "loader.dataset"),
        (datasets.DatasetDict(train=datasets.Dataset.from_dict({"a": [1]})), "one split"),
        ("train.csv", "cannot use this str"),
        ([], "no training"),
        ([(torch.zeros(n), 0) for n in (3, 4)], "collate_fn that pads"),
        ([(object(), 0)], "'inputs' is of type object"),
        ([(torch.zeros(4), "cat")], "'targets' is of type str"),
        ([{"text": "words"}], "Tokenize it"),
        ([{"a": 1, "label": 0}, {"b": 1, "label": 0}], "Give all the same"),
        ([{"x": torch.zeros(4), "y": 0}], "no target"),
        ([{"x": torch.zeros(4), "id": 1, "label": 0}], "the model takes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_data_that_cannot_be_used_is_explained(tmp_path, data, message):
    with pytest.raises(UserError, match=message):
        run(tmp_path, classifier(), data)


# Criteria


class Gradient(Reporter):
    def __init__(self, model):
        self.model = model

    def update(self, row, pace):
        self.value = torch.cat(
            [w.grad.flatten() for w in self.model.parameters() if w.grad is not None]
        )


def assert_trains_on(folder, task, data, loss_of, size, collate_fn=None):
    """One update on all of `data` has the loss and the gradient that `loss_of(model)` has."""
    twin, watch = copy.deepcopy(task.model), Gradient(task.model)
    (expected := loss_of(twin)).backward()
    settings = {"total_steps": 1, "batch_size": len(data), "micro_batch_size": size, "grad_clip": 0}
    summary = run(folder, task, data, data, [watch], collate_fn, **settings)
    assert read_log(folder / "train_log.csv")["batch_loss"] == pytest.approx(
        [expected.item()], 1e-5
    )
    assert summary["val_loss"] == pytest.approx(loss_of(task.model).item(), 1e-5)
    gradient = torch.cat([w.grad.flatten() for w in twin.parameters() if w.grad is not None])
    torch.testing.assert_close(watch.value, gradient, rtol=1e-4, atol=1e-5)


class Focal(nn.Module):
    def __init__(self, reduce):
        super().__init__()
        self.reduce = reduce

    def forward(self, outputs, targets):
        each = F.cross_entropy(outputs, targets, reduction="none")
        return self.reduce((1 - (-each).exp()) ** 2 * each, targets != -100)


_random = torch.Generator().manual_seed(0)
CLASSES, WEIGHT = torch.randint(3, (11, 5), generator=_random), torch.tensor([1.0, 2.0, 5.0])
SPARSE = CLASSES.masked_fill(torch.arange(5) >= torch.arange(11)[:, None] % 6, -100)
SHARES = torch.rand(11, 3, 5, generator=_random).softmax(1)
CRITERIA = {
    "smoothed": (nn.CrossEntropyLoss(label_smoothing=0.1), SPARSE),
    "weighted": (nn.CrossEntropyLoss(WEIGHT, label_smoothing=0.1), SPARSE),
    "ignoring": (nn.CrossEntropyLoss(WEIGHT, ignore_index=1), CLASSES),
    "soft": (nn.CrossEntropyLoss(WEIGHT), SHARES),
    "summed": (nn.CrossEntropyLoss(WEIGHT, reduction="sum"), SPARSE),
    "nll": (nn.NLLLoss(WEIGHT), SPARSE),
    "mse": (nn.MSELoss(), SHARES),
    "huber": (nn.HuberLoss(reduction="sum"), SHARES),
    "bce": (nn.BCEWithLogitsLoss(pos_weight=WEIGHT[:, None]), SHARES.round()),
    "kl": (nn.KLDivLoss(reduction="batchmean"), SHARES),
    "own mean": (Focal(lambda each, counted: each.mean()), SPARSE),
    "own masked mean": (Focal(lambda each, counted: each.sum() / counted.sum()), SPARSE),
    "own sum": (Focal(lambda each, counted: each.sum()), SPARSE),
    "lambda": (lambda outputs, targets: (outputs - targets).abs().mean(), SHARES),
}


def tagging():
    torch.manual_seed(0)
    return nn.Conv1d(2, 3, 1), torch.randn(11, 2, 5)


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("name", CRITERIA)
def test_the_loss_and_the_gradient_are_the_criterions_own(tmp_path, name, size):
    (criterion, targets), (model, inputs) = CRITERIA[name], tagging()
    task, data = Supervised(model, criterion), TensorDataset(inputs, targets)
    assert_trains_on(tmp_path, task, data, lambda m: criterion(m(inputs), targets), size)


@pytest.mark.parametrize("name", ["weighted", "own mean", "own sum"])
def test_fillers_count_for_nothing(name):
    (criterion, targets), (model, inputs) = CRITERIA[name], tagging()
    task, real = Supervised(model, criterion), {"inputs": inputs[:4], "targets": targets[:4]}
    filled = {"inputs": inputs, "targets": targets, "weight": (torch.arange(11) < 4).float()}
    real["weight"] = torch.ones(4)
    torch.testing.assert_close(task.loss(filled).total, task.loss(real).total)
    assert task._terms(filled) == task._terms(real)


def test_a_plain_function_counts_each_example_the_same(tmp_path):
    model, inputs = tagging()

    def loss_of(model):
        each = F.cross_entropy(model(inputs), SPARSE, reduction="none")
        return (each.sum(1) / (SPARSE != -100).sum(1).clamp_min(1)).mean()

    task = Supervised(model, F.cross_entropy)
    assert_trains_on(tmp_path, task, TensorDataset(inputs, SPARSE), loss_of, 4)


def test_fused_backward_weighs_alike_and_a_subclass_keeps_its_own_loss(tmp_path):
    run(tmp_path / "plain", classifier(), grad_clip=0)
    run(tmp_path / "fused", fused := classifier(), grad_clip=0, fused_backward=True, num_workers=1)
    losses = [
        read_log(tmp_path / name / "train_log.csv")["batch_loss"] for name in ("plain", "fused")
    ]
    assert losses[0] == pytest.approx(losses[1], 1e-4)

    class Constant(Supervised):
        def loss(self, batch):
            return Loss(self.model(batch["inputs"]).sum() * 0 + 2 * batch["weight"].sum())

    assert run(tmp_path / "own", Constant(network(), fused.criterion))["val_loss"] == 2


@pytest.mark.parametrize(
    ("criterion", "message"),
    [
        (nn.MSELoss(reduction="none"), "Use mean or sum"),
        (nn.MSELoss, "Make one"),
        (nn.CTCLoss(), "more than outputs and targets"),
        (lambda outputs, targets: F.mse_loss(outputs, targets).sqrt(), "cannot be added up"),
        (lambda outputs, targets: (outputs - targets) ** 2, "mean or sum"),
        (lambda outputs, targets, **_: F.mse_loss(outputs, targets), "for each example"),
        (None, "needs a criterion"),
    ],
)
def test_a_criterion_that_cannot_be_summed_is_explained(tmp_path, criterion, message):
    model, inputs = tagging()
    with pytest.raises(UserError, match=message):
        run(tmp_path, Supervised(model, criterion), TensorDataset(inputs, SHARES))


def test_a_criterion_with_weights_and_a_loss_that_couples_rows_get_a_notice(tmp_path, capsys):
    class Coupled(OwnLoss):
        def forward(self, points, labels):
            return self.layers(points).mean(0).square().sum()

    Supervised(network(), nn.Bilinear(3, 3, 1))
    run(tmp_path, Supervised(Coupled()))
    said = capsys.readouterr().out
    assert "are not trained" in said and "depends on micro_batch_size" in said


def test_metrics_see_the_whole_hold_out(tmp_path):
    points, labels = torch.randn(30, 4), torch.arange(30) % 3
    task, data = classifier(), TensorDataset(points, labels)
    summary = run(tmp_path, task, data, data, micro_batch_size=4, eval_examples=9)
    assert summary["f1"] == pytest.approx(float(f1(task.model(points), labels)))
    assert summary["in_order"] == own_worker.in_order(None, labels)
    assert read_log(tmp_path / "eval_log.csv")["f1"][-1] == summary["f1"]


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ([lambda outputs, targets: 1], "name of its own"),
        (["accuracy"], "is a function"),
        ({"step": f1}, "another name"),
        ({"each": lambda outputs, targets: targets}, "one number"),
    ],
)
def test_a_wrong_metric_is_explained(tmp_path, metrics, message):
    with pytest.raises(UserError, match=message):
        run(tmp_path, Supervised(network(), nn.CrossEntropyLoss(), metrics))


# transformers

WORDS = ["[PAD]", "[UNK]", "[MASK]", *"abcdefghi"]
SIZES = {"vocab_size": 12, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "pad_token_id": 0, "initializer_range": 0.5}
BERT = SIZES | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def tokenizer():
    inner = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "[PAD]", "unk_token": "[UNK]", "mask_token": "[MASK]"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner, **special)


def sentences(**columns):
    texts = [" ".join(random.Random(n).choices(WORDS[3:], k=2 + n)) for n in range(9)]
    return datasets.Dataset.from_dict({"text": texts, **tokenizer()(texts), **columns})


def pretrained_case(name):
    torch.manual_seed(0)
    words, ids = tokenizer(), list(sentences()["input_ids"])
    causal, padding = (
        hf.DataCollatorForLanguageModeling(words, mlm=False),
        hf.DataCollatorWithPadding(words),
    )
    if name == "classes":
        model = hf.BertForSequenceClassification(hf.BertConfig(**BERT, num_labels=3))
        return model, sentences(label=[0, 1, 2] * 3), padding
    if name == "numbers":
        model = hf.BertForSequenceClassification(hf.BertConfig(**BERT, num_labels=1))
        return model, sentences(label=[0.5, 1.0, 2.0] * 3), padding
    if name == "causal":
        return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES)), sentences(), causal
    if name == "masked":
        labels = [[token if token % 3 == 0 else -100 for token in row] for row in ids]
        labels[4] = [-100] * len(labels[4])
        model = hf.BertForMaskedLM(hf.BertConfig(**BERT))
        return model, sentences(labels=labels), hf.DataCollatorForTokenClassification(words)
    sizes = {
        "d_model": 8,
        "d_kv": 4,
        "d_ff": 8,
        "num_layers": 1,
        "num_heads": 2,
        "dropout_rate": 0.0,
    }
    model = hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=12, decoder_start_token_id=0, **sizes)
    )
    return model, sentences(labels=ids[::-1]), hf.DataCollatorForSeq2Seq(words)


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("name", ["classes", "numbers", "causal", "masked", "seq2seq"])
def test_a_transformers_model_trains_on_its_own_loss(tmp_path, capsys, name, size):
    model, data, collate = pretrained_case(name)
    batch = collate(list(data.remove_columns("text")))
    task = Supervised(model, tokenizer=tokenizer())
    assert_trains_on(tmp_path, task, data, lambda m: m(**batch).loss, size, collate)
    assert "micro_batch_size" not in capsys.readouterr().out
    code = re.search(r"(?s)```python\n.*?\n(.*?)```", (tmp_path / "export/README.md").read_text())[
        1
    ]
    exec(code, found := {"folder": tmp_path / "export"})
    assert torch.equal(found["model"](**batch).loss, model(**batch).loss)
    assert hf.AutoTokenizer.from_pretrained(tmp_path / "export")("a b")["input_ids"] == [3, 4]


def test_metrics_of_tokens_are_padded_and_checkpointing_works(tmp_path):
    def right(logits, labels):
        return (logits[:, :-1].argmax(-1) == labels[:, 1:])[labels[:, 1:] != -100].float().mean()

    model, data, collate = pretrained_case("causal")
    settings = {"collate_fn": collate, "micro_batch_size": 2, "gradient_checkpointing": True}
    summary = run(tmp_path, Supervised(model, metrics=[right]), data, data, **settings)
    batch = collate(list(data.remove_columns("text")))
    assert summary["right"] == pytest.approx(float(right(model(**batch).logits, batch["labels"])))


@pytest.mark.parametrize("seed", [None, 5])
def test_a_random_collator_resumes_exactly(tmp_path, seed):
    def trained(name, reporters=(), workers=0):
        task, data = Supervised(pretrained_case("masked")[0]), sentences()
        collate = hf.DataCollatorForLanguageModeling(tokenizer(), mlm_probability=0.3, seed=seed)
        run(tmp_path / name, task, data, data, reporters, collate, workers, micro_batch_size=2)
        return flat(task)

    with pytest.raises(Stopped):
        trained("broken", [At(4)], workers=2)
    assert torch.equal(trained("broken"), trained("whole"))
    assert logs(tmp_path / "broken") == logs(tmp_path / "whole")


def test_a_language_model_without_labels_is_explained(tmp_path):
    model, data, _ = pretrained_case("causal")
    with pytest.raises(UserError, match="returned no loss"):
        run(tmp_path, Supervised(model), data, collate_fn=hf.DataCollatorWithPadding(tokenizer()))


# BatchNorm, ranks and the manual


@pytest.mark.parametrize(
    ("norm", "settings", "notices"),
    [
        (nn.BatchNorm1d(8), {"batch_size": 7}, 0),
        (nn.BatchNorm1d(8), {"batch_size": 7, "micro_batch_size": 4}, 1),
        (nn.BatchNorm1d(8), {"batch_size": 7, "accumulate_steps": 3}, 1),
        (nn.LayerNorm(8), {"batch_size": 7, "micro_batch_size": 4}, 0),
    ],
)
def test_batch_norm_is_told_of_a_cut(tmp_path, capsys, norm, settings, notices):
    run(tmp_path, classifier(norm), **settings)
    assert capsys.readouterr().out.count("BatchNorm sees") == notices


def test_batch_norm_is_told_once_when_memory_cuts_the_update(tmp_path, capsys):
    task = Tagger()
    task.model.insert(1, nn.BatchNorm1d(6))
    train(tmp_path, task, [At(1, lambda: setattr(task, "limit", 4))])
    assert capsys.readouterr().out.count("BatchNorm sees") == 1 and task.sizes[-1] <= 4


def test_a_lone_example_under_batch_norm_is_explained(tmp_path):
    with pytest.raises(UserError, match="none is left alone"):
        run(tmp_path, classifier(nn.BatchNorm1d(8)))


def test_two_ranks_give_the_results_of_one(tmp_path):
    command = [*TORCHRUN, own_worker.__file__, str(tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.count("BatchNorm sees 4 examples") == 1
    ranks = [read_json(tmp_path / f"{rank}.json") for rank in (0, 1)]
    for name, train_it in own_worker.RUNS.items():
        alone = train_it(tmp_path / f"{name} alone")
        assert_close_logs(tmp_path / f"{name} alone", tmp_path / name)
        for key in ("step", "total_steps", "stopped_early", "val_loss"):
            assert ranks[0][name][key] == ranks[1][name][key] == pytest.approx(alone[key], 1e-4)
        assert train_it(tmp_path / name)["step"] == alone["step"]  # so the fingerprints agree
    assert ranks[0]["early"]["stopped_early"]


def test_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, words = pretrained_case("classes")[0], tokenizer()
    model.save_pretrained("base"), words.save_pretrained("base")
    Path("reviews.csv").write_text("text,label\n" + "a b,0\nc d e,1\n" * 10)
    manual = (Path(__file__).parents[1] / "docs/own-model.md").read_text("utf-8")
    found = {}
    for block in re.findall(r"(?s)```python\n(.*?)```", manual):
        exec(block.replace("distilbert/distilbert-base-uncased", "base"), found)
    assert found["summary"]["accuracy"] > 0.9 and found["summary"]["stopped_early"]
    assert torch.equal(found["tuned"].classifier.weight, found["model"].classifier.weight.cpu())
