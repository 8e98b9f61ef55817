"""Norms on sharded tensors: the numbers of one device, with only statistics on the wire."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mstorch as ms
from mstorch import nn
from mstorch.ops import operations as P
from rules.test_convolution import IMAGE, check_against_torch
from support import Fn, close, cut, kinds, matches, normal, on_ranks, same_as_one_device


def test_torch_norms():
    mean, variance = (torch.tensor(normal(4, seed=i, dtype=np.float64)).exp() for i in (7, 8))
    check_against_torch(
        [
            (lambda x, w, b: F.batch_norm(x, None, None, w, b, True), IMAGE, (4,), (4,)),
            (lambda x, w: F.batch_norm(x, mean, variance, w), IMAGE, (4,)),
            (lambda x, w, b: F.instance_norm(x, weight=w, bias=b), IMAGE, (4,), (4,)),
            (lambda x, w: F.group_norm(x, 2, w), IMAGE, (4,)),
            (lambda x, b: F.layer_norm(x, (7, 9), bias=b), IMAGE, (7, 9)),
            (lambda x, w: F.rms_norm(x, (9,), w, 0.1), IMAGE, (9,)),
            (lambda x: F.normalize(x, dim=2), IMAGE),
        ]
    )


@pytest.mark.parametrize("counts", [(4, 1, 1, 1), (1, 2, 2, 1)])
@pytest.mark.parametrize("kind", [torch.nn.BatchNorm2d, torch.nn.InstanceNorm2d])
def test_running_statistics_of_torch_modules(kind, counts):
    batches = [normal(*IMAGE, seed=i) * 2 + i for i in range(2)]

    def train(place):
        norm = kind(4, affine=True, track_running_stats=True)
        net = Fn(lambda self, x: self.norm(place(x)), norm=norm)
        outputs = [net(torch.tensor(x)) for x in batches]
        return [*outputs, norm.running_mean, norm.running_var, net.eval()(torch.tensor(batches[0]))]

    matches(lambda: train(lambda x: cut(x, *counts)), train(lambda x: x), 4)


def test_a_small_resnet_trains_as_on_one_device():
    x, labels = normal(5, 3, 12, 10), np.array([0, 2, 1, 1, 0], np.int32)

    def train():
        ms.set_seed(3)
        stem, norm = nn.Conv2d(3, 4, 5, 2, has_bias=True), nn.BatchNorm2d(4)
        conv, pool = nn.Conv2d(4, 4, 3), nn.MaxPool2d(3, 2, "same")
        stem.conv2d.shard(((1, 1, 2, 2), (1, 1, 1, 1)))
        norm.bn_train.shard(((1, 2, 2, 1), *[(2,)] * 4))
        conv.conv2d.shard(((1, 2, 1, 1), (2, 2, 1, 1)))
        pool.max_pool.shard(((1, 1, 1, 4),))
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dense(4, 3)
        net = nn.SequentialCell(stem, norm, nn.ReLU(), conv, nn.GroupNorm(2, 4), pool, *head)
        optimizer = nn.Momentum(net.trainable_params(), 0.1, 0.9)
        step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.CrossEntropyLoss()), optimizer)
        losses = [step.set_train()(ms.Tensor(x), ms.Tensor(labels)) for _ in range(3)]
        return [*losses, *net.get_parameters(), net.set_train(False)(ms.Tensor(x))]

    same_as_one_device(train, 4)


def test_batch_norm_sends_only_statistics():
    def run():
        x = cut(normal(8, 3, 16, 16), 4, 1, 1, 1).requires_grad_()
        with ms.record() as plan:
            y = F.batch_norm(x, None, None, training=True)
            torch.autograd.grad(y, x, y.detach())
        assert kinds(plan) == [("forward", "all_gather"), ("backward", "all_reduce")]
        assert plan.bytes_per_rank < 200

    on_ranks(run, 4)


def test_variance_survives_a_large_offset():
    x = normal(6, 40) + 1e4
    exact = torch.tensor(x).double()

    def run():
        by_row = F.layer_norm(cut(x, 1, 4), (40,))
        return by_row, F.batch_norm(cut(x.T.copy(), 4, 1), None, None, training=True).T

    for results in on_ranks(run, 4):
        close(results, [F.layer_norm(exact, (40,))] * 2, atol=5e-3)


@pytest.mark.parametrize("counts", [(4, 1, 1, 1), (1, 2, 2, 1)])
@pytest.mark.parametrize("dtype, offset", [(torch.float32, 1e3), (torch.bfloat16, 1.0)])
def test_gradients_survive_an_offset_and_an_empty_shard(dtype, offset, counts):
    shapes = (5, 3, 9, 8), (3,), (3,), (5, 3, 9, 8)
    x, weight, bias, grad = (torch.tensor(normal(*s, seed=i)) for i, s in enumerate(shapes))
    x, grad = (x + offset).to(dtype), grad.to(dtype)

    def gradients(place, *given):
        leaves = [t.clone().requires_grad_() for t in given]
        image = place(leaves[0]).clone(memory_format=torch.channels_last)
        y = F.batch_norm(image, None, None, *leaves[1:], training=True)
        of_weights = torch.autograd.grad(y, leaves[1:], grad, retain_graph=True)
        return [t.float() for t in (y, *of_weights, *torch.autograd.grad(y, leaves[0], grad))]

    want = gradients(lambda x: x, x.double(), weight.double(), bias.double())
    for got in on_ranks(lambda: gradients(lambda x: cut(x, *counts), x, weight, bias), 4):
        close(got, want, *[2e-3 if dtype == torch.float32 else 2e-2] * 2)


def test_a_batch_of_one_value_keeps_the_statistics_finite():
    norm = nn.BatchNorm1d(2).set_train()
    close(norm(ms.Tensor([[3.0, 5.0]])), np.zeros((1, 2)))
    close([norm.moving_mean, norm.moving_variance], [np.array([0.3, 0.5]), np.array([0.9, 0.9])])


def test_recomputation_does_not_count_a_batch_twice():
    x, norm = normal(4, 2), nn.BatchNorm1d(2).set_train()
    net = Fn(lambda self, x: torch.utils.checkpoint.checkpoint(norm, x, use_reentrant=False))
    ms.ops.GradOperation()(net)(ms.Tensor(x))
    close(norm.moving_mean, 0.1 * x.mean(0))


@pytest.mark.parametrize("groups", [None, [[0, 2], [1]]])
def test_sync_batch_norm_joins_batches_of_different_sizes(groups):
    parts = [normal(n, 3, 4, 2) + n for n in (2, 1, 4)]

    def run():
        norm = nn.SyncBatchNorm(3, process_groups=groups).set_train()
        x = ms.Tensor(parts[ms.communication.get_rank()]).requires_grad_()
        y = norm(x)
        return y, torch.autograd.grad(y.sin().sum(), x)[0], norm.moving_variance

    results = on_ranks(run, 3, "data_parallel")
    for group in groups or [[0, 1, 2]]:
        xs, variance = [torch.tensor(parts[r], requires_grad=True) for r in group], torch.ones(3)
        y = F.batch_norm(torch.cat(xs), torch.zeros(3), variance, training=True)
        grads = torch.autograd.grad(y.sin().sum(), xs)
        for r, rows, grad in zip(group, y.split([len(x) for x in xs]), grads):
            close(results[r], [rows, grad, variance])


def test_primitives_return_their_statistics():
    x, gamma, beta = normal(3, 4, 5), normal(4, 5), normal(4, 5, seed=1)
    mean, variance = x.mean(2, keepdims=True), x.var(2, keepdims=True)
    scale = ((x**2).mean((1, 2), keepdims=True) + 1e-6) ** -0.5

    def run():
        inputs = [ms.Tensor(a) for a in (x, gamma, beta)]
        return [
            *P.LayerNorm(2, 1).shard(((1, 2, 2), (2, 2), (2, 2)))(*inputs),
            *P.RmsNorm().shard(((2, 1, 2), (1, 2)))(*inputs[:2]),
            P.L2Normalize(1, 4.0).shard(((1, 4, 1),))(inputs[0]),
        ]

    y = (x - mean) / np.sqrt(variance + 1e-7) * gamma + beta
    unit = x / np.sqrt(np.maximum((x**2).sum(1, keepdims=True), 4))
    matches(run, [y, mean, variance, x * scale * gamma, scale, unit], 4)


def test_half_precision_keeps_single_precision_statistics():
    x = normal(6, 3, 4, 4) * 300

    def run():
        norm = nn.BatchNorm2d(3).set_train()
        norm.bn_train.shard(((2, 1, 1, 1), *[(1,)] * 4))
        y = norm(ms.Tensor(x, ms.float16))
        assert (y.dtype, norm.moving_variance.dtype) == (ms.float16, ms.float32)
        return y

    for got in on_ranks(run, 2):
        close(got, F.batch_norm(torch.tensor(x), None, None, training=True), 1e-2, 1e-2)


def test_second_derivatives_cross_halos_and_statistics():
    x, w = (normal(*shape, dtype=np.float64) for shape in (IMAGE, (2, 4, 3, 3)))

    def curvature(place):
        leaves = [ms.Tensor(a).requires_grad_() for a in (x, w)]
        y = F.batch_norm(F.conv2d(place(leaves[0]), leaves[1]), None, None, training=True)
        loss = F.layer_norm(y.sin(), y.shape[2:]).sin().sum()
        (slope,) = torch.autograd.grad(loss, leaves[0], create_graph=True)
        return torch.autograd.grad(slope.square().sum(), leaves)

    matches(lambda: curvature(lambda x: cut(x, 2, 1, 2, 1)), curvature(lambda x: x), 4)


def test_group_size_warns_that_it_has_no_effect():
    with pytest.warns(UserWarning, match="global batch"):
        nn.BatchNorm2d(2).bn_train.add_prim_attr("group_size", 2)
