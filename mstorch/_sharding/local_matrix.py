"""The device matrix of a function that has a strategy but no signature.

Counts say how many ways each dimension is split, and not which dimensions are split together. That
is read from the counts and the lengths where only one reading fits, and is an error otherwise.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from .arrange import Counts, Malformed, check_devices
from .layout import Axes, Layout, Shape, compatible, matrix_axes, split_off
from .named import Mapped


def repeated_along(layout: Layout, others: Sequence[Layout]) -> Axes:
    """The axes that shard any of the `others`, and not this layout."""
    theirs = tuple(axis for other in others for axis in other.axes)
    if not compatible(theirs + layout.axes):
        raise Malformed("Its layouts must come from one device matrix.")
    return split_off(theirs, layout.axes)


class _Split(NamedTuple):
    """An axis of the matrix, by the first dimension that it shards."""

    ways: int
    length: int
    position: int  # from the right
    entry: tuple[int, ...]


class LocalMatrix:
    """The inputs' axes are found at once; an output's once its length can be estimated."""

    def __init__(
        self, inputs: Counts, shapes: Sequence[Shape], outputs: Counts, world: int
    ) -> None:
        self.world, self.splits = world, list[_Split]()
        entries = [entry for entry in (*inputs, *outputs) if prod(entry) > 1]
        if len({isinstance(entry, Mapped) for entry in entries}) > 1:
            raise Malformed("Give counts for all sharded tensors, or a Layout for all.")
        for entry in entries:
            check_devices(getattr(entry, "devices", prod(entry)), world)
        self.devices = max(map(prod, entries), default=1)
        largest_first = sorted(range(len(inputs)), key=lambda i: -prod(inputs[i]))
        chosen = {i: self._choose(inputs[i], shapes[i], f"input {i}", True) for i in largest_first}
        counts = [split.ways for split in self.splits]
        self.axes = matrix_axes(counts, world // prod(counts))
        self.inputs = [self._axes_of(entry, chosen[i]) for i, entry in enumerate(inputs)]

    def output(self, number: int, entry: tuple[int, ...], shape: Shape) -> list[Axes]:
        return self._axes_of(entry, self._choose(entry, shape, f"output {number}", False))

    def _axes_of(self, entry: tuple[int, ...], chosen: dict[int, int]) -> list[Axes]:
        if isinstance(entry, Mapped):
            return entry.on(self.world)
        return [self.axes[chosen[dim]] if dim in chosen else () for dim in range(len(entry))]

    def _choose(
        self, entry: tuple[int, ...], shape: Shape, name: str, may_add: bool
    ) -> dict[int, int]:
        """For each sharded dimension, the number of its axis."""
        chosen: dict[int, int] = {}
        for dim, count in () if isinstance(entry, Mapped) else enumerate(entry):
            if count == 1:
                continue
            own = _Split(count, shape[dim], len(entry) - dim, entry)
            free = [i for i, s in enumerate(self.splits) if s.ways == count]
            free = [i for i in free if i not in chosen.values()]
            has_room = self.devices % (count * prod(s.ways for s in self.splits)) == 0
            if may_add and has_room and not any(self.splits[i][:3] == own[:3] for i in free):
                chosen[dim] = len(self.splits)
                self.splits.append(own)
            else:
                chosen[dim] = self._only(own, free, f"dimension {dim} of {name}")
        return chosen

    def _only(self, own: _Split, free: list[int], name: str) -> int:
        fitting = [i for i in free if self.splits[i].length == own.length] or free
        if len(fitting) > 1 and prod(own.entry) == self.devices:  # It has all axes, in order.
            return fitting[0]
        if len(fitting) != 1:
            raise Malformed(
                f"It splits {name} in {own.ways}, and {'several' if fitting else 'none'} of the "
                "inputs' dimensions could be the one that is split with it. Say which with named "
                'axes, as in Layout((2, 2), ("dp", "tp"))("dp", "None").'
            )
        return fitting[0]
