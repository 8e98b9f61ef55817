"""Backward through redistributions, mirrors, buckets and hooks."""

import numpy as np
import pytest
import torch

import mstorch as ms
from engine.mlp import X, after_backward, block, mlp, torch_block, torch_grads
from mstorch import Tensor, nn, ops
from mstorch.ops import operations as P
from support import (
    close,
    leaf,
    matches,
    normal,
)


def test_mirror_of_a_weight_with_a_partial_and_a_replicated_use():
    def construct(self, x):
        return block(self, x).square().sum() + (self.up * self.up).sum()

    want = torch_grads(
        lambda x, up, down: torch_block(x, up, down).square().sum() + up.square().sum()
    )

    def run():
        net = mlp(construct)
        once = [g.clone() for g in after_backward(net)]
        twice = [g.clone() for g in after_backward(net)]
        asked = torch.autograd.grad(net(Tensor(X)), [net.up, net.down])
        close([net.up.grad, net.down.grad], twice, 0, 0)
        return once, twice, asked

    matches(run, [want, [2 * g for g in want], want], 4)


def test_second_order_through_redistributions_and_mirrors():
    def penalty(loss, weights):
        return sum(g.square().sum() for g in torch.autograd.grad(loss, weights, create_graph=True))

    def run():
        net = mlp(lambda self, x: block(self, x).square().mean())
        penalty(net(Tensor(X)), [net.up, net.down]).backward()
        return net.up.grad, net.down.grad

    matches(run, torch_grads(lambda x, *w: penalty(torch_block(x, *w).square().mean(), w)), 4)


def test_gradients_own_their_memory():
    def run():
        net = mlp(lambda self, x: block(self, x).sum())
        grad = ms.grad(net, None, net.trainable_params())
        first = grad(Tensor(X))
        grad(Tensor(X) * 3)
        sens = Tensor(X)
        a, b = ops.GradOperation(get_all=True, sens_param=True)(lambda a, b: a + b)(
            Tensor(X), Tensor(X), sens
        )
        a.mul_(2)
        return first, b, sens

    matches(run, [torch_grads(lambda *a: torch_block(*a).sum()), X, X], 4)


def test_empty_shards_take_part_in_everything():
    x, ids = normal(1, 8), np.array([3], np.int64)

    def loss(x, up, down, rows):
        return torch_block(x + rows(down), up, down).amax(0).sum()

    def run():
        gather, top = P.Gather().shard(((1, 1), (4,))), P.ReduceMax().shard(((4, 1),))
        net = mlp(
            lambda self, x: top(block(self, x + gather(self.down, Tensor(ids), 0)), 0).sum(),
            ((4, 1), (1, 1)),
            ((4, 1), (1, 1)),
        )
        net(Tensor(x)).backward()
        return net.up.grad, net.down.grad

    matches(run, torch_grads(lambda _, *w: loss(torch.tensor(x), *w, lambda t: t[ids])), 4)


def test_equal_buckets_do_not_mix_with_other_collectives():
    weights = [normal(8, 8, seed=i) / 3 for i in range(6)]
    leaves = [leaf(w) for w in weights]
    h = torch.tensor(normal(16, 8))
    for w in leaves:
        h = torch.tanh(h @ w)

    def run():
        params = [ms.Parameter(w) for w in weights]
        matmul = P.MatMul().shard(((2, 1), (1, 2)))

        def forward(h):
            for w in params:
                h = ops.tanh(matmul(h, w))
            return h.sum()

        return ms.grad(forward, None, params)(Tensor(normal(16, 8)))

    fusion = {"allreduce": {"mode": "size", "config": 0}}
    matches(run, torch.autograd.grad(h.sum(), leaves), 4, transport="gloo", comm_fusion=fusion)


class Centre(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad - grad.mean()


@pytest.mark.parametrize("as_cell", [True, False])
def test_bprop_functions_and_tensor_hooks_get_global_gradients(as_cell):
    class CentreCell(nn.Cell):
        def construct(self, x):
            return x

        def bprop(self, x, out, dout):
            return (dout - dout.mean(),)

    def scaled(h):
        h.register_hook(lambda g: g / g.norm())
        return h

    def construct(self, x):
        centre = CentreCell() if as_cell else Centre.apply
        hidden = scaled(ops.tanh(centre(self.first(x, self.up))))
        return self.second(hidden, self.down).square().sum()

    want = torch_grads(
        lambda x, up, down: (scaled(torch.tanh(Centre.apply(x @ up))) @ down).square().sum()
    )
    matches(lambda: after_backward(mlp(construct)), want, 4)
