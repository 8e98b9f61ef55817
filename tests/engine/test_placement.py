"""What a call does to the tensors that it finds or makes: which it shards, and how."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

import mstorch as ms
from engine.mlp import UP, X, block, mlp, torch_block, torch_grads
from mstorch import Tensor, nn, ops
from mstorch.communication import get_rank
from mstorch.ops import operations as P
from support import (
    Fn,
    close,
    matches,
    on_ranks,
    same_as_one_device,
)


def test_sharding_a_parameter_keeps_its_identity_hooks_and_gradient():
    def run():
        net, seen = mlp(lambda self, x: block(self, x).sum()), []
        before = net.up
        net.up.register_hook(lambda g: seen.append(g.shape) or 2 * g)
        early = net.down.norm()  # holds the full parameter in a graph
        (net(Tensor(X)) + early).backward()
        assert net.up is before and seen == [UP.shape]
        assert net.up.to_local().shape == (8, 6) and net.down.to_local().shape == (6, 8)
        return net.up.grad, net.down.grad

    up, down = torch_grads(lambda x, up, down: torch_block(x, up, down).sum() + down.norm())
    matches(run, [2 * up, down], 4)


def test_casts_transposes_and_norms_are_not_a_first_use():
    def construct(self, x):
        penalty = self.up.norm()
        hidden = ops.tanh(self.first(x, self.up)).double()
        out = P.MatMul(transpose_b=True).shard(((1, 4), (1, 4)))(
            hidden, self.down.astype(ms.float64).T
        )
        return out.sum() + penalty

    def run():
        net = mlp(construct)
        grads = ms.grad(net, None, net.trainable_params())(Tensor(X))
        assert (net.up.sharding.counts, net.down.sharding.counts) == ((1, 2), (4, 1))
        return grads

    matches(run, torch_grads(lambda x, up, down: torch_block(x, up, down).sum() + up.norm()), 4)


def test_copies_of_a_sharded_net_keep_their_layout():
    def run():
        net = nn.Dense(8, 12)
        net.matmul.shard(((1, 2), (2, 2)))
        lazy = copy.deepcopy(net)
        out = net(Tensor(X))
        copies = copy.deepcopy(net), pickle.loads(pickle.dumps(net)), lazy
        for other in copies:
            close(other(Tensor(X)), out, 0, 0)
            assert other.weight.sharding is net.weight.sharding and other.weight.name == "weight"
        copies[0].weight.set_data(0.0)
        close(net(Tensor(X)), out, 0, 0)
        return pickle.dumps(net.weight)

    shards = on_ranks(run, 4)
    with pytest.raises(ms.ParallelError, match="shard of rank 3"):
        pickle.loads(shards[3])


def test_plain_parameters_and_buffers_are_compared():
    def run(spoil):
        net = Fn(
            lambda self, x: self.norm(self.fc(x)),
            fc=torch.nn.Linear(8, 4),
            norm=torch.nn.BatchNorm1d(4),
        )
        if spoil and get_rank() == 2:
            net.norm.running_mean += 1
        net(Tensor(X)).exp().sum().backward()
        return net.fc.weight.grad, net.norm.running_var

    same_as_one_device(lambda: run(False), 3)
    with pytest.raises(ms.ParallelError, match=r"different values of norm\.running_mean"):
        on_ranks(lambda: run(True), 3)


def test_constructors_and_factories_inside_a_call_give_global_values():
    def construct(self, x):
        h = self.first(x, self.up).detach()
        copies = torch.tensor(h), torch.as_tensor(h), x.new_tensor(h), torch.zeros(1).new_tensor(h)
        return (
            *copies,
            h + torch.randn(6, 12),
            torch.rand_like(h),
            h.new_ones(3),
            h.new_zeros(h.shape),
        )

    def run():
        torch.manual_seed(get_rank())
        before = torch.get_rng_state()
        result = mlp(construct)(Tensor(X))
        assert get_rank() == 0 or torch.equal(before, torch.get_rng_state())
        return result

    with pytest.warns(UserWarning, match="copy construct"):
        same_as_one_device(run, 4)


def test_an_operator_that_returns_its_input_leaves_it_alone():
    def run():
        plain, ours = torch.tensor(X[0]), Tensor(X)

        def construct(self, x):
            h = self.first(x, self.up)
            assert (
                h.contiguous() is h and h.to(torch.float32) is h and F.dropout(h, 0.5, False) is h
            )
            return plain.contiguous().flatten(), P.Cast().shard(((2, 2),))(ours, ms.float32)

        result = mlp(construct)(ours)
        assert type(plain) is torch.Tensor and ours.sharding.counts == (1, 1)
        return result, ours

    matches(run, [[X[0], X], X], 4)
