import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaRotaryEmbedding

from trainlib.models.attention import KVCache, RMSNorm, SelfAttention, rotation


@pytest.mark.parametrize("kv_heads", [1, 2, 6])
def test_grouped_queries_equal_llamas_with_and_without_a_cache(kv_heads):
    torch.manual_seed(0)
    sizes = LlamaConfig(hidden_size=48, num_attention_heads=6, num_key_value_heads=kv_heads)
    theirs = LlamaAttention(sizes, 0)
    ours = SelfAttention(48, 6, kv_heads, qk_norm=False)
    qkv = torch.cat([theirs.q_proj.weight, theirs.k_proj.weight, theirs.v_proj.weight])
    ours.load_state_dict({"qkv.weight": qkv, "out.weight": theirs.o_proj.weight})
    x = torch.randn(2, 5, 48)
    positions = torch.arange(5)
    causal = torch.full((5, 5), -torch.inf).triu(1)[None, None]
    wanted, _ = theirs(x, LlamaRotaryEmbedding(sizes)(x, positions[None]), causal)
    torch.testing.assert_close(ours(x, rotation(positions, 8)), wanted)

    cache = KVCache()
    parts = [ours(x[:, some], rotation(some, 8), cache) for some in positions.split(3)]
    torch.testing.assert_close(torch.cat(parts, 1), wanted)
    assert cache.held[0].shape == (2, kv_heads, 5, 8)


def test_the_norm_uses_its_epsilon():
    x = torch.full((4,), 1e-3)
    torch.testing.assert_close(RMSNorm(4)(x), torch.full((4,), 2**-0.5))
    torch.testing.assert_close(RMSNorm(4, eps=3e-6)(x), torch.full((4,), 0.5))
