"""On the emulator: a Llama's step beside plain torch's on a model of the shard's size."""

import pytest
import torch

import mstorch as ms
from emulator import nccl
from emulator.counting import counting
from mstorch.communication import get_group_size, init
from pytorch.tiny_models import llama

init()
WORLD, IDS = get_group_size(), torch.randint(3, 48, (6, 6)).cuda()


def counted(model):
    """What the third step asks of the GPU."""
    optimizer = torch.optim.AdamW(model.train().parameters())
    for _ in range(3):
        nccl.handed.clear()
        with counting() as counts:
            optimizer.zero_grad()
            model(IDS, labels=IDS).loss.backward()
            sent = sum(item.sent for item in nccl.handed)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    return counts, sent


def model(heads, dtype):
    return llama(heads, heads, 4, vocab_size=48, tie_word_embeddings=False).to(dtype)


for dtype in (torch.float32, torch.bfloat16):
    plain, _ = counted(model(2, dtype).cuda())
    for tp_size in (WORLD, 1):
        ours = model(2 * WORLD, dtype)
        ms.parallelize(ours, {**ours.tp_plan, "lm_head": "colwise"}, tp_size)
        counts, sent = counted(ours)
        planned = ms.explain(lambda x, m=ours: m(x, labels=x).loss.backward(), IDS)
        assert not counts.syncs, counts.syncs
        assert counts.kernels.total() <= 1.15 * plain.kernels.total(), counts.kernels
        # The ranks' shares of a sum differ by an element, where they cannot be equal.
        assert planned.bytes_per_rank == pytest.approx(sent, abs=4 * len(planned.collectives))
print("passed")
