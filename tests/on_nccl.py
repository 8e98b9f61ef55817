"""The GPU transport's collectives, and training through it. `pytest -m cuda` starts this."""

import torch
import torch.distributed as dist

import in_processes
from mstorch._runtime.rank import current
from mstorch._runtime.transport import MAIN
from mstorch.communication import init
from support import close, normal

init()
rank = current()
assert dist.get_backend() == "nccl"
group, link, terms = rank.everyone, rank.transport, normal(rank.world, 3, 5)
for dtype in (torch.float32, torch.bfloat16, torch.int16):
    every = (torch.tensor(terms) * 8).round().to(rank.device, dtype)
    own, total = every[rank.index].T, every.sum(0).T.float()
    gathered = torch.empty_like(every.mT)
    link.exchange("all_gather", [own] * rank.world, gathered.unbind(), group)()
    close(gathered.float(), every.mT.float())
    link.exchange("all_to_all", [own] * rank.world, gathered.zero_().unbind(), group)()
    close(gathered.float(), every.mT.float())
    close(link._all_reduce(own, group, "sum", MAIN, False)().float(), total)
    close(link.reduce_scatter([own] * rank.world, group).float(), total)
    close(link.broadcast(own, 0, group).float(), every[0].T.float())
in_processes.tables(rank.index, rank.world)
if rank.world > 1:
    in_processes.training(rank.index, rank.world)
    in_processes.large_weights(rank.index, rank.world)
print("passed")
