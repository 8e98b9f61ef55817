"""Two sharded products, and the same in plain torch."""

import torch

from mstorch import Tensor, ops
from mstorch.ops import operations as P
from support import (
    Fn,
    leaf,
    normal,
)

X, UP, DOWN = normal(6, 8), normal(8, 12) / 3, normal(12, 8) / 3


def mlp(construct, up=((2, 1), (1, 2)), down=((2, 2), (2, 1))):
    return Fn(
        construct, up=UP, down=DOWN, first=P.MatMul().shard(up), second=P.MatMul().shard(down)
    )


def block(self, x):
    return self.second(ops.tanh(self.first(x, self.up)), self.down)


def torch_block(x, up, down):
    return torch.tanh(x @ up) @ down


def torch_grads(loss_fn):
    weights = leaf(UP), leaf(DOWN)
    return torch.autograd.grad(loss_fn(torch.tensor(X), *weights), weights)


def after_backward(net):
    net(Tensor(X)).backward()
    return net.up.grad, net.down.grad
