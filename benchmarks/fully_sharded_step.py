"""A Llama-style training step under `parallelize`, against torch's `fully_shard` and DDP.

    OMP_NUM_THREADS=1 mstorch run -n 2 benchmarks/fully_sharded_step.py [--width 512] [--layers 4]

All take the same model, global batch and optimizer, and must first agree on the losses of some
steps. Times are medians of the ratios in interleaved rounds.
"""

from __future__ import annotations

import copy
import statistics
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import mstorch as ms
from llama_step import VOCABULARY, Llama, parse, seconds, stepper
from mstorch.communication import get_group_size, get_rank, init

PAIRS = {
    "fsdp_size=-1": "FSDP2",
    "fsdp_size=-1, local_batches": "FSDP2",
    "an empty plan": "DDP",
    "an empty plan, local_batches": "DDP",
}


def fsdp2(model: Llama) -> nn.Module:
    for layer in model.layers:
        fully_shard(layer)
    return fully_shard(model)


def trainer(model: nn.Module, batch: Tensor) -> Callable[[], float]:
    return stepper(model, torch.optim.AdamW(model.parameters(), 1e-4), batch)


def contenders(plain: Llama, batch: Tensor) -> dict[str, Callable[[], float]]:
    def ours(**options: int) -> nn.Module:
        return ms.parallelize(copy.deepcopy(plain), {}, **options)

    own = batch.chunk(get_group_size(), 1)[get_rank()]
    return {
        "fsdp_size=-1": trainer(ours(fsdp_size=-1), batch),
        "fsdp_size=-1, local_batches": trainer(ours(fsdp_size=-1, local_batches=True), own),
        "FSDP2": trainer(fsdp2(copy.deepcopy(plain)), own),
        "an empty plan": trainer(ours(), batch),
        "an empty plan, local_batches": trainer(ours(local_batches=True), own),
        "DDP": trainer(DistributedDataParallel(plain), own),
    }


def main() -> None:
    options = parse(__doc__)
    init()
    torch.manual_seed(0)
    device = ms.Tensor(0).device
    batch = torch.randint(VOCABULARY, (2, *options.tokens)).to(device)
    steps = contenders(Llama(options.width, options.layers).to(device), batch)
    for _ in range(3):
        losses = torch.tensor([step() for step in steps.values()], device=device)
        torch.distributed.all_reduce(losses)  # A replica's own loss is not the batch's.
        torch.testing.assert_close(losses, losses[-1].expand_as(losses), rtol=1e-4, atol=0)
    rounds = [{name: seconds(step) for name, step in steps.items()} for _ in range(options.rounds)]
    for ours, theirs in PAIRS.items() if get_rank() == 0 else ():
        ratio = statistics.median(times[ours] / times[theirs] for times in rounds)
        base = statistics.median(times[theirs] for times in rounds)
        print(f"{ours:30} {ratio:.2f} times {theirs}'s {base * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
