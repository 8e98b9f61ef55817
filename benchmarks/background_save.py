"""How long a save holds training up: in the background, against a blocking one.

mstorch run -n 2 benchmarks/background_save.py [--folder DIR] [--width N] [--data-parallel]
"""

from __future__ import annotations

import argparse
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import mstorch as ms
from mstorch import checkpoint
from mstorch.communication import get_rank, init


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    """The seconds until the last rank is through, and the result."""
    dist.barrier()
    start = time.perf_counter()
    result = work()
    dist.barrier()
    return time.perf_counter() - start, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="on the disk to measure; by default the temporary one")
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--data-parallel", action="store_true", help="replicate every weight")
    args = parser.parse_args()
    init()
    torch.manual_seed(0)
    width, layers = args.width, torch.nn
    net = layers.Sequential(
        *(
            layers.Sequential(layers.Linear(width, 4 * width), layers.Linear(4 * width, width))
            for _ in range(4)
        )
    )
    ms.parallelize(net, {} if args.data_parallel else {"*.0": "colwise", "*.1": "rowwise"})
    optimizer = torch.optim.AdamW(net.parameters(), 1e-4)
    folders = [tempfile.mkdtemp(dir=args.folder) if get_rank() == 0 else None]
    dist.broadcast_object_list(folders)
    folder = str(folders[0])

    def step() -> None:
        optimizer.zero_grad()
        net(torch.randn(8, width)).square().mean().backward()
        optimizer.step()

    blocking, background = [], []
    for _ in range(args.rounds + 1):
        step()
        blocking.append(timed(lambda: checkpoint.save(folder, net, optimizer))[0])
        step()
        seconds, saving = timed(lambda: checkpoint.save(folder, net, optimizer, wait=False))
        background.append(seconds)
        saving.result()
    if get_rank() == 0:
        shutil.rmtree(folder)
        size = 3 * sum(p.numel() * 4 for p in net.parameters()) / 2**20
        slow, quick = (statistics.median(times[1:]) for times in (blocking, background))
        print(
            f"{size:.0f} MiB: a blocking save takes {slow * 1e3:.0f} ms, and one in the background "
            f"{quick * 1e3:.0f} ms, or {quick / slow:.2f} of that"
        )


if __name__ == "__main__":
    main()
