"""The rarer forms in which torch takes arguments give the same result, and do not gather."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mstorch as ms
from mstorch import ops
from support import Fn, close, cut, matches, normal, on_ranks

X = torch.from_numpy(normal(6, 4, 2))
INDEX = torch.tensor([2, 0])

# Each call takes a tensor, and the function that turns an int into the form under test.
INTEGERS = [
    lambda x, n: [getattr(x, name)(n(1)) for name in ("sum", "mean", "prod", "std", "var", "amax")],
    lambda x, n: [torch.sum(x, dim=(n(0), 2)), torch.logsumexp(x, [n(1)]), x.norm(2, dim=n(1))],
    lambda x, n: [*x.max(n(1), True), x.argmin(n(0)), *x.topk(n(2), n(1)), *x.sort(n(1))],
    lambda x, n: [x.softmax(n(0)), F.log_softmax(x, dim=n(1)), x.cumsum(n(0))],
    lambda x, n: [x.view(n(6), n(8)), x.reshape((n(3), -1)), x.flatten(n(1)), x.unsqueeze(n(1))],
    lambda x, n: [x[:, None].squeeze(n(1)), x.permute(n(2), n(0), 1), x.transpose(n(0), n(1))],
    lambda x, n: [x[:, :1].expand(n(6), n(3), 2), x.repeat(n(1), n(2), 1), x.flip(n(0))],
    lambda x, n: [x.narrow(n(0), 1, n(3)), x.select(n(1), n(2)), *x.chunk(n(2), n(1))],
    lambda x, n: [*x.unbind(n(2)), torch.cat([x, x], n(1)), torch.stack([x, x], dim=n(1))],
    lambda x, n: [x.roll(n(1), n(0)), x.tril(n(1)), x.repeat_interleave(2, n(1))],
    lambda x, n: [x.index_select(n(1), INDEX), x.index_fill(n(1), INDEX, 2.0)],
]
KEYWORDS = [
    lambda x: [torch.sum(x, axis=1, keepdims=True), torch.mean(a=x, axis=(0, 1))],
    lambda x: [torch.std(x=x, axis=0, keepdims=True), torch.prod(x, axis=1)],
    lambda x: [*torch.max(x, axis=1, keepdims=True), torch.argmax(x, axis=0)],
    lambda x: [torch.add(x2=x[0], x1=x), torch.matmul(other=x[0].t(), input=x)],
    lambda x: [torch.cumsum(x, axis=0), *torch.sort(x, axis=1), *torch.unbind(x, axis=2)],
    lambda x: [torch.cat([x, x], axis=1), torch.squeeze(x[:, :1], axis=1)],
    lambda x: [torch.linalg.vector_norm(x, axis=0), *torch.chunk(x, 2, axis=1)],
    lambda x: [torch.sum(x, 0, out=None), torch.exp(input=x), torch.flip(input=x, dims=[0])],
]


class Calling(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


def check_inside_a_module(fn):
    def run():
        net = ms.parallelize(Calling(fn), {}, strict=True)
        for _ in range(2):  # The second call is cached.
            close(net(X), want)

    want = fn(X)
    ms.simulate(run, 2)


@pytest.mark.parametrize("form", [np.int64, np.int32, torch.tensor])
def test_integers_of_other_types(form):
    check_inside_a_module(lambda x: [call(x, form) for call in INTEGERS])


def test_numpy_keywords():
    check_inside_a_module(lambda x: [call(x) for call in KEYWORDS])


@pytest.mark.parametrize("form", [np.int64, torch.tensor])
def test_mindspores_methods_take_such_integers_too(form):
    def calls(x, n):
        reduced = [getattr(x, name)(n(0)) for name in ("sum", "mean", "prod", "amax")]
        return [*reduced, x.std(axis=n(0), ddof=1), x[:, None].squeeze(n(1))]

    want = [X.sum(0), X.mean(0), X.prod(0), X.amax(0), X.std(0), X]
    matches(lambda: calls(cut(X, 2, 1, 1), form), want, 2, strict=True)


def test_a_tensor_that_is_a_value_stays_one():
    def calls(x):
        one = torch.tensor(1)
        return [torch.max(x, one), x.clamp(one), x.add(one), x.masked_fill(x > 0, one)]

    check_inside_a_module(calls)


def test_a_dimension_in_a_tensor_is_read_at_every_call():
    def run():
        x = cut(X, 2, 1, 1)
        return [torch.sum(x, torch.tensor(dim)) for dim in (0, 1, 2)]

    matches(run, [X.sum(dim) for dim in (0, 1, 2)], 2)


@pytest.mark.parametrize("order", [(1, 6), (6, 1)])
def test_a_strategy_that_broadcasts_holds_for_a_batch_of_one_row(order):
    scale = normal(1, 4, seed=1)

    def run():
        net = Fn(
            lambda self, x: self.mul(x, self.w), mul=ops.Mul().shard(((3, 2), (1, 2))), w=scale
        )
        step = ms.value_and_grad(net, None, net.trainable_params())
        for rows in order:
            x = normal(rows, 4)
            close(step(ms.Tensor(x)), [x * scale, [x.sum(0, keepdims=True)]])
        assert net.w.sharding.counts == (1, 2)

    on_ranks(run, 6)


def test_strict_refuses_a_rule_under_which_nothing_stays_sharded():
    def run():
        rows = torch.sort(cut(X, 2, 1, 1), 0).values  # The sharding goes to another dimension.
        uneven = torch.sort(cut(X[:, :3, 0], 2, 1), 0).values
        assert max(rows.sharding.counts) == max(uneven.sharding.counts) == 2
        with pytest.raises(ms.StrategyError, match=r"sort at test_argument_forms.py.*strict=True"):
            torch.sort(cut(X[:, 0, 0], 2))

    on_ranks(run, 2, strict=True)
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=2)
    plan = ms.explain(Fn(lambda _, x: torch.sort(cut(x, 2))), torch.empty(6))
    assert plan.ops[-1].fallback
