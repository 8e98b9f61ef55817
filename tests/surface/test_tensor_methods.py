"""Which meaning a Tensor's methods and assignments have: MindSpore 2.10's, or torch's.

This file counts as a MindSpore program, since it imports mindspore.
"""

import copy
import runpy

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import mstorch as ms
from mstorch import Parameter, Tensor, ops
from support import Fn, close, cut, matches, normal, on_ranks

ms.compat.install()
import mindspore  # noqa: E402, F401

X = normal(4, 6)
IDS = np.array([5, 0, 9])


class Plain(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, *inputs):
        return self.fn(*inputs)


def in_cell(fn):
    return Fn(lambda _, *inputs: fn(*inputs))


def spread(x):
    return cut(x, *[min(2, ms.communication.get_group_size())] * 2)


def torch_calls(x):
    alias = y = x * 1
    y += 1
    assert type(x.shape) is torch.Size and type(x.size()) is torch.Size
    assert x.equal(x) is True and x.sort()[1].dtype == torch.int64
    assert x.new(x.shape).shape == (4, 6)
    return [
        alias,
        x * x.shape[1:].numel() * x.size(-1),
        *x.max(axis=1),
        *x.split(4, 1),
        x.std(),
        x.var(0),
        x.transpose(0, 1).flatten(),
        x.squeeze(()),
        x.repeat(2, 1),
        x.view(2, 2, 6)[1, :, [5, 0, 2]],
        x.median(),
        x.norm(1),
        x.diag(),
        *x.aminmax(),
        x.int().cumsum(0),
        x.sum(()),
    ]


@pytest.mark.parametrize("world", [1, 4])
def test_in_a_plain_module_every_method_is_torchs(world):
    want = torch_calls(torch.tensor(X))

    def run():
        got = Fn(lambda self, x: self.plain(spread(x)), plain=Plain(torch_calls))(Tensor(X))
        assert [t.dtype for t in got] == [t.dtype for t in want]
        return got

    matches(run, want, world)


MINDSPORE_CALLS = [
    (lambda x: x.argmax(axis=1, keepdims=True), X.argmax(1, keepdims=True)),
    (lambda x: x.argsort(axis=0), X.argsort(0).astype(np.int32)),
    (lambda x: x.top_k(2)[1], (-X).argsort()[:, :2].astype(np.int32)),
    (lambda x: x.cumsum(), X.cumsum()),
    (lambda x: (x > 0).int().cumsum(1), (X > 0).cumsum(1, np.int32)),
    (lambda x: x.take(Tensor(IDS), 1), X.take(IDS, 1, mode="clip")),
    (lambda x: x.take(Tensor(IDS), axis=0, mode="wrap"), X.take(IDS, 0, mode="wrap")),
    (lambda x: x.take(Tensor(IDS * 3)), X.take(IDS * 3, mode="clip")),
    (lambda x: x.max(axis=1, initial=0.5, where=x < 1), X.max(1, initial=0.5, where=X < 1)),
    (lambda x: x.sum(0, ms.float64, True, 2), X.sum(0, np.float64, None, True, 2)),
    (lambda x: x.ptp(1), np.ptp(X, 1)),
    (lambda x: x.std(), X.std()),
    (lambda x: x.var(dim=1, keepdims=True), X.var(1, ddof=1, keepdims=True)),
    (lambda x: x.var(axis=1, keepdim=True, ddof=0), X.var(1, keepdims=True)),
    (lambda x: x.std(axis=0, unbiased=True), X.std(0, ddof=1)),
    (lambda x: x.max(dim=1, keepdims=True)[1], X.argmax(1, keepdims=True)),
    (lambda x: x.count_nonzero(0, False, ms.float32), np.full(6, 4, np.float32)),
    (lambda x: x.count_nonzero(dtype=ms.int64), np.int64(24)),
    (lambda x: x.median()[0], np.sort(X)[:, 2]),
    (lambda x: x.norm(1), np.linalg.norm(X, 1)),
    (lambda x: x.norm(ord=1, dim=1), np.abs(X).sum(1)),
    (lambda x: x.equal(x.abs()), X >= 0),
    (lambda x: x.count_nonzero(axis=0), np.full(6, 4, np.int32)),
    (lambda x: x.T.view(-1), X.T.ravel()),
    (lambda x: x.flatten("F"), X.T.ravel()),
    (lambda x: x.broadcast_to(2, 4, 6), np.stack([X, X])),
    (lambda x: x.chunk(2, axis=1)[1], X[:, 3:]),
    (lambda x: x.tensor_split(indices_or_sections=[1], axis=1)[1], X[:, 1:]),
    (lambda x: x.index_select(axis=1, index=Tensor(IDS[:2])), X[:, IDS[:2]]),
    (lambda x: x.select(x > 0, x * 2), np.where(X > 0, X, X * 2)),
    (lambda x: x.trace(1), X.trace(1)),
    (lambda x: x.softmax(axis=0), np.exp(X) / np.exp(X).sum(0)),
    (lambda x: x.gather_nd(Tensor([[3, 5]])), X[3, 5:]),
    (lambda x: x.scatter_max(Tensor([[3, 5]]), Tensor([9.0]))[3, 5], np.float32(9)),
    (lambda x: x.scatter_add(Tensor([[3, 5]]), Tensor([9.0]))[3, 5], X[3, 5] + np.float32(9)),
    (lambda x: x.view(2, 2, 6)[1, :, [5, 0, 2]], X.reshape(2, 2, 6)[1, :, [5, 0, 2]]),
    (lambda x: x.fill(2), np.full_like(X, 2)),
]


@pytest.mark.parametrize("world", [1, 4])
def test_in_a_mindspore_program_methods_are_mindspores(world):
    def calls(x):
        assert type(x.shape) is tuple and x.strides == (24, 4) and x.type() == ms.float32
        return [call(spread(x)) for call, _ in MINDSPORE_CALLS]

    wanted = [want for _, want in MINDSPORE_CALLS]
    for got in on_ranks(lambda: in_cell(calls)(Tensor(X)), world):
        close(got, wanted)
        assert [a.dtype for a in got] == [a.dtype for a in wanted]


def test_a_variance_refuses_a_keyword_that_it_does_not_know():
    with pytest.raises(TypeError, match="dof"):
        Tensor(X).var(axis=0, dof=1)


def test_recomputation_means_what_forward_meant():
    def spread_of(x):
        return x * x.std()

    def gradient(x):
        out = Plain(lambda x: checkpoint(spread_of, x, use_reentrant=False))(x)
        return torch.autograd.grad(out.square().sum(), x)

    close(gradient(Tensor(X).requires_grad_()), gradient(torch.tensor(X, requires_grad=True)))


def test_in_a_mindspore_program_augmented_assignment_makes_a_new_tensor():
    def construct(x):
        x += 1
        h = kept = ops.exp(spread(x))
        h *= h
        h = ops.reshape(h, (8, 3))
        h += ops.ones((2, 1, 1))
        return h.sum() + kept.sum()

    def run():
        x = Tensor(X)
        return ms.value_and_grad(in_cell(construct))(x), x

    e = np.exp(X + 1)
    for world in (1, 4):
        matches(run, [[(2 * (e * e + 1) + e).sum(), 4 * e * e + e], X], world)


def test_in_a_mindspore_program_assignment_leaves_what_backward_saved():
    def construct(x):
        h = same = ops.exp(spread(x))
        before = h * h
        h[0] = 2
        h[1, 1:] = x[2, 1:]
        h[:, 0] *= 3
        return same.sum() + before.sum()

    def with_torch(x):
        h = x.exp().clone()
        h[0], h[1, 1:] = 2, x[2, 1:]
        return h.sum() + 2 * h[:, 0].sum() + x.exp().square().sum()

    leaf = torch.tensor(X, requires_grad=True)
    want = [loss := with_torch(leaf), torch.autograd.grad(loss, leaf)[0]]
    for world in (1, 4):
        matches(lambda: ms.value_and_grad(in_cell(construct))(Tensor(X)), want, world)


def test_other_programs_write_in_place_where_the_result_fits(tmp_path):
    (tmp_path / "program.py").write_text(
        "def add(x, y):\n    x += y\n    return x\n\ndef same(x):\n    return x.equal(x)\n"
    )
    program = runpy.run_path(str(tmp_path / "program.py"))
    add, x = in_cell(program["add"]), Tensor([1])
    close(
        [add(x, 2), add(x, 0.5), add(x, Tensor([1, 2])), x],
        [np.array(v) for v in ([3], [3.5], [4, 5], [3])],
    )
    assert program["same"](x) is True


def test_parameters_and_attributes_are_updated_but_not_by_a_dry_run():
    def construct(self, x):
        for weight in self.trainable_params():
            weight -= 1
        self.calls += 1
        return x * self.calls

    net = Fn(construct, weight=Parameter(X, "weight"), calls=Tensor(0))
    ms.explain(net, Tensor(X))
    net(Tensor(X))
    close([net.weight, net.calls], [X - 1, 1])


def test_a_tensor_with_unknown_sizes_only_describes_an_input():
    described = copy.deepcopy(Tensor(shape=[None, 3], dtype=ms.float16))
    assert (described.shape, described.ndim, described.dtype) == ((-1, 3), 2, ms.float16)
    assert "[-1, 3]" in repr(described)
    with pytest.raises(ValueError, match=r"test_tensor_methods\.py.*set_inputs"):
        described + 1


def test_scalars_are_not_taken_for_sequences():
    x = Tensor(X)
    close([torch.tensor([x[0, 0], x[0, 1]]), np.array([x[0, 0], x[0, 1]])], [X[0, :2]] * 2)


def test_a_checkpoint_may_save_a_sharded_tensor_without_a_gradient():
    def run():
        frozen, x = spread(X), spread(X).requires_grad_()
        checkpoint(lambda x: (x * frozen).sin(), x, use_reentrant=False).sum().backward()
        return x.grad

    matches(run, np.cos(X * X) * X, 4)
