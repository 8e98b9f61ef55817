"""From the results of the micro-batches to that of the call, and from its gradient back."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass
from itertools import accumulate, pairwise
from math import prod
from types import SimpleNamespace
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ..._sharding.layout import Cut, Layout, Shape
from ..base import ParallelError, map_tensors, user_line
from ..redistribute import redistribution
from ..state import Rank
from .descriptions import pickled
from .ghosts import Slot
from .junctions import Exit

T = TypeVar("T")
_HOLE = torch.empty(0, device="cpu")


class Joining(NamedTuple):
    """With `rows`, results that have a batch are concatenated. The others are added."""

    factors: Sequence[float]  # of each part's floating-point terms
    rows: Sequence[int] | None = None

    def concatenates(self, shapes: Sequence[Shape]) -> bool:
        pairs = list(zip(shapes, self.rows or ()))
        if pairs and all(shape and shape[0] % rows == 0 for shape, rows in pairs):
            if len({(shape[0] // rows, shape[1:]) for shape, rows in pairs}) == 1:
                return True
        elif len(set(shapes)) == 1 and (self.rows is None or prod(shapes[0]) == 1):
            return False
        raise _cannot_join(f"tensors of shapes {list(dict.fromkeys(shapes))}")


def _cannot_join(what: str) -> ParallelError:
    return ParallelError(
        f"The call at {user_line()} cannot join its micro-batches' results, which have {what}. "
        "Return scalars and tensors with a batch, or use one micro-batch."
    )


def map_result(fn: Callable[[Tensor], object], result: T) -> T:
    """Like `map_tensors`, but also into a dataclass."""
    is_record = isinstance(result, SimpleNamespace) or is_dataclass(result)
    if isinstance(result, (dict, type)) or not (is_record and hasattr(result, "__dict__")):
        return map_tensors(fn, result)
    twin = copy.copy(result)
    vars(twin).update({name: map_result(fn, value) for name, value in vars(result).items()})
    return twin


def taken_apart(result: object) -> tuple[object, list[Tensor]]:
    tensors: list[Tensor] = []
    return map_result(lambda tensor: tensors.append(tensor) or _HOLE, result), tensors  # type: ignore[func-returns-value]


def put_together(frame: object, tensors: Sequence[Tensor]) -> object:
    supply = iter(tensors)
    return map_result(lambda _: next(supply), frame)


def check_frames(frames: Sequence[object]) -> None:
    """All but the tensors must be the same in each micro-batch's result."""
    forms = [pickled(frame, {id(_HOLE): ("hole", 0)}) for frame in frames] if frames[1:] else []
    if any(hidden for _, hidden in forms):
        raise _cannot_join("tensors inside an object, such as a cache")
    if len({data for data, _ in forms}) > 1:
        raise _cannot_join("different Python values")


def joined_parts(results: Sequence[object], joining: Joining) -> object:
    """The same result without stages, by ordinary operators."""
    if len(results) == 1:
        return results[0]
    frames, tensors = zip(*map(taken_apart, results))
    check_frames(frames)

    def joined(parts: Sequence[Tensor]) -> Tensor:
        if joining.concatenates([tuple(part.shape) for part in parts]):
            return torch.cat(list(parts))
        terms = _terms(parts, joining.factors)
        return sum(terms[1:], terms[0])

    return put_together(frames[0], [*map(joined, zip(*tensors))])


def _terms(parts: Sequence[Tensor], factors: Sequence[float]) -> list[Tensor]:
    """A part that counts for nothing may be a mean of nothing."""
    if not (parts[0].is_floating_point() or parts[0].is_complex()):
        return list(parts)
    return [part if f == 1 else part * f for part, f in zip(parts, factors) if f]


@dataclass(eq=False)
class Output:
    """A tensor in one micro-batch's result."""

    chunk: int | None  # None if all stages have it
    slot: Slot
    layout: Layout
    shard: Tensor | None = None  # on its stage, without its graph
    exit: Exit | None = None


class Join:
    """How one tensor of the call's result is made of its parts, on their stage."""

    def __init__(
        self, rank: Rank, outputs: Sequence[Output], joining: Joining, stages: int
    ) -> None:
        first = outputs[0]
        self.rank, self.factors, self.layouts = rank, joining.factors, [o.layout for o in outputs]
        chunks = [o.chunk for o in outputs if o.chunk is not None]
        if len({chunk % stages for chunk in chunks}) > 1:
            raise _cannot_join("a tensor that comes now from one stage and now from another")
        self.chunk, self.layout, self.places = max(chunks, default=None), first.layout, []
        if outputs[1:] and joining.concatenates([o.slot.shape for o in outputs]):
            bounds = [0, *accumulate(o.slot.shape[0] for o in outputs)]
            self.layout = first.layout.with_cut(0, Cut.even(bounds[-1], first.layout.cuts[0].axes))
            self.places = [
                (start, self.layout.rows(start, stop)) for start, stop in pairwise(bounds)
            ]
        is_tracked = any(o.slot.is_tracked for o in outputs)
        self.slot = first.slot._replace(shape=self.layout.shape, is_tracked=is_tracked)

    def _redistributed(self, shard: Tensor, source: Layout, target: Layout) -> Tensor:
        return shard if source is target else redistribution(self.rank, source, target)(shard)

    def __call__(self, shards: Sequence[Tensor]) -> Tensor:
        targets = [place for _, place in self.places] or [self.layout] * len(shards)
        parts = [*map(self._redistributed, shards, self.layouts, targets)]
        if self.places:
            return torch.cat(parts)
        terms = _terms(parts, self.factors)
        return sum(terms[1:], terms[0])

    def seed(self, gradient: Tensor, part: int) -> Tensor | None:
        """A part's share of the result's gradient."""
        if self.rank.is_dry_run:  # It also plays the stages of which the world has no shard.
            gradient = self.slot.room(self.rank, self.layout.local_shape(self.rank.index))
        if not self.places:
            whole = self._redistributed(gradient, self.layout, self.layouts[part])
            return whole * self.factors[part] if self.factors[part] else None
        start, place = self.places[part]
        own = gradient[self.layout.own_rows(self.rank.index, start, start + place.shape[0])]
        return self._redistributed(own, place, self.layouts[part])
