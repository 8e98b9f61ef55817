"""Writing down what a rank does, in a dry run or a real one."""

from __future__ import annotations

import linecache
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from .._runtime.errors import frames, user_line
from .._runtime.guide import Turn
from .._runtime.operate import follows_input
from .._runtime.plan import Plan as OperatorPlan
from .._runtime.plan import name_of
from .._runtime.rank import Rank
from .._runtime.rule import RULES, Function, Strategy
from .._runtime.tree import tensors_in
from .._sharding.layout import Layout
from .._sharding.route import Step
from .report import Collective, Op, Plan

_SHORT = {"float": "f", "bfloat": "bf", "int": "i", "uint": "u", "complex": "c"}


def _shown(tensor: torch.Tensor, layout: Layout | None) -> str:
    name = str(tensor.dtype).removeprefix("torch.")
    kind = name.rstrip("0123456789")
    return f"{_SHORT.get(kind, kind)}{name[len(kind) :]}{layout or list(tensor.shape)}"


# Why a collective runs, by the innermost of these modules on the stack. Moves speak for themselves.
_CAUSES = {
    "mirror": "sums the gradients of parameters that several ranks hold",
    "reducer": "sums the gradients of parameters that several ranks hold",
    "fetcher": "gathers sharded parameters for use",
    "fetch": "exchanges the rows of a cut table",
    "rows": "exchanges the rows of a sparse gradient",
    "matmul": "sums the gradient of an input that several ranks used",
    "collectives": "is called by the program",
}


def _cause(phase: str) -> str:
    for frame in frames():
        package, _, module = frame.f_globals.get("__name__", "").rpartition(".")
        if not package.startswith("mstorch._"):
            continue
        if isinstance(step := getattr(frame.f_locals.get("self"), "step", None), Step):
            what = "a gradient " if phase == "backward" else ""
            return f"moves {what}from {step.source} to {step.target}"
        if module in _CAUSES:
            return _CAUSES[module]
        if package == "mstorch._rules" or module == "site":
            break
    return "combines what the ranks computed along a cut dimension"


class Observer:
    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self.plan = Plan(rank.world, rank.index)
        self.line: str | None = None  # of an earlier operator, whose collectives are running now
        self.phase = "forward"
        self.running: tuple[Any, str | None, Turn | None] = None, None, None
        self.gathering: Function | None = None  # an operator that is about to run whole
        self.saw_backward = False

    def calls(self, func: Function, name: str | None, turn: Turn | None) -> None:
        """An operator is dispatched: `name` is its primitive's."""
        self.running, self.gathering = (func, name, turn), None

    def moved(self, tensor: Any, result: Any) -> None:
        """A tensor is put into a given layout."""

    def returned(self, result: Any, training: bool, tensors: Sequence[Any]) -> None:
        """A dry run has ended. `tensors` are all that the net reaches."""

    def saves(self, tensor: Any) -> None:
        """Autograd keeps a tensor for backward."""

    def watching(self) -> AbstractContextManager[None]:
        return nullcontext()

    def by_hand(self, name: str) -> None:
        """The program calls a collective itself."""

    def _line(self) -> str:
        source = user_line()
        if source not in self.plan.code:
            places = ((f.f_code.co_filename, f.f_lineno) for f in frames())
            found = (p for p in places if f"{os.path.basename(p[0])}:{p[1]}" == source)
            self.plan.code[source] = linecache.getline(*next(found, ("", 0))).strip()
        return source

    def collective(self, kind: str, group_size: int, sent: int) -> None:
        phase = "backward" if self.rank.call and self.rank.call.backward else self.phase
        source = self.line or self._line()
        self.plan.steps.append(Collective(kind, phase, sent, source, group_size, _cause(phase)))

    def computed(
        self,
        func: Function,
        strategy: Strategy | None,
        plan: OperatorPlan | None,
        inputs: Sequence[Any],
        local_args: Sequence[Any],
        local_result: Any,
        result: Any,
        writes: bool = False,
    ) -> Op | None:
        shards, outputs = tensors_in(local_args), tensors_in(local_result)
        name = turn = None
        if self.running[0] is func:  # Otherwise it is a cast or transpose that has waited.
            (_, name, turn), self.running = self.running, (None, None, None)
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
            self._line(),
            tuple(map(_shown, inputs, given)),
            tuple(map(_shown, outputs, made)),
            tuple(layout.counts for layout in given) if strategy and plan else None,
        )
        if self.gathering is func:
            op.fallback, self.gathering = True, None
        rule = RULES.get(func)
        if plan and plan.site:
            op.layouts = plan.site.layouts
            op.turn = None if writes or follows_input(rule) else turn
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
        with observer.watching():
            yield observer.plan
    finally:
        rank.observer = rank.transport.log = None
