"""Ties, values that are not finite, complex numbers and rounding, on sharded tensors."""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F

from support import Fn, cut, matches, normal

COUNTS = (3, 1), (1, 3)  # Of 2 rows, the third rank has none.


def with_gradient(fn, x):
    x = x.detach().requires_grad_()
    out = fn(x)
    return [out, torch.autograd.grad(out.real.sum(), x)[0]]


def check(calls, x, run=with_gradient):
    want = [run(fn, x) for fn in calls]
    matches(lambda: [[run(fn, cut(x, *c)) for fn in calls] for c in COUNTS], [want] * 2, 3)


@pytest.mark.parametrize("special", [2.0, nan, inf, -inf])
def test_extremes_share_their_gradient_as_in_torch(special):
    x = torch.tensor([[1.0, special, -2, 1, 2, 1], [-1, 1, 2, special, special, -2]])
    reductions = torch.amax, torch.amin, torch.max, torch.min
    along = [lambda t, f=f, d=d: f(t, d) for f in reductions[:2] for d in (0, 1)]
    norms = [lambda t, p=p, d=d: t.norm(p, d) for p in (inf, -inf) for d in (None, 0, 1)]
    check([*reductions, *along, *norms], x)


def test_norms_at_zeros():
    x = torch.tensor([[0.0, 0, 1, 2, 0, 3], [0, 0, 0, 0, 0, 0]])
    check([lambda t, p=p, d=d: t.norm(p, d) for p in (0.5, 1, 2, 3, -1) for d in (None, 0, 1)], x)


def test_reductions_of_complex_numbers():
    x = torch.complex(*(torch.from_numpy(normal(2, 6, seed=seed)) for seed in (0, 1)))
    calls = [torch.norm, lambda t: t.norm(inf), lambda t: t.norm(1, 0), torch.var, torch.mean]
    check([*calls, lambda t: t.logsumexp(0), lambda t: t.logsumexp(1)], x)


@pytest.mark.parametrize("column", [0, 1, 3, 5])
def test_interpolation_beside_an_infinity(column):
    x = torch.from_numpy(normal(2, 6))
    x[0, column] = inf
    calls = [
        lambda t, n=n, a=a: F.interpolate(t[None], n, mode="linear", align_corners=a)
        for n, a in ((9, False), (12, False), (11, True), (4, False))
    ]
    check([*calls, lambda t: F.adaptive_avg_pool1d(t, 4)], x, lambda fn, t: fn(t))


def test_a_scaled_product_in_16_bits_rounds_once():
    a, b = (torch.from_numpy(normal(6, 6, seed=seed)).bfloat16() for seed in (0, 1))
    scales = {"beta": -4.775, "alpha": 2.0315}

    def products(a):
        return [
            torch.addmm(a, a, b, **scales).float(),
            torch.addmm(a, b, a, **scales).float(),
            torch.addmv(b[0], a, b[1], **scales).float(),
            torch.baddbmm(a, a[None], b[None], **scales).float(),
        ]

    def run():
        for counts in COUNTS:
            assert all(map(torch.equal, products(cut(a, *counts)), want))
        return torch.addmm(b, cut(a, 3, 1), b).float()

    want = products(a)
    matches(run, torch.addmm(b, a, b).float(), 3)


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
def test_a_compressed_sparse_matrix_is_an_input_like_any_other():
    dense, x = torch.from_numpy(normal(4, 6)).relu(), torch.from_numpy(normal(6, 3))
    net = Fn(lambda _, matrix, x: torch.sparse.mm(matrix, cut(x, 2, 1)))
    matches(lambda: net(dense.to_sparse_csr(), x), dense @ x, 2)
