"""A Llama training step under `pp_size`, against torch.distributed.pipelining.

    OMP_NUM_THREADS=1 mstorch run -n 2 benchmarks/pipeline_step.py [--tokens 8 256] [--width 512]

mstorch gets the unedited model, and torch gets the same layers split by hand. Both must first agree
on the losses of some steps. A step lasts until its last rank has ended. Times are medians of the
ratios in interleaved rounds.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import pipelining
from transformers import LlamaConfig, LlamaForCausalLM

import mstorch as ms
from llama_step import parse, seconds
from mstorch.communication import get_group_size, get_rank, init

PARTS, VOCABULARY = 8, 1024
Step = Callable[[], float]
SCHEDULES = {  # torch's class, and the chunks of a rank
    "1f1b": (pipelining.Schedule1F1B, 1),
    "gpipe": (pipelining.ScheduleGPipe, 1),
    "interleaved": (pipelining.ScheduleInterleaved1F1B, 2),
    "zero_bubble": (pipelining.ScheduleInterleavedZeroBubble, 1),
}


def llama(width: int, layers: int) -> LlamaForCausalLM:
    torch.manual_seed(0)
    sizes = {
        "hidden_size": width,
        "intermediate_size": width * 11 // 4,
        "num_hidden_layers": layers,
    }
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_attention_heads=8, **sizes))


class Chunk(nn.Module):
    def __init__(self, model: LlamaForCausalLM, index: int, count: int) -> None:
        super().__init__()
        body, size = model.model, len(model.model.layers) // count
        self.first = body.embed_tokens if index == 0 else nn.Identity()
        self.layers, self.rotary = body.layers[index * size : (index + 1) * size], body.rotary_emb
        self.last = nn.Sequential(body.norm, model.lm_head) if index == count - 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        angles = self.rotary(x, torch.arange(x.shape[1], device=x.device)[None])
        for layer in self.layers:
            x = layer(x, position_embeddings=angles)
        return self.last(x)


def next_token_loss(logits: Tensor, ids: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), F.pad(ids[:, 1:], (0, 1), value=-100).flatten())


def by_hand(model: LlamaForCausalLM, ids: Tensor, name: str) -> Step:
    (kind, rounds), rank, world = SCHEDULES[name], get_rank(), get_group_size()
    count = world * rounds
    chunks = {i: Chunk(model, i, count).to(ids.device) for i in range(rank, count, world)}
    stages = [pipelining.PipelineStage(chunk, i, count, ids.device) for i, chunk in chunks.items()]
    is_single = issubclass(kind, pipelining.schedules.PipelineScheduleSingle)
    schedule = kind(stages[0] if is_single else stages, PARTS, next_token_loss)
    optimizer = torch.optim.SGD(nn.ModuleList(chunks.values()).parameters(), 0.01)

    def step() -> float:
        optimizer.zero_grad()
        losses: list[Tensor] = []
        schedule.step(*[ids] * (rank == 0), target=ids, losses=losses, return_outputs=False)
        optimizer.step()
        return sum(loss.item() for loss in losses) / PARTS

    return step


def unedited(model: LlamaForCausalLM, ids: Tensor, name: str) -> Step:
    ms.parallelize(model, {}, pp_size=get_group_size(), micro_batches=PARTS, schedule=name)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step() -> float:
        optimizer.zero_grad()
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def main() -> None:
    options = parse(__doc__, tokens=(8, 256), rounds=11)
    init()
    torch.manual_seed(1)
    ids = torch.randint(VOCABULARY, options.tokens).to(ms.Tensor(0).device)
    is_last = get_rank() == get_group_size() - 1
    for name in SCHEDULES:
        models = (llama(options.width, options.layers).train() for _ in range(2))
        steps = [make(model, ids, name) for make, model in zip((unedited, by_hand), models)]
        for _ in range(2):
            ours, theirs = (step() for step in steps)
            assert not is_last or abs(ours / theirs - 1) < 1e-4, (ours, theirs)
        times = [[seconds(step) for step in steps] for _ in range(options.rounds)]
        dist.all_reduce(slowest := torch.tensor(times, device=ids.device), dist.ReduceOp.MAX)
        rounds = slowest.tolist()
        ratio = statistics.median(ours / theirs for ours, theirs in rounds)
        base = statistics.median(theirs for _, theirs in rounds)
        if is_last:
            print(f"{name:12} {ratio:.2f} times torch's {base * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
