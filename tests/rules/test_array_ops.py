"""MindSpore's array, gather and scatter primitives under strategies, against NumPy."""

import numpy as np
import pytest
import torch

import mstorch as ms
from mstorch import Parameter, Tensor, ops
from mstorch.ops import operations as P
from support import PROGRAMS, Fn, close, cut, launch, matches, normal, on_ranks

X = normal(6, 4, 5)
ROWS = np.array([[5, 0], [2, 5]], np.int32)
POINTS = np.array([[5, 1], [0, 3], [5, 1]], np.int32)
COMBINE = {
    "Add": np.add.at,
    "Sub": np.subtract.at,
    "Mul": np.multiply.at,
    "Div": np.divide.at,
    "Max": np.maximum.at,
    "Min": np.minimum.at,
    "Update": np.ndarray.__setitem__,
}


def combined(op, index, updates):
    result = X.copy()
    COMBINE[op](result, index, updates)
    return result


def each(cases, world=4):
    """Every (call, wanted value), on one device and under its strategy."""
    for ranks, mode in ((1, "stand_alone"), (world, "semi_auto_parallel")):
        wanted = [want for _, want in cases]
        matches(lambda: [call() for call, _ in cases], wanted, ranks, mode=mode)


def test_strided_slice_has_all_five_masks():
    def case(want, *bounds, **masks):
        op = lambda: P.StridedSlice(**masks).shard(((2, 1, 2),))  # noqa: E731
        return lambda: op()(Tensor(X), *bounds), want

    each(
        [
            case(X[1:5:3, 3:0:-2], (1, 3), (5, 0), (3, -2)),
            case(X[:4, 1:, ::-1], (9, 1, 9), (4, 0, 9), (1, 1, -1), begin_mask=5, end_mask=6),
            case(X[1:3, ..., 2:99], (1, 0, 2), (3, 0, 99), (1, 1, 1), ellipsis_mask=2),
            case(X[None, 2:4, None], (0, 2, 0), (0, 4, 0), (1, 1, 1), new_axis_mask=5),
            case(X[-1, 0:4, 3], (-1, 0, 3), (0, 4, 4), (1, 1, 1), shrink_axis_mask=5),
            case(X[..., 1], (0, 1), (0, 2), (1, 1), ellipsis_mask=1, shrink_axis_mask=2),
            (
                lambda: P.Slice().shard(((4, 1, 1),))(Tensor(X), (1, 0, 2), (4, -1, 2)),
                X[1:5, :, 2:4],
            ),
        ]
    )


def test_splits_repeats_and_patterns_take_any_sharding():
    def under(op, *more, counts=(2, 2, 1)):
        return lambda: op().shard((counts,))(Tensor(X), *more)

    each(
        [
            (under(lambda: P.Split(0, 3)), np.split(X, 3)),
            (under(lambda: P.SplitV((1, -1, 2), 1, 3)), np.split(X, [1, 2], 1)),
            (under(lambda: P.Unstack(1, 4)), list(X.swapaxes(0, 1))),
            (under(P.Tile, (2, 3, 1, 1), counts=(2, 1, 2, 1)), np.tile(X, (2, 3, 1, 1))),
            (under(lambda: P.BroadcastTo((2, -1, 4, 5))), np.stack([X, X])),
            (under(lambda: P.ReverseV2([0, 1])), X[::-1, ::-1]),
            (under(lambda: P.Roll(-2, 0)), np.roll(X, -2, 0)),
            (under(lambda: P.Triu(1), counts=(1, 2, 2)), np.triu(X, 1)),
            (lambda: P.NonZero().shard(((2, 2, 1),))(Tensor(X > 1)), np.argwhere(X > 1)),
            (
                lambda: P.MaskedSelect().shard(((2, 2, 1), (1,)))(Tensor(X), Tensor(X[0, 0] > 0)),
                X[:, :, X[0, 0] > 0].ravel(),
            ),
            (
                lambda: P.Meshgrid().shard(((2,), (2,)))((Tensor(X[0, 0]), Tensor(X[1, :, 0]))),
                list(np.meshgrid(X[0, 0], X[1, :, 0])),
            ),
        ]
    )


def test_one_hots_strategy_describes_its_output():
    ids = np.array([2, -1, 0, 5, 4])

    def run():
        with ms.record() as plan:
            out = P.OneHot().shard(((2, 3), (), ()))(Tensor(ids), 5, Tensor(0.9), Tensor(0.1))
            first = P.OneHot(0).shard(((6, 1), (), ()))(Tensor(ids), 5, 1.0, 0.0)
        assert (out.sharding.counts, first.sharding.counts) == ((2, 3), (6, 1))
        assert not plan.collectives
        return out, first

    hits = ids[:, None] == np.arange(5)
    matches(run, [np.where(hits, 0.9, 0.1), hits.T], 6)


def test_gathers_take_any_sharding():
    ids = np.random.default_rng(0).integers(-5, 5, (6, 4, 3))
    batched = np.stack([X[b][:, ids[b, 0]] for b in range(6)])
    each(
        [
            (
                lambda: P.GatherD().shard(((2, 1, 2), (2, 1, 1)))(Tensor(X), -1, Tensor(ids)),
                np.take_along_axis(X, ids, -1),
            ),
            (
                lambda: P.GatherNd().shard(((2, 1, 1), (2, 1)))(Tensor(X), Tensor(POINTS)),
                X[tuple(POINTS.T)],
            ),
            (
                lambda: P.Gather(1).shard(((2, 1, 2), (2, 1)))(Tensor(X), Tensor(ids[:, 0]), 2),
                batched,
            ),
            (lambda: cut(X, 1, 1, 1).gather(Tensor(ids[:, 0]), -1, batch_dims=-1), batched),
        ]
    )


@pytest.mark.parametrize("op", COMBINE)
def test_scatters_combine_repeated_indices_as_one_device_does(op):
    rows, entries = normal(2, 2, 4, 5), normal(3, 5)

    def in_place(name, strategy, indices, updates):
        weight = Parameter(X, "weight")
        getattr(P, name + op)().shard(strategy)(weight, Tensor(indices), Tensor(updates))
        return weight

    def copied():
        x = Tensor(X)
        scatter = getattr(ops, f"tensor_scatter_{op.lower()}")
        return scatter(x, Tensor(POINTS), Tensor(entries)), x

    at_points = combined(op, tuple(POINTS.T), entries)
    each(
        [
            (
                lambda: in_place("Scatter", ((2, 2, 1), (1, 1), (1, 1, 2, 1)), ROWS, rows),
                combined(op, ROWS, rows),
            ),
            (
                lambda: in_place("ScatterNd", ((1, 2, 1), (2, 1), (2, 1)), POINTS, entries),
                at_points,
            ),
            (copied, [at_points, X]),
        ]
    )


def test_the_other_scatters():
    slabs, entries, x = normal(2, 4, 5), normal(3, 5), lambda: Tensor(X)
    spots = np.array([[[3, -1]]])
    elements = X.copy()
    elements[0, 3, :2] *= 2

    def index_add():
        weight = Parameter(X, "weight")
        P.IndexAdd(0).shard(((4, 1, 1), (1,), (1, 1, 1)))(weight, Tensor([4, 4]), Tensor(slabs))
        return weight

    each(
        [
            (
                lambda: P.InplaceSub((5, 1)).shard(((2, 1, 2), (1, 1, 2)))(x(), Tensor(slabs)),
                combined("Sub", [5, 1], slabs),
            ),
            (
                lambda: ops.inplace_update(x(), Tensor(slabs[:1]), 3),
                combined("Update", 3, slabs[0]),
            ),
            (index_add, combined("Add", [4, 4], slabs)),
            (
                lambda: P.ScatterNd().shard(((2, 1), (2, 2)))(
                    Tensor(POINTS), Tensor(entries), X.shape
                ),
                combined("Add", tuple(POINTS.T), entries) - X,
            ),
            (
                lambda: ops.tensor_scatter_elements(
                    x(), Tensor(spots), ops.ones((1, 1, 2)) * 2, 1, "mul"
                ),
                elements,
            ),
            (lambda: ops.index_fill(x(), 0, Tensor([1, -1]), 7.0), combined("Update", [1, 5], 7)),
            (
                lambda: P.IndexPut(1)(x(), Tensor(entries), [Tensor(i) for i in POINTS.T]),
                combined("Add", tuple(POINTS.T), entries),
            ),
        ]
    )


def test_functional_forms_and_their_types():
    x, row = Tensor(X), Tensor(X[0, 0])
    close(
        [
            ops.hstack([x, x]),
            ops.vstack([row, row]),
            ops.dstack([row, row]),
            ops.column_stack([row, row]),
            ops.dsplit(x, [1, 3]),
            ops.repeat_interleave(x, [1, 0, 2, 1], axis=1),
            ops.narrow(x, axis=1, start=1, length=2),
            ops.masked_fill(row, x > 0, Tensor(3.0)),
            ops.sequence_mask(Tensor([1, 2])),
            ops.unique(Tensor([[3, 1], [1, 2]])),
            ops.diag(row),
        ],
        [
            np.hstack([X, X]),
            np.vstack([X[0, 0]] * 2),
            np.dstack([X[0, 0]] * 2),
            np.column_stack([X[0, 0]] * 2),
            np.dsplit(X, [1, 3]),
            np.repeat(X, [1, 0, 2, 1], 1),
            X[:, 1:3],
            np.where(X > 0, 3, X[0, 0]),
            np.array([[1, 0], [1, 1]]),
            [np.array([3, 1, 2]), np.array([[0, 1], [1, 2]])],
            np.diag(X[0, 0]),
        ],
    )
    made = {
        ms.int32: [ops.tuple_to_array((1, 2)), ops.scalar_to_array(1), ops.eye(2, 3, ms.int32)],
        ms.int64: [ops.full((2,), 1), ops.one_hot(Tensor([1]), 2), ops.dyn_shape(x)],
        ms.float32: [ops.tuple_to_array((1.0,)), ops.scalar_to_tensor(1), ops.eye(2), ops.zeros(2)],
    }
    for dtype, tensors in made.items():
        assert all(type(t) is Tensor and t.dtype == dtype for t in tensors)


def test_candidates_are_the_same_on_every_rank_and_avoid_the_true_classes():
    def run():
        torch.manual_seed(ms.communication.get_rank())
        sampler = P.UniformCandidateSampler(2, 5, True, 8, 0, True).shard(((2, 1),))
        return sampler(Tensor(ROWS))

    first, second = on_ranks(run, 2)
    close(first, second)
    assert sorted(first[0]) == [1, 3, 4, 6, 7]
    close(first[1:], [np.full((2, 2), 5 / 8), np.full(5, 5 / 8)])


def test_print_shows_global_values_and_nothing_in_a_dry_run(capsys):
    def run():
        net = Fn(lambda _, x: (ops.print_("ids", cut(x, 2, 1)), x)[1])
        ms.explain(net, Tensor(ROWS))
        net(Tensor(ROWS))

    on_ranks(run, 2)
    assert capsys.readouterr().out == f"ids\n{Tensor(ROWS)!r}\n" * 2


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (lambda x: P.Split(2, 2)(x), "cannot make 2 equal pieces"),
        (lambda x: P.SplitV((1, 2), 0, 2)(x), "sum exactly to 6"),
        (lambda x: P.Slice()(x, (0, 3, 0), (1, 2, 1)), "cannot take the size"),
        (lambda x: P.StridedSlice()(x, (0,), (1,), (0,)), "no stride of 0"),
        (lambda x: P.Gather(2)(x, Tensor(ROWS), 1), "batch must come before"),
        (lambda x: P.GatherNd()(x, Tensor([[0, 4]])), "the index 4 lies outside"),
        (lambda x: P.GatherNd()(x, Tensor([[0] * 4])), "cannot address"),
        (lambda x: P.GatherD()(x, 0, x), "must be integers"),
        (lambda x: P.ScatterAdd()(x, Tensor([-1]), x[:1]), "the index -1 lies outside"),
        (lambda x: P.ScatterAdd()(x, Tensor([1]), x[:1, :2]), "size 2 where 4 is needed"),
        (lambda x: P.InplaceAdd(6)(x, x[:1]), "has no rows"),
    ],
)
def test_bad_arguments_name_the_line_on_any_number_of_devices(call, problem):
    def run():
        with pytest.raises((ValueError, TypeError), match=rf"(?s)test_array_ops\.py.*{problem}"):
            call(cut(X, ms.communication.get_group_size(), 1, 1))

    on_ranks(run, 1, "stand_alone")
    on_ranks(run, 2)


def test_a_strategy_with_no_meaning_is_refused():
    def run():
        x, points = Tensor(X), Tensor(POINTS)
        for op, strategy, inputs in [
            (P.GatherNd(), ((1, 1, 1), (1, 2)), (x, points)),
            (P.TensorScatterAdd(), ((1, 1, 2), (1, 1), (1, 1)), (x, points, x[:3, 0])),
            (P.OneHot(), ((2, 1, 1, 1), (), ()), (points, 6, 1.0, 0.0)),
            (P.Tile(), ((2, 2, 1),), (x, (2, 1, 1))),
            (P.BroadcastTo((6, 4, 5)), ((2, 1, 1),), (x[:1],)),
        ]:
            with pytest.raises(ms.StrategyError):
                op.shard(strategy)(*inputs)

    on_ranks(run, 2)


@pytest.mark.slow
def test_in_real_processes():
    launch(3, PROGRAMS / "indexing.py")


def test_repeats_along_a_dimension_that_is_not_there():
    with pytest.raises(IndexError, match="but got 5"):
        on_ranks(lambda: cut(X[0], 2, 1).repeat_interleave(torch.tensor([1, 2]), 5), 2)
