"""Inputs that no strategy may misread: whole ones that go to `shard`, and single values."""

import numpy as np
import pytest

import mstorch as ms
from mstorch import Tensor
from support import Fn, matches, normal

X = normal(4, 2, 3)


@pytest.mark.parametrize("kind", ["function", "cell", "gradient"])
@pytest.mark.parametrize("given", ["whole", "rows"])
def test_shard_at_the_root_takes_equal_inputs_as_whole(kind, given):
    def run():
        ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel")
        cell, strategy = Fn(lambda _, x: x.square().sum()), ((2, 2, 1),)
        net = cell.shard(strategy) if kind == "cell" else ms.shard(cell, strategy)
        net = ms.grad(net) if kind == "gradient" else net
        x = X if given == "whole" else X[ms.communication.get_rank()][None]
        return net(Tensor(x)), net(Tensor(-x))

    want = [2 * X, -2 * X] if kind == "gradient" else [np.square(X).sum()] * 2
    matches(run, want, 4, mode="stand_alone")


@pytest.mark.parametrize(
    "strategy, first, second",
    [
        (((), (2, 1, 1)), 1.0, np.array(3, "f")),
        (((), (2, 1, 1)), np.array(1, "f"), np.array(3, "f")),
        (((), (2, 1, 1)), np.float32([1]), 3.0),
        (((), (2, 1, 1)), X, np.array(3, "f")),
        (((2, 1, 1), (2, 1, 1)), X, 3.0),
        (((1,), (2, 1, 1)), 3.0, X),
        (((2, 1, 1), (2, 1, 1)), np.float32([3]), X),
    ],
)
def test_a_single_value_is_broadcast_whatever_its_entry(strategy, first, second):
    def run():
        given = (Tensor(x) if isinstance(x, np.ndarray) else x for x in (first, second))
        return ms.ops.Sub().shard(strategy)(*given)

    matches(run, first - second, 2)
