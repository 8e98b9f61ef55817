"""Greedy decoding with a small Hugging Face Llama, for `compare.py`.

The floor is transformers' own tensor parallelism with its default cache. Every contender loads the
same folder, and must produce the tokens of one device. A time is that of one `generate`.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.distributed import DistributedConfig

import mstorch as ms
from mstorch import hf
from workloads import Step, device

PROMPT, NEW_TOKENS, VOCABULARY = 16, 32, 4096


@contextmanager
def saved_model() -> Iterator[str]:
    transformers.logging.disable_progress_bar()
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}
    config = LlamaConfig(
        vocab_size=VOCABULARY, num_attention_heads=8, num_key_value_heads=4, **sizes
    )
    with tempfile.TemporaryDirectory() as own:
        if dist.get_rank() == 0:
            torch.manual_seed(0)
            LlamaForCausalLM(config).save_pretrained(own)
        dist.broadcast_object_list(folders := [own])
        yield folders[0]
        dist.barrier()


def _generating(model: LlamaForCausalLM, **options: object) -> Callable[[], Tensor]:
    seeded = torch.Generator().manual_seed(1)
    prompt = torch.randint(3, VOCABULARY, (1, PROMPT), generator=seeded).to(device())
    lengths = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    options |= {"attention_mask": torch.ones_like(prompt), "pad_token_id": 0, "do_sample": False}
    return partial(model.eval().generate, prompt, **lengths, **options)


def one_device(folder: str) -> Step:
    return _generating(LlamaForCausalLM.from_pretrained(folder).to(device()))


def with_transformers(folder: str) -> Step:
    config = DistributedConfig(tp_size=dist.get_world_size())
    return _generating(LlamaForCausalLM.from_pretrained(folder, distributed_config=config))


def with_mstorch(folder: str, captured: bool = False) -> Step:
    model = hf.from_pretrained(LlamaForCausalLM, folder, tp_size=dist.get_world_size())
    if not captured:
        return _generating(model)
    return _generating(ms.capture(model), cache_implementation="static", disable_compile=True)
