"""SIGTERM on one of two ranks, and saves that are still being written when the program ends."""

import errno
import multiprocessing
import signal
import sys
import threading
from pathlib import Path

import pytest

import mstorch as ms
from mstorch import checkpoint, train
from mstorch.checkpoint import _save
from mstorch.communication import get_rank, init, release
from support import close
from surface.test_model import by_torch, model_of, network, on_step, rows, slices

folder = Path(sys.argv[1])
ms.set_context(device_target="CPU")
init()
ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", full_batch=True)
rank, net = get_rank(), network()


def strike(step):
    if rank == 1 and step == 2:
        signal.raise_signal(signal.SIGTERM)


config = train.CheckpointConfig(1, keep_checkpoint_max=1, async_save=True, exception_save=True)
saver = train.ModelCheckpoint("net", folder / "model", config)
with pytest.raises(SystemExit, match="143"):
    model_of(net).train(1, rows(8), [on_step(lambda _, args: strike(args.cur_step_num)), saver])
assert saver.latest_ckpt_file_name.endswith("net-1_2_breakpoint.ckpt")
close(ms.load_checkpoint(saver.latest_ckpt_file_name)["w1"], by_torch(slices(8)[:2])[0])

assert [strike(step) or checkpoint.preempted() for step in range(4)] == [False, False, True, True]
worker = multiprocessing.get_context("fork").Process(
    target=signal.raise_signal, args=[signal.SIGTERM]
)
worker.start(), worker.join()
assert worker.exitcode == -signal.SIGTERM

works = _save.write_record


def full_disk(*args):
    raise OSError(errno.ENOSPC, "No space left on device")


_save.write_record = full_disk if rank else works
with pytest.raises((OSError, checkpoint.CheckpointError), match="No space"):
    checkpoint.save(folder / "last", net, wait=False).result()


def after_the_end(*args):
    threading.main_thread().join()
    return works(*args)


_save.write_record = after_the_end
checkpoint.save(folder / "last", net, step=5, wait=False)
release()
print("all is well", flush=True)
