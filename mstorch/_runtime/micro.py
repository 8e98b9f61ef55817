"""Taking a batch apart into micro-batches, and adding their results."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from .._sharding.layout import Cut
from .errors import ShapeError, user_line
from .moves import move_between
from .pending import finished
from .rank import current
from .shard import alias, layout_of, tag, whole_shape
from .torch_private import no_dispatch
from .tree import map_distinct, tensors_in, with_tensors


def micro_batches(inputs: Any, count: int) -> Iterator[Any]:
    """`inputs` with consecutive rows of each tensor. A cut batch is spread evenly again."""
    for index in range(count):
        with no_dispatch():
            part = map_distinct(partial(_rows, index=index, count=count), inputs)
        yield part


def _rows(tensor: Any, index: int, count: int) -> Any:
    rank = current()
    tensor = finished(rank, tensor)
    shape, held = whole_shape(tensor), layout_of(tensor)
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
    return tag(alias(move_between(rank, here, even).apply(own)), even)


def added(total: Any, result: Any) -> Any:
    """The sum of two results of one structure."""
    return with_tensors(total, [a + b for a, b in zip(tensors_in(total), tensors_in(result))])
