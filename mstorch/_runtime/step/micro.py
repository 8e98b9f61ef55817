"""Taking a batch apart into micro-batches, and adding their results."""

from collections.abc import Iterator
from functools import partial
from typing import TypeVar

from torch import Tensor

from ..._sharding.layout import Cut
from ..base import ShapeError, map_distinct, no_dispatch, tensors_in, user_line, with_tensors
from ..dispatch import resolved
from ..redistribute import redistribution
from ..state import current, routed
from ..tensor import alias, global_shape, layout_of, meta, tag

T = TypeVar("T")


def micro_batches(inputs: T, count: int) -> Iterator[T]:
    """`inputs` with consecutive rows of each tensor. A sharded batch is balanced again."""
    for index in range(count):
        with no_dispatch():
            part = map_distinct(partial(rows_of, index=index, count=count), inputs)
        yield part


def part_bounds(length: int, count: int) -> list[int]:
    return [length * index // count for index in range(count + 1)]


@routed
def rows_of(tensor: Tensor, index: int, count: int) -> Tensor:
    """One of `count` parts of a tensor. Dispatch must be off."""
    rank = current()
    tensor = resolved(rank, tensor)
    shape, held = global_shape(tensor), layout_of(tensor)
    if not shape:
        return tensor
    if shape[0] < count:
        raise ShapeError(
            f"The call at {user_line()} cannot make {count} micro-batches of shape {shape}."
        )
    start, stop = part_bounds(shape[0], count)[index : index + 2]
    if held is None or not held.cuts[0].axes:
        part = tag(tensor[start:stop], held and held.with_cut(0, Cut.even(stop - start)))
    else:
        here, own = held.rows(start, stop), tensor[held.own_rows(rank.index, start, stop)]
        even = held.with_cut(0, Cut.even(stop - start, held.cuts[0].axes))
        part = tag(alias(redistribution(rank, here, even)(own)), even)
    meta.same_rows(rank, part, tensor, slice(start, stop))
    return part


def added(total: T, result: T) -> T:
    """The sum of two results of one structure."""
    return with_tensors(total, [a + b for a, b in zip(tensors_in(total), tensors_in(result))])
