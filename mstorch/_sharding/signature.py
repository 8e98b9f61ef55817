"""An operator's sharding rule as data: which dimensions of its tensors are sharded together."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from .layout import Axes, Cut, Layout, Shape


class Mismatch(ValueError):
    """The shapes do not fit the operator."""


class Dim(NamedTuple):
    """A dimension of a tensor, and the factor that it is sharded with (None: always replicated).

    Position `i` of the factor lies at `i * scale - offset` of the dimension, or at `edges[i]`.
    """

    factor: str | None
    size: int
    scale: int = 1
    offset: int = 0
    edges: tuple[int, ...] | None = None
    may_broadcast: bool = False

    def cut(self, cuts: Mapping[str, Cut]) -> Cut:
        if self.factor is None or self.factor not in cuts:
            return Cut.even(self.size)
        axes, bounds = cuts[self.factor]
        at = (self.edges[b] if self.edges else b * self.scale - self.offset for b in bounds)
        return Cut(axes, tuple(min(max(b, 0), self.size) for b in at))

    def factor_cut(self, cut: Cut, size: int) -> Cut:
        """The `Cut` of a factor of `size` under which this dimension keeps `cut`, if any."""
        spans = self.edges is None and self.size == size * self.scale
        if spans and all(b % self.scale == 0 for b in cut.bounds):
            return Cut(cut.axes, tuple(b // self.scale for b in cut.bounds))
        return Cut.even(size, cut.axes)


Dims = tuple[Dim, ...]


@dataclass(frozen=True)
class Signature:
    """The dimensions of an operator's inputs and outputs.

    A sharded factor that an output lacks leaves that output a partial sum, unless it is `custom`:
    then the rule's local code combines the ranks' results.
    """

    inputs: tuple[Dims, ...]
    outputs: tuple[Dims, ...]
    sizes: Mapping[str, int]  # of the factors that may be sharded, in the device matrix's order
    custom: frozenset[str] = frozenset()

    def lacking(self, dims: Dims, cuts: Mapping[str, Cut], skip: Iterable[str] = ()) -> Axes:
        """The axes of the sharded factors that are not among `dims`."""
        present = {dim.factor for dim in dims}.union(skip)
        return tuple(axis for f, cut in cuts.items() if f not in present for axis in cut.axes)


def layout_of(dims: Dims, cuts: Mapping[str, Cut], world: int, partial: Axes = ()) -> Layout:
    return Layout(world, (dim.cut(cuts) for dim in dims), partial)


def _operands(side: str) -> list[list[str]]:
    return [part.split() for part in side.split(",")]


def parse(
    text: str,
    shapes: Sequence[Shape],
    replicated: str = "",
    custom: str = "",
    last: str = "",
    **new: int,
) -> Signature:
    """Bind a declaration such as `"... m k, ... k n -> ... m n"` to the shapes of a call.

    `...` stands for right-aligned dimensions that broadcast, `c?` for one that may broadcast,
    and `1` for a new dimension of size 1. `replicated` lists factors that are never sharded, and
    `new` gives the sizes of dimensions that only outputs have. The device matrix has the factors in
    order of appearance, but ends with those in `last`.
    """
    return _parse(text, tuple(map(tuple, shapes)), replicated, custom, last, **new)


@lru_cache(maxsize=256)  # The operators of a layer bind few signatures, and share them.
def _parse(
    text: str, shapes: Sequence[Shape], replicated: str, custom: str, last: str, /, **new: int
) -> Signature:
    operands, results = map(_operands, text.split("->"))
    if len(operands) != len(shapes):
        raise Mismatch(f"It takes {len(operands)} tensors, not {len(shapes)}.")
    spare = [len(shape) - len(names) + 1 for names, shape in zip(operands, shapes)]
    width = max((n for n, names in zip(spare, operands) if "..." in names), default=0)
    leading = [f".{i}?" for i in range(width)]

    def expanded(names: list[str], count: int) -> list[str]:
        return [
            n for name in names for n in (leading[width - count :] if name == "..." else [name])
        ]

    order = [name.rstrip("?") for names in operands for name in expanded(names, width)]
    order = [name for name in order if name not in last.split()] + last.split()
    operands = [expanded(names, max(count, 0)) for names, count in zip(operands, spare)]
    sizes = _factor_sizes(operands, shapes) | new | {"1": 1}
    fixed = {"1", *new, *replicated.split()}

    def dim(name: str, size: int | None = None) -> Dim:
        name, loose = name.rstrip("?"), name.endswith("?") and size == 1
        size = sizes[name] if size is None else size
        return _dim(None if name in fixed or size != sizes[name] else name, size, loose)

    return Signature(
        tuple(tuple(map(dim, names, shape)) for names, shape in zip(operands, shapes)),
        tuple(tuple(map(dim, expanded(names, width))) for names in results),
        {name: sizes[name] for name in order if name not in fixed},
        _names_in(custom),
    )


@lru_cache(maxsize=256)
def _names_in(text: str) -> frozenset[str]:
    return frozenset(text.split())


@lru_cache(maxsize=4096, typed=True)
def _dim(factor: str | None, size: int, may_broadcast: bool) -> Dim:
    return Dim(factor, size, may_broadcast=may_broadcast)


def _factor_sizes(operands: list[list[str]], shapes: Sequence[Shape]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    loose: dict[str, int] = {}
    for i, (names, shape) in enumerate(zip(operands, shapes)):
        if len(names) != len(shape):
            raise Mismatch(f"Input {i} has {len(shape)} dimensions where {len(names)} are needed.")
        for axis, (name, size) in enumerate(zip(names, shape)):
            factor = name.rstrip("?")
            if size == 1 and name != factor:
                loose[factor] = 1
            elif sizes.setdefault(factor, size) != size:
                raise Mismatch(
                    f"Dimension {axis} of input {i} has size {size} "
                    f"where {sizes[factor]} is needed."
                )
    return loose | sizes


def names(count: int, prefix: str = "d") -> list[str]:
    """Factor names for `count` dimensions."""
    return [f"{prefix}{i}" for i in range(count)]


def position(dim: int, ndim: int) -> int:
    """A dimension's index from the left."""
    if not -ndim <= dim < ndim:
        raise Mismatch(f"There is no dimension {dim} among {ndim}.")
    return dim % ndim


def declaration(inputs: Iterable[Iterable[str]], outputs: Iterable[Iterable[str]]) -> str:
    """The text for tensors with these lists of factors."""
    return " -> ".join(", ".join(map(" ".join, side)) for side in (inputs, outputs))
