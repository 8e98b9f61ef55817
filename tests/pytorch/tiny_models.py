"""Hugging Face's architectures at a tiny size, with random weights."""

import pytest
import torch

IDS = torch.randint(3, 51, (4, 6), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(6) >= torch.tensor([[2], [0], [0], [1]])).long()
GPT2_PLAN = {
    "*.c_attn": "colwise",
    "*.c_fc": "colwise",
    "*.c_proj": "rowwise",
    "lm_head": "colwise",
}
_COMMON = {
    "vocab_size": 51,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def llama(heads=4, groups=2, layers=2, dropout=0.0, **options):
    pytest.importorskip("transformers")
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        hidden_size=heads * 4,
        intermediate_size=30,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=groups,
        attention_dropout=dropout,
        **{"tie_word_embeddings": True, **_COMMON, **options},
    )
    return LlamaForCausalLM(config)


def mixtral(experts=4, **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": experts}
    config = transformers.MixtralConfig(**{**sizes, **heads, **_COMMON, **options})
    return transformers.MixtralForCausalLM(config)


def gpt2(dropout=0.0, **options):
    pytest.importorskip("transformers")
    from transformers import GPT2Config, GPT2LMHeadModel

    rates = dict.fromkeys(["attn_pdrop", "resid_pdrop", "embd_pdrop"], dropout)
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 4, "n_positions": 32}
    return GPT2LMHeadModel(GPT2Config(**sizes, **rates, **_COMMON, **options))


def fine_tuned(model, steps):
    """The losses of some steps, and then the parameters."""
    optimizer, losses = torch.optim.SGD(model.train().parameters(), 0.1, momentum=0.9), []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(model(IDS, attention_mask=MASK, labels=IDS).loss)
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return [*losses, *model.parameters()]
