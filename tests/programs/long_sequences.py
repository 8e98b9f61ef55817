"""`cp_size` on four real processes, with the transport that the environment chooses."""

import copy
import os

import torch

import mstorch as ms
from mstorch._runtime.comm import SharedMemoryTransport
from mstorch._runtime.state import current
from mstorch.communication import init
from pytorch.test_long_sequences import PLAN, Decoder, steps
from support import close, whole

torch.manual_seed(0)
CASES = [
    (Decoder(2, 1, "causal"), {}, {"cp_size": 4}),
    (Decoder(4, 4, "sliding"), {}, {"cp_size": 4, "fsdp_size": 4}),
    (Decoder(2, 2, "packed", reentrant=False), PLAN, {"cp_size": 2}),
    (Decoder(3, 1, "padded"), {}, {"cp_size": 2, "local_batches": True}),
]

wanted = [whole(steps(copy.deepcopy(model), count=2)) for model, *_ in CASES]
init()
is_shared = isinstance(current().transport, SharedMemoryTransport)
assert is_shared == (os.environ["MSTORCH_SHARED_MEMORY"] == "1")
for (model, plan, sizes), want in zip(CASES, wanted):
    close(steps(ms.parallelize(model, plan, strict=True, **sizes), count=2), want, atol=1e-4)
print("passed")
