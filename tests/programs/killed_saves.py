"""Kill two ranks' saves at random moments: `python killed_saves.py FOLDER KILLS [MODE]`.

The mode is "blocking" or "background". By default they take turns.

The ranks are forked, which spares them the imports, and meet over gloo on loopback.
"""

import faulthandler
import multiprocessing
import os
import random
import sys
import tempfile
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint

import mstorch as ms
from mstorch import checkpoint, ops
from mstorch.communication import init
from support import Fn, normal

START = torch.tensor(normal(512, 256)).mul(100).round()


def build(ranks):
    negate = ops.Neg().shard(((ranks, 1),))
    return Fn(lambda self: negate(self.w), w=START.numpy(), b=START[0].numpy())


def keep_saving(folder, store, rank, committed, wait):
    faulthandler.dump_traceback_later(50)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    init("gloo")
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", full_batch=True)
    net = build(2)
    net()
    step = checkpoint.load(folder, net).step if checkpoint.exists(folder) else 0
    net.w.add_(1), net.b.add_(1)
    while True:
        step += 1
        try:
            saving = checkpoint.save(folder, net, step=step, wait=wait)
            net.w.add_(1), net.b.add_(1)  # Training goes on while the thread writes.
            if saving:
                saving.result()
        except RuntimeError:  # The other rank is gone.
            os._exit(1)
        committed[rank] = step


def kill_once(folder, rng, wait):
    """Returns the last step of which a rank was told that it is saved."""
    fork = multiprocessing.get_context("fork")
    committed = fork.RawArray("q", 2)
    with tempfile.TemporaryDirectory() as scratch:
        ranks = [
            fork.Process(target=keep_saving, args=(folder, f"{scratch}/store", i, committed, wait))
            for i in range(2)
        ]
        try:
            for rank in ranks:
                rank.start()
            while not all(committed):
                assert all(rank.is_alive() for rank in ranks), "the save after a kill failed"
                time.sleep(0.005)
            time.sleep(rng.uniform(0, 0.1))
            for rank in rng.choice([ranks[:1], ranks[1:], ranks]):
                rank.kill()
            for rank in ranks:
                rank.join(60)
                assert rank.exitcode, "a rank hangs"
        finally:
            for rank in filter(fork.Process.is_alive, ranks):
                rank.kill()
    return max(committed)


def main(folder, kills, mode):
    torch.set_num_threads(1)
    ms.set_context(device_target="CPU")
    rng, interrupted = random.Random(0), 0
    for kill in range(kills):
        wait = mode == "blocking" if mode else kill % 2 == 0
        committed, net = kill_once(folder, rng, wait), build(1)
        interrupted += len(os.listdir(folder)) > 3
        step = checkpoint.load(folder, net).step
        assert step in (committed, committed + 1), (step, committed)
        assert torch.equal(net.w, START + step) and torch.equal(net.b, START[0] + step)
    checkpoint.save(folder, net, step=step)
    assert len(os.listdir(folder)) == 2, "the next save has left litter"
    print(f"{kills} kills lost nothing; {interrupted} left files of an unfinished save")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), "".join(sys.argv[3:]))
