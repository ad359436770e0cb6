"""The quick block for a CPU stands in for the plain one."""

import pytest
import torch

from trainlib.families.gpt.model import GPT, GPTShape


@pytest.mark.parametrize("experts", [(1, 1), (4, 2), (40, 1)])  # of 40, some get no token
@pytest.mark.parametrize("masked", [False, True])
def test_the_quick_cpu_block_has_the_plain_ones_gradients(experts, masked):
    torch.manual_seed(0)
    model, ids = GPT(GPTShape(50, 24, 2, 3, 9, 10, *experts)), torch.randint(50, (3, 9))
    for weight in model.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    mask = torch.ones(3, 1, 9, 9, dtype=torch.bool).tril().triu(-2) if masked else None
    found, towards = [], torch.randn(3, 9, 24)
    for quick in (True, False):
        features, routings = model.features(ids, mask=mask, quick=quick)
        total = (features * towards).sum() + sum(r.probabilities.square().sum() for r in routings)
        found.append([features, *torch.autograd.grad(total, list(model.parameters()))])
    assert not torch.equal(found[0][0], found[1][0])  # they round differently
    for quick, plain in zip(*found, strict=True):
        assert torch.allclose(quick, plain, rtol=1e-3, atol=1e-4)


def test_a_hook_on_a_layer_still_runs_in_training():
    model, seen = GPT(GPTShape(50, 24, 1, 3, 9, 10)), []
    model.blocks[0].mlp.down.register_forward_hook(lambda *_: seen.append(1))
    model.features(torch.zeros(1, 4, dtype=torch.long), quick=True)
    assert seen
