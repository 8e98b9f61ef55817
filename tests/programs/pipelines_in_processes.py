"""Stages on four real processes. The environment chooses the transport."""

import copy
import os
import sys
import time

import torch

import mstorch as ms
from mstorch._runtime.comm import DebugTransport, NcclTransport, SharedMemoryTransport
from mstorch._runtime.state import current
from mstorch.communication import get_rank, init
from pipelines import test_forwards
from pipelines.nets import PLAN, Net, batch, in_parts, trained
from support import close


def wide_messages(net, x, y):
    """They are larger than what shared memory holds at a time."""
    wide = net.blocks[0](net.first(x)).repeat(1, 90_000)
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


def train_all(cases):
    for model, plan, sizes, want in cases:
        net = ms.parallelize(copy.deepcopy(model), plan, micro_batches=4, **sizes)
        close(trained(net, net, BATCHES), want, 1e-3, 1e-4)
        assert set(net.state_dict()) == set(model.state_dict())


def record_a_straggler():
    """Only rank 0 writes the page, while the others go on into a collective."""
    net = ms.parallelize(copy.deepcopy(TIED), PLAN, pp_size=2, micro_batches=2)
    with ms.record() as plan:
        time.sleep(0.5 * (get_rank() == 3))
        net(*batch()).backward()
        time.sleep(0.2 * (get_rank() == 2))
    if get_rank() == 0:
        page = plan.to_html()
        assert all(f"rank {rank}, stage {rank // 2}" in page for rank in range(4))
        assert "rank 1 waits for rank 3" in page and page.count(">forward of micro-batch") == 8


copies = [copy.deepcopy(model) for model, *_ in CASES]
cases = [(*case, trained(in_parts(net, 4), net, BATCHES)) for case, net in zip(CASES, copies)]
init()
in_memory = os.environ["MSTORCH_SHARED_MEMORY"] == "1"
assert isinstance(current().transport, SharedMemoryTransport) == in_memory
record_a_straggler()
train_all(cases)
if not (in_memory or isinstance(network := current().transport, NcclTransport)):
    for transport in (NcclTransport(network, "cpu"), DebugTransport(network)):
        current().connect(transport)  # The first is the GPUs' transport, on gloo's groups.
        train_all(cases[:3:2])
sys.stdout.write("passed\n")
