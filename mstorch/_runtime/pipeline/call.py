"""One call of a pipeline, which is one node of the world's autograd graph.

If its result has a scalar loss, the call runs backward too, as its schedule says. The user's
backward then only scales the gradients. Should that need more, the call runs again.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from math import isfinite, prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ..._sharding.stages import within_stage
from ..base import (
    Args,
    Function,
    Inputs,
    Kwargs,
    ParallelError,
    autocast_type,
    no_dispatch,
    user_line,
)
from ..base.torch_private import keeps_graph, quick_apply, version_of
from ..data_parallel import WeightPasses
from ..dispatch import PlanCursor, resolved
from ..state import Rank, StepContext, current
from ..step import reachable
from ..tensor import generator, lineage
from .boundary import Entrance, Result, finished
from .draws import Draws
from .gradients import Gradients
from .habits import KnownHabits, modes_of
from .junctions import GradientBox
from .messages import Mailbox
from .model import Model
from .passes import Forward, MicroBatch, Passes, Seeds
from .results import Join, Joining, check_frames, put_together
from .schedules import Schedule
from .stages import stages_of
from .walk import Course
from .weights import Loans, Weights


class Job(NamedTuple):
    owner: object  # by which later calls are recognised, and whose modules are the model
    run: Function
    stages: int
    # The micro-batches of the inputs, on a stage. Without it the inputs are one, wherever they are.
    split: Callable[[Inputs], tuple[list[Inputs], Joining]] | None = None
    schedule: str = "1f1b"
    drops_weights: bool = False
    shares_results: bool = False  # whether all stages get the large ones too
    watched: Callable[[], list[object]] = list
    prepays: bool = True  # unless results other than the loss are known to get gradients
    is_whole: bool = True  # whether it is all of the model, and so should use every stage
    loans: Loans | None = None  # for calls between which no weight changes


class Scheduled(NamedTuple):
    """An event: a pipeline's call has ended. Its backward follows this schedule."""

    schedule: Schedule


class _PipelineCall:
    def __init__(self, world: Rank, job: Job, inputs: Inputs) -> None:
        """Dispatch must be off."""
        assert world.step
        world.step.has_pipeline = True
        self.job, self.world, self.stages = job, world, stages_of(world, job.stages)
        self.like = StepContext(world.config, world.step.first, in_cell=world.step.in_cell)
        self.like.gradient_depth, self.habits = (
            world.step.gradient_depth,
            world.caches[KnownHabits].of(job.owner),
        )
        self.drops = job.drops_weights or world.step.drops_weights
        self.cursor = _cursor_for(world.step, job.stages)
        self.entrance = Entrance(self.stages, inputs, job.split is None)
        self.autocast = autocast_type(world.device.type)
        self.draws: Draws | None = None  # at its start
        self.loss: int | None = None  # the number of the output whose backward has run
        self.scale = 1.0  # with which
        self.joins: list[Join] = []
        self.boxes: list[GradientBox] = []
        self.variables: set[int] = set()  # the numbers of those that have a gradient
        self.passes: Passes | None = None  # until its gradients have been handed over
        self.weights = self._weights()

    def _weights(self) -> Weights:
        """Find the model's weights, and let the stages agree on its modes and on one generator."""
        world, owner = self.world, self.job.owner
        weights = Weights(self.stages, {} if self.job.loans is None else self.job.loans)
        self.model = Model(
            [owner] if isinstance(owner, Module) else reachable(owner).modules, weights
        )
        own = modes_of(self.model.regions, weights), generator.digest_of_step(world)
        modes, digests = zip(*world.transport.all_gather_object(own, why="starts a pipeline"))
        self.modes = modes
        if not world.is_dry_run:
            generator.compare_digests(world, digests)
            with generator.shared_generator(world, True):
                pass
        return weights

    @contextmanager
    def _within_stage(self) -> Iterator[StepContext]:
        with self.stages.entered(self.like) as step, ExitStack() as stack:
            with no_dispatch():
                stack.enter_context(self.weights.within_stage())
            step.drops_weights = self.drops
            yield step

    def _new_passes(self) -> Passes:
        """Split the inputs, and set up the passes over them. This rank must act as its stage."""
        job, stages, inputs = self.job, self.stages, self.entrance.inputs
        pieces, self.joining = job.split(inputs) if job.split else ([inputs], Joining([1.0]))
        with no_dispatch():
            device = "meta" if self.world.is_dry_run else self.world.device
            anchor = torch.empty(0, device=device).requires_grad_(torch.is_grad_enabled())
        start = self.habits.after(self.habits.start, self.modes)
        facts = self.habits, start, job.watched, len(pieces) == 1, anchor, Mailbox(stages)
        course = Course(stages, self.weights, self.model, *facts)
        course.has_half = self.autocast == torch.float16
        forward = Forward(job.run, self.entrance.homes, self.drops, self.cursor)
        keeps_unsharded = not self.drops and self.like.config.zero_level == 1
        parts = [MicroBatch(*pair) for pair in enumerate(pieces)]
        stages.rank.caches[WeightPasses].postpones = job.schedule == "zero_bubble" and bool(
            parts[1:]
        )
        return Passes(course, forward, parts, Gradients(self.weights, keeps_unsharded))

    def forward(self) -> object:
        with self.entrance.objects_within(), self._within_stage() as step:
            self.draws = Draws.now(self.stages.rank) if torch.is_grad_enabled() else None
            self.passes = passes = self._new_passes()
            with passes.gradients.collecting():
                passes.run(self.job.schedule, partial(self._prepaid_seeds, passes))
            with no_dispatch():
                layouts = self._end_forward(step)
                if self.loss is not None:
                    self._send_home(passes)
        with no_dispatch():
            self.weights.keep_on_stages(layouts)
            self._report(passes)
            return self._results(passes)

    def _end_forward(self, step: StepContext) -> dict[int, Any]:
        weights = self.weights
        weights.finish_sending()
        written = [(w.home or 0, w.local) for w in weights.all if w.is_written and not w.local.ndim]
        self.stages.share(written, "shares the numbers that a stage has updated")
        if not weights.newly_placed():
            return {}
        told = self.stages.tell(weights.placed_layouts(), "ends a pipeline's first call")
        return {number: layout for theirs in told for number, layout in theirs.items()}

    def _send_home(self, passes: Passes) -> None:
        with torch.no_grad():
            self.variables = passes.gradients.send_home(self.entrance.with_gradient())

    def _prepaid_seeds(self, passes: Passes, first: MicroBatch) -> Seeds | None:
        """The loss is the only result with a gradient, or is called so."""
        tracked = [i for i, output in enumerate(first.outputs) if output.slot.is_tracked]
        if (
            not (tracked and passes.parts[1:])
            or self.job.schedule == "gpipe"
            or not self.job.prepays
        ):
            return None
        is_named = isinstance(first.frame, dict) and next(iter(first.frame)) == "loss"
        loss = first.outputs[tracked[0]]
        is_scalar = not loss.slot.shape or (
            self.joining.rows is None and prod(loss.slot.shape) == 1
        )
        if not (is_scalar and self.habits.prepays and (is_named or not tracked[1:])):
            return None
        self.loss, self.scale = tracked[0], self._guessed_scale() if passes.course.has_half else 1.0
        return partial(_loss_seed, self.stages.rank, self.loss, self.scale, self.joining.factors)

    def _guessed_scale(self) -> float:
        """Halves need the loss scale before backward starts."""
        sens = self.world.step and self.world.step.sens
        with no_dispatch():
            if isinstance(sens, Tensor) and sens.numel() == 1 and not self.world.is_dry_run:
                sens = Tensor.item(resolved(self.world, sens))
        is_known = isinstance(sens, (int, float)) and isfinite(sens) and sens
        return float(sens) if is_known and isinstance(sens, (int, float)) else self.habits.scale

    def _report(self, passes: Passes) -> None:
        job, parts = self.job, passes.parts
        name = "gpipe" if self.loss is None else job.schedule
        self.world.notify(Scheduled(passes.schedule(name, len(parts))))
        if self.habits.has_warned or not job.is_whole:
            return
        is_tracked = any(output.slot.is_tracked for output in parts[0].outputs)
        trains = is_tracked and getattr(job.owner, "training", True) and bool(parts[1:])
        if idle := sorted({*range(job.stages)} - passes.course.used):
            said = f"leaves pipeline stage {idle[0]} of {job.stages} without work."
        elif passes.course.stall and parts[1:] and job.stages > 1:
            said = (
                f"keeps only one stage at work at a time, since all must wait at "
                f"{passes.course.stall} for something that depends on a tensor's values. Move that "
                "into a stage's module, and return tensors of fixed shapes from it."
            )
        elif trains and name != job.schedule:
            said = (
                f"follows the schedule 'gpipe', and not {job.schedule!r}: it keeps the activations "
                "of all micro-batches. The others need a model that returns its scalar loss, and "
                "no gradient for any other result."
            )
        else:
            return
        self.habits.has_warned = True
        warnings.warn(f"The call at {user_line()} {said}", stacklevel=2)

    def _results(self, passes: Passes) -> object:
        parts, stages = passes.parts, self.stages
        check_frames([part.frame for part in parts])
        results = []
        for number, outputs in enumerate(zip(*(part.outputs for part in parts))):
            self.joins.append(join := Join(stages.rank, outputs, self.joining, stages.count))
            shards = [output.shard for output in outputs if output.shard is not None]
            results.append(Result(stages, join, shards, self.job.shares_results))
            results[-1].lineage = lineage.joined((number, len(self.weights.all)))
            for output in outputs:
                output.shard = None
        return put_together(parts[0].frame, self._connected(passes, results))

    def _connected(self, passes: Passes, results: list[Result]) -> list[Tensor]:
        """Where only the loss needs its gradient, the others are joined when they are read."""
        self.boxes = [result.box for result in results]
        ticket = self._ticket(passes)
        for result in results:
            result.ticket = ticket
        while passes.origins:
            passes.origins.pop().ticket = ticket
        waits = [self.loss is not None and bool(join.places) for join in self.joins]
        now = iter(finished([result for result, is_late in zip(results, waits) if not is_late]))
        return [r.later() if is_late else next(now) for r, is_late in zip(results, waits)]

    def _ticket(self, passes: Passes) -> Tensor | None:
        self.trained = [w for w in self.weights.all if w.chunks and w.tensor.requires_grad]
        leaves = [*(w.tensor for w in self.trained), *(v.given for v in self.entrance.variables)]
        if not (leaves and torch.is_grad_enabled()):
            return None
        self.is_repeatable = passes.course.is_repeatable
        self.versions = [version_of(weight.tensor) for weight in self.trained]
        return _node([self], passes.course.anchor, *leaves)

    def backward(self) -> list[Tensor | None]:
        """The gradients of the trained weights and of the variables."""
        with no_dispatch():
            given = {i: g for i, box in enumerate(self.boxes) if (g := box.take()) is not None}
            is_prepaid = self.passes is not None and self._is_prepaid(given)
        passes, self.passes, scale = self.passes, None, None
        seeds = partial(_seed, self.joins, given)
        if passes and is_prepaid:
            with no_dispatch():
                scale = next(iter(given.values())).reshape(()) / self.scale
        elif passes and self.loss is None:
            with self._within_stage(), passes.gradients.collecting():
                passes.run_backward(seeds)
            with self._within_stage(), no_dispatch():
                self._send_home(passes)
        else:
            del passes
            passes = self._again(seeds)
        with no_dispatch():
            of_weights = passes.gradients.handed_over(self.trained, scale)
            return [*of_weights, *self.entrance.gradients(self.variables, scale)]

    def _is_prepaid(self, given: dict[int, Tensor]) -> bool:
        """In float16, a gradient that was scaled otherwise would overflow or vanish otherwise."""
        if list(given) != [self.loss]:
            self.habits.prepays &= self.loss is None
            return False
        assert self.passes and self.loss is not None
        if not self.passes.course.has_half or self.world.is_dry_run:
            return True
        scale = given[self.loss].item()
        if not (isfinite(scale) and scale):
            return True
        self.habits.scale = scale
        return 0.75 < scale / self.scale < 1.5 or not self.is_repeatable

    def _again(self, seeds: Seeds) -> Passes:
        """Run the call once more, now that the gradients of its results are known."""
        with no_dispatch():
            self.entrance.gradients(set(), None)
            is_changed = self.versions != [version_of(weight.tensor) for weight in self.trained]
        if is_changed or not self.is_repeatable:
            raise ParallelError(
                f"The backward pass at {user_line()} needs a pipeline's graph, which is gone, and "
                "the model's parameters or buffers have changed. Call backward once for each call, "
                "and use the schedule 'gpipe' for the gradient of a result other than the loss."
            )
        assert self.draws
        device, rank = self.world.device.type, self.stages.rank
        casting = torch.autocast(device, self.autocast, self.autocast is not None)
        with self._within_stage(), torch.enable_grad(), casting:
            present, passes = Draws.now(rank), self._new_passes()
            self.draws.restore(rank)
            with passes.gradients.collecting():
                passes.run(self.job.schedule, lambda _: seeds)
            present.restore(rank)
            with no_dispatch():
                self._send_home(passes)
        return passes


def _cursor_for(step: StepContext, stages: int) -> Callable[[], PlanCursor] | None:
    """Each walk follows a searched or loaded plan from its start."""
    if PlanCursor not in step.parts:
        return None
    cursor, size = step.parts[PlanCursor], current().world // stages
    within = {
        n: (None, t) if t.world == size else within_stage(t, stages)
        for n, t in cursor.stored.items()
    }
    stored = {name: found[1] for name, found in within.items() if found}
    return lambda: replace(cursor, stored=stored, anchor="", counts=type(cursor.counts)())


def _loss_seed(
    rank: Rank, loss: int, scale: float, factors: Sequence[float], part: MicroBatch, number: int
) -> Tensor | None:
    if number != loss or not factors[part.index]:
        return None
    output = part.outputs[number]
    room = output.slot.room(rank, output.layout.local_shape(rank.index))
    return torch.full_like(room, scale * factors[part.index], dtype=torch.float64).to(room.dtype)


def _seed(
    joins: list[Join], given: dict[int, Tensor], part: MicroBatch, number: int
) -> Tensor | None:
    return joins[number].seed(given[number], part.index) if number in given else None


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, calls: list[_PipelineCall], anchor: Tensor, *leaves: Tensor) -> Tensor:
        ctx.calls = calls
        return anchor.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise ParallelError(
                f"The backward pass at {user_line()} has create_graph=True, and a pipeline's "
                "gradients cannot be differentiated again. Use a model without stages for that."
            )
        if not ctx.calls:
            raise RuntimeError(
                f"The backward pass at {user_line()} goes through a pipeline's call a second "
                "time. Give the first one retain_graph=True."
            )
        call = ctx.calls[0] if keeps_graph() else ctx.calls.pop()
        return None, None, *call.backward()


_node = quick_apply(_Node)


def run_pipeline(job: Job, args: Args, kwargs: Kwargs) -> object:
    """A root call must be in progress."""
    with no_dispatch():
        call = _PipelineCall(current(), job, (args, kwargs))
    return call.forward()


def on_its_stage(module: Module, run: Function, args: Args, kwargs: Kwargs) -> Any:
    """The forward of a module that has a stage. Outside a pipeline, it is one by itself."""
    rank = current()
    if rank.router:
        return rank.router.module(module, run, args, kwargs)
    if rank.config.stages == 1 or not rank.step:
        return run(*args, **kwargs)
    job = Job(module, partial(_alone, module, run), rank.config.stages, is_whole=False)
    return run_pipeline(job._replace(shares_results=rank.config.shares_results), args, kwargs)


def _alone(module: Module, run: Function, /, *args: object, **kwargs: object) -> object:
    return on_its_stage(module, run, args, kwargs)
