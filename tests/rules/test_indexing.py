"""Reading and writing parts of sharded tensors: the values of one device, and the traffic."""

import random

import numpy as np
import pytest
import torch

import mstorch as ms
from mstorch import Tensor, ops
from mstorch._runtime.base import no_dispatch
from mstorch._runtime.dispatch import redistribute
from mstorch._runtime.state import current
from support import close, cut, kinds, matches, normal, on_ranks, random_layout

X = normal(7, 5, 6, dtype=np.float64)
ROWS, COLUMNS = np.array([6, 0, -2, 0]), np.array([1, 4, 4, -5])
S = np.s_

INDICES = [
    S[3],
    S[-1, 2, 0],
    S[1:6, ::2],
    S[5:2],
    S[::-1],
    S[5:0:-2, None, ..., ::-3],
    S[..., -2],
    S[None, :, 1, None],
    S[ROWS],
    S[:, COLUMNS, 1:4],
    S[ROWS, COLUMNS],
    S[ROWS[:, None], :, COLUMNS],
    S[::-2, COLUMNS, COLUMNS],
    S[2, [0, 3]],
    S[X[:, 0, 0] > 0],
    S[X > 0.5],
    S[1:, X[0] > 0],
    S[X > 9],
]


def scattered_about(array, rng, gradient=False):
    """`array` in a random layout."""
    with no_dispatch():
        layout = random_layout(rng, array.shape, current().world)
        tensor = redistribute(current(), torch.tensor(array), layout)
    return tensor.detach().clone().requires_grad_(gradient)


def with_tensors(index, make):
    items = index if isinstance(index, tuple) else (index,)
    return tuple(make(item) if isinstance(item, np.ndarray) else item for item in items)


def read_and_gradient(index):
    part, grad = X[index], np.zeros_like(X)
    np.add.at(grad, index, normal(*part.shape))
    return [part, grad]


@pytest.mark.parametrize("world", [1, 6])
def test_reading_gives_numpys_values_and_gradients_from_any_layout(world):
    def run():
        rng, results = random.Random(world), []
        with ms.record() as plan:
            for index in INDICES:
                x = scattered_about(X, rng, gradient=True)
                part = x[with_tensors(index, lambda a: scattered_about(a, rng))]
                (part * Tensor(normal(*part.shape))).sum().backward()
                results.append([part, x.grad])
        assert {op.name for op in plan.ops if op.fallback} <= {"nonzero"}
        return results

    matches(run, list(map(read_and_gradient, INDICES)), world)


@pytest.mark.parametrize("world", [1, 6])
def test_assigning_gives_numpys_values_from_any_layout(world):
    def values(index):
        shape = X[index].shape
        return [2.5, normal(*shape, dtype=np.float64), normal(*shape[-1:], dtype=np.float64)]

    def run():
        rng, results = random.Random(world), []
        for index in INDICES:
            for value in values(index):
                x = scattered_about(X, rng)
                layout = x.sharding
                given = value if isinstance(value, float) else scattered_about(value, rng)
                x[with_tensors(index, Tensor)] = given
                assert x.sharding is layout
                results.append(x)
        return results

    want = []
    for index in INDICES:
        for value in values(index):
            want.append(X.copy())
            want[-1][index] = value
    matches(run, want, world)


IDS = torch.tensor([4, 0, 4, 2])
SPOTS = torch.from_numpy(np.random.default_rng(0).integers(0, 5, (7, 4, 6)))
TORCH_CALLS = {
    "gather": lambda x, v: x.gather(1, SPOTS) * v,
    "gather fewer": lambda x, v: torch.gather(x, 1, SPOTS[:3, :, :2]),
    "take_along_dim": lambda x, v: torch.take_along_dim(x, SPOTS[:1], 1),
    "scatter": lambda x, v: x.scatter(1, SPOTS, v),
    "scatter number": lambda x, v: x.clone().scatter_(1, SPOTS[:2], 3.0),
    "scatter_add": lambda x, v: x.clone().scatter_add_(1, SPOTS, v),
    "scatter_reduce": lambda x, v: x.scatter_reduce(1, SPOTS, v, "prod"),
    "index_add": lambda x, v: x.index_add(1, IDS, v, alpha=2),
    "index_copy": lambda x, v: x.clone().index_copy_(1, IDS[1:], v[:, 1:]),
    "index_fill": lambda x, v: x.index_fill(-1, IDS, -1.0),
    "index_put": lambda x, v: x.index_put((IDS, IDS), v[0], accumulate=True),
    "narrow, select": lambda x, v: x.narrow(1, -4, 4).select(0, -2) * v,
    "masked_select": lambda x, v: torch.masked_select(v, SPOTS[0] > 1),
    "roll": lambda x, v: torch.roll(x, (2, -1), (0, 1)) + x.roll(4),
    "repeat": lambda x, v: x.repeat(2, 1, 1, 2).repeat_interleave(2, 1),
    "repeat by tensor": lambda x, v: v.repeat_interleave(IDS, 1),
    "cat with a blank": lambda x, v: torch.cat([torch.tensor([]), x, v], -2),
    "meshgrid": lambda x, v: torch.stack(torch.meshgrid(x[0, 0], v[:, 0, 0], indexing="xy")),
    "isin": lambda x, v: v * torch.isin(v.long(), IDS),
    "set": lambda x, v: assigned(x, S[:, 1:, 2], v[0, :, 0]) + assigned(x, S[3], v[0, 0]),
    "set by ids": lambda x, v: assigned(x, S[1:, IDS], v[1:]),
}


def assigned(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def test_torchs_gathers_and_scatters_have_torchs_values_and_gradients():
    arrays = X, normal(7, 4, 6, dtype=np.float64)

    def outcome(call, x, v):
        out = call(x, v)
        loss = (out * torch.tensor(normal(*out.shape))).sum() + 0 * (x.sum() + v.sum())
        return [out, *torch.autograd.grad(loss, (x, v))]

    def run():
        rng = random.Random(0)
        with ms.record() as plan:
            results = [
                outcome(call, *(scattered_about(a, rng, gradient=True) for a in arrays))
                for call in TORCH_CALLS.values()
            ]
        # Indices that are shorter than a dimension of the target need it replicated.
        gathers = {"nonzero", "repeat_interleave", "scatter"}
        assert {op.name for op in plan.ops if op.fallback} <= gathers
        return results

    leaves = [torch.tensor(a, requires_grad=True) for a in arrays]
    matches(run, [outcome(call, *leaves) for call in TORCH_CALLS.values()], 4)


def test_sharding_by_head_survives_attentions_shuffling_with_no_message():
    def shuffled(fused, cache):
        q, k, v = fused.view(2, 3, 4, 12).transpose(1, 2).chunk(3, -1)
        rotated = torch.cat((-k[..., 2:], k[..., :2]), -1)
        keys = torch.cat([torch.tensor([]), cache, rotated], -2)
        grouped = keys[:, :, None].expand(2, 4, 2, 5, 4).reshape(2, 8, 5, 4)
        return grouped[:, :, -1:] * (q + v).repeat_interleave(2, 1)

    fused, cache = normal(2, 3, 48), normal(2, 4, 2, 4)

    def run():
        inputs = cut(fused, 1, 1, 4), cut(cache, 1, 4, 1, 1)
        with ms.record() as plan:
            out = shuffled(*inputs)
        assert not plan.collectives and out.sharding.counts == (1, 4, 1, 1)
        return out

    matches(run, shuffled(torch.tensor(fused), torch.tensor(cache)), 4)


def test_a_sharded_axis_is_sliced_and_written_without_gathering():
    def run():
        x, ids = cut(normal(64, 8), 4, 1), Tensor([63, 1, 20])
        with ms.record() as plan:
            x[1:], x[::2], x[:-1], ops.tril(x, -20)
            x[5], x[3:40:2], x[ids], x[x > 0] = 1, Tensor(normal(8)), Tensor(normal(3, 8)), 0
            ops.scatter_add(x, ids, Tensor(normal(3, 8)))
        assert not plan.collectives
        with ms.record() as plan:
            x[17]
        assert kinds(plan) == [("forward", "all_reduce")] and plan.bytes_per_rank <= 2 * 8 * 4
        with ms.record() as plan:
            x[::-1]
        assert plan.bytes_per_rank == 16 * 8 * 4
        assert x[:16].sharding.local_shape(current().index) == (4, 8)

    on_ranks(run, 4)


def test_a_write_through_a_slice_reaches_the_base():
    def change(x):
        x[1] += 1
        x[:2] *= x[5:]
        x[2][1:3][0] = 9
        row = x[6]
        row -= 2
        row[0] = 4
        x[1:, ::2].mul_(3)
        return x

    matches(lambda: change(cut(X, 2, 2, 1)), change(torch.tensor(X)), 4)


def test_assignments_and_scatters_take_a_partial_sum():
    a, b = normal(4, 8), normal(8, 3)

    def change(y):
        y[1:3, 0] = 0.5
        y[0] += y[3]
        return y.index_add_(0, torch.tensor([2, 2]), torch.ones(2, 3))

    def run():
        product = ops.MatMul().shard(((1, 4), (4, 1)))
        return ms.grad(lambda a: (out := change(product(a, Tensor(b))), out), has_aux=True)(
            Tensor(a)
        )

    leaf = torch.tensor(a, requires_grad=True)
    out = change(leaf @ torch.tensor(b))
    matches(run, [torch.autograd.grad(out.sum(), leaf)[0], [out]], 4)


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (lambda x: x[7], "has no index 7"),
        (lambda x: x[0, 0, 0, 0], "too many indices"),
        (lambda x: x[Tensor([True, False])], "does not fit a mask"),
        (lambda x: x[cut(np.array([0, 7]), 2), Tensor([0, 0])], "the index 7 lies outside"),
        (lambda x: x.__setitem__(Tensor([1, -8]), 0.0), "the index -8 lies outside"),
        (lambda x: x.__setitem__(1, Tensor(X[0, :2])), "does not broadcast"),
    ],
)
def test_a_bad_index_raises_on_every_rank_and_changes_nothing(call, problem):
    def run():
        x = cut(X, 2, 1, 1)
        with pytest.raises((IndexError, RuntimeError), match=rf"(?s)test_indexing\.py.*{problem}"):
            call(x)
        close(x, X)

    on_ranks(run, 2)
