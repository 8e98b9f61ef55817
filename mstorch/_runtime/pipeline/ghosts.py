"""Ghosts: what the code between the stages' modules gets in place of their tensors.

A ghost has a tensor's shape and type, and no data. The stage that computes the tensor gets a ghost
too, so that code runs alike on all. One that outlives its call becomes a tensor of the world.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ..._sharding.layout import Layout, Shape
from ..._sharding.stages import on_stage
from ..base import ParallelError, user_line
from ..base.torch_private import in_backward
from ..dispatch import replacement, resolve
from ..state import Rank, acting_as, current
from ..tensor import (
    Pending,
    ShardedTensor,
    alias,
    global_shape,
    layout_of,
    lineage,
    pending_of,
    tag,
)
from .junctions import without_gradient
from .stages import Stages


class Slot(NamedTuple):
    """What every stage knows of a tensor."""

    shape: Shape
    dtype: torch.dtype
    is_tracked: bool
    on_host: bool  # although the rank has a GPU

    @staticmethod
    def of(rank: Rank, tensor: Tensor) -> Slot:
        on_host = tensor.is_cpu and rank.device.type != "cpu"
        return Slot(global_shape(tensor), tensor.dtype, tensor.requires_grad, on_host)

    def room(self, rank: Rank, shape: Shape) -> Tensor:
        device = "meta" if rank.is_dry_run else "cpu" if self.on_host else rank.device
        return torch.empty(shape, dtype=self.dtype, device=device)


@dataclass(eq=False)
class Aliases:
    """What a tensor and its views have in common. Other chunks hold only copies of it."""

    writes: int = 0
    chunk: int | None = None  # in which it was written last
    is_split: bool = False  # whether its users have memory of their own even in that chunk


@dataclass(eq=False)
class WalkOrigin:
    """The walk that has made some ghosts."""

    stages: Stages
    is_over: bool = False
    ticket: Tensor | None = None  # once its call has ended: what a backward pass must go through


@dataclass(eq=False)
class Ghost(Pending):
    origin: WalkOrigin
    name: tuple[int, int]  # the number of its unit in the walk, and its own among the results
    chunk: int
    slot: Slot
    staged: Layout  # in which it leaves its stage
    value: Tensor | None  # if this walk has computed it on this rank
    memory: Aliases = field(default_factory=Aliases)
    copies: dict[int, Tensor | None] = field(default_factory=dict)  # by the chunks that got one
    writes: int = 0  # of its memory, when it was last up to date
    is_view: bool = False

    @property
    def layout(self) -> Layout:  # type: ignore[override]
        stages = self.origin.stages
        if current() is stages.rank:
            return self.staged
        return on_stage(self.staged, self.chunk % stages.count, stages.count)

    def tensor(self) -> ShardedTensor:
        shape = (0,) * len(self.slot.shape)
        return self.haunt(self.slot.room(self.origin.stages.rank, shape))

    def haunt(self, tensor: Tensor) -> ShardedTensor:
        """Make a tensor stand for this one."""
        ghost = tag(tensor, None)
        ghost._pending, ghost._geometry = self, None
        return ghost if ghost.requires_grad or not self.slot.is_tracked else ghost.requires_grad_()

    def refresh(self) -> None:
        """Forget the copies that a write has outdated."""
        memory = self.memory
        if memory.writes == self.writes:
            return
        if memory.chunk != self.chunk or memory.is_split:
            raise ParallelError(
                f"The tensor used at {user_line()} shares its memory with one that another "
                "pipeline stage has written to. Write to a clone(), or use an operator that is not "
                "in place."
            )
        self.writes = memory.writes
        self.copies.clear()

    def held(self) -> Tensor:
        """The value, on the stage that has computed it."""
        if self.value is None:
            raise ParallelError(
                f"The tensor used at {user_line()} was kept from inside an interleaved pipeline, "
                "which runs the code between the stages several times. Return it from the model."
            )
        return self.value

    def resolve(self, rank: Rank, tensor: ShardedTensor, wanted: Layout | None) -> Tensor:
        stages = self.origin.stages
        if rank is not stages.rank:
            self.result = self._in_world() if self.result is None else self.result
            return self.result
        if rank.router:
            return rank.router.read(tensor)
        return resolve(rank, self.on(stages.chunk), wanted)

    def on(self, chunk: int) -> Tensor:
        """The value for a chunk that this rank computes."""
        is_earlier = self.origin.is_over and not in_backward()
        if not is_earlier and (copy := self.copies.get(chunk)) is not None:
            return copy
        is_apart = self.slot.is_tracked and not is_earlier and chunk != self.chunk
        if is_apart or (chunk - self.chunk) % self.origin.stages.count:
            raise ParallelError(
                f"The module at {user_line()} reaches a tensor of another pipeline stage through "
                "an object. Pass it as an argument, or in a tuple, list or dict."
            )
        return self.kept() if is_earlier else self.held()

    def kept(self) -> Tensor:
        """The value for a later walk, whose backward cannot reach this one's graph."""
        value = resolve(self.origin.stages.rank, self.held())
        if not (value.requires_grad and torch.is_grad_enabled()):
            return value
        return tag(without_gradient(value.new_empty(0).requires_grad_(), value), layout_of(value))

    def _in_world(self) -> Tensor:
        stages, layout = self.origin.stages, self.layout
        if stages.holds(self.chunk):
            with acting_as(stages.rank), torch.no_grad():
                shard = torch.detach(stages.redistributed(self.held(), self.staged))
        else:
            shard = self.slot.room(stages.world, layout.local_shape(stages.world.index))
        if not layout.shape:
            stages.share([(self.chunk, shard)], "shares a number that a stage has kept")
        if stages.holds(self.chunk):  # From now on a write to either reaches the other.
            self.value = tag(alias(shard), self.staged)
        if self.slot.is_tracked and self.origin.ticket is not None:
            with torch.enable_grad():
                shard = without_gradient(self.origin.ticket, shard)
        result = tag(shard, layout)
        lineage.give(result, lineage.joined(self.name))
        return result


def ghost_of(tensor: object) -> Ghost | None:
    pending = pending_of(tensor) and pending_of(replacement(tensor))
    return pending if isinstance(pending, Ghost) else None


def memory_of(value: object) -> UntypedStorage | None:
    """Where a write to a tensor of this stage goes."""
    while isinstance(value, Tensor) and (pending := pending_of(value)):
        inner = pending.value if isinstance(pending, Ghost) else pending.result
        if inner is None:
            break
        value = inner
    is_dense = isinstance(value, Tensor) and value.layout is torch.strided
    return value.untyped_storage() if isinstance(value, Tensor) and is_dense else None
