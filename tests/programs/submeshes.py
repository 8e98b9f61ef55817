"""Two sub-meshes of 4 real processes train different nets, and pass tensors to each other."""

import os
import sys

from engine.test_submeshes import SPLITS, check_two_stages, on_one_device
from mstorch._runtime.comm import SharedMemoryTransport
from mstorch._runtime.state import acting_as, current
from mstorch.communication import init
from support import close

in_memory, want = sys.argv[1] == "shared_memory", on_one_device()
os.environ["MSTORCH_SHARED_MEMORY"] = str(int(in_memory))
init()
assert isinstance(current().transport, SharedMemoryTransport) == in_memory
for parts in SPLITS:
    stage, net = check_two_stages(parts, want)
    with acting_as(current().within(parts[stage])):
        exported = net.trainable_params()[0].to_dtensor()
    assert exported.device_mesh.mesh.flatten().tolist() == list(parts[stage])
    close(exported.full_tensor(), want[stage][0])
print("passed")
