from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from transformers.pytorch_utils import Conv1D

from trainlib.core.errors import UserError
from trainlib.families.chat.dora import (
    AdapterSettings,
    adapt,
    add_adapters,
    fixed_adapters,
    merged_weight,
)
from trainlib.families.gpt.model import GPT, GPTShape
from trainlib.families.gpt.qwen import to_transformers


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def disturb(model):
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight.add_(0.05 * torch.randn_like(weight))
    return model


def peft_twin(base, values, dora=True):
    settings = LoraConfig(
        r=3,
        lora_alpha=5,
        use_dora=dora,
        target_modules=["0"],
        fan_in_fan_out=isinstance(base, Conv1D),
    )
    twin = inject_adapter_in_model(settings, nn.Sequential(deepcopy(base)))
    weights = [weight for weight in twin.parameters() if weight.requires_grad]
    for weight, value in zip(weights, values, strict=True):
        weight.data.copy_(value)
    return twin, weights


def qwen(experts=4):
    return to_transformers(GPT(GPTShape(50, 16, 2, 2, 32, 24, experts, min(experts, 2))))


@pytest.mark.parametrize("dora", [True, False])
@pytest.mark.parametrize(
    "make",
    [lambda: nn.Linear(8, 8, bias=False), lambda: nn.Linear(8, 5), lambda: Conv1D(5, 8)],
    ids=["square", "with bias", "conv1d"],
)
def test_outputs_and_gradients_equal_pefts(make, dora):
    base = make()
    ours = disturb(adapt(base, AdapterSettings(3, 5, dora)))
    theirs, their_weights = peft_twin(base, ours.adapter.parameters(), dora)
    x = torch.randn(2, 4, 8, requires_grad=True)
    torch.testing.assert_close(ours(x), theirs(x))
    torch.testing.assert_close(
        torch.autograd.grad(ours(x).sin().sum(), [x, *ours.adapter.parameters()]),
        torch.autograd.grad(theirs(x).sin().sum(), [x, *their_weights]),
    )


def test_each_stacked_expert_equals_pefts_dora_on_one_linear():
    stack, x = torch.randn(3, 5, 8), torch.randn(4, 8)
    adapter = disturb(AdapterSettings(3, 5).new(stack))
    outputs = x @ adapter(stack).mT
    outputs.sin().sum().backward()
    for expert, matrix in enumerate(stack):
        base = nn.Linear(8, 5, bias=False)
        base.weight.data.copy_(matrix)
        values = adapter.lora_A, adapter.lora_B, adapter.magnitude.view(3, 5)
        theirs, weights = peft_twin(base, [value[expert] for value in values])
        torch.testing.assert_close(outputs[expert], theirs(x))
        ours = adapter.lora_A.grad, adapter.lora_B.grad, adapter.magnitude.grad.view(3, 5)
        torch.testing.assert_close(
            [gradient[expert] for gradient in ours],
            list(torch.autograd.grad(theirs(x).sin().sum(), weights)),
        )


@pytest.mark.parametrize("experts", [1, 4])
@pytest.mark.parametrize("dora", [True, False])
def test_adding_and_merging_leave_the_logits_unchanged(experts, dora):
    plain, ids = qwen(experts), torch.randint(50, (2, 9))
    model, before = deepcopy(plain), plain(ids).logits
    add_adapters(model, AdapterSettings(2, 4, dora))
    torch.testing.assert_close(model(ids).logits, before)
    after = disturb(model)(ids).logits
    assert not torch.allclose(after, before, atol=1e-3)
    plain.load_state_dict({name: merged_weight(model, name) for name in plain.state_dict()})
    torch.testing.assert_close(plain(ids).logits, after)
    with fixed_adapters(model):
        torch.testing.assert_close(model(ids).logits, after)
    model(ids).logits.square().sum().backward()
    assert all(w.grad.any() for w in model.parameters() if w.requires_grad)


def test_targets_are_kinds_or_names_and_spare_the_router_and_the_head():
    def adapted(experts, *targets):
        names = add_adapters(qwen(experts), AdapterSettings(2), *targets)
        return {name.rpartition(".")[2].removesuffix("_proj") for name in names}

    assert adapted(4) == {"q", "k", "v", "o", "gate_up", "down"}
    assert adapted(1, ["feed_forward", "v_proj"]) == {"gate", "up", "down", "v"}
    with pytest.raises(UserError, match="Did you mean q_proj"):
        adapted(1, ["qproj"])
    with pytest.raises(UserError, match="none of the targets"):
        adapted(1, ["experts"])


def test_reading_the_weight_directly_still_trains_the_adapter():
    layer = adapt(nn.Linear(8, 5), AdapterSettings(2))
    F.linear(torch.randn(3, 8), layer.weight).square().sum().backward()
    assert layer.adapter.lora_B.grad.any()


def test_a_row_of_zeros_gives_no_nan():
    base = nn.Linear(8, 5)
    base.weight.data[0] = 0
    layer, x = adapt(base, AdapterSettings(2)), torch.randn(3, 8)
    torch.testing.assert_close(layer(x), base(x))
    layer(x).sum().backward()
    assert all(weight.grad.isfinite().all() for weight in layer.adapter.parameters())
