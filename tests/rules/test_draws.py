"""Random operators and initializers: their distributions, and one value under every sharding."""

import numpy as np
import pytest
import torch

import mstorch as ms
from mstorch import nn, ops
from mstorch.common import initializer as init
from support import Fn, close, cut, launch, normal, on_ranks, same_as_one_device

WEIGHTS = np.abs(normal(5, 7))
RATES = np.linspace(0.3, 40, 7, dtype=np.float32)

DRAWS = {
    "uniform": lambda s: ops.UniformReal().shard(s)((5, 7)),
    "normal": lambda s: ops.StandardNormal(3, 4).shard(s)((5, 7)),
    "int": lambda s: ops.UniformInt().shard(s)((5, 7), ms.Tensor(-3), ms.Tensor(9)),
    "gamma": lambda s: ops.Gamma().shard((*s, (1,), ()))((5, 7), ms.Tensor(RATES), ms.Tensor(2.0)),
    "poisson": lambda s: ops.Poisson().shard(s)((5, 1), ms.Tensor(RATES)),
    "bernoulli": lambda s: ops.Bernoulli().shard(s)(ms.Tensor(WEIGHTS), 0.3),
    "multinomial": lambda s: ops.Multinomial().shard(s)(ms.Tensor(WEIGHTS), 6),
    "categorical": lambda s: ops.RandomCategorical().shard(s)(ms.Tensor(WEIGHTS), 6),
    "choice": lambda s: ops.RandomChoiceWithMask(9).shard(s)(ms.Tensor(WEIGHTS > 1)),
    "shuffle": lambda s: ops.RandomShuffle().shard(s)(ms.Tensor(WEIGHTS)),
    "like": lambda s: ops.rand_like(cut(WEIGHTS, *s[0])),
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_do_not_depend_on_the_strategy(name):
    def run():
        results = []
        for counts in (4, 1), (1, 4), (2, 1):
            ms.set_seed(5)
            net = Fn(
                lambda _, counts=counts: DRAWS[name]((counts,)), marker=ops.ReLU().shard(((1,),))
            )
            assert ms.explain(net).ops
            results.append([net(), ops.rand(2)])
        return results

    same_as_one_device(run, 4)


def test_ranks_that_were_seeded_apart_agree():
    def run():
        torch.manual_seed(ms.communication.get_rank())
        return ops.UniformReal().shard(((2, 1),))((2, 64))

    first, *others = on_ranks(run, 4)
    assert (first[0] != first[1]).all()
    close(others, [first] * 3)


def test_an_operators_own_seed_gives_one_sequence():
    def sequence(torch_seed):
        torch.manual_seed(torch_seed)
        draw = ops.UniformReal(1, 2)
        return [draw((8,)), draw((8,)), ops.randn(8, seed=3), ops.randn(8, seed=3)]

    (first,), (again,) = (on_ranks(lambda n=n: sequence(n), 1) for n in (1, 2))
    close(again, first)
    assert (first[0] != first[1]).all() and (first[2] != first[3]).all()


def test_recomputation_repeats_a_seeded_draw():
    def run():
        inner = Fn(lambda self, x: x * self.draw((4, 4)), draw=ops.UniformReal(7).shard(((2, 1),)))
        inner.recompute()
        step = ms.value_and_grad(nn.SequentialCell([inner]))
        return [step(ms.Tensor(np.ones((4, 4), np.float32))) for _ in range(2)]

    first, second = on_ranks(run, 2)[0]
    close([first[1], second[1]], [first[0], second[0]])
    assert (first[0] != second[0]).all()


@pytest.mark.parametrize(
    ("draw", "mean", "variance"),
    [
        (lambda n: ops.rand(n), 0.5, 1 / 12),
        (lambda n: ops.rand(n, dtype=ms.float64), 0.5, 1 / 12),
        (lambda n: ops.normal((n,), 2.0, 3.0), 2, 9),
        (lambda n: ops.standard_laplace((n,)), 0, 2),
        (lambda n: ops.TruncatedNormal()((n,)), 0, 0.7737),
        (lambda n: ops.randint(-2, 4, (n,)), 0.5, 35 / 12),
        (lambda n: ops.randint(0, 2**40, (n,)) % 2, 0.5, 0.25),
        (lambda n: ops.gamma((n,), 0.4, 2.0), 0.8, 1.6),
        (lambda n: ops.gamma((n,), 9.0, 1.0), 9, 9),
        (lambda n: ops.poisson((n,), 0.7), 0.7, 0.7),
        (lambda n: ops.poisson((n,), 5000.0), 5000, 5000),
        (lambda n: ops.bernoulli(ops.zeros((n,), ms.float32), 0.2), 0.2, 0.16),
        (lambda n: ops.multinomial(ms.Tensor([1.0, 0.0, 3.0]), n), 1.5, 0.75),
        (lambda n: ops.multinomial(ms.Tensor([[1.0, 0.0, 3.0]] * n), 2, False)[:, 0], 1.5, 0.75),
    ],
)
def test_distributions(draw, mean, variance):
    values = draw(40_000).asnumpy().astype(float)
    assert abs(values.mean() - mean) < 4 * (variance / len(values)) ** 0.5
    assert abs(values.var() / variance - 1) < 0.08


def test_choices_are_distinct_and_allowed():
    places, valid = (t.asnumpy() for t in ops.choice_with_mask(ms.Tensor(WEIGHTS > 1), 40))
    assert sorted(places[valid].tolist()) == np.argwhere(WEIGHTS > 1).tolist()
    assert not places[~valid].any()
    assert sorted(ops.randperm(50).tolist()) == list(range(50))
    assert ops.rand(20_000, dtype=ms.bfloat16).max() < 1


INITIALIZERS = [
    (init.Orthogonal(2.0), (5, 3, 3)),
    (init.Sparse(0.3, 1.0), (7, 5)),
    (init.Dirac(2), (6, 2, 3)),
    ("identity", (5, 7)),
    (init.VarianceScaling(2.0, "fan_avg"), (5, 7)),
]


@pytest.mark.parametrize(("kind", "shape"), INITIALIZERS)
def test_initializers_do_not_depend_on_the_sharding(kind, shape):
    def run():
        ms.set_seed(1)
        counts = [(*pair, 1)[: len(shape)] for pair in [(2, 2), (1, 4), (4, 1)]]
        return [cut(ms.Parameter(init.initializer(kind, shape)), *entry) for entry in counts]

    same_as_one_device(run, 4)


def test_initializers_have_their_properties():
    orthogonal, sparse, dirac, identity, _ = (
        init.initializer(*pair).asnumpy() for pair in INITIALIZERS
    )
    close(orthogonal.reshape(5, 9) @ orthogonal.reshape(5, 9).T, 4 * np.eye(5))
    assert (sparse == 0).sum(0).tolist() == [3] * 5
    close(dirac, torch.nn.init.dirac_(torch.empty(6, 2, 3), 2))
    close(identity, np.eye(5, 7))
    for distribution in ("uniform", "truncated_normal", "untruncated_normal"):
        values = init.initializer(init.VarianceScaling(2.0, "fan_out", distribution), (200, 100))
        close(values.asnumpy().var(), 0.01, rtol=0.05)
    with pytest.raises(ValueError, match=r"Identity at test_draws.py:\d+ needs 2 dimensions"):
        init.initializer("identity", (2, 2, 2))


SCRIPT = """
import numpy as np
import mstorch as ms
from mstorch import nn, ops
from support import Fn, close, normal

def construct(self, x):
    scores = self.matmul(x + self.noise((5, 6)), self.w)
    best, places = self.top(self.scan(scores, 1), 3)
    return best.sum() + ops.std(scores) + ops.max(scores, 1)[0].sum() + 1e-3 * places.sum()

def run(optimizer):
    ms.set_seed(0)
    net = Fn(
        construct,
        w=normal(6, 16),
        matmul=ops.MatMul().shard(((1, 1), (1, 3))),
        noise=ops.StandardNormal().shard(((3, 1),)),
        scan=ops.CumSum().shard(((1, 3),)),
        top=ops.TopK().shard(((1, 3),)),
    )
    step = nn.TrainOneStepCell(net, optimizer(net.trainable_params()))
    return [step(ms.Tensor(normal(5, 6))).asnumpy() for _ in range(3)] + [net.w.asnumpy()]

optimizers = nn.AdaFactor, lambda params: nn.Lamb(params, nn.CosineDecayLR(0.01, 0.1, 3))
want = [run(optimizer) for optimizer in optimizers]
ms.communication.init()
ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", full_batch=True)
close([run(optimizer) for optimizer in optimizers], want)
print("same")
"""


@pytest.mark.slow
def test_draws_orderings_and_optimizers_in_processes(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    assert launch(3, tmp_path / "script.py").stdout.count("same") == 3
