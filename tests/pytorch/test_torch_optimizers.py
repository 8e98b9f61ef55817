"""torch's optimizers, clipping and GradScaler on sharded weights."""

import pytest
import torch

from engine.mlp import DOWN, UP, X, after_backward, block, mlp, torch_block
from mstorch import Tensor
from mstorch.communication import get_rank
from support import (
    leaf,
    matches,
)


@pytest.mark.parametrize("foreach", [None, True])
@pytest.mark.parametrize("order", [2.0, float("inf")])
def test_clip_grad_norm_sees_the_global_gradient(foreach, order):
    weights = leaf(UP), leaf(DOWN)
    torch_block(torch.tensor(X), *weights).sum().backward()
    norm = torch.nn.utils.clip_grad_norm_(weights, 0.5, order)

    def run():
        net = mlp(lambda self, x: block(self, x).sum())
        after_backward(net)
        found = torch.nn.utils.clip_grad_norm_(net.parameters(), 0.5, order, foreach=foreach)
        return found, net.up.grad, net.down.grad

    matches(run, [norm, *(w.grad for w in weights)], 4)


@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.SGD(p, 0.1, 0.9),
        lambda p: torch.optim.Adam(p, 0.1, foreach=True),
        lambda p: torch.optim.AdamW(p, 0.1, fused=True),
        lambda p: torch.optim.Adagrad(p, 0.1, initial_accumulator_value=0.1),
    ],
)
def test_torch_optimizers_built_before_the_first_call(make):
    def train(weights, loss):
        optimizer = make(weights)
        for _ in range(3):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
        return optimizer

    weights = [leaf(UP), leaf(DOWN)]
    train(weights, lambda: torch_block(torch.tensor(X), *weights).square().sum())

    def run():
        net = mlp(lambda self, x: block(self, x).square().sum())
        state = train(list(net.parameters()), lambda: net(Tensor(X))).state[net.up]
        assert all(t.sharding is net.up.sharding for t in state.values() if t.ndim)
        return net.up, net.down

    matches(run, weights, 4)


def test_grad_scaler_sees_an_overflow_on_another_rank():
    def run():
        net = mlp(lambda self, x: block(self, x).sum())
        scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD(net.parameters(), 0.1)
        scaler.scale(net(Tensor(X))).backward()
        if get_rank() % 2:
            net.up.grad.to_local()[0, 0] = float("inf")
        scaler.step(optimizer)
        scaler.update()
        return net.up, scaler.get_scale()

    matches(run, [UP, 2.0**15], 4)
