"""The redistribution planner: the collectives that take a tensor from one layout to another."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise, product
from math import prod

import numpy as np

from .layout import (
    Axes,
    Axis,
    Box,
    Cut,
    Layout,
    block_of,
    count_of,
    first_of,
    independent,
    members,
    unordered,
)

# The price of starting a collective, in elements sent.
LATENCY = 16_384

_Corners = tuple[np.ndarray, np.ndarray]


def all_reduce_sent(numel: int, size: int, position: int) -> int:
    """Elements that a member sends when each sums one share and then hands it round."""
    share = numel * (position + 1) // size - numel * position // size
    return numel - share + share * (size - 1)


@dataclass(frozen=True)
class Step:
    """A local `slice`, or one collective within each group of ranks along `axes`."""

    kind: str
    source: Layout
    target: Layout
    axes: Axes = ()

    def _overlap(self, senders: int | list[int], receivers: int | list[int]) -> _Corners:
        (held, held_end), (wanted, wanted_end) = self.source.corners, self.target.corners
        start = np.maximum(held[senders], wanted[receivers])
        return start, np.maximum(start, np.minimum(held_end[senders], wanted_end[receivers]))

    def pieces(self, rank: int) -> tuple[list[Box], list[Box]]:
        """For each member: the box of our source that it gets, and of our target that it fills."""
        group = list(members(self.axes, rank))
        sends, receives = self._overlap(rank, group), self._overlap(group, rank)
        return (
            _boxes(sends, self.source.corners[0][rank]),
            _boxes(receives, self.target.corners[0][rank]),
        )

    def sent(self, rank: int) -> int:
        """Elements that `rank` sends to other ranks."""
        group = members(self.axes, rank)
        if self.kind == "all_reduce":
            numel = prod(self.source.local_shape(rank))
            return all_reduce_sent(numel, len(group), group.index(rank))
        start, stop = self._overlap(rank, [r for r in group if r != rank])
        return int((stop - start).prod(axis=1).sum())

    @cached_property
    def cost(self) -> int:
        """Latency plus the elements that the busiest rank receives: the same on every rank."""
        if self.kind == "slice":
            return 0
        size = count_of(self.axes)
        wanted = (self.target.corners[1] - self.target.corners[0]).prod(axis=1)
        if self.kind == "all_reduce":
            return LATENCY + 2 * int(wanted.max()) * (size - 1) // size
        if self.kind == "reduce_scatter":
            return LATENCY + int(wanted.max()) * (size - 1)
        everyone = list(range(self.source.world))
        start, stop = self._overlap(everyone, everyone)
        return LATENCY + int((wanted - (stop - start).prod(axis=1)).max())


Steps = tuple[Step, ...]


def _boxes(corners: _Corners, origin: np.ndarray) -> list[Box]:
    starts, stops = ((corner - origin).tolist() for corner in corners)
    return [tuple(map(slice, start, stop)) for start, stop in zip(starts, stops)]


@lru_cache(maxsize=2048)
def plan_redistribution(source: Layout, target: Layout) -> Steps:
    """The steps from `source` to `target`, which is not a partial sum."""
    if source.cuts == target.cuts and source.partial == target.partial:
        return ()
    axes = _exchange_axes(source, target)
    if source.partial:
        return _reduction(source, target, nested=not axes)
    if not axes:
        return (Step("slice", source, target),)
    kind = "all_gather" if independent(axes + target.axes) else "all_to_all"
    return (Step(kind, source, target, axes),)


def cost(source: Layout, target: Layout) -> int:
    return sum(step.cost for step in plan_redistribution(source, target))


def _exchange_axes(source: Layout, target: Layout) -> Axes:
    """The smallest groups within which every rank finds all that it needs."""
    start, stop = target.corners
    ranks = np.flatnonzero((stop > start).all(axis=1))
    axes: list[Axis] = []
    for dim, cut in enumerate(source.cuts):
        blocks, bounds = block_of(cut.axes, ranks), np.array(cut.bounds)
        for inner in _inner_parts(cut.axes):
            count = count_of(inner)
            first = blocks // count * count
            low, high = bounds[first], bounds[first + count]
            if ((low <= start[ranks, dim]) & (stop[ranks, dim] <= high)).all():
                axes += inner
                break
    return unordered(axes)


def _inner_parts(axes: Axes) -> list[Axes]:
    """The axes that span runs of neighbouring blocks, from the shortest run to all blocks."""
    parts: list[Axes] = [()]
    for i, (stride, size) in reversed(list(enumerate(axes))):
        parts += [(Axis(stride, n), *axes[i + 1 :]) for n in range(2, size + 1) if size % n == 0]
    return parts


def _reduction(source: Layout, target: Layout, nested: bool) -> Steps:
    axes = source.partial
    if nested and independent(axes + target.axes):
        part = target.with_partial(axes)
        cut_first = () if part is source else (Step("slice", source, part),)
        return (*cut_first, Step("all_reduce", part, target, axes))
    if nested and _members_differ(axes, target):
        return (Step("reduce_scatter", source, target, axes),)
    # Members that want different blocks scatter their terms, and those that want one add them.
    apart, alike = _common(axes, target.axes), _common(axes, target.copy_axes)
    if nested and count_of(apart) * count_of(alike) == count_of(axes):
        part = target.with_partial(alike)
        return Step("reduce_scatter", source, part, apart), Step("all_reduce", part, target, alike)

    # A reduce-scatter and then a redistribution cost no more than an all-reduce alone.
    def merit(dim: int) -> tuple[bool, int]:
        cut: Cut = target.cuts[dim]
        return not independent(axes + cut.axes), source.shape[dim] // source.counts[dim]

    dim = max(range(len(source.shape)), key=merit)
    shares = source.summed.with_cut(dim, source.cuts[dim].refined(axes))
    return (Step("reduce_scatter", source, shares, axes), *plan_redistribution(shares, target))


def _members_differ(axes: Axes, layout: Layout) -> bool:
    """Whether no two members of a group along `axes` hold the same block."""
    ranks = np.arange(layout.world)
    pairs = first_of(axes, ranks) * layout.world + block_of(layout.axes, ranks)
    return len(np.unique(pairs)) == layout.world


def _common(these: Axes, those: Axes) -> Axes:
    """The parts that two sets of axes share, where their strides nest."""
    found = []
    for a, b in product(these, those):
        marks = sorted([a.stride, a.stride * a.size, b.stride, b.stride * b.size])
        low, high = max(a.stride, b.stride), min(a.stride * a.size, b.stride * b.size)
        if low < high and all(outer % inner == 0 for inner, outer in pairwise(marks)):
            found.append(Axis(low, high // low))
    return unordered(found)
