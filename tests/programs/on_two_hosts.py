"""Trains across hosts, and goes on until `scripts/two_hosts.sh` cuts the link between them."""

import sys

from mstorch import ops
from mstorch.communication import get_group_size, get_rank, init
from programs import in_processes

init()
rank, world = get_rank(), get_group_size()
for check in (in_processes.training, in_processes.large_weights, in_processes.tables):
    check(rank, world)
in_processes.mode("data_parallel")
init(timeout=10)
ops.AllReduce()(ops.ones(3))
sys.stdout.write(f"Rank {rank} of {world} equals one device.\n")
sys.stdout.flush()
while True:
    ops.AllReduce()(ops.ones(3))
