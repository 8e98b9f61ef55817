"""`ep_size` on two or four real processes, with the transport that the environment chooses."""

import os

import mstorch as ms
from mstorch._runtime.comm import SharedMemoryTransport
from mstorch._runtime.state import current
from mstorch.communication import init
from mstorch.parallel import data_shard
from pytorch.expert_nets import DENSE, ROUTED, mixture, training
from pytorch.small_net import batch
from support import close, whole

SIZES = [
    {"tp_size": 1},
    {"tp_size": 2},
    {"tp_size": 1, "fsdp_size": -1, "local_batches": True},
]

ids = batch(4)
wanted = {n: whole(training(mixture(), ids.chunk(n))) for n in (1, 2, 4)}
init()
is_shared = isinstance(current().transport, SharedMemoryTransport)
assert is_shared == (os.environ["MSTORCH_SHARED_MEMORY"] == "1")
for sizes in SIZES:
    model = ms.parallelize(mixture(reentrant=False), DENSE | ROUTED, ep_size=2, **sizes)
    index, count = data_shard(model)
    close(training(model, [ids.chunk(count)[index]]), wanted[count])
print("passed")
