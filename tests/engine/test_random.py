"""Initializers and dropout: the same bits under every strategy, and sound statistics."""

import math

import numpy as np
import pytest
import torch

import mstorch as ms
from mstorch import Parameter, ops
from mstorch._runtime.tensor import rng
from mstorch.common import initializer as init
from mstorch.communication import get_rank
from mstorch.ops import operations as P
from support import close, on_ranks


class Ramp(init.Initializer):
    def _initialize(self, arr):
        arr[...] = np.arange(arr.size).reshape(arr.shape) + np.random.rand(*arr.shape)


class Doubled(init.Uniform):
    def _initialize(self, arr):
        super()._initialize(arr)
        arr *= 2


def test_a_subclass_of_a_built_in_initializer_fills_by_its_own_method():
    def run():
        torch.manual_seed(get_rank())
        return P.Neg().shard(((1, 2),))(Parameter(init.initializer(Doubled(1.0), (40, 2)))).neg()

    values, _ = on_ranks(run, 2)
    torch.manual_seed(0)
    close(values, init.initializer(Doubled(1.0), (40, 2)), 0, 0)
    assert 1.5 < np.abs(values).max() < 2


def test_an_initializer_fills_an_array_as_it_does_a_tensor():
    array = np.zeros((3, 4), np.float32)
    torch.manual_seed(0)
    init.HeNormal()(array)
    torch.manual_seed(0)
    close(array, init.initializer("he_normal", (3, 4)), 0, 0)


KINDS = ["normal", "uniform", "TruncatedNormal", "xavier_uniform", "HeNormal", "ones", 0.5, Ramp()]


def draws(counts):
    ms.set_seed(1)
    weights = [Parameter(init.initializer(kind, (5, 3, 70))) for kind in KINDS]
    weights = [P.Neg().shard((counts,))(weight) for weight in weights]
    dropped = [P.Dropout(0.5).shard((counts,))(weight) for weight in weights[:2]]
    return weights, dropped, torch.rand(2)


@pytest.mark.parametrize(
    "counts", [(1, 1, 1), (6, 1, 1), (1, 1, 6), (2, 3, 1), (1, 2, 3), (1, 1, 2)]
)
def test_one_seed_gives_the_same_bits_under_every_strategy(counts):
    (want,) = on_ranks(lambda: draws(counts), 1, "stand_alone")
    for got in on_ranks(lambda: draws(counts), 6):
        close(got, want, 0, 0)


def test_ranks_with_their_own_seeds_still_agree():
    def run():
        torch.manual_seed(get_rank())
        weight = Parameter(init.initializer("normal", (2, 4096)))
        _, mask = P.Dropout(0.5).shard(((2, 1),))(weight)
        return weight.to_local(), mask.to_local()

    shards = on_ranks(run, 4)
    close(shards[0::2], shards[1::2], 0, 0)
    assert 0.45 < np.mean(shards[0][1] == shards[2][1]) < 0.55


def test_a_rank_draws_only_its_shard(monkeypatch):
    sizes, fill = [], init.Normal._fill
    monkeypatch.setattr(
        init.Normal, "_fill", lambda self, out, *a: sizes.append(out.shape) or fill(self, out, *a)
    )

    def run():
        weight = Parameter(init.initializer("normal", (8, 6)))
        assert "(8, 6)" in repr(weight)
        ms.nn.Adam([weight])
        P.Neg().shard(((4, 1),))(weight)

    on_ranks(run, 4)
    assert sizes == [(2, 6)] * 4


def uniform(shape, token, box=None):
    box = box or tuple(slice(0, n) for n in shape)
    out = torch.empty([s.stop - s.start for s in box])
    for piece, bits in rng.random_bits(out, box, shape, token):
        piece.copy_(rng.centred(bits))
    return out.double().numpy()


@pytest.mark.parametrize("token", [0, 1, 2**61 + 12345])
def test_draws_are_uniform_and_uncorrelated(token):
    values = uniform((1024, 1024), token)
    limit = 4.5 / 1024  # standard errors
    for other in (
        uniform((1024, 1024), token + 1),
        uniform((1024, 1024), token ^ 2**40),
        *(np.roll(values, 2**k) for k in range(20)),
    ):
        assert abs(np.corrcoef(values.ravel(), other.ravel())[0, 1]) < limit
    cells = np.histogram2d(values.ravel()[0::2], values.ravel()[1::2], 64, [(-1, 1)] * 2)[0]
    assert abs(((cells - 128) ** 2 / 128).sum() - 4095) < 4.5 * math.sqrt(2 * 4095)
    for axis in (0, 1):
        assert abs(values.mean(axis).var() * 3 * 1024 - 1) < 0.2


def test_the_hash_for_gpus_gives_the_same_bits(monkeypatch):
    cases = [
        ((9, 70000), None),
        ((5, 6, 7), (slice(1, 4), slice(2, 3), slice(3, 7))),
        ((2**31, 8), (slice(2**30, 2**30 + 3), slice(0, 8))),
        ((), None),
    ]
    want = [uniform(shape, 2**60 + 99, box) for shape, box in cases]
    monkeypatch.setattr(rng, "_NUMPY", ())
    close([uniform(shape, 2**60 + 99, box) for shape, box in cases], want, 0, 0)
    assert not np.allclose(want[2], uniform((2**31, 8), 2**60 + 99, (slice(0, 3), slice(0, 8))))


@pytest.mark.parametrize(
    ("kind", "deviation", "bound"),
    [
        (init.Normal(2.0), 2.0, None),
        (init.Uniform(0.5), 0.5 / 3**0.5, 0.5),
        (init.TruncatedNormal(1.0), 0.8796, 2.0),
        (init.XavierUniform(), (2 / 1000) ** 0.5, (6 / 1000) ** 0.5),
        (init.HeNormal(mode="fan_out"), (2 / 600) ** 0.5, None),
        (init.HeUniform(5**0.5), (1 / 1200) ** 0.5, 0.05),
    ],
)
def test_distributions(kind, deviation, bound):
    values = init.initializer(kind, (600, 400)).asnumpy()
    assert abs(values.mean()) < 0.01 * deviation and abs(values.std() / deviation - 1) < 0.01
    if bound:
        assert 0.99 * bound < abs(values).max() <= bound
    else:
        assert abs((values**4).mean() / values.var() ** 2 - 3) < 0.06


def test_dropout_keeps_the_right_share_and_scales_it():
    x = ms.Tensor(torch.rand(400, 500) + 1)
    ratios = (ops.dropout(x, 0.2) / x).asnumpy()
    assert set(np.unique(ratios.round(4))) == {0, 1.25} and abs((ratios == 0).mean() - 0.2) < 0.004
    assert not ops.dropout(x, 1.0).any() and ops.dropout(x, 0.9, training=False) is x
