"""`record`: the plan of real steps, with the time that each operator and collective took."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile

import torch
from torch.autograd.graph import Node

from .._runtime.base import clock, tensors_in
from .._runtime.base.torch_private import node_number
from .._runtime.comm import CollectiveEvent
from .._runtime.data_parallel import original_of
from .._runtime.dispatch import OpEvent
from .._runtime.state import Rank, current
from .observer import PlanWriter
from .report import Op, Plan
from .saving import note_parameters


class _Timer(PlanWriter):
    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self.parameters: dict[int, torch.Tensor] = {}
        self.booked: list[tuple[float, float]] = []  # when some work ended, and its seconds

    def _own_seconds(self, began: float) -> float:
        """The time since `began`, less that of the collectives and operators within it."""
        now = clock()
        within = takewhile(lambda entry: entry[0] > began, reversed(self.booked))
        seconds = now - began - sum(entry[1] for entry in within)
        self.booked.append((now, seconds))
        return seconds

    def collective(self, event: CollectiveEvent) -> None:
        before = self.plan.steps[self.places[event]].seconds if event in self.places else 0.0
        self.booked.append((clock(), event.seconds - before))
        super().collective(event)

    def computed(self, event: OpEvent) -> Op | None:
        seconds, op = self._own_seconds(event.began), super().computed(event)
        read = [t if (weight := original_of(t)) is None else weight for t in event.inputs]
        self.parameters |= {id(t): t for t in read if isinstance(t, torch.nn.Parameter)}
        if op:
            op.seconds = seconds
            for node in _nodes_made(event):
                self._time_backward(node, op)
        return op

    def _time_backward(self, node: Node, op: Op) -> None:
        starts: list[float] = []

        def ended(*_: object) -> None:
            began = starts.pop()
            op.seconds += self._own_seconds(began) if self.is_open else 0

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
    """Record the real steps that this thread runs inside the `with` block.

    It gives a `Plan` like `explain`'s, which fills as they run: `with record() as plan: step(x)`.
    Each operator has the `seconds` of its forward and backward, and each collective those spent in
    starting it and waiting for it. `plan.seconds` is the time of the whole block. Recording never
    changes what runs, and needs no other rank to record too. On a GPU it waits for each operator.
    """
    rank = current()
    timer, began = _Timer(rank), clock()
    with timer.observing() as plan:
        try:
            yield plan
        finally:
            plan.seconds, plan.device_num, plan.rank = clock() - began, rank.world, rank.index
            met, timer.parameters = enumerate(timer.parameters.values()), {}
            note_parameters(plan, rank, {f"parameter {i}": tensor for i, tensor in met})
