"""The world as pipeline stages, each of which is a mesh of its own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ..._sharding.layout import Layout
from ..base import ParallelError, clock, packing, user_line
from ..base.torch_private import profiler_range, without_function_modes
from ..comm import DryRunTransport
from ..dispatch import Intercept, resolve
from ..redistribute import redistribution
from ..state import Config, Rank, StepContext, acting_as, new_rank
from ..step import root_call
from ..tensor import generator, held_layout, meta

T = TypeVar("T")

_OF_THE_WORLD = "pipeline_stages", "global_rank"


class StageRuns(NamedTuple):
    """An event of a dry run, which plays every stage: whose work comes now, if any stage's."""

    stages: Sequence[int]
    total: int
    rank: Rank


class PassEvent(NamedTuple):
    """An event: a stage has run one action of its schedule."""

    stage: int
    kind: str
    part: int
    began: float  # by `clock`


class Stages:
    def __init__(self, world: Rank, count: int) -> None:
        if world.world % count:
            raise ParallelError(
                f"The call at {user_line()} has {count} pipeline stages, but the world size is "
                f"{world.world}. Start it with `mstorch run -n N`, for a multiple N of {count}."
            )
        self.world, self.count, self.size = world, count, world.world // count
        self.index, position = divmod(world.index, self.size)
        self.column = tuple(range(position, world.world, self.size))  # one rank of each stage
        if world.is_dry_run:
            self.rank = new_rank(DryRunTransport(position, self.size), {}, {})
        else:
            first = self.index * self.size
            self.rank = world.within(tuple(range(first, first + self.size)))
        self.rank.caches[generator.Streams] = world.caches[generator.Streams]
        meta.share_values(world, self.rank)
        self.chunk = 0  # that is being computed

    def holds(self, chunk: int) -> bool:
        """Whether this rank computes a chunk, or a stage."""
        return self.world.is_dry_run or chunk % self.count == self.index

    def announce(self, chunk: int | None) -> None:
        """Say whose work comes now."""
        self.chunk = self.chunk if chunk is None else chunk
        if self.world.is_dry_run:
            running = range(self.count) if chunk is None else [chunk % self.count]
            self.rank.notify(StageRuns(running, self.count, self.rank))

    @contextmanager
    def in_pass(self, kind: str, part: int) -> Iterator[None]:
        began = clock() if self.rank.observers else None
        with profiler_range(f"mstorch: pass {kind}{part} of stage {self.index}"):
            yield
        if began is not None:
            self.rank.notify(PassEvent(self.index, kind, part, began))

    @contextmanager
    def entered(self, like: StepContext) -> Iterator[StepContext]:
        """Act as a rank of the stage, in a step like one of the world's."""
        world, rank = self.world, self.rank
        options = {k: v for k, v in like.config.options.items() if k not in _OF_THE_WORLD}
        own = {"parallel_mode": "semi_auto_parallel", "dataset_strategy": "full_batch"}
        step = StepContext(Config({**options, **own, "device_num": self.size}), like.first)
        step.in_cell, step.gradient_depth, step.has_strategy = (
            like.in_cell,
            like.gradient_depth,
            True,
        )
        rank.context.settings, rank.context.streams = world.context.settings, world.context.streams
        rank.step, rank.observers, rank.is_stage = world.step, world.observers, True
        self.announce(None)
        try:
            with acting_as(rank), without_function_modes(Intercept), root_call.scope(rank, step):
                yield step
        finally:
            if world.is_dry_run:
                rank.notify(StageRuns((), self.count, rank))
            rank.step, rank.observers = None, ()

    def tell(self, value: T, why: str) -> list[T]:
        """What each stage has to say. In a dry run this rank speaks for all."""
        return self.world.transport.all_gather_object(value, self.column, why)

    def redistributed(self, tensor: Tensor, layout: Layout) -> Tensor:
        """The shard of one of the stage's tensors in a given layout."""
        tensor = resolve(self.rank, tensor, layout)
        held = held_layout(self.rank, tensor)
        return (
            tensor if held.cuts == layout.cuts else redistribution(self.rank, held, layout)(tensor)
        )

    def share(self, tensors: Sequence[tuple[int, Tensor]], why: str) -> None:
        """Overwrite each small tensor with its values on the stage that it is paired with."""
        groups: dict[tuple[int, torch.dtype, torch.device], list[Tensor]] = defaultdict(list)
        for stage, tensor in tensors:
            groups[stage % self.count, tensor.dtype, tensor.device].append(torch.detach(tensor))
        transport = self.world.transport
        for (stage, *_), members in groups.items():
            transport.prepare(self.column)
            flat, cause = packing.packed(members), self.world.cause(why)
            flat = transport.broadcast(flat, self.column[stage], self.column, cause)
            if not self.holds(stage):
                packing.unpack(flat, members)


class _Known(dict[int, Stages]):
    """The divisions of a rank's world, by the number of stages."""


def stages_of(world: Rank, count: int) -> Stages:
    known = world.caches[_Known]
    return known.get(count) or known.setdefault(count, Stages(world, count))
