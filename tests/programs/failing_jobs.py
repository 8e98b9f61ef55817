"""Jobs that go wrong, in real processes: `failing_jobs.py FOLDER JOB...`.

Importing torch is most of a short job's cost, so this imports it once and forks the ranks. They
have no launcher that would end them: each must end by itself. A rank's output is FOLDER/JOB.RANK,
and the exit statuses are printed as JSON. Tests find the lines marked below by their comments.
"""

import gc
import json
import multiprocessing
import os
import signal
import sys
import threading
import time
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch._dynamo  # Optimizers import it: do so once, before the forks.
import torch.distributed as dist

import mstorch as ms
from mstorch import Tensor, nn
from mstorch._runtime.comm import MIRROR, NcclTransport, links, watchdog
from mstorch._runtime.state import current
from mstorch.communication import get_rank, init
from mstorch.ops import operations as P
from pipelines import nets
from programs import drifts, random_collectives
from support import Fn, close, cut, leaf, normal

JOBS = {}


def job(world):
    return lambda fn: JOBS.setdefault(fn.__name__, (world, fn))


def weight(timeout=None, shape=(6, 4)):
    """A sharded tensor whose gathering is planned. Only then does a short time limit begin."""
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", full_batch=True)
    value = cut(normal(*shape), current().world, 1)
    value.asnumpy()
    init(timeout=timeout)
    return value


def linger():
    """Stay busy until the driver has seen the other ranks end."""
    signal.sigwait([signal.SIGUSR1])


@job(3)
def reads_alone():
    value = weight(timedelta(seconds=2))
    if get_rank() == 0:
        value.asnumpy()  # reads alone
    linger()  # lingers


@job(2)
def finishes():
    value = weight()
    if get_rank() == 0:
        value.asnumpy()  # reads last


@job(2)
def branches():
    small, large = weight(), weight(2, (8, 5))
    if get_rank() == 0:
        small.asnumpy()  # one branch
    else:
        large.asnumpy()  # other branch


@job(2)
def raises():
    value = weight()
    if get_rank() == 1:
        raise KeyError("no such batch")  # gives up
    value.asnumpy()


@job(2)
def leaves_a_ring():
    """The third bucket starts its ring at once, and the other rank never comes."""
    transport = current().transport
    transport.is_crowded = False
    start = partial(transport.all_reduce, torch.randn(2**19), (0, 1), None, "sum", MIRROR, True)
    start()()
    start()()
    if get_rank() == 0:
        start()
        raise KeyError("no such batch")
    linger()


def signalled(number, timeout):
    value = weight(timeout)
    if get_rank() == 1:
        os.kill(os.getpid(), number)
    watchdog.PATIENCE = 1
    value.asnumpy()


@job(2)
def is_killed():
    signalled(signal.SIGKILL, None)


@job(2)
def stops():
    signalled(signal.SIGSTOP, 2)


@job(2)
def is_interrupted():
    """Ctrl-C while a rank waits."""
    value = weight()
    if get_rank() == 0:
        threading.Thread(target=interrupt_the_wait, daemon=True).start()
        value.asnumpy()  # is interrupted
    linger()


def interrupt_the_wait():
    while not current().transport.watchdog.awaited:
        time.sleep(0.05)
    time.sleep(0.5)
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@job(2)
def is_missing_on_gpus():
    """The GPUs' transport, whose wait returns at once while the collective stays queued."""
    weight(2)
    if get_rank() == 0:
        current().transport.all_reduce(torch.ones(3), (0, 1), None)
        time.sleep(600)  # reads the loss
    linger()


@job(3)
def recovers():
    """Steps that fail on all ranks, with large buckets in flight and one rank late."""
    arrays = [normal(512, 512, seed=i) / 25 for i in range(3)]
    x, failures = normal(6, 512), []

    def fail(place):
        if place in failures:
            raise ArithmeticError(place)

    def dawdle(grad):
        time.sleep(0.3 * (get_rank() == 1 and bool(failures)))

    def loss(x, a, b, c, matmul):
        h = matmul(x, a)
        h.register_hook(lambda grad: fail("backward"))
        h = matmul(h.tanh(), b)
        fail("forward")
        out = matmul(h.tanh(), c)
        out.register_hook(dawdle)
        return out.square().sum() / 100

    leaves = [leaf(a) for a in arrays]
    for _ in range(3):
        grads = torch.autograd.grad(loss(torch.tensor(x), *leaves, torch.matmul), leaves)
        leaves = [w - 0.01 * grad for w, grad in zip(leaves, grads)]
    fusion = {"allreduce": {"mode": "size", "config": 1}}
    for mode, rows in (("semi_auto_parallel", x), ("data_parallel", x[get_rank() :: 3])):
        ms.set_auto_parallel_context(parallel_mode=mode, full_batch=rows is x, comm_fusion=fusion)
        members = dict(zip("abc", arrays), matmul=P.MatMul().shard(((3, 1), (1, 1))))
        net = Fn(lambda self, x: loss(x, self.a, self.b, self.c, self.matmul), **members)
        step = nn.TrainOneStepCell(net, nn.SGD(net.trainable_params(), 0.01))
        for place in (None, "backward", None, "forward", "backward", "backward", None):
            failures[:] = filter(None, [place])
            with pytest.raises(ArithmeticError) if place else nullcontext():
                step(Tensor(rows))
            gc.collect(1)
        close(net.trainable_params(), leaves)


@job(2)
def is_checked():
    """With the switch on, every rank learns of a difference at once, and can go on."""
    init(check_collectives=True)
    first, second = weight(), weight()
    with pytest.raises(ms.ParallelError, match=r"ranks disagree\. Rank 0 at failing_jobs"):
        if get_rank() == 0:
            first.asnumpy()
        else:
            second.asnumpy()
    close(first, normal(6, 4))


@job(4)
def spans_hosts():
    random_collectives.check(150)
    transport = current().transport
    assert sorted(transport.links) == [get_rank() ^ 1]
    memories = [p for p in Path("/proc/self/fd").iterdir() if "memfd:mstorch" in str(p.resolve())]
    assert [(p.stat().st_mode & 0o777, p.stat().st_nlink) for p in memories] == [(0o600, 0)]


@job(2)
def has_no_memory():
    assert type(current().transport).__name__ == "GlooTransport"
    close(weight(), normal(6, 4))


def go_apart(program):
    """Every rank must raise, although the others stay, and well within the time limit."""
    weight(100)
    program(lambda: False)
    with pytest.raises(ms.ParallelError, match="out of step"):
        program(lambda: get_rank() == 1)
        current().transport.all_gather_object(None)  # A GPU finds it only now.
    if get_rank():
        linger()


@job(3)
def skips_a_batch():
    go_apart(drifts.skips_after_an_error)


@job(3)
def swaps_reads():
    go_apart(drifts.DRIFTS["swapped_weights"])


def other_buckets(width):
    """They are large enough for gloo's ring, and no message goes before them."""

    def program(odd):
        current().transport.is_crowded = False
        net = Fn(lambda self, x, k: x @ getattr(self, k), a=normal(600, 600), b=normal(600, width))
        for key in ("a", "b", "a", "b", "b" if odd() else "a"):
            out = net(drifts.batch(0, 600), key)
            out.backward(torch.ones(out.shape))

    go_apart(program)


@job(2)
def sums_other_buckets():
    other_buckets(600)


@job(2)
def sums_other_sizes():
    other_buckets(900)


@job(3)
def saves_alone():
    def program(odd):
        net, step = drifts.trainer()
        step(drifts.batch(0))
        if odd():
            ms.checkpoint.save(os.environ["FOLDER"], net)
        step(drifts.batch(1))

    go_apart(program)


@job(3)
def only_seems_to_drift():
    weight()
    drifts.legal(pause=3)


def in_stages(trouble, timeout=None):
    """The last stage meets trouble in the third micro-batch of a later step."""
    net, calls = ms.parallelize(nets.Net(), {}, pp_size=2, micro_batches=4), []
    net(*nets.batch()).backward()
    init(timeout=timeout)
    net.blocks[3].up.register_forward_hook(lambda *_: trouble() if calls[1:] else calls.append(1))
    net(*nets.batch())  # runs the stages


@job(2)
def a_stage_raises():
    in_stages(lambda: {}["weight"])  # a stage gives up


@job(2)
def a_stage_hangs():
    in_stages(lambda: linger() or sys.exit(), timedelta(seconds=2))


def read_in_worker(value):
    for read in (value.asnumpy, lambda: current().transport.all_gather_object(1)):
        with pytest.raises(ms.ParallelError, match=r"failing_jobs.py:\d+ .* worker process"):
            read()


@job(2)
def has_workers():
    ms.checkpoint.save(os.environ["FOLDER"], nn.ReLU(), wait=False).result()  # It opens a group.
    value = weight()
    (
        worker := multiprocessing.get_context("fork").Process(target=read_in_worker, args=(value,))
    ).start()
    worker.join()
    if not (pid := os.fork()):  # This one runs the exit handlers.
        return read_in_worker(value)
    assert (worker.exitcode, os.waitpid(pid, 0)[1]) == (0, 0)
    close(value, normal(6, 4))


def refuse(*_):
    raise OSError("no memory is left")


def run_rank(folder, name, rank):
    kind, transport = name.split("-")
    world, fn = JOBS[kind]
    output = os.open(folder / f"{name}.{rank}", os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ.update(MASTER_ADDR="127.0.0.1", MSTORCH_SHARED_MEMORY=str(int(transport == "shm")))
    os.environ["FOLDER"] = str(folder / f"saved by {name}")
    if kind == "spans_hosts":
        links._host = lambda: rank // 2
    if kind == "has_no_memory" and rank == 1:
        os.memfd_create = refuse
    dist.init_process_group("gloo", f"file://{folder / name}", rank=rank, world_size=world)
    init()
    if transport == "nccl":  # The GPUs' transport, on gloo's groups.
        current().connect(NcclTransport(current().transport, "cpu"))
    fn()


def collect(pids):
    """The ranks' statuses. Rank 0 must end unaided; then those that linger or are stopped may."""
    statuses = []
    for pid in pids:
        if statuses:
            os.kill(pid, signal.SIGUSR1)
        _, status = os.waitpid(pid, os.WUNTRACED)
        if os.WIFSTOPPED(status):
            os.kill(pid, signal.SIGKILL)
            _, status = os.waitpid(pid, 0)
        statuses.append(os.waitstatus_to_exitcode(status))
    return statuses


def main(folder, *names):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    gc.freeze()
    jobs = {name: [] for name in names}
    for name, pids in jobs.items():
        for rank in range(JOBS[name.split("-")[0]][0]):
            pids.append(os.fork())
            if pids[-1] == 0:
                return run_rank(Path(folder), name, rank)
    print(json.dumps({name: collect(pids) for name, pids in jobs.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
