"""The collectives and the features on GPUs. `gpu/test_jobs.py` starts this.

With `gloo` the ranks may share a GPU. With `adopted`, torch's group has been bound to a device.
"""

import copy
import os
import sys

import torch
import torch.distributed as dist

import mstorch as ms
from mstorch._runtime.comm import MIRROR, Request
from mstorch._runtime.state import current
from mstorch.communication import create_group, init
from programs import in_processes
from programs.calibrates import calibration
from support import close, normal, with_spare_cores

variant = sys.argv[1]
if variant == "adopted":
    dist.init_process_group("nccl", device_id=torch.device("cuda", int(os.environ["LOCAL_RANK"])))
with_spare_cores()
ms.set_context(device_target="GPU")
init("gloo" if variant == "gloo" else None)
rank = current()
assert rank.device.type == "cuda" and (dist.get_backend() == "gloo") == (variant == "gloo")
group, link, terms = rank.transport.everyone, rank.transport, normal(rank.world, 3, 5)
for dtype in (torch.float32, torch.bfloat16, torch.int16):
    every = (torch.tensor(terms) * 8).round().to(rank.device, dtype)
    own, total = every[rank.index].T, every.sum(0).T.float()
    gathered = torch.empty_like(every.mT)
    link.run(Request("all_gather", group, [own] * rank.world, gathered.unbind()), None)()
    close(gathered.float(), every.mT.float())
    link.run(Request("all_to_all", group, [own] * rank.world, gathered.zero_().unbind()), None)()
    close(gathered.float(), every.mT.float())
    close(link.run(Request("all_reduce", group, [own] * rank.world), None)().float(), total)
    close(link.run(Request("reduce_scatter", group, [own] * rank.world), None)().float(), total)
    close(link.broadcast(own, 0, group, None).float(), every[0].T.float())
terms[-1, 0] = torch.nan
close(link.all_reduce(torch.tensor(terms[rank.index]).cuda(), group, None, "max")(), terms.max(0))

if rank.index == 0:  # A group that the others know nothing of must not delay a later one.
    create_group("first", [0])
dist.new_group(list(group))

layer, x = torch.nn.Linear(800, 801), torch.tensor(normal(4, 800))
model = ms.parallelize(torch.nn.Sequential(copy.deepcopy(layer)), {"0": "colwise"})
close(model(x).detach().cpu().numpy(), layer(x))
close(ms.full_state_dict(model.cpu())["0.weight"], layer.weight, 0, 0)
bucket = torch.tensor(normal(2**19))  # It is on the host, and large enough for gloo's ring.
close(link.all_reduce(bucket, group, None, "sum", MIRROR, True)(), rank.world * normal(2**19))

in_processes.tables(rank.index, rank.world)
if rank.world > 1:
    for check in ("training", "large_weights", "operators", "collectives", "errors_and_plans"):
        getattr(in_processes, check)(rank.index, rank.world)
calibration()
in_processes.captured(rank.index, rank.world)
print("passed")
