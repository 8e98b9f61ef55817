"""Which rank holds which box of a tensor."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

Shape = tuple[int, ...]
Box = tuple[slice, ...]


class Axis(NamedTuple):
    """An axis of a device matrix: a rank's coordinate on it is `rank // stride % size`.

    Named like this, an axis means the same in every matrix that has it.
    """

    stride: int
    size: int


Axes = tuple[Axis, ...]


def matrix_axes(counts: Sequence[int], repeats: int = 1) -> list[Axes]:
    """The axes of a row-major matrix with `repeats` copies on its right; () for a count of 1."""
    stride, result = repeats * prod(counts), []
    for count in counts:
        stride //= count
        result.append(merged([Axis(stride, count)]))
    return result


def merged(axes: Iterable[Axis]) -> Axes:
    """The shortest spelling of nested axes, outermost first."""
    result: list[Axis] = []
    for axis in axes:
        if result and result[-1].stride == axis.stride * axis.size:
            result[-1] = Axis(axis.stride, axis.size * result[-1].size)
        elif axis.size > 1:
            result.append(axis)
    return tuple(result)


def unordered(axes: Iterable[Axis]) -> Axes:
    """The one spelling of axes whose nesting does not matter, as in a sum."""
    return merged(sorted(axes, reverse=True))


def independent(axes: Iterable[Axis]) -> bool:
    """Whether all are different axes of one device matrix."""
    return all(b.stride % (a.stride * a.size) == 0 for a, b in pairwise(sorted(axes)))


def without(axes: Axes, gone: Axis) -> Axes:
    """What is left of nested axes once `gone` shards something else."""
    left, top = list[Axis](), gone.stride * gone.size
    for axis in axes:
        end = axis.stride * axis.size
        if independent([axis, gone]):
            left.append(axis)
        elif gone.stride % axis.stride == 0 == end % top:
            left += Axis(top, end // top), Axis(axis.stride, gone.stride // axis.stride)
    return merged(left)


def _ends(axes: Iterable[Axis]) -> list[int]:
    return sorted({end for axis in axes for end in (axis.stride, axis.stride * axis.size)})


def compatible(axes: Iterable[Axis]) -> bool:
    """Whether one device matrix has parts for them all. They may overlap."""
    return all(outer % inner == 0 for inner, outer in pairwise(_ends(axes)))


def split_off(axes: Axes, others: Axes) -> Axes:
    """What is left of `axes` without the parts that the compatible `others` have too."""

    def has(of: Axes, stride: int) -> bool:
        return any(axis.stride <= stride < axis.stride * axis.size for axis in of)

    parts = (Axis(inner, outer // inner) for inner, outer in pairwise(_ends(axes + others)))
    return unordered(p for p in parts if has(axes, p.stride) and not has(others, p.stride))


def count_of(axes: Axes) -> int:
    return prod(axis.size for axis in axes)


def block_of(axes: Axes, rank: Any) -> Any:
    """The position of a rank, or of an array of ranks, along nested axes."""
    block = rank * 0
    for stride, size in axes:
        block = block * size + rank // stride % size
    return block


def first_of(axes: Axes, rank: Any) -> Any:
    """The rank at position 0 of the group along `axes`."""
    return rank - sum(rank // stride % size * stride for stride, size in axes)


@lru_cache(maxsize=4096)
def members(axes: Axes, rank: int) -> tuple[int, ...]:
    """The ranks that differ from `rank` only along `axes`, by position."""
    ranks = [first_of(axes, rank)]
    for stride, size in axes:
        ranks = [r + i * stride for r in ranks for i in range(size)]
    return tuple(ranks)


def full_box(shape: Iterable[int]) -> Box:
    return tuple(slice(0, length) for length in shape)


def chunk_bounds(length: int, count: int) -> tuple[int, ...]:
    """The boundaries of `torch.chunk`, padded with empty blocks."""
    step = -(-length // count)
    return tuple(min(i * step, length) for i in range(count + 1))


class Cut(NamedTuple):
    """How one dimension is split: position `i` along `axes` holds `bounds[i]:bounds[i + 1]`."""

    axes: Axes
    bounds: tuple[int, ...]

    @staticmethod
    @lru_cache(maxsize=4096, typed=True)
    def even(length: int, axes: Axes = ()) -> Cut:
        return Cut(axes, chunk_bounds(length, count_of(axes)))

    def refined(self, axes: Axes) -> Cut:
        """Every block split again along `axes`."""
        count = count_of(axes)
        inner = (a + b for a, z in pairwise(self.bounds) for b in chunk_bounds(z - a, count)[1:])
        return Cut(merged(self.axes + axes), (0, *inner))

    def span(self, rank: int) -> slice:
        block = block_of(self.axes, rank)
        return slice(self.bounds[block], self.bounds[block + 1])


_interned: WeakValueDictionary[Any, Layout] = WeakValueDictionary()


class Layout:
    """How each dimension of a tensor is sharded, and the axes along which it is a partial sum.

    Equal layouts are one object, so comparing and hashing them costs nothing. One that is sharded
    further only to save memory remembers the layout in which the tensor is used, as `in_use`.
    """

    world: int
    cuts: tuple[Cut, ...]
    partial: Axes
    shape: Shape
    axes: Axes
    in_use: Layout | None

    def __new__(
        cls,
        world: int,
        cuts: Iterable[Cut],
        partial: Iterable[Axis] = (),
        in_use: Layout | None = None,
    ) -> Layout:
        key = (world, tuple(cuts), unordered(partial), in_use)
        self = _interned.get(key)
        if self is None:
            self = super().__new__(cls)
            shape = tuple(cut.bounds[-1] for cut in key[1])
            axes = tuple(axis for cut in key[1] for axis in cut.axes)
            vars(self).update(world=world, cuts=key[1], partial=key[2], shape=shape, axes=axes)
            vars(self)["in_use"] = in_use
            _interned[key] = self
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("a layout is immutable")

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, (self.world, self.cuts, self.partial, self.in_use)

    @staticmethod
    @lru_cache(maxsize=1024)
    def replicated(shape: Shape, world: int) -> Layout:
        """Every rank holds everything."""
        return Layout(world, map(Cut.even, shape))

    @staticmethod
    def from_counts(shape: Shape, counts: Sequence[int], world: int) -> Layout:
        """The layout that a strategy gives a lone tensor: neighbours hold the copies."""
        return Layout(world, map(Cut.even, shape, matrix_axes(counts, world // prod(counts))))

    def with_cut(self, dim: int, cut: Cut) -> Layout:
        return Layout(self.world, (*self.cuts[:dim], cut, *self.cuts[dim + 1 :]), self.partial)

    def rows(self, start: int, stop: int) -> Layout:
        """Of some rows of the tensor, which stay where they are."""
        axes, bounds = self.cuts[0]
        return self.with_cut(0, Cut(axes, tuple(min(max(b, start), stop) - start for b in bounds)))

    def own_rows(self, rank: int, start: int, stop: int) -> slice:
        """Where those rows lie in a rank's shard."""
        first = self.cuts[0].span(rank).start
        return slice(max(start - first, 0), max(stop - first, 0))

    def with_partial(self, axes: Iterable[Axis]) -> Layout:
        return Layout(self.world, self.cuts, axes)

    def spread_over(self, axes: Axes, dim: int = 0) -> Layout:
        """For storage: each block divided among its copies along `axes`."""
        return self.with_cut(dim, self.cuts[dim].refined(axes)).used_as(self)

    def used_as(self, other: Layout) -> Layout:
        return self if self.cuts == other.cuts else Layout(self.world, self.cuts, (), other)

    @property
    def copy_axes(self) -> Axes:
        """The axes along which ranks hold the same block, outermost first."""
        return merged(a for a in self.mesh_axes if a not in self.axes + self.partial)

    @cached_property
    def _summed(self) -> Layout:
        return Layout(self.world, self.cuts)

    @property
    def summed(self) -> Layout:
        """The same boxes once the sum is taken."""
        return self._summed if self.partial else self

    @property
    def counts(self) -> tuple[int, ...]:
        """Into how many blocks each dimension is split, as in a strategy."""
        return tuple(count_of(cut.axes) for cut in self.cuts)

    def box(self, rank: int) -> Box:
        """The part of the global tensor that `rank` holds."""
        return tuple(cut.span(rank) for cut in self.cuts)

    def local_shape(self, rank: int) -> Shape:
        return tuple(span.stop - span.start for span in self.box(rank))

    @cached_property
    def corners(self) -> tuple[np.ndarray, np.ndarray]:
        """All ranks' boxes, as starts and stops of shape (world, dimensions)."""
        result = np.empty((2, self.world, len(self.cuts)), np.int64)
        for dim, cut in enumerate(self.cuts):
            blocks, bounds = block_of(cut.axes, np.arange(self.world)), np.array(cut.bounds)
            result[:, :, dim] = bounds[blocks], bounds[blocks + 1]
        return result[0], result[1]

    @cached_property
    def mesh_axes(self) -> Axes:
        """The axes of the smallest device matrix that describes this layout, outermost first."""
        result, stride = [], 1
        for axis in [*sorted(self.axes + self.partial), Axis(self.world, 1)]:
            result += [Axis(stride, axis.stride // stride), axis]
            stride = axis.stride * axis.size
        return tuple(axis for axis in reversed(result) if axis.size > 1) or (Axis(1, 1),)

    @property
    def device_matrix(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.mesh_axes)

    @property
    def tensor_map(self) -> tuple[int | tuple[int, ...], ...]:
        """For each dimension, the matrix axis that shards it, counted from the right, or -1."""
        order = self.mesh_axes[::-1]
        maps = [tuple(order.index(axis) for axis in cut.axes) or (-1,) for cut in self.cuts]
        return tuple(m[0] if len(m) == 1 else m for m in maps)

    def __repr__(self) -> str:
        dims = (f"{n}/{c}" if c > 1 else str(n) for n, c in zip(self.shape, self.counts))
        pending = f" sum of {count_of(self.partial)}" if self.partial else ""
        return f"[{', '.join(dims)}]{pending}"
