"""Redistributions between random layouts: their values, gradients and bytes."""

import random
from math import prod

import pytest
import torch

import mstorch as ms
from mstorch._runtime.redistribute import Redistribution
from mstorch._runtime.state import current
from mstorch._sharding import redistribution as planner
from mstorch._sharding.layout import Axis, Layout, block_of, count_of, matrix_axes
from mstorch._sharding.redistribution import plan_redistribution
from support import on_ranks, random_layout


def volume(*boxes):
    """The number of elements in all the boxes."""
    return prod(
        max(0, min(s.stop for s in spans) - max(s.start for s in spans)) for spans in zip(*boxes)
    )


def term(value, layout, rank):
    """This rank's shard of `value`, or its share of it if the layout is a partial sum."""
    count = count_of(layout.partial)
    return (
        value[layout.box(rank)] * (block_of(layout.partial, rank) + 1) / (count * (count + 1) / 2)
    )


def check_redistributions(world, count, transport="threads"):
    rng, cases = random.Random(world), []
    for _ in range(count):
        shape = tuple(rng.choice([0, 1, 3, 8, 12, 13, 24]) for _ in range(rng.randint(0, 3)))
        source = random_layout(rng, shape, world, partial=True)
        gradient = random_layout(rng, shape, world, partial=True)
        cases.append((source, gradient, torch.randn(2, *shape, dtype=torch.float64)))

    def run():
        rank, sent = current(), []
        for source, gradient, (value, cotangent) in cases:
            x = term(value, source, rank.index).requires_grad_()
            with ms.record() as plan:
                y = Redistribution(rank, source, gradient.summed, gradient)(x)
            torch.testing.assert_close(y, value[gradient.box(rank.index)])
            (grad,) = torch.autograd.grad(y, x, term(cotangent, gradient, rank.index))
            torch.testing.assert_close(grad, cotangent[source.box(rank.index)])
            steps = plan_redistribution(source, gradient.summed)
            assert plan.bytes_per_rank == 8 * sum(step.sent(rank.index) for step in steps)
            sent.append(plan.bytes_per_rank // 8)
        return sent

    for (source, gradient, _), *sent in zip(cases, *on_ranks(run, world, transport=transport)):
        boxes = [(source.box(r), gradient.box(r)) for r in range(world)]
        if not source.partial:  # Exactly the missing pieces cross.
            assert sum(sent) == sum(volume(want) - volume(held, want) for held, want in boxes)
        else:  # No more than one pass to sum the terms, and one to deliver.
            size = count_of(source.partial)
            summing = sum(volume(held) for held, _ in boxes) * (size - 1) // size
            assert sum(sent) <= summing + sum(volume(want) for _, want in boxes)


@pytest.mark.parametrize("world", [2, 3, 4, 6, 8, 12])
def test_random_redistributions(world):
    check_redistributions(world, 150)


@pytest.mark.parametrize("world", [2, 6])
def test_random_redistributions_over_gloo(world):
    check_redistributions(world, 60, "gloo")


def test_a_planner_that_never_communicates_fails(monkeypatch):
    monkeypatch.setattr(planner, "_exchange_axes", lambda source, target: ())
    plan_redistribution.cache_clear()
    try:
        with pytest.raises((AssertionError, RuntimeError)):
            check_redistributions(4, 50)
    finally:
        plan_redistribution.cache_clear()


def layout(*counts, partial=()):
    return Layout.from_counts((16, 16), counts, 8).with_partial(partial)


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        (layout(2, 4), layout(2, 4), []),
        (layout(1, 1), layout(2, 4), [("slice", 1)]),
        (layout(2, 1), layout(8, 1), [("slice", 1)]),
        (layout(8, 1), layout(4, 1), [("all_gather", 2)]),
        (layout(2, 4), layout(1, 1), [("all_gather", 8)]),
        (layout(8, 1), layout(1, 8), [("all_to_all", 8)]),
        (layout(2, 4), layout(8, 1), [("all_to_all", 4)]),
        (layout(2, 1, partial=[Axis(1, 4)]), layout(2, 1), [("all_reduce", 4)]),
        (layout(2, 1, partial=[Axis(1, 4)]), layout(8, 1), [("reduce_scatter", 4)]),
        (layout(1, 1, partial=[Axis(1, 4)]), layout(2, 1), [("slice", 1), ("all_reduce", 4)]),
        (
            layout(1, 1, partial=[Axis(1, 8)]),
            layout(2, 1),
            [("reduce_scatter", 2), ("all_reduce", 4)],
        ),
    ],
)
def test_named_collectives_in_the_smallest_groups(source, target, expected):
    assert [
        (step.kind, count_of(step.axes)) for step in plan_redistribution(source, target)
    ] == expected


def test_rank_order_is_mindspores():
    found = Layout.from_counts((4, 6), (2, 2), 8)
    assert (found.device_matrix, found.tensor_map) == ((2, 2, 2), (2, 1))
    assert found.box(0) == found.box(1) == (slice(0, 2), slice(0, 3))
    assert found.box(2) == found.box(3) == (slice(0, 2), slice(3, 6))
    assert repr(found) == "[4/2, 6/2]"


@pytest.mark.parametrize(("length", "count"), [(10, 4), (3, 4), (9, 4), (1, 6), (12, 3)])
def test_blocks_are_those_of_torch_chunk(length, count):
    sizes = [len(part) for part in torch.arange(length).chunk(count)]
    found = Layout.from_counts((length,), (count,), count)
    assert [found.local_shape(r)[0] for r in range(count)] == sizes + [0] * (count - len(sizes))


def test_equal_layouts_are_one_immutable_object():
    assert layout(2, 4) is layout(2, 4)
    assert matrix_axes([2, 1, 3], repeats=2) == [(Axis(6, 2),), (), (Axis(2, 3),)]
    with pytest.raises(AttributeError):
        layout(2, 4).world = 3


def test_planning_memory_is_linear_in_the_ranks():
    """A table with an entry for each pair of 4,096 ranks would take 128 MiB."""
    import tracemalloc

    source, target = (Layout.from_counts((8192, 8192), c, 4096) for c in ((4096, 1), (2, 2048)))
    tracemalloc.start()
    (step,) = plan_redistribution(source, target)
    assert step.cost > 0
    assert step.sent(5) == 2 * (8192 - 4)
    assert len(step.pieces(5)[0]) == 2048
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 2**20
