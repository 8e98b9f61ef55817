"""Writing down what a rank does, in a dry run or a real one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from .._runtime.errors import user_line
from .._runtime.plan import Plan as OperatorPlan
from .._runtime.plan import name_of
from .._runtime.rank import Rank
from .._runtime.rule import RULES, Function, Strategy
from .._runtime.tree import tensors_in
from .._sharding.layout import Layout
from .report import Collective, Op, Plan

_SHORT = {"float": "f", "bfloat": "bf", "int": "i", "uint": "u", "complex": "c"}


def _shown(tensor: torch.Tensor, layout: Layout | None) -> str:
    name = str(tensor.dtype).removeprefix("torch.")
    kind = name.rstrip("0123456789")
    return f"{_SHORT.get(kind, kind)}{name[len(kind) :]}{layout or list(tensor.shape)}"


class Observer:
    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self.plan = Plan(rank.world, rank.index)
        self.line: str | None = None  # of an earlier operator, whose collectives are running now
        self.phase = "forward"
        self.name: str | None = None  # of the primitive that is running
        self.saw_backward = False

    def by_hand(self, name: str) -> None:
        """The program calls a collective itself."""

    def collective(self, kind: str, group_size: int, sent: int) -> None:
        phase = "backward" if self.rank.call and self.rank.call.backward else self.phase
        source = self.line or user_line()
        self.plan.steps.append(Collective(kind, phase, sent, source, group_size))

    def computed(
        self,
        func: Function,
        strategy: Strategy | None,
        plan: OperatorPlan | None,
        inputs: Sequence[Any],
        local_args: Sequence[Any],
        local_result: Any,
        result: Any,
    ) -> Op | None:
        shards, outputs = tensors_in(local_args), tensors_in(local_result)
        name, self.name = self.name, None
        if not outputs:
            return None
        given: Sequence[Any] = [None] * len(inputs)
        made: Sequence[Any] = [None] * len(outputs)
        if plan and plan.site:
            given, made = plan.site.layouts.inputs, plan.site.layouts.outputs
        elif plan:
            given = plan.stored
        op = Op(
            name or name_of(func, strategy),
            user_line(),
            tuple(map(_shown, inputs, given)),
            tuple(map(_shown, outputs, made)),
            tuple(layout.counts for layout in given) if strategy and plan else None,
            fallback=bool(plan and not plan.site and any(layout.axes for layout in plan.held)),
        )
        rule = RULES.get(func)
        if rule and rule.flops:
            op.flops = forward = rule.flops(outputs[0], *local_args)
        else:
            free = bool(rule and (rule.view or rule.unmoved == 0))
            op.flops = forward = 0 if free else max(t.numel() for t in shards + outputs)
        if outputs[0].grad_fn is not None and forward:
            again = forward * max(1, sum(t.requires_grad for t in shards[:2]))
            outputs[0].grad_fn.register_prehook(lambda _: setattr(op, "flops", op.flops + again))
        self.plan.steps.append(op)
        return op


@contextmanager
def observing(rank: Rank, observer: Observer | None = None) -> Iterator[Plan]:
    """Record what this rank does meanwhile."""
    observer = observer or Observer(rank)
    rank.observer, rank.transport.log = observer, observer.collective
    rank.shortcuts.clear()
    try:
        yield observer.plan
    finally:
        rank.observer = rank.transport.log = None
