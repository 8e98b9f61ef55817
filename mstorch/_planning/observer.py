"""Writing down what a rank does, in a dry run or a real one."""

from __future__ import annotations

import linecache
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import repeat

import torch

from .._runtime.base import Function, frames, tensors_in, user_line
from .._runtime.comm import CollectiveEvent
from .._runtime.dispatch import Fallback, OpEvent, name_of
from .._runtime.pipeline import Schedule, Scheduled, StageRuns
from .._runtime.state import Rank
from .._runtime.step import BackwardStarts
from .._sharding.layout import Layout
from .report import Collective, Op, Plan

_SHORT = {"float": "f", "bfloat": "bf", "int": "i", "uint": "u", "complex": "c"}


def _type_of(tensor: torch.Tensor, layout: Layout | None) -> str:
    name = str(tensor.dtype).removeprefix("torch.")
    kind = name.rstrip("0123456789")
    return f"{_SHORT.get(kind, kind)}{name[len(kind) :]}{layout or list(tensor.shape)}"


def _shown(tensors: Sequence[torch.Tensor], layouts: Sequence[Layout]) -> tuple[str, ...]:
    return tuple(map(_type_of, tensors, layouts or repeat(None)))


def _flops(event: OpEvent, outputs: list[torch.Tensor]) -> int:
    rule = event.plan and event.plan.rule
    if rule and rule.flops:
        return rule.flops(outputs[0], *event.local_args)
    if rule and (rule.view or rule.is_lookup):
        return 0
    return max(t.numel() for t in tensors_in(event.local_args) + outputs)


class PlanWriter:
    """An observer that turns a rank's events into a `Plan`."""

    def __init__(self, rank: Rank) -> None:
        self.rank, self.plan = rank, Plan(rank.world, rank.index)
        self.places: dict[CollectiveEvent, int] = {}  # among the plan's steps
        self.falling_back: Function | None = None
        self.saw_backward = False
        self.schedule: Schedule | None = None
        self.stages: list[PlanWriter] = []  # in a pipeline's dry run, each has a writer of its own
        self.running: Sequence[PlanWriter] = ()  # those whose stage is at work
        self.own_stage: PlanWriter | None = None  # writes that one's steps to this plan too
        self.is_open = False  # An autograd node may tell of its collectives much later.

    def __call__(self, event: object) -> None:
        if not self.is_open:
            return
        if isinstance(event, StageRuns):
            self._switch(event)
        elif isinstance(event, Scheduled):
            self.schedule, self.plan._stage_count = event.schedule, len(event.schedule.table)
            self.plan.schedule, self.plan.bubble = event.schedule.name, event.schedule.bubble
        else:
            for writer in self.running or [self]:
                writer.handle(event)

    def _switch(self, event: StageRuns) -> None:
        own, position = divmod(self.rank.index, event.rank.world)
        if not self.own_stage:
            self.stages = [type(self)(event.rank) for _ in range(event.total)]
            for stage, writer in enumerate(self.stages):
                writer.plan = Plan(
                    self.rank.world, stage * event.rank.world + position, code=self.plan.code
                )
            self.own_stage = PlanWriter(event.rank)
            self.own_stage.plan, self.plan.stages = self.plan, [w.plan for w in self.stages]
        writers = [self.stages[stage] for stage in event.stages]
        self.running = writers + [self.own_stage] * (own in event.stages)

    def handle(self, event: object) -> None:
        if isinstance(event, OpEvent):
            self.computed(event)
        elif isinstance(event, CollectiveEvent):
            self.collective(event)
        elif isinstance(event, Fallback):
            self.falling_back = event.func
        elif isinstance(event, BackwardStarts):
            self.saw_backward = True

    @contextmanager
    def observing(self) -> Iterator[Plan]:
        """Listen to what this thread does as the rank."""
        before, self.is_open = self.rank.observers, True
        self.rank.observers = (*before, self)
        try:
            yield self.plan
        finally:
            self.rank.observers, self.is_open = before, False

    def _noted(self, source: str) -> str:
        """Keep the text of a source line, for the plan's page."""
        if not self.plan.code.get(source):
            places = ((f.f_code.co_filename, f.f_lineno) for f in frames())
            found = (p for p in places if f"{os.path.basename(p[0])}:{p[1]}" == source)
            self.plan.code[source] = linecache.getline(*next(found, ("", 0))).strip()
        return source

    def collective(self, event: CollectiveEvent) -> None:
        steps, (why, line, backward, _) = self.plan.steps, event.cause
        at = self.places.setdefault(event, len(steps))
        phase = "backward" if backward else "forward"
        step = Collective(event.kind, phase, event.sent, self._noted(line), event.group_size, why)
        steps[at : at + 1] = [replace(step, seconds=0.0 if self.rank.is_dry_run else event.seconds)]

    def computed(self, event: OpEvent) -> Op | None:
        plan, outputs = event.plan, tensors_in(event.local_result)
        if not outputs:
            return None
        given, made = ([step.target for step in plan.inputs], plan.outputs) if plan else ([], ())
        op = Op(
            event.name or name_of(event.func),
            self._noted(user_line()),
            _shown(event.inputs, given),
            _shown(outputs, made),
            tuple(layout.counts for layout in given) if plan and plan.has_strategy else None,
            _flops(event, outputs),
        )
        if self.falling_back is event.func:
            op.fallback, self.falling_back = True, None
        if plan and plan.context and plan.rule:
            op.layouts = plan.context.layouts
            op.key = None if plan.is_inplace or plan.rule.follows_input else event.op_key
        self._count_backward(op, outputs[0], tensors_in(event.local_args))
        self.plan.steps.append(op)
        return op

    def _count_backward(self, op: Op, output: torch.Tensor, shards: list[torch.Tensor]) -> None:
        if output.grad_fn is not None and op.flops:
            again = op.flops * max(1, sum(t.requires_grad for t in shards[:2]))
            output.grad_fn.register_prehook(lambda _: setattr(op, "flops", op.flops + again))
