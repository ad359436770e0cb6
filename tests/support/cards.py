"""Stand-ins for kinds of graphics card, and small bases to decide about."""

from types import SimpleNamespace

import torch

from trainlib.core import hardware

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
T4, A100, RTX_4090, H100, B200, RTX_5090 = (7, 5), (8, 0), (8, 9), (9, 0), (10, 0), (12, 0)


def pretend_card(monkeypatch, capability):
    """Makes torch describe a card of some capability. No tensor can be put on it."""
    about = SimpleNamespace(major=capability[0], total_memory=16e9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: about)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch, "set_float32_matmul_precision", lambda name: None)
    alone = SimpleNamespace(process_index=0, num_processes=1)
    monkeypatch.setattr(hardware, "_accelerator", lambda device: alone)


def base_of(kind, **more):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "head_dim": 8}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes | more))
