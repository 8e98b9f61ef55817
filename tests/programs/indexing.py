"""Reads and writes of parts of a sharded tensor, with gradients, on 3 ranks."""

import torch

import mstorch as ms
from rules.test_array_ops import X
from support import close, cut

ms.communication.init()
ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", full_batch=True)


def change(x, ids):
    x = x.flip(0)[1:]
    x[2] += x[0]
    x[ids, 1] = x[ids - 1, ids]
    return x * (x > 0)[3], x.gather(0, ids.view(2, 1, 1))


x, want = cut(X, 3, 1, 1).requires_grad_(), torch.tensor(X, requires_grad=True)
outputs = [change(t, torch.tensor([3, 1])) for t in (x, want)]
for out in outputs:
    sum(part.square().sum() for part in out).backward()
close([outputs[0], x.grad], [outputs[1], want.grad])
