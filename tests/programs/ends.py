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

import pytest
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
    (no_folder := folder.with_name("file")).touch()
    with pytest.raises((OSError, checkpoint.CheckpointError)) as error:
        checkpoint.save(no_folder, net, wait=False).result()
    sys.kept = net, save, error  # as a notebook or a logger does
    count_groups("running")
    if how == "adopted_and_destroyed":
        dist.destroy_process_group()


main(Path(sys.argv[1], "saved"), sys.argv[2])
