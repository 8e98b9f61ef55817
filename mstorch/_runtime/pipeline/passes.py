"""Following a schedule: a stage's forward and backward passes over the micro-batches of a call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from ..._sharding.layout import Layout
from ..base import Function, Inputs, ParallelError, map_distinct, no_dispatch, user_line
from ..data_parallel import Uses, dropping_weights
from ..dispatch import PlanCursor, follow, resolve, resolve_all
from ..tensor import held_layout
from .descriptions import key_of
from .draws import Draws
from .ghosts import Ghost, Slot, WalkOrigin, ghost_of
from .gradients import Gradients
from .junctions import Exit
from .messages import EdgeMessage, messages_of
from .results import Output, taken_apart
from .schedules import BACKWARD, FORWARD, Action, Schedule, schedule_for
from .timing import Timing
from .walk import REHEARSAL, Course, Crossings, Unknown, Walk, require_constant


@dataclass(eq=False)
class MicroBatch:
    index: int
    inputs: Inputs
    crossings: Crossings = field(default_factory=Crossings)
    draws: Draws | None = None  # at its start, if it is walked more than once
    frame: object = None  # its result, without the tensors
    outputs: list[Output] = field(default_factory=list)
    later: dict[int, list[Tensor]] = field(default_factory=dict)  # the weight passes, by chunk


# For a part and the number of one of its outputs, this rank's shard of that one's gradient.
Seeds = Callable[[MicroBatch, int], Tensor | None]


class Forward(NamedTuple):
    """How to run the model on a part."""

    run: Function
    homes: Mapping[int, int]  # by their ids, the stages of the inputs that only one has
    drops_weights: bool
    cursor: Callable[[], PlanCursor] | None


class Passes:
    def __init__(
        self, course: Course, forward: Forward, parts: list[MicroBatch], gradients: Gradients
    ) -> None:
        self.course, self.forward, self.parts, self.gradients = course, forward, parts, gradients
        self.stages, self.mailbox, self.habits = course.stages, course.mailbox, course.habits
        self.seeds: Seeds | None = None
        self.origins: list[WalkOrigin] = []
        self.has_asked = False  # in the latest walk

    def run(self, name: str, choose: Callable[[MicroBatch], Seeds | None]) -> None:
        """`choose` sees the first part's outputs. Without seeds, backward is left for later.

        A model that visits each stage once follows its schedule even while it is being described.
        Another does only for the parts whose rehearsal needs no description.
        """
        todo, count, is_real = self.parts, self.stages.count, not self.stages.world.is_dry_run
        while todo:
            known = self._rehearsed(todo) if is_real and self._may_interleave() else []
            if not known:
                self._forward(todo[0], None)
            self.seeds = choose(todo[0]) if todo is self.parts else self.seeds
            is_free = is_real and not known and self.habits.chunks <= count
            group = known or (todo if is_free else todo[:1])
            schedule = self.schedule(name if self.seeds else "gpipe", len(group))
            if not (known or is_free):
                self.mailbox.release()
                self._follow(schedule.only(BACKWARD), group if self.seeds else [])
            else:
                self._follow(schedule if self.seeds else schedule.only(FORWARD), group, is_free)
            todo = todo[len(group) :]

    def run_backward(self, seeds: Seeds) -> None:
        self.seeds = seeds
        self._follow(self.schedule("gpipe", len(self.parts)).only(BACKWARD), self.parts)

    def schedule(self, name: str, parts: int) -> Schedule:
        return schedule_for(name, self.stages.count, self.habits.chunks, parts)

    def _may_interleave(self) -> bool:
        """A weight that one chunk writes and another uses needs the order of one device."""
        is_ordered = any(w.is_written and len(w.chunks) > 1 for w in self.course.weights.all)
        self.habits.needs_order |= is_ordered
        is_wanted = self.habits.chunks > self.stages.count and not self.course.always_asks
        return is_wanted and not self.habits.needs_order

    def _rehearsed(self, parts: Sequence[MicroBatch]) -> list[MicroBatch]:
        """The leading parts that need no new description. The generators end up behind them."""
        for count, part in enumerate(parts):
            part.draws = Draws.now(self.stages.rank)
            try:
                self._walk(part, REHEARSAL)
            except Unknown:
                part.draws.restore(self.stages.rank)
                return list(parts[:count])
        return list(parts)

    def _follow(
        self, schedule: Schedule, parts: Sequence[MicroBatch], is_free: bool = False
    ) -> None:
        """If it `is_free`, the first part has been walked, and the others' edges are not known."""
        if not parts:
            return
        for number, part in enumerate(parts):
            part.crossings.part = number
        row, stages = schedule.table[self.stages.index], self.stages
        if stages.world.is_dry_run:
            row = sorted(schedule.times, key=schedule.times.__getitem__)
        timing = Timing(schedule, self.mailbox, is_free)
        for kind, chunk, number in () if is_free else chain.from_iterable(schedule.table):
            sent = messages_of(kind, number, parts[number].crossings.edges)
            timing.expect(message for message in sent if message.ends[0] == chunk)
        is_repeated = not is_free and any(action.kind == FORWARD for action in row)
        after = Draws.now(stages.rank) if is_repeated else None
        for action, following in zip_longest(row, row[1:]):
            timing.before(action, following)
            if action.kind != FORWARD:
                with stages.in_pass(action.kind, parts[action.part].index):
                    self._backward(parts[action.part], action, schedule.postpones)
            elif is_free:
                timing.expect(self._forward_freely(parts, action.part))
            else:
                self._forward(parts[action.part], action.chunk)
            timing.after(action)
        self.mailbox.release()
        if after:
            after.restore(stages.rank)

    def _forward_freely(self, parts: Sequence[MicroBatch], number: int) -> list[EdgeMessage]:
        """Returns the messages to expect: its gradients, and what the next part sent last time."""
        if number:
            self._forward(parts[number], None)
        if self.habits.chunks > self.stages.count:
            raise ParallelError(
                f"In the call at {user_line()}, a micro-batch returns to an earlier pipeline "
                "stage, and the first one did not. Use one micro-batch."
            )
        with no_dispatch():
            due = messages_of(BACKWARD, number, parts[number].crossings.edges) if self.seeds else []
            for part in () if self.has_asked else parts[number + 1 : number + 2]:
                part.crossings.predicted = self.habits.edges.get(key_of(part.inputs), [])
                due += messages_of(FORWARD, number + 1, part.crossings.predicted)
        return due

    def _forward(self, part: MicroBatch, only: int | None) -> None:
        with self.stages.in_pass(FORWARD, part.index):
            self._walk(part, only)

    def _walk(self, part: MicroBatch, only: int | None) -> None:
        rank, forward, walk = (
            self.stages.rank,
            self.forward,
            Walk(self.course, part.crossings, only),
        )
        assert rank.step
        if part.draws and only not in (None, REHEARSAL):
            part.draws.restore(rank)
        if forward.cursor:
            follow(rank, rank.step, forward.cursor())
        with no_dispatch():
            args, kwargs = map_distinct(partial(self._entering, walk), part.inputs)
        rank.router = walk
        try:
            with dropping_weights() if forward.drops_weights else nullcontext():
                part.frame, tensors = taken_apart(forward.run(*args, **kwargs))
            with no_dispatch():
                outputs = [self._output(walk, tensor) for tensor in tensors]
                walk.withdraw_prediction()
        finally:
            rank.router, walk.origin.is_over = None, True
        with no_dispatch():
            resolve_all(rank)
            self.habits.edges.put(key_of(part.inputs), walk.edges)
        earlier = part.outputs if only not in (None, REHEARSAL) else outputs
        part.outputs = [old if new.shard is None else new for old, new in zip(earlier, outputs)]
        part.crossings.edges, self.has_asked = walk.edges, walk.has_asked
        self.habits.chunks = max(self.habits.chunks, walk.latest + 1)
        self.origins.append(walk.origin)
        rank.step.copies.clear()
        rank.step.parts[Uses].clear()

    def _entering(self, walk: Walk, tensor: Tensor) -> Tensor:
        """An input that needs a gradient is the first stage's."""
        rank, home = self.stages.rank, self.forward.homes.get(id(tensor))
        is_constant = home is None and not tensor.requires_grad
        if is_constant or ghost_of(tensor) or self.course.weights.find(tensor):
            return tensor
        value, layout = tensor if walk.computes(home or 0) else None, held_layout(rank, tensor)
        return Ghost(walk.origin, (0, 0), home or 0, Slot.of(rank, tensor), layout, value).tensor()

    def _output(self, walk: Walk, tensor: Tensor) -> Output:
        rank = self.stages.rank
        if self.course.weights.find(tensor):
            tensor = walk.copy_of(tensor)
        if not (ghost := walk.ghost(tensor)):
            require_constant(tensor := resolve(rank, tensor))
            layout = Layout(rank.world, held_layout(rank, tensor).cuts)
            return Output(None, Slot.of(rank, tensor), layout, torch.detach(tensor))
        output = Output(ghost.chunk, ghost.slot, ghost.staged)
        if (shard := walk.shard(ghost)) is not None:
            output.shard = torch.detach(shard)
            output.exit = Exit(shard) if ghost.slot.is_tracked else None
        return output

    def _backward(self, part: MicroBatch, action: Action, postpones: bool) -> None:
        chunk, crossings, is_last = action.chunk, part.crossings, part is self.parts[-1]
        self.stages.announce(chunk)
        if action.kind == BACKWARD:
            messages = messages_of(BACKWARD, crossings.part, crossings.edges)
            with no_dispatch(), torch.no_grad():
                roots = self._roots(part, chunk, messages)
            part.later[chunk] = self.gradients.add(roots, is_last)
            del roots
            with no_dispatch():
                for message in (m for m in messages if m.ends[0] == chunk):
                    self.mailbox.send(message, crossings.arrivals.pop(message.number).take())
        if action.kind != BACKWARD or not postpones:
            self.gradients.add(part.later.pop(chunk), is_last)

    def _roots(self, part: MicroBatch, chunk: int, messages: list[EdgeMessage]) -> list[Tensor]:
        assert self.seeds
        seeded: list[tuple[Exit, Tensor | None]] = []
        for number, output in enumerate(part.outputs):
            if output.chunk == chunk and output.exit:
                seeded.append((output.exit, self.seeds(part, number)))
                output.exit = None
        for message in (m for m in messages if m.ends[1] == chunk):
            seeded.append((part.crossings.exits.pop(message.number), self.mailbox.take(message)))
        return [end.seeded(gradient) for end, gradient in seeded if gradient is not None]
