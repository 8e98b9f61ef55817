"""Tensors of the world that enter a pipeline's stages, and results that leave them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from ..._sharding.layout import Layout
from ..._sharding.stages import on_all_stages, on_stage, spread, within_stage
from ..base import Inputs, map_distinct, no_dispatch
from ..dispatch import resolved
from ..redistribute import redistribution
from ..state import Rank, acting_as
from ..tensor import (
    Pending,
    ShardedTensor,
    alias,
    held_layout,
    layout_of,
    lineage,
    meta,
    placeholder,
    raw_grad,
    tag,
)
from .descriptions import Container, containers_in
from .ghosts import Slot
from .junctions import GradientBox, arrived
from .results import Join
from .stages import Stages

_SMALL = 2**14  # elements of a result that all stages get at once


class Variable(NamedTuple):
    """An input that needs a gradient."""

    given: Tensor  # in the world
    home: int | None  # the only stage that has it
    leaf: Tensor


class Entrance:
    """Dispatch must be off. With `keeps_stages`, an input that one stage has stays there."""

    def __init__(self, stages: Stages, inputs: Inputs, keeps_stages: bool) -> None:
        self.stages, self.keeps_stages = stages, keeps_stages
        self.variables: list[Variable] = []
        self.homes: dict[int, int] = {}
        self.inputs = map_distinct(self._entering, inputs)
        given = (*inputs[0], *inputs[1].values())
        self.objects = [value for value in given if not isinstance(value, (tuple, list, dict))]

    def _entering(self, tensor: Tensor, may_stay: bool = True) -> Tensor:
        stages, world = self.stages, self.stages.world
        if isinstance(tensor, Parameter):
            return tensor
        given = resolved(world, tensor)
        if given.layout is not torch.strided:
            return given
        given, home, layout = self._within_stage(given, self.keeps_stages and may_stay)
        shard = torch.detach(given)
        if home not in (None, stages.index):
            shard = Slot.of(world, given).room(world, layout.local_shape(stages.rank.index))
        is_placed = shard.is_meta or not world.is_dry_run
        leaf = tag(shard, Layout(layout.world, layout.cuts) if is_placed else None)
        lineage.give(leaf, 1 if home is not None else lineage.of(tensor))
        meta.same_value(world, leaf, tensor)
        if home is not None:
            self.homes[id(leaf)] = home
        if given.requires_grad and torch.is_grad_enabled() and may_stay:
            self.variables.append(Variable(given, home, leaf.requires_grad_()))
        return leaf

    def _within_stage(self, tensor: Tensor, may_stay: bool) -> tuple[Tensor, int | None, Layout]:
        """The tensor on one stage or on all, with that stage and its layout there."""
        world, count = self.stages.world, self.stages.count
        found = within_stage(held := held_layout(world, tensor), count)
        if found and (may_stay or found[0] is None):
            return tensor, *found
        found = within_stage(target := spread(held, count), count)
        assert found
        return redistribution(world, held, target)(tensor), *found

    @contextmanager
    def objects_within(self) -> Iterator[None]:
        """The program may have worked on the tensors in a cache, between two calls."""
        with no_dispatch():
            for table, key, tensor in _sharded_in(self.objects, self.stages.world.world):
                table[key] = self._entering(tensor, may_stay=False)
        try:
            yield
        finally:
            with no_dispatch():
                for table, key, tensor in _sharded_in(self.objects, self.stages.size):
                    layout = on_all_stages(held_layout(self.stages.rank, tensor), self.stages.count)
                    table[key] = tag(alias(tensor), layout)

    def with_gradient(self) -> set[int]:
        """The numbers of the variables for which this stage has one."""
        return {i for i, v in enumerate(self.variables) if raw_grad.__get__(v.leaf) is not None}

    def gradients(self, found: set[int], scale: Tensor | None) -> list[Tensor | None]:
        totals: list[Tensor | None] = []
        shared = []
        for i, (given, home, leaf) in enumerate(self.variables):
            total, is_here = raw_grad.__get__(leaf), (home or 0) == self.stages.index
            raw_grad.__set__(leaf, None)
            if i in found:
                total = total if is_here else given.new_empty(given.shape)
                total = total * scale if is_here and scale is not None else total
                shared += [(0, total)] * (home is None)
            totals.append(total)
        self.stages.share(shared, "shares the gradients of a pipeline's inputs")
        return totals


def _sharded_in(objects: list[object], world: int) -> Iterator[tuple[Container, Any, Tensor]]:
    for table in containers_in(objects):
        for key, value in list(table.items() if isinstance(table, dict) else enumerate(table)):
            layout = layout_of(value)
            if isinstance(value, Tensor) and layout and layout.axes and layout.world == world:
                yield table, key, value


class Result(Pending):
    """A tensor of a call's result. Until it is read, its parts may stay apart."""

    outlives_step = True
    layout: Layout

    def __init__(self, stages: Stages, join: Join, shards: list[Tensor], is_for_all: bool) -> None:
        self.stages, self.join, self.shards, self.box = stages, join, shards, GradientBox()
        self.is_shared = join.chunk is not None and (is_for_all or prod(join.slot.shape) <= _SMALL)
        self.layout = on_all_stages(join.layout, stages.count)
        if join.chunk is not None and not self.is_shared:
            self.layout = on_stage(join.layout, join.chunk % stages.count, stages.count)
        self.ticket: Tensor | None = None
        self.lineage = 0

    def _shard(self) -> Tensor:
        stages, join, shards, self.shards = self.stages, self.join, self.shards, []
        if join.chunk is None or join.chunk % stages.count == stages.index:
            with acting_as(stages.rank), torch.no_grad():
                return torch.detach(join(shards))
        return join.slot.room(stages.world, self.layout.local_shape(stages.world.index))

    def _finish(self, shard: Tensor) -> Tensor:
        if self.join.slot.is_tracked and self.ticket is not None:
            shard = arrived(self.ticket, shard, self.box)
        is_placed = shard.is_meta or not self.stages.world.is_dry_run
        self.result = result = tag(shard, self.layout if is_placed else None)
        lineage.give(result, self.lineage)
        return result

    def resolve(self, rank: Rank, tensor: ShardedTensor, wanted: Layout | None) -> Tensor:
        return finished([self])[0] if self.result is None else self.result

    def later(self) -> Tensor:
        slot = self.join.slot
        handle = tag(
            placeholder(slot.shape, slot.dtype, slot.room(self.stages.world, ()).device), None
        )
        handle._pending = self
        return handle.requires_grad_(slot.is_tracked)


def finished(results: Sequence[Result]) -> list[Tensor]:
    shards = [result._shard() for result in results]
    if shared := [(r.join.chunk or 0, shard) for r, shard in zip(results, shards) if r.is_shared]:
        results[0].stages.share(shared, "gives a pipeline's small results to all stages")
    return [result._finish(shard) for result, shard in zip(results, shards)]
