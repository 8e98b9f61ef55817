"""A Module's sharded weights and local batches in real processes: on gloo, then as for NCCL."""

import torch
import torch.distributed.nn as differentiable

import mstorch as ms
from mstorch._runtime.comm import NcclTransport
from mstorch._runtime.state import current
from mstorch.communication import init
from mstorch.parallel import _fully_sharded, data_shard
from pytorch.small_net import PLAN, batch, loss_of, net, trained
from pytorch.test_custom_functions import Cube
from support import close, cut, leaf, normal, refuse_what_nccl_refuses, whole

OPTIONS = [
    ({}, {"fsdp_size": 2, "compute_dtype": torch.float64}),
    (PLAN, {"fsdp_size": 2, "cpu_offload": True}),
    ({}, {"local_batches": True}),
    (PLAN, {"fsdp_size": 2, "local_batches": True}),
]


def train(model, parts=(0, 1)):
    """Each step has two micro-batches, of which a replica takes its rows."""

    def backward(step):
        first, second = (batch(4, seed=2 * step + i).chunk(parts[1])[parts[0]] for i in range(2))
        with getattr(model, "no_sync", torch.enable_grad)():
            loss_of(model, first).backward()
        loss_of(model, second).backward()

    return whole(trained(model, backward, 2))


def model():
    made = net(frozen=True, reentrant=False, layers=2)
    made.layers[0].down.register_forward_hook(lambda m, _, out: Cube.apply(out))
    return made


def check(want):
    for plan, options in OPTIONS:
        sharded = ms.parallelize(model(), plan, **options)
        close(train(sharded, data_shard(sharded)), want, atol=1e-4)


_fully_sharded._LEAST_BUCKET_BYTES = 256
want = train(model())
init()
check(want)

ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel")
x = cut(leaf(normal(4, 3)), 1, 1)
total = ms.parallel.local_map(lambda t: differentiable.all_reduce(t[0]), ((4, 1),), (None,))(x)
sums = normal(4, 3).sum(0)
close([total, torch.autograd.grad(total.square().sum(), x)[0][1]], [sums, 2 * sums])
ms.reset_auto_parallel_context()

if current().device.type == "cpu":
    refuse_what_nccl_refuses(setattr)
    current().connect(NcclTransport(current().transport, "cpu"))
    check(want)
print("passed")
