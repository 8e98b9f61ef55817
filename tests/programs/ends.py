"""A job that trains, saves and ends: `ends.py FOLDER HOW`. It counts the groups that still run.

A thread of gloo's that outlives the program aborts it only now and then, but can always be seen.
"""

import atexit
import os
import sys
import weakref
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import torch
import torch.distributed as dist

import mstorch as ms
from mstorch import checkpoint, communication
from support import with_spare_cores


def count_groups(when):
    threads = 0
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # It has just ended.
            threads += "gloo_runloop" in (thread / "comm").read_text()
    os.write(1, f"{when} {threads // 2}\n".encode())


def main(folder, how):
    weakref.finalize(sys, count_groups, "left")  # The first one runs last.
    with_spare_cores()
    if how != "opened":
        import_module("torch.distributed.nn")  # Imported after the next line, it keeps the group.
        dist.init_process_group("gloo")
    if how == "adopted":
        atexit.register(lambda: checkpoint.save(folder, net, step=2, wait=False).result())
    communication.init("gloo")
    torch.manual_seed(0)
    net = ms.parallelize(torch.nn.Linear(1024, 1024), {})
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for _ in range(2):
        net(torch.randn(8, 1024)).sum().backward()
        optimizer.step()
    save = checkpoint.save(folder, net, wait=False)
    try:
        checkpoint.save(__file__, net, wait=False).result()
    except (OSError, checkpoint.CheckpointError) as error:
        sys.kept = net, save, error  # as a notebook or a logger does
    count_groups("running")
    if how == "adopted_and_destroyed":
        dist.destroy_process_group()


main(*sys.argv[1:])
