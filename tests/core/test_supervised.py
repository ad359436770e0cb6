"""`fit` on a user's own module and criterion."""

import copy
import random
import re
from functools import partial
from pathlib import Path

import datasets
import own_worker
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from own_worker import OwnLoss, Tempered, classifier, f1, logs, network, run
from places import ROOT
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.utils.data import TensorDataset
from toy import At, flat

from trainlib import Loss, Supervised
from trainlib.core.errors import Stopped, UserError
from trainlib.core.reporting import Reporter, read_log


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


def flattening(outputs, targets, reduction="mean"):
    return F.cross_entropy(outputs.mT.flatten(0, 1), targets.flatten(), WEIGHT, reduction=reduction)


def masking_by_hand(outputs, targets):
    each, counted = F.cross_entropy(outputs, targets.clamp_min(0), reduction="none"), targets >= 0
    return (each * counted).sum() / counted.sum()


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
    "function": (F.cross_entropy, SPARSE),
    "summing function": (partial(F.mse_loss, reduction="sum"), SHARES),
    "open-ended": (lambda outputs, targets, **_: F.mse_loss(outputs, targets), SHARES),
    "weighted function": (partial(F.cross_entropy, weight=WEIGHT), SPARSE),
    "ignoring function": (partial(F.cross_entropy, weight=WEIGHT, ignore_index=1), CLASSES),
    "flattening": (flattening, SPARSE),
    "shifting": (lambda o, t: F.cross_entropy(o[..., :-1], t[:, 1:], WEIGHT), SPARSE),
    "weighted terms": (lambda o, t: F.cross_entropy(o, t, WEIGHT, reduction="none").mean(), SPARSE),
    "masking by hand": (masking_by_hand, SPARSE),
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
    task = Supervised(model, criterion)
    real = {"inputs": inputs[:4], "targets": targets[:4], "weight": torch.ones(4)}
    task.study_weighting(real, task.loss)
    empty_share = {"inputs": inputs[1:2], "targets": targets[1:2], "weight": torch.zeros(1)}
    assert task.loss(empty_share).total == task.divisor_terms(empty_share) == 0
    assert task.takes_fillers == (name == "weighted")  # one number cannot leave any out
    if task.takes_fillers:
        filled = {"inputs": inputs, "targets": targets, "weight": (torch.arange(11) < 4).float()}
        torch.testing.assert_close(task.loss(filled).total, task.loss(real).total)
        assert task.divisor_terms(filled) == task.divisor_terms(real)


def test_class_weights_within_a_models_own_loss_are_counted(tmp_path):
    class Weighted(OwnLoss):
        def forward(self, points, labels):
            return F.cross_entropy(self.layers(points), labels, WEIGHT)

    points, labels = tagging()[1][:, 0, :4], CLASSES[:, 0]
    data = TensorDataset(points, labels)
    assert_trains_on(tmp_path, Supervised(Weighted()), data, lambda m: m(points, labels), 4)


def test_a_rare_class_is_weighed_or_refused_though_the_trial_does_not_meet_it(tmp_path):
    def by_hand(outputs, targets):
        each = F.cross_entropy(outputs, targets, reduction="none")
        return (each * WEIGHT[targets]).sum() / WEIGHT[targets].sum()

    points, labels = torch.randn(40, 4), (torch.arange(40) == 1).long()
    criterion, data = partial(F.cross_entropy, weight=WEIGHT), TensorDataset(points, labels)
    task = Supervised(network(), criterion)
    assert_trains_on(tmp_path / "a", task, data, lambda m: criterion(m(points), labels), 4)
    with pytest.raises(UserError, match="cannot be added up"):
        run(tmp_path / "b", Supervised(network(), by_hand), data)


@pytest.mark.parametrize("criterion", [nn.CrossEntropyLoss(WEIGHT), F.cross_entropy])
def test_classes_on_the_last_axis_are_refused_unless_torch_takes_them(tmp_path, criterion):
    inputs = torch.randn(11, 5, 4)
    with pytest.raises(UserError, match=r"axis 1 .* \[8, 5, 3\] .* last axis"):
        run(tmp_path / "a", Supervised(network(), criterion), TensorDataset(inputs, CLASSES))
    inputs, labels = inputs[:, :3], CLASSES[:, :3]
    task, data = Supervised(network(), criterion), TensorDataset(inputs, labels)
    assert_trains_on(tmp_path / "b", task, data, lambda m: criterion(m(inputs), labels), 4)


@pytest.mark.parametrize("settings", [{}, {"ema_decay": 0.9, "optimizer": "muon"}])
def test_a_criterions_parameter_is_trained_and_saved(tmp_path, settings):
    whole, broken, loaded = (Supervised(network(), Tempered()) for _ in range(3))
    run(tmp_path / "whole", whole, **settings)
    assert abs(whole.criterion.t.item() - 1) > 0.01
    with pytest.raises(Stopped):
        run(tmp_path / "broken", Supervised(network(), Tempered()), reporters=[At(4)], **settings)
    run(tmp_path / "broken", broken, **settings)
    run(tmp_path / "broken", loaded, **settings)
    assert whole.criterion.t == broken.criterion.t == loaded.criterion.t
    assert load_file(tmp_path / "whole/export/criterion.safetensors") == {"t": whole.criterion.t}
    network().load_state_dict(load_file(tmp_path / "whole/export/model.safetensors"))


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
        (None, "needs a criterion"),
    ],
)
def test_a_criterion_that_cannot_be_summed_is_explained(tmp_path, criterion, message):
    model, inputs = tagging()
    with pytest.raises(UserError, match=message):
        run(tmp_path, Supervised(model, criterion), TensorDataset(inputs, SHARES))


def test_a_loss_that_couples_rows_gets_a_notice(tmp_path, capsys):
    class Coupled(OwnLoss):
        def forward(self, points, labels):
            return self.layers(points).mean(0).square().sum()

    run(tmp_path, Supervised(Coupled()))
    assert "depends on micro_batch_size" in capsys.readouterr().out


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


def test_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, words = pretrained_case("classes")[0], tokenizer()
    model.save_pretrained("base"), words.save_pretrained("base")
    Path("reviews.csv").write_text("text,label\n" + "a b,0\nc d e,1\n" * 10)
    manual = (ROOT / "docs/own-model.md").read_text("utf-8")
    manual = manual.replace("data_samples/", f"{ROOT.as_posix()}/data_samples/")
    found = {}
    for block in re.findall(r"(?s)```python\n(.*?)```", manual):
        exec(block.replace("distilbert/distilbert-base-uncased", "base"), found)
    assert found["summary"]["balanced_accuracy"] > 0.85
    recalls = [
        (found["is_face"][found["y"][found["val"]] == n] == n).float().mean() for n in (0, 1)
    ]
    assert sum(recalls) / 2 == pytest.approx(found["summary"]["balanced_accuracy"])
    assert torch.equal(found["tuned"].classifier.weight, found["model"].classifier.weight.cpu())
