"""Each kind of card gets a way to run experts that suits it."""

import sys
from itertools import product

import pytest
import torch
from cards import A100, B200, CPU, CUDA, H100, RTX_4090, RTX_5090, T4, base_of, pretend_card

from trainlib.families.chat import causal
from trainlib.families.chat.causal import suit_experts
from trainlib.families.chat.dora import AdapterSettings, add_adapters
from trainlib.families.gpt.model import MixtureOfExperts
from trainlib.models import experts


@pytest.mark.skipif(sys.platform != "linux", reason="the grouped kernel is built for Linux")
@pytest.mark.parametrize("capability", [T4, A100, RTX_4090, H100, B200, RTX_5090])
def test_the_grouped_product_is_used_only_where_it_has_a_kernel(monkeypatch, capability):
    pretend_card(monkeypatch, capability)
    many, few, has_it = torch.empty(8, 16, 8), torch.empty(4, 16, 8), capability in (H100, B200)
    routes = [experts._route(CUDA, torch.bfloat16, down, 2) for down in (many, few)]
    others = [experts._in_blocks, experts._all_then_pick]
    assert routes == ([experts._grouped] * 2 if has_it else others)
    assert experts._route(CUDA, torch.float16, many, 2) is experts._in_blocks
    assert experts._route(CPU, torch.float32, many, 2) is experts._grouped


@pytest.mark.parametrize(
    ("tokens", "routing"), list(product([1, 5, 33], ["random", "one", "edge"]))
)
def test_blocks_give_the_plain_outputs_and_gradients_however_tokens_are_routed(tokens, routing):
    torch.manual_seed(0)
    layer = MixtureOfExperts(12, 6, 8, 2).double()
    x = torch.randn(tokens, 12, dtype=torch.float64, requires_grad=True)
    chosen = torch.rand(tokens, 8).topk(2).indices
    if routing != "random":
        chosen[:] = torch.tensor([7, 2])
    if routing == "edge":  # the other experts each begin a block for a single token
        chosen[:6, 1] = torch.arange(6)[:tokens]
    inputs, found = (x, layer.gate_up, layer.down), []
    for run in (experts._in_blocks, experts._all_then_pick):
        out = run(x, chosen, *inputs[1:])
        found.append([out, *torch.autograd.grad(1e6 * out.square().sum(), inputs)])
    torch.testing.assert_close(*found, atol=1e-12, rtol=1e-9)


def test_blocks_ask_for_no_value_and_keep_far_less_than_running_every_expert():
    """A tensor on the meta device has no values, so any wait for one would fail."""
    layer = MixtureOfExperts(64, 128, 32, 2).to("meta")
    x, chosen = torch.empty(4096, 64, device="meta"), torch.zeros(4096, 2).long().to("meta")

    def kept_by(run):
        sizes = []

        def note(tensor):
            sizes.append(tensor.numel())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            out = run(x, chosen, layer.gate_up, layer.down)
        out.sum().backward()
        return sum(sizes)

    assert 6 * kept_by(experts._in_blocks) < kept_by(experts._all_then_pick)
    blocks = experts.blocks_for(chosen, 32)
    assert len(blocks.owners) * blocks.size < 2 * chosen.numel()


def test_blocks_compile_into_one_graph():
    layer, x = MixtureOfExperts(16, 8, 8, 2), torch.randn(9, 16)
    given = x, torch.rand(9, 8).topk(2).indices, layer.gate_up, layer.down
    compiled = torch.compile(experts._in_blocks, backend="aot_eager", fullgraph=True)
    found = [
        torch.autograd.grad(run(*given).sum(), given[2:]) for run in (compiled, experts._grouped)
    ]
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("qwen3_moe", {"num_experts": 6, "moe_intermediate_size": 12}),
        ("mixtral", {"num_local_experts": 6}),
        ("gpt_oss", {"num_local_experts": 6}),  # transposed, with biases and a gate of its own
    ],
)
def test_a_bases_experts_train_alike_in_blocks_and_its_export_does_not_name_them(
    tmp_path, monkeypatch, kind, sizes
):
    pretend_card(monkeypatch, A100)
    model, ids = base_of(kind, num_experts_per_tok=2, **sizes), torch.randint(64, (2, 7))
    for name, weight in model.named_parameters():
        if ".experts." in name:
            torch.nn.init.normal_(weight, std=0.3)

    def results():
        loss = model(ids, labels=ids).loss
        return loss, torch.autograd.grad(loss, [w for w in model.parameters() if w.requires_grad])

    model.set_experts_implementation("eager")
    plain = results()
    suit_experts(model, CUDA)
    assert model.config._experts_implementation == "trainlib_blocks"
    monkeypatch.delattr(torch.nn.functional, "grouped_mm")
    torch.testing.assert_close(results(), plain)

    add_adapters(model, AdapterSettings(rank=2), ["experts"])
    torch.testing.assert_close(results()[0], plain[0])
    causal.save_merged(model, tmp_path)
    assert "trainlib_blocks" not in (tmp_path / "config.json").read_text()

    layer = model.model.layers[0].mlp.experts.to("meta")
    chosen = torch.zeros(5, 2, dtype=torch.long, device="meta")
    layer(torch.empty(5, 16, device="meta"), chosen, chosen.float()).sum().backward()


@pytest.mark.skipif(sys.platform != "linux", reason="the grouped kernel is built for Linux")
def test_a_base_in_bf16_keeps_the_grouped_kernel_on_an_h100(monkeypatch):
    pretend_card(monkeypatch, H100)
    model = base_of("mixtral").bfloat16()
    before = model.config._experts_implementation
    suit_experts(model, CUDA)
    assert model.config._experts_implementation == before
    suit_experts(model.float(), CUDA)
    assert model.config._experts_implementation == "trainlib_blocks"
