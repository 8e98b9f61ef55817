"""Taking a batch apart into micro-batches, and adding their results."""

from collections.abc import Iterator
from functools import partial
from typing import TypeVar

from torch import Tensor

from ..._sharding.layout import Cut
from ..base import ShapeError, map_distinct, no_dispatch, tensors_in, user_line, with_tensors
from ..dispatch import resolved
from ..redistribute import redistribution
from ..state import current
from ..tensor import alias, global_shape, layout_of, tag

T = TypeVar("T")


def micro_batches(inputs: T, count: int) -> Iterator[T]:
    """`inputs` with consecutive rows of each tensor. A sharded batch is balanced again."""
    for index in range(count):
        with no_dispatch():
            part = map_distinct(partial(_rows, index=index, count=count), inputs)
        yield part


def _rows(tensor: Tensor, index: int, count: int) -> Tensor:
    rank = current()
    tensor = resolved(rank, tensor)
    shape, held = global_shape(tensor), layout_of(tensor)
    if not shape:
        return tensor
    if shape[0] < count:
        raise ShapeError(
            f"The call at {user_line()} cannot make {count} micro-batches of shape {shape}."
        )
    start, stop = shape[0] * index // count, shape[0] * (index + 1) // count
    if held is None:
        return tag(tensor[start:stop], None)
    axes, bounds = held.cuts[0]
    here = held.with_cut(0, Cut(axes, tuple(min(max(b, start), stop) - start for b in bounds)))
    first = held.box(rank.index)[0].start
    own = tensor[max(start - first, 0) : max(stop - first, 0)]
    even = held.with_cut(0, Cut.even(stop - start, axes))
    return tag(alias(redistribution(rank, here, even)(own)), even)


def added(total: T, result: T) -> T:
    """The sum of two results of one structure."""
    return with_tensors(total, [a + b for a, b in zip(tensors_in(total), tensors_in(result))])
