"""`record`: the plan of real steps, with the time that each operator and collective took."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from time import perf_counter

import torch
from torch.autograd.graph import Node

from .._runtime.base import clock, frames, receiver, tensors_in, user_line
from .._runtime.base.torch_private import node_number
from .._runtime.comm import CollectiveEvent, observing_side_messages
from .._runtime.data_parallel import original_of
from .._runtime.dispatch import OpEvent
from .._runtime.pipeline import PassEvent
from .._runtime.state import Rank, current
from .observer import PlanWriter
from .report import Op, Plan
from .saving import note_parameters
from .tracks import Recording, Span, track_of


class _Timer(PlanWriter):
    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self.parameters: dict[int, torch.Tensor] = {}
        self.models: dict[int, torch.nn.Module] = {}  # the outermost ones, which name parameters
        self.booked: list[tuple[float, float]] = []  # when some work ended, and its seconds
        self.operators: list[Span] = []
        self.started: dict[CollectiveEvent, None] = {}  # in their order, with the side messages
        self.passes: list[tuple[int, str, float, float]] = []
        self.now = self.overhead = 0.0  # when the latest event came; the time spent on all events

    def __call__(self, event: object) -> None:
        if not self.is_open:
            return
        self.now = clock()
        super().__call__(event)
        self.overhead += (spent := perf_counter() - self.now)
        self.booked.append((self.now + spent, spent))

    def _own_seconds(self, began: float, now: float) -> float:
        """The time between, less that of the collectives, the operators and the recording in it."""
        within = takewhile(lambda entry: entry[0] > began, reversed(self.booked))
        seconds = now - began - sum(entry[1] for entry in within)
        self.booked.append((now, seconds))
        return seconds

    def handle(self, event: object) -> None:
        if isinstance(event, PassEvent):
            self._passed(event)
        super().handle(event)

    def _passed(self, event: PassEvent) -> None:
        """A pass counts from its first operator to its last. Around those it waits for others."""
        within = list(takewhile(lambda span: span[0] >= event.began, reversed(self.operators)))
        start, end = (within[-1][0], within[0][1]) if within else (event.began, self.now)
        self.passes.append((event.stage, f"{event.kind}{event.part}", start, end))

    def timed(self, event: object) -> None:
        if self.is_open and isinstance(event, CollectiveEvent) and event.spans:
            self.started.setdefault(event)
            self._noted(event.cause.line)
            self._own_seconds(*event.spans[-1])

    def collective(self, event: CollectiveEvent) -> None:
        self.timed(event)
        super().collective(event)

    def computed(self, event: OpEvent) -> Op | None:
        seconds, op = self._own_seconds(event.began, self.now), super().computed(event)
        self.operators.append((event.began, self.now))
        read = [t if (weight := original_of(t)) is None else weight for t in event.inputs]
        met = {id(t): t for t in read if isinstance(t, torch.nn.Parameter)}
        if not met.keys() <= self.parameters.keys():
            self.parameters |= met
            modules = [m for m in map(receiver, frames()) if isinstance(m, torch.nn.Module)]
            self.models |= {id(model): model for model in modules[-1:]}
        if op:
            op.seconds = seconds
            for node in _nodes_made(event):
                self._time_backward(node, op)
        return op

    def named_parameters(self) -> dict[str, torch.Tensor]:
        """Autograd's nodes may keep the timer alive, so it lets go of them."""
        names = {id(p): n for m in self.models.values() for n, p in m.named_parameters()}
        named: dict[str, torch.Tensor] = {}
        for number, (key, tensor) in enumerate(self.parameters.items()):
            name = names.get(key)
            named[name if name and name not in named else f"parameter {number}"] = tensor
        self.parameters, self.models = {}, {}
        return named

    def _time_backward(self, node: Node, op: Op) -> None:
        starts: list[float] = []

        def ended(*_: object) -> None:
            span = starts.pop(), clock()
            if self.is_open:
                op.seconds += self._own_seconds(*span)
                self.operators.append(span)

        node.register_prehook(lambda _: starts.append(clock()))
        node.register_hook(ended)


def _nodes_made(event: OpEvent) -> list[Node]:
    nodes: list[Node] = []
    queue = [t.grad_fn for t in tensors_in((event.local_result, event.result))]
    for node in queue:
        is_leaf = node is None or hasattr(node, "variable")
        if node and not is_leaf and node not in nodes and node_number(node) >= event.first_node:
            nodes.append(node)
            queue += [parent for parent, _ in node.next_functions]
    return nodes


@contextmanager
def record() -> Iterator[Plan]:
    """Measure the real steps that this thread runs inside a `with` block.

    Recording never changes what runs, and needs no other rank to record too. On a GPU it waits for
    each operator, so the steps are slower than without it.

    Yields:
        A `Plan` like `explain`'s, which fills as the steps run. Each operator has the `seconds` of
        its forward and backward, and each collective those spent in starting it and waiting for
        it. `plan.seconds` is the time of the whole block. After the block, `plan.to_html(path)`
        also draws a timeline of all ranks that have run this `with` statement.

    Example:
        >>> import torch, mstorch as ms
        >>> def rank():
        ...     net = ms.parallelize(torch.nn.Sequential(torch.nn.Linear(8, 8)), {"0": "rowwise"})
        ...     with ms.record() as plan:
        ...         net(torch.ones(4, 8))
        ...     return plan
        >>> plan = ms.simulate(rank, 2)[0]
        >>> [(step.kind, step.seconds > 0) for step in plan.collectives]
        [('all_reduce', True)]
        >>> "Timeline" in plan.to_html()
        True
    """
    rank = current()
    timer, recording, began = _Timer(rank), Recording(rank, user_line()), clock()
    with timer.observing() as plan, observing_side_messages(timer.timed):
        try:
            yield plan
        finally:
            block = began, clock()
            plan.seconds, plan.device_num, plan.rank = block[1] - began, rank.world, rank.index
            track = track_of(block, timer.operators, list(timer.started), timer.passes)
            recording.end(rank, track, timer.overhead)
            plan._recording = recording
            note_parameters(plan, rank, timer.named_parameters())
