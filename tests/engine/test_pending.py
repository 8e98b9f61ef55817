"""Partial sums that wait for a consumer, and redistributions that consumers share."""

import numpy as np
import pytest
import torch

import mstorch as ms
from engine.mlp import DOWN, UP, X, after_backward, block, mlp, torch_block, torch_grads
from mstorch import Tensor, nn
from mstorch.communication import get_rank
from mstorch.ops import operations as P
from support import (
    Fn,
    cut,
    kinds,
    matches,
    on_ranks,
)


def test_partial_sum_through_views_casts_and_writes():
    def body(partial):
        a, b, c = partial(), partial(), partial()
        b.add_(1)
        with torch.no_grad():
            bound = c.abs().max()
        return a.T.reshape(-1).double().sum() + (b * b).sum() + (c / bound).exp().sum() + a.sum()

    def run():
        return after_backward(mlp(lambda self, x: body(lambda: block(self, x))))

    matches(run, torch_grads(lambda *a: body(lambda: torch_block(*a))), 4)


def test_partial_sum_is_resolved_once_and_as_its_consumer_wants():
    relu = P.ReLU().shard(((4, 1),))

    def run():
        net = mlp(
            lambda self, x: (lambda y: relu(y) + relu(y))(block(self, x)),
            ((1, 1), (1, 4)),
            ((1, 4), (4, 1)),
        )
        with ms.record() as plan:
            out = net(Tensor(X))
        assert kinds(plan) == [("forward", "reduce_scatter")]
        return out

    matches(run, 2 * np.maximum(np.tanh(X @ UP) @ DOWN, 0), 4)


def test_one_rank_can_print_a_loss(capsys):
    def run():
        def construct(self, x):
            self.kept = block(self, x).sum()
            if get_rank() == 0:
                assert "sum of" in repr(self.kept)
            return block(self, x).sum()

        net = mlp(construct)
        loss, bare = net(Tensor(X)), P.ReduceSum().shard(((4,),))(Tensor(np.arange(4.0)))
        if get_rank() == 0:
            print(f"{loss:.3f} {net.kept.item():.3f} {float(bare)} {bare > 5} {cut_text}")
        return loss

    cut_text = on_ranks(lambda: repr(cut(X, 2, 2)), 4)[0]
    total = on_ranks(run, 4)[0]
    assert capsys.readouterr().out.startswith(
        f"{total:.3f} {total:.3f} 6.0 True Tensor(shape=[6, 8]"
    )
    assert "[6/2, 8/2]" in cut_text


def test_one_redistribution_serves_several_consumers():
    def run():
        whole = P.Mul().shard(((1, 1), (1, 1)))
        net = Fn(lambda _, x: (lambda h: whole(h, h) + whole(h, x))(cut(x, 2, 1)))
        with ms.record() as plan:
            out = net(Tensor(X))
        assert kinds(plan) == [("forward", "all_gather")]
        return out

    matches(run, 2 * X * X, 2)


@pytest.mark.parametrize("how", ["in place", "data", "view", "fused", "optimizer", "local"])
def test_a_remembered_redistribution_does_not_go_stale(how):
    def write(self):
        with torch.no_grad():
            if how == "fused":
                self.up.grad = self.up.detach().clone()
                torch.optim.SGD([self.up], 1.5, fused=True).step()
            elif how == "optimizer":
                nn.SGD([self.up], 1.5)([self.up.detach().clone()])
            else:
                views = {"in place": self.up, "data": self.up.detach().data, "view": self.up.T}
                (self.up.to_local() if how == "local" else views[how]).mul_(-0.5)

    def construct(self, x):
        gathered = P.MatMul().shard(((1, 1), (1, 1)))
        self.first(x, self.up)
        before = gathered(x, self.up)
        write(self)
        return before, gathered(x, self.up)

    matches(lambda: mlp(construct)(Tensor(X)), [X @ UP, X @ UP / -2], 4)


def test_a_redistribution_made_without_gradients_is_not_reused_with_them():
    def construct(self, x):
        h, whole = self.first(x, self.up), P.Tanh().shard(((1, 1),))
        with torch.no_grad():
            whole(h)
        return self.second(whole(h), self.down).sum()

    matches(
        lambda: after_backward(mlp(construct)), torch_grads(lambda *a: torch_block(*a).sum()), 4
    )
