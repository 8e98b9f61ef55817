"""One run of the user's forward on one micro-batch. It computes some chunks, and skips the rest."""

from __future__ import annotations

import pickle
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.utils.hooks import RemovableHandle

from ..base import (
    Args,
    Function,
    Kwargs,
    ParallelError,
    autocasts,
    no_dispatch,
    tensors_in,
    user_line,
)
from ..base.torch_private import in_checkpoint
from ..data_parallel import past_checkpoint
from ..dispatch import run as run_operator
from ..step import recomputed
from ..tensor import lineage, meta, tag
from .descriptions import Description, key_of
from .draws import skip_tokens
from .ghosts import Ghost, WalkOrigin, ghost_of
from .habits import Fork, Habits, unsteady
from .junctions import Exit, GradientBox, arrived, without_gradient
from .messages import Edge, EdgeMessage, Mailbox
from .model import Model
from .operators import is_unit, operator_call
from .schedules import FORWARD
from .stages import Stages
from .units import Unit, UnitCall
from .weights import STAGE, Weights

REHEARSAL = -1  # in place of a chunk: the walk computes nothing


class Unknown(BaseException):
    """Ends a rehearsal that would have to ask another stage."""


@dataclass(eq=False)
class Course:
    """What the walks of one call have in common."""

    stages: Stages
    weights: Weights
    model: Model
    habits: Habits
    start: Fork
    watched: Callable[[], list[object]]  # lists and dicts in which modules leave tensors
    always_asks: bool
    anchor: Tensor  # what the graphs of received tensors begin with
    mailbox: Mailbox
    used: set[int] = field(default_factory=set)  # the stages that have work
    stall: str = ""  # the first line at which every micro-batch must ask
    has_half: bool = False  # whether a tensor is of float16
    is_repeatable: bool = True  # whether running the call again would leave no trace


@dataclass(eq=False)
class Crossings:
    """The tensors that go from chunk to chunk for one micro-batch, by their edges' numbers."""

    part: int = 0  # its number in the running schedule
    edges: list[Edge] = field(default_factory=list)
    predicted: list[Edge] = field(default_factory=list)  # those whose receivers are waiting
    exits: dict[int, Exit] = field(default_factory=dict)
    arrivals: dict[int, GradientBox] = field(default_factory=dict)


class Walk:
    """The stage's router. It computes the chunk `only`, or with None all of this rank's chunks.

    Only then may it ask, or read values, for which all stages must be at the same point.
    """

    def __init__(self, course: Course, crossings: Crossings, only: int | None) -> None:
        self.course, self.crossings, self.only = course, crossings, only
        self.stages, self.weights, self.rank = course.stages, course.weights, course.stages.rank
        self.origin, self.fork = WalkOrigin(course.stages), course.start
        self.edges: list[Edge] = []
        self.units = self.latest = 0  # how many it has met, and their last chunk
        self.has_asked = False
        self.recomputes: list[Module | None] = []  # the checkpoints that it is inside

    def computes(self, chunk: int) -> bool:
        return self.stages.holds(chunk) if self.only is None else chunk == self.only

    def _is_staged(self, tensor: Tensor) -> bool:
        is_weight = id(tensor) in self.weights.by_id or isinstance(tensor, Parameter)
        return is_weight or ghost_of(tensor) is not None

    def takes(self, func: Function, args: Args, kwargs: Kwargs | None) -> bool:
        staged = [tensor for tensor in tensors_in((args, kwargs)) if self._is_staged(tensor)]
        return bool(staged) and is_unit(func, args, staged)

    def operator(self, func: Function, run: Function, args: Args, kwargs: Kwargs) -> object:
        return self._unit(operator_call(func, run, args, kwargs), None)

    def module(self, module: Module, run: Function, args: Args, kwargs: Kwargs) -> object:
        with no_dispatch():
            region, stage = self.course.model.region(module), vars(module).get(STAGE)
        is_needed = region.members or any(map(self._is_staged, tensors_in((args, kwargs))))
        if region.stages - {stage} or (stage is None and not is_needed):
            return run(*args, **kwargs)
        if (self.recomputes or in_checkpoint()) and torch.is_grad_enabled():
            run = partial(recomputed, module if any(self.recomputes) else None, run)
        call = UnitCall(
            region.number, run, args, kwargs, region.modules, region.members, region.number
        )
        return self._unit(call, stage)

    @contextmanager
    def recomputing(self, module: Module | None) -> Iterator[None]:
        self.recomputes.append(module)
        try:
            yield
        finally:
            self.recomputes.pop()

    def hook(self, tensor: Tensor, add: Callable[[Tensor], RemovableHandle]) -> RemovableHandle:
        if not (ghost := self.ghost(tensor)):
            raise ParallelError(
                f"The hook at {user_line()} is registered on a parameter between pipeline stages. "
                "Register it before the call."
            )
        if not self.computes(ghost.chunk):
            return RemovableHandle(OrderedDict())
        self.rank.router = None
        try:
            return add(ghost.held())
        finally:
            self.rank.router = self

    def writing(self, targets: Sequence[Tensor]) -> None:
        """A write to a stage's tensor is a unit, and has come as an operator."""

    def read(self, tensor: Tensor) -> Tensor:
        self._require_lockstep()
        self.course.stall = self.course.stall or user_line()
        ghost = self.ghost(tensor) or ghost_of(self.copy_of(tensor))
        assert ghost
        with no_dispatch(), torch.no_grad():
            shard = self.shard(ghost)
            if shard is None:
                shard = ghost.slot.room(self.rank, ghost.staged.local_shape(self.rank.index))
            self.stages.share([(ghost.chunk, shard := torch.detach(shard))], "shares a value")
        if ghost.slot.is_tracked:
            shard = without_gradient(self.course.anchor, shard)
        return self._standing_for(ghost, shard)

    def copy_of(self, weight: Tensor) -> Tensor:
        """A copy of a weight, as a ghost. Dispatch must be off."""
        result = self.operator(
            torch.clone, partial(run_operator, self.rank, torch.clone), [weight], {}
        )
        assert isinstance(result, Tensor)
        return result

    def _require_lockstep(self) -> None:
        self.has_asked = True
        if self.only == REHEARSAL:
            raise Unknown
        if self.only is not None:
            raise ParallelError(
                f"The code at {user_line()} takes another path than it has just taken for the same "
                "micro-batch. An interleaved pipeline runs the code between its stages' modules "
                "once for each chunk, so that must not count its calls."
            )

    def ghost(self, tensor: Tensor) -> Ghost | None:
        """One of an earlier walk is taken into this one."""
        ghost = ghost_of(tensor)
        if ghost and ghost.origin is not self.origin:
            chunk = ghost.chunk % self.stages.count
            with no_dispatch():
                value = ghost.kept() if self.stages.holds(chunk) else None
                ghost = Ghost(self.origin, (-1, 0), chunk, ghost.slot, ghost.staged, value)
                ghost.haunt(tensor)
        if ghost:
            ghost.refresh()
        return ghost

    def shard(self, ghost: Ghost) -> Tensor | None:
        """Where this walk computes it: the shard in the layout that all stages know."""
        if not self.computes(ghost.chunk):
            return None
        self.stages.announce(ghost.chunk)
        router, self.rank.router = self.rank.router, None
        try:
            with torch.set_grad_enabled(ghost.slot.is_tracked):
                return self.stages.redistributed(ghost.held(), ghost.staged)
        finally:
            self.rank.router = router

    def _chunk_for(self, inputs: Sequence[Tensor], call: UnitCall, stage: int | None) -> int:
        """A unit joins the latest of its inputs. It goes on to its stage, if it has one."""
        count, chunks = self.stages.count, [g.chunk for g in map(self.ghost, inputs) if g]
        held = (*inputs, *(member.tensor for member in call.members[:1]))
        weights = [w for w in map(self.weights.find, held) if w and w.home is not None]
        if stage is not None:
            return (start := max(chunks, default=0)) + (stage - start) % count
        if not chunks:
            home = next((weight.home for weight in weights), None)
            return (
                self.latest
                if home is None
                else max(home, self.latest - (self.latest - home) % count)
            )
        ahead = ((w.home or 0) - max(chunks) % count for w in weights if w.is_pinned)
        return max(chunks) + max(0, max(ahead, default=0))

    def _unit(self, call: UnitCall, stage: int | None) -> object:
        course, stages = self.course, self.stages
        with no_dispatch():
            inputs = call.inputs()
            chunk = self._chunk_for(inputs, call, stage)
            watched = course.watched() if call.modules else []
            unit = Unit(self.origin, self.weights, call, inputs, watched)
            is_asked = self._advance(unit, chunk)
            unit.used = [self._brought(tensor, chunk) for tensor in inputs]
            if self.only != REHEARSAL:
                self.weights.put_in(call.members, chunk)
        stages.announce(chunk)
        with past_checkpoint() if in_checkpoint() else nullcontext():
            description = self._asked(unit, chunk) if is_asked else self._recalled(unit, chunk)
        stages.announce(None)
        self.units, self.latest = self.units + 1, max(self.latest, chunk)
        outline = description.outline
        course.has_half |= any(slot.dtype == torch.float16 for slot in outline.slots)
        course.is_repeatable &= not outline.weights
        course.used.add(chunk % stages.count)
        with no_dispatch():
            if not self.computes(chunk):
                skip_tokens(self.rank, outline.tokens)
                if description.draws:
                    description.draws.restore(self.rank)
            return unit.repeat(description, self.units, chunk)

    def _advance(self, unit: Unit, chunk: int) -> bool:
        """Returns whether the stages must ask for the unit's description."""
        if self.course.always_asks:
            self.fork = Fork()
            return True
        call, habits = unit.call, self.course.habits
        given = key_of((call.args, call.kwargs, unit.around.containers))
        modes = torch.is_grad_enabled(), autocasts()
        self.fork = habits.after(self.fork, (call.name, chunk, given, modes))
        if is_asked := not habits.trusts(self.fork, call.number):
            self._require_lockstep()
        return is_asked

    def _asked(self, unit: Unit, chunk: int) -> Description:
        """If the unit fails, all stages raise."""
        answer: Description | Exception | None = None
        try:
            answer = unit.compute(self.fork.description, True) if self.computes(chunk) else None
        except Exception as error:
            self.stages.tell(_portable(error, chunk % self.stages.count), "describes a result")
            raise
        answer = self.stages.tell(answer, "describes a result")[chunk % self.stages.count]
        if not isinstance(answer, Description):
            raise answer or AssertionError
        self.course.habits.learn(self.fork, unit.call.number, answer)
        if self.course.habits.must_ask(self.fork, unit.call.number):
            self.course.stall = self.course.stall or user_line()
        return answer

    def _recalled(self, unit: Unit, chunk: int) -> Description:
        known = self.fork.description
        assert known
        if self.computes(chunk) and unit.compute(known, False).outline != known.outline:
            raise unsteady()
        return known

    def _brought(self, tensor: Tensor, chunk: int) -> Tensor | None:
        """What a chunk uses for an input. Every stage calls this, so that all know of each edge."""
        if weight := self.weights.find(tensor):
            return None if self.only == REHEARSAL else self.weights.for_use(weight, chunk)
        if not (ghost := ghost_of(tensor)):
            require_constant(tensor)
            return tensor
        if chunk != ghost.chunk and chunk not in ghost.copies:
            ghost.copies[chunk] = self._handed_over(ghost, chunk)
        return ghost.on(chunk) if self.computes(chunk) else None

    def _handed_over(self, ghost: Ghost, chunk: int) -> Tensor | None:
        crossings, mailbox = self.crossings, self.course.mailbox
        message = self._message(Edge(ghost.chunk, chunk, ghost.slot, ghost.staged))
        if (shard := self.shard(ghost)) is not None:
            if ghost.slot.is_tracked:
                crossings.exits[message.number] = Exit(shard)
            # The program may write to the tensor while it is on its way.
            mailbox.send(message, torch.detach(shard).clone(memory_format=torch.contiguous_format))
        if not self.computes(chunk):
            return None
        data = mailbox.take(message)
        assert data is not None
        if ghost.slot.is_tracked:
            crossings.arrivals[message.number] = box = GradientBox()
            data = arrived(self.course.anchor, data, box)
        return self._standing_for(ghost, data)

    def _standing_for(self, ghost: Ghost, shard: Tensor) -> Tensor:
        result = tag(shard, ghost.staged if shard.is_meta or not self.rank.is_dry_run else None)
        lineage.give(result, lineage.joined(ghost.name))
        if ghost.value is not None:
            meta.same_value(self.rank, result, ghost.value)
        return result

    def _message(self, edge: Edge) -> EdgeMessage:
        number, crossings = len(self.edges), self.crossings
        message = EdgeMessage(FORWARD, crossings.part, number, edge)
        if self.only is None and crossings.predicted[number : number + 1] != [edge]:
            self.withdraw_prediction()
            self.course.mailbox.open(edge)
            self.course.mailbox.expect(message)
        elif self.only not in (None, REHEARSAL) and crossings.edges[number : number + 1] != [edge]:
            self._require_lockstep()
        self.edges.append(edge)
        return message

    def withdraw_prediction(self) -> None:
        """A receive cannot be cancelled, so those for edges that have not come get zeros."""
        predicted, self.crossings.predicted = self.crossings.predicted, []
        for number, edge in enumerate(predicted[len(self.edges) :], len(self.edges)):
            message = EdgeMessage(FORWARD, self.crossings.part, number, edge)
            if self.computes(edge.source):
                self.course.mailbox.send(message, None)
            if self.computes(edge.target):
                self.course.mailbox.take(message)


def require_constant(tensor: Tensor) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ParallelError(
            f"The tensor used at {user_line()} needs a gradient, but is on no pipeline stage. Pass "
            "it to the pipeline as an input, make it a Parameter, or detach it."
        )


def _portable(error: Exception, stage: int) -> Exception:
    """An error for the other stages: of the same class, if that takes a message."""
    text = f"Pipeline stage {stage} has failed at {user_line()}: {error}"
    try:
        return pickle.loads(pickle.dumps(type(error)(text)))
    except Exception:
        return ParallelError(text)
