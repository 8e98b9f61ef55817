"""Operators that are composed from others, from random layouts against plain torch."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import fft, linalg

import mstorch as ms
from mstorch._runtime.base import tensors_in, with_tensors
from mstorch._runtime.dispatch import Sample, example
from support import cut, on_ranks, random_layout

from .test_rules import instantiate, label, outcome

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce.. is in beta")

ROW, X, CUBE = Sample("5"), Sample("5 4"), Sample("5 4 6")
IDS, TABLE = Sample("5 3", "index 7"), Sample("7 4")
FLAT, OFFSETS = Sample("9", "index 7"), torch.tensor([0, 2, 2, 7, 9])


def in_place(name, *args):
    def call(x, *rest):
        return getattr(x.clone(), name)(*rest)

    call.__name__ = name
    return example(call, *args)


def renormalised(table, ids):
    table = table.detach().clone()
    return F.embedding(ids, table, max_norm=1.5), table


def closeness(x):
    return torch.tensor([x.equal(x), x.equal(x + (x > 1)), x.allclose(x + 1e-9), x.allclose(2 * x)])


CALLS = [
    example(torch.expand_copy, Sample("5 1"), (2, 5, 3)),
    example(torch.unbind_copy, CUBE, 1),
    example(torch.view_copy, CUBE, (20, 6)),
    example(torch.atleast_3d, ROW, X),
    *(example(join, [X, X]) for join in (torch.hstack, torch.vstack, torch.dstack)),
    example(torch.column_stack, [ROW, X]),
    example(torch.hsplit, CUBE, 2),
    example(torch.vsplit, X, [1, 4]),
    *(example(torch.rot90, CUBE, k, (2, 0)) for k in (1, 2, -1)),
    example(torch.Tensor.sum_to_size, CUBE, (4, 1)),
    example(torch.slice_scatter, X, Sample("2 4"), 0, 1, None, 2),
    example(torch.select_scatter, X, ROW, 1, -1),
    example(torch.diagonal_copy, CUBE, 1, 2, 0),
    example(torch.diagonal_scatter, X, Sample("3"), -2),
    example(torch.diag_embed, X, -1, 2, 0),
    example(torch.diag, ROW, 2),
    example(torch.trace, X),
    example(torch.block_diag, X, ROW),
    example(torch.kron, X, Sample("2 2 3")),
    example(torch.cartesian_prod, ROW, Sample("2")),
    example(torch.combinations, ROW, 3),
    example(lambda x: x.H.conj().real, X),
    example(torch.bincount, Sample("9", "index 7"), Sample("9", "weights"), 8),
    example(torch.cross, Sample("5 3"), Sample("5 3"), 1),
    example(torch.norm, CUBE, "nuc", (1, 2)),
    example(linalg.norm, X, 1),
    *(
        example(torch.scatter_reduce, X, 0, Sample("5 4", "index 4"), X, op, include_self=False)
        for op in ("mean", "prod", "amax")
    ),
    example(torch.index_reduce, X, 0, Sample("5", "index 3"), X, "mean"),
    example(F.one_hot, IDS),
    example(F.cross_entropy, ROW, Sample("", "index 5")),
    example(F.cosine_embedding_loss, X, X, Sample("5", "signs"), margin=-0.2),
    example(F.fractional_max_pool2d, Sample("3 2 5 5"), 2, 3),
    example(fft.ifftshift, X),
    example(torch.take, X, IDS),
    example(torch.take_along_dim, X, IDS),
    example(torch.inner, X, Sample("")),
    example(torch.put, X, IDS, Sample("15"), True),
    example(torch.masked_scatter, CUBE, Sample("5 4 1", "bool"), Sample("20 6")),
    example(torch.diff, X, 2, 0, Sample("1 4")),
    example(torch.trapezoid, X, ROW, dim=0),
    example(torch.cumulative_trapezoid, X, dx=0.5),
    example(torch.cosine_similarity, Sample("5 2", "ties"), Sample("1 2")),
    example(torch.pairwise_distance, X, X, 3.0),
    example(torch.dist, X, X, 1),
    example(torch.renorm, CUBE, 2, 1, 5.5),
    example(linalg.vecdot, X, X, dim=0),
    example(linalg.multi_dot, [ROW, X, Sample("4 6"), Sample("6")]),
    *(example(linalg.matrix_norm, CUBE, order, (2, 0)) for order in ("fro", -1, torch.inf)),
    example(torch.corrcoef, X),
    example(closeness, X),
    *(example(getattr(fft, f"{name}2"), X, (4, 6), norm="ortho") for name in ("rfft", "irfft")),
    *(example(getattr(fft, f"{name}n"), CUBE) for name in ("ifft", "hfft", "ihfft")),
    in_place("cumprod_", X, 0),
    in_place("addmm_", X, X, Sample("4 4")),
    example(F.softmin, X, 0),
    example(F.local_response_norm, CUBE, 2),
    example(F.lp_pool1d, CUBE, 2, 2),
    example(F.gumbel_softmax, X, hard=True),
    example(F.gaussian_nll_loss, X, X, Sample("5", "positive")),
    example(F.triplet_margin_loss, X, X, X, p=1, swap=True),
    example(F.margin_ranking_loss, ROW, ROW, Sample("5", "signs"), reduction="sum"),
    example(F.multi_margin_loss, X, Sample("5", "index 4")),
    example(F.ctc_loss, CUBE, Sample("4 2", "index 5"), [5, 4, 5, 3], [2, 1, 0, 2], 5),
    example(F.affine_grid, Sample("5 2 3"), [5, 1, 2, 3], False),
    example(F.alpha_dropout, X, 0.3, True),
    example(F.feature_alpha_dropout, CUBE, 0.3, True),
    *(example(F.embedding_bag, IDS, TABLE, mode=m, padding_idx=1) for m in ("mean", "max")),
    example(F.embedding_bag, FLAT, TABLE, OFFSETS, include_last_offset=True, padding_idx=-1),
    example(F.embedding_bag, FLAT, TABLE, OFFSETS, mode="sum", per_sample_weights=Sample("9")),
    example(renormalised, TABLE, Sample("3", "index 7")),
    example(torch.normal, X, Sample("4", "positive")),
    example(torch.randn_like, X),
    example(torch.randint_like, X, 3, 9, dtype=torch.int32),
    in_place("exponential_", Sample("5 4", "weights"), 2.0),
    in_place("bernoulli_", Sample("5 4", "weights"), 0.3),
]


@pytest.mark.parametrize("call", CALLS, ids=label)
def test_composition_matches_torch(call):
    rng, world = random.Random(label(call)), 4
    torch.manual_seed(0)
    given = instantiate(call, world, "even", rng)

    def run(args, kwargs):
        return [torch.view_as_real(t) if t.is_complex() else t for t in each(args, kwargs)]

    def each(args, kwargs):
        return tensors_in(call.func(*args, **kwargs))

    want = outcome(run, given)
    layouts = [random_layout(rng, t.shape, world) for t in tensors_in(given)]

    def check():
        torch.testing.assert_close(outcome(run, given, layouts), want, equal_nan=True)
        with torch.no_grad():  # With its first tensor sharded by rows, it does not gather.
            first, *others = tensors_in(given)
            rows = cut(first.detach(), world, *[1] * (first.ndim - 1))
            ms.set_auto_parallel_context(strict=True)
            each(*with_tensors(given, [rows, *others]))

    on_ranks(check, world)
