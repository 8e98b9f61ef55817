"""torch's checkpoints around sharded operators."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from engine.mlp import X, after_backward, block, mlp, torch_block, torch_grads
from mstorch import Tensor, ops
from mstorch.communication import get_rank
from mstorch.ops import operations as P
from support import (
    close,
    matches,
    on_ranks,
)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_recomputes_on_global_values(reentrant):
    def construct(self, x):
        x = block(self, x)
        for _ in range(2):
            x = checkpoint(lambda h: block(self, h - h.mean()), x, use_reentrant=reentrant)
        return x.square().sum()

    def reference(x, up, down):
        x = torch_block(x, up, down)
        for _ in range(2):
            x = torch_block(x - x.mean(), up, down)
        return x.square().sum()

    matches(lambda: after_backward(mlp(construct)), torch_grads(reference), 4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_of_a_partial_sum_and_a_weight_that_is_not_sharded_yet(reentrant):
    def construct(self, x):
        term = P.MatMul().shard(((1, 4), (4, 1)))(x, self.up)
        return checkpoint(self.second, term, self.down, use_reentrant=reentrant).square().sum()

    want = torch_grads(lambda x, up, down: (x @ up @ down).square().sum())
    for got in on_ranks(lambda: after_backward(mlp(construct)), 4):
        close(got, want, atol=1e-4)


def test_checkpoint_around_the_outermost_cell_with_slices():
    def run():
        net = mlp(lambda self, x: block(self, x).square().mean())
        rows = Tensor(np.array_split(X, 4)[get_rank()])
        checkpoint(net, rows, use_reentrant=False).backward()
        return net.up.grad, net.down.grad

    matches(run, torch_grads(lambda *a: torch_block(*a).square().mean()), 4, full_batch=False)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_draws_the_same_masks(reentrant):
    def run(wrap):
        torch.manual_seed(get_rank())

        def region(self, h):
            return F.dropout(block(self, ops.dropout(h, 0.3)), 0.4) * torch.rand(8)

        def construct(self, x):
            x = block(self, x)
            return wrap(region, self, wrap(region, self, x)).square().sum()

        return after_backward(mlp(construct))

    (want,) = on_ranks(lambda: run(lambda fn, *args: fn(*args)), 1, "stand_alone")
    matches(lambda: run(lambda *args: checkpoint(*args, use_reentrant=reentrant)), want, 4)
