"""The GPT, its balance loss, its generation and its form in transformers."""

from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from trainlib.core.config import TrainConfig
from trainlib.core.errors import UserError
from trainlib.core.optimizers import Updater
from trainlib.data.tokenizers import train_tokenizer
from trainlib.families.gpt import shortcuts
from trainlib.families.gpt.model import (
    GPT,
    GPTShape,
    MixtureOfExperts,
    Routing,
    balance,
    next_token_loss,
)
from trainlib.families.gpt.qwen import load_into, save_gpt, shape_of
from trainlib.models.attention import KVCache
from trainlib.models.sampling import Chooser, Sampling, in_step
from trainlib.recipes.gpt import GPTRecipe, revive


def gpt(experts=4, layers=2, hidden=24):
    torch.manual_seed(0)
    model = GPT(GPTShape(300, 32, layers, 2, 16, hidden, experts, min(experts, 2))).eval()
    for weight in model.parameters():  # far from the start, where every part matters
        weight.data += 0.2 * torch.randn_like(weight)
    return model


@pytest.mark.parametrize(("experts", "hidden"), [(1, 24), (4, 24), (4, 21)])
def test_the_kv_cache_gives_equal_logits(experts, hidden):
    model, ids = gpt(experts, hidden=hidden), torch.randint(300, (2, 12))
    caches = [KVCache(), KVCache()]
    pieces = [model(piece, caches) for piece in ids.split([5, 1, 4, 1, 1], dim=1)]
    torch.testing.assert_close(torch.cat(pieces, 1), model(ids), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("experts", "name"), [(1, "Qwen3"), (4, "Qwen3Moe")])
def test_the_export_gives_equal_logits_in_transformers(tmp_path, experts, name):
    model, ids = gpt(experts), torch.randint(300, (2, 16))
    save_gpt(model, train_tokenizer(["some text"], 300), tmp_path)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(theirs).__name__ == f"{name}ForCausalLM"
    assert theirs.config.max_position_embeddings == 16
    torch.testing.assert_close(theirs(ids).logits, model(ids), atol=1e-4, rtol=0)

    again = GPT(shape_of(tmp_path))
    load_into(again, tmp_path)
    assert torch.equal(again(ids), model(ids))
    with pytest.raises(UserError, match=r"missing.*layers\.2\."):
        load_into(gpt(experts, layers=3), tmp_path)
    with pytest.raises(UserError, match=r"wrong shape.*mlp"):
        load_into(gpt(experts, hidden=16), tmp_path)


@pytest.mark.parametrize("packing", [False, True])
def test_the_recipes_shortcuts_give_the_lessons_loss_and_gradients(gpt_run, packing):
    recipe = GPTRecipe.load(gpt_run, device="cpu")
    recipe.config = recipe.config.replace(packing=packing)
    ids = torch.randint(300, (3, 17), generator=torch.Generator().manual_seed(0))
    ids[:, 6] = recipe.tokenizer.eos_token_id
    batch = {"inputs": ids[:, :-1], "labels": ids[:, 1:], "weight": torch.tensor([1.0, 1.0, 0.0])}
    assert recipe.takes_shortcuts
    found = []
    for recipe.takes_shortcuts in (True, False):
        loss = recipe.loss(batch)
        gradients = torch.autograd.grad(loss.total + loss.penalty, list(recipe.model.parameters()))
        found.append([loss.total, loss.penalty, *gradients])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3)


def test_the_shortcuts_were_written_for_this_code():
    """After a change, hold the CPU block, the sliced loss and the Qwen3 export to the new code.

    Then put the numbers that this test shows into nbs/lib/families/gpt/shortcuts.ipynb.
    """
    found = shortcuts.network_checksum(), shortcuts.checksum(next_token_loss)
    assert found == (shortcuts.USUAL_NETWORK, shortcuts.USUAL_LOSS)


def test_no_tensor_is_left_on_the_cpu():
    assert gpt().to("meta")(torch.zeros(1, 4, dtype=torch.long, device="meta")).is_meta


def routing(choices):
    chosen = torch.tensor([choices])[..., None]
    return Routing(torch.full((1, len(choices), 2), 0.1).scatter(2, chosen, 0.9), chosen)


def test_opposite_collapses_are_both_unbalanced_and_padding_changes_nothing():
    loss, load = balance(
        [routing([0] * 4), routing([1] * 4), routing([0, 1] * 2)], torch.ones(1, 4)
    )
    assert (loss / 4).tolist() == pytest.approx([1.8, 1.8, 1.0])
    padded = [routing([*choices, 1, 1]) for choices in ([0] * 4, [1] * 4, [0, 1] * 2)]
    torch.testing.assert_close(balance(padded, torch.tensor([[1.0] * 4 + [0.0] * 2])), (loss, load))


def test_an_expert_with_probability_but_no_tokens_is_revived():
    def revived():
        torch.manual_seed(0)
        layer, x = MixtureOfExperts(16, 8, 4, 2), torch.randn(1, 400, 16)
        x[..., 0] = 1
        layer.router.data[:, 0] = torch.tensor([1.0, 1.0, 1.0, 0.3])
        _, before = layer(x)
        assert before.probabilities[..., 3].mean() > 0.1
        _, load = balance([before], torch.ones(1, 400))
        assert revive(layer, load[0], Updater(layer, TrainConfig()), seed=1) == [3]
        assert (layer(x)[1].chosen == 3).sum() > 40
        return layer.state_dict()

    torch.testing.assert_close(revived(), revived(), atol=0, rtol=0)


def continue_ids(model, prompt, count, how, stop=None, vocab_size=None):
    choose = Chooser(how, [3], vocab_size)
    choose.start([0])
    return in_step(
        GPTRecipe.stepper(SimpleNamespace(model=model)), {0: prompt}, count, choose, stop
    )[0]


def test_generation_goes_past_the_trained_length_and_repeats_with_a_seed():
    texts = [continue_ids(gpt(), [1] * 20, 40, Sampling(), vocab_size=50) for _ in range(2)]
    assert texts[0] == texts[1]
    assert len(texts[0]) == 40 and max(texts[0]) < 50


@pytest.mark.parametrize("count", [9, 10])  # the window of 16 just holds all, and just does not
def test_padded_prompts_are_continued_as_each_is_alone(gpt_run, count):
    model, prompts, passes = gpt(), [[5], [9, 8, 7, 6, 5, 4, 3], [20, 30, 40]], []
    stop = continue_ids(model, prompts[2], 3, Sampling(0))[-1]
    alone = [continue_ids(model, ids, count, Sampling(0), stop) for ids in prompts]
    recipe = GPTRecipe.load(gpt_run, device="cpu")
    recipe.model = model
    recipe.window = 16
    recipe.tokenizer = type("Tokens", (), {"eos_token_id": stop, "__len__": lambda _: 300})()
    model.norm.register_forward_hook(lambda *_: passes.append(1))
    assert recipe.after(prompts, count, Sampling(0), [0] * 3) == alone
    assert len(set(map(len, alone))) > 1 and (len(passes) <= count) == (count == 9)
