"""The quicker dropout and cross-entropy, held against PyTorch's."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from trainlib.core.task import IGNORE, token_loss
from trainlib.models.quick_layers import QuickDropout, TokenLoss, quicken_dropout


def test_quick_dropout_drops_its_share_and_repeats_its_mask_from_a_seed():
    quicken_dropout(model := torch.nn.Sequential(torch.nn.Dropout(0.3)))
    assert type(model[0]) is QuickDropout
    x = torch.ones(301, 333, requires_grad=True)
    torch.manual_seed(0)
    first, second = checkpoint(model, x, use_reentrant=False), model(x)
    assert (first == 0).float().mean().item() == pytest.approx(0.3, abs=0.005)
    assert ((first == 0) & (second == 0)).float().mean().item() == pytest.approx(0.09, abs=0.005)
    assert first.max().item() == pytest.approx(1 / 0.7, rel=1e-4)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)
    torch.manual_seed(0)
    assert torch.equal(model(x), first) and torch.equal(model.eval()(x), x)


@pytest.mark.parametrize("seed", range(12))
def test_the_loss_and_its_gradient_are_the_plain_ones(seed):
    torch.manual_seed(seed)
    rows, length, vocabulary = torch.randint(2, 40, (3,)).tolist()
    logits = torch.randn(rows, length, vocabulary) * 4 ** (seed % 4) - 100 * (seed % 2)
    labels = torch.randint(1, vocabulary, (rows, length))
    labels[torch.rand(rows, length) < 0.3] = IGNORE
    if seed % 3 == 0:  # as a model does that forbids its padding token
        logits[..., 0] = -torch.inf
    weight = torch.randint(2, (rows,)).float()
    before = logits.requires_grad_().clone()
    both = [loss(logits, labels, weight) for loss in (TokenLoss(), token_loss)]
    torch.testing.assert_close(*both)
    gradients = [torch.autograd.grad(loss / 7, logits) for loss in both]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)
    assert torch.equal(logits, before)
