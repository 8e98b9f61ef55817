"""Mathematical operators: their values, and that sharded ones send little."""

import numpy as np
import pytest
import torch

import mstorch as ms
from mstorch import mint, ops
from support import Fn, close, cut, matches, normal, on_ranks

X, Y = normal(5, 7), normal(5, 7, seed=1)
INTS = np.random.default_rng(0).integers(-4, 5, (5, 7)).astype(np.int16)
ZEROS = np.where(INTS > 0, X, 0)
TIES = INTS.astype(np.float32)
ODD = np.array([[1, np.nan, 3, np.nan, 3], [-np.inf] * 5, [2, 0, np.inf, 0, np.inf]], np.float32)


def test_elementwise_values():
    def run():
        x, y, zeros, ints = cut(X, 2, 2), cut(Y, 1, 4), cut(ZEROS, 4, 1), cut(INTS, 2, 2)
        return [
            ops.xdivy(zeros, zeros),
            ops.MulNoNan()(x / zeros, zeros),
            ops.truncate_div(ints, 3),
            ops.approximate_equal(x, y, 0.7),
            ops.invert(ints),
            ops.population_count(ints),
            ops.lerp(x, y, 0.25),
            ops.addcdiv(x, y, x, ms.Tensor([2.0])),
            ops.clamp(x, -0.5, y.abs()),
            ops.subtract(x, other=y, alpha=2),
            ops.floor_div(x=ints, y=3),
        ]

    bits = np.vectorize(lambda n: bin(n).count("1"))(INTS.view(np.uint16))
    want = [ZEROS != 0, np.where(ZEROS != 0, X, 0), np.trunc(INTS / 3), abs(X - Y) < 0.7, ~INTS]
    want += [bits, X + (Y - X) / 4, X + 2 * Y / X, X.clip(-0.5, abs(Y)), X - 2 * Y, INTS // 3]
    matches(run, want, 4)


@pytest.mark.parametrize("name", ["j0", "j1", "y0", "y1", "k0", "k1", "k0e", "k1e"])
def test_bessel_gradients_are_the_slopes(name):
    function, x = getattr(ops, f"bessel_{name}"), ms.Tensor(np.linspace(0.5, 4, 8))
    close(ms.grad(function)(x), (function(x + 1e-5) - function(x - 1e-5)) / 2e-5)


def test_writes_to_sharded_and_partial_tensors():
    def construct(self, x, y):
        product, clipped = self.matmul(x, y.T), cut(x, 2, 2).clone()
        return product.clamp_(min=0).lerp_(x[:, :5], 0.5), clipped.copysign_(y).addcmul_(x, y)

    def run():
        net = Fn(construct, matmul=ops.MatMul().shard(((1, 4), (4, 1))))
        return net(ms.Tensor(X), ms.Tensor(Y))

    matches(run, [((X @ Y.T).clip(0) + X[:, :5]) / 2, np.copysign(X, Y) + X * Y], 4)


@pytest.mark.parametrize("counts", [(1, 4), (2, 2), (1, 8)])
@pytest.mark.parametrize("data", [TIES, ODD], ids=["ties", "nan"])
def test_orderings_break_ties_by_index(data, counts):
    plain = torch.tensor(data)
    down, up = (plain.sort(stable=True, descending=flag) for flag in (True, False))

    def run():
        x, strategy = cut(data, *counts), (counts,)
        return [
            ops.Argmax().shard(strategy)(x),
            ops.ArgMinWithValue(1).shard(strategy)(x)[::-1],
            [torch.argmax(x), torch.argmin(x), *torch.max(x, 1)],
            ops.TopK().shard(strategy)(x, 4),
            ops.topk(x, 3, largest=False),
            ops.Sort(descending=True).shard(strategy)(x),
            torch.topk(x, 3),
        ]

    want = [plain.argmax(1), plain.min(1), [plain.argmax(), plain.argmin(), *plain.max(1)]]
    want += [[part[:, :4] for part in down], [part[:, :3] for part in up], down, plain.topk(3)]
    matches(run, want, 8)


@pytest.mark.parametrize(
    "operator",
    [
        lambda x: ops.topk(x, 3),
        lambda x: torch.max(x, 1),
        torch.argmin,
        lambda x: x.cumsum(1),
        lambda x: ops.CumProd(True, True)(x, -1),
        lambda x: ops.std_mean(x, 1),
        lambda x: ops.logsumexp(x, 1),
        ops.norm,
        lambda x: ops.cdist(x, x),
        lambda x: ops.tensor_dot(x, x, (1, 1)),
        lambda x: torch.inner(x, x),
        lambda x: torch.baddbmm(torch.ones(1), x[None], x.T[None]),
        lambda x: ops.multinomial(x.abs(), 3),
        lambda x: ops.multinomial(x.abs(), 3, replacement=False),
    ],
)
def test_a_long_sharded_axis_is_not_gathered(operator):
    def run():
        x = cut(normal(2, 4000), 1, 4)
        with ms.record() as plan:
            operator(x)
        assert not any(op.fallback for op in plan.ops)
        return plan.bytes_per_rank

    assert 0 < max(on_ranks(run, 4)) < 400


def test_statistics_and_scans():
    far = X + 1000  # The mean square less the squared mean would have no digits left.

    def run():
        x, gaps = cut(X, 2, 2), cut(np.where(INTS > 2, np.nan, X), 1, 4)
        return [
            ops.var(cut(far, 2, 2), 1, 1),
            ops.ReduceStd([0], False).shard(((4, 1),))(x),
            torch.var_mean(x, 1, keepdim=True),
            ops.logsumexp(cut(ODD[1:], 1, 4), 1),
            ops.SquareSumAll().shard(((2, 2), (2, 2)))(x, cut(Y, 4, 1)),
            ops.LpNorm([1], 3).shard(((1, 4),))(x),
            [ops.norm(x), ops.norm(x, 1), ops.count_nonzero(cut(INTS, 2, 2), 0)],
            [ops.nanmean(gaps, 1), *torch.aminmax(x, dim=0)],
            ops.amax(x, 1, initial=0.5, where=cut(INTS, 2, 2) > 0),
            ops.CumSum(exclusive=True, reverse=True).shard(((1, 4),))(x, 1),
        ]

    want = [
        far.astype(float).var(1, ddof=1),
        [X.std(0), X.mean(0)],
        [X.var(1, ddof=1, keepdims=True), X.mean(1, keepdims=True)],
        np.array([-np.inf, np.inf]),
        [(X * X).sum(), (Y * Y).sum()],
        np.linalg.norm(X, 3, 1),
        [np.linalg.norm(X), np.linalg.norm(X, 1), np.count_nonzero(INTS, 0)],
        [np.nanmean(np.where(INTS > 2, np.nan, X), 1), X.min(0), X.max(0)],
        X.max(1, initial=0.5, where=INTS > 0),
        X[:, ::-1].cumsum(1)[:, ::-1] - X,
    ]
    matches(run, want, 4)


def test_products():
    a, b, c = normal(3, 4, 5), normal(3, 5, 2), normal(4, 2)

    def run():
        x, y, z = cut(a, 1, 2, 2), cut(b, 2, 2, 1), ms.Tensor(c)
        return [
            ops.TensorDot(((0, 2), (0, 1))).shard(((2, 1, 2), (2, 2, 1)))(x, y),
            ops.dot(x, y),
            ops.baddbmm(z, x, y, 2, 3),
            ops.addbmm(z * np.nan, x, y, beta=0),
            ops.addr(z, x[0, :, 0], y[0, 0]),
            ops.addmv(z[:, 0], x[0], y[0, :, 0]),
        ]

    total = (a @ b).sum(0)
    want = [total, np.dot(a, b), 2 * c + 3 * a @ b, total, c + np.outer(a[0, :, 0], b[0, 0])]
    matches(run, [*want, c[:, 0] + a[0] @ b[0, :, 0]], 4)


def test_a_strategy_shards_a_range():
    def run():
        start, stop = ms.Tensor(1.0), ms.Tensor(3.5)
        made = (
            ops.Range().shard(((4,),))(start, stop, 0.25),
            ops.LinSpace().shard(((4,),))(start, stop, 3),
        )
        assert all(t.sharding.counts == (4,) for t in made)
        return [*made, ops.arange(2**60, 2**60 - 5, -2) - 2**60]

    matches(run, [np.arange(1, 3.5, 0.25), np.linspace(1, 3.5, 3), np.array([0, -2, -4])], 4)


def test_mint_reaches_the_same_rules():
    def run():
        x = cut(X, 2, 2)
        hidden = mint.nn.functional.relu(mint.matmul(mint.flatten(x, 1), mint.ones((7, 3))))
        assert isinstance(mint.zeros(2), ms.Tensor) and mint.randint(5, (3, 2)).shape == (3, 2)
        labels = ms.Tensor([0, 1, 2, 1, 0], ms.int32)
        return mint.sum(hidden, dim=1), mint.nn.functional.cross_entropy(hidden, labels)

    matches(run, [3 * X.sum(1).clip(0), np.log(3)], 4)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: ops.topk(x, 8), "cannot choose 8 of 7"),
        (lambda x: ops.cumsum(x, 2), "no dimension 2"),
        (lambda x: ops.Argmax(3)(x), "no dimension 3"),
        (lambda x: ops.tensor_dot(x, x, 1), "does not pair axes"),
        (lambda x: ops.einsum("ab,bc", x, x), "has size 5 where 7"),
        (lambda x: ops.Cdist().shard(((2, 2), (1, 1)))(x, x), "shared dimension"),
        (lambda x: ops.Range().shard(((3,),))(0, 6, 1), "does not divide"),
        (lambda x: ops.UniformReal().shard(((2,),))((4, 4)), "2 dimensions but 1 counts"),
        (lambda x: ops.UniformReal().shard(((2,), (2,))), "needs one tuple"),
        (lambda x: ops.arange(0, 5, -1), "do not lead"),
        (lambda x: ops.rand(2, -1), "not a shape"),
        (lambda x: ops.div(x, x, rounding_mode="up"), "rounds by"),
    ],
)
def test_bad_input_names_the_line(call, words):
    with pytest.raises(ValueError, match=rf"(?s)test_math.py:\d+.*{words}"):
        on_ranks(lambda: call(cut(X, 2, 2)), 4)


def test_a_mean_of_integers_and_a_softmax_over_two_axes():
    whole, x = np.array([[1, 2], [-1, -4]], np.int32), normal(3, 4, 5)
    joint = np.exp(x) / np.exp(x).sum((0, 2), keepdims=True)

    def run():
        mean = ops.ReduceMean().shard(((1, 2),))(ms.Tensor(whole), 1)
        assert mean.dtype == ms.int32
        return mean, ops.Softmax((0, 2)).shard(((2, 1, 2),))(ms.Tensor(x))

    matches(run, [np.array([1, -2]), joint], 4)
