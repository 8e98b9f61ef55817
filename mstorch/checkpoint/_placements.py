"""Where a MindSpore job keeps each parameter. Its strategy file has layouts, but no shapes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import gcd, prod

from .._runtime.base import user_line
from .._sharding.layout import (
    Axes,
    Axis,
    Cut,
    Layout,
    Shape,
    count_of,
    independent,
    matrix_axes,
    merged,
)
from ._stored import CheckpointError

MOST_RANKS = 2**20


@dataclass(frozen=True)
class Placement:
    """One parameter in one pipeline stage."""

    ranks: int
    axes: tuple[Axes, ...]  # those that shard each dimension
    spread: Axes = ()  # those along which the optimizer divides the first dimension again
    rows: tuple[int, ...] = ()  # of each block, after a manual split
    shape: Shape | None = None  # Only the JSON form has it.
    obstacle: str = ""  # why it cannot be used, which matters only if a checkpoint has it

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(count_of(a + (() if d else self.spread)) for d, a in enumerate(self.axes))

    @property
    def is_sharded(self) -> bool:
        return prod(self.counts) > 1 or bool(self.obstacle)

    def global_shape(self, local: Shape) -> Shape:
        counts = self.counts if len(local) == len(self.axes) else (1,) * len(local)
        shape = tuple(length * count for length, count in zip(local, counts))
        return (sum(self.rows), *shape[1:]) if self.rows and shape else shape

    def layout(self, name: str, shape: Shape, world: int | None = None) -> Layout:
        """For a tensor of a global shape, in a job of `world` ranks if that has more stages."""
        world = world or self.ranks
        if not self.is_sharded:
            return Layout.replicated(shape, world)
        if problem := self.obstacle or self._misfit(shape):
            raise CheckpointError(
                f"At {user_line()}, {name} cannot be placed by MindSpore's strategy: {problem}."
            )
        cuts = list(map(Cut.even, shape, self.axes))
        if self.rows:
            cuts[0] = Cut(self.axes[0], (0, *accumulate(self.rows)))
        return Layout(world, cuts).spread_over(self.spread)

    def _misfit(self, shape: Shape) -> str:
        if self.shape not in (None, shape):
            return f"it has shape {self.shape} there, and the checkpoint makes it {shape}"
        if len(shape) != len(self.axes):
            return f"it has {len(self.axes)} dimensions there, and {len(shape)} in the checkpoint"
        if self.rows and sum(self.rows) != shape[0]:
            return f"it has {sum(self.rows)} rows there, and {shape[0]} in the checkpoint"
        if any(n % count for n, count in [*zip(shape, self.counts)][bool(self.rows) :]):
            return f"its shape {shape} does not divide into {self.counts} equal blocks"
        return ""


def _sharding_axes(matrix: Sequence[int], tensor_map: Sequence[Sequence[int]]) -> tuple[Axes, ...]:
    if min(matrix, default=1) < 1 or len(matrix) > 64 or prod(matrix) > MOST_RANKS:
        raise ValueError(f"{list(matrix)!s:.80} is no device matrix")
    from_right = [*reversed(matrix_axes(matrix)), ()]
    if all(-1 <= place < len(matrix) for places in tensor_map for place in places):
        axes = [[axis for place in places for axis in from_right[place]] for places in tensor_map]
        if independent(axis for dim in axes for axis in dim):
            return tuple(map(merged, axes))
    raise ValueError(f"its tensor map does not fit the device matrix {list(matrix)}")


def _optimizer_axes(copies: Axes, step: int, size: int) -> Axes | None:
    """Each run of `size` copies of a block shares it out, and with -1 all of them do.

    `step` is the mean distance between the copies, so it is a stride only if they lie on one axis.
    """
    if size in (0, 1) or (size == -1 and not (step and copies)):
        return ()
    if not copies or size < -1:
        return None
    mean = sum(axis.stride * (axis.size - 1) for axis in copies) // (count_of(copies) - 1)
    left, axes = count_of(copies) if size == -1 else size, []
    for axis in reversed(copies):
        taken = gcd(left, axis.size)
        if taken not in (left, axis.size):
            return None
        axes.append(Axis(axis.stride, taken))
        left //= taken
    return merged(reversed(axes)) if left == 1 and step in (mean, copies[-1].stride) else None


def placement(
    matrix: Sequence[int],
    tensor_map: Sequence[Sequence[int]],
    rows: Sequence[int],
    fields: int,
    step: int,
    size: int,
    shape: Shape | None = None,
) -> Placement:
    """From the numbers of a file's entry. Raises ValueError if they make no sense."""
    axes = _sharding_axes(matrix, tensor_map)
    used = {len(matrix) - 1 - place for places in tensor_map for place in places}
    copies = merged(a for i, axis in enumerate(matrix_axes(matrix)) if i not in used for a in axis)
    spread, obstacle = _optimizer_axes(copies, step, size), ""
    if spread is None or (spread and not axes):
        obstacle = (
            f"its optimizer shards, of step {step} and size {size}, do not fit the copies that "
            f"the device matrix {list(matrix)} leaves"
        )
    elif rows and (spread or not axes or len(rows) != count_of(axes[0]) or min(rows) < 0):
        obstacle = f"its manual split {list(rows)!s:.80} is not one of its rows alone"
    elif fields > 0 and not rows and any(axes):
        obstacle = f"it is sharded by field (field_size {fields}), which mstorch does not follow"
    return Placement(prod(matrix), axes, spread or (), tuple(rows), shape, obstacle)


@dataclass
class Placements:
    """A job's parameters by name and stage. Stage `s` has the `s`th run of `stage_size` ranks."""

    stage_size: int
    stages: list[int]
    entries: dict[str, dict[int, Placement]]

    @property
    def device_num(self) -> int:
        return self.stage_size * (self.stages[-1] + 1)

    def listed_as(self, name: str) -> str | None:
        """Its own entry's name. State that has none, as `moments.w`, goes by `w`."""
        return next((n for n in (name, name.partition(".")[2]) if n in self.entries), None)

    def owner(self, name: str) -> tuple[int, Placement]:
        """Of the stages that share a parameter, the first has the value that counts."""
        stage = min(self.entries[name])
        return stage, self.entries[name][stage]
