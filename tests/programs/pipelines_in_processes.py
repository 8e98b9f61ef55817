"""Stages on four real processes. The argument is the transport."""

import copy
import os
import sys

import torch

import mstorch as ms
from mstorch._runtime.comm import NcclTransport, SharedMemoryTransport
from mstorch._runtime.state import current
from mstorch.communication import init
from pipelines import test_forwards
from pipelines.nets import PLAN, Net, batch, in_parts, trained
from support import close, is_emulated


def wide_messages(net, x, y):
    """They are larger than what shared memory holds at a time."""
    wide = net.blocks[0](net.first(x)).repeat(1, 100_000)
    h = net.blocks[2](wide[:, :6])
    return (
        (net.last(net.blocks[3](h + (wide * h[:, :1].tanh()).mean(1, True) / 9)) - y)
        .square()
        .mean()
    )


torch.manual_seed(0)
TIED = Net()
TIED.blocks[3].up = TIED.blocks[0].up
CASES = [
    (TIED, PLAN, {"pp_size": 2}),
    (Net(test_forwards.long_skips), {}, {"pp_size": 4, "schedule": "zero_bubble"}),
    (Net(test_forwards.long_skips), {}, {"pp_size": 2, "fsdp_size": 2, "schedule": "interleaved"}),
    (Net(test_forwards.branches_on_an_input), {}, {"pp_size": 2}),
    (Net(test_forwards.branches_on_a_value), {}, {"pp_size": 4, "schedule": "gpipe"}),
    (Net(wide_messages), {}, {"pp_size": 4}),
]
BATCHES = [batch(seed=seed) for seed in range(2)]

copies = [copy.deepcopy(model) for model, *_ in CASES]
wanted = [trained(in_parts(model, 4), model, BATCHES) for model in copies]
transport = sys.argv[1] if sys.argv[1:] else "nccl"
os.environ["MSTORCH_SHARED_MEMORY"] = str(int(transport == "shared_memory"))
init(check_collectives=transport == "checked")
assert isinstance(current().transport, SharedMemoryTransport) == (transport == "shared_memory")
if transport == "nccl" and not is_emulated():  # The GPUs' transport, on gloo's groups.
    current().connect(NcclTransport(current().transport, "cpu"))
for (model, plan, sizes), want in zip(CASES, wanted):
    ms.parallelize(model, plan, micro_batches=4, **sizes)
    close(trained(model, model, BATCHES), want, 1e-3, 1e-4)
    assert set(model.state_dict()) == set(copies[0].state_dict())
sys.stdout.write("passed\n")
