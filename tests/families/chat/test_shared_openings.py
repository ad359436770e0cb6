"""Rows that begin alike are run once, in training and in generating, with the same results."""

import pytest
import torch
from chats import byte_tokenizer, save_base

from trainlib.core.task import IGNORE
from trainlib.families.chat import causal, dora
from trainlib.families.chat.tuning import reply_losses
from trainlib.models.sampling import Chooser, Sampling


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("base"), byte_tokenizer()).eval()


@pytest.mark.parametrize("seed", range(30))
def test_any_tree_of_rows_has_the_losses_of_a_plain_batch(model, seed):
    torch.manual_seed(seed)
    ids = torch.randint(2, (seed % 7 + 1, 9))  # of two tokens, so that many rows begin alike
    labels = torch.randint(200, (len(ids), 9 - seed % 3))
    labels[torch.rand(labels.shape) < 0.5] = IGNORE
    labels[-1, 0] = 5
    plain = reply_losses(model(ids).logits[:, seed % 3 :], labels)
    assert torch.allclose(causal.token_losses(model, ids, labels), plain, atol=1e-4)


@pytest.mark.parametrize("opening", [[], [9, 9]])
def test_a_prompt_that_is_asked_again_gets_the_replies_that_it_gets_alone(model, opening):
    prompts = [opening + ids for ids in ([5, 6, 7], [8], [5, 6, 7], [4, 4], [8])]

    def replies(some, seeds):
        return causal.continue_prompts(model, some, 5, Chooser(Sampling(1.0), seeds))

    assert replies(prompts, range(5)) == [replies([p], [n])[0] for n, p in enumerate(prompts)]


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_with_its_adapters_off_a_model_is_its_base(tmp_path, kind):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    model = save_base(tmp_path, byte_tokenizer(), kind, **sizes if kind != "llama" else {}).eval()
    ids = torch.tensor([[5, 6, 7]])
    base = model(ids).logits
    dora.add_adapters(model, dora.AdapterSettings())
    for weight in model.parameters():
        weight.data += 0.1 * weight.requires_grad
    tuned = model(ids).logits
    with dora.adapters_off(model):
        assert torch.equal(model(ids).logits, base)
    assert torch.equal(model(ids).logits, tuned) and not torch.allclose(tuned, base, atol=0.01)
