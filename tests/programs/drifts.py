"""Programs whose ranks go apart after the first call if `odd()` is true on some, and legal ones."""

import time
from contextlib import nullcontext, suppress

import numpy as np
import torch

import mstorch as ms
from mstorch import Tensor, nn, ops
from mstorch.communication import get_group_size, get_rank
from support import Fn, normal


def batch(index, width=8):
    return Tensor(normal(6, width, seed=index))


def blocks(construct, width=8):
    """Two blocks of one shape. `self.up` gives sharded columns, and `self.down` sums them."""
    ranks = get_group_size()
    weights = {name: normal(width, width, seed=i) / 4 for i, name in enumerate("abcd")}
    up, down = (ops.MatMul().shard(s) for s in (((1, 1), (1, ranks)), ((1, ranks), (ranks, 1))))
    return Fn(construct, up=up, down=down, **weights)


def trainer(before=lambda: None):
    def construct(self, x):
        before()
        x = self.down(self.up(x, self.a).tanh(), self.b)
        return self.down(self.up(x, self.c).tanh(), self.d).square().mean()

    net = blocks(construct)
    return net, nn.TrainOneStepCell(net, nn.Adam(net.trainable_params(), 0.01))


def skips_after_an_error(odd):
    def may_fail():
        if index == 2 and odd():
            raise MemoryError

    _, step = trainer(may_fail)
    losses = []
    for index in range(4 + odd()):
        with suppress(MemoryError):
            losses.append(step(batch(index)))
    return losses


def passes_another_batch(odd):
    _, step = trainer()
    return [step(batch(i + (i == 2 and odd()))) for i in range(3)]


def swaps(read):
    def program(odd):
        net, step = trainer()
        step(batch(0))
        net(batch(1)).backward()
        found = {k: read(net, step, k).asnumpy() for k in ("ca" if odd() else "ac")}
        return found["a"], found["c"]

    return program


def branches(construct, width=8):
    """`construct(self, x, first)` takes its first way, except once on the odd ranks."""

    def program(odd):
        net, losses = blocks(lambda self, x: construct(self, x, ways[-1]).sum(), width), []
        ways = []
        for first in (True, False, not odd()):
            ways.append(first)
            (loss := net(batch(0, width))).backward()
            losses.append(loss)
        return losses

    return program


def other_head(self, x, first):
    """Data-parallel, so that only the gradients' bucket is large."""
    x = ops.Identity().shard(((get_group_size(), 1),))(x)
    return x @ (self.a if first else self.b)


def calls_another_net(odd):
    """In the local view, where no tensor has a lineage but the parameters."""
    ms.set_auto_parallel_context(parallel_mode="data_parallel")
    nets = [Fn(lambda self, x: (x * self.w).sum(), w=normal(8, seed=i)) for i in range(2)]
    steps = [nn.TrainOneStepCell(net, nn.SGD(net.trainable_params(), 0.1)) for net in nets]
    for step in (*steps, *(steps[::-1] if odd() else steps)):
        step(batch(get_rank()))
    return [net.w for net in nets]


def draws_on_the_side(odd):
    def construct(self, x):
        x = ops.dropout(x, 0.5)
        if calls and odd():
            torch.rand(1)
        return self.down(self.up(ops.dropout(x, 0.5), self.a), self.b)

    net, calls = blocks(construct), []
    for _ in range(2):
        calls.append(net(batch(0)))
    return calls


DRIFTS = {
    "skipped_batch": skips_after_an_error,
    "other_batch": passes_another_batch,
    "swapped_weights": swaps(lambda net, step, k: getattr(net, k)),
    "swapped_gradients": swaps(lambda net, step, k: getattr(net, k).grad),
    "swapped_results": swaps(lambda net, step, k: net.a.exp() if k == "a" else net.a.sin()),
    "swapped_rows": swaps(lambda net, step, k: net.a["ac".index(k)]),
    "other_columns": branches(lambda self, x, first: self.up(x, self.a if first else self.c)),
    "other_activation": branches(
        lambda self, x, first: self.down(
            getattr(self.up(x, self.a), "tanh" if first else "sin")(), self.b
        )
    ),
    "other_head": branches(other_head),
    "other_net": calls_another_net,
    "draw_on_the_side": draws_on_the_side,
}


def legal(pause=0.0):
    """Much that only some ranks do, and that leaves the losses as they are."""
    failures, first = [], get_rank() == 0

    def before():
        if failures:
            raise failures.pop()

    net, step = trainer(before)
    losses = [step(batch(0))]
    scale = Fn(lambda self, x: x * self.w, w=np.float32([2]))
    scale(Tensor(1.0))
    for i in range(1, 4):
        failures += [KeyError()] * (i == 1 or first)  # All fail, and later one tries again alone.
        with suppress(KeyError):
            failures and step(batch(i))
        if first:
            time.sleep(pause * (i == 2))
            str(losses[-1] * 2), (net.a * 2).to_local(), scale(Tensor(float(i)))
            nn.Dense(3, 3)
        x = batch(i)
        with ms.record() if first else nullcontext():
            losses.append(step(x.T.contiguous().T if first else x))
    if first:
        ms.explain(step, batch(0))
    return [*losses, step(batch(4)), net.a, net.c]
