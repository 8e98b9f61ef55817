"""A model's parameters and buffers during a pipeline's call.

Each has one stage as its home. Between calls it is a tensor of the world with empty shards
elsewhere; during a call it has its stage's layout there. Another stage that uses it borrows a copy
for the call, and sends the copy's gradient home. So tied weights are updated and saved once.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from ..._sharding.layout import Layout
from ..._sharding.stages import on_all_stages, on_stage, spread, within_stage
from ..base import ParallelError, user_line
from ..base.torch_private import module_tables, unsaved_buffers
from ..comm import MAIN, CollectiveEvent, Wait
from ..dispatch import resolve, shard_in_place
from ..redistribute import redistribution
from ..state import acting_as
from ..tensor import (
    ShardedTensor,
    TensorState,
    dtensor,
    global_shape,
    held_layout,
    layout_of,
    lineage,
    meta,
    raw_grad,
    replace_data,
)
from .ghosts import ghost_of
from .stages import Stages

STAGE = "_stage"  # the attribute that puts a module or a parameter on a stage
Loans = dict[tuple[int, int], Tensor | None]  # by a weight's id and the borrowing stage
_LENDS = "lends a weight to another stage"


class Member(NamedTuple):
    table: dict[str, Tensor]
    name: str
    tensor: Tensor

    @property
    def current(self) -> Tensor | None:
        return dict.get(self.table, self.name)


def members_of(modules: Iterable[Module]) -> Iterator[Member]:
    """The tensors that need a home. Each stage has its own of the buffers that are not saved."""
    for module in modules:
        parameters, buffers, _ = module_tables(module)
        for table, left in ((parameters, ()), (buffers, buffers and unsaved_buffers(module))):
            for name, tensor in dict.items(table):
                is_dense = tensor is not None and tensor.layout is torch.strided
                if is_dense and name not in left and not ghost_of(tensor):
                    yield Member(table, name, tensor)


@dataclass(eq=False)
class Weight:
    number: int
    tensor: ShardedTensor  # the user's, or in a dry run its meta tensor
    local: ShardedTensor  # as its stage uses it: the same object, except in a dry run
    home: int | None
    layout: Layout | None  # within the stage, if all stages know it
    is_new: bool  # whether every stage still holds it
    is_pinned: bool = False  # whether operators come to it, rather than borrow it
    is_written: bool = False  # by this call
    chunks: set[int] = field(default_factory=set)  # that use it in this call
    loans: dict[int, Tensor | None] = field(default_factory=dict)  # by the borrowing stage

    def lent_layout(self, size: int) -> Layout:
        return self.layout or Layout.replicated(global_shape(self.tensor), size)


class Weights:
    def __init__(self, stages: Stages, lent: Loans) -> None:
        self.stages, self.lent = stages, lent
        self.all: list[Weight] = []
        self.by_id: dict[int, Weight] = {}  # of the tensors, their twins and their loans
        self.swapped: list[tuple[Member, Tensor]] = []  # loans in their weights' places
        self.lending: list[Wait[Tensor]] = []
        self.is_inside = False

    def add(self, given: Tensor, name: str = "") -> Weight:
        if known := self.by_id.get(id(given)):
            return known
        if not isinstance(given, ShardedTensor):
            ShardedTensor._adopt_parameter(given, name)
        stages, world = self.stages, self.stages.world
        tensor = meta.new_twin(world, given) if world.is_dry_run else given
        assert isinstance(tensor, ShardedTensor)
        home, layout = self._position(tensor)
        local = meta.twin_in(stages.rank, (given, tensor), layout) if world.is_dry_run else tensor
        assert isinstance(local, ShardedTensor)
        weight = Weight(len(self.all), tensor, local, home, layout, home is None)
        self.all.append(weight)
        self.by_id.update(dict.fromkeys(map(id, (given, tensor, local)), weight))
        if (stage := vars(given).get(STAGE)) is not None:
            self.check(stage, f"the parameter {name}")
            self.pin(weight, stage)
        if self.is_inside:
            self._enter(weight)
        return weight

    def _position(self, tensor: ShardedTensor) -> tuple[int | None, Layout | None]:
        world, count = self.stages.world, self.stages.count
        if not tensor.ndim:
            with acting_as(world):
                resolve(world, tensor, Layout.replicated((), world.world))
            return None, Layout.replicated((), self.stages.size)
        if not layout_of(tensor):
            return None, None
        held = held_layout(world, tensor)
        if not within_stage(held, count):  # The net has run without stages before.
            plan = redistribution(world, held, spread(held, count))
            with acting_as(world), torch.no_grad():
                grad = None if (grad := raw_grad.__get__(tensor)) is None else plan(grad)
                raw_grad.__set__(tensor, None)
                replace_data(tensor, plan(torch.detach(tensor)), held := plan.target)
                raw_grad.__set__(tensor, grad)
        return within_stage(held, count) or (None, None)

    def pin(self, weight: Weight, stage: int) -> None:
        """Of several stages that name a weight, the first is its home."""
        if weight.is_new and (weight.home is None or stage < weight.home):
            weight.home = stage
        weight.is_pinned = True

    def check(self, stage: int, what: str) -> None:
        if not 0 <= stage < self.stages.count:
            raise ParallelError(
                f"The call at {user_line()} has {self.stages.count} pipeline stages, but {what} "
                f"is on stage {stage}. Stages are counted from 0."
            )

    def _enter(self, weight: Weight) -> None:
        if weight.is_new or self.stages.holds(weight.home or 0):
            weight.local._layout = weight.layout

    @contextmanager
    def within_stage(self) -> Iterator[None]:
        """Weights of other stages keep the world's layout, which no operator of a stage takes."""
        for weight in self.all:
            self._enter(weight)
        for member, loan in self.swapped:
            member.table[member.name] = loan
        self.is_inside, count = True, self.stages.count
        try:
            yield
        finally:
            self.is_inside = False
            for member, _ in self.swapped:
                member.table[member.name] = member.tensor
            for weight in self.all:
                self._leave(weight, count)

    def _leave(self, weight: Weight, count: int) -> None:
        if not weight.is_new and weight.layout:
            weight.tensor._layout = on_stage(weight.layout, weight.home or 0, count)
        elif weight.tensor is weight.local and (layout := weight.local._layout):
            weight.tensor._layout = on_all_stages(layout, count)  # if the call has failed

    def for_use(self, weight: Weight, chunk: int) -> Tensor | None:
        """The weight, or a loan of it. Every stage calls this at the same point of its walk."""
        stages, stage = self.stages, chunk % self.stages.count
        weight.home = stage if weight.home is None else weight.home
        weight.chunks.add(chunk)
        if weight.home == stage:
            return weight.local
        if weight.is_written:
            raise _written_on_loan()
        if stage not in weight.loans:
            if (key := (id(weight.tensor), stage)) not in self.lent:
                self.lent[key] = self._lend(weight, weight.home, stage)
            weight.loans[stage] = loan = self.lent[key]
            if loan is not None:
                self.by_id[id(loan)] = weight
        return weight.loans[stage] if stages.holds(stage) else None

    def _lend(self, weight: Weight, home: int, stage: int) -> Tensor | None:
        stages, layout, shard = self.stages, weight.lent_layout(self.stages.size), None
        if stages.holds(home):
            stages.announce(home)
            with torch.no_grad():
                shard = torch.detach(
                    stages.redistributed(resolve(stages.rank, weight.local), layout)
                )
        data = self.carry(shard, weight, (home, stage), _LENDS)
        stages.announce(None)
        if data is None:
            return None
        loan = data.requires_grad_(weight.tensor.requires_grad)
        loan.__class__ = type(weight.tensor)
        state = TensorState(agreed=True, bucket_bytes=weight.tensor._state.bucket_bytes)
        placed = {"_layout": weight.layout, "_pending": None, "_geometry": None, "_state": state}
        vars(loan).update(vars(weight.tensor), **placed)
        return loan

    def carry(
        self, shard: Tensor | None, weight: Weight, ends: tuple[int, int], why: str
    ) -> Tensor | None:
        """Take a weight or its gradient from one stage to another, where it is returned."""
        stages, world = self.stages, self.stages.world
        cause, (sender, receiver) = stages.rank.cause(why), (stages.column[s] for s in ends)
        if world.is_dry_run and shard is not None:
            if cause:
                CollectiveEvent(cause, "send", 2).add(shard.numel() * shard.itemsize)
            return torch.empty_like(shard, device="meta")
        if shard is not None:
            data = shard.to(world.device).contiguous()
            self.lending.append(world.transport.send(data, receiver, cause, MAIN))
        if not stages.holds(ends[1]):
            return None
        shape = weight.lent_layout(stages.size).local_shape(stages.rank.index)
        data = torch.empty(shape, dtype=weight.tensor.dtype, device=world.device)
        world.transport.receive(data, sender, cause, MAIN)()
        return data

    def finish_sending(self) -> None:
        while self.lending:
            self.lending.pop()()

    def put_in(self, members: Iterable[Member], chunk: int) -> None:
        """Before a module runs: its loans take their weights' places until the call ends."""
        for member in members:
            weight = self.add(member.tensor, member.name)
            used = self.for_use(weight, chunk)
            if used is weight.local and weight.loans:
                member.table[member.name] = member.tensor
            elif used is not None and used is not weight.local and member.current is not used:
                self.swapped.append((member, used))
                member.table[member.name] = used

    def find(self, tensor: Tensor) -> Weight | None:
        """A parameter that no module of the model has is a weight too, once the walk meets it."""
        known = self.by_id.get(id(tensor))
        return self.add(tensor) if not known and isinstance(tensor, Parameter) else known

    def note_writes(self, numbers: Iterable[int]) -> None:
        for weight in map(self.all.__getitem__, numbers):
            weight.is_written = True
            if weight.loans:
                raise _written_on_loan()

    def newly_placed(self) -> list[Weight]:
        return [w for w in self.all if w.is_new and w.home is not None and w.tensor.ndim]

    def placed_layouts(self) -> dict[int, Layout]:
        """The layouts that this call has given to new weights. One that it never read is whole."""
        rank, found = self.stages.rank, {}
        for weight in (w for w in self.newly_placed() if self.stages.holds(w.home or 0)):
            resolve(rank, weight.local, held_layout(rank, weight.local))
            found[weight.number] = held_layout(rank, weight.local)
        return found

    def keep_on_stages(self, layouts: dict[int, Layout]) -> None:
        """Leave the new weights only on their stages."""
        stages, world = self.stages, self.stages.world
        for weight in self.newly_placed():
            tensor, home = weight.tensor, weight.home or 0
            layout = on_stage(layouts[weight.number], home, stages.count)
            if world.is_dry_run or home != stages.index:
                known = weight.layout and on_all_stages(weight.layout, stages.count)
                tensor._layout = known
                shard_in_place(world, tensor, layout)
            tensor._layout = layout
            lineage.give(tensor, lineage.named(f"{weight.number} {getattr(tensor, 'name', '')}"))
            weight.layout, weight.is_new = layouts[weight.number], False
            if dtensor.exportable(world, layout):
                dtensor.open_groups(world, layout)


def _written_on_loan() -> ParallelError:
    return ParallelError(
        f"The forward pass at {user_line()} writes to a parameter or buffer that several pipeline "
        "stages use, and each has a copy. Put all its users on one stage."
    )
