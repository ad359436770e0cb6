"""The routes through stacked experts."""

import torch

from trainlib.families.gpt.model import MixtureOfExperts
from trainlib.models.experts import _all_then_pick, _grouped


def test_grouped_experts_have_the_plain_gradients_even_with_an_idle_expert():
    layer, x = MixtureOfExperts(16, 8, 4, 2), torch.randn(6, 16, requires_grad=True)
    chosen, inputs = torch.tensor([[0, 3], [3, 2]] * 3), (x, layer.gate_up, layer.down)
    grouped, plain = (
        torch.autograd.grad(run(x, chosen, *inputs[1:]).square().sum(), inputs)
        for run in (_grouped, _all_then_pick)
    )
    torch.testing.assert_close(grouped, plain)
    assert not grouped[1][1].any()
