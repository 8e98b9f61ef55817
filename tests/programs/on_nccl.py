"""The GPU transport's collectives, and training through it. `pytest -m cuda` starts this."""

import torch
import torch.distributed as dist

from mstorch._runtime.comm import Request
from mstorch._runtime.state import current
from mstorch.communication import init
from programs import in_processes
from support import close, normal

init()
rank = current()
assert dist.get_backend() == "nccl"
group, link, terms = rank.transport.everyone, rank.transport, normal(rank.world, 3, 5)
for dtype in (torch.float32, torch.bfloat16, torch.int16):
    every = (torch.tensor(terms) * 8).round().to(rank.device, dtype)
    own, total = every[rank.index].T, every.sum(0).T.float()
    gathered = torch.empty_like(every.mT)
    link.start(Request("all_gather", group, [own] * rank.world, gathered.unbind()))()
    close(gathered.float(), every.mT.float())
    link.start(Request("all_to_all", group, [own] * rank.world, gathered.zero_().unbind()))()
    close(gathered.float(), every.mT.float())
    close(link.start(Request("all_reduce", group, [own] * rank.world))().float(), total)
    close(link.start(Request("reduce_scatter", group, [own] * rank.world))().float(), total)
    close(link.broadcast(own, 0, group, None).float(), every[0].T.float())
in_processes.tables(rank.index, rank.world)
if rank.world > 1:
    in_processes.training(rank.index, rank.world)
    in_processes.large_weights(rank.index, rank.world)
print("passed")
