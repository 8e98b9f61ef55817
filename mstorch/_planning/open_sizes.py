"""Planning for inputs with sizes that are left open, as in `Tensor(shape=[None, 8])`.

Any shapes run, so nothing is compiled for them. A dry run takes sizes that stand for all.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice, product
from math import lcm
from typing import Any, Protocol, TypeVar

import torch

from .._runtime.base import (
    ParallelError,
    ShapeError,
    map_distinct,
    no_dispatch,
    tensors_in,
    user_line,
)
from .._runtime.step import reachable
from .._runtime.tensor import global_shape, placeholder, tag

T = TypeVar("T")

_ATTEMPTS = 24


class OpenSize(Protocol):
    divisor: int
    unique: bool

    def _admits(self, size: int) -> bool: ...
    def _near(self, size: int) -> int: ...


def _declared(tensor: torch.Tensor) -> Sequence[int | OpenSize]:
    sizes = vars(tensor).get("_declared_sizes", ())
    if sizes is None:
        raise ShapeError(
            f"The plan at {user_line()} needs each input's number of dimensions. "
            "Give the tensor a shape, with None for the sizes that vary."
        )
    return sizes or global_shape(tensor)


def _assignments(sizes: list[OpenSize], known: list[int], world: int) -> Iterator[tuple[int, ...]]:
    """Best is one size that every strategy divides. A weight may need another, though."""
    usual = lcm(2, world, *(size.divisor for size in sizes))
    first = tuple(size._near(usual) for size in sizes)
    known = [n for n in dict.fromkeys([*first, *known]) if n > 1]  # 1 would pass by broadcasting.
    options = [[n, *filter(size._admits, known)] for n, size in zip(first, sizes)]
    alone = ((*first[:i], n, *first[i + 1 :]) for i in reversed(range(len(sizes))) for n in known)
    alike = (tuple(n if n in each else each[0] for each in options) for n in known)
    tried = set()
    for lengths in chain([first], alike, alone, product(*options)):
        if lengths not in tried and all(n in each for n, each in zip(lengths, options)):
            tried.add(lengths)
            yield lengths


def with_open_sizes(run: Callable[[Any], T], inputs: object, net: object, world: int) -> T:
    """`run(inputs)`, with the first sizes that the net accepts in place of the open ones."""
    with no_dispatch():
        shapes = {id(t): _declared(t) for t in tensors_in(inputs)}
    places: dict[object, OpenSize] = {
        size if size.unique else (key, dim): size
        for key, shape in shapes.items()
        for dim, size in enumerate(shape)
        if not isinstance(size, int)
    }
    if not places:
        return run(inputs)
    with no_dispatch():
        fixed = chain(*shapes.values(), *map(global_shape, reachable(net).tensors.values()))
        known = [n for n in fixed if isinstance(n, int)]
    failures = []
    for lengths in islice(_assignments([*places.values()], known, world), _ATTEMPTS):
        chosen = dict(zip(places, lengths))

        def sized(tensor: torch.Tensor, chosen: dict[object, int] = chosen) -> torch.Tensor:
            if not vars(tensor).get("_declared_sizes"):
                return tensor
            shape = (
                size if isinstance(size, int) else chosen[size if size.unique else (id(tensor), d)]
                for d, size in enumerate(shapes[id(tensor)])
            )
            return tag(placeholder(tuple(shape), tensor.dtype, tensor.device), None)

        with no_dispatch():
            given = map_distinct(sized, inputs)
        try:
            return run(given)
        except (RuntimeError, ValueError, IndexError) as error:
            is_refusal = isinstance(error, (ParallelError, NotImplementedError))
            if is_refusal and not isinstance(error, ShapeError):
                raise
            failures.append((lengths, error))
    raise ShapeError(
        f"The plan at {user_line()} found no lengths for the open sizes that the net accepts. "
        f"With {failures[0][0]}: {failures[0][1]}\nGive them as Symbols, or pass an example."
    ) from failures[0][1]
