"""GradOperation, grad, value_and_grad and bprop, on one device and on several."""

import itertools

import numpy as np
import pytest
import torch

import mstorch as ms
from mstorch import Tensor, nn, ops
from mstorch.communication import get_rank
from mstorch.ops import operations as P
from support import Fn, close, cut, leaf, matches, normal, on_ranks

X, Y, W, SENS = normal(8, 6), normal(8, 4), normal(6, 4), normal(8, 4, seed=1)


def make_net():
    return Fn(
        lambda self, x, y: self.matmul(x, self.w) * y,
        w=W,
        spare=normal(3),
        matmul=P.MatMul().shard(((1, 2), (2, 2))),
    )


def reference(sens):
    x, y, w = leaves = leaf(X), leaf(Y), leaf(W)
    return torch.autograd.grad(x @ w * y, leaves, torch.tensor(sens))


@pytest.mark.parametrize("mode", ["stand_alone", "whole", "slices"])
@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=3)))
def test_every_flag(flags, mode):
    get_all, get_by_list, sens_param = flags
    dx, dy, dw = reference(SENS if sens_param else np.ones_like(SENS))
    inputs, weights = [dx, dy], [dw, np.zeros(3)]
    want = [[dx, weights], [inputs, [inputs, weights]]][get_all][get_by_list]

    def run():
        net, rows = (
            make_net(),
            slice(2 * get_rank(), 2 * get_rank() + 2) if mode == "slices" else slice(None),
        )
        grad = ops.GradOperation(*flags)(net, ms.ParameterTuple(net.trainable_params()))
        args = [Tensor(X[rows]), Tensor(Y[rows]), *[Tensor(SENS)] * sens_param]
        direct, wrapped = grad(*args), Fn(lambda _, *args: grad(*args))(*args)
        assert net.w.grad is None
        return direct, wrapped

    if mode == "stand_alone":
        close(run(), [want, want])
    else:
        matches(run, [want, want], 4, full_batch=mode == "whole")


def test_scalars_are_skipped_and_integers_get_zeros():
    def fn(x, power, unused, ids):
        return cut(x, 2, 2)[ids] ** power

    def run():
        return ops.GradOperation(get_all=True)(fn)(Tensor(X), 2, Tensor(Y), Tensor([1, 1]))

    dx = np.zeros_like(X)
    dx[1] = 4 * X[1]
    matches(run, [dx, 0 * Y, np.zeros(2)], 4)
    assert ops.GradOperation()(lambda: Tensor(1.0))() == ()


def test_value_and_grad_with_aux_and_ids():
    dx, _, dw = reference(np.ones_like(SENS))

    def run():
        net = make_net()

        def forward(x, y):
            out = net(x, y)
            return out.sum(), out * 2

        both = ms.value_and_grad(forward, 0, [net.w], has_aux=True, return_ids=True)
        (loss, aux), ((position, of_x), ((name, of_w),)) = both(Tensor(X), Tensor(Y))
        assert (position, name) == (0, "w") and not loss.requires_grad
        return loss, aux, of_x, of_w, ms.grad(forward, None, net.w, True)(Tensor(X), Tensor(Y))

    out = X @ W * Y
    matches(run, [out.sum(), 2 * out, dx, dw, [dw, [2 * out]]], 4)


def test_stop_gradient_and_tuple_outputs():
    def fn(x, y):
        x = cut(x, 2, 2)
        return x * ops.stop_gradient(x * y), ops.exp(y)

    def run():
        grad = ops.GradOperation(get_all=True, sens_param=True)(fn)
        return grad(Tensor(Y), Tensor(SENS), (Tensor(SENS), Tensor(2.0)))

    matches(run, [Y * SENS**2, 2 * np.exp(SENS)], 4)


def test_second_order_of_nested_gradient_functions():
    x, w = leaf(X), leaf(W)
    (first,) = torch.autograd.grad(torch.log_softmax(x @ w, 1).square().sum(), x, create_graph=True)
    want = torch.autograd.grad(first.square().sum(), [x, w])

    def run():
        softmax = P.LogSoftmax().shard(((1, 4),))
        net = Fn(
            lambda self, x: softmax(self.matmul(x, self.w)).square().sum(),
            w=W,
            matmul=P.MatMul().shard(((2, 2), (2, 1))),
        )
        penalty = Fn(lambda self, x: ms.grad(self.net)(x).square().sum(), net=net)
        penalty(Tensor(X)).backward()
        return ms.grad(penalty, 0, net.w)(Tensor(X)), net.w.grad

    for got in on_ranks(run, 4):
        close(got, [want, want[1]], atol=1e-2)


def test_bprop_with_weights_and_numbers():
    class Custom(nn.Cell):
        def __init__(self):
            super().__init__()
            self.w, self.matmul = ms.Parameter(W), P.MatMul().shard(((2, 2), (2, 1)))

        def construct(self, x, k):
            return self.matmul(x, self.w) * k

        def bprop(self, x, k, out, dout):
            return ((dout + out) @ self.w.T, None), {self.w: x.T @ dout * k}

    def run():
        net = Custom()
        return ms.grad(lambda x: net(x * 2, 3.0) * Tensor(Y), 0, net.w)(Tensor(X))

    for got in on_ranks(run, 4):
        close(got, [2 * (Y + 6 * X @ W) @ W.T, 6 * X.T @ Y], atol=1e-4)


def test_bprop_refuses_a_keyword_argument_that_needs_a_gradient():
    class Scale(nn.Cell):
        def construct(self, x, by):
            return x * by

        def bprop(self, x, out, dout, by):
            return (dout * by,)

    close(ms.grad(lambda x: Scale()(x, by=Tensor(Y)))(Tensor(SENS)), Y)
    with pytest.raises(TypeError, match=r"test_gradients\.py.*keyword argument by"):
        ms.grad(lambda y: Scale()(Tensor(SENS), by=y))(Tensor(Y))


def test_bad_arguments():
    with pytest.raises(TypeError, match="get_all must be a bool"):
        ops.GradOperation(get_all=1)
    with pytest.raises(ValueError, match="cannot both be None"):
        ms.grad(ops.exp, None)
    with pytest.raises(ValueError, match=r"sens at test_gradients\.py.*\(8, 6\).*\(8, 4\)"):
        ops.GradOperation(sens_param=True)(make_net())(Tensor(X), Tensor(Y), Tensor(X))
    with pytest.raises(RuntimeError, match="only for scalar outputs"):
        make_net()(Tensor(X), Tensor(Y)).backward()


@pytest.mark.parametrize("world", [1, 2, 4])
def test_a_loss_that_undoes_mindspore_s_division_gets_one_device_s_gradient(world):
    class Squares(nn.Cell):
        def __init__(self):
            super().__init__()
            self.repeat_loss = world
            self.square = P.Square().shard(((1, world),))

        def construct(self, x):
            return self.square(x).sum()

        def bprop(self, x, out, dout):
            return (2 * x * dout * self.repeat_loss,)

    x = normal(3, 8)
    matches(lambda: ms.grad(Squares())(Tensor(x)), 2 * x, world)
